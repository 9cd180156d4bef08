"""The annealed, accelerated iteration of one sample."""

from typing import NamedTuple

from ...algorithm.schedule import (
    COLD_ERROR,
    COOLING,
    DRIFT,
    LEAST_SOFT_AIM,
    NOISE,
    RELAXATIONS,
    SOFT_AIM,
    SOFT_RANGE,
    is_plausible_start,
)
from .anderson import Trust, accept, extrapolate, new_history, reject
from .annealing import Options, Scales, Stage, Trial, advance, first_stage
from .blocks import LOG2_E
from .components import WARM_START
from .jit import routine
from .passes import is_interrupted
from .sample import absorb, dual_value, iteration, measure_gap
from .scratch import Work, history_in
from .simd import LANES, Pointer, load, store

_RELAXED_PAIRS = 2**14  # up to this size an extrapolation takes a good part of an iteration

is_plausible = routine(is_plausible_start)


class Outcome(NamedTuple):
    """How a sample's iteration ended."""

    declined: bool
    error: float
    iterations: int
    converged: bool
    duality_gap: float


DECLINED = Outcome(True, 0.0, 0, False, 0.0)


class Point(NamedTuple):
    """What the last of a few iterations found."""

    iterations: int
    """All of them so far."""
    error: float
    value: float
    close: bool
    """Whether the error is within the target, and the next plain step in the kernel's range."""
    may_stop: bool
    """Whether the budget is spent, or this was a plain step from one close point to another."""


@routine
def _iterations(
    work: Work, count: int, budget: int, target: float, closing: bool, may_relax: bool
) -> Point:
    """An iteration at the iterate, and then the cheap ones of ``RELAXATIONS`` while those are safe.

    Args:
        count: Of the iterations so far.
        target: The error that counts as close; 0 if none does.
        closing: Whether the iterate is a plain step on from a close point.
    """
    multiple = relaxations = 0
    while True:
        error, is_step_in_range = iteration(work, multiple)
        count += 1
        # A column of tiny weight adds almost nothing to the error, even if its potential is far
        # off. The last plain step corrects it only if that step stays in the kernel's range.
        close = error <= target and target > 0 and is_step_in_range
        may_stop = count == budget or (close and closing)
        has_room = relaxations < len(RELAXATIONS) and count < budget - 1
        if may_stop or not (may_relax and is_step_in_range and has_room):
            return Point(count, 1.0 * error, dual_value(work, multiple > 0), close, may_stop)
        multiple = 1 if close else RELAXATIONS[relaxations]
        relaxations += 1
        closing = close


@WARM_START.function
def _is_fair_start(work: Work, point: Point, scales: Scales) -> bool:
    """Judge a warm start by its first iteration. All sizes are in bits."""
    if work.is_soft:  # far bins then have large potentials at no cost
        return point.error < COLD_ERROR
    extent = 0.0
    for j in range(work.m):
        extent = max(extent, work.scaling[j] - work.log_b[j])
    near, loss = scales.near * scales.final, measure_gap(work).size
    return point.error < COLD_ERROR and is_plausible(extent, near, LOG2_E, loss)


@routine
def _aim(work: Work, scales: Scales, tol: float) -> float:
    """The error at which the sample stops: ``tol``, or less if unbalanced; see ``schedule``."""
    if not work.is_soft:
        return tol
    softness = max(work.soft.softness_a, work.soft.softness_b)
    share = (
        SOFT_AIM * softness * LOG2_E / scales.final if scales.near * softness > SOFT_RANGE else 1
    )
    return min(tol, max(share * tol, LEAST_SOFT_AIM))


@routine
def _carry_over(
    work: Work, log_v: Pointer, old: Stage, new: Stage, restarts: bool, reheated: bool
) -> None:
    """Set ``work.scaling`` for a new kernel, from the iterate ``log_v`` of the old one."""
    # After a reheating, g follows a line in eps through the ends of the last two stages. There are
    # two from the second cooling on, and `onwards` is the next stretch over the last one.
    predicts = reheated and new.scale > old.scale > new.first
    onwards = (1 - old.scale / new.scale) / (COOLING - 1) if predicts else 0.0
    for j in range(work.m):
        log_b = 1.0 * work.log_b[j]
        g = 0.0 if restarts else (work.psi[j] - log_b + log_v[j]) / old.scale
        predicted = g + onwards * (g - work.earlier_g[j]) if predicts else g
        if new.scale != old.scale:
            work.earlier_g[j] = g
        work.scaling[j] = predicted * new.scale + log_b


@routine
def iterate(work: Work, scales: Scales, trial: Trial, options: Options) -> Outcome:
    """Iterate from ``work.scaling``."""
    width, budget = work.width, options.budget
    history = history_in(work.shared, width)
    trust = new_history(history, width)
    stage = first_stage(scales, trial.warm)
    relaxes = work.n * work.m <= _RELAXED_PAIRS and not options.symmetric
    target = _aim(work, scales, options.tol)
    goal = options.tol if options.is_last_phase else target  # the error that counts as converged
    count = 0
    must_absorb = True
    closing = False  # within the target, with one plain step to go
    guarded = False  # whether the step is more than a plain one, and so may be undone
    value_to_reach = drift = 0.0
    while True:
        if is_interrupted(work) or (must_absorb and not absorb(work, stage.scale)):
            return DECLINED
        aim = target if stage.scale == scales.final else 0.0
        point = _iterations(work, count, budget, aim, closing, guarded and relaxes)
        count = point.iterations
        if point.may_stop:
            gap = measure_gap(work)
            if gap.rounding > options.loss_tol:
                return DECLINED
            converged = point.error <= goal and gap.relative <= options.loss_tol
            # Aim at the error that the loss needs. One that is all rounding is left to torch.
            target = 0.5 * point.error * options.loss_tol / gap.relative
            if converged or count == budget or not target > NOISE * work.limits.eps:
                return Outcome(False, point.error, count, converged, gap.duality)

        accepted = not guarded or point.value >= value_to_reach
        closing = point.close and accepted and not point.may_stop
        if accepted:
            trust, drift = accept(work, history, width, trust, options.symmetric and not closing)
            value_to_reach = point.value - 4.0 * NOISE * work.limits.eps
        else:
            trust = reject(trust)

        is_fair_start = count == 1 and trial.warm and _is_fair_start(work, point, scales)
        last_stage = stage
        stage, trial, restarts = advance(
            stage, trial, scales, options, count, point.error, accepted, is_fair_start
        )

        is_new_stage = stage.start == count
        must_absorb = is_new_stage or drift > DRIFT * work.limits.depth
        must_be_plain = must_absorb or closing or count == budget - 1 or not accepted
        guarded = not must_be_plain and (relaxes or trust.length > 0)
        if must_absorb:
            reheated = stage.first < scales.first
            _carry_over(work, history.end, last_stage, stage, restarts, reheated)
            trust = Trust(-1, trust.radius, 0.0)
        elif guarded and trust.length > 0:
            trust = extrapolate(work, history, width, trust)
        else:
            for j in range(0, width, LANES):
                store(work.log_v, j, load(history.end, j))
