"""Squared distances on a regular grid."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..core.problem import Problem
from .base import Cost
from .dense import Dense
from .description import Bins, CostTensors, Description, Given, GroundCost, Request
from .separable import Separable


@dataclass(frozen=True, init=False)
class Grid(GroundCost):
    """The squared distance between the cells of a regular grid. Weights are ``(..., *shape)``.

    Args:
        shape: The number of cells along each axis.
        spacing: The distance between neighbours: one number, or one per axis.

    >>> Grid((28, 28), spacing=0.5)
    Grid(shape=(28, 28), spacing=(0.5, 0.5))
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    kinds = ("grid",)

    def __init__(self, shape: int | Sequence[int], spacing: float | Sequence[float] = 1.0) -> None:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not sizes or not all(isinstance(k, numbers.Integral) and k > 0 for k in sizes):
            raise ValueError(f"shape is {shape!r}. Pass positive integers, such as (28, 28).")
        steps = tuple(spacing) if isinstance(spacing, Sequence) else (spacing,) * len(sizes)
        if len(steps) != len(sizes) or not all(
            isinstance(step, (int, float, numbers.Real)) and 0 < step < math.inf for step in steps
        ):
            raise ValueError(
                f"spacing is {spacing!r}. Pass a positive number, or one for each of the "
                f"{len(sizes)} axes."
            )
        object.__setattr__(self, "shape", tuple(int(k) for k in sizes))
        object.__setattr__(self, "spacing", tuple(float(step) for step in steps))

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def bins(self) -> Bins:
        return self.shape, self.shape

    def describe(self, given: Given) -> Description:
        return Description("grid", integers=self.shape, floats=self.spacing)

    def against_itself(self, problem: Problem, side: int, weights: Tensor) -> CostTensors:
        return None, None

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        return _separable(problem, least_reg=0.0)

    @classmethod
    def matrix_rows(cls, problem: Problem, rows: slice) -> Tensor:
        return _separable(problem, least_reg=0.0).rows(rows)

    @classmethod
    def shared_form(cls, request: Request) -> Cost:
        reg, settings = request.problem.reg, request.problem.settings
        least_reg = settings.known_reg
        if not least_reg and settings.may_read():
            least_reg = float(reg.where(reg > 0, math.inf).min())
        return _separable(request.problem, least_reg)

    @classmethod
    def chunk_form(cls, request: Request) -> Cost:
        """Only a request for stored matrices gets past ``shared_form``."""
        return Dense(cls.general_form(request.problem).matrix()[None])


def _separable(problem: Problem, least_reg: float) -> Separable:
    settings = problem.settings
    like = settings.widen(problem.reg.detach())
    return Separable(settings.cost_integers, settings.cost_floats, least_reg, like)
