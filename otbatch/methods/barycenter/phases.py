"""The barycenters of a flat batch, in one or two phases.

At a wide ``reg``, beyond about 1.5 squared pixels on an image, histograms that differ only in fine
detail have nearly the same debiased objective. Its exact minimum is then generally a set of spikes.
``conditioning`` finds such samples, and each is solved twice, with ``n_iter`` iterations each time:

1. At a *sharp* ``reg``: one that is small enough to resolve every bin, about one squared pixel.
2. At its own, with ``0.005 reg KL(barycenter, the first result)`` added to the objective. So its
   own ``reg`` sets the coarse shape, and this prior the detail.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithm.schedule import NEWTON_BUDGET, NEWTON_STEPS, factorise_after
from ...core.precision import divide, zero_nonfinite
from ...core.progress_log import ProgressLog
from ...core.status import INVALID, NOT_CONVERGED
from . import loop
from .conditioning import SINGULAR, WELL_CONDITIONED, conditioning
from .factorisation import MOST_CELLS
from .inputs import BarycenterBatch, PhaseRequest

_PRIOR_FLOOR = 2e-4  # mass that is spread over all bins, so that the prior rules none out
_MOST_FACTORISED = 2**14  # bins. A factorisation makes several passes over all their pairs.

_LEAST_TOL = 1e-9  # no tol is tightened beyond this


class BarycenterResult(NamedTuple):
    barycenter: Tensor
    """(B, n), of unit mass. It is NaN for an invalid sample, and 0 for an empty one."""
    iterates: Tensor
    """(B, 2, k + 1, n): at the sharp ``reg``, and at the sample's own."""
    error: Tensor
    status: Tensor


class SolvedPhase(NamedTuple):
    request: PhaseRequest
    reached: loop.LastIterate


def newton_patience(inputs: BarycenterBatch) -> int | None:
    """After how many iterations a factorisation takes over, if one may."""
    settings, bins = inputs.batch.settings, inputs.log_histograms.shape[-1]
    patience = factorise_after(min(bins, MOST_CELLS))
    if patience is None or bins > _MOST_FACTORISED:
        return None
    if settings.tol == 0 or settings.n_iter < NEWTON_BUDGET:
        return None
    return min(patience, settings.n_iter - NEWTON_STEPS)


def _converge(inputs: BarycenterBatch, request: PhaseRequest, start: Tensor | None) -> SolvedPhase:
    """Iterate, and then take Newton's steps on the slow samples."""
    settings, patience = inputs.batch.settings, newton_patience(inputs)
    samples, count, bins = inputs.log_histograms.shape
    shapes = (count + 1, bins), (1, bins), (1, 1)
    result = loop.LastIterate(*(request.reg.new_zeros(samples, *shape) for shape in shapes))
    log = ProgressLog("Barycenters", samples)
    log.waiting = samples
    for part, chunk in inputs.chunks(request, factorises=False):
        log.waiting -= len(part)
        if start is None:
            x, eps = loop.cold_start(chunk, settings.may_read())
        else:
            x, eps = start[part], chunk.reg
        reached = loop.by_iterations(chunk, x, eps, patience or settings.n_iter, settings, log)
        for output, update in zip(result, reached, strict=True):
            output[part] = update

    # Newton's method goes on from an iterate that is near. If that fails, it anneals afresh.
    for is_warm in (True, False) if patience else ():
        is_slow = ~(result.error <= request.tol)
        if is_warm:
            is_slow &= result.error <= max(loop.NEWTON_STAGE_TOLS)
        for part, chunk in inputs.chunks(request._replace(is_wanted=is_slow), factorises=True):
            x, eps = (result.x[part], chunk.reg) if is_warm else loop.cold_start(chunk, True)
            reached = loop.by_newton(chunk, x, eps, settings)
            is_better = ~(result.error[part] <= reached.error) & reached.error.isfinite()
            for output, update in zip(result, reached, strict=True):
                output[part] = update.where(is_better, output[part])
    return SolvedPhase(request, result)


def tightened_tol(inputs: BarycenterBatch, factor: float) -> float:
    tol = inputs.batch.settings.tol
    return max(factor * tol, min(tol, _LEAST_TOL))


def solve_phases(inputs: BarycenterBatch, tol: float, starts: Tensor | None) -> list[SolvedPhase]:
    """The solve at each sample's own ``reg``, after one at a sharp ``reg`` if any needs that."""
    sharp_start, start = (None, None) if starts is None else starts.unbind(1)
    reg, facts = inputs.reg, conditioning(inputs)
    tight = tightened_tol(inputs, SINGULAR / WELL_CONDITIONED)
    tols = torch.full_like(reg, tol).masked_fill_(facts.is_ill_conditioned, min(tol, tight))
    request = PhaseRequest(inputs.is_solved, reg, tols, None, torch.zeros_like(reg))
    if not facts.may_be_singular:
        return [_converge(inputs, request, start)]

    sharp_request = request._replace(is_wanted=facts.prior_weight > 0, reg=facts.sharp_reg)
    sharp = _converge(inputs, sharp_request, sharp_start)
    prior = zero_nonfinite(sharp.reached.barycenter)
    request = request._replace(
        log_prior=(prior + _PRIOR_FLOOR / prior.shape[-1]).log(),
        prior_weight=facts.prior_weight,
    )
    return [sharp, _converge(inputs, request, start)]


def largest_error(phases: list[SolvedPhase]) -> Tensor:
    """The largest of their errors, (B, 1, 1)."""
    return torch.stack(
        [reached.error.where(request.is_wanted, 0) for request, reached in phases]
    ).amax(0)


def solve(inputs: BarycenterBatch) -> BarycenterResult:
    phases = solve_phases(inputs, inputs.batch.settings.tol, None)
    (request, reached), error = phases[-1], largest_error(phases)
    status = inputs.status | (~(error <= request.tol)).int()[:, 0, 0] * NOT_CONVERGED

    barycenter = divide(reached.barycenter, reached.barycenter.sum(-1, keepdim=True))
    barycenter = barycenter.where(inputs.is_solved, 0)[:, 0]
    barycenter = barycenter.masked_fill((inputs.status == INVALID)[:, None], math.nan)
    iterates = torch.stack([phases[0].reached.x, reached.x], 1)
    return BarycenterResult(barycenter, iterates, error[:, 0, 0], status)
