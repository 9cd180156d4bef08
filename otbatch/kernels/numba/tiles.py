"""Primitives on a block of eight contiguous rows, whose width is a multiple of ``LANES``.

Like those of ``simd``, they emit LLVM instructions. Each keeps a tile of vectors in registers.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

from .simd import (
    I64,
    LANES,
    Builder,
    Pointer,
    Vector,
    absolute,
    at,
    broadcast,
    intrinsic,
    load,
    load_number,
    maximum,
    reading,
    shuffle,
    store,
    writing,
)

# A tile of pairs is this many rows of a double vector. Its sums then fill eight registers.
_TILE_ROWS = LANES if binding.get_host_cpu_features().get("avx512f") else LANES // 2
_DOUBLE = 2 * LANES

# Three rounds of these shuffles transpose eight vectors. Each is one fast x86 instruction.
_ROUNDS = (
    ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
)


def _fold_each(builder: Builder, vectors: list[Vector], combine: Any) -> Vector:
    """Reduce eight vectors at once: lane k of the result comes from the k-th."""
    for patterns in _ROUNDS:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(*(shuffle(builder, *pair, p) for p in patterns)) for pair in pairs]
    return vectors[0]


def _rows(builder: Builder, block: Pointer, width: Any) -> list[Pointer]:
    return [at(builder, block, builder.mul(width, I64(row))) for row in range(LANES)]


def _entry(builder: Builder, memory: Pointer, index: Any, lanes: int = LANES) -> Vector:
    return broadcast(builder, load_number(builder, memory, index), lanes)


def _repeated(memory: Pointer, number: float, lanes: int = LANES) -> Vector:
    return ir.VectorType(memory.element, lanes)([number] * lanes)


@contextmanager
def _loop(builder: Builder, stop: Any, stride: int = LANES) -> Iterator[Any]:
    """``for index in range(0, stop, stride)``, for a positive ``stop``."""
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(stride), flags=["nsw"])
    index.add_incoming(I64(0), entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, stop), body, end)
    builder.position_at_end(end)


def _accumulate(
    builder: Builder,
    start: Vector,
    stop: Any,
    stride: int,
    update: Callable[..., list[Vector]],
    count: int = LANES,
) -> list[Vector]:
    """A loop that carries ``count`` vectors in registers: ``carried = update(index, carried)``."""
    with builder.goto_entry_block():  # only cells from there are promoted to registers
        cells = [builder.alloca(start.type) for _ in range(count)]
    for cell in cells:
        builder.store(start, cell)
    with _loop(builder, stop, stride) as index:
        carried = (builder.load(cell, typ=start.type) for cell in cells)
        for cell, value in zip(cells, update(index, carried), strict=True):
            builder.store(value, cell)
    return [builder.load(cell, typ=start.type) for cell in cells]


def _multiply_add(builder: Builder, x: Vector, y: Vector, z: Vector) -> Vector:
    return intrinsic(builder, "fmuladd", x, y, z)


@reading
def row_dots(builder: Builder, block: Pointer, width: Any, values: Pointer) -> Vector:
    """``block @ values``."""
    rows = _rows(builder, block, width)

    def update(j: Any, sums: list[Vector]) -> list[Vector]:
        value = load(builder, values, j)
        pairs = zip(rows, sums, strict=True)
        return [_multiply_add(builder, load(builder, row, j), value, s) for row, s in pairs]

    sums = _accumulate(builder, _repeated(block, 0.0), width, LANES, update)
    return _fold_each(builder, sums, builder.fadd)


@reading
def row_peaks(
    builder: Builder, block: Pointer, width: Any, slope: Vector, offsets: Pointer
) -> Vector:
    """The largest ``slope * block + offsets`` in each row."""
    rows = _rows(builder, block, width)

    def update(j: Any, peaks: list[Vector]) -> list[Vector]:
        offset = load(builder, offsets, j)
        values = (_multiply_add(builder, load(builder, row, j), slope, offset) for row in rows)
        return [maximum(builder, value, peak) for value, peak in zip(values, peaks, strict=True)]

    peaks = _accumulate(builder, _repeated(block, -math.inf), width, LANES, update)
    return _fold_each(builder, peaks, functools.partial(maximum, builder))


@writing
def add_rows(builder: Builder, block: Pointer, width: Any, factors: Pointer, sums: Pointer) -> None:
    """``sums += factors @ block``."""
    rows = _rows(builder, block, width)
    scales = [_entry(builder, factors, I64(k)) for k in range(LANES)]
    with _loop(builder, width) as j:
        # Two chains hide the latency of a multiply-add, and neither waits for the last call's sums.
        chains = [builder.fmul(load(builder, rows[k], j), scales[k]) for k in range(2)]
        for k in range(2, LANES):
            entry = load(builder, rows[k], j)
            chains[k % 2] = _multiply_add(builder, entry, scales[k], chains[k % 2])
        store(builder, sums, j, builder.fadd(builder.fadd(*chains), load(builder, sums, j)))


@writing
def transpose_rows(
    builder: Builder, source: Pointer, places: Pointer, stride: Any, block: Pointer, width: Any
) -> None:
    """``block[:, k] = source[places[k], :8]`` for k below 8. The source's rows have this stride."""
    starts = (load_number(builder, places, I64(k)) for k in range(LANES))
    vectors = [load(builder, source, builder.mul(start, stride)) for start in starts]
    for patterns in _ROUNDS:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(builder, *pair, pattern) for pattern in patterns for pair in pairs]
    for row, k in zip(_rows(builder, block, width), (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
        store(builder, row, I64(0), vectors[k])


def _all_pairs(add: Callable[[Builder, Vector, Vector, Vector], Vector]) -> Any:
    """A primitive that sums over the axes, with ``sum = add(builder, x, y, sum)``."""

    def emit(
        builder: Builder, x: Pointer, y: Pointer, stride: Any, d: Any, block: Pointer, width: Any
    ) -> None:
        with _loop(builder, width, _DOUBLE) as j, _loop(builder, I64(LANES), _TILE_ROWS) as first:

            def update(axis: Any, sums: list[Vector]) -> list[Vector]:
                others = load(builder, y, builder.add(builder.mul(axis, stride), j), _DOUBLE)
                points = at(builder, x, builder.add(builder.mul(axis, I64(LANES)), first))
                own = (_entry(builder, points, I64(k), _DOUBLE) for k in range(_TILE_ROWS))
                return [add(builder, point, others, s) for point, s in zip(own, sums, strict=True)]

            tile = _accumulate(builder, _repeated(block, 0.0, _DOUBLE), d, 1, update, _TILE_ROWS)
            # At an odd end, the first half of each row overwrites the second.
            second = builder.add(j, I64(LANES))
            second = builder.select(builder.icmp_signed("<", second, width), second, j)
            rows = _rows(builder, at(builder, block, builder.mul(first, width)), width)
            for row, sums in zip(rows, tile, strict=False):
                for column, lanes in ((second, range(LANES, _DOUBLE)), (j, range(LANES))):
                    store(builder, row, column, shuffle(builder, sums, sums, list(lanes)))

    return writing(emit)


def _add_square(builder: Builder, x: Vector, y: Vector, so_far: Vector) -> Vector:
    gap = builder.fsub(x, y)
    return _multiply_add(builder, gap, gap, so_far)


def _add_length(builder: Builder, x: Vector, y: Vector, so_far: Vector) -> Vector:
    return builder.fadd(absolute(builder, builder.fsub(x, y)), so_far)


# (x, y, stride, d, block, width): fill the block from points x (d, 8) and y (d, stride).
squared_distances = _all_pairs(_add_square)
cityblock_distances = _all_pairs(_add_length)
inner_products = _all_pairs(_multiply_add)
