"""The kernel loss ``<w, k w> / 2`` of the signed measure ``w = a - b``, and its derivative.

One operator returns the loss and its gradients, from one pass over the joined clouds. Only a
gradient through the potentials takes further passes. The blur travels as ``Problem.reg``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..algorithm.batch import flatten
from ..algorithm.causes import Cause, bad_cost, bad_reg, nonfinite_weight
from ..algorithm.reports import report_causes
from ..core.limits import MOST_PAIRS, check_memory, check_size
from ..core.precision import is_finite, zero_nonfinite
from ..core.problem import Problem, Settings
from ..core.ranks import nearest_to_zero
from ..core.status import INVALID
from ..costs.cloud import defined_points
from ..costs.distances import laid_out
from ..costs.potential import potential
from ..ops import private
from ..ops.registry import Outputs, Shape, opaque, operator
from .first_order import final

_COPIES = 8  # of the points, that a call holds


def _causes(problem: Problem) -> Iterator[Cause]:
    """Weights may be negative here."""
    yield bad_reg(problem.reg, "blur")
    yield nonfinite_weight(problem)
    yield bad_cost(problem)


def _allocate(problem: Problem, shape: Shape, *_: object) -> Outputs:
    x, y, a, b, blur, settings = problem
    assert x is not None and y is not None
    sizes = (), x.shape[-2:], y.shape[-2:], a.shape[-1:], b.shape[-1:], ()
    return tuple(blur.new_empty((*shape, *own), dtype=settings.dtype) for own in sizes)


@operator(
    "str kernel, bool for_x, bool for_y, Tensor? cotangent)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate,
    gives_gradients=True,
)
def kernel_loss(
    problem: Problem, shape: Shape, kernel: str, for_x: bool, for_y: bool, cotangent: Tensor | None
) -> Outputs:
    """The loss, and each sample's gradients in the problem's five tensors.

    Args:
        for_x, for_y: Whether the gradient in that cloud is needed. That in the blur needs both.
        cotangent: (..., n + m). If given, the gradients are those of ``<cotangent, k w>``.
    """
    _check_sizes(problem, math.prod(shape))
    n, m, widen = problem.a.shape[-1], problem.b.shape[-1], problem.settings.widen
    points, weights, blur = _signed_measure(problem, shape)
    is_defined = defined_points(points.mT).mT
    is_faulty = ~is_finite(weights + blur.log()) | ((weights != 0) & ~is_defined)
    faults = is_faulty.sum(-1, keepdim=True)
    is_valid = faults == 0
    is_absent = ~(is_defined & is_valid)
    points.masked_fill_(is_absent, 0)
    weights.masked_fill_(is_absent, 0)
    if cotangent is None and problem.settings.check != "ignore" and not is_valid.all():
        status, figures = ~is_valid.view(shape) * INVALID, {"invalid points": faults.view(shape)}
        report_causes(problem.settings.check, status, _causes(problem), lambda _: figures)

    wanted = range(0 if for_x else n, n + m if for_y else n) if for_x or for_y else range(0)
    values, in_points = potential(kernel, points, weights, wanted)
    loss = (values @ weights.mT / 2).where(is_valid, math.nan)
    if cotangent is None:
        in_points.mul_(weights)
    else:
        cotangent = widen(flatten(cotangent, shape))[:, None].masked_fill(is_absent, 0)
        values, of_cotangent = potential(kernel, points, cotangent, wanted)
        in_points.mul_(cotangent).addcmul_(weights, of_cotangent)
    in_points.div_(blur.where(is_valid, 1))
    in_blur = -points.mul_(in_points).sum((1, 2))  # a wider blur is a smaller cloud
    in_x, in_y = in_points.mT.split((n, m), 1)
    in_a, in_b = values.masked_fill_(is_absent, 0).split((n, m), -1)
    flat, outputs = (loss, in_x, in_y, in_a, -in_b, in_blur), _allocate(problem, shape)
    return tuple(out.copy_(t.view_as(out)) for out, t in zip(outputs, flat, strict=True))


def _signed_measure(problem: Problem, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """The centred points (B, d, n + m) in units of the blur, ``w`` (B, 1, n + m), and the blur."""
    widen = problem.settings.widen
    x, y, a, b, blur = (flatten(t, shape) for t in problem.tensors() if t is not None)
    a, b, blur = widen(a)[:, None], widen(b)[:, None], widen(blur)[:, None, None]
    if problem.settings.weights == "uniform":  # the rounding of 1 / n would unbalance the masses
        a, b = a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)
    points, weights = laid_out(torch.cat([x, y], 1)).mT, torch.cat([a, -b], -1)
    origin = nearest_to_zero(points, weights != 0, -1)
    return widen(points).sub_(origin).div_(blur), weights, blur


def _check_sizes(problem: Problem, samples: int) -> None:
    assert problem.x is not None
    size = problem.a.shape[-1] + problem.b.shape[-1]
    numbers = _COPIES * samples * size * (problem.x.shape[-1] + 2)
    check_memory(f"The kernel losses of {samples} samples", numbers, "Split the batch.")
    most_pairs = MOST_PAIRS["cpu" if problem.a.is_cpu else "other"]
    check_size("A kernel loss visits", size**2 // 2, "pairs", most_pairs, "Pass fewer points.")


def discrepancy(problem: Problem, kernel: str, potentials: bool) -> Outputs:
    """The loss alone, or else its gradients in the weights: ``k w`` at x, and ``-k w`` at y."""
    if torch.compiler.is_compiling():
        from ..ops import compiler  # noqa: F401 (importing it is what registers the call below)
    outputs = kernel_loss(problem.detached(), kernel, *_wanted_clouds(problem), None)
    if private.is_exporting() and not potentials:  # it would drop an autograd.Function's backward
        return (_linearised(problem, *outputs),)
    tensors = *problem.tensors(), *outputs
    return attach_discrepancy(tuple(problem.settings), kernel, potentials, *tensors)


def _linearised(problem: Problem, loss: Tensor, *gradients: Tensor) -> Tensor:
    """The loss, plus zeros that have these gradients in the problem's tensors."""
    for tensor, gradient in zip(problem.tensors(), gradients, strict=True):
        assert tensor is not None
        finite = zero_nonfinite(tensor)
        terms = (finite - finite.detach()) * gradient
        loss = loss + terms.reshape(*loss.shape, -1).sum(-1).to(loss.dtype)
    return loss


def _wanted_clouds(problem: Problem) -> tuple[bool, bool]:
    """Under a transform or a tracer, ``requires_grad`` does not tell."""
    x, y, _, _, blur, _ = problem
    assert x is not None and y is not None
    if not private.is_unobserved(problem.tensors()) or blur.requires_grad:
        return True, True
    return x.requires_grad and torch.is_grad_enabled(), y.requires_grad and torch.is_grad_enabled()


@opaque
def attach_discrepancy(
    settings: tuple[Any, ...], kernel: str, potentials: bool, *tensors: Tensor | None
) -> Outputs:
    options = _DiscrepancyOptions(Settings(*settings), kernel, potentials)
    return _AttachDiscrepancy.apply(options, *tensors)


@dataclass(frozen=True)
class _DiscrepancyOptions:
    settings: Settings
    kernel: str
    potentials: bool


class _AttachDiscrepancy(torch.autograd.Function):
    """Its tensors are the problem's five, and then the outputs of ``kernel_loss``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(options: _DiscrepancyOptions, *tensors: Tensor) -> Outputs:
        loss, _, _, f, g, _ = tensors[5:]
        if options.potentials:
            return tuple(own.masked_fill(loss.isnan()[..., None], math.nan) for own in (f, g))
        return (loss.clone(),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        ctx.options, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        x, y, a, b, blur, loss, *gradients = ctx.saved_tensors
        inputs, options = (x, y, a, b, blur), ctx.options
        if options.potentials:
            cotangent = torch.cat([cotangents[0], -cotangents[1]], -1)
            problem = Problem(*inputs, options.settings)
            _, *gradients = kernel_loss(problem, options.kernel, True, True, cotangent)
            factor = torch.ones_like(loss)
        else:
            factor = cotangents[0].masked_fill(loss.isnan(), 0)

        def pull_back(tensor: Tensor, gradient: Tensor) -> Tensor:
            scaled = gradient * factor.reshape(factor.shape + (1,) * (gradient.ndim - factor.ndim))
            return final(scaled.sum_to_size(tensor.shape), *inputs, *cotangents)

        wanted = zip(ctx.needs_input_grad[1:6], inputs, gradients, strict=True)
        results = [pull_back(*own) if is_wanted else None for is_wanted, *own in wanted]
        return None, *results, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise NotImplementedError("A kernel loss has no forward mode. Use backward or jacrev.")
