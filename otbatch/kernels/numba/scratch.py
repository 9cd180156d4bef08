"""A thread's scratch memory. Rows and columns are padded to whole vectors, with bins of no mass."""

from typing import NamedTuple

import numpy as np

from ...algorithm.schedule import HISTORY
from .blocks import COSINE, DENSE, GRID, Limits, padded
from .inputs import Bins, Inputs, SeparableGrid, entry
from .internals.annotations import DoublePointer, Doubles, IndexPointer, Indices, Reals
from .jit import routine
from .simd import CACHE_LINE, LANES, Pointer, aligned, at, pointer
from .threads import Watch

_CACHED = 4096  # kernel entries that are still in the first cache when they are read again

_LANE_NUMBERS = np.arange(LANES)

_ROW_VECTORS, _COLUMN_VECTORS = 8, 8
_SOFT_ROW_VECTORS, _SOFT_COLUMN_VECTORS = 2, 4
_SINGLE_VECTORS = 3 + LANES  # of eight numbers: `scale`, `tally`, `Soft.rates` and `tile`

assert HISTORY + 1 == LANES, "the residual and its changes make one block of rows"
HISTORY_ROWS = 2 * LANES + 1  # of the columns' width: two blocks, and `History.end`
_SHARED_ROWS = max(HISTORY_ROWS, 3 * LANES + 1)  # a `System` has nine vectors and two blocks
_HISTORY_VECTORS = HISTORY + LANES + 1  # of eight numbers: `gram`, `system` and `lanes`


class Layout(NamedTuple):
    """The sizes of one thread's memory."""

    floats: int
    doubles: int
    indices: int
    matrix: int
    """Of ``Work.cost``, and of ``Work.kernel``."""
    cloud: int
    """Of the cost's ``Points``."""


class Memory(NamedTuple):
    """What Python allocates for one thread."""

    floats: Reals
    """In the kernels' dtype. If threads share a sample, it goes on with the other threads' floats."""
    doubles: Doubles
    indices: Indices
    lanes: Indices
    """0 to 7."""
    layout: Layout


class Matrix(NamedTuple):
    """One of the user's matrices."""

    entries: Pointer
    row_stride: int
    column_stride: int


class Points(NamedTuple):
    """Two of the user's sets of points, and the copies of those with mass."""

    kind: int
    given_x: Pointer
    given_y: Pointer
    d: int
    depth: int
    """The axes of the copies: ``d``, and for cosines one more, on which the zero vectors lie."""
    x: Pointer  # (height / 8, depth, 8)
    y: Pointer  # (depth, width)
    scales_x: Pointer  # for cosines: what each point has been multiplied by
    scales_y: Pointer
    gradients_x: Pointer  # (depth, 8): sums for the points of one block of rows
    gradients_y: Pointer  # (depth, width)


class Sharing(NamedTuple):
    """The threads that share each sample; see ``team``. Mostly a thread is a team of its own."""

    size: int
    start: int
    """The address of ``GOMP_parallel``. A team of one does not use it."""
    stride: int
    """From one thread's floats to the next's."""
    kept_rows: int
    """How many rows of its cost and kernel a part stores. It computes the others at each visit."""


class Soft(NamedTuple):
    """What an unbalanced sample needs besides. ``marginals`` defines the symbols."""

    softness_a: float
    """``1 / rho``."""
    softness_b: float
    rates: Pointer
    base_a: Pointer
    base_b: Pointer
    anchor: Pointer  # log_v when the kernel was built
    steps: Pointer  # the plain step, in place of `Work.ratio`


class Setting(NamedTuple):
    """The arguments that every kernel has."""

    inputs: Inputs
    memory: Memory
    limits: Limits
    separable: SeparableGrid
    sharing: Sharing
    watch: Watch
    is_soft: bool
    """Whether to treat the samples as unbalanced."""
    softness: tuple[float, float]
    """``1 / rho`` of each side, or zeros unless ``is_soft``."""
    table: Indices
    """As ``jit.Loaded.table``."""


class Work(NamedTuple):
    """A sample, and its memory. ``sample`` defines the symbols."""

    n: int
    m: int
    width: int
    part_rows: int
    """How many rows each thread of the team takes."""
    cached_rows: int
    """How many rows of the kernel a pass can read twice for the price of once."""
    setting: Setting
    table: IndexPointer
    sharing: Sharing
    kind: int
    """Of the cost. It says which of ``matrix``, ``points`` and ``setting.separable`` is in use."""
    matrix: Matrix
    points: Points
    is_soft: bool
    soft: Soft
    limits: Limits
    cost: Pointer
    kernel: Pointer
    """For a grid, only a vector."""
    scale: Pointer  # one number: that of the kernel
    tally: Pointer  # the few numbers that a pass over the rows returns
    tile: Pointer  # (8, 8)
    # Per row
    a: Pointer
    target_a: Pointer  # the plan's row sums: `a` itself, if balanced
    phi: Pointer
    sums: Pointer  # K v
    u: Pointer
    row_factors: Pointer  # for a product with the kernel, within one routine
    row_means: Pointer  # the result of `sample.round_trip`
    row_offsets: Pointer  # and its argument
    row_unknowns: Pointer  # of the adjoint system
    # Per column
    b: Pointer
    target_b: Pointer  # what the column sums are to be: `b` itself, if balanced
    log_b: Pointer
    psi: Pointer
    log_v: Pointer
    v: Pointer
    marginal: Pointer
    ratio: Pointer  # b / marginal, by which a plain step multiplies v
    column_factors: Pointer  # for a product with the kernel, within one routine
    shared: Pointer  # seen as a `History` forward, and as a `System` backward
    spare: Pointer  # for the `Points` of an output or its cotangent
    # In other dtypes
    scaling: DoublePointer  # the whole log-scaling psi + log_v of each column, in float64
    earlier_g: DoublePointer  # at the end of the stage before this one, in float64
    rows: IndexPointer  # where each bin is in the input
    columns: IndexPointer
    lanes: IndexPointer  # 0 to 7


class History(NamedTuple):
    """Anderson's memory. A ring of slots holds the differences between successive plain steps."""

    end_changes: Pointer  # (8, width), of which the last row stays zero
    residual_changes: Pointer  # (HISTORY, width)
    residual: Pointer
    """The last plain step, times ``sqrt(b)``. With the changes it makes a block of eight rows."""
    end: Pointer
    """Where that step leads."""
    gram: Pointer  # (HISTORY, 8), of the residual's changes
    system: Pointer  # (8, 8)
    lanes: Pointer  # 0 to 7


class System(NamedTuple):
    """The memory of the adjoint system, and of the gradient that follows from it."""

    unknowns: Pointer
    residual: Pointer
    scaled_residual: Pointer
    direction: Pointer
    image: Pointer
    log_offsets: Pointer
    """What each column adds to the kernel's exponent, in ``log2 K``."""
    column_sums: Pointer
    ones: Pointer
    block: Pointer  # (8, width)
    second_block: Pointer
    allowed: Pointer
    """The residual that each column may keep."""


def _points_size(height: int, width: int, depth: int) -> int:
    return (depth + 1) * height + (2 * depth + 1) * width + depth * LANES if depth else 0


def layout_for(
    kind: int, n: int, m: int, dimension: int, matrix_rows: int, channels: int
) -> Layout:
    """With room in ``Work.spare`` for points with this many channels."""
    height, width = padded(n), padded(m)
    depth = dimension + (kind == COSINE)
    matrix_size, cloud_size = matrix_rows * width, _points_size(height, width, depth)
    size = (
        2 * matrix_size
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
        matrix=matrix_size,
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
    pulls = at(scales, height + width)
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
        gradients_x=pulls,
        gradients_y=at(pulls, depth * LANES),
    )


@routine
def has_points(work: Work) -> bool:
    return work.kind != DENSE and work.kind != GRID


@routine
def make_work(setting: Setting, sample: int, bins: Bins) -> Work:
    """Lay out the memory. Where the weights are does not depend on the sample."""
    inputs, memory = setting.inputs, setting.memory
    height, width = padded(inputs.a.shape[1]), padded(inputs.b.shape[1])
    matrices = aligned(pointer(memory.floats))
    cloud = at(matrices, 2 * memory.layout.matrix)
    singles = at(cloud, memory.layout.cloud)
    per_row = at(singles, _SINGLE_VECTORS * LANES)
    soft_rows = at(per_row, _ROW_VECTORS * height)
    per_column = at(soft_rows, _SOFT_ROW_VECTORS * height)
    soft_columns = at(per_column, _COLUMN_VECTORS * width)
    shared = at(soft_columns, _SOFT_COLUMN_VECTORS * width)
    target_a = soft_rows if setting.is_soft else per_row
    target_b = soft_columns if setting.is_soft else per_column
    soft = Soft(
        softness_a=setting.softness[0],
        softness_b=setting.softness[1],
        rates=at(singles, 2 * LANES),
        base_a=at(soft_rows, height),
        base_b=at(soft_columns, width),
        anchor=at(soft_columns, 2 * width),
        steps=at(soft_columns, 3 * width),
    )
    x, y = entry(inputs.x, inputs.x_index, sample), entry(inputs.y, inputs.y_index, sample)
    stride, threads = inputs.x.shape[2], setting.sharing.size
    matrix = Matrix(x, 1, stride) if inputs.is_transposed else Matrix(x, stride, 1)
    cached_rows = max(_CACHED // padded(bins.m) & -LANES, LANES)
    return Work(
        n=bins.n,
        m=bins.m,
        width=padded(bins.m),
        part_rows=padded((bins.n + threads - 1) // threads),
        cached_rows=cached_rows,
        setting=setting,
        table=pointer(setting.table),
        sharing=setting.sharing,
        kind=inputs.kind,
        matrix=matrix,
        points=points_in(cloud, inputs.kind, x, y, inputs.y.shape[2], height, width),
        is_soft=setting.is_soft,
        soft=soft,
        limits=setting.limits,
        cost=matrices,
        kernel=at(matrices, memory.layout.matrix),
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
def history_in(shared: Pointer, width: int) -> History:
    gram = at(shared, HISTORY_ROWS * width)
    return History(
        end_changes=shared,
        residual_changes=at(shared, LANES * width),
        residual=at(shared, (LANES + HISTORY) * width),
        end=at(shared, 2 * LANES * width),
        gram=gram,
        system=at(gram, HISTORY * LANES),
        lanes=at(gram, (HISTORY + LANES) * LANES),
    )


@routine
def system_in(shared: Pointer, width: int) -> System:
    return System(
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
