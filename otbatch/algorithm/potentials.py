"""From a chunk of samples to their potentials and losses."""

import math

import torch
from torch import Tensor

from ..core.precision import saturate
from ..core.problem import Result, plan_reg, usable_inputs
from ..core.status import EMPTY, FAILED, NOT_CONVERGED
from .accelerators import Accelerator, Anderson
from .annealing import find_spread
from .batch import Batch, Chunk
from .loop import Leg, Loop
from .screening import screen
from .sweep import Sweep, utility


def solve(
    batch: Batch, init: Tensor | None, leg: Leg, accelerator: type[Accelerator] = Anderson
) -> Result:
    """Solve every sample."""
    parts = [
        _solve(chunk, None if init is None else init[samples], leg, accelerator)
        for samples, chunk in batch.chunks(stored=accelerator.needs_matrix)
    ]
    return Result(*(torch.cat(field) for field in zip(*parts, strict=True)))


def _solve(chunk: Chunk, init: Tensor | None, leg: Leg, accelerator: type[Accelerator]) -> Result:
    cost, a, b, reg, settings = chunk
    status, active_a, active_b, whole = screen(cost, a, b, reg, settings, settings.may_read())
    failed = (status & FAILED) != 0
    a, b, reg = usable_inputs(a, b, reg, failed, settings)
    moving_a, moving_b = a * active_a, b * active_b

    # Newton's steps do not keep f = g, so they treat a self term like any other problem.
    sweep_settings = settings.in_role("alone") if accelerator.leaps else settings
    sweep = Sweep(cost, moving_a, moving_b, sweep_settings)
    spread = find_spread(cost, moving_a, moving_b, reg[:, None], whole, settings)
    last = Loop(sweep, accelerator(sweep), reg[:, None], spread, init, leg).run()
    f, g = last.f.where(moving_a > 0, math.inf), last.g.where(moving_b > 0, math.inf)
    unfinished = (moving_b.amax(-1) > 0) & ~last.converged

    # Near the solution the dual objective is the more accurate. Elsewhere it is no plan's.
    rows = _row_sums(a, f, settings.rho_a)
    regularized = (
        _dot(a, utility(f, 1 / settings.rho_a, settings.rho_a == math.inf))
        + _dot(b, utility(g, 1 / settings.rho_b, settings.rho_b == math.inf))
        + reg * (a.sum(-1) * b.sum(-1) - rows.sum(-1))
        + last.duality_gap.where(unfinished, 0)
    ).masked_fill((status & EMPTY) != 0, 0)
    regularized = saturate(regularized, settings.dtype).where(unfinished, regularized)

    failed = failed | (f.amax(-1) + g.amax(-1)).isnan()  # an unbalanced plan can overflow
    f, g = (t.masked_fill(failed[:, None], math.nan) for t in (f, g))
    regularized, error = (t.masked_fill(failed, math.nan) for t in (regularized, last.error))
    status = status | unfinished.int() * NOT_CONVERGED
    return Result(f, g, torch.full_like(error, math.inf), regularized, error, last.n_iter, status)


def transport_cost(chunk: Chunk, f: Tensor, g: Tensor) -> Tensor:
    """``<P, C>``."""
    cost, a, b, reg, settings = chunk
    failed = f[:, 0].isnan()
    a, b, reg = usable_inputs(a, b, reg, failed, settings)
    reg = plan_reg(reg, g, b, settings)
    mean_costs = cost.mean_costs(g.where(g.isfinite() & (b > 0), -math.inf), b, reg)
    linear = _dot(_row_sums(a, f, settings.rho_a), mean_costs)
    return saturate(linear, settings.dtype).masked_fill(failed, math.nan)


def _row_sums(a: Tensor, f: Tensor, rho: float) -> Tensor:
    """Every sweep ends by making these exact."""
    return (a if rho == math.inf else a * (-f / rho).exp()).where(f.isfinite(), 0)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    return (weights * values.where(weights > 0, 0)).sum(-1)


def complete(chunk: Chunk, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Extend potentials to the empty bins, and make the row sums exact in the wide dtype."""
    cost, a, b, reg, settings = chunk
    failed = f[:, 0].isnan()
    a, b, reg = usable_inputs(a, b, reg, failed, settings)
    reg = plan_reg(reg, g, b, settings)
    known_a, known_b, eps = f.isfinite() & (a > 0), g.isfinite() & (b > 0), reg[:, None]
    rows, columns, _ = cost.survey(known_a, known_b, settings.may_read())
    logsumexp = cost.logsumexp(reg)

    def update(potential: Tensor, weights: Tensor, known: Tensor, transpose: bool) -> Tensor:
        rho = settings.rho_b if transpose else settings.rho_a
        h = (potential / eps + weights.log()).where(known, -math.inf)
        return -eps / (1 + eps / rho) * logsumexp(h, transpose)

    solved = known_a.any(-1, keepdim=True)
    new_f = update(g, b, known_b, False).where(solved & rows.isfinite(), f)
    if not (settings.may_read() and known_b.all()):
        g = update(f, a, known_a, True).where(solved & columns.isfinite() & ~known_b, g)
    return new_f, g
