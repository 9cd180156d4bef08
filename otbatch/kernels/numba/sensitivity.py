"""Whether a sample's potentials may be too far off. See ``algorithm.looseness``."""

import math
import sys
from typing import NamedTuple

from ...algorithm.schedule import NEGLIGIBLE_MASS, NOISE, SYSTEM_SHARE, linear_gradient_scale
from .adjoint import conjugate_gradients
from .blocks import LOG2_E
from .components import OTHER_GRADIENTS
from .jit import routine
from .marginals import coupling_of
from .simd import (
    LANES,
    Vector,
    absolute,
    as_float64,
    filled,
    if_less,
    largest,
    load,
    maximum,
    minimum,
    store,
    total,
)
from .work import AdjointMemory, Work

_ROUNDING = NOISE * sys.float_info.epsilon

_linear_gradient_scale = routine(linear_gradient_scale)


class Accuracy(NamedTuple):
    """What a sensitive output needs."""

    relative: float
    """This and ``absolute`` are its ``schedule.Allowance``. They are 0 if it is not sensitive."""
    absolute: float
    tol: float
    tightest_tol: float
    """No smaller error can be measured in the kernel's dtype."""


@routine
def _column_errors(work: Work, j: int) -> Vector:
    """The marginal error of eight columns: the mass that a plain step would move."""
    if not work.is_soft:
        return absolute(load(work.marginal, j) - load(work.b, j))
    return load(work.marginal, j) * absolute(load(work.soft.steps, j)) * (1 / LOG2_E)


@routine
def _potential(work: Work, j: int) -> Vector:
    """``g / reg`` in eight columns, and 0 on padding."""
    bits = load(work.psi, j) + (load(work.log_v, j) - load(work.log_b, j))
    return if_less(0.0, load(work.b, j), bits * (1 / LOG2_E), 0.0)


@routine
def _pose(work: Work, system: AdjointMemory, error: float) -> None:
    """The right-hand side: each column's error, and minus their sum in the heaviest column."""
    sources, heaviest = filled(work.b, 0.0), 0
    for j in range(0, work.width, LANES):
        source = _column_errors(work, j) + load(work.marginal, j) * error
        store(system.residual, j, source)
        store(system.allowed, j, source * 0.5)
        sources = sources + source
    for j in range(work.m):
        heaviest = j if work.marginal[j] > work.marginal[heaviest] else heaviest
    system.residual[heaviest] -= total(sources)
    system.allowed[heaviest] = math.inf


@routine
def _headroom(work: Work, system: AdjointMemory, needed: Accuracy, max_size: float) -> float:
    """By what factor the bounds in ``system.unknowns`` could grow; 0 if any is too large."""
    means = deviations = distances = count = bounds = used = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        means = means + load(work.marginal, j) * _potential(work, j)
    mean = total(means)
    for j in range(0, work.width, LANES):
        masses, distance = load(work.marginal, j), absolute(_potential(work, j) - mean)
        deviations = deviations + masses * distance
        distances = distances + if_less(NEGLIGIBLE_MASS, masses, distance, 0.0)
        count = count + if_less(NEGLIGIBLE_MASS, masses, 1.0, 0.0)
    mean_distance = total(distances) / total(count)
    for j in range(0, work.width, LANES):
        masses, size = load(work.marginal, j), absolute(_potential(work, j) - mean) + mean_distance
        size = minimum(size, max_size)
        bound = if_less(NEGLIGIBLE_MASS, masses, absolute(load(system.unknowns, j)), 0.0)
        used = maximum(bound / minimum(size * needed.relative, needed.absolute), used)
        bounds = bounds + masses * bound
    by_mass = total(bounds) / (2 * needed.relative * total(deviations))
    most_used = max(by_mass, as_float64(largest(used)))
    return 1.0 / most_used if by_mass <= 1 and most_used <= 1 else 0.0


@routine
def _largest_bound(work: Work, system: AdjointMemory) -> float:
    """The largest of ``system.unknowns``, among the columns whose mass counts."""
    bounds = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        bound = absolute(load(system.unknowns, j))
        bounds = maximum(if_less(NEGLIGIBLE_MASS, load(work.marginal, j), bound, 0.0), bounds)
    return as_float64(largest(bounds))


@OTHER_GRADIENTS.function
def system_tolerance(
    work: Work, system: AdjointMemory, needed: Accuracy, size: float, loss: float, budget: int
) -> float:
    """The residual that the adjoint system may keep; 0 if the potentials need more iterations.

    The sample's plan must be loaded.

    Args:
        size: About that of ``g / reg``. At a large rho its rounding shows in the error.
        loss: As in ``schedule.linear_gradient_scale``; inf for the other outputs.
    """
    errors = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        errors = errors + _column_errors(work, j)
    error = as_float64(total(errors))
    if work.m == 1 or error > 2 * (needed.tol + _ROUNDING * size):
        return math.inf
    error = max(error, needed.tightest_tol)
    _pose(work, system, error)
    left, _ = conjugate_gradients(
        work, system, coupling_of(work), budget, as_float64(work.limits.huge)
    )
    if not left < math.inf:
        return 0.0
    max_size = _linear_gradient_scale(loss, _largest_bound(work, system) / error)
    return SYSTEM_SHARE * error * _headroom(work, system, needed, max_size)
