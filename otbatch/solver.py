"""The general calls."""

import functools
import math

import torch
from torch import Tensor

from .algorithm import reference
from .algorithm.plan import usable_inputs
from .arguments import (
    AnyCost,
    Options,
    Unbalanced,
    broadcast_batches,
    with_batch_ndim,
)
from .core.precision import divide, zero_nonfinite
from .core.problem import Problem, Result, Settings
from .core.ranks import divided_like, ranks_of
from .core.status import EMPTY, FAILED
from .costs import GroundCost
from .costs.description import Bins
from .ops import operators
from .partial import Masses, at_unit_mass, check_partial
from .sharding import Facts, Group, checked_group, eager_with_a_group, fingerprint, pose, together
from .solution import Solution

_ROUNDINGS = 8  # in the three terms of a divergence
# Scaling leaves b at least this mass, so that its weights do not underflow in float32.
_SMALLEST_MASS = 2.0**-40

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
        n_iter: The most sweeps that a sample gets.
        tol: The marginal error at which a sample may stop: by default 1e-4 in float32 and 1e-9 in
            float64. 0 runs the whole budget.
        unbalanced: ``rho`` or ``(rho_a, rho_b)``: replace the constraints by the penalties
            ``rho_a KL(P 1, a) + rho_b KL(P' 1, b)``. ``inf`` keeps a constraint.
        init: A ``Solution`` or a pair ``(f, g)`` to start from.
        engine: "auto", "torch", "numba", "triton" or "reference".
        check: How a sample's ``Status`` is reported: "warn", "raise" or "ignore".
        unroll: Run exactly ``n_iter`` textbook sweeps, and differentiate those. ``tol`` then only
            decides ``converged``, and there is no report of ``NOT_CONVERGED``.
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
    cost, problem = pose(group, cost, a, b, reg, options, functools.partial(_facts, "solve", init))
    problem, masses = (problem, None) if partial is None else at_unit_mass(problem, partial)
    inputs = *cost.tensors().values(), a, b, reg, partial
    unit = None if masses is None else masses.moved
    solution = solve_problem(problem, cost.bins(), init, inputs, masses, unit)
    if problem.settings.group:  # backward's order follows that of the first reads, on every rank
        _ = solution.regularized
    return solution


@eager_with_a_group
def divergence(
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
    group: Group = None,
) -> Tensor:
    """The Sinkhorn divergence ``R(a, b) - R(a, a) / 2 - R(b, b) / 2``, with R ``regularized``.

    Unlike ``linear`` and ``regularized`` it is smallest, at 0, where ``a = b``. When unbalanced it
    also has the term ``reg / 2 (sum a - sum b)^2``. The arguments are those of ``solve``. A dense
    cost must be symmetric, and ``init`` starts ``R(a, b)``.

    >>> from otbatch import PointCloud
    >>> x = torch.tensor([[0.0], [1.0]])
    >>> divergence(PointCloud(x, 2 * x), reg=0.5)
    tensor(0.5227)
    """
    options = Options(n_iter, tol, unbalanced, engine, check, unroll)
    ground, problem = pose(
        group, cost, a, b, reg, options, functools.partial(_facts, "divergence", init)
    )
    bins, settings = ground.bins(), problem.settings
    if isinstance(cost, Tensor):
        _check_square(cost, settings)
    role = "cross" if isinstance(cost, Tensor) else "alone"
    if settings.weights == "any":  # the others have no gradient, and a mass of 1
        problem = problem.widened()
    scaled, unit = at_moderate_mass(problem)
    cross = solve_problem(Problem(*scaled.tensors(), settings.in_role(role)), bins, init, unit=unit)
    self_a = solve_problem(_against_itself(ground, problem, 0), bins, None)
    self_b = solve_problem(_against_itself(ground, problem, 1), bins, None)
    terms = cross, self_a, self_b
    value, own_a, own_b = (term._loss("regularized", settings.working_dtype) for term in terms)

    failed = ((cross.status & FAILED) != 0) | (own_a + own_b).isnan()
    skipped = failed | ((cross.status & EMPTY) != 0)
    a, b, reg = usable_inputs(scaled.a, scaled.b, scaled.reg, skipped, settings)
    value = value.where(~skipped, 0)
    own = ((own_a + own_b) / 2).where(~skipped, 0)
    mass = ranks_of(settings).sum(a.sum(-1))
    if settings.balanced():  # R(M a, M b) = M R(a, b) + reg (M^2 - M - M log M)
        own = mass * (own + reg * (mass - 1 - mass.where(mass > 0, 1).log()))
    else:
        value = value + reg / 2 * (mass - b.sum(-1)) ** 2

    # Within the solver's accuracy of zero, a negative value is zero.
    difference = value - own
    rounding = _ROUNDINGS * torch.finfo(settings.dtype).eps
    error = sum([term.error.clamp_max(1) for term in terms])
    slack = reg * mass * (error + rounding + settings.tol) + rounding * value.abs()
    difference = difference - difference.detach().where((difference < 0) & (difference > -slack), 0)
    return (unit * difference).masked_fill(failed, math.nan).to(settings.dtype)


def at_moderate_mass(problem: Problem) -> tuple[Problem, Tensor]:
    """A balanced problem in a unit of mass in which ``sum(a) < 2``, and that unit.

    ``regularized`` has a term in the square of that mass. In a loss that takes the term off again,
    its rounding would swamp the gradient. The unit is a power of two, so the weights stay exact.
    It is smaller where ``b`` would otherwise fall below ``_SMALLEST_MASS``.
    """
    settings = problem.settings
    if not settings.balanced() or settings.weights != "any":
        return problem, torch.ones_like(problem.reg, dtype=settings.working_dtype)
    x, y, a, b, reg, _ = problem.widened()
    mass_a, mass_b = ranks_of(settings).sum(a.detach().sum(-1)), b.detach().sum(-1)
    mass = zero_nonfinite(mass_a.minimum(mass_b / _SMALLEST_MASS))
    unit = mass.clamp_min(1).log2().floor().exp2()
    return Problem(x, y, a / unit[..., None], b / unit[..., None], reg, settings), unit


def _check_square(cost: Tensor, settings: Settings) -> None:
    *batch, rows, columns = cost.shape
    rows = sum(settings.shards) if settings.group else rows
    if rows != columns:
        raise ValueError(
            f"cost has shape {(*batch, rows, columns)}, but a divergence compares each side with "
            "itself too. Pass a square, symmetric cost, or a PointCloud."
        )


def _facts(call: str, init: Init, cost: GroundCost, problem: Problem) -> Facts:
    """What the ranks of a group must agree on, besides the problem."""
    facts: Facts = {"the call": call, "init": None}
    if init is not None:
        f, g = _start(problem, cost.bins(), init)
        facts["init"] = tuple(f.shape[:-1]), tuple(g.shape), fingerprint(g)
    return facts


def _against_itself(cost: GroundCost, problem: Problem, side: int) -> Problem:
    """A self term. Its mass does not depend on the other side, so all pairs can share it."""
    settings = problem.settings
    if settings.group and side == 1:  # the ranks divide the columns' work too
        shards = divided_like(settings.shards, problem.b.shape[-1])
        settings = settings._replace(shards=shards)
    ranks = ranks_of(settings)
    weights = ranks.gather(settings.widen(problem.a)) if side == 0 else settings.widen(problem.b)
    x, y = cost.against_itself(problem, side, weights, ranks)
    if settings.balanced():  # weights with no finite mass become zeros, which pass no gradient
        weights = weights.where(weights.sum(-1, keepdim=True).isfinite(), 0)
        weights = divide(weights, weights.sum(-1, keepdim=True))
    return Problem(x, y, ranks.own(weights), weights, problem.reg, settings.in_role("self"))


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
