"""The form of a ``Grid``: its kernel is applied one axis at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.precision import LIMITS
from ..core.problem import Settings
from .base import SAMPLED_ROWS, Cost, CostGradients, Kernel, LogSumExp, Scales, Survey, Term, Wanted
from .factored import Gibbs, MomentKernel, Multiply, scalings, traded_exponents
from .float32 import KERNEL_LIFT, Float32Factored, is_too_flat, lifted
from .products import unrounded
from .stored import scaled_exp_, scaled_weights

WIDEST_BLOCK = 256  # cells; a long line would otherwise form its whole cost
# Multiply-adds for each cell in a product. With fewer, an iteration's time goes to its vectors.
_LEAST_FLOAT32_WORK = 128


def diameter(shape: Sequence[int], spacing: Sequence[float]) -> float:
    return sum(((size - 1) * step) ** 2 for size, step in zip(shape, spacing, strict=True))


def is_narrow(
    shape: Sequence[int], spacing: Sequence[float], reg: float, dtype: torch.dtype = torch.float64
) -> bool:
    """Whether one product along each axis applies the kernel exactly, and is small."""
    return diameter(shape, spacing) <= LIMITS[dtype].span * reg and max(shape) <= WIDEST_BLOCK


class Separable(Cost):
    """The cost of a ``Grid``.

    Args:
        least_reg: A lower bound on every ``reg`` to come. 0 is always right, but slow.
        like: A tensor with the working dtype, on the right device.
    """

    def __init__(
        self, shape: Sequence[int], spacing: Sequence[float], least_reg: float, like: Tensor
    ) -> None:
        self.shape, self.spacing, self._like = tuple(shape), tuple(spacing), like
        self._widest = LIMITS[like.dtype].span * least_reg  # the largest cost in one product
        self.is_narrow = is_narrow(shape, spacing, least_reg, like.dtype)
        self.anneals = not self.is_narrow

    def _centred(self, size: int) -> Tensor:
        return torch.arange(size, dtype=self._like.dtype, device=self._like.device) - (size - 1) / 2

    def points(self) -> Tensor:
        """The coordinates of the cells, (d, n)."""
        axes = [self._centred(k) * step for k, step in zip(self.shape, self.spacing, strict=True)]
        return torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)

    def rows(self, indices: slice | Tensor) -> Tensor:
        """These rows of the cost."""
        first, *rest = ((axis[indices][..., None] - axis) ** 2 for axis in self.points())
        return sum(rest, first)

    def matrix(self) -> Tensor:
        return self.rows(slice(None))

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return None, None  # no tensor defines a grid

    def scales(self, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        return Scales.sampled(self, live_a, live_b, reg, self.rows)

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        return Survey.all_finite(self._like.new_full((), diameter(self.shape, self.spacing)))

    def _block_width(self, size: int, step: float) -> int:
        widest = 1 + int(min(math.sqrt(self._widest) / step, size, WIDEST_BLOCK - 1))
        return math.ceil(size / math.ceil(size / widest))

    def _separations(self, width: int, step: float) -> Tensor:
        """The signed distances among ``width`` cells of a line: (width, width)."""
        offsets = self._centred(width) * step
        return offsets - offsets[:, None]

    def multiplier(self, reg: Tensor, marked: int | None = None) -> "_Multiplier":
        """The product with ``exp(-C / reg)``. Exact if the grid ``is_narrow``.

        With a ``marked`` axis, each entry is also multiplied by that axis's part of ``C``.
        """
        factors = []
        for axis, (size, step) in enumerate(zip(self.shape, self.spacing, strict=True)):
            costs = self._separations(size, step) ** 2
            factor = (-costs / reg[:, None, None]).exp()
            factors.append(factor * costs if axis == marked else factor)
        return _Multiplier(factors)

    def blocked(self, reg: Tensor, marked: int | None = None) -> LogSumExp:
        """The counterpart of ``multiplier`` in the log domain, for any grid."""
        axes = []
        for axis, (size, step) in enumerate(zip(self.shape, self.spacing, strict=True)):
            width = self._block_width(size, step)
            centres = self._centred(math.ceil(size / width)) * width * step
            offsets, separations = self._centred(width) * step, self._separations(width, step)
            axes.append(_BlockedAxis(size, centres, offsets, separations, reg, axis == marked))
        return _Blocked(axes)

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        if self.is_narrow:
            return Gibbs(self.multiplier(reg), reg.new_zeros(1, 1))
        return self.blocked(reg)

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        if not (self.is_narrow and sum(self.shape) >= _LEAST_FLOAT32_WORK):
            return self
        if is_too_flat(self.survey(a > 0, b > 0, may_read=True).spread, reg, settings):
            return self
        return Float32Factored(self, a, b, self._lifted_multiplier, factors=len(self.shape))

    def _lifted_multiplier(self, reg: Tensor, order: int) -> Multiply:
        """The product with ``exp(KERNEL_LIFT - C / reg) * (C / reg)**order``, in float32."""
        axes, lift = zip(self.shape, self.spacing, strict=True), KERNEL_LIFT / len(self.shape)
        costs = [self._separations(size, step) ** 2 / reg[:, None, None] for size, step in axes]
        factors = [lifted(own, lift) for own in costs]
        if order == 0:
            return _Multiplier(factors)
        marked = [
            _Multiplier([*factors[:axis], factors[axis] * own.float(), *factors[axis + 1 :]])
            for axis, own in enumerate(costs)
        ]
        return lambda *arguments: functools.reduce(Tensor.add_, (own(*arguments) for own in marked))

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        axes = range(len(self.shape))
        if self.is_narrow:
            weights = scaled_weights(g, b, reg)
            parts = torch.stack([self.multiplier(reg, axis)(weights, False) for axis in axes])
            return parts.sum(0) / self.multiplier(reg)(weights, False)
        h = g / reg[:, None] + b.log()
        parts = torch.stack([self.blocked(reg, axis)(h) for axis in axes])
        return (parts - self.blocked(reg)(h)).exp().sum(0)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return _GridKernel(self, f, g, reg)

    def footprint(self) -> int:
        axes = zip(self.shape, self.spacing, strict=True)
        widths = [self._block_width(size, step) for size, step in axes]
        blocks = max(
            math.ceil(size / width) for size, width in zip(self.shape, widths, strict=True)
        )
        images = max(4 * blocks, SAMPLED_ROWS * self.anneals)  # two signs, in and out
        return images * math.prod(self.shape) + max(widths) ** 2


class _Multiplier:
    def __init__(self, factors: list[Tensor]) -> None:
        self._axes = []
        inner = math.prod(factor.shape[-1] for factor in factors)
        for factor in factors:
            size = factor.shape[-1]
            inner //= size
            self._axes.append((unrounded(factor if inner == 1 else factor[:, None]), size, inner))

    def __call__(self, values: Tensor, transpose: bool) -> Tensor:
        shape = values.shape
        for factor, size, inner in self._axes:
            if inner == 1:
                values = values.reshape(shape[0], -1, size) @ factor
            else:
                values = factor @ values.reshape(shape[0], -1, size, inner)
        return values.reshape(shape)


class _BlockedAxis:
    """The log-sum-exp along lines that are too long for one exact product.

    A line is cut into blocks that are short enough. For cells at offsets s and t from the centres
    of two blocks a distance D apart, ``(D + s - t)^2 = D^2 + 2Ds - 2Dt + (s - t)^2``. The last
    term is one small matrix for all pairs of blocks, and the others stay in the log domain.
    Blocks of one cell give the textbook log-sum-exp.

    Args:
        separations: ``s - t``, with a row for each source t.
        marked: Whether each term is also multiplied by its cost.
    """

    def __init__(
        self,
        size: int,
        centres: Tensor,
        offsets: Tensor,
        separations: Tensor,
        reg: Tensor,
        marked: bool,
    ) -> None:
        self.size, self._marked, self._separations = size, marked, separations
        self._factor = (-(separations**2) / reg[:, None, None]).exp()
        self._apart = (centres[:, None] - centres)[:, :, None]
        reg = reg[:, None, None, None, None]
        self._before = 2 * self._apart * offsets / reg  # (B, 1, target block, source block, width)
        self._after = -(self._apart**2) / reg - self._before

    def _within_blocks(self, values: Tensor) -> Tensor:
        def product(factor: Tensor) -> Tensor:
            return (values.flatten(1, -2) @ factor).view_as(values)

        sums = product(self._factor)
        if not self._marked:
            return sums
        first = product(self._factor * self._separations)
        second = product(self._factor * self._separations**2)
        return (self._apart**2 * sums + 2 * self._apart * first + second).clamp_min_(0)

    def __call__(self, h: Tensor) -> Tensor:
        """Map (B, lines, size) to the same."""
        blocks, width = self._before.shape[-2:]
        h = torch.nn.functional.pad(h, (0, blocks * width - self.size), value=-math.inf)
        values, peak = scaled_exp_(h.unflatten(-1, (1, blocks, width)) + self._before)
        sums = self._within_blocks(values)
        values, peak = scaled_exp_(sums.log_().add_(peak).add_(self._after).mT)
        return values.sum(-1).log_().add_(peak[..., 0]).flatten(-2)[..., : self.size]


class _Blocked(LogSumExp):
    def __init__(self, axes: list[_BlockedAxis]) -> None:
        self._axes = axes

    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        shape = h.shape
        for axis in self._axes:  # each turn moves the first axis of the grid to the end
            lines = h.reshape(shape[0], -1, axis.size, shape[-1] // axis.size).mT
            h = axis(lines.flatten(1, 2))
        return h.reshape(shape)


class _GridKernel(MomentKernel):
    def __init__(self, cost: Separable, f: Tensor, g: Tensor, reg: Tensor) -> None:
        logs = traded_exponents(f, g, reg)
        super().__init__(*logs)
        self._cost, self._reg = cost, reg[:, None, None]
        self._operators: dict[int | None, Any] = {}  # by the marked axis
        self._sides = scalings(*logs) if cost.is_narrow else logs

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        return None, None

    def moment(self, values: Tensor, order: int, transpose: bool) -> Tensor:
        if order == 0:
            return self._apply(values, transpose, None)
        if order == 1:
            axes = range(len(self._cost.shape))
            first, *rest = (self._apply(values, transpose, axis) for axis in axes)
            return sum(rest, first) / self._reg
        points = self._cost.points()  # |p - q|^2 = |p|^2 + |q|^2 - 2 p.q
        norms = (points**2).sum(0)
        total = norms * self.moment(values, order - 1, transpose)
        total += self.moment(norms * values, order - 1, transpose)
        for axis in points:
            total -= 2 * axis * self.moment(axis * values, order - 1, transpose)
        return total / self._reg

    def _apply(self, values: Tensor, transpose: bool, marked: int | None) -> Tensor:
        """The product with ``K``, times the ``marked`` axis's part of ``C`` if there is one."""
        if marked not in self._operators:
            make = self._cost.multiplier if self._cost.is_narrow else self._cost.blocked
            self._operators[marked] = make(self._reg[:, 0, 0], marked)
        operator = self._operators[marked]
        own, other = reversed(self._sides) if transpose else self._sides
        if self._cost.is_narrow:
            return own * operator(other * values, transpose)
        parts = torch.cat([values, -values], -2).clamp_min_(0).log_()
        sums = operator(parts.add_(other)).add_(own)
        positive, negative = sums.clamp_max_(LIMITS[sums.dtype].depth).exp_().chunk(2, -2)
        return positive - negative
