"""Eight tiny samples at once, one in each lane of a vector.

A sweep of one such sample is a short chain of dependent steps, and its plan is often near a
permutation. So this takes Newton's steps, with a ridge in proportion to the error, which need no
guard (Doikov, 2023). It tries only samples whose kernel needs no absorbing, and keeps only those
that converge. ``forward`` solves the others afresh.

Here a "matrix" or "vector" has a ``simd`` vector for each of its entries.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...algorithm.schedule import NOISE
from .blocks import LOG2_E
from .jit import routine
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    at,
    exp2,
    filled,
    fma,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    store,
)

LARGEST_SIDE = LANES
WIDEST_RANGE = 64.0  # of scale * C. With `LIGHTEST`, it keeps every product within float32's range.
LIGHTEST = 2.0**-20
MOST_SWEEPS = 32  # most samples need under 12

_PLAIN_SWEEPS = 3  # at the start: they cost a fifth of one of Newton's steps
_RIDGE = 0.25  # times the error
_LONGEST_STEP = 4.0  # bits
_MARGIN = 8.0  # Newton's steps aim this far below tol, so that the losses are accurate too
_SMALLEST_SCALING = 2.0**-50

_ROW = LANES * LANES  # numbers in a vector, or in a row of a matrix
_MATRIX = LANES * _ROW


class Group(NamedTuple):
    """Eight samples. Their weights have unit mass, and are zero on the padding."""

    n: int
    m: int
    cost: Pointer
    a: Pointer
    b: Pointer
    kernel: Pointer
    """``2**(shift - scale * C)``."""
    hessian: Pointer
    shares: Pointer
    """Of one row of the plan."""
    sums: Pointer
    v: Pointer
    marginal: Pointer
    step: Pointer
    # A number in each lane
    scale: Pointer
    shift: Pointer
    error: Pointer
    sweeps: Pointer
    linear: Pointer


SAMPLE_VECTORS = LANES + 2  # from `Group.cost` to the end of `Group.b`, in rows
_SIZE = 3 * _MATRIX + 8 * _ROW


def allocate(dtype: np.dtype) -> Any:
    return np.zeros(_SIZE, dtype)


@routine
def group_in(memory: Pointer, n: int, m: int) -> Group:
    kernel = at(memory, SAMPLE_VECTORS * _ROW)
    vectors = at(kernel, 2 * _MATRIX)
    numbers = at(vectors, 5 * _ROW)
    return Group(
        n=n,
        m=m,
        cost=memory,
        a=at(memory, _MATRIX),
        b=at(memory, _MATRIX + _ROW),
        kernel=kernel,
        hessian=at(kernel, _MATRIX),
        shares=vectors,
        sums=at(vectors, _ROW),
        v=at(vectors, 2 * _ROW),
        marginal=at(vectors, 3 * _ROW),
        step=at(vectors, 4 * _ROW),
        scale=numbers,
        shift=at(numbers, LANES),
        error=at(numbers, 2 * LANES),
        sweeps=at(numbers, 3 * LANES),
        linear=at(numbers, 4 * LANES),
    )


@routine
def _sweep(group: Group) -> Vector:
    """Set ``sums`` and ``marginal`` from ``v``, and return the error."""
    end, error = group.m * LANES, filled(group.v, 0.0)
    for i in range(group.n):
        row, sums = at(group.kernel, i * _ROW), filled(group.v, 0.0)
        for j in range(0, end, LANES):
            sums = sums + load(row, j) * load(group.v, j)
        store(group.sums, i * LANES, sums)
        store(group.shares, i * LANES, load(group.a, i * LANES) / sums)
    for j in range(0, end, LANES):
        received = filled(group.v, 0.0)
        for i in range(group.n):
            received = received + load(group.kernel, i * _ROW + j) * load(group.shares, i * LANES)
        store(group.marginal, j, received * load(group.v, j))
        error = error + absolute(load(group.marginal, j) - load(group.b, j))
    return error


@routine
def _plain_step(group: Group) -> None:
    for j in range(0, group.m * LANES, LANES):
        b = load(group.b, j)
        store(group.v, j, if_less(0.0, b, load(group.v, j) * (b / load(group.marginal, j)), 0.0))


@routine
def _build_hessian(group: Group, ridge: Vector) -> None:
    """Its lower triangle: ``diag(marginal) (1 + ridge) - P' shares``, and 1 for the padding."""
    for j in range(group.m):
        row, marginal = at(group.hessian, j * _ROW), load(group.marginal, j * LANES)
        for k in range(0, j * LANES, LANES):
            store(row, k, filled(row, 0.0))
        store(row, j * LANES, if_less(0.0, marginal, marginal + marginal * ridge, 1.0))
    for i in range(group.n):
        inverse, a = 1 / load(group.sums, i * LANES), load(group.a, i * LANES)
        for j in range(group.m):
            share = load(group.kernel, i * _ROW + j * LANES) * load(group.v, j * LANES) * inverse
            store(group.shares, j * LANES, share)
            row, mass = at(group.hessian, j * _ROW), a * share
            for k in range(0, (j + 1) * LANES, LANES):
                store(row, k, load(row, k) - mass * load(group.shares, k))


@routine
def _solve_hessian(group: Group) -> None:
    """Overwrite ``step`` with the solution, by Gaussian elimination from the last column on."""
    for j in range(group.m - 1, -1, -1):
        pivots = at(group.hessian, j * _ROW)
        inverse = 1 / load(pivots, j * LANES)
        store(group.step, j * LANES, load(group.step, j * LANES) * inverse)
        for k in range(j - 1, -1, -1):
            row, entry = at(group.hessian, k * _ROW), load(pivots, k * LANES)
            store(
                group.step,
                k * LANES,
                load(group.step, k * LANES) - entry * load(group.step, j * LANES),
            )
            factor = entry * inverse
            for place in range(0, (k + 1) * LANES, LANES):
                store(row, place, load(row, place) - factor * load(pivots, place))
            store(pivots, k * LANES, factor)
    for j in range(group.m):
        step = load(group.step, j * LANES)
        for k in range(0, j * LANES, LANES):
            step = step - load(group.hessian, j * _ROW + k) * load(group.step, k)
        store(group.step, j * LANES, step)


@routine
def _newton_step(group: Group, error: Vector, aim: float) -> None:
    """Move the lanes whose error is above ``aim``."""
    _build_hessian(group, error * _RIDGE)
    for j in range(0, group.m * LANES, LANES):
        store(group.step, j, load(group.b, j) - load(group.marginal, j))
    _solve_hessian(group)
    for j in range(0, group.m * LANES, LANES):
        bits = minimum(maximum(load(group.step, j) * LOG2_E, -_LONGEST_STEP), _LONGEST_STEP)
        v = load(group.v, j)
        store(group.v, j, if_less(aim, error, v * exp2(bits), v))


@routine
def _finish(group: Group, error: Vector, loss_tol: float) -> None:
    """Set ``linear``, turn ``sums`` into f and ``v`` into g, in bits, and set ``error``.

    That is NaN in a lane whose losses are not accurate, or whose scalings may have underflowed.
    """
    linear = worth = gap = filled(group.v, 0.0)
    for i in range(group.n):
        costs = filled(group.v, 0.0)
        for j in range(0, group.m * LANES, LANES):
            entry = load(group.kernel, i * _ROW + j) * load(group.v, j)
            costs = costs + entry * load(group.cost, i * _ROW + j)
        a, sums = load(group.a, i * LANES), load(group.sums, i * LANES)
        linear = linear + a * (costs / sums)
        store(group.sums, i * LANES, 0.0 - log2(sums))
        worth = worth + a * load(group.sums, i * LANES)
    for j in range(0, group.m * LANES, LANES):
        b, v = load(group.b, j), load(group.v, j)
        error = if_less(v, if_less(0.0, b, _SMALLEST_SCALING, 0.0), math.nan, error)
        g = if_less(0.0, b, log2(v / b), 0.0)
        store(group.v, j, g)
        worth = worth + b * g
        gap = gap + (load(group.marginal, j) - b) * (g - load(group.v, 0))
    size = absolute(worth + load(group.shift, 0)) + LOG2_E
    store(group.error, 0, if_less(absolute(gap), size * loss_tol, error, math.nan))
    store(group.linear, 0, linear)


@routine
def solve_group(group: Group, tol: float, loss_tol: float, eps: float) -> None:
    """No lane depends on another: one that has reached its aim waits unchanged."""
    slope, shift = 0.0 - load(group.scale, 0), load(group.shift, 0)
    for i in range(0, group.n * _ROW, _ROW):
        for j in range(i, i + group.m * LANES, LANES):
            store(group.kernel, j, exp2(fma(load(group.cost, j), slope, shift)))
    for j in range(0, group.m * LANES, LANES):
        store(group.v, j, load(group.b, j))

    aim, sweeps = max(tol / _MARGIN, NOISE * eps), filled(group.v, _PLAIN_SWEEPS + 2)
    error = _sweep(group)
    for count in range(1, MOST_SWEEPS):
        running = if_less(aim, error, 1.0, 0.0)
        is_last = count > _PLAIN_SWEEPS and (largest(running) == 0 or count == MOST_SWEEPS - 1)
        if count <= _PLAIN_SWEEPS or is_last:  # the last one settles the light columns
            _plain_step(group)
        else:
            _newton_step(group, error, aim)
            sweeps = sweeps + running
        error = _sweep(group)
        if is_last:
            break
    store(group.sweeps, 0, sweeps)
    _finish(group, error, loss_tol)
