"""First derivatives, in bounded memory.

The two losses go to a tuned engine's fused kernel. Everything else, and what that kernel leaves,
goes to ``algorithm.derivatives.Rule`` a chunk at a time. The engine then solves only its system.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import fields
from ..algorithm.adjoint import Adjoint, EngineSolver, Equations, System
from ..algorithm.batch import Batch, Chunk, Samples, Table
from ..algorithm.derivatives import LOSSES, Gradients, Needs, Rule
from ..algorithm.marginals import greatest_softness
from ..core.precision import TIGHTEST_TOL, zero_nonfinite
from ..core.problem import Settings
from ..costs.dense import SharedDense
from ..kernels.base import Engine
from .engines import engine_for

# The gradient of a plan or a potential is a difference of terms that are range(C) / reg times
# larger than itself, so their systems are solved this much further than tol.
_CANCELLATION = 1e-4
# In an unbalanced problem, each block of the plan has a mode whose eigenvalue is about reg / rho.
# Only the gradient in the weights sees it, and needs a residual this far below that.
_SLOW_MODE = 1e-4

# From these sizes on, torch solves the systems of a shared cost as fast as Numba does, or faster.
_SHARING_SAMPLES = 8
_SHARED_PAIRS = 2**16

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


class Output(NamedTuple):
    """A field of a solved batch, and the seeds of its vector-Jacobian product."""

    field: str
    f: Tensor
    g: Tensor
    seeds: Sequence[Tensor]
    values: Tensor | None
    """Those of ``apply``."""

    def select(self, samples: Samples) -> "Output":
        seeds = [seed[samples] for seed in self.seeds]
        values = None if self.values is None else self.values[samples]
        return Output(self.field, self.f[samples], self.g[samples], seeds, values)


def accumulate(batch: Batch, output: Output, destinations: Destinations) -> Tensor | None:
    """Deliver the gradients. Return each sample's residual, if a linear system was solved."""
    needs, engine = destinations.needs(), engine_for(batch)
    can_find_empty_bins = batch.may_route() or not (needs.a or needs.b)
    if engine and output.field in LOSSES and not needs.reg and can_find_empty_bins:
        return _by_kernel(engine, batch, output, destinations)
    return _by_rule(batch, output, destinations)


def _by_kernel(engine: Engine, batch: Batch, output: Output, destinations: Destinations) -> Tensor:
    needs, (seed,) = destinations.needs(), output.seeds
    in_a, in_b, residual, declined = engine.pull_back(
        batch,
        output.f,
        output.g,
        seed,
        of_linear=output.field == "linear",
        in_weights=needs.a or needs.b,
        targets=(destinations.x, destinations.y),
    )

    # The slope at an empty bin needs that bin's potential, which engines do not compute. So the
    # rule finds all the slopes of such a sample. It adds them, and the engine's must be zero.
    incomplete = _lacks_potentials(output, needs)
    if incomplete is None:
        destinations.add(Gradients(a=in_a, b=in_b))
    else:
        assert in_a is not None and in_b is not None
        kept = ~incomplete[:, None]
        destinations.add(Gradients(a=in_a.where(kept, 0), b=in_b.where(kept, 0)))
        weights = Destinations(a=destinations.a, b=destinations.b)
        _hand_on(batch, output, weights, incomplete & ~declined, residual)
    if batch.may_route():
        _hand_on(batch, output, destinations, declined, residual)
    return residual


def _hand_on(
    batch: Batch, output: Output, destinations: Destinations, mask: Tensor, residual: Tensor
) -> None:
    """Add the rule's gradients for the samples in ``mask``, and overwrite their residuals."""
    if not mask.any():
        return
    samples = mask.nonzero()[:, 0]
    own = _by_rule(batch.select(samples), output.select(samples), destinations.select(samples))
    residual[samples] = 0 if own is None else own.to(residual.dtype)


def _lacks_potentials(output: Output, needs: Needs) -> Tensor | None:
    """The samples with an empty bin on a side whose gradient is wanted; None if there is none."""
    lacking = None
    for needed, potential in ((needs.a, output.f), (needs.b, output.g)):
        # This test is the quicker, though a failed sample's NaN also gets past it.
        if needed and not potential.max().item() < math.inf:
            own = potential.isposinf().any(-1)
            lacking = own if lacking is None else lacking | own
    return lacking if lacking is not None and lacking.any() else None


def _by_rule(batch: Batch, output: Output, destinations: Destinations) -> Tensor | None:
    settings, needs = batch.settings, destinations.needs()
    # The other fields come with their potentials completed.
    must_complete = output.field in LOSSES and (needs.a or needs.b)
    if must_complete and settings.may_read():
        must_complete = _lacks_potentials(output, needs) is not None
    if output.field == "regularized" and not (needs.x or needs.y or needs.reg or must_complete):
        rule = Rule(batch.a, batch.b, batch.reg, output.f, output.g, settings, needs)
        destinations.add(rule.regularized(*output.seeds))  # which needs no cost
        return None

    engine = engine_for(batch) if settings.may_read() else None
    is_plan = output.field == "plan"
    chunks = batch.chunks(
        stored=is_plan,
        apart=destinations.x is not None and len(destinations.x.entries) > 1,
        extra=_PLAN_TEMPORARIES * batch.pairs if is_plan else 0,
    )
    residuals = []
    for samples, chunk in chunks:
        own = output.select(samples)
        f, g = fields.complete(chunk, own.f, own.g) if must_complete else (own.f, own.g)
        engine_solver = None
        if engine and not _torch_is_faster(chunk):
            engine_solver = functools.partial(engine.solve_system, batch.select(samples), g)
        rule = _rule_for(chunk, f, g, own.field, needs, engine_solver)
        destinations.select(samples).add(rule.pullback(own.field, own.seeds, own.values))
        if rule.residual is not None:
            residuals.append(rule.residual)
    return torch.cat(residuals) if residuals else None


def _torch_is_faster(chunk: Chunk) -> bool:
    """Whether one large matrix product serves all the samples, which an engine takes in turn."""
    (samples, n), m = chunk.a.shape, chunk.b.shape[1]
    is_large = samples >= _SHARING_SAMPLES and n * m > _SHARED_PAIRS
    return isinstance(chunk.cost, SharedDense) and is_large


def _tolerance(field: str, settings: Settings, needs: Needs, reg: Tensor) -> Tensor | float:
    """The relative residual at which a chunk's linear systems count as solved."""
    tol = settings.tol if field == "linear" else settings.tol * _CANCELLATION
    tightest = TIGHTEST_TOL[reg.dtype]
    if settings.balanced() or not (needs.a or needs.b):
        return max(tol, tightest)
    slowest = zero_nonfinite(reg[:, None, None]) * greatest_softness(settings)
    return (_SLOW_MODE * slowest).clamp(tightest, max(tol, tightest))


def _rule_for(
    chunk: Chunk, f: Tensor, g: Tensor, field: str, needs: Needs, engine: EngineSolver | None
) -> Rule:
    tol = _tolerance(field, chunk.settings, needs, chunk.reg)

    def solve(system: System, equations: Equations, size: Tensor) -> Adjoint:
        return system.solve(equations, tol * size, engine)

    return Rule(
        a=chunk.a,
        b=chunk.b,
        reg=chunk.reg,
        f=f,
        g=g,
        settings=chunk.settings,
        needs=needs,
        make_kernel=functools.partial(chunk.cost.kernel, f, g),
        solver=solve,
    )
