"""Ways to do better than the textbook step. The loop undoes a proposal that makes things worse."""

from typing import Protocol

import torch
from torch import Tensor

from ...precision import zero_nonfinite
from ..schedule import FIRST_RADIUS, GROWTH, HISTORY, LEAST_RADIUS, RIDGE, SHRINKAGE
from .sweep import Point, Sweep


class Accelerator(Protocol):
    def __init__(self, sweep: Sweep) -> None: ...

    def propose(self, before: Point, best: Point, accepted: Tensor, continued: Tensor) -> Tensor:
        """What to add to ``best.plain``.

        Args:
            before: The best point before the last sweep.
            best: The best point after it.
            accepted: (B, 1). Whether the last sweep's point became the best.
            continued: (B, 1). Whether, moreover, ``before`` is of the same stage.
        """


class Anderson:
    """Extrapolate from the last few steps, within a trust region."""

    def __init__(self, sweep: Sweep) -> None:
        samples, columns = sweep.share.shape
        zeros = sweep.share.new_zeros
        self._moves, self._changes = zeros(2, samples, HISTORY, columns)
        self._kept = zeros(samples, HISTORY, 1)
        self._radius = zeros(samples, 1) + FIRST_RADIUS
        self._taken = zeros(samples, 1)
        self._count = 0
        identity = torch.eye(HISTORY, dtype=self._kept.dtype, device=self._kept.device)
        self._ridge = 1 + RIDGE * identity
        self._floor = torch.finfo(identity.dtype).tiny ** 0.5 * identity  # for unused slots

    def propose(self, before: Point, best: Point, accepted: Tensor, continued: Tensor) -> Tensor:
        slot, self._count = self._count % HISTORY, self._count + 1
        torch.sub(before.plain, best.plain, out=self._moves[:, slot])
        torch.sub(best.residual, before.residual, out=self._changes[:, slot])
        self._kept[:, slot] = 1
        kept = self._kept.mul_(continued[..., None])
        gram = (self._changes @ self._changes.mT).mul_(kept * kept.mT)
        overlap = (best.residual[:, None] @ self._changes.mT).mT.mul_(kept)
        mixture = torch.linalg.solve_ex(torch.addcmul(self._floor, gram, self._ridge), overlap)[0]
        step = (mixture.mT @ self._moves)[:, 0].nan_to_num_(0.0, 0.0, 0.0)

        grown = self._radius.maximum(GROWTH * self._taken)
        self._radius = grown.where(accepted, (self._taken / SHRINKAGE).clamp_min_(LEAST_RADIUS))
        size = step.abs().amax(-1, keepdim=True)
        self._taken = size.minimum(self._radius)
        return step.mul_(self._radius / size.maximum(self._radius))


class Newton:
    """Damped Newton steps, each a dense factorisation.

    A plan near a permutation has many slow modes, on which no short history converges.
    """

    _FIRST_DAMPING = 1e-2  # at 1 the step is about the textbook one
    _LEAST_DAMPING = 1e-13  # the undamped system is singular
    _RELIEF, _PENALTY = 4.0, 16.0  # a rejection undoes two acceptances

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._cost = sweep.cost.matrix().nan_to_num(torch.inf, torch.inf, torch.inf)
        self._damping = torch.full_like(sweep.share[:, :1], self._FIRST_DAMPING)

    def propose(self, before: Point, best: Point, accepted: Tensor, continued: Tensor) -> Tensor:
        sweep = self._sweep
        damping = torch.where(accepted, self._damping / self._RELIEF, self._damping * self._PENALTY)
        self._damping = damping.clamp(self._LEAST_DAMPING, 1.0)
        scaled = self._cost / sweep.eps[..., None]
        rows = zero_nonfinite(((best.g + sweep.log_b)[:, None] - scaled).softmax(-1))
        exponent = (best.f + sweep.log_a)[:, None] - scaled.mT
        columns = zero_nonfinite(exponent.softmax(-1))
        step = zero_nonfinite(-sweep.damp_b * exponent.logsumexp(-1) - best.g)
        step = step.masked_fill(sweep.empty_b, 0)
        system = (columns @ rows) * -(sweep.damp_a * sweep.damp_b)[..., None]
        system.diagonal(dim1=-2, dim2=-1).add_(1 + self._damping)
        # The true gradient, which unlike the step itself has no part along the singular direction.
        newton = torch.linalg.solve_ex(system, step.clamp_max(1).expm1()[..., None])[0][..., 0]
        return zero_nonfinite(newton - step).masked_fill(sweep.empty_b, 0)
