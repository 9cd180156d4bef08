"""Attach the derivative rule to outputs that an operator has already computed.

A first derivative is one call of the ``pullback`` operator. Everything beyond it is autograd's
derivative of the same rule, run on a stored kernel; or under ``unroll`` of the reference engine.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..algorithm import reference
from ..algorithm.derivatives import LOSSES, MATRICES, Needs
from ..algorithm.partial_rule import rule_for
from ..core.problem import Optimum, Problem, Settings
from ..costs import general_form
from ..costs.stored import DifferentiableKernel
from . import mapping, operators, private
from .registry import Outputs, Shape, operator, unpack

# The most entries of a plan. A larger one is refused at once, and not left to exhaust the memory.
LARGEST_PLAN = 2**31

# Before torch 2.7 an export cannot be told from a compilation.
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


@dataclass(frozen=True)
class _Spec:
    """The first argument of both Functions: all that is not a tensor."""

    field: str
    settings: Settings
    needs: tuple[bool, ...] = ()
    """For each of the inputs, whether its gradient is wanted."""

    def needing(self, needs: Sequence[bool]) -> "_Spec":
        return _Spec(self.field, self.settings, tuple(needs))


class _Arguments(NamedTuple):
    """The other arguments of both Functions, which PyTorch wants flat.

    Their tangents, and the flags that say which need a gradient, have the same layout.
    """

    inputs: tuple[Any, ...]
    """x, y, a, b, reg, and the values of ``apply``: the order of ``Needs`` and ``Gradients``."""
    optimum: Optimum
    per_output: tuple[Any, ...]
    """The field's outputs for ``_Attach``, and their cotangents for ``_Pullback``."""

    @staticmethod
    def of(flat: Sequence[Any]) -> "_Arguments":
        x, y, a, b, reg, values, f, g, is_tuned, start, *per_output = flat
        optimum = Optimum(f, g, is_tuned, start)
        return _Arguments((x, y, a, b, reg, values), optimum, tuple(per_output))

    def flat(self) -> tuple[Any, ...]:
        return *self.inputs, *self.optimum, *self.per_output

    def with_per_output(self, per_output: Sequence[Any]) -> "_Arguments":
        return _Arguments(self.inputs, self.optimum, tuple(per_output))

    def problem_and_values(self, settings: Settings) -> tuple[Problem, Tensor | None]:
        x, y, a, b, reg, values = self.inputs
        return Problem(x, y, a, b, reg, settings), values


def attach(
    field: str, problem: Problem, values: Tensor | None, optimum: Optimum, *outputs: Tensor
) -> Outputs:
    """Return ``outputs`` as differentiable functions of the problem and of ``values``.

    Args:
        field: What they are: "linear", "regularized", "potentials", "plan", "log_plan", "apply"
            or "apply_transposed".
        optimum: For the potentials it is completed.
    """
    if _is_exporting():
        pair = attach_exported(problem, field, values, *optimum, outputs[0], outputs[-1])
        return pair[: len(outputs)]
    if torch.compiler.is_compiling():
        from . import compiler  # noqa: F401 (importing it is what registers the call below)
    return attach_flat(
        field, tuple(problem.settings), *problem.tensors(), values, *optimum, *outputs
    )


def differentiable_potentials(problem: Problem, optimum: Optimum, exact: bool) -> Outputs:
    """The potentials, completed as by ``operators.complete``, as functions of the problem."""
    f, g, is_tuned, start = optimum
    f, g = operators.complete(problem.detached(), f.detach(), g.detach(), is_tuned, start, exact)
    return attach("potentials", problem, None, Optimum(f, g, is_tuned, start), f, g)


def attach_flat(field: str, settings: tuple[Any, ...], *tensors: Tensor | None) -> Outputs:
    """``attach``, with only the kinds of argument that a compiled graph can hold."""
    spec = _Spec(field, Settings(*settings))
    return private.call_or_map(_Attach.apply, _attach_mapped, spec, *tensors)


def _attach_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Outputs:
    # What is shared stays of size 1, so that an outer backward sums its gradient as it goes.
    spec, *flat = mapping.map_to_front(size, in_dims, arguments, expand=False)
    moved = _Arguments.of(flat)
    outputs = [output.expand(size, *output.shape[1:]) for output in moved.per_output]
    return _Attach.apply(spec, *moved.with_per_output(outputs).flat())


def _pullback_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Outputs:
    return _Pullback.apply(*mapping.map_to_front(size, in_dims, arguments, expand=True))


class _Attach(torch.autograd.Function):
    """Returns its outputs as they are, and has the rule for their derivative."""

    @staticmethod
    def forward(spec: _Spec, *flat: Any) -> Outputs:
        outputs = _Arguments.of(flat).per_output
        # A plan is large, and nothing else holds it, so it is not worth a copy.
        return tuple(t.detach() if spec.field in MATRICES else t.clone() for t in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        ctx.spec, *flat = inputs
        ctx.output_types = [(t.shape, t.dtype) for t in output]
        _save(ctx, _Arguments.of(flat).with_per_output(()))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = _Arguments.of(ctx.saved_tensors)
        _, *flags = ctx.needs_input_grad
        spec = ctx.spec.needing(_Arguments.of(flags).inputs)
        arguments = saved.with_per_output(_or_zeros(cotangents, ctx.output_types, saved.optimum.f))
        pull_back = _Pullback.apply if private.may_be_differentiated() else _Pullback.forward
        in_inputs = _only(pull_back(spec, *arguments.flat()), spec.needs)
        return None, *in_inputs, *(None for _ in (*saved.optimum, *cotangents))

    @staticmethod
    def jvp(ctx: Any, _: None, *flat_tangents: Tensor | None) -> Outputs:
        saved, tangents = _Arguments.of(_primals(ctx)), _Arguments.of(flat_tangents).inputs
        spec = ctx.spec.needing([tangent is not None for tangent in tangents])
        zeros = _or_zeros([None] * len(ctx.output_types), ctx.output_types, saved.optimum.f)
        if spec.field in LOSSES:
            return (_tangent_of_loss(spec, saved, tangents, *zeros),)
        # The rule is linear in its cotangents, and its transpose maps tangents to tangents.
        transpose = torch.func.vjp(functools.partial(_dense_rule, spec, *saved.flat()), *zeros)[1]
        return transpose(_present(tangents))

    vmap = staticmethod(mapping.for_torch(_attach_mapped))


def _tangent_of_loss(
    spec: _Spec, saved: _Arguments, tangents: Sequence[Tensor | None], zero: Tensor
) -> Tensor:
    """A loss has one gradient per sample, and its tangent is a dot product with that."""
    batch_ndim = zero.ndim
    inputs = tuple(
        t.expand(zero.shape + t.shape[batch_ndim:]) if needed else t
        for t, needed in zip(saved.inputs, spec.needs, strict=True)
    )
    arguments = _Arguments(inputs, saved.optimum, (torch.ones_like(zero),))
    total = zero
    for gradient, tangent in zip(_Pullback.apply(spec, *arguments.flat()), tangents, strict=True):
        if tangent is not None:
            counts = tangent.isfinite() | (gradient != 0)  # padding may hold anything
            terms = gradient.to(zero.dtype) * tangent.where(counts, 0)
            own_dims = tuple(range(batch_ndim, terms.ndim + 1))  # never none, which would mean all
            total = total + terms.unsqueeze(-1).sum(own_dims).to(zero.dtype)
    return total


class _Pullback(torch.autograd.Function):
    """Returns a gradient for each of the inputs. An empty tensor stands for one not needed."""

    @staticmethod
    def forward(spec: _Spec, *flat: Any) -> Outputs:
        arguments = _Arguments.of(flat)
        problem, values = arguments.problem_and_values(spec.settings)
        cotangent = arguments.per_output[0]
        second_cotangent = arguments.per_output[1] if spec.field == "potentials" else None
        return operators.pullback(
            problem, values, spec.needs, spec.field, *arguments.optimum, cotangent, second_cotangent
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        ctx.spec, *flat = inputs
        _save(ctx, _Arguments.of(flat))
        unneeded = [not needed for needed in ctx.spec.needs]
        ctx.mark_non_differentiable(*_present(_only(output, unneeded)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *varied = ctx.needs_input_grad
        gradients, transpose = _vjp(
            functools.partial(_dense_rule, ctx.spec), ctx.saved_tensors, varied
        )
        own_cotangents = [
            cotangent
            for cotangent, needed in zip(cotangents, ctx.spec.needs, strict=True)
            if needed
        ]
        pairs = zip(own_cotangents, gradients, strict=True)
        cotangents = tuple(
            torch.zeros_like(like) if cotangent is None else cotangent for cotangent, like in pairs
        )
        return None, *_scatter(transpose(cotangents), varied)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # Transposing twice needs no second level of forward mode, which dual tensors lack.
        varied = [tangent is not None for tangent in tangents]
        gradients, transpose = _vjp(functools.partial(_dense_rule, ctx.spec), _primals(ctx), varied)
        push_forward = torch.func.vjp(transpose, tuple(map(torch.zeros_like, gradients)))[1]
        (pushed,) = push_forward(_present(tangents))
        return _scatter(pushed, ctx.spec.needs)

    vmap = staticmethod(mapping.for_torch(_pullback_mapped))


# `apply` inspects the signature at every call, which takes as long as a small solve.
for _function in (_Attach.forward, _Pullback.forward):
    vars(_function)["__signature__"] = inspect.signature(_function)


def _copy_outputs(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    *_, first, second = arguments
    return first.clone(), second.clone()


@operator(
    f"str field, Tensor? values, {operators.OPTIMUM}, Tensor first, Tensor second)"
    " -> (Tensor, Tensor)",
    _copy_outputs,
    differentiable=True,
)
def attach_exported(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """``_Attach`` as an operator, since ``torch.export`` keeps only a Function's forward pass.

    A field with one output passes it twice.
    """
    return _copy_outputs(problem, shape, *arguments)


def _save_exported(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    problem, (field, values, *optimum, _, _) = unpack(inputs)
    ctx.spec = _Spec(field, problem.settings)
    ctx.save_for_backward(*problem.tensors(), values, *optimum)


def _backward_exported(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor | None, ...]:
    problem_flags, (_, values_flag, *other_flags) = unpack(ctx.needs_input_grad)
    spec = ctx.spec.needing((*problem_flags.tensors(), values_flag))
    cotangents = (first, second) if spec.field == "potentials" else (first,)
    *in_problem, in_values = _only(
        _Pullback.apply(spec, *ctx.saved_tensors, *cotangents), spec.needs
    )
    in_settings, in_field = (None for _ in Settings._fields), None
    return *in_problem, *in_settings, in_field, in_values, *(None for _ in other_flags)


torch.library.register_autograd(
    "otbatch::attach_exported", _backward_exported, setup_context=_save_exported
)


def _dense_rule(spec: _Spec, *flat: Any) -> Outputs:
    """The needed outputs of ``_Pullback``, in operations that autograd can differentiate."""
    if spec.settings.group:
        raise NotImplementedError("group has only first derivatives. Gather the rows for more.")
    arguments = _Arguments.of(flat)
    problem, values = arguments.problem_and_values(spec.settings)
    samples = private.unmapped(arguments.optimum.is_tuned).numel()
    entries = samples * problem.a.shape[-1] * problem.b.shape[-1]
    if entries > LARGEST_PLAN:
        raise ValueError(
            f"This derivative needs the whole plan, which has {entries} entries, more than 2^31. "
            "Only first derivatives in reverse mode, and those of the losses in forward mode, do "
            "without it. Use fewer samples or points."
        )
    if spec.settings.unroll:
        return _through_the_reference(spec, arguments)

    # The rule's inputs depend on the problem through the rule again, which gives every order.
    f, g = differentiable_potentials(problem, arguments.optimum, exact=True)
    rule = rule_for(spec.settings)(
        a=problem.a,
        b=problem.b,
        reg=problem.reg,
        f=f,
        g=g,
        settings=spec.settings,
        needs=Needs(*spec.needs),
        make_kernel=functools.partial(DifferentiableKernel, general_form(problem), f, g),
        solver=lambda system, equations, scale: system.solve_directly(equations),
    )
    in_forms = rule.pullback(spec.field, arguments.per_output, values)
    gradients = _only(in_forms.in_tensors_of(problem), spec.needs)
    return tuple(
        gradient.sum_to_size(t.shape).to(t.dtype)
        for gradient, t in zip(gradients, arguments.inputs, strict=True)
        if gradient is not None
    )


def _through_the_reference(spec: _Spec, arguments: _Arguments) -> Outputs:
    """``_dense_rule`` for unrolled iterations: autograd follows the reference engine's."""
    cotangents = arguments.per_output

    def field(*inputs: Any) -> Outputs:
        problem, values = _Arguments(inputs, arguments.optimum, ()).problem_and_values(
            spec.settings
        )
        outputs = reference.outputs(problem, arguments.optimum.start, spec.field, values)
        return tuple(
            t.to(cotangent.dtype).expand_as(cotangent)
            for t, cotangent in zip(outputs, cotangents, strict=True)
        )

    _, transpose = _vjp(field, arguments.inputs, spec.needs)
    return transpose(cotangents)


def _vjp(
    function: Callable[..., Outputs], arguments: Sequence[Any], varied: Sequence[bool]
) -> tuple[Any, Callable[..., Any]]:
    """``torch.func.vjp`` in only the ``varied`` arguments."""

    def of_varied(*chosen: Tensor) -> Outputs:
        merged = zip(_scatter(chosen, varied), arguments, strict=True)
        return function(*(old if new is None else new for new, old in merged))

    return torch.func.vjp(of_varied, *_present(_only(arguments, varied)))[:2]


def _save(ctx: Any, arguments: _Arguments) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*arguments.flat())
    ctx.save_for_forward(*arguments.flat())


def _only(tensors: Sequence[Tensor | None], kept: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """With None in place of those that are not kept."""
    return tuple(t if keep else None for t, keep in zip(tensors, kept, strict=True))


def _present(tensors: Sequence[Tensor | None]) -> Outputs:
    return tuple(t for t in tensors if t is not None)


def _scatter(tensors: Sequence[Tensor], places: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The inverse of ``_present``."""
    remaining = iter(tensors)
    return tuple(next(remaining) if place else None for place in places)


def _or_zeros(
    cotangents: Sequence[Tensor | None], types: Sequence[tuple[Any, torch.dtype]], like: Tensor
) -> Outputs:
    """The cotangents, with zeros of each output's shape and dtype for the absent ones."""
    return tuple(
        like.new_zeros(shape, dtype=dtype) if cotangent is None else cotangent
        for cotangent, (shape, dtype) in zip(cotangents, types, strict=True)
    )


def _primals(ctx: Any) -> list[Any]:
    """The saved tensors without their tangents, for use in a ``jvp``.

    PyTorch runs a custom ``jvp`` with forward mode off, so an outer level of it would see zeros.
    """
    if private.forward_mode_depth() > 1:
        raise NotImplementedError(
            "PyTorch cannot nest forward mode in forward mode through a custom derivative. Use "
            "torch.func.hessian, put jacrev on either level, or pass engine='reference'."
        )
    return [t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
