"""The kernel that runs each sample's iterations, and writes either its matrix or its ``Result``."""

import math
from typing import NamedTuple

from ....core.status import EMPTY, MASS_MISMATCH, NOT_CONVERGED
from ..blocks import LINEAR, LOG2_E, LOG_PLAN, fill
from ..components import UNROLLED
from ..forward import SolverOutputs, write_potentials
from ..inputs import Bins, Inputs, number, row
from ..intake import has_defined_points
from ..internals.annotations import Indices, Reals3D
from ..internals.references import by_reference
from ..jit import kernel, routine, separate
from ..pairs import write_rows
from ..passes import in_parts, own_copy, part_of
from ..rounding import finite_logs
from ..sample import scale_of
from ..scratch import make_work, system_in
from ..simd import (
    LANES,
    Pointer,
    as_float64,
    filled,
    fma,
    if_less,
    load,
    log2,
    store,
)
from ..tiles import row_dots
from ..turns import FIRST_TURN, next_turn
from ..work import Context, Work
from .iterations import (
    UnrolledRun,
    costs_at,
    is_whole_matrix,
    kernel_at,
    run_iterations,
    take_logs,
    tape_in,
)


class UnrollOptions(NamedTuple):
    output: int
    """``PLAN`` or ``LOG_PLAN`` to fill ``matrices``, or ``LINEAR`` to fill the ``SolverOutputs``.

    For a matrix, only the samples that are marked in ``SolverOutputs.declined`` are run.
    """
    n_iter: int
    sign: float
    """-1 if the given matrix holds scores, and 1 if it holds costs."""
    tol: float
    mass_rtol: float
    matrices: Reals3D


@in_parts
def _write_matrix(
    work: Work, index: int, run: UnrolledRun, is_log: bool, mass: float, stride: int
) -> None:
    """Normalise the rows for the last time, and write the plan or its log to ``run.result``."""
    part, width = part_of(work, index), work.width
    for i in range(part.first, part.end, LANES):
        block = kernel_at(work, run, part, i)
        u = load(work.a, i) / row_dots(block, width, work.v)
        if is_log:
            store(work.u, i, log2(u) + math.log2(mass))
            _fill_logs(work, i, costs_at(work, part, i), block)
        else:
            store(work.u, i, u)
            _scale_to_plan(work, i, block, mass)
        if not run.is_in_place:
            write_rows(work, i, block, run.result, stride, False)


@routine
def _scale_to_plan(work: Work, i: int, block: Pointer, mass: float) -> None:
    width, v, masses = work.width, work.v, filled(block, mass)
    for k in range(LANES):
        start, u = k * width, work.u[i + k]
        for j in range(0, width, LANES):
            store(block, start + j, load(block, start + j) * (load(v, j) * u) * masses)


@routine
def _fill_logs(work: Work, i: int, cost: Pointer, block: Pointer) -> None:
    factor = filled(block, -work.scale[0])
    for k in range(LANES):
        start, phi, log_u = k * work.width, work.phi[i + k], work.u[i + k]
        for j in range(0, work.width, LANES):
            exponent = fma(load(cost, start + j), factor, load(work.psi, j) + phi)
            logs = (exponent + (load(work.log_v, j) + log_u)) * (1 / LOG2_E)
            logs = finite_logs(logs, load(cost, start + j), work.scale[0], work.limits)
            store(block, start + j, logs)


@in_parts
def _find_row_costs(work: Work, index: int, run: UnrolledRun) -> None:
    """Put each row's mean cost under the plan in ``row_means``."""
    part, width = part_of(work, index), work.width
    products = own_copy(part, system_in(work.shared, width).block)
    for i in range(part.first, part.end, LANES):
        block, cost = kernel_at(work, run, part, i), costs_at(work, part, i)
        for j in range(0, LANES * width, LANES):
            store(products, j, if_less(0.0, load(block, j), load(block, j) * load(cost, j), 0.0))
        store(work.row_means, i, row_dots(products, width, work.v) / load(work.sums, i))


@routine
def _write_result(
    work: Work, run: UnrolledRun, sample: int, mass: float, reg: float, outputs: SolverOutputs
) -> None:
    f, g = row(outputs.f, sample), row(outputs.g, sample)
    write_potentials(work, f, g, as_float64(work.scale[0]), reg * math.log(mass))
    _find_row_costs(work, run)
    linear = dual = error = 0.0
    offset = g[work.columns[0]]  # a constant in g would magnify the rounding of the masses
    for i in range(work.n):
        linear += as_float64(work.a[i]) * work.row_means[i]
        dual += work.a[i] * (f[work.rows[i]] + offset)
    for j in range(work.m):
        received = as_float64(work.marginal[j]) * work.v[j]
        dual += received * (g[work.columns[j]] - offset)
        error += abs(received - work.b[j])
    outputs.linear[sample] = mass * linear
    outputs.regularized[sample] = mass * (dual + reg * (mass - 1))
    outputs.error[sample] = error


@separate
def _unroll_sample(
    work: Work,
    inputs: Inputs,
    sample: int,
    bins: Bins,
    options: UnrollOptions,
    outputs: SolverOutputs,
) -> bool:
    """False if the sample must be declined."""
    reg, is_matrix = number(inputs.reg, sample), options.output != LINEAR
    scale, height, stride = scale_of(work, reg), inputs.a.shape[1], inputs.b.shape[1]
    work.scale[0] = options.sign * scale
    result = row(options.matrices, sample)
    if is_matrix:
        if work.n < height or work.m < stride:
            fill(result, height * stride, -math.inf if options.output == LOG_PLAN else 0.0)
    else:
        fill(row(outputs.f, sample), height, math.inf)
        fill(row(outputs.g, sample), stride, math.inf)
        outputs.status[sample], outputs.n_iter[sample] = EMPTY, options.n_iter
    if not bins.mass + bins.mass_b + scale < math.inf:
        return False
    if work.n == 0 or work.m == 0:
        return has_defined_points(work)

    no_tape = tape_in(work, work.spare, work.lanes, 0)
    run = UnrolledRun(options.n_iter, result, is_matrix and is_whole_matrix(inputs, bins), no_tape)
    if not run_iterations(work, run, is_matrix):
        return False
    if options.output == LOG_PLAN or not is_matrix:
        take_logs(work)
    if is_matrix:
        _write_matrix(work, run, options.output == LOG_PLAN, bins.mass, stride)
        return True
    _write_result(work, run, sample, bins.mass, reg, outputs)
    is_mismatched = abs(bins.mass - bins.mass_b) > options.mass_rtol * bins.mass
    is_unfinished = not outputs.error[sample] <= options.tol
    outputs.status[sample] = MASS_MISMATCH * is_mismatched | NOT_CONVERGED * is_unfinished
    return True


@kernel("normalize and unroll", needs=[UNROLLED])
def unroll_samples(
    cursor: Indices, context: Context, options: UnrollOptions, outputs: SolverOutputs
) -> bool:
    """Do the cursor's samples. Return True once there are no more."""
    turn = FIRST_TURN
    while True:
        turn = next_turn(cursor, context, turn, options.n_iter)
        if turn.is_over:
            return turn.is_last
        if options.output == LINEAR or outputs.declined[turn.sample]:
            work = by_reference(make_work(context, turn.sample, turn.bins))
            is_done = _unroll_sample(work, context.inputs, turn.sample, turn.bins, options, outputs)
            outputs.declined[turn.sample] = not is_done
