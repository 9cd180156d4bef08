"""A sample of partial transport, which moves a mass of 1. See ``algorithm.spare``.

Its weights are upper bounds, and are not brought to unit mass. A bin that moves less than its
weight is *spare*. A side's spare bins share its highest potential, the *level*. Each iteration
finds that by Newton's method from the last one, with no sort. Both sides take the same step. A
bin's *product* is its entry of ``K v`` or of ``K' u``, and its *shift* is its ``phi`` or ``psi``::

    gain = 2**(origin - shift)            origin is an integer near the side's level
    scaling = weight / max(product, threshold / gain)

A bin is spare if its ``product * gain`` is below the side's *threshold*, which is
``2**(origin - level)``. The rows keep that maximum in ``work.sums``. So the plan, the potentials
and the direct terms of ``rule`` follow from the formulas of a balanced sample.

No row's shift is above the origin. So a far row underflows in the kernel, as a far column does.
"""

import math
import sys

from .blocks import choose_shifts, clear, padded
from .components import PARTIAL
from .internals.annotations import DoublePointer, IndexPointer
from .jit import routine, separate
from .pairs import cost_block, kernel_block
from .passes import add_up, in_parts, own_copy, part_of
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    as_float64,
    at,
    clamp,
    converted,
    exp2,
    filled,
    floor,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    store,
    total,
)
from .tiles import add_rows, row_dots
from .work import BoundedSide, Work

ORIGIN, THRESHOLD = range(2)  # the entries of `BoundedSide.numbers`

_WEIGHT_ROUNDINGS = 4  # by which weights that are meant to hold just the mass may fall short
_SUM_ROUNDING = 1e-14  # of their sum in float64
_LEVEL_ROUNDINGS = 64  # by which the potential of a spare bin may be off its level
_FLOAT64_EPS = sys.float_info.epsilon


@routine
def _moved_mass(work: Work) -> float:
    """1, less the rounding of the weights.

    If some bins hold just the mass, that rounding then sends none to the next, which may be far.
    """
    return 1 - _WEIGHT_ROUNDINGS * as_float64(work.limits.eps) - _SUM_ROUNDING


@routine
def mass_of_side(work: Work, total_weight: float) -> float:
    """The mass in ``Bins``: 1, or 0 if the side is empty.

    It is NaN if the side holds less than 1, or so much more that its threshold leaves the range.
    """
    if total_weight == 0:
        return 0.0
    return 1.0 if _moved_mass(work) <= total_weight <= 1 / work.limits.eps else math.nan


@routine
def _widened(work: Work, vector: Vector) -> Vector:
    """In float64."""
    return converted(work.scaling, vector)


@separate
def _quantile(work: Work, values: Pointer, weights: Pointer, size: int) -> float:
    """The least of the values up to which the weights hold the moved mass, by bisection."""
    low, high = -as_float64(work.limits.huge), as_float64(work.limits.huge)
    while low < high:
        middle = low / 2 + high / 2
        pivot = middle if middle < high else low
        held = filled(work.scaling, 0.0)
        below, above = filled(work.scaling, -math.inf), filled(work.scaling, math.inf)
        for k in range(0, size, LANES):
            entries = _widened(work, load(values, k))
            held = held + if_less(pivot, entries, 0.0, _widened(work, load(weights, k)))
            below = maximum(if_less(pivot, entries, -math.inf, entries), below)
            above = minimum(if_less(pivot, entries, entries, math.inf), above)
        if total(held) >= _moved_mass(work):
            high = largest(below)
        else:
            low = -largest(0.0 - above)
    return high


@PARTIAL.function
def highest_paid_cost(work: Work, of_rows: Pointer, of_columns: Pointer) -> float:
    """The largest of these least costs of the bins, among the cheapest bins that hold the mass."""
    paid_by_rows = _quantile(work, of_rows, work.a, work.n)
    return max(paid_by_rows, _quantile(work, of_columns, work.b, work.m))


# Building a kernel


@in_parts
def _find_row_shifts(work: Work, index: int) -> None:
    part, scale = part_of(work, index), work.scale[0]
    for i in range(part.first, part.end, LANES):
        cost = cost_block(work, part, i)
        store(work.phi, i, choose_shifts(cost, work.width, scale, work.psi, work.limits.eps))


@routine
def _set_origin(work: Work, side: BoundedSide, shifts: Pointer, size: int, origin: float) -> None:
    side.numbers[ORIGIN], side.numbers[THRESHOLD] = origin, 1.0
    for k in range(0, size, LANES):
        store(side.gains, k, exp2(minimum(origin - load(shifts, k), work.limits.depth)))


@PARTIAL.function
def choose_origins(work: Work) -> float:
    """Once ``psi`` is set, set both sides' origins and gains. Return the rows' origin."""
    highest = filled(work.psi, -math.inf)
    for j in range(0, work.width, LANES):
        highest = maximum(floor(load(work.psi, j) - load(work.log_b, j)), highest)
    _set_origin(work, work.bounded_columns, work.psi, work.width, largest(highest))

    _find_row_shifts(work)
    origin = _quantile(work, work.phi, work.a, work.n)
    for i in range(0, work.n, LANES):
        store(work.phi, i, minimum(load(work.phi, i), origin))
    _set_origin(work, work.bounded_rows, work.phi, work.n, origin)
    return origin


# An iteration


@routine
def _heights(side: BoundedSide, k: int) -> Vector:
    """What eight bins compare with the threshold."""
    return load(side.products, k) * load(side.gains, k)


@routine
def _if_spare(side: BoundedSide, k: int, then: Vector, otherwise: Vector) -> Vector:
    return if_less(_heights(side, k), side.numbers[THRESHOLD], then, otherwise)


@routine
def _set_threshold(work: Work, side: BoundedSide, weights: Pointer, size: int) -> None:
    """Find the threshold at which the side moves its mass, by Newton's method from the last one.

    Whichever bins are taken as full, the threshold at which the others move the rest is an upper
    bound. So after a first step the steps only fall, and they end when no more bins fill up.
    """
    is_upper_bound = False
    while True:
        threshold = side.numbers[THRESHOLD]
        full, spare = filled(work.scaling, 0.0), filled(weights, 0.0)
        for k in range(0, size, LANES):
            own = load(weights, k)
            full = full + _widened(work, _if_spare(side, k, 0.0 * own, own))
            spare = spare + _if_spare(side, k, own * _heights(side, k), 0.0 * own)
        left = _moved_mass(work) - total(full)
        if left > 0:
            side.numbers[THRESHOLD] = max(total(spare) / left, work.limits.root_of_tiny)
        else:  # the full bins alone hold too much
            side.numbers[THRESHOLD] = 2 * threshold
        has_settled = is_upper_bound and not side.numbers[THRESHOLD] < threshold
        if has_settled or not side.numbers[THRESHOLD] < work.limits.root_of_huge:
            side.numbers[THRESHOLD] = threshold
            return
        is_upper_bound = left > 0


@routine
def _divisors(work: Work, side: BoundedSide, k: int) -> Vector:
    """The weights of eight bins over their best scalings."""
    at_level = side.numbers[THRESHOLD] / load(side.gains, k)
    return maximum(maximum(load(side.products, k), at_level), work.limits.tiny)


@in_parts
def _multiply_rows(work: Work, index: int, values: Pointer, out: Pointer) -> None:
    """``out = K values``."""
    part = part_of(work, index)
    for i in range(part.first, part.end, LANES):
        store(out, i, row_dots(kernel_block(work, part, i), work.width, values))


@in_parts
def _multiply_parts(work: Work, index: int, values: Pointer, out: Pointer) -> None:
    part = part_of(work, index)
    sums = own_copy(part, out)
    clear(sums, work.width)
    for i in range(part.first, part.end, LANES):
        add_rows(kernel_block(work, part, i), work.width, at(values, i), sums)


@routine
def _multiply_columns(work: Work, values: Pointer, out: Pointer) -> None:
    """``out = K' values``."""
    _multiply_parts(work, values, out)
    add_up(work, out, work.width)


@PARTIAL.function
def iteration(work: Work) -> tuple[float, bool]:
    """``sample.iteration``, once ``v`` is set."""
    rows, columns = work.bounded_rows, work.bounded_columns
    _multiply_rows(work, work.v, rows.products)
    _set_threshold(work, rows, work.a, work.n)
    for i in range(0, work.n, LANES):
        store(work.sums, i, _divisors(work, rows, i))
        store(work.u, i, load(work.a, i) / load(work.sums, i))

    _multiply_columns(work, work.u, columns.products)
    _set_threshold(work, columns, work.b, work.width)
    limits = work.limits
    errors = drifts = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        b, v, products = load(work.b, j), load(work.v, j), load(columns.products, j)
        best = clamp(b / _divisors(work, columns, j), limits.root_of_tiny, limits.root_of_huge)
        best = if_less(0.0, b, best, v)
        store(work.marginal, j, maximum(products * v, limits.tiny))
        store(work.target_b, j, products * best)
        store(work.ratio, j, best / v)
        errors = errors + absolute(products * (v - best))
        drifts = maximum(maximum(best, 1 / best), drifts)
    return total(errors), largest(drifts) <= limits.widest_scaling


@routine
def row_masses(work: Work, i: int) -> Vector:
    """The sums of eight rows of the last iteration's plan."""
    return load(work.u, i) * load(work.bounded_rows.products, i)


@routine
def _dual_term(
    work: Work, side: BoundedSide, weights: Pointer, shifts: Pointer, size: int
) -> float:
    """One side's, in bits, less its origin."""
    log_threshold = math.log2(as_float64(side.numbers[THRESHOLD]))
    terms = filled(work.scaling, 0.0)
    for k in range(0, size, LANES):
        logs = log2(maximum(load(side.products, k), work.limits.tiny))
        whole = maximum(load(shifts, k) - side.numbers[ORIGIN], -work.limits.huge)
        above_level = _widened(work, whole) - _widened(work, logs) + log_threshold
        of_full_bins = _if_spare(side, k, filled(weights, 0.0), load(weights, k))
        terms = terms + _widened(work, of_full_bins) * above_level
    return total(terms) - _moved_mass(work) * log_threshold


@PARTIAL.function
def dual_value(work: Work) -> float:
    """The dual objective after the plain step, up to a constant.

    That at the iterate would reject every extrapolation which gives the spare columns unequal
    potentials.
    """
    of_rows = _dual_term(work, work.bounded_rows, work.a, work.phi, work.n)
    return of_rows + _dual_term(work, work.bounded_columns, work.b, work.psi, work.width)


@PARTIAL.function
def level_potential(
    work: Work,
    potential: DoublePointer,
    places: IndexPointer,
    count: int,
    masses: Pointer,
    reg: float,
) -> float:
    """Give the spare bins exactly one potential, by which torch knows them.

    Return the side's term of the dual objective, given the ``masses`` of its full bins.
    """
    level, lowest = -math.inf, math.inf
    for k in range(count):
        level, lowest = max(level, potential[places[k]]), min(lowest, potential[places[k]])
    margin = _LEVEL_ROUNDINGS * (work.limits.eps * reg + _FLOAT64_EPS * max(level, -lowest))
    below_level = 0.0
    for k in range(count):
        if potential[places[k]] >= level - margin:
            potential[places[k]] = level
        below_level += masses[k] * (level - potential[places[k]])
    return level - below_level


@PARTIAL.function
def set_rows(work: Work, f: DoublePointer, scale: float) -> None:
    """Set ``phi`` and ``sums`` from the rows' potential, once ``psi`` and ``log_v`` are set."""
    top = work.scaling[0] - work.psi[0] - work.log_v[0]  # which the kernel leaves out
    for i in range(padded(work.n)):
        bits = f[work.rows[i]] * scale + top
        work.phi[i] = math.floor(bits)
        work.sums[i] = work.phi[i] - bits
    for i in range(0, work.n, LANES):
        store(work.sums, i, exp2(load(work.sums, i)))


# The adjoint system, in which each side's spare bins are one bin


@routine
def _pool_rows(work: Work, means: Pointer) -> None:
    """From sums over each row of the plan, divided by its weight, to means over each pooled row."""
    rows = work.bounded_rows
    sums = masses = zeros = filled(means, 0.0)
    for i in range(0, work.n, LANES):
        sums = sums + _if_spare(rows, i, load(work.a, i) * load(means, i), zeros)
        masses = masses + _if_spare(rows, i, row_masses(work, i), zeros)
    mean = filled(means, total(sums) / max(total(masses), work.limits.tiny))
    for i in range(0, work.n, LANES):
        store(means, i, _if_spare(rows, i, mean, load(means, i)))


@routine
def _pool_columns(work: Work, column_sums: Pointer) -> None:
    """Divide the spare columns' total among them, in proportion to their masses."""
    columns = work.bounded_columns
    sums = masses = zeros = filled(column_sums, 0.0)
    for j in range(0, work.width, LANES):
        sums = sums + _if_spare(columns, j, load(column_sums, j), zeros)
        masses = masses + _if_spare(columns, j, load(work.marginal, j), zeros)
    mean = total(sums) / max(total(masses), work.limits.tiny)
    for j in range(0, work.width, LANES):
        pooled = load(work.marginal, j) * mean
        store(column_sums, j, _if_spare(columns, j, pooled, load(column_sums, j)))


@routine
def _ignore_rounding(work: Work, side: BoundedSide, weights: Pointer, size: int) -> None:
    """If the side holds just the mass, count all its bins as full. They lack only the rounding."""
    held = filled(work.scaling, 0.0)
    for k in range(0, size, LANES):
        held = held + _widened(work, load(weights, k))
    if total(held) - 1 <= 1 - _moved_mass(work):
        side.numbers[THRESHOLD] = 0


@PARTIAL.function
def pool_equations(work: Work, of_rows: Pointer, of_columns: Pointer) -> None:
    """Add up the spare bins' right-hand sides."""
    _ignore_rounding(work, work.bounded_rows, work.a, work.n)
    _ignore_rounding(work, work.bounded_columns, work.b, work.width)
    _pool_rows(work, of_rows)
    _pool_columns(work, of_columns)


@PARTIAL.function
def round_trip(work: Work, values: Pointer, gain: float, out: Pointer) -> None:
    """``sample.round_trip``, for the plan with its spare bins pooled."""
    for j in range(0, work.width, LANES):
        store(work.column_factors, j, load(values, j) * load(work.v, j))
    _multiply_rows(work, work.column_factors, work.row_means)
    for i in range(0, work.n, LANES):
        store(work.row_means, i, load(work.row_means, i) / load(work.sums, i))
    _pool_rows(work, work.row_means)
    for i in range(0, work.n, LANES):
        factors = load(work.row_offsets, i) + load(work.row_means, i) * gain
        store(work.row_factors, i, load(work.u, i) * factors)
    _multiply_columns(work, work.row_factors, out)
    for j in range(0, work.width, LANES):
        store(out, j, load(out, j) * load(work.v, j))
    _pool_columns(work, out)
