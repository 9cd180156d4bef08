"""A vector of eight floats as a Numba type, with raw pointers to load it from.

Explicit vectors keep the kernels in registers whatever the auto-vectoriser makes of a loop, and
compile much faster than array expressions. LLVM maps them onto any instruction set.

Each decorated function here emits LLVM instructions, and is called from compiled code without its
first argument. Numbers are broadcast wherever a vector is expected.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

LANES = 8

Pointer = Any
Vector = Any
Builder = Any

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FUSE = ("contract",)  # a product and a sum may become one instruction


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).be_type, LANES))


def _shuffle(builder: Builder, first: Vector, second: Vector, lanes: list[int]) -> Vector:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _broadcast(builder: Builder, number: Any) -> Vector:
    single = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _I32(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _register(
    function: Any, emit: Any, returns: Callable[..., Any], *forms: tuple[Any, ...], spread: bool
) -> None:
    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            result = returns(*arguments)
            return result and signature(result, *map(types.unliteral, arguments))

    def lower(context: Any, builder: Builder, call: Any, values: Any) -> Any:
        def convert(value: Any, kind: Any) -> Any:
            if spread and isinstance(kind, types.Number):
                return _broadcast(
                    builder, context.cast(builder, value, kind, call.return_type.dtype)
                )
            return (
                context.cast(builder, value, kind, types.int64)
                if kind in types.integer_domain
                else value
            )

        result = emit(builder, *map(convert, values, call.args))
        return context.get_dummy_value() if result is None else result

    infer_global(function, types.Function(Template))
    for form in forms:
        lower_builtin(function, *form)(lower)


def _primitive(returns: Callable[..., Any], spread: bool = False) -> Callable[[Any], Any]:
    """Make a function callable from compiled code; ``returns`` maps argument types to its type."""

    def decorate(emit: Any) -> Any:
        _register(emit, emit, returns, (types.VarArg(types.Any),), spread=spread)
        return emit

    return decorate


def _any_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


_lanewise = _primitive(_any_vector, spread=True)
_reduction = _primitive(lambda vector, *_: vector.dtype)
_reading = _primitive(lambda memory, *_: _VectorType(memory.dtype))
_writing = _primitive(lambda *_: types.none)

for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _register(
        getattr(operator, _name),
        lambda builder, x, y, name=_instruction: getattr(builder, name)(x, y, flags=_FUSE),
        _any_vector,
        (_VectorType, _VectorType),
        (_VectorType, types.Number),
        (types.Number, _VectorType),
        spread=True,
    )


def _is_single(vector: Vector) -> bool:
    return isinstance(vector.type.element, ir.FloatType)


def _call(builder: Builder, name: str, *vectors: Vector) -> Vector:
    kind = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
    name = f"llvm.{name}.v{LANES}f{32 if _is_single(vectors[0]) else 64}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), vectors)


def _constant(like: Vector, number: float) -> Vector:
    return like.type([number] * LANES)


# Memory


@_primitive(lambda array: types.CPointer(array.dtype))
def pointer(builder: Builder, array: Any) -> Pointer:
    """The start of a contiguous array, which the caller keeps alive."""
    return builder.extract_value(array, 4)  # after meminfo, parent, nitems and itemsize


@_primitive(lambda memory, _: memory)
def at(builder: Builder, memory: Pointer, index: Any) -> Pointer:
    """The address of ``memory[index]``."""
    return builder.gep(memory, [index])


def _vector_at(builder: Builder, memory: Pointer, index: Any) -> Pointer:
    kind = ir.VectorType(memory.type.pointee, LANES)
    return builder.bitcast(at(builder, memory, index), kind.as_pointer())


@_reading
def load(builder: Builder, memory: Pointer, index: Any) -> Vector:
    """``memory[index : index + LANES]``."""
    return builder.load(_vector_at(builder, memory, index), align=4)


@_writing
def store(builder: Builder, memory: Pointer, index: Any, vector: Vector) -> None:
    """Write to ``memory[index : index + LANES]``."""
    builder.store(vector, _vector_at(builder, memory, index), align=4)


@_primitive(lambda memory, _: _VectorType(memory.dtype), spread=True)
def filled(builder: Builder, memory: Pointer, number: Vector) -> Vector:
    """A vector of the memory's dtype, with this number in every lane."""
    return number


@_primitive(lambda *_: types.int64)
def fetch_add(builder: Builder, memory: Pointer, amount: Any) -> Any:
    """Add to ``memory[0]`` atomically, and return what it was."""
    return builder.atomic_rmw("add", memory, amount, "monotonic")


# Lanewise arithmetic


@_lanewise
def fma(builder: Builder, x: Vector, y: Vector, z: Vector) -> Vector:
    """``x * y + z``, guaranteed to round once."""
    return _call(builder, "fma", x, y, z)


@_lanewise
def if_less(builder: Builder, x: Vector, y: Vector, then: Vector, otherwise: Vector) -> Vector:
    """``then if x < y else otherwise``."""
    return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)


@_lanewise
def minimum(builder: Builder, x: Vector, y: Vector) -> Vector:
    """The smaller; ``y`` if either is NaN."""
    return if_less(builder, x, y, x, y)


@_lanewise
def maximum(builder: Builder, x: Vector, y: Vector) -> Vector:
    """The larger; ``y`` if either is NaN."""
    return if_less(builder, y, x, x, y)


@_lanewise
def absolute(builder: Builder, x: Vector) -> Vector:
    return _call(builder, "fabs", x)


@_lanewise
def sqrt(builder: Builder, x: Vector) -> Vector:
    return _call(builder, "sqrt", x)


@_lanewise
def floor(builder: Builder, x: Vector) -> Vector:
    return _call(builder, "floor", x)


def _polynomial(builder: Builder, x: Vector, coefficients: list[float]) -> Vector:
    result = _constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _call(builder, "fmuladd", result, x, _constant(x, coefficient))
    return result


def _layout(vector: Vector) -> tuple[Any, int, int]:
    """The integer vector type of the same width, the mantissa's bits, and the exponent's bias."""
    word, mantissa, bias = (_I32, 23, 127) if _is_single(vector) else (_I64, 52, 1023)
    return ir.VectorType(word, LANES), mantissa, bias


@_lanewise
def exp2(builder: Builder, x: Vector) -> Vector:
    """``2**x``, which must not overflow. It is exactly 0 where it underflows or ``x`` is NaN."""
    words, mantissa, bias = _layout(x)
    x = maximum(builder, x, _constant(x, -bias))
    # Adding this leaves the nearest integer, plus the bias, in the lowest bits.
    magic = _constant(x, 1.5 * 2.0**mantissa + bias)
    rounded = builder.fadd(x, magic)
    power = builder.shl(builder.bitcast(rounded, words), words([mantissa] * LANES))
    fraction = builder.fsub(x, builder.fsub(rounded, magic))
    terms = 7 if _is_single(x) else 13  # of the Taylor series, for one rounding on [-1/2, 1/2]
    series = [math.log(2) ** k / math.factorial(k) for k in range(terms)]
    return builder.fmul(_polynomial(builder, fraction, series), builder.bitcast(power, x.type))


@_lanewise
def log2(builder: Builder, x: Vector) -> Vector:
    """The base-2 logarithm of positive, normal numbers."""
    words, mantissa, _ = _layout(x)
    bits, shift = builder.bitcast(x, words), words([mantissa] * LANES)
    lowest = builder.bitcast(_constant(x, math.sqrt(0.5)), words)
    exponent = builder.ashr(builder.sub(bits, lowest), shift)
    near_one = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), x.type)
    one = _constant(x, 1.0)
    t = builder.fdiv(builder.fsub(near_one, one), builder.fadd(near_one, one))
    terms = 4 if _is_single(x) else 10  # of log(m) = 2 atanh(t), for one rounding at |t| < 0.172
    series = [2 / math.log(2) / (2 * k + 1) for k in range(terms)]
    whole = builder.sitofp(builder.trunc(exponent, ir.VectorType(_I32, LANES)), x.type)
    return _call(builder, "fmuladd", t, _polynomial(builder, builder.fmul(t, t), series), whole)


# Across lanes


def _fold(builder: Builder, vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Any:
    for distance in (4, 2, 1):
        swapped = _shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)])
        vector = combine(vector, swapped)
    return builder.extract_element(vector, _I32(0))


@_reduction
def total(builder: Builder, vector: Vector) -> Any:
    return _fold(builder, vector, builder.fadd)


@_reduction
def largest(builder: Builder, vector: Vector) -> Any:
    return _fold(builder, vector, lambda x, y: maximum(builder, x, y))


def _fold_each(builder: Builder, vectors: list[Vector], combine: Any) -> Vector:
    """Reduce eight vectors at once: lane k of the result comes from the k-th."""
    within = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    across = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    for patterns in (within, within, across):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(*(_shuffle(builder, *pair, p) for p in patterns)) for pair in pairs]
    return vectors[0]


# Blocks of eight contiguous rows, whose width is a multiple of LANES


def _rows(builder: Builder, block: Pointer, width: Any) -> list[Pointer]:
    return [at(builder, block, builder.mul(width, _I64(row))) for row in range(LANES)]


def _accumulate(
    builder: Builder, start: Vector, stop: Any, stride: int, update: Callable[..., list[Vector]]
) -> list[Vector]:
    """A loop that carries eight vectors in registers: ``carried = update(index, carried)``."""
    cells = [cgutils.alloca_once_value(builder, start) for _ in range(LANES)]
    with cgutils.for_range_slice(builder, _I64(0), stop, _I64(stride)) as (index, _):
        for cell, value in zip(cells, update(index, map(builder.load, cells)), strict=True):
            builder.store(value, cell)
    return [builder.load(cell) for cell in cells]


def _repeated(memory: Pointer, number: float) -> Vector:
    return ir.VectorType(memory.type.pointee, LANES)([number] * LANES)


@_reading
def row_dots(builder: Builder, block: Pointer, width: Any, values: Pointer) -> Vector:
    """``block @ values``."""
    rows = _rows(builder, block, width)

    def update(j: Any, sums: list[Vector]) -> list[Vector]:
        value = load(builder, values, j)
        pairs = zip(rows, sums, strict=True)
        return [_call(builder, "fmuladd", load(builder, row, j), value, s) for row, s in pairs]

    sums = _accumulate(builder, _repeated(block, 0.0), width, LANES, update)
    return _fold_each(builder, sums, builder.fadd)


@_reading
def row_peaks(
    builder: Builder, block: Pointer, width: Any, slope: Vector, offsets: Pointer
) -> Vector:
    """The largest ``slope * block + offsets`` in each row."""
    rows = _rows(builder, block, width)

    def update(j: Any, peaks: list[Vector]) -> list[Vector]:
        offset = load(builder, offsets, j)
        values = (_call(builder, "fmuladd", load(builder, row, j), slope, offset) for row in rows)
        return [maximum(builder, value, peak) for value, peak in zip(values, peaks, strict=True)]

    peaks = _accumulate(builder, _repeated(block, -math.inf), width, LANES, update)
    return _fold_each(builder, peaks, lambda x, y: maximum(builder, x, y))


@_writing
def add_rows(builder: Builder, block: Pointer, width: Any, factors: Pointer, sums: Pointer) -> None:
    """``sums += factors @ block``."""
    rows = _rows(builder, block, width)
    scales = [
        _broadcast(builder, builder.load(at(builder, factors, _I64(k)))) for k in range(LANES)
    ]
    with cgutils.for_range_slice(builder, _I64(0), width, _I64(LANES)) as (j, _):
        # Two chains hide the latency of a multiply-add.
        chains = [load(builder, sums, j), builder.fmul(load(builder, rows[0], j), scales[0])]
        for k in range(1, LANES):
            entry = load(builder, rows[k], j)
            chains[k % 2] = _call(builder, "fmuladd", entry, scales[k], chains[k % 2])
        store(builder, sums, j, builder.fadd(*chains))


def _distances(add: Callable[[Builder, Vector, Vector], Vector]) -> Any:
    def emit(
        builder: Builder, x: Pointer, y: Pointer, stride: Any, d: Any, block: Pointer, width: Any
    ) -> None:
        points, rows = _rows(builder, x, d), _rows(builder, block, width)
        with cgutils.for_range_slice(builder, _I64(0), width, _I64(LANES)) as (j, _):

            def update(axis: Any, sums: list[Vector]) -> list[Vector]:
                others = load(builder, y, builder.add(builder.mul(axis, stride), j))
                own = (_broadcast(builder, builder.load(at(builder, p, axis))) for p in points)
                pairs = zip(own, sums, strict=True)
                return [add(builder, builder.fsub(p, others), s) for p, s in pairs]

            sums = _accumulate(builder, _repeated(block, 0.0), d, 1, update)
            for row, distance in zip(rows, sums, strict=True):
                store(builder, row, j, distance)

    return _writing(emit)


# (x, y, stride, d, block, width): fill the block from points x (8, d) and y (d, stride).
squared_distances = _distances(lambda builder, gap, s: _call(builder, "fmuladd", gap, gap, s))
cityblock_distances = _distances(lambda builder, gap, s: builder.fadd(absolute(builder, gap), s))
