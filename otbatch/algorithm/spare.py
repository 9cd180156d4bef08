"""The *spare* bins: those whose weight partial transport does not use up. The others are *full*.

The engines only move a mass of 1; see ``otbatch.partial``. A half-iteration caps a side's soft
minima at the value, the *level*, at which the plan has that mass. The spare bins are those whose
potential is at the level. Only their total is constrained, so to Newton's method and to a
derivative (``partial_rule``) they act as one bin of a balanced problem.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import divide, is_finite, zero_nonfinite

_ROUNDINGS = 64  # of the level, by which a potential at it may have moved
_MASS_ROUNDING = 1e-6  # of weights that were normalised in float32


def filling_level(soft_minima: Tensor, weights: Tensor) -> Tensor:
    """The level (..., 1) at which ``weights * min(1, exp(level - soft_minima))`` adds up to 1.

    With any set of bins taken as full, the others would need at most that level. They need just
    that for the right set, which is that of the lowest few soft minima.
    """
    ranked, order = soft_minima.sort(-1, descending=True)
    weights = weights.expand_as(ranked).gather(-1, order)
    spare = weights.cumsum(-1)
    left = 1 - (spare[..., -1:] - spare)
    # Apple's GPUs lack `logcumsumexp` before torch 2.9, so all the sums share one shift, `anchor`.
    # It is the highest soft minimum of a bin that must take some mass. The right set's sum is then
    # at most `sum(weights) / eps`, and a set whose sum overflows gets a level of -inf.
    anchor = level_of(ranked, weights.minimum(left))
    sums = (anchor - ranked + weights.log()).exp().cumsum(-1)
    levels = left.log() - sums.log() + anchor
    levels = levels.nan_to_num(-math.inf, -math.inf, -math.inf)
    return zero_nonfinite(levels.amax(-1, keepdim=True))


def capped(soft_minima: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The best potential, and its term of the dual objective."""
    level = filling_level(soft_minima, weights)
    potential = level.minimum(soft_minima)
    return potential, vecdot(weights, potential - level)[..., None].add_(level)


def level_of(potential: Tensor, weights: Tensor) -> Tensor:
    """The highest finite potential of a bin with mass, (..., 1); 0 if there is none."""
    counts = (weights > 0) & is_finite(potential)
    return zero_nonfinite(potential.where(counts, -math.inf).amax(-1, keepdim=True))


def is_spare(potential: Tensor, weights: Tensor, reg: Tensor | float) -> Tensor:
    level, eps = level_of(potential.detach(), weights), torch.finfo(potential.dtype).eps
    margin = _ROUNDINGS * eps * level.abs() + eps**0.6 * reg
    return potential.isfinite() & (potential >= level - margin)


def without_full_ties(spare: Tensor, weights: Tensor) -> Tensor:
    """If a side moves all its mass, the bins that tie at the level are full. One stays spare."""
    has_mass = weights > 0
    is_later_tie = has_mass & ((spare & has_mass).cumsum(-1) > 1)
    moves_all = weights.sum(-1, keepdim=True) <= 1 + _MASS_ROUNDING
    return spare & ~(is_later_tie & moves_all)


def shared_level(potential: Tensor, spare: Tensor) -> Tensor:
    """``level_of``, in a form that autograd can follow through the ties."""
    return divide(potential.where(spare, 0).sum(-1, keepdim=True), spare.sum(-1, keepdim=True))


class Pool:
    """One side's spare bins, as that one bin. Vectors are (..., k, size).

    Args:
        ratios: The plan's sums over the weights.
    """

    def __init__(self, spare: Tensor, weights: Tensor, ratios: Tensor) -> None:
        self.spare, self._weights = spare, weights.where(spare, 0)
        self._own_ratios = ratios.where(~spare, 1)
        self.mass = (self._weights * ratios).sum(-1, keepdim=True)

    def mean(self, values: Tensor) -> Tensor:
        """The pooled ``values / ratios``."""
        return divide((self._weights * values).sum(-1, keepdim=True), self.mass)

    def over_ratios(self, values: Tensor) -> Tensor:
        """``values / ratios``, with the ``mean`` on the spare bins."""
        return self.mean(values).where(self.spare, divide(values, self._own_ratios))

    def spread(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """``cotangent / ratios`` with the spare bins pooled, and the pool's cotangent per mass."""
        pooled = divide(cotangent.where(self.spare, 0).sum(-1, keepdim=True), self.mass)
        on_full_bins = divide(cotangent, self._own_ratios)
        return (pooled * self._weights).where(self.spare, on_full_bins), pooled
