"""The one ``vmap`` rule: a mapped dimension becomes a first batch dimension, with no copy."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as transforms

Rule = Callable[..., Any]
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


def for_torch(rule: Rule) -> Callable[..., tuple[Any, Any]]:
    """The rule in the form that PyTorch registers."""

    def registered(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        outputs = rule(info.batch_size, in_dims, *arguments)
        return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0

    return registered


def call(function: Callable[..., Any], rule: Rule, *arguments: Any) -> Any:
    """``function(*arguments)``, going straight to its rule if the innermost transform is ``vmap``.

    PyTorch gets there through a dozen walks over the arguments, which cost as much as a solve.
    """
    top = None if torch.compiler.is_compiling() else transforms.peek_interpreter_stack()
    if top is None or top.key() != transforms.TransformType.Vmap:
        return function(*arguments)
    level, inner = top.level(), list(arguments)
    in_dims: list[int | None] = [None] * len(arguments)
    for k, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            inner[k], in_dims[k] = transforms._unwrap_batched(
                transforms.unwrap_if_dead(argument), level
            )
    sizes = [t.shape[dim] for t, dim in zip(inner, in_dims, strict=True) if dim is not None]
    if not sizes:
        return function(*arguments)
    layer = transforms.pop_dynamic_layer_stack()
    try:
        outputs = rule(sizes[0], in_dims, *inner)
    finally:
        transforms.push_dynamic_layer_stack(layer)
    if isinstance(outputs, Tensor):
        return transforms._add_batch_dim(outputs, 0, level)
    return tuple(transforms._add_batch_dim(output, 0, level) for output in outputs)
