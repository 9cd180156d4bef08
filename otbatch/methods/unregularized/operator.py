"""The operators behind ``exact`` and ``assign``: form the costs, and hand them to the kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ...algorithm.causes import UNEQUAL_MASSES, Cause, bad_cost, bad_weights
from ...algorithm.reports import report_statuses
from ...core import limits
from ...core.problem import Problem
from ...core.status import Status
from ...costs.cloud import Cloud
from ...costs.description import general_form
from ...ops.operators import unflatten
from ...ops.registry import Outputs, Shape, operator
from .start import rough_potentials

if TYPE_CHECKING:
    from ...kernels.numba.exact import Vertices

_NUMBERS_PER_BIN = 5  # in the results
_LEAST_COST = 1e-100  # in place of 0, as a divisor

_FAILURE = "Its loss is NaN, or its matching empty."


def _causes(problem: Problem) -> Iterator[Cause]:
    yield from bad_weights(problem)
    yield bad_cost(problem)
    yield Cause(
        Status.INFEASIBLE,
        "The infinite costs of a sample leave no plan, or no matching of the whole smaller side.",
        "Give those pairs a finite cost.",
    )
    what = "One side of a sample has no mass, so its loss and gradient are 0."
    yield Cause(Status.EMPTY, what, "Leave that sample out.")
    yield UNEQUAL_MASSES
    what = f"float64 cannot resolve a sample's costs, so its plan is not certified. {_FAILURE}"
    yield Cause(Status.NOT_CONVERGED, what, "Narrow the range of the costs.")


def _allocate_vertex(problem: Problem, shape: Shape) -> Outputs:
    n, m, like = problem.a.shape[-1], problem.b.shape[-1], problem.settings.widen(problem.reg)
    edges = (like.new_empty((*shape, n + m), dtype=torch.int64) for _ in range(2))
    floats = (like.new_empty((*shape, *own)) for own in ((n + m,), (), (n,), (m,), (m,)))
    return *edges, *floats, like.new_empty(shape, dtype=torch.int32)


@operator(") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)", _allocate_vertex)
def optimal_vertex(problem: Problem, shape: Shape) -> Outputs:
    """The fields of the kernel's ``Vertices``, up to ``status``."""
    *arrays, _ = _solve(problem, shape, is_matching=False)
    return tuple(_as_output(array, problem, shape) for array in arrays)


def _allocate_matching(problem: Problem, shape: Shape) -> Outputs:
    return (problem.a.new_empty((*shape, problem.a.shape[-1]), dtype=torch.int64),)


@operator(") -> Tensor", _allocate_matching)
def optimal_matching(problem: Problem, shape: Shape) -> Outputs:
    """Each row's column, or -1."""
    return (_as_output(_solve(problem, shape, is_matching=True).partners, problem, shape),)


def _as_output(array: np.ndarray, problem: Problem, shape: Shape) -> Tensor:
    tensor = unflatten(torch.from_numpy(array), shape)
    dtype = problem.settings.working_dtype if tensor.is_floating_point() else None
    return tensor.to(problem.a.device, dtype)


def _solve(problem: Problem, shape: Shape, is_matching: bool) -> "Vertices":
    """Solve the batch in parts whose matrices take bounded memory, and report the statuses."""
    batch = Batch.of(problem, shape)
    count, (n, m) = len(batch), (batch.a.shape[1], batch.b.shape[1])
    if problem.settings.kind != "dense":
        remedy = "Use solve with a small reg, which never forms it, or sliced."
        limits.check_size("The cost has", n * m, "entries", limits.LARGEST_PLAN, remedy)
    numbers = _NUMBERS_PER_BIN * count * (n + m)
    limits.check_memory(f"The plans of {count} samples", numbers, "Split the batch.")

    slices = batch.slices(n * m, is_lean=True)
    if len(slices) == 1:
        found = _solve_part(batch.gather(), is_matching)
    else:
        parts = [_solve_part(batch.select(own).gather(), is_matching) for own in slices]
        found = type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))
    if found.status.any():
        status = _as_output(found.status, problem, shape)
        no_error = torch.full_like(problem.reg, math.nan)
        report_statuses(problem, status, no_error, _causes(problem), failure=_FAILURE)
    return found


def _solve_part(problem: Problem, is_matching: bool) -> "Vertices":
    from ...kernels.numba.exact import find_vertices, may_need_start

    matrix, a, b, settings = _matrix(problem), problem.a, problem.b, problem.settings
    n, m = matrix.shape[1:]
    is_uneven = is_matching and (n != m or settings.weights != "uniform")
    # A device computes every start that may be needed, since the host would have to ask for some.
    ahead = []
    if _is_on_device(matrix) and may_need_start(n * m, is_matching):
        ahead = [t.cpu() for t in rough_potentials(matrix, a, b, is_uneven)]
    matrix, a, b = matrix.cpu(), a.cpu(), b.cpu()

    def start(samples: np.ndarray) -> Sequence[Tensor]:
        chosen = slice(None) if len(samples) == len(a) else torch.from_numpy(samples)
        if ahead:
            return [t[chosen] for t in ahead]
        own = matrix if len(matrix) == 1 else matrix[chosen]
        return rough_potentials(own, a[chosen], b[chosen], is_uneven)

    return find_vertices(matrix, a, b, settings, is_matching, start)


def _is_on_device(matrix: Tensor) -> bool:
    return not matrix.is_cpu


def _matrix(problem: Problem) -> Tensor:
    """The costs (B or 1, n, m), in float32 only where that rounds nothing."""
    if problem.settings.kind == "dense" and problem.x is not None and problem.x.is_floating_point():
        return problem.x if problem.x.itemsize >= 4 else problem.x.float()
    cost = general_form(problem)
    if isinstance(cost, Cloud):
        return _distances(cost, problem.a, problem.b)
    return cost.matrix().reshape(-1, problem.a.shape[1], problem.b.shape[1])


def _distances(cloud: Cloud, a: Tensor, b: Tensor) -> Tensor:
    """By a matrix product, if its rounding is negligible against a lower bound on the loss."""
    is_squared = cloud.metric == "sqeuclidean"
    matrix = replace(cloud, is_differentiable=False, by_product=is_squared).matrix()
    if is_squared:
        least_loss = (matrix.amin(-1) * a).sum(-1) / a.sum(-1)
        if not cloud.product_is_exact(a, b, least_loss.clamp_min(_LEAST_COST), torch.float64):
            matrix = replace(cloud, is_differentiable=False).matrix()
    return matrix.masked_fill_(~(cloud.defined_x & cloud.defined_y.mT), math.nan)
