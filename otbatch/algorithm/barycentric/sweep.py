"""One sweep towards a barycenter, and its derivative. The cost is symmetric.

The iterate is (B, k + 1, n), in units of the stage's ``eps``: the logarithm of each plan's column
scaling, and last ``d``, that of the barycenter's plan to itself. With ``L(h)`` for the log-sum-exp
of ``h - C / eps``, a sweep is (Benamou et al., 2015; Janati, Cuturi and Gramfort, 2020)::

    received_k = L(log a_k - L(g_k))
    mean = sum_k w_k received_k
    d' = d + (mean - L(d)) / 2, or 0 without debiasing
    log barycenter = mean + d'
    g'_k = log barycenter - received_k
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import divide, zero_nonfinite
from ...costs import Cost
from ...costs.base import LogSumExp

_UNREACHED = -1e30  # in place of the logarithm of 0, in a bin that only infinite costs lead to


class Mixture(NamedTuple):
    """A chunk's inputs. Each histogram has unit mass, and so have each sample's weights."""

    forms: tuple[Cost, Cost]
    """Of the cost: one with a sample for each histogram, and one for each barycenter."""
    log_histograms: Tensor
    weights: Tensor
    """(B, k, 1)."""
    reg: Tensor
    debias: bool


class Point(NamedTuple):
    correction: Tensor
    """The iterate less this is where the sweep leads."""
    error: Tensor
    """(B, 1, 1). The mean L1 error of the plans' column sums, plus that of the plan to itself."""
    barycenter: Tensor
    """(B, 1, n)."""


def _on_rows(operator: Callable[[Tensor], Tensor], h: Tensor) -> Tensor:
    return operator(h.flatten(0, 1)).view_as(h)


class Sweep:
    """At the regularisation ``eps`` (B, 1, 1), within ``reach`` of its first iterate."""

    def __init__(self, mixture: Mixture, eps: Tensor) -> None:
        self._mixture, (of_histograms, of_barycenters) = mixture, mixture.forms
        each = eps.expand_as(mixture.weights).flatten()
        self._rows, self._columns = (of_histograms.logsumexp(each) for _ in range(2))
        self._itself = of_barycenters.logsumexp(eps.flatten())
        self.reach = self._rows.reach

    def __call__(self, x: Tensor) -> Point:
        mixture, g, d = self._mixture, x[:, :-1], x[:, -1:]
        sent = mixture.log_histograms - _logsumexp(self._rows, g.clone())
        received = _logsumexp(self._columns, sent)
        mean = (mixture.weights * received).sum(1, keepdim=True)
        barycenter = (mean + d).exp_()
        error = (g + received).exp_().sub_(barycenter).abs_().sum(-1, keepdim=True).mean(1, True)
        # Each plan has unit mass, unless the costs leave it none. Then all sums agree, at 0.
        error = error.maximum((barycenter.sum(-1, keepdim=True) - 1).abs_())
        change = torch.zeros_like(d)
        if mixture.debias:
            to_itself = _logsumexp(self._itself, d.clone())
            misses = (d + to_itself).exp_().sub_(barycenter).abs_()
            change = to_itself.sub_(mean).div_(2)
            # A bin that was wrongly emptied has no mass to show that it grows again. So growth
            # is weighed by the mass around it.
            regrowth = (2 * mean).softmax(-1).mul_((-2 * change).clamp_(0, 1))
            error += misses.maximum(regrowth).sum(-1, keepdim=True)
        return Point(
            torch.cat([received.add_(g).sub_(mean + d - change), change], 1), error, barycenter
        )


def _logsumexp(operator: LogSumExp, h: Tensor) -> Tensor:
    """It overwrites ``h``."""
    return _on_rows(operator, h).clamp_min_(_UNREACHED)


class Jacobian:
    """That of a sweep at the iterate ``x``.

    A bin that the debiased barycenter leaves empty has no finite ``d``, and each sweep lowers it by
    its ``slack``. Adding that to the system's diagonal keeps the bin empty.
    """

    def __init__(self, mixture: Mixture, eps: Tensor, x: Tensor, point: Point) -> None:
        self._mixture, self._eps, self._x = mixture, eps, x
        self._shares = divide(point.barycenter, point.barycenter.sum(-1, keepdim=True))
        self.slack = torch.cat([torch.zeros_like(x[:, 1:]), point.correction[:, -1:].abs()], 1)

    def _averaging(self, form: Cost, h: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """The derivative of ``L`` at h, which takes means, and ``L(h)``."""
        eps = self._eps.expand(-1, h.shape[1], -1)
        sums = _logsumexp(form.logsumexp(eps.flatten()), h.clone())
        kernel = form.kernel((-eps * sums).flatten(0, 1), (eps * h).flatten(0, 1), eps.flatten())
        return lambda values: _on_rows(lambda v: kernel.product(v[:, None]), values), sums

    def operators(self) -> "Products":
        mixture, (of_histograms, of_barycenters) = self._mixture, self._mixture.forms
        rows, sums = self._averaging(of_histograms, self._x[:, :-1])
        columns, _ = self._averaging(of_histograms, mixture.log_histograms - sums)
        itself = self._averaging(of_barycenters, self._x[:, -1:])[0] if mixture.debias else None
        return Products(mixture.weights, rows, columns, itself)

    def solve(self, right: Tensor, ridge: Tensor, more_on_d: float = 0.0) -> Tensor:
        """The step with ``(1 + ridge + slack) step = J step + right``, by dense factorisations.

        Each ``g_k`` answers the change of the log barycenter, which is solved for first. The ridge
        on ``d`` is larger by ``more_on_d``.
        """
        mixture, g, d = self._mixture, self._x[:, :-1], self._x[:, -1:]
        costs = (mixture.forms[1].matrix() / self._eps).nan_to_num_(math.inf, math.inf)[:, None]
        identity = torch.eye(g.shape[-1], dtype=g.dtype, device=g.device)
        exponents = g[:, :, None] - costs
        sent = mixture.log_histograms - exponents.logsumexp(-1).clamp_min_(_UNREACHED)
        round_trips = _shares(sent[:, :, None] - costs) @ _shares(exponents)
        # The g_k can trade constants, which move no plan. The last term fixes those.
        answers = _inverse((1 + ridge[..., None]) * identity - round_trips + self._shares[:, None])
        returns = mixture.weights[..., None] * (round_trips @ answers)
        right_g, right_d = right[:, :-1, :, None], right[:, -1].unsqueeze(-1)
        own_mean, feedback = -(returns @ right_g).sum(1), returns.sum(1)
        if not mixture.debias:
            change, in_d = _inverse(identity + feedback) @ own_mean, torch.zeros_like(right_d)
        else:
            halves = _shares(d - costs[:, 0]) / 2
            to_d = _inverse(halves + torch.diag_embed(self.slack[:, -1] + ridge[:, 0] + more_on_d))
            from_d = (identity - halves) @ to_d
            from_mean = 1.5 * identity + from_d / 2
            change = _inverse(identity + from_mean @ feedback) @ (
                from_mean @ own_mean + from_d @ right_d
            )
            in_d = to_d @ (right_d + (own_mean - feedback @ change) / 2)
        in_g = answers @ (right_g + change[:, None])
        return zero_nonfinite(torch.cat([in_g[..., 0], in_d.mT], 1))


def _shares(exponents: Tensor) -> Tensor:
    """A softmax without the subnormal numbers that would slow the factorisations."""
    shares = zero_nonfinite(exponents.softmax(-1))
    return torch.threshold_(shares, torch.finfo(shares.dtype).eps ** 2, 0.0)


def _inverse(matrix: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrix)[0]


class Products(NamedTuple):
    """The Jacobian, through the derivative of each ``L``."""

    weights: Tensor
    rows: Callable[[Tensor], Tensor]
    columns: Callable[[Tensor], Tensor]
    itself: Callable[[Tensor], Tensor] | None

    def sweep(self, step: Tensor, tilt: Tensor) -> tuple[Tensor, Tensor]:
        """What a sweep makes of a small step and of ``tilt`` added to ``mean``.

        Return the changes of the iterate and of the log barycenter.
        """
        in_g, in_d = step[:, :-1], step[:, -1:]
        lost = self.columns(self.rows(in_g))
        mean = tilt - (self.weights * lost).sum(1, keepdim=True)
        in_d = in_d + (mean - self.itself(in_d)) / 2 if self.itself else torch.zeros_like(in_d)
        change = mean + in_d
        return torch.cat([change + lost, in_d], 1), change
