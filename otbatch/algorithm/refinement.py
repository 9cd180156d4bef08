"""Solve a loose sample (see ``looseness``) to rounding, by Newton's method in the working dtype.

Unlike the Newton steps of ``loop``, these judge each column by its own relative error, and their
trust radius never grows. So they get flows far below ``tol`` right, and never carry the weights'
rounding across a mask such as 1e9. If they stall, the sample is annealed from a large ``eps``, with
each stage solved to rounding. Mass that still finds no partner there is behind a mask, and is taken
off ``b``. None of these steps count towards ``n_iter``.

The iterate is ``x = g / eps``, and per-sample tensors are (B, 1).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import DEFAULT_TOL, LIMITS, zero_nonfinite
from ..core.progress_log import ProgressLog
from .batch import Batch, Chunk
from .iteration import Evaluation, Iteration
from .linearisation import has_mass, moving_weights, newton_gradient, system_at
from .over_rows import OverRows
from .plan import extent
from .schedule import COOLING, NOISE, factorise_after, newton_products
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


class _NewtonResult(NamedTuple):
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
    system_size = 0 if factorise_after(columns) is None else 2 * (batch.pairs + columns**2)
    parts = [_refine_chunk(chunk, f[own], g[own]) for own, chunk in exact.chunks(extra=system_size)]
    return Refined(*map(torch.cat, zip(*parts, strict=True)))


def _refine_chunk(chunk: Chunk, f: Tensor, g: Tensor) -> Refined:
    """Take Newton's steps from ``g``, or if those stall, down from a large regularisation."""
    reg = chunk.reg[:, None]
    a, b = moving_weights(chunk, f, g)
    iteration = Iteration(chunk.cost, a, b, chunk.settings)
    may_anneal = chunk.cost.anneals and _can_factorise(iteration)
    x = iteration.above_least(g) / reg
    iteration.set_eps(reg)
    first_error = iteration(x).error

    all_samples = torch.ones_like(reg, dtype=torch.bool)
    _, last, is_solved = _newton(iteration, reg, x, all_samples, gives_up=may_anneal)
    is_better = is_solved | (last.error < first_error)
    minus_f, x = last.minus_f, last.g
    if may_anneal and not is_solved.all():
        _, last, is_annealed = _anneal(chunk, a, b, g, ~is_solved)
        minus_f, x = last.minus_f.where(is_annealed, minus_f), last.g.where(is_annealed, x)
        is_solved, is_better = is_solved | is_annealed, is_better | is_annealed
    return Refined(
        f=(-reg * minus_f).where(a > 0, math.inf).where(is_better, f),
        g=(reg * x).where(b > 0, math.inf).where(is_better, g),
        is_solved=is_solved[:, 0],
    )


def _can_factorise(iteration: Iteration) -> bool:
    return factorise_after(iteration.shares.shape[1]) is not None


def _anneal(chunk: Chunk, a: Tensor, b: Tensor, g: Tensor, samples: Tensor) -> _NewtonResult:
    """Solve these samples to rounding at each of a falling series of regularisations.

    Newton's steps stall when a little mass must cross a gap of many times ``reg``. At a large
    regularisation there is no gap, and from there on the potentials are nearly linear in it.
    """
    cost, settings, reg = chunk.cost, chunk.settings, chunk.reg[:, None]
    whole = OverRows(settings).survey(cost, a > 0, b > 0, may_read=True).spread
    near = find_cost_range(cost, a, b, reg, whole, settings, seeks_far_costs=True).near
    eps = (near.maximum(extent(g, b)[:, None]) / _HOTTEST_RATIO).maximum(reg)
    iteration, zeros = Iteration(cost, a, b, settings), torch.zeros_like(b)
    stage = _newton(iteration, eps, zeros, samples, gives_up=True, has_one_ridge=True)

    # Any error that is left is mass which could only cross a far cost. It is below tol, so b is
    # replaced by the column sums that the plan has reached.
    if settings.balanced() and (is_blocked := samples & ~stage.is_solved).any():
        reached_b = (b * stage.evaluation.excess.exp()).where(is_blocked, b)
        iteration = Iteration(cost, a, reached_b, settings)
        stage = _newton(iteration, eps, zeros.where(is_blocked, stage.x), samples, gives_up=False)

    g_per_eps = zeros
    while (samples & (eps > reg)).any():
        g, next_eps = eps * stage.x, (eps / COOLING).maximum(reg)
        x = iteration.above_least(g + g_per_eps * (next_eps - eps)) / next_eps
        stage = _newton(iteration, next_eps, x, samples, gives_up=False)
        g_per_eps = zero_nonfinite((next_eps * stage.x - g) / (next_eps - eps))
        eps = next_eps
    return stage


def _newton(
    iteration: Iteration,
    eps: Tensor,
    x: Tensor,
    samples: Tensor,
    gives_up: bool,
    has_one_ridge: bool = False,
) -> _NewtonResult:
    """Solve these samples at ``eps``.

    Args:
        gives_up: Whether a sample stops once it stalls, even if that is far above rounding.
        has_one_ridge: Whether all columns have the same ridge. An error that a block cannot get rid
            of then ends evenly spread over it.
    """
    running, errors, log = samples, [], ProgressLog("Refining the potentials", len(x))
    x, evaluation = _plain_step(iteration, eps, x, running)
    for _ in range(_MOST_STEPS if _can_factorise(iteration) else _MOST_ITERATIVE_STEPS):
        noise = _noise(iteration, x, evaluation)
        error = _largest_error(iteration, x, evaluation)
        step = _newton_step(iteration, evaluation, noise, running, error if has_one_ridge else None)
        length = step.where(has_mass(iteration, evaluation), 0).abs().amax(-1, keepdim=True)
        is_last = (error <= noise) & (length <= _LAST_STEP)
        errors.append(error)
        if log.is_due():
            log.write_chunk(len(errors), error, running, may_read=True)
        if len(errors) > _PATIENCE:
            has_stalled = ~(error < errors[-1 - _PATIENCE] / 2)
            is_last |= has_stalled & ((error <= _STALLED_ERROR * noise) | gives_up)
        x, evaluation = _take_step(iteration, x, step, evaluation.objective - noise / 10, running)
        running = running & ~is_last
        if not running.any():
            break
    error = _largest_error(iteration, x, evaluation)
    is_solved = error <= _STALLED_ERROR * _noise(iteration, x, evaluation)
    return _NewtonResult(x, evaluation, samples & is_solved)


def _largest_error(iteration: Iteration, x: Tensor, evaluation: Evaluation) -> Tensor:
    """The relative error of the worst column with mass, beyond the rounding of its iterate."""
    errors = evaluation.excess.abs() - NOISE * torch.finfo(x.dtype).eps * x.abs()
    return errors.clamp_min(0).where(has_mass(iteration, evaluation), 0).amax(-1, keepdim=True)


def _take_step(
    iteration: Iteration, x: Tensor, step: Tensor, least_objective: Tensor, samples: Tensor
) -> tuple[Tensor, Evaluation]:
    """Newton's step and then a plain one.

    In partial transport a step can go far wrong, since it changes which bins are full. There it is
    shortened until the dual objective is at least ``least_objective``.
    """
    for _ in range(_SHORTENINGS):
        next_x, evaluation = _plain_step(iteration, iteration.eps, x + step, samples)
        is_worse = samples & ~(evaluation.objective >= least_objective)
        if not (iteration.settings.partial and is_worse.any()):
            break
        step = (step / _SHORTENING).where(is_worse, step)
    return next_x, evaluation


def _plain_step(
    iteration: Iteration, eps: Tensor, x: Tensor, samples: Tensor
) -> tuple[Tensor, Evaluation]:
    """The next iterate and its evaluation. This settles a light column, however far off it is."""
    iteration.set_eps(eps)
    correction = iteration(x).correction.where(samples, 0)
    reach = iteration.logsumexp.reach
    if reach is not None and correction.abs().max() > reach:
        iteration.set_eps(eps)
    next_x = x - correction
    return next_x, iteration(next_x)


def _noise(iteration: Iteration, x: Tensor, evaluation: Evaluation) -> Tensor:
    """The rounding in the error, without the opposite constants in f and g of a large rho."""
    plan = iteration.plan(evaluation)
    mass = plan.columns.sum(-1, keepdim=True)
    from_rows = iteration.over_rows.dot(plan.rows, plan.minus_f)
    cost = vecdot(plan.columns, plan.g)[:, None] - from_rows
    size = zero_nonfinite((vecdot(plan.columns, x.abs())[:, None] + cost.abs()) / mass)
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
