"""Attach the derivative rule to values that an operator has already computed.

A first derivative is one call of the ``pullback`` operator. Everything beyond it is autograd's
derivative of the same rule, run on a stored kernel.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..algorithm.derivatives import Needs, Rule
from ..core.problem import Problem, Settings
from ..costs import make_cost
from ..costs.stored import DifferentiableKernel
from . import mapping, operators
from .registry import Shape, operator, unpack

_INPUTS = len(Needs._fields)  # x, y, a, b, reg and the values of `apply`
_SCALARS = ("linear", "regularized")

# Before torch 2.7 an export cannot be told from a compilation.
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


@dataclass(frozen=True)
class _Spec:
    field: str
    settings: Settings
    needs: tuple[bool, ...] = ()

    def needing(self, needs: tuple[bool, ...]) -> "_Spec":
        return _Spec(self.field, self.settings, needs)

    def problem(self, inputs: Sequence[Any]) -> Problem:
        x, y, a, b, reg = inputs[:5]
        return Problem(x, y, a, b, reg, self.settings)


def detached(problem: Problem) -> Problem:
    """The problem as the operators take it."""
    x, y, a, b, reg, settings = problem
    x, y = (None if t is None else t.detach() for t in (x, y))
    return Problem(x, y, a.detach(), b.detach(), reg.detach(), settings)


def attach(
    field: str, problem: Problem, values: Tensor | None, f: Tensor, g: Tensor, *outputs: Tensor
) -> tuple[Tensor, ...]:
    """Return ``outputs`` as differentiable functions of the problem and of ``values``.

    Args:
        field: What they are: "linear", "regularized", "potentials", "apply" or "apply_transposed".
        f, g: The solution, completed unless the field is a scalar.
    """
    if _is_exporting():
        if field == "linear":
            outputs = (operators.transport_cost(detached(problem), f, g, *outputs),)
        return attach_exported(problem, field, values, f, g, outputs[0], outputs[-1])[
            : len(outputs)
        ]
    if torch.compiler.is_compiling():
        from . import compiler  # noqa: F401 (importing it is what registers the call below)
    return attach_flat(field, tuple(problem.settings), *problem.tensors(), values, f, g, *outputs)


def attach_flat(
    field: str, settings: tuple[Any, ...], *tensors: Tensor | None
) -> tuple[Tensor, ...]:
    """``attach``, with only the kinds of argument that a compiled graph can hold."""
    return mapping.call(_Attach.apply, _attach_mapped, _Spec(field, Settings(*settings)), *tensors)


def _attach_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, ...]:
    # What is shared stays of size 1, so that an outer backward sums its gradient as it goes.
    moved = mapping.map_to_front(size, in_dims, arguments, expand=False)
    outputs = (t.expand(size, *t.shape[1:]) for t in moved[_INPUTS + 3 :])
    return _Attach.apply(*moved[: _INPUTS + 3], *outputs)


def _pullback_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, ...]:
    return _Pullback.apply(*mapping.map_to_front(size, in_dims, arguments, expand=True))


class _Attach(torch.autograd.Function):
    """``(spec, *inputs, f, g, *outputs) -> outputs``."""

    @staticmethod
    def forward(spec: _Spec, *tensors: Any) -> tuple[Tensor, ...]:
        if spec.field == "linear":
            return (operators.transport_cost(spec.problem(tensors), *tensors[_INPUTS:]),)
        return tuple(output.clone() for output in tensors[_INPUTS + 2 :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.spec, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[1 : 1 + _INPUTS]
        given = _or_zeros(seeds, tensors[_INPUTS + 2 :])
        pull_back = _Pullback.apply if _may_be_differentiated() else _Pullback.forward
        gradients = pull_back(ctx.spec.needing(needs), *tensors[: _INPUTS + 2], *given)
        return None, *_only(gradients, needs), *(None for _ in tensors[_INPUTS:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        tensors = _primals(ctx)
        inputs = tensors[:_INPUTS]
        solution = tensors[_INPUTS : _INPUTS + 2]
        outputs = tensors[_INPUTS + 2 :]
        spec = ctx.spec.needing(tuple(t is not None for t in tangents[:_INPUTS]))
        given = tuple(t for t in tangents[:_INPUTS] if t is not None)
        if spec.field not in _SCALARS:  # the transpose of the rule, which is linear in its seeds
            rule = functools.partial(_dense_rule, spec, *inputs, *solution)
            return torch.func.vjp(rule, *map(torch.zeros_like, outputs))[1](given)

        # A scalar has one gradient per sample, and its tangent is a dot product with that.
        (value,) = outputs
        inputs = [
            t.expand(value.shape + t.shape[value.ndim :]) if needed else t
            for t, needed in zip(inputs, spec.needs, strict=True)
        ]
        gradients = _Pullback.apply(spec, *inputs, *solution, torch.ones_like(value))
        total = torch.zeros_like(value)
        for gradient, tangent in zip(gradients, tangents, strict=False):
            if tangent is not None:  # padding may hold anything, in a tangent too
                terms = gradient.to(value.dtype) * tangent.where(
                    tangent.isfinite() | (gradient != 0), 0
                )
                total = total + terms.unsqueeze(-1).sum(
                    tuple(range(value.ndim, terms.ndim + 1))
                ).to(value.dtype)
        return (total,)

    vmap = staticmethod(mapping.for_torch(_attach_mapped))


class _Pullback(torch.autograd.Function):
    """``(spec, *inputs, f, g, *seeds) -> gradients``, of which those not needed are empty."""

    @staticmethod
    def forward(spec: _Spec, *tensors: Any) -> tuple[Tensor, ...]:
        values, f, g, *seeds = tensors[_INPUTS - 1 :]
        seeds += [None] * (2 - len(seeds))
        return operators.pullback(
            spec.problem(tensors), values, spec.needs, spec.field, f, g, *seeds
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _Attach.setup_context(ctx, inputs, output)
        ctx.mark_non_differentiable(
            *(t for t, n in zip(output, ctx.spec.needs, strict=True) if not n)
        )

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        varied = ctx.needs_input_grad[1:]
        gradients, transpose = _linearise(ctx.spec, ctx.saved_tensors, varied)
        seeds = tuple(t for t, needed in zip(seeds, ctx.spec.needs, strict=True) if needed)
        return None, *_scatter(transpose(_or_zeros(seeds, gradients)), varied)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # Transposing twice needs no second level of forward mode, which dual tensors lack.
        gradients, transpose = _linearise(
            ctx.spec, _primals(ctx), [t is not None for t in tangents]
        )
        forward = torch.func.vjp(transpose, tuple(map(torch.zeros_like, gradients)))[1]
        return _scatter(forward(tuple(t for t in tangents if t is not None))[0], ctx.spec.needs)

    vmap = staticmethod(mapping.for_torch(_pullback_mapped))


def _copy_outputs(problem: Problem, shape: Shape, *arguments: Any) -> tuple[Tensor, ...]:
    *_, first, second = arguments
    return first.clone(), second.clone()


@operator(
    "str field, Tensor? values, Tensor f, Tensor g, Tensor first, Tensor second)"
    " -> (Tensor, Tensor)",
    _copy_outputs,
    differentiable=True,
)
def attach_exported(problem: Problem, shape: Shape, *arguments: Any) -> tuple[Tensor, ...]:
    """``_Attach`` as an operator, since ``torch.export`` keeps only a Function's forward pass.

    A field with one output passes it twice.
    """
    return _copy_outputs(problem, shape, *arguments)


def _save_exported(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    problem, (field, values, f, g, *_) = unpack(inputs)
    ctx.spec = _Spec(field, problem.settings)
    ctx.save_for_backward(*problem.tensors(), values, f, g)


def _backward_exported(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
    problem_needs, (_, values_need, *others) = unpack(ctx.needs_input_grad)
    needs = cast(tuple[bool, ...], (*problem_needs.tensors(), values_need))
    seeds = seeds if ctx.spec.field == "potentials" else seeds[:1]
    gradients = _Pullback.apply(ctx.spec.needing(needs), *ctx.saved_tensors, *seeds)
    *in_problem, in_values = _only(gradients, needs)
    return *in_problem, *(None for _ in Settings._fields), None, in_values, *(None for _ in others)


torch.library.register_autograd(
    "otbatch::attach_exported", _backward_exported, setup_context=_save_exported
)

# `apply` inspects the signature at every call, which takes as long as a small solve.
for _function in (_Attach.forward, _Pullback.forward):
    vars(_function)["__signature__"] = inspect.signature(_function)


def _may_be_differentiated() -> bool:
    """Whether anything is watching for a derivative of what is computed now."""
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or torch.is_grad_enabled() or forward_ad._current_level >= 0


def _dense_rule(spec: _Spec, *tensors: Any) -> tuple[Tensor, ...]:
    """The needed outputs of ``_Pullback``, in operations that autograd can differentiate."""
    problem, (values, f, g, *seeds) = spec.problem(tensors), tensors[_INPUTS - 1 :]
    x, y, a, b, reg, settings = problem
    if spec.field in _SCALARS:
        f, g = operators.complete(detached(problem), f.detach(), g.detach())
    f, g = attach("potentials", problem, None, f, g, f, g)
    kernel = functools.partial(DifferentiableKernel, make_cost(x, y, b, settings), f, g)
    rule = Rule(
        *(a, b, reg, f, g, settings, Needs(*spec.needs), kernel),
        lambda system, equations, scale: system.solve_directly(equations),
    )
    gradients = _only(rule.pullback(spec.field, seeds, values), spec.needs)
    return tuple(
        gradient.sum_to_size(t.shape).to(t.dtype)
        for gradient, t in zip(gradients, tensors, strict=False)
        if gradient is not None
    )


def _linearise(
    spec: _Spec, tensors: Sequence[Any], varied: Sequence[bool]
) -> tuple[Any, Callable[..., Any]]:
    """``vjp`` of the dense rule in the ``varied`` arguments of ``_Pullback``."""

    def rule(*chosen: Tensor) -> tuple[Tensor, ...]:
        merged = zip(_scatter(chosen, varied), tensors, strict=True)
        return _dense_rule(spec, *(old if new is None else new for new, old in merged))

    return torch.func.vjp(rule, *(t for t in _only(tensors, varied) if t is not None))[:2]


def _only(tensors: Sequence[Tensor | None], kept: Sequence[bool]) -> list[Tensor | None]:
    return [t if keep else None for t, keep in zip(tensors, kept, strict=True)]


def _scatter(tensors: Sequence[Tensor], places: Sequence[bool]) -> tuple[Tensor | None, ...]:
    remaining = iter(tensors)
    return tuple(next(remaining) if place else None for place in places)


def _or_zeros(seeds: Sequence[Tensor | None], like: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(torch.zeros_like(t) if s is None else s for s, t in zip(seeds, like, strict=True))


def _primals(ctx: Any) -> list[Any]:
    """The saved tensors without their tangents, for use in a ``jvp``.

    PyTorch runs a custom ``jvp`` with forward mode off, so an outer level of it would see zeros.
    """
    transforms = torch._C._functorch
    levels = transforms.get_interpreter_stack() or ()
    if sum(level.key() == transforms.TransformType.Jvp for level in levels) > 1:
        raise NotImplementedError(
            "PyTorch cannot nest forward mode in forward mode through a custom derivative. Use "
            "torch.func.hessian, put jacrev on either level, or pass engine='reference'."
        )
    return [t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
