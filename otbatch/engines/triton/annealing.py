"""Where a sample's annealing starts. The notation is that of ``engines.numba.annealing``."""

import triton
import triton.language as tl

from . import constants as c


@triton.jit
def spreads(cost: tl.tensor, a: tl.tensor, b: tl.tensor, reg: tl.tensor) -> tuple:
    """The range of the near costs, and that of all the finite ones."""
    cost -= tl.min(cost)
    whole = tl.max(tl.where(cost < c.INF, cost, 0.0))
    paid_rows = tl.max(tl.where(a > 0, tl.min(cost, 1), 0.0))
    near = tl.maximum(paid_rows, tl.max(tl.where(b > 0, tl.min(cost, 0), 0.0)))
    rung = tl.full((), 0, tl.int32)
    while rung < c.RUNGS:
        ceiling = tl.maximum(near, reg.to(tl.float32) * c.FIRST_RATIO) * c.FAR_GAP
        higher = tl.where(ceiling < whole, tl.max(tl.where(cost <= ceiling, cost, 0.0)), whole)
        rung = tl.where((higher > near) & (higher < whole), rung + 1, c.RUNGS)
        near = higher
    return near, whole


@triton.jit
def scale_for(spread: tl.tensor, final: tl.tensor, budget: tl.tensor) -> tl.tensor:
    """The scale from which to anneal over this range of costs."""
    scale = tl.maximum(1 / spread * c.FIRST_RATIO * c.LOG2_E, final / c.HOTTEST)
    return tl.where((scale * c.LAST_STAGE < final) & (budget > 1), scale, final)


@triton.jit
def stage_tolerance(first: tl.tensor, final: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(first / final * c.STAGE_SLOPE, c.LEAST_STAGE_TOL), c.STAGE_TOL)


@triton.jit
def warm_window(ratio: tl.tensor) -> tl.tensor:
    """The window of a warm start's trial, on near costs with this ``range / reg``."""
    coolings = tl.log(tl.maximum(ratio / c.FIRST_RATIO, 1.0)) / c.LOG_COOLING
    return tl.maximum(2 * (coolings + 0.5).to(tl.int32) - 1, 1) * c.WARM_WINDOW
