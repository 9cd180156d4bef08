"""Load a sample into a thread's ``Work``: the bins that have mass, and the costs between them."""

import math
from typing import NamedTuple

import torch

from ...core.precision import LIMITS
from . import grid
from .blocks import GRID, fill, least_of, padded
from .components import CLOUDS, KERNEL_MATRIX
from .inputs import Bins, Inputs, row
from .jit import routine, separate
from .marginals import log_weights
from .pairs import cost_block, cost_place, fill_costs, gather
from .passes import in_parts, own_copy, part_of, take_least
from .simd import (
    LANES,
    WIDE,
    Pointer,
    Vector,
    as_float64,
    filled,
    filled_wide,
    if_less,
    largest,
    load,
    load_wide,
    maximum,
    minimum,
    store,
)
from .spare import mass_of_side
from .tiles import row_peaks
from .work import Work, has_points

_LARGEST_COORDINATE = LIMITS[torch.float64].coordinate


class CostSummary(NamedTuple):
    """What a sample's cost holds between the bins with mass."""

    usable: bool
    """False if the sample must be declined."""
    least: float
    spread: float
    """The range of the finite entries."""


@separate
def _take_side(
    given: Pointer, size: int, kept: Pointer, places: Pointer, lightest: float, as_given: bool
) -> tuple[int, float]:
    """Keep the bins with mass, at ``lightest`` or more. Return their count, and mass or NaN."""
    count, mass = 0, 0.0
    for i in range(size):
        places[count] = i
        count += given[i] > 0
        mass += given[i] if given[i] >= 0 else math.nan
    unit = 1.0 if as_given else 1 / mass
    for i in range(count):
        weight = given[places[i]] * unit
        kept[i] = weight if weight > lightest else lightest
    for i in range(count, padded(count)):
        kept[i], places[i] = 0, places[0]
    return count, mass


@routine
def take_weights(work: Work, inputs: Inputs, sample: int, last: Bins) -> Bins:
    """Load a sample's weights. A side that all share stays as the ``last`` sample left it."""
    n, m, mass, mass_b = last
    # A lighter column would underflow in the kernel. If unbalanced, it may gain mass, and is lifted
    # only while it has none.
    lightest = work.limits.tiny if work.is_soft else work.limits.root_of_tiny
    if n < 0 or len(inputs.a) > 1:
        given, size = row(inputs.a, sample), inputs.a.shape[1]
        n, mass = _take_side(given, size, work.a, work.rows, lightest, work.is_partial)
        mass = mass_of_side(work, mass) if work.is_partial else mass
    if m < 0 or len(inputs.b) > 1:
        given, size = row(inputs.b, sample), inputs.b.shape[1]
        m, mass_b = _take_side(given, size, work.b, work.columns, lightest, work.is_partial)
        mass_b = mass_of_side(work, mass_b) if work.is_partial else mass_b
    return Bins(n, m, mass, mass_b)


@routine
def has_raised_weights(work: Work) -> bool:
    """Whether a bin may hold more than its own mass, which was too light for the kernel."""
    of_rows = min(least_of(work.a, work.n), least_of(work.target_a, work.n))
    of_columns = min(least_of(work.b, work.m), least_of(work.target_b, work.m))
    return min(of_rows, of_columns) <= 2 * work.limits.root_of_tiny  # the 2 allows for rounding


@routine
def take_log_b(work: Work) -> None:
    for j in range(0, work.width, LANES):
        store(work.log_b, j, log_weights(work, work.b, j))


@routine
def restore_light_columns(work: Work, given_b: Pointer, mass_b: float) -> None:
    """Give their own ``log_b`` to the columns that ``take_weights`` has raised."""
    for j in range(work.m):
        if work.b[j] * work.b[j] <= work.limits.tiny:
            work.log_b[j] = math.log2(as_float64(given_b[work.columns[j]])) - math.log2(mass_b)


@routine
def _are_defined(points: Pointer, places: Pointer, count: int, d: int) -> bool:
    defined = True
    for k in range(count):
        for axis in range(d):
            defined &= abs(as_float64(points[places[k] * d + axis])) < _LARGEST_COORDINATE
    return defined


@CLOUDS.function
def _are_points_defined(work: Work) -> bool:
    points = work.points
    defined_x = _are_defined(points.given_x, work.rows, work.n, points.d)
    return defined_x and _are_defined(points.given_y, work.columns, work.m, points.d)


@routine
def has_defined_points(work: Work) -> bool:
    """Whether all the points with mass are valid input, if the cost has points."""
    return not has_points(work) or _are_points_defined(work)


@in_parts
def _load_costs(work: Work, index: int) -> None:
    """Put the least cost in ``tally``, and then minus the largest. NaN counts as ``-huge``."""
    part, huge = part_of(work, index), work.limits.huge
    lowest, highest = filled_wide(work.cost, huge), filled_wide(work.cost, -huge)
    for i in range(part.first, part.end, LANES):
        block = cost_place(work, part, i)
        fill_costs(work, i, block)
        for k in range(LANES * work.width // WIDE):
            entries = maximum(load_wide(block, k), -huge)
            lowest, highest = minimum(entries, lowest), maximum(entries, highest)
    tally = own_copy(part, work.tally)
    tally[0], tally[1] = -largest(0.0 - lowest), -largest(highest)


@in_parts
def _find_least_costs(work: Work, index: int) -> None:
    """Put each row's least cost in ``row_means``, and each column's in ``column_factors``."""
    part, width = part_of(work, index), work.width
    columns, zeros = own_copy(part, work.column_factors), own_copy(part, work.shared)
    fill(columns, width, math.inf)
    fill(zeros, width, 0.0)
    for i in range(part.first, part.end, LANES):
        block = cost_block(work, part, i)
        store(work.row_means, i, 0.0 - row_peaks(block, width, filled(block, -1.0), zeros))
        for start in range(0, LANES * width, width):
            for j in range(0, width, LANES):
                store(columns, j, minimum(load(block, start + j), load(columns, j)))


@routine
def _highest_below(highest: Vector, values: Pointer, size: int, ceiling: float) -> Vector:
    """The lanewise maximum with those of the values that are at most ``ceiling``."""
    for j in range(0, size, LANES):
        entries = load(values, j)
        highest = maximum(if_less(ceiling, entries, -math.inf, entries), highest)
    return highest


@KERNEL_MATRIX.function
def highest_least_cost(work: Work, row_ceiling: float, column_ceiling: float) -> float:
    """The largest of the bins' least costs, but for those above their side's ceiling."""
    _find_least_costs(work)
    take_least(work, work.column_factors, work.width)
    highest = _highest_below(filled(work.cost, -math.inf), work.row_means, work.n, row_ceiling)
    return as_float64(
        largest(_highest_below(highest, work.column_factors, work.width, column_ceiling))
    )


@in_parts
def _find_highest(work: Work, index: int, ceiling: float) -> None:
    part, highest = part_of(work, index), filled(work.cost, -work.limits.huge)
    for i in range(part.first, part.end, LANES):
        highest = _highest_below(highest, cost_block(work, part, i), LANES * work.width, ceiling)
    own_copy(part, work.tally)[0] = -largest(highest)


@KERNEL_MATRIX.function
def highest_cost(work: Work, ceiling: float) -> float:
    """The largest cost that is at most ``ceiling``."""
    _find_highest(work, ceiling)
    take_least(work, work.tally, LANES)
    return -as_float64(work.tally[0])


@KERNEL_MATRIX.function
def take_geometry(work: Work) -> CostSummary:
    """Load a sample's cost."""
    take_log_b(work)
    if work.kind == GRID:
        return CostSummary(True, 0.0, grid.diameter(work))
    if has_points(work):
        gather(work, work.points)
    _load_costs(work)
    take_least(work, work.tally, LANES)
    least, highest = as_float64(work.tally[0]), -as_float64(work.tally[1])
    huge = as_float64(work.limits.huge)
    has_bin_without_partner = (
        highest >= huge and highest_least_cost(work, math.inf, math.inf) >= huge
    )
    if least == -huge or has_bin_without_partner:
        return CostSummary(False, 0.0, 0.0)
    spread = (highest_cost(work, huge) if highest > huge else highest) - least
    return CostSummary(spread < math.inf, least, spread)


@routine
def is_too_flat(work: Work, costs: CostSummary, reg: float) -> bool:
    """Whether the costs vary, but by so little against ``reg`` that the dtype would lose it."""
    return 0 < costs.spread < work.limits.least_spread * reg
