"""The textbook iterations of one sample, as products with a kernel that is rebuilt when it must be.

The symbols are those of ``sample``. Iteration t takes ``v = b / received`` from the iteration
before, and finds ``u = a / (K v)`` and ``received = K' u`` in one pass. Iteration 0 is the start,
whose ``u`` undoes ``phi``. A *stage* is a run of iterations on one kernel.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..blocks import DENSE, choose_shifts, clear, exponentiate, fill, padded
from ..components import UNROLLED
from ..inputs import Inputs
from ..intake import has_raised_weights
from ..internals.annotations import IndexPointer, Indices, Reals
from ..jit import routine
from ..pairs import are_measurable, fill_pairs, gather, place_of, read_rows
from ..passes import Part, add_up, in_parts, is_interrupted, mine, part_of, take_least
from ..sample import are_shifts_exact
from ..scratch import Matrix, Work, has_points
from ..simd import (
    CACHE_LINE,
    LANES,
    Pointer,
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
    pointer,
    store,
)
from ..tiles import add_rows, row_dots

# In shares of `Limits.depth`. Each row of the kernel peaks at 1, and entries below `2**-depth` are
# lost. While v stays between the first two bounds, the loss does not show in a row's sum. Nor does
# it show in a column's sum, while that times the least v is above the third.
_LOWEST_V, _HIGHEST_V, _LEAST_RECEIVED = -0.4, 0.16, -0.8


START, FORWARD, BACKWARD = range(3)


class Tape(NamedTuple):
    """The iterations' vectors. Those on the rows times those on the columns make the gradient."""

    depth: int
    """Two vectors an iteration."""
    rows: Pointer
    """(height / 8, depth, 8): an iteration's u, and then its factor for v."""
    columns: Pointer
    """(depth, width): an iteration's factor for u, and then its v. Until the iterations are reversed, the
    factor's place holds ``received``."""
    phi: Pointer
    """Of each stage, as ``psi`` is, at the place of its first iteration."""
    psi: Pointer
    stages: IndexPointer
    """For each iteration, the first of its stage."""


class Run(NamedTuple):
    n_iter: int
    room: Pointer
    """If ``is_in_place``, a whole matrix for the kernel, such as the output."""
    is_in_place: bool
    is_recorded: bool
    """Whether the tape is kept, as it is in backward."""
    tape: Tape


def allocate(inputs: Inputs, n_iter: int) -> tuple[np.ndarray, np.ndarray]:
    """The floats and the integers of a ``Tape``."""
    size = padded(inputs.a.shape[1]) + padded(inputs.b.shape[1])
    floats = np.empty(3 * (n_iter + 1) * size + CACHE_LINE, inputs.a.dtype)
    return floats, np.empty(n_iter + 1, np.int64)


@routine
def tape_in(floats: Reals, integers: Indices, work: Work) -> Tape:
    height, count, rows = padded(work.n), integers.size, aligned(pointer(floats))
    columns = at(rows, 2 * count * height)
    phi = at(columns, 2 * count * work.width)
    return Tape(2 * count, rows, columns, phi, at(phi, count * height), pointer(integers))


@routine
def no_tape(work: Work) -> Tape:
    """A stand-in, for a run that is not recorded."""
    return Tape(0, work.spare, work.spare, work.spare, work.spare, work.lanes)


@routine
def block_of(work: Work, matrix: Matrix, i: int, scratch: Pointer) -> Pointer:
    """``read_rows``, unless the user's matrix already holds those rows as a block."""
    is_unpadded = work.m == work.width == matrix.row_stride and i + LANES <= work.n
    if is_unpadded and work.rows[i + LANES - 1] == work.rows[i] + LANES - 1:
        return at(matrix.entries, work.rows[i] * work.width)
    read_rows(work, matrix, i, scratch)
    return scratch


@routine
def costs_at(work: Work, part: Part, i: int) -> Pointer:
    """A matrix is read where it is, and distances are stored."""
    if work.kind == DENSE:
        return block_of(work, work.matrix, i, mine(part, work.cost))
    return at(work.cost, place_of(work, part, i))


@routine
def kernel_of(work: Work, run: Run, part: Part) -> Pointer:
    """The part's block at row i is ``i * width`` on from here."""
    return run.room if run.is_in_place else at(work.kernel, part.offset - part.first * work.width)


@in_parts
def _store_distances(work: Work, index: int) -> None:
    part = part_of(work, index)
    for i in range(part.first, part.end, LANES):
        fill_pairs(work, work.points, i, costs_at(work, part, i))


@in_parts
def _build_parts(work: Work, index: int, run: Run) -> None:
    part, width, scale = part_of(work, index), work.width, work.scale[0]
    kernel = kernel_of(work, run, part)
    for i in range(part.first, part.end, LANES):
        cost = costs_at(work, part, i)
        store(work.phi, i, choose_shifts(cost, width, scale, work.psi, work.limits.eps))
        exponentiate(cost, at(kernel, i * width), width, scale, at(work.phi, i), work.psi)


@routine
def copy(source: Pointer, target: Pointer, size: int) -> None:
    for j in range(0, size, LANES):
        store(target, j, load(source, j))


@UNROLLED.function
def build_kernel(work: Work, run: Run) -> bool:
    """From ``psi``. False if the sample must be declined."""
    _build_parts(work, run)
    sizes = filled(work.psi, 0.0)
    for j in range(0, work.width, LANES):
        sizes = maximum(if_less(0.0, load(work.b, j), absolute(load(work.psi, j)), 0.0), sizes)
    return are_shifts_exact(work, largest(sizes))


@routine
def _row_factors(
    work: Work, run: Run, i: int, products: Any, direction: int, iteration: int
) -> Any:
    """From eight rows' products with the kernel, what they send back through it."""
    if direction == BACKWARD:
        slots = at(run.tape.rows, i * run.tape.depth + 2 * iteration * LANES)
        u, a = load(slots, 0), load(work.a, i)
        adjoints = load(work.row_offsets, i) + u * products
        store(work.row_offsets, i, filled(slots, 0.0))  # which held the cotangents
        store(work.row_unknowns, i, load(work.row_unknowns, i) + adjoints)
        store(slots, LANES, 0.0 - adjoints * (u / maximum(a, work.limits.tiny)))
        return load(slots, LANES)
    u = load(work.u, i) if direction == START else load(work.a, i) / products
    store(work.sums, i, products)
    store(work.u, i, u)
    if run.is_recorded:
        slots = at(run.tape.rows, i * run.tape.depth + 2 * iteration * LANES)
        store(slots, 0, u)
        store(slots, LANES, filled(slots, 0.0))
    return u


@in_parts
def _through_parts(
    work: Work, index: int, run: Run, values: Pointer, direction: int, iteration: int
) -> None:
    """Several blocks go together, since the steps of a single one each wait for the one before."""
    part, width = part_of(work, index), work.width
    kernel, sums = kernel_of(work, run, part), mine(part, work.marginal)
    clear(sums, width)
    for first in range(part.first, part.end, work.cached_rows):
        end = min(first + work.cached_rows, part.end)
        for i in range(first, end, LANES):
            products = filled(sums, 1.0)
            if direction != START:
                products = row_dots(at(kernel, i * width), width, values)
            store(work.row_factors, i, _row_factors(work, run, i, products, direction, iteration))
        for i in range(first, end, LANES):
            add_rows(at(kernel, i * width), width, at(work.row_factors, i), sums)


@UNROLLED.function
def through_rows(work: Work, run: Run, values: Pointer, direction: int, iteration: int) -> None:
    """``marginal = K' _row_factors(K values)``, with one reading of the kernel."""
    _through_parts(work, run, values, direction, iteration)
    add_up(work, work.marginal, work.width)


@in_parts
def _find_column_shifts(work: Work, index: int) -> None:
    part, width = part_of(work, index), work.width
    least = mine(part, work.psi)
    fill(least, width, math.inf)
    for i in range(part.first, part.end, LANES):
        cost = costs_at(work, part, i)
        for start in range(0, LANES * width, width):
            for j in range(0, width, LANES):
                store(least, j, minimum(load(cost, start + j) * work.scale[0], load(least, j)))


@routine
def _choose_first_psi(work: Work, by_column: bool) -> None:
    """Zeros nearly always do, and save a pass. Otherwise every column is made to peak at 1."""
    clear(work.psi, work.width)
    if by_column:
        _find_column_shifts(work)
        take_least(work, work.psi, work.width)
    for j in range(0, work.width, LANES):
        store(work.psi, j, if_less(0.0, load(work.b, j), floor(load(work.psi, j)), -math.inf))
        store(work.v, j, if_less(0.0, load(work.b, j), 1.0, 0.0))


@routine
def _choose_first_u(work: Work) -> None:
    highest = filled(work.phi, -math.inf)
    for i in range(0, work.n, LANES):
        highest = maximum(0.0 - load(work.phi, i), highest)
    for i in range(0, work.n, LANES):
        u = exp2(0.0 - (load(work.phi, i) + largest(highest)))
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
    """Whether every column's sum is defined, and far above what the kernel has lost."""
    least_v, flaws = filled(work.v, 1.0), filled(work.v, 0.0)
    for j in range(0, work.width, LANES):
        least_v = minimum(if_less(0.0, load(work.b, j), load(work.v, j), 1.0), least_v)
    bound = exp2(filled(work.v, _LEAST_RECEIVED * work.limits.depth)) / -largest(0.0 - least_v)
    for j in range(0, work.width, LANES):
        received = if_less(0.0, load(work.b, j), load(work.marginal, j), math.inf)
        flaws = if_less(bound, received, flaws, 1.0)
    return largest(flaws) == 0


@routine
def _update_v(work: Work, is_first: bool) -> bool:
    """Return whether it is still within the kernel's range. The first is scaled to peak at 1."""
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
def _record(work: Work, run: Run, iteration: int, stage: int) -> None:
    if run.is_recorded:
        tape, width = run.tape, work.width
        copy(work.marginal, at(tape.columns, 2 * iteration * width), width)
        copy(work.v, at(tape.columns, (2 * iteration + 1) * width), width)
        tape.stages[iteration] = stage
        if stage == iteration:
            copy(work.phi, at(tape.phi, iteration * padded(work.n)), work.n)
            copy(work.psi, at(tape.psi, iteration * width), width)


@UNROLLED.function
def run_iterations(work: Work, run: Run, stops_short: bool) -> bool:
    """At the scale in ``work.scale``. False if the sample must be declined.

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
        through_rows(work, run, work.v, FORWARD if iteration else START, iteration)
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
    for j in range(0, work.width, LANES):
        store(work.log_b, j, log2(maximum(load(work.b, j), work.limits.tiny)))
        store(work.log_v, j, log2(maximum(load(work.v, j), work.limits.tiny)))
