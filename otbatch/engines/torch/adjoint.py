"""The linear system behind every derivative.

With the kernel K, the weights a and b, and positive diagonals D, find u and v with::

    D_a u + K (b v) = s
    K' (a u) + D_b v = t

Eliminating u leaves a system in v that is symmetric under the weights ``b D_b``. When the problem
is balanced it is singular along constant v, which moves no plan. Vectors are (..., 1, size).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...costs.base import Kernel, working_set
from ...precision import divide, positive
from ...problem import Settings
from ..schedule import direct_after

# A plan that splits into blocks leaves a constant free on each. The ridge picks one, while it
# moves a regular solution by less than the default float64 tol.
_RIDGE_ROUNDINGS = 2000


class Adjoint(NamedTuple):
    u: Tensor
    v: Tensor
    residual: Tensor
    """(..., 1, 1). The weighted L1 norm of the residual."""


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


class System:
    """The system of one kernel.

    Its diagonals are the plan's own marginals, not the weights that those approach: that keeps it
    semidefinite at any ``tol``.
    """

    def __init__(
        self, kernel: Kernel, a: Tensor, b: Tensor, reg: Tensor, settings: Settings
    ) -> None:
        self._kernel, self._a, self._b, self._settings = kernel, a, b, settings
        self.diagonal_a = kernel.product(b) * (1 + reg / settings.rho_a)
        self.diagonal_b = kernel.product(a, transpose=True) * (1 + reg / settings.rho_b)
        self._weights = b * self.diagonal_b
        self._share = divide(self._weights, _total(self._weights))
        self._relay, self._divisor = divide(a, self.diagonal_a), positive(self.diagonal_b)

    def _across(self, rows: Tensor) -> Tensor:
        return self._kernel.product(self._relay * rows, transpose=True) / self._divisor

    def _apply(self, v: Tensor) -> Tensor:
        return v - self._across(self._kernel.product(self._b * v))

    def _centre(self, v: Tensor) -> Tensor:
        return v - _total(self._share * v) if self._settings.balanced() else v

    def _norm(self, residual: Tensor) -> Tensor:
        return _total(self._weights * residual.abs())

    def _reduce(self, s: Tensor, t: Tensor) -> Tensor:
        return self._centre(t / self._divisor - self._across(s))

    def _finish(self, s: Tensor, v: Tensor, residual: Tensor) -> Adjoint:
        u = divide(s - self._kernel.product(self._b * v), self.diagonal_a)
        return Adjoint(u, v, self._norm(residual))

    def _factorise(self, right: Tensor) -> Tensor:
        identity = torch.eye(right.shape[-1], dtype=right.dtype, device=right.device)
        matrix = (
            self._apply(identity).mT + _RIDGE_ROUNDINGS * torch.finfo(right.dtype).eps * identity
        )
        if self._settings.balanced():
            matrix = matrix + self._share
        return right @ torch.linalg.inv_ex(matrix)[0].mT

    def solve_directly(self, s: Tensor, t: Tensor) -> Adjoint:
        """Solve by a dense factorisation, differentiable to any order."""
        right = self._reduce(s, t)
        return self._finish(s, self._factorise(right), torch.zeros_like(right))

    def solve(self, s: Tensor, t: Tensor, target: Tensor, guess: Tensor | None = None) -> Adjoint:
        """Solve by conjugate gradients until the residual is below ``target``, or directly."""
        settings, right = self._settings, self._reduce(s, t)
        columns = right.shape[-1]
        patience = direct_after(columns)
        fits = right.numel() * max(columns, s.shape[-1]) <= 2 * working_set(right)
        direct = patience is not None and patience < settings.n_iter and fits and settings.tol > 0
        budget = patience if direct and patience else settings.n_iter

        v = torch.zeros_like(right) if guess is None else guess
        direction = residual = right if guess is None else self._centre(right - self._apply(v))
        energy, running = _total(self._weights * residual**2), self._norm(residual) > target
        for _ in range(budget):
            if settings.may_read() and not running.any():
                break
            image = self._centre(self._apply(direction))
            curvature = _total(self._weights * direction * image)
            running = running & (curvature > 0)
            length = (energy / curvature).where(running, 0)
            v, residual = v.addcmul(length, direction), residual.addcmul(length, image, value=-1)
            weighted = self._weights * residual
            previous, energy = energy, _total(weighted * residual)
            running = running & (_total(weighted.abs_()) > target)
            direction = residual.addcmul((energy / previous).where(running, 0), direction)

        unsolved = ~(self._norm(residual) <= target)
        if direct and unsolved.any():
            v = self._factorise(right).where(unsolved, v)
            residual = self._centre(right - self._apply(v))
        # A last plain step settles the columns too light to show in the norm, and the empty ones.
        return self._finish(s, v + residual, residual)
