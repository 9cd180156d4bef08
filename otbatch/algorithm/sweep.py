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
from . import over_rows
from .accuracy import Gap, Plan, measure_gap
from .marginals import marginals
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


class Sweep:
    """The sweep of a chunk whose weights (B, n) and (B, m) are zero on every inactive bin."""

    def __init__(self, cost: Cost, a: Tensor, b: Tensor, settings: Settings) -> None:
        self.cost, self.settings = cost, settings
        mass_a, mass_b = over_rows.total(a), b.sum(-1, keepdim=True)
        self.share, self.empty_b = divide(b, mass_b), b == 0
        mass = positive(mass_a.maximum(mass_b))
        self._a, self.log_a = self._floored(a, mass_a, mass)
        self._b, self.log_b = self._floored(b, mass_b, mass)
        self.mass, self._log_mass = mass, mass.log()

    @staticmethod
    def _floored(weights: Tensor, own: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        """The weights over ``mass``, and their logarithms. The lightest are raised."""
        raised = weights.maximum(own * math.exp(-LIMITS[weights.dtype].lightest))
        shares = (raised / mass).mul_(weights.sign())
        return shares, raised.log_().masked_fill_(weights == 0, -math.inf)

    def cool(self, eps: Tensor) -> None:
        """Move to the regularisation ``eps`` (B, 1), and absorb the next iterate afresh."""
        self.eps = eps
        self.logsumexp = self.cost.logsumexp(eps[:, 0], self.settings.balanced())
        self.rows, self.columns = (side.in_units_of(eps) for side in marginals(self.settings))
        self.damping_a, self.damping_b = self.rows.damping(), self.columns.damping()

    def plan(self, point: Point) -> Plan:
        """The plan at this point, over ``mass``."""
        return Plan.of(self._a, self._b, point.minus_f, point.g, self.eps, self.settings)

    def gap(self, point: Point) -> Gap:
        """The gap of ``plan``."""
        if not self.settings.balanced():
            return measure_gap(self.plan(point), point.excess / self.damping_b)
        # The same, from what the sweep has already computed. The mass is 1.
        centred = point.g - vecdot(self._b, point.g)[:, None]
        duality = vecdot(point.surplus, centred)[:, None]
        return Gap(duality, duality.abs() / (point.value.abs() + 1))

    def noise(self, point: Point) -> Tensor:
        """The rounding in ``error``, at any point within reach of this one."""
        plan = self.plan(point)
        size = over_rows.dot(plan.rows.minimum(plan.a), point.minus_f.abs())
        size += vecdot(plan.columns.minimum(plan.b), point.g.abs())[:, None]
        return NOISE * torch.finfo(size.dtype).eps * (size + LIMITS[size.dtype].reach)

    def __call__(self, x: Tensor) -> Point:
        if self.settings.balanced():
            g = x
            minus_f, excess = self._round_trip(x)
            value = vecdot(self._b, g)[:, None].sub_(over_rows.dot(self._a, minus_f))
        else:
            minus_f, g, excess = self._damped_round_trip(x)
            value = self._soft_value(minus_f, g)
        correction = excess.masked_fill_(self.empty_b, 0)
        surplus = excess.exp().sub_(1).mul_(self.share)
        error = surplus.abs().sum(-1, keepdim=True)
        if self.settings.symmetric():
            # Averaging f and g converges in a few sweeps. The last step is the usual one, which
            # also settles the lightest bins.
            half = ((g + minus_f) / 2).masked_fill_(self.empty_b, 0)
            half = (half - vecdot(half, self.share)[:, None]).masked_fill_(self.empty_b, 0)
            correction = half.where(error > self.settings.tol, excess)
        return Point(minus_f, g, excess, correction, surplus, error, value)

    def _round_trip(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-sum-exps of the rows, and the excess of the columns."""
        product, h = self.logsumexp, x + self.log_b
        if not isinstance(product, Product):
            rows = product(h)
            return rows, over_rows.half_sweep(product, self.log_a - rows).add_(x)
        v, before, after = product.scalings(h.clone())
        sums = product.multiply(v)
        received = over_rows.multiply(product, self._a / sums)
        # The two large terms cancel first and exactly, so the columns' errors add up to zero.
        excess = h.add_(before).add_(received.log_()).sub_(self.log_b).add_(self._log_mass)
        return sums.log_().add_(after), excess

    def can_relax(self) -> bool:
        """Whether sweeps can stay out of the log domain, and are then far cheaper."""
        plain = self.settings.balanced() and not self.settings.symmetric()
        small = self.cost.footprint() < _RELAXED_FOOTPRINT
        return plain and small and isinstance(self.logsumexp, Product)

    def relax(self, x: Tensor, may_over_relax: Tensor) -> tuple[Tensor, Tensor]:
        """A sweep for each of ``RELAXATIONS``. Return the whole step, and the last sweep's error.

        Samples (B, 1) that may not over-relax take plain steps. Far from the solution the products
        may leave the dtype's range, so the step is only a proposal; it is finite.
        """
        product = self.logsumexp
        assert isinstance(product, Product)
        v, before, _ = product.scalings(x + self.log_b)
        widest = torch.where(may_over_relax, WIDEST_RATIO, torch.ones_like(self._log_mass))
        narrowest = 1 / widest
        for multiple in RELAXATIONS:
            received = over_rows.multiply(product, self._a / product.multiply(v))
            if multiple > 1:
                plain = self._b / received
                ratio = (plain / v).nan_to_num_(1.0).clamp_(narrowest, widest)
                v = plain.mul_(ratio if multiple == 2 else ratio.pow_(multiple - 1))
        error = v.mul_(received).sub_(self._b).abs_().sum(-1, keepdim=True)
        step = received.log_().add_(before + self._log_mass).add_(x).neg_()
        return step.nan_to_num_(0.0, 0.0, 0.0).masked_fill_(self.empty_b, 0), error

    def _damped_round_trip(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``minus_f``, ``g`` and the excess, after the shift of ``g`` that is best for the dual.

        The shift makes the two target marginals weigh the same. Without it the iteration slows
        down in proportion to ``rho / reg`` (Sejourne, Vialard and Peyre, 2022).
        """
        damping_a, damping_b = self.damping_a, self.damping_b
        # The rates at which a shift raises the rows' log-mass, and lowers the columns'.
        rate_a, rate_b = self.rows.softness * damping_a, self.columns.softness
        rows = self.logsumexp(x + self.log_b)
        log_mass_a = over_rows.logsumexp(self.log_a + rate_a * rows)
        log_mass_b = (self.log_b - rate_b * x).logsumexp(-1, keepdim=True)
        shift = (log_mass_b - log_mass_a) / (rate_a + rate_b)

        g = x + shift
        columns = over_rows.half_sweep(self.logsumexp, self.log_a - damping_a * rows)
        excess = damping_b * (columns - damping_a * shift) + g
        # A far column whose mass is destroyed has a huge x, and an excess that is only rounding.
        excess.masked_fill_(excess.abs() < _ROUNDINGS * torch.finfo(x.dtype).eps * x.abs(), 0)
        return damping_a * (rows + shift), g, excess

    def _soft_value(self, minus_f: Tensor, g: Tensor) -> Tensor:
        """The dual objective up to a constant. Its term in the plan's mass joins the rows'."""
        gain_a = self.rows.dual_term(-minus_f) / self.damping_a
        gain_b = self.columns.dual_term(g)
        from_rows = over_rows.dot(self._a, gain_a.where(self._a > 0, 0))
        return from_rows + vecdot(self._b, gain_b.where(self._b > 0, 0))[:, None]
