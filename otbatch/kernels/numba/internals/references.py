"""Named tuples that compiled code passes by their address, since a copy would take longer."""

import functools
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate

ADDRESS = ir.PointerType(ir.IntType(8))


class Reference(types.Type):
    """The type of a named tuple's address, whose fields read as the tuple's own do."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record})")


@extending.register_model(Reference)
class _ReferenceModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Reference) -> None:
        super().__init__(manager, kind, ADDRESS)


@extending.infer_getattr
class _ReferenceFields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        return kind.record[kind.record.fields.index(name)]


@functools.cache
def _locate(record: Any, index: int) -> tuple[int, Any]:
    """A field's offset in bytes, and its LLVM type."""
    context = cpu_target.target_context
    fields = [context.get_value_type(field) for field in record]
    offset = ir.LiteralStructType(fields).get_element_offset(context.target_data, index)
    return offset, fields[index]


def _advance(builder: Any, address: Any, offset: int) -> Any:
    return builder.gep(address, [cgutils.intp_t(offset)], True, source_etype=ir.IntType(8))


def new_cell(builder: Any, kind: Any) -> Any:
    """Room on the stack for one value of an LLVM type."""
    with builder.goto_entry_block():  # only cells from there are promoted to registers
        return builder.alloca(kind)


@extending.lower_getattr_generic(Reference)
def load_field(context: Any, builder: Any, kind: Reference, address: Any, name: str) -> Any:
    """By its offset. Otherwise each instruction would spell out the whole tuple's type."""
    offset, field_type = _locate(kind.record, kind.record.fields.index(name))
    field = builder.bitcast(_advance(builder, address, offset), ir.PointerType(field_type))
    return builder.load(field, typ=field_type)


@extending.intrinsic
def by_reference(typing_context: Any, record: Any) -> Any:
    """The address of a copy of the named tuple. It lasts until the calling function returns."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        cell = new_cell(builder, values[0].type)
        builder.store(values[0], cell)
        return builder.bitcast(cell, ADDRESS)

    return Reference(record)(record), emit


@extending.intrinsic
def contents(typing_context: Any, reference: Any) -> Any:
    """The tuple at this address."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        kind = context.get_value_type(reference.record)
        return builder.load(builder.bitcast(values[0], ir.PointerType(kind)), typ=kind)

    return reference.record(reference), emit


@extending.unbox(Reference)
def _from_python(kind: Reference, given: Any, unboxer: Any) -> Any:
    """Write a Python tuple's fields in place. Of an array it checks only that it is one."""
    builder, python = unboxer.builder, unboxer.pyapi
    room = builder.bitcast(new_cell(builder, unboxer.context.get_value_type(kind.record)), ADDRESS)
    failed = cgutils.false_bit
    for index, field_type in enumerate(kind.record):
        field = python.tuple_getitem(given, index)
        place = _advance(builder, room, _locate(kind.record, index)[0])
        if isinstance(field_type, types.Array):
            is_error = cgutils.is_not_null(builder, python.numba_array_adaptor(field, place))
        else:
            native = unboxer.unbox(field_type, field)
            builder.store(native.value, builder.bitcast(place, ir.PointerType(native.value.type)))
            is_error = native.is_error
        failed = builder.or_(failed, is_error)
    return extending.NativeValue(room, is_error=failed)
