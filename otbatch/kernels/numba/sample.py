"""One sample in a thread's cache: its kernel and its sweep.

Logarithms are in bits, ``scale = log2(e) / reg``, and both sides have unit mass. The plan is
``u K v``, with the kernel ``K = 2**(phi + psi - scale * C)``, the iterate ``v = 2**log_v``, and
``u = a / (K v)``.

``1.0 * number`` widens a float32 to float64. ``lattice`` is None unless the cost is a grid.
Numba compiles only the branch that it selects.
"""

import math
from typing import Any, NamedTuple

from ...algorithm.schedule import WIDEST_RATIO
from . import grid
from .blocks import LOG2_E, exponentiate, padded
from .jit import routine
from .scratch import Work
from .simd import (
    LANES,
    Pointer,
    absolute,
    at,
    exp2,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    store,
    total,
)
from .tiles import add_rows, row_dots

_CACHED = 4096  # kernel entries that are still in the first cache when they are read again


@routine
def scale_of(work: Work, reg: float) -> float:
    """``log2(e) / reg`` as the dtype rounds it, or NaN if it is too extreme for the dtype."""
    scale, bound = LOG2_E / reg, math.sqrt(work.limits.huge)
    work.row_factors[0] = scale  # which rounds it
    return 1.0 * work.row_factors[0] if 1 / bound < scale < bound else math.nan


@routine
def absorb(work: Work, lattice: Any, n: int, m: int, scale: float) -> bool:
    """Rebuild the kernel around ``work.scaling``. False if its integers are not exact."""
    width, eps = padded(m), work.limits.eps
    top, size = -math.inf, 0.0
    for j in range(m):
        top = work.scaling[j] if work.scaling[j] > top else top
    for j in range(m):
        scaling = work.scaling[j] - top
        size = size if -scaling < size else -scaling
        work.psi[j] = scaling + 1.5 * 2.0**52 - 1.5 * 2.0**52  # the nearest integer
        work.log_v[j] = scaling - work.psi[j]
    for j in range(m, width):
        work.psi[j], work.log_v[j] = -math.inf, 0
    shifts = filled(work.cost, size)
    if lattice is not None:
        grid.absorb(work, n, width)
    else:
        for i in range(0, n, LANES):
            cost, kernel = at(work.cost, i * width), at(work.kernel, i * width)
            phi = exponentiate(cost, kernel, width, scale, at(work.phi, i), work.psi, eps)
            shifts = maximum(absolute(phi), shifts)
    return largest(shifts) < work.limits.largest_shift


@routine
def through_rows(
    work: Work, n: int, width: int, values: Pointer, divide: bool, factors: Pointer, out: Pointer
) -> None:
    """``sums = K values``, ``factors = a / sums`` or else ``-a * sums``, and ``out += K' factors``.

    It reads the kernel from memory once. Several blocks of rows go together, since the steps of a
    single block each wait for the one before.
    """
    first = 0
    while first < n:
        last = first
        while last < n and (last == first or (last + LANES - first) * width <= _CACHED):
            sums, a = row_dots(at(work.kernel, last * width), width, values), load(work.a, last)
            store(work.sums, last, sums)
            store(factors, last, a / sums if divide else 0.0 - a * sums)
            last += LANES
        while first < last:
            add_rows(at(work.kernel, first * width), width, at(factors, first), out)
            first += LANES


@routine
def sweep(work: Work, lattice: Any, n: int, m: int, step: int, bound: float) -> tuple[float, bool]:
    """Both half-sweeps: at ``log_v``, or else ``step`` times the plain step on from the last sweep.

    Return the error, and whether a plain step from here keeps ``v`` within a factor ``bound`` of 1.
    """
    width, tiny = padded(m), work.limits.tiny
    for j in range(0, width, LANES):
        if step:
            ratio = load(work.ratio, j)
            v = load(work.v, j) * ratio
            ratio = minimum(maximum(ratio, 1 / WIDEST_RATIO), WIDEST_RATIO)
            for _ in range(1, step):
                v = v * ratio
        else:
            v = exp2(load(work.log_v, j))
        store(work.v, j, v)
        store(work.marginal, j, filled(work.log_v, 0.0))
    if lattice is not None:
        grid.scale_rows(work, lattice, n, m)
    else:
        through_rows(work, n, width, work.v, True, work.u, work.marginal)
    error = highest = filled(work.log_v, 0.0)
    lowest = filled(work.log_v, 1.0)
    for j in range(0, width, LANES):
        v, b = load(work.v, j), load(work.b, j)
        marginal = maximum(load(work.marginal, j) * v, tiny)
        ratio = maximum(b, tiny) / marginal
        store(work.marginal, j, marginal)
        store(work.ratio, j, ratio)
        error = error + absolute(marginal - b)
        highest, lowest = maximum(v * ratio, highest), minimum(v * ratio, lowest)
    farthest = largest(if_less(lowest * bound, 1.0, math.inf, highest))
    return total(error), farthest <= bound


@routine
def dual_value(work: Work, n: int, m: int, moved: bool) -> float:
    """The dual objective at the last sweep. If that had ``moved``, this updates ``log_v``."""
    value = filled(work.log_v, 0.0)
    for j in range(0, m, LANES):
        if moved:
            store(work.log_v, j, log2(load(work.v, j)))
        value = value + load(work.log_v, j) * load(work.b, j)
    for i in range(0, n, LANES):
        value = value - load(work.a, i) * log2(load(work.sums, i))
    return total(value)


class Gap(NamedTuple):
    """As ``algorithm.accuracy.Gap``, in bits."""

    duality: float
    relative: float
    rounding: float
    """The part of the loss's error that is due to rounded distances, which no sweep removes."""
    size: float
    """Of the loss, plus reg."""


@routine
def measure_gap(work: Work, n: int, m: int, value: float) -> Gap:
    """Price the last sweep's misplaced mass. ``value`` is what ``dual_value`` returned."""
    worth_a = worth_b = gap = variance = filled(work.log_v, 0.0)
    for i in range(0, n, LANES):
        worth_a = worth_a + load(work.a, i) * load(work.phi, i)
    for j in range(0, m, LANES):
        b = load(work.b, j)
        worth_b = worth_b + b * if_less(0.0, b, load(work.psi, j) - load(work.log_b, j), 0.0)
    mean = total(worth_b)
    size = abs(1.0 * total(worth_a) + mean + value) + LOG2_E
    for j in range(0, m, LANES):
        b = load(work.b, j)
        g = (load(work.psi, j) - mean) + (load(work.log_v, j) - load(work.log_b, j))
        g = if_less(0.0, b, g, 0.0)
        gap = gap + (load(work.marginal, j) - b) * g
        # A column pays about |g| + size, and the rounding of that misplaces a share of its mass.
        misplaced = b * (absolute(g) + size) * work.limits.cost_rounding
        variance = variance + (misplaced * g) * (misplaced * g)
    return Gap(1.0 * total(gap), abs(total(gap)) / size, math.sqrt(total(variance)) / size, size)
