"""Lay out a thread's memory. Rows and columns are padded to whole vectors, with bins of no mass."""

import numpy as np

from ...algorithm.schedule import HISTORY
from .blocks import COSINE, padded
from .inputs import Bins, entry
from .jit import routine
from .simd import CACHE_LINE, LANES, Pointer, aligned, at, pointer
from .work import (
    AdjointMemory,
    AndersonMemory,
    BoundedSide,
    Context,
    Layout,
    Memory,
    Points,
    Soft,
    StridedMatrix,
    Work,
)

_CACHED = 4096  # kernel entries that are still in the first cache when they are read again

_LANE_NUMBERS = np.arange(LANES)

_ROW_VECTORS, _COLUMN_VECTORS = 8, 8
_SOFT_ROW_VECTORS, _SOFT_COLUMN_VECTORS = 2, 4
_SINGLE_VECTORS = 3 + LANES  # of eight numbers: `scale`, `tally`, `Soft.rates` and `tile`

assert HISTORY + 1 == LANES, "the residual and its changes make one block of rows"
HISTORY_ROWS = 2 * LANES + 1  # of the columns' width: two blocks, and `AndersonMemory.end`
_SHARED_ROWS = max(HISTORY_ROWS, 3 * LANES + 1)  # `AdjointMemory` has nine vectors and two blocks
_HISTORY_VECTORS = HISTORY + LANES + 1  # of eight numbers: `gram`, `system` and `lanes`


def _points_size(height: int, width: int, depth: int) -> int:
    return (depth + 1) * height + (2 * depth + 1) * width + depth * LANES if depth else 0


def layout_for(
    kind: int, n: int, m: int, dimension: int, cost_rows: int, kernel_rows: int, channels: int
) -> Layout:
    """With room in ``Work.spare`` for points with this many channels."""
    height, width = padded(n), padded(m)
    depth = dimension + (kind == COSINE)
    cloud_size = _points_size(height, width, depth)
    size = (
        (cost_rows + kernel_rows) * width
        + cloud_size
        + _points_size(height, width, channels)
        + (_ROW_VECTORS + _SOFT_ROW_VECTORS) * height
        + (_COLUMN_VECTORS + _SOFT_COLUMN_VECTORS + _SHARED_ROWS) * width
        + (_SINGLE_VECTORS + _HISTORY_VECTORS) * LANES
    )
    # The extra entries align the floats, and keep the threads off each other's cache lines.
    return Layout(
        floats=(size // CACHE_LINE + 2) * CACHE_LINE,
        doubles=2 * width + CACHE_LINE,
        indices=height + width + CACHE_LINE,
        cost=cost_rows * width,
        kernel=kernel_rows * width,
        cloud=cloud_size,
    )


def allocate(layout: Layout, sharing_threads: int, dtype: np.dtype) -> Memory:
    floats = np.empty(sharing_threads * layout.floats, dtype)
    doubles, indices = np.empty(layout.doubles), np.empty(layout.indices, np.int64)
    return Memory(floats, doubles, indices, _LANE_NUMBERS, layout)


@routine
def points_in(
    memory: Pointer, kind: int, x: Pointer, y: Pointer, d: int, height: int, width: int
) -> Points:
    depth = d + (kind == COSINE)
    scales = at(memory, depth * (height + width))
    gradients = at(scales, height + width)
    return Points(
        kind=kind,
        given_x=x,
        given_y=y,
        d=d,
        depth=depth,
        x=memory,
        y=at(memory, depth * height),
        scales_x=scales,
        scales_y=at(scales, height),
        gradients_x=gradients,
        gradients_y=at(gradients, depth * LANES),
    )


@routine
def make_work(context: Context, sample: int, bins: Bins) -> Work:
    """Lay out the memory. Where the weights are does not depend on the sample."""
    inputs, memory = context.inputs, context.memory
    height, width = padded(inputs.a.shape[1]), padded(inputs.b.shape[1])
    matrices = aligned(pointer(memory.floats))
    cloud = at(matrices, memory.layout.cost + memory.layout.kernel)
    singles = at(cloud, memory.layout.cloud)
    per_row = at(singles, _SINGLE_VECTORS * LANES)
    soft_rows = at(per_row, _ROW_VECTORS * height)
    per_column = at(soft_rows, _SOFT_ROW_VECTORS * height)
    soft_columns = at(per_column, _COLUMN_VECTORS * width)
    shared = at(soft_columns, _SOFT_COLUMN_VECTORS * width)
    target_a = soft_rows if context.is_soft else per_row
    target_b = soft_columns if context.is_soft or context.is_partial else per_column
    soft = Soft(
        softness_a=context.softness[0],
        softness_b=context.softness[1],
        rates=at(singles, 2 * LANES),
        base_a=at(soft_rows, height),
        base_b=at(soft_columns, width),
        anchor=at(soft_columns, 2 * width),
        steps=at(soft_columns, 3 * width),
    )
    x, y = entry(inputs.x, inputs.x_index, sample), entry(inputs.y, inputs.y_index, sample)
    stride, threads = inputs.x.shape[2], context.sharing.size
    matrix = StridedMatrix(x, 1, stride) if inputs.is_transposed else StridedMatrix(x, stride, 1)
    cached_rows = max(_CACHED // padded(bins.m) & -LANES, LANES)
    return Work(
        n=bins.n,
        m=bins.m,
        width=padded(bins.m),
        part_rows=padded((bins.n + threads - 1) // threads),
        cached_rows=cached_rows,
        context=context,
        table=pointer(context.table),
        sharing=context.sharing,
        kind=inputs.kind,
        matrix=matrix,
        points=points_in(cloud, inputs.kind, x, y, inputs.y.shape[2], height, width),
        is_soft=context.is_soft,
        soft=soft,
        is_partial=context.is_partial,
        bounded_rows=BoundedSide(soft_rows, soft.base_a, soft.rates),
        bounded_columns=BoundedSide(soft.anchor, soft.base_b, at(soft.rates, LANES // 2)),
        limits=context.limits,
        cost=matrices,
        kernel=at(matrices, memory.layout.cost),
        scale=singles,
        tally=at(singles, LANES),
        tile=at(singles, 3 * LANES),
        a=per_row,
        target_a=target_a,
        phi=at(per_row, height),
        sums=at(per_row, 2 * height),
        u=at(per_row, 3 * height),
        row_factors=at(per_row, 4 * height),
        row_means=at(per_row, 5 * height),
        row_offsets=at(per_row, 6 * height),
        row_unknowns=at(per_row, 7 * height),
        b=per_column,
        target_b=target_b,
        log_b=at(per_column, width),
        psi=at(per_column, 2 * width),
        log_v=at(per_column, 3 * width),
        v=at(per_column, 4 * width),
        marginal=at(per_column, 5 * width),
        ratio=at(per_column, 6 * width),
        column_factors=at(per_column, 7 * width),
        shared=shared,
        spare=at(shared, _SHARED_ROWS * width + _HISTORY_VECTORS * LANES),
        scaling=pointer(memory.doubles),
        earlier_g=at(pointer(memory.doubles), width),
        rows=pointer(memory.indices),
        columns=at(pointer(memory.indices), height),
        lanes=pointer(memory.lanes),
    )


@routine
def history_in(shared: Pointer, width: int) -> AndersonMemory:
    gram = at(shared, HISTORY_ROWS * width)
    return AndersonMemory(
        end_changes=shared,
        residual_changes=at(shared, LANES * width),
        residual=at(shared, (LANES + HISTORY) * width),
        end=at(shared, 2 * LANES * width),
        gram=gram,
        system=at(gram, HISTORY * LANES),
        lanes=at(gram, (HISTORY + LANES) * LANES),
    )


@routine
def system_in(shared: Pointer, width: int) -> AdjointMemory:
    return AdjointMemory(
        unknowns=shared,
        residual=at(shared, width),
        scaled_residual=at(shared, 2 * width),
        direction=at(shared, 3 * width),
        image=at(shared, 4 * width),
        log_offsets=at(shared, 5 * width),
        column_sums=at(shared, 6 * width),
        ones=at(shared, 7 * width),
        block=at(shared, 8 * width),
        second_block=at(shared, 16 * width),
        allowed=at(shared, 24 * width),
    )
