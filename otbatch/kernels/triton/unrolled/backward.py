"""The derivative of the iterations: run them again, keep their scalings, and go through them backwards.

A half-iteration sets ``scaling = log(weights) - logsumexp(logs + other scaling)``. So its adjoint
goes to the log-weights as it is, and to ``logs`` and the other scaling by the terms' shares.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants as c
from .iterations import (
    Inputs,
    Places,
    Scaling,
    Side,
    Tile,
    first_scaling,
    half_iteration,
    load_tile,
    log_plan,
    lowest,
    over_columns,
    over_rows,
    pair_offsets,
    places_of,
    potential,
)


class Tape(NamedTuple):
    """Where one side's scalings go. Those of iteration k have the slots 2k and 2k + 1."""

    pointers: tl.tensor
    exists: tl.tensor
    stride: tl.tensor
    """From one slot to the next."""


class Direct(NamedTuple):
    """The gradients of an output that do not pass through the plan."""

    in_a: tl.tensor
    in_b: tl.tensor
    in_reg: tl.tensor
    usable: tl.tensor
    """False where float32 would cancel the gradient's digits."""


class Adjoints(NamedTuple):
    logs: tl.tensor
    log_a: tl.tensor
    log_b: tl.tensor
    first_scaling: tl.tensor


@triton.jit
def _write(tape: Tape, iteration: tl.tensor, scaling: Scaling) -> None:
    tl.store(tape.pointers + 2 * iteration * tape.stride, scaling.whole, tape.exists)
    tl.store(tape.pointers + (2 * iteration + 1) * tape.stride, scaling.fraction, tape.exists)


@triton.jit
def _read(tape: Tape, iteration: tl.tensor) -> Scaling:
    return Scaling(
        tl.load(tape.pointers + 2 * iteration * tape.stride, tape.exists, 0.0),
        tl.load(tape.pointers + (2 * iteration + 1) * tape.stride, tape.exists, 0.0),
    )


@triton.jit
def _record(tile: Tile, row_tape: Tape, column_tape: Tape, n_iter: tl.tensor) -> None:
    """The rows' first scaling counts as that of iteration 0."""
    iteration = n_iter * 0
    rows = first_scaling(tile)
    _write(row_tape, iteration, rows)
    while iteration < n_iter:
        iteration += 1
        columns = half_iteration(tile, tile.columns, rows, 1)
        rows = half_iteration(tile, tile.rows, columns, 2)
        _write(column_tape, iteration, columns)
        _write(row_tape, iteration, rows)
    tl.debug_barrier()  # other threads read them


@triton.jit
def _shares(tile: Tile, side: Side, own: Scaling, other: Scaling) -> tl.tensor:
    """Those of the terms in the half-iteration that gave ``side`` its scaling."""
    return tl.exp(log_plan(tile, Scaling(own.whole, own.fraction - side.log_weights), other))


@triton.jit
def _difference_or_zero(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Exactly 0 where they cancel to within the rounding of a share.

    Through a share of 1 no gradient passes. Adam would scale up any noise that was left of it.
    """
    difference = left - right
    return tl.where(tl.abs(difference) < 16 * c.EPSILON * tl.abs(left), 0.0, difference)


@triton.jit
def _reverse(
    tile: Tile, row_tape: Tape, column_tape: Tape, n_iter: tl.tensor, cotangent: tl.tensor
) -> Adjoints:
    """From the gradient in the logarithm of the plan."""
    in_logs = cotangent
    in_rows = over_columns(cotangent)
    in_log_a = tl.zeros_like(in_rows)
    in_log_b = tl.zeros_like(tile.columns.log_weights)
    iteration = n_iter
    rows = _read(row_tape, iteration)
    while iteration > 0:
        columns = _read(column_tape, iteration)
        terms = _shares(tile, tile.rows, rows, columns) * in_rows
        in_logs = _difference_or_zero(in_logs, terms)
        in_log_a += in_rows
        in_columns = over_rows(in_logs)  # the later iterations have left nothing in these sums

        iteration -= 1
        rows = _read(row_tape, iteration)
        terms = _shares(tile, tile.columns, columns, rows) * in_columns
        in_logs = _difference_or_zero(in_logs, terms)
        in_log_b += in_columns
        in_rows = -over_columns(terms)
    return Adjoints(in_logs, in_log_a, in_log_b, in_rows)


@triton.jit
def _cotangent_of_loss(tile: Tile, rows: Scaling, columns: Scaling, OUTPUT: tl.constexpr) -> tuple:
    """The gradient in the log of the plan, over ``reg``, and the ``Direct`` terms of a unit cotangent.

    The row sums are exact, so what is constant along a row is only a slope in its weight.
    """
    logs = log_plan(tile, rows, columns)
    plan = tl.exp(logs)
    in_a = tile.rows.offsets
    prices = tile.columns.offsets
    in_b = tl.zeros_like(prices)
    in_reg = tl.zeros_like(tile.reg)
    if OUTPUT == "regularized":
        mass = tile.rows.mass
        in_a = potential(tile, tile.rows, rows) + tile.reg * (mass - 1)
        prices = potential(tile, tile.columns, columns)
        in_b = tile.reg * (mass - over_rows(tl.exp(logs - tile.columns.log_weights)))
        log_kernel = logs - (tile.rows.log_weights + tile.columns.log_weights)
        entropy = over_rows(over_columns(tl.where(plan > 0, plan * log_kernel, 0.0)))
        in_reg = entropy + mass * (mass - 1)

    least = lowest(tile.columns, prices)
    above = tl.where(tile.columns.live, (prices - least) / tile.reg, 0.0).to(tl.float32)
    usable = tl.max(above, 2, keep_dims=True) < c.WIDEST_PRICES
    if OUTPUT == "linear":
        above = above - tile.logs
    return tl.where(plan > 0, plan * above, 0.0), Direct(in_a + least, in_b, in_reg, usable)


@triton.jit
def _write_slopes(
    tile: Tile,
    places: Places,
    slope_a: tl.tensor,
    slope_b: tl.tensor,
    usable: tl.tensor,
    in_a: tl.tensor,
    in_b: tl.tensor,
) -> None:
    """Through the rescaling of ``b``, to the pointers ``in_a`` and ``in_b``."""
    b = tl.where(tile.columns.live, tl.exp(tile.columns.log_weights.to(tl.float64)), 0.0)
    # Over the sum of these rounded weights, so that a large constant in the slopes cancels.
    mean = over_columns(tl.where(tile.columns.live, b * slope_b, 0.0)) / over_columns(b)
    slope_a = tl.where(tile.rows.live & usable, slope_a + mean, 0.0)
    slope_b = (slope_b - mean) * (tile.rows.mass / tile.columns.mass)
    slope_b = tl.where(tile.columns.live & usable, slope_b, 0.0)
    tl.store(in_a + places.samples * places.n + places.rows, slope_a, places.has_row)
    tl.store(in_b + places.samples * places.m + places.columns, slope_b, places.has_column)


@triton.jit(do_not_specialize=c.PLAIN_INTEGERS)
def pull_back_tiles(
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
    is_tuned: tl.tensor,
    cotangents: tl.tensor,
    cotangent_stride: tl.int64,
    tapes: tl.tensor,
    in_costs: tl.tensor,
    wants_cost: tl.int32,
    in_a: tl.tensor,
    in_b: tl.tensor,
    in_regs: tl.tensor,
    declined: tl.tensor,
    OUTPUT: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Differentiate a loss, the plan or its logarithm.

    Args:
        tapes: Room for (2 * budget + 2, count, n + m) numbers.
    """
    inputs = Inputs(
        costs, cost_stride, weights_a, a_stride, weights_b, b_stride, regs, reg_stride, sign
    )
    places = places_of(count, n, m, SAMPLES, ROWS, COLUMNS)
    tile = load_tile(inputs, places)
    own_tapes, slot = tapes + places.samples * (n + m), count.to(tl.int64) * (n + m)
    row_tape = Tape(own_tapes + places.rows, places.has_row, slot)
    column_tape = Tape(own_tapes + n + places.columns, places.has_column, slot)
    _record(tile, row_tape, column_tape, budget)
    rows, columns = _read(row_tape, budget), _read(column_tape, budget)

    usable = tl.load(is_tuned + places.samples, places.has_sample, False)
    is_solved = tile.status == 0
    if OUTPUT == "plan" or OUTPUT == "log_plan":
        # Where the plan is zero, a cotangent may be undefined, as that of its logarithm is.
        counts = tile.logs > -c.INF
        cotangent = tl.load(cotangents + pair_offsets(places, cotangent_stride), counts, 0.0)
        if OUTPUT == "plan":
            plan = tl.exp(log_plan(tile, rows, columns))
            cotangent = tl.where(plan > 0, plan * cotangent, 0.0)
        weight = tl.zeros_like(tile.reg)
        unit = weight + 1
        direct = Direct(weight, weight, weight, usable)
    else:
        cotangent, direct = _cotangent_of_loss(tile, rows, columns, OUTPUT)
        weight = tl.load(cotangents + places.samples * cotangent_stride, is_solved, 0.0).to(
            tl.float64
        )
        unit = weight * tile.reg
        usable &= direct.usable
    adjoints = _reverse(tile, row_tape, column_tape, budget, cotangent)

    slope_a = unit * adjoints.log_a * tl.exp(-tile.rows.log_weights.to(tl.float64))
    slope_b = unit * adjoints.log_b * tl.exp(-tile.columns.log_weights.to(tl.float64))
    slope_a += weight * direct.in_a
    slope_b += weight * direct.in_b
    _write_slopes(tile, places, slope_a, slope_b, usable, in_a, in_b)

    # The tile and the first scaling are both in proportion to 1 / reg.
    moments = over_columns(tl.where(adjoints.logs == 0, 0.0, adjoints.logs * tile.logs))
    moments = over_rows(moments - adjoints.first_scaling * tile.rows.offsets / tile.reg)
    in_reg = tl.where(is_solved & usable, weight * direct.in_reg - unit / tile.reg * moments, 0.0)
    tl.store(in_regs + places.samples, in_reg, places.has_sample)
    tl.store(declined + places.samples, ~usable, places.has_sample)

    if wants_cost != 0:
        gradient = adjoints.logs * (-unit / tile.reg).to(tl.float32)
        if OUTPUT == "linear" or OUTPUT == "regularized":
            last_rows, last_columns = _read(row_tape, budget), _read(column_tape, budget)
            gradient += weight.to(tl.float32) * tl.exp(log_plan(tile, last_rows, last_columns))
        gradient = tl.where(usable & (tile.logs > -c.INF), sign * gradient, 0.0)
        exists = places.has_row & places.has_column
        tl.store(in_costs + pair_offsets(places, n * m), gradient, exists)
