"""Transport on a line, which pairs equal quantiles of the two sides.

Mass is counted in int64 units, ``TOTAL`` to a side. So cumulative sums are exact on every device,
however long they are, and a zero weight gets exactly no mass.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BITS = 60
TOTAL = 2**BITS
TIE = 2**12
"""Cumulative sums that are within this many units differ only by rounding."""


class Quantiles(NamedTuple):
    """One side. Point ``i`` holds the units from ``levels[i - 1]`` up to ``levels[i]``."""

    points: Tensor
    """(..., n), in ascending order."""
    levels: Tensor
    """(..., n), the cumulative masses. The last is ``TOTAL``."""


def to_units(weights: Tensor) -> Tensor:
    """Masses that add up to exactly ``TOTAL``, from weights that add up to about 1."""
    sums = (weights.detach() * (TOTAL - 2**48)).long().cumsum(-1)
    total = sums[..., -1:]
    # What was held back is shared out in proportion. It is small, so its rounding is negligible.
    shares = sums.to(weights.dtype) / total.to(weights.dtype) * (TOTAL - total)
    levels = (sums + shares.long()).clamp_max(TOTAL).where(sums < total, TOTAL)
    return _differences(levels)


def mean_cost(x: Quantiles, y: Quantiles, p: float) -> Tensor:
    """The cost of the monotone plan, which is differentiable in the points.

    That plan is a staircase of ``n + m - 1`` pairs, some without mass. Each step goes to the next
    point of the side whose current one runs out first.
    """
    n, m = x.levels.shape[-1], y.levels.shape[-1]
    steps = torch.arange(n + m - 1, device=x.levels.device)
    new_rows = steps[1:n] + holder(y.levels, x.levels[..., :-1]).clamp_max(m - 1)
    rows = new_rows.new_zeros(*new_rows.shape[:-1], n + m - 1).scatter(-1, new_rows, 1).cumsum(-1)
    columns = steps - rows
    masses = _differences(torch.minimum(take(x.levels, rows), take(y.levels, columns)))
    gaps = (take(x.points, rows) - take(y.points, columns)).where(masses > 0, 0)
    return (power(gaps, p) * masses.to(gaps.dtype)).sum(-1) / TOTAL


def point_at(side: Quantiles, units: Tensor, period: float | None) -> Tensor:
    """The quantile function. Beyond its ends it is constant on a line, and climbs on a circle."""
    if period is None:
        return take(side.points, holder(side.levels, units.clamp(0, TOTAL - 1)))
    turns = (units >> BITS).to(side.points.dtype)
    return take(side.points, holder(side.levels, units & (TOTAL - 1))) + turns * period


def level_derivatives(points: Tensor, partners: Tensor, p: float, period: float | None) -> Tensor:
    """The derivative of the cost in each level, if the unit at that level goes to its partner.

    Raising a level sends that unit from the level's own point, and no longer from the next one.
    """
    following = torch.cat([points[..., 1:], points[..., :1] + (period or 0)], -1)
    return _finite_power(points - partners, p) - _finite_power(following - partners, p)


def weight_term(
    x: Quantiles,
    y: Quantiles,
    weights: Tensor,
    shift: Tensor | int,
    share: Tensor | float,
    p: float,
    period: float | None,
) -> Tensor:
    """Zeros that carry the cost's derivatives in the sorted weights of x.

    The cost is piecewise linear in the levels. A level that ties with one of y has a left and a
    right partner. Each choice gives optimal dual potentials, and so does their mixture.

    Args:
        shift: The unit ``t`` of x goes to the unit ``t + shift`` of y.
        share: That of the left partners in the mixture.
    """
    left = point_at(y, x.levels + (shift - TIE - 1), period)
    right = point_at(y, x.levels + (shift + TIE), period)
    derivatives = share * level_derivatives(x.points, left, p, period)
    derivatives = derivatives + (1 - share) * level_derivatives(x.points, right, p, period)

    def extra_of_right(points: Tensor) -> Tensor:
        return _finite_power(points - right, p) - _finite_power(points - left, p)

    # An empty bin at a tie would use only its better partner. This raises its mixed potential to
    # the c-transform, which is the one-sided derivative. It is 0 for every other bin.
    before = extra_of_right(point_at(x, x.levels - 1, period))
    own = extra_of_right(x.points)
    after = extra_of_right(point_at(x, x.levels, period))
    raises = torch.minimum((1 - share) * (before - own), share * (own - after))

    # The change of cumsum(weights) / sum(weights). In this form, levels of 0 and TOTAL add nothing
    # to the weights between them, so the large derivatives of far empty bins need not cancel.
    changes = (weights - weights.detach()) / weights.sum(-1, keepdim=True)
    below = changes.cumsum(-1)
    above = pad(changes[..., 1:].flip(-1).cumsum(-1).flip(-1), (0, 1))
    moves = below * (TOTAL - x.levels).to(below.dtype) - above * x.levels.to(below.dtype)
    return (moves / TOTAL * derivatives + changes * raises).sum(-1)


def power(gaps: Tensor, p: float) -> Tensor:
    return gaps.square() if p == 2 else gaps.abs() if p == 1 else gaps.abs() ** p


def take(values: Tensor, indices: Tensor) -> Tensor:
    """``gather`` along the last dimension, with leading dimensions that broadcast."""
    batch = torch.broadcast_tensors(values[..., :1], indices[..., :1])[0].shape[:-1]
    return values.expand(*batch, -1).gather(-1, indices.expand(*batch, -1))


def holder(levels: Tensor, units: Tensor) -> Tensor:
    """The index of the point that holds each of these units."""
    units = units + torch.zeros_like(levels[..., :1])  # which broadcasts under vmap too
    levels = levels.expand(*units.shape[:-1], -1)
    return torch.searchsorted(levels.contiguous(), units.contiguous(), right=True)


def _finite_power(gaps: Tensor, p: float) -> Tensor:
    """For costs that are multiplied by 0, such as those of a far empty bin."""
    widest = torch.finfo(gaps.dtype).max ** (0.9 / p)
    return power(gaps.clamp(-widest, widest), p)


def _differences(levels: Tensor) -> Tensor:
    return levels - pad(levels[..., :-1], (1, 0))
