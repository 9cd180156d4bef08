"""What all the kernels share: constants, and work on a block of eight rows."""

import functools
import math

import numpy as np

from ...core.precision import FLOAT32_DISTANCES
from .jit import routine, separate
from .simd import LANES, Pointer, Vector, exp2, filled, floor, fma, load, minimum, sqrt, store
from .tiles import cityblock_distances, row_peaks, squared_distances

LOG2_E = 1 / math.log(2)

KINDS = ("dense", "sqeuclidean", "euclidean", "cityblock", "grid")
DENSE, SQEUCLIDEAN, EUCLIDEAN, CITYBLOCK, GRID = range(len(KINDS))

AIR = 2**29  # pairs of points that a kernel visits between returns to Python: some 0.1 s

# The entries of `limits`, which say what the dtype can hold.
TINY, HUGE, EPS, DEPTH, LARGEST_SHIFT, COST_ROUNDING = range(6)


@functools.cache
def limits_of(dtype: np.dtype, kind: int) -> np.ndarray:
    """The least normal number, the largest, the rounding, minus the least exponent, the largest
    power of two that a kernel of this kind may absorb, and the relative error of its costs."""
    info = np.finfo(dtype)
    if dtype == np.float64:
        largest_shift = 2.0**32  # potentials leave in this dtype, and need their fraction too
    elif kind == DENSE:
        largest_shift = 0.25 / float(info.eps)  # sums of such integers are exact
    else:
        largest_shift = FLOAT32_DISTANCES * LOG2_E
    cost_rounding = 0 if kind == DENSE else info.eps / 2
    return np.array(
        [info.tiny, info.max, info.eps, -info.minexp, largest_shift, cost_rounding], dtype
    )


@routine
def padded(size: int) -> int:
    return (size + LANES - 1) & -LANES


@routine
def clear(memory: Pointer, size: int) -> None:
    """Zero the whole vectors that cover ``size`` numbers."""
    for j in range(0, size, LANES):
        store(memory, j, filled(memory, 0.0))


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
