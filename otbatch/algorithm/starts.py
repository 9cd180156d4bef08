"""Where each sample starts, and when a start that has proved poor is given up.

Annealing from a mask of 1e9 would leave potentials of that size, whose rounding swamps the plan. So
a cold start takes its first ``eps`` from the *near* costs: those that every plan must use, and all
above them up to the first gap of a factor ``FAR_GAP``. The others are *far*. They stay in the
problem, and only the start ignores them.

Such a start may be wrong, and so may a warm one. Both are *on trial*: the loop watches their error,
and can give them up. A trial passes when the error reaches ``tol``. It fails when a window of
iterations ends on a plateau, if enough of the budget is left to start again. One that does neither
is dropped, and its start is kept. With the constants in ``schedule``:

- A warm start fails if a window lowers its error by less than 20%, and at once if its range is
  implausible or its first error is above 0.5. The sample then starts cold.
- A cold start fails if 8 iterations lower its error by less than 1%, as happens when some mass has
  no near partner. The sample then starts again at a larger ``eps``; see ``annealing``.

Per-sample tensors are (B, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import zero_nonfinite
from ..core.problem import Settings
from ..costs import Cost
from . import schedule
from .iteration import Iteration
from .marginals import marginals
from .over_rows import OverRows
from .schedule import COOLING, FAR_GAP, FIRST_RATIO


class CostRange(NamedTuple):
    near: Tensor
    """The range of the costs without the far ones."""
    whole: Tensor
    widest: float
    """The largest ``whole / reg`` in the chunk. It is +inf if that may not be read."""


def find_cost_range(
    cost: Cost,
    a: Tensor,
    b: Tensor,
    reg: Tensor,
    whole: Tensor,
    settings: Settings,
    seeks_far_costs: bool,
) -> CostRange:
    """Find the range of the near costs. ``whole`` is that of all the costs."""
    whole, may_read = whole[..., None].expand_as(reg), settings.may_read()
    if not cost.anneals or settings.symmetric():
        return CostRange(whole, whole, math.inf)
    widest = float((whole / reg).max()) if may_read else math.inf
    widest = math.inf if math.isnan(widest) else widest
    if not seeks_far_costs or widest <= FAR_GAP * FIRST_RATIO:
        return CostRange(whole, whole, widest)
    over_rows, least_near = OverRows(settings), FIRST_RATIO * reg
    scales = over_rows.scales(cost, a > 0, b > 0, reg[:, 0])

    # Each bin pays its least cost, unless that is so far above rho that its mass is destroyed.
    near = torch.zeros_like(reg)
    sides = zip((scales.rows, scales.columns), (a, b), marginals(settings), strict=True)
    for least, weights, marginal in sides:
        paid = least.where(marginal.paid(least, weights, FIRST_RATIO), 0)
        near = near.maximum(paid.amax(-1, keepdim=True))
    near = over_rows.ranks.maximum(near)

    for _ in range(schedule.FAR_GAP_PASSES):
        ceiling = FAR_GAP * near.maximum(least_near)
        below = scales.costs.where(scales.costs <= ceiling[..., None], 0)
        highest = over_rows.ranks.maximum(below.amax((-2, -1))[:, None])
        last_near = near
        near = highest.maximum(near).where(ceiling < whole, whole)
        if may_read and not ((near > last_near) & (near < whole)).any():
            break
    return CostRange(near, whole, widest)


class Start(NamedTuple):
    """How each sample begins."""

    x: Tensor
    """The first iterate, which is zero for a cold start."""
    final_eps: Tensor
    """``plan_reg`` of the first ``g``. A warm start iterates at this ``eps`` from the outset."""
    is_warm: Tensor | None = None
    """None without an ``init``, as is ``extent``."""
    extent: Tensor | None = None
    """The range of the first ``g``."""


def choose_start(
    iteration: Iteration, init: Tensor | None, reg: Tensor, cost_range: CostRange, is_trusted: bool
) -> Start:
    """Start from ``g = init`` where that is plausible. Its unknown entries get its least value."""
    if init is None:
        return Start(torch.zeros_like(iteration.shares), reg)
    known = init.isfinite() & ~iteration.empty_b
    g = (init - init.where(known, math.inf).amin(-1, keepdim=True)).where(known, 0)
    is_warm, extent = known.any(-1, keepdim=True), g.amax(-1, keepdim=True)
    if not is_trusted:
        is_warm = is_warm & schedule.is_plausible_start(extent, cost_range.whole, reg, loss=0)
    g = g.where(is_warm, 0)
    final_eps = iteration.plan_reg(reg, g)
    return Start(zero_nonfinite(g / final_eps), final_eps, is_warm, extent)


class StartTrials:
    """The starts of a chunk that may yet be given up, and the errors that they have reached.

    Args:
        on_trial: Which samples have such a start.
        is_warm: Which of those starts are warm. The others ignore far costs.
        ratio: The range of the near costs over ``reg``.
    """

    def __init__(self, on_trial: Tensor, is_warm: Tensor, ratio: Tensor, budget: int) -> None:
        self.on_trial, self.is_warm, self._budget = on_trial, is_warm, budget
        coolings = zero_nonfinite((ratio / FIRST_RATIO).log() / math.log(COOLING)).round()
        self._warm_window = schedule.WARM_WINDOW * (2 * coolings - 1).clamp_min(1)
        self._window_start = torch.zeros_like(ratio)
        self._least_error = self._last_window_error = torch.full_like(ratio, math.inf)

    def record(self, error: Tensor, count: int) -> Tensor:
        """Note the error of iteration number ``count``. Return which samples are on a plateau."""
        self._least_error = least = self._least_error.fmin(error)
        if count == 1:
            self._last_window_error = least.where(self.is_warm, math.inf)
        window = self._warm_window.where(self.is_warm, schedule.FAR_WINDOW)
        progress = torch.where(self.is_warm, schedule.WARM_PROGRESS, schedule.FAR_PROGRESS)
        reserve = torch.where(self.is_warm, schedule.WARM_RESERVE, schedule.FAR_RESERVE)

        window_ends = count - self._window_start >= window
        has_stalled = window_ends & (least > progress * self._last_window_error)
        self._window_start = self._window_start.masked_fill(window_ends, count)
        self._last_window_error = least.where(window_ends, self._last_window_error)
        is_level = error <= schedule.PLATEAU_BAND * least
        has_budget_to_restart = self._budget - count >= reserve * count
        return has_stalled & is_level & has_budget_to_restart

    def forget(self, samples: Tensor, count: int) -> None:
        """These samples start a stage, whose errors do not compare with the earlier ones."""
        self._window_start = self._window_start.masked_fill(samples, count)
        self._least_error = self._least_error.masked_fill(samples, math.inf)
        self._last_window_error = self._last_window_error.masked_fill(samples, math.inf)
