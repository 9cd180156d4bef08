"""Plain Sinkhorn iterations on one sample, as products with a kernel matrix.

The symbols are those of ``sample``. Iteration t takes ``v = b / marginal`` from the iteration
before, and finds ``u = a / (K v)`` and ``marginal = K' u`` in one pass. Iteration 0 only finds the
first marginal, from ``u = 2**-phi``. The kernel is rebuilt whenever v leaves a safe range, and a
*stage* is a run of iterations on one kernel.
"""

import math
from typing import NamedTuple

import numpy as np

from ..blocks import DENSE, choose_shifts, clear, exponentiate, fill, padded
from ..components import UNROLLED
from ..inputs import Bins, Inputs
from ..intake import has_raised_weights, take_log_b
from ..internals.annotations import IndexPointer
from ..jit import routine
from ..pairs import are_measurable, cost_place, fill_pairs, gather, read_rows
from ..passes import Part, add_up, in_parts, is_interrupted, own_copy, part_of, take_least
from ..sample import are_shifts_exact
from ..simd import (
    CACHE_LINE,
    LANES,
    Pointer,
    Vector,
    absolute,
    aligned,
    at,
    exp2,
    filled,
    floor,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    prefetch,
    store,
)
from ..tiles import add_rows, row_dots
from ..work import StridedMatrix, Work, has_points

# Exponents of 2, in units of `DtypeLimits.depth`. Each row of the kernel peaks at 1, and entries
# below `2**-depth` underflow. A row's sum is accurate while v is between the first two bounds. A
# column's sum is accurate while its product with the least v is above the third.
_LOWEST_V, _HIGHEST_V, _LEAST_MARGINAL = -0.4, 0.16, -0.8
_PREFETCHED = 2048  # numbers, at the start of a block

START, FORWARD, BACKWARD = range(3)  # the kinds of pass through the kernel


class IterationTape(NamedTuple):
    """What backward records of the iterations, and the memory in which it reverses them.

    An *adjoint* is the gradient in ``log u`` or ``log v``, and a *factor* is that in the sum by
    which the weight was divided. A stage's gradient in ``log K`` is ``K * (rows' columns)``.
    """

    depth: int
    """Two vectors an iteration, or 0 if nothing is recorded."""
    rows: Pointer
    """(height / 8, depth, 8): an iteration's u, and then its rows' factors."""
    columns: Pointer
    """(depth, width): an iteration's marginal, which its factors replace, and then its v."""
    phi: Pointer
    """Of each stage, as ``psi`` is, at the place of its first iteration."""
    psi: Pointer
    stages: IndexPointer
    """For each iteration, the first of its stage."""
    row_totals: Pointer
    """The sum of each row's adjoints. This is its weight times the gradient in that weight."""
    column_totals: Pointer
    matrix: Pointer
    """(height, width): room for the gradient."""


class UnrolledRun(NamedTuple):
    n_iter: int
    result: Pointer
    """The sample's plan in forward, and its gradient in backward."""
    is_in_place: bool
    """Whether ``result`` is the caller's own matrix, and has the layout of the kernel."""
    tape: IterationTape


def allocate(inputs: Inputs, n_iter: int) -> tuple[np.ndarray, np.ndarray]:
    """The floats and the integers of an ``IterationTape``."""
    height, width = padded(inputs.a.shape[1]), padded(inputs.b.shape[1])
    size = (3 * (n_iter + 1) + 1) * (height + width) + height * width
    return np.empty(size + CACHE_LINE, inputs.a.dtype), np.empty(n_iter + 1, np.int64)


@routine
def tape_in(work: Work, floats: Pointer, stages: IndexPointer, count: int) -> IterationTape:
    """With room for ``count`` iterations, including iteration 0."""
    height, width, rows = padded(work.n), work.width, aligned(floats)
    columns = at(rows, 2 * count * height)
    phi = at(columns, 2 * count * width)
    psi = at(phi, count * height)
    row_totals = at(psi, count * width)
    column_totals = at(row_totals, height)
    matrix = at(column_totals, width)
    return IterationTape(
        2 * count, rows, columns, phi, psi, stages, row_totals, column_totals, matrix
    )


@routine
def is_whole_matrix(inputs: Inputs, bins: Bins) -> bool:
    """Whether the sample has no empty bins and needs no padding to whole vectors."""
    height, width = inputs.a.shape[1], inputs.b.shape[1]
    return bins.n == height and bins.m == width and (height | width) % LANES == 0


@routine
def block_of(work: Work, matrix: StridedMatrix, i: int, scratch: Pointer) -> Pointer:
    """``read_rows``, unless the user's matrix already holds those rows as a block."""
    is_unpadded = work.m == work.width == matrix.row_stride and i + LANES <= work.n
    if is_unpadded and work.rows[i + LANES - 1] == work.rows[i] + LANES - 1:
        return at(matrix.entries, work.rows[i] * work.width)
    read_rows(work, matrix, i, scratch)
    return scratch


@routine
def costs_at(work: Work, part: Part, i: int) -> Pointer:
    """The block of the cost at row i. A dense cost is read in place, and distances are stored."""
    if work.kind == DENSE:
        return block_of(work, work.matrix, i, own_copy(part, work.cost))
    return cost_place(work, part, i)


@routine
def kernel_at(work: Work, run: UnrolledRun, part: Part, i: int) -> Pointer:
    """The block of the kernel at row i. Forward builds it in the result's memory if it can."""
    if run.is_in_place and not run.tape.depth:
        return at(run.result, i * work.width)
    return at(work.kernel, part.offset + (i - part.first) * work.width)


@routine
def prefetch_next_block(block: Pointer, width: int) -> None:
    """The CPU's own prefetcher does not keep up with reads along eight short rows."""
    for j in range(0, min(LANES * width, _PREFETCHED), 2 * LANES):
        prefetch(block, LANES * width + j)


@in_parts
def _store_distances(work: Work, index: int) -> None:
    part = part_of(work, index)
    for i in range(part.first, part.end, LANES):
        fill_pairs(work, work.points, i, costs_at(work, part, i))


@in_parts
def _build_parts(work: Work, index: int, run: UnrolledRun) -> None:
    part, width, scale = part_of(work, index), work.width, work.scale[0]
    for i in range(part.first, part.end, LANES):
        cost, kernel = costs_at(work, part, i), kernel_at(work, run, part, i)
        store(work.phi, i, choose_shifts(cost, width, scale, work.psi, work.limits.eps))
        prefetch_next_block(cost, width)
        exponentiate(cost, kernel, width, scale, at(work.phi, i), work.psi)


@routine
def copy(source: Pointer, target: Pointer, size: int) -> None:
    for j in range(0, size, LANES):
        store(target, j, load(source, j))


@UNROLLED.function
def build_kernel(work: Work, run: UnrolledRun) -> bool:
    """Choose ``phi`` from ``psi``, and fill the kernel. False if the sample must be declined."""
    _build_parts(work, run)
    sizes = filled(work.psi, 0.0)
    for j in range(0, work.width, LANES):
        sizes = maximum(if_less(0.0, load(work.b, j), absolute(load(work.psi, j)), 0.0), sizes)
    return are_shifts_exact(work, largest(sizes))


@routine
def _row_factors(
    work: Work, tape: IterationTape, i: int, products: Vector, direction: int, iteration: int
) -> Vector:
    """Eight rows' u from their products with the kernel, or in backward their factors."""
    recorded = at(tape.rows, i * tape.depth + 2 * iteration * LANES)
    if direction == BACKWARD:
        u, a = load(recorded, 0), load(work.a, i)
        adjoints = load(recorded, LANES) + u * products
        store(tape.row_totals, i, load(tape.row_totals, i) + adjoints)
        store(recorded, LANES, 0.0 - adjoints * (u / maximum(a, work.limits.tiny)))
        return load(recorded, LANES)
    u = load(work.u, i) if direction == START else load(work.a, i) / products
    store(work.sums, i, products)
    store(work.u, i, u)
    if tape.depth:
        store(recorded, 0, u)
        store(recorded, LANES, filled(recorded, 0.0))
    return u


@routine
def direct_row_adjoints(run: UnrolledRun, i: int) -> Pointer:
    """Where the output's own gradient in the last ``log u`` goes, for the rows from i on."""
    block = at(run.tape.rows, (i & -LANES) * run.tape.depth)
    return at(block, (2 * run.n_iter + 1) * LANES + i % LANES)


@in_parts
def _multiply_parts(
    work: Work, index: int, run: UnrolledRun, values: Pointer, direction: int, iteration: int
) -> None:
    """Each product covers several blocks, so that the latencies of their divisions overlap."""
    part, width = part_of(work, index), work.width
    sums = own_copy(part, work.marginal)
    clear(sums, width)
    for first in range(part.first, part.end, work.cached_rows):
        end, kernel = min(first + work.cached_rows, part.end), kernel_at(work, run, part, first)
        for i in range(first, end, LANES):
            products = filled(sums, 1.0)
            if direction != START:
                products = row_dots(at(kernel, (i - first) * width), width, values)
            factors = _row_factors(work, run.tape, i, products, direction, iteration)
            store(work.row_factors, i, factors)
        for i in range(first, end, LANES):
            add_rows(at(kernel, (i - first) * width), width, at(work.row_factors, i), sums)


@UNROLLED.function
def multiply_twice(
    work: Work, run: UnrolledRun, values: Pointer, direction: int, iteration: int
) -> None:
    """``marginal = K' _row_factors(K values)``, with one reading of the kernel."""
    _multiply_parts(work, run, values, direction, iteration)
    add_up(work, work.marginal, work.width)


@in_parts
def _find_column_shifts(work: Work, index: int) -> None:
    part, width = part_of(work, index), work.width
    least = own_copy(part, work.psi)
    fill(least, width, math.inf)
    for i in range(part.first, part.end, LANES):
        cost = costs_at(work, part, i)
        for start in range(0, LANES * width, width):
            for j in range(0, width, LANES):
                store(least, j, minimum(load(cost, start + j) * work.scale[0], load(least, j)))


@routine
def _choose_first_psi(work: Work, by_column: bool) -> None:
    """Zeros, which save a pass. If ``by_column``, the shifts with which each column peaks at 1."""
    clear(work.psi, work.width)
    if by_column:
        _find_column_shifts(work)
        take_least(work, work.psi, work.width)
    for j in range(0, work.width, LANES):
        store(work.psi, j, if_less(0.0, load(work.b, j), floor(load(work.psi, j)), -math.inf))
        store(work.v, j, if_less(0.0, load(work.b, j), 1.0, 0.0))


@routine
def _choose_first_u(work: Work) -> None:
    """``2**-phi``, scaled to peak at 1."""
    highest = filled(work.phi, -math.inf)
    for i in range(0, work.n, LANES):
        highest = maximum(0.0 - load(work.phi, i), highest)
    peak = largest(highest)
    for i in range(0, work.n, LANES):
        u = exp2(0.0 - (load(work.phi, i) + peak))
        store(work.u, i, if_less(0.0, load(work.a, i), u, 0.0))


@routine
def _absorb_v(work: Work) -> None:
    """Move whole powers of two into ``psi``."""
    for j in range(0, work.width, LANES):
        bits = floor(log2(maximum(load(work.v, j), work.limits.tiny)))
        store(work.psi, j, load(work.psi, j) + bits)
        store(work.v, j, load(work.v, j) * exp2(0.0 - bits))


@routine
def _are_columns_exact(work: Work) -> bool:
    """Whether every column's sum is defined, and far above the entries that underflow."""
    least_v, failures = filled(work.v, 1.0), filled(work.v, 0.0)
    for j in range(0, work.width, LANES):
        least_v = minimum(if_less(0.0, load(work.b, j), load(work.v, j), 1.0), least_v)
    bound = exp2(filled(work.v, _LEAST_MARGINAL * work.limits.depth)) / -largest(0.0 - least_v)
    for j in range(0, work.width, LANES):
        marginal = if_less(0.0, load(work.b, j), load(work.marginal, j), math.inf)
        failures = if_less(bound, marginal, failures, 1.0)
    return largest(failures) == 0


@routine
def _update_v(work: Work, is_first: bool) -> bool:
    """Return whether v is still within the kernel's range. The first v is scaled to peak at 1."""
    highest, lowest = filled(work.v, 0.0), filled(work.v, math.inf)
    for j in range(0, work.width, LANES):
        b = load(work.b, j)
        v = if_less(0.0, b, b / load(work.marginal, j), 0.0)
        store(work.v, j, v)
        highest, lowest = maximum(v, highest), minimum(if_less(0.0, b, v, math.inf), lowest)
    if is_first:
        peak = largest(highest)
        highest, lowest = highest / peak, lowest / peak
        for j in range(0, work.width, LANES):
            store(work.v, j, load(work.v, j) / peak)
    depth = filled(work.v, work.limits.depth)
    is_low = if_less(lowest, exp2(depth * _LOWEST_V), 1.0, 0.0)
    return largest(if_less(highest, exp2(depth * _HIGHEST_V), is_low, 1.0)) == 0


@routine
def _record(work: Work, run: UnrolledRun, iteration: int, stage: int) -> None:
    if run.tape.depth:
        tape, width = run.tape, work.width
        copy(work.marginal, at(tape.columns, 2 * iteration * width), width)
        copy(work.v, at(tape.columns, (2 * iteration + 1) * width), width)
        tape.stages[iteration] = stage
        if stage == iteration:
            copy(work.phi, at(tape.phi, iteration * padded(work.n)), work.n)
            copy(work.psi, at(tape.psi, iteration * width), width)


@UNROLLED.function
def run_iterations(work: Work, run: UnrolledRun, stops_short: bool) -> bool:
    """Iterate at the scale in ``work.scale``. False if the sample must be declined.

    Args:
        stops_short: Leave the last iteration's pass to the caller, with its ``v`` and kernel in
            place.
    """
    if has_points(work):
        gather(work, work.points)
        _store_distances(work)
    if has_raised_weights(work) or not are_measurable(work):
        return False
    iteration = stage = retries = 0
    must_build = True
    while not is_interrupted(work):
        if must_build:
            if iteration == 0:
                _choose_first_psi(work, retries > 0)
            else:
                _absorb_v(work)
            if not build_kernel(work, run):
                return False
            if iteration == 0:
                _choose_first_u(work)
            stage = iteration
        if stops_short and iteration == run.n_iter:
            return True
        multiply_twice(work, run, work.v, FORWARD if iteration else START, iteration)
        if iteration < run.n_iter and not _are_columns_exact(work):
            if retries:
                return False
            must_build, retries = True, 1
            continue
        _record(work, run, iteration, stage)
        if iteration == run.n_iter:
            return True
        must_build = not _update_v(work, iteration == 0)
        iteration, retries = iteration + 1, 0
    return False


@routine
def take_logs(work: Work) -> None:
    """Set ``log_b``, and ``log_v`` from the last iteration."""
    take_log_b(work)
    for j in range(0, work.width, LANES):
        store(work.log_v, j, log2(maximum(load(work.v, j), work.limits.tiny)))
