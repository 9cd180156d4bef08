"""An unbalanced sample, as a balanced one whose weights follow the iterate.

With ``x = g * scale`` and the softness ``eps / rho`` of each side, the plan's row sums are in
proportion to ``a * softmin**rate_a``, where ``softmin = sums / 2**phi`` and
``rate_a = softness_a / (1 + softness_a)``. Its column sums are to be in proportion to
``b * 2**(-softness_b * x)``. These *targets* are kept at unit mass, which is the best constant
shift of ``algorithm.iteration``. The shift and the true mass are found only at the end, in float64.

The *bases* are the targets as they were when the kernel was built, so that an iteration needs only
small exponents. A column whose mass is destroyed would underflow in the kernel. Its weight is
*lifted*, in ``log_b``, to the lightest that the kernel holds. That changes no potential unless some
row is as light, which ``sample.are_weights_faithful`` checks.
"""

import math

from ...algorithm.schedule import DRIFT, WIDEST_RATIO
from .blocks import GRID, LOG2_E, fill, multiply, sum_of
from .components import UNBALANCED
from .jit import routine, separate
from .pairs import cost_block
from .passes import in_parts, mine, part_of, take_least
from .scratch import Work
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    as_float64,
    exp2,
    exp2_secant,
    filled,
    fma,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    store,
    total,
)

RATE_A, SOFTNESS_B, DAMPING_B = range(3)  # the entries of `Soft.rates`

_WIDEST_STEP = math.log2(WIDEST_RATIO)


@UNBALANCED.function
def lift_columns(work: Work, scale: float) -> None:
    """Before a kernel is built: set the rates, the lifts and the columns' bases."""
    soft = work.soft
    softness_a, softness_b = soft.softness_a * LOG2_E / scale, soft.softness_b * LOG2_E / scale
    soft.rates[RATE_A] = softness_a / (1 + softness_a)
    soft.rates[SOFTNESS_B] = softness_b
    soft.rates[DAMPING_B] = 1 / (1 + softness_b)

    true_log_b, top = work.column_factors, -math.inf
    for j in range(0, work.width, LANES):
        store(true_log_b, j, log2(maximum(load(work.b, j), work.limits.tiny)))
    x = work.scaling  # until the lifted log_b is added again
    origin = x[0] - work.log_b[0]  # a constant in x would only cost digits
    for j in range(work.m):
        x[j] -= work.log_b[j] + origin
        top = max(top, true_log_b[j] - softness_b * x[j])
    log_base = soft.base_b
    for j in range(work.m):
        log_destroyed = softness_b * x[j] + top
        work.log_b[j] = max(true_log_b[j], log_destroyed - work.limits.depth / 2)
        log_base[j] = work.log_b[j] - log_destroyed
        work.scaling[j] = x[j] + work.log_b[j]
    for j in range(work.m, work.width):
        log_base[j] = -math.inf
    for j in range(0, work.width, LANES):
        store(soft.base_b, j, exp2(load(log_base, j)))
    multiply(soft.base_b, work.width, 1 / sum_of(soft.base_b, work.width))


@routine
def _heaviest_row(work: Work) -> int:
    """The one with the largest target."""
    logs, heaviest = work.row_factors, 0
    for i in range(0, work.n, LANES):
        log_a = log2(maximum(load(work.a, i), work.limits.tiny))
        store(logs, i, log_a + (work.phi[0] - load(work.phi, i)) * work.soft.rates[RATE_A])
    for i in range(work.n):
        heaviest = i if logs[i] > logs[heaviest] else heaviest
    return heaviest


@UNBALANCED.function
def anchor_targets(work: Work) -> None:
    """After a kernel is built: set the rows' bases, and note the iterate.

    Measured from the heaviest row, the exponents of those that matter are small and accurate.
    """
    soft, heaviest = work.soft, _heaviest_row(work)
    for j in range(0, work.width, LANES):
        store(soft.anchor, j, load(work.log_v, j))
    origin, unit = work.phi[heaviest], 1 / work.a[heaviest]
    for i in range(0, work.n, LANES):
        exponents = minimum((origin - load(work.phi, i)) * soft.rates[RATE_A], work.limits.depth)
        store(soft.base_a, i, load(work.a, i) * unit * exp2(exponents))
    multiply(soft.base_a, work.n, 1 / sum_of(soft.base_a, work.n))


@routine
def holds_the_weights(work: Work) -> bool:
    """False if one was too light for the dtype. Such a bin can still gain much of the mass."""
    lightest = 1.0
    for i in range(work.n):
        lightest = min(lightest, work.a[i])
    for j in range(work.m):
        lightest = min(lightest, work.b[j])
    return lightest > work.limits.tiny


@routine
def row_targets(work: Work, i: int, sums: Vector) -> Vector:
    """Those of eight rows, before they are brought to unit mass."""
    return load(work.soft.base_a, i) * exp2(log2(sums) * work.soft.rates[RATE_A])


@routine
def _fall(work: Work, j: int) -> Vector:
    """How far eight columns' ``log_v`` is below the anchor.

    It is bounded so that nothing overflows. Only a point that is outside the kernel's range, and so
    cannot be the last, is affected.
    """
    fall = load(work.soft.anchor, j) - load(work.log_v, j)
    bound = 2 * DRIFT * work.limits.depth / work.soft.rates[SOFTNESS_B]
    return minimum(maximum(fall, -bound), bound)


@UNBALANCED.function
def move_columns(work: Work, multiple: int) -> None:
    """Take this multiple of the last plain step, and set ``v`` and the columns' targets."""
    soft = work.soft
    widest = _WIDEST_STEP * soft.rates[DAMPING_B]
    for j in range(0, work.width, LANES):
        if multiple:
            step = load(soft.steps, j)
            amplified = minimum(maximum(step, -widest), widest) * (multiple - 1)
            store(work.log_v, j, load(work.log_v, j) + (step + amplified))
        store(work.v, j, exp2(load(work.log_v, j)))
        store(
            work.target_b, j, load(soft.base_b, j) * exp2(_fall(work, j) * soft.rates[SOFTNESS_B])
        )


@routine
def drift_of(work: Work, j: int, log_v: Vector) -> Vector:
    """How far from the kernel's anchor these ``log_v`` take the scalings, or the targets."""
    if not work.is_soft:
        return absolute(log_v)
    targets = absolute(log_v - load(work.soft.anchor, j)) * work.soft.rates[SOFTNESS_B]
    return maximum(targets, absolute(log_v))


@in_parts
def _find_depths(work: Work, index: int) -> None:
    """Put minus the largest ``log2(u K)`` of each column in ``column_factors``."""
    part, width = part_of(work, index), work.width
    depths = mine(part, work.column_factors)
    fill(depths, width, math.inf)
    for i in range(part.first, part.end, LANES):
        block, u = cost_block(work, part, i), load(work.u, i)
        store(work.row_factors, i, if_less(work.limits.tiny, u, log2(u), -math.inf))
        for k in range(LANES):
            for j in range(0, width, LANES):
                shifts = load(work.psi, j) + work.phi[i + k]
                exponent = fma(load(block, k * width + j), -work.scale[0], shifts)
                store(
                    depths, j, minimum(0.0 - (exponent + work.row_factors[i + k]), load(depths, j))
                )


@routine
def _reach_far_columns(work: Work) -> None:
    """Lengthen the steps of the columns whose sums have underflowed, from their largest entries.

    A balanced sample anneals from the cost that such a column pays. Here its mass may be destroyed,
    and the start ignores it.
    """
    _find_depths(work)
    take_least(work, work.column_factors, work.width)
    for j in range(work.m):
        depth = work.column_factors[j] - work.log_v[j] - work.limits.depth
        if work.marginal[j] <= work.limits.tiny and 0 < depth < math.inf:
            work.soft.steps[j] += depth * work.soft.rates[DAMPING_B]


@UNBALANCED.function
def compare_columns(work: Work) -> tuple[float, bool]:
    """Bring the plan to unit mass, and find the plain step. Return as ``sample.iteration``."""
    soft, tiny = work.soft, work.limits.tiny
    unit_a, unit_b = 1 / sum_of(work.target_a, work.n), 1 / sum_of(work.target_b, work.width)
    multiply(work.target_a, work.n, unit_a)
    multiply(work.u, work.n, unit_a)
    error = drift = lost = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        target = load(work.target_b, j) * unit_b
        marginal = maximum(load(work.marginal, j) * load(work.v, j) * unit_a, tiny)
        step = log2(maximum(target, tiny) / marginal) * soft.rates[DAMPING_B]
        store(work.target_b, j, target)
        store(work.marginal, j, marginal)
        store(soft.steps, j, step)
        error = error + load(work.b, j) * absolute(exp2(0.0 - step) - 1)
        drift = maximum(drift_of(work, j, load(work.log_v, j) + step), drift)
        lost = lost + if_less(tiny, marginal, 0.0, load(work.b, j))
    if work.kind != GRID and total(lost) > 0:
        _reach_far_columns(work)
    return total(error), largest(drift) <= DRIFT * work.limits.depth


@separate
def _soft_mean(weights: Pointer, values: Pointer, size: int, rate: float) -> float:
    """``log2(sum(weights * 2**(rate * values))) / rate``, which tends to the mean as that falls."""
    secants = powers = filled(weights, 0.0)
    for k in range(0, size, LANES):
        exponents = load(values, k) * rate
        secants = secants + load(weights, k) * load(values, k) * exp2_secant(exponents)
        powers = powers + load(weights, k) * exp2(exponents)
    excess = as_float64(rate) * total(secants)  # of the sum, over 1
    if abs(excess) > 0.5:
        return math.log2(as_float64(total(powers))) / rate
    return LOG2_E * total(secants) * (math.log1p(excess) / excess if excess else 1.0)


@UNBALANCED.function
def soft_value(work: Work) -> float:
    """A number that rises with the dual objective at its best shift."""
    soft, log_sums, falls = work.soft, work.row_factors, work.column_factors
    for i in range(0, work.n, LANES):
        store(log_sums, i, log2(load(work.sums, i)))
    for j in range(0, work.width, LANES):
        store(falls, j, _fall(work, j))
    from_rows = _soft_mean(soft.base_a, log_sums, work.n, soft.rates[RATE_A])
    return -from_rows - _soft_mean(soft.base_b, falls, work.width, soft.rates[SOFTNESS_B])


@UNBALANCED.function
def column_penalty(work: Work) -> float:
    """``rho KL(column sums, targets)`` in bits, for a soft constraint on the columns."""
    divergence = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        bits = load(work.soft.steps, j) / -work.soft.rates[DAMPING_B]
        excess = load(work.target_b, j) * exp2_secant(bits)
        divergence = divergence + bits * (load(work.marginal, j) - excess * LOG2_E)
    return as_float64(total(divergence)) / work.soft.rates[SOFTNESS_B]


@routine
def log_mass(
    weights: Pointer, potential: Pointer, places: Pointer, count: int, rate: float
) -> float:
    """``log(sum(weights * exp(-rate * potential)))`` over these places, in float64."""
    least, mass = math.inf, 0.0
    for k in range(count):
        least = min(least, potential[places[k]])
    for k in range(count):
        mass += weights[places[k]] * math.exp(rate * (least - potential[places[k]]))
    return math.log(mass) - rate * least


@routine
def dual_term(potential: float, softness: float) -> float:
    """As ``algorithm.marginals.Marginal.dual_term``."""
    return -math.expm1(-softness * potential) / softness if softness else potential


@routine
def mass_ratio(potential: float, softness: float) -> float:
    """As ``algorithm.marginals.Marginal.ratio``."""
    return math.exp(-softness * potential) if softness else 1.0


@routine
def softness_of(work: Work) -> tuple[float, float]:
    """``1 / rho`` of each side."""
    return work.soft.softness_a, work.soft.softness_b


@routine
def coupling_of(work: Work) -> float:
    """The product of the two sides' dampings, at the kernel's scale."""
    if not work.is_soft:
        return 1.0
    return (1 - work.soft.rates[RATE_A]) * work.soft.rates[DAMPING_B]
