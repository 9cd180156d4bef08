"""The kernels for tiny matrices: a group of samples at once, one in each lane of a wide vector.

They build one kernel, whose rows and columns all peak at 1, and watch every iteration's ``v``. A
sample that leaves its range, or has any flaw, is left to ``forward`` or ``backward``.

Here a "matrix" or "vector" has a wide vector for each of its entries.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..blocks import LOG2_E, Limits, fill
from ..inputs import Inputs, entry, number, row
from ..internals.annotations import Flags, Indices, Reals, Reals3D
from ..internals.references import by_reference
from ..jit import kernel, routine, separate
from ..pairs import add_to_points, gather_eight
from ..rounding import sum_or_zero
from ..simd import (
    CACHE_LINE,
    LANES,
    WIDE,
    Pointer,
    Vector,
    absolute,
    aligned,
    at,
    exp2,
    filled_wide,
    floor,
    fma,
    if_less,
    load_wide,
    log2,
    maximum,
    minimum,
    pointer,
    store_wide,
)
from ..targets import Target
from ..threads import PAIRS_PER_RETURN, claim
from .backward import Outputs

MOST_PAIRS = 256  # beyond this, a sample's own rows fill vectors well enough

# Within these bounds, what a float32 kernel has lost is below the rounding of every sum.
_LIGHTEST = 2.0**-20  # a share of a side's mass
_WIDEST_V = 2.0**40

# How many of each a thread's memory holds.
_MATRICES = 4  # of a Group, from `exponents` to `result`
_NUMBERS = 4  # of a Group, from `scale` to `tally`
_VECTORS = 4  # of each Side, from `weights` to `factors`


class Task(NamedTuple):
    samples: int
    n_iter: int
    sign: float
    is_log: bool


class Side(NamedTuple):
    size: int
    stride: int
    """From one bin's entries in a matrix to the next's."""
    weights: Pointer
    """With unit mass."""
    is_empty: Pointer
    """1 or 0. It is added to sums that would otherwise be 0."""
    shifts: Pointer
    """``phi`` or ``psi``."""
    factors: Pointer
    scalings: Pointer
    """u or v of every iteration."""


class Group(NamedTuple):
    first: int
    samples: int
    """How many it has. The other lanes repeat the last of them."""
    rows: Any
    columns: Any
    exponents: Pointer
    kernel: Pointer
    direct: Pointer
    result: Pointer
    scale: Pointer
    mass: Pointer
    flaws: Pointer
    """0 in the lanes that are right so far."""
    tally: Pointer
    tile: Pointer
    places: Pointer
    """A lane's entry in a table."""
    lanes: Pointer
    """0 to 7."""


def allocate(n: int, m: int, n_iter: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """One thread's floats and integers."""
    entries = _MATRICES * n * m + (_VECTORS + n_iter + 1) * (n + m) + _NUMBERS
    return np.empty(entries * WIDE + LANES**2 + CACHE_LINE, dtype), np.arange(LANES + WIDE)


@routine
def _entry_at(memory: Pointer, index: int) -> Pointer:
    return at(memory, index * WIDE)


@routine
def _side_in(memory: Pointer, size: int, stride: int) -> Side:
    return Side(
        size=size,
        stride=stride,
        weights=memory,
        is_empty=_entry_at(memory, size),
        shifts=_entry_at(memory, 2 * size),
        factors=_entry_at(memory, 3 * size),
        scalings=_entry_at(memory, _VECTORS * size),
    )


@routine
def _group_in(floats: Any, integers: Any, inputs: Inputs, task: Task, index: int) -> Group:
    n, m, matrices = inputs.a.shape[1], inputs.b.shape[1], aligned(pointer(floats))
    numbers = _entry_at(matrices, _MATRICES * n * m)
    rows = _entry_at(numbers, _NUMBERS)
    columns = _entry_at(rows, (_VECTORS + task.n_iter + 1) * n)
    return Group(
        first=index * WIDE,
        samples=min(WIDE, task.samples - index * WIDE),
        rows=_side_in(rows, n, m),
        columns=_side_in(columns, m, 1),
        exponents=matrices,
        kernel=_entry_at(matrices, n * m),
        direct=_entry_at(matrices, 2 * n * m),
        result=_entry_at(matrices, 3 * n * m),
        scale=numbers,
        mass=_entry_at(numbers, 1),
        flaws=_entry_at(numbers, 2),
        tally=_entry_at(numbers, 3),
        tile=_entry_at(columns, (_VECTORS + task.n_iter + 1) * m),
        places=at(pointer(integers), LANES),
        lanes=pointer(integers),
    )


@routine
def _place_by_index(group: Group, index: Any) -> None:
    for lane in range(WIDE):
        group.places[lane] = index[group.first + min(lane, group.samples - 1)]


@routine
def _place_in_order(group: Group, length: int) -> None:
    """For an array that has an entry for each sample, or a single one."""
    last = min(group.first + group.samples, length) - 1
    for lane in range(WIDE):
        group.places[lane] = min(group.first + lane, last)


@separate
def _gather(group: Group, table: Pointer, size: int, target: Pointer) -> None:
    for lane in range(0, WIDE, LANES):
        gather_eight(table, size, at(group.places, lane), at(target, lane), WIDE)


@routine
def _add_result(group: Group, table: Pointer) -> None:
    pairs = group.rows.size * group.columns.size
    for lane in range(0, group.samples, LANES):
        results, places = at(group.result, lane), at(group.places, lane)
        count = min(LANES, group.samples - lane)
        add_to_points(results, WIDE, pairs, places, count, table, group.tile, group.lanes)


@routine
def _flag(group: Group, low: Vector, high: Vector) -> None:
    """Mark the lanes in which ``low < high`` fails."""
    store_wide(group.flaws, 0, if_less(low, high, load_wide(group.flaws, 0), 1.0))


@separate
def _take_weights(group: Group, side: Side, given: Any) -> None:
    """Their mass goes to ``group.mass``."""
    _place_in_order(group, len(given))
    _gather(group, pointer(given), side.size, side.weights)
    mass = filled_wide(side.weights, 0.0)
    for k in range(side.size):
        mass = mass + load_wide(side.weights, k)
    _flag(group, 0.0, mass)
    for k in range(side.size):
        weights = load_wide(side.weights, k)
        is_empty, shares = if_less(0.0, absolute(weights), 0.0, 1.0), weights / mass
        _flag(group, _LIGHTEST, shares + is_empty)
        store_wide(side.weights, k, shares)
        store_wide(side.is_empty, k, is_empty)
    store_wide(group.mass, 0, mass)


@routine
def _choose_shifts(group: Group, side: Side, other: Side, largest_shift: float) -> None:
    """The integers with which each of the side's bins peaks near 1, given the other's."""
    slope = 0.0 - load_wide(group.scale, 0)
    for k in range(side.size):
        peak = filled_wide(side.shifts, -math.inf)
        for partner in range(other.size):
            cost = load_wide(group.exponents, k * side.stride + partner * other.stride)
            peak = maximum(fma(cost, slope, load_wide(other.shifts, partner)), peak)
        shifts = if_less(0.0, load_wide(side.is_empty, k), 0.0, floor(0.0 - peak))
        _flag(group, absolute(shifts), largest_shift)
        store_wide(side.shifts, k, shifts)


@routine
def _build_kernel(group: Group, inputs: Inputs, limits: Limits, task: Task) -> None:
    rows, columns, sign = group.rows, group.columns, task.sign
    for lane in range(WIDE):
        group.scale[lane] = LOG2_E / number(inputs.reg, group.first + lane)
    scale = load_wide(group.scale, 0)
    _flag(group, 1 / limits.root_of_huge, minimum(scale, 1 / scale))
    store_wide(group.scale, 0, scale * sign)

    _place_by_index(group, inputs.x_index)
    _gather(group, pointer(inputs.x), rows.size * columns.size, group.exponents)
    for i in range(rows.size):
        store_wide(rows.shifts, i, filled_wide(rows.shifts, 0.0))
        for j in range(columns.size):
            is_unused = load_wide(rows.is_empty, i) + load_wide(columns.is_empty, j)
            cost = load_wide(group.exponents, i * rows.stride + j)
            store_wide(
                group.exponents, i * rows.stride + j, if_less(0.0, is_unused, sign * math.inf, cost)
            )
    _choose_shifts(group, columns, rows, limits.largest_shift)
    _choose_shifts(group, rows, columns, limits.largest_shift)

    slope = 0.0 - load_wide(group.scale, 0)
    for i in range(rows.size):
        phi = load_wide(rows.shifts, i)
        store_wide(rows.scalings, i, exp2(0.0 - phi))
        for j in range(columns.size):
            place = i * rows.stride + j
            cost = load_wide(group.exponents, place)
            exponent = fma(cost, slope, load_wide(columns.shifts, j) + phi)
            _flag(group, exponent, 2.0)
            if task.is_log:  # the exponent of a finite cost must not overflow
                _flag(group, -math.inf, if_less(absolute(cost), math.inf, exponent, 0.0))
            store_wide(group.exponents, place, exponent)
            store_wide(group.kernel, place, exp2(exponent))


@routine
def _product(
    group: Group, side: Side, other: Side, k: int, values: Pointer, start: Vector
) -> Vector:
    """``start``, plus bin k's entries of the kernel times the values on the other side."""
    entries = _entry_at(group.kernel, k * side.stride)
    for partner in range(other.size):
        start = start + load_wide(entries, partner * other.stride) * load_wide(values, partner)
    return start


@routine
def _scalings(side: Side, iteration: int) -> Pointer:
    return _entry_at(side.scalings, iteration * side.size)


@separate
def _run_iterations(group: Group, n_iter: int, keeps_all: bool) -> None:
    """Unless it keeps all, every iteration's scalings go to the place of the last one's."""
    rows, columns = group.rows, group.columns
    lowest = highest = filled_wide(group.scale, 1.0)
    u = rows.scalings
    for iteration in range(1, n_iter + 1):
        v = _scalings(columns, iteration if keeps_all else n_iter)
        for j in range(columns.size):
            is_empty = load_wide(columns.is_empty, j)
            scaling = load_wide(columns.weights, j) / _product(group, columns, rows, j, u, is_empty)
            store_wide(v, j, scaling)
            lowest, highest = minimum(scaling + is_empty, lowest), maximum(scaling, highest)
        u = _scalings(rows, iteration if keeps_all else n_iter)
        for i in range(rows.size):
            sums = _product(group, rows, columns, i, v, load_wide(rows.is_empty, i))
            store_wide(u, i, load_wide(rows.weights, i) / sums)
    _flag(group, maximum(highest, 1 / lowest), _WIDEST_V)


@routine
def _solve_group(group: Group, inputs: Inputs, limits: Limits, task: Task, keeps_all: bool) -> None:
    store_wide(group.flaws, 0, filled_wide(group.flaws, 0.0))
    _take_weights(group, group.columns, inputs.b)
    _take_weights(group, group.rows, inputs.a)
    _build_kernel(group, inputs, limits, task)
    _run_iterations(group, task.n_iter, keeps_all)


@routine
def _fill_plan(group: Group, task: Task) -> None:
    """Or its logarithm, in ``group.result``."""
    rows, columns, mass = group.rows, group.columns, load_wide(group.mass, 0)
    u, v = _scalings(rows, task.n_iter), _scalings(columns, task.n_iter)
    for i in range(rows.size):
        for j in range(columns.size):
            place, scaling = i * rows.stride + j, load_wide(u, i) * load_wide(v, j)
            if task.is_log:
                bits = load_wide(group.exponents, place) + (log2(scaling) + log2(mass))
                store_wide(group.result, place, bits * (1 / LOG2_E))
            else:
                store_wide(group.result, place, load_wide(group.kernel, place) * scaling * mass)


@kernel("normalize on tiny matrices")
def normalize_groups(
    cursor: Indices,
    inputs: Inputs,
    limits: Limits,
    task: Task,
    floats: Reals,
    integers: Indices,
    matrices: Reals3D,
    is_left: Flags,
) -> bool:
    """Write the matrices of the cursor's groups. Return True once there are no more."""
    visited = 0
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for index in range(first, end):
            group = by_reference(_group_in(floats, integers, inputs, task, index))
            pairs = group.rows.size * group.columns.size
            _solve_group(group, inputs, limits, task, False)
            _fill_plan(group, task)
            fill(row(matrices, group.first), group.samples * pairs, 0.0)
            _place_in_order(group, task.samples)
            _add_result(group, pointer(matrices))
            for lane in range(group.samples):
                is_left[group.first + lane] = group.flaws[lane] != 0
            visited += WIDE * pairs * task.n_iter
    return False


@routine
def _centre_row(group: Group, i: int, row_sum: Vector, n_iter: int, limits: Limits) -> None:
    """As ``gradient._centre_rows``. The sums of what is left go to the sides' ``factors``."""
    rows, columns = group.rows, group.columns
    u, v = _scalings(rows, n_iter), _scalings(columns, n_iter)
    inverse_sum = load_wide(u, i) / (load_wide(rows.weights, i) + load_wide(rows.is_empty, i))
    remainder = filled_wide(group.direct, 0.0)
    for j in range(columns.size):
        place = i * rows.stride + j
        share = load_wide(group.kernel, place) * load_wide(v, j) * inverse_sum
        terms = sum_or_zero(load_wide(group.direct, place), 0.0 - share * row_sum, limits)
        store_wide(group.direct, place, terms)
        store_wide(columns.factors, j, load_wide(columns.factors, j) + terms)
        remainder = remainder + terms
    store_wide(rows.factors, i, remainder)


@routine
def _take_direct_terms(group: Group, task: Task, cotangents: Any, limits: Limits) -> None:
    """The gradient in ``log P``, with centred rows."""
    rows, columns, zeros = group.rows, group.columns, filled_wide(group.direct, 0.0)
    _place_in_order(group, len(cotangents))
    _gather(group, pointer(cotangents), rows.size * columns.size, group.direct)
    if not task.is_log:
        _fill_plan(group, task)
    for j in range(columns.size):
        store_wide(columns.factors, j, zeros)
    for i in range(rows.size):
        sums = zeros
        for j in range(columns.size):
            place = i * rows.stride + j
            terms = load_wide(group.direct, place)
            if task.is_log:
                terms = if_less(-math.inf, load_wide(group.exponents, place), terms, 0.0)
            else:  # where the plan is zero, a cotangent may be undefined, as that of its logarithm is
                plan = load_wide(group.result, place)
                terms = if_less(0.0, plan, plan * terms, 0.0)
            sums = sums + terms
            store_wide(group.direct, place, terms)
            store_wide(group.result, place, zeros)
        _centre_row(group, i, sums, task.n_iter, limits)


@routine
def _invert_weights(side: Side) -> None:
    """Replace them by minus their inverses."""
    for k in range(side.size):
        store_wide(side.weights, k, -1 / (load_wide(side.weights, k) + load_wide(side.is_empty, k)))


@separate
def _reverse(group: Group, n_iter: int) -> None:
    """Add to ``group.result`` what multiplies the kernel in the gradient.

    A side's factor is minus its adjoint over its sum. It takes the place of the cotangent.
    """
    rows, columns, zeros = group.rows, group.columns, filled_wide(group.direct, 0.0)
    _invert_weights(rows)
    _invert_weights(columns)
    for iteration in range(n_iter, 0, -1):
        u, v, earlier_u = (
            _scalings(rows, iteration),
            _scalings(columns, iteration),
            _scalings(rows, iteration - 1),
        )
        for i in range(rows.size):
            adjoint = load_wide(rows.factors, i)
            if iteration < n_iter:
                adjoint = load_wide(u, i) * _product(
                    group, rows, columns, i, columns.factors, zeros
                )
            store_wide(rows.factors, i, adjoint * (load_wide(u, i) * load_wide(rows.weights, i)))
        for j in range(columns.size):
            scaling = load_wide(v, j)
            adjoint = scaling * _product(group, columns, rows, j, rows.factors, zeros)
            if iteration == n_iter:
                adjoint = adjoint + load_wide(columns.factors, j)
            factor = adjoint * (scaling * load_wide(columns.weights, j))
            store_wide(columns.factors, j, factor)
            for i in range(rows.size):
                sums = load_wide(group.result, i * rows.stride + j)
                sums = (
                    sums + load_wide(rows.factors, i) * scaling + load_wide(earlier_u, i) * factor
                )
                store_wide(group.result, i * rows.stride + j, sums)


@routine
def _fill_gradient(group: Group, in_reg: bool, limits: Limits) -> None:
    """That in the given matrix, with zeros in the flawed lanes. That in reg goes to ``tally``."""
    rows, columns = group.rows, group.columns
    sizes = against_exponents = zeros = filled_wide(group.result, 0.0)
    for i in range(rows.size):
        for place in range(i * rows.stride, i * rows.stride + columns.size):
            terms = load_wide(group.kernel, place) * load_wide(group.result, place)
            terms = sum_or_zero(load_wide(group.direct, place), terms, limits)
            store_wide(group.result, place, terms)
            sizes = sizes + absolute(terms)
            if in_reg:
                exponent = load_wide(group.exponents, place)
                against_exponents = against_exponents + if_less(
                    -math.inf, exponent, terms * exponent, 0.0
                )
        if in_reg:  # as in `gradient._against_shifts`
            sums = _product(group, rows, columns, i, columns.factors, zeros)
            row_sum = load_wide(rows.scalings, i) * sums
            against_exponents = against_exponents - row_sum * load_wide(rows.shifts, i)
    _flag(group, sizes, math.inf)
    slope, flaws = load_wide(group.scale, 0) * (-1 / LOG2_E), load_wide(group.flaws, 0)
    for place in range(rows.size * columns.size):
        store_wide(
            group.result, place, if_less(0.0, flaws, 0.0, load_wide(group.result, place) * slope)
        )
    store_wide(group.tally, 0, against_exponents * absolute(slope) * (-1 / LOG2_E))


@kernel("gradients of normalize on tiny matrices")
def pull_back_groups(
    cursor: Indices,
    inputs: Inputs,
    limits: Limits,
    task: Task,
    floats: Reals,
    integers: Indices,
    cotangents: Reals3D,
    outputs: Outputs,
    target: Target,
) -> bool:
    """Differentiate the cursor's groups, but not in the weights. True once there are no more."""
    visited = 0
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for index in range(first, end):
            group = by_reference(_group_in(floats, integers, inputs, task, index))
            pairs = group.rows.size * group.columns.size
            _solve_group(group, inputs, limits, task, True)
            for lane in range(group.samples):
                group.flaws[lane] += not outputs.is_wanted[group.first + lane]
            _take_direct_terms(group, task, cotangents, limits)
            _reverse(group, task.n_iter)
            _fill_gradient(group, outputs.in_reg.size > 0, limits)
            if target.must_clear:
                fill(entry(target.entries, target.indices, group.first), group.samples * pairs, 0.0)
            if target.entries.size:
                _place_by_index(group, target.indices)
                _add_result(group, pointer(target.entries))
            for lane in range(group.samples):
                outputs.is_left[group.first + lane] = group.flaws[lane] != 0
                if outputs.in_reg.size and group.flaws[lane] == 0:
                    outputs.in_reg[group.first + lane] = group.tally[lane]
            visited += WIDE * pairs * task.n_iter
    return False
