"""A cost given as a matrix."""

from typing import ClassVar

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.problem import Problem
from ..core.ranks import Ranks, ranks_of
from .base import Cost
from .dense import Dense, SharedDense
from .description import Bins, CostTensors, Description, Given, GroundCost, Request
from .tiled import Tiled


class Matrix(GroundCost):
    """A cost that the user passes as a tensor (..., n, m)."""

    kinds: ClassVar[tuple[str, ...]] = ("dense",)

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    def tensors(self) -> dict[str, Tensor]:
        return {"cost": self.entries}

    def bins(self) -> Bins:
        return (self.entries.shape[-2],), (self.entries.shape[-1],)

    def padded(self, tensors: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        return [torch.nn.functional.pad(tensors[0], (0, columns, 0, rows))]

    def describe(self, given: Given) -> Description:
        return Description(self.kinds[0], given.tensors[0])

    def against_itself(
        self, problem: Problem, side: int, weights: Tensor, ranks: Ranks
    ) -> CostTensors:
        return problem.x, None

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        assert problem.x is not None
        return Dense(problem.settings.widen(problem.x))

    @classmethod
    def shared_form(cls, request: Request) -> Cost | None:
        matrix, settings = request.problem.x, request.problem.settings
        assert matrix is not None
        reg = settings.widen(request.problem.reg)
        if len(reg) == 1 and _suits_tiles(request):
            return None
        return SharedDense.if_exact(matrix, reg) if settings.may_read() else None

    @classmethod
    def chunk_form(cls, request: Request) -> Cost:
        problem = request.problem
        assert problem.x is not None
        if _suits_tiles(request):
            return Tiled(problem.x, problem.settings)
        return cls.general_form(problem)


class Scores(Matrix):
    """The input of ``normalize``: minus a cost, which is never copied only to negate it."""

    kinds = ("scores",)
    reg_name = "temperature"

    def tensors(self) -> dict[str, Tensor]:
        return {"scores": self.entries}

    @classmethod
    def general_form(cls, problem: Problem) -> Cost:
        assert problem.x is not None
        return Dense(problem.settings.widen(-problem.x))


def _suits_tiles(request: Request) -> bool:
    _, _, a, b, _, settings = request.problem
    is_large = ranks_of(settings).most_rows(a.shape[1]) * b.shape[1] > working_set(a)
    return is_large and not request.stored and not settings.unroll
