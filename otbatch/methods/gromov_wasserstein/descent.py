"""From a plan to a local minimum, by a loop around the linear solver.

The iterate is a cost, and its plan is the solution of the linear problem with that cost. A whole
step replaces the cost by the objective's gradient at the plan, as POT's entropic solvers do. Whole
steps cycle where the objective is strongly convex, as it often is between adjacency matrices, and
crawl where it is flat. So the length of a step follows the curvature along the last one (Barzilai
and Borwein's rule), and a step that raises the objective above its recent values is undone. That is
a non-monotone Armijo condition.

``operator`` descends from ``a x b``, where the first 50 steps are POT's, and from the matching of
``greedy``, and keeps the lower result. The gradient is the envelope theorem's, from one more
``solve`` on the linear problem at the last plan. ``first_order`` refuses a second derivative of it.
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...core.precision import TIGHTEST_TOL, divide, zero_nonfinite
from ...core.problem import Optimum, Problem, Settings
from ...core.progress_log import ProgressLog
from ...core.status import FAILED, NOT_CONVERGED
from ...routing import forward, reading
from ...routing.route import routed_batch
from .objective import Objective, inner

_SHORTEST, _LONGEST = 1e-7, 100  # of a step, where a whole one is 1
# A step must end below the mean of this many last values of the objective, by this share of its
# size in the entropy's metric (Armijo's condition). That rules out cycles.
_MEMORY, _GAIN = 8, 1e-3

_NEAR = 1e-3  # in L1, how far the minimum may be when a sample stops, unless 10 tol is more
_FLAT = 1e-3  # a curvature counts as negative only below minus this
# Along a valley, such as the rotations of a circle, the plan drifts for ever at a constant value.
# After this many iterations, and below this curvature, being near suffices.
_PATIENCE, _VALLEY = 100, 0.02

_LINEAR_TOL = 1e-5  # the linear solves' share of tol: a short step magnifies their error
_ROUNDINGS = 4  # times the tightest tol, which is itself not always reached


class Pace(NamedTuple):
    """How closely a descent keeps to the path of whole steps, which decides where it ends."""

    whole_steps: int
    """This many first steps are neither shortened nor undone."""
    settled: float
    """The error below which a step may be longer than a whole one."""


class Minimum(NamedTuple):
    """Where the descent has ended, for each sample."""

    plan: Tensor
    g: Tensor
    """The potential of the last linear problem."""
    value: Tensor
    """Of the ``Objective``."""
    error: Tensor
    """The L1 change of the plan in a whole step, over the mass."""
    n_iter: Tensor
    status: Tensor


class _LinearSolution(NamedTuple):
    """A linear problem's cost and solution, and the objective's gradient and value there."""

    cost: Tensor
    plan: Tensor
    g: Tensor
    gradient: Tensor
    value: Tensor
    status: Tensor


class _Descent(NamedTuple):
    length: Tensor
    """Of the next step."""
    values: Tensor
    """(B, _MEMORY). The objective after each of the last iterations."""
    error: Tensor
    is_small: Tensor
    """Whether the last step was small enough to stop."""
    is_done: Tensor
    """Whether the sample has converged or failed."""


PerSample = TypeVar("PerSample", Objective, Minimum, _LinearSolution, _Descent)


def descend(objective: Objective, start: Tensor, pace: Pace, settings: Settings) -> Minimum:
    """From the plan ``start``. If there is a ``tol``, a converged sample leaves the batch."""
    point = _solve(objective, _cost_of(objective, start), None, settings)
    ones = torch.ones_like(point.value)
    values, never = point.value[:, None].expand(-1, _MEMORY), ones == 0
    progress = _Descent(length=ones, values=values, error=ones, is_small=never, is_done=never)
    samples, finished = torch.arange(len(ones), device=ones.device), []
    log = ProgressLog("Gromov-Wasserstein", len(samples))
    for n_iter in range(1, settings.n_iter + 1):
        point, progress = _step(objective, point, progress, n_iter, pace, settings)
        if log.is_due():
            log.write_chunk(n_iter, progress.error, ~progress.is_done, settings.may_read())
        if settings.tol == 0 or n_iter == settings.n_iter or not progress.is_done.any():
            continue
        if progress.is_done.all():
            break
        done, left = progress.is_done.nonzero()[:, 0], (~progress.is_done).nonzero()[:, 0]
        finished.append((samples[done], *_select(_minimum(point, progress, n_iter), done)))
        samples, objective = samples[left], _select(objective, left)
        point, progress = _select(point, left), _select(progress, left)
    finished.append((samples, *_minimum(point, progress, n_iter)))
    samples, *outputs = (torch.cat(parts) for parts in zip(*finished, strict=True))
    return _select(Minimum(*outputs), samples.argsort())


def lower(objective: Objective, first: Minimum, second: Minimum, settings: Settings) -> Minimum:
    """Each sample's lower minimum. A tie goes to one that has converged, and then to the first."""
    gain, margin = first.value - second.value, _margin(objective, first.value, settings)
    wins_a_tie = (gain >= -margin) & (second.status < first.status)
    return _where((gain > margin) | wins_a_tie, second, first)


def linear_iterations(settings: Settings) -> int:
    """The budget of one linear solve. Without a ``tol`` all of it is spent."""
    return 1000 if settings.tol else 100


def _step(
    objective: Objective,
    point: _LinearSolution,
    progress: _Descent,
    n_iter: int,
    pace: Pace,
    settings: Settings,
) -> tuple[_LinearSolution, _Descent]:
    """Try one step, and choose the length of the next."""
    cost = point.cost.lerp(point.gradient, progress.length[:, None, None])
    trial = _solve(objective, cost, point.g, settings)
    step = trial.plan - point.plan
    change = divide(step.abs().sum((-2, -1)), objective.a.sum(-1))
    error = change / progress.length

    # The objective's curvature along the step, in units of the entropy's.
    of_entropy = inner(point.cost - cost, step)
    of_quadratic = inner(trial.gradient - point.gradient, step)
    curvature = (1 + of_quadratic / of_entropy).where(of_entropy > 0, 1)

    is_rounding = change <= _ROUNDINGS * _linear_tol(settings)
    is_small = is_rounding | _may_stop(error, curvature, n_iter, settings.tol)
    # A whole step confirms a small one, since a short step can miss a pair that has no mass yet.
    is_converged = is_small & progress.is_small
    has_failed = (trial.status & FAILED) != 0

    ceiling = progress.values.mean(-1).maximum(point.value) - _GAIN * of_entropy
    is_low = trial.value <= ceiling + _margin(objective, point.value, settings)
    is_accepted = is_low | (n_iter <= pace.whole_steps)
    # A converged sample keeps the plan whose error has just been measured.
    point = _where((is_accepted & ~is_converged) | has_failed, trial, point)

    # A negative curvature has no minimum. The length then at least doubles the step.
    length = curvature.clamp_min(-1).abs().clamp_min(1 / _LONGEST).reciprocal()
    length = length.where(error < pace.settled, length.clamp_max(1))
    length = length.where(is_accepted, length.minimum(progress.length / 2))
    length = length.clamp_min(1 if n_iter < pace.whole_steps else _SHORTEST)
    length = length.masked_fill(is_small, 1)

    values = torch.cat([progress.values[:, 1:], point.value[:, None]], -1)
    return point, _Descent(length, values, error, is_small, is_converged | has_failed)


def _may_stop(error: Tensor, curvature: Tensor, n_iter: int, tol: float) -> Tensor:
    """Whether a step is small enough to stop. ``error`` is the plan's L1 change, over the mass.

    It must be within ``tol``. That does not suffice on a plateau, nor near a saddle point, where
    the curvature is negative. So the minimum along the step, which is ``error / curvature`` away,
    must also be within 1e-3, or ``10 tol`` if that is more. Where the objective is flat, this
    second condition suffices after 100 iterations.
    """
    is_near = error <= (curvature + _FLAT) * max(10 * tol, _NEAR)
    is_in_a_valley = (curvature < _VALLEY) & (n_iter > _PATIENCE)
    return is_near & ((error <= tol) | is_in_a_valley)


def _solve(
    objective: Objective, cost: Tensor, g: Tensor | None, settings: Settings
) -> _LinearSolution:
    """Solve the linear problem from ``g``. A sample that fails gets a plan of zeros."""
    linear = settings._replace(
        dtype=settings.working_dtype, n_iter=linear_iterations(settings), tol=_linear_tol(settings)
    )
    a, b, reg = objective.a, objective.b, objective.reg
    problem = Problem(cost + objective.barrier, None, a, b, reg, linear)
    batch, route = routed_batch(problem, (len(cost),))
    solved = forward.solve(batch, route, g)
    plan = torch.empty_like(cost, memory_format=torch.contiguous_format)
    reading.evaluate(batch, route, "plan", Optimum(solved.f, solved.g, solved.is_tuned), None, plan)
    plan = zero_nonfinite(plan)
    gradient = objective.gradient(plan)
    # The linear problem's value supplies the entropy, and corrects for the marginals' error.
    value = solved.regularized + inner(plan, gradient.lerp(objective.cross, 0.5).sub_(cost))
    status = solved.status.where(solved.error > settings.tol, solved.status & ~NOT_CONVERGED)
    return _LinearSolution(cost, plan, solved.g, gradient, value, status)


def _cost_of(objective: Objective, plan: Tensor) -> Tensor:
    """A finite cost whose solution is this plan, scaled to the marginals."""
    rows = divide(plan, plan.sum(-1, keepdim=True))
    density = divide(rows, divide(objective.b, objective.b.sum(-1, keepdim=True))[:, None, :])
    log_density = density.clamp_min(torch.finfo(plan.dtype).eps).log()
    return zero_nonfinite(-objective.reg[:, None, None] * log_density)


def _linear_tol(settings: Settings) -> float:
    tightest = _ROUNDINGS * TIGHTEST_TOL[settings.working_dtype]
    return max(_LINEAR_TOL * settings.tol, tightest) if settings.tol else 0.0


def _margin(objective: Objective, value: Tensor, settings: Settings) -> Tensor:
    """A difference in the objective below this may be the solver's error."""
    rounding = _ROUNDINGS * TIGHTEST_TOL[value.dtype] * value.abs()
    return rounding + 0.05 * settings.trial_tol() * objective.reg * objective.a.sum(-1)


def _minimum(point: _LinearSolution, progress: _Descent, n_iter: int) -> Minimum:
    status = point.status | (~progress.is_done).int() * NOT_CONVERGED
    counts = torch.full_like(status, n_iter)
    return Minimum(point.plan, point.g, point.value, progress.error, counts, status)


def _select(tensors: PerSample, samples: Tensor) -> PerSample:
    return type(tensors)(*(tensor[samples] for tensor in tensors))


def _where(mask: Tensor, chosen: PerSample, other: PerSample) -> PerSample:
    pairs = zip(chosen, other, strict=True)
    return type(chosen)(*(s.where(mask.view(-1, *[1] * (s.ndim - 1)), t) for s, t in pairs))
