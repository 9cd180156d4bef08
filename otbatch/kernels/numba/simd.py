"""A vector of eight floats as a Numba type, with raw pointers to load it from.

Explicit vectors keep the kernels in registers whatever the auto-vectoriser makes of a loop, and
compile much faster than array expressions. LLVM maps them onto any instruction set.

Each decorated function here emits LLVM instructions, and is called from compiled code without its
first argument. Numbers are broadcast wherever a vector is expected.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import models, register_model
from numpy.polynomial import Chebyshev, Polynomial

from .internals.annotations import Pointer
from .internals.references import ADDRESS
from .internals.routines import array_address, declare

LANES = 8
WIDE = 4 * LANES  # of a wide vector, whose independent parts hide each other's latency
CACHE_LINE = 64  # bytes

Vector = Any
Builder = Any

_I32, I64 = ir.IntType(32), ir.IntType(64)
_FUSE = ("contract",)  # a product and a sum may become one instruction


class _VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        element = manager.lookup(kind.dtype).be_type
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


class TypedAddress(NamedTuple):
    """A ``Pointer`` as the emitting functions see it. An LLVM address has no element type."""

    address: Any
    element: Any
    """The type of the numbers there."""


def shuffle(builder: Builder, first: Vector, second: Vector, lanes: list[int]) -> Vector:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def broadcast(builder: Builder, number: Any, lanes: int = LANES) -> Vector:
    single = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, _I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def _register(
    function: Any, emit: Any, returns: Callable[..., Any], *forms: tuple[Any, ...], spread: bool
) -> None:
    def lower(context: Any, builder: Builder, call: Any, values: Any) -> Any:
        def convert(value: Any, kind: Any) -> Any:
            if isinstance(kind, types.Array):
                address = array_address(context, builder, kind, value)
                return convert(address, types.CPointer(kind.dtype))
            if isinstance(kind, types.CPointer):
                return TypedAddress(value, context.get_value_type(kind.dtype))
            if spread and isinstance(kind, types.Number):
                number = context.cast(builder, value, kind, call.return_type.dtype)
                return broadcast(builder, number, call.return_type.lanes)
            if kind in types.integer_domain:
                return context.cast(builder, value, kind, types.int64)
            return value

        result = emit(builder, *map(convert, values, call.args))
        if result is None:
            return context.get_dummy_value()
        return result.address if isinstance(result, TypedAddress) else result

    def signature_for(*arguments: Any) -> Any:
        result = returns(*arguments)
        return result and result(*arguments)

    declare(function, signature_for, lower, *forms)


def _primitive(returns: Callable[..., Any], spread: bool = False) -> Callable[[Any], Any]:
    """Make a function callable from compiled code; ``returns`` maps argument types to its type."""

    def decorate(emit: Any) -> Any:
        _register(emit, emit, returns, spread=spread)
        return emit

    return decorate


def _any_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


_lanewise = _primitive(_any_vector, spread=True)
_reduction = _primitive(lambda vector, *_: vector.dtype)
reading = _primitive(lambda memory, *_: _VectorType(memory.dtype))
writing = _primitive(lambda *_: types.none)
integer_primitive = _primitive(lambda *_: types.int64)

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


def _declared(builder: Builder, name: str, kind: Any) -> Any:
    return builder.module.globals.get(name) or ir.Function(builder.module, kind, name)


def intrinsic(builder: Builder, name: str, *vectors: Vector) -> Vector:
    kind = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
    name = f"llvm.{name}.v{vectors[0].type.count}f{32 if _is_single(vectors[0]) else 64}"
    return builder.call(_declared(builder, name, kind), vectors)


def _constant(like: Vector, number: float) -> Vector:
    return like.type([number] * like.type.count)


# Addresses and memory


@_primitive(lambda array: types.CPointer(array.dtype))
def pointer(builder: Builder, array: TypedAddress) -> Pointer:
    """The start of a contiguous array, which the caller keeps alive."""
    return array


@_primitive(lambda memory, _: memory)
def at(builder: Builder, memory: Pointer, index: Any) -> Pointer:
    """The address of ``memory[index]``."""
    address = builder.gep(memory.address, [index], source_etype=memory.element)
    return memory._replace(address=address)


@_primitive(lambda memory, _: memory)
def at_byte(builder: Builder, memory: Pointer, offset: Any) -> Pointer:
    """The address that is this many bytes further on."""
    moved = builder.add(builder.ptrtoint(memory.address, I64), offset)
    return memory._replace(address=builder.inttoptr(moved, memory.address.type))


@_primitive(lambda memory: memory)
def aligned(builder: Builder, memory: Pointer) -> Pointer:
    """The next start of a cache line, in an array of floats."""
    bytes_short = builder.and_(
        builder.neg(builder.ptrtoint(memory.address, I64)), I64(CACHE_LINE - 1)
    )
    size = 4 if isinstance(memory.element, ir.FloatType) else 8
    return at(builder, memory, builder.udiv(bytes_short, I64(size)))


def load_number(builder: Builder, memory: TypedAddress, index: Any) -> Any:
    return builder.load(at(builder, memory, index).address, typ=memory.element)


def _vector_at(builder: Builder, memory: TypedAddress, index: Any, kind: Any) -> Any:
    return builder.bitcast(at(builder, memory, index).address, ir.PointerType(kind))


@reading
def load(builder: Builder, memory: Pointer, index: Any, lanes: int = LANES) -> Vector:
    """``memory[index : index + LANES]``. Only emitting functions may choose ``lanes``."""
    kind = ir.VectorType(memory.element, lanes)
    return builder.load(_vector_at(builder, memory, index, kind), align=4, typ=kind)


@_primitive(lambda memory, _: _VectorType(memory.dtype, WIDE))
def load_wide(builder: Builder, memory: Pointer, entry: Any) -> Vector:
    """That entry of an array of wide vectors. The lanewise functions take these too."""
    return load(builder, memory, builder.mul(entry, I64(WIDE)), WIDE)


@writing
def store_wide(builder: Builder, memory: Pointer, entry: Any, vector: Vector) -> None:
    store(builder, memory, builder.mul(entry, I64(WIDE)), vector)


@_primitive(lambda memory, _: _VectorType(memory.dtype, WIDE), spread=True)
def filled_wide(builder: Builder, memory: Pointer, number: Vector) -> Vector:
    return number


@writing
def store(builder: Builder, memory: Pointer, index: Any, vector: Vector) -> None:
    """Write the vector from ``memory[index]`` on."""
    builder.store(vector, _vector_at(builder, memory, index, vector.type), align=4)


@_primitive(lambda memory, _: _VectorType(memory.dtype), spread=True)
def filled(builder: Builder, memory: Pointer, number: Vector) -> Vector:
    """A vector of the memory's dtype, with this number in every lane."""
    return number


@writing
def prefetch(builder: Builder, memory: Pointer, index: Any) -> None:
    """Start to load the cache line of ``memory[index]``. The address need not be valid."""
    address = builder.bitcast(at(builder, memory, index).address, ADDRESS)
    kind = ir.FunctionType(ir.VoidType(), [ADDRESS, _I32, _I32, _I32])
    declared = _declared(builder, "llvm.prefetch.p0", kind)
    for_reading, into_second_cache, of_data = _I32(0), _I32(2), _I32(1)
    builder.call(declared, [address, for_reading, into_second_cache, of_data])


@integer_primitive
def fetch_add(builder: Builder, memory: Pointer, amount: Any) -> Any:
    """Add to ``memory[0]`` atomically, and return what it was."""
    return builder.atomic_rmw("add", memory.address, amount, "monotonic")


@_primitive(lambda _: types.int64)
def call_back(builder: Builder, address: Any) -> Any:
    """Call the C function at this address, which takes nothing and returns an integer."""
    kind = ir.PointerType(ir.FunctionType(I64, []))
    return builder.call(builder.inttoptr(address, kind), [])


# Lanewise arithmetic


@_lanewise
def fma(builder: Builder, x: Vector, y: Vector, z: Vector) -> Vector:
    """``x * y + z``, guaranteed to round once."""
    return intrinsic(builder, "fma", x, y, z)


@_lanewise
def if_less(builder: Builder, x: Vector, y: Vector, then: Vector, otherwise: Vector) -> Vector:
    """``then if x < y else otherwise``."""
    return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)


@_primitive(lambda memory, _: _VectorType(memory.dtype))
def converted(builder: Builder, memory: Pointer, vector: Vector) -> Vector:
    """The vector, in the memory's dtype."""
    kind = ir.VectorType(memory.element, LANES)
    if kind == vector.type:
        return vector
    return (builder.fpext if _is_single(vector) else builder.fptrunc)(vector, kind)


@_primitive(lambda _: types.float64)
def as_float64(builder: Builder, number: Any) -> Any:
    """A float of either dtype, as a float64."""
    return builder.fpext(number, ir.DoubleType())


@_lanewise
def minimum(builder: Builder, x: Vector, y: Vector) -> Vector:
    """The smaller; ``y`` if either is NaN."""
    return if_less(builder, x, y, x, y)


@_lanewise
def maximum(builder: Builder, x: Vector, y: Vector) -> Vector:
    """The larger; ``y`` if either is NaN."""
    return if_less(builder, y, x, x, y)


@_lanewise
def clamp(builder: Builder, x: Vector, low: Vector, high: Vector) -> Vector:
    """``x`` within these bounds; ``low`` if it is NaN."""
    return minimum(builder, maximum(builder, x, low), high)


@_lanewise
def absolute(builder: Builder, x: Vector) -> Vector:
    return intrinsic(builder, "fabs", x)


@_lanewise
def sqrt(builder: Builder, x: Vector) -> Vector:
    return intrinsic(builder, "sqrt", x)


@_lanewise
def floor(builder: Builder, x: Vector) -> Vector:
    return intrinsic(builder, "floor", x)


def _polynomial(builder: Builder, x: Vector, coefficients: list[float]) -> Vector:
    """By Horner's scheme in ``x**2``, which halves the chain of dependent operations."""

    def add_product(factor: Vector, high: Vector, low: Vector) -> Vector:
        return intrinsic(builder, "fmuladd", high, factor, low)

    terms = [_constant(x, coefficient) for coefficient in coefficients]
    pairs = [add_product(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=True)]
    return functools.reduce(functools.partial(add_product, builder.fmul(x, x)), reversed(pairs))


@functools.cache
def _exp2_series(terms: int) -> list[float]:
    """A near-minimax polynomial for ``2**x`` on [-1/2, 1/2]."""
    taylor = Polynomial([math.log(2) ** k / math.factorial(k) for k in range(16)])
    series = taylor.convert(kind=Chebyshev, domain=[-0.5, 0.5]).truncate(terms)
    return list(map(float, series.convert(kind=Polynomial).coef))


def _layout(vector: Vector) -> tuple[Any, int, int]:
    """The integer vector type of the same width, the mantissa's bits, and the exponent's bias."""
    word, mantissa, bias = (_I32, 23, 127) if _is_single(vector) else (I64, 52, 1023)
    return ir.VectorType(word, vector.type.count), mantissa, bias


@_lanewise
def exp2(builder: Builder, x: Vector) -> Vector:
    """``2**x``, which must not overflow. It is exactly 0 where it underflows or ``x`` is NaN."""
    *_, bias = _layout(x)
    return _exp2(builder, maximum(builder, x, _constant(x, -bias)))


@_lanewise
def exp2_or_nan(builder: Builder, x: Vector) -> Vector:
    """The same, but NaN stays NaN."""
    *_, bias = _layout(x)
    return _exp2(builder, maximum(builder, _constant(x, -bias), x))


def _exp2(builder: Builder, x: Vector) -> Vector:
    words, mantissa, bias = _layout(x)
    # Adding this leaves the nearest integer, plus the bias, in the lowest bits.
    magic = _constant(x, 1.5 * 2.0**mantissa + bias)
    rounded = builder.fadd(x, magic)
    power = builder.shl(builder.bitcast(rounded, words), words([mantissa] * words.count))
    fraction = builder.fsub(x, builder.fsub(rounded, magic))
    series = _exp2_series(6 if _is_single(x) else 12)  # enough for one rounding
    return builder.fmul(_polynomial(builder, fraction, series), builder.bitcast(power, x.type))


@_lanewise
def exp2_secant(builder: Builder, x: Vector) -> Vector:
    """``(2**x - 1) / x``, which keeps its digits near 0."""
    terms = 8 if _is_single(x) else 14  # of its Taylor series, for one rounding at |x| < 1/2
    series = [math.log(2) ** k / math.factorial(k) for k in range(1, terms + 1)]
    near = _polynomial(builder, x, series)
    far = builder.fdiv(builder.fsub(exp2(builder, x), _constant(x, 1.0)), x)
    return if_less(builder, absolute(builder, x), _constant(x, 0.5), near, far)


@_lanewise
def log2(builder: Builder, x: Vector) -> Vector:
    """The base-2 logarithm of positive, normal numbers."""
    words, mantissa, _ = _layout(x)
    bits, shift = builder.bitcast(x, words), words([mantissa] * words.count)
    lowest = builder.bitcast(_constant(x, math.sqrt(0.5)), words)
    exponent = builder.ashr(builder.sub(bits, lowest), shift)
    near_one = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), x.type)
    one = _constant(x, 1.0)
    t = builder.fdiv(builder.fsub(near_one, one), builder.fadd(near_one, one))
    terms = 4 if _is_single(x) else 10  # of log(m) = 2 atanh(t), for one rounding at |t| < 0.172
    series = [2 / math.log(2) / (2 * k + 1) for k in range(terms)]
    whole = builder.sitofp(builder.trunc(exponent, ir.VectorType(_I32, words.count)), x.type)
    series_at_t = _polynomial(builder, builder.fmul(t, t), series)
    return intrinsic(builder, "fmuladd", t, series_at_t, whole)


# Across lanes


def _fold(builder: Builder, vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Any:
    while (count := vector.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        vector = combine(*(shuffle(builder, vector, vector, list(half)) for half in halves))
    return builder.extract_element(vector, _I32(0))


@_reduction
def total(builder: Builder, vector: Vector) -> Any:
    return _fold(builder, vector, builder.fadd)


@_reduction
def largest(builder: Builder, vector: Vector) -> Any:
    return _fold(builder, vector, lambda x, y: maximum(builder, x, y))


@_reduction
def smallest(builder: Builder, vector: Vector) -> Any:
    return _fold(builder, vector, lambda x, y: minimum(builder, x, y))


def _lanes_where(builder: Builder, number: Any, comparison: str, vector: Vector) -> Any:
    lanes = builder.fcmp_ordered(comparison, broadcast(builder, number), vector)
    return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), I64)


@integer_primitive
def any_less(builder: Builder, number: Any, vector: Vector) -> Any:
    """1 if the number, which has the vector's dtype, is below one of its lanes; otherwise 0."""
    bits = _lanes_where(builder, number, "<", vector)
    return builder.zext(builder.icmp_unsigned("!=", bits, I64(0)), I64)


@integer_primitive
def equal_lanes(builder: Builder, number: Any, vector: Vector) -> Any:
    """A bit for each lane that equals the number, which has the vector's dtype."""
    return _lanes_where(builder, number, "==", vector)


@integer_primitive
def lowest_bit(builder: Builder, bits: Any) -> Any:
    """The place of the lowest bit that is set."""
    return builder.cttz(bits, ir.IntType(1)(0))
