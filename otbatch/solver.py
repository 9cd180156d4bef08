"""The general call."""

import functools

import torch
from torch import Tensor

from .algorithm import reference
from .arguments import (
    AnyCost,
    Options,
    Unbalanced,
    broadcast_batches,
    with_batch_ndim,
)
from .core.problem import Problem, Result
from .costs import GroundCost
from .costs.description import Bins
from .ops import operators
from .partial import Masses, at_unit_mass, check_partial
from .sharding import Facts, Group, checked_group, eager_with_a_group, fingerprint, pose, together
from .solution import Solution

Init = Solution | tuple[Tensor, Tensor] | None


@eager_with_a_group
def solve(
    cost: AnyCost,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    reg: float | Tensor,
    n_iter: int = 1000,
    tol: float | None = None,
    unbalanced: Unbalanced = None,
    init: Init = None,
    engine: str = "auto",
    check: str = "warn",
    unroll: bool = False,
    partial: float | Tensor | None = None,
    group: Group = None,
) -> Solution:
    """Solve entropic optimal transport: minimise ``<P, C> + reg KL(P, a x b)`` over plans.

    The leading dimensions of the cost, ``a``, ``b`` and a tensor ``reg`` broadcast.

    Args:
        cost: A tensor (..., n, m), a ``PointCloud`` or a ``Grid``. +inf forbids a pair.
        a: Weights (..., n). None is uniform; a boolean tensor is a mask, false on padding.
        b: Weights (..., m). In a balanced problem they are rescaled to the mass of ``a``.
        reg: The regularisation, in the cost's units.
        n_iter: The most iterations that a sample gets.
        tol: The marginal error at which a sample may stop: by default 1e-4 in float32 and 1e-9 in
            float64. 0 runs the whole budget.
        unbalanced: ``rho`` or ``(rho_a, rho_b)``: replace the constraints by the penalties
            ``rho_a KL(P 1, a) + rho_b KL(P' 1, b)``. ``inf`` keeps a constraint.
        init: A ``Solution`` or a pair ``(f, g)`` to start from.
        engine: "auto", "torch", "numba", "triton" or "reference".
        check: How a sample's ``Status`` is reported: "warn", "raise" or "ignore".
        unroll: Run exactly ``n_iter`` textbook iterations, and differentiate those. ``tol`` then
            only decides ``converged``, and there is no report of ``NOT_CONVERGED``.
        partial: Move only this much mass, a number or a tensor (...), and at most each weight.
        group: A ``torch.distributed`` process group. Each rank then passes its own rows of one
            problem, and the same columns.

    >>> cost = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    >>> solve(cost, reg=0.5).linear
    tensor(0.1192)
    """
    options = Options(n_iter, tol, unbalanced, engine, check, unroll)
    if partial is not None:
        together(group, check_partial, partial, unbalanced, checked_group(group))
    cost, problem = pose(
        group, cost, a, b, reg, options, functools.partial(call_facts, "solve", init)
    )
    problem, masses = (problem, None) if partial is None else at_unit_mass(problem, partial)
    inputs = *cost.tensors().values(), a, b, reg, partial
    unit = None if masses is None else masses.moved
    solution = solve_problem(problem, cost.bins(), init, inputs, masses, unit)
    if problem.settings.group:  # backward's order follows that of the first reads, on every rank
        _ = solution.regularized
    return solution


def call_facts(call: str, init: Init, cost: GroundCost, problem: Problem) -> Facts:
    """What the ranks of a group must agree on, besides the problem."""
    facts: Facts = {"the call": call, "init": None}
    if init is not None:
        f, g = _start(problem, cost.bins(), init)
        facts["init"] = tuple(f.shape[:-1]), tuple(g.shape), fingerprint(g)
    return facts


def solve_problem(
    problem: Problem,
    bins: Bins,
    init: Init,
    inputs: tuple[object, ...] = (),
    masses: Masses | None = None,
    unit: Tensor | None = None,
) -> Solution:
    """Solve a checked problem.

    Args:
        inputs: The user's tensors, to watch for changes.
        unit: What the user's weights were divided by, so that a report can quote their masses.
    """
    settings, start = problem.settings, None
    if init is not None:
        f, g = _start(problem, bins, init)
        start = f if settings.is_reference() or settings.unroll else g
        problem = with_batch_ndim(problem, start.ndim - 1)
        start = start[(None,) * (problem.a.ndim - start.ndim)]
    if unit is not None:
        unit = unit.detach()[(None,) * (problem.reg.ndim - unit.ndim)]
    if settings.is_reference():
        result = reference.solve(problem, start, unit)
    else:
        result = Result(*operators.solve(problem.detached(), start, unit))
    kept = start if settings.unroll else None
    return Solution(problem, result, kept, bins, torch.is_grad_enabled(), inputs, masses)


def _start(problem: Problem, bins: Bins, init: Init) -> list[Tensor]:
    """Checked, flat and detached potentials."""
    if isinstance(init, Solution):
        pair, arrived = [init._result.f, init._result.g], list(init._bins)
    elif isinstance(init, (tuple, list)) and [isinstance(t, Tensor) for t in init] == [True, True]:
        arrived = [tuple(t.shape[-len(own) :]) for t, own in zip(init, bins, strict=True)]
        pair = [t.flatten(-min(len(own), t.ndim)) for t, own in zip(init, bins, strict=True)]
    else:
        raise TypeError(f"init is a {type(init).__name__}. Pass a Solution or two tensors (f, g).")
    if arrived != list(bins) or pair[1].device != problem.a.device:
        raise ValueError(
            f"init has potentials on {arrived[0]} and {arrived[1]} bins, on {pair[1].device}. Pass "
            f"those of a problem with {bins[0]} and {bins[1]} bins, on {problem.a.device}."
        )
    shapes = [t.shape[: problem.reg.ndim] for t in problem.tensors() if t is not None]
    batch = broadcast_batches({str(k): shape for k, shape in enumerate(shapes)})
    broadcast_batches(
        {"the problem": batch, "init f": pair[0].shape[:-1], "init g": pair[1].shape[:-1]}
    )
    pad, widen = torch.nn.functional.pad, problem.settings.widen
    return [widen(t.detach() if t.shape[-1] else pad(t.detach(), (0, 1))) for t in pair]
