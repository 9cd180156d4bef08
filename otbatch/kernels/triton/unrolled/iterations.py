"""Textbook iterations on a tile (samples, rows, columns) that holds whole samples.

The tile is ``-C / reg``, less the constants that the first iteration would remove. Those are taken
off exactly, once. So the potentials stay small whatever the costs are, and no sample is declined.
Logarithms are natural here. A vector has the size 1 along the other side's axis.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants as c


class Inputs(NamedTuple):
    """Pointers to a batch, each with the stride from one sample to the next."""

    costs: tl.tensor
    cost_stride: tl.tensor
    weights_a: tl.tensor
    a_stride: tl.tensor
    weights_b: tl.tensor
    b_stride: tl.tensor
    regs: tl.tensor
    reg_stride: tl.tensor
    sign: tl.tensor
    """What makes a cost of the given matrix."""


class Places(NamedTuple):
    """The indices along a tile's three axes, and which of them exist."""

    samples: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    n: tl.tensor
    m: tl.tensor
    has_sample: tl.tensor
    has_row: tl.tensor
    has_column: tl.tensor


class Side(NamedTuple):
    live: tl.tensor
    """The bins with mass, in the samples that can be solved."""
    log_weights: tl.tensor
    offsets: tl.tensor
    """What has been taken off the cost, in float64."""
    mass: tl.tensor
    """As it was given, in float64."""


class Tile(NamedTuple):
    logs: tl.tensor
    """-inf unless both bins are live."""
    rows: Side
    columns: Side
    reg: tl.tensor
    status: tl.tensor
    """All but ``NOT_CONVERGED`` and ``MASS_MISMATCH``."""


class Scaling(NamedTuple):
    """The logarithm of a side's factors on the kernel. Whole numbers add without rounding."""

    whole: tl.tensor
    fraction: tl.tensor


@triton.jit
def places_of(
    count: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Places:
    samples = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[:, None, None]
    rows = tl.arange(0, ROWS)[None, :, None]
    columns = tl.arange(0, COLUMNS)[None, None, :]
    exists = samples < count
    return Places(samples, rows, columns, n, m, exists, exists & (rows < n), exists & (columns < m))


@triton.jit
def pair_offsets(places: Places, stride: tl.tensor) -> tl.tensor:
    return places.samples * stride + (places.rows * places.m + places.columns)


@triton.jit
def over_columns(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 2, keep_dims=True)


@triton.jit
def over_rows(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def load_costs(inputs: Inputs, places: Places, live: tl.tensor, other: tl.constexpr) -> tl.tensor:
    costs = tl.load(inputs.costs + pair_offsets(places, inputs.cost_stride), live, 0.0)
    return tl.where(live, inputs.sign * costs, other)


@triton.jit
def _mass(weights: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if a weight is invalid."""
    return tl.sum(tl.where(weights >= 0, weights, float("nan")), AXIS, keep_dims=True)


@triton.jit
def _is_stranded(weights: tl.tensor, least: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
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
def load_tile(inputs: Inputs, places: Places) -> Tile:
    a_places = inputs.weights_a + places.samples * inputs.a_stride + places.rows
    b_places = inputs.weights_b + places.samples * inputs.b_stride + places.columns
    a = tl.load(a_places, places.has_row, 0.0).to(tl.float64)
    b = tl.load(b_places, places.has_column, 0.0).to(tl.float64)
    reg = tl.load(inputs.regs + places.samples * inputs.reg_stride, places.has_sample, 1.0)
    mass_a = _mass(a, 1)
    mass_b = _mass(b, 2)

    costs = load_costs(inputs, places, (a > 0) & (b > 0), c.INF)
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
    stranded = _is_stranded(a, least_a, 1) | _is_stranded(b, least_b, 2)
    status = tl.where(stranded, c.INFEASIBLE, 0)
    status = tl.where(valid, tl.where((mass_a == 0) | (mass_b == 0), c.EMPTY, status), c.INVALID)

    live_a = (a > 0) & (status == 0)
    live_b = (b > 0) & (status == 0)
    reg = tl.where(status == 0, reg, 1.0)
    logs = tl.maximum((fine_a - halves) * (2 / reg), -c.LARGEST).to(tl.float32)
    log_a = tl.log(tl.where(live_a, a, 1.0)).to(tl.float32)
    log_b = tl.log(tl.where(live_b, b * (mass_a / mass_b), 1.0)).to(tl.float32)
    return Tile(
        logs=tl.where(live_a & live_b & (rounded < c.INF), logs, -c.INF),
        rows=Side(live_a, log_a, tl.where(live_a, offsets_a, 0.0), mass_a),
        columns=Side(live_b, log_b, tl.where(live_b, offsets_b, 0.0).to(tl.float64), mass_b),
        reg=reg,
        status=status,
    )


@triton.jit
def first_scaling(tile: Tile) -> Scaling:
    """The rows start without potentials or weights, which leaves only their offsets."""
    logs = tl.maximum(-tile.rows.offsets / tile.reg, -c.LARGEST_LOG)
    whole = tl.floor(logs + 0.5)
    return Scaling(whole.to(tl.float32), (logs - whole).to(tl.float32))


@triton.jit
def half_iteration(tile: Tile, side: Side, other: Scaling, AXIS: tl.constexpr) -> Scaling:
    """The scaling that gives ``side`` its sums. The other side lies along ``AXIS``."""
    peaks = tl.floor(tl.max(tile.logs + other.whole, AXIS, keep_dims=True))
    peaks = tl.where(side.live, peaks, 0.0)
    terms = tl.exp(tile.logs + (other.whole - peaks) + other.fraction)
    sums = tl.where(side.live, tl.sum(terms, AXIS, keep_dims=True), 1.0)
    rest = side.log_weights - tl.log(sums)
    rounded = tl.floor(rest + 0.5)
    return Scaling(rounded - peaks, rest - rounded)


@triton.jit
def log_plan(tile: Tile, rows: Scaling, columns: Scaling) -> tl.tensor:
    return tile.logs + (rows.whole + columns.whole) + (rows.fraction + columns.fraction)


@triton.jit
def potential(tile: Tile, side: Side, scaling: Scaling) -> tl.tensor:
    """In the cost's units, and 0 on the bins that are not live."""
    logs = scaling.whole.to(tl.float64) + (scaling.fraction - side.log_weights)
    return tile.reg * logs + side.offsets


@triton.jit
def lowest(side: Side, vector: tl.tensor) -> tl.tensor:
    """The least of a vector on the columns, among the live ones; 0 if there are none."""
    least = tl.min(tl.where(side.live, vector, c.INF), 2, keep_dims=True)
    return tl.where(least < c.INF, least, 0.0)
