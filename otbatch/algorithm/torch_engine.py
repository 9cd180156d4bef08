"""The torch engine: from a batch to its potentials, one chunk at a time."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core.precision import is_finite, saturate, zero_nonfinite
from ..core.problem import Result, Settings
from ..core.progress_log import ProgressLog
from ..core.status import EMPTY, NOT_CONVERGED
from .accelerators import Accelerator, Anderson
from .batch import Batch, Chunk
from .iteration import Iteration
from .loop import Phase, run_loop
from .marginals import marginals
from .over_rows import OverRows, dot
from .plan import Usable, usable_inputs
from .screening import screen


def solve(
    batch: Batch, init: Tensor | None, phase: Phase, accelerator: type[Accelerator] = Anderson
) -> Result:
    """Solve every sample. If float32 products are too coarse for one, it restarts without them."""
    # Bursts form their own matrices, but only from a form that can anneal or has no need to.
    stored = accelerator.needs_matrix and (accelerator.is_newton or batch.settings.kind == "grid")
    parts, log = (
        [],
        ProgressLog("Newton's method" if accelerator.is_newton else "Sinkhorn", len(batch)),
    )
    for samples, chunk in batch.chunks(stored, accelerator.needs_matrix):
        start = None if init is None else init[samples]
        log.waiting = max(len(batch) - samples.stop, 0)
        result, declined = _solve(chunk, start, phase, accelerator, log)
        if declined is not None and len(left := declined.nonzero()[:, 0]):
            wide = replace(batch.select(samples).select(left), in_float32=False)
            solved = solve(wide, None if start is None else start[left], phase, accelerator)
            result.overwrite(left, solved)
        parts.append(result)
    return concatenated(parts)


def concatenated(parts: list[Result]) -> Result:
    return parts[0] if len(parts) == 1 else Result(*map(torch.cat, zip(*parts, strict=True)))


def masked_result(
    f: Tensor,
    g: Tensor,
    regularized: Tensor,
    error: Tensor,
    n_iter: Tensor,
    status: Tensor,
    failed: Tensor | None,
) -> Result:
    """With NaN for the ``failed`` samples, and a ``linear`` that is still to be computed."""
    if failed is not None:
        f, g = f.masked_fill(failed[:, None], math.nan), g.masked_fill(failed[:, None], math.nan)
        regularized = regularized.masked_fill(failed, math.nan)
        error = error.masked_fill(failed, math.nan)
    linear, is_tuned = torch.zeros_like(regularized), torch.zeros_like(status, dtype=torch.bool)
    return Result(f, g, linear, regularized, error, n_iter, status, is_tuned)


def _solve(
    chunk: Chunk,
    init: Tensor | None,
    phase: Phase,
    accelerator: type[Accelerator],
    log: ProgressLog,
) -> tuple[Result, Tensor | None]:
    """The result, and ``LoopResult.declined``."""
    cost, settings = chunk.cost, chunk.settings
    screening = screen(cost, chunk.a, chunk.b, chunk.reg, settings, settings.may_read())
    failed = screening.failed
    moving_a, moving_b, _ = usable = usable_inputs(chunk.a, chunk.b, chunk.reg, failed, settings)
    if failed is not None:
        moving_a, moving_b = usable.a * screening.active_a, usable.b * screening.active_b
    reg = usable.reg[:, None]

    # Newton's steps do not keep f = g, so they treat a self term like any other problem.
    iteration_settings = settings.in_role("alone") if accelerator.is_newton else settings
    iteration = Iteration(cost, moving_a, moving_b, iteration_settings)
    last = run_loop(iteration, accelerator(iteration), reg, screening.spread, init, phase, log)
    f = last.f.where(moving_a > 0, math.inf)
    g = last.g.masked_fill(iteration.empty_b, math.inf)

    # A converged sample's `regularized` is the dual objective, whose error is of second order. Any
    # other sample gets its plan's own objective.
    if settings.balanced():
        dual = _balanced_dual(zero_nonfinite(f), last.g, moving_a, moving_b, reg, iteration)
    else:
        dual = _dual_objective(f, g, usable, settings).masked_fill(
            (screening.status & EMPTY) != 0, 0
        )
        overflows = (f.amax(-1) + g.amax(-1)).isnan()  # an unbalanced plan's mass can overflow
        overflows = iteration.over_rows.ranks.any(overflows)
        failed = overflows if failed is None else failed | overflows
    primal = saturate(dual + last.duality_gap, settings.dtype)
    regularized = primal.where(last.is_unfinished, dual)
    status = screening.status.add(last.is_unfinished, alpha=NOT_CONVERGED)
    result = masked_result(f, g, regularized, last.error, last.n_iter.contiguous(), status, failed)
    return result, last.declined


def _balanced_dual(
    f: Tensor, g: Tensor, a: Tensor, b: Tensor, reg: Tensor, iteration: Iteration
) -> Tensor:
    """``<a, f> + <b, g> + reg (mass^2 - mass)``. A sample without mass counts as of mass 1."""
    mass, from_potentials = iteration.mass, iteration.over_rows.dot(a, f) + dot(b, g)
    return from_potentials.addcmul_(reg * mass, mass - 1)[:, 0]


def _dual_objective(f: Tensor, g: Tensor, usable: Usable, settings: Settings) -> Tensor:
    """At potentials whose row sums are exact, as they are after every iteration."""
    (a, b, reg), (rows, columns) = usable, marginals(settings)
    over_rows = OverRows(settings)
    from_rows, from_columns = over_rows.ranks.sum(rows.dual(a, f))[:, 0], columns.dual(b, g)[:, 0]
    if settings.partial:
        return from_rows + from_columns - reg
    moved = over_rows.total(rows.sums(a, f).where(is_finite(f), 0))[:, 0]
    return from_rows + from_columns + reg * (over_rows.total(a)[:, 0] * b.sum(-1) - moved)
