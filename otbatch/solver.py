"""``solve``: check, route, solve and wrap. The losses' small steps bypass it; see ``direct``."""

import functools

import torch
from torch import Tensor

from . import sharding
from .algorithm import reference
from .arguments import AnyCost, Options, Unbalanced, ground_cost, make_problem
from .core.arrays import TensorLike, from_array
from .core.problem import Problem, Result
from .costs.description import Bins
from .ops import onnx, operators
from .partial import Masses, at_unit_mass, check_partial
from .sharding import Group, ProcessGroup
from .solution import Solution
from .warm_start import Init, shared_by_ranks, with_start


def solve(
    cost: AnyCost,
    a: TensorLike | None = None,
    b: TensorLike | None = None,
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

    The leading dimensions of the cost, ``a``, ``b`` and a tensor ``reg`` broadcast. A NumPy array
    may stand for any tensor, here and in the other calls. The results are tensors.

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
    cost, a, b, reg, partial = map(from_array, (cost, a, b, reg, partial))
    options = Options(n_iter, tol, unbalanced, engine, check, unroll)
    if sharding.is_divided(group):
        return sharding.eagerly(_solve_across, group, cost, a, b, reg, options, init, partial)

    cost = ground_cost(cost)
    problem = make_problem(cost, a, b, reg, *options)
    inputs = *cost.tensors().values(), a, b, reg, partial
    if partial is None:
        return solve_problem(problem, cost.bins(), init, inputs)
    check_partial(partial, unbalanced, is_divided=False)
    problem, masses, unit = at_unit_mass(problem, partial)
    return solve_problem(problem, cost.bins(), init, inputs, unit, masses)


def solve_problem(
    problem: Problem,
    bins: Bins,
    init: Init,
    inputs: tuple[object, ...] = (),
    unit: Tensor | None = None,
    masses: Masses | None = None,
) -> Solution:
    """Solve a checked problem, and wrap the result.

    Args:
        inputs: The user's tensors, to watch for changes.
        unit: As in ``find_result``.
        masses: Those of partial transport.
    """
    problem, start = with_start(problem, bins, init)
    result = find_result(problem, start, unit)
    return Solution(problem, result, start, bins, inputs, masses)


def find_result(problem: Problem, start: Tensor | None, unit: Tensor | None = None) -> Result:
    """The potentials, the losses and the statuses, which are reported.

    The operator chooses the route (``routing.route``), and solves along it.

    Args:
        unit: What the user's weights were divided by, so that a report can quote their masses.
    """
    if unit is not None and unit.ndim < problem.reg.ndim:
        unit = unit[(None,) * (problem.reg.ndim - unit.ndim)]
    if problem.settings.is_reference():
        if problem.settings.may_read() and torch.jit.is_tracing():  # it would record the reads
            onnx.refuse_export()
        return reference.solve(problem, start, unit)
    return Result(*operators.solve(problem, start, unit))


def _solve_across(
    group: ProcessGroup,
    cost: AnyCost,
    a: Tensor | None,
    b: Tensor | None,
    reg: float | Tensor,
    options: Options,
    init: Init,
    partial: float | Tensor | None,
) -> Solution:
    """``solve`` for this rank's rows."""
    if partial is not None:
        sharding.together(group, check_partial, partial, options.unbalanced, True)
    shared = functools.partial(shared_by_ranks, "solve", init)
    cost, problem = sharding.make_shard(group, cost, a, b, reg, options, shared)
    solution = solve_problem(problem, cost.bins(), init, (*cost.tensors().values(), a, b, reg))
    _ = solution.regularized  # backward's order follows that of the first reads, on every rank
    return solution
