"""Two results that the plain formula would lose at the ends of a dtype's range."""

import math

from .blocks import LOG2_E, DtypeLimits
from .jit import routine
from .simd import Vector, absolute, if_less, maximum

_ROUNDINGS = 8  # in units of eps, that a product of a few rounded factors can gather


@routine
def sum_or_zero(term: Vector, other: Vector, limits: DtypeLimits) -> Vector:
    """``term + other``, and exactly 0 where they cancel to within their rounding.

    A saturated matrix then passes exactly no gradient, as a saturated softmax does. The Adam
    optimiser would scale up any noise that was left in its place.
    """
    result = term + other
    return if_less(absolute(result), absolute(term) * limits.eps * _ROUNDINGS, 0.0, result)


@routine
def finite_logs(logs: Vector, cost: Vector, scale: float, limits: DtypeLimits) -> Vector:
    """Repair the logarithms of a plan where ``-scale * cost``, which is in bits, has overflowed.

    The potentials are negligible there. Only an infinite cost keeps the logarithm -inf.
    """
    lowest = if_less(absolute(cost), math.inf, 0.0 - limits.huge, -math.inf)
    return if_less(-math.inf, logs, logs, maximum(cost * (-scale / LOG2_E), lowest))
