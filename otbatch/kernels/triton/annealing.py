"""At which scale a sample iterations, and when it starts again. See ``algorithm.schedule``."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants as c
from .sample import Options, Sample, across_tile, load_costs, row_peaks, zero_tile


class Survey(NamedTuple):
    """The costs between the bins that have mass."""

    least: tl.tensor
    """-inf if one of them is undefined."""
    paid: tl.tensor
    """The largest of the bins' least costs. It is +inf if a bin has no partner."""
    largest: tl.tensor
    """Of the finite ones."""


class Stage(NamedTuple):
    """The stage of the annealing that a sample is in."""

    scale: tl.tensor
    start: tl.tensor
    """The number of iterations before it."""
    tol: tl.tensor
    first: tl.tensor
    """The scale of the next cold start."""
    for_all_costs: tl.tensor
    """The first scale of a start that ignores no cost, and so needs no trial."""
    reheated: tl.tensor


class Trial(NamedTuple):
    """The progress of a start that may yet be given up."""

    running: tl.tensor
    warm: tl.tensor
    window: tl.tensor
    window_start: tl.tensor
    least_error: tl.tensor
    last_window_error: tl.tensor


@triton.jit
def survey(sample: Sample) -> Survey:
    live_columns = across_tile(sample, sample.b) > 0
    column_least = zero_tile(sample) + c.INF
    paid_rows = tl.full(sample.tile_rows.shape, -c.INF, tl.float32)
    largest = paid_rows
    start = sample.n * 0
    while start < sample.n:
        a, cost = load_costs(sample, start, live_columns)
        cost = tl.where(cost > -c.INF, cost, -c.INF)  # NaN too
        column_least = tl.minimum(column_least, cost)
        paid_rows = tl.maximum(paid_rows, tl.where(a > 0, -row_peaks(-cost), -c.INF))
        largest = tl.maximum(largest, row_peaks(tl.where(cost < c.INF, cost, -c.INF)))
        start += sample.tile_rows.shape[0]
    least = tl.reshape(tl.min(column_least, 1), sample.b.shape)
    paid_columns = tl.max(tl.where(sample.b > 0, least, -c.INF))
    return Survey(tl.min(least), tl.maximum(tl.max(paid_rows), paid_columns), tl.max(largest))


@triton.jit
def _largest_up_to(sample: Sample, ceiling: tl.tensor) -> tl.tensor:
    live_columns = across_tile(sample, sample.b) > 0
    largest = tl.full(sample.tile_rows.shape, -c.INF, tl.float32)
    start = sample.n * 0
    while start < sample.n:
        cost = load_costs(sample, start, live_columns)[1]
        largest = tl.maximum(largest, row_peaks(tl.where(cost <= ceiling, cost, -c.INF)))
        start += sample.tile_rows.shape[0]
    return tl.max(largest)


@triton.jit
def near_spread(sample: Sample, costs: Survey) -> tl.tensor:
    """The range of the near costs. It climbs from the paid ones until there is a wide gap above."""
    whole = costs.largest - costs.least
    near = costs.paid - costs.least
    rung = tl.full((), 0, tl.int32)
    while rung < c.RUNGS:
        ceiling = tl.maximum(near, sample.reg.to(tl.float32) * c.FIRST_RATIO) * c.FAR_GAP
        higher = whole
        if ceiling < whole:
            higher = _largest_up_to(sample, costs.least + ceiling) - costs.least
        rung = tl.where((higher > near) & (higher < whole), rung + 1, c.RUNGS)
        near = tl.maximum(near, higher)
    return near


@triton.jit
def _scale_for(spread: tl.tensor, final: tl.tensor, anneals: tl.tensor) -> tl.tensor:
    """The scale from which to anneal over this range of costs."""
    scale = tl.maximum(1 / spread * c.FIRST_RATIO * c.LOG2_E, final / c.HOTTEST)
    return tl.where((scale * c.LAST_STAGE < final) & anneals, scale, final)


@triton.jit
def _cold_trial(running: tl.tensor, count: tl.tensor) -> Trial:
    """The trial of a cold start after this many iterations."""
    unknown = tl.full((), c.INF, tl.float32)
    window = tl.full((), c.FAR_WINDOW, tl.int32)
    return Trial(running, tl.full((), 0, tl.int1), window, count, unknown, unknown)


@triton.jit
def begin(
    near: tl.tensor, whole: tl.tensor, final: tl.tensor, anneals: tl.tensor, warm: tl.tensor
) -> tuple:
    """The first stage and its trial, given the ranges of the near costs and of all."""
    first = _scale_for(near, final, anneals)
    for_all_costs = _scale_for(whole, final, anneals)
    no_iterations = tl.full((), 0, tl.int32)
    stage = Stage(
        scale=tl.where(warm, final, first),
        start=no_iterations,
        tol=tl.minimum(tl.maximum(first / final * c.STAGE_SLOPE, c.LEAST_STAGE_TOL), c.STAGE_TOL),
        first=first,
        for_all_costs=for_all_costs,
        reheated=tl.full((), 0, tl.int1),
    )
    trial = _cold_trial(first > for_all_costs, no_iterations)
    if warm:
        ratio = near * final / c.LOG2_E
        coolings = tl.log(tl.maximum(ratio / c.FIRST_RATIO, 1.0)) / c.LOG_COOLING
        window = tl.maximum(2 * (coolings + 0.5).to(tl.int32) - 1, 1) * c.WARM_WINDOW
        trial = Trial(warm, warm, window, no_iterations, trial.least_error, trial.last_window_error)
    return stage, trial


@triton.jit
def _record(trial: Trial, error: tl.tensor, count: tl.tensor, budget: tl.tensor) -> tuple:
    """Note the error of iteration number ``count``, and say whether it is on a plateau."""
    least = tl.where(error < trial.least_error, error, trial.least_error)
    ended = count - trial.window_start >= trial.window
    progress = tl.where(trial.warm, c.WARM_PROGRESS, c.FAR_PROGRESS)
    stalled = ended & (least > trial.last_window_error * progress)
    is_level = error <= least * c.PLATEAU_BAND
    has_time = budget - count >= count * tl.where(trial.warm, c.WARM_RESERVE, c.FAR_RESERVE)
    sets_mark = ended | (trial.warm & (count == 1))
    updated = Trial(
        running=trial.running,
        warm=trial.warm,
        window=trial.window,
        window_start=tl.where(ended, count, trial.window_start),
        least_error=least,
        last_window_error=tl.where(sets_mark, least, trial.last_window_error),
    )
    return updated, stalled & is_level & has_time


@triton.jit
def _reheated(stage: Stage, trial_tol: tl.tensor) -> Stage:
    """The stage, with a hotter start to come. Each stage from there on runs to ``trial_tol``."""
    hotter = stage.first / tl.where(stage.reheated, c.REHEATING, c.FLATTENING)
    is_last = hotter < stage.for_all_costs * c.OVERHEATING
    return Stage(
        scale=stage.scale,
        start=stage.start,
        tol=stage.tol * 0 + trial_tol,
        first=tl.where(is_last, stage.for_all_costs / c.OVERHEATING, hotter),
        for_all_costs=stage.for_all_costs,
        reheated=tl.full((), 1, tl.int1),
    )


@triton.jit
def advance(
    stage: Stage,
    trial: Trial,
    options: Options,
    final: tl.tensor,
    count: tl.tensor,
    error: tl.tensor,
    accepted: tl.tensor,
    is_fair_start: tl.tensor,
) -> tuple:
    """Judge iteration number ``count``. Return the next stage and trial, and whether to start cold.

    ``is_fair_start`` is what the iteration says of a warm start, if it is the first.
    """
    age = count - stage.start
    settled = (accepted & (error < stage.tol)) | (age >= options.patience)
    restarts = tl.full((), 0, tl.int1)
    if trial.running:
        trial, on_plateau = _record(trial, error, count, options.budget)
        passed = error <= options.trial_tol
        restarts = on_plateau & ~passed
        if trial.warm & (count == 1) & (options.budget > 2):
            restarts = ~is_fair_start
        deep = stage.scale * c.DEEP_TRIAL < final
        if deep:
            settled = passed | (age >= options.trial_patience)
        if restarts & ~trial.warm:
            stage = _reheated(stage, options.trial_tol)
        if restarts:
            trial = _cold_trial(stage.first > stage.for_all_costs, count)
        elif passed | (settled & (stage.scale != final)):
            trial = _cold_trial(~passed & ~deep, count)

    cooler = stage.scale * c.COOLING
    cooler = tl.where(cooler * c.LAST_STAGE < final, cooler, final)
    scale = tl.where(restarts, stage.first, tl.where(settled, cooler, stage.scale))
    scale = tl.where(
        count == options.budget - 1, final, scale
    )  # the last iteration is always at reg
    following = Stage(
        scale=scale,
        start=tl.where(restarts | (scale != stage.scale), count, stage.start),
        tol=stage.tol,
        first=stage.first,
        for_all_costs=stage.for_all_costs,
        reheated=stage.reheated,
    )
    return following, trial, restarts
