"""From a chunk of samples to their potentials and losses."""

import math

import torch
from torch import Tensor

from ...batch import Batch, Chunk
from ...precision import zero_nonfinite
from ...problem import Result, usable_inputs
from ...screening import screen
from ...status import EMPTY, FAILED, NOT_CONVERGED
from .accelerators import Anderson, Newton
from .loop import iterate
from .sweep import Sweep, utility


def solve(batch: Batch, init: Tensor | None, budget: int, newton: bool = False) -> Result:
    """Solve every sample, with Anderson's or Newton's steps."""
    parts = [
        _solve(chunk, None if init is None else init[samples], budget, newton)
        for samples, chunk in batch.chunks(stored=newton)
    ]
    return Result(*(torch.cat(field) for field in zip(*parts, strict=True)))


def _solve(chunk: Chunk, init: Tensor | None, budget: int, newton: bool) -> Result:
    cost, a, b, reg, settings = chunk
    status, active_a, active_b, spread = screen(cost, a, b, reg, settings, settings.may_read())
    failed = (status & FAILED) != 0
    a, b, reg = usable_inputs(a, b, reg, failed, settings)
    moving_a, moving_b = a * active_a, b * active_b

    sweep = Sweep(cost, moving_a, moving_b, settings.in_role("alone") if newton else settings)
    accelerator = Newton(sweep) if newton else Anderson(sweep)
    f, g, error, n_iter, converged = iterate(sweep, accelerator, reg, spread, init, budget)
    f, g = f.where(moving_a > 0, math.inf), g.where(moving_b > 0, math.inf)

    rows = _row_sums(a, f, settings.rho_a)
    regularized = (
        _dot(a, utility(f, 1 / settings.rho_a, settings.rho_a == math.inf))
        + _dot(b, utility(g, 1 / settings.rho_b, settings.rho_b == math.inf))
        + reg * (a.sum(-1) * b.sum(-1) - rows.sum(-1))
    ).masked_fill((status & EMPTY) != 0, 0)

    failed = failed | (f.amax(-1) + g.amax(-1)).isnan()  # an unbalanced plan can overflow
    f, g = (t.masked_fill(failed[:, None], math.nan) for t in (f, g))
    regularized, error = (t.masked_fill(failed, math.nan) for t in (regularized, error))
    status = status | ((moving_b.amax(-1) > 0) > converged).int() * NOT_CONVERGED
    return Result(f, g, torch.full_like(error, math.inf), regularized, error, n_iter, status)


def transport_cost(chunk: Chunk, f: Tensor, g: Tensor) -> Tensor:
    """``<P, C>``, from ``C = f + g - reg log K``."""
    cost, a, b, reg, settings = chunk
    failed = f[:, 0].isnan()
    a, b, reg = usable_inputs(a, b, reg, failed, settings)
    kernel = cost.kernel(f, g, reg)
    columns = b * kernel.product(a[:, None], transpose=True)[:, 0]
    entropy = _dot(a, kernel.product(b[:, None], power=1)[:, 0])
    total = _dot(_row_sums(a, f, settings.rho_a), f) + _dot(columns, zero_nonfinite(g))
    return (total - reg * entropy).masked_fill(failed, math.nan)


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
