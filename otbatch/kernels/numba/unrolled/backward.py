"""The kernel that differentiates each sample's iterations: it runs them again, and then backwards.

The *adjoints* are the gradients in ``log u`` and ``log v``. Each of these is the log of a weight
plus the rest, so a weight's slope times that weight is the sum of its adjoints over the iterations.

The vectors borrow memory that the converged kernels use under other names:

    ==================  ======================  =========================
    Holds               On the rows (``Work``)  On the columns
    ==================  ======================  =========================
    an iteration's adjoints  ``row_offsets``         ``System.unknowns``
    their running sums  ``row_unknowns``        ``System.residual``
    the potentials      ``row_means``           ``System.log_offsets``
    ==================  ======================  =========================
"""

import math
from typing import NamedTuple

from ..blocks import LINEAR, LOG2_E, POTENTIALS, REGULARIZED, clear, fill, padded
from ..components import UNROLLED
from ..cotangents import (
    Cotangents,
    cotangent_matrix,
    has_cotangent_on_empty_bin,
    load_cotangent_factors,
)
from ..gradients import Targets, wants_cost_gradient
from ..inputs import Bins, Inputs, number, row
from ..intake import has_defined_points
from ..internals.annotations import Doubles, Doubles2D, Flags, Indices, Reals
from ..internals.references import by_reference
from ..jit import kernel, routine, separate
from ..passes import add_up, is_interrupted
from ..sample import scale_of
from ..scratch import Setting, System, Work, make_work, system_in
from ..simd import (
    LANES,
    Pointer,
    absolute,
    at,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    store,
)
from ..targets import Target, open_target
from ..turns import FIRST_TURN, next_turn
from .gradient import Cotangent, deliver_gradient, sum_direct_terms
from .iterations import (
    BACKWARD,
    Run,
    build_kernel,
    copy,
    run_iterations,
    take_logs,
    tape_in,
    through_rows,
)


class Task(NamedTuple):
    output: int
    n_iter: int
    sign: float


class Outputs(NamedTuple):
    """The gradients come as zeros, and are empty if they are not wanted."""

    in_a: Doubles2D
    in_b: Doubles2D
    in_reg: Doubles
    is_wanted: Flags
    """The other samples get only zeros."""
    is_left: Flags
    """Cleared for a sample that is done."""


class Job(NamedTuple):
    """What the kernel reads and writes, besides the gradients in the cost."""

    task: Task
    cotangents: Cotangents
    outputs: Outputs
    tape_floats: Reals
    tape_integers: Indices


@routine
def _cotangent_of(work: Work, job: Job, sample: int, mass: float, reg: float) -> Cotangent:
    matrix, factors = (
        cotangent_matrix(job.cotangents, sample),
        load_cotangent_factors(work, job.cotangents, sample),
    )
    return Cotangent(
        job.task.output, mass * number(job.cotangents.weights, sample), reg, matrix, factors
    )


@routine
def _find_potentials(work: Work, system: System, mass: float, reg: float) -> None:
    """Put ``f / reg`` less ``phi`` in ``row_means``, ``g / reg`` less ``psi`` in ``log_v``, and g
    in ``log_offsets``."""
    take_logs(work)
    for i in range(0, work.n, LANES):
        store(work.row_means, i, log2(load(work.sums, i)) * (-1 / LOG2_E) - math.log(mass))
    for j in range(0, work.width, LANES):
        bits = load(work.log_v, j) - load(work.log_b, j)
        store(work.log_v, j, bits * (1 / LOG2_E))
        store(system.log_offsets, j, (bits + load(work.psi, j)) * (reg / LOG2_E))


@routine
def _cotangent_potentials(work: Work, system: System, reg: float, f: Pointer, g: Pointer) -> float:
    """A potential is reg times ``log u - log a``. Return what that gives reg."""
    in_reg = 0.0
    for i in range(work.n):
        work.row_offsets[i] = reg * f[work.rows[i]]
        work.row_unknowns[i] = -work.row_offsets[i]
        in_reg += f[work.rows[i]] * work.row_means[i]
    for j in range(work.m):
        system.unknowns[j] = reg * g[work.columns[j]]
        system.residual[j] = -system.unknowns[j]
        in_reg += g[work.columns[j]] * work.log_v[j]
    return in_reg


@routine
def _cotangent_regularized(work: Work, system: System, cotangent: Cotangent, mass: float) -> float:
    """What the weights get at a fixed plan, and ``a`` for ``f``. Return what reg gets.

    Every column's slope holds ``reg * mass``, which the rescaling of b hands to the rows. It is put
    there at once, since it would round the rest of those slopes away.
    """
    entropy = 0.0
    for i in range(work.n):
        slope = work.phi[i] / LOG2_E + work.row_means[i] + 2 * mass - 1
        work.row_unknowns[i] = cotangent.factor * cotangent.reg * work.a[i] * slope
        entropy += 1.0 * work.a[i] * work.row_means[i]
    for j in range(work.m):
        received = 1.0 * work.marginal[j] * work.v[j]
        system.residual[j] = -cotangent.factor * cotangent.reg * received
        entropy += received * work.log_v[j]
    return cotangent.factor * (entropy + mass - 1)


@routine
def _pose(
    work: Work, run: Run, cotangent: Cotangent, cotangents: Cotangents, sample: int, mass: float
) -> float:
    """Set the last iteration's adjoints, in ``row_offsets`` and ``unknowns``. Return what reg gets."""
    system = system_in(work.shared, work.width)
    fill(system.ones, work.width, 1.0)
    clear(work.row_offsets, work.n)
    clear(work.row_unknowns, work.n)
    clear(system.unknowns, work.width)
    clear(system.residual, work.width)
    if cotangent.output == POTENTIALS or cotangent.output == REGULARIZED:
        _find_potentials(work, system, mass, cotangent.reg)
    if cotangent.output == POTENTIALS:
        return _cotangent_potentials(
            work, system, cotangent.reg, row(cotangents.f, sample), row(cotangents.g, sample)
        )
    sum_direct_terms(work, run, cotangent)
    add_up(work, system.unknowns, work.width)
    if cotangent.output == LINEAR:
        for i in range(work.n):
            work.row_unknowns[i] = cotangent.factor * work.a[i] * work.phi[i] / work.scale[0]
    return (
        _cotangent_regularized(work, system, cotangent, mass)
        if cotangent.output == REGULARIZED
        else 0.0
    )


@routine
def _reverse(work: Work, run: Run) -> None:
    """Fill the tape's factors, from the last iteration back."""
    tape, width, system = run.tape, work.width, system_in(work.shared, work.width)
    stage = tape.stages[run.n_iter]
    clear(at(tape.columns, 2 * run.n_iter * width), width)  # no iteration follows
    for iteration in range(run.n_iter, 0, -1):
        if is_interrupted(work):
            break
        if tape.stages[iteration] != stage:
            stage = tape.stages[iteration]
            copy(at(tape.psi, stage * width), work.psi, width)
            build_kernel(work, run)
        factors = at(tape.columns, 2 * iteration * width)
        v, earlier = at(factors, width), at(factors, -2 * width)
        through_rows(work, run, factors, BACKWARD, iteration)
        for j in range(0, width, LANES):
            adjoints = load(system.unknowns, j) + load(v, j) * load(work.marginal, j)
            store(system.unknowns, j, filled(v, 0.0))  # which held the cotangents
            store(system.residual, j, load(system.residual, j) + adjoints)
            store(
                earlier, j, if_less(0.0, load(work.b, j), (0.0 - adjoints) / load(earlier, j), 0.0)
            )
    last = tape.stages[run.n_iter]
    copy(at(tape.psi, last * width), work.psi, width)
    copy(at(tape.phi, last * padded(work.n)), work.phi, work.n)


@routine
def _largest_size(values: Pointer, size: int) -> float:
    sizes = filled(values, 0.0)
    for j in range(0, size, LANES):
        sizes = maximum(absolute(load(values, j)), sizes)
    return 1.0 * largest(sizes)


@routine
def _fits_dtype(work: Work, run: Run) -> bool:
    """Whether the product of the tape's two sides cannot overflow."""
    rows = _largest_size(run.tape.rows, run.tape.depth * padded(work.n))
    columns = _largest_size(run.tape.columns, run.tape.depth * work.width)
    return rows * columns * run.tape.depth < work.limits.huge


@routine
def _write_slopes(work: Work, bins: Bins, in_a: Pointer, in_b: Pointer) -> None:
    """Through the rescaling of b."""
    sums, mean = system_in(work.shared, work.width).residual, 0.0
    for j in range(work.m):
        mean += sums[j]
    for i in range(work.n):
        in_a[work.rows[i]] = (1.0 * work.row_unknowns[i] / work.a[i] + mean) / bins.mass
    for j in range(work.m):
        in_b[work.columns[j]] = (1.0 * sums[j] / work.b[j] - mean) / bins.mass_b


@separate
def _pull_back_sample(
    work: Work, inputs: Inputs, sample: int, bins: Bins, job: Job, targets: Targets
) -> bool:
    """False if the sample must be declined."""
    task, cotangents, outputs, reg = (
        job.task,
        job.cotangents,
        job.outputs,
        number(inputs.reg, sample),
    )
    scale = scale_of(work, reg)
    work.scale[0] = task.sign * scale
    if not (outputs.is_wanted[sample] and bins.mass + bins.mass_b + scale < math.inf):
        return False
    if work.n == 0 or work.m == 0:
        return has_defined_points(work)
    if task.output == POTENTIALS and has_cotangent_on_empty_bin(cotangents, inputs, sample):
        return False

    tape = tape_in(job.tape_floats, job.tape_integers, work)
    run = Run(task.n_iter, work.kernel, False, True, tape)
    if not run_iterations(work, run, False):
        return False
    cotangent = by_reference(_cotangent_of(work, job, sample, bins.mass, reg))
    in_reg = _pose(work, run, cotangent, cotangents, sample, bins.mass)
    _reverse(work, run)
    if not _fits_dtype(work, run):
        return False
    if outputs.in_a.size:
        _write_slopes(work, bins, row(outputs.in_a, sample), row(outputs.in_b, sample))
    if wants_cost_gradient(targets):
        in_reg += deliver_gradient(work, run, cotangent, targets)
    if targets.wants_reg:
        outputs.in_reg[sample] = in_reg
    return True


@kernel("gradients of normalize and unroll", needs=[UNROLLED])
def pull_back_samples(
    cursor: Indices, setting: Setting, job: Job, target_x: Target, target_y: Target
) -> bool:
    """Differentiate the cursor's samples that are left. Return True once there are no more."""
    outputs = job.outputs
    wanted, turn = (target_x.entries.size > 0, target_y.entries.size > 0), FIRST_TURN
    while True:
        turn = next_turn(cursor, setting, turn, job.task.n_iter)
        if turn.is_over:
            return turn.is_last
        sample = turn.sample
        if outputs.is_left[sample]:
            in_x, in_y = open_target(target_x, sample), open_target(target_y, sample)
            targets = Targets(in_x, in_y, wanted, outputs.in_reg.size > 0)
            work = by_reference(make_work(setting, sample, turn.bins))
            is_done = _pull_back_sample(work, setting.inputs, sample, turn.bins, job, targets)
            outputs.is_left[sample] = not is_done
