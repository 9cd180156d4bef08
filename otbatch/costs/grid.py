"""Squared or cityblock distances on a regular grid, whose axes may wrap around."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..core.problem import Problem
from .axes import POWERS, as_floats, grid_axes, has_squared_distances
from .base import Cost
from .cloud import Cloud
from .coarse import Coarser, coarser_grid, fine_grids, may_be_fine
from .dense import Dense
from .description import Bins, Description, Given, GroundCost, Request
from .separable import Separable
from .sparse import MOST_AXES, Sparse


@dataclass(frozen=True, init=False)
class Grid(GroundCost):
    """The cost between the cells of a regular grid, which is applied one axis at a time.

    Weights and potentials are ``(..., *shape)``, and a plan has the cells in row-major order.

    The CPU kernels take a grid of any size while ``reg`` is at least 0.214 times the widest spacing
    squared, or 0.031 times that spacing with "cityblock". Below that, a cityblock or periodic grid
    of more than 2048 cells runs in plain torch, which is several times slower. A matrix can be
    several times faster for a gradient in the weights at a blur far below one cell, and for a
    mostly empty histogram on a line whose largest cost is above ``2^14 reg``.

    Args:
        shape: The number of cells along each axis.
        spacing: The distance between neighbours: one number, or one per axis.
        metric: "sqeuclidean" adds up the squared distances along the axes, and "cityblock" the
            distances themselves.
        periodic: Whether the last cell is next to the first: one boolean, or one per axis. Such an
            axis is a circle of length ``size * spacing``, and mass goes the shorter way round.

    Examples:
        >>> Grid((6, 8), spacing=0.5, periodic=(False, True))
        Grid(shape=(6, 8), spacing=(0.5, 0.5), metric='sqeuclidean', periodic=(False, True))
    """

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    metric: str
    periodic: tuple[bool, ...]

    kinds = ("grid",)

    def __init__(
        self,
        shape: int | Sequence[int],
        spacing: float | Sequence[float] = 1.0,
        *,
        metric: str = "sqeuclidean",
        periodic: bool | Sequence[bool] = False,
    ) -> None:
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
        if not isinstance(metric, str) or metric not in POWERS:
            raise ValueError(
                f"metric is {metric!r}. Pass 'sqeuclidean' or 'cityblock', which add up over the "
                "axes; for another metric, pass a PointCloud of the cells."
            )
        flags = tuple(periodic) if isinstance(periodic, Sequence) else (periodic,) * len(sizes)
        if len(flags) != len(sizes) or not all(isinstance(own, (bool, np.bool_)) for own in flags):
            raise ValueError(
                f"periodic is {periodic!r}. Pass a boolean, or one for each of the "
                f"{len(sizes)} axes."
            )
        object.__setattr__(self, "shape", tuple(int(k) for k in sizes))
        object.__setattr__(self, "spacing", tuple(float(step) for step in steps))
        object.__setattr__(self, "metric", metric)
        object.__setattr__(self, "periodic", tuple(bool(flag) for flag in flags))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of formats 1 and 2 lack ``metric`` and ``periodic``."""
        defaults = {"metric": "sqeuclidean", "periodic": (False,) * len(state["shape"])}
        vars(self).update(defaults | state)

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def bins(self) -> Bins:
        return self.shape, self.shape

    def describe(self, given: Given) -> Description:
        floats = as_floats(self.spacing, self.metric, self.periodic)
        return Description("grid", integers=self.shape, floats=floats)

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        return _separable(problem, least_reg=0.0)

    @classmethod
    def matrix_rows(cls, problem: Problem, rows: slice) -> Tensor:
        return _separable(problem, least_reg=0.0).rows(rows)

    @classmethod
    def shared_form(cls, request: Request) -> Cost | None:
        if request.passes and cls.fine_samples(request.problem) is not None:
            return None
        return _fastest_separable(request.problem)

    @classmethod
    def chunk_form(cls, request: Request) -> Cost:
        problem = request.problem
        if request.stored:
            return Dense(cls.general_form(problem).matrix()[None])
        separable = _fastest_separable(problem)
        if request.passes and len(problem.reg) == 1 and cls.fine_samples(problem) is not None:
            cells = separable.points().T[None]
            cloud = Cloud.of(cells, cells, "sqeuclidean", problem.b)
            return Sparse(cloud, problem, request.passes, is_fine=True)
        return separable

    @classmethod
    def fine_samples(cls, problem: Problem) -> Tensor | None:
        axes = grid_axes(problem.settings)
        if len(axes) > MOST_AXES or not has_squared_distances(axes) or not may_be_fine(problem):
            return None
        is_fine = fine_grids(problem)
        return is_fine if is_fine.any() else None

    @classmethod
    def coarser(cls, problem: Problem) -> Coarser:
        return coarser_grid(problem)


def _fastest_separable(problem: Problem) -> Separable:
    least_reg = problem.settings.known_reg
    if not least_reg and problem.settings.may_read():
        least_reg = float(problem.reg.where(problem.reg > 0, math.inf).min())
    return _separable(problem, least_reg)


def _separable(problem: Problem, least_reg: float) -> Separable:
    settings = problem.settings
    like = settings.widen(problem.reg.detach())
    return Separable(grid_axes(settings), least_reg, like)
