"""Where a sample's annealing starts, and the trial of that start.

These follow ``algorithm.annealing``, with ``scale = log2(e) / eps`` in place of ``eps``.
"""

import math
from typing import NamedTuple

from ...algorithm.schedule import (
    COOLING,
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
)
from .blocks import LOG2_E, clear, padded
from .jit import routine, separate
from .sample import Work
from .simd import LANES, Pointer, at, filled, if_less, largest, load, maximum, minimum
from .tiles import row_peaks


class Stages(NamedTuple):
    """The scales between which a sample anneals."""

    first: float
    for_all_costs: float
    """The first scale of a start that ignores no cost, and so needs no trial."""
    final: float
    near: float
    """The range of the near costs."""


class Trial(NamedTuple):
    """The progress of a start that may yet be given up."""

    running: bool
    warm: bool
    window: int
    window_start: int
    least_error: float
    last_window_error: float


@separate
def _near_spread(
    cost: Pointer, zeros: Pointer, n: int, width: int, least: float, spread: float, reg: float
) -> float:
    """Climb from the costs that the plan must use, until there is a wide gap above."""
    paid = filled(cost, least)
    for i in range(0, n, LANES):
        row_minima = 0.0 - row_peaks(at(cost, i * width), width, filled(cost, -1.0), zeros)
        paid = maximum(row_minima, paid)
    for j in range(0, width, LANES):
        column_minima = load(cost, j)
        for place in range(j, n * width, width):
            column_minima = minimum(load(cost, place), column_minima)
        paid = maximum(column_minima, paid)
    near = 1.0 * largest(paid) - least

    for _ in range(RUNGS):
        ceiling = FAR_GAP * max(near, FIRST_RATIO * reg)
        if ceiling >= spread:
            return spread
        below = paid
        for j in range(0, n * width, LANES):
            entries = load(cost, j)
            below = maximum(if_less(least + ceiling, entries, below, entries), below)
        near, before = 1.0 * largest(below) - least, near
        if near <= before:
            break
    return near


@routine
def near_spread(work: Work, n: int, m: int, least: float, spread: float, reg: float) -> float:
    """The range of the costs without the far ones."""
    if spread <= FAR_GAP * FIRST_RATIO * reg:
        return spread
    zeros = work.x
    clear(zeros, m)
    return _near_spread(work.cost, zeros, n, padded(m), least, spread, reg)


@routine
def _scale_for(spread: float, final: float) -> float:
    scale = max(FIRST_RATIO * LOG2_E / spread, final / HOTTEST)
    return scale if scale * LAST_STAGE < final else final


@routine
def plan_stages(near: float, spread: float, final: float) -> Stages:
    return Stages(_scale_for(near, final), _scale_for(spread, final), final, near)


@routine
def reheated_scale(failed: float, stages: Stages) -> float:
    """Where to start after a trial has failed from this first scale."""
    hotter = failed / (REHEATING if failed < stages.first else FLATTENING)
    return (
        stages.for_all_costs / OVERHEATING
        if hotter < OVERHEATING * stages.for_all_costs
        else hotter
    )


@routine
def stage_tolerance(first: float, final: float) -> float:
    return min(max(STAGE_SLOPE * first / final, LEAST_STAGE_TOL), STAGE_TOL)


@routine
def warm_trial(ratio: float) -> Trial:
    """The trial of a warm start, on near costs with this ``range / reg``."""
    coolings = math.log(max(ratio / FIRST_RATIO, 1.0)) / math.log(COOLING)
    window = WARM_WINDOW * max(1, 2 * int(0.5 + coolings) - 1)
    return Trial(True, True, window, 0, math.inf, math.inf)


@routine
def cold_trial(running: bool, count: int) -> Trial:
    """The trial of a cold start after this many sweeps."""
    return Trial(running, False, FAR_WINDOW, count, math.inf, math.inf)


@routine
def judge(trial: Trial, error: float, count: int, budget: int) -> tuple[Trial, bool]:
    """Note the error of sweep number ``count``, and say whether it is on a plateau."""
    least = error if error < trial.least_error else trial.least_error
    window_start, last, failed = trial.window_start, trial.last_window_error, False
    if count == 1 and trial.warm:
        last = least
    elif count - window_start >= trial.window:
        stalled = least > last * (WARM_PROGRESS if trial.warm else FAR_PROGRESS)
        has_time = budget - count >= count * (WARM_RESERVE if trial.warm else FAR_RESERVE)
        failed = stalled and error <= PLATEAU_BAND * least and has_time
        window_start, last = count, least
    return Trial(True, trial.warm, trial.window, window_start, least, last), failed
