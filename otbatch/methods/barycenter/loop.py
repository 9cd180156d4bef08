"""The two ways to a barycenter: accelerated iterations, and Newton's steps for the slow samples.

Both anneal. The debiased problem has no objective that an iteration must improve, so both judge a
step by its error. That is why barycenters have a loop and an iterate (``iteration``) of their own,
and share with the solver only the forms of a cost and Anderson's ``History``.

Beyond 256 bins, ``factorisation`` works on 256 cells of neighbouring bins, and only preconditions
an iterative solve of each Newton step. Per-sample numbers are (B, 1, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithm.accelerators import History
from ...algorithm.schedule import (
    FIRST_RADIUS,
    FIRST_RATIO,
    GROWTH,
    LEAST_RADIUS,
    NEWTON_STEPS,
    SHRINKAGE,
    stage_patience,
)
from ...core.problem import Settings
from ...core.progress_log import ProgressLog
from .chunk import BarycenterChunk
from .factorisation import Factorisation, cells_of
from .iteration import BarycenterIteration, BarycenterUpdate, extrapolate, plain_step
from .jacobian import Jacobian

_COOLING = 3.0
_HOTTEST = 1e3  # times reg. Costs beyond that are masks, which the start ignores.
_SETBACK = 4.0  # a step that multiplies the error by more is undone
_FORGIVENESS = 1.5  # of the least error after each such step, so that a plateau can be left
_STAGE_TOL = 0.03

# Mass that a stage leaves on the wrong side of a gap takes many of Newton's steps to cross it
# later. So their stages end at tol, within these bounds.
NEWTON_STAGE_TOLS = 1e-6, 1e-4
_LEAST_RIDGE_FACTOR, _FIRST_RIDGE_FACTOR = 0.3, 1.0  # the ridge is such a factor times the error
_RELIEF, _PENALTY = 2.0, 8.0  # of the ridge, after a step that is kept and one that is undone
_LEAST_RIDGE = 1e-13
_DEBIASING_RIDGE = 1e-5  # bins that nearly coincide would otherwise turn a tiny error into spikes
_LONGEST_STEP = 1e3
_PROGRESS, _IDLE_STEPS = 0.8, 12  # a sample gives up if so many steps do not bring this share
# A step on cells is refined by iteration, and more iterations follow it to settle each cell's bins.
_STEP_ACCURACY, _STEP_ITERATIONS, _SETTLING_ITERATIONS = 0.1, 30, 21


class LastIterate(NamedTuple):
    x: Tensor
    barycenter: Tensor
    error: Tensor


def cold_start(chunk: BarycenterChunk, may_read: bool) -> tuple[Tensor, Tensor]:
    """The first iterate, and the first ``eps`` of annealing."""
    samples, count, bins = chunk.log_histograms.shape
    form, reg = chunk.forms[1], chunk.reg
    x = reg.new_zeros(samples, count + 1, bins)
    if chunk.log_prior is not None:
        x[:, -1:] = chunk.log_prior.where(chunk.prior_weight > 0, 0)
    if not form.anneals:
        return x, reg
    live = torch.ones_like(x[:, 0], dtype=torch.bool)
    spread = form.survey(live, live, may_read).spread.reshape(-1, 1, 1)
    return x, (spread / FIRST_RATIO).clamp(reg, _HOTTEST * reg)


def _cooled(x: Tensor, ratio: Tensor) -> Tensor:
    """The iterate at ``eps / ratio``. Its last row ``d`` is a log of masses, and stays."""
    return torch.cat([x[:, :-1] * ratio, x[:, -1:]], 1)


def by_iterations(
    chunk: BarycenterChunk,
    x: Tensor,
    eps: Tensor,
    budget: int,
    settings: Settings,
    log: ProgressLog | None = None,
) -> LastIterate:
    """A sample that has converged keeps its iterate. The last iteration is at ``reg``.

    Without debiasing, every second step is over-relaxed and is not judged. That gains as much as an
    extrapolation, for less work. With debiasing it would take a fifth more iterations.
    """
    reg = chunk.reg
    eps = eps if budget > 1 else reg
    plain = anchor = x
    iteration, history = BarycenterIteration(chunk, eps), History(x.flatten(1))
    least_error, stage_start = torch.full_like(reg, math.inf), torch.zeros_like(reg)
    radius = leeway = torch.full_like(reg, FIRST_RADIUS)
    for count in range(1, budget + 1):
        if not chunk.debias and count % 2 == 0 and count < budget - 1:
            x = iteration.over_relaxed(x, leeway)
            continue
        point = iteration(x)
        finished = (eps == reg) & (point.error <= chunk.tol)
        if log and log.is_due():
            log.write_chunk(count, point.error, ~finished, settings.may_read())
        if count == budget or (settings.tol > 0 and finished.all()):
            break
        is_last = count == budget - 1
        accepted = point.error < _SETBACK * least_error
        least_error = least_error.minimum(point.error).where(accepted, _FORGIVENESS * least_error)
        radius = (GROWTH * radius).where(accepted, radius / SHRINKAGE**2)
        radius = radius.clamp_(LEAST_RADIUS, FIRST_RADIUS)
        leeway = radius * (accepted & ~finished & (not is_last))  # 0 leaves the plain step
        end = plain_step(chunk, x, point)
        plain = end.where(accepted, plain)
        x = x.where(finished, extrapolate(chunk, history, x, end, point, leeway).add_(plain))

        is_overdue = stage_start <= count - stage_patience(settings.n_iter)
        cools = (eps > reg) & ((point.error < _STAGE_TOL) | is_overdue | is_last)
        must_absorb = not chunk.may_read or bool(cools.any())
        if must_absorb:
            cooler = reg if is_last else (eps / _COOLING).maximum(reg)
            plain = _cooled(plain, eps / cooler).where(cools, plain)
            x, eps = plain.where(cools, x), cooler.where(cools, eps)
            least_error = least_error.masked_fill(cools, math.inf)
            stage_start = stage_start.masked_fill(cools, count)
            history.forget(cools[:, 0])
        if must_absorb or (iteration.reach and not (x - anchor).abs().max() < iteration.reach):
            iteration, anchor = BarycenterIteration(chunk, eps), x
    return LastIterate(x, point.barycenter, point.error)


def by_newton(chunk: BarycenterChunk, x: Tensor, eps: Tensor, settings: Settings) -> LastIterate:
    """It anneals without debiasing, which is ill-conditioned in the hot stages."""
    anneals = eps > chunk.reg
    if chunk.debias and anneals.any():
        blurred = chunk._replace(debias=False, tol=chunk.tol.clamp(*NEWTON_STAGE_TOLS))
        x, eps = _newton_steps(blurred, x, eps, settings).x.where(anneals, x), chunk.reg
    return _newton_steps(chunk, x, eps, settings)


def _newton_steps(
    chunk: BarycenterChunk, x: Tensor, eps: Tensor, settings: Settings
) -> LastIterate:
    """The best iterate at ``reg``. A step that is undone gives way to a plain iteration."""
    reg = chunk.reg
    plain, cells, stage_tol = x, cells_of(chunk), chunk.tol.clamp(*NEWTON_STAGE_TOLS)
    ridge, idle = torch.full_like(reg, _FIRST_RIDGE_FACTOR), torch.zeros_like(reg)
    last_error = milestone = torch.full_like(reg, math.inf)
    best = LastIterate(x, x[:, :1], last_error)
    is_active = torch.ones_like(reg, dtype=torch.bool)
    log = ProgressLog("Newton's method for barycenters", len(x))
    for count in range(1, NEWTON_STEPS + 1):
        point = BarycenterIteration(chunk, eps)(x)
        accepted = point.error < _SETBACK * last_error
        if not accepted.all():
            x = x.where(accepted, plain)
            point = BarycenterIteration(chunk, eps)(x)
        if log.is_due():
            log.write_chunk(count, point.error, is_active, may_read=True)
        is_best = is_active & (eps == reg) & (point.error < best.error)
        reached = x, point.barycenter, point.error
        best = LastIterate(
            *(new.where(is_best, old) for new, old in zip(reached, best, strict=True))
        )
        progresses = point.error < _PROGRESS * milestone
        milestone, idle = point.error.where(progresses, milestone), (idle + 1) * ~progresses
        is_stuck = idle >= _IDLE_STEPS
        is_active &= (best.error > chunk.tol) & ~(is_stuck & (eps == reg))
        if not is_active.any():
            break

        ridge = (ridge / _RELIEF).clamp_min(_LEAST_RIDGE_FACTOR).where(accepted, _PENALTY * ridge)
        damping = (ridge * point.error).clamp(_LEAST_RIDGE, 1)
        plain = plain_step(chunk, x, point)
        x = _newton_step(chunk._replace(reg=eps), x, point, cells, damping, settings)

        cools = (eps > reg) & ((point.error < stage_tol) | is_stuck)
        cooler = (eps / _COOLING).maximum(reg)
        plain = _cooled(plain, eps / cooler).where(cools, plain)
        x, eps = plain.where(cools, x), cooler.where(cools, eps)
        last_error = point.error.masked_fill(cools, math.inf)
        milestone = milestone.masked_fill(cools, math.inf)
    return best


def _newton_step(
    chunk: BarycenterChunk,
    x: Tensor,
    point: BarycenterUpdate,
    cells: Tensor,
    ridge: Tensor,
    settings: Settings,
) -> Tensor:
    """The next iterate. Two plain iterations then settle the bins that the step overshot."""
    slack = point.correction[:, -1:].abs() + _DEBIASING_RIDGE
    factorisation = Factorisation(chunk, x, point.barycenter, cells, ridge, slack)
    if factorisation.is_exact:
        step = factorisation.solve(-point.correction)
    else:
        jacobian = Jacobian(chunk, x, point)
        tol = _STEP_ACCURACY * jacobian.size(point.correction)
        step, _ = jacobian.solve(-point.correction, ridge, factorisation, _STEP_ITERATIONS, tol)
    x = x + step.clamp_(-_LONGEST_STEP, _LONGEST_STEP)
    for _ in range(2):
        x = plain_step(chunk, x, BarycenterIteration(chunk, chunk.reg)(x))
    if chunk.debias and not factorisation.is_exact:
        return by_iterations(chunk, x, chunk.reg, _SETTLING_ITERATIONS, settings).x
    return x
