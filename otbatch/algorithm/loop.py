"""The annealed, accelerated iteration. Every decision is a per-sample ``torch.where``.

Values are read on the host only to skip work that would change nothing. The iterate is
``x = g / eps``, where ``eps`` is the regularisation of a sample's stage.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import DEFAULT_TOL, LIMITS, zero_nonfinite
from ..core.problem import Settings
from .accelerators import Accelerator
from .accuracy import Gap, is_resolved
from .annealing import Annealing, Spread, Start
from .iteration import Iteration, Point
from .marginals import greatest_softness
from .plan import plan_reg
from .schedule import (
    LEAST_SOFT_AIM,
    NOISE,
    RELAXATIONS,
    SOFT_AIM,
    SOFT_RANGE,
    is_plausible_start,
    loss_tolerance,
    stage_patience,
)

_EPOCH = 3  # iterations between chances to change stage: each change rebuilds the chunk's kernels
# Plain iterations before each of Newton's steps is judged. They repair single bins, for which a
# long step is far from linear. They do not count towards the budget.
_SMOOTHING_ITERATIONS = 3
_RANGE_PERIOD = 40  # iterations between looks at whether narrow products still serve each sample

# A narrow kernel's range can cut a long step short, and a light column would not show that in the
# error. So a sample stops only after a short plain step, or if what is left of it is negligible.
_SHORT_STEP = 3.0
_NEGLIGIBLE_STEP = 0.01

# Large potentials round, and so does the error that is computed from them. That may excuse an error
# up to this, and no more: beyond it the plan itself is noise. The tuned engines excuse nothing:
# they hand a sample that misses tol to this loop, which has the last word.
_WORST_NOISE = DEFAULT_TOL[torch.float32]


class Phase(NamedTuple):
    """One run of the loop. A sample that it leaves unfinished may get another."""

    budget: int
    """The most iterations."""
    patience: int | None = None
    """After this many, a sample is left for the next phase as soon as it has reached ``reg``."""
    is_trusted: bool = False
    """Whether the start is kept, whatever its first iterations show."""


class Iterate(NamedTuple):
    f: Tensor
    g: Tensor
    error: Tensor
    n_iter: Tensor
    converged: Tensor
    duality_gap: Tensor
    """The objective of the plan, less the dual objective."""
    declined: Tensor | None
    """The samples that are beyond narrow products, if any may be."""


def _unless(samples: Tensor, excepted: Tensor) -> Tensor:
    """``samples & ~excepted``, in one launch."""
    return samples.masked_fill(excepted, False)


def _soft_aim(reg: Tensor, near: Tensor, settings: Settings) -> Tensor:
    """The error at which an unbalanced sample stops: ``tol``, or less; see ``schedule``."""
    softness = greatest_softness(settings)
    share = (SOFT_AIM * reg * softness).clamp_max(1).where(near * softness > SOFT_RANGE, 1)
    return (share * settings.tol).clamp_min(min(settings.tol, LEAST_SOFT_AIM))


class Loop:
    """The state of a chunk's samples between iterations. Per-sample numbers are (B, 1).

    Args:
        init: The first ``g``. A sample for which it has no finite entry starts cold.
    """

    def __init__(
        self,
        iteration: Iteration,
        accelerator: Accelerator,
        reg: Tensor,
        spread: Spread,
        init: Tensor | None,
        phase: Phase,
    ) -> None:
        settings = iteration.settings
        self._iteration, self._accelerator, self._reg, self._phase = (
            iteration,
            accelerator,
            reg,
            phase,
        )
        self._tol, self._has_init = settings.tol, init is not None
        self._anneals = iteration.cost.anneals and not settings.symmetric()
        self._epoch = 1 if accelerator.leaps else min(_EPOCH, stage_patience(settings.n_iter))

        self._x, start = self._start(init, spread)
        self._annealing = Annealing(
            reg,
            spread,
            start,
            settings,
            phase.budget,
            self._anneals,
            is_reheating=accelerator.leaps,
        )
        self._may_blur = self._anneals and (
            not settings.may_read()
            or bool((spread.whole > LIMITS[reg.dtype].resolvable * reg).any())
        )
        self._soft_aim = None if settings.balanced() else _soft_aim(reg, spread.near, settings)
        self._count = 0
        self._n_iter = torch.zeros_like(reg, dtype=torch.int32)
        self._running = iteration.share.sum(-1, keepdim=True) > 0
        self._closing = torch.zeros_like(self._running)  # within tol, with one plain step to go
        self._may_over_relax = self._running
        self._last_plain_step = self._x  # from the last accepted iterate
        self._unguarded = torch.full_like(reg, -math.inf)
        self._value_to_reach = self._unguarded  # an iteration below this undoes its step
        self._must_absorb = True

        self._solvable, self._last_range_check = self._running, 0
        self._takes_short_step = self._closing
        self._declined: Tensor | None = None
        self._watches_light_columns = False
        if iteration.cost.product_dtype is not None:
            self._declined = torch.zeros_like(self._running)
            self._watches_light_columns = iteration.has_light_columns()
        if self._watches_light_columns:
            self._declined = _unless(self._solvable, iteration.has_faithful_weights())
        self._freeze(self._closing if self._declined is None else self._declined)

    def _start(self, init: Tensor | None, spread: Spread) -> tuple[Tensor, Start]:
        """The first iterate. An entry that ``init`` leaves unknown starts lowest."""
        reg, is_trusted = self._reg, self._phase.is_trusted
        if init is None:
            cold = torch.zeros_like(reg, dtype=torch.bool)
            return torch.zeros_like(self._iteration.share), Start(cold, 0 * reg, reg, False)
        known = init.isfinite() & ~self._iteration.empty_b
        g = (init - init.where(known, math.inf).amin(-1, keepdim=True)).where(known, 0)
        warm, extent = known.any(-1, keepdim=True), g.amax(-1, keepdim=True)
        if not is_trusted:
            warm = warm & is_plausible_start(extent, spread.whole, reg, loss=0)
        g = g.where(warm, 0)
        final = self._final_reg(g)
        return zero_nonfinite(g / final), Start(warm, extent, final, is_trusted)

    def _final_reg(self, g: Tensor) -> Tensor:
        return plan_reg(self._reg[:, 0], g, self._iteration.share, self._iteration.settings)[
            :, None
        ]

    def run(self) -> Iterate:
        while True:
            self._keep_within_reach()
            if self._accelerator.leaps:
                self._smooth()
            relaxed = self._over_relax()
            point = self._evaluate()
            accepted = point.value >= self._value_to_reach  # which NaN never is
            gap = self._stop(point, accepted)
            if self._count >= self._last_range_check + _RANGE_PERIOD:
                self._decline(point)
            if self._count == self._phase.budget or self._is_done:
                return self._finish(point, gap or self._iteration.gap(point))

            following = self._step(point, accepted)
            if self._is_time_to_anneal(relaxed):
                following = self._anneal(point, accepted, following)
            elif gap and self._watches_light_columns:  # a closing step must not be clamped
                self._must_absorb = self._has_drifted(following)
            # A frozen sample keeps its iterate, so every later iteration finds the same point
            # there.
            self._x = following.where(self._running, self._x)

    def _keep_within_reach(self) -> None:
        """Absorb the iterate into a new kernel, or else hold it where the old one is exact."""
        if self._must_absorb:
            self._iteration.cool(self._annealing.eps)
            self._anchor, self._reach = self._x, self._iteration.logsumexp.reach
            if self._reach is not None:
                self._bounds = self._x - self._reach, self._x + self._reach
        else:
            self._clamp()

    def _clamp(self) -> None:
        if self._reach is not None:
            self._x = self._x.clamp(*self._bounds)

    def _smooth(self) -> None:
        for _ in range(_SMOOTHING_ITERATIONS):
            plain = self._x - self._iteration(self._x).correction
            self._x = plain.where(self._running, self._x)
            self._clamp()

    def _over_relax(self) -> bool:
        """Run the cheap iterations of ``RELAXATIONS`` if they apply, and say whether they did."""
        judges_init = self._count == 0 and self._has_init
        fits = self._count + len(RELAXATIONS) < self._phase.budget - 1
        if judges_init or not fits or self._accelerator.leaps or not self._iteration.can_relax():
            return False
        self._count += len(RELAXATIONS)
        moving = _unless(self._running, self._closing)
        if self._tol == 0 or moving.any():
            step, within_tol = self._iteration.relax(self._x, self._may_over_relax)
            self._x = self._x.addcmul(step, moving)
            self._clamp()
            self._n_iter.add_(moving, alpha=len(RELAXATIONS))
            if self._tol > 0:
                self._closing = self._closing | within_tol
        return True

    def _evaluate(self) -> Point:
        point = self._iteration(self._x)
        self._count += 1
        self._n_iter += self._running
        if self._must_absorb:
            self._must_absorb = False
            noise = self._iteration.noise(point)
            self._value_noise = noise + NOISE * torch.finfo(noise.dtype).eps * point.value.abs()
            tol = self._iteration.settings.trial_tol()
            # The goal is the error that counts as converged. A sample stops at its aim.
            self._goal = noise.clamp(tol, max(tol, _WORST_NOISE))
            self._aim = self._goal
            if self._soft_aim is not None:
                self._aim = self._goal.minimum(noise.maximum(self._soft_aim))
            self._at_reg = self._annealing.eps == self._annealing.final
            may_restart = self._annealing.has_trials() or not self._iteration.settings.may_read()
            self._is_last_stage = not may_restart and bool(self._at_reg.all())
        return point

    def _stop(self, point: Point, accepted: Tensor) -> Gap | None:
        """A sample stops after a plain step within tol, which settles the lightest bins too.

        Return the point's gap, if that was needed.
        """
        if self._tol == 0:
            return None
        close, gap = self._at_reg & (point.error <= self._aim), None
        is_patient = self._phase.patience is None or self._count < self._phase.patience
        if (close & self._running).any():
            gap = self._iteration.gap(point)
            close = close & (gap.relative <= loss_tolerance(self._tol))
        elif is_patient:
            self._closing = self._takes_short_step = close
            return None
        finished = close & self._closing
        if self._watches_light_columns:
            longest = point.excess.abs().amax(-1, keepdim=True)
            finished = finished & (self._takes_short_step | (longest < _NEGLIGIBLE_STEP))
            self._takes_short_step = close & accepted & (longest < _SHORT_STEP)
        if not is_patient:
            finished = finished | (self._at_reg & accepted & ~close)
        self._freeze(finished)
        self._closing = close & accepted
        return gap

    def _freeze(self, samples: Tensor) -> None:
        self._running = _unless(self._running, samples)
        self._is_done = self._tol > 0 and not self._running.any()

    def _decline(self, point: Point) -> None:
        """Stop the samples that narrow products do not serve, since they might never converge."""
        self._last_range_check = self._count
        if self._declined is None:
            return
        self._declined |= _unless(self._solvable, self._iteration.is_in_range(point))
        if self._watches_light_columns:
            is_unsettled = point.excess.abs().amax(-1, keepdim=True) > _SHORT_STEP
            self._declined |= self._running & (point.error <= self._tol) & is_unsettled
        self._freeze(self._declined)

    def _step(self, point: Point, accepted: Tensor) -> Tensor:
        """The accelerator's proposal, or the plain step after a rejection and to close."""
        guarded = _unless(accepted, self._closing)
        if self._accelerator.leaps:  # spare the linear systems whose solutions would not be used
            ends_stage = ~self._at_reg & (point.error < self._goal)
            guarded = _unless(guarded & self._running, ends_stage)
        plain, proposal = self._accelerator.propose(self._x, point, accepted, guarded)
        self._last_plain_step = plain.where(accepted, self._last_plain_step)
        self._value_to_reach = (point.value - self._value_noise).where(guarded, self._unguarded)
        self._may_over_relax = guarded
        return proposal.where(guarded, self._last_plain_step)

    def _is_time_to_anneal(self, relaxed: bool) -> bool:
        if self._count == self._phase.budget - 1:
            return True
        judged_init = self._count == 1 and self._has_init
        can_change = self._anneals or self._reach is not None or self._has_init
        return can_change and (judged_init or relaxed or self._count % self._epoch == 0)

    def _anneal(self, point: Point, accepted: Tensor, following: Tensor) -> Tensor:
        """Change stages, and return the next iterate. The last iteration is always at ``reg``."""
        annealing, may_read = self._annealing, self._iteration.settings.may_read()
        if self._may_blur:
            final = self._final_reg(self._last_plain_step * annealing.eps)
            annealing.final = annealing.final.where(self._at_reg, final.minimum(annealing.eps))
        if self._count == self._phase.budget - 1:
            eps, changing = annealing.final, self._running
        elif self._is_last_stage:
            self._must_absorb = self._has_drifted(following)
            return following
        else:
            eps, restarts = annealing.advance(point, accepted, self._count, self._goal)
            changing = eps != annealing.eps
            if restarts is not None:
                self._last_plain_step = self._last_plain_step.masked_fill(restarts, 0)
                changing = changing | restarts
            changing = changing & self._running

        if not may_read or changing.any():
            self._must_absorb = True
            return self._begin_stage(changing, eps).where(changing, following)
        self._must_absorb = self._has_drifted(following)
        return following

    def _has_drifted(self, x: Tensor) -> bool:
        """Whether any running sample has gone half of the way to the end of its kernel's reach."""
        if self._reach is None:
            return False
        drift = (x - self._anchor).abs_().amax(-1, keepdim=True)
        return bool((self._running & (2 * drift > self._reach)).any())

    def _begin_stage(self, samples: Tensor, eps: Tensor) -> Tensor:
        """Start these samples at ``eps`` from their last plain step, and return that iterate."""
        self._accelerator.forget(samples)
        self._value_to_reach = self._unguarded.where(samples, self._value_to_reach)
        self._may_over_relax = self._may_over_relax | samples
        # A constant in the iterate would grow with each cooling, and round the rest away.
        empty = self._iteration.empty_b
        lowest = self._last_plain_step.masked_fill(empty, math.inf).amin(-1, keepdim=True)
        g = (self._last_plain_step - lowest).mul_(self._annealing.eps).masked_fill_(empty, 0)
        return self._annealing.begin(samples, g, eps, self._count)

    def _finish(self, point: Point, gap: Gap) -> Iterate:
        if self._last_range_check < self._count:
            self._decline(point)
        eps = self._annealing.eps
        # A sample that is within tol but short of its aim is worth the next phase, if there is one.
        goal = self._goal if self._phase.patience is None else self._aim
        converged = point.error <= (goal if self._tol > 0 else 0)
        converged &= gap.relative <= loss_tolerance(self._tol)
        converged &= is_resolved(self._iteration.plan(point)) & (eps == self._reg)
        return Iterate(
            f=-eps * point.minus_f,
            g=eps * point.g,
            error=point.error[:, 0],
            n_iter=self._n_iter[:, 0],
            converged=converged[:, 0],
            duality_gap=(eps * self._iteration.mass * gap.duality)[:, 0],
            declined=None if self._declined is None else self._declined[:, 0],
        )
