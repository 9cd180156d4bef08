"""``gromov``: transport between two spaces that have only their own distances."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithm.quadratic import between_live, distortions
from ..arguments import check_real, make_problem
from ..core.precision import zero_nonfinite
from ..core.problem import Problem
from ..core.status import FAILED, NOT_CONVERGED
from ..costs.description import Bins, Description, Given, GroundCost
from ..ops.first_order import once
from ..ops.gromov import alternate
from ..routing.alternation import FIXED_SWEEPS
from ..solver import solve


class GromovSolution(NamedTuple):
    regularized: Tensor
    """The objective (...), which is differentiable once."""
    plan: Tensor
    """(..., n, m), without a gradient."""
    converged: Tensor
    status: Tensor
    n_iter: Tensor
    """The rounds that each sample took."""


class _Spaces(GroundCost):
    """The three matrices, for ``make_problem`` to check and align. Two travel as x and y."""

    def __init__(self, cost_x: Tensor, cost_y: Tensor, cross: Tensor) -> None:
        self._tensors = {"cost_x": cost_x, "cost_y": cost_y, "cross": cross}

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def bins(self) -> Bins:
        n, m = self._tensors["cross"].shape[-2:]
        return (n,), (m,)

    def padded(self, tensors: list[Tensor], rows: int, columns: int) -> list[Tensor]:
        extra = (rows, rows), (columns, columns), (columns, rows)
        pad = torch.nn.functional.pad
        return [pad(t, (0, wide, 0, high)) for t, (wide, high) in zip(tensors, extra, strict=True)]

    def describe(self, given: Given) -> Description:
        floats = (t if t.is_floating_point() else t.to(given.dtype) for t in given.tensors)
        cost_x, cost_y, self.cross = floats
        return Description("dense", between_live(cost_x, given.a), between_live(cost_y, given.b))


def gromov(
    cost_x: Tensor,
    cost_y: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    reg: float | Tensor,
    cross: Tensor | None = None,
    alpha: float = 0.5,
    n_iter: int = 1000,
    tol: float | None = None,
    engine: str = "auto",
    check: str = "warn",
) -> GromovSolution:
    """A local minimum of ``sum (Cx_ik - Cy_jl)^2 P_ij P_kl + reg KL(P, a x b)``, from ``a x b``.

    Args:
        cost_x: Symmetric costs (..., n, n), such as distances or a graph's adjacency matrix.
        cost_y: The same (..., m, m) for the other space.
        a, b, reg, engine, check: As in ``solve``. A mask pads a batch of graphs.
        cross: Costs (..., n, m) between the spaces. ``(1 - alpha) <P, cross>`` is then added, and
            the quadratic term is weighted by ``alpha``.
        n_iter: The most rounds that a sample gets. Each solves a linear problem.
        tol: The L1 change of the plan, over its mass, at which a sample stops.

    >>> line = torch.tensor([[0.0], [1.0], [3.0]])
    >>> distances = torch.cdist(line, line)
    >>> gromov(distances, distances.flip(0, 1), reg=0.1).plan.argmax(-1)
    tensor([2, 1, 0])
    """
    _check(cost_x, cost_y, cross, alpha, engine)
    n, m = cost_x.shape[-1], cost_y.shape[-1]
    if cross is None:
        cross, alpha = cost_x.new_zeros(n, m), 1.0
    spaces = _Spaces(cost_x, cost_y, cross)
    problem = make_problem(spaces, a, b, reg, n_iter, tol, None, engine, check)
    settings = problem.settings
    cross = _weighted(settings.widen(once(spaces.cross)), 1 - alpha)

    plan, g, rounds, status = alternate(problem.detached(), cross.detach(), float(alpha))
    failed = (status & FAILED) != 0
    value = _objective(problem, cross, float(alpha), zero_nonfinite(plan), g, failed)
    return GromovSolution(
        regularized=once(value).masked_fill(failed, math.nan).to(settings.dtype),
        plan=plan[..., :n, :m].to(settings.dtype),
        converged=(status & (NOT_CONVERGED | FAILED)) == 0,
        status=status,
        n_iter=rounds,
    )


def _weighted(cross: Tensor, weight: float) -> Tensor:
    """+inf forbids a pair at any weight."""
    return (weight * zero_nonfinite(cross)).where(cross.isfinite(), cross.detach())


def _objective(
    problem: Problem, cross: Tensor, alpha: float, plan: Tensor, g: Tensor, failed: Tensor
) -> Tensor:
    """By the envelope theorem, from the linear problem that the plan solves.

    That problem's value counts the quadratic term twice. Its slopes are those of the objective.
    """
    settings = problem.settings
    x, y, a, b, reg = (settings.widen(once(t)) for t in problem.tensors() if t is not None)
    x, y = (cost.masked_fill(failed[..., None, None], 0) for cost in (x, y))
    halves = alpha * distortions(x, y, plan)
    with torch.no_grad():  # the loop's cost lacked this term of each column
        g = g + 2 * alpha * (plan.sum(-2, keepdim=True) @ y.square())[..., 0, :]
    linear = solve(
        (2 * halves + cross).masked_fill(failed[..., None, None], math.nan),
        a,
        b,
        reg=reg,
        tol=settings.tol,
        n_iter=1000 if settings.tol else FIXED_SWEEPS,
        init=(torch.zeros_like(plan[..., 0]), g),
        engine=settings.engine,
        check="ignore",
    )
    return linear.regularized.masked_fill(failed, 0) - (plan * halves).sum((-2, -1))


def _check(cost_x: Any, cost_y: Any, cross: Any, alpha: Any, engine: Any) -> None:
    for name, matrix in (("cost_x", cost_x), ("cost_y", cost_y), ("cross", cross)):
        if name == "cross" and matrix is None:
            continue
        if not isinstance(matrix, Tensor):
            raise TypeError(f"{name} is a {type(matrix).__name__}. Pass a tensor.")
        check_real(name, matrix)
        if matrix.device != cost_x.device:
            raise ValueError(f"{name} is on {matrix.device}. Move it to {cost_x.device}.")
        if name == "cross":
            wanted, described = cost_x.shape[-1:] + cost_y.shape[-1:], "n, m"
        else:
            wanted, described = matrix.shape[-1:] * 2, "n, n"
        if matrix.ndim < 2 or matrix.shape[-2:] != wanted:
            raise ValueError(f"{name} has shape {tuple(matrix.shape)}. Pass (..., {described}).")
    if isinstance(alpha, bool) or not (
        isinstance(alpha, (float, numbers.Real)) and 0 <= float(alpha) <= 1
    ):
        raise ValueError(f"alpha is {alpha!r}. Pass a number from 0 to 1.")
    if engine == "reference":
        raise ValueError("engine is 'reference', which gromov does not have. Pass engine='torch'.")
