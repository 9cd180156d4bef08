"""The backward kernel: the implicit gradients of any output, as in ``algorithm.derivatives``."""

import math
from typing import NamedTuple

from ...algorithm.schedule import COLUMN_SLACK, SLOW_MODE, SYSTEM_SHARE
from .adjoint import (
    NOT_POSED,
    Solved,
    load_plan,
    size_of_equations,
    sizes_of_unknowns,
    solve_equations,
)
from .annealing import LoopOptions
from .blocks import LINEAR, LOG_PLAN, POTENTIALS, REGULARIZED, clear
from .components import ADJOINT, KERNEL_MATRIX, UNBALANCED
from .cotangents import (
    Cotangents,
    cotangent_matrix,
    has_cotangent_on_empty_bin,
    load_cotangent_factors,
)
from .envelope import add_plan
from .forward import iterate_further
from .gradients import (
    SampleTargets,
    WeightGradients,
    deliver_cost_gradient,
    mean_log_kernel,
    size_of_weight_gradients,
    wants_cost_gradient,
    write_weight_gradients,
)
from .inputs import Bins, Inputs, number, row
from .intake import has_raised_weights
from .internals.annotations import DoublePointer, Doubles, Doubles2D, Flags, Indices
from .internals.references import by_reference
from .jit import kernel, routine, separate
from .marginals import log_mass, softness_of
from .rule import SampleVjp, add_potentials_terms, is_loss, pose, prepare
from .sample import mean_cost, scale_of
from .scratch import make_work, system_in
from .sensitivity import Accuracy, system_tolerance
from .simd import LANES, Pointer, load, store
from .targets import Target, open_target
from .turns import FIRST_TURN, next_turn
from .work import AdjointMemory, Context, Work

# A sample is declined if its slow modes may have moved its gradient in the weights by this share.
_SLOW_ERROR = 7e-3


class BackwardTask(NamedTuple):
    """What to differentiate, and how accurately."""

    output: int
    budget: int
    tol: float
    """The relative residual at which the adjoint system counts as solved."""
    worst_residual: float
    """Above this, one would be reported."""
    must_converge: bool
    """Whether to decline a sample whose residual stays above ``tol``."""
    needed: Accuracy
    tighter_tols: Doubles
    """Before a sample is declined, it is iterated to each of these errors and tried again."""
    loop_options: LoopOptions


class SideOutputs(NamedTuple):
    """``gradients.WeightGradients`` for each sample. They are empty if those are not wanted."""

    gradient: Doubles2D
    responses: Doubles2D
    transform: Doubles2D
    has_empty_bins: Flags


class BackwardOutputs(NamedTuple):
    """They come as zeros. A sample that comes as declined is left alone."""

    in_reg: Doubles
    """Empty if it is not wanted."""
    residual: Doubles
    declined: Flags


class _Outcome(NamedTuple):
    is_declined: bool
    steps: int


_DECLINED, _NOTHING_TO_DO = _Outcome(True, 0), _Outcome(False, 0)


class Job(NamedTuple):
    """What the kernel reads and writes, besides the gradients in the cost."""

    task: BackwardTask
    f: Doubles2D
    g: Doubles2D
    cotangents: Cotangents
    outputs: BackwardOutputs
    rows: SideOutputs
    columns: SideOutputs


@UNBALANCED.function
def _mass_and_shift(
    work: Work, a: Pointer, f: DoublePointer, g: DoublePointer
) -> tuple[float, float]:
    """The mass of an unbalanced plan, and the mean of ``g`` under its column sums."""
    worth = moved = 0.0
    for j in range(work.m):
        worth += work.marginal[j] * g[work.columns[j]]
        moved += work.marginal[j]
    return math.exp(log_mass(a, f, work.rows, work.n, work.soft.softness_a)), worth / moved


@routine
def _describe(work: Work, inputs: Inputs, sample: int, bins: Bins, job: Job) -> SampleVjp:
    f, g = row(job.f, sample), row(job.g, sample)
    mass, mass_b, shift = bins.mass, bins.mass, 0.0
    if work.is_soft:
        mass, mean_g = _mass_and_shift(work, row(inputs.a, sample), f, g)
        mass_b, shift = bins.mass_b, mean_g if job.task.output == LINEAR else 0.0
    return SampleVjp(
        output=job.task.output,
        f=f,
        g=g,
        reg=number(inputs.reg, sample),
        mass=mass,
        log_mass_b=math.log(mass_b),
        shift=shift,
        weight=number(job.cotangents.weights, sample),
        cotangent_matrix=cotangent_matrix(job.cotangents, sample),
        cotangent_factors=load_cotangent_factors(work, job.cotangents, sample),
        cotangent_f=row(job.cotangents.f, sample),
        cotangent_g=row(job.cotangents.g, sample),
    )


@routine
def _are_finite(potential: Pointer, places: Pointer, count: int) -> bool:
    finite = True
    for k in range(count):
        finite &= potential[places[k]] < math.inf
    return finite


@routine
def _can_pose(work: Work, inputs: Inputs, sample: int, vjp: SampleVjp, job: Job) -> bool:
    """Whether the weights that the kernel has raised or dropped leave this output right.

    ``f``, ``g`` and ``log_plan`` count every bin alike, however light it is. So they and their
    gradients need the true weights. Their values come here as a check with no gradient wanted.
    """
    if vjp.output == POTENTIALS and has_cotangent_on_empty_bin(job.cotangents, inputs, sample):
        return False
    is_only_a_check = job.task.needed.absolute > 0 and not job.rows.gradient.size
    needs_true_weights = is_only_a_check or vjp.output in (POTENTIALS, LOG_PLAN)
    return not (needs_true_weights and has_raised_weights(work))


@routine
def _slowest_mode(work: Work, vjp: SampleVjp, job: Job) -> float:
    """The least eigenvalue that a gradient in the weights feels; 0 if balanced or unwanted."""
    softness_a, softness_b = softness_of(work)
    return vjp.reg * max(softness_a, softness_b) if job.rows.gradient.size else 0.0


@routine
def _solve(
    work: Work, system: AdjointMemory, vjp: SampleVjp, imbalance: float, job: Job, tol: float
) -> tuple[Solved, bool]:
    """Also return whether that is accurate enough."""
    task, slowest = job.task, _slowest_mode(work, vjp, job)
    stop_at = min(tol, max(SLOW_MODE * slowest, work.limits.eps)) if slowest > 0 else tol
    size = 1.0 if vjp.output == LINEAR else size_of_equations(work, system)
    column_tol = COLUMN_SLACK * tol if job.task.needed.absolute > 0 else math.inf
    solved = solve_equations(
        work, system, vjp.reg, imbalance, size, task.budget, stop_at, column_tol
    )
    is_accurate = solved.residual <= tol
    if work.is_soft:
        # The residual does not show the rounding of a large V, as where blocks hardly trade mass.
        eps, (mean_size, largest_size) = work.limits.eps, sizes_of_unknowns(work, system)
        is_accurate &= eps * mean_size <= task.worst_residual * size
        if slowest > 0:
            error = (max(solved.worst_share, eps * size) + eps * largest_size) / slowest
            is_accurate &= error <= _SLOW_ERROR * size_of_weight_gradients(
                work, system, vjp, solved
            )
    is_finite = solved.residual + size < math.inf
    return solved, is_finite and (is_accurate or not task.must_converge)


@routine
def _weight_gradients(side: SideOutputs, sample: int, live: int) -> WeightGradients:
    side.has_empty_bins[sample] = live < side.gradient.shape[1]
    return WeightGradients(
        row(side.gradient, sample), row(side.responses, sample), row(side.transform, sample)
    )


@routine
def _complete_unknowns(work: Work, system: AdjointMemory, vjp: SampleVjp, solved: Solved) -> None:
    """Add to U and V what the gradient in the cost has besides."""
    constant = solved.constant + (1 if is_loss(vjp) else 0)
    for i in range(0, work.n, LANES):
        store(work.row_unknowns, i, load(work.row_unknowns, i) + constant)
    if vjp.output == POTENTIALS:
        add_potentials_terms(work, vjp, work.row_unknowns, system.unknowns, 1.0)


@routine
def _apply_rule(
    work: Work,
    vjp: SampleVjp,
    sample: int,
    bins: Bins,
    given_b: Pointer,
    job: Job,
    targets: SampleTargets,
    tol: float,
) -> _Outcome:
    """Differentiate a sample whose plan is loaded, with this relative residual in its system."""
    outputs, system = job.outputs, system_in(work.shared, work.width)
    if vjp.output != REGULARIZED or wants_cost_gradient(targets):
        prepare(work, system)
    # Mostly reg acts as a change of the cost by log K. `in_reg` is what it does besides.
    solved, is_accurate, in_reg = NOT_POSED, True, 0.0
    if vjp.output == REGULARIZED:
        clear(work.row_unknowns, work.n)
        clear(system.unknowns, work.width)
        both_masses = 0.0 if work.is_partial else bins.mass * math.exp(vjp.log_mass_b)
        in_reg = both_masses - vjp.mass
    else:
        imbalance = pose(work, system, vjp)
        if vjp.output == LINEAR and targets.wants_reg:
            in_reg = -vjp.mass * mean_log_kernel(work, vjp)
        solved, is_accurate = _solve(work, system, vjp, imbalance, job, tol)
    if not is_accurate:
        return _Outcome(True, solved.steps)

    outputs.residual[sample] = solved.residual
    if job.rows.gradient.size:
        rows, columns = (
            _weight_gradients(job.rows, sample, work.n),
            _weight_gradients(job.columns, sample, work.m),
        )
        write_weight_gradients(work, system, vjp, solved, bins, given_b, rows, columns)
    if wants_cost_gradient(targets):
        _complete_unknowns(work, system, vjp, solved)
        in_reg = vjp.weight * in_reg + deliver_cost_gradient(work, system, vjp, targets)
    if targets.wants_reg:
        outputs.in_reg[sample] = in_reg
    return _Outcome(False, solved.steps)


@separate
def _pull_back_sample(
    work: Work, inputs: Inputs, sample: int, bins: Bins, job: Job, targets: SampleTargets
) -> _Outcome:
    f, g = row(job.f, sample), row(job.g, sample)
    is_empty = bins.n == 0 or bins.m == 0
    if math.isnan(g[0]) or (is_empty and not work.is_soft):
        return _NOTHING_TO_DO
    if is_empty or job.outputs.declined[sample]:
        return _DECLINED
    if not (_are_finite(f, work.rows, work.n) and _are_finite(g, work.columns, work.m)):
        return _DECLINED
    is_sensitive = job.task.needed.absolute > 0
    reg, cotangent = number(inputs.reg, sample), number(job.cotangents.weights, sample)
    wants_only_x = targets.wanted[0] and not (targets.wants_reg or job.rows.gradient.size > 0)
    is_only_the_plan = job.task.output == REGULARIZED and wants_only_x and not is_sensitive
    if is_only_the_plan and add_plan(work, f, g, reg, bins.mass, cotangent, targets.in_x):
        return _NOTHING_TO_DO
    needs_plan = wants_cost_gradient(targets) or job.task.output != REGULARIZED or is_sensitive
    is_usable, least_cost = load_plan(work, g, scale_of(work, reg)) if needs_plan else (True, 0.0)
    if not is_usable:
        return _DECLINED
    tol, system = job.task.tol, system_in(work.shared, work.width)
    if is_sensitive:
        size = abs(g[work.columns[0]]) / reg
        loss = (mean_cost(work) - least_cost) / reg if job.task.output == LINEAR else math.inf
        tol = min(tol, system_tolerance(work, system, job.task.needed, size, loss, job.task.budget))
    if tol < SYSTEM_SHARE * job.task.needed.tightest_tol:
        return _Outcome(True, job.task.budget)
    vjp = _describe(work, inputs, sample, bins, job)
    if not (vjp.mass < math.inf and _can_pose(work, inputs, sample, vjp, job)):
        return _DECLINED
    return _apply_rule(work, vjp, sample, bins, row(inputs.b, sample), job, targets, tol)


@routine
def _try_sample(
    work: Work, inputs: Inputs, sample: int, bins: Bins, job: Job, targets: SampleTargets
) -> _Outcome:
    """Differentiate a sample, after more iterations if it needs them."""
    task, f, g = job.task, row(job.f, sample), row(job.g, sample)
    attempts = 0 if job.outputs.declined[sample] else task.tighter_tols.size
    attempt = steps = 0
    while True:
        is_declined, own_steps = _pull_back_sample(work, inputs, sample, bins, job, targets)
        steps += own_steps
        if not is_declined or attempt == attempts:
            return _Outcome(is_declined, steps)
        if not iterate_further(work, sample, task.loop_options, task.tighter_tols[attempt], f, g):
            return _Outcome(True, steps + task.budget)
        attempt += 1


@kernel("gradients", needs=[KERNEL_MATRIX, ADJOINT])
def pull_back_samples(
    cursor: Indices, context: Context, job: Job, target_x: Target, target_y: Target
) -> bool:
    """Differentiate the cursor's samples. Return True once there are no more."""
    wanted = target_x.entries.size > 0, target_y.entries.size > 0
    wants_reg = job.outputs.in_reg.size > 0
    turn, steps = FIRST_TURN, 0
    while True:
        turn = next_turn(cursor, context, turn, steps)
        if turn.is_over:
            return turn.is_last
        targets = SampleTargets(
            open_target(target_x, turn.sample),
            open_target(target_y, turn.sample),
            wanted,
            wants_reg,
        )
        work = by_reference(make_work(context, turn.sample, turn.bins))
        outcome = _try_sample(work, context.inputs, turn.sample, turn.bins, job, targets)
        job.outputs.declined[turn.sample], steps = outcome
