"""Solve a loose sample to rounding, by Newton's method. See ``looseness``.

The iterate is ``x = g / eps``, and per-sample numbers are (B, 1).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import DEFAULT_TOL, LIMITS, zero_nonfinite
from .batch import Batch, Chunk
from .iteration import Evaluation, Iteration
from .linearisation import has_mass, iterate_of, moving_weights, newton_gradient, system_at
from .over_rows import OverRows
from .plan import extent
from .schedule import (
    COOLING,
    NOISE,
    direct_after,
    newton_products,
)
from .starts import find_cost_range

# Each column's ridge is its error over this radius, which then bounds the step. A flow that is too
# small grows by at most exp(radius / 2) / radius beyond what is needed.
_RADIUS = 5.0
_SHORTENING, _SHORTENINGS = 3.0, 12  # of a step that lowers the dual objective, and how often
_LAST_STEP = 0.25  # what a Newton step of this length leaves is far below any needed accuracy
_PATIENCE = 8  # steps in which the error must halve
_MOST_STEPS = 100
_MOST_ITERATIVE_STEPS = 10  # without a factorisation, since each may cost half of `n_iter`
_STEP_ACCURACY = 1e-3  # of conjugate gradients
_SMALL_SYSTEM = 256  # columns. Up to this size a factorisation is faster than conjugate gradients.
_HOTTEST_RATIO = 10.0  # range(C) / eps at which every near pair carries mass
_STALLED_ERROR = 100  # times the rounding of the error. A sample that stalls below it is solved.


class Refined(NamedTuple):
    f: Tensor
    g: Tensor
    is_solved: Tensor
    """(B,)."""


class _Stage(NamedTuple):
    """Where Newton's steps at one regularisation end."""

    x: Tensor
    evaluation: Evaluation
    is_solved: Tensor


def refine(batch: Batch, f: Tensor, g: Tensor) -> Refined:
    """Solve each sample to rounding. One that does not improve keeps its potentials."""
    # These settings select the forms that are exact in the working dtype.
    dtype, columns = batch.settings.working_dtype, g.shape[1]
    settings = batch.settings._replace(dtype=dtype, tol=DEFAULT_TOL[dtype], role="alone")
    exact = replace(batch, settings=settings)
    system_size = 0 if direct_after(columns) is None else 2 * (batch.pairs + columns**2)
    parts = [_refine_chunk(chunk, f[own], g[own]) for own, chunk in exact.chunks(extra=system_size)]
    return Refined(*map(torch.cat, zip(*parts, strict=True)))


def _refine_chunk(chunk: Chunk, f: Tensor, g: Tensor) -> Refined:
    """Take Newton's steps from ``g``, or if those stall, down from a large regularisation."""
    settings, reg = chunk.settings, chunk.reg[:, None]
    a, b = moving_weights(chunk, f, g)
    iteration = Iteration(chunk.cost, a, b, settings)
    everyone = torch.ones_like(reg, dtype=torch.bool)
    may_anneal = chunk.cost.anneals and _can_factorise(iteration)
    x = iterate_of(g, reg, iteration)
    iteration.set_eps(reg)
    first_error = iteration(x).error
    _, evaluation, is_solved = _newton(iteration, reg, x, everyone, gives_up=may_anneal)
    new_f, new_g = -reg * evaluation.minus_f, reg * evaluation.g
    is_better = is_solved | (evaluation.error < first_error)
    if may_anneal and not is_solved.all():
        _, evaluation, is_annealed = _anneal(chunk, a, b, g, ~is_solved)
        new_f = (-reg * evaluation.minus_f).where(is_annealed, new_f)
        new_g = (reg * evaluation.g).where(is_annealed, new_g)
        is_solved, is_better = is_solved | is_annealed, is_better | is_annealed
    return Refined(
        f=new_f.where(a > 0, math.inf).where(is_better, f),
        g=new_g.where(b > 0, math.inf).where(is_better, g),
        is_solved=is_solved[:, 0],
    )


def _can_factorise(iteration: Iteration) -> bool:
    return direct_after(iteration.shares.shape[1]) is not None


def _anneal(chunk: Chunk, a: Tensor, b: Tensor, g: Tensor, samples: Tensor) -> _Stage:
    """Solve these samples to rounding at each of a falling series of regularisations.

    Newton's steps stall when a little mass must cross a gap of many times ``reg``. At a large
    regularisation there is no gap, and from there on the potentials are nearly linear in it.
    """
    cost, settings, reg = chunk.cost, chunk.settings, chunk.reg[:, None]
    whole = OverRows(settings).survey(cost, a > 0, b > 0, may_read=True).spread
    near = find_cost_range(cost, a, b, reg, whole, settings, seeks_far_costs=True).near
    eps = (near.maximum(extent(g, b)[:, None]) / _HOTTEST_RATIO).maximum(reg)
    iteration, cold = Iteration(cost, a, b, settings), torch.zeros_like(b)
    stage = _newton(iteration, eps, cold, samples, gives_up=True, has_one_ridge=True)

    # What is left must cross a far cost. It is below tol, so each block's b takes it up.
    if settings.balanced() and (is_blocked := samples & ~stage.is_solved).any():
        iteration = Iteration(
            cost, a, (b * stage.evaluation.excess.exp()).where(is_blocked, b), settings
        )
        stage = _newton(iteration, eps, cold.where(is_blocked, stage.x), samples, gives_up=False)

    g_per_eps = cold
    while (samples & (eps > reg)).any():
        g, colder = eps * stage.x, (eps / COOLING).maximum(reg)
        start = iterate_of(g + g_per_eps * (colder - eps), colder, iteration)
        stage = _newton(iteration, colder, start, samples, gives_up=False)
        g_per_eps, eps = zero_nonfinite((colder * stage.x - g) / (colder - eps)), colder
    return stage


def _newton(
    iteration: Iteration,
    eps: Tensor,
    x: Tensor,
    samples: Tensor,
    gives_up: bool,
    has_one_ridge: bool = False,
) -> _Stage:
    """Solve these samples at ``eps``. If it ``gives_up``, a sample stops once it stalls.

    With one ridge for all columns, the error that a block cannot get rid of ends evenly spread.
    """
    running, errors = samples, []
    x, evaluation = _plain_step(iteration, eps, x, running)
    for _ in range(_MOST_STEPS if _can_factorise(iteration) else _MOST_ITERATIVE_STEPS):
        noise, error = _noise(iteration, x, evaluation), _largest_error(iteration, x, evaluation)
        step = _newton_step(iteration, evaluation, noise, running, error if has_one_ridge else None)
        length = step.where(has_mass(iteration, evaluation), 0).abs().amax(-1, keepdim=True)
        is_last = (error <= noise) & (length <= _LAST_STEP)
        errors.append(error)
        if len(errors) > _PATIENCE:
            has_stalled = ~(error < errors[-1 - _PATIENCE] / 2)
            is_last |= has_stalled & ((error <= _STALLED_ERROR * noise) | gives_up)
        x, evaluation = _take_step(iteration, x, step, evaluation.objective - noise / 10, running)
        running = running & ~is_last
        if not running.any():
            break
    is_solved = _largest_error(iteration, x, evaluation) <= _STALLED_ERROR * _noise(
        iteration, x, evaluation
    )
    return _Stage(x, evaluation, samples & is_solved)


def _largest_error(iteration: Iteration, x: Tensor, evaluation: Evaluation) -> Tensor:
    """The relative error of the worst column that counts, beyond the rounding of its iterate."""
    errors = evaluation.excess.abs() - NOISE * torch.finfo(x.dtype).eps * x.abs()
    return errors.clamp_min(0).where(has_mass(iteration, evaluation), 0).amax(-1, keepdim=True)


def _take_step(
    iteration: Iteration, x: Tensor, step: Tensor, least_value: Tensor, samples: Tensor
) -> tuple[Tensor, Evaluation]:
    """Newton's step and then a plain one.

    In partial transport a step can go far wrong, since it changes which bins are full. There it is
    shortened until the dual objective is at least ``least_value``.
    """
    for _ in range(_SHORTENINGS):
        following, evaluation = _plain_step(iteration, iteration.eps, x + step, samples)
        is_worse = samples & ~(evaluation.objective >= least_value)
        if not (iteration.settings.partial and is_worse.any()):
            break
        step = (step / _SHORTENING).where(is_worse, step)
    return following, evaluation


def _plain_step(
    iteration: Iteration, eps: Tensor, x: Tensor, samples: Tensor
) -> tuple[Tensor, Evaluation]:
    """The next iterate and its evaluation. This step settles a light column, however far off it is."""
    iteration.set_eps(eps)
    correction = iteration(x).correction.where(samples, 0)
    if iteration.logsumexp.reach is not None and correction.abs().max() > iteration.logsumexp.reach:
        iteration.set_eps(eps)
    return x - correction, iteration(x - correction)


def _noise(iteration: Iteration, x: Tensor, evaluation: Evaluation) -> Tensor:
    """The rounding in the error. The opposite constants of a large rho have no part in it."""
    plan = iteration.plan(evaluation)
    mass = plan.columns.sum(-1, keepdim=True)
    mean_cost = vecdot(plan.columns, plan.g)[:, None] - iteration.over_rows.dot(
        plan.rows, plan.minus_f
    )
    size = zero_nonfinite((vecdot(plan.columns, x.abs())[:, None] + mean_cost.abs()) / mass)
    return NOISE * torch.finfo(x.dtype).eps * (size + LIMITS[x.dtype].reach)


def _newton_step(
    iteration: Iteration,
    evaluation: Evaluation,
    noise: Tensor,
    samples: Tensor,
    common_error: Tensor | None,
) -> Tensor:
    gradient = newton_gradient(evaluation).where(samples, 0)
    errors = gradient.abs() if common_error is None else common_error
    ridge = (errors - noise).clamp_min(0) / _RADIUS
    columns, may_factorise = gradient.shape[1], _can_factorise(iteration)
    budget = newton_products(iteration.settings.n_iter)
    if may_factorise:
        budget = 0 if columns <= _SMALL_SYSTEM else columns // 2
    # No residual gets far below the rounding of the right-hand side.
    accuracy = (noise / 100 / evaluation.error).clamp(_STEP_ACCURACY, 0.5)[:, None]
    system = system_at(iteration, evaluation, ridge)
    step = system.solve_roughly(gradient[:, None], accuracy, budget, may_factorise)[:, 0]
    return zero_nonfinite(step).masked_fill(iteration.empty_b, 0).clamp(-2 * _RADIUS, 2 * _RADIUS)
