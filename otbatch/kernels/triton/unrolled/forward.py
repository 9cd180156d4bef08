"""The kernel that runs the iterations of ``normalize``."""

import triton
import triton.language as tl

from .. import constants as c
from .iterations import (
    first_scaling,
    half_iteration,
    load_tile,
    log_plan,
    pair_offsets,
    tile_indices,
)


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
    """Write each sample's plan after ``budget`` iterations, or its logarithm.

    ``costs`` holds the scores. A stride leads from one sample's input to the next's.
    """
    indices = tile_indices(count, n, m, SAMPLES, ROWS, COLUMNS)
    tile = load_tile(
        indices,
        costs + indices.samples * cost_stride,
        weights_a + indices.samples * a_stride,
        weights_b + indices.samples * b_stride,
        regs + indices.samples * reg_stride,
    )
    columns = half_iteration(tile, tile.columns, first_scaling(tile), 1)
    rows = half_iteration(tile, tile.rows, columns, 2)
    iteration = tl.full((), 1, tl.int32)
    while iteration < budget:
        columns = half_iteration(tile, tile.columns, rows, 1)
        rows = half_iteration(tile, tile.rows, columns, 2)
        iteration += 1

    entries = log_plan(tile, rows, columns)
    if of_log == 0:
        entries = tl.exp(entries)
    entries = tl.where(tile.has_failed, float("nan"), entries)
    pointers = matrices + indices.samples * (n * m) + pair_offsets(indices)
    tl.store(pointers, entries, indices.has_row & indices.has_column)
