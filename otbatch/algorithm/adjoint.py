"""The linear system behind every derivative.

With the kernel K, the weights a and b, and positive diagonals D, find u and v with::

    D_a u + K (b v) = s
    K' (a u) + D_b v = t

Eliminating u leaves a system in v that is symmetric under the weights ``b D_b``. A constant v is an
eigenvector of it, and is solved for apart. In a balanced problem its eigenvalue is 0, and it moves
no plan. Otherwise the eigenvalue is about ``reg / rho``. Vectors are (..., 1, size).
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import divide, positive
from ..core.problem import Settings
from ..costs.base import Kernel, working_set
from .cells import CellSystem
from .marginals import greatest_softness, marginals
from .over_rows import OverRows
from .schedule import direct_after
from .spare import Pool

# A plan that splits into blocks leaves a constant free on each. The ridge picks one, while it
# moves a regular solution by less than the default float64 tol.
_RIDGE_ROUNDINGS = 2000

# On columns without weight, conjugate gradients can let v and its residual grow without bound.
# After more steps than this their sum may be all rounding, so it is computed afresh.
_SHORT_RUN = 30

_CELL_RIDGE = 1e-9  # below the smooth modes, and above what a truncated kernel has lost of them

# A float32 solver gains four or five digits a round. The tightest target needs three such rounds.
_REFINEMENTS = 3

EngineSolver = Callable[[Tensor, float], Tensor]
"""``(right, accuracy) -> v``, both (B, m): a tuned engine's ``solve_system``, on these samples."""


class Equations(NamedTuple):
    """The right-hand sides."""

    s: Tensor
    t: Tensor
    imbalance: Tensor | float
    """``<b, t> - <a, s>`` in closed form. The two sums cancel, and a large rho would magnify
    their rounding."""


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

    Args:
        ridge: Added to the diagonal of the system in v, which is otherwise at most 1.
        spare: In partial transport, those rows and columns. Each side's share one unknown, and
            their equations are added up.
    """

    def __init__(
        self,
        kernel: Kernel,
        a: Tensor,
        b: Tensor,
        reg: Tensor,
        settings: Settings,
        ridge: Tensor | None = None,
        spare: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._kernel, self._a, self._b, self._settings = kernel, a, b, settings
        self._ridge, self._over_rows = ridge, OverRows(settings)
        rows, columns = marginals(settings)
        self._softness_a = rows.in_units_of(reg).softness
        self._softness_b = columns.in_units_of(reg).softness
        self.diagonal_a = kernel.product(b) * (1 + self._softness_a)
        self.diagonal_b = self._over_rows.kernel_product(kernel, a) * (1 + self._softness_b)
        self._weights = b * self.diagonal_b
        self._share = divide(self._weights, _total(self._weights))
        self._relay, self._divisor = divide(a, self.diagonal_a), positive(self.diagonal_b)
        self.pools = spare and (
            Pool(spare[0], a, self.diagonal_a),
            Pool(spare[1], b, self.diagonal_b),
        )

    def _over_diagonal(self, side: int, values: Tensor) -> Tensor:
        if self.pools:
            return self.pools[side].over_ratios(values)
        return values / self._divisor if side else divide(values, self.diagonal_a)

    def _less_across(self, columns: Tensor, rows: Tensor) -> Tensor:
        """``columns``, less each column's mean of ``rows / D_a``."""
        if self.pools:
            means = self._a * self._over_diagonal(0, rows)
            return columns - self._over_diagonal(1, self._kernel.product(means, transpose=True))
        received = self._over_rows.kernel_product(self._kernel, self._relay * rows)
        return columns.addcdiv(received, self._divisor, value=-1)

    def _apply(self, v: Tensor) -> Tensor:
        image = self._less_across(v, self._kernel.product(self._b * v))
        return image if self._ridge is None else image.addcmul(self._ridge, v)

    def _centre(self, v: Tensor) -> Tensor:
        return v - _total(self._share * v)

    def _norm(self, residual: Tensor) -> Tensor:
        return _total(self._weights * residual.abs())

    def _reduce(self, equations: Equations) -> Tensor:
        return self._centre(self._less_across(self._over_diagonal(1, equations.t), equations.s))

    def _finish(self, equations: Equations, v: Tensor, residual: Tensor) -> Adjoint:
        """Add the constant to a centred ``v``, and find u."""
        if greatest_softness(self._settings):
            soft_a, soft_b = self._softness_a, self._softness_b
            rows = self._over_rows.total(self._a * equations.s)
            mean = divide(equations.imbalance * (1 + soft_a) + soft_a * rows, _total(self._weights))
            v = v + mean * (1 + soft_b) / (soft_a + soft_b + soft_a * soft_b)
        u = self._over_diagonal(0, equations.s - self._kernel.product(self._b * v))
        return Adjoint(u, v, self._norm(residual))

    def _factorise(self, right: Tensor) -> Tensor:
        identity = torch.eye(right.shape[-1], dtype=right.dtype, device=right.device)
        matrix = (
            self._apply(identity).mT + _RIDGE_ROUNDINGS * torch.finfo(right.dtype).eps * identity
        )
        return right @ torch.linalg.inv_ex(matrix + self._share)[0].mT

    def solve_directly(self, equations: Equations) -> Adjoint:
        """Solve by a dense factorisation, differentiable to any order."""
        right = self._reduce(equations)
        return self._finish(equations, self._factorise(right), torch.zeros_like(right))

    def solve(
        self, equations: Equations, target: Tensor, engine: EngineSolver | None, may_factorise: bool
    ) -> Adjoint:
        """Solve until the residual is below ``target``.

        ``engine`` does what it can, conjugate gradients go on from there, and a factorisation takes
        over if they are slow. If it may not, they give up at that point.
        """
        settings, right = self._settings, self._reduce(equations)
        columns = right.shape[-1]
        patience = direct_after(columns)
        rows = self._over_rows.ranks.most_rows(equations.s.shape[-1])
        fits = right.numel() * max(columns, rows) <= 2 * working_set(right)
        direct = patience is not None and patience < settings.n_iter and fits and settings.tol > 0
        budget = patience if direct and patience else settings.n_iter

        v, residual = torch.zeros_like(right), right
        if engine is not None:
            v, residual = self._refine(right, target, engine)
        v, residual, steps = self._conjugate_gradients(v, residual, target, budget)
        if direct and may_factorise and (unsolved := ~(self._norm(residual) <= target)).any():
            v = self._factorise(right).where(unsolved, v)
            residual = self._centre(right - self._apply(v))
        return self._finish(equations, self._plain_step(right, v, residual, steps), residual)

    def _refine(self, right: Tensor, target: Tensor, engine: EngineSolver) -> tuple[Tensor, Tensor]:
        """v and its residual, after ``engine`` has solved for the residual a few times.

        The residual is computed here, in the working dtype, and a correction is kept only if it
        shrinks that. So the result does not depend on the accuracy of ``engine``.
        """
        v, residual = torch.zeros_like(right), right
        norm = self._norm(residual)
        running = norm > target
        for _ in range(_REFINEMENTS):
            if not running.any():
                break
            accuracy = float((target / norm).where(running, 1).min())
            size = norm / _total(self._weights)  # it gets a right-hand side of unit L1 norm
            scaled = (self._share * residual / size).where(running & (self._share > 0), 0)
            correction = engine(scaled[:, 0], accuracy)[:, None] * size
            new_v = self._centre(v + correction)
            new_residual = self._centre(right - self._apply(new_v))
            new_norm = self._norm(new_residual)
            improved = running & (new_norm < norm / 2)
            v = new_v.where(improved, v)
            residual = new_residual.where(improved, residual)
            norm = new_norm.where(improved, norm)
            running = improved & (norm > target)
        return v, residual

    def _plain_step(self, right: Tensor, v: Tensor, residual: Tensor, steps: int) -> Tensor:
        """Settle the columns that are too light to show in the norm, and the empty ones."""
        if steps <= _SHORT_RUN:
            return v + residual
        return self._centre(self._less_across(right, -self._kernel.product(self._b * v)))

    def solve_roughly(self, right: Tensor, accuracy: float, budget: int) -> Tensor:
        """Solve the system in v alone, until its residual has shrunk by the factor ``accuracy``."""
        if self.pools:  # what sets the spare columns apart from each other is its own solution
            pooled = self._over_diagonal(1, self.diagonal_b * right)
            return right - pooled + self._solve_roughly(pooled, accuracy, budget)
        return self._solve_roughly(right, accuracy, budget)

    def _solve_roughly(self, right: Tensor, accuracy: float, budget: int) -> Tensor:
        right = self._centre(right)
        target = accuracy * self._norm(right)
        v, residual, _ = self._conjugate_gradients(torch.zeros_like(right), right, target, budget)
        return v + residual

    @cached_property
    def _cells(self) -> CellSystem | None:
        damping_a, damping_b = 1 / (1 + self._softness_a), 1 / (1 + self._softness_b)
        graph = self._kernel.cell_graph(self._b, self._a * self.diagonal_a * damping_a)
        if graph is None:
            return None
        ridge = _CELL_RIDGE if self._ridge is None else (self._ridge + _CELL_RIDGE).squeeze()
        coupling = torch.as_tensor(damping_a * damping_b).squeeze()
        return CellSystem(graph, self._weights * damping_b, coupling, ridge)

    def _preconditioned(self, residual: Tensor) -> Tensor:
        if self._cells is None:
            return residual
        return self._centre(residual + self._cells.solve(residual))

    def _conjugate_gradients(
        self, v: Tensor, residual: Tensor, target: Tensor, budget: int
    ) -> tuple[Tensor, Tensor, int]:
        """Improve on ``v``. Return it, its residual, and the number of steps."""
        direction = self._preconditioned(residual)
        energy = _total(self._weights * residual * direction)
        running = self._norm(residual) > target
        steps, zero = 0, energy.new_zeros(())
        while steps < budget and (not self._settings.may_read() or running.any()):
            steps += 1
            image = self._centre(self._apply(direction))
            curvature = _total(self._weights * direction * image)
            running = running & (curvature > 0)
            length = (energy / curvature).where(running, zero)
            v = v.addcmul(length, direction)
            residual = residual.addcmul(length, image, value=-1)
            weighted = self._weights * residual
            last_energy = energy
            suggestion = self._preconditioned(residual)
            energy = _total(weighted * suggestion)
            running = running & (_total(weighted.abs_()) > target)
            direction = suggestion.addcmul((energy / last_energy).where(running, zero), direction)
        return v, residual, steps
