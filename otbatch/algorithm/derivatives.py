"""The *rule*: implicit derivatives for every output, cost and engine.

It differentiates the optimality conditions, never the iterations. With the kernel
``K = exp((f + g - C) / reg)`` and the plan ``P = a K b``, these are ``K b = 1`` and ``K' a = 1`` in
a balanced problem. Under a penalty they are ``K b = exp(-f / rho_a)`` and its transpose. Below, K
times a vector is a matrix product, and every other product is elementwise.

Whatever the output, that leaves one linear system for a vector u on the rows and v on the columns.
Only its right-hand side (s, t) depends on the output. ``adjoint`` solves it::

    D_a u + K (b v) = s        D_a = K b
    K' (a u) + D_b v = t       D_b = K' a

The diagonals are 1 at an exact balanced solution. A penalty multiplies its side's by
``1 + reg / rho``.

**The plan.** Let W be the cotangent of ``plan``. A change dC of the cost moves the plan by
``dP = P (df + dg - dC) / reg``, and so moves ``sum(W P)`` by::

    <a s, df> + <b t, dg> - sum(P W dC) / reg      s_i = sum_j K_ij b_j W_ij / reg
                                                   t_j = sum_i a_i K_ij W_ij / reg

The optimality conditions still hold, so (df, dg) solves the system above, with the row and column
sums of ``P dC``, over a and b, on its right. The system is symmetric under the weights a and b.
Hence, if (u, v) solves it for (s, t), the first two terms equal ``sum(P (u_i + v_j) dC)``, and df
and dg are never needed. The gradients are::

    in C:      G = P (u_i + v_j - W_ij / reg)
    in a, b:   reg D_a u,  reg D_b v       if balanced, then through the rescaling of b to sum(a)
    in reg:    sum_ij G_ij log K_ij

``Cost.pullback`` turns G into gradients in the points, if the cost has any. ``apply`` is the case
in which W has low rank, and never forms it. ``log_plan`` is the case in which ``P W`` is the
cotangent, and goes through the rule for the potentials.

**The losses.** ``regularized`` needs no system, by the envelope theorem. For ``linear`` the system
is posed in ``log K`` rather than in C, so that nothing cancels at a small ``reg``.

**Higher orders.** The rule uses only differentiable operations. So on a stored kernel, and with a
dense inverse for the system, autograd derives every higher order from it, and forward mode of the
outputs that are no losses. There f and g are themselves differentiable, through the rule for the
potentials, and that recursion gives every order. See ``_dense_rule`` in ``ops.autograd``.

Vectors are (..., 1, size) here, and per-sample numbers (..., 1, 1).
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, divide, zero_nonfinite
from ..core.problem import Problem, Settings
from ..core.ranks import nearest_to_zero
from ..costs.base import Kernel, Term
from ..costs.description import cost_class
from ..costs.stored import StoredKernel, log_kernel
from .adjoint import Adjoint, Equations, System
from .marginals import Marginal, marginals
from .over_rows import OverRows, dot
from .plan import deepest_log, plan_reg, usable_inputs

LOSSES = ("linear", "regularized")
"""The outputs with one number per sample."""
MATRICES = ("plan", "log_plan")
"""Those with one per pair."""


class Gradients(NamedTuple):
    """One entry per differentiable input. ``values`` are those of ``apply``."""

    x: Tensor | None = None
    y: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    reg: Tensor | None = None
    values: Tensor | None = None

    def in_tensors_of(self, problem: Problem) -> "Gradients":
        """The rule gives those in the tensors of the cost's form, which may not be the user's."""
        in_x, in_y = cost_class(problem.settings).to_tensors(problem, (self.x, self.y))
        return self._replace(x=in_x, y=in_y)


class Needs(NamedTuple):
    """Which gradients are wanted."""

    x: bool = False
    y: bool = False
    a: bool = False
    b: bool = False
    reg: bool = False
    values: bool = False

    def through_cost(self) -> bool:
        """Whether any follows from the gradient in the cost, as that in ``reg`` does."""
        return self.x or self.y or self.reg


Solver = Callable[[System, Equations, Tensor], Adjoint]
"""``(system, equations, size)``, where ``size`` is what the residual is to be small against."""


def _total(values: Tensor) -> Tensor:
    """Over the columns. Sums over the rows go through ``over_rows``."""
    return values.sum(-1, keepdim=True)


def _as_weights(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient[..., 0, :]


class _SolvedSide:
    """The weights and the potential of one side."""

    def __init__(self, weights: Tensor, potential: Tensor, marginal: Marginal) -> None:
        self.weights, self.marginal = weights[..., None, :], marginal
        self.potential = zero_nonfinite(potential)[..., None, :]
        self.known = self.potential == potential[..., None, :]

    @cached_property
    def ratio(self) -> Tensor:
        """The plan's marginal over the weight."""
        if not self.marginal.is_penalised:
            return self.known.to(self.potential.dtype)
        depth = LIMITS[self.potential.dtype].depth  # an empty bin's ratio can exceed any bound
        return self.marginal.ratio(self.potential, depth) * self.known

    def regularized_gradient(self, other_mass: Tensor, reg: Tensor) -> Tensor:
        gradient = self.marginal.dual_term(self.potential) + reg * (other_mass - self.ratio)
        if self.marginal.is_hard:
            return gradient * self.known
        lost = (self.weights > 0) | (other_mass == 0)  # mass here would be destroyed whole
        destruction = self.marginal.penalty(torch.zeros_like(reg))
        return gradient.where(self.known, (destruction + reg * other_mass) * lost)


class Rule:
    """The vector-Jacobian products of one solution's outputs.

    Args:
        a, b, reg: As the user gave them.
        make_kernel: Called with the usable ``reg``, and only if a gradient needs the kernel.
    """

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        reg: Tensor,
        f: Tensor,
        g: Tensor,
        settings: Settings,
        needs: Needs,
        make_kernel: Callable[[Tensor], Kernel] | None = None,
        solver: Solver | None = None,
    ) -> None:
        self._failed, self._given_b = f[..., 0].isnan(), b
        a, b, reg = usable_inputs(a, b, reg, self._failed, settings)
        reg = plan_reg(reg, g, b, settings) if make_kernel else reg
        marginal_a, marginal_b = marginals(settings)
        self.rows, self.columns = _SolvedSide(a, f, marginal_a), _SolvedSide(b, g, marginal_b)
        self._a, self._b, self.reg = a[..., None, :], b[..., None, :], reg[..., None, None]
        self.settings, self._needs, self._over_rows = settings, needs, OverRows(settings)
        self._make_kernel, self.solver = make_kernel, solver
        self.residual: Tensor | None = None
        """Of the linear system, relative to its size, if one was solved."""

    @cached_property
    def kernel(self) -> Kernel:
        assert self._make_kernel
        return self._make_kernel(self.reg[..., 0, 0])

    @cached_property
    def system(self) -> System:
        return System(self.kernel, self._a, self._b, self.reg, self.settings)

    def optimal_column_ratios(self) -> Tensor:
        """What the system's ``column_ratios`` would be if the potentials were exact."""
        return self.columns.ratio

    @cached_property
    def row_entropies(self) -> Tensor:
        """``(K log K) b``."""
        return self.kernel.product(self._b, power=1)

    def _solve(self, equations: Equations, size: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert self.solver
        if size is None:
            size = self._over_rows.total(self._a * equations.s.abs())
            size = size + _total(self._b * equations.t.abs())
        u, v, residual = self.solver(self.system, equations, size)
        self.residual = divide(residual, size)[..., 0, 0]
        return u, v

    def _loss_cotangent(self, cotangent: Tensor) -> Tensor:
        return self.settings.widen(cotangent).masked_fill(self._failed, 0)[..., None, None]

    def pullback(
        self, output: str, cotangents: Sequence[Tensor], values: Tensor | None
    ) -> Gradients:
        """The gradients of ``sum(cotangents * output)``, per sample."""
        if output == "linear":
            return self.linear(*cotangents)
        if output == "regularized":
            return self.regularized(*cotangents)
        if output == "potentials":
            return self.potentials(*cotangents)
        if output == "plan":
            return self.plan(*cotangents)
        if output == "log_plan":
            return self.log_plan(*cotangents)
        assert values is not None
        return self.apply(cotangents[0], values, output == "apply_transposed")

    def regularized(self, cotangent: Tensor) -> Gradients:
        """By the envelope theorem, with no linear system."""
        scale = self._loss_cotangent(cotangent)
        a, b, reg, needs = self._a, self._b, self.reg, self._needs
        mass_a, mass_b = self._over_rows.total(a), _total(b)
        in_a, in_b = self._in_given_weights(
            lambda: scale * self.rows.regularized_gradient(mass_b, reg),
            lambda: scale * self.columns.regularized_gradient(mass_a, reg),
        )
        terms = [Term(0, scale * a, b)] if needs.through_cost() else []
        in_reg = None
        if needs.reg:
            in_reg = scale * (mass_a * mass_b - self._over_rows.total(a * self.rows.ratio))
        return self._assemble(terms, in_a, in_b, in_reg)

    def linear(self, cotangent: Tensor) -> Gradients:
        """Through ``C = f + g - reg log K``: only ``log K``, which is of order 1, is solved for."""
        scale, a, b = self._loss_cotangent(cotangent), self._a, self._b
        rows, columns = self.rows, self.columns
        entropy_a = self.row_entropies
        entropy_b = self._over_rows.kernel_product(self.kernel, a, power=1)
        part_a, part_b = rows.potential, columns.potential
        factor_a, factor_b = rows.known, columns.known
        equations = Equations(-entropy_a, -entropy_b, 0.0)
        if not self.settings.balanced():
            # At a large rho the potentials hold opposite constants, which are no part of the cost.
            potentials = torch.cat([-part_a, part_b], -1)
            moves_mass = torch.cat([a * rows.ratio, b * columns.ratio], -1) > 0
            shift = nearest_to_zero(potentials, moves_mass, -1, self._over_rows.ranks)
            part_a, part_b = part_a + shift, part_b - shift
            # The plan's own marginals make the split of C exact, whatever is left in the parts.
            factor_a, factor_b = self.system.diagonal_a, self.system.diagonal_b
            penalty_a = factor_a * part_a * rows.marginal.softness * self._damping(rows)
            penalty_b = factor_b * part_b * columns.marginal.softness * self._damping(columns)
            imbalance = self._over_rows.total(a * penalty_a) - _total(b * penalty_b)
            equations = Equations(-entropy_a - penalty_a, -entropy_b - penalty_b, imbalance)
        u, v = self._solve(equations, size=self._over_rows.dot(a, rows.ratio))
        in_a, in_b = self._in_given_weights(
            lambda: scale * factor_a * part_a.addcmul(self.reg, u.where(rows.known, 0)),
            lambda: scale * factor_b * part_b.addcmul(self.reg, v.where(columns.known, 0)),
        )
        if not self._needs.through_cost():
            return Gradients(a=_as_weights(in_a), b=_as_weights(in_b))
        scaled_a = scale * a
        terms = [self._rank_two_term(scaled_a * (1 + u), scaled_a, b * v), Term(1, scaled_a, b)]
        in_reg = -self._over_rows.dot(scaled_a, entropy_a) if self._needs.reg else None
        return self._assemble(terms, in_a, in_b, in_reg)

    def potentials(self, cotangent_f: Tensor, cotangent_g: Tensor) -> Gradients:
        """Up to the constant that a balanced ``f`` and ``g`` can trade."""
        term, u, v = self._through_potentials(cotangent_f[..., None, :], cotangent_g[..., None, :])
        return self._assemble([term], *self._weight_gradients(u, v), None)

    def _through_potentials(
        self, cotangent_f: Tensor, cotangent_g: Tensor
    ) -> tuple[Term, Tensor, Tensor]:
        """The gradient in the cost, and the system's solution."""
        diagonal_a, diagonal_b = self.system.diagonal_a, self.system.diagonal_b
        p = self._over_diagonal(0, cotangent_f.where(self.rows.known, 0))
        q = self._over_diagonal(1, cotangent_g.where(self.columns.known, 0))
        s = -self.kernel.product(q)
        t = -self._over_rows.kernel_product(self.kernel, p)
        total_f = self._over_rows.total(p * diagonal_a) * self._damping(self.rows)
        total_g = _total(q * diagonal_b) * self._damping(self.columns)
        u, v = self._solve(Equations(s, t, total_g - total_f))
        return self._rank_two_term(p + self._a * u, self._a, q + self._b * v), u, v

    def _over_diagonal(self, side: int, cotangent: Tensor) -> Tensor:
        """A zero cotangent stays zero even if the diagonal is zero."""
        diagonal = self.system.diagonal_b if side else self.system.diagonal_a
        return cotangent / diagonal.where((cotangent != 0) | (diagonal > 0), 1)

    def log_plan(self, cotangent: Tensor) -> Gradients:
        """Of ``log P = log a + log b + (f + g - C) / reg``, wherever that is finite."""
        a, b, reg, kernel, needs = self._a, self._b, self.reg, self.kernel, self._needs
        assert isinstance(kernel, StoredKernel)
        slack = self.rows.potential.mT + self.columns.potential - kernel.cost.matrix()
        rows, columns = (a > 0) & self.rows.known, (b > 0) & self.columns.known
        cotangent = self.settings.widen(cotangent).where(rows.mT & columns & slack.isfinite(), 0)
        cotangent_a = cotangent.sum(-1)[..., None, :]
        cotangent_b = self._over_rows.total(cotangent.mT).mT
        term, u, v = self._through_potentials(cotangent_a / reg, cotangent_b / reg)
        in_a, in_b = self._in_given_weights(
            lambda: reg * self._in_weights_over_reg(0, u, v) + divide(cotangent_a, a),
            lambda: reg * self._in_weights_over_reg(1, u, v) + divide(cotangent_b, b),
        )
        if not needs.through_cost():
            return Gradients(a=_as_weights(in_a), b=_as_weights(in_b))
        in_cost = kernel.matrix * (term.left.mT @ term.right) - cotangent / reg
        logs = log_kernel(slack, reg[..., 0, 0], deepest_log(slack.dtype)) if needs.reg else None
        return self._from_matrix(in_cost, logs, in_a, in_b)

    def plan(self, cotangent: Tensor) -> Gradients:
        """Of ``sum(W * P)``, for the cotangent W. The module's docstring derives it.

        The gradient in the cost is ``P * (u + v - W / reg)``. The last term is what a change of C
        does at fixed potentials, and u and v account for the change of the potentials.
        """
        a, b, kernel = self._a, self._b, self.kernel
        assert isinstance(kernel, StoredKernel)
        # Where the plan is zero, a cotangent may be undefined, as that of its logarithm is.
        moves_mass = (a > 0).mT & (b > 0)
        counts = (kernel.matrix > 0) & (moves_mass | cotangent.isfinite())
        direct = self.settings.widen(cotangent).where(counts, 0) / self.reg
        weighted = kernel.matrix * direct
        u, v = self._solve(Equations(b @ weighted.mT, self._over_rows.matmul(a, weighted), 0.0))
        in_a, in_b = self._weight_gradients(u, v)

        needs = self._needs
        if not needs.through_cost():
            return Gradients(a=_as_weights(in_a), b=_as_weights(in_b))
        # An empty bin's u or v can be huge, so each is first multiplied by its weight.
        through_potentials = (a * u).mT * b + a.mT * (b * v)
        in_cost = kernel.matrix * through_potentials - a.mT * (weighted * b)
        return self._from_matrix(in_cost, kernel.log if needs.reg else None, in_a, in_b)

    def _from_matrix(
        self, in_cost: Tensor, logs: Tensor | None, in_a: Tensor | None, in_b: Tensor | None
    ) -> Gradients:
        """As ``_assemble``, from the gradient in C as a matrix, and ``log K`` if reg needs it."""
        assert isinstance(self.kernel, StoredKernel)
        wanted = self._needs.x, self._needs.y
        in_reg = None if logs is None else self._over_rows.total((in_cost * logs).sum(-1))[..., 0]
        in_x, in_y = self.kernel.cost.pullback(in_cost, wanted) if any(wanted) else (None, None)
        return Gradients(in_x, in_y, _as_weights(in_a), _as_weights(in_b), in_reg)

    def apply(self, cotangent: Tensor, values: Tensor, transposed: bool) -> Gradients:
        """Of ``P @ values``, or of ``P' @ values``: as ``plan``, with ``W = left' right``."""
        a, b, reg, widen = self._a, self._b, self.reg, self.settings.widen
        left, right = (values.mT, cotangent.mT) if transposed else (cotangent.mT, values.mT)
        left = widen(left).where(self.rows.known & ((a > 0) | left.isfinite()), 0)
        right = widen(right).where(self.columns.known & ((b > 0) | right.isfinite()), 0)
        to_rows = self.kernel.product(b * right)
        to_columns = self._over_rows.kernel_product(self.kernel, a * left)
        s = (left * to_rows).sum(-2, keepdim=True) / reg
        t = (right * to_columns).sum(-2, keepdim=True) / reg
        u, v = self._solve(Equations(s, t, 0.0))
        terms = [self._rank_two_term(a * u, a, b * v), Term(0, -a * left / reg, b * right)]
        gradients = self._assemble(terms, *self._weight_gradients(u, v), None)
        return gradients._replace(values=(a * to_rows if transposed else b * to_columns).mT)

    def _damping(self, side: _SolvedSide) -> Tensor | float:
        return side.marginal.in_units_of(self.reg).damping()

    def _weight_gradients(self, u: Tensor, v: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Those in a and b. They are 0 for an empty bin whose potential is all rounding."""
        in_a, in_b = self._in_given_weights(
            lambda: self.reg * self._in_weights_over_reg(0, u, v),
            lambda: self.reg * self._in_weights_over_reg(1, u, v),
        )
        limit = LIMITS[u.dtype].resolvable * self.reg
        if in_a is not None:
            in_a = in_a.where((self._a > 0) | (self.rows.potential.abs() <= limit), 0)
        if in_b is not None:
            in_b = in_b.where((self._b > 0) | (self.columns.potential.abs() <= limit), 0)
        return in_a, in_b

    def _in_weights_over_reg(self, side: int, u: Tensor, v: Tensor) -> Tensor:
        """The gradient in ``a`` (side 0) or in ``b``, over ``reg``, from the system's solution."""
        return self.system.diagonal_b * v if side else self.system.diagonal_a * u

    def _rank_two_term(self, against_b: Tensor, left: Tensor, right: Tensor) -> Term:
        """``K * (against_b b' + left right')``."""
        return Term(
            0,
            torch.cat(torch.broadcast_tensors(against_b, left), -2),
            torch.cat(torch.broadcast_tensors(self._b, right), -2),
        )

    def _in_given_weights(
        self, in_a: Callable[[], Tensor], in_b: Callable[[], Tensor]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The needed gradients in the given weights, from those in the rescaled ones."""
        needs = self._needs
        if not self.settings.balanced() or not (needs.a or needs.b):
            return in_a() if needs.a else None, in_b() if needs.b else None
        in_rescaled_b, mass = in_b(), self._over_rows.total(self._a)
        mean = divide(dot(self._b, in_rescaled_b), mass)
        in_given_a = (in_a() + mean) * self.rows.known if needs.a else None
        if not needs.b:
            return in_given_a, None
        given = self.settings.widen(self._given_b)
        given = given.masked_fill(self._failed[..., None], 0)[..., None, :]
        rescaling = divide(mass, _total(given))
        return in_given_a, (in_rescaled_b - mean) * self.columns.known * rescaling

    def _assemble(
        self, terms: Sequence[Term], in_a: Tensor | None, in_b: Tensor | None, in_reg: Tensor | None
    ) -> Gradients:
        """``terms`` make the gradient in C. ``reg`` acts as a change of C by ``log K``."""
        needs = self._needs
        if needs.reg:
            first, *rest = (
                self._over_rows.total((left * self.kernel.product(right, power + 1)).sum(-2, True))
                for power, left, right in terms
            )
            in_reg = sum(rest, first if in_reg is None else first + in_reg)[..., 0, 0]
        wanted = needs.x, needs.y
        in_x, in_y = self.kernel.pullback(terms, wanted) if any(wanted) else (None, None)
        in_reg = in_reg if needs.reg else None
        return Gradients(in_x, in_y, _as_weights(in_a), _as_weights(in_b), in_reg)
