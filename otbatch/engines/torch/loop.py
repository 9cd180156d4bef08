"""The annealed, accelerated iteration. Every decision is a per-sample ``torch.where``."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...precision import DEFAULT_TOL, zero_nonfinite
from ..schedule import (
    COLD_ERROR,
    COOLING,
    FIRST_RATIO,
    LAST_STAGE,
    LEAST_STAGE_TOL,
    RELAXATIONS,
    STAGE_SLOPE,
    STAGE_TOL,
    stage_patience,
)
from .accelerators import Accelerator
from .sweep import Sweep

_EPOCH = 3  # sweeps between chances to change stage: each change rebuilds the chunk's kernels

# Rounding may excuse an error up to this, and no more: beyond it the plan itself is noise.
_WORST_NOISE = DEFAULT_TOL[torch.float32]


class Iterate(NamedTuple):
    f: Tensor
    g: Tensor
    error: Tensor
    n_iter: Tensor
    converged: Tensor


def iterate(
    sweep: Sweep,
    accelerator: Accelerator,
    reg: Tensor,
    spread: Tensor,
    init: Tensor | None,
    budget: int,
) -> Iterate:
    """Run at most ``budget`` sweeps from ``g = init``, or from cold where that has no finite entry.

    Values are read on the host only to skip work that would change nothing.
    """
    settings, reg = sweep.settings, reg[:, None]
    tol, may_read = settings.tol, settings.may_read()
    anneals = sweep.cost.anneals and not settings.symmetric()
    hottest = _snap(spread[..., None] / FIRST_RATIO, reg) if anneals and budget > 1 else reg
    x, warm = _start(sweep, init, reg)
    eps, fallback = reg.where(warm, hottest), x  # the plain step from the last accepted iterate
    patience = stage_patience(settings.n_iter)
    epoch = 1 if accelerator.leaps else min(_EPOCH, patience)
    stage_tol = (STAGE_SLOPE * reg / hottest).clamp(LEAST_STAGE_TOL, STAGE_TOL)

    running = sweep.share.sum(-1, keepdim=True) > 0
    n_iter, stage_start = torch.zeros(2, len(x), 1, dtype=torch.int32, device=x.device)
    closing, bold = torch.zeros_like(running), running
    unguarded = floor = torch.full_like(reg, -math.inf)  # the value that the next sweep must reach
    count, stale = 0, True

    while True:
        if stale:
            sweep.cool(eps)
            reach, anchor = sweep.logsumexp.reach, x
            low, high = x - reach, x + reach
        elif reach < math.inf:
            x = x.clamp(low, high)
        first = count == 0 and init is not None  # one sweep judges a warm start
        relaxes = sweep.can_relax() and not (accelerator.leaps or first)
        relaxes = relaxes and count + len(RELAXATIONS) < budget - 1
        if relaxes:
            moving, count = running > closing, count + len(RELAXATIONS)
            if tol == 0 or moving.any():
                step, error = sweep.relax(x, bold)
                x = x.addcmul(step, moving)
                x = x if reach == math.inf else x.clamp_(low, high)
                n_iter.add_(moving, alpha=len(RELAXATIONS))
                closing = closing | (moving & (error <= tol)) if tol > 0 else closing
        point, count = sweep(x), count + 1
        if stale:
            noise, stale = sweep.noise(point), False
            bar = noise.clamp(tol, max(tol, _WORST_NOISE)).where(eps == reg, -1)
        n_iter += running
        guarded = accepted = point.value >= floor  # which NaN never is
        if tol > 0:
            # A sample stops after a plain step, which settles the bins too light to count.
            close = point.error <= bar
            running, closing = running > (close & closing), close & accepted
            guarded = accepted > closing
        if count == budget or (tol > 0 and not running.any()):
            break

        plain, proposal = accelerator.propose(x, point, accepted)
        fallback = plain.where(accepted, fallback)
        following = proposal.where(guarded, fallback)
        floor = (point.value - noise).where(guarded, unguarded)

        last, bold = count == budget - 1, guarded
        if last or ((anneals or reach < math.inf) and (first or relaxes or count % epoch == 0)):
            settled = (accepted & (point.error < stage_tol)) | (count - stage_start >= patience)
            cooler, start = reg if last else _snap(eps / COOLING, reg).where(settled, eps), fallback
            if first and not last:
                poor = warm & ~(point.error < COLD_ERROR) & (hottest > reg)
                cooler, start = hottest.where(poor, cooler), start.masked_fill(poor, 0)
            fresh = running if last else running & (cooler != eps)
            following = (start * (eps / cooler)).where(fresh, following)
            eps, floor = cooler.where(fresh, eps), unguarded.where(fresh, floor)
            stage_start, bold = stage_start.masked_fill(fresh, count), bold | fresh
            accelerator.forget(fresh)
            drifted = running & ((following - anchor).abs().amax(-1, keepdim=True) > reach / 2)
            stale = not may_read or bool((fresh | drifted).any())
        # A frozen sample keeps its iterate, so every later sweep finds the same point there.
        x = following.where(running, x)

    noise = sweep.noise(point)
    converged = (point.error <= noise.clamp_min(tol) * (tol > 0)) | (closing & ~running)
    solved = converged & (noise <= _WORST_NOISE)
    return Iterate(
        -reg * point.minus_f, reg * point.g, point.error[:, 0], n_iter[:, 0], solved[:, 0]
    )


def _snap(eps: Tensor, reg: Tensor) -> Tensor:
    return eps.where(eps > LAST_STAGE * reg, reg)


def _start(sweep: Sweep, init: Tensor | None, reg: Tensor) -> tuple[Tensor, Tensor]:
    """The first iterate, and which samples it warms. An unknown entry starts lowest."""
    if init is None:
        return torch.zeros_like(sweep.share), torch.zeros_like(reg, dtype=torch.bool)
    known = init.isfinite() & ~sweep.empty_b
    x = init.where(known, init.where(known, math.inf).amin(-1, keepdim=True)) / reg
    return zero_nonfinite(x - x.amax(-1, keepdim=True)), known.any(-1, keepdim=True)
