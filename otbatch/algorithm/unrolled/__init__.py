"""The torch engine under ``unroll``: the reference's sweeps, as products with a few kernels."""

import math

import torch
from torch import Tensor

from ...core.precision import LIMITS, divide, saturate, zero_nonfinite
from ...core.problem import Result
from ...core.status import EMPTY, NOT_CONVERGED
from ...costs.stored import StoredKernel
from ..batch import Batch, Chunk
from ..plan import extent
from .reversal import Reversal
from .sweeps import Sweeps

__all__ = ["Reversal", "solve", "tape_size", "write_plan"]

_VECTORS_PER_SWEEP = 5  # of each side, that `Reversal` holds


def tape_size(batch: Batch) -> int:
    """How many numbers ``Reversal`` holds for each sample's sweeps."""
    return _VECTORS_PER_SWEEP * batch.settings.n_iter * (batch.a.shape[1] + batch.b.shape[1])


def solve(batch: Batch, start: Tensor | None) -> Result:
    """Run the sweeps from ``f = start``."""
    parts = [
        _solve(chunk, None if start is None else start[samples])
        for samples, chunk in batch.chunks()
    ]
    return parts[0] if len(parts) == 1 else Result(*map(torch.cat, zip(*parts, strict=True)))


def _solve(chunk: Chunk, start: Tensor | None) -> Result:
    sweeps, settings = Sweeps(chunk, start), chunk.settings
    rows, columns, failed = sweeps.rows, sweeps.columns, sweeps.failed
    soft_minima = sweeps.soft_minima(columns)
    excess = (columns.potential - columns.damping * soft_minima).where(columns.weights > 0, 0)
    error = divide((columns.weights * excess.expm1().abs()).sum(-1), columns.weights.sum(-1))[:, 0]

    f, g = (sweeps.in_cost_units(side)[:, 0] for side in (rows, columns))
    is_resolved = extent(g, chunk.b) <= LIMITS[g.dtype].resolvable * sweeps.reg[:, 0, 0]
    unfinished = ~((error <= settings.tol) & is_resolved) & ~failed
    regularized = saturate(_objective(sweeps, soft_minima), settings.dtype)[:, 0, 0]
    regularized = regularized.masked_fill((sweeps.status & EMPTY) != 0, 0)
    return Result(
        f=f.masked_fill(failed[:, None], math.nan),
        g=g.masked_fill(failed[:, None], math.nan),
        linear=torch.zeros_like(regularized),
        regularized=regularized.masked_fill(failed, math.nan),
        error=error.masked_fill(failed, math.nan),
        n_iter=torch.full_like(sweeps.status, settings.n_iter),
        status=sweeps.status | unfinished.int() * NOT_CONVERGED,
        is_tuned=torch.zeros_like(failed),
    )


def _objective(sweeps: Sweeps, soft_minima: Tensor) -> Tensor:
    """``regularized``, in which ``C + reg log K`` is ``f + g``."""
    rows, columns, reg = sweeps.rows, sweeps.columns, sweeps.reg

    def per_weight(side_ratio: Tensor, potential: Tensor, penalty: Tensor) -> Tensor:
        return side_ratio * zero_nonfinite(potential) + penalty

    ratio_a, ratio_b = sweeps.row_ratios(), sweeps.column_ratios(soft_minima)
    f, g = sweeps.in_cost_units(rows) - reg, sweeps.in_cost_units(columns)
    from_rows = rows.given * per_weight(ratio_a, f, rows.marginal.penalty(ratio_a))
    from_columns = columns.given * per_weight(ratio_b, g, columns.marginal.penalty(ratio_b))
    masses = sweeps.over_rows.total(rows.given) * columns.given.sum(-1, keepdim=True)
    return sweeps.over_rows.total(from_rows) + from_columns.sum(-1, keepdim=True) + reg * masses


def write_plan(batch: Batch, field: str, out: Tensor) -> None:
    """Write the plan of a cold start, or its logarithm."""
    for samples, chunk in batch.chunks(stored=True):
        sweeps = Sweeps(chunk, None)
        rows, columns, failed = sweeps.rows, sweeps.columns, sweeps.failed[:, None, None]
        if field == "log_plan":
            cost = sweeps.cost.matrix()
            logs = (cost / -sweeps.reg).clamp_min_(torch.finfo(out.dtype).min)
            logs.masked_fill_(cost == math.inf, -math.inf).add_(columns.log_masses())
            logs.add_(rows.log_masses().mT).nan_to_num_(-math.inf, -math.inf, -math.inf)
            out[samples] = logs.masked_fill_(failed, math.nan)
        else:
            kernel = sweeps.kernel_of(sweeps.stages[-1])
            assert isinstance(kernel, StoredKernel)
            left = (rows.weights * rows.scaling).masked_fill(failed, math.nan)
            out[samples] = kernel.matrix.mul_(columns.weights * columns.scaling).mul_(left.mT)
