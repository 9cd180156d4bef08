"""At which regularisation each sample iterations, and when it starts again.

``algorithm.schedule`` gives the rules. Per-sample numbers are (B, 1) here.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import zero_nonfinite
from ..core.problem import Settings
from ..costs import Cost
from . import schedule
from .iteration import Point
from .marginals import marginals
from .over_rows import OverRows
from .schedule import COOLING, FAR_GAP, FIRST_RATIO, HOTTEST


class Spread(NamedTuple):
    """Ranges of the costs."""

    near: Tensor
    """Without the far costs."""
    whole: Tensor


def find_spread(
    cost: Cost,
    a: Tensor,
    b: Tensor,
    reg: Tensor,
    whole: Tensor,
    settings: Settings,
    seeks_far_costs: bool,
) -> Spread:
    """Climb from the costs that the plan must use, until there is a wide gap above."""
    whole, may_read = whole[..., None].expand_as(reg), settings.may_read()
    lowest_rung = FIRST_RATIO * reg
    if not (seeks_far_costs and cost.anneals) or settings.symmetric():
        return Spread(whole, whole)
    if may_read and (whole <= FAR_GAP * lowest_rung).all():
        return Spread(whole, whole)
    over_rows = OverRows(settings)
    scales = over_rows.scales(cost, a > 0, b > 0, reg[:, 0])

    # Each bin pays its least cost, unless that is so far above rho that its mass is destroyed.
    near = torch.zeros_like(reg)
    sides = zip((scales.rows, scales.columns), (a, b), marginals(settings), strict=True)
    for least, weights, marginal in sides:
        paid = least.where(marginal.paid(least, weights, FIRST_RATIO), 0)
        near = near.maximum(paid.amax(-1, keepdim=True))
    near = over_rows.ranks.maximum(near)
    for _ in range(schedule.RUNGS):
        ceiling = FAR_GAP * near.maximum(lowest_rung)
        below = scales.costs.where(scales.costs <= ceiling[..., None], 0)
        highest = over_rows.ranks.maximum(below.amax((-2, -1))[:, None])
        higher = highest.maximum(near).where(ceiling < whole, whole)
        near, before = higher, near
        if may_read and not ((near > before) & (near < whole)).any():
            break
    return Spread(near, whole)


class Trial:
    """The starts of a chunk that may yet be given up, and their progress.

    Args:
        running: Which samples are on trial.
        warm: Which of those have a warm start. The others ignore far costs.
        ratio: The range of the near costs over ``reg``.
    """

    def __init__(self, running: Tensor, warm: Tensor, ratio: Tensor, budget: int) -> None:
        self.running, self.warm, self._budget = running, warm, budget
        coolings = zero_nonfinite((ratio / FIRST_RATIO).log() / math.log(COOLING)).round()
        self._warm_window = schedule.WARM_WINDOW * (2 * coolings - 1).clamp_min(1)
        self._window_start = torch.zeros_like(ratio)
        self._least_error = self._last_window_error = torch.full_like(ratio, math.inf)

    def record(self, error: Tensor, count: int) -> Tensor:
        """Note the error of iteration number ``count``, and return which samples are on a plateau."""
        self._least_error = least = self._least_error.fmin(error)
        if count == 1:
            self._last_window_error = least.where(self.warm, math.inf)
        window = self._warm_window.where(self.warm, schedule.FAR_WINDOW)
        progress = torch.where(self.warm, schedule.WARM_PROGRESS, schedule.FAR_PROGRESS)
        reserve = torch.where(self.warm, schedule.WARM_RESERVE, schedule.FAR_RESERVE)
        ended = count - self._window_start >= window
        stalled = ended & (least > progress * self._last_window_error)
        self._window_start = self._window_start.masked_fill(ended, count)
        self._last_window_error = least.where(ended, self._last_window_error)
        is_level = error <= schedule.PLATEAU_BAND * least
        return stalled & is_level & (self._budget - count >= reserve * count)

    def forget(self, samples: Tensor, count: int) -> None:
        """These samples start a stage, whose errors do not compare with the earlier ones."""
        self._window_start = self._window_start.masked_fill(samples, count)
        self._least_error = self._least_error.masked_fill(samples, math.inf)
        self._last_window_error = self._last_window_error.masked_fill(samples, math.inf)


class Start(NamedTuple):
    """How each sample begins."""

    warm: Tensor
    extent: Tensor
    """The range of its first ``g``."""
    final: Tensor
    """The regularisation of the last stage that goes with that ``g``; see ``plan_reg``."""
    is_trusted: bool
    """Whether the starts are kept, whatever their first iterations show."""


class Change(NamedTuple):
    """What is to follow an iteration."""

    eps: Tensor
    restarts: Tensor | None
    """Which samples go back to a cold start, if any can."""


class Annealing:
    """The stages of a chunk's samples. ``eps`` is the regularisation of the present one.

    Args:
        anneals: Whether the samples may iteration at anything but ``reg``.
        is_reheating: Whether they begin as after a failed trial: each stage runs to the goal, and
            starts from potentials that are extrapolated from the last two.
    """

    def __init__(
        self,
        reg: Tensor,
        spread: Spread,
        start: Start,
        settings: Settings,
        budget: int,
        anneals: bool,
        is_reheating: bool,
    ) -> None:
        self._reg, self._near, self._start, self._settings = reg, spread.near, start, settings
        # The eps of the next cold start, and that of one which ignores no cost.
        self._first = self._for_all_costs = reg
        if anneals and budget > 1:
            self._first = _snapped(spread.near / FIRST_RATIO, reg).minimum(HOTTEST * reg)
            self._for_all_costs = _snapped(spread.whole / FIRST_RATIO, reg)
        self.final = start.final
        self.eps = start.final.where(start.warm, self._first)
        stage_tol = schedule.STAGE_SLOPE * reg / self._first
        self._stage_tol = stage_tol.clamp(schedule.LEAST_STAGE_TOL, schedule.STAGE_TOL)
        self._stage_start = torch.zeros_like(reg)
        self._reheated = torch.full_like(start.warm, is_reheating)
        self._earlier_g = torch.zeros_like(reg)  # at the end of the stage before this one

        on_trial = (start.warm | (self._first < self._for_all_costs)) & (not start.is_trusted)
        has_trials = not settings.may_read() or bool(on_trial.any())
        self._trial = Trial(on_trial, start.warm, spread.near / reg, budget) if has_trials else None
        self._may_reheat = has_trials or is_reheating

    def has_trials(self) -> bool:
        return self._trial is not None

    def advance(self, point: Point, accepted: Tensor, count: int, goal: Tensor) -> Change:
        """Judge iteration number ``count``. An error within ``goal`` passes a trial."""
        trial, n_iter, age = self._trial, self._settings.n_iter, count - self._stage_start
        stage_tol = self._stage_tol
        if self._may_reheat:
            stage_tol = goal.where(self._reheated, stage_tol)
        settled = (accepted & (point.error < stage_tol)) | (age >= schedule.stage_patience(n_iter))
        if trial is None:
            return Change(self._cooled(settled), None)

        passed, stalled = point.error <= goal, trial.record(point.error, count)
        failed = trial.running & stalled & ~passed
        if count == 1:
            failed = failed | (trial.warm & ~self._is_fair_start(point))
        deep = trial.running & (self.eps > schedule.DEEP_TRIAL * self._reg)
        settled = (passed | (age >= schedule.trial_patience(n_iter))).where(deep, settled)
        self._reheat(failed & ~trial.warm)
        self.final = self._reg.where(failed, self.final)
        eps = self._first.where(failed, self._cooled(settled))

        goes_on = trial.running & ~passed & ~(deep & settled)
        trial.running = (self._first < self._for_all_costs).where(failed, goes_on)
        trial.warm = trial.warm & ~failed
        trial.forget(failed | (eps != self.eps), count)
        return Change(eps, failed)

    def begin(self, samples: Tensor, g: Tensor, eps: Tensor, count: int) -> Tensor:
        """These samples end their stage at ``g``, and start one at ``eps``. Return its iterate."""
        if self._may_reheat:
            has_earlier = self._reheated & (eps < self.eps) & (self.eps < self._first)
            onwards = (1 - eps / self.eps) / (COOLING - 1)
            predicted = (g + onwards * (g - self._earlier_g)).where(has_earlier, g)
            self._earlier_g = g.where(samples, self._earlier_g)
            g = predicted
        self.eps = eps.where(samples, self.eps)
        self._stage_start = self._stage_start.masked_fill(samples, count)
        return g / eps

    def _cooled(self, settled: Tensor) -> Tensor:
        return _snapped(self.eps / COOLING, self.final).where(settled, self.eps)

    def _is_fair_start(self, point: Point) -> Tensor:
        """Judge a warm start by its first iteration."""
        fair = point.error < schedule.COLD_ERROR
        if not self._settings.balanced():
            return fair  # the far bins of an unbalanced problem have large potentials at no cost
        loss = self.eps * point.value.abs()
        return fair & schedule.is_plausible_start(self._start.extent, self._near, self._reg, loss)

    def _reheat(self, samples: Tensor) -> None:
        """Raise the first eps of these samples."""
        factor = torch.where(self._reheated, schedule.REHEATING, schedule.FLATTENING)
        hotter = (factor * self._first).minimum(HOTTEST * self._reg)
        last = schedule.OVERHEATING * self._for_all_costs
        is_last = (hotter <= self._first) | (schedule.OVERHEATING * hotter > self._for_all_costs)
        self._first = last.where(is_last, hotter).where(samples, self._first)
        self._reheated = self._reheated | samples


def _snapped(eps: Tensor, final: Tensor) -> Tensor:
    return eps.where(eps > schedule.LAST_STAGE * final, final)
