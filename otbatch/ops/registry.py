"""Register a function of a ``Problem`` as a custom operator, with its fake and its vmap rule.

This goes through ``torch.library.Library`` because ``custom_op`` imports the compiler at its first
call, which takes longer than a thousand solves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.problem import Problem, Settings
from ..routing.engines import with_fallback
from . import mapping, private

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


def unpack(arguments: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
    """An operator's problem, and the arguments that follow it."""
    x, y, a, b, reg, *others = arguments
    count = len(Settings._fields)
    return Problem(x, y, a, b, reg, Settings(*others[:count])), others[count:]


def operator(
    signature: str, allocate: Callable[..., Outputs], differentiable: bool = False
) -> Callable[[Callable[..., Outputs]], Callable[..., Any]]:
    """Register ``function(problem, batch_shape, *rest)`` and return ``call(problem, *rest)``.

    Args:
        signature: The schema, from the arguments that follow the problem's on.
        allocate: Makes uninitialised outputs from the same arguments.
        differentiable: Whether the caller registers a derivative. Otherwise autograd ignores it.
    """

    def pack(outputs: Outputs) -> Any:
        return outputs if len(outputs) > 1 else outputs[0]

    def batch_shape(problem: Problem, rest: Sequence[Any]) -> Shape:
        shape = [1] * problem.reg.ndim
        if not shape:
            return ()
        for tensor in (*problem.tensors(), *rest):
            if isinstance(tensor, Tensor):
                sizes = zip(shape, tensor.shape, strict=False)
                shape = [known if size == 1 else size for known, size in sizes]
        return tuple(shape)

    def register(function: Callable[..., Outputs]) -> Callable[..., Any]:
        compute = with_fallback(function)

        def fake(*arguments: Any) -> Outputs:
            problem, rest = unpack(arguments)
            return pack(allocate(problem, batch_shape(problem, rest), *rest))

        def run_on(problem: Problem, rest: Sequence[Any]) -> Outputs:
            shape = batch_shape(problem, rest)
            if 0 in shape:
                return pack(tuple(t.zero_() for t in allocate(problem, shape, *rest)))
            # An exported graph may have dropped the detaching of inputs.
            with torch.no_grad(), private.without_autocast():
                return pack(compute(problem, shape, *rest))

        def real(*arguments: Any) -> Outputs:
            return run_on(*unpack(arguments))

        def define(overload_name: str, tags: tuple[torch.Tag, ...]) -> Callable[..., Any]:
            name = f"{function.__name__}.{overload_name}".removesuffix(".default")
            tags = (torch.Tag.needs_fixed_stride_order, *tags)
            _LIBRARY.define(f"{name}({_PROBLEM}, {signature}", tags=tags)
            _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
            if not differentiable:
                _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
            overload = getattr(getattr(torch.ops.otbatch, function.__name__), overload_name)

            def mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Outputs:
                return overload(*mapping.map_to_front(size, in_dims, arguments, expand=True))

            def run(*arguments: Any) -> Any:
                return private.call_or_map(overload, mapped, *arguments)

            torch.library.register_fake(overload, fake, lib=_LIBRARY)
            torch.library.register_vmap(overload, mapping.for_torch(mapped), lib=_LIBRARY)
            return run

        # A tag belongs to an overload, so the calls that read nothing need one of their own.
        reading = define("default", _READS_THE_HOST)
        capturable = reading if differentiable else define("capturable", ())

        def call(problem: Problem, *rest: Any) -> Any:
            if not differentiable and private.is_unobserved((*problem.tensors(), *rest)):
                return run_on(problem, rest)  # the dispatcher takes as long as a small solve
            run = reading if problem.settings.may_read() else capturable
            return run(*problem.tensors(), *problem.settings, *rest)

        return call

    return register
