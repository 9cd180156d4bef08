"""The custom operators. To vmap, torch.compile and autograd, each is one opaque batched call.

They flatten the batch, and leave the work to ``routing``.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithm.batch import Batch, Table, collapse, flatten
from ..algorithm.causes import causes_of_solve
from ..algorithm.derivatives import LOSSES
from ..algorithm.looseness import may_be_loose
from ..algorithm.reports import report_inaccurate, report_residuals, report_statuses
from ..algorithm.screening import asymmetric_samples, invalidated
from ..core.problem import Optimum, Problem, Result
from ..core.ranks import ranks_of
from ..core.status import NOT_CONVERGED
from ..kernels.base import Vjp
from ..routing import backward, forward, reading, sensitive, sizes, tighter
from ..routing.route import Route, routed_batch
from .registry import Outputs, Shape, batch_shape, operator

OPTIMUM = "Tensor f, Tensor g, Tensor is_tuned, Tensor? start"
"""Its fields, in an operator's schema."""
OUTPUT = "str field"
"""Which output is meant. Exported programs store the names in a schema."""
_RESULT = f"({', '.join('Tensor' for _ in Result._fields)})"


def _flat_optimum(shape: Shape, *fields: Any) -> Optimum:
    return Optimum._make([None if t is None else flatten(t, shape) for t in fields])


def _accurate_optimum(
    batch: Batch, route: Route, shape: Shape, fields: Sequence[Any], output: str
) -> Optimum:
    """The flat optimum, accurate enough for this output. A sample that is not is reported."""
    optimum = _flat_optimum(shape, *fields)
    if not may_be_loose(batch.settings):
        return optimum
    own = sensitive.make_accurate_for_reading(batch, route, optimum, output)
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
    """The fields of ``Result``. The report is part of the call, so a compiler cannot drop it."""
    sizes.check_solvable(problem, shape)
    distinct_problem, init, distinct = _without_repeats(problem, init, shape)
    batch, route = routed_batch(distinct_problem, distinct)
    flat = forward.solve(batch, route, None if init is None else flatten(init, distinct))
    if (rejected := asymmetric_samples(distinct_problem, problem.settings.may_read())) is not None:
        flat = invalidated(flat, flatten(rejected, distinct))
    if (tols := tighter.tolerances_for_close_weights(batch)) is not None:
        flat.status.add_(tighter.tighten(batch, flat, flat.g, tols), alpha=NOT_CONVERGED)

    result = flat if len(shape) == 1 else Result._make([unflatten(t, distinct) for t in flat])
    if distinct != shape:
        result = Result(*(t.expand(shape + t.shape[len(shape) :]).contiguous() for t in result))
    causes = causes_of_solve(problem, result, unit)
    report_statuses(problem, result.status, result.error, causes, unit=unit)
    return tuple(result)


def _without_repeats(
    problem: Problem, init: Tensor | None, shape: Shape
) -> tuple[Problem, Tensor | None, Shape]:
    """Samples that only repeat along an expanded dimension are solved once.

    Ranks might differ on which those are, so a group solves them all.
    """
    if problem.settings.group:
        return problem, init, shape
    given = *problem.tensors(), init
    tensors: list[Any] = [None if t is None else collapse(t, len(shape)) for t in given]
    x, y, a, b, reg, init = tensors
    distinct = Problem(x, y, a, b, reg, problem.settings)
    return distinct, init, batch_shape(distinct, [init])


@operator(
    f"Tensor start, Tensor tols, {', '.join(f'Tensor old_{name}' for name in Result._fields)})"
    f" -> {_RESULT}",
    _allocate_result,
)
def tighten(problem: Problem, shape: Shape, start: Tensor, tols: Tensor, *old: Tensor) -> Outputs:
    """The ``Result`` of a divergence's term, with each sample solved to its own tolerance."""
    result = Result(*(flatten(t, shape).clone(memory_format=torch.contiguous_format) for t in old))
    batch, _ = routed_batch(problem, shape)
    is_inaccurate = tighter.tighten(batch, result, flatten(start, shape), flatten(tols, shape))
    result.status.add_(is_inaccurate, alpha=NOT_CONVERGED)
    report_inaccurate(problem.settings, unflatten(is_inaccurate, shape))
    return tuple(unflatten(t, shape) for t in result)


def _allocate_cost(problem: Problem, shape: Shape, f: Tensor, *_: Any) -> Outputs:
    return (f.new_empty(shape),)


@operator(f"{OPTIMUM}, Tensor linear) -> Tensor", _allocate_cost)
def transport_cost(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """``linear``, computed wherever the engine left it out."""
    *optimum, linear = arguments
    result = linear.expand(shape).clone(memory_format=torch.contiguous_format)
    batch, route = routed_batch(problem, shape)
    reading.transport_cost(batch, route, _flat_optimum(shape, *optimum), result.view(-1))
    return (result,)


@operator(f"{OPTIMUM}, bool exact) -> (Tensor, Tensor)", _allocate_potentials)
def complete(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """See ``reading.complete``."""
    *optimum, exact = arguments
    batch, route = routed_batch(problem, shape)
    # Higher derivatives need more accuracy than f and g, which are the gradients of `regularized`.
    output = "potentials" if exact else "regularized"
    f, g = reading.complete(
        batch, route, _accurate_optimum(batch, route, shape, optimum, output), exact
    )
    return unflatten(f, shape), unflatten(g, shape)


def _allocate_output(
    problem: Problem, shape: Shape, output: str, values: Tensor | None, *_: Any
) -> Outputs:
    rows = (problem.b if output == "apply_transposed" else problem.a).shape[-1]
    columns = (problem.b if values is None else values).shape[-1]
    return (problem.a.new_empty((*shape, rows, columns), dtype=problem.settings.dtype),)


@operator(f"{OUTPUT}, Tensor? values, {OPTIMUM}) -> Tensor", _allocate_output)
def evaluate(
    problem: Problem, shape: Shape, output: str, values: Tensor | None, *optimum: Tensor
) -> Outputs:
    """``P``, ``log P``, ``P @ values`` or ``P' @ values``."""
    if values is None:
        sizes.check_plans(problem, shape)
    (result,) = _allocate_output(problem, (math.prod(shape),), output, values)
    batch, route = routed_batch(problem, shape)
    values = None if values is None else flatten(values, shape)
    if output == "log_plan":
        flat = _accurate_optimum(batch, route, shape, optimum, output)
    else:
        flat = _flat_optimum(shape, *optimum)
    reading.evaluate(batch, route, output, flat, values, result)
    return (unflatten(result, shape),)


def _allocate_largest(problem: Problem, shape: Shape, k: int, *_: Any) -> Outputs:
    a, dtypes = problem.a, (problem.settings.dtype, torch.int64)
    return tuple(a.new_empty((*shape, a.shape[-1], k), dtype=dtype) for dtype in dtypes)


@operator("SymInt k, Tensor f, Tensor g) -> (Tensor, Tensor)", _allocate_largest)
def topk(problem: Problem, shape: Shape, k: int, f: Tensor, g: Tensor) -> Outputs:
    """The largest entries of each row of the plan, and their columns."""
    batch, _ = routed_batch(problem, shape)
    values, columns = _allocate_largest(problem, (len(batch),), k)
    if k:
        reading.largest_entries(batch, flatten(f, shape), flatten(g, shape), values, columns)
    return unflatten(values, shape), unflatten(columns, shape)


def _allocate_pairs(problem: Problem, shape: Shape, uniforms: Tensor, *_: Any) -> Outputs:
    rows = problem.a.new_empty((*shape, uniforms.shape[-2]), dtype=torch.int64)
    return rows, torch.empty_like(rows)


@operator("Tensor uniforms, Tensor f, Tensor g) -> (Tensor, Tensor)", _allocate_pairs)
def sample(problem: Problem, shape: Shape, uniforms: Tensor, f: Tensor, g: Tensor) -> Outputs:
    """The rows and the columns that uniform numbers (..., count, k) draw from the plan."""
    batch, _ = routed_batch(problem, shape)
    rows, columns = _allocate_pairs(problem, (len(batch),), uniforms)
    f, g, uniforms = flatten(f, shape), flatten(g, shape), flatten(uniforms, shape)
    reading.draw_pairs(batch, f, g, uniforms, rows, columns)
    return unflatten(rows, shape), unflatten(columns, shape)


def _allocate_masks(problem: Problem, shape: Shape) -> Outputs:
    dtype = problem.settings.dtype
    return tuple(t.new_empty((*shape, t.shape[-1]), dtype=dtype) for t in (problem.a, problem.b))


@operator(") -> (Tensor, Tensor)", _allocate_masks)
def unpadded(problem: Problem, shape: Shape) -> Outputs:
    """See ``padding.unpadded``. ``normalize`` calls it first, to give the padding no mass."""
    sizes.check_plans(problem, shape)
    return tuple(unflatten(t, shape) for t in reading.unpadded(*routed_batch(problem, shape)))


def _allocate_normalized(problem: Problem, shape: Shape, output: str) -> Outputs:
    (matrix,) = _allocate_output(problem, shape, output, None)
    return matrix, matrix.new_empty(shape, dtype=torch.bool)


@operator(f"{OUTPUT}) -> (Tensor, Tensor)", _allocate_normalized)
def normalize(problem: Problem, shape: Shape, output: str) -> Outputs:
    """The unrolled plan or its logarithm, and ``is_tuned``.

    It is ``solve`` and ``evaluate`` in one, so that the kernel is built only once.
    """
    batch, route = routed_batch(problem, shape)
    (matrix,) = _allocate_output(problem, (len(batch),), output, None)
    is_tuned = reading.normalize(batch, route, output, matrix)
    return unflatten(matrix, shape), unflatten(is_tuned, shape)


def _allocate_gradients(
    problem: Problem, shape: Shape, values: Tensor | None, needs: Sequence[bool], *_: Any
) -> Outputs:
    return tuple(
        t.new_empty(t.shape) if needed and t is not None else problem.a.new_empty((*shape, 0))
        for t, needed in zip((*problem.tensors(), values), needs, strict=True)
    )


@operator(
    f"Tensor? values, bool[] needs, {OUTPUT}, {OPTIMUM}, Tensor first, Tensor? second)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
    gives_gradients=True,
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
    first: Tensor,
    second: Tensor | None,
) -> Outputs:
    """The vector-Jacobian product of an output, in each input; empty unless it ``needs`` that.

    Args:
        first, second: The cotangents. Only the potentials have a second.
    """
    settings, inputs = problem.settings, (*problem.tensors(), values)
    ranks = ranks_of(settings)
    # An output that every rank holds in full gets the sum of their cotangents.
    cotangents = [ranks.sum(first) if output in (*LOSSES, "apply_transposed") else first]
    if second is not None:
        cotangents.append(ranks.sum(second))
    vjp = Vjp(
        output,
        *_flat_optimum(shape, f, g, is_tuned, start),
        cotangents=[flatten(cotangent, shape) for cotangent in cotangents],
        values=None if values is None else flatten(values, shape),
    )
    gradients = [
        _new_target(t, shape, settings.dtype) if needed and t is not None else None
        for t, needed in zip(inputs, needs, strict=True)
    ]
    tables = backward.Destinations(*[None if t is None else Table.of(t, shape) for t in gradients])

    batch, route = routed_batch(problem, shape)
    if settings.unroll:
        sizes.check_tape(batch)
    residual = backward.accumulate(batch, route, vjp, tables)
    if residual is not None:
        report_residuals(settings, unflatten(residual, shape))
    if settings.group:  # each rank has these whole gradients; see `core.ranks`
        for table in (tables.b, tables.reg, tables.values if output == "apply" else None):
            if table is not None:
                table.entries.div_(ranks.size)
    if settings.unroll:
        _drop_overflow(tables.a, problem.a)
        _drop_overflow(tables.b, problem.b)
    return tuple(
        problem.a.new_empty((*shape, 0)) if gradient is None or t is None else gradient.to(t.dtype)
        for gradient, t in zip(gradients, inputs, strict=True)
    )


def _new_target(like: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """See ``batch.Targets``."""
    make = like.new_empty if like.shape[: len(shape)] == shape else like.new_zeros
    return make(like.shape, dtype=like.dtype if like.dtype == torch.float64 else dtype)


def _drop_overflow(gradient: Table | None, weights: Tensor) -> None:
    """Short of convergence, the gradient at an empty bin can exceed any dtype. It then counts as 0.

    Otherwise a softmax before it would turn ``0 * inf`` into NaN on every bin.
    """
    if gradient is not None:
        overflows = ~gradient.entries.to(weights.dtype).isfinite()
        gradient.entries.masked_fill_(overflows & (weights.reshape(overflows.shape) == 0), 0)
