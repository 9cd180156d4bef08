"""One Sinkhorn iteration, as a function of the iterate ``x = g / eps``.

Potentials are in units of ``eps``, the regularisation of the present stage. Vectors are (B, size),
and per-sample tensors (B, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, divide, positive
from ..core.problem import Settings
from ..costs import Cost
from ..costs.base import HalfIteration, Product
from .accuracy import DualityGap, PlanMarginals, measure_gap
from .marginals import marginals
from .over_rows import OverRows, dot
from .plan import plan_reg
from .schedule import NOISE, RELAXATIONS, WIDEST_RATIO, loss_tolerance
from .spare import capped

# Numbers held per sample, which are two for each pair of a float64 matrix. Beyond it the products
# take all the time, so over-relaxation saves none.
_RELAXED_FOOTPRINT = 2**21
_ROUNDINGS = 2  # of an entry of the iterate, in one iteration
# Float32 products scale the weights to this log-mass. It keeps light bins within float32's range,
# and leaves room for the factors that `costs.float32` applies.
_FLOAT32_LOG_MASS = 17.0
# Float32 products raise weights to 1e-16 of the mass. That matters only to bins lighter than this.
_LIGHT_SHARE = 1e-10


class Evaluation(NamedTuple):
    """What an iteration finds at an iterate. The row sums of its plan are exact."""

    minus_f: Tensor
    g: Tensor
    """The iterate, plus a constant if the problem is unbalanced."""
    excess: Tensor
    """``log(column sum / optimal column sum)``, times the damping if unbalanced."""
    correction: Tensor
    """The plain step leads to the iterate minus this."""
    deficit: Tensor
    """Each column's part of ``error``. It is negative where the column's sum is too large."""
    error: Tensor
    objective: Tensor
    """The dual objective, which a plain step never lowers."""
    log_sums: tuple[Tensor, Tensor] | None = None
    """In partial transport, the logarithms of the row sums and of the optimal column sums."""


class _BothHalves(NamedTuple):
    """The results of the row update and the column update. See ``Evaluation``."""

    minus_f: Tensor
    g: Tensor
    excess: Tensor
    from_rows: Tensor
    """The rows' term of the dual objective, negated if the problem is balanced."""
    whole_minus_f: Tensor | None = None
    """Of all the ranks' rows, if the problem is symmetric."""


def has_light_bins(shares: Tensor) -> Tensor:
    """For each sample (B,), whether a bin is so light that float32 products may distort it.

    Args:
        shares: The weights over the whole mass, which includes that of other ranks.
    """
    return ((shares > 0) & (shares < _LIGHT_SHARE)).any(-1)


class Iteration:
    """The iteration of a chunk whose weights (B, n) and (B, m) are zero on every inactive bin.

    Call ``set_eps`` first. ``mass`` is the larger of the weights' sums, and ``a`` and ``b`` are the
    weights over it. ``shares`` is ``b`` over its own sum.
    """

    _last_plan: PlanMarginals | None

    def __init__(self, cost: Cost, a: Tensor, b: Tensor, settings: Settings) -> None:
        self.cost, self.settings, self.over_rows = cost, settings, OverRows(settings)
        self._ranks = self.over_rows.ranks
        self._is_small = self._ranks.holds(cost.footprint() < _RELAXED_FOOTPRINT, a.device)
        mass_a, mass_b = self.over_rows.total(a), b.sum(-1, keepdim=True)
        self.shares, self.empty_b = divide(b, mass_b), b == 0
        mass = torch.ones_like(mass_a) if settings.partial else positive(mass_a.maximum(mass_b))
        self.mass, self._product_dtype = mass, cost.product_dtype or a.dtype
        self.a, self.log_a = self._floored(a, mass_a, mass)
        self.b, self.log_b = self._floored(b, mass_b, mass)

        # The weights in the dtype and at the scale of a balanced iteration's products.
        self._scaled_a, self._scaled_b, self._scaled_mass = self.a, self.b, 1.0
        self._log_scaled_b = self.log_b - mass.log()
        if cost.product_dtype:
            self._scaled_mass = math.exp(_FLOAT32_LOG_MASS)
            self._scaled_a = (self.a * self._scaled_mass).to(cost.product_dtype)
            self._scaled_b = (self.b * self._scaled_mass).to(cost.product_dtype)
            self._log_scaled_b += _FLOAT32_LOG_MASS

    def _floored(self, weights: Tensor, own: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        """The weights over ``mass``, and their logarithms. The lightest are raised.

        A balanced iteration uses one kernel for both halves, so the products' dtype sets the floor.
        """
        limits = LIMITS[self._product_dtype if self.settings.balanced() else weights.dtype]
        raised = weights.addcmul(weights.sign(), own, value=math.exp(-limits.lightest))
        return raised / mass, raised.log_()

    def set_eps(self, eps: Tensor) -> None:
        """Start a new kernel at this regularisation. It absorbs the next iterate."""
        self.eps, self._last_plan = eps, None
        self.logsumexp = self.cost.logsumexp(eps[:, 0], self.settings.balanced())
        self.rows, self.columns = (side.in_units_of(eps) for side in marginals(self.settings))
        self.damping_a, self.damping_b = self.rows.damping(), self.columns.damping()

    def above_least(self, potential: Tensor) -> Tensor:
        """Subtract the least entry, which would only cost digits. Empty columns get 0."""
        least = potential.masked_fill(self.empty_b, math.inf).amin(-1, keepdim=True)
        return (potential - least).masked_fill_(self.empty_b, 0)

    def plan_reg(self, reg: Tensor, g: Tensor) -> Tensor:
        """``plan.plan_reg``, from and to (B, 1)."""
        return plan_reg(reg[:, 0], g, self.shares, self.settings)[:, None]

    def plan(self, evaluation: Evaluation) -> PlanMarginals:
        """The marginals of the evaluation's plan, over ``mass``."""
        plan, potentials = self._last_plan, (evaluation.minus_f, evaluation.g)
        if plan is None or plan.minus_f is not evaluation.minus_f:
            plan = PlanMarginals.of(
                self.a, self.b, *potentials, (self.rows, self.columns), self.settings
            )
            self._last_plan = plan
        if evaluation.log_sums is None:
            return plan
        log_rows, log_columns = evaluation.log_sums
        return plan._replace(rows=log_rows.exp(), columns=log_columns.exp())

    def gap(self, evaluation: Evaluation) -> DualityGap:
        """That of the evaluation's plan, over ``eps * mass``."""
        if not self.settings.balanced():
            return measure_gap(self.plan(evaluation), evaluation.excess / self.damping_b)
        # The same, from what the iteration has already computed. The mass is 1.
        below_mean = dot(self.b, evaluation.g) - evaluation.g
        gap = dot(evaluation.deficit, below_mean)
        return DualityGap(gap, gap.abs() / (evaluation.objective.abs() + 1))

    def noise(self, evaluation: Evaluation) -> Tensor:
        """The rounding in ``error``, here and wherever else the present kernel is exact."""
        rows, columns = self.a, self.b
        if not self.settings.balanced():
            plan = self.plan(evaluation)
            rows, columns = plan.rows.minimum(rows), plan.columns.minimum(columns)
        size = self.over_rows.dot(rows, evaluation.minus_f.abs())
        size += dot(columns, evaluation.g.abs())
        in_logs = size.add_(LIMITS[size.dtype].reach).mul_(NOISE * torch.finfo(size.dtype).eps)
        if self.cost.product_dtype is None:
            return in_logs
        return in_logs.clamp_min_(NOISE * torch.finfo(self.cost.product_dtype).eps)

    def has_light_columns(self) -> bool:
        """Whether a column could receive nothing while the error is about ``tol``."""
        return float(self.shares.masked_fill(self.empty_b, 1).min()) < 2 * self.settings.trial_tol()

    def is_light_on_both_sides(self) -> Tensor:
        """Whether float32 products may raise a weight until it rivals a bin on the other side."""
        return (self._ranks.any(has_light_bins(self.a)) & has_light_bins(self.b))[:, None]

    def float32_suffices(self, evaluation: Evaluation) -> Tensor:
        """For which samples float32 products are accurate enough at this iterate."""
        # They leave a duality gap of about their rounding times the mean deviation of g.
        centred = evaluation.g - dot(self.shares, evaluation.g)
        deviation = dot(self.plan(evaluation).columns, centred.abs_())
        allowed = loss_tolerance(self.settings.tol) / (NOISE * torch.finfo(self._product_dtype).eps)
        suffices = deviation <= allowed * (evaluation.objective.abs() + 1)
        if self.cost.is_stored:
            return suffices

        rows, columns = evaluation.minus_f, evaluation.excess - evaluation.g
        if not self.settings.balanced():
            rows, columns = rows / self.damping_a, columns / self.damping_b
        rows = rows.masked_fill(self.a == 0, math.inf)
        columns = columns.masked_fill(self.empty_b, math.inf)
        halves = [
            HalfIteration(evaluation.g + self.log_b, rows),
            HalfIteration(self.log_a - evaluation.minus_f, columns),
        ]
        return suffices & self._ranks.all(self.cost.resolves(halves, self.eps[:, 0]))[:, None]

    def __call__(self, x: Tensor) -> Evaluation:
        if self.settings.partial:
            return self._partial_iteration(x)
        if self.settings.balanced():
            minus_f, g, excess, from_rows, whole_minus_f = self._balanced_halves(x)
            objective = dot(self.b, g).sub_(from_rows)
        else:  # the dual objective, up to a constant
            minus_f, g, excess, from_rows, whole_minus_f = self._unbalanced_halves(x)
            term_b = self.columns.dual_term(g)
            objective = from_rows + dot(self.b, term_b.where(self.b > 0, 0))
        correction = excess.masked_fill_(self.empty_b, 0)
        deficit = self.shares.addcmul(excess.exp(), self.shares, value=-1)
        error = deficit.abs().sum(-1, keepdim=True)
        if whole_minus_f is not None:
            # In a self term, averaging f and g converges in a few iterations. The last step is the
            # usual one, which also corrects the bins that are too light to show in the error.
            halfway = ((g + whole_minus_f) / 2).masked_fill_(self.empty_b, 0)
            halfway = (halfway - dot(halfway, self.shares)).masked_fill_(self.empty_b, 0)
            correction = halfway.where(error > self.settings.tol, excess)
        return Evaluation(minus_f, g, excess, correction, deficit, error, objective)

    def _partial_iteration(self, x: Tensor) -> Evaluation:
        """Each half-iteration caps its soft minima so that the plan's mass is 1; see ``spare``."""
        rows = self.logsumexp(x + self.log_b)
        f, from_rows = capped(-rows, self.a)
        columns = self.logsumexp(self.log_a + f, transpose=True)
        plain, from_columns = capped(-columns, self.b)
        excess = (x - plain).masked_fill_(self.empty_b, 0)
        received = self.log_b + columns
        log_sums = self.log_a + (f + rows), received + plain
        deficit = log_sums[1].exp().sub_((received + x).exp_())
        error = deficit.abs().sum(-1, keepdim=True)
        # This is the objective after the plain step. That at x would reject every extrapolation
        # which gives the spare columns unequal potentials.
        objective = from_rows + from_columns
        return Evaluation(-f, x, excess, excess, deficit, error, objective, log_sums)

    def _row_totals(self, row_terms: Tensor, minus_f: Tensor) -> list[Tensor]:
        """The other sums over the rows. Ranks exchange them in one message with the column sums."""
        terms = [dot(self.a, row_terms)]
        return [*terms, self._ranks.placed(minus_f)] if self.settings.symmetric() else terms

    def _balanced_halves(self, x: Tensor) -> _BothHalves:
        product, h, ranks = self.logsumexp, x + self.log_b, self._ranks
        if not isinstance(product, Product):
            minus_f = product(h)
            logs = product(self.log_a - minus_f, transpose=True)
            terms = self._row_totals(minus_f, minus_f)
            columns, *totals = ranks.logsumexp(logs, ranks.maximum(logs), *terms)
            return _BothHalves(minus_f, x, columns.add_(x), *totals)
        v, after = product.scalings(h)
        sums = product.multiply(v)
        received = product.multiply(self._scaled_a / sums, transpose=True)
        minus_f = sums.to(h.dtype).log_().add_(after)
        received, *totals = ranks.sums(received, *self._row_totals(minus_f, minus_f))
        # The large terms in h have already cancelled, so the columns' errors add up to zero.
        received.clamp_min_(torch.finfo(received.dtype).tiny)  # if it has underflowed
        excess = h.add_(received.to(h.dtype).log_()).sub_(self._log_scaled_b)
        return _BothHalves(minus_f, x, excess, *totals)

    def can_relax(self) -> bool:
        """Whether iterations can stay out of the log domain, and are then far cheaper."""
        plain = self.settings.balanced() and not self.settings.symmetric()
        return plain and self._is_small and isinstance(self.logsumexp, Product)

    def relax(self, x: Tensor, may_over_relax: Tensor) -> tuple[Tensor, Tensor]:
        """Take the steps of ``RELAXATIONS``. Return their sum, and the samples within ``tol``.

        Samples that may not over-relax take plain steps. Far from the solution the products
        may leave the dtype's range, so the step is only a proposal; it is finite.
        """
        product = self.logsumexp
        assert isinstance(product, Product)
        v = first = product.scalings(x + self.log_b)[0]
        widest = v.new_full(may_over_relax.shape, 1.0).masked_fill_(may_over_relax, WIDEST_RATIO)
        narrowest = widest.reciprocal()
        for multiple in RELAXATIONS:
            received = self.over_rows.multiply(product, self._scaled_a / product.multiply(v))
            plain = self._scaled_b / received
            if multiple > 1:
                ratio = (plain / v).nan_to_num_(1.0).clamp_(narrowest, widest)
                v = plain.mul_(ratio if multiple == 2 else ratio.pow_(multiple - 1))
        error = self._scaled_b.addcmul(v, received, value=-1).abs_().sum(-1, keepdim=True)
        step = plain.div_(first).masked_fill_(self.empty_b, 1).log_()
        return step.nan_to_num_(0.0, 0.0, 0.0), error <= self.settings.tol * self._scaled_mass

    def _unbalanced_halves(self, x: Tensor) -> _BothHalves:
        """An iteration, with the shift of ``g`` that is best for the dual.

        This is translation-invariant Sinkhorn (Sejourne, Vialard and Peyre, 2022). The shift gives
        the optimal row and column sums the same mass. Without it the iteration slows down in
        proportion to ``rho / reg``.
        """
        damping_a, damping_b = self.damping_a, self.damping_b
        # The rates at which a shift raises the rows' log-mass, and lowers the columns'.
        rate_a, rate_b = self.rows.softness * damping_a, self.columns.softness
        rows = self.logsumexp(x + self.log_b)
        logs = self.logsumexp(self.log_a - damping_a * rows, transpose=True)
        own_log_mass = (self.log_a + rate_a * rows).logsumexp(-1, keepdim=True)
        peaks, log_mass_a = self._ranks.peaks(logs, own_log_mass)
        log_mass_b = (self.log_b - rate_b * x).logsumexp(-1, keepdim=True)
        shift = (log_mass_b - log_mass_a) / (rate_a + rate_b)

        minus_f, g = damping_a * (rows + shift), x + shift
        term_a = self.rows.dual_term(-minus_f) / damping_a  # with the term in the plan's mass
        terms = self._row_totals(term_a.where(self.a > 0, 0), minus_f)
        columns, *totals = self._ranks.logsumexp(logs, peaks, *terms)
        # At a large rho the shift is huge, and only this small multiple of it is left.
        excess = damping_b * (columns + (rate_a + rate_b) * shift) + x
        # A far column whose mass is destroyed has a huge x, and an excess that is only rounding.
        excess.masked_fill_(excess.abs() < _ROUNDINGS * torch.finfo(x.dtype).eps * x.abs(), 0)
        return _BothHalves(minus_f, g, excess, *totals)
