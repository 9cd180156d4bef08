"""A thread's scratch memory. Rows and columns are padded to whole vectors, with bins of no mass."""

from typing import Any, NamedTuple

import numpy as np

from ...algorithm.schedule import HISTORY
from .blocks import GRID, Limits, padded
from .jit import routine
from .simd import CACHE_LINE, LANES, Pointer, aligned, at, pointer

_ROW_VECTORS, _COLUMN_VECTORS = 6, 7

assert HISTORY + 1 == LANES, "the residual and its changes make one block of rows"
HISTORY_ROWS = 2 * LANES + 1  # of the columns' width: two blocks, and `History.end`
_HISTORY_VECTORS = HISTORY + LANES + 1  # of eight numbers: `gram`, `system` and `lanes`
_SHARED_ROWS = HISTORY_ROWS + _HISTORY_VECTORS  # a `System` needs fewer


class Arrays(NamedTuple):
    """What Python allocates for one thread."""

    floats: Any
    """In the kernels' dtype."""
    doubles: Any
    indices: Any


class Work(NamedTuple):
    """A sample's memory. ``sample`` defines the symbols."""

    cost: Pointer
    kernel: Pointer
    """For a grid, only the vector ``2**psi``."""
    points_x: Pointer  # (height / 8, d, 8)
    points_y: Pointer  # (d, width)
    pulls: Pointer  # (d, width): the gradient in some points
    # Per row
    a: Pointer
    phi: Pointer
    sums: Pointer  # K v
    u: Pointer
    row_factors: Pointer  # for a product with the kernel, within one routine
    row_unknowns: Pointer  # of the adjoint system
    # Per column
    b: Pointer
    log_b: Pointer
    psi: Pointer
    log_v: Pointer
    v: Pointer
    marginal: Pointer
    ratio: Pointer  # b / marginal, by which a plain step multiplies v
    shared: Pointer  # seen as a `History` forward, and as a `System` backward
    limits: Limits
    # In other dtypes
    scaling: Pointer  # the whole log-scaling psi + log_v of each column, in float64
    earlier_g: Pointer  # at the end of the stage before this one, in float64
    rows: Pointer  # where each bin is in the input
    columns: Pointer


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
    """The memory of the adjoint system."""

    logs: Pointer
    """``log K``, in place of the cost."""
    shares: Pointer
    """The plan with rows that sum to 1, in place of the kernel."""
    mean_logs: Pointer
    """Of each row, in place of ``phi``."""
    row_unknowns: Pointer
    unknowns: Pointer
    residual: Pointer
    scaled_residual: Pointer
    direction: Pointer
    image: Pointer
    log_offsets: Pointer
    """What each column adds to the kernel's exponent, in ``log2 K``."""
    column_factors: Pointer  # for a product with the kernel, within one routine
    products: Pointer  # (8, width)


def allocate(threads: int, n: int, m: int, d: int, kind: int, dtype: np.dtype) -> list[Arrays]:
    height, width = padded.py_func(n), padded.py_func(m)
    matrix = width if kind == GRID else height * width
    size = (
        2 * matrix + (d + _ROW_VECTORS) * height + (2 * d + _COLUMN_VECTORS + _SHARED_ROWS) * width
    )
    # The extra entries align the floats, and keep the threads off each other's cache lines.
    floats = np.empty((threads, size + CACHE_LINE), dtype)
    doubles = np.empty((threads, 2 * width + CACHE_LINE))
    indices = np.empty((threads, height + width + CACHE_LINE), np.int64)
    return [Arrays(floats[k], doubles[k], indices[k]) for k in range(threads)]


@routine
def make_work(arrays: Arrays, limits: Limits, n: int, m: int, d: int, kind: int) -> Work:
    height, width = padded(n), padded(m)
    matrix = width if kind == GRID else height * width
    matrices = aligned(pointer(arrays.floats))
    points = at(matrices, 2 * matrix)
    per_row = at(points, d * (height + 2 * width))
    per_column = at(per_row, _ROW_VECTORS * height)
    return Work(
        cost=matrices,
        kernel=at(matrices, matrix),
        points_x=points,
        points_y=at(points, d * height),
        pulls=at(points, d * (height + width)),
        a=per_row,
        phi=at(per_row, height),
        sums=at(per_row, 2 * height),
        u=at(per_row, 3 * height),
        row_factors=at(per_row, 4 * height),
        row_unknowns=at(per_row, 5 * height),
        b=per_column,
        log_b=at(per_column, width),
        psi=at(per_column, 2 * width),
        log_v=at(per_column, 3 * width),
        v=at(per_column, 4 * width),
        marginal=at(per_column, 5 * width),
        ratio=at(per_column, 6 * width),
        shared=at(per_column, _COLUMN_VECTORS * width),
        limits=limits,
        scaling=pointer(arrays.doubles),
        earlier_g=at(pointer(arrays.doubles), m),
        rows=pointer(arrays.indices),
        columns=at(pointer(arrays.indices), height),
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
def system_in(work: Work, width: int) -> System:
    return System(
        logs=work.cost,
        shares=work.kernel,
        mean_logs=work.phi,
        row_unknowns=work.row_unknowns,
        unknowns=work.shared,
        residual=at(work.shared, width),
        scaled_residual=at(work.shared, 2 * width),
        direction=at(work.shared, 3 * width),
        image=at(work.shared, 4 * width),
        log_offsets=at(work.shared, 5 * width),
        column_factors=at(work.shared, 6 * width),
        products=at(work.shared, 7 * width),
    )
