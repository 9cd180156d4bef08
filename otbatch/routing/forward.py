"""Give a batch to an engine, hand what that leaves to the next, and compute the lazy outputs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import outputs, padding, refinement, torch_engine, unrolled
from ..algorithm.accelerators import Accelerator, Anderson, IterativeNewton, Newton
from ..algorithm.batch import Batch, Samples
from ..algorithm.loop import Phase
from ..algorithm.schedule import NEWTON_BUDGET, NEWTON_STEPS, direct_after
from ..algorithm.screening import invalidated
from ..core.memory import working_set
from ..core.problem import Optimum, Problem, Result
from ..core.status import NOT_CONVERGED
from . import multiscale
from .engines import engine_for, has_rounded_f, takes_float32_products, tuned_engine

_WARM_SHARE = 5  # one in this many of Newton's steps comes before annealing starts again
_NEAR_ERROR = 1e-4  # a sample that is within it by then goes on from there
_STUCK_ERROR = 1e-3  # one that ends within it, but not within tol, is solved to rounding
_LAST_STEPS = 4  # are kept to confirm that
_NEWTON_PAIRS = 2**22  # each step holds a few matrices of this size

_PLAN_TEMPORARIES = 16  # of a tile of the plan, and room for the allocator to lag behind


def make_batch(problem: Problem, shape: tuple[int, ...]) -> Batch:
    """The flat batch, with the tuned engine's passes over large clouds at its disposal."""
    batch = Batch.of(problem, shape)
    if engine := tuned_engine(batch.settings, batch.a.device):
        batch.passes = engine.passes(batch.settings)
    return batch


def solve(batch: Batch, init: Tensor | None, rejected: Tensor | None = None) -> Result:
    """Solve a batch from ``g = init``. The ``rejected`` samples come out ``INVALID``."""
    result = _solve(batch, init)
    if rejected is None or (batch.settings.may_read() and not rejected.any()):
        return result
    return invalidated(result, rejected)


class _NewtonPhase(NamedTuple):
    """How the slow samples of a batch are finished."""

    accelerator: type[Accelerator]
    steps: int
    """Taken out of the budget of iterations."""
    patience: int | None
    """After how many iterations it is the cheaper way on, if it ever is."""


def _newton_phase(batch: Batch) -> _NewtonPhase | None:
    settings = batch.settings
    if settings.tol == 0 or settings.n_iter < NEWTON_BUDGET:
        return None
    steps = max(NEWTON_STEPS, settings.n_iter // 8)
    patience = direct_after(batch.b.shape[1])
    can_factorise = patience is not None and batch.pairs <= _NEWTON_PAIRS
    if can_factorise:
        return _NewtonPhase(Newton, steps, patience)
    return _NewtonPhase(IterativeNewton, steps, None)


def _solve(batch: Batch, init: Tensor | None, is_handed_on: bool = False) -> Result:
    """The first phase is from coarse to fine, the tuned engine's, or else torch's loop.

    Slow samples then get Newton's steps.
    """
    if batch.settings.unroll:
        return _unroll(batch, init)
    n_iter, engine, newton = batch.settings.n_iter, engine_for(batch), _newton_phase(batch)
    budget = n_iter - newton.steps if newton else n_iter
    is_fine = None if engine and batch.settings.kind == "grid" else multiscale.fine_samples(batch)
    if is_fine is not None and not is_fine.all():
        return _solve_apart(batch, init, is_fine)
    if is_fine is not None:
        result, engine = multiscale.solve(batch, init, budget, _solve), None
    elif engine:
        result, declined = engine.solve(batch, init, min(budget, engine.capacity(batch)))
    else:
        phase = Phase(budget, newton.patience if newton else None)
        in_float32 = not is_handed_on and takes_float32_products(batch)
        result = torch_engine.solve(replace(batch, in_float32=in_float32), init, phase)
    may_have_left_work = engine is not None or newton is not None
    if not (may_have_left_work and batch.may_route() and result.status.any()):
        return result

    if engine:
        _solve_on_torch(batch, init, result, declined.nonzero()[:, 0])
    if newton:
        _finish_by_newton(batch, result, newton)
    # Budget is left if the first phase ended early: at its patience, or at the engine's capacity.
    _resume(batch, result, n_iter, Anderson, result.g)
    return result


def _solve_apart(batch: Batch, init: Tensor | None, mask: Tensor) -> Result:
    """The samples in the mask, and the others."""
    groups = [own.nonzero()[:, 0] for own in (mask, ~mask)]
    parts = [_solve(batch.select(own), None if init is None else init[own]) for own in groups]
    order = torch.cat(groups).argsort()
    return Result(*(torch.cat(field)[order] for field in zip(*parts, strict=True)))


def _unroll(batch: Batch, start: Tensor | None) -> Result:
    """A warm start is left to torch."""
    engine = engine_for(batch)
    if engine is None or start is not None:
        return unrolled.solve(batch, start)
    result, declined = engine.solve(batch, None, batch.settings.n_iter)
    if batch.may_route():
        _solve_on_torch(batch, None, result, declined.nonzero()[:, 0])
    return result


def unpadded(batch: Batch) -> tuple[Tensor, Tensor]:
    """See ``padding.unpadded``."""
    engine = engine_for(batch)
    if engine and (masks := engine.unpadded(batch)):
        return masks
    rows, columns = padding.unpadded(batch.gather())
    return rows.expand_as(batch.a).contiguous(), columns.expand_as(batch.b).contiguous()


def normalize(
    batch: Batch, rows: Tensor, columns: Tensor, output: str, out: Tensor, is_tuned: Tensor
) -> None:
    """Write the unrolled plan or its logarithm, and which samples a tuned engine did.

    Args:
        rows, columns: From ``unpadded``.
    """
    weights = Problem(None, None, batch.a, batch.b, batch.reg, batch.settings)
    _, _, a, b, _, settings = padding.without_padding(weights, rows, columns)
    batch = replace(batch, a=a, b=b, settings=settings)
    engine = engine_for(batch)
    declined = engine.normalize(batch, output, out) if engine else None
    if declined is None:
        is_tuned.zero_()
        unrolled.write_plan(batch, output, out)
        return
    torch.logical_not(declined, out=is_tuned)
    if batch.may_route() and declined.any():
        samples = declined.nonzero()[:, 0]
        own = out.new_empty(len(samples), *out.shape[1:])
        unrolled.write_plan(batch.select(samples), output, own)
        out[samples] = own


def _solve_on_torch(batch: Batch, init: Tensor | None, result: Result, samples: Tensor) -> None:
    """Solve these samples afresh, and overwrite their part of the result."""
    if not len(samples):
        return
    part = replace(batch.select(samples), settings=batch.settings._replace(engine="torch"))
    solved = _solve(part, None if init is None else init[samples], is_handed_on=True)
    for field, update in zip(result, solved, strict=True):
        field[samples] = update


def _finish_by_newton(batch: Batch, result: Result, newton: _NewtonPhase) -> None:
    """Take Newton's steps from where each unfinished sample is, and then anneal again with them.

    A few steps finish a sample that is near its solution. If mass has yet to cross a gap, the
    potentials are thousands of ``reg`` away, and it is quicker to carry that mass while ``eps`` is
    large. A fine sample never starts again, since its sums are sparse only near ``reg``.
    """
    warm_steps = newton.steps // _WARM_SHARE
    _resume(batch, result, warm_steps, newton.accelerator, result.g)
    is_far = result.error > _NEAR_ERROR
    if (is_fine := multiscale.fine_samples(batch)) is not None:
        is_far &= ~is_fine
    # Near a permutation conjugate gradients stall at small errors, and a factorisation does not.
    fits = max(batch.pairs, batch.b.shape[1] ** 2) <= _NEWTON_PAIRS
    accelerator = Newton if fits and batch.settings.tol < _NEAR_ERROR else newton.accelerator
    steps_left = newton.steps - warm_steps - _LAST_STEPS
    _resume(batch, result, steps_left * ~is_far, accelerator, result.g)
    _resume(batch, result, steps_left * is_far, accelerator, None)

    # Between nearly equal sides, what is left is many tiny flows that each must cross a gap.
    is_stuck = ((result.status & NOT_CONVERGED) != 0) & (result.error <= _STUCK_ERROR)
    if newton.accelerator is Newton and len(own := is_stuck.nonzero()[:, 0]):
        start = result.g.clone()
        start[own] = refinement.refine(batch.select(own), result.f[own], result.g[own]).g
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
        better = ((more.status & NOT_CONVERGED) == 0) | (more.error <= result.error[samples])
        for field, update in zip(result, more, strict=True):
            field[samples[better]] = update[better]
        result.n_iter[samples] = n_iter


def transport_cost(batch: Batch, optimum: Optimum, linear: Tensor) -> None:
    """Compute ``linear`` in place, for the samples that the torch engine solved."""
    f, g, is_tuned, start = optimum
    if engine_for(batch) is None or start is not None:  # then it is left out for every sample
        samples = torch.arange(len(batch), device=f.device)
    elif batch.may_route() and not is_tuned.all():  # the others were handed on to it
        samples = (~is_tuned).nonzero()[:, 0]
    else:
        return
    left = replace(batch.select(samples), in_float32=takes_float32_products(batch))
    for part, chunk in left.chunks():
        own = samples[part]
        linear[own] = outputs.transport_cost(chunk, f[own], g[own]).to(linear.dtype)


def complete(batch: Batch, optimum: Optimum, exact: bool) -> tuple[Tensor, Tensor]:
    """Extend the potentials to the empty bins. If ``exact``, see ``outputs.complete``."""
    f, g, is_tuned, _ = optimum
    new_f, new_g = (t.clone(memory_format=torch.contiguous_format) for t in (f, g))
    if (
        batch.settings.unroll
    ):  # g follows the f before the last, and only torch's iterations keep it
        if engine_for(batch) is None or optimum.start is not None:
            return new_f, new_g
        if not batch.may_route():
            return unrolled.solve(batch, None)[:2]
        lacking = is_tuned & (f.isinf().any(-1) | g.isinf().any(-1))
        if len(samples := lacking.nonzero()[:, 0]):
            new_f[samples], new_g[samples], *_ = unrolled.solve(batch.select(samples), None)
        return new_f, new_g
    engine = engine_for(batch, is_tuned) if batch.may_route() and not exact else None
    declined = engine.extend(batch, new_f, new_g) if engine else None
    for left, part in _leftovers(batch, declined, is_tuned):
        chunks = part.chunks()
        own_f, own_g = f[left], g[left]
        parts = [outputs.complete(chunk, own_f[among], own_g[among]) for among, chunk in chunks]
        new_f[left], new_g[left] = map(torch.cat, zip(*parts, strict=True))
    return new_f, new_g


def evaluate(
    batch: Batch, output: str, optimum: Optimum, values: Tensor | None, out: Tensor
) -> None:
    """Write the plan, its logarithm, or its product with ``values``."""
    f, g, is_tuned, _ = optimum
    engine = engine_for(batch, is_tuned)
    declined = engine.evaluate(batch, output, f, g, values, out) if engine else None
    for samples, part in _leftovers(batch, declined, is_tuned):
        own = out[samples]
        if values is None:
            _write_plan(part, f[samples], g[samples], output == "log_plan", own)
        else:
            _write_product(part, f[samples], g[samples], values[samples], output != "apply", own)
        if isinstance(samples, Tensor):
            out[samples] = own


def _leftovers(
    batch: Batch, declined: Tensor | None, is_tuned: Tensor
) -> Iterator[tuple[Samples, Batch]]:
    """What is left for torch: the samples that are declined or its own, or all if no engine ran."""
    if declined is None:
        yield slice(None), batch
    elif len(samples := (declined | ~is_tuned).nonzero()[:, 0]):
        yield samples, batch.select(samples)


def _write_plan(batch: Batch, f: Tensor, g: Tensor, log: bool, out: Tensor) -> None:
    tile = max(1, working_set(f) // _PLAN_TEMPORARIES)
    count, height = max(1, tile // batch.pairs), max(1, tile // g.shape[1])
    for start in range(0, len(batch), count):
        samples = slice(start, start + count)
        problem = batch.select(samples).gather()
        outputs.write_plan(problem, f[samples], g[samples], log, out[samples], height)


def _write_product(
    batch: Batch, f: Tensor, g: Tensor, values: Tensor, transpose: bool, out: Tensor
) -> None:
    is_rounded = has_rounded_f(batch)
    for samples, chunk in batch.chunks():
        own = f[samples], g[samples]
        own_f, own_g = outputs.complete(chunk, *own) if is_rounded else own
        out[samples] = outputs.apply_plan(chunk, own_f, own_g, values[samples], transpose)
