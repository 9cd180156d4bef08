"""Whether a sample's potentials may be too far off. See ``algorithm.refinement.find_loose``."""

import math

from ...algorithm.schedule import DEVIATIONS, NEGLIGIBLE_MASS, SENSITIVE_RTOL, Accuracy
from .adjoint import conjugate_gradients
from .blocks import LOG2_E
from .jit import routine
from .marginals import coupling_of
from .scratch import System, Work
from .simd import LANES, Vector, absolute, filled, if_less, load, minimum, store, total


@routine
def _misplaced(work: Work, j: int) -> Vector:
    """The masses that a plain step would move in eight columns."""
    if work.soft is None:
        return absolute(load(work.marginal, j) - load(work.b, j))
    return load(work.marginal, j) * absolute(load(work.soft.steps, j)) * (1 / LOG2_E)


@routine
def _iterate(work: Work, j: int) -> Vector:
    """``g / reg`` in eight columns, and 0 on padding."""
    bits = load(work.psi, j) + (load(work.log_v, j) - load(work.log_b, j))
    return if_less(0.0, load(work.b, j), bits * (1 / LOG2_E), 0.0)


@routine
def _pose(work: Work, system: System, error: float) -> None:
    """Make each column's error a source, and the heaviest column the sink of them all."""
    sources, heaviest = filled(work.b, 0.0), 0
    for j in range(0, work.width, LANES):
        source = _misplaced(work, j) + load(work.marginal, j) * error
        store(system.residual, j, source)
        store(system.allowed, j, source * 0.5)
        sources = sources + source
    for j in range(work.m):
        heaviest = j if work.marginal[j] > work.marginal[heaviest] else heaviest
    system.residual[heaviest] -= total(sources)
    system.allowed[heaviest] = math.inf


@routine
def _exceeds(work: Work, system: System, needed: Accuracy) -> bool:
    """Whether any of the bounds in ``system.unknowns`` is above what its column may have."""
    means = deviations = excess = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        means = means + load(work.marginal, j) * _iterate(work, j)
    mean = total(means)
    for j in range(0, work.width, LANES):
        deviations = deviations + load(work.marginal, j) * absolute(_iterate(work, j) - mean)
    deviation = total(deviations)
    for j in range(0, work.width, LANES):
        size = absolute(_iterate(work, j) - mean) + DEVIATIONS * deviation
        allowed = minimum(size * SENSITIVE_RTOL, needed.largest_error)
        is_off = if_less(absolute(load(system.unknowns, j)), allowed, 0.0, 1.0)
        excess = excess + if_less(NEGLIGIBLE_MASS, load(work.marginal, j), is_off, 0.0)
    return total(excess) > 0


@routine
def is_loose(work: Work, system: System, needed: Accuracy, tol: float, budget: int) -> bool:
    """For a sample whose plan is loaded. One that is not within ``tol`` promises nothing."""
    misplaced = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        misplaced = misplaced + _misplaced(work, j)
    error = 1.0 * total(misplaced)
    if work.m == 1 or error > 2 * tol:
        return False
    _pose(work, system, max(error, needed.least_error))
    left, _ = conjugate_gradients(work, system, coupling_of(work), budget, work.limits.huge * 1.0)
    return not left < math.inf or _exceeds(work, system, needed)
