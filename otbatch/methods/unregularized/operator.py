"""The operators behind ``exact`` and ``assign``: form the costs, and hand them to the kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ...algorithm.screening import report_statuses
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

_LEAST_DEVICE_PAIRS = 2**14  # a smaller sample seldom needs a start
# The share of the mass by which weights of a dtype may be off. Narrower ones count as float32.
_ROUNDING = {torch.float32: 2.0**-22, torch.float64: 2.0**-46}
_LEAST_COST = 1e-100  # in place of 0, as a divisor

_CAUSES = {
    Status.INVALID: (
        "INVALID: a sample has a NaN or -inf cost, a non-finite point or weight, or a negative "
        "weight. Its loss is NaN, and no row has a partner. Correct the input, or mask those points."
    ),
    Status.INFEASIBLE: (
        "INFEASIBLE: the infinite costs of a sample leave no plan, or no matching of the whole "
        "smaller side. Its loss is NaN, and no row has a partner. Give those pairs a finite cost."
    ),
    Status.EMPTY: "EMPTY: one side of a sample has no mass. Its loss and gradient are 0.",
    Status.MASS_MISMATCH: (
        "MASS_MISMATCH: a and b have different masses, so b was rescaled to the mass of a. "
        "Normalise both."
    ),
    Status.NOT_CONVERGED: (
        "NOT_CONVERGED: the duality gap does not certify a sample's plan, because float64 cannot "
        "resolve its costs. Its loss is NaN, and no row has a partner. Narrow the costs' range."
    ),
}


def _allocate_vertex(problem: Problem, shape: Shape) -> Outputs:
    n, m, like = problem.a.shape[-1], problem.b.shape[-1], problem.settings.widen(problem.reg)
    edges = (like.new_empty((*shape, n + m), dtype=torch.int64) for _ in range(2))
    floats = (like.new_empty((*shape, *own)) for own in ((n + m,), (), (n,), (m,), (m,)))
    return *edges, *floats, like.new_empty(shape, dtype=torch.int32)


@operator(") -> (" + ", ".join(8 * ["Tensor"]) + ")", _allocate_vertex)
def optimal_vertex(problem: Problem, shape: Shape) -> Outputs:
    """The fields of the kernel's ``Vertices``, up to ``status``."""
    parts = _solve(problem, shape, is_matching=False)
    *fields, status = (_joined(own, problem, shape) for own in zip(*(p[:-1] for p in parts)))
    report_statuses(problem, status, status, _CAUSES)
    return *fields, status


def _allocate_matching(problem: Problem, shape: Shape) -> Outputs:
    return (problem.a.new_empty((*shape, problem.a.shape[-1]), dtype=torch.int64),)


@operator(") -> Tensor", _allocate_matching)
def optimal_matching(problem: Problem, shape: Shape) -> Outputs:
    """Each row's column, or -1."""
    parts = _solve(problem, shape, is_matching=True)
    if any(part.status.any() for part in parts):
        status = _joined([part.status for part in parts], problem, shape)
        report_statuses(problem, status, status, _CAUSES)
    return (_joined([part.partners for part in parts], problem, shape),)


def _joined(arrays: Sequence[np.ndarray], problem: Problem, shape: Shape) -> Tensor:
    whole = torch.from_numpy(np.concatenate(arrays))
    whole = problem.settings.widen(whole) if whole.is_floating_point() else whole
    return unflatten(whole.to(problem.a.device), shape)


def _solve(problem: Problem, shape: Shape, is_matching: bool) -> list["Vertices"]:
    """In parts of the batch, so that the matrices of clouds take bounded memory."""
    batch = Batch.of(problem, shape)
    if problem.settings.kind != "dense":
        remedy = "Use solve with a small reg, which never forms it, or sliced."
        limits.check_size("The cost has", batch.pairs, "entries", limits.LARGEST_PLAN, remedy)
    bins = len(batch) * (batch.a.shape[1] + batch.b.shape[1])
    limits.check_memory(f"The plans of {len(batch)} samples", 5 * bins, "Split the batch.")
    parts = batch.slices(batch.pairs, is_lean=True)
    batches = [batch] if len(parts) == 1 else map(batch.select, parts)
    return [_solve_part(part.gather(), is_matching) for part in batches]


def _solve_part(problem: Problem, is_matching: bool) -> "Vertices":
    from ...kernels.numba.exact import Problems, find_vertices
    from ...kernels.numba.launch import as_array

    a, b, settings = problem.a, problem.b, problem.settings
    matrix = _matrix(problem)
    n, m = matrix.shape[1:]
    is_uneven = is_matching and (n != m or settings.weights != "uniform")
    ahead = None
    if _starts_on_device(matrix):  # for all samples, since the host would have to ask for some
        ahead = [t.cpu() for t in rough_potentials(matrix, a, b, is_uneven)]
    matrix, a, b = matrix.cpu(), a.cpu(), b.cpu()

    def start(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chosen = slice(None) if len(samples) == len(a) else torch.from_numpy(samples)
        if ahead:
            f, g = (t[chosen] for t in ahead)
        else:
            own = matrix if len(matrix) == 1 else matrix[chosen]
            f, g = rough_potentials(own, a[chosen], b[chosen], is_uneven)
        return as_array(f, np.float64), as_array(g, np.float64)

    is_double = a.dtype == b.dtype == torch.float64
    rounding = _ROUNDING[torch.float64 if is_double else torch.float32]
    problems = Problems(
        costs=as_array(matrix, None),
        cost_index=np.arange(len(a)) % len(matrix),
        a=as_array(a, np.float64),
        b=as_array(b, np.float64),
        is_matching=is_matching,
        mass_rtol=settings.mass_rtol,
        rounding=rounding if settings.weights == "any" and not is_matching else 0.0,
    )
    return find_vertices(problems, start)


def _starts_on_device(matrix: Tensor) -> bool:
    return not matrix.is_cpu and matrix[0].numel() >= _LEAST_DEVICE_PAIRS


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
