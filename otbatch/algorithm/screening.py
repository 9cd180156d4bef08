"""The statuses of the samples that cannot be solved as given."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import is_finite
from ..core.problem import Problem, Result, Settings
from ..core.ranks import ranks_of
from ..core.status import EMPTY, FAILED, INFEASIBLE, INVALID, MASS_MISMATCH
from ..costs import Cost
from ..costs.base import Survey
from ..costs.symmetry import is_asymmetric, is_asymmetric_across
from .marginals import marginals
from .over_rows import OverRows

# A system is aimed at the tightest tol, but this much more is still rounding, and not a failure.
ROUNDING_MARGIN = 1e3


class Screening(NamedTuple):
    status: Tensor
    active_a: Tensor
    """(..., n), or (..., 1) for all alike. Which bins have a finite potential: those with an
    allowed partner that has mass, in a sample that can be solved."""
    active_b: Tensor
    spread: Tensor
    failed: Tensor | None
    """Which samples have a ``FAILED`` status. None if it is known that no sample has any status,
    and that every bin is active."""


def screen(
    cost: Cost,
    a: Tensor,
    b: Tensor,
    reg: Tensor,
    settings: Settings,
    may_read: bool,
    rejected: Tensor | None = None,
) -> Screening:
    """Every status but ``NOT_CONVERGED``, from the inputs as the user gave them.

    Args:
        rejected: Samples that are already known to be invalid.
    """
    a, b = settings.widen(a.detach()), settings.widen(b.detach())
    live_a, live_b = a > 0, b > 0
    over_rows = OverRows(settings)
    mass_a, mass_b = over_rows.total(a)[..., 0], b.sum(-1)
    survey, ranks = over_rows.survey(cost, live_a, live_b, may_read), over_rows.ranks
    least_weight = a.amin(-1).minimum(b.amin(-1))
    if may_read and rejected is None:
        is_ordinary = _is_ordinary(survey, mass_a, mass_b, reg, settings) & (least_weight >= 0)
        if ranks.all(is_ordinary.all()):
            status, active = (
                torch.zeros_like(is_ordinary, dtype=torch.int32),
                is_ordinary[..., None],
            )
            return Screening(status, active, active, survey.spread, None)

    active_a = is_finite(survey.rows) & (mass_b > 0)[..., None]
    active_b = is_finite(survey.columns) & (mass_a > 0)[..., None]
    valid = (reg > 0) & is_finite(reg + mass_a + mass_b) & (least_weight >= 0)
    valid = valid if rejected is None else valid & ~rejected
    stranded = torch.zeros_like(valid)
    rows, columns = marginals(settings)
    for weights, live, least, active, marginal in (
        (a, live_a, survey.rows, active_a, rows),
        (b, live_b, survey.columns, active_b, columns),
    ):
        if least.shape[-1] == 1:  # one entry stands for every bin
            live = weights.amax(-1, keepdim=True) > 0
        has_undefined_cost = (live & ~(least > -math.inf)).any(-1)
        valid = valid & ~has_undefined_cost
        if marginal.is_hard:
            stranded = stranded | (live & ~active).any(-1)

    valid, stranded = ranks.all(valid), ranks.any(stranded)
    status = stranded * INFEASIBLE
    if settings.balanced():
        unequal = (mass_a - mass_b).abs() > settings.mass_rtol * mass_a
        status = torch.where((mass_a == 0) | (mass_b == 0), EMPTY, status + unequal * MASS_MISMATCH)
    elif settings.partial:
        falls_short = _falls_short((a * active_a).sum(-1), (b * active_b).sum(-1))
        status = torch.where(mass_a + mass_b == 0, EMPTY, falls_short * INFEASIBLE)
    status = torch.where(valid, status, INVALID).int()
    solvable = ((status & ~MASS_MISMATCH) == 0)[..., None]
    failed = (status & FAILED) != 0
    return Screening(status, active_a & solvable, active_b & solvable, survey.spread, failed)


def _is_ordinary(
    survey: Survey, mass_a: Tensor, mass_b: Tensor, reg: Tensor, settings: Settings
) -> Tensor:
    """Whether a sample has only active bins, and no status unless a weight is negative."""
    if settings.balanced():  # this also fails for masses that are zero or not finite
        is_ordinary = (mass_a - mass_b).abs() < settings.mass_rtol * mass_a
    else:
        is_ordinary = is_finite((mass_a * mass_b).log())
    if settings.partial:
        is_ordinary = is_ordinary & ~_falls_short(mass_a, mass_b)
    if not settings.known_reg:
        is_ordinary = is_ordinary & is_finite(reg.log())
    if not survey.is_all_finite:
        is_ordinary = is_ordinary & is_finite(survey.rows.sum(-1) + survey.columns.sum(-1))
    return is_ordinary


def _falls_short(movable_a: Tensor, movable_b: Tensor) -> Tensor:
    """Whether a side cannot move the unit mass of partial transport."""
    return movable_a.minimum(movable_b) < 1 - ROUNDING_MARGIN * torch.finfo(movable_a.dtype).eps


def asymmetric_samples(problem: Problem, may_read: bool) -> Tensor | None:
    """Those whose matrix a divergence cannot use, or None if it is known that there are none."""
    if problem.settings.role != "checked cross":
        return None
    assert problem.x is not None
    if may_read and not problem.settings.group and problem.x.equal(problem.x.mT):
        return None
    ranks, dtype = ranks_of(problem.settings), problem.settings.working_dtype
    live = (ranks.gather(problem.a) > 0) | (problem.b > 0)
    if problem.settings.group:
        return is_asymmetric_across(ranks, problem.x, live, dtype)
    return is_asymmetric(problem.x, live, dtype)


def invalidated(result: Result, samples: Tensor) -> Result:
    """The result, with these samples ``INVALID``."""
    return Result(
        f=result.f.masked_fill(samples[..., None], math.nan),
        g=result.g.masked_fill(samples[..., None], math.nan),
        linear=result.linear.masked_fill(samples, math.nan),
        regularized=result.regularized.masked_fill(samples, math.nan),
        error=result.error.masked_fill(samples, math.nan),
        n_iter=result.n_iter.masked_fill(samples, 0),
        status=result.status.masked_fill(samples, INVALID),
        is_tuned=result.is_tuned,
    )
