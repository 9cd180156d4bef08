"""An unbalanced sample, iterated as a balanced one whose weights follow the iterate.

With ``x = g * scale`` and the softness ``eps / rho`` of each side, the marginals that an iteration
fits are its *targets*::

    target_a = a * (sums / 2**phi)**rate_a        rate_a = softness_a / (1 + softness_a)
    target_b = b * 2**(-softness_b * x)

Both are kept at unit mass, which is the best constant shift of translation-invariant Sinkhorn. That
shift and the plan's true mass are found only at the end, in float64.

The *bases* are the targets as they were when the kernel was built, and the *anchor* is ``log_v``
then. An iteration computes the targets from those, and so needs only small exponents.

A column whose mass is destroyed would underflow in the kernel. So its weight in ``log_b`` is
*lifted* to the lightest that the kernel holds. That changes no potential unless some row is as
light. ``sample.are_weights_faithful`` checks that no lifted column has a share in any row, and the
sample is declined if one has.
"""

import math

from ...algorithm.schedule import DRIFT, WIDEST_RATIO
from .blocks import GRID, LOG2_E, fill, multiply, normalise, sum_of
from .components import UNBALANCED
from .jit import routine, separate
from .pairs import cost_block
from .passes import in_parts, own_copy, part_of, take_least
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    as_float64,
    clamp,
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
from .work import Work

RATE_A, SOFTNESS_B, DAMPING_B = range(3)  # the entries of `Soft.rates`

_WIDEST_STEP = math.log2(WIDEST_RATIO)


@routine
def log_weights(work: Work, weights: Pointer, k: int) -> Vector:
    """``log2`` of eight weights. It is finite on padding too."""
    return log2(maximum(load(weights, k), work.limits.tiny))


# Building a kernel


@UNBALANCED.function
def prepare_columns(work: Work, scale: float) -> None:
    """Before a kernel is built: set the rates, the lifted ``log_b`` and the columns' bases."""
    softness_b = _set_rates(work, scale)
    x, true_log_b = work.scaling, work.column_factors
    constant = x[0] - work.log_b[0]  # which would only cost digits
    for j in range(work.m):
        x[j] -= work.log_b[j] + constant
    for j in range(0, work.width, LANES):
        store(true_log_b, j, log_weights(work, work.b, j))
    _lift_columns(work, x, true_log_b, softness_b)
    for j in range(work.m):
        work.scaling[j] = x[j] + work.log_b[j]


@routine
def _set_rates(work: Work, scale: float) -> float:
    """Set ``Soft.rates`` for this scale. Return the columns' softness, in float64."""
    soft = work.soft
    softness_a, softness_b = soft.softness_a * LOG2_E / scale, soft.softness_b * LOG2_E / scale
    soft.rates[RATE_A] = softness_a / (1 + softness_a)
    soft.rates[SOFTNESS_B] = softness_b
    soft.rates[DAMPING_B] = 1 / (1 + softness_b)
    return softness_b


@routine
def _lift_columns(work: Work, x: Pointer, true_log_b: Pointer, softness: float) -> None:
    """Set ``log_b`` so that no target is lighter than the kernel holds, and ``base_b`` to those."""
    log_heaviest, bases = -math.inf, work.soft.base_b
    for j in range(work.m):
        log_heaviest = max(log_heaviest, true_log_b[j] - softness * x[j])
    fill(bases, work.width, -math.inf)  # their logarithms at first
    for j in range(work.m):
        bits_destroyed = softness * x[j] + log_heaviest
        work.log_b[j] = max(true_log_b[j], bits_destroyed - work.limits.depth / 2)
        bases[j] = work.log_b[j] - bits_destroyed
    for j in range(0, work.width, LANES):
        store(bases, j, exp2(load(bases, j)))
    normalise(bases, work.width)


@UNBALANCED.function
def anchor_targets(work: Work) -> None:
    """After a kernel is built: set the anchor and the rows' bases.

    Measured from the heaviest row, the exponents of those that matter are small and accurate.
    """
    soft, heaviest = work.soft, _heaviest_row(work)
    for j in range(0, work.width, LANES):
        store(soft.anchor, j, load(work.log_v, j))
    origin, unit = work.phi[heaviest], 1 / work.a[heaviest]
    for i in range(0, work.n, LANES):
        exponents = minimum((origin - load(work.phi, i)) * soft.rates[RATE_A], work.limits.depth)
        store(soft.base_a, i, load(work.a, i) * unit * exp2(exponents))
    normalise(soft.base_a, work.n)


@routine
def _heaviest_row(work: Work) -> int:
    """The row with the largest target."""
    log_targets, heaviest = work.row_factors, 0
    for i in range(0, work.n, LANES):
        bits_gained = (work.phi[0] - load(work.phi, i)) * work.soft.rates[RATE_A]
        store(log_targets, i, log_weights(work, work.a, i) + bits_gained)
    for i in range(work.n):
        heaviest = i if log_targets[i] > log_targets[heaviest] else heaviest
    return heaviest


# An iteration: the columns move, the rows take their targets, and the columns are compared


@UNBALANCED.function
def move_columns(work: Work, step_multiple: int) -> None:
    """Take this multiple of the last plain step, and set ``v`` and the columns' targets."""
    soft = work.soft
    widest = _WIDEST_STEP * soft.rates[DAMPING_B]
    for j in range(0, work.width, LANES):
        if step_multiple:
            step = load(soft.steps, j)
            over_relaxation = clamp(step, -widest, widest) * (step_multiple - 1)
            store(work.log_v, j, load(work.log_v, j) + (step + over_relaxation))
        store(work.v, j, exp2(load(work.log_v, j)))
        growth = exp2(_below_anchor(work, j) * soft.rates[SOFTNESS_B])
        store(work.target_b, j, load(soft.base_b, j) * growth)


@routine
def _below_anchor(work: Work, j: int) -> Vector:
    """``anchor - log_v`` in eight columns.

    It is bounded so that no target overflows. The bound affects only an iterate that is outside the
    kernel's range, and so cannot be the last.
    """
    bound = 2 * DRIFT * work.limits.depth / work.soft.rates[SOFTNESS_B]
    return clamp(load(work.soft.anchor, j) - load(work.log_v, j), -bound, bound)


@routine
def row_targets(work: Work, i: int, sums: Vector) -> Vector:
    """The targets of eight rows with these ``K v``, before they are brought to unit mass."""
    return load(work.soft.base_a, i) * exp2(log2(sums) * work.soft.rates[RATE_A])


@UNBALANCED.function
def compare_columns(work: Work) -> tuple[float, bool]:
    """Find the plain step. Return the error, and whether that step is in the kernel's range."""
    _bring_to_unit_mass(work)
    soft, tiny = work.soft, work.limits.tiny
    errors = drifts = underflowed = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        b, marginal = load(work.b, j), load(work.marginal, j)
        step = log2(maximum(load(work.target_b, j), tiny) / marginal) * soft.rates[DAMPING_B]
        store(soft.steps, j, step)
        errors = errors + b * absolute(exp2(0.0 - step) - 1)
        drifts = maximum(drift_of(work, j, load(work.log_v, j) + step), drifts)
        underflowed = underflowed + if_less(tiny, marginal, 0.0, b)
    if work.kind != GRID and total(underflowed) > 0:
        _lengthen_underflowed_steps(work)
    return total(errors), largest(drifts) <= DRIFT * work.limits.depth


@routine
def _bring_to_unit_mass(work: Work) -> None:
    """Scale both targets and the plan, and turn ``marginal`` from ``K' u`` into column sums."""
    unit = 1 / sum_of(work.target_a, work.n)
    multiply(work.target_a, work.n, unit)
    multiply(work.u, work.n, unit)
    normalise(work.target_b, work.width)
    for j in range(0, work.width, LANES):
        column_sums = load(work.marginal, j) * load(work.v, j) * unit
        store(work.marginal, j, maximum(column_sums, work.limits.tiny))


@routine
def drift_of(work: Work, j: int, log_v: Vector) -> Vector:
    """By how many bits these ``log_v`` move ``v``, or the targets, from those of the kernel."""
    if not work.is_soft:
        return absolute(log_v)
    of_targets = absolute(log_v - load(work.soft.anchor, j)) * work.soft.rates[SOFTNESS_B]
    return maximum(of_targets, absolute(log_v))


@routine
def _lengthen_underflowed_steps(work: Work) -> None:
    """For the columns whose sums have underflowed, estimate them by their largest entries.

    Only an unbalanced sample has such columns, since its start ignores the far ones whose mass may
    be destroyed.
    """
    _find_column_depths(work)
    take_least(work, work.column_factors, work.width)
    for j in range(work.m):
        bits_below_tiny = work.column_factors[j] - work.log_v[j] - work.limits.depth
        if work.marginal[j] <= work.limits.tiny and 0 < bits_below_tiny < math.inf:
            work.soft.steps[j] += bits_below_tiny * work.soft.rates[DAMPING_B]


@in_parts
def _find_column_depths(work: Work, index: int) -> None:
    """Put the least ``-log2(u K)`` of each column in ``column_factors``."""
    part, width, log_u = part_of(work, index), work.width, work.row_factors
    depths = own_copy(part, work.column_factors)
    fill(depths, width, math.inf)
    for i in range(part.first, part.end, LANES):
        block, u = cost_block(work, part, i), load(work.u, i)
        store(log_u, i, if_less(work.limits.tiny, u, log2(u), -math.inf))
        for k in range(LANES):
            for j in range(0, width, LANES):
                shifts = load(work.psi, j) + work.phi[i + k]
                log_kernel = fma(load(block, k * width + j), -work.scale[0], shifts)
                store(depths, j, minimum(0.0 - (log_kernel + log_u[i + k]), load(depths, j)))


# The objective


@UNBALANCED.function
def dual_value(work: Work) -> float:
    """A number that rises with the dual objective at its best shift."""
    soft, log_sums, below_anchor = work.soft, work.row_factors, work.column_factors
    for i in range(0, work.n, LANES):
        store(log_sums, i, log2(load(work.sums, i)))
    for j in range(0, work.width, LANES):
        store(below_anchor, j, _below_anchor(work, j))
    of_rows = _exponential_mean(soft.base_a, log_sums, work.n, soft.rates[RATE_A])
    of_columns = _exponential_mean(soft.base_b, below_anchor, work.width, soft.rates[SOFTNESS_B])
    return -of_rows - of_columns


@separate
def _exponential_mean(weights: Pointer, values: Pointer, size: int, rate: float) -> float:
    """``log2(sum(weights * 2**(rate * values))) / rate``. At a rate of 0 it is the plain mean."""
    secants = powers = filled(weights, 0.0)
    for k in range(0, size, LANES):
        exponents = load(values, k) * rate
        secants = secants + load(weights, k) * load(values, k) * exp2_secant(exponents)
        powers = powers + load(weights, k) * exp2(exponents)
    excess = as_float64(rate) * total(secants)  # the sum less 1, without cancellation
    if abs(excess) > 0.5:
        return math.log2(as_float64(total(powers))) / rate
    return LOG2_E * total(secants) * (math.log1p(excess) / excess if excess else 1.0)


@UNBALANCED.function
def column_penalty(work: Work) -> float:
    """``rho KL(column sums, targets)`` in bits, for a soft constraint on the columns."""
    divergence = filled(work.b, 0.0)
    for j in range(0, work.width, LANES):
        log_ratio = load(work.soft.steps, j) / -work.soft.rates[DAMPING_B]
        excess_per_bit = load(work.target_b, j) * exp2_secant(log_ratio)
        divergence = divergence + log_ratio * (load(work.marginal, j) - excess_per_bit * LOG2_E)
    return as_float64(total(divergence)) / work.soft.rates[SOFTNESS_B]


# Formulas in float64 and in the cost's units, which hold for balanced samples too


@routine
def log_mass(
    weights: Pointer, potential: Pointer, places: Pointer, count: int, rate: float
) -> float:
    """``log(sum(weights * exp(-rate * potential)))`` over these places."""
    least, mass = math.inf, 0.0
    for k in range(count):
        least = min(least, potential[places[k]])
    for k in range(count):
        mass += weights[places[k]] * math.exp(rate * (least - potential[places[k]]))
    return math.log(mass) - rate * least


@routine
def dual_term(potential: float, softness: float) -> float:
    """One bin's term of the dual objective, over its weight: ``rho (1 - exp(-f / rho))``."""
    return -math.expm1(-softness * potential) / softness if softness else potential


@routine
def mass_ratio(potential: float, softness: float) -> float:
    """The mass that a bin moves, over its weight: ``exp(-f / rho)``."""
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
