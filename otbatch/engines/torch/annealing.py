"""At which regularisation each sample sweeps, and when it starts again.

``engines.schedule`` gives the rules. Per-sample numbers are (B, 1) here.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...costs import Cost
from ...precision import zero_nonfinite
from ...problem import Settings
from ..schedule import (
    COLD_ERROR,
    COOLING,
    DEEP_TRIAL,
    FAR_GAP,
    FAR_PROGRESS,
    FAR_WINDOW,
    FIRST_RATIO,
    FLATTENING,
    HOTTEST,
    LAST_STAGE,
    LEAST_STAGE_TOL,
    OVERHEATING,
    REHEATING,
    RESTART_WINDOWS,
    RUNGS,
    STAGE_SLOPE,
    STAGE_TOL,
    WARM_ENOUGH,
    WARM_PROGRESS,
    WARM_WINDOW,
    stage_patience,
    trial_patience,
)


class Spread(NamedTuple):
    """Ranges of the costs."""

    near: Tensor
    """Without the far costs."""
    whole: Tensor


def find_spread(
    cost: Cost, a: Tensor, b: Tensor, reg: Tensor, whole: Tensor, settings: Settings
) -> Spread:
    """Climb from the costs that the plan must use, until there is a wide gap above."""
    whole, may_read = whole[..., None].expand_as(reg), settings.may_read()
    lowest_rung = FIRST_RATIO * reg
    if not cost.anneals or settings.symmetric():
        return Spread(whole, whole)
    if may_read and (whole <= FAR_GAP * lowest_rung).all():
        return Spread(whole, whole)
    scales = cost.scales(a > 0, b > 0, reg[:, 0])
    if scales is None:
        return Spread(whole, whole)

    # Each bin pays its least cost, unless that is so far above rho that its mass is destroyed.
    near = torch.zeros_like(reg)
    for least, rho in ((scales.rows, settings.rho_a), (scales.columns, settings.rho_b)):
        paid = least.where(least < FIRST_RATIO * rho, 0)
        near = near.maximum(paid.amax(-1, keepdim=True))
    for _ in range(RUNGS):
        ceiling = FAR_GAP * near.maximum(lowest_rung)
        below = scales.costs.where(scales.costs <= ceiling[..., None], 0)
        higher = below.amax((-2, -1))[:, None].maximum(near).where(ceiling < whole, whole)
        near, before = higher, near
        if may_read and not ((near > before) & (near < whole)).any():
            break
    return Spread(near, whole)


class Change(NamedTuple):
    """What is to follow a sweep."""

    eps: Tensor
    restarts: Tensor | None
    """Which samples go back to a cold start, if any can."""


class Annealing:
    """The stages of a chunk's samples.

    Args:
        warm: Which samples have a warm start.
        anneals: Whether they may sweep at anything but ``reg``.
        resumed: Whether the starts are the solver's own, which only their first sweep judges.
    """

    def __init__(
        self,
        reg: Tensor,
        final: Tensor,
        spread: Spread,
        warm: Tensor,
        settings: Settings,
        budget: int,
        anneals: bool,
        resumed: bool,
    ) -> None:
        self._reg, self._warm, self._budget, self._resumed = reg, warm, budget, resumed
        self._patience = stage_patience(settings.n_iter)
        self._trial_patience = trial_patience(settings.n_iter)
        self._limit = self._first = reg
        self.final = reg
        """The regularisation of the last stage; see ``plan_reg``."""
        if anneals and budget > 1:
            self._limit = self._snapped(spread.whole / FIRST_RATIO)
            self._first = self._snapped(spread.near / FIRST_RATIO).minimum(HOTTEST * reg)
        self.eps, self.final = final.where(warm, self._first), final
        self._stage_tol = (STAGE_SLOPE * reg / self._first).clamp(LEAST_STAGE_TOL, STAGE_TOL)
        self._stage_start = torch.zeros_like(reg)

        self._on_trial = warm | (self._first < self._limit)
        self.has_trials = not settings.may_read() or bool(self._on_trial.any())
        if self.has_trials:
            coolings = (spread.near / (FIRST_RATIO * reg)).log() / math.log(COOLING)
            windows = (2 * zero_nonfinite(coolings).round() - 1).clamp_min(1)
            self._warm_window = WARM_WINDOW * windows
            self._window_start, self._reheated = torch.zeros_like(reg), torch.zeros_like(warm)
            self._earlier_g = torch.zeros_like(reg)  # at the end of the stage before this one
            self._least_error = self._last_window_error = torch.full_like(reg, math.inf)

    def _snapped(self, eps: Tensor) -> Tensor:
        return eps.where(eps > LAST_STAGE * self.final, self.final)

    def advance(self, error: Tensor, accepted: Tensor, count: int, goal: Tensor) -> Change:
        """Judge sweep number ``count``. An error within ``goal`` passes a trial."""
        age = count - self._stage_start
        stage_tol = self._stage_tol
        if self.has_trials:
            stage_tol = goal.where(self._reheated, stage_tol)
        settled = (accepted & (error < stage_tol)) | (age >= self._patience)
        if not self.has_trials:
            return Change(self._cooled(settled), None)

        passed = error <= goal
        deep = self._on_trial & (self.eps > DEEP_TRIAL * self._reg)
        settled = (passed | (age >= self._trial_patience)).where(deep, settled)
        self._on_trial = self._on_trial & ~passed
        failed = self._on_trial & self._stalled(error, count)
        eps = self._cooled(settled)
        self._on_trial = self._on_trial & ~(deep & settled) & (not self._resumed)
        self._restart(failed)

        changes = failed | (eps != self.eps)
        self._window_start = self._window_start.masked_fill(changes, count)
        self._least_error = self._least_error.masked_fill(changes, math.inf)
        self._last_window_error = self._last_window_error.masked_fill(changes, math.inf)
        return Change(self._first.where(failed, eps), failed)

    def begin(self, samples: Tensor, g: Tensor, eps: Tensor, count: int) -> Tensor:
        """These samples end their stage at ``g``, and start one at ``eps``. Return its iterate."""
        if self.has_trials:
            has_earlier = self._reheated & (eps < self.eps) & (self.eps < self._first)
            onwards = (1 - eps / self.eps) / (COOLING - 1)
            predicted = (g + onwards * (g - self._earlier_g)).where(has_earlier, g)
            g, self._earlier_g = predicted, g.where(samples, self._earlier_g)
        self.eps = eps.where(samples, self.eps)
        self._stage_start = self._stage_start.masked_fill(samples, count)
        return g / eps

    def _cooled(self, settled: Tensor) -> Tensor:
        return self._snapped(self.eps / COOLING).where(settled, self.eps)

    def _stalled(self, error: Tensor, count: int) -> Tensor:
        """Whether a window of sweeps has just ended with too little progress."""
        if count == 1:
            self._last_window_error = error.where(self._warm, math.inf)
            return self._warm & ~(error < COLD_ERROR)
        window = self._warm_window.where(self._warm, FAR_WINDOW)
        least = self._least_error.fmin(error)
        progress = torch.where(self._warm & (least > WARM_ENOUGH), WARM_PROGRESS, FAR_PROGRESS)
        required = self._last_window_error * progress
        ended = count - self._window_start >= window
        self._window_start = self._window_start.masked_fill(ended, count)
        self._last_window_error = least.where(ended, self._last_window_error)
        self._least_error = least
        return ended & (least > required) & (self._budget - count >= RESTART_WINDOWS * window)

    def _restart(self, failed: Tensor) -> None:
        """A warm start gives way to a cold one, and a cold one to a hotter one."""
        reheats = failed & ~self._warm
        hotter = (REHEATING * self._first).where(self._reheated, FLATTENING * self._first)
        hotter = hotter.minimum(HOTTEST * self._reg)
        is_last = (hotter <= self._first) | (OVERHEATING * hotter > self._limit)
        self._first = (OVERHEATING * self._limit).where(is_last, hotter).where(reheats, self._first)
        self._reheated = self._reheated | reheats
        self._warm = self._warm & ~failed
        self.final = self._reg.where(failed, self.final)
        self._on_trial = (self._first < self._limit).where(failed, self._on_trial)
