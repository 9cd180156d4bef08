"""One pass over all pairs of two large clouds. See ``costs.base.Reduce``."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .blocks import KINDS, DtypeLimits, choose_shifts, distances, exponentiate, limits_of
from .internals.annotations import Indices, Reals, Reals2D, Reals3D
from .internals.references import contents
from .jit import kernel
from .simd import LANES, at, clamp, exp2, filled, fma, load, maximum, pointer, store
from .threads import PAIRS_PER_RETURN, claim, share_out, thread_count
from .tiles import row_dots

_TILE = 256  # columns: a block of costs and one of the kernel take half of a 32 KB cache
_LARGEST_LOG = 1e18  # beyond any C / reg that a plan resolves, yet its square is finite


class StreamedPass(NamedTuple):
    """The arguments and results of ``Reduce``, padded to pairs of vectors."""

    kind: int
    x: Reals3D
    """(B, n / 8, d, 8), viewed as (B, n, d)."""
    y: Reals3D
    """(B, d, m)."""
    scales: Reals
    h: Reals2D
    values: Reals3D
    rows: Reals3D
    columns: Reals3D
    power: int
    peaks: Reals2D
    sums: Reals3D


def reduce(
    x: Tensor,
    y: Tensor,
    metric: str,
    scale: Tensor,
    h: Tensor,
    values: Tensor,
    rows: Tensor,
    columns: Tensor,
    power: int,
) -> tuple[Tensor, Tensor]:
    def whole(tensor: Tensor, fill: float = 0.0) -> np.ndarray:
        padding = (0, -tensor.shape[-1] % (2 * LANES))
        return torch.nn.functional.pad(tensor, padding, value=fill).contiguous().numpy()

    samples, n, d = x.shape
    blocks_of_x = torch.nn.functional.pad(x, (0, 0, 0, -n % (2 * LANES))).unflatten(1, (-1, LANES))
    points = blocks_of_x.mT.contiguous().view(samples, -1, d).numpy()
    height, kind = points.shape[1], KINDS.index(metric)
    peak, sums = x.new_empty(samples, height), x.new_zeros(samples, values.shape[1], height)
    task = StreamedPass(
        kind=kind,
        x=points,
        y=whole(y.mT),
        scales=scale.contiguous().numpy(),
        h=whole(h, -torch.inf),
        values=whole(values),
        rows=whole(rows),
        columns=whole(columns),
        power=power,
        peaks=peak.numpy(),
        sums=sums.numpy(),
    )
    limits = limits_of(points.dtype, kind)
    blocks = samples * height // LANES
    threads = thread_count(blocks, LANES * y.shape[1])
    scratch = x.new_empty(threads, 2 * LANES * (_TILE + 1)).numpy()
    turn = max(1, PAIRS_PER_RETURN // (LANES * y[0].numel()))
    run = _reduce.load(points.dtype)
    share_out(lambda k, cursor: run(cursor, scratch[k], limits, task), blocks, threads, turn)
    return peak[:, :n], sums[..., :n]


@kernel("large point clouds")
def _reduce(cursor: Indices, scratch: Reals, limits: DtypeLimits, task: StreamedPass) -> bool:
    """Take one turn of the cursor's blocks of eight rows. Return True if there were none."""
    kind, x, y, scales, h, values, rows, columns, power, peaks, sums = contents(task)
    height, d, size, channels = x.shape[1], x.shape[2], y.shape[2], values.shape[1]
    cost = pointer(scratch)
    block, phi = at(cost, LANES * _TILE), at(cost, 2 * LANES * _TILE)
    first, end = claim(cursor)
    for item in range(first, end):
        sample, i = item * LANES // height, item * LANES % height
        points, scale = at(pointer(x), item * LANES * d), scales[sample]
        peak = filled(cost, -limits.huge)
        for start in range(0, size, _TILE):
            width = _TILE if start + _TILE < size else size - start
            distances(kind, points, at(pointer(y), sample * d * size + start), size, d, cost, width)
            psi = at(pointer(h), sample * size + start)
            store(phi, 0, choose_shifts(cost, width, scale, psi, limits.eps))
            exponentiate(cost, block, width, scale, phi, psi)
            own_peak = 0.0 - load(phi, 0)
            others = at(pointer(columns), sample * 2 * size + start)
            for row in range(LANES if power else 0):
                whole, rest = rows[sample, 0, i + row], rows[sample, 1, i + row]
                for j in range(0, width, LANES):
                    log = fma(load(cost, row * width + j), -scale, load(others, j) + whole)
                    log = log + (load(others, size + j) + rest)
                    log = clamp(log, -_LARGEST_LOG, _LARGEST_LOG)
                    log = log * log if power == 2 else log
                    store(block, row * width + j, load(block, row * width + j) * log)
            higher = maximum(own_peak, peak)
            old, new = exp2(peak - higher), exp2(own_peak - higher)
            peak = higher
            for channel in range(sample * channels, (sample + 1) * channels):
                part = row_dots(block, width, at(pointer(values), channel * size + start))
                so_far = at(pointer(sums), channel * height + i)
                store(so_far, 0, load(so_far, 0) * old + part * new)
        store(pointer(peaks), item * LANES, peak)
    return first >= end
