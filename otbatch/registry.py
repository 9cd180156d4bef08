"""Register a function of a ``Problem`` as a custom operator, with its fake and its vmap rule.

This goes through ``torch.library.Library`` because ``custom_op`` imports the compiler at its first
call, which takes longer than a thousand solves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .problem import Problem, Settings

_LIBRARY = torch.library.Library("otbatch", "DEF")

_TYPES: dict[Any, str] = {
    str: "str",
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

Outputs = tuple[Tensor, ...]
Shape = tuple[int, ...]


def map_to_front(
    size: int, in_dims: Sequence[Any], arguments: Sequence[Any], expand: bool
) -> list[Any]:
    """Turn a mapped dimension into a first batch dimension, with no copy.

    A tensor that is not mapped gets the size 1 there, or is expanded so that each sample has a
    gradient of its own.
    """

    def move(argument: Any, dim: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if dim is not None:
            return argument.movedim(dim, 0) if dim else argument
        return argument.expand(size, *argument.shape) if expand else argument[None]

    return [move(argument, dim) for argument, dim in zip(arguments, in_dims, strict=True)]


def operator(
    signature: str, allocate: Callable[..., Outputs]
) -> Callable[[Callable[..., Outputs]], Callable[..., Any]]:
    """Register ``function(problem, batch_shape, *rest)`` and return ``call(problem, *rest)``.

    Args:
        signature: The schema, from the arguments that follow the problem's on.
        allocate: Makes uninitialised outputs from the same arguments.
    """

    def unpack(arguments: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
        end = 5 + len(Settings._fields)
        x, y, a, b, reg = arguments[:5]
        return Problem(x, y, a, b, reg, Settings(*arguments[5:end])), arguments[end:]

    def pack(outputs: Outputs) -> Any:
        return outputs if len(outputs) > 1 else outputs[0]

    def batch_shape(problem: Problem, arguments: Sequence[Any]) -> Shape:
        tensors = [t for t in arguments if isinstance(t, Tensor)]
        return tuple(
            next((t.shape[dim] for t in tensors if t.shape[dim] != 1), 1)
            for dim in range(problem.reg.ndim)
        )

    def register(function: Callable[..., Outputs]) -> Callable[..., Any]:
        def fake(*arguments: Any) -> Outputs:
            problem, rest = unpack(arguments)
            return pack(allocate(problem, batch_shape(problem, arguments), *rest))

        def real(*arguments: Any) -> Outputs:
            problem, rest = unpack(arguments)
            shape = batch_shape(problem, arguments)
            if 0 in shape:
                return pack(tuple(t.zero_() for t in allocate(problem, shape, *rest)))
            return pack(function(problem, shape, *rest))

        def mapped(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Outputs, Any]:
            outputs = overload(*map_to_front(info.batch_size, in_dims, arguments, expand=True))
            return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0

        name = function.__name__
        _LIBRARY.define(
            f"{name}({_PROBLEM}, {signature}", tags=(torch.Tag.needs_fixed_stride_order,)
        )
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        overload = getattr(torch.ops.otbatch, name).default
        torch.library.register_fake(overload, fake, lib=_LIBRARY)
        torch.library.register_vmap(overload, mapped, lib=_LIBRARY)
        return lambda problem, *rest: overload(*problem.tensors(), *problem.settings, *rest)

    return register
