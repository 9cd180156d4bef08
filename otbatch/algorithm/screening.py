"""Find the samples that cannot be solved as given, before solving any."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import widen
from ..core.problem import Problem, Settings
from ..core.status import EMPTY, INFEASIBLE, INVALID, MASS_MISMATCH
from ..costs import Cost
from ..costs.dense import is_asymmetric


class Screening(NamedTuple):
    status: Tensor
    active_a: Tensor
    """(..., n), or (..., 1) for all alike. Which bins have a finite potential: those with an
    allowed partner that has mass, in a sample that can be solved."""
    active_b: Tensor
    spread: Tensor


def screen(
    cost: Cost, a: Tensor, b: Tensor, reg: Tensor, settings: Settings, may_read: bool
) -> Screening:
    """Every status but ``NOT_CONVERGED``, from the inputs as the user gave them."""
    a, b = widen(a.detach()), widen(b.detach())
    live_a, live_b = a > 0, b > 0
    mass_a, mass_b = a.sum(-1), b.sum(-1)
    rows, columns, spread = cost.survey(live_a, live_b, may_read)
    active_a = rows.isfinite() & (mass_b > 0)[..., None]
    active_b = columns.isfinite() & (mass_a > 0)[..., None]

    valid = (reg > 0) & (reg + mass_a + mass_b).isfinite()
    stranded = torch.zeros_like(valid)
    for weights, live, least, active, rho in (
        (a, live_a, rows, active_a, settings.rho_a),
        (b, live_b, columns, active_b, settings.rho_b),
    ):
        if least.shape[-1] == 1:
            live = weights.amax(-1, keepdim=True) > 0
        valid = valid & (weights.amin(-1) >= 0) & (live <= (least > -math.inf)).all(-1)
        if rho == math.inf:
            stranded = stranded | (live > active).any(-1)

    status = stranded * INFEASIBLE
    if settings.balanced():
        unequal = (mass_a - mass_b).abs() > settings.mass_rtol * mass_a
        status = torch.where((mass_a == 0) | (mass_b == 0), EMPTY, status + unequal * MASS_MISMATCH)
    status = torch.where(valid, status, INVALID).int()
    solvable = ((status & ~MASS_MISMATCH) == 0)[..., None]
    return Screening(status, active_a & solvable, active_b & solvable, spread)


def require_symmetry(problem: Problem) -> Problem:
    """Make a sample invalid, through its ``reg``, if a divergence cannot use its dense cost."""
    if problem.settings.role != "cross" or problem.x is None or problem.y is not None:
        return problem
    asymmetric = is_asymmetric(problem.x, (problem.a > 0) | (problem.b > 0))
    reg = torch.where(asymmetric, math.nan, problem.reg)
    return Problem(problem.x, None, problem.a, problem.b, reg, problem.settings)
