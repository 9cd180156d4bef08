"""The kernels for tiny matrices: a group of samples at once, one in each lane of a wide vector.

Each sample gets one kernel matrix, whose rows and columns all peak near 1. A sample whose scalings
grow too large for it, or whose input is invalid or extreme, is *rejected*: the kernels in
``forward`` and ``backward`` then take it.

Every entry of a matrix or a vector in this module is a wide vector.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..blocks import LOG2_E, DtypeLimits, clear, fill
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
from .backward import GradientArrays
from .iterations import prefetch_next_block

MOST_PAIRS = 256  # a larger sample fills vectors well enough with its own rows

# Within these bounds, the entries that underflow in float32 are below the rounding of every sum.
_LIGHTEST = 2.0**-20  # weight, at unit mass
_LARGEST_SCALING = 2.0**40

# How many of each a thread's memory holds.
_MATRICES = 4  # of a LaneGroup, from `exponents` to `result`
_NUMBERS = 4  # of a LaneGroup, from `scale` to `in_reg`
_VECTORS = 5  # of each LaneAxis, from `weights` to `factors`


class LaneOptions(NamedTuple):
    samples: int
    n_iter: int
    sign: float
    """-1 if the given matrix holds scores, and 1 if it holds costs."""
    is_log: bool


class LaneAxis(NamedTuple):
    """The rows or the columns of a group."""

    size: int
    stride: int
    """From one bin's entries in a matrix to the next's."""
    weights: Pointer
    """With unit mass. The reverse pass replaces them by ``-1 / weights``."""
    is_empty: Pointer
    """1 or 0."""
    shifts: Pointer
    """``phi`` or ``psi``."""
    direct_sums: Pointer
    factors: Pointer
    """The gradient in the sums by which the weights were divided, in the current iteration."""
    scalings: Pointer
    """u or v of every iteration."""


class LaneGroup(NamedTuple):
    first: int
    samples: int
    """How many it has. The other lanes repeat the last of them."""
    rows: Any
    columns: Any
    exponents: Pointer
    kernel: Pointer
    direct: Pointer
    """The direct terms, which ``gradient`` defines."""
    result: Pointer
    scale: Pointer
    mass: Pointer
    rejections: Pointer
    """How many checks each lane has failed."""
    in_reg: Pointer
    tile: Pointer
    places: Pointer
    """Each lane's index in the array that is being read or written."""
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
def _axis_in(memory: Pointer, size: int, stride: int) -> LaneAxis:
    return LaneAxis(
        size=size,
        stride=stride,
        weights=memory,
        is_empty=_entry_at(memory, size),
        shifts=_entry_at(memory, 2 * size),
        direct_sums=_entry_at(memory, 3 * size),
        factors=_entry_at(memory, 4 * size),
        scalings=_entry_at(memory, _VECTORS * size),
    )


@routine
def _group_in(
    floats: Reals, integers: Indices, inputs: Inputs, options: LaneOptions, index: int
) -> LaneGroup:
    n, m, matrices = inputs.a.shape[1], inputs.b.shape[1], aligned(pointer(floats))
    vectors = _VECTORS + options.n_iter + 1
    numbers = _entry_at(matrices, _MATRICES * n * m)
    rows = _entry_at(numbers, _NUMBERS)
    columns = _entry_at(rows, vectors * n)
    return LaneGroup(
        first=index * WIDE,
        samples=min(WIDE, options.samples - index * WIDE),
        rows=_axis_in(rows, n, m),
        columns=_axis_in(columns, m, 1),
        exponents=matrices,
        kernel=_entry_at(matrices, n * m),
        direct=_entry_at(matrices, 2 * n * m),
        result=_entry_at(matrices, 3 * n * m),
        scale=numbers,
        mass=_entry_at(numbers, 1),
        rejections=_entry_at(numbers, 2),
        in_reg=_entry_at(numbers, 3),
        tile=_entry_at(columns, vectors * m),
        places=at(pointer(integers), LANES),
        lanes=pointer(integers),
    )


@routine
def _place_by_index(group: LaneGroup, index: Any) -> None:
    for lane in range(WIDE):
        group.places[lane] = index[group.first + min(lane, group.samples - 1)]


@routine
def _place_in_order(group: LaneGroup, length: int) -> None:
    """For an array that has an entry for each sample, or a single one."""
    last = min(group.first + group.samples, length) - 1
    for lane in range(WIDE):
        group.places[lane] = min(group.first + lane, last)


@separate
def _gather(group: LaneGroup, table: Pointer, size: int, target: Pointer) -> None:
    for lane in range(0, WIDE, LANES):
        gather_eight(table, size, at(group.places, lane), at(target, lane), WIDE)
    prefetch_next_block(at(table, group.places[0] * size), WIDE // LANES * size)


@routine
def _add_result(group: LaneGroup, table: Pointer) -> None:
    pairs = group.rows.size * group.columns.size
    for lane in range(0, group.samples, LANES):
        results, places = at(group.result, lane), at(group.places, lane)
        count = min(LANES, group.samples - lane)
        add_to_points(results, WIDE, pairs, places, count, table, group.tile, group.lanes)


@routine
def _require_less(group: LaneGroup, low: Vector, high: Vector) -> None:
    """Reject the other lanes. A select would become a masked store, which is slow on AMD's CPUs."""
    failures = if_less(low, high, 0.0, 1.0)
    store_wide(group.rejections, 0, load_wide(group.rejections, 0) + failures)


@separate
def _take_weights(group: LaneGroup, axis: LaneAxis, given: Any) -> None:
    """Their mass goes to ``group.mass``."""
    _place_in_order(group, len(given))
    _gather(group, pointer(given), axis.size, axis.weights)
    mass = filled_wide(axis.weights, 0.0)
    for k in range(axis.size):
        mass = mass + load_wide(axis.weights, k)
    _require_less(group, 0.0, mass)
    for k in range(axis.size):
        weights = load_wide(axis.weights, k)
        is_empty, shares = if_less(0.0, absolute(weights), 0.0, 1.0), weights / mass
        _require_less(group, _LIGHTEST, shares + is_empty)
        store_wide(axis.weights, k, shares)
        store_wide(axis.is_empty, k, is_empty)
    store_wide(group.mass, 0, mass)


@separate
def _choose_shifts(group: LaneGroup, axis: LaneAxis, other: LaneAxis, largest_shift: float) -> None:
    """The integers with which each bin peaks near 1, given those of the other axis."""
    factor = 0.0 - load_wide(group.scale, 0)
    for k in range(axis.size):
        peak = filled_wide(axis.shifts, -math.inf)
        for partner in range(other.size):
            cost = load_wide(group.exponents, k * axis.stride + partner * other.stride)
            peak = maximum(fma(cost, factor, load_wide(other.shifts, partner)), peak)
        shifts = if_less(0.0, load_wide(axis.is_empty, k), 0.0, floor(0.0 - peak))
        _require_less(group, absolute(shifts), largest_shift)
        store_wide(axis.shifts, k, shifts)


@routine
def _take_costs(group: LaneGroup, inputs: Inputs, limits: DtypeLimits, sign: float) -> None:
    """Set ``scale``, and put the given matrix in ``exponents`` with empty bins forbidden."""
    rows, columns = group.rows, group.columns
    for lane in range(WIDE):
        group.scale[lane] = LOG2_E / number(inputs.reg, group.first + lane)
    scale = load_wide(group.scale, 0)
    _require_less(group, 1 / limits.root_of_huge, minimum(scale, 1 / scale))
    store_wide(group.scale, 0, scale * sign)

    _place_by_index(group, inputs.x_index)
    _gather(group, pointer(inputs.x), rows.size * columns.size, group.kernel)
    for i in range(rows.size):
        for j in range(columns.size):
            place = i * rows.stride + j
            is_empty = load_wide(rows.is_empty, i) + load_wide(columns.is_empty, j)
            cost = if_less(0.0, is_empty, sign * math.inf, load_wide(group.kernel, place))
            store_wide(group.exponents, place, cost)


@routine
def _build_kernel(group: LaneGroup, limits: DtypeLimits, is_log: bool) -> None:
    """Turn the costs in ``exponents`` into its exponents, and set the first u."""
    rows, columns = group.rows, group.columns
    clear(rows.shifts, rows.size * WIDE)
    _choose_shifts(group, columns, rows, limits.largest_shift)
    _choose_shifts(group, rows, columns, limits.largest_shift)
    factor = 0.0 - load_wide(group.scale, 0)
    for i in range(rows.size):
        phi = load_wide(rows.shifts, i)
        store_wide(rows.scalings, i, exp2(0.0 - phi))
        for j in range(columns.size):
            place = i * rows.stride + j
            cost = load_wide(group.exponents, place)
            exponent = fma(cost, factor, load_wide(columns.shifts, j) + phi)
            _require_less(group, exponent, 2.0)
            if is_log:  # the exponent of a finite cost must not overflow
                _require_less(group, -math.inf, if_less(absolute(cost), math.inf, exponent, 0.0))
            store_wide(group.exponents, place, exponent)
            store_wide(group.kernel, place, exp2(exponent))


@routine
def _scalings(axis: LaneAxis, iteration: int) -> Pointer:
    return _entry_at(axis.scalings, iteration * axis.size)


@routine
def _rescale(
    group: LaneGroup,
    axis: LaneAxis,
    other: LaneAxis,
    given: Pointer,
    scalings: Pointer,
    tiny: float,
) -> Vector:
    """``scalings = weights / (K given)``, two bins at a time. Return the largest scaling."""
    largest = filled_wide(given, 0.0)
    for first in range(0, axis.size, 2):
        second = min(first + 1, axis.size - 1)
        first_sum = second_sum = filled_wide(given, tiny)  # so that an empty bin gets 0
        for partner in range(other.size):
            entries = _entry_at(group.kernel, partner * other.stride)
            value = load_wide(given, partner)
            first_sum = first_sum + load_wide(entries, first * axis.stride) * value
            second_sum = second_sum + load_wide(entries, second * axis.stride) * value
        first_scaling = load_wide(axis.weights, first) / first_sum
        second_scaling = load_wide(axis.weights, second) / second_sum
        store_wide(scalings, first, first_scaling)
        store_wide(scalings, second, second_scaling)
        largest = maximum(maximum(first_scaling, second_scaling), largest)
    return largest


@separate
def _run_iterations(group: LaneGroup, n_iter: int, is_recorded: bool, tiny: float) -> None:
    """Unless they are recorded, every iteration's scalings go to the place of the last one's."""
    rows, columns = group.rows, group.columns
    u = rows.scalings
    for iteration in range(1, n_iter + 1):
        place = iteration if is_recorded else n_iter
        v = _scalings(columns, place)
        _require_less(group, _rescale(group, columns, rows, u, v, tiny), _LARGEST_SCALING)
        u = _scalings(rows, place)
        _require_less(group, _rescale(group, rows, columns, v, u, tiny), _LARGEST_SCALING)


@routine
def _solve_group(
    group: LaneGroup, inputs: Inputs, limits: DtypeLimits, options: LaneOptions, is_recorded: bool
) -> None:
    clear(group.rejections, WIDE)
    _take_weights(group, group.columns, inputs.b)
    _take_weights(group, group.rows, inputs.a)
    _take_costs(group, inputs, limits, options.sign)
    _build_kernel(group, limits, options.is_log)
    _run_iterations(group, options.n_iter, is_recorded, limits.tiny)


@routine
def _fill_plan(group: LaneGroup, options: LaneOptions) -> None:
    """Put the plan, or its logarithm, in ``group.result``."""
    rows, columns, mass = group.rows, group.columns, load_wide(group.mass, 0)
    u, v = _scalings(rows, options.n_iter), _scalings(columns, options.n_iter)
    log_mass = log2(mass)
    for i in range(rows.size):
        log_u = log2(load_wide(u, i)) + log_mass
        for j in range(columns.size):
            place, scaling = i * rows.stride + j, load_wide(u, i) * load_wide(v, j)
            if options.is_log:
                bits = load_wide(group.exponents, place) + (log_u + log2(load_wide(v, j)))
                store_wide(group.result, place, bits * (1 / LOG2_E))
            else:
                store_wide(group.result, place, load_wide(group.kernel, place) * scaling * mass)


@kernel("normalize on tiny matrices")
def normalize_groups(
    cursor: Indices,
    inputs: Inputs,
    limits: DtypeLimits,
    options: LaneOptions,
    floats: Reals,
    integers: Indices,
    matrices: Reals3D,
    is_left: Flags,
) -> bool:
    """Write the matrices of the cursor's groups. Return True once there are no more."""
    visited, pairs = 0, inputs.a.shape[1] * inputs.b.shape[1]
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for index in range(first, end):
            group = by_reference(_group_in(floats, integers, inputs, options, index))
            _solve_group(group, inputs, limits, options, False)
            _fill_plan(group, options)
            fill(row(matrices, group.first), group.samples * pairs, 0.0)
            _place_in_order(group, options.samples)
            _add_result(group, pointer(matrices))
            for lane in range(group.samples):
                is_left[group.first + lane] = group.rejections[lane] != 0
            visited += WIDE * pairs * options.n_iter
    return False


@routine
def _take_direct_terms(
    group: LaneGroup, options: LaneOptions, cotangents: Reals3D, limits: DtypeLimits
) -> None:
    """The gradient in ``log P``, with rows centred as in ``gradient``, and its sums."""
    rows, columns, mass = group.rows, group.columns, load_wide(group.mass, 0)
    u, v = _scalings(rows, options.n_iter), _scalings(columns, options.n_iter)
    _place_in_order(group, len(cotangents))
    _gather(group, pointer(cotangents), rows.size * columns.size, group.result)
    clear(columns.direct_sums, columns.size * WIDE)
    for i in range(rows.size):
        row_sum = centred_sum = filled_wide(u, 0.0)
        for j in range(columns.size):
            place = i * rows.stride + j
            terms = load_wide(group.result, place)
            if options.is_log:
                terms = if_less(-math.inf, load_wide(group.exponents, place), terms, 0.0)
            else:  # the cotangent may be NaN where the plan is zero
                plan = load_wide(group.kernel, place) * (load_wide(u, i) * load_wide(v, j)) * mass
                terms = if_less(0.0, plan, plan * terms, 0.0)
            row_sum = row_sum + terms
            store_wide(group.direct, place, terms)
        inverse_sum = load_wide(u, i) / (load_wide(rows.weights, i) + load_wide(rows.is_empty, i))
        for j in range(columns.size):
            place = i * rows.stride + j
            share = load_wide(group.kernel, place) * load_wide(v, j) * inverse_sum
            terms = sum_or_zero(load_wide(group.direct, place), 0.0 - share * row_sum, limits)
            store_wide(group.direct, place, terms)
            store_wide(columns.direct_sums, j, load_wide(columns.direct_sums, j) + terms)
            centred_sum = centred_sum + terms
        store_wide(rows.direct_sums, i, centred_sum)


@routine
def _invert_weights(axis: LaneAxis) -> None:
    for k in range(axis.size):
        store_wide(axis.weights, k, -1 / (load_wide(axis.weights, k) + load_wide(axis.is_empty, k)))


@routine
def _add_direct_factors(axis: LaneAxis, n_iter: int) -> None:
    """Add what the direct terms give to the factors of the last iteration."""
    for k in range(axis.size):
        inverse_sum = load_wide(_scalings(axis, n_iter), k) * load_wide(axis.weights, k)
        direct = load_wide(axis.direct_sums, k) * inverse_sum
        store_wide(axis.factors, k, load_wide(axis.factors, k) + direct)


@routine
def _reverse_rescaling(group: LaneGroup, axis: LaneAxis, other: LaneAxis, iteration: int) -> None:
    """Find the factors of this axis from the other's, and add a term of rank one to ``result``."""
    scalings = _scalings(axis, iteration)
    for k in range(axis.size):
        scaling, product = load_wide(scalings, k), filled_wide(scalings, 0.0)
        entries = _entry_at(group.kernel, k * axis.stride)
        results = _entry_at(group.result, k * axis.stride)
        for partner in range(other.size):
            place, factor = partner * other.stride, load_wide(other.factors, partner)
            product = product + load_wide(entries, place) * factor
            store_wide(results, place, load_wide(results, place) + scaling * factor)
        store_wide(axis.factors, k, (scaling * product) * (scaling * load_wide(axis.weights, k)))


@separate
def _reverse_iterations(group: LaneGroup, n_iter: int) -> None:
    """Set ``result`` to the matrix R for which the iterations' gradient is ``K * R``."""
    rows, columns = group.rows, group.columns
    clear(group.result, rows.size * columns.size * WIDE)
    clear(rows.factors, rows.size * WIDE)
    _invert_weights(rows)
    _invert_weights(columns)
    _add_direct_factors(rows, n_iter)
    for iteration in range(n_iter, 0, -1):
        _reverse_rescaling(group, columns, rows, iteration)
        if iteration == n_iter:
            _add_direct_factors(columns, n_iter)
        _reverse_rescaling(group, rows, columns, iteration - 1)


@routine
def _fill_gradient(group: LaneGroup, wants_reg: bool, limits: DtypeLimits) -> None:
    """Set ``result`` to the gradient in the given matrix, or to 0 if rejected, and ``in_reg``."""
    rows, columns = group.rows, group.columns
    sizes = in_reg = filled_wide(group.result, 0.0)
    for i in range(rows.size):
        for j in range(columns.size):
            place = i * rows.stride + j
            terms = load_wide(group.kernel, place) * load_wide(group.result, place)
            terms = sum_or_zero(load_wide(group.direct, place), terms, limits)
            store_wide(group.direct, place, terms)
            sizes = sizes + absolute(terms)
            if wants_reg:  # as in `gradient._dot_with_exponents` and `gradient._dot_with_phi`
                exponent = load_wide(group.exponents, place)
                product = load_wide(group.kernel, place) * load_wide(columns.factors, j)
                in_reg = in_reg + if_less(-math.inf, exponent, terms * exponent, 0.0)
                in_reg = in_reg - product * load_wide(rows.scalings, i) * load_wide(rows.shifts, i)
    _require_less(group, sizes, math.inf)
    factor, rejections = load_wide(group.scale, 0) * (-1 / LOG2_E), load_wide(group.rejections, 0)
    for place in range(rows.size * columns.size):
        gradient = load_wide(group.direct, place) * factor
        store_wide(group.result, place, if_less(0.0, rejections, 0.0, gradient))
    store_wide(group.in_reg, 0, in_reg * absolute(factor) * (-1 / LOG2_E))


@kernel("gradients of normalize on tiny matrices")
def pull_back_groups(
    cursor: Indices,
    inputs: Inputs,
    limits: DtypeLimits,
    options: LaneOptions,
    floats: Reals,
    integers: Indices,
    cotangents: Reals3D,
    gradients: GradientArrays,
    target: Target,
) -> bool:
    """Differentiate the cursor's groups, but not in the weights. True once there are no more."""
    visited, pairs = 0, inputs.a.shape[1] * inputs.b.shape[1]
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for index in range(first, end):
            group = by_reference(_group_in(floats, integers, inputs, options, index))
            _solve_group(group, inputs, limits, options, True)
            for lane in range(group.samples):
                group.rejections[lane] += not gradients.is_wanted[group.first + lane]
            _take_direct_terms(group, options, cotangents, limits)
            _reverse_iterations(group, options.n_iter)
            _fill_gradient(group, gradients.in_reg.size > 0, limits)
            if target.must_clear:
                fill(entry(target.entries, target.indices, group.first), group.samples * pairs, 0.0)
            if target.entries.size:
                _place_by_index(group, target.indices)
                _add_result(group, pointer(target.entries))
            for lane in range(group.samples):
                gradients.is_left[group.first + lane] = group.rejections[lane] != 0
                if gradients.in_reg.size and group.rejections[lane] == 0:
                    gradients.in_reg[group.first + lane] = group.in_reg[lane]
            visited += WIDE * pairs * options.n_iter
    return False
