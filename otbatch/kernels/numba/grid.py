"""A sample on a grid, whose kernel is applied one axis at a time and never stored.

Here ``K = 2**(psi - scale * C)``: it is exact in float64 up to the ratio ``Limits.span``, with no
annealing. A ``lattice`` is a ``Lattice`` as a plain tuple. Every axis is padded to whole vectors.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.precision import LIMITS
from .blocks import LOG2_E, clear, padded
from .jit import routine
from .scratch import System, Work
from .simd import LANES, Pointer, at, exp2, filled, load, log2, pointer, store
from .tiles import add_rows

PLAIN = -1  # in place of an axis: the kernel itself, not times that axis's part of the cost

_SPAN = LIMITS[torch.float64].span * LOG2_E
_LIFT = 400.0  # added to psi, so that the lightest and farthest column is a normal number


class Lattice(NamedTuple):
    sizes: Any
    spacing: Any
    places: Any
    """Of each cell, in a padded image."""
    scratch: Any
    """Two padded images, and then for each axis its kernel and that times its scaled cost."""


def make_lattices(shape: Sequence[int], spacing: Sequence[float], threads: int) -> list[Lattice]:
    sizes = [padded.py_func(size) for size in shape]
    places = np.arange(math.prod(sizes)).reshape(sizes)[tuple(map(slice, shape))].flatten()
    room = 2 * math.prod(sizes) + 2 * sum(size**2 for size in sizes)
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
        weighted = at(factor, size * size)
        for i in range(size):
            for j in range(size):
                weighted[i * size + j] = step * (i - j) * (i - j)
        for j in range(0, size * size, LANES):
            store(factor, j, exp2(0.0 - load(weighted, j)))
            store(weighted, j, load(weighted, j) * load(factor, j))
        factor = at(weighted, size * size)
    return diameter / scale, diameter <= _SPAN


@routine
def absorb(work: Work, n: int, width: int) -> None:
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
    work: Work, lattice: Any, n: int, m: int, values: Pointer, marked: int, sums: Pointer
) -> None:
    """``sums += K values``."""
    sizes, _, places, scratch = lattice
    image = pointer(scratch)
    clear(image, _cells(sizes))
    for j in range(m):
        image[places[work.columns[j]]] = values[j] * work.kernel[j]
    image = _multiply(lattice, marked)
    for i in range(n):
        sums[i] += image[places[work.rows[i]]]


@routine
def to_columns(
    work: Work, lattice: Any, n: int, m: int, values: Pointer, marked: int, sums: Pointer
) -> None:
    """``sums += K' values``."""
    sizes, _, places, scratch = lattice
    image = pointer(scratch)
    clear(image, _cells(sizes))
    for i in range(n):
        image[places[work.rows[i]]] = values[i]
    image = _multiply(lattice, marked)
    for j in range(m):
        sums[j] += image[places[work.columns[j]]] * work.kernel[j]


@routine
def scale_rows(work: Work, lattice: Any, n: int, m: int) -> None:
    """Find ``sums`` and ``u`` from ``v``, and add ``K' u`` to ``marginal``."""
    for i in range(padded(n)):
        work.sums[i] = i >= n
    to_rows(work, lattice, n, m, work.v, PLAIN, work.sums)
    for i in range(0, n, LANES):
        store(work.u, i, load(work.a, i) / load(work.sums, i))
    to_columns(work, lattice, n, m, work.u, PLAIN, work.marginal)


@routine
def row_costs(work: Work, lattice: Any, n: int, m: int, costs: Pointer) -> None:
    """The mean of ``scale * C`` over each row of the plan."""
    clear(costs, n)
    for axis in range(Lattice(*lattice).sizes.size):
        to_rows(work, lattice, n, m, work.v, axis, costs)
    for i in range(0, n, LANES):
        store(costs, i, load(costs, i) / load(work.sums, i))


@routine
def row_means(
    work: Work, system: System, lattice: Any, n: int, m: int, values: Pointer, means: Pointer
) -> None:
    """The mean of ``values`` over each row of the plan."""
    for j in range(0, m, LANES):
        store(system.column_factors, j, load(values, j) * load(work.v, j))
    clear(means, n)
    to_rows(work, lattice, n, m, system.column_factors, PLAIN, means)
    for i in range(0, n, LANES):
        store(means, i, load(means, i) / load(work.sums, i))


@routine
def subtract_column_sums(
    work: Work, system: System, lattice: Any, n: int, m: int, marked: int, sums: Pointer
) -> None:
    """``sums -= P' work.row_factors``, which overwrites those factors."""
    factors, received = work.row_factors, system.products
    for i in range(0, n, LANES):
        store(factors, i, load(factors, i) * load(work.u, i))
    clear(received, m)
    to_columns(work, lattice, n, m, factors, marked, received)
    for j in range(0, m, LANES):
        store(sums, j, load(sums, j) - load(received, j) * load(work.v, j))


@routine
def pose_linear(work: Work, system: System, lattice: Any, n: int, m: int) -> None:
    """As ``adjoint.pose_linear``, from ``log2 K = offset_j - log2(sums_i) - scale * C_ij``."""
    right, offsets, factors = system.residual, system.log_offsets, work.row_factors
    for j in range(padded(m)):
        offsets[j] = work.psi[j] + work.log_v[j] - work.log_b[j] if j < m else 0.0
    for j in range(0, m, LANES):
        store(right, j, load(work.marginal, j) * load(offsets, j))
    mean_costs = system.row_unknowns  # which are not known yet
    row_costs(work, lattice, n, m, mean_costs)
    row_means(work, system, lattice, n, m, offsets, factors)
    for i in range(0, n, LANES):
        store(factors, i, load(factors, i) - load(mean_costs, i))
        store(system.mean_logs, i, (load(factors, i) - log2(load(work.sums, i))) * (1 / LOG2_E))
    subtract_column_sums(work, system, lattice, n, m, PLAIN, right)
    for axis in range(Lattice(*lattice).sizes.size):
        for i in range(0, n, LANES):
            store(factors, i, filled(factors, 1.0))
        subtract_column_sums(work, system, lattice, n, m, axis, right)
    for j in range(0, m, LANES):
        store(right, j, load(right, j) * (-1 / LOG2_E))
