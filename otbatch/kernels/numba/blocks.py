"""What all the kernels share: constants, and work on a block of eight rows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...core.precision import FLOAT32_DISTANCES
from .jit import routine, separate
from .simd import LANES, Pointer, Vector, exp2, filled, floor, fma, load, minimum, sqrt, store
from .tiles import cityblock_distances, row_peaks, squared_distances

LOG2_E = 1 / math.log(2)

KINDS = ("dense", "sqeuclidean", "euclidean", "cityblock", "grid")
DENSE, SQEUCLIDEAN, EUCLIDEAN, CITYBLOCK, GRID = range(len(KINDS))


class Limits(NamedTuple):
    """What a dtype can hold. The numbers have that dtype, so that they do not widen a vector."""

    tiny: Any
    """The least normal number."""
    huge: Any
    eps: Any
    depth: Any
    """``-log2(tiny)``."""
    largest_shift: Any
    """The largest power of two that a kernel may absorb."""
    cost_rounding: Any
    """The relative error of the costs."""


@functools.cache
def limits_of(dtype: np.dtype, kind: int) -> Limits:
    info = np.finfo(dtype)
    if dtype == np.float64:
        largest_shift = 2.0**32  # potentials leave in this dtype, and need their fraction too
    elif kind == DENSE:
        largest_shift = 0.25 / float(info.eps)  # sums of such integers are exact
    else:
        largest_shift = FLOAT32_DISTANCES * LOG2_E
    return Limits(
        tiny=info.tiny,
        huge=info.max,
        eps=info.eps,
        depth=dtype.type(-info.minexp),
        largest_shift=dtype.type(largest_shift),
        cost_rounding=dtype.type(0 if kind == DENSE else info.eps / 2),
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
def zero(memory: Pointer, size: int) -> None:
    """Zero exactly ``size`` numbers."""
    whole = size & -LANES
    clear(memory, whole)
    for j in range(whole, size):
        memory[j] = 0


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


@separate
def exponentiate(
    cost: Pointer, kernel: Pointer, width: int, scale: float, phi: Pointer, psi: Pointer, eps: float
) -> Vector:
    """``kernel = 2**(phi + psi - scale * cost)``, choosing ``phi`` so that each row peaks near 1.

    ``phi`` and ``psi`` are integers, so their sum is exact and the exponent rounds only once, after
    the cancellation. A row too far off for that becomes zero.
    """
    slope = filled(cost, -scale)
    shifts = minimum(floor(0.0 - row_peaks(cost, width, slope, psi)), 8 / eps)
    store(phi, 0, shifts)
    for i in range(LANES):
        shift, row = phi[i], i * width
        for j in range(0, width, LANES):
            store(kernel, row + j, exp2(fma(load(cost, row + j), slope, load(psi, j) + shift)))
    return shifts
