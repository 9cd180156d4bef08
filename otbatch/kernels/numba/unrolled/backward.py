"""The kernel that differentiates each sample's iterations: it runs them again, and then backwards.

``IterationTape`` defines the adjoints and the factors, and ``gradient`` the direct terms.
"""

import math
from typing import NamedTuple

from ..blocks import DENSE, LINEAR, LOG2_E, POTENTIALS, REGULARIZED, clear, fill, padded
from ..components import UNROLLED
from ..cotangents import (
    Cotangents,
    cotangent_matrix,
    has_cotangent_on_empty_bin,
    load_cotangent_factors,
)
from ..gradients import SampleTargets, wants_cost_gradient
from ..inputs import Bins, entry, number, row
from ..intake import has_defined_points
from ..internals.annotations import Doubles, Doubles2D, Flags, Indices, Reals
from ..internals.references import by_reference
from ..jit import kernel, routine, separate
from ..passes import add_up, is_interrupted
from ..sample import scale_of
from ..scratch import make_work, system_in
from ..simd import (
    LANES,
    Pointer,
    absolute,
    as_float64,
    at,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    pointer,
    store,
)
from ..targets import Target, open_target
from ..turns import FIRST_TURN, next_turn
from ..work import AdjointMemory, Context, Work
from .gradient import SampleCotangent, find_direct_terms, finish_cost_gradient
from .iterations import (
    BACKWARD,
    IterationTape,
    UnrolledRun,
    build_kernel,
    copy,
    direct_row_adjoints,
    is_whole_matrix,
    multiply_twice,
    run_iterations,
    take_logs,
    tape_in,
)


class GradientArrays(NamedTuple):
    """The gradients come as zeros, and are empty if they are not wanted."""

    in_a: Doubles2D
    in_b: Doubles2D
    in_reg: Doubles
    is_wanted: Flags
    """The other samples get only zeros."""
    is_left: Flags
    """Cleared for a sample that is done."""


class BackwardArguments(NamedTuple):
    """What the kernel reads and writes, besides the gradients in the cost."""

    output: int
    n_iter: int
    sign: float
    """-1 if the given matrix holds scores, and 1 if it holds costs."""
    cotangents: Cotangents
    gradients: GradientArrays
    tape_floats: Reals
    tape_integers: Indices


@routine
def _find_potentials(work: Work, system: AdjointMemory, mass: float, reg: float) -> None:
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
def _start_from_potentials(
    work: Work, run: UnrolledRun, reg: float, in_f: Pointer, in_g: Pointer
) -> float:
    """``f = reg * (log u - log a)``, and likewise g. Return their direct gradient in reg."""
    column_sums, in_reg = system_in(work.shared, work.width).column_sums, 0.0
    clear(run.result, padded(work.n) * work.width)
    clear(column_sums, work.width)
    for i in range(work.n):
        direct_row_adjoints(run, i)[0] = reg * in_f[work.rows[i]]
        run.tape.row_totals[i] = -reg * in_f[work.rows[i]]
        in_reg += in_f[work.rows[i]] * work.row_means[i]
    for j in range(work.m):
        column_sums[j] = reg * in_g[work.columns[j]]
        run.tape.column_totals[j] = -column_sums[j]
        in_reg += in_g[work.columns[j]] * work.log_v[j]
    return in_reg


@routine
def _start_from_regularized(
    work: Work, tape: IterationTape, cotangent: SampleCotangent, mass: float
) -> float:
    """Set the totals from the weights' gradients at a fixed plan. Return that of reg.

    Every column's gradient has a term ``reg * mass``, which the rescaling of b moves to the rows.
    It is given to the rows here, since the rest of a column's gradient would be rounded away.
    """
    entropy = 0.0
    for i in range(work.n):
        in_weight = work.phi[i] / LOG2_E + work.row_means[i] + 2 * mass - 1
        tape.row_totals[i] = cotangent.factor * cotangent.reg * work.a[i] * in_weight
        entropy += as_float64(work.a[i]) * work.row_means[i]
    for j in range(work.m):
        received = as_float64(work.marginal[j]) * work.v[j]
        tape.column_totals[j] = -cotangent.factor * cotangent.reg * received
        entropy += received * work.log_v[j]
    return cotangent.factor * (entropy + mass - 1)


@routine
def _start_adjoints(
    work: Work, run: UnrolledRun, cotangent: SampleCotangent, mass: float, f: Pointer, g: Pointer
) -> float:
    """Set the last iteration's direct adjoints. Return the direct gradient in reg.

    Those of the columns go to ``AdjointMemory.column_sums``. f and g are the potentials'
    cotangents.
    """
    system = system_in(work.shared, work.width)
    fill(system.ones, work.width, 1.0)
    clear(run.tape.row_totals, work.n)
    clear(run.tape.column_totals, work.width)
    if cotangent.output == POTENTIALS or cotangent.output == REGULARIZED:
        _find_potentials(work, system, mass, cotangent.reg)
    if cotangent.output == POTENTIALS:
        return _start_from_potentials(work, run, cotangent.reg, f, g)
    find_direct_terms(work, run, cotangent)
    add_up(work, system.column_sums, work.width)
    if cotangent.output == REGULARIZED:
        return _start_from_regularized(work, run.tape, cotangent, mass)
    if cotangent.output == LINEAR:
        for i in range(work.n):
            run.tape.row_totals[i] = cotangent.factor * work.a[i] * work.phi[i] / work.scale[0]
    return 0.0


@routine
def _reverse_iterations(work: Work, run: UnrolledRun) -> None:
    """Fill the tape's factors and totals, from the last iteration back."""
    tape, width = run.tape, work.width
    direct = system_in(work.shared, width).column_sums
    stage = last_stage = tape.stages[run.n_iter]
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
        multiply_twice(work, run, factors, BACKWARD, iteration)
        for j in range(0, width, LANES):
            adjoints = load(direct, j) + load(v, j) * load(work.marginal, j)
            store(tape.column_totals, j, load(tape.column_totals, j) + adjoints)
            quotients = (0.0 - adjoints) / load(earlier, j)
            store(earlier, j, if_less(0.0, load(work.b, j), quotients, 0.0))
        clear(direct, width)
    copy(at(tape.psi, last_stage * width), work.psi, width)
    copy(at(tape.phi, last_stage * padded(work.n)), work.phi, work.n)


@routine
def _largest_size(values: Pointer, size: int) -> float:
    sizes = filled(values, 0.0)
    for j in range(0, size, LANES):
        sizes = maximum(absolute(load(values, j)), sizes)
    return as_float64(largest(sizes))


@routine
def _fits_dtype(work: Work, tape: IterationTape) -> bool:
    """Whether the product of the tape's rows and columns cannot overflow."""
    rows = _largest_size(tape.rows, tape.depth * padded(work.n))
    columns = _largest_size(tape.columns, tape.depth * work.width)
    return rows * columns * tape.depth < work.limits.huge


@routine
def _write_weight_gradients(
    work: Work, tape: IterationTape, bins: Bins, in_a: Pointer, in_b: Pointer
) -> None:
    """They include the rescaling of b to the mass of a."""
    mean = 0.0
    for j in range(work.m):
        mean += tape.column_totals[j]
    for i in range(work.n):
        in_a[work.rows[i]] = (as_float64(tape.row_totals[i]) / work.a[i] + mean) / bins.mass
    for j in range(work.m):
        in_b[work.columns[j]] = (as_float64(tape.column_totals[j]) / work.b[j] - mean) / bins.mass_b


@separate
def _pull_back_sample(
    work: Work,
    sample: int,
    bins: Bins,
    arguments: BackwardArguments,
    targets: SampleTargets,
    is_in_place: bool,
) -> bool:
    """False if the sample must be declined."""
    inputs, cotangents, gradients = work.context.inputs, arguments.cotangents, arguments.gradients
    reg = number(inputs.reg, sample)
    scale = scale_of(work, reg)
    work.scale[0] = arguments.sign * scale
    if not (gradients.is_wanted[sample] and bins.mass + bins.mass_b + scale < math.inf):
        return False
    if work.n == 0 or work.m == 0:
        return has_defined_points(work)
    if arguments.output == POTENTIALS and has_cotangent_on_empty_bin(cotangents, inputs, sample):
        return False

    floats, stages = pointer(arguments.tape_floats), pointer(arguments.tape_integers)
    tape = tape_in(work, floats, stages, arguments.n_iter + 1)
    result = targets.in_x if is_in_place else tape.matrix
    run = UnrolledRun(arguments.n_iter, result, is_in_place, tape)
    if not run_iterations(work, run, False):
        return False
    factor = bins.mass * number(cotangents.weights, sample)
    matrix = cotangent_matrix(cotangents, sample)
    factors = load_cotangent_factors(work, cotangents, sample)
    cotangent = by_reference(SampleCotangent(arguments.output, factor, reg, matrix, factors))
    in_f, in_g = row(cotangents.f, sample), row(cotangents.g, sample)
    in_reg = _start_adjoints(work, run, cotangent, bins.mass, in_f, in_g)
    _reverse_iterations(work, run)
    if not _fits_dtype(work, tape):
        return False
    if gradients.in_a.size:
        in_a, in_b = row(gradients.in_a, sample), row(gradients.in_b, sample)
        _write_weight_gradients(work, tape, bins, in_a, in_b)
    if wants_cost_gradient(targets):
        in_reg += finish_cost_gradient(work, run, cotangent, targets)
    if targets.wants_reg:
        gradients.in_reg[sample] = in_reg
    return True


@kernel("gradients of normalize and unroll", needs=[UNROLLED])
def pull_back_samples(
    cursor: Indices, context: Context, arguments: BackwardArguments, x: Target, y: Target
) -> bool:
    """Differentiate the cursor's samples that are left. Return True once there are no more."""
    gradients, inputs = arguments.gradients, context.inputs
    wanted, turn = (x.entries.size > 0, y.entries.size > 0), FIRST_TURN
    while True:
        turn = next_turn(cursor, context, turn, arguments.n_iter)
        if turn.is_over:
            return turn.is_last
        sample, bins = turn.sample, turn.bins
        if not gradients.is_left[sample]:
            continue
        is_in_place = inputs.kind == DENSE and x.must_clear and is_whole_matrix(inputs, bins)
        in_x = entry(x.entries, x.indices, sample) if is_in_place else open_target(x, sample)
        targets = SampleTargets(in_x, open_target(y, sample), wanted, gradients.in_reg.size > 0)
        work = by_reference(make_work(context, sample, bins))
        if _pull_back_sample(work, sample, bins, arguments, targets, is_in_place):
            gradients.is_left[sample] = False
        elif is_in_place:
            open_target(x, sample)  # which clears what the attempt has written
