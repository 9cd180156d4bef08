"""One iteration towards a barycenter. The cost is symmetric.

The iterate is (B, k + 1, n), in units of the stage's ``eps``. Its last row ``d`` is the logarithm
of the scaling of the barycenter's plan to itself, and each other row ``y_k`` gives that of one
plan's column scaling, ``y_k + d``. With ``L(h)`` for the log-sum-exp of ``h - C / eps``, an
iteration is (Benamou et al., 2015; Janati, Cuturi and Gramfort, 2020)::

    received_k = L(log a_k - L(y_k + d))
    mean = (sum_k w_k received_k + prior_weight (log prior - d)) / (1 + prior_weight)
    log barycenter = mean + d
    y'_k = mean - received_k
    d' = d + (mean - L(d)) / 2, or 0 without debiasing

That step of ``d`` multiplies each bin, so a bin that is far lighter than its neighbours would take
thousands of them to empty, or to fill again. ``plain_step`` therefore adds to its ``exp(d)`` what
the same step would add to that of an average neighbour.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithm.accelerators import History
from ...core.precision import LIMITS
from .chunk import BarycenterChunk
from .sums import masses_of, sums_of

RELAXATION = 1.6  # times the plain step. From 2 on, it would no longer damp the fastest modes.
_LEAST_KEPT = 0.1  # the share of a bin that is left after a step that would take all of it


class BarycenterUpdate(NamedTuple):
    """All but the first two are (B, 1, n)."""

    correction: Tensor
    """The iterate less this is ``y'`` and ``d'``."""
    error: Tensor
    """(B, 1, 1). The mean L1 error of the plans' column sums, plus that of the plan to itself."""
    barycenter: Tensor
    stiffness: Tensor
    """At most 1: how strongly a bin's correction responds to its own ``d``. It is the bin's scaling
    over the mean of those around it, plus the prior's weight."""


class BarycenterIteration:
    """The iteration at ``eps`` (B, 1, 1). It is exact within ``reach`` of its start."""

    def __init__(self, chunk: BarycenterChunk, eps: Tensor) -> None:
        self._chunk = chunk
        of_histograms, of_barycenters = chunk.forms
        self._plans = sums_of(of_histograms, eps.expand_as(chunk.weights), chunk.may_read)
        self.reach = self._plans.reach()
        self._ones = torch.ones_like(chunk.histograms[:, :1])
        if chunk.debias:
            self._itself = sums_of(of_barycenters, eps, chunk.may_read)
            unabsorbed = sums_of(of_barycenters, eps, chunk.may_read)
            self._log_row_sums = unabsorbed.logsumexp(torch.zeros_like(self._ones))

    def __call__(self, x: Tensor) -> BarycenterUpdate:
        chunk, y, d = self._chunk, x[:, :-1], x[:, -1:]
        received, column_sums = self._plans.received(chunk, y + d)
        mean = chunk.weights.mT @ received
        if chunk.log_prior is not None:
            weight = chunk.prior_weight
            mean = mean.addcmul_(weight, chunk.log_prior - d).div_(1 + weight)
        barycenter = masses_of(mean + d)
        error = column_sums.sub_(barycenter).abs_().sum((1, 2), keepdim=True).div_(y.shape[1])
        # Each plan has unit mass, unless the costs leave it none. Then all sums agree, at 0.
        error = error.maximum((barycenter.sum(-1, keepdim=True) - 1).abs_())
        in_y = received.sub_(mean).add_(y)
        if not chunk.debias:
            correction = torch.cat([in_y, torch.zeros_like(d)], 1)
            return BarycenterUpdate(correction, error, barycenter, self._ones)

        to_itself = self._itself.logsumexp(d)
        misses = masses_of(d + to_itself).sub_(barycenter).abs_()
        growth = mean - to_itself
        # A bin that was wrongly emptied has no mass to show that it grows again. So growth is
        # weighed by the mass around it.
        regrowth = (2 * mean).softmax(-1).mul_(growth.clamp(0, 1))
        error += misses.maximum(regrowth).sum(-1, keepdim=True)
        log_stiffness = (d - to_itself).add_(self._log_row_sums).clamp_(-LIMITS[d.dtype].depth, 0)
        stiffness = log_stiffness.exp_().add_(chunk.prior_weight).clamp_max_(1)
        return BarycenterUpdate(torch.cat([in_y, growth / -2], 1), error, barycenter, stiffness)

    def over_relaxed(self, x: Tensor, radius: Tensor) -> Tensor:
        """The iterate after a longer step, within the radius. It does not debias."""
        chunk, y, d = self._chunk, x[:, :-1], x[:, -1:]
        received, _ = self._plans.received(chunk, y + d)
        step = (chunk.weights.mT @ received - received).sub_(y).mul_(RELAXATION)
        return torch.cat([step.clamp_(-radius, radius).add_(y), d], 1)


def plain_step(chunk: BarycenterChunk, x: Tensor, point: BarycenterUpdate) -> Tensor:
    """The next iterate. The change of ``exp(d)`` is divided by the stiffness."""
    end = x - point.correction
    if chunk.debias:
        change = point.correction[:, -1:].neg().clamp_(-1, 1)  # what lies beyond is not divided
        factor = change.expm1().div_(point.stiffness).add_(1).clamp_min_(_LEAST_KEPT)
        end[:, -1:] += factor.log_().sub_(change)
    return end


def anderson_step(
    history: History, x: Tensor, correction: Tensor, scale: Tensor, accepted: Tensor
) -> Tensor:
    """The way from ``x - correction`` to Anderson's iterate. ``scale`` weighs the residual."""
    correction, scale = correction.flatten(1), scale.flatten(1)
    end, mixture = history.record(x.flatten(1), correction, scale, accepted[:, 0])
    if mixture is None:
        return torch.zeros_like(x)
    return history.mixed_end(mixture).sub_(end).nan_to_num_(0.0, 0.0, 0.0).view_as(x)


def extrapolate(
    chunk: BarycenterChunk,
    history: History,
    x: Tensor,
    end: Tensor,
    point: BarycenterUpdate,
    radius: Tensor,
) -> Tensor:
    """The way from ``end``, the plain step's, to Anderson's iterate, within a trust region.

    It mixes ``exp(d)``, in which a bin empties at a steady pace. Bins without mass move far, so
    each entry is held within the radius on its own. A radius of 0 also clears the history.
    """
    accepted, scale = radius > 0, point.barycenter.sqrt().expand_as(x).contiguous()
    if not chunk.debias:
        return anderson_step(history, x, point.correction, scale, accepted).clamp_(-radius, radius)

    limit = LIMITS[x.dtype].depth / 2
    before, after = (own[:, -1:].clamp(-limit, limit).exp_() for own in (x, end))
    scale[:, -1:] = (before @ before.mT).rsqrt_()  # the barycenter is about its square
    start = torch.cat([x[:, :-1], before], 1)
    correction = torch.cat([point.correction[:, :-1], before - after], 1)
    step = anderson_step(history, start, correction, scale, accepted)
    step[:, :-1].clamp_(-radius, radius)
    # A bin that the prior holds settles in a few plain steps, and mixing would only shake it.
    freedom = (1 - chunk.prior_weight / point.stiffness).mul_(accepted)
    factor = freedom.mul_(step[:, -1:]).div_(after).add_(1).clamp_min_(_LEAST_KEPT)
    step[:, -1:] = factor.minimum(radius.exp() / point.stiffness).log_()
    return step
