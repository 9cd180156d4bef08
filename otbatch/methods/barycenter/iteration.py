"""One iteration towards a barycenter, and its derivative. The cost is symmetric.

The iterate is (B, k + 1, n), in units of the stage's ``eps``: the logarithm of each plan's column
scaling, and last ``d``, that of the barycenter's plan to itself. With ``L(h)`` for the log-sum-exp
of ``h - C / eps``, an iteration is (Benamou et al., 2015; Janati, Cuturi and Gramfort, 2020)::

    received_k = L(log a_k - L(g_k))
    mean = (sum_k w_k received_k + prior_weight (log prior - d)) / (1 + prior_weight)
    d' = d + (mean - L(d)) / 2, or 0 without debiasing
    log barycenter = mean + d'
    g'_k = log barycenter - received_k
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithm.accelerators import History
from ...core.precision import divide, zero_nonfinite
from ...costs import Cost
from ...costs.base import LogSumExp
from .chunk import UNREACHED, BarycenterChunk
from .factorisation import Factorisation


class BarycenterUpdate(NamedTuple):
    correction: Tensor
    """The iterate less this is where the iteration leads."""
    error: Tensor
    """(B, 1, 1). The mean L1 error of the plans' column sums, plus that of the plan to itself."""
    barycenter: Tensor
    """(B, 1, n)."""


def _on_rows(operator: Callable[[Tensor], Tensor], h: Tensor) -> Tensor:
    return operator(h.flatten(0, 1)).view_as(h)


class BarycenterIteration:
    """The iteration at ``eps`` (B, 1, 1). It is exact within ``reach`` of its start."""

    def __init__(self, chunk: BarycenterChunk, eps: Tensor) -> None:
        self._mixture, (of_histograms, of_barycenters) = chunk, chunk.forms
        each = eps.expand_as(chunk.weights).flatten()
        self._rows, self._columns = (of_histograms.logsumexp(each) for _ in range(2))
        self._itself = of_barycenters.logsumexp(eps.flatten())
        self.reach = self._rows.reach

    def __call__(self, x: Tensor) -> BarycenterUpdate:
        chunk, g, d = self._mixture, x[:, :-1], x[:, -1:]
        sent = chunk.log_histograms - _logsumexp(self._rows, g.clone())
        received = _logsumexp(self._columns, sent)
        mean = (chunk.weights * received).sum(1, keepdim=True)
        if chunk.log_prior is not None:
            weight = chunk.prior_weight
            mean = mean.addcmul_(weight, chunk.log_prior - d).div_(1 + weight)
        barycenter = (mean + d).exp_()
        error = (g + received).exp_().sub_(barycenter).abs_().sum(-1, keepdim=True).mean(1, True)
        # Each plan has unit mass, unless the costs leave it none. Then all sums agree, at 0.
        error = error.maximum((barycenter.sum(-1, keepdim=True) - 1).abs_())
        change = torch.zeros_like(d)
        if chunk.debias:
            to_itself = _logsumexp(self._itself, d.clone())
            misses = (d + to_itself).exp_().sub_(barycenter).abs_()
            change = to_itself.sub_(mean).div_(2)
            # A bin that was wrongly emptied has no mass to show that it grows again. So growth
            # is weighed by the mass around it.
            regrowth = (2 * mean).softmax(-1).mul_((-2 * change).clamp_(0, 1))
            error += misses.maximum(regrowth).sum(-1, keepdim=True)
        return BarycenterUpdate(
            torch.cat([received.add_(g).sub_(mean + d - change), change], 1), error, barycenter
        )


def _logsumexp(operator: LogSumExp, h: Tensor) -> Tensor:
    """It overwrites ``h``."""
    return _on_rows(operator, h).clamp_min_(UNREACHED)


def extrapolate(history: History, x: Tensor, point: BarycenterUpdate, accepted: Tensor) -> Tensor:
    """The way from the plain step's end to Anderson's. The barycenter weighs the residuals."""
    root = point.barycenter.sqrt().expand_as(x).flatten(1)
    end, coefficients = history.record(
        x.flatten(1), point.correction.flatten(1), root, accepted[:, 0]
    )
    if coefficients is None:
        return torch.zeros_like(x)
    return zero_nonfinite(history.mixed_end(coefficients).sub_(end)).view_as(x)


class Jacobian:
    """The Jacobian of an iteration at the iterate ``x``, through the derivative of each ``L``.

    A bin that the debiased barycenter leaves empty has no finite ``d``, and each iteration lowers
    it by its ``slack``. Adding that to the system's diagonal keeps the bin empty.
    """

    def __init__(self, chunk: BarycenterChunk, x: Tensor, point: BarycenterUpdate) -> None:
        self._mixture = chunk
        self.barycenter = divide(point.barycenter, point.barycenter.sum(-1, keepdim=True))
        self.slack = torch.cat([torch.zeros_like(x[:, 1:]), point.correction[:, -1:].abs()], 1)
        of_histograms, of_barycenters = chunk.forms
        self.row_means, sums = self._averaging(of_histograms, x[:, :-1])
        self._column_means, _ = self._averaging(of_histograms, chunk.log_histograms - sums)
        if chunk.debias:
            self._own_means, _ = self._averaging(of_barycenters, x[:, -1:])

    def _averaging(self, form: Cost, h: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """The derivative of ``L`` at h, which takes means, and ``L(h)``."""
        eps = self._mixture.reg.expand(-1, h.shape[1], -1)
        sums = _logsumexp(form.logsumexp(eps.flatten()), h.clone())
        kernel = form.kernel((-eps * sums).flatten(0, 1), (eps * h).flatten(0, 1), eps.flatten())
        return lambda values: _on_rows(lambda v: kernel.product(v[:, None]), values), sums

    def product(self, step: Tensor, linear: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """The changes that a small step makes to the next iterate and to the log barycenter.

        The objective gains the term ``-reg <linear, barycenter>``.
        """
        chunk, in_g, in_d = self._mixture, step[:, :-1], step[:, -1:]
        lost = self._column_means(self.row_means(in_g))
        mean = linear - (chunk.weights * lost).sum(1, keepdim=True)
        if chunk.log_prior is not None:
            mean = (mean - chunk.prior_weight * in_d) / (1 + chunk.prior_weight)
        if chunk.debias:
            in_d = in_d + (mean - self._own_means(in_d)) / 2
        change = mean + in_d
        return torch.cat([change + lost, in_d], 1), change

    def size(self, step: Tensor) -> Tensor:
        """Its mean absolute value (B, 1, 1), under the barycenter."""
        return (self.barycenter * step.abs()).sum(-1, keepdim=True).mean(1, keepdim=True)

    def _centred(self, step: Tensor) -> Tensor:
        """Take the constant out of each ``g_k``, in place. It moves no plan."""
        step[:, :-1] -= (self.barycenter * step[:, :-1]).sum(-1, keepdim=True)
        return step

    def solve(
        self,
        right: Tensor,
        ridge: Tensor | float,
        factorisation: Factorisation | None,
        budget: int,
        tol: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The step with ``(1 + ridge + slack) step = J step + right``, and its residual's size.

        It takes ``budget`` iterations of Anderson's method, or stops at ``tol``.
        """
        step, diagonal = torch.zeros_like(right), 1 + ridge + self.slack
        residual = self._centred(right / diagonal)
        history = History(step.flatten(1))
        accepted = torch.ones_like(self._mixture.reg, dtype=torch.bool)
        error = self.size(residual)
        for _ in range(budget):
            is_finished = ~accepted if tol is None else ~(error > tol)
            if tol is not None and is_finished.all():
                break
            if factorisation is not None:
                residual = self._centred(factorisation.solve(diagonal * residual))
            point = BarycenterUpdate(-residual, error, self.barycenter)
            proposal = step + residual + extrapolate(history, step, point, accepted)
            step = step.where(is_finished, proposal)
            residual = self._centred((right + self.product(step)[0]) / diagonal - step)
            error = self.size(residual)
        return step + residual, error
