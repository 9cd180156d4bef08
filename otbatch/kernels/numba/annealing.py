"""Annealing: the scale at which a sample iterates, and when it gives up its start.

This follows ``algorithm.annealing``, with ``scale = log2(e) / eps`` in place of ``eps``. A *stage*
is the iterations at one scale. A cold start ignores the *far* costs, such as masks, which lie
beyond a wide gap above the other, *near* ones.

Such a start may be wrong, and so may a warm one. Both are *on trial* until they reach ``tol``. If
the error stalls before that, the sample starts again: cold after a warm start, and otherwise from a
larger ``eps``, which is *reheating*.
"""

import functools
import math
from typing import NamedTuple

from ...algorithm.schedule import (
    COOLING,
    DEEP_TRIAL,
    FAR_GAP,
    FAR_GAP_PASSES,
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
    STAGE_TOL,
    STAGE_TOL_FACTOR,
    WARM_PROGRESS,
    WARM_RESERVE,
    WARM_WINDOW,
    loss_tolerance,
    stage_patience,
    trial_patience,
)
from ...core.problem import Settings
from .blocks import LOG2_E
from .intake import CostSummary, highest_cost, highest_least_cost
from .jit import routine
from .marginals import softness_of
from .spare import highest_paid_cost
from .work import Work


class LoopOptions(NamedTuple):
    """The settings of the loop, which all the samples of a call share."""

    budget: int
    """The most iterations that a sample may take."""
    is_last_phase: bool
    """Whether no iterations are left once the budget is spent."""
    tol: float
    trial_tol: float
    """The error at which a start passes its trial: ``tol``, or its default if that is 0."""
    loss_tol: float
    patience: int
    """The most iterations of one stage."""
    trial_patience: int
    mass_rtol: float
    symmetric: bool


@functools.lru_cache(256)
def options_for(settings: Settings, budget: int) -> LoopOptions:
    return LoopOptions(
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


@routine
def at_tol(options: LoopOptions, tol: float) -> LoopOptions:
    """For a smaller positive ``tol`` than the default, which leaves ``loss_tol`` as it is."""
    budget, is_last_phase, _, _, loss_tol, patience, trial_patience, mass_rtol, symmetric = options
    return LoopOptions(
        budget, is_last_phase, tol, tol, loss_tol, patience, trial_patience, mass_rtol, symmetric
    )


class ScaleRange(NamedTuple):
    """The scales between which a sample anneals."""

    for_near_costs: float
    """The first scale of a start that ignores the far costs."""
    for_all_costs: float
    """The first scale of a start that ignores no cost."""
    final: float
    near_spread: float
    """The range of the near costs."""


class TrialRecord(NamedTuple):
    """The errors of a start on trial, compared from one window of iterations to the next."""

    is_running: bool
    is_warm: bool
    window: int
    window_start: int
    least_error: float
    last_window_error: float


class AnnealingStage(NamedTuple):
    """The iterations at one scale."""

    scale: float
    start: int
    """The number of iterations before the stage."""
    tol: float
    """The error at which it ends."""
    first_scale: float
    """That of the latest cold start. After a reheating it is below ``for_near_costs``."""
    trial: TrialRecord


@routine
def near_spread(work: Work, costs: CostSummary, reg: float) -> float:
    """The range without the far costs: from those that the plan must use, up to a wide gap."""
    if costs.spread <= FAR_GAP * FIRST_RATIO * reg:
        return costs.spread
    # Each bin pays its least cost, unless that is so far above rho that its mass is destroyed.
    softness_a, softness_b = softness_of(work)
    row_ceiling = costs.least + FIRST_RATIO / softness_a
    column_ceiling = costs.least + FIRST_RATIO / softness_b
    paid = highest_least_cost(work, row_ceiling, column_ceiling)
    if work.is_partial:  # that call has left each bin's least cost in these vectors
        paid = highest_paid_cost(work, work.row_means, work.column_factors)
    near = paid - costs.least
    for _ in range(FAR_GAP_PASSES):
        ceiling = FAR_GAP * max(near, FIRST_RATIO * reg)
        if ceiling >= costs.spread:
            return costs.spread
        higher = highest_cost(work, costs.least + ceiling) - costs.least
        if higher <= near:
            break
        near = higher
    return near


@routine
def _first_scale(spread: float, final: float) -> float:
    scale = max(FIRST_RATIO * LOG2_E / spread, final / HOTTEST)
    return scale if scale * LAST_STAGE < final else final


@routine
def plan_scales(near: float, spread: float, final: float) -> ScaleRange:
    """From the range of the near costs, and that of all."""
    return ScaleRange(_first_scale(near, final), _first_scale(spread, final), final, near)


@routine
def _cold_trial(is_running: bool, iterations: int) -> TrialRecord:
    return TrialRecord(is_running, False, FAR_WINDOW, iterations, math.inf, math.inf)


@routine
def cold_start(scales: ScaleRange, iterations: int) -> AnnealingStage:
    """The first stage of a start that ignores the far costs, after this many iterations."""
    scale = scales.for_near_costs
    tol = min(max(STAGE_TOL_FACTOR * scale / scales.final, LEAST_STAGE_TOL), STAGE_TOL)
    trial = _cold_trial(scale > scales.for_all_costs, iterations)
    return AnnealingStage(scale, iterations, tol, scale, trial)


@routine
def reheat(
    failed: AnnealingStage, scales: ScaleRange, options: LoopOptions, iterations: int
) -> AnnealingStage:
    """The first stage of a hotter start. Its stages run to ``tol``, so mass crosses each gap."""
    was_reheated = failed.first_scale < scales.for_near_costs
    scale = failed.first_scale / (REHEATING if was_reheated else FLATTENING)
    if scale < OVERHEATING * scales.for_all_costs:
        scale = scales.for_all_costs / OVERHEATING
    trial = _cold_trial(scale > scales.for_all_costs, iterations)
    return AnnealingStage(scale, iterations, options.trial_tol, scale, trial)


@routine
def warm_start(scales: ScaleRange, reg: float) -> AnnealingStage:
    """The only stage of a warm start. Its window grows with the stages of a cold one."""
    coolings = math.log(max(scales.near_spread / reg / FIRST_RATIO, 1.0)) / math.log(COOLING)
    window = WARM_WINDOW * max(1, 2 * int(0.5 + coolings) - 1)
    trial = TrialRecord(True, True, window, 0, math.inf, math.inf)
    return AnnealingStage(scales.final, 0, 0.0, scales.for_near_costs, trial)


@routine
def record_error(
    trial: TrialRecord, options: LoopOptions, iterations: int, error: float
) -> tuple[TrialRecord, bool]:
    """Note the last iteration's error. Also return whether the trial has failed."""
    if not trial.is_running:
        return trial, False
    least = error if error < trial.least_error else trial.least_error
    window_start, last = trial.window_start, trial.last_window_error
    has_failed = False
    if iterations == 1 and trial.is_warm:
        last = least
    elif iterations - window_start >= trial.window:
        is_slow = least > last * (WARM_PROGRESS if trial.is_warm else FAR_PROGRESS)
        is_on_plateau = options.trial_tol < error <= PLATEAU_BAND * least
        reserve = WARM_RESERVE if trial.is_warm else FAR_RESERVE
        has_time_to_restart = options.budget - iterations >= iterations * reserve
        has_failed = is_slow and is_on_plateau and has_time_to_restart
        window_start, last = iterations, least
    return TrialRecord(True, trial.is_warm, trial.window, window_start, least, last), has_failed


@routine
def _colder(scale: float, final: float) -> float:
    return scale * COOLING if scale * COOLING * LAST_STAGE < final else final


@routine
def next_stage(
    stage: AnnealingStage,
    trial: TrialRecord,
    scales: ScaleRange,
    options: LoopOptions,
    iterations: int,
    error: float,
    is_accepted: bool,
) -> AnnealingStage:
    """The stage of the next iteration: this one again, or a colder one if this one has settled.

    Args:
        trial: With the last iteration's error recorded.
        is_accepted: Whether that iteration is kept.
    """
    age = iterations - stage.start
    is_settled = (is_accepted and error < stage.tol) or age >= options.patience
    if trial.is_running:
        has_passed = error <= options.trial_tol
        is_deep = stage.scale * DEEP_TRIAL < scales.final
        if is_deep:  # the trial is decided or dropped within this stage
            is_settled = has_passed or age >= options.trial_patience
        if has_passed or (is_settled and stage.scale != scales.final):
            trial = _cold_trial(not (has_passed or is_deep), iterations)

    scale = _colder(stage.scale, scales.final) if is_settled else stage.scale
    if iterations == options.budget - 1:  # the last iteration is always at reg
        scale = scales.final
    start = stage.start if scale == stage.scale else iterations
    return AnnealingStage(scale, start, stage.tol, stage.first_scale, trial)
