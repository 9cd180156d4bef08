"""Attach the derivative rule to outputs that an operator has already computed.

A first derivative is one call of the ``pullback`` operator. Everything beyond it is autograd's
derivative of the same rule, run on a stored kernel; or under ``unroll`` of the reference engine.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..algorithm import reference
from ..algorithm.derivatives import LOSSES, Needs
from ..algorithm.partial_rule import rule_for
from ..core.limits import MATRICES_PER_PLAN, check_memory
from ..core.problem import Optimum, Problem, Result, Settings
from ..costs import general_form
from ..costs.stored import DifferentiableKernel
from . import mapping, operators, private
from .registry import Outputs, Shape, opaque, operator, unpack


@dataclass
class _Spec:
    """The first argument of both Functions: all that is not a tensor."""

    output: str
    settings: Settings
    needs: tuple[bool, ...] = ()
    """For each of the inputs, whether its gradient is wanted."""

    def needing(self, needs: Sequence[bool]) -> "_Spec":
        return _Spec(self.output, self.settings, tuple(needs))


# The other arguments of both Functions, which PyTorch wants flat. Their tangents, and the flags
# that say which need a gradient, have the same layout.
_INPUTS = slice(0, 6)  # x, y, a, b, reg and the values of `apply`, in the order of `Needs`
_OPTIMUM = slice(6, 10)
_SAVED = slice(0, 10)
_CARRIED = slice(10, None)  # the results for `_Attach`, and their cotangents for `_Pullback`


def _problem_and_values(flat: Sequence[Any], settings: Settings) -> tuple[Problem, Tensor | None]:
    x, y, a, b, reg, values = flat[_INPUTS]
    return Problem(x, y, a, b, reg, settings), values


def attach(
    output: str,
    problem: Problem,
    values: Tensor | None,
    optimum: Optimum,
    *results: Tensor,
) -> Outputs:
    """Return ``results`` as differentiable functions of the problem and of ``values``.

    Args:
        output: What they are: "linear", "regularized", "potentials", "plan", "log_plan", "apply"
            or "apply_transposed".
        optimum: For the potentials it is completed.
        results: They are not copied.
    """
    if torch.compiler.is_compiling():
        if private.is_exporting():
            pair = attach_exported(problem, output, values, *optimum, results[0], results[-1])
            return pair[: len(results)]
        from . import compiler  # noqa: F401 (importing it is what registers the call below)
    return attach_flat(
        output, tuple(problem.settings), *problem.tensors(), values, *optimum, *results
    )


def differentiable_loss(
    output: str, problem: Problem, result: Result, start: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """``linear`` or ``regularized``, as a function of the problem."""
    value = result.linear if output == "linear" else result.regularized
    if problem.settings.is_reference():
        return value.to(dtype=dtype)
    optimum = Optimum(result.f, result.g, result.is_tuned, start)
    if output == "linear":  # the torch engine has left it out
        is_tuned = private.peek(result.is_tuned)
        if is_tuned is None or not is_tuned.all():
            value = operators.transport_cost(problem, *optimum, value)
    return attach(output, problem, None, optimum, value.to(dtype=dtype, copy=True))[0]


def differentiable_potentials(problem: Problem, optimum: Optimum, exact: bool) -> Outputs:
    """The potentials, completed as by ``operators.complete``, as functions of the problem."""
    f, g = operators.complete(problem, *optimum, exact)
    return attach("potentials", problem, None, Optimum(f, g, optimum.is_tuned, optimum.start), f, g)


@opaque
def attach_flat(output: str, settings: tuple[Any, ...], *tensors: Tensor | None) -> Outputs:
    """``attach``, with only the kinds of argument that a compiled graph can hold."""
    return _attach(_Spec(output, Settings._make(settings)), *tensors)


def _attach(spec: _Spec, *flat: Any) -> Outputs:
    if private.is_unobserved(flat):
        return private.apply_unobserved(_Attach, spec, *flat)
    return private.call_or_map(_Attach.apply, _attach_mapped, spec, *flat)


def _attach_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Outputs:
    # What is shared stays of size 1, so that an outer backward sums its gradient as it goes.
    spec, *flat = mapping.map_to_front(size, in_dims, arguments, expand=False)
    results = [t.expand(size, *t.shape[1:]) for t in flat[_CARRIED]]
    return _attach(spec, *flat[_SAVED], *results)


def _pullback_mapped(size: int, in_dims: Sequence[Any], *arguments: Any) -> Outputs:
    return _Pullback.apply(*mapping.map_to_front(size, in_dims, arguments, expand=True))


class _Attach(torch.autograd.Function):
    """Returns the results that it carries as they are, and has the rule for their derivative."""

    @staticmethod
    def forward(spec: _Spec, *flat: Any) -> Outputs:
        return tuple(map(Tensor.detach, flat[_CARRIED]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: Outputs) -> None:
        ctx.spec, *flat = inputs
        ctx.result_types = [(t.shape, t.dtype) for t in results]
        _save(ctx, flat[_SAVED])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        spec = ctx.spec.needing(needs[_INPUTS])
        pull_back = _Pullback.apply if private.may_be_differentiated() else _Pullback.forward
        gradients = pull_back(spec, *saved, *_or_zeros(cotangents, ctx.result_types, saved))
        return None, *_scatter(gradients, spec.needs), *[None] * (len(needs) - len(spec.needs))

    @staticmethod
    def jvp(ctx: Any, _: None, *flat_tangents: Tensor | None) -> Outputs:
        saved, tangents = _primals(ctx), flat_tangents[_INPUTS]
        spec = ctx.spec.needing([tangent is not None for tangent in tangents])
        zeros = _or_zeros([None] * len(ctx.result_types), ctx.result_types, saved)
        if spec.output in LOSSES:
            return (_tangent_of_loss(spec, saved, tangents, *zeros),)
        # The rule is linear in its cotangents, and its transpose maps tangents to tangents.
        transpose = torch.func.vjp(functools.partial(_dense_rule, spec, *saved), *zeros)[1]
        return transpose(_present(tangents))

    vmap = staticmethod(mapping.for_torch(_attach_mapped))


def _tangent_of_loss(
    spec: _Spec, saved: Sequence[Any], tangents: Sequence[Tensor | None], zero: Tensor
) -> Tensor:
    """A loss has one gradient per sample, and its tangent is a dot product with that."""
    batch_ndim = zero.ndim
    inputs = [
        t.expand(zero.shape + t.shape[batch_ndim:]) if needed else t
        for t, needed in zip(saved[_INPUTS], spec.needs, strict=True)
    ]
    gradients = _Pullback.apply(spec, *inputs, *saved[_OPTIMUM], torch.ones_like(zero))
    total = zero
    for gradient, tangent in zip(gradients, _present(tangents), strict=True):
        counts = tangent.isfinite() | (gradient != 0)  # padding may hold anything
        terms = gradient.to(zero.dtype) * tangent.where(counts, 0)
        own_dims = tuple(range(batch_ndim, terms.ndim + 1))  # never none, which would mean all
        total = total + terms.unsqueeze(-1).sum(own_dims).to(zero.dtype)
    return total


class _Pullback(torch.autograd.Function):
    """Returns the gradients that are needed."""

    @staticmethod
    def forward(spec: _Spec, *flat: Any) -> Outputs:
        problem, values = _problem_and_values(flat, spec.settings)
        first, second, *_ = *flat[_CARRIED], None
        gradients = operators.pullback(
            problem, values, spec.needs, spec.output, *flat[_OPTIMUM], first, second
        )
        return tuple(itertools.compress(gradients, spec.needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: Outputs) -> None:
        ctx.spec, *flat = inputs
        _save(ctx, flat)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *varied = ctx.needs_input_grad
        rule = functools.partial(_dense_rule, ctx.spec)
        gradients, transpose = _vjp(rule, ctx.saved_tensors, varied)
        pairs = zip(cotangents, gradients, strict=True)
        filled = tuple(torch.zeros_like(like) if given is None else given for given, like in pairs)
        return None, *_scatter(transpose(filled), varied)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Outputs:
        # Transposing twice needs no second level of forward mode, which dual tensors lack.
        varied = [tangent is not None for tangent in tangents]
        gradients, transpose = _vjp(functools.partial(_dense_rule, ctx.spec), _primals(ctx), varied)
        push_forward = torch.func.vjp(transpose, tuple(map(torch.zeros_like, gradients)))[1]
        (pushed,) = push_forward(_present(tangents))
        return pushed

    vmap = staticmethod(mapping.for_torch(_pullback_mapped))


def _copy_outputs(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    *_, first, second = arguments
    return first.clone(), second.clone()


@operator(
    f"{operators.OUTPUT}, Tensor? values, {operators.OPTIMUM}, Tensor first, Tensor second)"
    " -> (Tensor, Tensor)",
    _copy_outputs,
    differentiable=True,
)
def attach_exported(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """``_Attach`` as an operator, since ``torch.export`` keeps only a Function's forward pass.

    An output with one result passes it twice.
    """
    return _copy_outputs(problem, shape, *arguments)


def _save_exported(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    problem, (name, values, *optimum, _, _) = unpack(inputs)
    ctx.spec = _Spec(name, problem.settings)
    ctx.save_for_backward(*problem.tensors(), values, *optimum)


def _backward_exported(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor | None, ...]:
    problem_flags, (_, values_flag, *other_flags) = unpack(ctx.needs_input_grad)
    spec = ctx.spec.needing((*problem_flags.tensors(), values_flag))
    cotangents = (first, second) if spec.output == "potentials" else (first,)
    gradients = _Pullback.apply(spec, *ctx.saved_tensors, *cotangents)
    *in_problem, in_values = _scatter(gradients, spec.needs)
    in_settings, in_output = (None for _ in Settings._fields), None
    return *in_problem, *in_settings, in_output, in_values, *(None for _ in other_flags)


torch.library.register_autograd(
    "otbatch::attach_exported", _backward_exported, setup_context=_save_exported
)


def _dense_rule(spec: _Spec, *flat: Any) -> Outputs:
    """The needed outputs of ``_Pullback``, in operations that autograd can differentiate."""
    if spec.settings.group:
        raise NotImplementedError("group has only first derivatives. Gather the rows for more.")
    problem, values = _problem_and_values(flat, spec.settings)
    optimum = Optimum(*flat[_OPTIMUM])
    samples = private.unmapped(optimum.is_tuned).numel()
    n, m = problem.a.shape[-1], problem.b.shape[-1]
    height = n if spec.settings.unroll else max(n, m)  # the rule inverts a matrix (m, m)
    check_memory(
        f"This derivative, on whole plans of shape {(samples, n, m)},",
        MATRICES_PER_PLAN * samples * height * m,
        "Only first derivatives in reverse mode, and those of the losses in forward mode, do "
        "without them. Use fewer samples or points.",
    )
    if spec.settings.unroll:
        return _through_the_reference(spec, flat)

    # The rule's inputs depend on the problem through the rule again, which gives every order.
    f, g = differentiable_potentials(problem, optimum, exact=True)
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
    in_forms = rule.pullback(spec.output, flat[_CARRIED], values)
    gradients = _only(in_forms.in_tensors_of(problem), spec.needs)
    return tuple(
        gradient.sum_to_size(t.shape).to(t.dtype)
        for gradient, t in zip(gradients, flat[_INPUTS], strict=True)
        if gradient is not None
    )


def _through_the_reference(spec: _Spec, flat: Sequence[Any]) -> Outputs:
    """``_dense_rule`` for unrolled iterations: autograd follows the reference engine's."""
    start, cotangents = Optimum(*flat[_OPTIMUM]).start, tuple(flat[_CARRIED])

    def compute(*inputs: Any) -> Outputs:
        problem, values = _problem_and_values(inputs, spec.settings)
        results = reference.outputs(problem, start, spec.output, values)
        pairs = zip(results, cotangents, strict=True)
        return tuple(t.to(cotangent.dtype).expand_as(cotangent) for t, cotangent in pairs)

    _, transpose = _vjp(compute, flat[_INPUTS], spec.needs)
    return transpose(cotangents)


def _vjp(
    function: Callable[..., Outputs], arguments: Sequence[Any], varied: Sequence[bool]
) -> tuple[Any, Callable[..., Any]]:
    """``torch.func.vjp`` in only the ``varied`` arguments."""

    def of_varied(*chosen: Tensor) -> Outputs:
        merged = zip(_scatter(chosen, varied), arguments, strict=True)
        return function(*(old if new is None else new for new, old in merged))

    return torch.func.vjp(of_varied, *_present(_only(arguments, varied)))[:2]


def _save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _only(tensors: Sequence[Tensor | None], kept: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """With None in place of those that are not kept."""
    return tuple(t if keep else None for t, keep in zip(tensors, kept, strict=True))


def _present(tensors: Sequence[Tensor | None]) -> Outputs:
    return tuple(t for t in tensors if t is not None)


def _scatter(tensors: Sequence[Tensor], places: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The inverse of ``_present``."""
    remaining = iter(tensors)
    return tuple([next(remaining) if place else None for place in places])


def _or_zeros(
    cotangents: Sequence[Tensor | None],
    types: Sequence[tuple[Any, torch.dtype]],
    saved: Sequence[Any],
) -> list[Tensor]:
    """The cotangents, with zeros of each result's shape and dtype for the absent ones."""
    f, *_ = saved[_OPTIMUM]
    return [
        f.new_zeros(shape, dtype=dtype) if cotangent is None else cotangent
        for cotangent, (shape, dtype) in zip(cotangents, types, strict=True)
    ]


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
