"""When each sample of the reference engine stops, and whether it has then converged."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import divide
from ...core.problem import Settings
from ...core.progress_log import ProgressLog
from ..accuracy import PlanMarginals, is_resolved, measure_gap
from ..marginals import greatest_softness, marginals
from ..plan import Usable, extent
from ..schedule import (
    LEAST_DIVERGENCE_TOL,
    NEGLIGIBLE_MASS,
    SENSITIVE_RTOL,
    loss_tolerance,
    promises_accuracy,
)

_NEAR = 0.1  # an error below which potentials move by less than reg in an iteration
# An error in the potentials' derivative reaches a loss's gradient times the range of g / reg. Up to
# this range that is harmless. Beyond it, the probe must be smaller in proportion.
_HARMLESS_RANGE = 30
# The gradient in a weight can be as large as the inverse of its share of the mass. Below this
# share, the rounding of such a gradient would take half of float64's digits from the others.
_LIGHT = 1e-8


class HalfResult(NamedTuple):
    """The result of half an iteration."""

    potential: Tensor
    shares: Tensor
    """Of each term in its soft minimum. They are minus the update's Jacobian, before damping."""


class Stopping:
    """Each sample's progress.

    The derivative of an iterate can lag far behind its value: a symmetric problem is solved by its
    first iteration. So a sample runs until its error is within ``tol``, and also until a *probe*
    has died away. That is a fixed perturbation of ``g``, carried through the Jacobian of each
    iteration. A sample whose probe is still fading at the end of the budget has not converged.

    Args:
        moving: The inputs, with no weight on the bins that take no part.
    """

    def __init__(self, moving: Usable, active_b: Tensor, settings: Settings) -> None:
        self._moving, self._active_b, self._settings = moving, active_b, settings
        a, b, reg = (tensor.detach() for tensor in moving)
        self._a, self._b, self._reg = a, b, reg[..., None]
        self._share = divide(b, b.sum(-1, keepdim=True))
        self._heavy_a = a > _LIGHT * a.sum(-1, keepdim=True)
        self._heavy_b = b > _LIGHT * b.sum(-1, keepdim=True)
        # Any irregular vector will do, and this one draws nothing from the user's generator.
        self._probe = torch.arange(b.shape[-1], dtype=b.dtype, device=b.device).square().cos()
        self._loss_error = torch.zeros_like(reg)
        self.error = torch.full_like(reg, math.inf)
        self.n_iter = torch.zeros_like(reg, dtype=torch.int32)
        self.running = torch.ones_like(reg, dtype=torch.bool)
        self._lags = torch.zeros_like(self.running)
        is_compiling = torch.compiler.is_compiling()
        self._log = None if is_compiling else ProgressLog("Sinkhorn", reg.numel())
        # The terms of a divergence may nearly cancel.
        may_cancel = settings.role != "alone" and promises_accuracy(settings.tol)
        self._stopping_error = (
            min(settings.tol, LEAST_DIVERGENCE_TOL) if may_cancel else settings.tol
        )

    def _is_near(self) -> Tensor:
        return ((self.error < _NEAR) | (self._settings.stopping_tol() == 0))[..., None]

    def weights(self) -> tuple[Tensor, Tensor]:
        """``a`` and ``b`` for the next iteration. Only their derivatives differ between iterations.

        Far from the solution, the gradient in a light weight is so large that its rounding would
        never fade. Such a bin passes no gradient until its sample is near.
        """
        near = self._is_near()
        a = self._moving.a.where(near | self._heavy_a, self._a)
        b = self._moving.b.where(near | self._heavy_b, self._b)
        return a, b

    def record(
        self, moved: Tensor, f: Tensor, g: Tensor, rows: HalfResult, columns: HalfResult
    ) -> None:
        """Judge an iteration, which has taken the samples in ``moved`` to ``(f, g)``."""
        settings, was_near = self._settings, self._is_near()
        excess = ((g - columns.potential).detach() / self._reg).where(self._share > 0, 0)
        self.error = (self._share * excess.expm1().abs()).sum(-1).where(moved, self.error)
        self.n_iter = self.n_iter + self.running
        if settings.stopping_tol() == 0:
            return

        plan = self._plan(f, g)
        gap = measure_gap(plan, excess / plan.marginal_b.damping())
        self._loss_error = gap.relative[..., 0].where(moved, self._loss_error)
        magnification = (extent(plan.g, plan.columns) / _HARMLESS_RANGE).clamp_min(1)
        derivative_error = magnification * (self._probe * self._active_b).abs().amax(-1)
        unsettled = self.error + derivative_error > self._stopping_error
        inaccurate = self._loss_error > loss_tolerance(settings.tol)
        self.running = self.running & (unsettled | inaccurate)
        probe = self._propagated_probe(rows, columns).where(was_near, self._probe)
        # What is left of the probe but no longer changes is the constant that a block may have.
        is_changing = ((probe - self._probe) * self._active_b).abs().amax(-1) > NEGLIGIBLE_MASS
        lags = is_changing & (derivative_error > SENSITIVE_RTOL / 10)
        self._lags, self._probe = lags.where(moved, self._lags), probe

    def _propagated_probe(self, rows: HalfResult, columns: HalfResult) -> Tensor:
        """The probe, times the Jacobian of an iteration."""
        probe = (columns.shares @ (rows.shares @ self._probe[..., None]))[..., 0]
        for marginal in marginals(self._settings):
            probe = probe * marginal.in_units_of(self._reg).damping()
        if not greatest_softness(self._settings):  # a constant moves no plan
            probe = probe - (self._share * probe).sum(-1, keepdim=True)
        return probe

    def log_progress(self, iteration: int) -> None:
        if self._log is not None and self._log.is_due():
            may_read = self._settings.may_read() and read_flag(self.error.any()) is not None
            self._log.write_chunk(iteration, self.error, self.running, may_read)

    def all_have_stopped(self) -> bool:
        """False also if that cannot be read."""
        return self._settings.stopping_tol() > 0 and read_flag(self.running.any()) is False

    def converged(self, f: Tensor, g: Tensor) -> Tensor:
        tol = self._settings.tol
        is_accurate = (self.error <= tol) & (self._loss_error <= loss_tolerance(tol))
        if promises_accuracy(self._settings.stopping_tol()):
            is_accurate = is_accurate & ~self._lags
        return is_accurate & is_resolved(self._plan(f, g))[..., 0]

    def _plan(self, f: Tensor, g: Tensor) -> PlanMarginals:
        minus_f, g = -f.detach() / self._reg, g.detach() / self._reg
        sides = (side.in_units_of(self._reg) for side in marginals(self._settings))
        return PlanMarginals.of(self._a, self._b, minus_f, g, sides, self._settings)


def read_flag(flag: Tensor) -> bool | None:
    """The value, or None where it cannot be read: under vmap, when tracing, or on meta."""
    if torch.compiler.is_compiling():
        return None
    try:
        return bool(flag)
    except RuntimeError:
        return None
