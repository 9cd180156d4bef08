"""First derivatives, in bounded memory.

A tuned engine's fused kernel goes first. What it leaves goes to ``algorithm.derivatives.Rule``, a
chunk at a time. The engine then solves only its system.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import outputs, unrolled
from ..algorithm.adjoint import Adjoint, Equations, System
from ..algorithm.batch import Batch, Chunk, Samples, Table
from ..algorithm.derivatives import LOSSES, MATRICES, Gradients, Needs, Rule
from ..algorithm.looseness import is_sensitive
from ..algorithm.marginals import greatest_softness
from ..algorithm.partial_rule import rule_for
from ..algorithm.schedule import SLOW_MODE, system_tolerance
from ..core.precision import TIGHTEST_TOL, zero_nonfinite
from ..core.ranks import ranks_of
from ..kernels.base import Vjp, lacks_potentials
from .engines import engine_for, has_rounded_f, takes_float32_products
from .sensitive import AccuratePotentials, make_accurate
from .tighter import further_tolerances, iterate_further

_PLAN_TEMPORARIES = 4  # matrices of a sample's size that the rule for `plan` holds at once


class Destinations(NamedTuple):
    """Where each of ``Gradients`` goes, or None if it is not wanted. See ``batch.Targets``."""

    x: Table | None = None
    y: Table | None = None
    a: Table | None = None
    b: Table | None = None
    reg: Table | None = None
    values: Table | None = None

    def needs(self) -> Needs:
        return Needs(*(table is not None for table in self))

    def select(self, samples: Samples) -> "Destinations":
        return Destinations(*(table and table.select(samples) for table in self))

    def add(self, gradients: Gradients) -> None:
        for table, gradient in zip(self, gradients, strict=True):
            if table is not None and gradient is not None:
                table.add(gradient)


class _Pulled(NamedTuple):
    gradients: Gradients
    residual: Tensor | None
    """As in ``Rule``."""


def accumulate(
    batch: Batch, vjp: Vjp, destinations: Destinations, attempt: int = 0
) -> Tensor | None:
    """Deliver the gradients. Return each sample's residual, if a linear system was solved."""
    engine, targets = engine_for(batch, vjp.is_tuned), (destinations.x, destinations.y)
    pulled = engine.pull_back(batch, vjp, destinations.needs(), targets) if engine else None
    if pulled is None:
        return _by_rule(batch, vjp, destinations)

    gradients, residual, declined, incomplete = pulled
    if incomplete is None:
        destinations.add(gradients)
    else:  # the rule adds all the slopes of such a sample, so the engine's must be zero
        in_a, in_b = (
            None if slopes is None else slopes.masked_fill(incomplete[:, None], 0)
            for slopes in (gradients.a, gradients.b)
        )
        destinations.add(gradients._replace(a=in_a, b=in_b))
        weights = Destinations(a=destinations.a, b=destinations.b)
        _hand_on(batch, vjp, weights, incomplete & ~declined, residual, _by_rule)
    if not (batch.may_route() and declined.any()):
        return residual
    may_be_loose = is_sensitive(batch.settings, vjp.output, destinations.needs())
    if may_be_loose and attempt < len(further_tolerances(batch.settings)):
        try_again = functools.partial(_try_again, attempt=attempt)
        _hand_on(batch, vjp, destinations, declined & vjp.is_tuned, residual, try_again)
        declined = declined & ~vjp.is_tuned
    _hand_on(batch, vjp, destinations, declined, residual, _by_rule)
    return residual


def _hand_on(
    batch: Batch,
    vjp: Vjp,
    destinations: Destinations,
    mask: Tensor,
    residual: Tensor,
    deliver: Callable[[Batch, Vjp, Destinations], Tensor | None],
) -> None:
    """Add the gradients of the samples in ``mask``, and overwrite their residuals."""
    if not mask.any():
        return
    samples = mask.nonzero()[:, 0]
    own = deliver(batch.select(samples), vjp.select(samples), destinations.select(samples))
    residual[samples] = 0 if own is None else own.to(residual.dtype)


def _try_again(batch: Batch, vjp: Vjp, destinations: Destinations, attempt: int) -> Tensor | None:
    """The engine may have declined these samples as loose. Iterate further, and ask it again."""
    f, g = iterate_further(batch, vjp.f, vjp.g, further_tolerances(batch.settings)[attempt])
    if vjp.output == "potentials":  # these have been extended to the empty bins
        f, g = f.where(batch.a > 0, vjp.f), g.where(batch.b > 0, vjp.g)
    return accumulate(batch, vjp._replace(f=f, g=g), destinations, attempt + 1)


def _must_complete(batch: Batch, vjp: Vjp, needs: Needs) -> bool:
    """Whether the rule needs empty bins' potentials, or row sums that are exact in its dtype."""
    if vjp.output not in LOSSES and has_rounded_f(batch):
        return True
    wants_slopes = vjp.output != "potentials" and (needs.a or needs.b)  # those come completed
    if not (wants_slopes and batch.settings.may_read()):
        return wants_slopes
    is_complete = lacks_potentials(vjp, needs) is None
    return not ranks_of(batch.settings).holds(is_complete, batch.a.device)


def _chunks(
    batch: Batch, vjp: Vjp, destinations: Destinations, extra: int = 0
) -> Iterator[tuple[slice, Chunk]]:
    is_plan = vjp.output in MATRICES
    return batch.chunks(
        stored=is_plan,
        apart=destinations.x is not None and len(destinations.x.entries) > 1,
        extra=extra + (_PLAN_TEMPORARIES * batch.pairs if is_plan else 0),
    )


def _through_iterations(batch: Batch, vjp: Vjp, destinations: Destinations) -> None:
    for samples, chunk in _chunks(batch, vjp, destinations, unrolled.tape_size(batch)):
        own = vjp.select(samples)
        reversal = unrolled.Reversal(chunk, own.start, destinations.needs())
        gradients = reversal.pullback(own.output, own.cotangents, own.values)
        destinations.select(samples).add(gradients.in_tensors_of(batch.select(samples).gather()))


def _by_rule(batch: Batch, vjp: Vjp, destinations: Destinations) -> Tensor | None:
    settings, needs = batch.settings, destinations.needs()
    if settings.unroll:
        _through_iterations(batch, vjp, destinations)
        return None
    if not is_sensitive(settings, vjp.output, needs):
        return _at_potentials(batch, vjp, destinations, None)
    own = make_accurate(batch, vjp.f, vjp.g, vjp.output)
    residual = _at_potentials(batch, vjp._replace(f=own.f, g=own.g), destinations, own)
    residual = torch.zeros_like(own.system_tol) if residual is None else residual
    return residual.masked_fill(own.is_still_loose, math.inf)


def _at_potentials(
    batch: Batch, vjp: Vjp, destinations: Destinations, accurate: AccuratePotentials | None
) -> Tensor | None:
    settings, needs = batch.settings, destinations.needs()
    is_changed = accurate is not None and bool(accurate.was_loose.any())
    must_complete = is_changed or _must_complete(batch, vjp, needs)
    needs_cost = needs.x or needs.y or needs.reg or must_complete or settings.partial
    if vjp.output == "regularized" and not needs_cost:
        rule = Rule(batch.a, batch.b, batch.reg, vjp.f, vjp.g, settings, needs)
        destinations.add(rule.regularized(*vjp.cotangents))
        return None

    # The gradients of the other outputs, of unbalanced losses and of a divergence are differences
    # of far larger terms.
    in_float32 = vjp.output in LOSSES and settings.balanced() and takes_float32_products(batch)
    in_float32 = in_float32 and settings.role == "alone" and not is_changed
    residuals = []
    for samples, chunk in _chunks(replace(batch, in_float32=in_float32), vjp, destinations):
        own = vjp.select(samples)
        f, g = outputs.complete(chunk.wide(), own.f, own.g) if must_complete else (own.f, own.g)
        own = own._replace(f=f, g=g)
        tols = None if accurate is None else accurate.system_tol[samples, None, None]
        pulled = _in_float32(chunk, own, needs, tols)
        gradients, residual = pulled or _pull_back(chunk.wide(), own, needs, tols)
        destinations.select(samples).add(gradients.in_tensors_of(batch.select(samples).gather()))
        if residual is not None:
            residuals.append(residual)
    return torch.cat(residuals) if residuals else None


def _in_float32(chunk: Chunk, vjp: Vjp, needs: Needs, tols: Tensor | None) -> _Pulled | None:
    """``_pull_back`` with float32 products, or None if those do not serve the whole chunk."""
    if not chunk.cost.product_dtype or not outputs.is_resolved(chunk, vjp.f, vjp.g):
        return None
    if tols is not None and (tols < TIGHTEST_TOL[chunk.cost.product_dtype]).any():
        return None
    gradients, residual = _pull_back(chunk, vjp, needs, tols)
    tol = chunk.settings.tol
    if residual is not None and tol > 0 and not (residual <= tol).all():
        return None
    return _Pulled(gradients, residual)


def _tolerance(output: str, chunk: Chunk, needs: Needs) -> Tensor | float:
    """The relative residual at which a chunk's linear systems count as solved."""
    settings, reg = chunk.settings, chunk.reg
    tol = system_tolerance(output, settings.tol)
    tightest = TIGHTEST_TOL[chunk.cost.product_dtype or reg.dtype]
    if not (greatest_softness(settings) and (needs.a or needs.b)):
        return max(tol, tightest)
    slowest = zero_nonfinite(reg[:, None, None]) * greatest_softness(settings)
    return (SLOW_MODE * slowest).clamp(tightest, max(tol, tightest))


def _pull_back(chunk: Chunk, vjp: Vjp, needs: Needs, tols: Tensor | None) -> _Pulled:
    """``tols`` are those of a sensitive output."""
    tol = _tolerance(vjp.output, chunk, needs)
    if tols is not None:
        tol = tols.clamp_max(tol)
    may_factorise = chunk.cost.product_dtype is None  # a narrow system's matrix is too noisy

    def solve(system: System, equations: Equations, size: Tensor) -> Adjoint:
        return system.solve(equations, tol * size, may_factorise, tols is not None)

    rule = rule_for(chunk.settings)(
        a=chunk.a,
        b=chunk.b,
        reg=chunk.reg,
        f=vjp.f,
        g=vjp.g,
        settings=chunk.settings,
        needs=needs,
        make_kernel=functools.partial(chunk.cost.kernel, vjp.f, vjp.g),
        solver=solve,
    )
    gradients = rule.pullback(vjp.output, vjp.cotangents, vjp.values)
    return _Pulled(gradients, rule.residual)
