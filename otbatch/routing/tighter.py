"""Solve some samples of a solved batch again, to a smaller error than ``tol``."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..algorithm.batch import Batch
from ..algorithm.plan import extent
from ..algorithm.schedule import (
    ROUNDED_MASS,
    SENSITIVE_RTOL,
    direct_after,
    misses,
    promises_accuracy,
)
from ..core.precision import TIGHTEST_TOL
from ..core.problem import Result, Settings
from ..core.ranks import ranks_of
from ..core.status import EMPTY, FAILED, NOT_CONVERGED
from . import forward
from .engines import engine_for

_CLOSE = 0.1  # the L1 distance, over the mass, below which weights count as nearly equal


def tolerances_for_close_weights(batch: Batch) -> Tensor | None:
    """Each sample's own tolerance, or None if ``tol`` serves them all.

    Between weights that nearly agree bin by bin, the little mass that must move can be most of the
    loss. So the error is measured against that mass.
    """
    settings = batch.settings
    is_promised = settings.role != "self" and promises_accuracy(settings.stopping_tol())
    if not (is_promised and settings.weights == "any" and settings.tol > ROUNDED_MASS):
        return None
    sides = ranks_of(settings).gather(batch.a), batch.b
    a, b = (weights / weights.sum(-1, keepdim=True) for weights in sides)
    common = min(a.shape[1], b.shape[1])
    moved = (a[:, :common] - b[:, :common]).abs().sum(-1)
    if a.shape != b.shape:
        moved += a[:, common:].sum(-1) + b[:, common:].sum(-1)
    is_close = (moved > ROUNDED_MASS) & (moved < _CLOSE)
    if not is_close.any():
        return None
    return (settings.tol * settings.widen(moved)).clamp_min(ROUNDED_MASS).where(is_close, math.inf)


def tighten(batch: Batch, result: Result, start: Tensor, tols: Tensor) -> Tensor:
    """Solve each converged sample again from ``start``, if it is not within its own tolerance.

    It overwrites the result, and returns the samples that still are not.
    """
    settings = batch.settings
    is_converged = (result.status & (NOT_CONVERGED | FAILED | EMPTY)) == 0
    falls_short = is_converged & (result.error.clamp_min(TIGHTEST_TOL[settings.dtype]) > tols)
    # Samples are solved together if their tolerances round down to the same power of ten.
    unit = TIGHTEST_TOL[torch.float32]
    decades = unit * 10 ** (1.001 * tols / unit).log10().floor()
    is_inaccurate = torch.zeros_like(falls_short)
    for tol in decades[falls_short].unique().tolist():
        samples = (falls_short & (decades == tol)).nonzero()[:, 0]
        tight = _at_tol(batch.select(samples), tol)
        again = forward.solve(tight, start[samples])
        is_wanted = ~_pays_a_far_cost(tight, again.g, result.g[samples])
        is_unfinished = (again.status & NOT_CONVERGED) != 0
        is_inaccurate[samples] = is_wanted & is_unfinished & misses(again.error, tols[samples])

        # A float32 kernel would round away the small difference of a divergence's gradients.
        is_wider = tight.settings.dtype != settings.dtype and settings.kind != "grid"
        may_stay_tuned = settings.role == "alone" or not is_wider
        is_tuned = again.is_tuned & result.is_tuned[samples] & may_stay_tuned
        again = again._replace(status=result.status[samples], is_tuned=is_tuned)
        is_better = is_wanted & (~is_unfinished | (again.error <= result.error[samples]))
        for field, update in zip(result, again, strict=True):
            field[samples[is_better]] = update[is_better]
    return is_inaccurate & misses(result.error, tols)


def further_tolerances(settings: Settings) -> list[float]:
    """The errors to which a loose sample is iterated in turn, before it gets Newton's steps.

    They settle the samples that are loose only because the blur is fine. Float32 kernels reach one
    of them. A grid is wide against ``reg``, and Numba solves it in float64.
    """
    tols = (1e-7, 1e-11) if settings.kind == "grid" else (TIGHTEST_TOL[torch.float32],)
    return [tol for tol in tols if tol < settings.tol]


def iterate_further(batch: Batch, f: Tensor, g: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """The potentials at this error. A sample that does not get there keeps its own."""
    settings, engine = batch.settings, engine_for(batch)
    if engine:
        budget = min(settings.n_iter, engine.capacity(batch), direct_after(g.shape[1]) or math.inf)
        tight = replace(batch, settings=settings._replace(tol=tol))
        again = engine.solve(tight, g, int(budget)).result
    else:
        again = forward.solve(_at_tol(batch, tol), g)
    is_better = ((again.status & NOT_CONVERGED) == 0) & ~_pays_a_far_cost(batch, again.g, g)
    return again.f.where(is_better[:, None], f), again.g.where(is_better[:, None], g)


def solve_afresh(batch: Batch, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The torch engine's potentials, from a cold start. If it fails, a sample keeps its own."""
    again = forward.solve(replace(batch, settings=batch.settings.on_torch()), None)
    is_solved = ((again.status & NOT_CONVERGED) == 0)[:, None]
    return again.f.where(is_solved, f), again.g.where(is_solved, g)


def _at_tol(batch: Batch, tol: float) -> Batch:
    settings = batch.settings
    dtype = (
        settings.dtype if tol >= 0.999 * TIGHTEST_TOL[settings.dtype] else settings.working_dtype
    )
    return replace(batch, settings=settings._replace(tol=tol, dtype=dtype))


def _pays_a_far_cost(batch: Batch, g: Tensor, earlier_g: Tensor) -> Tensor:
    """Whether the tighter solve has sent mass over a cost such as 1e9.

    That mass is below ``tol``, and may be only the weights' rounding, so the result is dropped.
    """
    growth = extent(g, batch.b) - extent(earlier_g, batch.b)
    return ROUNDED_MASS * growth > SENSITIVE_RTOL * batch.reg
