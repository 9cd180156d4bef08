"""Gromov-Wasserstein, as a loop around the linear solver.

Each round linearises the objective at the plan, and solves that problem from the last potentials.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm.batch import Batch
from ..algorithm.quadratic import independent_plan
from ..core.precision import TIGHTEST_TOL, divide
from ..core.problem import Optimum, Problem, Result, Settings
from ..core.status import FAILED, NOT_CONVERGED
from . import forward

_SWEEPS = 1000  # of each linear solve
_INNER_TOL = 0.1  # of tol, so that the solver's error does not pass for a change of the plan
# Whole steps are POT's, and find its minimum. On some graphs they cycle, so later ones are cut.
_WHOLE_STEPS = 50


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


def solve(structures: Structures, settings: Settings) -> Alternated:
    """A sample leaves the batch when it has converged, if values may be read."""
    plan = independent_plan(structures.a, structures.b)
    count = len(plan)
    result = Alternated(
        plan=plan.clone(),
        g=torch.zeros_like(structures.b),
        error=plan.new_zeros(count),
        n_iter=plan.new_zeros(count, dtype=torch.int32),
        status=plan.new_zeros(count, dtype=torch.int32),
    )
    samples, g = torch.arange(count, device=plan.device), None
    for rounds in range(1, settings.n_iter + 1):
        solved, proposal = _linear_step(structures, plan, g, settings)
        step, g = proposal - plan, solved.g
        error = divide(step.abs().sum((-2, -1)), structures.a.sum(-1))
        has_failed = (solved.status & FAILED) != 0
        is_done = (error <= settings.tol) | has_failed

        is_last = rounds == settings.n_iter
        if is_last or (settings.tol > 0 and is_done.any()):
            status = solved.status | (~is_done).int() * NOT_CONVERGED
            reached = Alternated(proposal, g, error, torch.full_like(status, rounds), status)
            for field, update in zip(result, reached, strict=True):
                field[samples] = update
            if is_last or is_done.all():
                break
            left = (~is_done).nonzero()[:, 0]
            structures = Structures(*(tensor[left] for tensor in structures))
            samples, g, plan, proposal, step = (t[left] for t in (samples, g, plan, proposal, step))
        if rounds > _WHOLE_STEPS:
            proposal = plan.lerp(proposal, _step_length(structures, plan, proposal, step))
        plan = proposal
    return result


def _linear_step(
    structures: Structures, plan: Tensor, g: Tensor | None, settings: Settings
) -> tuple[Result, Tensor]:
    """Terms that are constant along a row or a column move no plan, and are left out."""
    cost_x, cost_y, cross, a, b, reg = structures
    dtype = settings.working_dtype
    cost = torch.baddbmm(cross, cost_x @ plan, cost_y, alpha=-4)
    tol = max(_INNER_TOL * settings.trial_tol(), TIGHTEST_TOL[dtype]) if settings.may_read() else 0
    inner = settings._replace(dtype=dtype, n_iter=_SWEEPS if tol else settings.n_iter, tol=tol)
    batch: Batch = forward.make_batch(Problem(cost, None, a, b, reg, inner), (len(plan),))
    solved, proposal = forward.solve(batch, g), torch.empty_like(plan)
    forward.evaluate(batch, "plan", Optimum(solved.f, solved.g, solved.is_tuned), None, proposal)
    return solved, proposal


def _step_length(structures: Structures, plan: Tensor, proposal: Tensor, step: Tensor) -> Tensor:
    """One that lowers the objective, and is the best near a minimum. It is 1 where that is concave.

    At the length t the objective has fallen by at least ``t gain - t^2 curvature``.
    """
    curvature = -2 * (structures.cost_x @ step @ structures.cost_y * step).sum((-2, -1))
    least = math.sqrt(torch.finfo(plan.dtype).tiny)
    log_ratios = (-step / proposal.clamp_min(least)).clamp_min(-1).log1p()
    divergence = (plan * log_ratios).where(plan > least, 0).add_(step).sum((-2, -1))
    gain = structures.reg * divergence.clamp_min(0)
    return (gain / (gain + curvature)).where(curvature > 0, 1).nan_to_num(1.0)[:, None, None]
