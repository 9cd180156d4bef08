"""The sums over a symmetric kernel ``exp(-C / eps)`` that an iteration and its derivative take.

Vectors are (B, k, n), and ``L(h)`` is the log-sum-exp of ``h - C / eps``.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import LIMITS
from ...costs import Cost
from ...costs.base import LogSumExp
from ...costs.separable import WIDEST_BLOCK, Separable
from ...costs.stored import scaled_exp_, thresholded_exp
from .chunk import UNREACHED, BarycenterChunk

Means = Callable[[Tensor], Tensor]
"""The derivative of ``L`` at some ``h``: each row's mean, under ``softmax(h - C / eps)``."""


def masses_of(logs: Tensor) -> Tensor:
    """The exponential, and 0 where that nearly underflows, since ``exp`` is slow there."""
    return thresholded_exp(logs.clamp_min(-LIMITS[logs.dtype].depth))


class Sums:
    """In the log domain, for any form. It has a sample for each entry of ``eps`` (B, k, 1)."""

    def __init__(self, form: Cost, eps: Tensor) -> None:
        self._form, self._eps = form, eps

    @cached_property
    def _halves(self) -> tuple[LogSumExp, LogSumExp]:
        """One for each half of an iteration, since each may absorb its first argument."""
        eps = self._eps.flatten()
        return self._form.logsumexp(eps), self._form.logsumexp(eps)

    def reach(self) -> float | Tensor | None:
        """As in ``LogSumExp``."""
        return self._halves[0].reach

    def logsumexp(self, h: Tensor) -> Tensor:
        return _logsumexp(self._halves[0], h.clone())

    def received(self, chunk: BarycenterChunk, g: Tensor) -> tuple[Tensor, Tensor]:
        """``L(log a - L(g))``, and the plans' column sums. It may overwrite ``g``."""
        sent = chunk.log_histograms - _logsumexp(self._halves[0], g.clone())
        received = _logsumexp(self._halves[1], sent)
        return received, g.add_(received).clamp_min_(-LIMITS[g.dtype].depth).exp_()

    def linearised(self, h: Tensor) -> tuple[Means, Tensor]:
        """The derivative of ``L`` at ``h``, and ``L(h)``."""
        eps = self._eps
        sums = _logsumexp(self._form.logsumexp(eps.flatten()), h.clone())
        f, g = (-eps * sums).flatten(0, 1), (eps * h).flatten(0, 1)
        kernel = self._form.kernel(f, g, eps.flatten())
        return lambda values: kernel.product(values.flatten(0, 1)[:, None]).view_as(values), sums


def _logsumexp(operator: LogSumExp, h: Tensor) -> Tensor:
    """It overwrites ``h``."""
    return operator(h.flatten(0, 1)).view_as(h).clamp_min_(UNREACHED)


class _Scaled(NamedTuple):
    """The scalings are ``exp(h - peak)``, and ``L(h) = log(sums) + peak - span``."""

    scalings: Tensor
    sums: Tensor
    peak: Tensor


class GridSums(Sums):
    """One matrix product along each axis of a grid, wherever that is exact.

    Scalings are lifted to peak at ``exp(span)``, and none is less than ``exp(-depth)`` times that.
    A sum of at least 1 has then lost only what rounds away. On a narrow grid every sum is that
    large. On a wide one this is checked, and the log domain is used if it fails.

    In float64 it holds while no sum is below ``exp(-552)`` of the largest scaling, and so while
    every cell has mass within a cost of about ``500 reg``: some 22 pixels at ``reg=1``. The log
    domain gives the same result, several times more slowly.
    """

    def __init__(self, form: Separable, eps: Tensor) -> None:
        super().__init__(form, eps)
        self._multiplier, self._is_narrow = form.multiplier(eps.flatten()), form.is_narrow
        self._limits = LIMITS[eps.dtype]

    def reach(self) -> None:
        return None

    def _product(self, values: Tensor) -> Tensor:
        return self._multiplier(values.flatten(0, 1), False).view_as(values)

    def _lifted_product(self, scalings: Tensor) -> Tensor | None:
        """Of scalings that peak at 1, times ``exp(span)``. None if it is not exact."""
        sums = self._product(scalings * math.exp(self._limits.span))
        return sums if self._is_narrow or sums.amin() >= 1 else None

    def _scaled(self, h: Tensor) -> _Scaled | None:
        scalings, peak = scaled_exp_(h.clone())
        sums = self._lifted_product(scalings)
        return None if sums is None else _Scaled(scalings, sums, peak)

    def _log(self, scaled: _Scaled) -> Tensor:
        return scaled.sums.log().add_(scaled.peak - self._limits.span)

    def logsumexp(self, h: Tensor) -> Tensor:
        scaled = self._scaled(h)
        return super().logsumexp(h) if scaled is None else self._log(scaled)

    def received(self, chunk: BarycenterChunk, g: Tensor) -> tuple[Tensor, Tensor]:
        scaled = self._scaled(g)
        if scaled is None:
            return super().received(chunk, g)
        sent = torch.div(chunk.histograms, scaled.sums, out=scaled.sums)
        most = sent.amax(-1, keepdim=True)
        received = self._lifted_product(sent.div_(most).clamp_min_(math.exp(-self._limits.depth)))
        if received is None:
            return super().received(chunk, g)
        column_sums = scaled.scalings.mul_(received.mul_(most))
        return received.log_().sub_(scaled.peak), column_sums

    def linearised(self, h: Tensor) -> tuple[Means, Tensor]:
        scaled = self._scaled(h)
        if scaled is None:
            return super().linearised(h)
        lifted = scaled.scalings * math.exp(self._limits.span)
        return lambda values: self._product(lifted * values).div_(scaled.sums), self._log(scaled)


def sums_of(form: Cost, eps: Tensor, may_read: bool) -> Sums:
    """The fastest way to take the sums that is exact for this form."""
    if not isinstance(form, Separable) or max(form.shape) > WIDEST_BLOCK:
        return Sums(form, eps)
    return GridSums(form, eps) if may_read or form.is_narrow else Sums(form, eps)
