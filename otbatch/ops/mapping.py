"""The one ``vmap`` rule: a mapped dimension becomes a first batch dimension, with no copy."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

MappingRule = Callable[..., Any]
"""``(size, in_dims, *arguments)``, returning a tensor or a tuple of them, all mapped first."""


def map_to_front(
    size: int, in_dims: Sequence[Any], arguments: Sequence[Any], expand: bool
) -> list[Any]:
    """Move each mapped dimension to the front.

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


def for_torch(rule: MappingRule) -> Callable[..., tuple[Any, Any]]:
    """The rule in the form that PyTorch registers."""

    def registered(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        return rule(info.batch_size, in_dims, *arguments), 0

    return registered
