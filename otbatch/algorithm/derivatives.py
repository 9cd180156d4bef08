"""The derivative rule, for every field, cost and engine.

It differentiates the optimality condition, ``K b = exp(-f / rho_a)`` and its transpose, never the
iterations. Each field supplies the right-hand side of one linear system (``algorithm.adjoint``)
and reads its gradients off the solution. The rule uses only differentiable operations, so on a
stored kernel autograd derives forward mode and every higher order from it.

Vectors are (..., 1, size) here, and per-sample numbers (..., 1, 1).
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, divide, nearest_to_zero, widen, zero_nonfinite
from ..core.problem import Settings, plan_reg, usable_inputs
from ..costs.base import Kernel, Term
from .adjoint import Adjoint, Equations, System
from .sweep import utility


class Gradients(NamedTuple):
    """One entry per differentiable input. ``values`` are those of ``apply``."""

    x: Tensor | None = None
    y: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    reg: Tensor | None = None
    values: Tensor | None = None


class Needs(NamedTuple):
    """Which gradients are wanted."""

    x: bool
    y: bool
    a: bool
    b: bool
    reg: bool
    values: bool


Solver = Callable[[System, Equations, Tensor], Adjoint]
"""``(system, equations, scale)``, where ``scale`` is what the residual is to be small against."""


def _total(values: Tensor) -> Tensor:
    return values.sum((-2, -1), keepdim=True)


class _Side:
    """The weights and the potential of one side."""

    def __init__(self, weights: Tensor, potential: Tensor, rho: float) -> None:
        self.weights, self.rho = weights[..., None, :], rho
        self.known = potential.isfinite()[..., None, :]
        self.potential = zero_nonfinite(potential)[..., None, :]

    @cached_property
    def ratio(self) -> Tensor:
        """The plan's marginal over the weight."""
        if self.rho == math.inf:
            return self.known.to(self.potential.dtype)
        depth = LIMITS[self.potential.dtype].depth  # an empty bin's ratio can exceed any bound
        return (-self.potential / self.rho).clamp_max(depth).exp() * self.known

    def regularized_slope(self, other_mass: Tensor, reg: Tensor) -> Tensor:
        gain = utility(self.potential, 1 / self.rho, self.rho == math.inf)
        slope = gain + reg * (other_mass - self.ratio)
        if self.rho == math.inf:
            return slope * self.known
        lost = (self.weights > 0) | (other_mass == 0)  # mass here would be destroyed whole
        return slope.where(self.known, (self.rho + reg * other_mass) * lost)


class Rule:
    """The vector-Jacobian products of one solution's fields.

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
        self._rows, self._columns = _Side(a, f, settings.rho_a), _Side(b, g, settings.rho_b)
        self._a, self._b, self._reg = a[..., None, :], b[..., None, :], reg[..., None, None]
        self._settings, self._needs = settings, needs
        self._make_kernel, self._solver = make_kernel, solver
        self.residual: Tensor | None = None
        """Of the linear system, relative to its scale, if one was solved."""

    @cached_property
    def _kernel(self) -> Kernel:
        assert self._make_kernel
        return self._make_kernel(self._reg[..., 0, 0])

    @cached_property
    def _system(self) -> System:
        return System(self._kernel, self._a, self._b, self._reg, self._settings)

    def _solve(self, equations: Equations, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert self._solver
        if scale is None:
            scale = _total(self._a * equations.s.abs()) + _total(self._b * equations.t.abs())
        u, v, residual = self._solver(self._system, equations, scale)
        self.residual = divide(residual, scale)[..., 0, 0]
        return u, v

    def _scalar(self, seed: Tensor) -> Tensor:
        return widen(seed).masked_fill(self._failed, 0)[..., None, None]

    def pullback(self, field: str, seeds: Sequence[Tensor], values: Tensor | None) -> Gradients:
        """The gradients of ``sum(seeds * field)``, per sample."""
        if field == "linear":
            return self.linear(*seeds)
        if field == "regularized":
            return self.regularized(*seeds)
        if field == "potentials":
            return self.potentials(*seeds)
        assert values is not None
        return self.apply(seeds[0], values, field == "apply_transposed")

    def regularized(self, seed: Tensor) -> Gradients:
        """By the envelope theorem, with no linear system."""
        w, a, b, reg, needs = self._scalar(seed), self._a, self._b, self._reg, self._needs
        in_a, in_b = self._weight_slopes(
            lambda: w * self._rows.regularized_slope(_total(b), reg),
            lambda: w * self._columns.regularized_slope(_total(a), reg),
        )
        terms = [Term(0, w * a, b)] if needs.x or needs.y or needs.reg else []
        in_reg = w * (_total(a) * _total(b) - _total(a * self._rows.ratio)) if needs.reg else None
        return self._assemble(terms, in_a, in_b, in_reg)

    def linear(self, seed: Tensor) -> Gradients:
        """Through ``C = f + g - reg log K``: only ``log K``, which is of order 1, is solved for."""
        w, a, b, rows, columns = self._scalar(seed), self._a, self._b, self._rows, self._columns
        entropy_a = self._kernel.product(b, power=1)
        entropy_b = self._kernel.product(a, power=1, transpose=True)
        part_a, part_b, mass = rows.potential, columns.potential, _total(a * rows.ratio)
        equations, gain_a, gain_b = (
            Equations(-entropy_a, -entropy_b, 0.0),
            rows.known,
            columns.known,
        )
        if not self._settings.balanced():
            # At a large rho the potentials hold opposite constants, which are no part of the cost.
            potentials = torch.cat([-part_a, part_b], -1)
            moves_mass = torch.cat([a * rows.ratio, b * columns.ratio], -1) > 0
            shift = nearest_to_zero(potentials, moves_mass, dim=-1)
            part_a, part_b = part_a + shift, part_b - shift
            # The plan's own marginals make the split of C exact, whatever is left in the parts.
            gain_a, gain_b = self._system.diagonal_a, self._system.diagonal_b
            loss_a = gain_a * part_a / (rows.rho + self._reg)
            loss_b = gain_b * part_b / (columns.rho + self._reg)
            imbalance = _total(a * loss_a) - _total(b * loss_b)
            equations = Equations(-entropy_a - loss_a, -entropy_b - loss_b, imbalance)
        u, v = self._solve(equations, scale=mass)
        terms = [self._pairs(w * a * (1 + u), w * a, b * v), Term(1, w * a, b)]
        in_a, in_b = self._weight_slopes(
            lambda: w * gain_a * (part_a + self._reg * u.where(rows.known, 0)),
            lambda: w * gain_b * (part_b + self._reg * v.where(columns.known, 0)),
        )
        return self._assemble(terms, in_a, in_b, -w * _total(a * entropy_a))

    def potentials(self, seed_f: Tensor, seed_g: Tensor) -> Gradients:
        """Up to the constant that a balanced ``f`` and ``g`` can trade."""
        p, q = (
            (seed / diagonal.where(seed != 0, diagonal.where(diagonal > 0, 1)))
            for seed, diagonal in (
                (seed_f[..., None, :].where(self._rows.known, 0), self._system.diagonal_a),
                (seed_g[..., None, :].where(self._columns.known, 0), self._system.diagonal_b),
            )
        )
        s, t = -self._kernel.product(q), -self._kernel.product(p, transpose=True)
        total_f = _total(p * self._system.diagonal_a) / (1 + self._reg / self._rows.rho)
        total_g = _total(q * self._system.diagonal_b) / (1 + self._reg / self._columns.rho)
        u, v = self._solve(Equations(s, t, total_g - total_f))
        terms = [self._pairs(p + self._a * u, self._a, q + self._b * v)]
        return self._assemble(terms, *self._slopes(u, v), None)

    def apply(self, seed: Tensor, values: Tensor, transposed: bool) -> Gradients:
        """Of ``P @ values``, or of ``P' @ values``."""
        a, b, reg = self._a, self._b, self._reg
        left, right = (values.mT, seed.mT) if transposed else (seed.mT, values.mT)
        left = widen(left).where(self._rows.known & ((a > 0) | left.isfinite()), 0)
        right = widen(right).where(self._columns.known & ((b > 0) | right.isfinite()), 0)
        to_rows = self._kernel.product(b * right)
        to_columns = self._kernel.product(a * left, transpose=True)
        s = (left * to_rows).sum(-2, keepdim=True) / reg
        t = (right * to_columns).sum(-2, keepdim=True) / reg
        u, v = self._solve(Equations(s, t, 0.0))
        terms = [self._pairs(a * u, a, b * v), Term(0, -a * left / reg, b * right)]
        gradients = self._assemble(terms, *self._slopes(u, v), None)
        return gradients._replace(values=(a * to_rows if transposed else b * to_columns).mT)

    def _slopes(self, u: Tensor, v: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self._weight_slopes(
            lambda: self._reg * self._system.diagonal_a * u,
            lambda: self._reg * self._system.diagonal_b * v,
        )

    def _pairs(self, against_b: Tensor, left: Tensor, right: Tensor) -> Term:
        """``K * (against_b b' + left right')``."""
        return Term(
            0,
            torch.cat(torch.broadcast_tensors(against_b, left), -2),
            torch.cat(torch.broadcast_tensors(self._b, right), -2),
        )

    def _weight_slopes(
        self, in_a: Callable[[], Tensor], in_b: Callable[[], Tensor]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The needed gradients in the given weights, from those in the rescaled ones."""
        needs = self._needs
        if not self._settings.balanced() or not (needs.a or needs.b):
            return in_a() if needs.a else None, in_b() if needs.b else None
        slope_b, mass = in_b(), _total(self._a)
        mean = divide(_total(self._b * slope_b), mass)
        slope_a = (in_a() + mean) * self._rows.known if needs.a else None
        if not needs.b:
            return slope_a, None
        given = widen(self._given_b).masked_fill(self._failed[..., None], 0)[..., None, :]
        return slope_a, (slope_b - mean) * self._columns.known * divide(mass, _total(given))

    def _assemble(
        self, terms: Sequence[Term], in_a: Tensor | None, in_b: Tensor | None, in_reg: Tensor | None
    ) -> Gradients:
        """``terms`` make the gradient in C. ``reg`` acts as a change of C by ``log K``."""
        needs = self._needs
        if needs.reg:
            first, *rest = (
                _total(left * self._kernel.product(right, power + 1))
                for power, left, right in terms
            )
            in_reg = sum(rest, first if in_reg is None else first + in_reg)[..., 0, 0]
        wanted = needs.x, needs.y
        in_x, in_y = self._kernel.pullback(terms, wanted) if any(wanted) else (None, None)
        in_a, in_b = (None if t is None else t[..., 0, :] for t in (in_a, in_b))
        return Gradients(in_x, in_y, in_a, in_b, in_reg if needs.reg else None)
