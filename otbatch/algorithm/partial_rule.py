"""The derivative rule for partial transport of a unit mass.

Each side's spare bins act as one bin, whose weight is what the full ones leave of that mass. So the
gradients in the cost are those of a balanced problem, and only those in the weights differ.
"""

from functools import cached_property, partial

import torch
from torch import Tensor

from ..core.problem import Settings
from ..costs.base import Term
from .adjoint import Equations, System
from .batch import Chunk
from .derivatives import Gradients, Needs, Rule
from .spare import Pool, is_spare, shared_level, without_full_ties


class PartialRule(Rule):
    _equations: Equations

    @cached_property
    def system(self) -> System:
        arguments = self.kernel, self._a, self._b, self.reg, self.settings
        return System(*arguments, spare=(self._spare_bins(0), self._spare_bins(1)))

    def _spare_bins(self, side: int) -> Tensor:
        own = self.columns if side else self.rows
        spare = is_spare(own.potential.where(own.known, torch.inf), own.weights, self.reg.detach())
        # The gradients in the weights alone keep their one-sided value at such a tie.
        return without_full_ties(spare, own.weights) if self._needs.through_cost() else spare

    @cached_property
    def _pooled_cotangents(self) -> list[Tensor | float]:
        """Of each side's level, if the output is the potentials."""
        return [0.0, 0.0]

    def _pool(self, side: int) -> Pool:
        assert self.system.pools
        return self.system.pools[side]

    def _ratios(self, side: int) -> Tensor:
        return self.system.diagonal_b if side else self.system.diagonal_a

    def optimal_column_ratios(self) -> Tensor:
        return self.system.column_ratios.clamp_max(1).where(self._pool(1).spare, self.columns.ratio)

    def _relative_to_level(self, side: int) -> Tensor:
        """The potentials less their level: the multipliers of the bins' upper bounds."""
        own = self.columns if side else self.rows
        return (own.potential - shared_level(own.potential, self._pool(side).spare)) * own.known

    def _solve(self, equations: Equations, size: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self._equations = equations
        return super()._solve(equations, size)

    def _over_diagonal(self, side: int, cotangent: Tensor) -> Tensor:
        spread, self._pooled_cotangents[side] = self._pool(side).spread(cotangent)
        return spread

    def _in_weights_over_reg(self, side: int, u: Tensor, v: Tensor) -> Tensor:
        """A full bin takes its extra mass from the spare ones, so their term is subtracted."""
        s, t, _ = self._equations
        other = self._a * u if side else self._b * v
        own = (t if side else s) - self.kernel.product(other, transpose=bool(side))
        of_spare_bins = self._pool(side).mean(own) + self._pooled_cotangents[side]
        return own - self._ratios(side) * of_spare_bins

    def regularized(self, cotangent: Tensor) -> Gradients:
        scale, needs = self._loss_cotangent(cotangent), self._needs

        def in_weights(side: int) -> Tensor:
            return scale * (self._relative_to_level(side) - self.reg * self._ratios(side))

        in_a, in_b = self._in_given_weights(lambda: in_weights(0), lambda: in_weights(1))
        terms = [Term(0, scale * self._a, self._b)] if needs.through_cost() else []
        return self._assemble(terms, in_a, in_b, -scale * self.rows.known.any(-1, keepdim=True))

    def linear(self, cotangent: Tensor) -> Gradients:
        scale, a, b, reg = self._loss_cotangent(cotangent), self._a, self._b, self.reg
        entropy_a = self.row_entropies
        entropy_b = self.kernel.product(a, power=1, transpose=True)
        u, v = self._solve(Equations(-entropy_a, -entropy_b, 0.0), size=torch.ones_like(reg))
        terms = [self._rank_two_term(scale * a * (1 + u), scale * a, b * v), Term(1, scale * a, b)]

        def in_weights(side: int) -> Tensor:
            direct = self._ratios(side) * self._relative_to_level(side)
            return scale * (direct + reg * self._in_weights_over_reg(side, u, v))

        in_a, in_b = self._in_given_weights(lambda: in_weights(0), lambda: in_weights(1))
        return self._assemble(terms, in_a, in_b, -scale * (a * entropy_a).sum(-1, keepdim=True))


def rule_for(settings: Settings) -> type[Rule]:
    return PartialRule if settings.partial else Rule


def rule_at(chunk: Chunk, f: Tensor, g: Tensor, needs: Needs) -> Rule:
    """The rule for a chunk with these potentials."""
    make_kernel = partial(chunk.cost.kernel, f, g)
    settings = chunk.settings
    return rule_for(settings)(chunk.a, chunk.b, chunk.reg, f, g, settings, needs, make_kernel)
