"""Find the *loose* samples: those that are within ``tol``, but whose potentials may be far off.

Near a permutation, or between blocks, little mass links the parts of a plan. A marginal error of
``tol`` then leaves their potentials free to shift against each other. That hardly changes the
losses or the plan, but it does change the *sensitive* outputs: ``f``, ``g``, ``log_plan`` and the
gradients in the weights. ``schedule.allowance`` says what each tolerates, and ``routing.sensitive``
what is done about a loose sample.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, TIGHTEST_TOL
from ..core.problem import Settings
from ..costs import Cost
from .batch import Batch
from .derivatives import Needs, Rule
from .outputs import complete
from .over_rows import OverRows, dot
from .partial_rule import rule_at
from .schedule import (
    NEGLIGIBLE_MASS,
    NOISE,
    SYSTEM_SHARE,
    allowance,
    linear_gradient_scale,
    promises_accuracy,
)

# Of g / reg, or of its mean deviation if that is below 1. It is below every allowance for a system
# of up to a thousand columns, which is more than are ever factorised at once.
_NEGLIGIBLE_BOUND = 1e-7


class Check(NamedTuple):
    """For each sample. One that is not within ``tol`` promises nothing, so it is not loose."""

    is_loose: Tensor
    system_tol: Tensor
    """The relative residual that its adjoint system may keep, if it is not loose."""


def may_be_loose(settings: Settings) -> bool:
    """Whether samples are checked. A self term has ``f = g``, so its blocks cannot shift."""
    return promises_accuracy(settings.stopping_tol()) and not settings.symmetric()


def is_sensitive(settings: Settings, output: str, needs: Needs) -> bool:
    """Whether these gradients of an output follow the potentials themselves."""
    return may_be_loose(settings) and (needs.a or needs.b or output in ("potentials", "log_plan"))


def check_batch(batch: Batch, f: Tensor, g: Tensor, output: str, has_rounded_f: bool) -> Check:
    """``check`` for every chunk."""
    is_loose = torch.zeros_like(g[:, 0], dtype=torch.bool)
    system_tol = torch.full_like(g[:, 0], math.inf)
    for own, chunk in batch.chunks(stored=batch.is_lean, factorises=batch.is_lean):
        potentials = complete(chunk, f[own], g[own]) if has_rounded_f else (f[own], g[own])
        rule = rule_at(chunk, *potentials, Needs())
        if (checked := check(rule, chunk.cost, output, batch.is_lean)) is not None:
            is_loose[own], system_tol[own] = checked
    return Check(is_loose, system_tol)


def check(rule: Rule, cost: Cost, output: str, factorises: bool) -> Check | None:
    """Judge a chunk's potentials by what this output tolerates. Their row sums must be exact.

    Newton's step, which solves the adjoint system for the marginal error, would measure the error
    of ``g``. This solves it for the error's absolute value instead, which bounds the step for all
    marginal errors of the present size; see ``System.bound_solutions``. So it also finds a plan
    whose blocks are in balance only by chance. The adjoint system magnifies its own residual by
    the same factor, so the bound also gives the residual that it may keep.

    Args:
        factorises: Whether to factorise the system, as the lean route does. The gradient then
            uses the same matrix.

    Returns:
        None if the system is factorised, and all the potentials are far better than any output
        needs. Newton's steps usually leave them so.
    """
    settings, system, b = rule.settings, rule.system, rule.columns.weights
    distances = system.centre(rule.columns.potential / rule.reg).abs_()
    deviation = dot(system.shares, distances)

    column_errors, has_mass = _column_errors(rule)
    error = dot(b, column_errors) / b.sum(-1, keepdim=True)
    is_converged = _is_within_tol(rule, error)
    error.clamp_min_(TIGHTEST_TOL[error.dtype])
    rtol, ceiling = allowance(output, settings.role)
    errors = column_errors.add_(error).where(is_converged, 0)
    counts = is_converged & has_mass
    bounds = system.bound_solutions(errors, ceiling, factorises).where(counts, 0)
    if factorises and (bounds <= _NEGLIGIBLE_BOUND * deviation.clamp_max(1)).all():
        return None

    sizes = distances + distances.where(counts, math.nan).nanmean(-1, keepdim=True)
    if output == "linear":
        magnification = bounds.amax(-1, keepdim=True) / error
        sizes = sizes.fmin(linear_gradient_scale(_excess_cost(rule, cost), magnification))
    allowed = sizes.mul_(rtol).clamp_max_(ceiling)
    # Behind a softmax, the gradient is weighted by the masses.
    by_mass = dot(system.shares, bounds) / (2 * rtol * deviation)
    used = (bounds / allowed).maximum(by_mass).masked_fill_(bounds == 0, 0).amax(-1)[:, 0]
    system_tol = (SYSTEM_SHARE * error[:, 0, 0] / used).nan_to_num_(math.inf, math.inf)
    return Check(is_loose=~(used <= 1), system_tol=system_tol)


def _column_errors(rule: Rule) -> tuple[Tensor, Tensor]:
    """The relative move of each column's sum in a plain step, and which columns count.

    Those are the ones that should get, or do get, more than a negligible share of the mass.
    """
    actual, optimal = rule.system.column_ratios, rule.optimal_column_ratios()
    masses = rule.columns.weights * actual.maximum(optimal)
    has_mass = masses > NEGLIGIBLE_MASS * masses.sum(-1, keepdim=True)
    errors = (actual / optimal).sub_(1).abs_().where(has_mass, 0)
    if rule.columns.marginal.is_penalised:
        errors *= rule.columns.marginal.in_units_of(rule.reg).damping()
    return errors, has_mass


def _is_within_tol(rule: Rule, error: Tensor) -> Tensor:
    """With room for rounded distances or potentials, which change the plan that was solved."""
    settings, f, g = rule.settings, rule.rows.potential, rule.columns.potential
    largest = OverRows(settings).largest(torch.cat([f, g], -1).abs_())
    rounding = torch.finfo(settings.dtype).eps + 2 * NOISE * torch.finfo(error.dtype).eps
    least = settings.tol + rounding * LIMITS[error.dtype].reach
    return error.addcdiv(largest, rule.reg, value=-2 * rounding) <= 2 * least


def _excess_cost(rule: Rule, cost: Cost) -> Tensor:
    """By how much the plan's mean cost exceeds the least cost, over ``reg``."""
    rows, columns, over_rows = rule.rows, rule.columns, OverRows(rule.settings)
    # The cost of a pair is f + g - reg log K.
    per_weight = rule.system.row_ratios * rows.potential
    per_weight.addcmul_(rule.reg, rule.row_entropies, value=-1)
    from_rows = over_rows.dot(rows.weights, per_weight)
    moved = dot(columns.weights, rule.system.column_ratios)
    mean = dot(rule.system.shares, columns.potential).addcdiv_(from_rows, moved)
    least = over_rows.ranks.minimum(cost.least_between(rows.weights[:, 0], columns.weights[:, 0]))
    return mean.sub_(least[..., None, None]).div_(rule.reg)
