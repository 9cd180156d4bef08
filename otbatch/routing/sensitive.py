"""Give more accuracy than ``tol`` to the samples whose outputs need it."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import refinement
from ..algorithm.batch import Batch
from ..algorithm.plan import extent
from ..algorithm.schedule import ROUNDED_MASS, SENSITIVE_RTOL, misses, promises_accuracy
from ..core.precision import DEFAULT_TOL, FLOAT32_PRODUCTS_TOL, TIGHTEST_TOL
from ..core.problem import Optimum, Result
from ..core.ranks import ranks_of
from ..core.status import EMPTY, FAILED, NOT_CONVERGED
from . import forward
from .engines import engine_for

_CLOSE = 0.1  # the L1 distance, over the mass, below which weights count as nearly equal


class Refinement(NamedTuple):
    """The potentials of all the samples, and masks (B,)."""

    f: Tensor
    g: Tensor
    is_refined: Tensor
    is_inaccurate: Tensor
    """The samples that could not be refined far enough."""


def refined(
    batch: Batch, f: Tensor, g: Tensor, field: str, suspects: Tensor | None = None
) -> Refinement:
    """Make the potentials accurate enough for this field. Only the ``suspects`` may not be."""
    is_refined = _find_loose(batch, f, g, field, suspects)
    samples = is_refined.nonzero()[:, 0]
    if not len(samples):
        return Refinement(f, g, is_refined, is_inaccurate=is_refined)

    # These settings select the forms that are exact in the working dtype.
    dtype = batch.settings.working_dtype
    exact = batch.settings._replace(dtype=dtype, tol=DEFAULT_TOL[dtype])
    loose = replace(batch.select(samples), settings=exact)
    f, g, is_inaccurate = f.clone(), g.clone(), torch.zeros_like(is_refined)
    rows = batch.pairs // g.shape[1]
    for part, chunk in loose.chunks(extra=refinement.system_size(rows, g.shape[1])):
        own = samples[part]
        f[own], g[own], is_solved = refinement.refine(chunk, f[own], g[own])
        is_inaccurate[own] = ~is_solved
    return Refinement(f, g, is_refined, _find_loose(batch, f, g, field, is_inaccurate))


def refined_for_reading(batch: Batch, optimum: Optimum, field: str) -> Refinement:
    """The same outside a backward pass, where a tuned engine first clears most samples."""
    f, g, is_tuned, _ = optimum
    engine = engine_for(batch, is_tuned)
    return refined(batch, f, g, field, engine.find_loose(batch, optimum, field) if engine else None)


def tolerances_for_close_weights(batch: Batch) -> Tensor | None:
    """Each sample's own tolerance, or None if ``tol`` serves them all.

    Between nearly equal weights, the little mass that must move can be most of the loss. So the
    error is measured against that mass.
    """
    settings = batch.settings
    is_square = ranks_of(settings).all_rows(batch.a.shape[1]) == batch.b.shape[1]
    is_loss = settings.role == "alone" and promises_accuracy(settings.stopping_tol())
    if not (is_square and is_loss and settings.weights == "any" and settings.tol > ROUNDED_MASS):
        return None
    moved = (ranks_of(settings).gather(batch.a) - batch.b).abs().sum(-1) / batch.b.sum(-1)
    is_close = (moved > 0) & (moved < _CLOSE)
    if not is_close.any():
        return None
    return (settings.tol * settings.widen(moved)).clamp_min(ROUNDED_MASS).where(is_close, math.inf)


def tighten(batch: Batch, result: Result, start: Tensor, tols: Tensor) -> Tensor:
    """Solve each converged sample again from ``start``, if it is not within its own tolerance.

    Return the samples that still are not.
    """
    settings = batch.settings
    is_converged = (result.status & (NOT_CONVERGED | FAILED | EMPTY)) == 0
    falls_short = is_converged & (result.error.clamp_min(TIGHTEST_TOL[settings.dtype]) > tols)
    decades, is_masked = 10 ** tols.log10().floor(), torch.zeros_like(falls_short)
    for tol in decades[falls_short].unique().tolist():
        samples = (falls_short & (decades == tol)).nonzero()[:, 0]
        dtype = settings.dtype if tol >= FLOAT32_PRODUCTS_TOL else settings.working_dtype
        tight = replace(batch.select(samples), settings=settings._replace(tol=tol, dtype=dtype))
        again = forward.solve(tight, start[samples])
        is_tuned = again.is_tuned & (dtype == settings.dtype)  # or else backward would round again
        again = again._replace(status=result.status[samples], is_tuned=is_tuned)
        is_masked[samples] = _crosses_a_mask(tight, again.g, result.g[samples])
        is_better = (again.error <= result.error[samples].clamp_min(tol)) & ~is_masked[samples]
        for field, update in zip(result, again, strict=True):
            field[samples[is_better]] = update[is_better]
    return falls_short & ~is_masked & misses(result.error, tols)


def _crosses_a_mask(batch: Batch, g: Tensor, earlier_g: Tensor) -> Tensor:
    """Whether the potentials have grown so far that the rounding of the weights would be paid."""
    growth = extent(g, batch.b) - extent(earlier_g, batch.b)
    return ROUNDED_MASS * growth > SENSITIVE_RTOL * batch.reg


def _find_loose(batch: Batch, f: Tensor, g: Tensor, field: str, suspects: Tensor | None) -> Tensor:
    if suspects is None:
        return refinement.find_loose(batch, f, g, field)
    is_loose = torch.zeros_like(suspects)
    if len(own := suspects.nonzero()[:, 0]):
        is_loose[own] = refinement.find_loose(batch.select(own), f[own], g[own], field)
    return is_loose
