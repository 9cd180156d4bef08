"""The torch engine's loop: annealed Sinkhorn iterations with a safeguarded accelerator.

The iterate is ``x = g / eps``, where ``eps`` is the regularisation of a sample's annealing stage.
The accelerator proposes a better step than the plain one. The next iteration *judges* it: the step
is undone if it has lowered the dual objective. Before such an iteration, the loop may take several
steps that are not judged one by one: over-relaxed ones, plain ones, or those of ``bursts``.

A stored kernel *absorbs* the iterate: it is built with those potentials in it, so that products
need only scalings near 1. It is rebuilt when ``eps`` changes, or the iterate has moved too far.

Every decision is a per-sample ``torch.where``, and per-sample tensors are (B, 1). Values are read
on the host only to skip work that would change nothing.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.progress_log import ProgressLog
from .accelerators import Accelerator
from .accuracy import DualityGap
from .annealing import Annealing, Cooling
from .bursts import LONGEST_BURST, Bursts
from .iteration import Evaluation, Iteration
from .progress import Progress, without
from .schedule import BURST_RATIO, COOLING, RELAXATIONS, stage_patience
from .starts import choose_start, find_cost_range

_STAGE_PERIOD = 3  # iterations between chances to change stage, which rebuilds a chunk's kernels
# Plain steps before each of Newton's steps is judged. They repair single bins, in which a long step
# is far from linear. They do not count towards the budget.
_SMOOTHING_STEPS = 3
# A budget of up to this many bursts has no time to try a start and give it up. So its first eps is
# no larger than those bursts can bring down to reg.
_FEW_BURSTS = 4


class Phase(NamedTuple):
    """One run of the loop. A sample that it leaves unfinished may get another."""

    budget: int
    """The most iterations."""
    patience: int | None = None
    """After this many, a sample is left for the next phase as soon as it has reached ``reg``."""
    is_trusted: bool = False
    """Whether the start is kept, whatever its first iterations show."""


class LoopResult(NamedTuple):
    """The potentials are (B, n) and (B, m), and the rest (B,)."""

    f: Tensor
    g: Tensor
    error: Tensor
    n_iter: Tensor
    is_unfinished: Tensor
    """Which samples have mass, and have not converged."""
    duality_gap: Tensor
    """The objective of the plan, less the dual objective."""
    declined: Tensor | None
    """Which samples float32 products cannot solve. None if the products are not in float32."""


class _ExactRange(NamedTuple):
    """The iterates for which a kernel with absorbed potentials is exact."""

    absorbed: Tensor
    radius: Tensor | float
    lowest: Tensor
    highest: Tensor


class _Safeguard(NamedTuple):
    """How the last step is judged, and how it is undone."""

    plain_x: Tensor
    """Where the plain step leads from the last accepted iterate."""
    least_objective: Tensor
    """The step is rejected below this dual objective. It is -inf after a plain step."""
    may_accelerate: Tensor
    """False after a rejection, and for a sample that is about to stop."""


@dataclass
class LoopState:
    """What the loop carries from one iteration to the next."""

    phase: Phase
    iteration: Iteration
    accelerator: Accelerator
    annealing: Annealing
    progress: Progress
    x: Tensor
    safeguard: _Safeguard
    minus_infinity: Tensor
    """As a tensor, since ``where`` would spend a launch on making one."""
    count: int = 0
    """The iterations so far. A sample that has stopped has taken fewer."""
    must_absorb: bool = True
    """Whether the next iteration builds a new kernel."""
    exact_range: _ExactRange | None = field(init=False)
    """That of the present kernel. None if it is exact for any iterate, or serves only one."""

    @property
    def bursts(self) -> Bursts | None:
        return self.accelerator if isinstance(self.accelerator, Bursts) else None


def run_loop(
    iteration: Iteration,
    accelerator: Accelerator,
    reg: Tensor,
    spread: Tensor,
    init: Tensor | None,
    phase: Phase,
    log: ProgressLog,
) -> LoopResult:
    """Iterate from ``g = init``. A sample for which that has no finite entry starts cold.

    Args:
        spread: The range of each sample's costs.
    """
    state = _first_state(iteration, accelerator, reg, spread, init, phase)
    while True:
        if state.bursts is not None:
            _burst(state, state.bursts)
        if state.must_absorb:
            _absorb(state)
        else:
            _clamp(state)
        if accelerator.is_newton:
            _smooth(state)
        has_relaxed = _over_relax(state)

        evaluation = _evaluate(state)
        accepted = evaluation.objective >= state.safeguard.least_objective  # False for NaN
        if log.is_due():
            may_read = iteration.settings.may_read()
            log.write_chunk(state.count, evaluation.error, state.progress.running, may_read)
        gap = state.progress.record(evaluation, accepted, state.count)
        if state.count == phase.budget or state.progress.all_have_stopped:
            return _result(state, evaluation, gap or iteration.gap(evaluation))

        next_x = _safeguarded_step(state, evaluation, accepted)
        if _is_time_to_anneal(state, has_relaxed):
            next_x = _anneal(state, evaluation, accepted, next_x)
        elif gap and state.progress.has_light_columns:  # a sample's last step must not be clamped
            state.must_absorb = _has_drifted(state, next_x)
        # A sample that has stopped keeps its iterate, so its later evaluations are all the same.
        state.x = next_x.where(state.progress.running, state.x)


def _first_state(
    iteration: Iteration,
    accelerator: Accelerator,
    reg: Tensor,
    spread: Tensor,
    init: Tensor | None,
    phase: Phase,
) -> LoopState:
    settings, in_bursts = iteration.settings, isinstance(accelerator, Bursts)
    cooling = _cooling(accelerator, phase)
    # Newton's annealing starts above all the costs, since a trial would use up its few steps.
    seeks_far_costs = cooling.may_ignore_far_costs() and not accelerator.is_newton
    weights = iteration.a, iteration.b
    cost_range = find_cost_range(iteration.cost, *weights, reg, spread, settings, seeks_far_costs)
    start = choose_start(iteration, init, reg, cost_range, phase.is_trusted)
    annealing = Annealing(iteration, reg, cost_range, start, cooling)
    progress = Progress(iteration, reg, cost_range.near, phase.patience, in_bursts)
    minus_infinity = torch.full_like(reg, -math.inf)
    safeguard = _Safeguard(start.x, minus_infinity, may_accelerate=progress.running)
    return LoopState(
        phase, iteration, accelerator, annealing, progress, start.x, safeguard, minus_infinity
    )


def _cooling(accelerator: Accelerator, phase: Phase) -> Cooling:
    cooling = Cooling(phase.budget, is_trusted=phase.is_trusted, is_reheated=accelerator.is_newton)
    if not isinstance(accelerator, Bursts):
        return cooling if phase.budget > 1 else cooling._replace(hottest=1.0)
    bursts = accelerator.whole_bursts(phase.budget)
    hottest = COOLING ** (bursts - 1) if bursts <= _FEW_BURSTS else math.inf
    return cooling._replace(first_ratio=BURST_RATIO, hottest=hottest)


def _burst(state: LoopState, bursts: Bursts) -> None:
    """Move the samples that are not about to stop. The next iteration then needs a new kernel."""
    progress, state.must_absorb = state.progress, True
    is_first = state.count == 0
    length = bursts.length(state.count, state.phase.budget)
    if length == 0 or _must_judge_init(state):
        return
    state.count += length
    moving = progress.running if is_first else progress.running & state.safeguard.may_accelerate
    if is_first or not state.iteration.settings.may_read() or moving.any():
        step = bursts.step(state.x, state.annealing.eps, length, is_first)
        state.x = state.x.addcmul(step, moving)
        progress.record_steps(moving, length)


def _must_judge_init(state: LoopState) -> bool:
    return state.count == 0 and state.annealing.has_init


def _absorb(state: LoopState) -> None:
    """Start a kernel at the stage's ``eps``. Its first product absorbs the iterate into it."""
    state.iteration.set_eps(state.annealing.eps)
    x, radius = state.x, state.iteration.logsumexp.reach
    state.exact_range = None
    if radius is not None and state.bursts is None:
        state.exact_range = _ExactRange(x, radius, x - radius, x + radius)


def _clamp(state: LoopState) -> None:
    """Keep the iterate where the kernel is exact."""
    if state.exact_range is not None:
        state.x = state.x.clamp(state.exact_range.lowest, state.exact_range.highest)


def _has_drifted(state: LoopState, x: Tensor) -> bool:
    """Whether a running sample may be over halfway to the edge of its kernel's exact range."""
    if state.exact_range is None:
        return False
    if not state.iteration.settings.may_read():
        return True
    drift = (x - state.exact_range.absorbed).abs_().amax(-1, keepdim=True)
    return bool((state.progress.running & (2 * drift > state.exact_range.radius)).any())


def _smooth(state: LoopState) -> None:
    for _ in range(_SMOOTHING_STEPS):
        plain_x = state.x - state.iteration(state.x).correction
        state.x = plain_x.where(state.progress.running, state.x)
        _clamp(state)


def _over_relax(state: LoopState) -> bool:
    """Run the cheap iterations of ``RELAXATIONS`` if they apply, and return whether they did."""
    progress, iteration = state.progress, state.iteration
    fits_budget = state.count + len(RELAXATIONS) < state.phase.budget - 1
    if _must_judge_init(state) or not fits_budget:
        return False
    if not (state.accelerator.may_over_relax and iteration.can_relax()):
        return False

    state.count += len(RELAXATIONS)
    moving = without(progress.running, progress.closing)
    if iteration.settings.tol == 0 or moving.any():
        step, within_tol = iteration.relax(state.x, state.safeguard.may_accelerate)
        state.x = state.x.addcmul(step, moving)
        _clamp(state)
        progress.record_steps(moving, len(RELAXATIONS), within_tol)
    return True


def _evaluate(state: LoopState) -> Evaluation:
    """One iteration. The first on each kernel also measures that kernel's rounding."""
    evaluation = state.iteration(state.x)
    state.count += 1
    if state.must_absorb:
        state.must_absorb = False
        state.annealing.note_final_stages()
        state.progress.set_thresholds(evaluation, state.annealing.is_final)
    return evaluation


def _safeguarded_step(state: LoopState, evaluation: Evaluation, accepted: Tensor) -> Tensor:
    """The accelerator's proposal, or a plain step after a rejection and before a sample stops."""
    progress, thresholds = state.progress, state.progress.thresholds
    accelerated = without(accepted, progress.closing)
    if state.accelerator.is_newton:  # skip the linear systems whose solutions would not be used
        accelerated = accelerated & progress.running
        if (is_final := state.annealing.is_final) is not None:
            ends_stage = without(evaluation.error < thresholds.converged_error, is_final)
            accelerated = without(accelerated, ends_stage)

    plain_x, proposal = state.accelerator.propose(state.x, evaluation, accepted, accelerated)
    least_objective = evaluation.objective - thresholds.objective_noise
    state.safeguard = _Safeguard(
        plain_x=plain_x.where(accepted, state.safeguard.plain_x),
        least_objective=least_objective.where(accelerated, state.minus_infinity),
        may_accelerate=accelerated,
    )
    return proposal.where(accelerated, state.safeguard.plain_x)


def _is_time_to_anneal(state: LoopState, has_relaxed: bool) -> bool:
    """Whether stages may change now, or the kernel be rebuilt for an iterate that has drifted."""
    if _is_before_last(state):
        return True
    if state.annealing.is_over and state.exact_range is None:
        return False
    has_judged_init = state.count == 1 and state.annealing.has_init
    period = min(_STAGE_PERIOD, stage_patience(state.iteration.settings.n_iter))
    takes_newton_steps = state.accelerator.is_newton or state.bursts is not None
    is_due = takes_newton_steps or state.count % period == 0
    return has_judged_init or has_relaxed or is_due


def _is_before_last(state: LoopState) -> bool:
    """Whether the budget ends with the next iteration that is judged."""
    unjudged = 0 if state.bursts is None else LONGEST_BURST
    return state.phase.budget - state.count <= unjudged + 1


def _anneal(state: LoopState, evaluation: Evaluation, accepted: Tensor, next_x: Tensor) -> Tensor:
    """Start a new stage for the samples that are due one, and return the next iterate."""
    is_last_next = _is_before_last(state)
    if is_last_next:  # a step that is worse could not be undone
        next_x = state.safeguard.plain_x
    changes = None if state.annealing.is_over else _stage_changes(state, evaluation, accepted)
    if changes is None:
        state.must_absorb = is_last_next or _has_drifted(state, next_x)
        return next_x
    changing, eps = changes
    return _begin_stage(state, changing, eps).where(changing, next_x)


def _stage_changes(
    state: LoopState, evaluation: Evaluation, accepted: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Which samples start a new stage, and its ``eps``. None if it is known that none does."""
    annealing, restarting = state.annealing, None
    annealing.limit_cooling(state.safeguard.plain_x)
    if _is_before_last(state):  # the last iteration is always at the final eps
        eps = annealing.final_eps
    else:
        converged_error = state.progress.thresholds.converged_error
        eps, restarting = annealing.advance(evaluation, accepted, state.count, converged_error)
    changing = eps != annealing.eps
    if restarting is not None:
        cold_x = state.safeguard.plain_x.masked_fill(restarting, 0)
        state.safeguard = state.safeguard._replace(plain_x=cold_x)
        changing = changing | restarting
    changing = changing & state.progress.running
    return None if state.iteration.settings.may_read() and not changing.any() else (changing, eps)


def _begin_stage(state: LoopState, samples: Tensor, eps: Tensor) -> Tensor:
    """Start these samples at ``eps`` from their last plain step, and return that iterate."""
    plain_x, least_objective, may_accelerate = state.safeguard
    state.must_absorb = True
    state.accelerator.forget(samples)
    state.safeguard = _Safeguard(
        plain_x=plain_x,
        least_objective=state.minus_infinity.where(samples, least_objective),
        may_accelerate=may_accelerate | samples,
    )
    return state.annealing.begin_stage(samples, plain_x, eps, state.count)


def _result(state: LoopState, evaluation: Evaluation, gap: DualityGap) -> LoopResult:
    progress, eps = state.progress, state.annealing.eps
    declined = progress.declined_at_end(evaluation, state.count)
    converged = progress.converged(evaluation, gap)
    if eps is not state.annealing.reg:
        converged &= eps == state.annealing.reg
    return LoopResult(
        f=-eps * evaluation.minus_f,
        g=eps * evaluation.g,
        error=evaluation.error[:, 0],
        n_iter=progress.n_iter[:, 0],
        is_unfinished=without(progress.has_mass, converged)[:, 0],
        duality_gap=(eps * state.iteration.mass * gap.absolute)[:, 0],
        declined=None if declined is None else declined[:, 0],
    )
