"""The two ways to a barycenter: accelerated sweeps, and Newton's steps for the slow samples.

Both anneal. The debiased problem has no objective that a sweep must improve, so both judge a step
by its error. Per-sample numbers are (B, 1, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import zero_nonfinite
from ...core.problem import Settings
from ..accelerators import History
from ..schedule import FIRST_RADIUS, FIRST_RATIO, GROWTH, LEAST_RADIUS, SHRINKAGE, stage_patience
from .sweep import Jacobian, Mixture, Point, Sweep

_COOLING = 3.0
_HOTTEST = 1e3  # times reg. Costs beyond that are masks, which the start ignores.
_SETBACK = 4.0  # a step that multiplies the error by more is undone
_FORGIVENESS = 1.5  # of the least error after each such step, so that a plateau can be left
_STAGE_TOL = 0.03
_NEWTON_STAGE_TOL = 1e-3  # its steps are short unless a stage starts near its solution
_RIDGES = 0.3, 1.0  # times the error: the least, and the first
_RELIEF, _PENALTY = 2.0, 8.0  # of the ridge, after a step that is kept and one that is undone
_LEAST_RIDGE = 1e-13
_LONGEST_STEP = 1e3
# Debiasing undoes a blur. Detail that the blur shrinks by more than this is left as it is, since
# restoring it would turn a tiny error into spikes.
_BLURRED_AWAY = 1e-5


class Reached(NamedTuple):
    x: Tensor
    barycenter: Tensor
    error: Tensor


def extrapolate(history: History, x: Tensor, point: Point, accepted: Tensor) -> Tensor:
    """The way from the plain step's end to Anderson's. The barycenter weighs the residuals."""
    root = point.barycenter.sqrt().expand_as(x).flatten(1)
    end, mixture = history.record(x.flatten(1), point.correction.flatten(1), root, accepted[:, 0])
    if mixture is None:
        return torch.zeros_like(x)
    return zero_nonfinite(history.mixed_end(mixture).sub_(end)).view_as(x)


def first_eps(mixture: Mixture, spread: Tensor) -> Tensor:
    reg = mixture.reg
    return (spread / FIRST_RATIO).clamp(reg, _HOTTEST * reg)


def _cold_start(mixture: Mixture) -> Tensor:
    samples, count, bins = mixture.log_histograms.shape
    return mixture.reg.new_zeros(samples, count + 1, bins)


def _cooled(x: Tensor, ratio: Tensor) -> Tensor:
    """The iterate at ``eps / ratio``. Its common part ``d`` is a log of masses, and stays."""
    own = x[:, -1:]
    return own + (x - own) * ratio


def by_sweeps(mixture: Mixture, eps: Tensor, budget: int, settings: Settings) -> Reached:
    """A sample that has converged keeps its iterate. The last sweep is at ``reg``."""
    reg, may_read = mixture.reg, settings.may_read()
    eps = eps if budget > 1 else reg
    x = plain = anchor = _cold_start(mixture)
    sweep, history = Sweep(mixture, eps), History(x.flatten(1))
    least_error, age = torch.full_like(reg, math.inf), torch.zeros_like(reg)
    radius = torch.full_like(reg, FIRST_RADIUS)
    for count in range(1, budget + 1):
        point = sweep(x)
        finished = (eps == reg) & (point.error <= settings.tol)
        if count == budget or (settings.tol > 0 and finished.all()):
            break
        accepted = point.error < _SETBACK * least_error
        least_error = least_error.minimum(point.error).where(accepted, _FORGIVENESS * least_error)
        plain, age = (x - point.correction).where(accepted, plain), age + 1
        # Bins without mass move far, so each entry is held within the radius on its own.
        radius = (
            (GROWTH * radius)
            .where(accepted, radius / SHRINKAGE**2)
            .clamp(LEAST_RADIUS, FIRST_RADIUS)
        )
        proposal = plain + extrapolate(history, x, point, accepted).clamp_(-radius, radius)
        is_last = count == budget - 1
        x = x.where(finished, plain if is_last else proposal.where(accepted, plain))

        is_settled = (point.error < _STAGE_TOL) | (age >= stage_patience(settings.n_iter))
        cools = (eps > reg) & (is_settled | is_last)
        must_absorb = not may_read or bool(cools.any())
        if must_absorb:
            cooler = reg if is_last else (eps / _COOLING).maximum(reg)
            plain = _cooled(plain, eps / cooler).where(cools, plain)
            x, eps = plain.where(cools, x), cooler.where(cools, eps)
            least_error, age = least_error.masked_fill(cools, math.inf), age.masked_fill(cools, 0)
            history.forget(cools[:, 0])
        if must_absorb or (sweep.reach and not (x - anchor).abs().max() < sweep.reach):
            sweep, anchor = Sweep(mixture, eps), x
    return Reached(x, point.barycenter, point.error)


def by_newton(mixture: Mixture, eps: Tensor, steps: int, settings: Settings) -> Reached:
    """Two plain sweeps follow each step, and settle the bins that it has overshot."""

    def swept(x: Tensor) -> Tensor:
        return x - Sweep(mixture, eps)(x).correction

    reg, (least_ridge, first_ridge) = mixture.reg, _RIDGES
    x = plain = _cold_start(mixture)
    ridge, last_error = torch.full_like(reg, first_ridge), torch.full_like(reg, math.inf)
    best = Reached(x, x[:, :1], last_error)
    for _ in range(steps):
        accepted = Sweep(mixture, eps)(x).error < _SETBACK * last_error
        x = x.where(accepted, plain)
        ridge = (ridge / _RELIEF).clamp_min(least_ridge).where(accepted, _PENALTY * ridge)
        point = Sweep(mixture, eps)(x)
        is_best = (eps == reg) & (point.error < best.error) & (best.error > settings.tol)
        reached = x, point.barycenter, point.error
        best = Reached(*(new.where(is_best, old) for new, old in zip(reached, best, strict=True)))
        if (best.error <= settings.tol).all():
            break

        damping = (ridge * point.error).clamp(_LEAST_RIDGE, 1)
        step = Jacobian(mixture, eps, x, point).solve(-point.correction, damping, _BLURRED_AWAY)
        plain, x = (
            x - point.correction,
            swept(swept(x + step.clamp_(-_LONGEST_STEP, _LONGEST_STEP))),
        )
        cools, cooler = (
            (eps > reg) & (point.error < _NEWTON_STAGE_TOL),
            (eps / _COOLING).maximum(reg),
        )
        plain = _cooled(plain, eps / cooler).where(cools, plain)
        x, eps = plain.where(cools, x), cooler.where(cools, eps)
        last_error = point.error.masked_fill(cools, math.inf)
    return best
