"""A sample on a grid, whose kernel is applied one axis at a time, always in float64.

A grid is *narrow* if its largest cost is at most ``552 reg`` and it has at most 256 cells a side.
``narrow`` then applies one whole matrix along each axis, and ``phi`` is 0.

Any other grid is annealed as a matrix is, and not solved from coarse to fine. ``tiled`` stores only
a band of tiles along each axis, and leaves out what would round away in the lightest column. On a
line, ``chain`` also removes the smooth errors, which iterations are slow to do.
"""

import math

import torch

from ....algorithm.schedule import DRIFT
from ....core.precision import LIMITS
from ....costs.separable import WIDEST_BLOCK
from ..blocks import LOG2_E, clear, fill, padded
from ..components import GRIDS
from ..inputs import SeparableGrid
from ..internals.references import by_reference
from ..jit import routine, separate
from ..simd import LANES, Pointer, exp2, filled, load, store, total
from ..work import Work
from . import narrow, tiled
from .separable import DROPPED, FACTORS_SCALE, ORDERS, GridLayout, layout_of, line_cost

PLAIN = 0
"""The ``orders`` of the kernel itself."""

_SPAN = LIMITS[torch.float64].span * LOG2_E
_LIFT = 400.0  # added to psi, so that the lightest and farthest column is a normal number
_DIGITS = 53  # of float64, in bits


@GRIDS.function
def diameter(work: Work) -> float:
    """The largest cost."""
    separable, result = work.context.separable, 0.0
    for axis in range(separable.sizes.size):
        size = separable.sizes[axis]
        farthest = size // 2 if separable.periodic[axis] else size - 1
        result += line_cost(separable.unit_costs[axis], separable.is_squared, farthest)
    return result


@GRIDS.function
def is_narrow(work: Work, scale: float) -> bool:
    sizes, is_short = work.context.separable.sizes, True
    for axis in range(sizes.size):
        is_short &= sizes[axis] <= WIDEST_BLOCK
    return is_short and scale * diameter(work) <= _SPAN


@routine
def _depth(work: Work) -> float:
    """Entries below ``2**-depth`` round away in the lightest column, however ``v`` drifts."""
    lightest = work.limits.depth / 2  # to which an unbalanced column can fall
    if not work.is_soft:
        lightest = 0.0
        for j in range(work.m):
            lightest = max(lightest, -work.log_b[j])
    return min(2 * DRIFT * work.limits.depth + _DIGITS + lightest, work.limits.depth)


@GRIDS.function
def absorb(work: Work) -> bool:
    """The counterpart of rebuilding a stored kernel. False if the sample must be declined.

    ``work.kernel`` is what the products multiply the columns by.
    """
    separable, scale = work.context.separable, work.scale[0]
    layout, is_whole = by_reference(layout_of(separable)), is_narrow(work, scale)
    if layout.notes[FACTORS_SCALE] != scale:
        layout.notes[FACTORS_SCALE] = scale
        if is_whole:
            narrow.fill_factors(separable, layout, scale)
        else:
            tiled.fill_factors(separable, layout, scale)
    if is_whole:
        layout.notes[DROPPED] = 0
        clear(work.phi, work.n)
        for j in range(0, work.width, LANES):
            store(work.psi, j, load(work.psi, j) + _LIFT)
            store(work.kernel, j, exp2(load(work.psi, j)))
        return True

    depth = _depth(work)
    layout.notes[DROPPED] = 2.0**-depth
    fill(layout.image, layout.cells, -math.inf)
    clear(work.kernel, work.width)
    for j in range(work.m):
        layout.image[separable.places[work.columns[j]]] = work.psi[j]
        work.kernel[j] = 1
    fits = tiled.build(separable, layout, scale, depth, work.lanes)
    for i in range(padded(work.n)):
        work.phi[i] = -layout.image[separable.places[work.rows[i]]]
    return fits


@separate
def _multiply(
    work: Work, separable: SeparableGrid, layout: GridLayout, orders: int, transposed: bool
) -> Pointer:
    if is_narrow(work, work.scale[0]):
        return narrow.multiply(separable, layout, orders)
    tiled.multiply(separable, layout, work.scale[0], orders, transposed, work.lanes)
    return layout.image


@separate
def to_rows(work: Work, values: Pointer, orders: int, sums: Pointer) -> None:
    """``sums = K values``. The padding repeats the first row."""
    separable = work.context.separable
    layout, places = by_reference(layout_of(separable)), separable.places
    clear(layout.image, layout.cells)
    for j in range(work.m):
        layout.image[places[work.columns[j]]] = values[j] * work.kernel[j]
    image = _multiply(work, separable, layout, orders, False)
    for i in range(padded(work.n)):
        sums[i] = image[places[work.rows[i]]]


@separate
def to_columns(work: Work, values: Pointer, orders: int, sums: Pointer) -> None:
    """``sums = K' values``. What may have been dropped is added, so that no step overshoots."""
    separable = work.context.separable
    layout, places = by_reference(layout_of(separable)), separable.places
    clear(layout.image, layout.cells)
    for i in range(work.n):
        layout.image[places[work.rows[i]]] = values[i]
    image, dropped = _multiply(work, separable, layout, orders, True), layout.notes[DROPPED]
    for j in range(work.width):
        sums[j] = (image[places[work.columns[j]]] + dropped) * work.kernel[j]


@routine
def axes_of(work: Work) -> int:
    return work.context.separable.sizes.size


@routine
def along(axis: int) -> int:
    """The orders of the kernel times this axis's part of ``scale * C``. Two may be added."""
    return ORDERS**axis


@GRIDS.function
def find_row_costs(work: Work, costs: Pointer, unit: float) -> None:
    """The mean of ``unit * scale * C`` over each row of the plan."""
    clear(costs, work.n)
    for axis in range(axes_of(work)):
        to_rows(work, work.v, along(axis), work.row_factors)
        for i in range(0, work.n, LANES):
            means = load(work.row_factors, i) / load(work.sums, i)
            store(costs, i, load(costs, i) + means * unit)


@separate
def add_column_costs(work: Work, unit: float, sums: Pointer) -> None:
    """Add the sum of ``unit * scale * C`` over each column of the plan."""
    for axis in range(axes_of(work)):
        to_columns(work, work.u, along(axis), work.column_factors)
        for j in range(0, work.width, LANES):
            costs = load(work.column_factors, j) * load(work.v, j)
            store(sums, j, load(sums, j) + costs * unit)


@routine
def mean_square_cost(work: Work) -> float:
    """The mean of ``(scale * C)**2`` over the plan."""
    squares = filled(work.u, 0.0)
    for axis in range(axes_of(work)):
        for other in range(axis + 1):
            to_rows(work, work.v, along(axis) + along(other), work.row_factors)
            for i in range(0, work.n, LANES):
                terms = load(work.row_factors, i) * load(work.u, i)
                squares = squares + terms * (1 if axis == other else 2)
    return total(squares)
