"""One Sinkhorn sweep, as a function of the iterate ``x = g / reg``."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...costs import Cost
from ...precision import LIMITS, divide
from ...problem import Settings
from ..schedule import NOISE


class Point(NamedTuple):
    """An iterate and what a sweep finds there. Each field is (B, k), in units of the stage's reg."""

    plain: Tensor
    """Where the textbook step leads."""
    residual: Tensor
    """That step, scaled by the root of each column's share of the mass."""
    f: Tensor
    g: Tensor
    error: Tensor
    value: Tensor
    """The dual objective, which a textbook step never lowers."""
    noise: Tensor
    """The rounding in ``value``, and in ``error``."""


def utility(potential: Tensor, softness: Tensor | float, hard: bool) -> Tensor:
    """What a unit of mass adds to the dual objective; ``softness`` is ``1 / rho``."""
    return potential if hard else -(-softness * potential).expm1() / softness


class Sweep:
    """The sweep of a chunk whose weights (B, n) and (B, m) are zero on every inactive bin."""

    def __init__(self, cost: Cost, a: Tensor, b: Tensor, settings: Settings) -> None:
        self.cost, self.settings = cost, settings
        mass_a, mass_b = a.sum(-1, keepdim=True), b.sum(-1, keepdim=True)
        self.log_a, self.log_b = self._log(a, mass_a), self._log(b, mass_b)
        self.share = divide(b, mass_b)
        self._root = self.share.sqrt()
        self._weights = divide(torch.cat([a, b], -1), torch.maximum(mass_a, mass_b))
        self._empty_a, self.empty_b = a == 0, b == 0
        self._rounding = NOISE * torch.finfo(a.dtype).eps

    @staticmethod
    def _log(weights: Tensor, mass: Tensor) -> Tensor:
        floor = mass.log() - LIMITS[weights.dtype].lightest
        return weights.log().maximum(floor).masked_fill_(weights == 0, -math.inf)

    def cool(self, eps: Tensor) -> None:
        """Move to the regularisation ``eps`` (B, 1), and absorb the next iterate afresh."""
        self.eps = eps
        self.logsumexp = self.cost.logsumexp(eps[:, 0], self.settings.balanced)
        self.tau_a, self.tau_b = eps / self.settings.rho_a, eps / self.settings.rho_b
        self.damp_a, self.damp_b = 1 / (1 + self.tau_a), 1 / (1 + self.tau_b)

    def __call__(self, x: Tensor) -> Point:
        rows = self.logsumexp(x + self.log_b).masked_fill_(self._empty_a, 0)
        if self.settings.balanced:
            f, g = -rows, x
            excess = self.logsumexp(f + self.log_a, transpose=True).add_(x)
            terms = torch.cat([f, g], -1)
        else:
            f, g, excess, terms = self._unbalanced(x, rows)
        excess = excess.masked_fill_(self.empty_b, 0)  # the log of marginal over target
        error = (excess.expm1().abs_().mul_(self.share)).sum(-1, keepdim=True)
        step = excess.neg_()
        if self.settings.symmetric:
            # Averaging f and g converges in a few sweeps. The last step is the usual one, which
            # also settles the lightest bins.
            half = (f - g) / 2
            half = (half - (half * self.share).sum(-1, keepdim=True)).masked_fill_(self.empty_b, 0)
            step = half.where(error > self.settings.tol, step)
        terms *= self._weights
        value, noise = terms.sum(-1, keepdim=True), terms.abs_().sum(-1, keepdim=True)
        return Point(x + step, step * self._root, f, g, error, value, noise.mul_(self._rounding))

    def _unbalanced(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each update is damped, after the shift of ``g`` that is best for the dual objective.

        The shift makes the two target marginals weigh the same. Without it the iteration slows
        down in proportion to ``rho / reg`` (Sejourne, Vialard and Peyre, 2022).
        """
        loss_a = self.tau_a * self.damp_a
        mass_a = (self.log_a + loss_a * rows).logsumexp(-1, keepdim=True)
        mass_b = (self.log_b - self.tau_b * x).logsumexp(-1, keepdim=True)
        shift = (mass_b - mass_a) / (loss_a + self.tau_b)
        f, g = -self.damp_a * (rows + shift), x + shift
        columns = self.logsumexp(self.log_a - self.damp_a * rows, transpose=True)
        excess = self.damp_b * (columns - self.damp_a * shift) + g
        gain_a = utility(f, self.tau_a, self.settings.rho_a == math.inf) / self.damp_a
        gain_b = utility(g, self.tau_b, self.settings.rho_b == math.inf)
        terms = torch.cat([gain_a, gain_b], -1).where(self._weights > 0, 0)
        return f, g, excess, terms
