"""First derivatives in bounded memory: the rule, run chunk by chunk on the fastest kernels."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..algorithm.adjoint import Adjoint, Equations, System
from ..algorithm.batch import Batch, Targets
from ..algorithm.derivatives import Gradients, Needs, Rule
from ..algorithm.potentials import complete
from ..core.precision import TIGHTEST_TOL, zero_nonfinite
from ..core.problem import Settings
from .forward import Tuned, taking

# The gradient of a plan or a potential is a difference of terms that are range(C) / reg times
# larger than itself, so their systems are solved this much further than tol.
_CANCELLATION = 1e-4
# In an unbalanced problem, each block of the plan has a mode whose eigenvalue is about reg / rho.
# Only the gradient in the weights sees it, and needs a residual this far below that.
_SLOW_MODE = 1e-4


def accumulate(
    field: str,
    batch: Batch,
    f: Tensor,
    g: Tensor,
    seeds: Sequence[Tensor],
    values: Tensor | None,
    targets: Targets,
) -> Tensor | None:
    """Give the gradients to ``targets``. They are in the order of ``Gradients``.

    Return each sample's residual, if a linear system was solved.
    """
    needs = Needs(*(target is not None for target in targets))
    if field not in ("linear", "regularized"):
        return _on_torch(field, batch, f, g, seeds, values, targets)

    settings, linear, in_cost = batch.settings, field == "linear", needs.x or needs.y
    # The slope at an empty bin needs that bin's potential, which engines do not compute.
    incomplete = any(
        needed and (not settings.may_read() or _has_inf(potential))
        for needed, potential in ((needs.a, f), (needs.b, g))
    )
    engine = None if needs.reg else taking(batch)
    if engine is None and not (linear or in_cost or needs.reg or incomplete):  # needs no cost
        _add(targets, Rule(batch.a, batch.b, batch.reg, f, g, settings, needs).regularized(*seeds))
        return None
    if engine is None or incomplete:
        guess = _guess(engine, batch, f, g) if engine and linear else None
        return _on_torch(field, batch, f, g, seeds, None, targets, incomplete, guess)

    in_weights = needs.a or needs.b
    in_a, in_b, residual = engine.pull_back(batch, f, g, seeds[0], linear, in_weights, targets[:2])
    _add(targets, Gradients(a=in_a, b=in_b))
    if batch.may_read() and math.isnan(residual.max()):
        rest = residual.isnan().nonzero()[:, 0]
        arguments = batch.select(rest), f[rest], g[rest], [seeds[0][rest]], None
        more = _on_torch(field, *arguments, _select(targets, rest))
        residual[rest] = 0 if more is None else more.to(residual.dtype)
    return residual


def _has_inf(potential: Tensor) -> bool:
    """The first test is the quicker, but a failed sample's NaN hides the answer from it."""
    return not potential.max().item() < math.inf and bool(potential.isposinf().any())


def _guess(engine: Tuned, batch: Batch, f: Tensor, g: Tensor) -> Tensor:
    """The adjoint's v where there is mass: up to a constant, the slope in b is ``g + reg v``."""
    in_b = engine.pull_back(batch, f, g, torch.ones_like(f[:, 0]), True, True, (None, None))[1]
    assert in_b is not None
    rescaled = in_b * batch.b.sum(-1, keepdim=True) / batch.a.sum(-1, keepdim=True)
    return zero_nonfinite((rescaled - g) / batch.reg[:, None])


def _on_torch(
    field: str,
    batch: Batch,
    f: Tensor,
    g: Tensor,
    seeds: Sequence[Tensor],
    values: Tensor | None,
    targets: Targets,
    incomplete: bool = False,
    guess: Tensor | None = None,
) -> Tensor | None:
    needs = Needs(*(target is not None for target in targets))
    # One product for a shared dense cost would sum the gradients that vmap wants apart.
    apart = batch.y is None and targets[0] is not None and len(targets[0].entries) > 1
    residuals = []
    for samples, chunk in batch.chunks(stored=apart):
        cost, a, b, reg, settings = chunk
        potentials = f[samples], g[samples]
        if incomplete:
            potentials = complete(chunk, *potentials)
        start = None if guess is None else guess[samples, None]
        solver = functools.partial(_iterate, _target(field, settings, needs, reg), start)
        kernel = functools.partial(cost.kernel, *potentials)
        rule = Rule(a, b, reg, *potentials, settings, needs, kernel, solver)
        own_values = None if values is None else values[samples]
        gradients = rule.pullback(field, [seed[samples] for seed in seeds], own_values)
        _add(_select(targets, samples), gradients)
        if rule.residual is not None:
            residuals.append(rule.residual)
    return torch.cat(residuals) if residuals else None


def _target(field: str, settings: Settings, needs: Needs, reg: Tensor) -> Tensor | float:
    """The relative residual at which a chunk's linear systems count as solved."""
    tol = settings.tol if field == "linear" else settings.tol * _CANCELLATION
    tightest = TIGHTEST_TOL[reg.dtype]
    if settings.balanced() or not (needs.a or needs.b):
        return max(tol, tightest)
    slowest = zero_nonfinite(reg[:, None, None]) / min(settings.rho_a, settings.rho_b)
    return (_SLOW_MODE * slowest).clamp(tightest, max(tol, tightest))


def _iterate(
    tol: Tensor | float, guess: Tensor | None, system: System, equations: Equations, scale: Tensor
) -> Adjoint:
    return system.solve(equations, tol * scale, guess)


def _select(targets: Targets, samples: slice | Tensor) -> Targets:
    return [None if target is None else target.select(samples) for target in targets]


def _add(targets: Targets, gradients: Gradients) -> None:
    for target, gradient in zip(targets, gradients, strict=True):
        if target is not None and gradient is not None:
            target.add(gradient)
