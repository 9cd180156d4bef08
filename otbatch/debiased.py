"""The Sinkhorn divergence."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import sharding
from .algorithm.plan import usable_inputs
from .algorithm.reference.stopping import read_flag
from .algorithm.reports import report_inaccurate
from .algorithm.schedule import (
    divergence_tolerance,
    misses,
    promises_accuracy,
)
from .arguments import AnyCost, Options, Unbalanced, ground_cost, make_problem
from .core.arrays import TensorLike, from_array
from .core.precision import TIGHTEST_TOL, zero_nonfinite
from .core.problem import Problem, Result, Settings
from .core.ranks import divided_like, ranks_of
from .core.status import EMPTY, FAILED, NOT_CONVERGED
from .costs import GroundCost, Matrix
from .last_status import SolvedLoss, solve_loss
from .ops import operators, private
from .ops.autograd import differentiable_loss
from .sharding import Group, ProcessGroup
from .solver import find_result
from .warm_start import Init, shared_by_ranks, with_start

SMALLEST_MASS = 2.0**-40
"""Scaling keeps the mass of ``b`` within this factor of 1, so that float32 holds its weights."""

_ROUNDINGS = 8  # of the results' dtype, in the sum of the three terms
# Sides that need a smaller tol are so close that a self term's potential is the better start.
_NEARLY_EQUAL = 1e-7


class _SolvedTerm(NamedTuple):
    problem: Problem
    result: Result
    start: Tensor | None = None
    """As in ``Optimum``."""

    def loss(self) -> Tensor:
        dtype = self.problem.settings.working_dtype
        return differentiable_loss("regularized", self.problem, self.result, self.start, dtype)


class _Terms(NamedTuple):
    """If the problem is balanced, they are at unit mass."""

    cross: _SolvedTerm
    self_a: _SolvedTerm
    self_b: _SolvedTerm


class _Difference(NamedTuple):
    value: Tensor
    """It is NaN for a sample that failed."""
    tol: Tensor
    """The error to which the terms must be solved. It is +inf if nothing is promised."""


def divergence(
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
    group: Group = None,
) -> Tensor:
    """The Sinkhorn divergence ``R(a, b) - R(a, a) / 2 - R(b, b) / 2``, with R ``regularized``.

    Unlike ``linear`` and ``regularized`` it is smallest, at 0, where ``a = b``. That holds when
    ``exp(-C / reg)`` is a positive definite kernel, as it is for every named metric and for grids,
    except for squared distances along a periodic axis. An arbitrary matrix gives no such promise.

    The arguments are those of ``solve``, and the result is a tensor (...). A dense cost must be
    symmetric, and gets a symmetric gradient. ``init`` starts ``R(a, b)``. With ``unbalanced``, the
    divergence also has the term ``reg / 2 (sum a - sum b)^2``.

    Examples:
        >>> from otbatch import PointCloud
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> divergence(PointCloud(x, 2 * x), reg=0.5)
        tensor(0.5227)
    """
    options = Options(n_iter, tol, unbalanced, engine, check, unroll)
    return solve_divergence(cost, a, b, reg, options, init, group).value


def solve_divergence(
    cost: AnyCost,
    a: TensorLike | None,
    b: TensorLike | None,
    reg: float | Tensor,
    options: Options,
    init: Init = None,
    group: Group = None,
) -> SolvedLoss:
    """``divergence``, with the statuses of its terms."""
    cost, a, b, reg = map(from_array, (cost, a, b, reg))
    if sharding.is_divided(group):
        return sharding.eagerly(_divergence_across, group, cost, a, b, reg, options, init)

    def general(cost: AnyCost, a: Tensor | None, b: Tensor | None) -> SolvedLoss:
        cost = ground_cost(cost)
        return _divergence(cost, make_problem(cost, a, b, reg, *options), init)

    if init is not None:
        return general(cost, a, b)
    return solve_loss("divergence", cost, a, b, reg, options, general)


def _divergence_across(
    group: ProcessGroup,
    cost: AnyCost,
    a: Tensor | None,
    b: Tensor | None,
    reg: float | Tensor,
    options: Options,
    init: Init,
) -> SolvedLoss:
    """``divergence`` for this rank's rows."""
    shared = functools.partial(shared_by_ranks, "divergence", init)
    return _divergence(*sharding.make_shard(group, cost, a, b, reg, options, shared), init)


def _divergence(cost: GroundCost, problem: Problem, init: Init) -> SolvedLoss:
    problem, role, settings = problem.widened(), "cross", problem.settings
    if isinstance(cost, Matrix):
        _check_square(cost.entries, settings)
        problem, role = _with_symmetric_gradient(problem), "checked cross"
    x, y, a, b, reg, _ = problem

    # A balanced divergence is in proportion to the mass. At unit mass, its terms cancel least.
    mass, own_a, own_b = None, a, b
    if settings.balanced():
        mass, a, own_a = _at_unit_mass(a, ranks_of(settings).sum(a.sum(-1, keepdim=True)))
        mass_b, _, own_b = _at_unit_mass(b, b.sum(-1, keepdim=True))
        # The cross term keeps the ratio of the masses, so that a mismatch is still reported.
        b = b / mass.clamp(mass_b * SMALLEST_MASS, mass_b / SMALLEST_MASS).detach()
        mass = mass.squeeze(-1)

    cross, start = with_start(Problem(x, y, a, b, reg, settings.in_role(role)), cost.bins(), init)
    terms = _Terms(
        _SolvedTerm(cross, find_result(cross, start, mass), start if settings.unroll else None),
        _self_term(cost, problem, own_a, side=0),
        _self_term(cost, problem, own_b, side=1),
    )
    value, tol = _combine(terms, mass)
    shortfalls = []
    if promises_accuracy(settings.stopping_tol()):
        falls_short = tol < max(settings.tol, TIGHTEST_TOL[settings.dtype])
        may_fall_short = read_flag(private.unmapped(falls_short).any()) is not False
        if may_fall_short and settings.is_reference():  # it has gone as far as its budget allows
            shortfalls.append(_report_shortfall(terms.cross, tol))
        elif may_fall_short:
            terms = _tighten_terms(terms, tol)
            value, _ = _combine(terms, mass)
    statuses = tuple([term.result.status for term in terms] + shortfalls)
    return SolvedLoss(value.to(dtype=settings.dtype), statuses)


def _at_unit_mass(weights: Tensor, mass: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mass, the weights over it, and those again for a self term.

    A mass that is not positive and finite counts as 1, and its self term is empty.
    """
    is_usable = mass.detach().log().abs() < math.inf
    mass = mass.where(is_usable, 1.0)
    shares = weights / mass
    return mass, shares, shares.where(is_usable, 0.0)


def _self_term(cost: GroundCost, problem: Problem, weights: Tensor, side: int) -> _SolvedTerm:
    """It does not depend on the other side, so all the pairs with this side share it."""
    settings = problem.settings
    if settings.group and side == 1:  # the ranks divide the columns' work too
        settings = settings._replace(shards=divided_like(settings.shards, weights.shape[-1]))
    ranks = ranks_of(settings)
    weights = ranks.gather(weights) if side == 0 else weights
    x, y = cost.against_itself(problem, side, weights, ranks)
    own = Problem(x, y, ranks.own(weights), weights, problem.reg, settings.in_role("self"))
    return _SolvedTerm(own, find_result(own, None))


def _combine(terms: _Terms, mass: Tensor | None) -> _Difference:
    """The divergence from its terms. ``mass`` is None if the problem is unbalanced."""
    (_, _, a, b, reg, settings), status = terms.cross.problem, terms.cross.result.status
    cross, both_own = terms.cross.loss(), terms.self_a.loss() + terms.self_b.loss()
    difference = cross.sub(both_own, alpha=0.5)
    failed = ((status & FAILED) != 0) | both_own.isnan()
    skipped = failed | ((status & EMPTY) != 0)
    a, b, reg = usable_inputs(a, b, reg, skipped, settings)
    mass_a = ranks_of(settings).sum(a.sum(-1))
    of_masses = 0 if mass is not None else reg / 2 * (mass_a - b.sum(-1)) ** 2
    difference = (difference + of_masses).where(~skipped, 0)

    # Within the solver's accuracy of zero, a negative value is zero.
    detached, scale = difference.detach(), (reg * mass_a).detach()
    rounding = _ROUNDINGS * torch.finfo(settings.dtype).eps
    error = sum([term.result.error.clamp_max(1) for term in terms])
    slack = scale * (error + rounding + settings.tol)
    slack = slack + rounding * (cross + of_masses).detach().abs()
    difference = difference - detached.where((detached < 0) & (detached > -slack), 0)

    least_size = (detached.abs() / scale - rounding).clamp_min(0)
    in_weights = a.requires_grad or b.requires_grad or private.has_tangents()
    tol = divergence_tolerance(least_size, in_weights)
    tol = tol.where(((status & NOT_CONVERGED) == 0) & ~skipped, math.inf)
    value = difference if mass is None else mass * difference
    return _Difference(value.masked_fill(failed, math.nan), tol)


def _report_shortfall(cross: _SolvedTerm, tol: Tensor) -> Tensor:
    """``NOT_CONVERGED`` for the samples that miss ``tol``, which are reported if they can be."""
    is_inaccurate = misses(cross.result.error, tol)
    if read_flag(is_inaccurate.any()):
        report_inaccurate(cross.problem.settings, is_inaccurate)
    return is_inaccurate.int() * NOT_CONVERGED


def _tighten_terms(terms: _Terms, tol: Tensor) -> _Terms:
    """The terms, solved again for the samples whose sides are so close that they nearly cancel."""
    self_a = _tighten_term(terms.self_a, terms.self_a.result.g, tol)
    self_b = _tighten_term(terms.self_b, terms.self_b.result.g, tol)
    start = self_b.result.g.where((tol < _NEARLY_EQUAL)[..., None], terms.cross.result.g)
    return _Terms(_tighten_term(terms.cross, start, tol), self_a, self_b)


def _tighten_term(term: _SolvedTerm, start: Tensor, tol: Tensor) -> _SolvedTerm:
    """Samples that share a term get it at the least of their tolerances."""
    shape = term.result.status.shape
    lead = tol.ndim - len(shape)  # `init` may give the cross term more dimensions
    shared = [dim for dim, size in enumerate((1,) * lead + shape) if size == 1]
    if shared and tol.numel():
        tol = tol.amin(shared, keepdim=True)[(0,) * lead]
    return _SolvedTerm(
        term.problem, Result(*operators.tighten(term.problem, start, tol, *term.result))
    )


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


def _check_square(cost: Tensor, settings: Settings) -> None:
    *batch, rows, columns = cost.shape
    rows = sum(settings.shards) if settings.group else rows
    if rows != columns:
        raise ValueError(
            f"cost has shape {(*batch, rows, columns)}, but a divergence compares each side with "
            "itself too. Pass a square, symmetric cost, or a PointCloud."
        )
