"""First derivatives, in bounded memory.

A tuned engine's fused kernel goes first: Numba has one for every output, and Triton for the two
losses. What it leaves goes to ``algorithm.derivatives.Rule``, a chunk at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import looseness, outputs, unrolled
from ..algorithm.adjoint import Adjoint, Equations, System
from ..algorithm.batch import Batch, Chunk, Samples, Table
from ..algorithm.derivatives import LOSSES, MATRICES, Gradients, Needs, Rule
from ..algorithm.marginals import greatest_softness
from ..algorithm.partial_rule import rule_at
from ..algorithm.schedule import SLOW_MODE, system_tolerance
from ..algorithm.unrolled import scores
from ..core.precision import TIGHTEST_TOL, zero_nonfinite
from ..core.ranks import ranks_of
from ..kernels.base import VECTORS, Vjp, lacks_potentials
from .grids import for_engine
from .route import Route, route_of
from .sensitive import at_exact_mass, make_accurate
from .tighter import iterate_further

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
    """Have the gradients of the samples that are left added, and note their residuals."""
    solvers = [(left, _by_rule)]
    if route.retries_in_float64:
        solvers = [(left & vjp.is_tuned, _in_float64), (left & ~vjp.is_tuned, _by_rule)]
    for mask, solver in solvers:
        for samples, part in route.hand_on(batch, mask):
            own = solver(part, route, vjp.select(samples), destinations.select(samples))
            residual[samples] = 0 if own is None else own.to(residual.dtype)


def _in_float64(batch: Batch, route: Route, vjp: Vjp, destinations: Destinations) -> Tensor | None:
    """The tuned engine's second try, from potentials that are within ``tol`` for float64 costs."""
    settings = batch.settings
    wide = replace(batch, settings=settings._replace(dtype=settings.working_dtype))
    f, g = iterate_further(wide, vjp.f, vjp.g, settings.tol)
    return accumulate(wide, route_of(wide), vjp._replace(f=f, g=g), destinations)


def _must_complete(batch: Batch, route: Route, vjp: Vjp, needs: Needs, is_sensitive: bool) -> bool:
    """Whether the rule needs empty bins' potentials, or row sums that are exact in its dtype."""
    if route.has_rounded_f and (is_sensitive or vjp.output not in LOSSES):
        return True
    in_weights = vjp.output != "potentials" and (needs.a or needs.b)  # those come completed
    if not (in_weights and batch.settings.may_read()):
        return in_weights
    is_complete = lacks_potentials(vjp, needs) is None
    return not ranks_of(batch.settings).holds(is_complete, batch.a.device)


def _chunks(
    batch: Batch, vjp: Vjp, destinations: Destinations, extra: int = 0, factorises: bool = False
) -> Iterator[tuple[slice, Chunk]]:
    is_plan = vjp.output in MATRICES
    return batch.chunks(
        stored=is_plan or factorises,
        factorises=factorises,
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
    is_sensitive = looseness.is_sensitive(settings, vjp.output, needs)
    if is_sensitive:
        f, g = at_exact_mass(batch, route, vjp.f, vjp.g, vjp.is_tuned)
        vjp = vjp._replace(f=f, g=g)
    must_complete = _must_complete(batch, route, vjp, needs, is_sensitive)
    needs_cost = needs.through_cost() or must_complete or is_sensitive or settings.partial
    if vjp.output == "regularized" and not needs_cost:
        rule = Rule(batch.a, batch.b, batch.reg, vjp.f, vjp.g, settings, needs)
        destinations.add(rule.regularized(*vjp.cotangents))
        return None

    # The gradients of the other outputs, of unbalanced losses and of a divergence are differences
    # of far larger terms.
    in_float32 = vjp.output in LOSSES and settings.balanced() and settings.role == "alone"
    narrow = replace(batch, in_float32=in_float32 and route.in_float32)
    residuals = []
    for samples, chunk in _chunks(narrow, vjp, destinations, factorises=route.is_lean):
        part, own = batch.select(samples), vjp.select(samples)
        own = _completed(chunk, own) if must_complete else own
        if is_sensitive:
            gradients, residual = _pull_back_accurately(part, route, chunk, own, needs)
        else:
            gradients, residual = _pull_back(route, chunk, own, needs)
        destinations.select(samples).add(gradients.in_tensors_of(part.gather()))
        residuals.append(chunk.reg.new_zeros(len(part)) if residual is None else residual)
    return residuals[0] if len(residuals) == 1 else torch.cat(residuals)


def _completed(chunk: Chunk, vjp: Vjp) -> Vjp:
    f, g = outputs.complete(chunk.wide(), vjp.f, vjp.g)
    return vjp._replace(f=f, g=g)


def _pull_back_accurately(
    batch: Batch, route: Route, chunk: Chunk, vjp: Vjp, needs: Needs
) -> _Pulled:
    """``_pull_back`` for a sensitive output. A sample that stays loose gets a residual of +inf."""
    wide = chunk.wide()
    rule = rule_at(wide, vjp.f, vjp.g, needs)
    checked = looseness.check(rule, wide.cost, vjp.output, route.is_lean)
    if checked is None or not checked.is_loose.any():
        tols = None if checked is None else checked.system_tol
        return _pull_back(route, chunk, vjp, needs, tols, rule)

    del rule
    accurate = make_accurate(batch, route, vjp.f, vjp.g, vjp.output, checked)
    vjp = _completed(wide, vjp._replace(f=accurate.f, g=accurate.g))
    gradients, residual = _pull_back(route, wide, vjp, needs, accurate.system_tol)
    residual = torch.zeros_like(checked.system_tol) if residual is None else residual
    return _Pulled(gradients, residual.masked_fill(accurate.is_still_loose, math.inf))


def _pull_back(
    route: Route,
    chunk: Chunk,
    vjp: Vjp,
    needs: Needs,
    tols: Tensor | None = None,
    wide_rule: Rule | None = None,
) -> _Pulled:
    """With float32 products, if those serve the whole chunk.

    Args:
        tols: Those of a sensitive output, for conjugate gradients.
        wide_rule: The rule in the working dtype, if it has been built.
    """
    if _may_try_float32(chunk, vjp, tols):
        pulled = _apply(rule_at(chunk, vjp.f, vjp.g, needs), route, chunk, vjp, needs, tols)
        tol = chunk.settings.tol
        if pulled.residual is None or tol == 0 or (pulled.residual <= tol).all():
            return pulled
    # `regularized` solves no system, so a sparse form may keep its float32 entries for it.
    may_stay = vjp.output == "regularized" and not chunk.cost.product_dtype
    wide = chunk if may_stay else chunk.wide()
    return _apply(wide_rule or rule_at(wide, vjp.f, vjp.g, needs), route, wide, vjp, needs, tols)


def _may_try_float32(chunk: Chunk, vjp: Vjp, tols: Tensor | None) -> bool:
    if not chunk.cost.product_dtype or not outputs.is_resolved(chunk, vjp.f, vjp.g):
        return False
    return tols is None or not (tols < TIGHTEST_TOL[chunk.cost.product_dtype]).any()


def _tolerance(output: str, chunk: Chunk, needs: Needs) -> Tensor | float:
    """The relative residual at which a chunk's linear systems count as solved."""
    settings, reg = chunk.settings, chunk.reg
    tol = system_tolerance(output, settings.tol)
    tightest = TIGHTEST_TOL[chunk.cost.product_dtype or reg.dtype]
    if not (greatest_softness(settings) and (needs.a or needs.b)):
        return max(tol, tightest)
    slowest = zero_nonfinite(reg[:, None, None]) * greatest_softness(settings)
    return (SLOW_MODE * slowest).clamp(tightest, max(tol, tightest))


def _apply(
    rule: Rule, route: Route, chunk: Chunk, vjp: Vjp, needs: Needs, tols: Tensor | None
) -> _Pulled:
    def solve(system: System, equations: Equations, size: Tensor) -> Adjoint:
        if route.is_lean:
            return system.solve_by_factorising(equations)
        tol = _tolerance(vjp.output, chunk, needs)
        if tols is not None:
            tol = tols[:, None, None].clamp_max(tol)
        may_factorise = chunk.cost.product_dtype is None  # in float32 the matrix is too noisy
        return system.solve(equations, tol * size, may_factorise, tols is not None)

    rule.solver = solve
    return _Pulled(rule.pullback(vjp.output, vjp.cotangents, vjp.values), rule.residual)
