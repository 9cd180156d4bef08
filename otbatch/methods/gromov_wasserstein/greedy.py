"""A start that breaks symmetries: match one pair of points at a time, the most certain first.

A pair's mismatch starts as the distance between signatures of its two points, which do not depend
on the labelling. Once ``i`` is matched to ``j``, each pair ``(k, l)`` also pays for the difference
between the relation of ``k`` to ``i`` and that of ``l`` to ``j``. Between a space and its
relabelling, points that a symmetry exchanges tie. Any one of them will do, and the later matches
then agree with that choice.
"""

import math

import torch
from torch import Tensor

from ...core.precision import divide, invert, zero_nonfinite
from ...core.progress_log import ProgressLog
from ...costs.distances import squared_distances
from .objective import live_pairs

_FREQUENCIES = 6  # of the Fourier coefficients that describe the distribution of a row's entries
# These two only have to keep different relations apart, and to leave the costs in the lead.
_REVERSE_SHARE, _RESISTANCE_SHARE = 0.37, 0.13
_FORBIDDEN = 1e6  # the mismatch of a forbidden pair. That of the spaces is of order 1.


def greedy_plan(
    cost_x: Tensor, cost_y: Tensor, cross: Tensor, a: Tensor, b: Tensor, may_read: bool
) -> Tensor:
    """A sparse plan (B, n, m) of mass 1."""
    a, b = (zero_nonfinite(divide(w, w.sum(-1, keepdim=True))).clamp_min(0) for w in (a, b))
    x, y, spread = _in_unit_range(zero_nonfinite(cost_x), zero_nonfinite(cost_y), a, b)

    is_allowed = cross.isfinite() & live_pairs(a, b)
    cross = cross.where(is_allowed, 0)
    cross = divide(cross, spread.square() + cross.abs().amax((-2, -1), keepdim=True))
    # If cross compares labels, points with the same label have the same distribution of it.
    relations_x, signatures_x = _describe(x, a, _distribution(cross, b))
    relations_y, signatures_y = _describe(y, b, _distribution(cross.mT, a))

    mismatch = squared_distances(signatures_x, signatures_y)
    least = cross.where(is_allowed, 1).amin((-2, -1), keepdim=True)
    mismatch += (cross - least).where(is_allowed, _FORBIDDEN)
    return _match(mismatch, relations_x, relations_y, a, b, may_read)


def _in_unit_range(x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both costs under one affine map into [0, 1], and the spread (B, 1, 1) that they had."""
    live_x, live_y = live_pairs(a, a), live_pairs(b, b)
    entries = torch.cat([x.flatten(1), y.flatten(1)], 1)
    is_live = torch.cat([live_x.flatten(1), live_y.flatten(1)], 1)
    low = zero_nonfinite(entries.where(is_live, math.inf).amin(1))[:, None, None]
    high = zero_nonfinite(entries.where(is_live, -math.inf).amax(1))[:, None, None]
    x, y = (divide(cost - low, high - low) for cost in (x, y))
    return x.where(live_x, 0), y.where(live_y, 0), high - low


def _describe(cost: Tensor, weights: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """One number (B, n, n) for each ordered pair of points, and a signature (B, n, k) for each."""
    mixed = cost.lerp(cost.mT, _REVERSE_SHARE)
    resistances = _resistances(mixed, weights)
    distributions = _distribution(mixed, weights), _distribution(resistances, weights)
    return mixed + _RESISTANCE_SHARE * resistances, torch.cat([labels, *distributions], -1)


def _resistances(conductances: Tensor, weights: Tensor) -> Tensor:
    """The effective resistances between the points, over the largest.

    Each depends on the whole space. So they tell apart pairs that have the same cost but lie
    differently, as do all the pairs of a graph that are not neighbours.
    """
    degrees = conductances.sum(-1)
    count = (weights > 0).sum(-1, keepdim=True).clamp_min(1)
    leak = (1 + degrees.amax(-1, keepdim=True)) / count.square()  # makes the Laplacian regular
    inverse = invert(torch.diag_embed(degrees + leak) - conductances)
    diagonal = inverse.diagonal(0, -2, -1)
    resistances = diagonal[:, :, None] + diagonal[:, None, :] - inverse - inverse.mT
    resistances = resistances.where(live_pairs(weights, weights), 0)
    return divide(resistances, resistances.amax((-2, -1), keepdim=True))


def _distribution(matrix: Tensor, weights: Tensor) -> Tensor:
    """Fourier coefficients (B, n, k) of the distribution function of each row's entries.

    They compare rows as sorting would, and also allow for weights and for different lengths.
    """
    frequencies = [math.pi * k for k in range(1, _FREQUENCIES + 1)]
    return torch.cat([(f * matrix + 1).sin_() @ weights[:, :, None] / f for f in frequencies], -1)


def _match(
    mismatch: Tensor, relations_x: Tensor, relations_y: Tensor, a: Tensor, b: Tensor, may_read: bool
) -> Tensor:
    """Each match moves all the mass that it can, which uses up its row or its column."""
    count, n, m = mismatch.shape
    samples = torch.arange(count, device=a.device)
    rounding = torch.finfo(a.dtype).eps ** (2 / 3)
    plan, left_a, left_b = torch.zeros_like(mismatch), a.clone(), b.clone()
    mismatch.masked_fill_(~live_pairs(a, b), math.inf)
    differences = torch.empty_like(mismatch)
    log = ProgressLog("Gromov-Wasserstein's greedy start", n + m - 1, "matches")
    for left in range(n + m - 1, 0, -1):
        if log.is_due():
            log.write(left)
        i, j = _most_certain(mismatch, rounding)
        moved = left_a[samples, i].minimum(left_b[samples, j])
        moved = moved.where(mismatch[samples, i, j] < math.inf, 0)
        if may_read and not moved.any():
            break
        plan[samples, i, j] += moved
        left_a[samples, i] -= moved
        left_b[samples, j] -= moved

        scale = moved.sqrt()[:, None]
        to_i, to_j = scale * relations_x[samples, i], scale * relations_y[samples, j]
        torch.sub(to_i[:, :, None], to_j[:, None, :], out=differences)
        mismatch.addcmul_(differences, differences)
        is_row_used = (left_a[samples, i] <= rounding)[:, None]
        is_column_used = (left_b[samples, j] <= rounding)[:, None]
        mismatch[samples, i] = mismatch[samples, i].masked_fill(is_row_used, math.inf)
        mismatch[samples, :, j] = mismatch[samples, :, j].masked_fill(is_column_used, math.inf)
    return plan


def _most_certain(mismatch: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
    """The row whose best column leads its second by the most, and that column.

    Among those that are equal up to ``rounding`` the first is taken, so the choice does not depend
    on the order of a sum.
    """
    best, column = mismatch.min(-1, keepdim=True)
    second = mismatch.scatter_(-1, column, math.inf).amin(-1, keepdim=True)
    mismatch.scatter_(-1, column, best)
    leads = (second.sqrt() - best.sqrt())[..., 0].nan_to_num(-1.0)  # a used row has inf - inf
    i = _first_least(-leads, rounding)
    row = mismatch[torch.arange(len(i), device=i.device), i]
    return i, _first_least(row.sqrt(), rounding)


def _first_least(values: Tensor, rounding: float) -> Tensor:
    return (values <= values.amin(-1, keepdim=True) + rounding).int().argmax(-1)
