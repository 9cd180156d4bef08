"""One program works on one sample. It keeps the columns' vectors, and visits the rows in tiles.

A tile of the cost is (groups, rows, lanes), with column ``group * lanes + lane``. In that shape
Triton gives each row to a single warp, so that a sum along a row needs no shared memory.

Logarithms are in bits, and a *scale* is ``log2(e) / reg``. The iterate is the columns' *scaling*,
``g * scale + log2(b)``, in float64. Each iteration splits it into an integer ``psi`` and a factor
``v`` near 1, and finds the integer ``phi`` that brings each row's largest term near 1. The kernel
is then ``2 ** (phi + psi - scale * C)``. Its exponent is one fused multiply-add, so it is rounded
only after the large terms have cancelled. It is never stored: each iteration computes it again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants as c


class ProgramSample(NamedTuple):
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
    final_scale: tl.tensor
    """The scale of ``reg``."""
    tile_rows: tl.tensor
    """The indices (rows,) of the first tile."""
    tile_columns: tl.tensor
    """The indices (groups, 1, lanes) of every tile."""


class TileColumns(NamedTuple):
    """An iterate at one scale, in the shape of a tile. ``v`` is 0 on the columns without mass."""

    psi: tl.tensor
    v: tl.tensor
    scale: tl.tensor


class TileRows(NamedTuple):
    """A tile of rows, at an iterate."""

    indices: tl.tensor
    a: tl.tensor
    cost: tl.tensor
    exponent: tl.tensor
    kernel: tl.tensor
    phi: tl.tensor
    sums: tl.tensor
    """Of ``kernel * v``; 1 on the rows without mass."""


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
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> ProgramSample:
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
    return ProgramSample(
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
        final_scale=(1 / reg * c.LOG2_E).to(tl.float32),
        tile_rows=tile_rows,
        tile_columns=tile_columns,
    )


@triton.jit
def scale_fits(sample: ProgramSample) -> tl.tensor:
    """Whether float32 holds the final scale, with room for its products."""
    return (sample.final_scale < c.LARGEST_SCALE) & (sample.final_scale * c.LARGEST_SCALE > 1)


@triton.jit
def _redistributed(vector: tl.tensor) -> tl.tensor:
    """The same vector, which Triton may distribute over the threads in another way.

    Beside a tile, every warp holds all of a vector. Without this copy through shared memory, that
    layout spreads to all the vectors of the iteration, and they no longer fit the registers.
    """
    return tl.gather(vector, tl.arange(0, vector.shape[0]), 0)


@triton.jit
def across_tile(sample: ProgramSample, vector: tl.tensor) -> tl.tensor:
    """One of the columns' vectors, in the shape that broadcasts against a tile."""
    return tl.reshape(_redistributed(vector), sample.tile_columns.shape)


@triton.jit
def zero_tile(sample: ProgramSample) -> tl.tensor:
    return tl.zeros((sample.tile_columns + sample.tile_rows[None, :, None]).shape, tl.float32)


@triton.jit
def row_sums(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0), 1)


@triton.jit
def row_peaks(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 0), 1)


@triton.jit
def column_sums(sample: ProgramSample, tile: tl.tensor) -> tl.tensor:
    return _redistributed(tl.reshape(tl.sum(tile, 1), sample.b.shape))


@triton.jit
def tile_offsets(sample: ProgramSample, rows: tl.tensor) -> tl.tensor:
    """The places of these rows' entries in a matrix (n, m)."""
    offsets = (rows * sample.m)[None, :, None] + sample.tile_columns
    # Triton assigns threads to the axes in the order of this hint, and would otherwise break the
    # tie between groups and rows differently in each release. Only the last axis is vectorised.
    return tl.max_contiguous(offsets, [1, 2, offsets.shape[2]])


@triton.jit
def load_costs(sample: ProgramSample, start: tl.tensor, live_columns: tl.tensor) -> tuple:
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
def centred(sample: ProgramSample, scaling: tl.tensor) -> tl.tensor:
    """The scaling with the same plan whose largest entry is 0. It is 0 where there is no mass."""
    live = sample.b > 0
    return tl.where(live, scaling - tl.max(tl.where(live, scaling, -c.INF)), 0.0)


@triton.jit
def split(sample: ProgramSample, scaling: tl.tensor) -> tuple:
    """``psi``, the fraction that is left, and ``v``."""
    psi = tl.floor(scaling + 0.5)
    fraction = (scaling - psi).to(tl.float32)
    return psi.to(tl.float32), fraction, tl.where(sample.b > 0, tl.exp2(fraction), 0.0)


@triton.jit
def load_rows(sample: ProgramSample, start: tl.tensor, columns: TileColumns) -> TileRows:
    a, cost = load_costs(sample, start, columns.v > 0)
    peaks = row_peaks(columns.psi - columns.scale * cost)
    phi = tl.where(a > 0, tl.floor(-peaks), 0.0)
    factor = tl.full(cost.shape, -columns.scale, tl.float32)
    exponent = tl.fma(cost, factor, phi[None, :, None] + columns.psi)
    kernel = tl.exp2(exponent)
    sums = tl.where(a > 0, row_sums(kernel * columns.v), 1.0)
    return TileRows(start + sample.tile_rows, a, cost, exponent, kernel, phi, sums)


@triton.jit
def row_potentials(rows: TileRows) -> tl.tensor:
    """``f * scale``, in float64."""
    return rows.phi.to(tl.float64) - tl.log2(rows.sums)


@triton.jit
def less_mean(weights: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """A float64 vector less its mean under the weights, in float32. It is 0 without weight."""
    wide = weights.to(tl.float64)
    return tl.where(wide > 0, vector - tl.sum(wide * vector) / tl.sum(wide), 0.0).to(tl.float32)


@triton.jit
def are_exact(largest_phi: tl.tensor, psi: tl.tensor) -> tl.tensor:
    """Whether the integers are small enough for float32."""
    is_psi_exact = tl.max(tl.where(tl.abs(psi) < c.EXACT, 0, 1)) == 0  # NaN fails this too
    return (tl.max(largest_phi) < c.EXACT) & is_psi_exact
