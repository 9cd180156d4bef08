"""Gromov-Wasserstein, as a loop around the linear solver.

Each round linearises the objective at the plan, and solves that problem from the last potentials.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm.quadratic import independent_plan
from ..core.precision import TIGHTEST_TOL, divide, zero_nonfinite
from ..core.problem import Optimum, Problem, Result, Settings
from ..core.status import FAILED, NOT_CONVERGED
from . import forward

_SWEEPS = 1000  # of each linear solve
FIXED_SWEEPS = 100  # the same without a tol, when all of them are spent
# Whole steps are POT's, and find its minimum. On adjacency matrices they cycle, so later ones are
# shorter. A whole one then only measures the error, once in a period.
_WHOLE_STEPS, _PERIOD = 50, 5
_SHORTEST = 1e-7
# Shares of tol for the linear solves, so that their error does not pass for a change of the plan.
# Where steps must be short, a whole one magnifies it.
_INNER_TOL, _SHORT_STEP_TOL = 0.25, 1e-5
_ROUNDINGS = 4  # times the tightest tol, which is itself not always reached


class Structures(NamedTuple):
    """A flat batch in the working dtype. The objective is the quadratic one plus ``<P, cross>``."""

    cost_x: Tensor
    cost_y: Tensor
    cross: Tensor
    a: Tensor
    b: Tensor
    reg: Tensor


class Alternated(NamedTuple):
    plan: Tensor
    g: Tensor
    """The potential of the last linear problem, for its cost without the constant terms."""
    error: Tensor
    """The L1 change of the plan in a whole step, over the mass."""
    n_iter: Tensor
    status: Tensor


class _State(NamedTuple):
    """Of the samples that are still running."""

    samples: Tensor
    cost: Tensor
    """That of which ``plan`` is the solution."""
    plan: Tensor
    length: Tensor
    """(B, 1, 1). How far the next round moves the cost towards the objective's gradient."""


def solve(structures: Structures, settings: Settings) -> Alternated:
    """A sample leaves the batch when it has converged, if there is a ``tol``."""
    plan = independent_plan(structures.a, structures.b)
    count, g = len(plan), None
    result = Alternated(
        plan=torch.empty_like(plan),
        g=torch.empty_like(structures.b),
        error=plan.new_empty(count),
        n_iter=plan.new_empty(count, dtype=torch.int32),
        status=plan.new_empty(count, dtype=torch.int32),
    )
    state = _State(torch.arange(count, device=plan.device), plan, plan, plan.new_ones(count, 1, 1))
    for rounds in range(1, settings.n_iter + 1):
        is_whole, is_last = rounds <= _WHOLE_STEPS, rounds == settings.n_iter
        gradient = _gradient(structures, state.plan)
        if is_whole or is_last or rounds % _PERIOD == 0:
            solved, plan = _linear_plan(structures, gradient, g, _INNER_TOL, settings)
            error = divide((plan - state.plan).abs_().sum((-2, -1)), structures.a.sum(-1))
            is_done = (error <= settings.tol) | ((solved.status & FAILED) != 0)
            g = solved.g if is_whole else g
            if is_whole:
                state = _State(state.samples, gradient, plan, state.length)
            if is_last or (settings.tol > 0 and is_done.any()):
                status = solved.status | (~is_done).int() * NOT_CONVERGED
                n_iter = torch.full_like(status, rounds)
                reached = Alternated(state.plan, solved.g, error, n_iter, status)
                for field, update in zip(result, reached, strict=True):
                    field[state.samples] = update
                if is_last or is_done.all():
                    break
                left = (~is_done).nonzero()[:, 0]
                structures = Structures(*(tensor[left] for tensor in structures))
                state = _State(*(tensor[left] for tensor in state))
                g, gradient = None if g is None else g[left], gradient[left]
        if not is_whole:
            state, g = _short_step(structures, state, gradient, g, settings)
    return result


def _gradient(structures: Structures, plan: Tensor) -> Tensor:
    """Less the terms that are constant along a row or a column, which move no plan."""
    return torch.baddbmm(structures.cross, structures.cost_x @ plan, structures.cost_y, alpha=-4)


def _linear_plan(
    structures: Structures, cost: Tensor, g: Tensor | None, share_of_tol: float, settings: Settings
) -> tuple[Result, Tensor]:
    dtype = settings.working_dtype
    tol = max(share_of_tol * settings.tol, _ROUNDINGS * TIGHTEST_TOL[dtype]) if settings.tol else 0
    sweeps = _SWEEPS if tol else FIXED_SWEEPS
    inner = settings._replace(dtype=dtype, n_iter=sweeps, tol=tol)
    problem = Problem(cost, None, structures.a, structures.b, structures.reg, inner)
    batch = forward.make_batch(problem, (len(cost),))
    solved, plan = forward.solve(batch, g), torch.empty_like(cost)
    forward.evaluate(batch, "plan", Optimum(solved.f, solved.g, solved.is_tuned), None, plan)
    return solved, plan


def _short_step(
    structures: Structures, state: _State, gradient: Tensor, g: Tensor | None, settings: Settings
) -> tuple[_State, Tensor]:
    """Move the cost part of the way, and choose the next length as Barzilai and Borwein do.

    That is the length which would have been best along this step, given the curvatures of the
    entropy and of the quadratic term. It is 1 where the latter is concave.
    """
    change = state.length * zero_nonfinite(gradient - state.cost)
    cost = state.cost + change
    is_short = bool(settings.tol > 0 and (state.length < 1).any())
    share_of_tol = _SHORT_STEP_TOL if is_short else _INNER_TOL
    solved, plan = _linear_plan(structures, cost, g, share_of_tol, settings)
    step = plan - state.plan
    of_entropy = -(change * step).sum((-2, -1), keepdim=True)
    of_quadratic = -4 * (structures.cost_x @ step @ structures.cost_y * step).sum((-2, -1), True)
    best = (of_entropy / (of_entropy + of_quadratic)).clamp_min(_SHORTEST)
    length = best.where((of_quadratic > 0) & (of_entropy > 0), 1)
    return _State(state.samples, cost, plan, length), solved.g
