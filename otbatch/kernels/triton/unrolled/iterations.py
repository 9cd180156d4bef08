"""Textbook iterations on a tile (samples, rows, columns) that holds whole samples.

The tile is ``scores / reg``, less the constants that the first iteration would remove. Those are
taken off exactly, once. So the potentials stay small whatever the scores are, and no sample is
declined. Logarithms are natural here. A vector has the size 1 along the other side's axis.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants as c


class TileIndices(NamedTuple):
    """The indices along a tile's three axes, and which of them exist."""

    samples: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    m: tl.tensor
    has_sample: tl.tensor
    has_row: tl.tensor
    has_column: tl.tensor


class TileSide(NamedTuple):
    live: tl.tensor
    """The bins with mass, in the samples that can be solved."""
    log_weights: tl.tensor


class ScoreTile(NamedTuple):
    logs: tl.tensor
    """-inf unless both bins are live."""
    rows: TileSide
    columns: TileSide
    row_offsets: tl.tensor
    """What has been taken off each row of ``-scores``, in float64."""
    reg: tl.tensor
    has_failed: tl.tensor
    """Whether the sample is invalid or infeasible."""


class SplitScaling(NamedTuple):
    """The logarithm of a side's factors on the kernel. Whole numbers add without rounding."""

    whole: tl.tensor
    fraction: tl.tensor


@triton.jit
def tile_indices(
    count: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> TileIndices:
    samples = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[:, None, None]
    rows = tl.arange(0, ROWS)[None, :, None]
    columns = tl.arange(0, COLUMNS)[None, None, :]
    exists = samples < count
    return TileIndices(
        samples, rows, columns, m, exists, exists & (rows < n), exists & (columns < m)
    )


@triton.jit
def pair_offsets(indices: TileIndices) -> tl.tensor:
    """Of the entries of one sample's matrix."""
    return indices.rows * indices.m + indices.columns


@triton.jit
def over_columns(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 2, keep_dims=True)


@triton.jit
def over_rows(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def _mass(weights: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if a weight is invalid."""
    return tl.sum(tl.where(weights >= 0, weights, float("nan")), AXIS, keep_dims=True)


@triton.jit
def _lacks_partner(weights: tl.tensor, least: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(tl.where((weights > 0) & (least == c.INF), 1, 0), AXIS, keep_dims=True) > 0


@triton.jit
def _zero_nonfinite(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < c.INF, values, 0.0)


@triton.jit
def _exact_difference(left: tl.tensor, right: tl.tensor) -> tuple:
    """As in ``algorithm.reduction``: ``left - right`` as it rounds, and what that lacks."""
    rounded = left - right
    rounded_left = rounded + right
    remainder = (left - rounded_left) + ((rounded_left - rounded) - right)
    return rounded, _zero_nonfinite(remainder)


@triton.jit
def load_tile(
    indices: TileIndices,
    score_pointers: tl.tensor,
    a_pointers: tl.tensor,
    b_pointers: tl.tensor,
    reg_pointers: tl.tensor,
) -> ScoreTile:
    """From pointers (samples, 1, 1) to the start of each sample's inputs."""
    a = tl.load(a_pointers + indices.rows, indices.has_row, 0.0).to(tl.float64)
    b = tl.load(b_pointers + indices.columns, indices.has_column, 0.0).to(tl.float64)
    reg = tl.load(reg_pointers, indices.has_sample, 1.0)
    mass_a = _mass(a, 1)
    mass_b = _mass(b, 2)

    costs = -tl.load(score_pointers + pair_offsets(indices), (a > 0) & (b > 0), -c.INF)
    costs = tl.where(costs > -c.INF, costs, -c.INF)  # NaN too
    least_b = tl.min(costs, 1, keep_dims=True)
    offsets_b = _zero_nonfinite(least_b)
    rounded, remainder = _exact_difference(0.5 * costs, 0.5 * offsets_b)  # which cannot overflow
    least_a = tl.min(rounded, 2, keep_dims=True)
    coarse_a = _zero_nonfinite(least_a).to(tl.float64)
    halves = (rounded - coarse_a) + remainder
    fine_a = _zero_nonfinite(tl.min(halves, 2, keep_dims=True))
    offsets_a = 2 * (coarse_a + fine_a)

    is_defined = tl.min(least_b, 2, keep_dims=True) > -c.INF
    valid = is_defined & (reg > 0) & (reg + mass_a + mass_b < c.INF)
    is_infeasible = _lacks_partner(a, least_a, 1) | _lacks_partner(b, least_b, 2)
    is_empty = (mass_a == 0) | (mass_b == 0)
    has_failed = ~valid | (is_infeasible & ~is_empty)
    is_solvable = ~has_failed & ~is_empty

    live_a = (a > 0) & is_solvable
    live_b = (b > 0) & is_solvable
    reg = tl.where(is_solvable, reg, 1.0)
    logs = tl.maximum((fine_a - halves) * (2 / reg), -c.LARGEST).to(tl.float32)
    log_a = tl.log(tl.where(live_a, a, 1.0)).to(tl.float32)
    log_b = tl.log(tl.where(live_b, b * (mass_a / mass_b), 1.0)).to(tl.float32)
    return ScoreTile(
        logs=tl.where(live_a & live_b & (rounded < c.INF), logs, -c.INF),
        rows=TileSide(live_a, log_a),
        columns=TileSide(live_b, log_b),
        row_offsets=tl.where(live_a, offsets_a, 0.0),
        reg=reg,
        has_failed=has_failed,
    )


@triton.jit
def first_scaling(tile: ScoreTile) -> SplitScaling:
    """The rows start without potentials or weights, which leaves only their offsets."""
    logs = tl.maximum(-tile.row_offsets / tile.reg, -c.LARGEST_LOG)
    whole = tl.floor(logs + 0.5)
    return SplitScaling(whole.to(tl.float32), (logs - whole).to(tl.float32))


@triton.jit
def half_iteration(
    tile: ScoreTile, side: TileSide, other: SplitScaling, AXIS: tl.constexpr
) -> SplitScaling:
    """The scaling that gives ``side`` its sums. The other side lies along ``AXIS``."""
    peaks = tl.floor(tl.max(tile.logs + other.whole, AXIS, keep_dims=True))
    peaks = tl.where(side.live, peaks, 0.0)
    terms = tl.exp(tile.logs + (other.whole - peaks) + other.fraction)
    sums = tl.where(side.live, tl.sum(terms, AXIS, keep_dims=True), 1.0)
    rest = side.log_weights - tl.log(sums)
    rounded = tl.floor(rest + 0.5)
    return SplitScaling(rounded - peaks, rest - rounded)


@triton.jit
def log_plan(tile: ScoreTile, rows: SplitScaling, columns: SplitScaling) -> tl.tensor:
    return tile.logs + (rows.whole + columns.whole) + (rows.fraction + columns.fraction)
