"""The range of a sample's costs, and the scales of its annealing. See ``algorithm.schedule``."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants as c
from .sample import ProgramSample, across_tile, load_costs, row_peaks, zero_tile


class TileCosts(NamedTuple):
    """The costs between the bins that have mass."""

    least: tl.tensor
    """-inf if one of them is undefined."""
    paid: tl.tensor
    """The largest of the bins' least costs. It is +inf if a bin has no partner."""
    largest: tl.tensor
    """Of the finite ones."""


@triton.jit
def survey(sample: ProgramSample) -> TileCosts:
    live_columns = across_tile(sample, sample.b) > 0
    column_least = zero_tile(sample) + c.INF
    paid_rows = tl.full(sample.tile_rows.shape, -c.INF, tl.float32)
    largest = paid_rows
    start = sample.n * 0
    while start < sample.n:
        a, cost = load_costs(sample, start, live_columns)
        cost = tl.where(cost > -c.INF, cost, -c.INF)  # NaN too
        column_least = tl.minimum(column_least, cost)
        paid_rows = tl.maximum(paid_rows, tl.where(a > 0, -row_peaks(-cost), -c.INF))
        largest = tl.maximum(largest, row_peaks(tl.where(cost < c.INF, cost, -c.INF)))
        start += sample.tile_rows.shape[0]
    least = tl.reshape(tl.min(column_least, 1), sample.b.shape)
    paid_columns = tl.max(tl.where(sample.b > 0, least, -c.INF))
    return TileCosts(tl.min(least), tl.maximum(tl.max(paid_rows), paid_columns), tl.max(largest))


@triton.jit
def _largest_up_to(sample: ProgramSample, ceiling: tl.tensor) -> tl.tensor:
    live_columns = across_tile(sample, sample.b) > 0
    largest = tl.full(sample.tile_rows.shape, -c.INF, tl.float32)
    start = sample.n * 0
    while start < sample.n:
        cost = load_costs(sample, start, live_columns)[1]
        largest = tl.maximum(largest, row_peaks(tl.where(cost <= ceiling, cost, -c.INF)))
        start += sample.tile_rows.shape[0]
    return tl.max(largest)


@triton.jit
def near_spread(sample: ProgramSample, costs: TileCosts) -> tl.tensor:
    """The range of the costs that the plan must use, and of all above them up to a wide gap."""
    whole = costs.largest - costs.least
    near = costs.paid - costs.least
    rung = tl.full((), 0, tl.int32)
    while rung < c.FAR_GAP_PASSES:
        ceiling = tl.maximum(near, sample.reg.to(tl.float32) * c.FIRST_RATIO) * c.FAR_GAP
        higher = whole
        if ceiling < whole:
            higher = _largest_up_to(sample, costs.least + ceiling) - costs.least
        rung = tl.where((higher > near) & (higher < whole), rung + 1, c.FAR_GAP_PASSES)
        near = tl.maximum(near, higher)
    return near


@triton.jit
def first_scale(spread: tl.tensor, final_scale: tl.tensor, anneals: tl.tensor) -> tl.tensor:
    """The scale from which to anneal over this range of costs."""
    scale = tl.maximum(1 / spread * c.FIRST_RATIO * c.LOG2_E, final_scale / c.HOTTEST)
    return tl.where((scale * c.LAST_STAGE < final_scale) & anneals, scale, final_scale)


@triton.jit
def next_scale(scale: tl.tensor, final_scale: tl.tensor) -> tl.tensor:
    cooler = scale * c.COOLING
    return tl.where(cooler * c.LAST_STAGE < final_scale, cooler, final_scale)


@triton.jit
def stage_tolerance(first: tl.tensor, final_scale: tl.tensor) -> tl.tensor:
    """The error at which a stage ends, if the annealing starts from the scale ``first``."""
    tol = first / final_scale * c.STAGE_TOL_FACTOR
    return tl.minimum(tl.maximum(tol, c.LEAST_STAGE_TOL), c.STAGE_TOL)
