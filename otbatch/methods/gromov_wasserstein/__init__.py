"""``gromov``: transport between two spaces that have only their own costs.

This file checks the arguments and forms the differentiable value. ``operator`` finds the plan.
"""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arguments import broadcast_batches, check_real, make_problem, on_device, with_batch_ndim
from ...core.arrays import TensorLike, from_array
from ...core.limits import MOST_GREEDY_PAIRS, check_size
from ...core.precision import zero_nonfinite
from ...core.problem import Problem
from ...core.status import FAILED, NOT_CONVERGED
from ...costs.description import Bins, Description, Given, GroundCost
from ...solver import solve
from ..first_order import once
from .descent import linear_iterations
from .objective import inner, live_pairs, pair_distortions
from .operator import gromov_plan


class GromovSolution(NamedTuple):
    """What ``gromov`` returns."""

    regularized: Tensor
    """The objective (...). It is differentiable once in the costs, ``cross``, the weights, ``reg``
    and ``alpha``."""
    plan: Tensor
    """(..., n, m), without a gradient."""
    converged: Tensor
    """Whether each sample reached a minimum."""
    status: Tensor
    """As in ``solve``."""
    n_iter: Tensor
    """The iterations that led from its start to each sample's plan."""
    distortion: Tensor = None  # type: ignore[assignment]
    """The objective (...) without the entropy. Like the plan, it has no gradient."""


def gromov(
    cost_x: TensorLike,
    cost_y: TensorLike,
    a: TensorLike | None = None,
    b: TensorLike | None = None,
    *,
    reg: float | Tensor,
    cross: TensorLike | None = None,
    alpha: float | Tensor = 0.5,
    n_iter: int = 1000,
    tol: float | None = None,
    init: TensorLike | GromovSolution | None = None,
    engine: str = "auto",
    check: str = "warn",
) -> GromovSolution:
    """Minimise ``sum (Cx_ik - Cy_jl)^2 P_ij P_kl + reg KL(P, a x b)`` over plans.

    The problem is not convex, so the minimum may be local. It is the lower of those reached from
    ``a x b`` and from a greedy matching, which finds the relabelling of a symmetric space.

    Args:
        cost_x: Costs (..., n, n), such as distances or an adjacency matrix. They may be directed.
        cost_y: The same (..., m, m) for the other space.
        a: As in ``solve``. A mask pads a batch of graphs.
        b: As in ``solve``.
        reg: As in ``solve``.
        cross: Costs (..., n, m) between the spaces. ``(1 - alpha) <P, cross>`` is then added, and
            the quadratic term is weighted by ``alpha``.
        alpha: From 0 to 1: a number, or a tensor (...) that may be learned. It has no effect
            without ``cross``.
        n_iter: The most iterations from each start. Each solves a linear problem.
        tol: The L1 change of the plan, over its mass, at which a sample may stop, if the curvature
            along that step also puts the minimum within 1e-3 or ``10 tol``. With 0, all the
            iterations run, and each linear problem gets 100 of Sinkhorn's.
        init: A plan (..., n, m) or an earlier result, to be the only start. It is scaled to the
            marginals, and gets no gradient. The result's objective is no higher than that plan's.
        engine: As in ``solve``, but there is no "reference".
        check: As in ``solve``.

    Examples:
        >>> line = torch.tensor([[0.0], [1.0], [3.0]])
        >>> distances = torch.cdist(line, line)
        >>> gromov(distances, distances.flip(0, 1), reg=0.1).plan.argmax(-1)
        tensor([2, 1, 0])
    """
    cost_x, cost_y, cross = map(from_array, (cost_x, cost_y, cross))
    a, b, reg, alpha = map(from_array, (a, b, reg, alpha))
    init = init.plan if isinstance(init, GromovSolution) else from_array(init)
    _check_matrices(cost_x, cost_y, cross, init)
    _check_options(alpha, engine, cost_x.device)
    n, m = cost_x.shape[-1], cost_y.shape[-1]
    if init is None:
        remedy = "Use fewer points, or pass init=torch.ones(n, m) to start from a x b alone."
        pairs = n * m * (n + m)
        check_size(
            "The greedy start of gromov would visit", pairs, "pairs", MOST_GREEDY_PAIRS, remedy
        )
    spaces = _Spaces(cost_x, cost_y, cost_x.new_zeros(n, m) if cross is None else cross)
    problem = make_problem(spaces, a, b, reg, n_iter, tol, None, engine, check)
    settings = problem.settings
    problem, weight, init = _align(problem, spaces.cross, alpha, init)
    weight = torch.ones_like(weight) if cross is None else once(weight)
    cross = _weighted(settings.widen(once(spaces.cross)), 1 - weight)

    plan, g, value, count, status = gromov_plan(
        _scaled(problem, weight), cross.detach(), weight[..., 0, 0].detach(), init
    )
    failed = (status & FAILED) != 0
    envelope, distortion = _at_fixed_plan(problem, cross, weight, zero_nonfinite(plan), g, failed)
    # The value is the plan's own, even if it has not converged. The gradient is the envelope's.
    regularized = once(envelope - envelope.detach()) + value
    return GromovSolution(
        regularized=regularized.masked_fill(failed, math.nan).to(settings.dtype),
        plan=plan[..., :n, :m].to(settings.dtype),
        converged=(status & (NOT_CONVERGED | FAILED)) == 0,
        status=status,
        n_iter=count,
        distortion=distortion.masked_fill(failed, math.nan).to(settings.dtype),
    )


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
        return Description("dense", _between_live(cost_x, given.a), _between_live(cost_y, given.b))


def _between_live(cost: Tensor, weights: Tensor) -> Tensor:
    """With 0 for whatever padding holds that is not a usable number."""
    is_usable = cost.detach().abs().float() < 1e15  # its square is then finite in any case
    return cost.where(is_usable | live_pairs(weights, weights), 0)


def _align(
    problem: Problem, cross: Tensor, alpha: float | Tensor, init: Tensor | None
) -> tuple[Problem, Tensor, Tensor | None]:
    """With the same number of batch dimensions. ``alpha`` is (..., 1, 1), and NaN if invalid."""
    settings, device = problem.settings, problem.reg.device
    alpha = settings.widen(on_device(alpha, device, settings.working_dtype))
    tensors = [t for t in (*problem.tensors(), cross) if t is not None]
    batch = broadcast_batches({str(k): t.shape[: problem.reg.ndim] for k, t in enumerate(tensors)})
    of_init = () if init is None else init.shape[:-2]
    ndim = len(broadcast_batches({"the problem": batch, "alpha": alpha.shape, "init": of_init}))
    if init is not None:  # a side without points has been given one empty bin
        missing = 0, cross.shape[-1] - init.shape[-1], 0, cross.shape[-2] - init.shape[-2]
        init = torch.nn.functional.pad(init.detach(), missing)[(None,) * (ndim + 2 - init.ndim)]
    alpha = alpha.where((alpha >= 0) & (alpha <= 1), math.nan)[(None,) * (ndim - alpha.ndim)]
    return with_batch_ndim(problem, ndim), alpha[..., None, None], init


def _scaled(problem: Problem, alpha: Tensor) -> Problem:
    """Detached, and with the weight of the quadratic term built into the costs."""
    x, y, a, b, reg, settings = problem.detached()
    assert x is not None and y is not None
    root = alpha.detach().sqrt()
    return Problem(root * x, root * y, a, b, reg, settings)


def _weighted(cross: Tensor, weight: Tensor) -> Tensor:
    """+inf forbids a pair at any weight."""
    return (zero_nonfinite(weight) * zero_nonfinite(cross)).where(cross.isfinite(), cross.detach())


def _at_fixed_plan(
    problem: Problem, cross: Tensor, alpha: Tensor, plan: Tensor, g: Tensor, failed: Tensor
) -> tuple[Tensor, Tensor]:
    """A function whose gradients are those of the minimum, and the ``distortion``.

    By the envelope theorem the plan may be held fixed. The gradients in the weights are the
    potentials of the linear problem that it solves, whose value counts the quadratic term twice.
    """
    settings = problem.settings
    x, y, a, b, reg = (settings.widen(once(t)) for t in problem.tensors() if t is not None)
    x, y = (cost.masked_fill(failed[..., None, None], 0) for cost in (x, y))
    alpha = zero_nonfinite(alpha)
    halves = alpha * pair_distortions(x, y, plan)
    with torch.no_grad():  # the operator's cost lacked this term of each column
        squares = y.square()
        g = g + ((alpha * plan.sum(-2, keepdim=True)) @ (squares + squares.mT))[..., 0, :]
    linear = solve(
        (2 * halves + cross).masked_fill(failed[..., None, None], math.nan),
        a,
        b,
        reg=reg,
        tol=settings.tol,
        n_iter=linear_iterations(settings),
        init=(torch.zeros_like(plan[..., 0]), g),
        engine=settings.engine,
        check="ignore",
    )
    envelope = linear.regularized.masked_fill(failed, 0) - inner(plan, halves)
    return envelope, inner(plan, halves.clamp_min(0) + zero_nonfinite(cross)).detach()


def _check_matrices(cost_x: Any, cost_y: Any, cross: Any, init: Any) -> None:
    matrices = {"cost_x": cost_x, "cost_y": cost_y, "cross": cross, "init": init}
    for name, matrix in matrices.items():
        is_between = name in ("cross", "init")
        if is_between and matrix is None:
            continue
        if not isinstance(matrix, Tensor):
            remedy = (
                "a plan, or a result of gromov" if name == "init" else "a tensor of real numbers"
            )
            raise TypeError(f"{name} is a {type(matrix).__name__}. Pass {remedy}.")
        check_real(name, matrix)
        if matrix.device != cost_x.device:
            raise ValueError(f"{name} is on {matrix.device}. Move it to {cost_x.device}.")
        if is_between:
            wanted, described = cost_x.shape[-1:] + cost_y.shape[-1:], "n, m"
        else:
            wanted, described = matrix.shape[-1:] * 2, "n, n"
        if matrix.ndim < 2 or matrix.shape[-2:] != wanted:
            raise ValueError(f"{name} has shape {tuple(matrix.shape)}. Pass (..., {described}).")


def _check_options(alpha: Any, engine: Any, device: torch.device) -> None:
    if isinstance(alpha, Tensor):
        check_real("alpha", alpha)
        is_cpu_scalar = alpha.ndim == 0 and alpha.device.type == "cpu"
        if alpha.device != device and not is_cpu_scalar:
            raise ValueError(f"alpha is on {alpha.device}. Move it to {device}.")
    elif isinstance(alpha, bool) or not (
        isinstance(alpha, (float, numbers.Real)) and 0 <= float(alpha) <= 1
    ):
        raise ValueError(f"alpha is {alpha!r}. Pass a number from 0 to 1, or a tensor.")
    if engine == "reference":
        raise ValueError("engine is 'reference', which gromov does not have. Pass engine='torch'.")
