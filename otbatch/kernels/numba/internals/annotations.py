"""The annotations from which a kernel's argument types follow.

*Real* numbers have the dtype that the kernel is compiled for. All arrays are contiguous. A named
tuple that holds an array, however deep inside, is passed by its address.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from numba import types

from .references import Reference

Real = Annotated[Any, lambda real: real]
Pointer = Annotated[Any, types.CPointer]
DoublePointer = Annotated[Any, lambda _: types.CPointer(types.float64)]
IndexPointer = Annotated[Any, lambda _: types.CPointer(types.int64)]

Reals = Annotated[Any, lambda real: real[::1]]
Reals2D = Annotated[Any, lambda real: real[:, ::1]]
Reals3D = Annotated[Any, lambda real: real[:, :, ::1]]
Doubles = Annotated[Any, lambda _: types.float64[::1]]
Doubles2D = Annotated[Any, lambda _: types.float64[:, ::1]]
Doubles3D = Annotated[Any, lambda _: types.float64[:, :, ::1]]
Indices = Annotated[Any, lambda _: types.int64[::1]]
Indices2D = Annotated[Any, lambda _: types.int64[:, ::1]]
Int32s = Annotated[Any, lambda _: types.int32[::1]]
Int32s2D = Annotated[Any, lambda _: types.int32[:, ::1]]
Flags = Annotated[Any, lambda _: types.boolean[::1]]

_PLAIN = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}


def numba_type(annotation: Any, real: Any) -> Any:
    """The type that an annotation stands for, where real numbers have the type ``real``."""
    if annotation in _PLAIN:
        return _PLAIN[annotation]
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0](real)
    if get_origin(annotation) is tuple:
        return types.Tuple([numba_type(entry, real) for entry in get_args(annotation)])
    record = types.BaseTuple.from_types(_types_of(annotation, real), annotation)
    is_large = any(isinstance(field, types.Array | Reference) for field in record)
    return Reference(record) if is_large else record


def _types_of(owner: Any, real: Any) -> list[Any]:
    annotations = get_type_hints(owner, include_extras=True)
    return [numba_type(annotation, real) for annotation in annotations.values()]


@functools.cache
def signature_of(function: Callable[..., Any], real: Any) -> Any:
    *arguments, result = _types_of(function, real)
    return result(*arguments)
