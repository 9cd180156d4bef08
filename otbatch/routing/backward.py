"""First derivatives, in bounded memory.

A tuned engine's fused kernel goes first. What it leaves goes to ``algorithm.derivatives.Rule``, a
chunk at a time.
"""

import functools
import math
from collections.abc import Iterator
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
from ..algorithm.unrolled import scores
from ..core.precision import TIGHTEST_TOL, zero_nonfinite
from ..core.ranks import ranks_of
from ..kernels.base import VECTORS, Vjp, lacks_potentials
from .grids import for_engine
from .route import Route
from .sensitive import AccuratePotentials, make_accurate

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
        return Needs._make([table is not None for table in self])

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


def accumulate(batch: Batch, route: Route, vjp: Vjp, destinations: Destinations) -> Tensor | None:
    """Deliver the gradients. Return each sample's residual, if a linear system was solved."""
    needs, pulled = destinations.needs(), None
    if engine := route.engine_that_solved(vjp.is_tuned):
        posed = for_engine(batch, route, needs_pairs=vjp.output not in VECTORS)
        targets = destinations.x, destinations.y
        pulled = engine.pull_back(posed, vjp, needs, targets, route.tighter_tols)
    if pulled is None:
        return _by_rule(batch, route, vjp, destinations)

    gradients, residual, declined, incomplete = pulled
    if incomplete is None:
        destinations.add(gradients)
    else:  # the rule adds such a sample's whole gradient in the weights
        destinations.add(_without_weights(gradients, incomplete))
        weights = Destinations(a=destinations.a, b=destinations.b)
        _hand_on(batch, route, vjp, weights, incomplete & ~declined, residual)
    _hand_on(batch, route, vjp, destinations, declined, residual)
    return residual


def _without_weights(gradients: Gradients, samples: Tensor) -> Gradients:
    """With zeros for these samples' gradients in the weights."""
    in_a, in_b = (
        None if gradient is None else gradient.masked_fill(samples[:, None], 0)
        for gradient in (gradients.a, gradients.b)
    )
    return gradients._replace(a=in_a, b=in_b)


def _hand_on(
    batch: Batch, route: Route, vjp: Vjp, destinations: Destinations, left: Tensor, residual: Tensor
) -> None:
    """Have the rule add the gradients of the samples that are left, and note their residuals."""
    for samples, part in route.hand_on(batch, left):
        own = _by_rule(part, route, vjp.select(samples), destinations.select(samples))
        residual[samples] = 0 if own is None else own.to(residual.dtype)


def _must_complete(batch: Batch, route: Route, vjp: Vjp, needs: Needs) -> bool:
    """Whether the rule needs empty bins' potentials, or row sums that are exact in its dtype."""
    if vjp.output not in LOSSES and route.has_rounded_f:
        return True
    in_weights = vjp.output != "potentials" and (needs.a or needs.b)  # those come completed
    if not (in_weights and batch.settings.may_read()):
        return in_weights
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
    if batch.settings.kind == "scores":
        for samples, problem in scores.chunks(batch, records=True):
            iterations = scores.Normalization(problem, vjp.output, destinations.needs())
            destinations.select(samples).add(iterations.pullback(vjp.cotangents[0][samples]))
        return
    for samples, chunk in _chunks(batch, vjp, destinations, unrolled.tape_size(batch)):
        own = vjp.select(samples)
        reversal = unrolled.Reversal(chunk, own.start, destinations.needs())
        gradients = reversal.pullback(own.output, own.cotangents, own.values)
        destinations.select(samples).add(gradients.in_tensors_of(batch.select(samples).gather()))


def _by_rule(batch: Batch, route: Route, vjp: Vjp, destinations: Destinations) -> Tensor | None:
    settings, needs = batch.settings, destinations.needs()
    if settings.unroll:
        _through_iterations(batch, vjp, destinations)
        return None
    if not is_sensitive(settings, vjp.output, needs):
        return _at_potentials(batch, route, vjp, destinations, None)
    own = make_accurate(batch, route, vjp.f, vjp.g, vjp.output)
    residual = _at_potentials(batch, route, vjp._replace(f=own.f, g=own.g), destinations, own)
    residual = torch.zeros_like(own.system_tol) if residual is None else residual
    return residual.masked_fill(own.is_still_loose, math.inf)


def _at_potentials(
    batch: Batch,
    route: Route,
    vjp: Vjp,
    destinations: Destinations,
    accurate: AccuratePotentials | None,
) -> Tensor | None:
    settings, needs = batch.settings, destinations.needs()
    is_changed = accurate is not None and bool(accurate.was_loose.any())
    must_complete = is_changed or _must_complete(batch, route, vjp, needs)
    needs_cost = needs.x or needs.y or needs.reg or must_complete or settings.partial
    if vjp.output == "regularized" and not needs_cost:
        rule = Rule(batch.a, batch.b, batch.reg, vjp.f, vjp.g, settings, needs)
        destinations.add(rule.regularized(*vjp.cotangents))
        return None

    # The gradients of the other outputs, of unbalanced losses and of a divergence are differences
    # of far larger terms.
    in_float32 = vjp.output in LOSSES and settings.balanced() and route.in_float32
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
