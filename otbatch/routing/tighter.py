"""Solve some samples of a solved batch again, to a smaller error than ``tol``.

That is for nearly equal weights, for the terms of a small divergence (``otbatch.debiased``), and
for loose samples (``sensitive``). In the first two cases each sample gets a power of ten of its
own. An error below 2e-6 is solved for in float64.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..algorithm.batch import Batch
from ..algorithm.plan import extent
from ..algorithm.schedule import (
    CLOSE_WEIGHTS,
    FAR_GROWTH,
    ROUNDED_MASS,
    checks_close_weights,
    misses,
)
from ..core.precision import TIGHTEST_TOL
from ..core.problem import Result
from ..core.ranks import ranks_of
from ..core.status import EMPTY, FAILED, NOT_CONVERGED
from . import forward
from .route import route_of


def tolerances_for_close_weights(batch: Batch) -> Tensor | None:
    """Each sample's own tolerance, or None if ``tol`` serves them all.

    Between weights that nearly agree bin by bin, the little mass that must move can be most of the
    loss. So the error is measured against that mass.
    """
    settings = batch.settings
    if not checks_close_weights(settings):
        return None
    moved = _distance(ranks_of(settings).gather(batch.a), batch.b)
    if moved.min().item() >= CLOSE_WEIGHTS:
        return None
    is_close = (moved > ROUNDED_MASS) & (moved < CLOSE_WEIGHTS)
    if not is_close.any():
        return None
    return (settings.tol * settings.widen(moved)).clamp_min(ROUNDED_MASS).where(is_close, math.inf)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """The L1 distance between the two sides at unit mass. The shorter one is padded with zeros."""
    a, b = a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)
    if extra := a.shape[1] - b.shape[1]:
        a, b = pad(a, (0, max(-extra, 0))), pad(b, (0, max(extra, 0)))
    return torch.linalg.vector_norm(a - b, 1, -1)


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
        again = forward.solve(tight, route_of(tight), start[samples])
        is_wanted = ~_pays_a_far_cost(tight, again.g, result.g[samples])
        is_unfinished = (again.status & NOT_CONVERGED) != 0
        is_inaccurate[samples] = is_wanted & is_unfinished & misses(again.error, tols[samples])

        # A float32 kernel would round away the small difference of a divergence's gradients.
        is_wider = tight.settings.dtype != settings.dtype and settings.kind != "grid"
        may_stay_tuned = settings.role == "alone" or not is_wider
        is_tuned = again.is_tuned & result.is_tuned[samples] & may_stay_tuned
        n_iter = (result.n_iter[samples] + again.n_iter).clamp_max(settings.n_iter)
        again = again._replace(n_iter=n_iter, status=result.status[samples], is_tuned=is_tuned)
        is_better = is_wanted & (~is_unfinished | (again.error <= result.error[samples]))
        result.overwrite(samples[is_better], Result(*(t[is_better] for t in again)))
    return is_inaccurate & misses(result.error, tols)


def iterate_further(batch: Batch, f: Tensor, g: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """The potentials at this error. A sample that does not get there keeps its own."""
    tight = _at_tol(batch, tol)
    again = forward.solve(tight, route_of(tight), g)
    is_better = ((again.status & NOT_CONVERGED) == 0) & ~_pays_a_far_cost(batch, again.g, g)
    return again.f.where(is_better[:, None], f), again.g.where(is_better[:, None], g)


def _at_tol(batch: Batch, tol: float) -> Batch:
    settings = batch.settings
    dtype = (
        settings.dtype if tol >= 0.999 * TIGHTEST_TOL[settings.dtype] else settings.working_dtype
    )
    return replace(batch, settings=settings._replace(tol=tol, dtype=dtype))


def _pays_a_far_cost(batch: Batch, g: Tensor, earlier_g: Tensor) -> Tensor:
    """Whether the tighter solve is to be dropped; see ``FAR_GROWTH``."""
    return extent(g, batch.b) - extent(earlier_g, batch.b) > FAR_GROWTH * batch.reg
