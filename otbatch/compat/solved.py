"""What other libraries' conventions need of a solution, besides its outputs."""

import math

from torch import Tensor

from ..algorithm.plan import Usable, usable_inputs
from ..core.problem import Problem
from ..core.status import EMPTY, FAILED
from ..solution import Solution


def is_skipped(solution: Solution) -> Tensor:
    """Whether a sample was left unsolved."""
    return (solution.status & (FAILED | EMPTY)) != 0


def usable(problem: Problem, solution: Solution) -> Usable:
    """The weights as they were solved, and none for a sample that was not."""
    return usable_inputs(problem.a, problem.b, problem.reg, is_skipped(solution), problem.settings)


def log_scaling(potential: Tensor, weights: Tensor, reg: Tensor | float) -> Tensor:
    """POT's ``log u = log a + f / reg``, which is -inf on an empty bin.

    Such a bin or a failed sample passes no gradient, not even to a shared ``reg``.
    """
    is_live = potential.isfinite() & (weights > 0)
    scaling = weights.where(is_live, 1).log() + potential.where(is_live, 0) / reg
    return scaling.where(is_live, potential.detach().masked_fill(weights == 0, -math.inf))
