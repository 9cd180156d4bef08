"""One sample in a thread's cache: its bins that have mass, its kernel, and its sweep.

Logarithms are in base 2. Both sides have unit mass. The plan is ``u K v``, with the kernel
``K = 2**(phi + psi - scale * C)``, the iterate ``v = 2**x``, and ``u = a / (K v)``.

``lattice`` is None unless the cost is a grid. Numba compiles only the branch that it selects.
"""

import math
from typing import Any, NamedTuple

from . import grid
from .blocks import DENSE, DEPTH, EPS, GRID, HUGE, LOG2_E, TINY, distances, exponentiate, padded
from .jit import routine
from .simd import (
    LANES,
    Pointer,
    absolute,
    add_rows,
    at,
    exp2,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    pointer,
    row_dots,
    store,
    total,
)


class Work(NamedTuple):
    """Scratch memory. Rows and columns are padded to whole vectors, with bins of no mass."""

    cost: Pointer
    kernel: Pointer
    points_x: Pointer  # (height, d)
    points_y: Pointer  # (d, width)
    pull_y: Pointer  # (d, width)
    # Per row
    a: Pointer
    phi: Pointer
    sums: Pointer  # K v
    u: Pointer
    # Per column
    b: Pointer
    log_b: Pointer
    psi: Pointer
    x: Pointer
    v: Pointer
    marginal: Pointer
    spare: Pointer  # _SPARE vectors, for the iteration that runs
    limits: Pointer
    # In other dtypes
    scaling: Pointer  # the whole log-scaling psi + x of each column, in float64
    rows: Pointer  # where each bin is in the input
    columns: Pointer


_SPARE = 2 * LANES + 1 + 16  # Anderson's history, the plain step, and its small system


def scratch_size(n: int, m: int, d: int, kind: int) -> int:
    """How many numbers ``make_work`` needs."""
    height, width = padded.py_func(n), padded.py_func(m)
    return (
        2 * (1 if kind == GRID else height) * width
        + (d + 4) * height
        + (2 * d + 6 + _SPARE) * width
    )


@routine
def make_work(
    floats: Any, wide: Any, indices: Any, limits: Any, n: int, m: int, d: int, kind: int
) -> Work:
    height, width, cost = padded(n), padded(m), pointer(floats)
    matrix = width if kind == GRID else height * width
    points = at(cost, 2 * matrix)
    rows = at(points, d * (height + 2 * width))
    columns = at(rows, 4 * height)
    return Work(
        cost,
        at(cost, matrix),
        points,
        at(points, d * height),
        at(points, d * (height + width)),
        rows,
        at(rows, height),
        at(rows, 2 * height),
        at(rows, 3 * height),
        columns,
        at(columns, width),
        at(columns, 2 * width),
        at(columns, 3 * width),
        at(columns, 4 * width),
        at(columns, 5 * width),
        at(columns, 6 * width),
        pointer(limits),
        pointer(wide),
        pointer(indices),
        at(pointer(indices), height),
    )


@routine
def take_weights(
    given: Pointer, size: int, kept: Pointer, places: Pointer, limits: Pointer
) -> tuple[int, float]:
    """Keep the bins with mass. Return their number, and their mass or else NaN."""
    count, mass = 0, 0.0
    for i in range(size):
        places[count] = i
        count += given[i] > 0
        mass += given[i] if given[i] >= 0 else math.nan
    unit = 1 / mass
    lightest = math.sqrt(limits[TINY])  # a lighter column would underflow in the kernel
    for i in range(count):
        weight = given[places[i]] * unit
        kept[i] = weight if weight > lightest else lightest
    for i in range(count, padded(count)):
        kept[i] = 0
    return count, mass


@routine
def _take_cost(
    work: Work, kind: int, x: Pointer, y: Pointer, d: int, stride: int, n: int, m: int
) -> float:
    """Fill in the costs between the kept bins. Return their range, or NaN to decline the sample.

    ``x`` is a matrix with rows of length ``stride``, or else ``x`` and ``y`` are points.
    """
    cost, width, huge = work.cost, padded(m), work.limits[HUGE]
    whole = m & -LANES if m == stride else 0  # columns that need no gathering
    if kind != DENSE:
        for i in range(padded(n)):
            for axis in range(d):
                work.points_x[i * d + axis] = x[work.rows[i if i < n else 0] * d + axis]
        for j in range(width):
            for axis in range(d):
                work.points_y[axis * width + j] = y[work.columns[j if j < m else 0] * d + axis]
        for i in range(0, n, LANES):
            block = at(cost, i * width)
            distances(kind, at(work.points_x, i * d), work.points_y, width, d, block, width)

    # Padding repeats the first row and column. +inf becomes the largest number, so 0 * C is 0.
    highest, undefined, least = filled(cost, -huge), filled(cost, 0.0), work.marginal
    for j in range(0, width, LANES):
        store(least, j, filled(cost, huge))
    for i in range(padded(n)):
        row = source = at(cost, i * width)
        if kind == DENSE:
            source = at(x, work.rows[i if i < n else 0] * stride)
            for j in range(whole, m):
                row[j] = source[work.columns[j]]
            for j in range(m, width):
                row[j] = source[work.columns[0]]
        row_high, row_undefined = filled(cost, -huge), filled(cost, 0.0)
        for j in range(0, width, LANES):
            entries = minimum(huge, load(source if j < whole else row, j))
            store(row, j, entries)
            store(least, j, minimum(entries, load(least, j)))
            row_high = maximum(if_less(entries, huge, entries, -huge), row_high)
            row_undefined = row_undefined + entries * 0.0
        highest, undefined = maximum(row_high, highest), undefined + row_undefined

    lowest, farthest = filled(cost, huge), filled(cost, -huge)
    for j in range(0, width, LANES):
        lowest, farthest = minimum(load(least, j), lowest), maximum(load(least, j), farthest)
    if largest(farthest) == huge:  # a column with no partner
        return math.nan
    return 1.0 * largest(highest) + largest(0.0 - lowest) + total(undefined)


@routine
def take_geometry(
    work: Work,
    lattice: Any,
    kind: int,
    x: Any,
    x_index: int,
    y: Any,
    y_index: int,
    n: int,
    m: int,
    scale: float,
) -> float:
    """Load a sample's cost. Return the range to anneal over, or NaN to decline the sample."""
    for j in range(0, m, LANES):
        store(work.log_b, j, log2(maximum(load(work.b, j), work.limits[TINY])))
    if lattice is not None:
        return grid.prepare(lattice, scale)
    else:
        size, d = y.shape[1], y.shape[2]
        own_x = at(pointer(x), x_index * x.shape[1] * x.shape[2])
        return _take_cost(work, kind, own_x, at(pointer(y), y_index * size * d), d, size, n, m)


@routine
def scale_of(work: Work, reg: float) -> float:
    """``log2(e) / reg`` as the dtype rounds it, or NaN if it is too extreme for the dtype."""
    scale, bound = LOG2_E / reg, math.sqrt(work.limits[HUGE])
    work.u[0] = scale
    return 1.0 * work.u[0] if 1 / bound < scale < bound else math.nan


@routine
def absorb(work: Work, lattice: Any, n: int, m: int, scale: float) -> bool:
    """Rebuild the kernel around ``work.scaling``. False if its integers are not exact."""
    width, eps, top, size = padded(m), work.limits[EPS], -math.inf, 0.0
    for j in range(m):
        top = work.scaling[j] if work.scaling[j] > top else top
    for j in range(m):
        scaling = work.scaling[j] - top
        size = size if -scaling < size else -scaling
        work.psi[j] = scaling + 1.5 * 2.0**52 - 1.5 * 2.0**52  # the nearest integer
        work.x[j] = scaling - work.psi[j]
    for j in range(m, width):
        work.psi[j], work.x[j] = -math.inf, 0
    shifts = filled(work.cost, size)
    if lattice is not None:
        grid.absorb(work, n, width)
    else:
        for i in range(0, n, LANES):
            cost, kernel = at(work.cost, i * width), at(work.kernel, i * width)
            phi = exponentiate(cost, kernel, width, scale, at(work.phi, i), work.psi, eps)
            shifts = maximum(absolute(phi), shifts)
    # In float64 the bound is lower, since potentials leave here in that dtype with a fraction.
    return largest(shifts) < (0.25 / eps if work.limits[DEPTH] < 200 else 2.0**32)


@routine
def sweep(work: Work, lattice: Any, n: int, m: int) -> tuple[float, float]:
    """Both half-sweeps in one pass over the kernel. Return the error and the dual objective."""
    value, error, width = filled(work.x, 0.0), filled(work.x, 0.0), padded(m)
    for j in range(0, width, LANES):
        x = load(work.x, j)
        value = value + x * load(work.b, j)
        store(work.v, j, exp2(x))
        store(work.marginal, j, error)
    if lattice is not None:
        grid.scale_rows(work, lattice, n, m)
    else:
        for i in range(0, n, LANES):
            block = at(work.kernel, i * width)
            store(work.sums, i, row_dots(block, width, work.v))
            store(work.u, i, load(work.a, i) / load(work.sums, i))
            add_rows(block, width, at(work.u, i), work.marginal)
    for i in range(0, n, LANES):
        value = value - load(work.a, i) * log2(load(work.sums, i))
    for j in range(0, width, LANES):
        marginal = maximum(load(work.marginal, j) * load(work.v, j), work.limits[TINY])
        store(work.marginal, j, marginal)
        error = error + absolute(marginal - load(work.b, j))
    return total(error), total(value)
