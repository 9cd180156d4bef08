"""Several Newton steps in a row, for small problems on a device where launches take the time.

A *burst* is a run of steps between two iterations that ``loop`` judges. It replaces Anderson
acceleration and over-relaxation on the lean route (see ``routing.route``). The loop, the annealing
and the stopping rules stay the same. A burst forms the plan at the iterate once, and then only
rescales its columns.

Each Newton step is a factorisation, a line search and a plain step, and counts as one iteration.
The search tries 15 lengths in one matrix product, so it needs no loop and no read on the host. It
makes each step raise the dual objective, so the steps need not be judged one by one. The loop
undoes a burst that still lowers it, as after an overflow.

A step takes about ``2 n m^2 + m^3`` float64 operations a sample, far more than an iteration, and
consumer GPUs run those 64 times slower than float32. Its factorisation is one operator call, but
many GPU kernels. The slowest sample sets the number of bursts. Each further one adds about 270
operator calls. Above ``range(C) / reg = 225``, each factor of 4 is an annealing stage and takes a
burst. Float64 inputs, with their smaller ``tol``, often take one more.

Vectors are (B, 1, size), and per-sample tensors (B, 1, 1).
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, solve_linear
from .iteration import Evaluation, Iteration
from .marginals import marginals
from .schedule import LEAST_UNBALANCED_TOL

# The first burst takes plain steps, which bring the columns to their scale, and then enough Newton
# steps for most problems. After a second one, nearly all with range(C) / reg <= 200 are solved.
_FIRST_PLAIN_STEPS, _FIRST_NEWTON_STEPS, _LATER_NEWTON_STEPS = 5, 5, 8
_WARM_NEWTON_STEPS = 3  # in the first burst from a warm start
LONGEST_BURST = _FIRST_PLAIN_STEPS + _FIRST_NEWTON_STEPS

_RADIUS = 20.0  # each column's ridge is its gradient over this, which then bounds the step
# A further ridge, as a share of tol. An error far below tol then causes only a short step, even if
# no plan can remove it, as when the weights' rounding leaves it behind a mask.
_RIDGE, _LEAST_RIDGE = 1e-2, 1e-13
# The line search tries these powers of sqrt(2) times Newton's step. The least moves no entry by
# more than 1.25, over which the curvature grows too little to turn its gain into a loss.
_LEAST_POWER, _GREATEST_POWER = -8, 6
_GAIN_ROUNDING = 1e-14  # Newton's own step is taken unless another gains this much more
# Blocks that trade no mass move apart in every step. Within this, two more steps cannot overflow
# their scalings, and the entries that have underflowed in a burst's plan stay negligible.
_LARGEST_SCALING = math.exp(300)

_AVERAGING_GAIN = 8.0  # each pair of a self term's steps divides a small error by this or more


class _Side(NamedTuple):
    """The rows or the columns. Their optimal sums are in proportion to ``sums * factors**rate``.

    A column's factor is its scaling, and a row's is its total under those scalings.
    """

    sums: Tensor
    rate: Tensor | None = None
    """None under a hard constraint, as is ``damping``."""
    damping: Tensor | None = None

    def optimal_sums(self, factors: Tensor) -> Tensor:
        """At a mass of 1, which stands for the best shift of the potentials."""
        if self.rate is None:
            return self.sums
        sums = self.sums * factors.pow(self.rate)
        return sums.div_(sums.sum(-1, keepdim=True))

    def dual_terms(self, log_factors: Tensor) -> Tensor:
        """Each bin's term of the dual objective, over its sum."""
        return log_factors if self.rate is None else (self.rate * log_factors).expm1_() / self.rate

    def damped(self, factors: Tensor) -> Tensor:
        return factors if self.damping is None else factors.pow(self.damping)


class _Plan:
    """The plan at an iterate, with rows that sum to 1.

    Args:
        floor: It is added to the columns' sums and to their optima, so that an empty column stays
            as it is.
    """

    def __init__(self, iteration: Iteration, x: Tensor, eps: Tensor, floor: Tensor) -> None:
        self._iteration, self._x, lowest = iteration, x[:, None], torch.finfo(x.dtype).min
        costs, log_scalings = iteration.cost.matrix(), (x + iteration.log_b)[:, None]
        logs = torch.addcdiv(log_scalings, costs, eps[:, None], value=-1)
        self._logs = logs.nan_to_num_(lowest, lowest, lowest)
        self.matrix = self._logs.softmax(-1)
        self.floor = floor
        self.rows, columns = self._sides(eps[:, None])
        self.columns = columns._replace(sums=columns.sums + self.floor)

    @cached_property
    def _log_totals(self) -> Tensor:
        """Of the rows, before they were scaled to 1."""
        return self._logs.logsumexp(-1)[:, None]

    def _sides(self, eps: Tensor) -> tuple[_Side, _Side]:
        iteration = self._iteration
        if iteration.settings.balanced():
            return _Side(iteration.a[:, None]), _Side(iteration.b[:, None])
        marginal_a, marginal_b = (side.in_units_of(eps) for side in marginals(iteration.settings))
        log_a, log_b = iteration.log_a[:, None], iteration.log_b[:, None]
        if marginal_a.is_hard:
            rows = _Side(log_a.softmax(-1))
        else:
            damping = marginal_a.damping()
            rate = marginal_a.softness * damping
            rows = _Side(log_a.addcmul(rate, self._log_totals).softmax(-1), rate, damping)
        if marginal_b.is_hard:
            return rows, _Side(log_b.softmax(-1))
        rate = -marginal_b.softness
        return rows, _Side(log_b.addcmul(rate, self._x).softmax(-1), rate, marginal_b.damping())

    def row_totals(self, scalings: Tensor) -> Tensor:
        return scalings @ self.matrix.mT

    def plain_step(self, row_totals: Tensor) -> Tensor:
        """The scalings that one Sinkhorn iteration gives."""
        row_scalings = self.rows.sums / self.rows.damped(row_totals)
        received = torch.baddbmm(self.floor, row_scalings, self.matrix)
        return self.columns.damped(self.columns.sums / received)

    def averaged(self, scalings: Tensor, pairs: int) -> Tensor:
        """A self term's scalings after pairs of steps: ``g = (f + g) / 2``, and then ``g = f``."""
        damping = self.rows.damping
        minus_f = self._log_totals if damping is None else damping * self._log_totals
        gaps = (minus_f + self._x).masked_fill_(self._iteration.empty_b[:, None], math.inf)
        towards_f = gaps.neg_().softmax(-1)
        for _ in range(pairs):
            mirrored = towards_f / self.rows.damped(self.row_totals(scalings))
            scalings = mirrored.mul_(scalings).sqrt_()
            scalings = towards_f / self.rows.damped(self.row_totals(scalings))
        return scalings


class Bursts:
    """The loop's accelerator for such problems. Between two bursts it takes a plain step."""

    is_newton = False
    may_over_relax = False
    needs_matrix = True

    def __init__(self, iteration: Iteration) -> None:
        settings = iteration.settings
        self._iteration, tol = iteration, settings.trial_tol()
        least_tol = tol if settings.balanced() else min(tol, LEAST_UNBALANCED_TOL)
        self._ridge = max(_RIDGE * least_tol, _LEAST_RIDGE)
        like = iteration.shares
        self._floor = like.new_full((1, 1, 1), math.exp(-LIMITS[like.dtype].depth))

    def forget(self, samples: Tensor) -> None:
        """It remembers nothing."""

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        plain_x = x - evaluation.correction
        return plain_x, plain_x

    @staticmethod
    def length(count: int, budget: int) -> int:
        """The iterations of the burst that follows ``count`` others. The last takes all it can."""
        if (iterations_left := budget - count - 1) <= LONGEST_BURST:
            return iterations_left
        if count == 0:
            return LONGEST_BURST
        follows_warm_start = count == 1  # the one iteration that has judged it
        return _WARM_NEWTON_STEPS if follows_warm_start else _LATER_NEWTON_STEPS

    @staticmethod
    def whole_bursts(budget: int) -> int:
        """How many fit into a budget, each with the iteration that judges it. One always does."""
        return 1 + max(0, budget - LONGEST_BURST - 1) // (_LATER_NEWTON_STEPS + 1)

    def step(self, x: Tensor, eps: Tensor, length: int, is_first: bool) -> Tensor:
        """The move of the iterate in one burst. It is 0 where the scalings have overflowed."""
        plan = _Plan(self._iteration, x, eps, self._floor)
        scalings, newton_steps = torch.ones_like(x[:, None]), length
        if is_first:
            scalings, newton_steps = self._begin(plan, scalings, length)
        for index in range(newton_steps):
            scalings = plan.plain_step(self._row_totals_after_newton(plan, scalings))
            if not is_first and index % 2:  # the first burst is too short to go far
                scalings.clamp_(1 / _LARGEST_SCALING, _LARGEST_SCALING)
        return scalings.log_().nan_to_num_(0.0, 0.0, 0.0)[:, 0]

    def _begin(self, plan: _Plan, scalings: Tensor, length: int) -> tuple[Tensor, int]:
        """The scalings after the first burst's cheap steps, and how many of Newton's follow."""
        settings = self._iteration.settings
        newton_steps = min(length, _FIRST_NEWTON_STEPS)
        plain_steps = length - newton_steps
        if settings.symmetric():
            # Averaging solves it if its kernel is positive definite, as it usually is. That counts
            # as the whole burst, unless there is no tol to show whether it has been enough.
            pairs = 1 + math.ceil(-math.log(settings.trial_tol(), _AVERAGING_GAIN))
            scalings, plain_steps = plan.averaged(scalings, pairs), 1
            newton_steps = 0 if settings.tol > 0 else newton_steps
        for _ in range(plain_steps):
            scalings = plan.plain_step(plan.row_totals(scalings))
        return scalings, newton_steps

    def _row_totals_after_newton(self, plan: _Plan, scalings: Tensor) -> Tensor:
        """After the best multiple of Newton's step."""
        rows, columns = plan.rows, plan.columns
        shares = plan.matrix * scalings
        row_totals = shares.sum(-1)[:, None]
        shares.div_(row_totals.mT)
        row_sums, optimal_columns = rows.optimal_sums(row_totals), columns.optimal_sums(scalings)
        column_sums = torch.baddbmm(plan.floor, row_sums, shares)
        gradient = optimal_columns - column_sums

        # Minus the Hessian of the dual objective, with the two ridges.
        diagonal = column_sums.add_(gradient.abs(), alpha=1 / _RADIUS)
        if columns.rate is not None:
            diagonal.addcmul_(columns.rate, optimal_columns, value=-1)
        coupling = row_sums if rows.damping is None else rows.damping * row_sums
        hessian = torch.diag_embed(diagonal[:, 0])
        hessian.baddbmm_(shares.mT * coupling, shares, beta=1 + self._ridge, alpha=-1)
        step = solve_linear(hessian, gradient[:, 0])[:, None]

        multiples, is_newtons_own = self._multiples
        steps = multiples * step
        row_factors = steps.exp() @ shares.mT
        # The dual objective is the columns' terms less the rows'. A near tie goes to Newton's own.
        column_terms = columns.dual_terms(steps)
        gains = torch.baddbmm(is_newtons_own, column_terms, optimal_columns.mT, beta=_GAIN_ROUNDING)
        gains.baddbmm_(rows.dual_terms(row_factors.log()), row_sums.mT, alpha=-1)
        best = gains.argmax(1, keepdim=True).expand_as(row_totals)
        return row_factors.gather(1, best).mul_(row_totals)

    @cached_property
    def _multiples(self) -> tuple[Tensor, Tensor]:
        """Those that the line search tries (k, 1), and a column that is 1 where the multiple is."""
        like, count = self._iteration.shares, _GREATEST_POWER - _LEAST_POWER + 1
        powers = _LEAST_POWER, _GREATEST_POWER, count
        multiples = torch.logspace(*powers, math.sqrt(2), dtype=like.dtype, device=like.device)
        identity = torch.eye(count, dtype=like.dtype, device=like.device)
        return multiples[:, None], identity[:, -_LEAST_POWER, None]
