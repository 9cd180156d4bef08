"""Solve a batch along its route: a tuned engine, the torch engine, and then Newton's method."""

from dataclasses import replace

import torch
from torch import Tensor

from ..algorithm import refinement, torch_engine, unrolled
from ..algorithm.accelerators import Accelerator, Anderson, Newton
from ..algorithm.batch import Batch
from ..algorithm.bursts import Bursts
from ..algorithm.loop import Phase
from ..core.problem import Result
from ..core.status import NOT_CONVERGED
from . import multiscale
from .grids import for_engine
from .route import NEAR_ERROR, NewtonFinish, Route

_WARM_SHARE = 5  # one in this many of Newton's steps comes before annealing starts again
_STUCK_ERROR = 1e-3  # a sample that ends within it, but not within tol, is solved to rounding
_LAST_STEPS = 4  # of Newton's steps are held back, to confirm that such a sample is within tol


def solve(batch: Batch, route: Route, init: Tensor | None) -> Result:
    """Solve every sample, from the potential ``init`` if there is one."""
    if batch.settings.unroll:
        return _unroll(batch, route, init)
    has_grid_kernels = route.engine and batch.settings.kind == "grid"
    is_fine = multiscale.fine_samples(batch) if route.may_be_fine and not has_grid_kernels else None
    if is_fine is not None and not is_fine.all():
        return _solve_apart(batch, route, init, is_fine)

    declined = None
    # A few iterations solve a self term at any blur, so it needs only the sparse sums.
    if is_fine is not None and not batch.settings.symmetric():
        result = multiscale.solve(batch, init, route.budget, solve)
    elif is_fine is None and route.engine:
        result, declined = route.engine.solve(for_engine(batch, route), init, route.engine_budget())
    else:
        phase = Phase(route.budget, route.newton.after if route.newton else None)
        posed = replace(batch, in_float32=route.in_float32, is_lean=route.is_lean)
        result = torch_engine.solve(posed, init, phase, Bursts if route.is_lean else Anderson)

    may_have_work_left = declined is not None or route.newton is not None
    if may_have_work_left and route.may_hand_on and result.status.any():
        _finish(batch, route, init, result, declined)
    return result


def _finish(
    batch: Batch, route: Route, init: Tensor | None, result: Result, declined: Tensor | None
) -> None:
    """Go on with the samples that the first solver has declined or left unfinished."""
    if declined is not None:
        for samples, part in route.hand_on(batch, declined):
            own_init = None if init is None else init[samples]
            result.overwrite(samples, solve(part, route.on_torch(), own_init))
    if route.newton:
        _finish_by_newton(batch, route, result, route.newton)
    # Iterations are left if the first solver has stopped early for Newton's method, or for Ctrl-C.
    _resume(batch, result, batch.settings.n_iter, Anderson, result.g)


def _solve_apart(batch: Batch, route: Route, init: Tensor | None, mask: Tensor) -> Result:
    """Solve the samples in the mask, and then the others."""
    groups = [own.nonzero()[:, 0] for own in (mask, ~mask)]
    parts = [solve(batch.select(own), route, None if init is None else init[own]) for own in groups]
    order = torch.cat(groups).argsort()
    return Result(*(torch.cat(field)[order] for field in zip(*parts, strict=True)))


def _unroll(batch: Batch, route: Route, start: Tensor | None) -> Result:
    """No kernel takes a warm start."""
    if route.engine is None or start is not None:
        return unrolled.solve(batch, start)
    result, declined = route.engine.solve(batch, None, route.budget)
    for samples, part in route.hand_on(batch, declined):
        result.overwrite(samples, unrolled.solve(part, None))
    return result


def _finish_by_newton(batch: Batch, route: Route, result: Result, newton: NewtonFinish) -> None:
    """Take Newton's steps from where each unfinished sample is, and then anneal again with them.

    The first fifth of the steps starts from the sample's last iterate, and finishes one that is
    near its solution. The others go on from there if the error is then within ``NEAR_ERROR``, or if
    the sample is fine (see ``multiscale``), since its sums are sparse only near ``reg``.

    In any other sample, mass has yet to cross a gap, and the potentials are thousands of ``reg``
    away. It anneals again from above all the costs. Each stage runs to ``tol``, so that mass
    crosses each gap while ``eps`` is large. The result with the least error is kept.
    """
    warm_steps = newton.steps // _WARM_SHARE
    _resume(batch, result, warm_steps, newton.first, result.g)

    is_far = result.error > NEAR_ERROR
    if route.may_be_fine and (is_fine := multiscale.fine_samples(batch)) is not None:
        is_far &= ~is_fine
    steps_left = newton.steps - warm_steps - _LAST_STEPS
    _resume(batch, result, steps_left * ~is_far, newton.later, result.g)
    _resume(batch, result, steps_left * is_far, newton.later, None)

    # Between nearly equal sides, what is left is many tiny flows that each must cross a gap.
    if newton.first is Newton:
        is_stuck = ((result.status & NOT_CONVERGED) != 0) & (result.error <= _STUCK_ERROR)
        for samples, part in route.hand_on(batch, is_stuck):
            start = result.g.clone()
            start[samples] = refinement.refine(part, result.f[samples], result.g[samples]).g
            _resume(batch, result, _LAST_STEPS * is_stuck, Newton, start)


def _resume(
    batch: Batch,
    result: Result,
    iterations: Tensor | int,
    accelerator: type[Accelerator],
    start: Tensor | None,
) -> None:
    """Give each unfinished sample up to this many more iterations, and keep what improves on it.

    They begin at ``g = start``, or else cold.
    """
    is_unfinished = (result.status & NOT_CONVERGED) != 0
    budgets = (batch.settings.n_iter - result.n_iter).clamp_max(iterations).where(is_unfinished, 0)
    for budget in sorted(set(budgets[budgets > 0].tolist())):
        samples = (budgets == budget).nonzero()[:, 0]
        init = None if start is None else start[samples]
        phase = Phase(budget, is_trusted=init is not None)
        more = torch_engine.solve(batch.select(samples), init, phase, accelerator)
        n_iter = result.n_iter[samples] + more.n_iter
        is_better = ((more.status & NOT_CONVERGED) == 0) | (more.error <= result.error[samples])
        result.overwrite(samples[is_better], Result(*(field[is_better] for field in more)))
        result.n_iter[samples] = n_iter
