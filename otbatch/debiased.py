"""The Sinkhorn divergence."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .algorithm.plan import usable_inputs
from .algorithm.reference.stopping import read_flag
from .algorithm.schedule import divergence_tolerance, misses, promises_accuracy
from .algorithm.screening import report_inaccurate
from .arguments import AnyCost, Options, Unbalanced
from .core.precision import TIGHTEST_TOL, divide, zero_nonfinite
from .core.problem import Problem, Result, Settings
from .core.ranks import divided_like, ranks_of
from .core.status import EMPTY, FAILED
from .costs import GroundCost
from .ops import operators, private
from .sharding import Group, eager_with_a_group, pose
from .solution import Solution
from .solver import Init, call_facts, solve_problem

_ROUNDINGS = 8  # of the results' dtype, in the sum of the three terms
# Scaling leaves b at least this mass, so that its weights do not underflow in float32.
_SMALLEST_MASS = 2.0**-40
# Sides that need a smaller tol are so close that a self term's potential is the better start.
_NEARLY_EQUAL = 1e-7


class _Terms(NamedTuple):
    cross: Solution
    self_a: Solution
    self_b: Solution


class _Difference(NamedTuple):
    value: Tensor
    """It is NaN for a sample that failed."""
    tol: Tensor
    """The error to which the terms must be solved. It is +inf if nothing is promised."""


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
    facts = functools.partial(call_facts, "divergence", init)
    ground, problem = pose(group, cost, a, b, reg, options, facts)
    problem, role = problem.widened(), "cross"
    if isinstance(cost, Tensor):
        _check_square(cost, problem.settings)
        problem, role = _with_symmetric_gradient(problem), "checked cross"
    scaled, unit = at_moderate_mass(problem)
    bins, settings = ground.bins(), problem.settings
    terms = _Terms(
        solve_problem(Problem(*scaled.tensors(), settings.in_role(role)), bins, init, unit=unit),
        solve_problem(_against_itself(ground, problem, 0), bins, None),
        solve_problem(_against_itself(ground, problem, 1), bins, None),
    )
    difference = _subtract(terms)
    if promises_accuracy(settings.stopping_tol()) and _may_fall_short(terms, difference.tol):
        difference = _subtract(_tighten_terms(terms, difference.tol))
    return (unit * difference.value).to(settings.dtype)


def _subtract(terms: _Terms) -> _Difference:
    _, _, a, b, reg, settings = terms.cross._problem
    value, own_a, own_b = (term._loss("regularized", settings.working_dtype) for term in terms)
    failed = ((terms.cross.status & FAILED) != 0) | (own_a + own_b).isnan()
    skipped = failed | ((terms.cross.status & EMPTY) != 0)
    a, b, reg = usable_inputs(a, b, reg, skipped, settings)
    value = value.where(~skipped, 0)
    own = ((own_a + own_b) / 2).where(~skipped, 0)
    mass = ranks_of(settings).sum(a.sum(-1))
    if settings.balanced():  # R(M a, M b) = M R(a, b) + reg (M^2 - M - M log M)
        own = mass * (own + reg * (mass - 1 - mass.where(mass > 0, 1).log()))
    else:
        value = value + reg / 2 * (mass - b.sum(-1)) ** 2
    difference = value - own

    # Within the solver's accuracy of zero, a negative value is zero.
    detached, scale = difference.detach(), (reg * mass).detach()
    rounding = _ROUNDINGS * torch.finfo(settings.dtype).eps
    error = sum([term.error.clamp_max(1) for term in terms])
    slack = scale * (error + rounding + settings.tol) + rounding * value.detach().abs()
    difference = difference - detached.where((detached < 0) & (detached > -slack), 0)

    least_size = (detached.abs() / scale - rounding).clamp_min(0)
    in_weights = a.requires_grad or b.requires_grad or private.has_tangents()
    tol = divergence_tolerance(least_size, in_weights)
    tol = tol.where(terms.cross.converged & ~skipped, math.inf)
    return _Difference(difference.masked_fill(failed, math.nan), tol)


def _may_fall_short(terms: _Terms, tol: Tensor) -> bool:
    """False only if it can be read that every sample is within its ``tol``."""
    settings = terms.cross._problem.settings
    falls_short = tol < max(settings.tol, TIGHTEST_TOL[settings.dtype])
    return read_flag(private.unmapped(falls_short).any()) is not False


def _tighten_terms(terms: _Terms, tol: Tensor) -> _Terms:
    """The terms, solved again for the samples whose sides are so close that they nearly cancel."""
    settings = terms.cross._problem.settings
    if settings.is_reference():  # it has gone as far as its budget allows
        is_inaccurate = misses(terms.cross._result.error, tol)
        if read_flag(is_inaccurate.any()):
            report_inaccurate(settings, is_inaccurate)
        return terms
    self_a = _tighten_term(terms.self_a, terms.self_a._result.g, tol)
    self_b = _tighten_term(terms.self_b, terms.self_b._result.g, tol)
    start = self_b._result.g.where((tol < _NEARLY_EQUAL)[..., None], terms.cross._result.g)
    return _Terms(_tighten_term(terms.cross, start, tol), self_a, self_b)


def _tighten_term(term: Solution, start: Tensor, tol: Tensor) -> Solution:
    """Samples that share a term get it at the least of their tolerances."""
    lead = tol.ndim - term.status.ndim  # `init` may give the cross term more dimensions
    shared = [dim for dim, size in enumerate((1,) * lead + term.status.shape) if size == 1]
    if shared and tol.numel():
        tol = tol.amin(shared, keepdim=True)[(0,) * lead]
    result = Result(*operators.tighten(term._problem.detached(), start, tol, *term._result))
    return Solution(term._problem, result, None, term._bins, torch.is_grad_enabled())


def _with_symmetric_gradient(problem: Problem) -> Problem:
    """The cost must stay symmetric, so its gradient is the symmetric part of the terms'."""
    cost, y, a, b, reg, settings = problem
    assert cost is not None
    if not (cost.requires_grad or private.has_tangents()):
        return problem
    ranks = ranks_of(settings)
    if cost.dtype == settings.dtype:  # the terms' gradients then cancel before they are rounded
        cost = settings.widen(cost)
    half = zero_nonfinite(cost) / 2
    symmetric = half + ranks.own(ranks.gather(half, -2)).mT
    return Problem(cost.detach() + (symmetric - symmetric.detach()), y, a, b, reg, settings)


def at_moderate_mass(problem: Problem) -> tuple[Problem, Tensor]:
    """A balanced problem in a unit of mass in which ``sum(a) < 2``, and that unit.

    ``regularized`` has a term in the square of that mass. In a loss that takes the term off again,
    its rounding would swamp the gradient. The unit is a power of two, so the weights stay exact.
    It is smaller where ``b`` would otherwise fall below ``_SMALLEST_MASS``.
    """
    problem, settings = problem.widened(), problem.settings
    if not settings.balanced() or settings.weights != "any":
        return problem, torch.ones_like(problem.reg, dtype=settings.working_dtype)
    x, y, a, b, reg, _ = problem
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
