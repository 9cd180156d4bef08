"""Barycenters of a flat batch, and their gradients.

At a wide ``reg`` the debiased objective does not determine fine detail; see ``conditioning``. Such
a sample is solved twice: at a sharp ``reg``, and then at its own with a weak pull to that result.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import TIGHTEST_TOL, divide, zero_nonfinite
from ...core.status import INVALID, NOT_CONVERGED
from ..schedule import NEWTON_BUDGET, NEWTON_STEPS, direct_after
from . import loop, rule
from .conditioning import SINGULAR, WELL_CONDITIONED, conditioning
from .factorisation import MOST_CELLS
from .inputs import Goal, Mixtures

_PRIOR_FLOOR = 2e-4  # mass that is spread over all bins, so that the prior rules none out
_MOST_FACTORISED = 2**14  # bins. A factorisation makes several passes over all their pairs.

# A gradient depends on which bins are empty and which clusters trade mass, and an error of tol does
# not settle that. So the backward pass first goes on to tol times this factor.
_GRADIENT_FACTOR = 1e-5
_LARGE_GRADIENT_FACTOR = 1e-3  # beyond MOST_CELLS bins, each of which matters less
# It is NOT_CONVERGED unless it gets this many times below tol. Its linear system has no kinks, and
# may stop this many times above its aim.
_GRADIENT_MARGIN = 100
_LEAST_TOL = 1e-9  # no tol is tightened beyond this


class Solved(NamedTuple):
    barycenter: Tensor
    """(B, n), of unit mass. It is NaN for an invalid sample, and 0 for an empty one."""
    iterates: Tensor
    """(B, 2, k + 1, n): at the sharp ``reg``, and at the sample's own."""
    error: Tensor
    status: Tensor


class _Phase(NamedTuple):
    goal: Goal
    reached: loop.Reached


def _patience(mixtures: Mixtures) -> int | None:
    """After how many iterations a factorisation takes over, if one may."""
    settings, bins = mixtures.batch.settings, mixtures.log_histograms.shape[-1]
    patience = direct_after(min(bins, MOST_CELLS))
    if patience is None or bins > _MOST_FACTORISED:
        return None
    if settings.tol == 0 or settings.n_iter < NEWTON_BUDGET:
        return None
    return min(patience, settings.n_iter - NEWTON_STEPS)


def _converge(mixtures: Mixtures, goal: Goal, start: Tensor | None) -> _Phase:
    """By iterations, and by Newton's steps for the slow samples."""
    settings, patience = mixtures.batch.settings, _patience(mixtures)
    samples, count, bins = mixtures.log_histograms.shape
    shapes = (count + 1, bins), (1, bins), (1, 1)
    result = loop.Reached(*(goal.reg.new_zeros(samples, *shape) for shape in shapes))
    for part, mixture in mixtures.chunks(goal, factorises=False):
        if start is None:
            x, eps = loop.cold_start(mixture, settings.may_read())
        else:
            x, eps = start[part], mixture.reg
        reached = loop.by_iterations(mixture, x, eps, patience or settings.n_iter, settings)
        for output, update in zip(result, reached, strict=True):
            output[part] = update

    # Newton's method goes on from an iterate that is near. If that fails, it anneals afresh.
    for is_warm in (True, False) if patience else ():
        is_slow = ~(result.error <= goal.tol)
        if is_warm:
            is_slow &= result.error <= max(loop.NEWTON_STAGE_TOLS)
        for part, mixture in mixtures.chunks(goal._replace(is_wanted=is_slow), factorises=True):
            x, eps = (result.x[part], mixture.reg) if is_warm else loop.cold_start(mixture, True)
            reached = loop.by_newton(mixture, x, eps, settings)
            is_better = ~(result.error[part] <= reached.error) & reached.error.isfinite()
            for output, update in zip(result, reached, strict=True):
                output[part] = update.where(is_better, output[part])
    return _Phase(goal, result)


def _tightened(mixtures: Mixtures, factor: float) -> float:
    tol = mixtures.batch.settings.tol
    return max(factor * tol, min(tol, _LEAST_TOL))


def _phases(mixtures: Mixtures, tol: float, starts: Tensor | None) -> list[_Phase]:
    """The solve at each sample's own ``reg``, after one at a sharp ``reg`` if any needs that."""
    sharp_start, start = (None, None) if starts is None else starts.unbind(1)
    reg, facts = mixtures.reg, conditioning(mixtures)
    tight = _tightened(mixtures, SINGULAR / WELL_CONDITIONED)
    tols = torch.full_like(reg, tol).masked_fill_(facts.is_ill_conditioned, min(tol, tight))
    goal = Goal(mixtures.is_solved, reg, tols, None, torch.zeros_like(reg))
    if not facts.may_be_singular:
        return [_converge(mixtures, goal, start)]

    sharp_goal = goal._replace(is_wanted=facts.prior_weight > 0, reg=facts.sharp_reg)
    sharp = _converge(mixtures, sharp_goal, sharp_start)
    prior = zero_nonfinite(sharp.reached.barycenter)
    goal = goal._replace(
        log_prior=(prior + _PRIOR_FLOOR / prior.shape[-1]).log(),
        prior_weight=facts.prior_weight,
    )
    return [sharp, _converge(mixtures, goal, start)]


def _error(phases: list[_Phase]) -> Tensor:
    """The largest of their errors, (B, 1, 1)."""
    return torch.stack([reached.error.where(goal.is_wanted, 0) for goal, reached in phases]).amax(0)


def solve(mixtures: Mixtures) -> Solved:
    phases = _phases(mixtures, mixtures.batch.settings.tol, None)
    (goal, reached), error = phases[-1], _error(phases)
    status = mixtures.status | (~(error <= goal.tol)).int()[:, 0, 0] * NOT_CONVERGED

    barycenter = divide(reached.barycenter, reached.barycenter.sum(-1, keepdim=True))
    barycenter = barycenter.where(mixtures.is_solved, 0)[:, 0]
    barycenter = barycenter.masked_fill((mixtures.status == INVALID)[:, None], math.nan)
    iterates = torch.stack([phases[0].reached.x, reached.x], 1)
    return Solved(barycenter, iterates, error[:, 0, 0], status)


def _pull_back(mixtures: Mixtures, phase: _Phase, grad_output: Tensor) -> rule.Pulled:
    settings, patience, x = mixtures.batch.settings, _patience(mixtures), phase.reached.x
    likes = mixtures.log_histograms, mixtures.masses, grad_output, mixtures.total
    result = rule.Pulled(*map(torch.zeros_like, likes))

    def run(goal: Goal, budget: int, factorises: bool) -> None:
        for part, mixture in mixtures.chunks(goal, factorises):
            pulled = rule.pull_back(
                mixture, x[part], grad_output[part], budget, factorises, settings.tol > 0
            )
            is_better = ~(result.residual[part] <= pulled.residual) | (not factorises)
            for output, update in zip(result, pulled, strict=True):
                output[part] = update.where(is_better & goal.is_wanted[part], output[part])

    tol = (_GRADIENT_MARGIN * phase.goal.tol).clamp_max(settings.tol)
    goal = phase.goal._replace(tol=tol.clamp_min(TIGHTEST_TOL[x.dtype]))
    run(goal, patience or settings.n_iter, factorises=False)
    if patience:
        slow = goal._replace(is_wanted=~(result.residual <= goal.tol))
        run(slow, NEWTON_STEPS, factorises=True)
    return result


def _at_empty_bins(mixtures: Mixtures, in_histograms: Tensor, grad_output: Tensor) -> Tensor:
    """Correct the gradient of the samples whose histograms with weight are all the same.

    Their debiased barycenter is that histogram, so it gains whatever an empty bin gains. The
    optimality condition cannot show this: it is degenerate there, and would keep the bin empty.
    """
    histograms, weights = mixtures.log_histograms.exp(), mixtures.weights
    common = histograms.where(weights > 0, 0).amax(1, keepdim=True)
    is_same = ((histograms == common) | (weights == 0)).flatten(1).all(-1)[:, None, None]
    grad_output = zero_nonfinite(grad_output)
    exact = weights * (grad_output - (common * grad_output).sum(-1, keepdim=True))
    return exact.where(is_same & (common == 0), in_histograms)


def pull_back(
    mixtures: Mixtures, iterates: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients in the histograms and weights as they were given, and the residual."""
    tol, grad_output = mixtures.batch.settings.tol, grad_output[:, None]
    factor = _GRADIENT_FACTOR if iterates.shape[-1] <= MOST_CELLS else _LARGE_GRADIENT_FACTOR
    tighter = _tightened(mixtures, factor)
    phases = _phases(mixtures, tighter, iterates)

    pulls = [_pull_back(mixtures, phases[-1], grad_output)]
    if len(phases) > 1:
        pulls.append(_pull_back(mixtures, phases[0], pulls[0].prior))
    in_histograms = torch.stack([own.histograms for own in pulls]).sum(0)
    in_weights = torch.stack([own.weights for own in pulls]).sum(0)
    error = _error(phases) * (_GRADIENT_MARGIN if _GRADIENT_MARGIN * tighter <= tol else 1)
    residual = torch.stack([error, *(own.residual for own in pulls)]).amax(0)
    if mixtures.debias:
        in_histograms = _at_empty_bins(mixtures, in_histograms, grad_output)
    return (
        (in_histograms / mixtures.masses).where(mixtures.is_used, 0),
        (in_weights / mixtures.total).where(mixtures.is_used, 0)[..., 0],
        residual.where(mixtures.is_solved, 0)[:, 0, 0],
    )
