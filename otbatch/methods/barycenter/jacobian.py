"""The derivative of an iteration, and its linear system."""

import torch
from torch import Tensor

from ...algorithm.accelerators import History
from ...core.precision import divide
from .chunk import BarycenterChunk
from .factorisation import Factorisation
from .iteration import RELAXATION, BarycenterUpdate, anderson_step
from .sums import sums_of

_LEAST_STIFFNESS = 1e-3  # a bin that is lighter still would only gather noise


class Jacobian:
    """The Jacobian of an iteration at the iterate ``x``, through the derivative of each ``L``.

    A bin that the debiased barycenter leaves empty has no finite ``d``, and each iteration lowers
    it by its ``slack``. Adding that to the system's diagonal keeps the bin empty.
    """

    def __init__(self, chunk: BarycenterChunk, x: Tensor, point: BarycenterUpdate) -> None:
        self._chunk, self._stiffness = chunk, point.stiffness
        self.barycenter = divide(point.barycenter, point.barycenter.sum(-1, keepdim=True))
        self.slack = point.correction[:, -1:].abs()
        of_histograms, of_barycenters = chunk.forms
        plans = sums_of(of_histograms, chunk.reg.expand_as(chunk.weights), chunk.may_read)
        self.row_means, sums = plans.linearised(x[:, :-1] + x[:, -1:])
        self._column_means, _ = plans.linearised(chunk.log_histograms - sums)
        if chunk.debias:
            itself = sums_of(of_barycenters, chunk.reg, chunk.may_read)
            self._own_means, _ = itself.linearised(x[:, -1:])

    def product(self, step: Tensor, linear: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """The changes that a small step makes to the next iterate and to ``mean``.

        The objective gains the term ``-reg <linear, barycenter>``.
        """
        chunk, in_y, in_d = self._chunk, step[:, :-1], step[:, -1:]
        lost = self._column_means(self.row_means(in_y + in_d))
        mean = linear - chunk.weights.mT @ lost
        if chunk.log_prior is not None:
            mean = (mean - chunk.prior_weight * in_d) / (1 + chunk.prior_weight)
        if chunk.debias:
            in_d = in_d + (mean - self._own_means(in_d)) / 2
        return torch.cat([lost.add_(mean), in_d], 1), mean

    def size(self, step: Tensor) -> Tensor:
        """Its mean absolute value (B, 1, 1), under the barycenter."""
        return (self.barycenter @ step.abs().mT).mean(-1, keepdim=True)

    def _centred(self, step: Tensor) -> Tensor:
        """Take the constant out of each ``y_k``, in place. It moves no plan."""
        in_y = step[:, :-1]
        in_y.sub_((self.barycenter @ in_y.mT).mT)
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

        It takes ``budget`` iterations of Anderson's method, or stops at ``tol``. Without a
        factorisation, the preconditioner is the stiffness, and every second step is over-relaxed.
        """
        diagonal, stiffness = torch.ones_like(right).add_(ridge), torch.ones_like(right)
        diagonal[:, -1:] += self.slack
        if factorisation is None:
            stiffness[:, -1:] = (self._stiffness + 2 * self.slack).clamp_min_(_LEAST_STIFFNESS)
        scale = (self.barycenter * stiffness).sqrt_()
        step, history = torch.zeros_like(right), History(right.flatten(1))
        accepted = torch.ones_like(self._chunk.reg, dtype=torch.bool)

        def excess_at(step: Tensor) -> Tensor:
            return self._centred((diagonal * step).sub_(self.product(step)[0]).sub_(right))

        excess = self._centred(-right)
        error = self.size(excess)
        for _ in range(0, budget, 2 if factorisation is None else 1):
            is_finished = ~accepted if tol is None else ~(error > tol)
            if tol is not None and is_finished.all():
                break
            if factorisation is None:
                correction = excess / stiffness
            else:
                correction = self._centred(factorisation.solve(excess))
            proposal = anderson_step(history, step, correction, scale, accepted)
            proposal.add_(step).sub_(correction)
            if factorisation is None:
                proposal.addcdiv_(excess_at(proposal), stiffness, value=-RELAXATION)
            step = step.where(is_finished, proposal)
            excess = excess_at(step)
            error = self.size(excess)
        return step - excess / diagonal, error
