"""The objective of Gromov-Wasserstein, as matrix products."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import divide, zero_nonfinite


def inner(first: Tensor, second: Tensor) -> Tensor:
    """The inner products (...) of matrices (..., n, m)."""
    return (first * second).sum((-2, -1))


def live_pairs(a: Tensor, b: Tensor) -> Tensor:
    """(..., n, m): whether both points have mass."""
    return (a > 0)[..., :, None] & (b > 0)[..., None, :]


def pair_distortions(cost_x: Tensor, cost_y: Tensor, plan: Tensor) -> Tensor:
    """Half of the gradient in P of ``sum (Cx_ik - Cy_jl)^2 P_ij P_kl``.

    Its inner product with P is that sum.
    """

    def outgoing(x: Tensor, y: Tensor) -> Tensor:
        of_rows = x.square() @ plan.sum(-1, keepdim=True)
        of_columns = plan.sum(-2, keepdim=True) @ y.square().mT
        return of_rows + of_columns - 2 * x @ plan @ y.mT

    return (outgoing(cost_x, cost_y) + outgoing(cost_x.mT, cost_y.mT)) / 2


def constant_term(cost_x: Tensor, cost_y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """``sum (Cx_ik^2 + Cy_jl^2) P_ij P_kl``, which is the same for all plans."""
    mass_a, mass_b = a.sum(-1, keepdim=True), b.sum(-1, keepdim=True)
    rows, columns = a * (mass_b > 0), divide(b, mass_b) * mass_a  # the plans' marginals
    of_x = inner(cost_x.square(), rows[..., :, None] * rows[..., None, :])
    return of_x + inner(cost_y.square(), columns[..., :, None] * columns[..., None, :])


class Objective(NamedTuple):
    """``-2 <P, Cx P Cy'> + <P, cross> + reg KL(P, a x b)``, for a flat batch.

    This leaves out the ``constant_term``.
    """

    left: Tensor
    """(B, k, n, n). The first term's gradient is the sum over k of ``left @ P @ right``."""
    right: Tensor
    """(B, k, m, m)."""
    cross: Tensor
    """Its finite entries, and 0 elsewhere."""
    barrier: Tensor
    """Its other entries, and 0 elsewhere."""
    a: Tensor
    b: Tensor
    reg: Tensor

    @staticmethod
    def of(
        x: Tensor, y: Tensor, cross: Tensor, a: Tensor, b: Tensor, reg: Tensor, may_read: bool
    ) -> "Objective":
        """Costs that are known to be symmetric need only one of the gradient's two terms."""
        if may_read and x.equal(x.mT) and y.equal(y.mT):
            left, right = -4 * x[:, None], y[:, None]
        else:
            left, right = -2 * torch.stack([x, x.mT], 1), torch.stack([y.mT, y], 1)
        finite = zero_nonfinite(cross)
        return Objective(left, right, finite, cross - finite, a, b, reg)

    def gradient(self, plan: Tensor) -> Tensor:
        """Without the entropy: the cost of the linear problem at this plan."""
        gradient = self.cross
        for left, right in zip(self.left.unbind(1), self.right.unbind(1), strict=True):
            gradient = torch.baddbmm(gradient, left @ plan, right)
        return gradient
