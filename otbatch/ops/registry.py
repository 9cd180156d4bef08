"""Register a function of a ``Problem`` as a custom operator, with its fake and its vmap rule.

This goes through ``torch.library.Library`` because ``custom_op`` imports the compiler at its first
call, which takes longer than a thousand solves.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core.problem import Problem, Settings
from ..routing.engines import with_fallback
from . import mapping, onnx, private

_LIBRARY = torch.library.Library("otbatch", "DEF")

_TYPES: dict[Any, str] = {
    str: "str",
    bool: "bool",
    int: "int",
    float: "float",
    torch.dtype: "ScalarType",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}
_PROBLEM = ", ".join(
    ["Tensor? x", "Tensor? y", "Tensor a", "Tensor b", "Tensor reg"]
    + [f"{_TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items()]
)

# It keeps an operator out of the CUDA graphs of `torch.compile`. An older torch lacks it.
_READS_THE_HOST = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()

Outputs = tuple[Tensor, ...]
Shape = tuple[int, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unpack(arguments: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
    """An operator's problem, and the arguments that follow it."""
    x, y, a, b, reg, *others = arguments
    count = len(Settings._fields)
    # The dispatcher has turned the tuples into lists, which could not be a key to a route.
    settings = Settings._make(tuple(own) if type(own) is list else own for own in others[:count])
    return Problem(x, y, a, b, reg, settings), others[count:]


OPAQUE: list[Callable[..., Any]] = []
"""The functions that ``compiler`` keeps Dynamo out of."""


def opaque(function: _Function) -> _Function:
    """For a function that applies an ``autograd.Function``. Its callers import ``compiler``."""
    OPAQUE.append(function)
    return function


def batch_shape(problem: Problem, rest: Sequence[Any] = ()) -> Shape:
    """Every tensor has the same number of batch dimensions, each of size 1 or the batch's."""
    shape = list(problem.reg.shape)
    for tensor in (problem.x, problem.y, problem.a, problem.b, *rest):
        if tensor is not None and isinstance(tensor, Tensor):
            for dim, size in enumerate(shape):
                if size == 1:
                    shape[dim] = tensor.shape[dim]
    return tuple(shape)


def _detached(arguments: Sequence[Any]) -> list[Any]:
    return [t.detach() if isinstance(t, Tensor) else t for t in arguments]


def _pack(outputs: Outputs) -> Any:
    """An operator returns a single tensor as it is."""
    return outputs if len(outputs) > 1 else outputs[0]


def operator(
    signature: str,
    allocate: Callable[..., Outputs],
    differentiable: bool = False,
    gives_gradients: bool = False,
) -> Callable[[Callable[..., Outputs]], Callable[..., Any]]:
    """Register ``function(problem, shape, *rest)`` and return ``call(problem, *rest)``.

    Args:
        signature: The schema, from the arguments that follow the problem's on.
        allocate: Makes uninitialised outputs from the same arguments.
        differentiable: Whether the caller registers a derivative. Otherwise autograd ignores it.
        gives_gradients: Whether an ``autograd.Function`` calls it for gradients. Its inputs then
            need no detaching, but under ``vmap`` a shared one must be expanded.
    """

    def register(function: Callable[..., Outputs]) -> Callable[..., Any]:
        def run(problem: Problem, rest: Sequence[Any]) -> Any:
            shape = batch_shape(problem, rest)
            if 0 in shape:
                return _pack(tuple(t.zero_() for t in allocate(problem, shape, *rest)))
            with torch.set_grad_enabled(False), private.without_autocast():
                return _pack(with_fallback(function, problem, shape, *rest))

        def real(*arguments: Any) -> Any:
            return run(*unpack(arguments))

        def fake(*arguments: Any) -> Any:
            problem, rest = unpack(arguments)
            return _pack(allocate(problem, batch_shape(problem, rest), *rest))

        def define(overload_name: str, tags: tuple[torch.Tag, ...]) -> Callable[..., Any]:
            name = f"{function.__name__}.{overload_name}".removesuffix(".default")
            tags = (torch.Tag.needs_fixed_stride_order, *tags)
            separator = "" if signature.startswith(")") else ", "
            _LIBRARY.define(f"{name}({_PROBLEM}{separator}{signature}", tags=tags)
            _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
            if not differentiable:
                _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
            overload = getattr(getattr(torch.ops.otbatch, function.__name__), overload_name)

            def mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Any:
                return overload(*mapping.map_to_front(size, in_dims, arguments, gives_gradients))

            torch.library.register_fake(overload, fake, lib=_LIBRARY)
            torch.library.register_vmap(overload, mapping.for_torch(mapped), lib=_LIBRARY)
            return overload

        # A tag belongs to an overload, so the calls that read nothing need one of their own.
        reading = define("default", _READS_THE_HOST)
        capturable = reading if differentiable else define("capturable", ())

        def dispatch(settings: Settings, *arguments: Any) -> Any:
            overload = reading if settings.may_read() else capturable
            given = arguments if differentiable or gives_gradients else _detached(arguments)
            return overload(*given[:5], *settings, *given[5:])

        def call_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Any:
            settings, x, y, a, b, reg, *rest = mapping.map_to_front(
                size, in_dims, arguments, gives_gradients
            )
            return call(Problem(x, y, a, b, reg, settings), *rest)

        def call(problem: Problem, *rest: Any) -> Any:
            arguments = *problem.tensors(), *rest
            if not differentiable and private.is_unobserved(arguments):
                return run(problem, rest)  # the dispatcher takes as long as a small solve
            onnx.refuse_export()
            return private.call_or_map(dispatch, call_mapped, problem.settings, *arguments)

        return call

    return register
