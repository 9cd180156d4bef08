"""The constraint or penalty on each side's sums. The algorithm sees only this interface.

A side with the potential ``p`` and weights ``w`` gives the dual objective ``<w, dual_term(p)>``.
That term's derivative is ``ratio(p)``, and at the optimum the plan's sums are ``w * ratio(p)``.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.precision import LIMITS, positive, zero_nonfinite
from ..core.problem import Settings
from .spare import filling_level, level_of, without_full_ties


class Marginal:
    """A hard constraint: the sums equal the weights."""

    is_hard = True
    """Whether all of every weight must move."""
    is_penalised = False
    softness: Any = 0.0
    """``1 / rho``: a number, or a tensor that broadcasts against the potentials."""

    def in_units_of(self, reg: Tensor) -> "Marginal":
        """The same marginal, for potentials that have been divided by ``reg``."""
        return self

    def damping(self) -> Any:
        """In units of ``reg``, the update of the potential is this times the soft minimum."""
        return (1 + self.softness) ** -1

    def update(self, soft_minima: Tensor, weights: Tensor, reg: Tensor | float) -> Tensor:
        """The best potential against the other side's. This marginal is in units of ``reg``."""
        return self.damping() * soft_minima

    def paid(self, least: Tensor, weights: Tensor, ceiling: float) -> Tensor:
        """Which bins must pay their ``least`` cost. One above ``ceiling`` times rho is given up."""
        return least * self.softness < ceiling

    def dual(self, weights: Tensor, potential: Tensor) -> Tensor:
        """This side's term of the dual objective, (..., 1)."""
        return (weights * self.dual_term(potential).where(weights > 0, 0)).sum(-1, keepdim=True)

    def dual_term(self, potential: Tensor) -> Tensor:
        return potential

    def ratio(self, potential: Tensor, largest_log: float = math.inf) -> Tensor:
        return torch.ones_like(potential)

    def sums(self, weights: Tensor, potential: Tensor) -> Tensor:
        """``weights * ratio``, which is 0 on an empty bin whatever its potential."""
        return weights

    def penalty(self, ratio: Tensor) -> Tensor:
        """What the primal objective pays for each unit of weight that has this ratio."""
        return torch.zeros_like(ratio)


class Penalised(Marginal):
    """The penalty ``rho KL(sums, weights)``."""

    is_hard, is_penalised = False, True

    def __init__(self, softness: float | Tensor) -> None:
        self.softness, self._rate = softness, -softness

    def in_units_of(self, reg: Tensor) -> Marginal:
        return Penalised(self.softness * reg)

    def dual_term(self, potential: Tensor) -> Tensor:
        return (self._rate * potential).expm1() / self._rate

    def ratio(self, potential: Tensor, largest_log: float = math.inf) -> Tensor:
        logs = self._rate * potential
        return (logs if largest_log == math.inf else logs.clamp_max(largest_log)).exp()

    def sums(self, weights: Tensor, potential: Tensor) -> Tensor:
        return (weights * self.ratio(potential)).where(weights > 0, 0)

    def penalty(self, ratio: Tensor) -> Tensor:
        return (ratio * ratio.where(ratio > 0, 1).log() - ratio + 1) / self.softness


class AtMost(Marginal):
    """Partial transport: the sums are at most the weights, and add up to 1; see ``spare``.

    The potential alone does not give the sums.
    """

    is_hard = False

    def update(self, soft_minima: Tensor, weights: Tensor, reg: Tensor | float) -> Tensor:
        """The soft minima, capped at their ``filling_level``, with the derivative of that."""
        scaled = soft_minima / reg
        level = filling_level(scaled.detach(), weights.detach())
        heights = scaled.detach()
        last = heights.where(weights > 0, -math.inf).amax(-1, keepdim=True)
        is_spare = ~(heights < level.minimum(last))  # as at least one bin with mass is
        is_full = ~without_full_ties(is_spare, weights)
        ratios = (level - scaled).clamp_max(LIMITS[scaled.dtype].depth).exp()
        left = positive(1 - weights.where(is_full, 0).sum(-1, keepdim=True))
        held = positive((weights * ratios).where(~is_full, 0).sum(-1, keepdim=True))
        return soft_minima.where(is_full, reg * (level + (left / held).log()))

    def paid(self, least: Tensor, weights: Tensor, ceiling: float) -> Tensor:
        ranked, order = least.nan_to_num(math.inf, math.inf).sort(-1)
        weights = weights.gather(-1, order)
        is_needed = (weights.cumsum(-1) - weights < 1) & ranked.isfinite()
        return least <= ranked.where(is_needed, -math.inf).amax(-1, keepdim=True)

    def dual(self, weights: Tensor, potential: Tensor) -> Tensor:
        level = level_of(potential, weights)
        return level + (weights * zero_nonfinite(potential - level)).sum(-1, keepdim=True)


def marginals(settings: Settings) -> tuple[Marginal, Marginal]:
    """Those of the rows and of the columns."""
    if settings.partial:
        return AtMost(), AtMost()
    return _marginal(settings.rho_a), _marginal(settings.rho_b)


def _marginal(rho: float) -> Marginal:
    return Marginal() if rho == math.inf else Penalised(1 / rho)


def greatest_softness(settings: Settings) -> float:
    """``1 / rho`` of the side with the smaller ``rho``; 0 if neither side has a penalty."""
    rows, columns = marginals(settings)
    return max(rows.softness, columns.softness)
