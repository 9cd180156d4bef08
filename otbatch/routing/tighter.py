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
from ..core.precision import FLOAT32_PRODUCTS_TOL, TIGHTEST_TOL
from ..core.problem import Result
from ..core.ranks import ranks_of
from ..core.status import EMPTY, FAILED, NOT_CONVERGED
from . import forward
from .engines import engine_for

_CLOSE = 0.1  # the L1 distance, over the mass, below which weights count as nearly equal
_GRID_TOL = 1e-7  # a grid is wide against reg, and Numba solves it in float64


def tolerances_for_close_weights(batch: Batch) -> Tensor | None:
    """Each sample's own tolerance, or None if ``tol`` serves them all.

    Between nearly equal weights, the little mass that must move can be most of the loss. So the
    error is measured against that mass.
    """
    settings, ranks = batch.settings, ranks_of(batch.settings)
    is_square = ranks.all_rows(batch.a.shape[1]) == batch.b.shape[1]
    is_promised = settings.role != "self" and promises_accuracy(settings.stopping_tol())
    if not (
        is_square and is_promised and settings.weights == "any" and settings.tol > ROUNDED_MASS
    ):
        return None
    a, b = (weights / weights.sum(-1, keepdim=True) for weights in (ranks.gather(batch.a), batch.b))
    moved = (a - b).abs().sum(-1)
    is_close = (moved > 0) & (moved < _CLOSE)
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
    decades, is_masked = 10 ** tols.log10().floor(), torch.zeros_like(falls_short)
    for tol in decades[falls_short].unique().tolist():
        samples = (falls_short & (decades == tol)).nonzero()[:, 0]
        tight = _at_tol(batch.select(samples), tol)
        again = forward.solve(tight, start[samples])
        # A float32 kernel would round away the small difference of a divergence's gradients.
        may_stay_tuned = (
            settings.role == "alone"
            or settings.kind == "grid"
            or tight.settings.dtype == settings.dtype
        )
        is_tuned = again.is_tuned & result.is_tuned[samples] & may_stay_tuned
        again = again._replace(status=result.status[samples], is_tuned=is_tuned)
        is_masked[samples] = _crosses_a_mask(tight, again.g, result.g[samples])
        is_better = (again.error <= result.error[samples].clamp_min(tol)) & ~is_masked[samples]
        for field, update in zip(result, again, strict=True):
            field[samples[is_better]] = update[is_better]
    return falls_short & ~is_masked & misses(result.error, tols)


def iterate_further(batch: Batch, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The potentials at the least error that float32 kernels reach, where they get there.

    That is enough for most samples that are loose only because the blur is fine.
    """
    settings, engine = batch.settings, engine_for(batch)
    tol = _GRID_TOL if settings.kind == "grid" else TIGHTEST_TOL[torch.float32]
    if settings.tol <= tol:
        return f, g
    if engine:
        budget = min(settings.n_iter, engine.capacity(batch), direct_after(g.shape[1]) or math.inf)
        tight = replace(batch, settings=settings._replace(tol=tol))
        again = engine.solve(tight, g, int(budget)).result
    else:
        again = forward.solve(_at_tol(batch, tol), g)
    is_better = ((again.status & NOT_CONVERGED) == 0) & ~_crosses_a_mask(batch, again.g, g)
    return again.f.where(is_better[:, None], f), again.g.where(is_better[:, None], g)


def _at_tol(batch: Batch, tol: float) -> Batch:
    settings = batch.settings
    dtype = settings.dtype if tol >= FLOAT32_PRODUCTS_TOL else settings.working_dtype
    return replace(batch, settings=settings._replace(tol=tol, dtype=dtype))


def _crosses_a_mask(batch: Batch, g: Tensor, earlier_g: Tensor) -> Tensor:
    """Whether the potentials have grown so far that the rounding of the weights would be paid."""
    growth = extent(g, batch.b) - extent(earlier_g, batch.b)
    return ROUNDED_MASS * growth > SENSITIVE_RTOL * batch.reg
