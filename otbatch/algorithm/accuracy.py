"""The duality gap, which says whether a plan with a small error also has accurate losses.

Potentials are in units of ``reg`` here, and per-sample numbers are (..., 1).
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, positive
from ..core.problem import Settings
from .marginals import Marginal
from .over_rows import OverRows


class PlanMarginals(NamedTuple):
    """The weights, potentials and sums of a plan whose row sums are exact."""

    a: Tensor
    b: Tensor
    minus_f: Tensor
    g: Tensor
    rows: Tensor
    """Its row sums."""
    columns: Tensor
    """The column sums that it would have if it were optimal."""
    marginal_a: Marginal
    """In units of ``reg``."""
    marginal_b: Marginal
    over_rows: OverRows

    @staticmethod
    def of(
        a: Tensor,
        b: Tensor,
        minus_f: Tensor,
        g: Tensor,
        sides: Iterable[Marginal],
        settings: Settings,
    ) -> "PlanMarginals":
        """``sides`` are the two marginals, in units of ``reg``."""
        marginal_a, marginal_b = sides
        rows = marginal_a.sums(a, -minus_f) if marginal_a.is_penalised else a
        columns = marginal_b.sums(b, g)
        return PlanMarginals(
            a, b, minus_f, g, rows, columns, marginal_a, marginal_b, OverRows(settings)
        )


class DualityGap(NamedTuple):
    absolute: Tensor
    """The plan's objective less the dual objective."""
    relative: Tensor
    """An estimate of the losses' errors, over their size plus ``reg``."""


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def measure_gap(plan: PlanMarginals, log_ratio: Tensor) -> DualityGap:
    """The duality gap, given ``log_ratio = log(column sums / plan.columns)``.

    The columns' error moves the losses by ``<surplus, g>``, to first order. Under a hard
    constraint that is the gap. Under a penalty the gap is ``rho KL(column sums, plan.columns)``.
    """
    log_ratio = log_ratio.clamp_max(LIMITS[log_ratio.dtype].depth)
    moved = positive(_total(plan.columns))
    transport_a = -plan.over_rows.dot(plan.rows, plan.minus_f)
    transport_b = _total(plan.columns * plan.g)
    surplus = log_ratio.exp().sub_(1) * plan.columns
    first_order = _total(surplus * (plan.g - transport_b / moved))
    linear_error = first_order.abs() / ((transport_a + transport_b).abs() + moved)
    if not plan.marginal_b.is_penalised:
        return DualityGap(first_order, linear_error)

    divergence = _total(plan.columns * (log_ratio * log_ratio.exp() - log_ratio.expm1()))
    penalty = divergence / plan.marginal_b.softness
    dual_a = plan.over_rows.ranks.sum(plan.marginal_a.dual(plan.a, -plan.minus_f))
    dual_b = plan.marginal_b.dual(plan.b, plan.g)
    return DualityGap(penalty, linear_error.maximum(penalty / ((dual_a + dual_b).abs() + moved)))


def is_resolved(plan: PlanMarginals) -> Tensor:
    """Whether every bin that moves mass has a potential small enough to define the plan."""
    limit = LIMITS[plan.g.dtype].resolvable
    potentials = torch.cat([plan.minus_f * plan.rows.sign(), plan.g * plan.columns.sign()], -1)
    return plan.over_rows.largest(potentials.abs_()) <= limit
