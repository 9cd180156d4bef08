"""The derivative rule for partial transport of a unit mass.

Each side's spare bins act as one bin, whose weight is what the full ones leave of that mass. So the
gradients in the cost are those of a balanced problem, and only the slopes differ.
"""

from functools import cached_property

import torch
from torch import Tensor

from ..core.problem import Settings
from ..costs.base import Term
from .adjoint import Equations, System
from .derivatives import Gradients, Rule
from .spare import Pool, is_spare, shared_level


class PartialRule(Rule):
    _equations: Equations

    @cached_property
    def _system(self) -> System:
        rows, columns = (
            is_spare(side.potential.where(side.known, torch.inf), side.weights, self._reg.detach())
            for side in (self._rows, self._columns)
        )
        arguments = self._kernel, self._a, self._b, self._reg, self._settings
        return System(*arguments, spare=(rows, columns))

    @cached_property
    def _pooled_cotangents(self) -> list[Tensor | float]:
        """Of each side's level, if the output is the potentials."""
        return [0.0, 0.0]

    def _pool(self, side: int) -> Pool:
        assert self._system.pools
        return self._system.pools[side]

    def _ratios(self, side: int) -> Tensor:
        return self._system.diagonal_b if side else self._system.diagonal_a

    def _scarcity(self, side: int) -> Tensor:
        """The potentials less their level: what a unit of capacity is worth in each bin."""
        own = self._columns if side else self._rows
        return (own.potential - shared_level(own.potential, self._pool(side).spare)) * own.known

    def _solve(self, equations: Equations, size: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self._equations = equations
        return super()._solve(equations, size)

    def _over_diagonal(self, side: int, cotangent: Tensor) -> Tensor:
        spread, self._pooled_cotangents[side] = self._pool(side).spread(cotangent)
        return spread

    def _reaction(self, side: int, u: Tensor, v: Tensor) -> Tensor:
        """What a bin would get on its own, less what the pool gets for giving up that mass."""
        s, t, _ = self._equations
        other = self._a * u if side else self._b * v
        own = (t if side else s) - self._kernel.product(other, transpose=bool(side))
        return own - self._ratios(side) * (
            self._pool(side).mean(own) + self._pooled_cotangents[side]
        )

    def regularized(self, cotangent: Tensor) -> Gradients:
        w, a, b, reg, needs = self._scalar(cotangent), self._a, self._b, self._reg, self._needs
        in_a, in_b = self._weight_slopes(
            lambda: w * (self._scarcity(0) - reg * self._ratios(0)),
            lambda: w * (self._scarcity(1) - reg * self._ratios(1)),
        )
        terms = [Term(0, w * a, b)] if needs.x or needs.y or needs.reg else []
        return self._assemble(terms, in_a, in_b, -w * self._rows.known.any(-1, keepdim=True))

    def linear(self, cotangent: Tensor) -> Gradients:
        w, a, b, reg = self._scalar(cotangent), self._a, self._b, self._reg
        entropy_a = self._kernel.product(b, power=1)
        entropy_b = self._kernel.product(a, power=1, transpose=True)
        u, v = self._solve(Equations(-entropy_a, -entropy_b, 0.0), size=torch.ones_like(reg))
        terms = [self._pairs(w * a * (1 + u), w * a, b * v), Term(1, w * a, b)]
        in_a, in_b = self._weight_slopes(
            lambda: w * (self._ratios(0) * self._scarcity(0) + reg * self._reaction(0, u, v)),
            lambda: w * (self._ratios(1) * self._scarcity(1) + reg * self._reaction(1, u, v)),
        )
        return self._assemble(terms, in_a, in_b, -w * (a * entropy_a).sum(-1, keepdim=True))


def rule_for(settings: Settings) -> type[Rule]:
    return PartialRule if settings.partial else Rule
