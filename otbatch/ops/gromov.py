"""The operator of Gromov-Wasserstein, which is a loop around the solver."""

import math

import torch
from torch import Tensor

from ..algorithm.batch import flatten
from ..algorithm.screening import report_statuses
from ..core.problem import Problem
from ..core.status import CAUSES, Status
from ..costs.symmetry import is_asymmetric
from ..routing import alternation
from .operators import unflatten
from .registry import Outputs, Shape, operator

_CAUSES = {
    **CAUSES,
    Status.INVALID: (
        "INVALID: a sample has an asymmetric or non-finite cost_x or cost_y, a NaN or -inf in "
        "cross, a non-finite or negative weight, or reg <= 0. Its loss is NaN and it adds no "
        "gradient. Correct the input, or mask those points."
    ),
    Status.NOT_CONVERGED: (
        "NOT_CONVERGED: a sample's plan was still changing after n_iter rounds, or its last linear "
        "problem was not solved, so its loss is approximate. Raise n_iter, reg or tol."
    ),
}


def _allocate_alternated(problem: Problem, shape: Shape, *_: object) -> Outputs:
    n, m, like = problem.a.shape[-1], problem.b.shape[-1], problem.settings.widen(problem.reg)
    counts = (like.new_empty(shape, dtype=torch.int32) for _ in range(2))
    return like.new_empty((*shape, n, m)), like.new_empty((*shape, m)), *counts


@operator("Tensor cross, float alpha) -> (Tensor, Tensor, Tensor, Tensor)", _allocate_alternated)
def alternate(problem: Problem, shape: Shape, cross: Tensor, alpha: float) -> Outputs:
    """The plan, ``g``, ``n_iter`` and the status of Gromov-Wasserstein between ``x`` and ``y``."""
    x, y, a, b, reg, settings = problem
    assert x is not None and y is not None
    is_rejected = is_asymmetric(x, a > 0, settings.working_dtype)
    is_rejected = is_rejected | is_asymmetric(y, b > 0, settings.working_dtype)
    is_rejected = is_rejected | ~(x.isfinite().all((-2, -1)) & y.isfinite().all((-2, -1)))
    x, y, cross, a, b, reg = (flatten(settings.widen(t), shape) for t in (x, y, cross, a, b, reg))
    reg = reg.masked_fill(flatten(is_rejected, shape), math.nan)  # which makes it INVALID

    flat = alternation.solve(alternation.Structures(alpha * x, y, cross, a, b, reg), settings)
    plan, g, error, n_iter, status = (unflatten(field, shape) for field in flat)
    report_statuses(problem, status, error, _CAUSES)
    return plan, g, n_iter, status
