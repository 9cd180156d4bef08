"""From the gradient in a sample's cost, held in ``Work.kernel``, to that in the user's tensors."""

import math

from .blocks import CITYBLOCK, EUCLIDEAN, clear, distances, padded
from .jit import routine
from .scratch import Work, system_in
from .simd import (
    LANES,
    Pointer,
    absolute,
    at,
    filled,
    if_less,
    largest,
    load,
    maximum,
    store,
    total,
)
from .tiles import add_rows, row_dots

# A pull is about sqrt(reg) long, and moments round in proportion to the cloud's radius. Up to this
# ratio of the two, that costs a float32 gradient less than 1e-4 of itself.
_COMPACT = 256.0


@routine
def add_to_matrix(work: Work, n: int, m: int, target: Pointer, stride: int) -> None:
    whole = m & -LANES if m == stride else 0  # columns that need no scattering
    for i in range(n):
        source, row = at(work.kernel, i * padded(m)), at(target, work.rows[i] * stride)
        for j in range(0, whole, LANES):
            store(row, j, load(row, j) + load(source, j))
        for j in range(whole, m):
            row[work.columns[j]] += source[j]


@routine
def _subtract_pulls(
    pulls: Pointer, width: int, count: int, d: int, places: Pointer, target: Pointer
) -> None:
    """``target[places[k]] -= pulls[:, k]``."""
    for k in range(count):
        point = at(target, places[k] * d)
        for axis in range(d):
            point[axis] -= pulls[axis * width + k]


@routine
def is_compact(work: Work, m: int, d: int, origin: Pointer, reg: float) -> bool:
    """Whether the columns' points are near enough to ``origin`` for ``add_moments``."""
    width, radius = padded(m), filled(work.points_y, 0.0)
    for axis in range(d):
        for j in range(axis * width, (axis + 1) * width, LANES):
            radius = maximum(absolute(load(work.points_y, j) - origin[axis]), radius)
    return largest(radius) <= _COMPACT * math.sqrt(reg)


@routine
def add_moments(
    work: Work,
    n: int,
    m: int,
    d: int,
    origin: Pointer,
    in_x: Pointer,
    in_y: Pointer,
    wanted: tuple[bool, bool],
) -> None:
    """For squared distances: matrix products, about an ``origin`` in the cloud."""
    width, offsets = padded(m), work.row_factors
    spare = system_in(work, width)  # the system is solved
    ones, columns = spare.column_factors, spare.products
    for j in range(0, width, LANES):
        store(ones, j, filled(ones, 1.0))
    for axis in range(d):
        for j in range(axis * width, (axis + 1) * width, LANES):
            store(work.points_y, j, load(work.points_y, j) - origin[axis])
    for first in range(0, n if wanted[0] else 0, LANES):
        block, points = at(work.kernel, first * width), at(work.points_x, first * d)
        weights = row_dots(block, width, ones)
        for axis in range(d):
            own = (load(points, axis * LANES) - origin[axis]) * weights
            others = row_dots(block, width, at(work.points_y, axis * width))
            store(work.pulls, axis * LANES, others - own)
        _subtract_pulls(work.pulls, LANES, min(LANES, n - first), d, at(work.rows, first), in_x)
    if wanted[1]:
        clear(work.pulls, d * width)
        clear(columns, width)
        for first in range(0, n, LANES):
            block, points = at(work.kernel, first * width), at(work.points_x, first * d)
            add_rows(block, width, ones, columns)
            for axis in range(d):
                store(offsets, 0, load(points, axis * LANES) - origin[axis])
                add_rows(block, width, offsets, at(work.pulls, axis * width))
        for axis in range(d):
            own, pull = at(work.points_y, axis * width), at(work.pulls, axis * width)
            for j in range(0, width, LANES):
                store(pull, j, load(pull, j) - load(columns, j) * load(own, j))
        _subtract_pulls(work.pulls, width, m, d, work.columns, in_y)


@routine
def add_forces(
    work: Work,
    kind: int,
    n: int,
    m: int,
    d: int,
    in_x: Pointer,
    in_y: Pointer,
    wanted: tuple[bool, bool],
) -> None:
    """For any clouds: each pair pulls its points together, along the metric's slope."""
    width = padded(m)
    clear(work.pulls, d * width)
    for first in range(0, n, LANES):
        block, points = at(work.kernel, first * width), at(work.points_x, first * d)
        if kind == EUCLIDEAN:
            lengths = system_in(work, width).products
            distances(kind, points, work.points_y, width, d, lengths, width)
            for j in range(0, LANES * width, LANES):
                apart = load(lengths, j)
                store(block, j, if_less(0.0, apart, load(block, j) / apart, 0.0))
        for axis in range(d):
            others, received = at(work.points_y, axis * width), at(work.pulls, axis * width)
            for i in range(min(LANES, n - first)):
                own, pull = points[axis * LANES + i], filled(block, 0.0)
                for j in range(0, width, LANES):
                    gap = own - load(others, j)
                    if kind == CITYBLOCK:
                        gap = if_less(0.0, gap, 1.0, if_less(gap, 0.0, -1.0, 0.0))
                    force = load(block, i * width + j) * gap
                    pull = pull + force
                    store(received, j, load(received, j) + force)
                if wanted[0]:
                    in_x[work.rows[first + i] * d + axis] += total(pull)
    if wanted[1]:
        _subtract_pulls(work.pulls, width, m, d, work.columns, in_y)
