"""Kernels that hold one matrix per sample. They are exact for any cost at any ``reg``."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.precision import LIMITS, zero_nonfinite
from .base import Cost, CostGradients, Kernel, Product, Term, Wanted
from .products import SplitMatrix, unrounded


def exp_as(exponent: Tensor, dtype: torch.dtype) -> Tensor:
    """The exponential, rounded to ``dtype`` only afterwards."""
    return torch.exp(exponent, out=exponent.new_empty(0, dtype=dtype))


def row_peaks(exponent: Tensor) -> Tensor:
    """The largest entry of each row, or a finite stand-in for -inf."""
    return exponent.amax(-1, keepdim=True).clamp_min_(torch.finfo(exponent.dtype).min / 4)


def scaled_exp_(exponent: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite ``exponent`` with ``exp(exponent - peak)``; return that and each row's peak."""
    peak = row_peaks(exponent)
    return exponent.sub_(peak).clamp_min_(-LIMITS[exponent.dtype].depth).exp_(), peak


def scaled_weights(g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
    """``b exp(g / reg)``, over its sum. It is NaN for a sample without mass."""
    return b.log().addcdiv_(g, reg[..., None]).softmax(-1)


def log_kernel(slack: Tensor, reg: Tensor, depth: float) -> Tensor:
    """``slack / reg`` clamped to +-depth, and ``-depth`` where ``slack = f + g - C`` is not finite.

    Clamping before the division keeps infinities out of the gradient in ``reg``.
    """
    reg = reg[..., None, None]
    bound = depth * reg.detach()
    return slack.nan_to_num(-math.inf, -math.inf, -math.inf).clamp(-bound, bound) / reg


def exponents(potential: Tensor, reg: Tensor) -> Tensor:
    """``potential / reg`` as (..., 1, n), with -inf where it is not finite or is all rounding."""
    ratio = potential / reg[..., None]
    return ratio.where(ratio.abs() < 1 / torch.finfo(ratio.dtype).eps, -math.inf)[..., None, :]


def thresholded_exp(exponent: Tensor) -> Tensor:
    """The exponential of what was clamped at ``-depth``: zero where the clamp took effect."""
    return torch.threshold(exponent.exp(), math.exp(1 - LIMITS[exponent.dtype].depth), 0.0)


class StoredKernel(Kernel):
    """The kernel as a matrix, built in place."""

    def __init__(self, cost: Cost, f: Tensor, g: Tensor, reg: Tensor) -> None:
        self.cost, self._depth = cost, LIMITS[f.dtype].depth
        self._solution = f, g, reg
        self.matrix = self._exponentiate()

    @functools.cached_property
    def _exponents(self) -> tuple[Tensor, Tensor]:
        f, g, reg = self._solution
        return exponents(f, reg).mT, exponents(g, reg)

    def _exponent(self) -> Tensor:
        """``log K``."""
        (rows, columns), (_, _, reg) = self._exponents, self._solution
        exponent = torch.addcdiv(columns, self.cost.matrix(), reg[..., None, None], value=-1)
        exponent.add_(rows).nan_to_num_(-math.inf, -math.inf, -math.inf)
        return exponent.clamp_(-self._depth, self._depth)

    def _exponentiate(self) -> Tensor:
        """In base 2, which torch does three times as fast on some CPUs."""
        powers = self._exponent().mul_(1 / math.log(2)).exp2_()
        return torch.threshold_(powers, math.exp(1 - self._depth), 0.0)

    @functools.cached_property
    def log(self) -> Tensor:
        return self._exponent()

    @functools.cached_property
    def _entropies(self) -> Tensor:
        return self.matrix * self.log

    def keep_only_matrix(self) -> None:
        """Free all that products of power 0 do not need."""
        del self.cost

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        matrix = self._entropies if power else self.matrix
        for _ in range(1, power):
            matrix = matrix * self.log
        return values @ unrounded(matrix if transpose else matrix.mT)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        vars(self).pop("_entropies", None)  # its memory serves the gradient
        (power, left, right), *rest = terms
        if not rest and not power and left.shape[-2] == 1:  # a rescaled plan
            return self.cost.pullback(self.matrix.mul_(left.mT).mul_(right), wanted)
        first, *others = (
            (left.mT @ unrounded(right)).mul_(self.log) if power else left.mT @ unrounded(right)
            for power, left, right in terms
        )
        gradient = functools.reduce(Tensor.add_, others, first).mul_(self.matrix)
        return self.cost.pullback(gradient, wanted)


class DifferentiableKernel(StoredKernel):
    """A stored kernel that is differentiable to any order and under every transform."""

    def _exponent(self) -> Tensor:
        f, g, reg = self._solution
        slack = f[..., :, None] + g[..., None, :] - self.cost.matrix()
        return log_kernel(slack, reg, self._depth)

    def _exponentiate(self) -> Tensor:
        return thresholded_exp(self.log)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        first, *rest = (
            (left.mT @ right) * self.log if power else left.mT @ right
            for power, left, right in terms
        )
        return self.cost.pullback(self.matrix * sum(rest, first), wanted)


class Absorbed(Product):
    """The first ``h`` is absorbed into a matrix, and later calls are matrix-vector products.

    To *absorb* it is to build it into the matrix's exponents, so that only scalings near 1 remain.

    Args:
        matrix: The cost, with +inf in place of anything undefined.
        shared: Whether the columns may use the rows' matrix. That needs every column to receive
            a mass that does not underflow, as it does in a balanced problem.
    """

    def __init__(
        self, matrix: Tensor, reg: Tensor, shared: bool, exponent_dtype: torch.dtype | None = None
    ) -> None:
        self.dtype = exponent_dtype or matrix.dtype
        self.reach = LIMITS[self.dtype].reach
        self._cost, self._shared = matrix, shared
        self._scale = (-1 / reg[..., None, None]).to(self.dtype)
        self._factors: dict[bool, tuple[Tensor, Tensor | SplitMatrix, Tensor]] = {}

    def scalings(self, h: Tensor, transpose: bool = False) -> tuple[Tensor, Tensor]:
        if transpose not in self._factors:
            self._absorb(h, transpose)
        before, _, after = self._factors[transpose]
        return exp_as(h.add_(before), self.dtype), after

    def multiply(self, values: Tensor, transpose: bool = False) -> Tensor:
        return (values.unsqueeze(-2) @ self._factors[transpose][1]).squeeze(-2)

    def _absorb(self, h: Tensor, transpose: bool) -> None:
        cost = self._cost.mT if transpose else self._cost
        if self._scale.dtype == h.dtype:
            matrix, after = self._exponentials(h, cost)
        else:  # the costs are small, and the anchor must be too
            level = row_peaks(h)
            anchor = (h - level).to(self._scale.dtype)
            matrix, peaks = self._exponentials(anchor, cost)
            h, after = level + anchor, level + peaks
        before = -zero_nonfinite(h)
        self._factors[transpose] = before, unrounded(matrix.mT), after
        if self._shared:
            self._factors[not transpose] = after, unrounded(matrix), before

    def _exponentials(self, anchor: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        """``exp(anchor - cost / reg - peak)``, and each row's peak."""
        exponent = torch.addcmul(anchor[..., None, :], cost, self._scale)
        peak = row_peaks(exponent)
        matrix = exponent.sub_(peak).to(self.dtype).clamp_min_(-LIMITS[self.dtype].depth)
        return matrix.mul_(1 / math.log(2)).exp2_(), peak[..., 0]  # as in `StoredKernel`
