"""One Sinkhorn sweep, as a function of the iterate ``x = g / reg``."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import LIMITS, divide, positive
from ..core.problem import Settings
from ..costs import Cost
from ..costs.base import Product
from .accuracy import Gap, Plan, measure_gap
from .schedule import NOISE, RELAXATIONS, WIDEST_RATIO

_RELAXED_FOOTPRINT = 2**21  # beyond it the products are all of a sweep's time
_ROUNDINGS = 2  # of an entry of the iterate, in one sweep


class Point(NamedTuple):
    """What a sweep finds at an iterate. Each field is (B, k), in units of the stage's reg."""

    minus_f: Tensor
    g: Tensor
    excess: Tensor
    """The logarithm of each column's sum over its target, times the damping if unbalanced."""
    correction: Tensor
    """The iterate less this is where the plain step leads."""
    surplus: Tensor
    """Each column's signed part of ``error``."""
    error: Tensor
    value: Tensor
    """The dual objective, which a plain step never lowers."""


def utility(potential: Tensor, softness: Tensor | float, hard: bool) -> Tensor:
    """What a unit of mass adds to the dual objective; ``softness`` is ``1 / rho``."""
    return potential if hard else -(-softness * potential).expm1() / softness


class Sweep:
    """The sweep of a chunk whose weights (B, n) and (B, m) are zero on every inactive bin."""

    def __init__(self, cost: Cost, a: Tensor, b: Tensor, settings: Settings) -> None:
        self.cost, self.settings = cost, settings
        mass_a, mass_b = a.sum(-1, keepdim=True), b.sum(-1, keepdim=True)
        self.share, self.empty_b = divide(b, mass_b), b == 0
        mass = positive(mass_a.maximum(mass_b))
        self._a, self.log_a = self._floored(a, mass_a, mass)
        self._b, self.log_b = self._floored(b, mass_b, mass)
        self.mass, self._log_mass = mass, mass.log()

    @staticmethod
    def _floored(weights: Tensor, own: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        """The weights over ``mass``, and their logarithms. The lightest are raised."""
        raised = weights.maximum(own * math.exp(-LIMITS[weights.dtype].lightest))
        return (raised / mass).mul_(weights.sign()), raised.log_().masked_fill_(
            weights == 0, -math.inf
        )

    def cool(self, eps: Tensor) -> None:
        """Move to the regularisation ``eps`` (B, 1), and absorb the next iterate afresh."""
        self.eps = eps
        self.logsumexp = self.cost.logsumexp(eps[:, 0], self.settings.balanced())
        self.tau_a, self.tau_b = eps / self.settings.rho_a, eps / self.settings.rho_b
        self.damp_a, self.damp_b = 1 / (1 + self.tau_a), 1 / (1 + self.tau_b)

    def plan(self, point: Point) -> Plan:
        """The plan at this point, over ``mass``."""
        return Plan.of(self._a, self._b, point.minus_f, point.g, self.eps, self.settings)

    def gap(self, point: Point) -> Gap:
        """The gap of ``plan``."""
        if not self.settings.balanced():
            return measure_gap(self.plan(point), point.excess / self.damp_b)
        # The same, from what the sweep has already computed. The mass is 1.
        centred = point.g - vecdot(self._b, point.g)[:, None]
        duality = vecdot(point.surplus, centred)[:, None]
        return Gap(duality, duality.abs() / (point.value.abs() + 1))

    def noise(self, point: Point) -> Tensor:
        """The rounding in ``error``, at any point within reach of this one."""
        plan = self.plan(point)
        size = vecdot(plan.rows.minimum(plan.a), point.minus_f.abs())
        size += vecdot(plan.columns.minimum(plan.b), point.g.abs())
        return NOISE * torch.finfo(size.dtype).eps * (size[:, None] + LIMITS[size.dtype].reach)

    def __call__(self, x: Tensor) -> Point:
        if self.settings.balanced():
            g, (minus_f, excess) = x, self._round_trip(x)
            value = vecdot(self._b, g).sub_(vecdot(self._a, minus_f))
        else:
            minus_f, g, excess, value = self._unbalanced(x, self.logsumexp(x + self.log_b))
        correction = excess.masked_fill_(self.empty_b, 0)
        surplus = excess.exp().sub_(1).mul_(self.share)
        error = surplus.abs().sum(-1, keepdim=True)
        if self.settings.symmetric():
            # Averaging f and g converges in a few sweeps. The last step is the usual one, which
            # also settles the lightest bins.
            half = ((g + minus_f) / 2).masked_fill_(self.empty_b, 0)
            half = (half - vecdot(half, self.share)[:, None]).masked_fill_(self.empty_b, 0)
            correction = half.where(error > self.settings.tol, excess)
        return Point(minus_f, g, excess, correction, surplus, error, value[:, None])

    def _round_trip(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-sum-exps of the rows, and the excess of the columns."""
        product, h = self.logsumexp, x + self.log_b
        if not isinstance(product, Product):
            rows = product(h)
            return rows, product(self.log_a - rows, transpose=True).add_(x)
        v, before, after = product.scalings(h.clone())
        sums = product.multiply(v)
        received = product.multiply(self._a / sums, transpose=True)
        # The two large terms cancel first and exactly, so the columns' errors add up to zero.
        excess = h.add_(before).add_(received.log_()).sub_(self.log_b).add_(self._log_mass)
        return sums.log_().add_(after), excess

    def can_relax(self) -> bool:
        """Whether sweeps can stay out of the log domain, and are then far cheaper."""
        plain = self.settings.balanced() and not self.settings.symmetric()
        small = self.cost.footprint() < _RELAXED_FOOTPRINT
        return plain and small and isinstance(self.logsumexp, Product)

    def relax(self, x: Tensor, bold: Tensor) -> tuple[Tensor, Tensor]:
        """A sweep for each of ``RELAXATIONS``. Return the whole step, and the last sweep's error.

        Samples (B, 1) that are not ``bold`` take plain steps. Far from the solution the products
        may leave the dtype's range, so the step is only a proposal; it is finite.
        """
        product = self.logsumexp
        assert isinstance(product, Product)
        v, before, _ = product.scalings(x + self.log_b)
        widest = torch.where(bold, WIDEST_RATIO, torch.ones_like(self._log_mass))
        narrowest = 1 / widest
        for multiple in RELAXATIONS:
            received = product.multiply(self._a / product.multiply(v), transpose=True)
            if multiple > 1:
                plain = self._b / received
                ratio = (plain / v).nan_to_num_(1.0).clamp_(narrowest, widest)
                v = plain.mul_(ratio if multiple == 2 else ratio.pow_(multiple - 1))
        error = v.mul_(received).sub_(self._b).abs_().sum(-1, keepdim=True)
        step = received.log_().add_(before + self._log_mass).add_(x).neg_()
        return step.nan_to_num_(0.0, 0.0, 0.0).masked_fill_(self.empty_b, 0), error

    def _unbalanced(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each update is damped, after the shift of ``g`` that is best for the dual objective.

        The shift makes the two target marginals weigh the same. Without it the iteration slows
        down in proportion to ``rho / reg`` (Sejourne, Vialard and Peyre, 2022).
        """
        loss_a = self.tau_a * self.damp_a
        mass_a = (self.log_a + loss_a * rows).logsumexp(-1, keepdim=True)
        mass_b = (self.log_b - self.tau_b * x).logsumexp(-1, keepdim=True)
        shift = (mass_b - mass_a) / (loss_a + self.tau_b)
        minus_f, g = self.damp_a * (rows + shift), x + shift
        columns = self.logsumexp(self.log_a - self.damp_a * rows, transpose=True)
        excess = self.damp_b * (columns - self.damp_a * shift) + g
        # A far column whose mass is destroyed has a huge x, and an excess that is only rounding.
        excess.masked_fill_(excess.abs() < _ROUNDINGS * torch.finfo(x.dtype).eps * x.abs(), 0)
        gain_a = utility(-minus_f, self.tau_a, self.settings.rho_a == math.inf) / self.damp_a
        gain_b = utility(g, self.tau_b, self.settings.rho_b == math.inf)
        value = vecdot(self._a, gain_a.where(self._a > 0, 0))
        return minus_f, g, excess, value + vecdot(self._b, gain_b.where(self._b > 0, 0))
