"""The custom operators. To vmap, torch.compile and autograd, each is one opaque batched call."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithm import potentials
from ..algorithm.batch import Batch, Table, collapse, flatten
from ..algorithm.screening import require_symmetry
from ..core.precision import TIGHTEST_TOL, wide_dtype, widen
from ..core.problem import Problem, Result, plan_reg, report_result, usable_inputs
from ..core.status import ADJOINT_CAUSE, Status, report
from ..routing import backward, forward
from .registry import Outputs, Shape, operator

# A system is aimed at the tightest tol, but this much more is still rounding, and not a failure.
_ROUNDING_MARGIN = 1e3


def _batch(problem: Problem, shape: Shape) -> Batch:
    batch = Batch.of(problem, shape)
    if batch.y and (engine := forward.tuned_engine(batch.settings, batch.a.device)):
        batch.reducers = engine.reducers(batch.settings)
    return batch


def _unflatten(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if len(shape) == 1 else tensor.view(shape + tensor.shape[1:])


def _allocate_potentials(problem: Problem, shape: Shape, *_: Any) -> Outputs:
    wide = wide_dtype(problem.a.device)
    return tuple(t.new_empty((*shape, t.shape[-1]), dtype=wide) for t in (problem.a, problem.b))


def _allocate_result(problem: Problem, shape: Shape, init: Tensor | None) -> Outputs:
    f, g = _allocate_potentials(problem, shape)
    dtypes = f.dtype, f.dtype, f.dtype, torch.int32, torch.int32
    return f, g, *(f.new_empty(shape, dtype=dtype) for dtype in dtypes)


@operator(
    "Tensor? init) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)", _allocate_result
)
def solve(problem: Problem, shape: Shape, init: Tensor | None) -> Outputs:
    """The fields of ``Result``. The report is part of the call, so a compiler cannot drop it."""
    *tensors, init = (
        t if t is None else collapse(t, len(shape)) for t in (*problem.tensors(), init)
    )
    x, y, a, b, reg = tensors
    assert a is not None and b is not None and reg is not None
    problem = require_symmetry(Problem(x, y, a, b, reg, problem.settings))
    present = [t for t in (*tensors, init) if t is not None]
    distinct = tuple(max(t.shape[dim] for t in present) for dim in range(len(shape)))
    flat = forward.solve(
        _batch(problem, distinct), None if init is None else flatten(init, distinct)
    )
    fields = [_unflatten(t, distinct) for t in flat]
    if distinct != shape:
        fields = [t.expand(shape + t.shape[len(shape) :]).contiguous() for t in fields]
    report_result(problem, Result(*fields))
    return tuple(fields)


def _allocate_like_last(problem: Problem, shape: Shape, *tensors: Tensor) -> Outputs:
    return (tensors[-1].new_empty(shape),)


@operator("Tensor f, Tensor g, Tensor known) -> Tensor", _allocate_like_last)
def transport_cost(problem: Problem, shape: Shape, f: Tensor, g: Tensor, known: Tensor) -> Outputs:
    """``linear``, computed wherever the engine left +inf."""
    settings = problem.settings
    result = flatten(known, shape).clone(memory_format=torch.contiguous_format)
    if settings.may_read() and result.max().item() < math.inf:
        return (_unflatten(result, shape),)
    batch, f, g = _batch(problem, shape), flatten(f, shape), flatten(g, shape)
    missing = torch.arange(len(batch), device=f.device)
    if forward.taking(batch):
        missing = missing[result.isposinf()] if batch.may_read() else missing[:0]
    for samples, chunk in batch.select(missing).chunks() if len(missing) else ():
        own = missing[samples]
        result[own] = potentials.transport_cost(chunk, f[own], g[own]).to(result.dtype)
    return (_unflatten(result, shape),)


@operator("Tensor f, Tensor g) -> (Tensor, Tensor)", _allocate_potentials)
def complete(problem: Problem, shape: Shape, f: Tensor, g: Tensor) -> Outputs:
    """The potentials on the empty bins too."""
    f, g = flatten(f, shape), flatten(g, shape)
    parts = [potentials.complete(chunk, f[s], g[s]) for s, chunk in _batch(problem, shape).chunks()]
    return tuple(_unflatten(torch.cat(side), shape) for side in zip(*parts, strict=True))


def _allocate_product(
    problem: Problem, shape: Shape, f: Tensor, g: Tensor, values: Tensor, transpose: bool
) -> Outputs:
    size = (g if transpose else f).shape[-1]
    return (f.new_empty((*shape, size, values.shape[-1]), dtype=problem.settings.dtype),)


@operator("Tensor f, Tensor g, Tensor values, bool transpose) -> Tensor", _allocate_product)
def apply_plan(
    problem: Problem, shape: Shape, f: Tensor, g: Tensor, values: Tensor, transpose: bool
) -> Outputs:
    """``P @ values``, or ``P' @ values``."""
    (result,) = _allocate_product(problem, (math.prod(shape),), f, g, values, transpose)
    f, g, values = flatten(f, shape), flatten(g, shape), flatten(values, shape)
    for samples, (cost, a, b, reg, settings) in _batch(problem, shape).chunks():
        failed = f[samples, 0].isnan()
        a, b, reg = usable_inputs(a, b, reg, failed, settings)
        reg = plan_reg(reg, g[samples], b, settings)
        own, other = (b[:, None], a[:, None]) if transpose else (a[:, None], b[:, None])
        weighted = (other * widen(values[samples]).mT).where(other > 0, 0)
        product = own * cost.kernel(f[samples], g[samples], reg).product(weighted, 0, transpose)
        result[samples] = product.mT.masked_fill(failed[:, None, None], math.nan)
    return (_unflatten(result, shape),)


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
    "Tensor? values, bool[] needs, str field, Tensor f, Tensor g, Tensor seed, Tensor? second_seed)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
)
def pullback(
    problem: Problem,
    shape: Shape,
    values: Tensor | None,
    needs: Sequence[bool],
    field: str,
    f: Tensor,
    g: Tensor,
    *seeds: Tensor | None,
) -> Outputs:
    """The gradients of ``sum(seeds * field)``, each of its input's shape, or else empty."""
    settings, inputs = problem.settings, (*problem.tensors(), values)
    sums = [
        _new_target(t, shape, settings.dtype) if needed and t is not None else None
        for t, needed in zip(inputs, needs, strict=True)
    ]
    residual = backward.accumulate(
        field,
        _batch(problem, shape),
        flatten(f, shape),
        flatten(g, shape),
        [flatten(seed, shape) for seed in seeds if seed is not None],
        None if values is None else flatten(values, shape),
        [None if t is None else Table.of(t, shape) for t in sums],
    )
    if residual is not None and settings.tol > 0 and settings.check != "ignore":
        limit = max(settings.tol, TIGHTEST_TOL[residual.dtype] * _ROUNDING_MARGIN)
        if not residual.max().item() <= limit:
            figures = {"error": residual.view(shape)}
            missed = ~(figures["error"] <= limit)
            report(settings.check, Status.NOT_CONVERGED, missed, figures, ADJOINT_CAUSE)
    nothing = functools.partial(problem.a.new_empty, (*shape, 0))
    return tuple(
        nothing() if total is None or t is None else total.to(t.dtype)
        for t, total in zip(inputs, sums, strict=True)
    )
