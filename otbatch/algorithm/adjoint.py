"""The linear system behind every derivative.

With the kernel K, the weights a and b, and positive diagonals D, find u and v with::

    D_a u + K (b v) = s
    K' (a u) + D_b v = t

Eliminating u leaves a system in v that is symmetric under the weights ``b D_b``. A constant v is an
eigenvector of it, and is solved for apart. In a balanced problem its eigenvalue is 0, since u and
v can trade a constant. That moves no plan, so v is kept centred. Under a penalty the eigenvalue is
about ``reg / rho``, and the constant has a closed form.

The rest of v comes from conjugate gradients, which ``cells`` preconditions if the cost's form is
sparse. A dense factorisation takes over if they are slow and the system is small enough. The lean
route factorises at once. Vectors are (..., 1, size).
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import TIGHTEST_TOL, divide, invert, positive, solve_linear
from ..core.problem import Settings
from ..core.progress_log import ProgressLog
from ..costs.base import Kernel
from .cells import CellSystem
from .marginals import greatest_softness, marginals
from .over_rows import OverRows, dot
from .schedule import COLUMN_SLACK, NEGLIGIBLE_MASS, factorise_after
from .spare import Pool

# A plan that splits into blocks leaves a constant free on each. A ridge of this many roundings
# fixes those. An inverse needs the larger, since its own rounding grows as the ridge shrinks.
_FACTOR_RIDGE, _INVERSE_RIDGE = 40, 2000

_CELL_RIDGE = 1e-7  # below the smooth modes, and about the rounding of a float32 entry


_Condition = Callable[[Tensor, Tensor], Tensor]
"""``(v, residual)``: for which samples conjugate gradients are to go on."""


class Equations(NamedTuple):
    """The right-hand sides."""

    s: Tensor
    t: Tensor
    imbalance: Tensor | float
    """``<b, t> - <a, s>`` in closed form. The two sums cancel, and a large rho would magnify
    their rounding."""


class Adjoint(NamedTuple):
    """The solution."""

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
        spare: In partial transport, the rows and the columns that are not full. Each side's have
            one unknown between them, and their equations are added up.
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
        # The plan's sums over the weights.
        self.row_ratios = self.diagonal_a = kernel.product(b)
        self.column_ratios = self.diagonal_b = self._over_rows.kernel_product(kernel, a)
        if greatest_softness(settings):
            self.diagonal_a = self.diagonal_a * (1 + self._softness_a)
            self.diagonal_b = self.diagonal_b * (1 + self._softness_b)
        self._weights = b * self.diagonal_b
        self.shares = divide(self._weights, _total(self._weights))
        """Each column's part of the plan's mass."""
        self._positive_diagonal_a = positive(self.diagonal_a)
        self._a_over_diagonal = a / self._positive_diagonal_a
        self._positive_diagonal_b = positive(self.diagonal_b)
        self.pools = spare and (
            Pool(spare[0], a, self.diagonal_a),
            Pool(spare[1], b, self.diagonal_b),
        )

    def _over_diagonal(self, side: int, values: Tensor) -> Tensor:
        """``values / D_a`` for side 0, and ``values / D_b`` for side 1."""
        if self.pools:
            return self.pools[side].over_ratios(values)
        return values / (self._positive_diagonal_b if side else self._positive_diagonal_a)

    def _eliminate_rows(self, columns: Tensor, rows: Tensor) -> Tensor:
        """``columns - K' (a rows / D_a) / D_b``."""
        if self.pools:
            means = self._a * self._over_diagonal(0, rows)
            return columns - self._over_diagonal(1, self._kernel.product(means, transpose=True))
        received = self._over_rows.kernel_product(self._kernel, self._a_over_diagonal * rows)
        return columns.addcdiv(received, self._positive_diagonal_b, value=-1)

    def _apply(self, v: Tensor) -> Tensor:
        """The left-hand side of the system in v."""
        image = self._eliminate_rows(v, self._kernel.product(self._b * v))
        return image if self._ridge is None else image.addcmul(self._ridge, v)

    def centre(self, v: Tensor) -> Tensor:
        return v - dot(self.shares, v)

    def _norm(self, residual: Tensor) -> Tensor:
        return dot(self._weights, residual.abs())

    def _reduce(self, equations: Equations) -> Tensor:
        """The right-hand side of the system in v, centred."""
        return self.centre(self._eliminate_rows(self._over_diagonal(1, equations.t), equations.s))

    def _finish(self, equations: Equations, v: Tensor, residual: Tensor) -> Adjoint:
        """Add the constant to a centred ``v``, and find u."""
        if greatest_softness(self._settings):
            soft_a, soft_b = self._softness_a, self._softness_b
            rows = self._over_rows.total(self._a * equations.s)
            mean = divide(equations.imbalance * (1 + soft_a) + soft_a * rows, _total(self._weights))
            v = v + mean * (1 + soft_b) / (soft_a + soft_b + soft_a * soft_b)
        u = self._over_diagonal(0, equations.s - self._kernel.product(self._b * v))
        return Adjoint(u, v, self._norm(residual))

    @cached_property
    def _identity(self) -> Tensor:
        return torch.eye(self.shares.shape[-1], dtype=self.shares.dtype, device=self.shares.device)

    def _matrix(self) -> Tensor:
        """That of the system in v."""
        return self._apply(self._identity).mT

    def _regular_matrix(self, ridge_roundings: float) -> Tensor:
        """The same, with a small ridge and a term that fixes the constant."""
        ridge = ridge_roundings * torch.finfo(self.shares.dtype).eps
        return self._matrix().add(self._identity, alpha=ridge) + self.shares

    @cached_property
    def _matrix_to_factorise(self) -> Tensor:
        return self._regular_matrix(_FACTOR_RIDGE)

    def _factorise(self, right: Tensor) -> Tensor:
        return solve_linear(self._matrix_to_factorise, right[..., 0, :])[..., None, :]

    def solve_with_ridge(self, right: Tensor) -> Tensor:
        """Solve the system in v alone by a factorisation. Its own ``ridge`` must be positive."""
        return solve_linear(self._matrix(), right[..., 0, :])[..., None, :]

    def solve_directly(self, equations: Equations) -> Adjoint:
        """Solve by the dense inverse, differentiable to any order."""
        right = self._reduce(equations)
        inverse = invert(self._regular_matrix(_INVERSE_RIDGE))
        return self._finish(equations, right @ inverse.mT, torch.zeros_like(right))

    def solve_by_factorising(self, equations: Equations) -> Adjoint:
        """In a few launches, and without a read."""
        right = self._reduce(equations)
        v = self._factorise(right)
        residual = torch.baddbmm(right, v, self._matrix_to_factorise.mT, alpha=-1)
        return self._finish(equations, v, residual)

    def solve(
        self, equations: Equations, tolerance: Tensor, may_factorise: bool, each_column: bool
    ) -> Adjoint:
        """Solve until the norm of the residual is below ``tolerance``.

        A factorisation takes over from conjugate gradients if they are slow. If it may not, they
        give up at that point. A tolerance of 0 asks for the factorisation at once if the system is
        small enough, and otherwise for the least residual that the dtype allows.

        Args:
            each_column: Whether light columns must be solved as well as the others.
        """
        right = self._reduce(equations)
        patience = self._steps_before_factorising(right)
        tightest = TIGHTEST_TOL[right.dtype] * self._norm(right)
        tolerance = tolerance.where(tolerance > 0, torch.inf if patience else tightest)
        column_tolerance = COLUMN_SLACK * tolerance / _total(self._weights)

        def is_unsolved(v: Tensor, residual: Tensor) -> Tensor:
            unsolved = ~(self._norm(residual) <= tolerance)
            return unsolved | self._exceeds(residual, column_tolerance) if each_column else unsolved

        budget = patience or self._settings.n_iter
        v, residual = self._conjugate_gradients(right, is_unsolved, budget, recentres=each_column)
        if patience and may_factorise:
            unsolved = is_unsolved(v, residual) | tolerance.isinf()
            if unsolved.any():
                v = self._factorise(right).where(unsolved, v)
                residual = self.centre(right - self._apply(v))
        # One fixed-point step settles the columns that are empty, or too light to show in the norm.
        v = self.centre(self._eliminate_rows(right, -self._kernel.product(self._b * v)))
        return self._finish(equations, v, residual)

    def _steps_before_factorising(self, right: Tensor) -> int | None:
        """None if the matrix is too large, the budget too small, or ``tol`` is 0."""
        settings, columns = self._settings, right.shape[-1]
        patience = factorise_after(columns)
        if patience is None or patience >= settings.n_iter or settings.tol == 0:
            return None
        rows = self._over_rows.ranks.most_rows(self._a.shape[-1])
        return patience if right.numel() * max(columns, rows) <= 2 * working_set(right) else None

    def solve_roughly(
        self, right: Tensor, accuracy: Tensor | float, budget: int, may_factorise: bool = False
    ) -> Tensor:
        """Solve the system in v alone, until its residual has shrunk by the factor ``accuracy``.

        If ``budget`` steps of conjugate gradients do not get there, it factorises if it may.
        """
        pooled = self._pooled(right)
        centred = self.centre(pooled)
        tolerance = accuracy * self._norm(centred)

        def is_unsolved(v: Tensor, residual: Tensor) -> Tensor:
            return self._norm(residual) > tolerance

        v, residual = self._conjugate_gradients(centred, is_unsolved, budget)
        solution = v + residual
        if may_factorise and (unsolved := is_unsolved(v, residual)).any():
            solution = self._factorise(centred).where(unsolved, solution)
        # On the differences between spare columns, the system is the identity.
        return solution + (right - pooled)

    def bound_solutions(self, sizes: Tensor, ceiling: float, factorises: bool) -> Tensor:
        """About how large each entry of v can be, if the right-hand side is within ``sizes``.

        With the heaviest column held at zero, the system's inverse has no negative entry. So the
        solution for ``sizes`` bounds all the others. Unless it ``factorises``, it goes on only
        until each column's residual is below half of its size. The result is then +inf if that
        takes more than ``n_iter`` steps, as it does when the plan splits into blocks. Bounds above
        ``ceiling`` may be too.
        """
        sizes = self._pooled(sizes)
        is_heaviest = torch.zeros_like(sizes).scatter_(-1, self.shares.argmax(-1, True), 1)
        sink = self._pooled(is_heaviest)
        right = sizes.addcmul(
            sink, divide(dot(self.shares, sizes), dot(self.shares, sink)), value=-1
        )
        if factorises:
            return self._factorise(right).abs_()
        allowed = (sizes / 2).where(sink == 0, torch.inf)

        def is_undecided(v: Tensor, residual: Tensor) -> Tensor:
            return self._exceeds(residual, allowed) & (dot(self.shares, v.abs()) <= ceiling)

        budget = self._settings.n_iter
        v, residual = self._conjugate_gradients(right, is_undecided, budget, recentres=True)
        bounds = self.centre(v + residual).abs()
        return bounds.masked_fill(self._exceeds(residual, allowed), torch.inf)

    def _exceeds(self, residual: Tensor, allowed: Tensor) -> Tensor:
        """Whether the residual is larger than that on any column whose mass counts."""
        return _total(self.shares * (residual.abs() > allowed)) > NEGLIGIBLE_MASS

    def _pooled(self, right: Tensor) -> Tensor:
        """With the spare columns' mean in place of each of them."""
        return self._over_diagonal(1, self.diagonal_b * right) if self.pools else right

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
        return self.centre(residual + self._cells.correction(residual))

    def _conjugate_gradients(
        self, right: Tensor, goes_on: _Condition, budget: int, recentres: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Solve the system in v for a centred right-hand side. Return v and its residual.

        Args:
            recentres: Needed if it goes on for light columns once the others are solved to
                rounding. The constant that rounding leaves in the residual would grow unbounded.
        """
        v, residual = torch.zeros_like(right), right
        direction = self._preconditioned(residual)
        energy = _total(self._weights * residual * direction)
        running, zero = goes_on(v, residual), energy.new_zeros(())
        may_read = self._settings.may_read()
        log = ProgressLog("Conjugate gradients", running.numel())
        for iteration in range(1, budget + 1):
            if may_read and not running.any():
                break
            if log.is_due():
                log.write_chunk(
                    iteration, self._norm(residual) / self._norm(right), running, may_read
                )
            image = self.centre(self._apply(direction))
            curvature = _total(self._weights * direction * image)
            running = running & (curvature > 0)
            length = (energy / curvature).where(running, zero)
            v = v.addcmul(length, direction)
            residual = residual.addcmul(length, image, value=-1)
            if recentres:
                residual = self.centre(residual)
            last_energy = energy
            descent = self._preconditioned(residual)
            energy = dot(self._weights * residual, descent)
            running = running & goes_on(v, residual)
            direction = descent.addcmul((energy / last_energy).where(running, zero), direction)
        return v, residual
