"""The kernel that runs each sample's iterations, and writes either its matrix or its ``Result``."""

import math
from typing import NamedTuple

from ....core.status import EMPTY, MASS_MISMATCH, NOT_CONVERGED
from ..blocks import LINEAR, LOG2_E, LOG_PLAN, along_row, fill
from ..components import UNROLLED
from ..forward import Outputs, write_potentials
from ..inputs import Bins, Inputs, number, row
from ..intake import has_defined_points
from ..internals.annotations import Indices, Reals3D
from ..internals.references import by_reference
from ..jit import kernel, routine, separate
from ..pairs import write_rows
from ..passes import in_parts, mine, part_of
from ..rounding import finite_logs
from ..sample import scale_of
from ..scratch import Setting, Work, make_work, system_in
from ..simd import LANES, Pointer, Vector, at, filled, fma, if_less, load, load_as, log2, store
from ..tiles import row_dots
from ..turns import FIRST_TURN, next_turn
from .iterations import Run, costs_at, kernel_of, no_tape, run_iterations, take_logs


class Task(NamedTuple):
    output: int
    """``LINEAR`` for a ``Result``. For a matrix, the outputs are empty but for ``declined``, which
    comes false for the samples that are already done."""
    n_iter: int
    sign: float
    tol: float
    mass_rtol: float
    matrices: Reals3D


@in_parts
def _write_matrix(work: Work, index: int, run: Run, is_log: bool, mass: float, stride: int) -> None:
    """The last iteration's rows, fused with the writing of the result to ``run.room``."""
    part, width = part_of(work, index), work.width
    kernel = kernel_of(work, run, part)
    for i in range(part.first, part.end, LANES):
        block = at(kernel, i * width)
        u = load(work.a, i) / row_dots(block, width, work.v)
        if is_log:
            store(work.u, i, log2(u) + math.log2(mass))
            _fill_logs(work, i, costs_at(work, part, i), block)
        else:
            store(work.u, i, u)
            for k in range(LANES):
                _scale_to_plan(width, at(block, k * width), work.u[i + k], work.v, mass)
        if not run.is_in_place:
            write_rows(work, i, block, run.room, stride, False)


@along_row
def _scale_to_plan(
    like: Vector, j: int, kernel: Pointer, u: float, v: Pointer, mass: float
) -> None:
    store(kernel, j, load_as(like, kernel, j) * (load_as(like, v, j) * u) * mass)


@routine
def _fill_logs(work: Work, i: int, cost: Pointer, block: Pointer) -> None:
    slope = filled(block, -work.scale[0])
    for k in range(LANES):
        start, phi, log_u = k * work.width, work.phi[i + k], work.u[i + k]
        for j in range(0, work.width, LANES):
            exponent = fma(load(cost, start + j), slope, load(work.psi, j) + phi)
            logs = (exponent + (load(work.log_v, j) + log_u)) * (1 / LOG2_E)
            logs = finite_logs(logs, load(cost, start + j), work.scale[0], work.limits)
            store(block, start + j, logs)


@in_parts
def _find_row_costs(work: Work, index: int, run: Run) -> None:
    """As ``sample.find_row_costs``."""
    part, width = part_of(work, index), work.width
    kernel, products = kernel_of(work, run, part), mine(part, system_in(work.shared, width).block)
    for i in range(part.first, part.end, LANES):
        block, cost = at(kernel, i * width), costs_at(work, part, i)
        for j in range(0, LANES * width, LANES):
            store(products, j, if_less(0.0, load(block, j), load(block, j) * load(cost, j), 0.0))
        store(work.row_means, i, row_dots(products, width, work.v) / load(work.sums, i))


@routine
def _write_result(
    work: Work, run: Run, sample: int, mass: float, reg: float, outputs: Outputs
) -> None:
    f, g = row(outputs.f, sample), row(outputs.g, sample)
    write_potentials(work, f, g, 1.0 * work.scale[0], reg * math.log(mass))
    _find_row_costs(work, run)
    linear = worth = error = 0.0
    for i in range(work.n):
        linear += 1.0 * work.a[i] * work.row_means[i]
        worth += work.a[i] * f[work.rows[i]]
    top = g[work.columns[0]]  # a constant in g would magnify the rounding of the masses
    for i in range(work.n):
        worth += work.a[i] * top
    for j in range(work.m):
        received = 1.0 * work.marginal[j] * work.v[j]
        worth += received * (g[work.columns[j]] - top)
        error += abs(received - work.b[j])
    outputs.linear[sample] = mass * linear
    outputs.regularized[sample] = mass * (worth + reg * (mass - 1))
    outputs.error[sample] = error


@separate
def _unroll_sample(
    work: Work, inputs: Inputs, sample: int, bins: Bins, task: Task, outputs: Outputs
) -> bool:
    """False if the sample must be declined."""
    reg, is_matrix = number(inputs.reg, sample), task.output != LINEAR
    scale, height, stride = scale_of(work, reg), inputs.a.shape[1], inputs.b.shape[1]
    work.scale[0] = task.sign * scale
    room, is_whole = work.kernel, work.n == height and work.m == stride
    if is_matrix:
        room = row(task.matrices, sample)
        fill(
            room, 0 if is_whole else height * stride, -math.inf if task.output == LOG_PLAN else 0.0
        )
    else:
        fill(row(outputs.f, sample), height, math.inf)
        fill(row(outputs.g, sample), stride, math.inf)
        outputs.status[sample], outputs.n_iter[sample] = EMPTY, task.n_iter
    if not bins.mass + bins.mass_b + scale < math.inf:
        return False
    if work.n == 0 or work.m == 0:
        return has_defined_points(work)

    is_in_place = is_matrix and is_whole and (height | stride) % LANES == 0
    run = Run(task.n_iter, room, is_in_place, False, no_tape(work))
    if not run_iterations(work, run, is_matrix):
        return False
    if task.output == LOG_PLAN or not is_matrix:
        take_logs(work)
    if is_matrix:
        _write_matrix(work, run, task.output == LOG_PLAN, bins.mass, stride)
        return True
    _write_result(work, run, sample, bins.mass, reg, outputs)
    is_mismatched = abs(bins.mass - bins.mass_b) > task.mass_rtol * bins.mass
    is_unfinished = not outputs.error[sample] <= task.tol
    outputs.status[sample] = MASS_MISMATCH * is_mismatched | NOT_CONVERGED * is_unfinished
    return True


@kernel("normalize and unroll", needs=[UNROLLED])
def unroll_samples(cursor: Indices, setting: Setting, task: Task, outputs: Outputs) -> bool:
    """Do the cursor's samples. Return True once there are no more."""
    turn = FIRST_TURN
    while True:
        turn = next_turn(cursor, setting, turn, task.n_iter)
        if turn.is_over:
            return turn.is_last
        if task.output == LINEAR or outputs.declined[turn.sample]:
            work = by_reference(make_work(setting, turn.sample, turn.bins))
            is_done = _unroll_sample(work, setting.inputs, turn.sample, turn.bins, task, outputs)
            outputs.declined[turn.sample] = not is_done
