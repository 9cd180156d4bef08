"""What each side asks of the plan's sums. The rest of the algorithm sees only this interface.

A side with the potential ``p`` and weights ``w`` gives the dual objective ``<w, dual_term(p)>``.
The slope of that term is ``ratio(p)``, and at the optimum the plan's sums are ``w * ratio(p)``.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.problem import Settings


class Marginal:
    """A hard constraint: the sums equal the weights."""

    is_hard = True
    softness: Any = 0.0
    """``1 / rho``: a number, or a tensor that broadcasts against the potentials."""

    def in_units_of(self, reg: Tensor) -> "Marginal":
        """The same marginal, for potentials that have been divided by ``reg``."""
        return self

    def damping(self) -> Any:
        """In units of ``reg``, the update of the potential is this times the soft minimum."""
        return 1 / (1 + self.softness)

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

    is_hard = False

    def __init__(self, softness: float | Tensor) -> None:
        self.softness = softness

    def in_units_of(self, reg: Tensor) -> Marginal:
        return Penalised(self.softness * reg)

    def dual_term(self, potential: Tensor) -> Tensor:
        return -(-self.softness * potential).expm1() / self.softness

    def ratio(self, potential: Tensor, largest_log: float = math.inf) -> Tensor:
        return (-self.softness * potential).clamp_max(largest_log).exp()

    def sums(self, weights: Tensor, potential: Tensor) -> Tensor:
        return (weights * self.ratio(potential)).where(weights > 0, 0)

    def penalty(self, ratio: Tensor) -> Tensor:
        return (ratio * ratio.where(ratio > 0, 1).log() - ratio + 1) / self.softness


def marginals(settings: Settings) -> tuple[Marginal, Marginal]:
    """Those of the rows and of the columns."""
    return _marginal(settings.rho_a), _marginal(settings.rho_b)


def _marginal(rho: float) -> Marginal:
    return Marginal() if rho == math.inf else Penalised(1 / rho)


def greatest_softness(settings: Settings) -> float:
    """That of the side which gives up mass more readily."""
    rows, columns = marginals(settings)
    return max(rows.softness, columns.softness)
