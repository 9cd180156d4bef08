"""The regularisation ``eps`` at which each sample iterates, in stages on the way down to ``reg``.

A sample whose cold start fails its trial (see ``starts``) is *reheated*: it anneals again from a
larger ``eps``. If the potentials grow beyond what their dtype resolves, annealing stops above
``reg``. ``plan.plan_reg`` recovers that last ``eps`` from ``g``, so the plan, its cost and its
derivatives agree.

``schedule`` has the constants. Per-sample tensors are (B, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS
from . import schedule
from .iteration import Evaluation, Iteration
from .schedule import COOLING, FIRST_RATIO, HOTTEST
from .starts import CostRange, Start, StartTrials


class Cooling(NamedTuple):
    """How a run of the loop anneals."""

    budget: int
    """Its iterations."""
    first_ratio: float = FIRST_RATIO
    """``range(C) / eps`` in the first stage."""
    hottest: float = math.inf
    """The largest first ``eps / reg`` from which a short budget can still get down to ``reg``."""
    is_trusted: bool = False
    """Whether no start is put on trial."""
    is_reheated: bool = False
    """Whether all samples begin as after a failed trial. Each stage then runs to ``tol``, and
    starts from potentials that are extrapolated from the last two."""

    def may_ignore_far_costs(self) -> bool:
        """Whether a cold start may begin below them, on trial.

        A trusted start gets no trial, and a short budget starts too low for them to do harm.
        """
        return self.hottest == math.inf and not self.is_trusted


class Annealing:
    """The stages of a chunk's samples."""

    is_over: bool
    """Whether all are in their final stage, and none can start again. If that is so from the
    outset, the chunk has only ``eps``, and no method but ``note_final_stages`` may be called."""
    is_final: Tensor | None = None
    """Which samples were in their final stage when the kernel was built. None stands for all."""

    def __init__(
        self,
        iteration: Iteration,
        reg: Tensor,
        cost_range: CostRange,
        start: Start,
        cooling: Cooling,
    ) -> None:
        settings = iteration.settings
        self._iteration, self._near_range, self._start = iteration, cost_range.near, start
        self.reg, self.has_init = reg, start.is_warm is not None
        anneals = iteration.cost.anneals and not settings.symmetric()
        is_wide = cost_range.widest > schedule.LAST_STAGE * cooling.first_ratio
        has_stages = anneals and is_wide and cooling.hottest > 1
        self._may_outgrow_dtype = anneals and cost_range.widest > LIMITS[reg.dtype].resolvable
        self.eps = self.final_eps = start.final_eps
        self.is_over = not (has_stages or self.has_init)
        if not self.is_over:
            self._plan_stages(cost_range, cooling, has_stages)

    def _plan_stages(self, cost_range: CostRange, cooling: Cooling, has_stages: bool) -> None:
        reg, start, settings = self.reg, self._start, self._iteration.settings
        may_have_far_costs = has_stages and cost_range.widest > schedule.FAR_GAP * FIRST_RATIO
        may_ignore_costs = may_have_far_costs and cooling.may_ignore_far_costs()

        # The eps of the next cold start, and that of a cold start which ignores no cost.
        self._first_eps = self._eps_for_all_costs = reg
        if has_stages:
            hottest = min(cooling.hottest, HOTTEST) * reg
            self._first_eps = _snapped(cost_range.near / cooling.first_ratio, reg).minimum(hottest)
            self._eps_for_all_costs = self._first_eps
        if may_ignore_costs:
            self._eps_for_all_costs = _snapped(cost_range.whole / cooling.first_ratio, reg)
        is_warm = (
            torch.zeros_like(reg, dtype=torch.bool) if start.is_warm is None else start.is_warm
        )
        self.eps = start.final_eps.where(is_warm, self._first_eps)
        stage_tol = schedule.STAGE_TOL_FACTOR * reg / self._first_eps
        self._stage_tol = stage_tol.clamp(schedule.LEAST_STAGE_TOL, schedule.STAGE_TOL)
        self._stage_start = torch.zeros_like(reg)

        self._trials = None
        if may_ignore_costs or (self.has_init and not cooling.is_trusted):
            on_trial = is_warm | self._ignores_far_costs()
            if not settings.may_read() or on_trial.any():
                self._trials = StartTrials(on_trial, is_warm, cost_range.near / reg, cooling.budget)
        self._may_reheat = self._trials is not None or cooling.is_reheated
        if self._may_reheat:
            self._is_reheated = torch.full_like(is_warm, cooling.is_reheated)
            self._earlier_g = torch.zeros_like(reg)  # at the end of the stage before this one

    def note_final_stages(self) -> None:
        """Bring ``is_final`` up to date, for a new kernel."""
        if self.is_over:
            return
        self.is_final = self.eps == self.final_eps
        if self._trials is None and self._iteration.settings.may_read() and self.is_final.all():
            self.is_final, self.is_over = None, True

    def limit_cooling(self, x: Tensor) -> None:
        """Raise ``final_eps`` above ``reg`` if potentials of this size would round too coarsely."""
        if self._may_outgrow_dtype and self.is_final is not None:
            least_eps = self._iteration.plan_reg(self.reg, x * self.eps)
            self.final_eps = self.final_eps.where(self.is_final, least_eps.minimum(self.eps))

    def advance(
        self, evaluation: Evaluation, accepted: Tensor, count: int, converged_error: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Judge iteration number ``count``.

        Return each sample's next ``eps``, and which samples go back to a cold start if any can.
        """
        n_iter, trials = self._iteration.settings.n_iter, self._trials
        stage_length, stage_tol = count - self._stage_start, self._stage_tol
        if self._may_reheat:
            stage_tol = converged_error.where(self._is_reheated, stage_tol)
        is_settled = accepted & (evaluation.error < stage_tol)
        ends_stage = is_settled | (stage_length >= schedule.stage_patience(n_iter))
        if trials is None:
            return self._cooled(ends_stage), None

        passed = evaluation.error <= converged_error
        failed = trials.on_trial & trials.record(evaluation.error, count) & ~passed
        if count == 1 and self.has_init:
            failed = failed | (trials.is_warm & ~self._is_fair_warm_start(evaluation))

        # A trial far above reg stays in its first stage until it is decided, or takes too long.
        stays_hot = trials.on_trial & (self.eps > schedule.DEEP_TRIAL * self.reg)
        ends_hot_stage = passed | (stage_length >= schedule.trial_patience(n_iter))
        ends_stage = ends_hot_stage.where(stays_hot, ends_stage)
        is_undecided = trials.on_trial & ~passed & ~(stays_hot & ends_stage)

        self._reheat(failed & ~trials.is_warm)
        self.final_eps = self.reg.where(failed, self.final_eps)
        eps = self._first_eps.where(failed, self._cooled(ends_stage))
        trials.on_trial = self._ignores_far_costs().where(failed, is_undecided)
        trials.is_warm = trials.is_warm & ~failed
        trials.forget(failed | (eps != self.eps), count)
        return eps, failed

    def begin_stage(self, samples: Tensor, x: Tensor, eps: Tensor, count: int) -> Tensor:
        """These samples end their stage at ``x``, and start one at ``eps``. Return its iterate."""
        g = self._iteration.above_least(x).mul_(self.eps)
        if self._may_reheat:
            g = self._extrapolated(samples, g, eps)
        self.eps = eps.where(samples, self.eps)
        self._stage_start = self._stage_start.masked_fill(samples, count)
        return g / eps

    def _extrapolated(self, samples: Tensor, g: Tensor, eps: Tensor) -> Tensor:
        """For reheated samples, ``g`` at ``eps`` on the line through their last two stages."""
        has_two_stages = self._is_reheated & (eps < self.eps) & (self.eps < self._first_eps)
        factor = (1 - eps / self.eps) / (COOLING - 1)
        extrapolated = (g + factor * (g - self._earlier_g)).where(has_two_stages, g)
        self._earlier_g = g.where(samples, self._earlier_g)
        return extrapolated

    def _ignores_far_costs(self) -> Tensor:
        return self._first_eps < self._eps_for_all_costs

    def _cooled(self, samples: Tensor) -> Tensor:
        return _snapped(self.eps / COOLING, self.final_eps).where(samples, self.eps)

    def _is_fair_warm_start(self, first: Evaluation) -> Tensor:
        is_fair = first.error < schedule.COLD_ERROR
        if not self._iteration.settings.balanced():
            return is_fair  # the far bins of an unbalanced problem have large potentials at no cost
        extent, loss = self._start.extent, self.eps * first.objective.abs()
        return is_fair & schedule.is_plausible_start(extent, self._near_range, self.reg, loss)

    def _reheat(self, samples: Tensor) -> None:
        """Raise the ``eps`` of these samples' next cold start."""
        factor = torch.where(self._is_reheated, schedule.REHEATING, schedule.FLATTENING)
        hotter = (factor * self._first_eps).minimum(HOTTEST * self.reg)
        cannot_rise = hotter <= self._first_eps
        nears_all_costs = schedule.OVERHEATING * hotter > self._eps_for_all_costs
        last_resort = schedule.OVERHEATING * self._eps_for_all_costs
        hotter = last_resort.where(cannot_rise | nears_all_costs, hotter)
        self._first_eps = hotter.where(samples, self._first_eps)
        self._is_reheated = self._is_reheated | samples


def _snapped(eps: Tensor, final_eps: Tensor) -> Tensor:
    """``eps``, or ``final_eps`` if a stage so close to it is not worth its own kernel."""
    return eps.where(eps > schedule.LAST_STAGE * final_eps, final_eps)
