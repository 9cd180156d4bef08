"""The custom operator that finds the plan: one opaque call to ``vmap`` and the compiler."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...algorithm.batch import flatten
from ...algorithm.causes import UNEQUAL_MASSES, Cause, bad_reg, bad_weights, perhaps_no_plan
from ...algorithm.reports import report_statuses
from ...core.limits import MATRICES_PER_PLAN, check_memory
from ...core.precision import LIMITS, zero_nonfinite
from ...core.problem import Problem
from ...core.status import FAILED, Status
from ...ops.operators import unflatten
from ...ops.registry import Outputs, Shape, operator
from .descent import Pace, descend, lower
from .greedy import greedy_plan
from .objective import Objective, constant_term, inner, live_pairs

# From a x b the descent follows POT's entropic solvers, so that it ends in the same minimum. From
# `init` it does so for as long as they go downhill. From the greedy plan it has no path to keep.
_FROM_INDEPENDENT = Pace(whole_steps=50, settled=5e-4)
_FROM_INIT = Pace(whole_steps=0, settled=5e-4)
_FROM_GREEDY = Pace(whole_steps=0, settled=3e-2)

# Exact steps keep any symmetry that the start shares with a space, and then end on a saddle point.
# So `cross` gets noise, of this share of tol times reg. Much more would lead away from POT's path.
_NOISE = 0.1


def _causes(problem: Problem, cross: Tensor, alpha: Tensor, init: Tensor | None) -> Iterator[Cause]:
    cost_x, cost_y, a, b, reg, _ = problem
    assert cost_x is not None and cost_y is not None
    yield bad_reg(reg)
    yield from bad_weights(problem)
    what = "A sample's alpha is not between 0 and 1."
    yield Cause(Status.INVALID, what, "To learn it, pass a sigmoid.", alpha.isnan)
    yield Cause(
        Status.INVALID,
        "A sample has an entry in cost_x or cost_y that is NaN, infinite or too large to square.",
        "Pass finite costs; for nodes that no path joins, a large one.",
        lambda: ~_can_be_squared(cost_x, cost_y),
    )
    yield Cause(
        Status.INVALID,
        "A sample's init has a negative, NaN or infinite entry.",
        "Pass a plan, or None.",
        lambda: None if init is None else ~_is_plan(init.where(live_pairs(a, b), 0)),
    )
    what = "A sample has a NaN or -inf in cross."
    yield Cause(Status.INVALID, what, "Pass finite costs, or +inf to forbid a pair.")
    what = "A sample has a point with mass whose costs in cross are all infinite."
    yield Cause(Status.INFEASIBLE, what, "Give that point the weight 0.")
    what = "One space of a sample has no mass, so its loss and gradient are 0."
    yield Cause(Status.EMPTY, what, "Leave that sample out.")
    yield UNEQUAL_MASSES
    yield perhaps_no_plan(cross, problem.settings)
    what = "A sample did not reach a minimum within n_iter iterations, so its loss is approximate."
    yield Cause(Status.NOT_CONVERGED, what, "Raise n_iter.")


def _can_be_squared(cost_x: Tensor, cost_y: Tensor) -> Tensor:
    largest = cost_x.abs().amax((-2, -1)).maximum(cost_y.abs().amax((-2, -1)))
    return largest < LIMITS[largest.dtype].coordinate


def _is_plan(matrix: Tensor) -> Tensor:
    return (matrix.isfinite() & (matrix >= 0)).all((-2, -1))


def _allocate(problem: Problem, shape: Shape, *_: object) -> Outputs:
    n, m, like = problem.a.shape[-1], problem.b.shape[-1], problem.settings.widen(problem.reg)
    counts = (like.new_empty(shape, dtype=torch.int32) for _ in range(2))
    floats = (like.new_empty((*shape, *own)) for own in ((n, m), (m,), ()))
    return *floats, *counts


@operator(
    "Tensor cross, Tensor alpha, Tensor? init) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate,
)
def gromov_plan(
    problem: Problem, shape: Shape, cross: Tensor, alpha: Tensor, init: Tensor | None
) -> Outputs:
    """The plan, ``g``, the objective, ``n_iter`` and the status.

    The costs arrive weighted by ``alpha``, which is NaN if invalid and serves only the report.
    ``g`` is the potential for ``Objective.gradient``, which lacks the squares of the costs.
    """
    settings, may_read = problem.settings, problem.settings.may_read()
    assert problem.x is not None and problem.y is not None
    samples, n, m = math.prod(shape), problem.a.shape[-1], problem.b.shape[-1]
    check_memory(
        f"gromov, on {samples} pairs of spaces with {n} and {m} points,",
        MATRICES_PER_PLAN * samples * max(n, m) ** 2,
        "Split the batch, or use fewer points.",
    )
    causes = _causes(problem, cross, alpha, init)
    inputs = problem.x, problem.y, cross, problem.a, problem.b, problem.reg
    x, y, cross, a, b, reg = (flatten(settings.widen(t), shape) for t in inputs)

    is_valid = _can_be_squared(x, y)
    if init is not None:
        init = flatten(settings.widen(init), shape).where(live_pairs(a, b), 0)
        is_valid &= _is_plan(init)
    # The linear solver then reports INVALID. It does not check a reg that was given as a number,
    # nor the costs of a sample without mass, so both become NaN.
    reg, cross = reg.where(is_valid, math.nan), cross.where(is_valid[:, None, None], math.nan)
    noise = _NOISE * settings.trial_tol() * zero_nonfinite(reg)[:, None, None] * _irregular(a, b)
    objective = Objective.of(x, y, cross + noise, a, b, reg, may_read)

    if init is None:
        independent = a[:, :, None] * b[:, None, :]
        greedy = greedy_plan(x, y, cross, a, b, may_read)
        first = descend(objective, independent, _FROM_INDEPENDENT, settings)
        second = descend(objective, greedy, _FROM_GREEDY, settings)
        found = lower(objective, first, second, settings)
    else:
        found = descend(objective, init, _FROM_INIT, settings)

    value = found.value - inner(found.plan, noise) + constant_term(x, y, a, b)
    plan = found.plan.masked_fill(((found.status & FAILED) != 0)[:, None, None], math.nan)
    flat = plan, found.g, value, found.error, found.n_iter, found.status
    plan, g, value, error, n_iter, status = (unflatten(t.contiguous(), shape) for t in flat)
    report_statuses(problem, status, error, causes)
    return plan, g, value, n_iter, status


def _irregular(a: Tensor, b: Tensor) -> Tensor:
    """A fixed matrix that shares no symmetry with the spaces, and does not depend on padding."""
    i = (a > 0).cumsum(-1).to(a.dtype)[:, :, None]
    j = (b > 0).cumsum(-1).to(b.dtype)[:, None, :]
    return (i * j * (i + 2**0.5 * j)).sin()
