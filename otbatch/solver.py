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

    A plan ``P`` has the row sums ``a`` and the column sums ``b``, and
    ``KL(p, q) = sum(p log(p / q) - p + q)``. The leading dimensions of all the tensors broadcast.

    Args:
        cost: A tensor (..., n, m), a ``PointCloud`` or a ``Grid``. +inf forbids a pair. So does a
            large cost such as 1e9, if a plan within ``tol`` can avoid it, usually in about as many
            iterations, or a few times as many if the allowed pairs leave little choice. Otherwise
            it is paid, which takes a few hundred.
        a: Weights (..., n). None is uniform. A boolean tensor is a mask: a mass of 1 spread over
            its true entries, and padding elsewhere, whose costs may hold anything. Integers are
            refused. A weight of 0 gets its one-sided derivative, or 0 if its costs are NaN or all
            infinite.
        b: Weights (..., m), likewise. In a balanced problem they are rescaled to the mass of ``a``.
        reg: The regularisation, in the cost's units: a positive number, or a tensor (...).
        n_iter: The most iterations that a sample gets. However few, the last is at ``reg`` and
            makes the row sums exact. From 500 on, Newton's method finishes slow samples, and its
            steps count as iterations. A large problem at a small ``reg`` starts from coarser ones,
            each with as many again. So has the backward pass, which warns of ``NOT_CONVERGED`` if
            they do not suffice.
        tol: A sample stops when the L1 error of its marginals, over the mass, is within this, and
            its estimated duality gap is within ``2 max(tol, 1e-4)`` of its loss plus ``reg``. The
            default is 1e-4 in float32 and 1e-9 in float64. A value below the rounding, 2e-6 in
            float32, means as tight as possible, and 0 runs all of ``n_iter``. Potentials above
            about ``1e6 reg`` may round so coarsely that it rises, to 1e-4 at the most.
        unbalanced: ``rho`` or ``(rho_a, rho_b)``: replace the constraints by the penalties
            ``rho_a KL(P 1, a) + rho_b KL(P' 1, b)``. ``inf`` keeps a constraint. A side without
            mass gives ``P = 0`` and ``regularized = rho_a sum(a) + rho_b sum(b)``, and its infinite
            gradient is given as 0. With ``rho`` between ``100 reg`` and 1000 times the costs'
            range, the gradient is sensitive to small flows, so a sample goes on to an error of as
            little as 1e-6.
        init: A ``Solution`` or a pair ``(f, g)`` to start from. A poor one is dropped for a cold
            start.
        engine: "auto", "torch", "numba" (extra ``cpu``), "triton" (extra ``gpu``) or "reference".
            Numba and Triton leave what they do not cover to torch. "torch" runs on any device what
            a GPU runs, so on a CPU "auto" is faster, even without Numba.
        check: How a sample's ``Status`` is reported: "warn", "raise" or "ignore".
        unroll: Run exactly ``n_iter`` textbook iterations, columns and then rows, and differentiate
            those. The numbers are those of ``engine="reference", tol=0``, and ``tol`` only decides
            ``converged``. The gradient at a weight of 0 can then be huge and of either sign. One
            that overflows is given as 0, except by the reference engine and in higher derivatives.
        partial: Move only this much mass, a number or a tensor (...), and at most each weight.
            ``b`` is not rescaled. More than a side can move is ``INFEASIBLE``. A mass of 0, or a
            sample that is all padding, is ``EMPTY``, with no gradient in the mass. Where a bin is
            just full, the loss has a kink. It excludes ``unbalanced`` and ``group``, and with
            ``unroll`` runs on the reference engine.
        group: A ``torch.distributed`` process group. Each rank then passes its own rows of one
            problem, and the same columns.

    Examples:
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
