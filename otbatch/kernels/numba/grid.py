"""A sample on a grid, whose kernel is applied one axis at a time and never stored.

Here ``K = 2**(psi - scale * C)``: it is exact in float64 up to the ratio ``Limits.span``, with no
annealing. A ``lattice`` is the arrays of ``make_lattice``. Every axis is padded to whole vectors.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...core.precision import LIMITS
from .blocks import LOG2_E, clear, padded
from .jit import routine
from .simd import LANES, Pointer, at, exp2, filled, load, log2, pointer, store
from .tiles import add_rows

PLAIN = -1  # in place of an axis: the kernel itself, not times that axis's part of the cost

_SPAN = LIMITS[torch.float64].span * LOG2_E
_LIFT = 400.0  # added to psi, so that the lightest and farthest column is a normal number


def make_lattice(
    shape: Sequence[int], spacing: Sequence[float], threads: int
) -> list[tuple[Any, ...]]:
    """For each thread: the sizes, the spacing, each cell's padded place, and scratch memory."""
    sizes = [padded.py_func(size) for size in shape]
    places = np.arange(math.prod(sizes)).reshape(sizes)[tuple(map(slice, shape))].flatten()
    room = 2 * math.prod(sizes) + 2 * sum(size**2 for size in sizes)
    common = np.array(shape, np.int64), np.array(spacing, np.float64), places
    return [
        (*common, torch.empty(room, dtype=torch.float64, device="cpu").numpy())
        for _ in range(threads)
    ]


@routine
def _cells(sizes: Any) -> int:
    cells = 1
    for axis in range(sizes.size):
        cells *= padded(sizes[axis])
    return cells


@routine
def prepare(lattice: Any, scale: float) -> float:
    """Fill in each axis's kernel, and that times its scaled cost.

    Return the largest cost, or NaN to decline the sample.
    """
    sizes, spacing, _, scratch = lattice
    factor, diameter = at(pointer(scratch), 2 * _cells(sizes)), 0.0
    for axis in range(sizes.size):
        size, step = padded(sizes[axis]), scale * spacing[axis] ** 2
        diameter += step * (sizes[axis] - 1) ** 2
        weighted = at(factor, size * size)
        for i in range(size):
            for j in range(size):
                weighted[i * size + j] = step * (i - j) * (i - j)
        for j in range(0, size * size, LANES):
            store(factor, j, exp2(0.0 - load(weighted, j)))
            store(weighted, j, load(weighted, j) * load(factor, j))
        factor = at(weighted, size * size)
    return diameter / scale if diameter <= _SPAN else math.nan


@routine
def absorb(work: Any, n: int, width: int) -> None:
    """The counterpart of rebuilding a stored kernel: ``work.kernel`` becomes ``2**psi``."""
    clear(work.phi, n)
    for j in range(0, width, LANES):
        store(work.psi, j, load(work.psi, j) + _LIFT)
        store(work.kernel, j, exp2(load(work.psi, j)))


@routine
def _multiply(lattice: Any, marked: int) -> Pointer:
    """Apply the kernel to the first image in the scratch memory. Return where the result is."""
    sizes, _, _, scratch = lattice
    cells = inner = _cells(sizes)
    source = pointer(scratch)
    target, factors = at(source, cells), at(source, 2 * cells)
    for axis in range(sizes.size):
        size = padded(sizes[axis])
        factor, inner = at(factors, size * size if axis == marked else 0), inner // size
        clear(target, cells)
        for start in range(0, cells, size * inner):
            for k in range(0, size, LANES):
                if inner == 1:
                    add_rows(at(factor, k * size), size, at(source, start + k), at(target, start))
                for i in range(sizes[axis] if inner > 1 else 0):
                    block, row = at(source, start + k * inner), at(target, start + i * inner)
                    add_rows(block, inner, at(factor, i * size + k), row)
        source, target, factors = target, source, at(factors, 2 * size * size)
    return source


@routine
def to_rows(
    work: Any, lattice: Any, n: int, m: int, values: Pointer, marked: int, sums: Pointer
) -> None:
    """``sums += K values``."""
    places, image = lattice[2], pointer(lattice[3])
    clear(image, _cells(lattice[0]))
    for j in range(m):
        image[places[work.columns[j]]] = values[j] * work.kernel[j]
    image = _multiply(lattice, marked)
    for i in range(n):
        sums[i] += image[places[work.rows[i]]]


@routine
def to_columns(
    work: Any, lattice: Any, n: int, m: int, values: Pointer, marked: int, sums: Pointer
) -> None:
    """``sums += K' values``."""
    places, image = lattice[2], pointer(lattice[3])
    clear(image, _cells(lattice[0]))
    for i in range(n):
        image[places[work.rows[i]]] = values[i]
    image = _multiply(lattice, marked)
    for j in range(m):
        sums[j] += image[places[work.columns[j]]] * work.kernel[j]


@routine
def scale_rows(work: Any, lattice: Any, n: int, m: int) -> None:
    """Find ``sums`` and ``u`` from ``v``, and add ``K' u`` to ``marginal``."""
    for i in range(padded(n)):
        work.sums[i] = i >= n
    to_rows(work, lattice, n, m, work.v, PLAIN, work.sums)
    for i in range(0, n, LANES):
        store(work.u, i, load(work.a, i) / load(work.sums, i))
    to_columns(work, lattice, n, m, work.u, PLAIN, work.marginal)


@routine
def row_costs(work: Any, lattice: Any, n: int, m: int, costs: Pointer) -> None:
    """The mean of ``scale * C`` over each row of the plan."""
    clear(costs, n)
    for axis in range(lattice[0].size):
        to_rows(work, lattice, n, m, work.v, axis, costs)
    for i in range(0, n, LANES):
        store(costs, i, load(costs, i) / load(work.sums, i))


@routine
def row_means(work: Any, lattice: Any, n: int, m: int, values: Pointer) -> None:
    """Put in ``u`` the mean of ``values`` over each row of the plan, whose ``v`` is in ``cost``."""
    weighted = at(work.spare, 2 * padded(m))
    for j in range(0, m, LANES):
        store(weighted, j, load(values, j) * load(work.cost, j))
    clear(work.u, n)
    to_rows(work, lattice, n, m, weighted, PLAIN, work.u)
    for i in range(0, n, LANES):
        store(work.u, i, load(work.u, i) / load(work.sums, i))


@routine
def subtract_column_sums(
    work: Any, lattice: Any, n: int, m: int, marked: int, sums: Pointer
) -> None:
    """``sums -= P' u``, which overwrites ``u``."""
    received = at(work.spare, 2 * padded(m))
    for i in range(0, n, LANES):
        store(work.u, i, load(work.u, i) * load(work.a, i) / load(work.sums, i))
    clear(received, m)
    to_columns(work, lattice, n, m, work.u, marked, received)
    for j in range(0, m, LANES):
        store(sums, j, load(sums, j) - load(received, j) * load(work.cost, j))


@routine
def entropies(work: Any, lattice: Any, n: int, m: int) -> None:
    """As ``backward._entropies``, from ``log2 K = offset_j - log2(sums_i) - scale * C_ij``."""
    entropy, right, offsets = work.phi, work.x, work.log_b
    for j in range(m):
        offsets[j] = work.psi[j] + work.x[j] - work.log_b[j]
    for j in range(0, m, LANES):
        store(work.cost, j, load(work.v, j))
        store(right, j, load(work.marginal, j) * load(offsets, j))
    row_costs(work, lattice, n, m, entropy)
    row_means(work, lattice, n, m, offsets)
    for i in range(0, n, LANES):
        store(work.u, i, load(work.u, i) - load(entropy, i))
        store(entropy, i, (load(work.u, i) - log2(load(work.sums, i))) * (1 / LOG2_E))
    subtract_column_sums(work, lattice, n, m, PLAIN, right)
    for axis in range(lattice[0].size):
        for i in range(0, n, LANES):
            store(work.u, i, filled(work.u, 1.0))
        subtract_column_sums(work, lattice, n, m, axis, right)
    for j in range(0, m, LANES):
        store(right, j, load(right, j) * (-1 / LOG2_E))
