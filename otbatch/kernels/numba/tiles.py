"""Primitives on a block of eight contiguous rows, whose width is a multiple of ``LANES``.

Like those of ``simd``, they emit LLVM instructions. Each keeps a tile of vectors in registers.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

from .internals.references import new_cell
from .simd import (
    I64,
    LANES,
    Builder,
    Pointer,
    Vector,
    absolute,
    at,
    broadcast,
    exp2_or_nan,
    fma,
    intrinsic,
    load,
    load_number,
    maximum,
    prefetch,
    reading,
    shuffle,
    store,
    writing,
)

_ZERO = I64(0)
_DOUBLE = 2 * LANES
_REGISTER = _DOUBLE if binding.get_host_cpu_features().get("avx512f") else LANES  # in float32
# A tile of pairs is this many rows of a double vector in float32. Its sums fill eight registers.
_TILE_ROWS = _REGISTER // 2
# Each coordinate of the columns is a stream, and a processor follows only a few by itself.
_AHEAD = 2 * _DOUBLE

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
def _loop(builder: Builder, stop: Any, stride: int = LANES, start: Any = _ZERO) -> Iterator[Any]:
    """``for index in range(start, stop, stride)``."""
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", start, stop), body, end)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(stride), flags=["nsw"])
    index.add_incoming(start, entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, stop), body, end)
    builder.position_at_end(end)


def _accumulate(
    builder: Builder, starts: list[Vector], loop: Any, update: Callable[..., list[Vector]]
) -> list[Vector]:
    """A ``_loop`` that carries vectors in registers: ``carried = update(index, carried)``."""
    kind = starts[0].type
    cells = [new_cell(builder, kind) for _ in starts]
    for cell, start in zip(cells, starts, strict=True):
        builder.store(start, cell)
    with loop as index:
        carried = (builder.load(cell, typ=kind) for cell in cells)
        for cell, value in zip(cells, update(index, carried), strict=True):
            builder.store(value, cell)
    return [builder.load(cell, typ=kind) for cell in cells]


def _spans(builder: Builder, width: Any) -> list[tuple[int, Any]]:
    """The lanes and the loops that cover a row: whole registers, and then any vector left."""
    whole = builder.and_(width, I64(-_REGISTER))
    spans = [(_REGISTER, _loop(builder, whole, _REGISTER))]
    return spans + [(LANES, _loop(builder, width, LANES, whole))] * (_REGISTER > LANES)


def _halves(builder: Builder, vector: Vector) -> list[Vector]:
    lanes = list(range(_DOUBLE))
    return [shuffle(builder, vector, vector, half) for half in (lanes[:LANES], lanes[LANES:])]


def _reduce_rows(
    builder: Builder, start: Vector, width: Any, update: Callable[..., list[Vector]], combine: Any
) -> Vector:
    """Carry a vector along each of eight rows, by ``update(lanes, j, carried)``, and fold them."""
    carried = [start] * LANES
    for lanes, loop in _spans(builder, width):
        carried = _accumulate(builder, carried, loop, functools.partial(update, lanes))
        if lanes > LANES:
            carried = [combine(*_halves(builder, vector)) for vector in carried]
    return _fold_each(builder, carried, combine)


def _multiply_add(builder: Builder, x: Vector, y: Vector, z: Vector) -> Vector:
    return intrinsic(builder, "fmuladd", x, y, z)


@reading
def row_dots(builder: Builder, block: Pointer, width: Any, values: Pointer) -> Vector:
    """``block @ values``."""
    rows = _rows(builder, block, width)

    def update(lanes: int, j: Any, sums: list[Vector]) -> list[Vector]:
        value = load(builder, values, j, lanes)
        entries = (load(builder, row, j, lanes) for row in rows)
        return [_multiply_add(builder, x, value, s) for x, s in zip(entries, sums, strict=True)]

    return _reduce_rows(builder, _repeated(block, 0.0, _REGISTER), width, update, builder.fadd)


@reading
def row_peaks(
    builder: Builder, block: Pointer, width: Any, factor: Vector, offsets: Pointer
) -> Vector:
    """The largest ``factor * block + offsets`` in each row. ``factor`` is uniform."""
    rows, larger = _rows(builder, block, width), functools.partial(maximum, builder)

    def update(lanes: int, j: Any, peaks: list[Vector]) -> list[Vector]:
        offset = load(builder, offsets, j, lanes)
        factors = shuffle(builder, factor, factor, [0] * lanes)
        entries = (load(builder, row, j, lanes) for row in rows)
        values = (_multiply_add(builder, entry, factors, offset) for entry in entries)
        return [larger(value, peak) for value, peak in zip(values, peaks, strict=True)]

    return _reduce_rows(builder, _repeated(block, -math.inf, _REGISTER), width, update, larger)


@writing
def add_rows(builder: Builder, block: Pointer, width: Any, factors: Pointer, sums: Pointer) -> None:
    """``sums += factors @ block``."""
    rows = _rows(builder, block, width)
    for lanes, loop in _spans(builder, width):
        scales = [_entry(builder, factors, I64(k), lanes) for k in range(LANES)]
        with loop as j:
            # Two chains hide the latency of a multiply-add. Neither waits for the last call's sums.
            entries = [load(builder, row, j, lanes) for row in rows]
            chains = [builder.fmul(entries[k], scales[k]) for k in range(2)]
            for k in range(2, LANES):
                chains[k % 2] = _multiply_add(builder, entries[k], scales[k], chains[k % 2])
            so_far = load(builder, sums, j, lanes)
            store(builder, sums, j, builder.fadd(builder.fadd(*chains), so_far))


@writing
def exponentiate_row(
    builder: Builder,
    row: Pointer,
    width: Any,
    factor: Vector,
    shift: Vector,
    offsets: Pointer,
    out: Pointer,
) -> None:
    """``out = 2**(factor * row + (shift + offsets))``. The two vectors are uniform."""
    for lanes, loop in _spans(builder, width):
        factors, shifts = (shuffle(builder, x, x, [0] * lanes) for x in (factor, shift))
        with loop as j:
            constants = builder.fadd(shifts, load(builder, offsets, j, lanes))
            exponents = fma(builder, load(builder, row, j, lanes), factors, constants)
            store(builder, out, j, exp2_or_nan(builder, exponents))


def _scaled_places(builder: Builder, places: Pointer, stride: Any) -> list[Any]:
    """``places[:8] * stride``."""
    return [builder.mul(load_number(builder, places, I64(k)), stride) for k in range(LANES)]


@writing
def gather_rows(
    builder: Builder,
    source: Pointer,
    rows: Pointer,
    row_stride: Any,
    columns: Pointer,
    column_stride: Any,
    block: Pointer,
    width: Any,
) -> None:
    """``block[k, j] = source[rows[k] * row_stride + columns[j] * column_stride]``.

    The columns must rise, but for padding that repeats the first.
    """
    sources = [at(builder, source, start) for start in _scaled_places(builder, rows, row_stride)]
    targets = _rows(builder, block, width)
    with _loop(builder, width) as j:
        places = _scaled_places(builder, at(builder, columns, j), column_stride)
        are_adjacent = builder.icmp_signed("==", builder.sub(places[-1], places[0]), I64(LANES - 1))
        with builder.if_else(are_adjacent) as (adjacent, scattered):
            with adjacent:
                for row, target in zip(sources, targets, strict=True):
                    store(builder, target, j, load(builder, row, places[0]))
            with scattered, _loop(builder, I64(LANES), 1) as k:
                row = at(builder, source, builder.mul(load_number(builder, rows, k), row_stride))
                vector = _repeated(block, 0.0)
                for lane, place in enumerate(places):
                    number = load_number(builder, row, place)
                    vector = builder.insert_element(vector, number, I64(lane))
                store(builder, at(builder, block, builder.mul(k, width)), j, vector)


@writing
def transpose_rows(
    builder: Builder, source: Pointer, places: Pointer, stride: Any, block: Pointer, width: Any
) -> None:
    """``block[:, k] = source[places[k], :8]`` for k below 8. The source's rows have this stride."""
    vectors = [load(builder, source, start) for start in _scaled_places(builder, places, stride)]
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
        height = _TILE_ROWS if isinstance(block.element, ir.FloatType) else _TILE_ROWS // 2
        with _loop(builder, width, _DOUBLE) as j, _loop(builder, I64(LANES), height) as first:

            def update(axis: Any, sums: list[Vector]) -> list[Vector]:
                place = builder.add(builder.mul(axis, stride), j)
                others = load(builder, y, place, _DOUBLE)
                prefetch(builder, y, builder.add(place, I64(_AHEAD)))
                points = at(builder, x, builder.add(builder.mul(axis, I64(LANES)), first))
                own = (_entry(builder, points, I64(k), _DOUBLE) for k in range(height))
                return [add(builder, point, others, s) for point, s in zip(own, sums, strict=True)]

            zeros = [_repeated(block, 0.0, _DOUBLE)] * height
            tile = _accumulate(builder, zeros, _loop(builder, d, 1), update)
            # At an odd end, the first half of each row overwrites the second.
            second = builder.add(j, I64(LANES))
            second = builder.select(builder.icmp_signed("<", second, width), second, j)
            rows = _rows(builder, at(builder, block, builder.mul(first, width)), width)
            for row, sums in zip(rows, tile, strict=False):
                low, high = _halves(builder, sums)
                store(builder, row, second, high)
                store(builder, row, j, low)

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
