"""What all the kernels share: constants, and work on a block of eight rows."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...algorithm.schedule import DRIFT
from ...core.precision import FLOAT32_DISTANCES, LEAST_FLOAT32_SPREAD
from .internals.annotations import Real
from .jit import routine, separate
from .simd import (
    LANES,
    Pointer,
    Vector,
    at,
    filled,
    floor,
    load,
    minimum,
    sqrt,
    store,
    total,
)
from .tiles import cityblock_distances, exponentiate_row, row_peaks, squared_distances

LOG2_E = 1 / math.log(2)

KINDS = ("dense", "sqeuclidean", "euclidean", "cityblock", "cosine", "grid")
DENSE, SQEUCLIDEAN, EUCLIDEAN, CITYBLOCK, COSINE, GRID = range(len(KINDS))
PRODUCT = len(KINDS)  # of points whose inner products are wanted. It is no cost.

OUTPUTS = ("linear", "regularized", "potentials", "plan", "log_plan", "apply", "apply_transposed")
LINEAR, REGULARIZED, POTENTIALS, PLAN, LOG_PLAN, APPLY, APPLY_TRANSPOSED = range(len(OUTPUTS))


class DtypeLimits(NamedTuple):
    """What a dtype can hold. The numbers have that dtype, so that they do not widen a vector."""

    tiny: Real
    """The least normal number."""
    huge: Real
    root_of_tiny: Real
    root_of_huge: Real
    eps: Real
    depth: Real
    """``-log2(tiny)``."""
    widest_scaling: Real
    """How far a scaling may drift from 1 before the kernel is rebuilt."""
    largest_shift: Real
    """The largest power of two that a kernel may absorb."""
    cost_rounding: Real
    """The relative error of the costs."""
    least_spread: Real
    """The least range of the costs, over reg, that is worth solving in this dtype."""


@functools.cache
def limits_of(dtype: np.dtype, kind: int) -> DtypeLimits:
    info = np.finfo(dtype)
    if dtype == np.float64:
        largest_shift = 2.0**32  # potentials leave in this dtype, and need their fraction too
    elif kind == DENSE:
        largest_shift = 0.25 / float(info.eps)  # sums of such integers are exact
    else:
        largest_shift = FLOAT32_DISTANCES * LOG2_E
    return DtypeLimits(
        tiny=info.tiny,
        huge=info.max,
        root_of_tiny=np.sqrt(info.tiny),
        root_of_huge=np.sqrt(info.max),
        eps=info.eps,
        depth=dtype.type(-info.minexp),
        widest_scaling=dtype.type(2 ** (DRIFT * -info.minexp)),
        largest_shift=dtype.type(largest_shift),
        cost_rounding=dtype.type(0 if kind == DENSE else info.eps / 2),
        least_spread=dtype.type(LEAST_FLOAT32_SPREAD if dtype == np.float32 else 0),
    )


@routine
def padded(size: int) -> int:
    return (size + LANES - 1) & -LANES


@routine
def clear(memory: Pointer, size: int) -> None:
    """Zero the whole vectors that cover ``size`` numbers."""
    for j in range(0, size, LANES):
        store(memory, j, filled(memory, 0.0))


@routine
def fill(memory: Pointer, size: int, number: float) -> None:
    """Set exactly ``size`` numbers."""
    whole = size & -LANES
    for j in range(0, whole, LANES):
        store(memory, j, filled(memory, number))
    for j in range(whole, size):
        memory[j] = number


@routine
def sum_of(memory: Pointer, size: int) -> float:
    """The sum of the whole vectors that cover ``size`` numbers."""
    sums = filled(memory, 0.0)
    for j in range(0, size, LANES):
        sums = sums + load(memory, j)
    return total(sums)


@routine
def least_of(memory: Pointer, size: int) -> float:
    """The least of exactly ``size`` numbers."""
    least = math.inf
    for k in range(size):
        least = min(least, memory[k])
    return least


@routine
def multiply(memory: Pointer, size: int, factor: float) -> None:
    """Scale the whole vectors that cover ``size`` numbers."""
    for j in range(0, size, LANES):
        store(memory, j, load(memory, j) * factor)


@routine
def normalise(memory: Pointer, size: int) -> None:
    """Scale the whole vectors that cover ``size`` numbers to a sum of 1."""
    multiply(memory, size, 1 / sum_of(memory, size))


@separate
def distances(
    kind: int, x: Pointer, y: Pointer, stride: int, d: int, block: Pointer, width: int
) -> None:
    """Fill a block with the costs from points ``x`` (d, 8) to points ``y`` (d, stride).

    If ``width`` is an odd number of vectors, one more is read after each row of ``y``.
    """
    if kind == CITYBLOCK:
        cityblock_distances(x, y, stride, d, block, width)
    else:
        squared_distances(x, y, stride, d, block, width)
    if kind == EUCLIDEAN:
        for j in range(0, LANES * width, LANES):
            store(block, j, sqrt(load(block, j)))


@routine
def choose_shifts(cost: Pointer, width: int, scale: float, psi: Pointer, eps: float) -> Vector:
    """The integers ``phi`` with which each row of the kernel peaks near 1.

    A row that is too far off for an exact one becomes zero.
    """
    return minimum(floor(0.0 - row_peaks(cost, width, filled(cost, -scale), psi)), 8 / eps)


@separate
def exponentiate(
    cost: Pointer, kernel: Pointer, width: int, scale: float, phi: Pointer, psi: Pointer
) -> None:
    """``kernel = 2**(phi + psi - scale * cost)``. An undefined cost gives NaN.

    ``phi`` and ``psi`` are integers, so their sum is exact and the exponent rounds only once, after
    the cancellation.
    """
    factor = filled(cost, -scale)
    for i in range(LANES):
        start, shift = i * width, filled(cost, phi[i])
        exponentiate_row(at(cost, start), width, factor, shift, psi, at(kernel, start))
