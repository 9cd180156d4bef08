"""One pass over all pairs of two large clouds. See ``costs.base.Reduce``."""

import triton
import triton.language as tl

from . import constants as c


@triton.jit
def reduce_pairs(
    x: tl.tensor,
    y: tl.tensor,
    scales: tl.tensor,
    h: tl.tensor,
    values: tl.tensor,
    row_parts: tl.tensor,
    column_parts: tl.tensor,
    out_peak: tl.tensor,
    out_sums: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    d: tl.int32,
    k: tl.int32,
    POWER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes ROWS points of ``x`` (B, d, n) and CHANNELS of ``values`` past all of ``y``.

    Distances come from differences, not from a matrix product, which would cancel their digits.
    """
    blocks = tl.cdiv(n, ROWS)
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    scale = tl.load(scales + sample)
    peak, sums = tl.full((ROWS,), -c.FAR, tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)

    start = tl.full((), 0, tl.int32)
    while start < m:
        columns = start + tl.arange(0, COLUMNS)
        cost, axis = tl.zeros((ROWS, COLUMNS), tl.float32), sample * d
        while axis < (sample + 1) * d:
            own = tl.load(x + axis * n + rows, rows < n, 0.0)
            others = tl.load(y + axis * m + columns, columns < m, 0.0)
            gap = own[:, None] - others[None, :]
            cost += gap * gap
            axis += 1
        cost = tl.minimum(cost * scale, c.FAR)
        psi = tl.load(h + sample * m + columns, columns < m, -c.INF)
        higher = tl.maximum(
            peak, tl.maximum(tl.ceil(tl.max(psi[None, :] - cost, 1)), -32 * c.EXACT)
        )
        weights = tl.exp2(psi[None, :] - higher[:, None] - cost)
        if POWER > 0:
            own_parts = row_parts + sample * 2 * n + rows
            other_parts = column_parts + sample * 2 * m + columns
            log = (
                tl.load(own_parts, rows < n, 0.0)[:, None]
                + tl.load(other_parts, columns < m, 0.0)[None, :]
                - cost
            )
            log += (
                tl.load(own_parts + n, rows < n, 0.0)[:, None]
                + tl.load(other_parts + m, columns < m, 0.0)[None, :]
            )
            log = tl.minimum(tl.maximum(log, -c.LARGEST_LOG), c.LARGEST_LOG)
            for _ in tl.static_range(POWER):
                weights *= log
        sums *= tl.exp2(peak - higher)[:, None]
        if CHANNELS == 1:
            value = tl.load(
                values + (sample * k + tl.program_id(1)) * m + columns, columns < m, 0.0
            )
            sums += tl.sum(weights * value[None, :], 1)[:, None]
        else:
            places = values + (sample * k + channels[None, :]) * m + columns[:, None]
            block = tl.load(places, (columns < m)[:, None] & (channels < k)[None, :], 0.0)
            sums += tl.dot(weights, block, input_precision="ieee")
        peak, start = higher, start + COLUMNS

    if tl.program_id(1) == 0:
        tl.store(out_peak + sample * n + rows, peak, rows < n)
    places = out_sums + (sample * k + channels[None, :]) * n + rows[:, None]
    tl.store(places, sums, (rows < n)[:, None] & (channels < k)[None, :])
