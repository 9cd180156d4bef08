"""Kernels that never hold a matrix per sample: ``exp(-C / reg)`` between two scalings."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.precision import LIMITS, zero_nonfinite
from .base import CostGradients, Kernel, Product, Term, Wanted
from .stored import exp_as, exponents, row_peaks

Multiply = Callable[[Tensor, bool], Tensor]
"""``(values, transpose)``: the product with ``exp(-C / reg)`` along the last dimension."""


def traded_exponents(f: Tensor, g: Tensor, reg: Tensor) -> tuple[Tensor, Tensor]:
    """``f / reg`` and ``g / reg``, less the opposite constants that would only cancel."""
    rows, columns = exponents(f, reg), exponents(g, reg)
    peak = zero_nonfinite(columns.amax(-1, keepdim=True))
    return rows + peak, columns - peak


def scalings(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The exponentials of the ``traded_exponents``, of which neither overflows."""
    return rows.clamp_max(LIMITS[rows.dtype].depth).exp(), columns.exp()


class Gibbs(Product):
    """One product for the whole batch, with ``exp(offset - C / reg)``.

    In the working dtype it is exact while ``0 <= C / reg - offset <= Limits.span``.

    Args:
        offset: (B, 1), in the working dtype.
        lift: The logarithm of the largest scaling.
    """

    def __init__(self, multiply: Multiply, offset: Tensor, lift: float = 0.0) -> None:
        self._multiply, self._offset, self._lift = multiply, offset, lift
        self.dtype = offset.dtype

    def scalings(self, h: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
        peak = row_peaks(h).sub_(self._lift)
        values = exp_as(h.sub_(peak).clamp_min(-LIMITS[h.dtype].depth), self.dtype)
        return values, peak.sub_(self._offset)

    def multiply(self, values: Tensor, transpose: bool = False) -> Tensor:
        return self._multiply(values, transpose)


class MomentKernel(Kernel):
    """A kernel known through its products with ``K * (C / reg)**order``.

    The powers of ``log K = f / reg + g / reg - C / reg`` expand into those.

    Args:
        rows, columns: The ``traded_exponents``.
    """

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        self._rows, self._columns = zero_nonfinite(rows), zero_nonfinite(columns)

    @abstractmethod
    def moment(self, values: Tensor, order: int, transpose: bool) -> Tensor:
        """Apply ``K * (C / reg)**order``."""

    def product(
        self, values: Tensor, power: int = 0, transpose: bool = False, order: int = 0
    ) -> Tensor:
        if power == 0:
            return self.moment(values, order, transpose)
        own, other = (self._columns, self._rows) if transpose else (self._rows, self._columns)
        return (
            own * self.product(values, power - 1, transpose, order)
            + self.product(other * values, power - 1, transpose, order)
            - self.product(values, power - 1, transpose, order + 1)
        )


class SharedKernel(MomentKernel):
    """The kernel of a dense cost that the batch shares, in the range where ``Gibbs`` is exact.

    Args:
        scaled: ``C / reg``, of shape (n, m).
        gibbs: ``exp(-C / reg)``.
    """

    def __init__(self, scaled: Tensor, gibbs: Tensor, f: Tensor, g: Tensor, reg: Tensor) -> None:
        rows, columns = traded_exponents(f, g, reg)
        super().__init__(rows, columns)
        self._scaled, self._gibbs = scaled, gibbs
        self._u, self._v = scalings(rows, columns)

    def _matrix(self, order: int) -> Tensor:
        return self._gibbs * self._scaled**order if order else self._gibbs

    def moment(self, values: Tensor, order: int, transpose: bool) -> Tensor:
        if transpose:
            return self._v * ((self._u * values) @ self._matrix(order))
        return self._u * ((self._v * values) @ self._matrix(order).T)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        """The gradient, summed over the batch."""
        return torch.stack([self._outer(*term) for term in terms]).sum(0, keepdim=True), None

    def _outer(self, power: int, left: Tensor, right: Tensor, order: int = 0) -> Tensor:
        if power == 0:
            outer = (self._u * left).flatten(0, -2).T @ (self._v * right).flatten(0, -2)
            return self._matrix(order) * outer
        return (
            self._outer(power - 1, self._rows * left, right, order)
            + self._outer(power - 1, left, self._columns * right, order)
            - self._outer(power - 1, left, right, order + 1)
        )
