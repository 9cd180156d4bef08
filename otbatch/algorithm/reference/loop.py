"""The textbook log-domain Sinkhorn iteration."""

import math
from typing import NamedTuple

from torch import Tensor

from ...core.precision import LIMITS, zero_nonfinite
from ...costs.stored import log_kernel
from ..marginals import Marginal
from .stopping import HalfResult, Stopping


class HalfProblem(NamedTuple):
    """What the update of one side's potential needs. That side's bins come first in a matrix."""

    cost: Tensor
    allowed: Tensor
    """Which pairs may carry mass. The cost is 0 on the others."""
    reg: Tensor
    marginal: Marginal
    """In units of ``reg``."""
    weights: Tensor


def sinkhorn(
    rows: HalfProblem,
    columns: HalfProblem,
    f: Tensor,
    first_weights: Tensor,
    n_iter: int,
    stopping: Stopping,
) -> tuple[Tensor, Tensor]:
    """Alternate ``g = softmin(C - f)`` and ``f = softmin(C - g)``, and return ``(f, g)``.

    No result depends on a branch: a sample that has stopped keeps its iterate through a mask.
    """
    g = next_g = update(columns, f, first_weights).potential
    for iteration in range(1, n_iter + 1):
        a, b = stopping.weights()
        row_update = update(rows, next_g, b)
        column_update = update(columns, row_update.potential, a)

        is_finite = (row_update.potential.sum(-1) + next_g.sum(-1)).isfinite()
        moves = stopping.running & is_finite
        f = row_update.potential.where(moves[..., None], f)
        g = next_g.where(moves[..., None], g)
        next_g = column_update.potential  # its distance from g measures the error
        stopping.record(moves, f, g, row_update, column_update)
        stopping.log_progress(iteration)
        if stopping.all_have_stopped():  # this only saves time
            break
    return f, g


def update(side: HalfProblem, other: Tensor, weights: Tensor) -> HalfResult:
    """``-reg log sum_j weights_j exp((other_j - C_ij) / reg)``, then damped or capped.

    The weights multiply rather than enter as logarithms, so the gradient in a zero is finite.
    """
    weights, depth = weights[..., None, :], LIMITS[side.cost.dtype].depth
    gains = other[..., None, :] - side.cost
    peak = gains.detach().where(side.allowed & (weights > 0), -math.inf).amax(-1, keepdim=True)
    peak = zero_nonfinite(peak)
    terms = weights * log_kernel(gains - peak, side.reg, depth).exp().where(side.allowed, 0)
    total = terms.sum(-1, keepdim=True)
    total = total.where(total > 0, 1)
    softmin = -peak[..., 0] - side.reg[..., None] * total.log()[..., 0]
    potential = side.marginal.update(softmin, side.weights, side.reg[..., None])
    return HalfResult(potential, (terms / total).detach())
