"""For results whose formula is right only to first order: a higher derivative raises."""

from typing import Any

import torch
from torch import Tensor

from ..ops.registry import Outputs, opaque


def once(values: Tensor) -> Tensor:
    """``values``, through which a derivative passes but cannot be differentiated again."""
    if torch.compiler.is_compiling():
        from ..ops import compiler  # noqa: F401 (importing it is what registers the call below)
    return pass_once(values) if values.is_floating_point() else values


@opaque
def pass_once(values: Tensor) -> Tensor:
    return _Once.apply(values)


def final(derivative: Tensor, *points: Tensor) -> Tensor:
    """A first derivative, as a function of ``points`` that raises if it is differentiated."""
    return _Final.apply(derivative, *points)


class _Once(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Outputs, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return final(cotangent, *ctx.saved_tensors)

    jvp = backward


class _Final(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Tensor, *points: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Outputs, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Tensor:
        raise NotImplementedError(
            "exact, gromov, barycenter and the kernel losses have only first derivatives."
        )

    jvp = backward
