"""Forms that hold another form's kernel in float32, and multiply by it in float32.

Potentials stay in float64. ``routing.route`` decides whether a call may use these forms. If any
sample has ``range(C) < 0.03 reg``, its whole chunk stays in float64. Otherwise they are within
``tol`` in these ranges.

``Float32Stored``, a matrix per sample:

- Its exponents are formed in float32 if ``max |C| / reg < tol / 2.4e-7``, which is 420 by default.
  Otherwise each is formed in float64, and then rounded.
- It is rebuilt once the iterate is ``(61 + log(the lightest share of b)) / 2`` times ``reg`` away
  from the one that it has absorbed.

``Float32Factored``, one matrix for a shared cost, or one per axis of a grid whose sides add up to
128 or more:

- No sum may be below ``e^-96`` times its vector's total, or ``e^-85`` times on a 2-D grid.

As it goes, the loop checks that last range and that rounding leaves the loss accurate, in
``Iteration.float32_suffices``. A sample that fails is solved again in float64, as is one with a bin
below 1e-10 of the mass on both sides.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.precision import LEAST_FLOAT32_SPREAD, LIMITS, divide, positive, zero_nonfinite
from ..core.problem import Settings
from ..core.ranks import ranks_of
from .base import (
    Cost,
    CostGradients,
    HalfIteration,
    Kernel,
    LogSumExp,
    Scales,
    Survey,
    Term,
    Wanted,
)
from .factored import Gibbs, MomentKernel, Multiply, traded_exponents
from .stored import Absorbed, StoredKernel, exponents, row_peaks

_BIT = math.log(2)
_DEPTH = LIMITS[torch.float32].depth
_MARGIN = 13.0  # the logarithm of a sum over all that its kernel has lost, which is then 2e-6
_ROUNDINGS = 2  # of the size of the largest cost, in a float32 exponent
_SIZES = 1e-20, 1e20  # of the largest cost. Within these, it and 1 / reg stay far from overflow.

# A kernel that samples share has no potentials in it, so it needs all of float32's range, which is
# e^-87 to e^88. These are natural logarithms. The two lifts leave e^26 for the sum of the terms.
KERNEL_LIFT = 22.0  # of its largest entry
_VECTOR_LIFT = 40.0  # of a vector's largest entry
_LEAST_ENTRY = -87.0


def fits_float32(sizes: Tensor, reg: Tensor, settings: Settings) -> bool:
    """Whether costs up to ``sizes`` (B,) have float32 exponents that are right within ``tol``."""
    largest_ratio = settings.trial_tol() / (_ROUNDINGS * torch.finfo(torch.float32).eps)
    least, greatest = _SIZES
    fits = (sizes.clamp_min(least) <= (largest_ratio * reg).clamp_max_(greatest)).all()
    return bool(ranks_of(settings).all(fits))


def is_too_flat(spreads: Tensor, reg: Tensor, settings: Settings) -> bool:
    """Whether the costs of any sample vary by too little for a float32 kernel to show it."""
    return bool(ranks_of(settings).all(spreads < LEAST_FLOAT32_SPREAD * reg).any())


def lifted(scaled: Tensor, lift: float) -> Tensor:
    """``exp(lift - scaled)``, rounded to float32. What would underflow is 0."""
    kernel = (lift - scaled).clamp_min_(_LEAST_ENTRY - 1).div_(_BIT).exp2_().float()
    return torch.threshold_(kernel, math.exp(_LEAST_ENTRY), 0.0)


class Float32Form(Cost):
    """The form ``wide``, with its products in float32.

    Its ``kernel`` serves only the derivative of a balanced loss, whose vectors are the weights
    ``a`` and ``b`` (B, size) times numbers of order 1.
    """

    product_dtype = torch.float32

    def __init__(self, wide: Cost, a: Tensor, b: Tensor) -> None:
        self.wide, self._a, self._b = wide, a, b
        self.anneals, self.is_stored = wide.anneals, wide.is_stored

    def widened(self) -> Cost:
        return self.wide

    def matrix(self) -> Tensor:
        return self.wide.matrix()

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        return self.wide.survey(live_a, live_b, may_read)

    def scales(self, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        return self.wide.scales(live_a, live_b, reg)

    def footprint(self) -> int:
        return self.wide.footprint()

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self.wide.pullback(gradient, wanted)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        return self.wide.mean_costs(g, b, reg)


class Float32Stored(Float32Form):
    """A matrix for each sample. The potentials are absorbed into it, so any cost is in range.

    Args:
        rounded: The same form in float32, if its costs are finite and ``fits_float32``. Otherwise
            each exponent is formed in float64, and rounded once its large terms have cancelled.
    """

    def __init__(
        self, wide: Cost, a: Tensor, b: Tensor, settings: Settings, rounded: Cost | None
    ) -> None:
        super().__init__(wide, a, b)
        self._longest_sum = max(ranks_of(settings).all_rows(a.shape[1]), b.shape[1])
        self._source, self._is_rounded = rounded or wide, rounded is not None

    def footprint(self) -> int:
        """Each matrix in float32 counts half."""
        narrowed = 2 if self._is_rounded else 1
        return self.wide.footprint() - narrowed * self._a.shape[1] * self._b.shape[1] // 2

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self._source.pullback(gradient if self._is_rounded else gradient.double(), wanted)

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        product = self._source.logsumexp(reg, for_balanced_iterations)
        assert isinstance(product, Absorbed)
        product.dtype, product.reach = torch.float32, self._reach
        return product

    @functools.cached_property
    def _reach(self) -> Tensor:
        """Within it, the entries that were clamped add a negligible share to the lightest bin."""
        shares = self._b / self._b.sum(-1, keepdim=True)
        least = shares.where(shares > 0, 1).amin(-1, keepdim=True)
        least.clamp_(math.exp(-LIMITS[torch.float32].lightest), 1 / self._longest_sum)
        return least.log_().add_(_DEPTH - _MARGIN).div_(2)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        if not self._is_rounded:
            return self.wide.mean_costs(g, b, reg)
        matrix, unit = self._source.matrix(), _BIT * reg[:, None]
        columns = g / unit + b.log2()
        bits = _exponents(columns.sub_(row_peaks(columns))[:, None], matrix, unit[..., None])
        terms = _powers_of_two(bits.sub_(row_peaks(bits)).clamp_min_(-_DEPTH / _BIT))
        shares = terms.div_(positive(terms.sum(-1, keepdim=True)))
        return shares.mul_(matrix).sum(-1).to(g.dtype).clamp_min_(self.wide.least_cost)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        mass = positive(zero_nonfinite(self._a.sum(-1)))[:, None, None]
        if self._is_rounded:
            rows, columns = traded_exponents(f, g, reg)
        else:  # one bin's potential may be huge, and a trade would then round the others
            rows, columns = exponents(f, reg), exponents(g, reg)
        rows, unit = rows.add_(mass.log()).div_(_BIT), _BIT * reg[:, None, None]
        bits = _exponents(columns.div_(_BIT), self._source.matrix(), unit)
        bits = bits.add_(rows.mT.to(bits.dtype)).float()
        return _Float32StoredKernel(self, bits.nan_to_num_(-math.inf, -math.inf, -math.inf), mass)


def _exponents(columns: Tensor, matrix: Tensor, unit: Tensor) -> Tensor:
    """``columns - matrix / unit``, in the dtype of the matrix."""
    return torch.addcdiv(columns.to(matrix.dtype), matrix, unit.to(matrix.dtype), value=-1)


def _powers_of_two(bits: Tensor) -> Tensor:
    """``2**bits``, with 0 where the bits were clamped from below."""
    return torch.threshold_(bits.exp2(), math.exp(1 - _DEPTH), 0.0)


class _Float32StoredKernel(StoredKernel):
    """``matrix`` is K times the mass (B, 1, 1), which brings each row's mean to 1.

    Args:
        bits: Its logarithm in base 2.
    """

    def __init__(self, cost: Cost, bits: Tensor, mass: Tensor) -> None:
        self.cost, self._mass = cost, mass
        self._bits = bits.clamp_(-_DEPTH / _BIT, _DEPTH / _BIT)
        self.matrix = _powers_of_two(self._bits)

    @functools.cached_property
    def log(self) -> Tensor:
        return self._bits.mul_(_BIT).sub_(self._mass.log().float())

    def keep_only_matrix(self) -> None:
        del self.cost, self._bits

    def _over_mass(self, values: Tensor) -> Tensor:
        return torch.div(values, self._mass, out=self.matrix.new_empty(0))

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        return super().product(self._over_mass(values), power, transpose)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        own = [Term(power, left.float(), self._over_mass(right)) for power, left, right in terms]
        return super().pullback(own, wanted)


class Float32Factored(Float32Form):
    """One kernel for all the samples. Those whose potentials are far apart are out of its range.

    Args:
        multiplier: ``(reg, order)`` to the product with ``lifted(C / reg) * (C / reg)**order``.
        least: What has been taken off the cost C, which is then not negative.
        factors: How many kernels, which share the lift, make up that product.
    """

    def __init__(
        self,
        wide: Cost,
        a: Tensor,
        b: Tensor,
        multiplier: Callable[[Tensor, int], Multiply],
        least: Tensor | float = 0.0,
        factors: int = 1,
    ) -> None:
        super().__init__(wide, a, b)
        self.multiplier, self.least = multiplier, least
        self._span = KERNEL_LIFT / factors - _LEAST_ENTRY - _MARGIN

    def resolves(self, halves: Sequence[HalfIteration], reg: Tensor) -> Tensor:
        depths = (half.h.logsumexp(-1) - half.results.amin(-1) for half in halves)
        return functools.reduce(torch.maximum, depths) <= self._span + self.least / reg

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        offset = self.least / reg[:, None] + KERNEL_LIFT
        product = Gibbs(self.multiplier(reg, 0), offset, _VECTOR_LIFT)
        product.dtype = torch.float32
        return product

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        b = self._b * divide(self._a.sum(-1, keepdim=True), self._b.sum(-1, keepdim=True))
        return _FactoredKernel(self, f, g, reg, self._a, b)


class _FactoredKernel(MomentKernel):
    """Second moments would cancel too many digits, and are left to the wide kernel."""

    def __init__(
        self, form: Float32Factored, f: Tensor, g: Tensor, reg: Tensor, a: Tensor, b: Tensor
    ) -> None:
        rows, columns = traded_exponents(f - form.least, g, reg)
        super().__init__(rows, columns)
        self._wide = functools.cache(lambda: form.wide.kernel(f, g, reg))
        self._multiplier = functools.cache(lambda order: form.multiplier(reg, order))

        def factors(own: Tensor, weights: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
            """The factors on one side's values before the product, and on its result."""
            peak = zero_nonfinite((own + weights[:, None].log()).amax(-1, keepdim=True))
            before, after = own - peak.sub_(_VECTOR_LIFT), other + (peak - KERNEL_LIFT)
            depth = LIMITS[own.dtype].depth
            return before.clamp_max_(depth).exp_(), after.clamp_max_(depth).exp_()

        self._from_rows, self._from_columns = factors(rows, a, columns), factors(columns, b, rows)

    def product(
        self, values: Tensor, power: int = 0, transpose: bool = False, order: int = 0
    ) -> Tensor:
        if power > 1:
            return self._wide().product(values, power, transpose)
        return super().product(values, power, transpose, order)

    def moment(self, values: Tensor, order: int, transpose: bool) -> Tensor:
        before, after = self._from_rows if transpose else self._from_columns
        scaled = torch.mul(values, before, out=values.new_empty(0, dtype=torch.float32))
        return after * self._multiplier(order)(scaled, transpose)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        return self._wide().pullback(terms, wanted)
