"""One program works on one sample. It keeps the columns' vectors, and visits the rows in tiles.

A tile of the cost is (groups, rows, lanes), with column ``group * lanes + lane``. In that shape
Triton gives each row to a single warp, so that a sum along a row needs no shared memory.

Logarithms are in bits, and a *scale* is ``log2(e) / reg``. The iterate is the columns' *scaling*,
``g * scale + log2(b)``, in float64. Each iteration splits it into an integer ``psi`` and a factor
``v`` near 1, and finds the integer ``phi`` that brings each row's largest term near 1. The kernel
is then ``2 ** (phi + psi - scale * C)``. Its exponent is one fused multiply-add, so it is rounded
only after the large terms have cancelled.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants as c


class Sample(NamedTuple):
    """A problem, with weights of unit mass. A mass is NaN if one of its weights is invalid."""

    cost_pointer: tl.tensor
    a_pointer: tl.tensor
    n: tl.tensor
    m: tl.tensor
    mass: tl.tensor
    mass_b: tl.tensor
    given_b: tl.tensor
    b: tl.tensor
    log_b: tl.tensor
    reg: tl.tensor
    final: tl.tensor
    """The scale of ``reg``."""
    softness_a: tl.tensor
    """``1 / rho``, as is ``softness_b``."""
    softness_b: tl.tensor
    tile_rows: tl.tensor
    """The indices (rows,) of the first tile."""
    tile_columns: tl.tensor
    """The indices (groups, 1, lanes) of every tile."""


class Options(NamedTuple):
    """What all the samples of a launch share. ``algorithm.schedule`` explains the first six."""

    budget: tl.tensor
    patience: tl.tensor
    trial_patience: tl.tensor
    tol: tl.tensor
    trial_tol: tl.tensor
    loss_tol: tl.tensor
    largest_shift: tl.tensor
    """A sample whose ``phi`` or ``psi`` reaches this is declined."""
    cost_rounding: tl.tensor
    """The relative error of the costs."""
    symmetric: tl.tensor
    """Whether the samples are self terms."""


class Columns(NamedTuple):
    """An iterate at one scale, in the shape of a tile. ``v`` is 0 on the columns without mass."""

    psi: tl.tensor
    v: tl.tensor
    scale: tl.tensor


class Rows(NamedTuple):
    """A tile of rows, at an iterate."""

    indices: tl.tensor
    a: tl.tensor
    cost: tl.tensor
    exponent: tl.tensor
    kernel: tl.tensor
    phi: tl.tensor
    sums: tl.tensor
    """Of ``kernel * v``; 1 on the rows without mass."""


class Point(NamedTuple):
    """What an iteration finds at an iterate."""

    marginal: tl.tensor
    """The plan's column sums, at unit mass."""
    target: tl.tensor
    """What they are to be."""
    step: tl.tensor
    """The plain one."""
    error: tl.tensor
    noise: tl.tensor
    """The rounding in ``error``, if it may be more than the usual."""
    value: tl.tensor
    """It rises with the dual objective, which a plain step never lowers."""
    loss: tl.tensor
    """The mean of ``f + g`` under the plan."""
    level: tl.tensor
    """If unbalanced, the logarithm of the rows' mass before it was brought to 1."""
    exact: tl.tensor
    """Whether float32 could hold the exponents. If not, the rest means nothing."""


class Outcome(NamedTuple):
    """How a sample's iteration ended."""

    declined: tl.tensor
    scaling: tl.tensor
    error: tl.tensor
    iterations: tl.tensor
    converged: tl.tensor
    duality_gap: tl.tensor


@triton.jit
def _unit_weights(given: tl.tensor, mass: tl.tensor) -> tl.tensor:
    unit = (given.to(tl.float64) * (1 / mass)).to(tl.float32)
    return tl.where(given > 0, tl.maximum(unit, c.LIGHTEST), 0.0)


@triton.jit
def _checked(weights: tl.tensor) -> tl.tensor:
    return tl.where(weights >= 0, weights, float("nan")).to(tl.float64)


@triton.jit
def load_sample(
    cost_pointer: tl.tensor,
    a_pointer: tl.tensor,
    b_pointer: tl.tensor,
    reg_pointer: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    softness_a: tl.tensor,
    softness_b: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> Sample:
    """From the pointers to one sample's inputs."""
    tile_rows = tl.arange(0, ROWS)
    tile_columns = tl.arange(0, GROUPS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]

    masses = tl.zeros((ROWS,), tl.float64)
    start = n * 0
    while start < n:
        rows = start + tile_rows
        masses += _checked(tl.load(a_pointer + rows, rows < n, 0.0))
        start += ROWS

    columns = tl.arange(0, GROUPS * LANES)
    weights = tl.load(b_pointer + columns, columns < m, 0.0)
    mass_b = tl.sum(_checked(weights))
    b = _unit_weights(weights, mass_b)
    reg = tl.load(reg_pointer)
    return Sample(
        cost_pointer=cost_pointer,
        a_pointer=a_pointer,
        n=n,
        m=m,
        mass=tl.sum(masses),
        mass_b=mass_b,
        given_b=weights,
        b=b,
        log_b=tl.log2(tl.maximum(b, c.TINY)),
        reg=reg,
        final=(1 / reg * c.LOG2_E).to(tl.float32),
        softness_a=tl.full((), softness_a, tl.float32),
        softness_b=tl.full((), softness_b, tl.float32),
        tile_rows=tile_rows,
        tile_columns=tile_columns,
    )


@triton.jit
def scale_fits(sample: Sample) -> tl.tensor:
    """Whether float32 holds the final scale, with room for its products."""
    return (sample.final < c.LARGEST_SCALE) & (sample.final * c.LARGEST_SCALE > 1)


@triton.jit
def _dealt_afresh(vector: tl.tensor) -> tl.tensor:
    """The same vector, which Triton may deal out to the threads in another way.

    Beside a tile, every warp holds all of a vector. Without this copy through shared memory, that
    layout spreads to all the vectors of the iteration, and they no longer fit the registers.
    """
    return tl.gather(vector, tl.arange(0, vector.shape[0]), 0)


@triton.jit
def across_tile(sample: Sample, vector: tl.tensor) -> tl.tensor:
    """One of the columns' vectors, in the shape that broadcasts against a tile."""
    return tl.reshape(_dealt_afresh(vector), sample.tile_columns.shape)


@triton.jit
def zero_tile(sample: Sample) -> tl.tensor:
    return tl.zeros((sample.tile_columns + sample.tile_rows[None, :, None]).shape, tl.float32)


@triton.jit
def row_sums(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0), 1)


@triton.jit
def row_peaks(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 0), 1)


@triton.jit
def column_sums(sample: Sample, tile: tl.tensor) -> tl.tensor:
    return _dealt_afresh(tl.reshape(tl.sum(tile, 1), sample.b.shape))


@triton.jit
def column_peaks(sample: Sample, tile: tl.tensor) -> tl.tensor:
    return _dealt_afresh(tl.reshape(tl.max(tile, 1), sample.b.shape))


@triton.jit
def tile_offsets(sample: Sample, rows: tl.tensor) -> tl.tensor:
    """The places of these rows' entries in a matrix (n, m)."""
    offsets = (rows * sample.m)[None, :, None] + sample.tile_columns
    # Triton deals out threads to the axes in the order of this hint, and would otherwise break the
    # tie between groups and rows differently in each release. Only the last axis is vectorised.
    return tl.max_contiguous(offsets, [1, 2, offsets.shape[2]])


@triton.jit
def load_costs(sample: Sample, start: tl.tensor, live_columns: tl.tensor) -> tuple:
    """The weights of the rows from ``start`` on, and their costs: +inf where a bin has no mass."""
    rows = start + sample.tile_rows
    inside = rows < sample.n
    given = tl.load(sample.a_pointer + rows, inside, 0.0)
    cost = tl.load(
        sample.cost_pointer + tile_offsets(sample, rows),
        inside[None, :, None] & live_columns,
        c.INF,
    )
    return _unit_weights(given, sample.mass), tl.where((given > 0)[None, :, None], cost, c.INF)


@triton.jit
def centred(sample: Sample, scaling: tl.tensor) -> tl.tensor:
    """The scaling with the same plan whose largest entry is 0. It is 0 where there is no mass."""
    live = sample.b > 0
    return tl.where(live, scaling - tl.max(tl.where(live, scaling, -c.INF)), 0.0)


@triton.jit
def split(sample: Sample, scaling: tl.tensor) -> tuple:
    """``psi``, the fraction that is left, and ``v``."""
    psi = tl.floor(scaling + 0.5)
    fraction = (scaling - psi).to(tl.float32)
    return psi.to(tl.float32), fraction, tl.where(sample.b > 0, tl.exp2(fraction), 0.0)


@triton.jit
def load_rows(sample: Sample, start: tl.tensor, columns: Columns) -> Rows:
    a, cost = load_costs(sample, start, columns.v > 0)
    peaks = row_peaks(columns.psi - columns.scale * cost)
    phi = tl.where(a > 0, tl.floor(-peaks), 0.0)
    slope = tl.full(cost.shape, -columns.scale, tl.float32)
    exponent = tl.fma(cost, slope, phi[None, :, None] + columns.psi)
    kernel = tl.exp2(exponent)
    sums = tl.where(a > 0, row_sums(kernel * columns.v), 1.0)
    return Rows(start + sample.tile_rows, a, cost, exponent, kernel, phi, sums)


@triton.jit
def row_potentials(rows: Rows) -> tl.tensor:
    """``f * scale``, in float64."""
    return rows.phi.to(tl.float64) - tl.log2(rows.sums)


@triton.jit
def mean_costs(rows: Rows, columns: Columns) -> tl.tensor:
    """Of each row, under the plan."""
    paid = tl.where(rows.cost < c.INF, rows.kernel * columns.v * rows.cost, 0.0)
    return row_sums(paid) / rows.sums


@triton.jit
def less_mean(weights: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """A float64 vector less its mean under the weights, in float32. It is 0 where they are."""
    wide = weights.to(tl.float64)
    return tl.where(wide > 0, vector - tl.sum(wide * vector) / tl.sum(wide), 0.0).to(tl.float32)


@triton.jit
def are_exact(largest_phi: tl.tensor, psi: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Whether the integers are small enough for float32."""
    return (tl.max(largest_phi) < limit) & (tl.max(tl.where(tl.abs(psi) < limit, 0, 1)) == 0)
