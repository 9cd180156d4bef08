"""When each sample of the torch engine stops, and whether it has then converged.

A sample stops after a plain step that ends within ``tol``, since such a step also settles the bins
that are too light to show in the error. Per-sample tensors are (B, 1).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import DEFAULT_TOL
from ..core.problem import Settings
from .accuracy import DualityGap, is_resolved
from .iteration import Evaluation, Iteration
from .marginals import greatest_softness
from .schedule import (
    COLUMN_SLACK,
    LEAST_UNBALANCED_TOL,
    NOISE,
    SOFT_RANGE,
    UNBALANCED_TOL_FACTOR,
    loss_tolerance,
)

# Large potentials round, and so does the error that is computed from them. An error within that
# rounding counts as converged, but only up to this size: beyond it the plan itself is noise. The
# tuned engines have no such rule, since a sample that misses tol there is solved again here.
_LARGEST_NOISE = DEFAULT_TOL[torch.float32]

_FLOAT32_CHECK_PERIOD = 40  # iterations between checks that float32 products are accurate enough
# The narrow exact range of a float32 kernel can clamp a long step, and a light column would not
# show that in the error. So a sample stops only after a short step, or if its next is negligible.
_SHORT_STEP = 3.0
_NEGLIGIBLE_STEP = 0.01


class _Thresholds(NamedTuple):
    """What follows from the rounding of the present kernel, and from its stage."""

    converged_error: Tensor
    """The largest error that counts as converged: ``tol``, or the error's own rounding."""
    stopping_error: Tensor
    """The error at which a sample stops. If it is unbalanced, this can be the smaller one."""
    objective_noise: Tensor
    """The rounding in the dual objective."""
    may_stop: Tensor | None
    """Which samples are in their final stage. None stands for all."""


def without(samples: Tensor, excepted: Tensor) -> Tensor:
    """``samples & ~excepted``, in one launch."""
    return samples.masked_fill(excepted, False)


def _among(samples: Tensor, allowed: Tensor | None) -> Tensor:
    return samples if allowed is None else samples & allowed


class Progress:
    """Which samples of a chunk are still running, and how many iterations each has taken.

    Args:
        near_range: That of the costs, without the far ones.
        patience: As in ``Phase``.
        in_bursts: Whether the steps come in ``bursts``, which end with a plain one.
    """

    thresholds: _Thresholds

    def __init__(
        self,
        iteration: Iteration,
        reg: Tensor,
        near_range: Tensor,
        patience: int | None,
        in_bursts: bool,
    ) -> None:
        settings = iteration.settings
        self._iteration, self._tol, self._patience = iteration, settings.tol, patience
        self._in_bursts, self.all_have_stopped = in_bursts, False
        self._unbalanced_tol = _unbalanced_tol(reg, near_range, settings)
        self.n_iter = torch.zeros_like(reg, dtype=torch.int32)
        self.has_mass = self.running = iteration.shares.any(-1, keepdim=True)
        self.closing = torch.zeros_like(self.running)
        """Which samples are within ``tol``, with one plain step to go."""

        self._float32 = None
        if iteration.cost.product_dtype is not None:
            self._float32 = _Float32Guard(iteration, self.running)
        self.has_light_columns = self._float32 is not None and self._float32.has_light_columns
        self._takes_short_step = self.closing
        if self._float32:
            self._stop(self._float32.declined)

    def set_thresholds(self, evaluation: Evaluation, may_stop: Tensor | None) -> None:
        """From the first evaluation on a new kernel."""
        noise, tol = self._iteration.noise(evaluation), self._iteration.settings.trial_tol()
        converged_error = stopping_error = noise.clamp(tol, max(tol, _LARGEST_NOISE))
        if self._unbalanced_tol is not None:
            stopping_error = converged_error.minimum(noise.maximum(self._unbalanced_tol))
        objective_noise = noise.add(
            evaluation.objective.abs(), alpha=NOISE * torch.finfo(noise.dtype).eps
        )
        self.thresholds = _Thresholds(converged_error, stopping_error, objective_noise, may_stop)

    def record_steps(self, samples: Tensor, count: int, within_tol: Tensor | None = None) -> None:
        """These samples have taken this many steps since they were last judged."""
        self.n_iter.add_(samples, alpha=count)
        if within_tol is not None and self._tol > 0:
            self.closing = self.closing | within_tol

    def record(self, evaluation: Evaluation, accepted: Tensor, count: int) -> DualityGap | None:
        """Judge iteration number ``count``. Return its duality gap, if that had to be computed."""
        self.n_iter += self.running
        gap = self._stop_finished(evaluation, accepted, count) if self._tol > 0 else None
        if self._float32 and count >= self._float32.last_check + _FLOAT32_CHECK_PERIOD:
            self._stop(self._float32.check(evaluation, self.running, count))
        return gap

    def _stop_finished(
        self, evaluation: Evaluation, accepted: Tensor, count: int
    ) -> DualityGap | None:
        may_stop, gap = self.thresholds.may_stop, None
        is_close = _among(evaluation.error <= self.thresholds.stopping_error, may_stop)
        is_out_of_patience = self._patience is not None and count >= self._patience
        if self._in_bursts or (is_close & self.running).any():
            gap = self._iteration.gap(evaluation)
            is_close = is_close & (gap.relative <= loss_tolerance(self._tol))
        elif not is_out_of_patience:
            self.closing = self._takes_short_step = is_close
            return None

        is_settled = self.closing
        if self._in_bursts:  # a burst's plain step is not exact if its scalings are extreme
            is_settled = is_settled | (_step_length(evaluation) <= COLUMN_SLACK * self._tol)
        finished = is_close & is_settled
        if self.has_light_columns:
            step = _step_length(evaluation)
            finished = finished & (self._takes_short_step | (step < _NEGLIGIBLE_STEP))
            self._takes_short_step = is_close & accepted & (step < _SHORT_STEP)
        if is_out_of_patience:
            finished = finished | _among(without(accepted, is_close), may_stop)
        self._stop(finished)
        self.closing = is_close & accepted
        return gap

    def _stop(self, samples: Tensor) -> None:
        self.running = without(self.running, samples)
        self.all_have_stopped = self._tol > 0 and not self.running.any()

    def declined_at_end(self, evaluation: Evaluation, count: int) -> Tensor | None:
        """Which samples float32 products have not solved, if the products are in float32."""
        if self._float32 is None:
            return None
        if self._float32.last_check < count:
            self._float32.check(evaluation, self.running, count)
        return self._float32.declined

    def converged(self, evaluation: Evaluation, gap: DualityGap) -> Tensor:
        # If another phase follows, it also gets the samples that are short of their stopping error.
        is_last_phase = self._patience is None
        limit = self.thresholds.converged_error if is_last_phase else self.thresholds.stopping_error
        converged = evaluation.error <= (limit if self._tol > 0 else 0)
        converged &= gap.relative <= loss_tolerance(self._tol)
        return converged & is_resolved(self._iteration.plan(evaluation))


class _Float32Guard:
    """Declines the samples for which float32 products are too coarse. They might never converge."""

    def __init__(self, iteration: Iteration, has_mass: Tensor) -> None:
        self._iteration, self._has_mass, self.last_check = iteration, has_mass, 0
        self.has_light_columns = iteration.has_light_columns()
        if self.has_light_columns:
            self.declined = has_mass & iteration.is_light_on_both_sides()
        else:
            self.declined = torch.zeros_like(has_mass)

    def check(self, evaluation: Evaluation, running: Tensor, count: int) -> Tensor:
        """Judge iteration number ``count``, and return all the samples declined so far."""
        self.last_check = count
        self.declined |= without(self._has_mass, self._iteration.float32_suffices(evaluation))
        if self.has_light_columns:
            is_within_tol = evaluation.error <= self._iteration.settings.tol
            self.declined |= running & is_within_tol & (_step_length(evaluation) > _SHORT_STEP)
        return self.declined


def _step_length(evaluation: Evaluation) -> Tensor:
    """The largest entry of the plain step."""
    return torch.linalg.vector_norm(evaluation.excess, torch.inf, -1, keepdim=True)


def _unbalanced_tol(reg: Tensor, near_range: Tensor, settings: Settings) -> Tensor | None:
    """The error at which an unbalanced sample stops; see ``UNBALANCED_TOL_FACTOR``."""
    if settings.balanced():
        return None
    softness = greatest_softness(settings)
    share = (
        (UNBALANCED_TOL_FACTOR * reg * softness)
        .clamp_max(1)
        .where(near_range * softness > SOFT_RANGE, 1)
    )
    return (share * settings.tol).clamp_min(min(settings.tol, LEAST_UNBALANCED_TOL))
