"""Load a sample into a thread's ``Work``: the bins that have mass, and the costs between them.

Padding repeats the first bin, with no mass.
"""

import math
from typing import Any, NamedTuple

import torch

from ...core.precision import LIMITS
from . import grid
from .blocks import DENSE, Limits, distances, padded
from .jit import routine
from .scratch import Arrays, Work, make_work
from .simd import (
    LANES,
    Pointer,
    at,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    pointer,
    store,
)
from .tiles import transpose_rows

_LARGEST_COORDINATE = LIMITS[torch.float64].coordinate


class Inputs(NamedTuple):
    """A batch. ``x`` and ``y`` are the entries of a ``batch.Table``, or empty."""

    kind: int
    x: Any
    x_index: Any
    y: Any
    y_index: Any
    a: Any
    b: Any
    reg: Any


class Bins(NamedTuple):
    """The number of bins with mass on each side, and their mass, which is NaN if it is invalid."""

    n: int
    m: int
    mass: float
    mass_b: float


class Costs(NamedTuple):
    """What a sample's cost holds between the bins with mass."""

    usable: bool
    """False if the sample must be declined."""
    least: float
    spread: float
    """The range of the finite entries."""


@routine
def work_for(inputs: Inputs, arrays: Arrays, limits: Limits) -> Work:
    n, m, d = inputs.a.shape[1], inputs.b.shape[1], inputs.y.shape[2]
    return make_work(arrays, limits, n, m, d, inputs.kind)


@routine
def number(array: Any, sample: int) -> float:
    """A sample's entry of a vector that has one for each sample, or a single one."""
    return array[min(sample, array.size - 1)]


@routine
def row(array: Any, sample: int) -> Pointer:
    """A sample's row of a matrix that has one for each sample, or a single one."""
    return at(pointer(array), min(sample, len(array) - 1) * array.shape[1])


@routine
def entry(table: Any, index: Any, sample: int) -> Pointer:
    """A sample's matrix in a ``batch.Table``."""
    return at(pointer(table), index[sample] * table.shape[1] * table.shape[2])


@routine
def _take_side(
    given: Pointer, size: int, kept: Pointer, places: Pointer, tiny: float
) -> tuple[int, float]:
    """Keep the bins with mass. Return their number, and their mass or else NaN."""
    count, mass = 0, 0.0
    for i in range(size):
        places[count] = i
        count += given[i] > 0
        mass += given[i] if given[i] >= 0 else math.nan
    unit = 1 / mass
    lightest = math.sqrt(tiny)  # a lighter column would underflow in the kernel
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
    if n < 0 or len(inputs.a) > 1:
        size = inputs.a.shape[1]
        n, mass = _take_side(row(inputs.a, sample), size, work.a, work.rows, work.limits.tiny)
    if m < 0 or len(inputs.b) > 1:
        size = inputs.b.shape[1]
        m, mass_b = _take_side(row(inputs.b, sample), size, work.b, work.columns, work.limits.tiny)
    return Bins(n, m, mass, mass_b)


NO_BINS = Bins(-1, -1, 0.0, 0.0)  # before a thread's first sample


@routine
def are_defined(points: Pointer, places: Pointer, count: int, d: int) -> bool:
    """Whether the points at these places are all valid input."""
    defined = True
    for k in range(count):
        for axis in range(d):
            defined &= abs(1.0 * points[places[k] * d + axis]) < _LARGEST_COORDINATE
    return defined


@routine
def _gather_matrix(work: Work, matrix: Pointer, stride: int, n: int, m: int) -> None:
    width = padded(m)
    for i in range(padded(n)):
        costs, source = at(work.cost, i * width), at(matrix, work.rows[i] * stride)
        if m == stride and m >= LANES:  # whole vectors, of which the last overlaps
            store(costs, width - LANES, filled(costs, source[0]))
            for j in range(0, m - LANES, LANES):
                store(costs, j, load(source, j))
            store(costs, m - LANES, load(source, m - LANES))
        else:
            for j in range(width):
                costs[j] = source[work.columns[j]]


@routine
def _gather_eight(points: Pointer, places: Pointer, d: int, target: Pointer, width: int) -> None:
    """``target[:, k] = points[places[k]]``, in a target of ``d`` rows."""
    whole = d & -LANES
    for axis in range(0, whole, LANES):
        transpose_rows(at(points, axis), places, d, at(target, axis * width), width)
    for axis in range(whole, d):
        for k in range(LANES):
            target[axis * width + k] = points[places[k] * d + axis]


@routine
def _gather_points(work: Work, kind: int, x: Pointer, y: Pointer, d: int, n: int, m: int) -> None:
    width = padded(m)
    for j in range(0, width, LANES):
        _gather_eight(y, at(work.columns, j), d, at(work.points_y, j), width)
    for i in range(0, n, LANES):
        points = at(work.points_x, i * d)
        _gather_eight(x, at(work.rows, i), d, points, LANES)
        distances(kind, points, work.points_y, width, d, at(work.cost, i * width), width)


@routine
def _survey(work: Work, n: int, m: int) -> Costs:
    cost, width, huge = work.cost, padded(m), work.limits.huge
    lowest, highest = filled(cost, huge), filled(cost, -huge)
    for j in range(0, n * width, LANES):
        entries = maximum(load(cost, j), -huge)  # NaN becomes -huge too
        lowest, highest = minimum(entries, lowest), maximum(entries, highest)
    least = -largest(0.0 - lowest)
    if least == -huge:
        return Costs(False, 0.0, 0.0)
    if largest(highest) >= huge:
        highest = filled(cost, -huge)
        for j in range(0, width, LANES):
            nearest = filled(cost, huge)
            for place in range(j, padded(n) * width, width):
                entries = load(cost, place)
                store(cost, place, minimum(entries, huge))  # so that 0 * C is 0
                nearest = minimum(entries, nearest)
                highest = maximum(if_less(entries, math.inf, entries, -huge), highest)
            if largest(nearest) == huge:  # a column with no partner
                return Costs(False, 0.0, 0.0)
    spread = 1.0 * largest(highest) - least
    return Costs(spread < math.inf, 1.0 * least, spread)


@routine
def take_geometry(
    work: Work, lattice: Any, inputs: Inputs, sample: int, bins: Bins, scale: float
) -> Costs:
    """Load a sample's cost."""
    for j in range(0, bins.m, LANES):
        store(work.log_b, j, log2(maximum(load(work.b, j), work.limits.tiny)))
    if lattice is not None:
        diameter, is_narrow = grid.prepare(lattice, scale)
        return Costs(is_narrow, 0.0, diameter)
    else:
        x, y = entry(inputs.x, inputs.x_index, sample), entry(inputs.y, inputs.y_index, sample)
        if inputs.kind == DENSE:
            _gather_matrix(work, x, inputs.b.shape[1], bins.n, bins.m)
        else:
            _gather_points(work, inputs.kind, x, y, inputs.y.shape[2], bins.n, bins.m)
        return _survey(work, bins.n, bins.m)
