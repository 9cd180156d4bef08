"""From a block of the gradient in the cost to the gradients in the points.

With that gradient G, row i sums ``G_ij (y_j - x_i)`` over its pairs, and a column the opposite.
These *sums* are minus the gradients in the points. They come from matrix products while no
coordinate is more than ``_COMPACT`` times the distance that mass moves, and else from differences.
"""

import math

from .blocks import CITYBLOCK, COSINE, EUCLIDEAN, clear
from .components import CLOUDS
from .jit import routine, separate
from .pairs import add_to_points
from .passes import Part, add_up, own_copy
from .scratch import system_in
from .simd import (
    LANES,
    Pointer,
    absolute,
    as_float64,
    at,
    filled,
    if_less,
    largest,
    load,
    maximum,
    minimum,
    store,
    total,
)
from .tiles import add_rows, row_dots
from .work import Points, Work

# Matrix products round in proportion to the points' coordinates, and not to their differences. Up
# to this ratio of the two, that costs a float32 gradient less than 1e-4 of itself.
_COMPACT = 256.0


@CLOUDS.function
def shortest_for_products(work: Work) -> float:
    """The least distance between points at which matrix products are accurate enough."""
    points = work.points
    sizes = filled(points.y, 0.0)
    for j in range(0, points.depth * work.width, LANES):
        sizes = maximum(absolute(load(points.y, j)), sizes)
    return largest(sizes) / _COMPACT


@separate
def multiply_rows(block: Pointer, width: int, y: Pointer, depth: int, sums: Pointer) -> None:
    """``sums = y @ block'``, for ``y`` (depth, width)."""
    for axis in range(depth):
        store(sums, axis * LANES, row_dots(block, width, at(y, axis * width)))


@separate
def multiply_columns(block: Pointer, width: int, x: Pointer, depth: int, sums: Pointer) -> None:
    """``sums += x @ block``, for ``x`` (depth, 8)."""
    for axis in range(depth):
        add_rows(block, width, at(x, axis * LANES), at(sums, axis * width))


@routine
def _divide_by_lengths(block: Pointer, lengths: Pointer, width: int) -> float:
    """Turn a gradient in distances into one in half their squares. Return the least above 0."""
    shortest = filled(block, math.inf)
    for j in range(0, LANES * width, LANES):
        apart = load(lengths, j)
        store(block, j, if_less(0.0, apart, load(block, j) / apart, 0.0))
        shortest = minimum(if_less(0.0, apart, apart, math.inf), shortest)
    return -largest(0.0 - shortest)


@separate
def _add_differences(
    points: Points,
    x: Pointer,
    block: Pointer,
    width: int,
    gradients_x: Pointer,
    gradients_y: Pointer,
) -> None:
    """The sums from the points' differences, which are accurate for any clouds."""
    for axis in range(points.depth):
        others, column_sums = at(points.y, axis * width), at(gradients_y, axis * width)
        for k in range(LANES):
            own, row_sum = x[axis * LANES + k], filled(block, 0.0)
            for j in range(0, width, LANES):
                gap = load(others, j) - own
                if points.kind == CITYBLOCK:
                    gap = if_less(0.0, gap, 1.0, if_less(gap, 0.0, -1.0, 0.0))
                term = load(block, k * width + j) * gap
                row_sum = row_sum + term
                store(column_sums, j, load(column_sums, j) - term)
            gradients_x[axis * LANES + k] = total(row_sum)


@separate
def _deliver_eight(
    work: Work,
    part: Part,
    sums: Pointer,
    own: Pointer,
    stride: int,
    scales: Pointer,
    places: Pointer,
    count: int,
    target: Pointer,
) -> None:
    """Turn the sums into gradients, and add them to ``count`` of the user's points."""
    points = work.points
    factors, along = filled(sums, -1.0), filled(sums, 0.0)
    if points.kind == COSINE:  # only the part along the sphere counts, whose squared radius is 1/2
        factors = 0.0 - load(scales, 0)
        for place in range(0, points.depth * stride, stride):
            along = along + load(sums, place) * load(own, place) * 2
    for place in range(0, points.d * stride, stride):
        store(sums, place, (load(sums, place) - along * load(own, place)) * factors)
    add_to_points(
        sums, stride, points.d, places, count, target, own_copy(part, work.tile), work.lanes
    )


@CLOUDS.function
def start_point_gradients(work: Work, part: Part, wants_y: bool) -> None:
    clear(own_copy(part, system_in(work.shared, work.width).column_sums), work.width)
    if wants_y:
        clear(own_copy(part, work.points.gradients_y), work.points.depth * work.width)


@CLOUDS.function
def add_point_gradients(
    work: Work,
    part: Part,
    i: int,
    block: Pointer,
    lengths: Pointer,
    typical: float,
    shortest: float,
    in_x: Pointer,
    wanted: tuple[bool, bool],
) -> None:
    """Add what the block at row ``i`` gives. For squared distances it holds twice the gradient.

    Args:
        lengths: The block of the cost.
        typical: The distance that mass typically moves, under a squared distance.
        shortest: The result of ``shortest_for_products``.
    """
    points, width, system = work.points, work.width, system_in(work.shared, work.width)
    x = at(points.x, i * points.depth)
    gradients_x, gradients_y = (
        own_copy(part, points.gradients_x),
        own_copy(part, points.gradients_y),
    )
    length = typical
    if points.kind == EUCLIDEAN:
        length = as_float64(_divide_by_lengths(block, lengths, width))
    if points.kind == CITYBLOCK or length < shortest:
        _add_differences(points, x, block, width, gradients_x, gradients_y)
    else:
        if wanted[0]:
            multiply_rows(block, width, points.y, points.depth, gradients_x)
            weights = row_dots(block, width, system.ones)
            for place in range(0, points.depth * LANES, LANES):
                store(gradients_x, place, load(gradients_x, place) - load(x, place) * weights)
        if wanted[1]:  # `finish_point_gradients` takes off the columns' own points
            multiply_columns(block, width, x, points.depth, gradients_y)
            multiply_columns(block, width, system.ones, 1, own_copy(part, system.column_sums))
    if wanted[0]:
        scales, count = at(points.scales_x, i), min(LANES, work.n - i)
        _deliver_eight(work, part, gradients_x, x, LANES, scales, at(work.rows, i), count, in_x)


@CLOUDS.function
def finish_point_gradients(work: Work, in_y: Pointer) -> None:
    """Write the gradients in the columns' points, once every block has been added."""
    points, width = work.points, work.width
    weights = system_in(work.shared, width).column_sums
    add_up(work, weights, width)
    add_up(work, points.gradients_y, points.depth * width)
    for j in range(0, width, LANES):
        sums, own = at(points.gradients_y, j), at(points.y, j)
        for place in range(0, points.depth * width, width):
            store(sums, place, load(sums, place) - load(own, place) * load(weights, j))
        scales, count = at(points.scales_y, j), min(LANES, work.m - j)
        first = Part(0, 0, 0)
        _deliver_eight(work, first, sums, own, width, scales, at(work.columns, j), count, in_y)
