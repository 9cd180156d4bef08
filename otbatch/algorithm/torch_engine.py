"""The torch engine: from a batch to its potentials, one chunk at a time."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core.precision import is_finite, saturate
from ..core.problem import Result, Settings
from ..core.status import EMPTY, FAILED, NOT_CONVERGED
from .accelerators import Accelerator, Anderson
from .batch import Batch, Chunk
from .iteration import Iteration
from .loop import Phase, run_loop
from .marginals import marginals
from .over_rows import OverRows
from .plan import Usable, usable_inputs
from .screening import screen
from .starts import find_cost_range


def solve(
    batch: Batch, init: Tensor | None, phase: Phase, accelerator: type[Accelerator] = Anderson
) -> Result:
    """Solve every sample. One that float32 products decline starts again without them."""
    system_size = batch.b.shape[1] ** 2 if accelerator.needs_matrix else 0
    parts = []
    for samples, chunk in batch.chunks(stored=accelerator.needs_matrix, extra=system_size):
        start = None if init is None else init[samples]
        result, declined = _solve(chunk, start, phase, accelerator)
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
    failed: Tensor,
) -> Result:
    """With NaN for the ``failed`` samples. ``linear`` is computed only when it is read."""
    return Result(
        f=f.masked_fill(failed[:, None], math.nan),
        g=g.masked_fill(failed[:, None], math.nan),
        linear=torch.zeros_like(regularized),
        regularized=regularized.masked_fill(failed, math.nan),
        error=error.masked_fill(failed, math.nan),
        n_iter=n_iter,
        status=status,
        is_tuned=torch.zeros_like(failed),
    )


def _solve(
    chunk: Chunk, init: Tensor | None, phase: Phase, accelerator: type[Accelerator]
) -> tuple[Result, Tensor | None]:
    """The result, and ``LoopResult.declined``."""
    cost, settings = chunk.cost, chunk.settings
    screening = screen(cost, chunk.a, chunk.b, chunk.reg, settings, settings.may_read())
    failed = (screening.status & FAILED) != 0
    usable = usable_inputs(chunk.a, chunk.b, chunk.reg, failed, settings)
    moving_a = usable.a * screening.active_a
    moving_b = usable.b * screening.active_b
    reg = usable.reg[:, None]

    # Newton's steps do not keep f = g, so they treat a self term like any other problem.
    iteration_settings = settings.in_role("alone") if accelerator.is_newton else settings
    iteration = Iteration(cost, moving_a, moving_b, iteration_settings)
    # Newton's annealing starts above all the costs, since a trial would use up its few steps.
    seeks_far_costs = phase.budget > 1 and not (phase.is_trusted or accelerator.is_newton)
    cost_range = find_cost_range(
        cost, moving_a, moving_b, reg, screening.spread, settings, seeks_far_costs
    )
    last = run_loop(iteration, accelerator(iteration), reg, cost_range, init, phase)
    f = last.f.where(moving_a > 0, math.inf)
    g = last.g.where(moving_b > 0, math.inf)
    unfinished = (moving_b.amax(-1) > 0) & ~last.converged

    # The dual objective has an error of second order. An unfinished sample reports the primal one.
    regularized = _dual_objective(f, g, usable, settings) + last.duality_gap.where(unfinished, 0)
    regularized = regularized.masked_fill((screening.status & EMPTY) != 0, 0)
    regularized = saturate(regularized, settings.dtype).where(unfinished, regularized)

    overflows = (f.amax(-1) + g.amax(-1)).isnan()  # an unbalanced plan's mass can overflow
    failed = failed | iteration.over_rows.ranks.any(overflows)
    status = screening.status | unfinished.int() * NOT_CONVERGED
    result = masked_result(f, g, regularized, last.error, last.n_iter.contiguous(), status, failed)
    return result, last.declined


def _dual_objective(f: Tensor, g: Tensor, usable: Usable, settings: Settings) -> Tensor:
    """At potentials whose row sums are exact, as they are after every iteration."""
    (a, b, reg), (rows, columns) = usable, marginals(settings)
    over_rows = OverRows(settings)
    from_rows, from_columns = over_rows.ranks.sum(rows.dual(a, f))[:, 0], columns.dual(b, g)[:, 0]
    if settings.partial:
        return from_rows + from_columns - reg
    moved = over_rows.total(rows.sums(a, f).where(is_finite(f), 0))[:, 0]
    return from_rows + from_columns + reg * (over_rows.total(a)[:, 0] * b.sum(-1) - moved)
