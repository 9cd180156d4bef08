"""The kernels that run the iterations, and write either a matrix or a ``Result``."""

import triton
import triton.language as tl

from ....core.problem import Result
from .. import constants as c
from .iterations import (
    Inputs,
    Tile,
    first_scaling,
    half_iteration,
    load_costs,
    load_tile,
    log_plan,
    lowest,
    over_columns,
    over_rows,
    pair_offsets,
    places_of,
    potential,
)


@triton.jit
def _run(tile: Tile, n_iter: tl.tensor) -> tuple:
    """The last scalings of the rows and of the columns."""
    columns = half_iteration(tile, tile.columns, first_scaling(tile), 1)
    rows = half_iteration(tile, tile.rows, columns, 2)
    count = tl.full((), 1, tl.int32)
    while count < n_iter:
        columns = half_iteration(tile, tile.columns, rows, 1)
        rows = half_iteration(tile, tile.rows, columns, 2)
        count += 1
    return rows, columns


@triton.jit
def _has_failed(tile: Tile) -> tl.tensor:
    return (tile.status != 0) & (tile.status != c.EMPTY)


@triton.jit(do_not_specialize=c.PLAIN_INTEGERS)
def normalize_tiles(
    costs: tl.tensor,
    cost_stride: tl.int64,
    weights_a: tl.tensor,
    a_stride: tl.int64,
    weights_b: tl.tensor,
    b_stride: tl.int64,
    regs: tl.tensor,
    reg_stride: tl.int64,
    sign: tl.float32,
    count: tl.int64,
    n: tl.int32,
    m: tl.int32,
    budget: tl.int32,
    matrices: tl.tensor,
    of_log: tl.int32,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each sample's plan after ``budget`` iterations, or its logarithm."""
    inputs = Inputs(
        costs, cost_stride, weights_a, a_stride, weights_b, b_stride, regs, reg_stride, sign
    )
    places = places_of(count, n, m, SAMPLES, ROWS, COLUMNS)
    tile = load_tile(inputs, places)
    rows, columns = _run(tile, budget)
    entries = log_plan(tile, rows, columns)
    if of_log == 0:
        entries = tl.exp(entries)
    entries = tl.where(_has_failed(tile), float("nan"), entries)
    tl.store(matrices + pair_offsets(places, n * m), entries, places.has_row & places.has_column)


@triton.jit
def _saturated(loss: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(loss, -c.LARGEST), c.LARGEST)


@triton.jit(do_not_specialize=c.PLAIN_INTEGERS)
def unroll_tiles(
    costs: tl.tensor,
    cost_stride: tl.int64,
    weights_a: tl.tensor,
    a_stride: tl.int64,
    weights_b: tl.tensor,
    b_stride: tl.int64,
    regs: tl.tensor,
    reg_stride: tl.int64,
    sign: tl.float32,
    count: tl.int64,
    n: tl.int32,
    m: tl.int32,
    budget: tl.int32,
    cost_rounding: tl.float32,
    results: Result,
    declined: tl.tensor,
    tol: tl.float32,
    mass_rtol: tl.float32,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each sample's ``Result``. It declines only those that pay far, rounded distances."""
    inputs = Inputs(
        costs, cost_stride, weights_a, a_stride, weights_b, b_stride, regs, reg_stride, sign
    )
    places = places_of(count, n, m, SAMPLES, ROWS, COLUMNS)
    tile = load_tile(inputs, places)
    rows, columns = _run(tile, budget)
    plan = tl.exp(log_plan(tile, rows, columns))
    paid = plan.to(tl.float64) * load_costs(inputs, places, plan > 0, 0.0)
    linear = over_rows(over_columns(paid))

    is_solved = tile.status == 0
    mass = tl.where(is_solved, tile.rows.mass, 1.0)
    received = over_rows(plan)
    wanted = tl.where(tile.columns.live, tl.exp(tile.columns.log_weights), 0.0)
    error = over_columns(tl.abs(received - wanted)) / mass

    f = potential(tile, tile.rows, rows)
    g = potential(tile, tile.columns, columns)
    a = tl.load(weights_a + places.samples * a_stride + places.rows, tile.rows.live, 0.0)
    least_g = lowest(tile.columns, g)  # a constant in g would magnify the rounding of the masses
    above = tl.where(tile.columns.live, g - least_g, 0.0)
    regularized = over_rows(a * (f + least_g)) + over_columns(received * above)
    regularized += tile.reg * mass * (mass - 1)

    is_resolved = tl.max(above, 2, keep_dims=True) <= tile.reg * c.RESOLVABLE
    largest_offset = tl.max(tile.rows.offsets + tile.columns.offsets, 1, keep_dims=True)
    is_far = tl.max(largest_offset, 2, keep_dims=True) > tile.reg * c.FLOAT32_DISTANCES
    is_declined = is_far & (cost_rounding > 0)
    is_unfinished = is_solved & ~((error <= tol) & is_resolved) | is_declined
    is_unequal = tl.abs(tile.rows.mass - tile.columns.mass) > mass_rtol * tile.rows.mass
    has_masses = is_solved | (tile.status == c.INFEASIBLE)
    status = tile.status | tl.where(has_masses & is_unequal, c.MASS_MISMATCH, 0)
    status |= tl.where(is_unfinished, c.NOT_CONVERGED, 0)

    failed, samples, exists = _has_failed(tile), places.samples, places.has_sample
    absent = tl.where(failed, float("nan"), c.INF)
    f_places = results.f + samples * n + places.rows
    g_places = results.g + samples * m + places.columns
    tl.store(f_places, tl.where(tile.rows.live, f, absent), places.has_row)
    tl.store(g_places, tl.where(tile.columns.live, g, absent), places.has_column)
    nan_if_failed = tl.where(failed, float("nan"), 0.0)
    tl.store(results.linear + samples, _saturated(linear) + nan_if_failed, exists)
    tl.store(results.regularized + samples, _saturated(regularized) + nan_if_failed, exists)
    tl.store(results.error + samples, error + nan_if_failed, exists)
    tl.store(results.n_iter + samples, budget, exists)
    tl.store(results.status + samples, status, exists)
    tl.store(results.is_tuned + samples, True, exists)
    tl.store(declined + samples, is_declined, exists)
