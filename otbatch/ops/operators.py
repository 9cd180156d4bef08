"""The custom operators. To vmap, torch.compile and autograd, each is one opaque batched call.

They flatten the batch, and leave the work to ``routing``.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithm.batch import Batch, Table, collapse, flatten
from ..algorithm.derivatives import LOSSES
from ..algorithm.looseness import may_be_loose
from ..algorithm.screening import (
    asymmetric_samples,
    report_inaccurate,
    report_residuals,
    report_statuses,
)
from ..core.problem import Optimum, Problem, Result
from ..core.ranks import ranks_of
from ..core.status import NOT_CONVERGED
from ..kernels.base import Vjp
from ..routing import backward, forward, sensitive, tighter
from .registry import Outputs, Shape, operator

OPTIMUM = "Tensor f, Tensor g, Tensor is_tuned, Tensor? start"
"""Its outputs, in an operator's schema."""
_RESULT = f"({', '.join('Tensor' for _ in Result._fields)})"


def _flat_optimum(shape: Shape, *fields: Any) -> Optimum:
    flat: list[Any] = [None if tensor is None else flatten(tensor, shape) for tensor in fields]
    return Optimum(*flat)


def _accurate_optimum(batch: Batch, shape: Shape, fields: Sequence[Any], output: str) -> Optimum:
    """The flat optimum, accurate enough for this output. A sample that is not is reported."""
    optimum = _flat_optimum(shape, *fields)
    if not may_be_loose(batch.settings):
        return optimum
    own = sensitive.make_accurate_for_reading(batch, optimum, output)
    report_inaccurate(batch.settings, unflatten(own.is_still_loose, shape))
    return Optimum(own.f, own.g, optimum.is_tuned & ~own.was_loose)


def unflatten(tensor: Tensor, shape: Shape) -> Tensor:
    if not shape:
        return tensor.squeeze(0)
    return tensor if len(shape) == 1 else tensor.view(shape + tensor.shape[1:])


def _allocate_potentials(problem: Problem, shape: Shape, *_: Any) -> Outputs:
    dtype = problem.settings.working_dtype
    return tuple(t.new_empty((*shape, t.shape[-1]), dtype=dtype) for t in (problem.a, problem.b))


def _allocate_result(problem: Problem, shape: Shape, *_: Any) -> Outputs:
    f, g = _allocate_potentials(problem, shape)
    result = Result(
        f=f,
        g=g,
        linear=f.new_empty(shape),
        regularized=f.new_empty(shape),
        error=f.new_empty(shape),
        n_iter=f.new_empty(shape, dtype=torch.int32),
        status=f.new_empty(shape, dtype=torch.int32),
        is_tuned=f.new_empty(shape, dtype=torch.bool),
    )
    return tuple(result)


@operator(f"Tensor? init, Tensor? unit) -> {_RESULT}", _allocate_result)
def solve(problem: Problem, shape: Shape, init: Tensor | None, unit: Tensor | None) -> Outputs:
    """The outputs of ``Result``. The report is part of the call, so a compiler cannot drop it."""
    # Samples that only repeat along an expanded dimension are solved once.
    # Ranks might differ on which those are, so a group solves them all.
    given, dims = (*problem.tensors(), init), 0 if problem.settings.group else len(shape)
    tensors: list[Any] = [None if t is None else collapse(t, dims) for t in given]
    x, y, a, b, reg, init = tensors
    problem = Problem(x, y, a, b, reg, problem.settings)
    present = [t for t in tensors if t is not None]
    distinct = tuple(max(t.shape[dim] for t in present) for dim in range(len(shape)))

    rejected = asymmetric_samples(problem)
    batch = forward.make_batch(problem, distinct)
    flat = forward.solve(
        batch,
        None if init is None else flatten(init, distinct),
        None if rejected is None else flatten(rejected, distinct),
    )
    if (tols := tighter.tolerances_for_close_weights(batch)) is not None:
        flat.status.add_(tighter.tighten(batch, flat, flat.g, tols), alpha=NOT_CONVERGED)
    fields = [unflatten(t, distinct) for t in flat]
    if distinct != shape:
        fields = [t.expand(shape + t.shape[len(shape) :]).contiguous() for t in fields]
    result = Result(*fields)
    report_statuses(problem, result.status, result.error, unit=unit)
    return tuple(fields)


@operator(
    f"Tensor start, Tensor tols, {', '.join(f'Tensor old_{name}' for name in Result._fields)})"
    f" -> {_RESULT}",
    _allocate_result,
)
def tighten(problem: Problem, shape: Shape, start: Tensor, tols: Tensor, *old: Tensor) -> Outputs:
    """The ``Result`` of a divergence's term, with each sample solved to its own tolerance."""
    result = Result(*(flatten(t, shape).clone(memory_format=torch.contiguous_format) for t in old))
    batch, tols = forward.make_batch(problem, shape), flatten(tols, shape)
    is_inaccurate = tighter.tighten(batch, result, flatten(start, shape), tols)
    report_inaccurate(problem.settings, unflatten(is_inaccurate, shape))
    return tuple(unflatten(t, shape) for t in result)


def _allocate_cost(problem: Problem, shape: Shape, f: Tensor, *_: Any) -> Outputs:
    return (f.new_empty(shape),)


@operator(f"{OPTIMUM}, Tensor linear) -> Tensor", _allocate_cost)
def transport_cost(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """``linear``, computed wherever the engine left it out."""
    *optimum, linear = arguments
    result = linear.expand(shape).clone(memory_format=torch.contiguous_format)
    if not (problem.settings.may_read() and Optimum(*optimum).is_tuned.all()):
        batch = forward.make_batch(problem, shape)
        forward.transport_cost(batch, _flat_optimum(shape, *optimum), result.view(-1))
    return (result,)


@operator(f"{OPTIMUM}, bool exact) -> (Tensor, Tensor)", _allocate_potentials)
def complete(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """See ``forward.complete``."""
    *optimum, exact = arguments
    batch = forward.make_batch(problem, shape)
    # Higher derivatives need more accuracy than f and g, which are the gradients of `regularized`.
    output = "potentials" if exact else "regularized"
    f, g = forward.complete(batch, _accurate_optimum(batch, shape, optimum, output), exact)
    return unflatten(f, shape), unflatten(g, shape)


def _allocate_field(
    problem: Problem, shape: Shape, output: str, values: Tensor | None, *_: Any
) -> Outputs:
    rows = (problem.b if output == "apply_transposed" else problem.a).shape[-1]
    columns = (problem.b if values is None else values).shape[-1]
    return (problem.a.new_empty((*shape, rows, columns), dtype=problem.settings.dtype),)


@operator(f"str output, Tensor? values, {OPTIMUM}) -> Tensor", _allocate_field)
def evaluate(
    problem: Problem, shape: Shape, output: str, values: Tensor | None, *optimum: Tensor
) -> Outputs:
    """``P``, ``log P``, ``P @ values`` or ``P' @ values``."""
    (result,) = _allocate_field(problem, (math.prod(shape),), output, values)
    batch = forward.make_batch(problem, shape)
    values = None if values is None else flatten(values, shape)
    if output == "log_plan":
        flat = _accurate_optimum(batch, shape, optimum, output)
    else:
        flat = _flat_optimum(shape, *optimum)
    forward.evaluate(batch, output, flat, values, result)
    return (unflatten(result, shape),)


def _allocate_normalized(problem: Problem, shape: Shape, output: str) -> Outputs:
    (matrix,) = _allocate_field(problem, shape, output, None)
    rows, columns = (matrix.new_empty((*shape, size)) for size in matrix.shape[-2:])
    return matrix, rows, columns, matrix.new_empty(shape, dtype=torch.bool)


@operator("str output) -> (Tensor, Tensor, Tensor, Tensor)", _allocate_normalized)
def normalize(problem: Problem, shape: Shape, output: str) -> Outputs:
    """The unrolled plan or its logarithm, what ``padding.unpadded`` gives, and ``is_tuned``.

    It is ``solve`` and ``evaluate`` in one, so that the kernel is built only once.
    """
    batch = forward.make_batch(problem, shape)
    rows, columns = forward.unpadded(batch)
    (matrix,) = _allocate_field(problem, (len(batch),), output, None)
    is_tuned = matrix.new_empty(len(batch), dtype=torch.bool)
    forward.normalize(batch, rows, columns, output, matrix, is_tuned)
    return tuple(unflatten(t, shape) for t in (matrix, rows, columns, is_tuned))


def _new_target(like: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """See ``batch.Targets``."""
    make = like.new_empty if like.shape[: len(shape)] == shape else like.new_zeros
    return make(like.shape, dtype=torch.promote_types(like.dtype, dtype))


def _allocate_gradients(
    problem: Problem, shape: Shape, values: Tensor | None, needs: Sequence[bool], *_: Any
) -> Outputs:
    return tuple(
        t.new_empty(t.shape) if needed and t is not None else problem.a.new_empty((*shape, 0))
        for t, needed in zip((*problem.tensors(), values), needs, strict=True)
    )


@operator(
    f"Tensor? values, bool[] needs, str output, {OPTIMUM}, Tensor cotangent, Tensor? second_cotangent)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
)
def pullback(
    problem: Problem,
    shape: Shape,
    values: Tensor | None,
    needs: Sequence[bool],
    output: str,
    f: Tensor,
    g: Tensor,
    is_tuned: Tensor,
    start: Tensor | None,
    *cotangents: Tensor | None,
) -> Outputs:
    """The gradients of ``sum(cotangents * output)``, each of its input's shape, or else empty."""
    settings, inputs = problem.settings, (*problem.tensors(), values)
    ranks, (cotangent, second_cotangent) = ranks_of(settings), cotangents
    # What every rank has in full gets the sum of their cotangents.
    if output in (*LOSSES, "apply_transposed") and cotangent is not None:
        cotangent = ranks.sum(cotangent)
    cotangents = cotangent, None if second_cotangent is None else ranks.sum(second_cotangent)
    gradients = [
        _new_target(t, shape, settings.dtype) if needed and t is not None else None
        for t, needed in zip(inputs, needs, strict=True)
    ]
    vjp = Vjp(
        output=output,
        f=flatten(f, shape),
        g=flatten(g, shape),
        is_tuned=flatten(is_tuned, shape),
        start=None if start is None else flatten(start, shape),
        cotangents=[flatten(cotangent, shape) for cotangent in cotangents if cotangent is not None],
        values=None if values is None else flatten(values, shape),
    )
    tables = backward.Destinations(*(None if t is None else Table.of(t, shape) for t in gradients))
    residual = backward.accumulate(forward.make_batch(problem, shape), vjp, tables)
    if settings.group:  # each rank has found these in full, and its copy is to get a share
        for table in (tables.b, tables.reg, tables.values if output == "apply" else None):
            if table is not None:
                table.entries.div_(ranks.size)
    if residual is not None:
        report_residuals(settings, unflatten(residual, shape))
    in_x, in_y, in_a, in_b, in_reg, in_values = (
        None if gradient is None or t is None else gradient.to(t.dtype)
        for t, gradient in zip(inputs, gradients, strict=True)
    )
    if settings.unroll:
        in_a, in_b = _without_overflow(in_a, problem.a), _without_overflow(in_b, problem.b)
    return tuple(
        problem.a.new_empty((*shape, 0)) if gradient is None else gradient
        for gradient in (in_x, in_y, in_a, in_b, in_reg, in_values)
    )


def _without_overflow(slopes: Tensor | None, weights: Tensor) -> Tensor | None:
    """Short of convergence, an empty bin's slope can exceed any dtype. It then counts as 0.

    Otherwise a softmax before it would turn ``0 * inf`` into NaN on every bin.
    """
    return None if slopes is None else slopes.where(slopes.isfinite() | (weights != 0), 0)
