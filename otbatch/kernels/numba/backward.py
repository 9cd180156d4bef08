"""The backward kernel: the whole rule, for any field."""

import math
from typing import Any, NamedTuple

from ...algorithm.schedule import COLUMN_SLACK, SLOW_MODE, SYSTEM_SHARE
from .adjoint import (
    NOT_POSED,
    Solved,
    load_plan,
    size_of_equations,
    sizes_of_unknowns,
    solve_equations,
)
from .blocks import LINEAR, LOG_PLAN, PRODUCT, REGULARIZED, clear, padded
from .gradients import (
    Slopes,
    Targets,
    deliver_cost_gradient,
    mean_log_kernel,
    size_of_slopes,
    wants_cost_gradient,
    write_slopes,
)
from .inputs import Bins, Inputs, number, row
from .intake import has_raised_weights
from .internals import by_reference
from .jit import kernel, routine
from .marginals import log_mass, softness_of
from .pairs import gather
from .rule import Output, add_potentials_terms, is_loss, pose, prepare
from .sample import mean_cost, scale_of
from .scratch import Matrix, Pairs, System, Work, make_work, points_in, system_in
from .sensitivity import Accuracy, system_tolerance
from .simd import LANES, Pointer, load, store
from .targets import Target, open_target
from .turns import FIRST_TURN, named_setting, next_turn

# A sample is declined if its slow modes may have moved its slopes by more than this share.
_SLOW_ERROR = 7e-3


class Task(NamedTuple):
    """What to differentiate."""

    field: int
    f: Any
    g: Any
    budget: int
    tol: float
    """The relative residual to aim at."""
    worst_residual: float
    """Above this, one would be reported."""
    must_converge: bool
    """Whether to decline a sample whose residual stays above ``tol``."""


class Seeds(NamedTuple):
    """Those that the field does not have are None."""

    weights: Any
    """Of a loss. For the other fields it is a single 1."""
    f: Any = None
    g: Any = None
    matrix: Any = None
    left: Any = None
    """With ``right``, for a seed ``left @ right'`` of the plan."""
    right: Any = None


class SideOutputs(NamedTuple):
    """``gradients.Slopes`` for each sample. They are empty if no weights want a gradient."""

    gradient: Any
    responses: Any
    transform: Any
    has_empty_bins: Any


class Outputs(NamedTuple):
    """They come as zeros. A sample that comes as declined is left alone."""

    in_reg: Any
    """Empty if it is not wanted."""
    residual: Any
    declined: Any


class _Outcome(NamedTuple):
    is_declined: bool
    steps: int


_DECLINED, _NOTHING_TO_DO = _Outcome(True, 0), _Outcome(False, 0)


class _Job(NamedTuple):
    task: Task
    needed: Accuracy
    seeds: Seeds
    outputs: Outputs
    rows: SideOutputs
    columns: SideOutputs


@routine
def _seed_pairs(work: Work, seeds: Seeds, sample: int) -> Any:
    if seeds.matrix is not None:
        return Pairs(Matrix(row(seeds.matrix, sample), seeds.matrix.shape[2], 1), None)
    if seeds.left is not None:
        left, right, channels = (
            row(seeds.left, sample),
            row(seeds.right, sample),
            seeds.left.shape[2],
        )
        height = padded(work.n)
        return Pairs(
            None, points_in(work.spare, PRODUCT, left, right, channels, height, work.width)
        )
    return None


@routine
def _seeds_of_potentials(seeds: Seeds, sample: int) -> Any:
    if seeds.f is None:
        return None, None
    return row(seeds.f, sample), row(seeds.g, sample)


@routine
def _describe(work: Work, inputs: Inputs, sample: int, bins: Bins, job: _Job) -> Output:
    f, g = row(job.task.f, sample), row(job.task.g, sample)
    mass, mass_b, shift = bins.mass, bins.mass, 0.0
    if work.soft is not None:
        mass_b = bins.mass_b
        mass = math.exp(log_mass(row(inputs.a, sample), f, work.rows, work.n, work.soft.softness_a))
        if job.task.field == LINEAR:
            moved = 0.0
            for j in range(work.m):
                shift += work.marginal[j] * g[work.columns[j]]
                moved += work.marginal[j]
            shift /= moved
    seed_f, seed_g = _seeds_of_potentials(job.seeds, sample)
    return Output(
        field=job.task.field,
        f=f,
        g=g,
        reg=number(inputs.reg, sample),
        mass=mass,
        log_mass_b=math.log(mass_b),
        shift=shift,
        weight=number(job.seeds.weights, sample),
        seeds=_seed_pairs(work, job.seeds, sample),
        seed_f=seed_f,
        seed_g=seed_g,
    )


@routine
def _are_finite(potential: Pointer, places: Pointer, count: int) -> bool:
    finite = True
    for k in range(count):
        finite &= potential[places[k]] < math.inf
    return finite


@routine
def has_seed_on_empty_bin(seed: Pointer, weights: Pointer, size: int) -> bool:
    found = False
    for k in range(size):
        found |= weights[k] == 0 and seed[k] != 0
    return found


@routine
def _can_pose(work: Work, inputs: Inputs, sample: int, output: Output, job: _Job) -> bool:
    """Whether the weights that the kernel has raised or dropped leave this output right.

    ``f``, ``g`` and ``log_plan`` count every bin alike, however light it is. So they and their
    gradients need the true weights. Their values come here as a check with no gradient wanted.
    """
    if output.seed_f is not None:
        on_rows = has_seed_on_empty_bin(output.seed_f, row(inputs.a, sample), inputs.a.shape[1])
        on_columns = has_seed_on_empty_bin(output.seed_g, row(inputs.b, sample), inputs.b.shape[1])
        return not (on_rows or on_columns or has_raised_weights(work))
    is_only_a_check = job.needed.absolute > 0 and not job.rows.gradient.size
    if is_only_a_check or output.field == LOG_PLAN:
        return not has_raised_weights(work)
    return True


@routine
def _slowest_mode(work: Work, output: Output, job: _Job) -> float:
    """About the least eigenvalue that a gradient feels; 0 if balanced, or if no slope is wanted."""
    softness_a, softness_b = softness_of(work)
    return output.reg * max(softness_a, softness_b) if job.rows.gradient.size else 0.0


@routine
def _solve(
    work: Work, system: System, output: Output, imbalance: float, job: _Job, tol: float
) -> tuple[Solved, bool]:
    """Also return whether that is accurate enough."""
    task, slowest = job.task, _slowest_mode(work, output, job)
    aim = min(tol, max(SLOW_MODE * slowest, work.limits.eps)) if slowest > 0 else tol
    size = 1.0 if output.field == LINEAR else size_of_equations(work, system)
    column_tol = COLUMN_SLACK * tol if job.needed.absolute > 0 else math.inf
    solved = solve_equations(
        work, system, output.reg, imbalance, size, task.budget, aim, column_tol
    )
    is_accurate = solved.residual <= tol
    if work.soft is not None:
        # The residual does not show the rounding of a large V, as where blocks hardly trade mass.
        eps, (mean_size, largest_size) = work.limits.eps, sizes_of_unknowns(work, system)
        is_accurate &= eps * mean_size <= task.worst_residual * size
        if slowest > 0:
            error = (max(solved.worst_share, eps * size) + eps * largest_size) / slowest
            is_accurate &= error <= _SLOW_ERROR * size_of_slopes(work, system, output, solved)
    is_finite = solved.residual + size < math.inf
    return solved, is_finite and (is_accurate or not task.must_converge)


@routine
def _slopes(side: SideOutputs, sample: int, live: int) -> Slopes:
    side.has_empty_bins[sample] = live < side.gradient.shape[1]
    return Slopes(
        row(side.gradient, sample), row(side.responses, sample), row(side.transform, sample)
    )


@routine
def _complete_unknowns(work: Work, system: System, output: Output, solved: Solved) -> None:
    """Add to U and V what the gradient in the cost has besides."""
    constant = solved.constant + (1 if is_loss(output) else 0)
    for i in range(0, work.n, LANES):
        store(work.row_unknowns, i, load(work.row_unknowns, i) + constant)
    if output.seed_f is not None:
        add_potentials_terms(work, output, work.row_unknowns, system.unknowns, 1.0)


@routine
def _apply_rule(
    work: Work,
    output: Output,
    sample: int,
    bins: Bins,
    given_b: Pointer,
    job: _Job,
    targets: Targets,
    tol: float,
) -> _Outcome:
    """Differentiate a sample whose plan is loaded, with this relative residual in its system."""
    outputs, system = job.outputs, system_in(work.shared, work.width)
    if output.field != REGULARIZED or wants_cost_gradient(targets):
        prepare(work, system)
    if output.seeds is not None:
        gather(work, output.seeds)
    # Mostly reg acts as a change of the cost by log K. `in_reg` is what it does besides.
    solved, is_accurate, in_reg = NOT_POSED, True, 0.0
    if output.field == REGULARIZED:
        clear(work.row_unknowns, work.n)
        clear(system.unknowns, work.width)
        in_reg = bins.mass * math.exp(output.log_mass_b) - output.mass
    else:
        imbalance = pose(work, system, output)
        if output.field == LINEAR and targets.wants_reg:
            in_reg = -output.mass * mean_log_kernel(work, output)
        solved, is_accurate = _solve(work, system, output, imbalance, job, tol)
    if not is_accurate:
        return _Outcome(True, solved.steps)

    outputs.residual[sample] = solved.residual
    if job.rows.gradient.size:
        rows, columns = _slopes(job.rows, sample, work.n), _slopes(job.columns, sample, work.m)
        write_slopes(work, system, output, solved, bins, given_b, rows, columns)
    if wants_cost_gradient(targets):
        _complete_unknowns(work, system, output, solved)
        in_reg = output.weight * in_reg + deliver_cost_gradient(work, system, output, targets)
    if targets.wants_reg:
        outputs.in_reg[sample] = in_reg
    return _Outcome(False, solved.steps)


@routine
def _pull_back_sample(
    work: Work, inputs: Inputs, sample: int, bins: Bins, job: _Job, targets: Targets
) -> _Outcome:
    f, g = row(job.task.f, sample), row(job.task.g, sample)
    is_empty = bins.n == 0 or bins.m == 0
    if math.isnan(g[0]) or (is_empty and work.soft is None):
        return _NOTHING_TO_DO
    if is_empty or job.outputs.declined[sample]:
        return _DECLINED
    if not (_are_finite(f, work.rows, work.n) and _are_finite(g, work.columns, work.m)):
        return _DECLINED
    is_sensitive = job.needed.absolute > 0
    needs_plan = wants_cost_gradient(targets) or job.task.field != REGULARIZED or is_sensitive
    reg = number(inputs.reg, sample)
    is_usable, least_cost = load_plan(work, g, scale_of(work, reg)) if needs_plan else (True, 0.0)
    if not is_usable:
        return _DECLINED
    tol, system = job.task.tol, system_in(work.shared, work.width)
    if is_sensitive:
        size = abs(g[work.columns[0]]) / reg
        loss = (mean_cost(work) - least_cost) / reg if job.task.field == LINEAR else math.inf
        tol = min(tol, system_tolerance(work, system, job.needed, size, loss, job.task.budget))
    if tol < SYSTEM_SHARE * job.needed.tightest_tol:
        return _Outcome(True, job.task.budget)
    output = by_reference(_describe(work, inputs, sample, bins, job))
    if not (output.mass < math.inf and _can_pose(work, inputs, sample, output, job)):
        return _DECLINED
    return _apply_rule(work, output, sample, bins, row(inputs.b, sample), job, targets, tol)


@kernel
def pull_back_samples(
    cursor: Any,
    common: Any,
    task: Any,
    needed: Any,
    seeds: Any,
    outputs: Any,
    rows: Any,
    columns: Any,
    x_fields: Any,
    y_fields: Any,
) -> bool:
    """Differentiate the cursor's samples. Return True once there are no more."""
    setting = by_reference(named_setting(common))
    job = by_reference(
        _Job(
            task=by_reference(Task(*task)),
            needed=Accuracy(*needed),
            seeds=by_reference(Seeds(*seeds)),
            outputs=by_reference(Outputs(*outputs)),
            rows=by_reference(SideOutputs(*rows)),
            columns=by_reference(SideOutputs(*columns)),
        )
    )
    target_x, target_y = Target(*x_fields), Target(*y_fields)
    wanted = target_x.entries.size > 0, target_y.entries.size > 0
    wants_reg = job.outputs.in_reg.size > 0
    turn, steps = FIRST_TURN, 0
    while True:
        turn = next_turn(cursor, setting, turn, steps)
        if turn.is_over:
            return turn.is_last
        targets = Targets(
            open_target(target_x, turn.sample),
            open_target(target_y, turn.sample),
            wanted,
            wants_reg,
        )
        work = by_reference(make_work(setting, turn.sample, turn.bins))
        outcome = _pull_back_sample(work, setting.inputs, turn.sample, turn.bins, job, targets)
        job.outputs.declined[turn.sample], steps = outcome
