"""Anderson's extrapolation within a trust region, as in ``algorithm.accelerators``."""

from typing import NamedTuple

from ...algorithm.schedule import (
    FIRST_RADIUS,
    GROWTH,
    HISTORY,
    LEAST_RADIUS,
    LONGEST_STEP,
    NOISE,
    PLATEAU_BIAS,
    PLATEAU_RIDGE,
    RIDGE,
    SHRINKAGE,
    STEEPEST_LINK,
)
from .blocks import LOG2_E, clear
from .components import GRIDS
from .grid import chain
from .jit import routine
from .marginals import RATE_A, coupling_of, drift_of
from .scratch import HISTORY_ROWS, history_in
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    at,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    sqrt,
    store,
    total,
)
from .tiles import add_rows, row_dots
from .work import AndersonMemory, Work

# In partial transport a column may have to creep up to the level, and any step past it is undone.
_LEAST_PARTIAL_RADIUS = 0.01


class TrustRegion(NamedTuple):
    """The numbers that go with the vectors of an ``AndersonMemory``."""

    differences: int
    """How many differences between plain steps are recorded; -1 before a kernel's first step."""
    radius: float
    """The most by which an extrapolation may change an entry of ``log_v``."""
    last_jump: float
    """The most by which the last one did."""
    least_value: float
    """The dual objective that an accelerated round must reach to be accepted."""


@routine
def new_history(work: Work) -> TrustRegion:
    history = history_in(work.shared, work.width)
    clear(history.end_changes, HISTORY_ROWS * work.width)
    for k in range(LANES):
        history.lanes[k] = k
    return TrustRegion(-1, FIRST_RADIUS * LOG2_E, 0.0, 0.0)


@routine
def forget_history(trust: TrustRegion) -> TrustRegion:
    """For a new kernel, to which the recorded steps do not apply."""
    return TrustRegion(-1, trust.radius, 0.0, trust.least_value)


@routine
def _averaging_steps(work: Work) -> Vector:
    """Put half of ``f - g`` in ``work.row_factors``, and return its mean under ``b``."""
    origin = work.phi[0] - work.psi[0]
    mean = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        whole = load(work.phi, j) - load(work.psi, j) - origin
        gap = whole + (load(work.log_b, j) - load(work.log_v, j) - log2(load(work.sums, j)))
        if work.is_soft:  # f is damped
            undamped = load(work.phi, j) - work.phi[0] - log2(load(work.sums, j))
            gap = gap - undamped * work.soft.rates[RATE_A]
        half = if_less(0.0, load(work.b, j), 0.5 * gap, 0.0)
        store(work.row_factors, j, half)
        mean = mean + half * load(work.b, j)
    return filled(work.b, total(mean))


@routine
def accept(
    work: Work, trust: TrustRegion, value: float, averages: bool
) -> tuple[TrustRegion, float]:
    """Record the plain step from the last iteration. Also return the largest ``drift_of`` its end.

    Args:
        value: The dual objective at that iteration.
        averages: Step to the mean of ``f`` and ``g`` instead, which suits a self term.
    """
    history, width = history_in(work.shared, work.width), work.width
    slot = max(trust.differences, 0) % HISTORY
    drift = filled(work.b, 0.0)
    mean = _averaging_steps(work) if averages else filled(work.b, 0.0)
    for j in range(0, width, LANES):
        b = load(work.b, j)
        if averages:
            step = if_less(0.0, b, load(work.row_factors, j) - mean, 0.0)
        elif work.is_soft:
            step = load(work.soft.steps, j)
        else:
            step = log2(load(work.ratio, j))
        end, residual = load(work.log_v, j) + step, step * sqrt(b)
        store(history.end_changes, slot * width + j, load(history.end, j) - end)
        store(history.residual_changes, slot * width + j, residual - load(history.residual, j))
        store(history.end, j, end)
        store(history.residual, j, residual)
        drift = maximum(drift_of(work, j, end), drift)
    radius = min(max(trust.radius, GROWTH * trust.last_jump), LONGEST_STEP * work.limits.depth)
    least_value = value - 4.0 * NOISE * work.limits.eps
    return TrustRegion(trust.differences + 1, radius, 0.0, least_value), largest(drift)


@routine
def reject(work: Work, trust: TrustRegion) -> TrustRegion:
    """Forget the differences. If an extrapolation was at fault, shrink the radius."""
    least_radius = _LEAST_PARTIAL_RADIUS if work.is_partial else LEAST_RADIUS
    shrunk = trust.last_jump / SHRINKAGE + least_radius * LOG2_E
    return TrustRegion(0, shrunk if trust.differences > 0 else trust.radius, 0.0, trust.least_value)


@routine
def take_plain_step(work: Work) -> None:
    """Set ``work.log_v`` to the end of the last plain step that was accepted."""
    end = history_in(work.shared, work.width).end
    for j in range(0, work.width, LANES):
        store(work.log_v, j, load(end, j))


@routine
def _in_lane(history: AndersonMemory, k: int, there: Vector, elsewhere: Vector) -> Vector:
    """Lane ``k`` of ``there``, and the other lanes of ``elsewhere``."""
    return if_less(absolute(load(history.lanes, 0) - k), 0.5, there, elsewhere)


@routine
def _mixture(history: AndersonMemory, width: int, differences: int) -> Vector:
    """The least-squares weight of each difference, by Gauss-Jordan elimination."""
    slot, used = (differences - 1) % HISTORY, min(differences, HISTORY)
    changes, gram, system = history.residual_changes, history.gram, history.system
    lanes, zero = load(history.lanes, 0), filled(gram, 0.0)

    store(gram, slot * LANES, row_dots(changes, width, at(changes, slot * width)))
    for k in range(used):
        gram[k * LANES + slot] = gram[slot * LANES + k]
    overlaps = row_dots(changes, width, history.residual)
    energy = total(if_less(lanes, HISTORY, 0.0, overlaps))  # the last lane is the residual's own
    for k in range(used):
        column = load(gram, k * LANES)
        ridged = column * (1 + RIDGE) + PLATEAU_RIDGE * energy
        store(system, k * LANES, _in_lane(history, k, ridged, column))
    bias = _in_lane(history, slot, zero + PLATEAU_BIAS * energy, zero)
    store(system, used * LANES, overlaps - bias)

    for k in range(used):
        factors = _in_lane(history, k, zero - 1.0, load(system, k * LANES)) / system[k * LANES + k]
        for other in range((k + 1) * LANES, (used + 1) * LANES, LANES):
            column = _in_lane(history, k, zero, load(system, other))
            store(system, other, column - factors * system[other + k])
    return if_less(lanes, used, load(system, used * LANES), 0.0)


@GRIDS.function
def _add_chain_step(work: Work, history: AndersonMemory, weights: Pointer, jump: Pointer) -> None:
    """On a fine line, add the preconditioned step for the residual that the mixture leaves."""
    chain.measure(work)
    left = work.column_factors
    clear(left, work.width)
    add_rows(history.residual_changes, work.width, weights, left)
    for j in range(0, work.width, LANES):
        steps = (load(history.residual, j) - load(left, j)) / sqrt(load(work.b, j))
        store(left, j, steps * load(work.target_b, j))
    chain.add_solution(work, left, coupling_of(work), STEEPEST_LINK * LOG2_E, jump)


@routine
def extrapolate(work: Work, trust: TrustRegion) -> TrustRegion:
    """Set ``work.log_v`` to the extrapolated iterate."""
    history, width = history_in(work.shared, work.width), work.width
    mixture = _mixture(history, width, trust.differences)
    jump, weights = work.log_v, history.system  # the old contents of both are done with
    clear(jump, width)
    if total(absolute(mixture)) < 1 / work.limits.eps:  # NaN fails this too
        store(weights, 0, mixture)
        add_rows(history.end_changes, width, weights, jump)
        if chain.applies(work):
            _add_chain_step(work, history, weights, jump)
    sizes = filled(jump, 0.0)
    for j in range(0, width, LANES):
        sizes = maximum(absolute(load(jump, j)), sizes)
    size = largest(sizes)
    shrink = trust.radius / size if size > trust.radius else 1.0
    for j in range(0, width, LANES):
        store(work.log_v, j, load(history.end, j) + load(jump, j) * shrink)
    return TrustRegion(trust.differences, trust.radius, size * shrink, trust.least_value)
