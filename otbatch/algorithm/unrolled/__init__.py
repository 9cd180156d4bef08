"""The torch engine under ``unroll``: the reference's iterations, as products with a few kernels.

Here a *stage* is the iterations that share one kernel. Early scalings can lie far outside the range
of the last ones, so the kernel must be exact for every iteration. ``drift`` bounds how long it is,
which fixes the stages in advance, and no iterate is read on the host.

``iterations`` is the forward pass and ``reversal`` its derivative. ``scores`` has both for
``normalize``.
"""

import torch
from torch import Tensor

from ...core.precision import LIMITS, divide, saturate, zero_nonfinite
from ...core.problem import Result
from ...core.status import EMPTY, NOT_CONVERGED
from ..batch import Batch, Chunk
from ..plan import extent
from ..torch_engine import concatenated, masked_result
from .iterations import UnrolledIterations
from .reversal import Reversal

__all__ = ["Reversal", "solve", "tape_size"]

_VECTORS_PER_ITERATION = 5  # of each side, that `Reversal` holds


def tape_size(batch: Batch) -> int:
    """How many numbers ``Reversal`` holds for each sample's iterations."""
    return _VECTORS_PER_ITERATION * batch.settings.n_iter * (batch.a.shape[1] + batch.b.shape[1])


def solve(batch: Batch, start: Tensor | None) -> Result:
    """Run the iterations from ``f = start``."""
    parts = [
        _solve(chunk, None if start is None else start[samples])
        for samples, chunk in batch.chunks()
    ]
    return concatenated(parts)


def _solve(chunk: Chunk, start: Tensor | None) -> Result:
    iterations, settings = UnrolledIterations(chunk, start), chunk.settings
    rows, columns, failed = iterations.rows, iterations.columns, iterations.failed
    soft_minima = iterations.soft_minima(columns)
    excess = (columns.potential - columns.damping * soft_minima).where(columns.weights > 0, 0)
    error = divide((columns.weights * excess.expm1().abs()).sum(-1), columns.weights.sum(-1))[:, 0]

    f, g = (iterations.in_cost_units(side)[:, 0] for side in (rows, columns))
    is_resolved = extent(g, chunk.b) <= LIMITS[g.dtype].resolvable * iterations.reg[:, 0, 0]
    unfinished = ~((error <= settings.tol) & is_resolved) & ~failed
    regularized = saturate(_objective(iterations, soft_minima), settings.dtype)[:, 0, 0]
    regularized = regularized.masked_fill((iterations.status & EMPTY) != 0, 0)
    n_iter = torch.full_like(iterations.status, settings.n_iter)
    status = iterations.status | unfinished.int() * NOT_CONVERGED
    return masked_result(f, g, regularized, error, n_iter, status, failed)


def _objective(iterations: UnrolledIterations, soft_minima: Tensor) -> Tensor:
    """``regularized``, from the plan's sums alone, since ``C + reg log K = f + g``."""
    rows, columns, reg = iterations.rows, iterations.columns, iterations.reg

    def per_weight(side_ratio: Tensor, potential: Tensor, penalty: Tensor) -> Tensor:
        return side_ratio * zero_nonfinite(potential) + penalty

    ratio_a, ratio_b = iterations.row_ratios(), iterations.column_ratios(soft_minima)
    f, g = iterations.in_cost_units(rows) - reg, iterations.in_cost_units(columns)
    from_rows = rows.given * per_weight(ratio_a, f, rows.marginal.penalty(ratio_a))
    from_columns = columns.given * per_weight(ratio_b, g, columns.marginal.penalty(ratio_b))
    masses = iterations.over_rows.total(rows.given) * columns.given.sum(-1, keepdim=True)
    return iterations.over_rows.total(from_rows) + from_columns.sum(-1, keepdim=True) + reg * masses
