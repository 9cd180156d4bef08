"""Blocks of eight rows of a matrix: read from the user's tensors, and written back to them.

A block holds only the bins with mass. Its padding repeats the first of them.
"""

import math

from .blocks import COSINE, DENSE, PRODUCT, distances, exponentiate, sum_of
from .components import CLOUDS, KERNEL_MATRIX
from .jit import routine, separate
from .passes import Part
from .simd import (
    CACHE_LINE,
    LANES,
    Pointer,
    absolute,
    as_float64,
    at,
    filled,
    largest,
    load,
    maximum,
    prefetch,
    store,
    total,
)
from .tiles import gather_rows, inner_products, transpose_rows
from .work import Points, StridedMatrix, Work

_ON_SPHERE = math.sqrt(0.5)  # at this radius, a squared distance is 1 - cos
_EXTREME = 1e12  # a longer or shorter vector may have no float32 square
_PREFETCHED_PAIRS = 2**14  # two samples of this size stay in the second cache
_FLOATS_PER_LINE = CACHE_LINE // 4


@separate
def _sphere_scale(point: Pointer, d: int) -> float:
    """What brings a point onto the sphere: 0 for a zero vector, and NaN for an extreme one."""
    whole = d & -LANES
    squares = sizes = filled(point, 0.0)
    for axis in range(0, whole, LANES):
        squares = squares + load(point, axis) * load(point, axis)
        sizes = maximum(absolute(load(point, axis)), sizes)
    square, size = as_float64(total(squares)), as_float64(largest(sizes))
    for axis in range(whole, d):
        square += point[axis] * point[axis]
        size = max(size, abs(point[axis]))
    if size == 0:
        return square
    return _ON_SPHERE / math.sqrt(square) if 1 / _EXTREME < size < _EXTREME else math.nan


@routine
def gather_eight(given: Pointer, d: int, places: Pointer, target: Pointer, width: int) -> None:
    """``target[:, k] = given[places[k]]``, in a target whose ``d`` rows have this width."""
    whole = d & -LANES
    for axis in range(0, whole, LANES):
        transpose_rows(at(given, axis), places, d, at(target, axis * width), width)
    for axis in range(whole, d):
        for k in range(LANES):
            target[axis * width + k] = given[places[k] * d + axis]


@separate
def _gather_points(
    points: Points, given: Pointer, places: Pointer, target: Pointer, width: int, scales: Pointer
) -> None:
    """``gather_eight``, and for cosines the move onto the sphere."""
    d = points.d
    gather_eight(given, d, places, target, width)
    if points.kind == COSINE:
        for k in range(LANES):
            scale = _sphere_scale(at(given, places[k] * d), d)
            scales[k] = _ON_SPHERE if scale == 0 else scale
            target[d * width + k] = scale == 0
        for place in range(0, points.depth * width, width):
            store(target, place, load(target, place) * load(scales, 0))


@CLOUDS.function
def gather_x(work: Work, points: Points) -> None:
    for i in range(0, work.n, LANES):
        target, scales = at(points.x, i * points.depth), at(points.scales_x, i)
        _gather_points(points, points.given_x, at(work.rows, i), target, LANES, scales)


@CLOUDS.function
def gather_y(work: Work, points: Points) -> None:
    for j in range(0, work.width, LANES):
        target, scales = at(points.y, j), at(points.scales_y, j)
        _gather_points(points, points.given_y, at(work.columns, j), target, work.width, scales)


@routine
def gather(work: Work, points: Points) -> None:
    """Prepare for ``fill_pairs``."""
    gather_x(work, points)
    gather_y(work, points)


@routine
def are_measurable(work: Work) -> bool:
    """False if the cost has a point that could not be brought onto the sphere."""
    if work.kind != COSINE:
        return True
    points = work.points
    return sum_of(points.scales_x, work.n) + sum_of(points.scales_y, work.width) < math.inf


@separate
def read_rows(work: Work, matrix: StridedMatrix, i: int, block: Pointer) -> None:
    """Fill a block with the matrix's eight rows from ``i`` on."""
    rows, columns = at(work.rows, i), work.columns
    gather_rows(
        matrix.entries, rows, matrix.row_stride, columns, matrix.column_stride, block, work.width
    )


@routine
def prefetch_next_sample(work: Work, matrix: Pointer, i: int) -> None:
    """Start to load eight rows of the next sample's dense cost, or of its gradient.

    Without this, a small sample spends a good part of its time waiting for memory.

    Args:
        matrix: This sample's. The next one mostly follows it, and a wrong guess does no harm.
    """
    samples, height, stride = work.context.inputs.x.shape
    if work.kind == DENSE and samples > 1 and height * stride <= _PREFETCHED_PAIRS:
        for place in range(0, LANES * stride, _FLOATS_PER_LINE):
            prefetch(matrix, (height + i) * stride + place)


@CLOUDS.function
def fill_pairs(work: Work, points: Points, i: int, block: Pointer) -> None:
    """Fill a block with the distances or inner products of the eight rows from ``i`` on."""
    x, width = at(points.x, i * points.depth), work.width
    if points.kind == PRODUCT:
        inner_products(x, points.y, width, points.depth, block, width)
    else:
        distances(points.kind, x, points.y, width, points.depth, block, width)


@routine
def fill_costs(work: Work, i: int, block: Pointer) -> None:
    """Fill a block with the costs of the eight rows from ``i`` on."""
    if work.kind == DENSE:
        read_rows(work, work.matrix, i, block)
    else:
        fill_pairs(work, work.points, i, block)


@routine
def is_kept(work: Work, part: Part, i: int) -> bool:
    """Whether the kernel's block at row ``i`` has a place of its own. The others share the last."""
    return i - part.first < work.sharing.kept_rows


@routine
def kernel_place(work: Work, part: Part, i: int) -> Pointer:
    return at(work.kernel, part.offset + min(i - part.first, work.sharing.kept_rows) * work.width)


@routine
def cost_place(work: Work, part: Part, i: int) -> Pointer:
    rows_before = min(i - part.first, work.sharing.kept_cost_rows)
    return at(work.cost, part.offset + rows_before * work.width)


@routine
def cost_block(work: Work, part: Part, i: int) -> Pointer:
    block = cost_place(work, part, i)
    if i - part.first >= work.sharing.kept_cost_rows:  # only a cloud has such rows
        fill_pairs(work, work.points, i, block)
    return block


@KERNEL_MATRIX.function
def _rebuild_block(work: Work, part: Part, i: int, block: Pointer) -> None:
    cost = cost_block(work, part, i)
    exponentiate(cost, block, work.width, work.scale[0], at(work.phi, i), work.psi)


@routine
def kernel_block(work: Work, part: Part, i: int) -> Pointer:
    """The kernel's block at row ``i``."""
    block = kernel_place(work, part, i)
    if not is_kept(work, part, i):
        _rebuild_block(work, part, i, block)
    return block


@routine
def kernel_with_cost(work: Work, part: Part, i: int) -> Pointer:
    """``kernel_block``. After this call the cost's block is at its place too."""
    if is_kept(work, part, i):
        cost_block(work, part, i)
    return kernel_block(work, part, i)


@routine
def write_rows(
    work: Work, i: int, block: Pointer, matrix: Pointer, stride: int, adds: bool
) -> None:
    """Put the block at row ``i`` in its places of a matrix, or add it to them."""
    whole = work.m & -LANES if work.m == stride else 0  # columns that need no scattering
    for k in range(min(LANES, work.n - i)):
        source, target = at(block, k * work.width), at(matrix, work.rows[i + k] * stride)
        for j in range(0, whole, LANES):
            store(target, j, load(target, j) + load(source, j) if adds else load(source, j))
        for j in range(whole, work.m):
            place = work.columns[j]
            target[place] = target[place] + source[j] if adds else source[j]


@separate
def add_to_points(
    sums: Pointer,
    stride: int,
    d: int,
    places: Pointer,
    count: int,
    target: Pointer,
    tile: Pointer,
    lanes: Pointer,
) -> None:
    """``target[places[k]] += sums[:, k]``, for the first ``count`` of eight points."""
    whole = d & -LANES
    for axis in range(0, whole, LANES):
        transpose_rows(at(sums, axis * stride), lanes, stride, tile, LANES)
        for k in range(count):
            place = places[k] * d + axis
            store(target, place, load(target, place) + load(tile, k * LANES))
    for k in range(count):
        for axis in range(whole, d):
            target[places[k] * d + axis] += sums[axis * stride + k]
