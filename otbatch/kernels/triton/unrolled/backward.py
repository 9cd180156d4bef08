"""The gradient of ``normalize``: run the iterations again, keep their scalings, and reverse them.

A half-iteration sets ``scaling = log(weights) - logsumexp(logs + other scaling)``. So its cotangent
goes to ``logs`` and to the other scaling, in proportion to each term's share of the sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import constants as c
from .iterations import (
    ScoreTile,
    SplitScaling,
    TileSide,
    first_scaling,
    half_iteration,
    load_tile,
    log_plan,
    over_columns,
    over_rows,
    pair_offsets,
    tile_indices,
)


class ScalingTape(NamedTuple):
    """Where one side's scalings go. Those of iteration k have the slots 2k and 2k + 1."""

    pointers: tl.tensor
    exists: tl.tensor
    stride: tl.tensor
    """From one slot to the next."""


@triton.jit
def _write(tape: ScalingTape, iteration: tl.tensor, scaling: SplitScaling) -> None:
    tl.store(tape.pointers + 2 * iteration * tape.stride, scaling.whole, tape.exists)
    tl.store(tape.pointers + (2 * iteration + 1) * tape.stride, scaling.fraction, tape.exists)


@triton.jit
def _read(tape: ScalingTape, iteration: tl.tensor) -> SplitScaling:
    return SplitScaling(
        tl.load(tape.pointers + 2 * iteration * tape.stride, tape.exists, 0.0),
        tl.load(tape.pointers + (2 * iteration + 1) * tape.stride, tape.exists, 0.0),
    )


@triton.jit
def _record(
    tile: ScoreTile, row_tape: ScalingTape, column_tape: ScalingTape, n_iter: tl.tensor
) -> None:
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
def _shares(tile: ScoreTile, side: TileSide, own: SplitScaling, other: SplitScaling) -> tl.tensor:
    """Each term's share of its sum, in the half-iteration that gave ``side`` its scaling."""
    return tl.exp(log_plan(tile, SplitScaling(own.whole, own.fraction - side.log_weights), other))


@triton.jit
def _difference_or_zero(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Exactly 0 where they cancel to within the rounding of a share.

    A saturated matrix then passes exactly no gradient, as a saturated softmax does. The Adam
    optimiser would scale up any noise that was left in its place.
    """
    difference = left - right
    return tl.where(tl.abs(difference) < tl.abs(left) * (16 * c.EPSILON), 0.0, difference)


@triton.jit
def _reverse(
    tile: ScoreTile,
    row_tape: ScalingTape,
    column_tape: ScalingTape,
    n_iter: tl.tensor,
    cotangent: tl.tensor,
) -> tuple:
    """From the gradient in the log of the plan, those in ``tile.logs`` and the first scaling."""
    in_logs = cotangent
    in_rows = over_columns(cotangent)
    iteration = n_iter
    rows = _read(row_tape, iteration)
    while iteration > 0:
        columns = _read(column_tape, iteration)
        terms = _shares(tile, tile.rows, rows, columns) * in_rows
        in_logs = _difference_or_zero(in_logs, terms)
        in_columns = over_rows(in_logs)  # the later iterations have left nothing in these sums

        iteration -= 1
        rows = _read(row_tape, iteration)
        terms = _shares(tile, tile.columns, columns, rows) * in_columns
        in_logs = _difference_or_zero(in_logs, terms)
        in_rows = -over_columns(terms)
    return in_logs, in_rows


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
    count: tl.int64,
    n: tl.int32,
    m: tl.int32,
    budget: tl.int32,
    cotangents: tl.tensor,
    cotangent_stride: tl.int64,
    tapes: tl.tensor,
    in_costs: tl.tensor,
    wants_cost: tl.int32,
    in_regs: tl.tensor,
    of_log: tl.int32,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Differentiate ``normalize_tiles`` in the scores and in ``reg``.

    Args:
        tapes: Room for (2 * budget + 2, count, n + m) numbers.
    """
    indices = tile_indices(count, n, m, SAMPLES, ROWS, COLUMNS)
    tile = load_tile(
        indices,
        costs + indices.samples * cost_stride,
        weights_a + indices.samples * a_stride,
        weights_b + indices.samples * b_stride,
        regs + indices.samples * reg_stride,
    )
    own_tapes, slot = tapes + indices.samples * (n + m), count.to(tl.int64) * (n + m)
    row_tape = ScalingTape(own_tapes + indices.rows, indices.has_row, slot)
    column_tape = ScalingTape(own_tapes + n + indices.columns, indices.has_column, slot)
    _record(tile, row_tape, column_tape, budget)

    # Where the plan is zero a cotangent may be undefined, as that of its logarithm is.
    is_allowed = tile.logs > -c.INF
    offsets = pair_offsets(indices)
    cotangent = tl.load(cotangents + indices.samples * cotangent_stride + offsets, is_allowed, 0.0)
    if of_log == 0:
        plan = tl.exp(log_plan(tile, _read(row_tape, budget), _read(column_tape, budget)))
        cotangent = tl.where(plan > 0, plan * cotangent, 0.0)
    in_logs, in_first_scaling = _reverse(tile, row_tape, column_tape, budget, cotangent)

    # The tile and the first scaling are both in proportion to 1 / reg.
    moments = over_columns(tl.where(in_logs == 0, 0.0, in_logs * tile.logs))
    moments = over_rows(moments - in_first_scaling * tile.row_offsets / tile.reg)
    tl.store(in_regs + indices.samples, -moments / tile.reg, indices.has_sample)

    if wants_cost != 0:
        gradient = tl.where(is_allowed, in_logs * (1 / tile.reg).to(tl.float32), 0.0)
        pointers = in_costs + indices.samples * (n * m) + offsets
        tl.store(pointers, gradient, indices.has_row & indices.has_column)
