"""The forms of a matrix: one for each sample, or one that all share."""

import math
from functools import cache, cached_property

import torch
from torch import Tensor

from ..core.precision import LIMITS
from ..core.problem import Settings
from .base import Cost, CostGradients, Kernel, LogSumExp, Survey, Wanted
from .factored import Gibbs, Multiply, SharedKernel
from .float32 import KERNEL_LIFT, Float32Factored, Float32Stored, fits_float32, is_too_flat, lifted
from .products import SplitMatrix, unrounded
from .stored import Absorbed, StoredKernel, scaled_weights

# Products can be subnormal once range(C) / reg is above this. A lifted kernel and a lifted vector
# each span about that ratio in their logarithms. Their product has 149 to spare: the two lifts,
# 22 and 40, and the 87 from 1 down to float32's smallest normal number.
_SUBNORMAL_SPREAD = 75.0
_GOLDEN_STEP = 2_654_435_769  # 2^32 over the golden ratio, whose multiples spread most evenly


class Dense(Cost):
    """Any matrices (..., n, m). A subclass may compute them, in ``matrix``."""

    is_stored = True
    _defined: Tensor | None = None  # the matrix with +inf for NaN and -inf, once it is needed

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def matrix(self) -> Tensor:
        return self._matrix

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return gradient, None

    @cached_property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest entry of each matrix."""
        matrix = self.matrix().detach()
        return matrix.amin((-2, -1)), matrix.amax((-2, -1))

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        matrix = self.matrix().detach()
        if may_read and torch.cat([live_a.flatten(), live_b.flatten()]).all():
            least, greatest = self.extremes
            spread = greatest - least
            if float(spread.sum()) < math.inf:
                self._defined = matrix
                return Survey.all_finite(spread, least)
        reachable = matrix.where(live_b[..., None, :], math.inf)
        rows, columns = reachable.amin(-1), matrix.where(live_a[..., None], math.inf).amin(-2)
        highs = reachable.nan_to_num(-math.inf, -math.inf, -math.inf).amax(-1)
        least = rows.where(live_a, math.inf).amin(-1)
        spread = highs.where(live_a, -math.inf).amax(-1) - least
        return Survey(rows, columns, spread.nan_to_num(0.0, neginf=0.0), least)

    def least_between(self, a: Tensor, b: Tensor) -> Tensor:
        is_live = a[..., :, None].logical_and(b[..., None, :])
        return self.matrix().where(is_live, math.inf).amin((-2, -1))

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        if self._defined is None:
            self._defined = self.matrix().nan_to_num(math.inf, math.inf, math.inf)
        return Absorbed(self._defined, reg, for_balanced_iterations)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return StoredKernel(self, f, g, reg)

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        low, high = self.extremes
        if is_too_flat(high - low, reg, settings):
            return self
        rounded = Rounded(self) if fits_float32(high.maximum(-low), reg, settings) else None
        return Float32Stored(self, a, b, settings, rounded)

    def footprint(self) -> int:
        return 2 * math.prod(self.matrix().shape[-2:])


class Rounded(Dense):
    """A form's finite matrices, in float32."""

    def __init__(self, wide: Dense) -> None:
        super().__init__(wide.matrix().float())
        self._defined, self._wide = self._matrix, wide

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self._wide.pullback(gradient.double(), wanted)


class SharedDense(Dense):
    """One matrix and one ``reg`` for the whole batch, so that a half-iteration is one product."""

    anneals = is_stored = False

    def __init__(self, matrix: Tensor, reg: Tensor, least: Tensor, greatest: Tensor) -> None:
        super().__init__(matrix)
        self._least, self._spread = least, greatest - least
        self._scaled = (self._matrix[0] - least) / reg

    @cached_property
    def _gibbs(self) -> Tensor:
        return (-self._scaled).exp_()

    @cached_property
    def _lifted(self) -> Tensor:
        return lifted(self._scaled, KERNEL_LIFT)

    @staticmethod
    def if_exact(matrix: Tensor, reg: Tensor) -> "SharedDense | None":
        """If the matrix (1, n, m) has a range within ``Limits.span``, and ``reg`` is uniform."""
        bounds = torch.stack([*matrix.aminmax(), *reg.aminmax()])
        low, high, least_reg, largest_reg = bounds.tolist()
        is_exact = least_reg == largest_reg and high - low < LIMITS[reg.dtype].span * least_reg
        return SharedDense(matrix.to(reg.dtype), reg[0], bounds[0], bounds[1]) if is_exact else None

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        return Survey.all_finite(self._spread, self._least)

    def least_between(self, a: Tensor, b: Tensor) -> Tensor:
        return self._least

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return Gibbs(_product_with(self._gibbs), self._least / reg[..., None])

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        def multiplier(reg: Tensor, order: int) -> Multiply:
            matrix = self._lifted * self._scaled.float() if order else self._lifted
            is_deep = matrix.is_cpu and self._spread > _SUBNORMAL_SPREAD * reg[0]
            return _scattered_product_with(matrix) if is_deep else _product_with(matrix)

        if is_too_flat(self._spread, reg, settings):
            return self
        return Float32Factored(self, a, b, multiplier, self._least)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return SharedKernel(self._scaled, self._gibbs, f - self._least, g, reg)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        weights = scaled_weights(g, b, reg)
        return (weights @ (self._gibbs * self._matrix[0]).T) / (weights @ self._gibbs.T)

    def footprint(self) -> int:
        return 0


def _product_with(matrix: Tensor) -> Multiply:
    factor = cache(lambda transpose: unrounded(matrix if transpose else matrix.T))
    return lambda values, transpose: values @ factor(transpose)


def _scattered_order(size: int) -> Tensor:
    """A permutation in which any few neighbours come from all over the range."""
    return torch.arange(size, device="cpu").mul(_GOLDEN_STEP).remainder(2**32).argsort()


def _scattered_product_with(matrix: Tensor) -> Multiply:
    """The same product, with the terms of each sum in a scattered order.

    A sum that starts on a run of far bins stays subnormal until it reaches a near one, and Intel's
    CPUs are then twenty times slower. This takes one more copy of the matrix for each direction.
    """

    @cache
    def scattered(transpose: bool) -> tuple[Tensor, Tensor | SplitMatrix]:
        factor = matrix if transpose else matrix.T
        order = _scattered_order(len(factor))
        return order, unrounded(factor[order])

    def multiply(values: Tensor, transpose: bool) -> Tensor:
        order, factor = scattered(transpose)
        return values.gather(-1, order.expand_as(values)) @ factor

    return multiply
