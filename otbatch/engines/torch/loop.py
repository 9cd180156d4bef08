"""The annealed, accelerated iteration. Every decision is a per-sample ``torch.where``."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...precision import DEFAULT_TOL, zero_nonfinite
from ..schedule import COLD_ERROR, COOLING, FIRST_RATIO, LAST_STAGE, STAGE_TOL, stage_patience
from .accelerators import Accelerator
from .sweep import Point, Sweep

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
    tol, may_read = settings.tol, settings.may_read
    anneals = sweep.cost.anneals and not settings.symmetric
    hottest = _snap(spread[..., None] / FIRST_RATIO, reg) if anneals else reg
    x, warm = _start(sweep, init, reg)
    eps = reg.where(warm, hottest)
    patience = stage_patience(budget)
    epoch = min(_EPOCH, patience)

    running = sweep.share.sum(-1, keepdim=True) > 0
    n_iter = torch.zeros_like(running, dtype=torch.int32)
    stage_start = torch.zeros_like(n_iter)
    fresh = plain = torch.ones_like(running)
    closing = torch.zeros_like(running)
    sizes = [x.shape[1], x.shape[1], sweep.log_a.shape[1], x.shape[1], 1, 1, 1]
    packed = x.new_zeros(len(x), sum(sizes))  # the best point, in one tensor for one `where`
    best = Point(*packed.split(sizes, -1))
    best.error.masked_fill_(running, math.inf)
    anchor, stale = x, True

    for count in range(1, budget + 1):
        if count == budget:  # a textbook step from the best point, at the requested reg
            x, eps = x.where(fresh, best.plain) * (eps / reg), reg
            best.error.masked_fill_(running, math.inf)
            plain, stale = torch.ones_like(plain), True
        if stale:
            sweep.cool(eps)
            reach, anchor, final, stale = sweep.logsumexp.reach, x, eps == reg, False
            low, high = anchor - reach, anchor + reach
        point = sweep(x if reach == math.inf else x.clamp(low, high))

        # A textbook step never makes things worse; NaN fails either comparison.
        accepted = running & (point.value + point.noise >= best.value.masked_fill(plain, -math.inf))
        packed = torch.cat(point, -1).where(accepted, packed)
        before, best = best, Point(*packed.split(sizes, -1))
        n_iter += running
        if tol > 0:
            # A sample stops after a textbook step, which settles the bins too light to count.
            close = final & (best.error <= best.noise.clamp(tol, max(tol, _WORST_NOISE)))
            running, closing = running & ~(close & closing), close
            if not running.any():
                break
        if count == budget:
            break

        continued = accepted & ~fresh
        step = accelerator.propose(before, best, accepted, continued)
        plain = ~continued | closing
        x = best.plain + step.masked_fill_(plain, 0)
        fresh = torch.zeros_like(fresh)

        if count % epoch == 0 or (count == 1 and init is not None):
            settled = (best.error < STAGE_TOL) | (count - stage_start >= patience)
            following = _snap(eps / COOLING, reg).where(settled, eps)
            target = best.plain
            if count == 1:
                poor = warm & ~(best.error < COLD_ERROR) & (hottest > reg)
                following, target = hottest.where(poor, following), target.masked_fill(poor, 0)
            fresh = running & (following != eps)
            x = (target * (eps / following)).where(fresh, x)
            eps, plain = following.where(fresh, eps), plain | fresh
            stage_start = stage_start.masked_fill(fresh, count)
            drifted = running & ((x - anchor).abs().amax(-1, keepdim=True) > reach / 2)
            stale = not may_read or bool((fresh | drifted).any())

    converged = (best.error <= best.noise.clamp_min(tol) * (tol > 0)) & (best.noise <= _WORST_NOISE)
    return Iterate(best.f * reg, best.g * reg, best.error[:, 0], n_iter[:, 0], converged[:, 0])


def _snap(eps: Tensor, reg: Tensor) -> Tensor:
    return eps.where(eps > LAST_STAGE * reg, reg)


def _start(sweep: Sweep, init: Tensor | None, reg: Tensor) -> tuple[Tensor, Tensor]:
    """The first iterate, and which samples it warms. An unknown entry starts lowest."""
    if init is None:
        return torch.zeros_like(sweep.share), torch.zeros_like(reg, dtype=torch.bool)
    known = init.isfinite() & ~sweep.empty_b
    x = init.where(known, init.where(known, math.inf).amin(-1, keepdim=True)) / reg
    return zero_nonfinite(x - x.amax(-1, keepdim=True)), known.any(-1, keepdim=True)
