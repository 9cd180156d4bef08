"""The annealed, accelerated Sinkhorn loop of one sample.

Each *round* runs one to four iterations from the iterate ``work.log_v``, checks whether the sample
may stop, and then chooses the next iterate. That is Anderson's extrapolation, or else the *plain
step*: the move of the iterate that a Sinkhorn iteration gives without acceleration.
"""

from typing import NamedTuple

from ...algorithm.schedule import (
    COLD_ERROR,
    COOLING,
    DRIFT,
    LEAST_UNBALANCED_TOL,
    NOISE,
    RELAXATIONS,
    SOFT_RANGE,
    UNBALANCED_TOL_FACTOR,
    is_plausible_start,
)
from .anderson import (
    TrustRegion,
    accept,
    extrapolate,
    forget_history,
    new_history,
    reject,
    take_plain_step,
)
from .annealing import (
    AnnealingStage,
    LoopOptions,
    ScaleRange,
    cold_start,
    next_stage,
    record_error,
    reheat,
)
from .blocks import LOG2_E
from .components import WARM_START
from .jit import routine
from .passes import is_interrupted
from .sample import absorb, dual_value, estimate_loss_error, iteration, set_cold_scaling
from .scratch import history_in
from .simd import as_float64
from .threads import record_progress
from .work import Work

# Up to this size an extrapolation takes a good part of an iteration's time, so over-relaxed steps
# follow each. The torch engine's extrapolation is dearer, and its limit is higher.
_RELAXED_PAIRS = 2**14

is_plausible = routine(is_plausible_start)


class SampleState(NamedTuple):
    """What one round hands to the next, besides the vectors in ``Work``."""

    iterations: int
    close_error: float
    """An iteration within this error is *close*. It falls if the loss needs more accuracy."""
    stage: AnnealingStage
    trust: TrustRegion
    needs_kernel: bool
    """Whether the iterate is in ``work.scaling``, and the kernel must be built around it."""
    is_accelerated: bool
    """Whether the round takes more than plain steps, and so is undone if the objective falls."""
    follows_close: bool
    """Whether the iterate is a plain step on from a close iteration."""


class Round(NamedTuple):
    """What the last iteration of a round found."""

    iterations: int
    """Of all the rounds so far."""
    error: float
    dual_value: float
    is_close: bool
    may_stop: bool
    """Whether the budget is spent, or a plain step has led from one close iteration to another."""


class SampleResult(NamedTuple):
    """How a sample's loop ended."""

    is_declined: bool
    error: float
    iterations: int
    is_converged: bool
    duality_gap: float


DECLINED = SampleResult(True, 0.0, 0, False, 0.0)


@routine
def iterate(
    work: Work, scales: ScaleRange, stage: AnnealingStage, options: LoopOptions
) -> SampleResult:
    """Solve a sample whose cost is loaded, from ``work.scaling`` and this first stage."""
    close_error = _first_close_error(work, scales, options.tol)
    converged_error = options.tol if options.is_last_phase else close_error
    state = SampleState(
        iterations=0,
        close_error=close_error,
        stage=stage,
        trust=new_history(work),
        needs_kernel=True,
        is_accelerated=False,
        follows_close=False,
    )
    while True:
        if is_interrupted(work) or (state.needs_kernel and not absorb(work, state.stage.scale)):
            return DECLINED
        last = _run_round(work, state, scales, options)
        record_progress(work.context.watch, last.iterations, last.error)
        if last.may_stop:
            loss = estimate_loss_error(work)
            if loss.rounding > options.loss_tol:
                return DECLINED
            is_converged = last.error <= converged_error and loss.relative <= options.loss_tol
            close_error = 0.5 * last.error * options.loss_tol / loss.relative
            is_within_reach = close_error > NOISE * work.limits.eps  # or else torch goes on
            if is_converged or last.iterations == options.budget or not is_within_reach:
                return SampleResult(
                    False, last.error, last.iterations, is_converged, loss.duality_gap
                )
        state = _prepare_round(work, state, last, close_error, scales, options)


@routine
def _first_close_error(work: Work, scales: ScaleRange, tol: float) -> float:
    """``tol``, or less for some unbalanced samples; see ``schedule.UNBALANCED_TOL_FACTOR``."""
    softness = max(work.soft.softness_a, work.soft.softness_b)
    if not scales.near_spread * softness > SOFT_RANGE:
        return tol
    reg = LOG2_E / scales.final
    return min(tol, max(UNBALANCED_TOL_FACTOR * softness * reg * tol, LEAST_UNBALANCED_TOL))


@routine
def _over_relaxes(work: Work, options: LoopOptions) -> bool:
    """In partial transport it would carry columns past their level, which undoes the round."""
    return work.n * work.m <= _RELAXED_PAIRS and not (options.symmetric or work.is_partial)


@routine
def _run_round(work: Work, state: SampleState, scales: ScaleRange, options: LoopOptions) -> Round:
    """An iteration at the iterate, and then the over-relaxed ones while those are safe."""
    can_be_close = state.stage.scale == scales.final and state.close_error > 0
    may_relax = state.is_accelerated and _over_relaxes(work, options)
    iterations, follows_close = state.iterations, state.follows_close
    step_multiple = relaxations = 0
    while True:
        error, is_step_in_range = iteration(work, step_multiple)
        iterations += 1
        # A column of tiny weight adds almost nothing to the error, even if its potential is far
        # off. The last plain step corrects it only if that step stays in the kernel's range.
        is_close = can_be_close and error <= state.close_error and is_step_in_range
        may_stop = iterations == options.budget or (is_close and follows_close)
        has_room = relaxations < len(RELAXATIONS) and iterations < options.budget - 1
        if may_stop or not (may_relax and is_step_in_range and has_room):
            return Round(iterations, error, dual_value(work, step_multiple > 0), is_close, may_stop)
        step_multiple = 1 if is_close else RELAXATIONS[relaxations]
        relaxations += 1
        follows_close = is_close


@routine
def _prepare_round(
    work: Work,
    state: SampleState,
    last: Round,
    close_error: float,
    scales: ScaleRange,
    options: LoopOptions,
) -> SampleState:
    """Keep or undo the last round, choose the next one's stage, and set its iterate."""
    is_accepted = not state.is_accelerated or last.dual_value >= state.trust.least_value
    follows_close = last.is_close and is_accepted and not last.may_stop
    trust, drift = reject(work, state.trust), 0.0
    if is_accepted:
        averages = options.symmetric and not follows_close
        trust, drift = accept(work, state.trust, last.dual_value, averages)

    stage, is_new_start = _choose_stage(work, state.stage, last, is_accepted, scales, options)
    needs_kernel = stage.start == last.iterations or drift > DRIFT * work.limits.depth
    is_last_iteration = last.iterations == options.budget - 1
    must_be_plain = needs_kernel or follows_close or is_last_iteration or not is_accepted
    extrapolates = not must_be_plain and trust.differences > 0

    if is_new_start:
        set_cold_scaling(work)
    elif needs_kernel:
        _carry_over_scaling(work, state.stage.scale, stage, scales)
    elif extrapolates:
        trust = extrapolate(work, trust)
    else:
        take_plain_step(work)
    return SampleState(
        iterations=last.iterations,
        close_error=close_error,
        stage=stage,
        trust=forget_history(trust) if needs_kernel else trust,
        needs_kernel=needs_kernel,
        is_accelerated=extrapolates or (not must_be_plain and _over_relaxes(work, options)),
        follows_close=follows_close,
    )


@routine
def _choose_stage(
    work: Work,
    stage: AnnealingStage,
    last: Round,
    is_accepted: bool,
    scales: ScaleRange,
    options: LoopOptions,
) -> tuple[AnnealingStage, bool]:
    """Also return whether the sample's start has failed its trial, so that it starts again."""
    trial, has_failed = record_error(stage.trial, options, last.iterations, last.error)
    if trial.is_warm and last.iterations == 1 and options.budget > 2:
        has_failed = not _is_fair_warm_start(work, last.error, scales)
    if has_failed and trial.is_warm:
        return cold_start(scales, last.iterations), True
    if has_failed:
        return reheat(stage, scales, options, last.iterations), True
    iterations, error = last.iterations, last.error
    return next_stage(stage, trial, scales, options, iterations, error, is_accepted), False


@WARM_START.function
def _is_fair_warm_start(work: Work, error: float, scales: ScaleRange) -> bool:
    """Judge a warm start by its first iteration. All sizes are in bits."""
    if work.is_soft:  # far bins then have large potentials at no cost
        return error < COLD_ERROR
    extent = 0.0
    for j in range(work.m):
        extent = max(extent, work.scaling[j] - work.log_b[j])
    near_spread, loss = scales.near_spread * scales.final, estimate_loss_error(work).size
    return error < COLD_ERROR and is_plausible(extent, near_spread, LOG2_E, loss)


@routine
def _carry_over_scaling(
    work: Work, old_scale: float, stage: AnnealingStage, scales: ScaleRange
) -> None:
    """Set ``work.scaling`` for this stage's kernel, from the plain step on the old one.

    After a reheating, ``g`` is extrapolated along a line in ``eps`` through the ends of the last
    two stages. There are two from the second cooling on.
    """
    is_reheated = stage.first_scale < scales.for_near_costs
    extrapolates = is_reheated and stage.scale > old_scale > stage.first_scale
    stretch = (1 - old_scale / stage.scale) / (COOLING - 1)  # the next in eps, over the last
    log_v = history_in(work.shared, work.width).end
    for j in range(work.m):
        log_b = as_float64(work.log_b[j])
        g = (work.psi[j] - log_b + log_v[j]) / old_scale
        start = g + stretch * (g - work.earlier_g[j]) if extrapolates else g
        if stage.scale != old_scale:
            work.earlier_g[j] = g
        work.scaling[j] = start * stage.scale + log_b
