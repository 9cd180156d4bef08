"""A sample on a grid, whose kernel is applied one axis at a time and never stored.

Here ``K = 2**(psi - scale * C)``: it is exact in float64 up to the ratio ``Limits.span``, with no
annealing. ``Work.lattice`` is a ``Lattice`` as a plain tuple. Each axis is padded to whole vectors.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.precision import LIMITS
from .blocks import LOG2_E, clear, padded
from .jit import routine, separate
from .scratch import Work
from .simd import LANES, Pointer, at, exp2, filled, load, pointer, store, total
from .tiles import add_rows

# The kernel can be multiplied by a power of each axis's part of the cost. These powers are the
# digits of one number, its `orders`.
_ORDERS = 3
PLAIN = 0

_SPAN = LIMITS[torch.float64].span * LOG2_E
_LIFT = 400.0  # added to psi, so that the lightest and farthest column is a normal number


class Lattice(NamedTuple):
    sizes: Any
    spacing: Any
    places: Any
    """Of each cell, in a padded image."""
    scratch: Any
    """Two padded images, and then for each axis its kernel times each power of its scaled cost."""


def make_lattices(shape: Sequence[int], spacing: Sequence[float], threads: int) -> list[Lattice]:
    sizes = [padded.py_func(size) for size in shape]
    places = np.arange(math.prod(sizes)).reshape(sizes)[tuple(map(slice, shape))].flatten()
    room = 2 * math.prod(sizes) + _ORDERS * sum(size**2 for size in sizes)
    common = np.array(shape, np.int64), np.array(spacing, np.float64), places
    return [
        Lattice(*common, torch.empty(room, dtype=torch.float64, device="cpu").numpy())
        for _ in range(threads)
    ]


@routine
def _cells(sizes: Any) -> int:
    cells = 1
    for axis in range(sizes.size):
        cells *= padded(sizes[axis])
    return cells


@routine
def prepare(lattice: Any, scale: float) -> tuple[float, bool]:
    """Fill in the axes' kernels. Return the largest cost, and whether the products are exact."""
    sizes, spacing, _, scratch = lattice
    factor, diameter = at(pointer(scratch), 2 * _cells(sizes)), 0.0
    for axis in range(sizes.size):
        size, step = padded(sizes[axis]), scale * spacing[axis] ** 2
        diameter += step * (sizes[axis] - 1) ** 2
        once, twice = at(factor, size * size), at(factor, 2 * size * size)
        for i in range(size):
            for j in range(size):
                once[i * size + j] = step * (i - j) * (i - j)
        for j in range(0, size * size, LANES):
            cost = load(once, j)
            store(factor, j, exp2(0.0 - cost))
            store(once, j, cost * load(factor, j))
            store(twice, j, cost * load(once, j))
        factor = at(factor, _ORDERS * size * size)
    return diameter / scale, diameter <= _SPAN


@routine
def absorb(work: Work) -> None:
    """The counterpart of rebuilding a stored kernel: ``work.kernel`` becomes ``2**psi``."""
    clear(work.phi, work.n)
    for j in range(0, work.width, LANES):
        store(work.psi, j, load(work.psi, j) + _LIFT)
        store(work.kernel, j, exp2(load(work.psi, j)))


@separate
def _multiply(lattice: Any, orders: int) -> Pointer:
    """Apply the kernel to the first image in the scratch memory. Return where the result is."""
    sizes, _, _, scratch = lattice
    cells = inner = _cells(sizes)
    source = pointer(scratch)
    target, factors = at(source, cells), at(source, 2 * cells)
    for axis in range(sizes.size):
        size, order = padded(sizes[axis]), orders // _ORDERS**axis % _ORDERS
        factor, inner = at(factors, order * size * size), inner // size
        clear(target, cells)
        for start in range(0, cells, size * inner):
            for k in range(0, size, LANES):
                if inner == 1:
                    add_rows(at(factor, k * size), size, at(source, start + k), at(target, start))
                for i in range(sizes[axis] if inner > 1 else 0):
                    block, row = at(source, start + k * inner), at(target, start + i * inner)
                    add_rows(block, inner, at(factor, i * size + k), row)
        source, target, factors = target, source, at(factors, _ORDERS * size * size)
    return source


@routine
def to_rows(work: Work, values: Pointer, orders: int, sums: Pointer) -> None:
    """``sums = K values``. The padding repeats the first row."""
    sizes, _, places, scratch = work.lattice
    image = pointer(scratch)
    clear(image, _cells(sizes))
    for j in range(work.m):
        image[places[work.columns[j]]] = values[j] * work.kernel[j]
    image = _multiply(work.lattice, orders)
    for i in range(padded(work.n)):
        sums[i] = image[places[work.rows[i]]]


@routine
def to_columns(work: Work, values: Pointer, orders: int, sums: Pointer) -> None:
    """``sums = K' values``."""
    sizes, _, places, scratch = work.lattice
    image = pointer(scratch)
    clear(image, _cells(sizes))
    for i in range(work.n):
        image[places[work.rows[i]]] = values[i]
    image = _multiply(work.lattice, orders)
    for j in range(work.width):
        sums[j] = image[places[work.columns[j]]] * work.kernel[j]


@routine
def axes_of(work: Work) -> int:
    return Lattice(*work.lattice).sizes.size


@routine
def along(axis: int) -> int:
    """The orders of the kernel times this axis's part of ``scale * C``. Two may be added."""
    return _ORDERS**axis


@routine
def find_row_costs(work: Work, costs: Pointer, unit: float) -> None:
    """The mean of ``unit * scale * C`` over each row of the plan."""
    clear(costs, work.n)
    for axis in range(axes_of(work)):
        to_rows(work, work.v, along(axis), work.row_factors)
        for i in range(0, work.n, LANES):
            means = load(work.row_factors, i) / load(work.sums, i)
            store(costs, i, load(costs, i) + means * unit)


@routine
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
