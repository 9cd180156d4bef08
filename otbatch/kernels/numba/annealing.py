"""At which scale a sample iterations, and when it starts again.

These follow ``algorithm.annealing``, with ``scale = log2(e) / eps`` in place of ``eps``.
"""

import math
from typing import NamedTuple

from ...algorithm.schedule import (
    COOLING,
    DEEP_TRIAL,
    FAR_GAP,
    FAR_PROGRESS,
    FAR_RESERVE,
    FAR_WINDOW,
    FIRST_RATIO,
    FLATTENING,
    HOTTEST,
    LAST_STAGE,
    LEAST_STAGE_TOL,
    OVERHEATING,
    PLATEAU_BAND,
    REHEATING,
    RUNGS,
    STAGE_SLOPE,
    STAGE_TOL,
    WARM_PROGRESS,
    WARM_RESERVE,
    WARM_WINDOW,
    loss_tolerance,
    stage_patience,
    trial_patience,
)
from ...core.problem import Settings
from .blocks import LOG2_E
from .intake import Costs, highest_cost, paid_cost
from .jit import routine
from .marginals import softness_of
from .scratch import Work


class Options(NamedTuple):
    """What all the samples of a call share."""

    budget: int
    is_last_phase: bool
    """Whether no iterations are left once the budget is spent."""
    tol: float
    trial_tol: float
    """``tol``, or its default if that is 0."""
    loss_tol: float
    patience: int
    trial_patience: int
    mass_rtol: float
    symmetric: bool


def options_for(settings: Settings, budget: int) -> Options:
    return Options(
        budget=budget,
        is_last_phase=budget == settings.n_iter,
        tol=float(settings.tol),
        trial_tol=settings.trial_tol(),
        loss_tol=loss_tolerance(settings.tol),
        patience=stage_patience(settings.n_iter),
        trial_patience=trial_patience(settings.n_iter),
        mass_rtol=settings.mass_rtol,
        symmetric=settings.symmetric(),
    )


class Scales(NamedTuple):
    """Those between which a sample anneals."""

    first: float
    for_all_costs: float
    """The first scale of a start that ignores no cost, and so needs no trial."""
    final: float
    near: float
    """The range of the near costs."""


class Stage(NamedTuple):
    """The stage of the annealing that a sample is in."""

    scale: float
    start: int
    """The number of iterations before it."""
    tol: float
    first: float
    """The scale of the latest cold start. It is below ``Scales.first`` after a reheating."""


class Trial(NamedTuple):
    """The progress of a start that may yet be given up."""

    running: bool
    warm: bool
    window: int
    window_start: int
    least_error: float
    last_window_error: float


@routine
def near_spread(work: Work, costs: Costs, reg: float) -> float:
    """The range without the far costs: from those that the plan must use, up to a wide gap."""
    if costs.spread <= FAR_GAP * FIRST_RATIO * reg:
        return costs.spread
    # Each bin pays its least cost, unless that is so far above rho that its mass is destroyed.
    softness_a, softness_b = softness_of(work)
    ceiling_a, ceiling_b = FIRST_RATIO / softness_a, FIRST_RATIO / softness_b
    near = paid_cost(work, costs.least + ceiling_a, costs.least + ceiling_b) - costs.least
    for _ in range(RUNGS):
        ceiling = FAR_GAP * max(near, FIRST_RATIO * reg)
        if ceiling >= costs.spread:
            return costs.spread
        higher = highest_cost(work, costs.least + ceiling) - costs.least
        if higher <= near:
            break
        near = higher
    return near


@routine
def _scale_for(spread: float, final: float) -> float:
    scale = max(FIRST_RATIO * LOG2_E / spread, final / HOTTEST)
    return scale if scale * LAST_STAGE < final else final


@routine
def plan_scales(near: float, spread: float, final: float) -> Scales:
    return Scales(_scale_for(near, final), _scale_for(spread, final), final, near)


@routine
def first_stage(scales: Scales, warm: bool) -> Stage:
    tol = min(max(STAGE_SLOPE * scales.first / scales.final, LEAST_STAGE_TOL), STAGE_TOL)
    return Stage(scales.final if warm else scales.first, 0, tol, scales.first)


@routine
def _reheated_scale(failed: float, scales: Scales) -> float:
    """Where to start after a trial has failed from this first scale."""
    hotter = failed / (REHEATING if failed < scales.first else FLATTENING)
    is_last = hotter < OVERHEATING * scales.for_all_costs
    return scales.for_all_costs / OVERHEATING if is_last else hotter


@routine
def warm_trial(ratio: float) -> Trial:
    """The trial of a warm start, on near costs with this ``range / reg``."""
    coolings = math.log(max(ratio / FIRST_RATIO, 1.0)) / math.log(COOLING)
    window = WARM_WINDOW * max(1, 2 * int(0.5 + coolings) - 1)
    return Trial(True, True, window, 0, math.inf, math.inf)


@routine
def cold_trial(running: bool, count: int) -> Trial:
    """The trial of a cold start after this many iterations."""
    return Trial(running, False, FAR_WINDOW, count, math.inf, math.inf)


@routine
def _record(trial: Trial, error: float, count: int, budget: int) -> tuple[Trial, bool]:
    """Note the error of iteration number ``count``, and say whether it is on a plateau."""
    least = error if error < trial.least_error else trial.least_error
    window_start, last = trial.window_start, trial.last_window_error
    failed = False
    if count == 1 and trial.warm:
        last = least
    elif count - window_start >= trial.window:
        stalled = least > last * (WARM_PROGRESS if trial.warm else FAR_PROGRESS)
        has_time = budget - count >= count * (WARM_RESERVE if trial.warm else FAR_RESERVE)
        failed = stalled and error <= PLATEAU_BAND * least and has_time
        window_start, last = count, least
    return Trial(True, trial.warm, trial.window, window_start, least, last), failed


@routine
def advance(
    stage: Stage,
    trial: Trial,
    scales: Scales,
    options: Options,
    count: int,
    error: float,
    accepted: bool,
    is_fair_start: bool,
) -> tuple[Stage, Trial, bool]:
    """Judge iteration number ``count``. Return the next stage and trial, and whether to start cold.

    ``is_fair_start`` is what the iteration says of a warm start, if it is the first.
    """
    age, first, stage_tol = count - stage.start, stage.first, stage.tol
    settled = (accepted and error < stage_tol) or age >= options.patience
    restarts = False
    if trial.running:
        trial, on_plateau = _record(trial, error, count, options.budget)
        passed = error <= options.trial_tol
        restarts = on_plateau and not passed
        if count == 1 and trial.warm and options.budget > 2:
            restarts = not is_fair_start
        deep = stage.scale * DEEP_TRIAL < scales.final
        if deep:
            settled = passed or age >= options.trial_patience
        if restarts and not trial.warm:
            first = _reheated_scale(first, scales)
            stage_tol = options.trial_tol
        if restarts:
            trial = cold_trial(first > scales.for_all_costs, count)
        elif passed or (settled and stage.scale != scales.final):
            trial = cold_trial(not (passed or deep), count)

    scale = stage.scale
    if count == options.budget - 1:  # the last iteration is always at reg
        scale = scales.final
    elif restarts:
        scale = first
    elif settled:
        scale = scale * COOLING if scale * COOLING * LAST_STAGE < scales.final else scales.final
    start = count if restarts or scale != stage.scale else stage.start
    return Stage(scale, start, stage_tol, first), trial, restarts
