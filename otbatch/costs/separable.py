"""The form of a ``Grid``: its kernel is applied one axis at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import LIMITS, divide
from ..core.problem import Settings
from .axes import POWERS, GridAxis, diameter
from .base import SAMPLED_ROWS, Cost, CostGradients, Kernel, LogSumExp, Scales, Survey, Term, Wanted
from .factored import Gibbs, MomentKernel, Multiply, scalings, traded_exponents
from .float32 import KERNEL_LIFT, Float32Factored, is_too_flat, lifted
from .grid_picking import best_on_grid, draw_on_grid
from .products import unrounded
from .stored import scaled_exp_, scaled_weights

WIDEST_BLOCK = 256  # cells; a long line would otherwise form its whole cost
# Multiply-adds for each cell in a product. With fewer, an iteration's time goes to its vectors.
_LEAST_FLOAT32_WORK = 128


Marked = tuple[int, ...]
"""Axes. Each entry of the kernel is multiplied by their parts of ``C``, once for each mention."""


def _centred(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2


class Separable(Cost):
    """The cost of a ``Grid``.

    Args:
        least_reg: A lower bound on every ``reg`` to come. 0 is always right, but slow.
        like: A tensor with the working dtype, on the right device.
    """

    def __init__(self, axes: Sequence[GridAxis], least_reg: float, like: Tensor) -> None:
        self.axes, self._like = axes, like
        self.shape = tuple(axis.size for axis in axes)
        self._widest = LIMITS[like.dtype].span * least_reg  # the largest cost in one product
        self.is_narrow = diameter(axes) <= self._widest and max(self.shape) <= WIDEST_BLOCK
        """Whether one small product along each axis applies the kernel exactly. In float64 that
        takes a largest cost of at most ``552 reg``, and at most 256 cells a side."""
        self.anneals = not self.is_narrow

    def _coordinates(self, axis: GridAxis) -> Tensor:
        return _centred(axis.size, self._like) * axis.spacing

    def points(self) -> Tensor:
        """The coordinates of the cells, (d, n)."""
        coordinates = [self._coordinates(axis) for axis in self.axes]
        return torch.stack(torch.meshgrid(*coordinates, indexing="ij")).flatten(1)

    def rows(self, indices: slice | Tensor) -> Tensor:
        """These rows of the cost."""
        each = zip(self.axes, self.points(), strict=True)
        first, *rest = (axis.costs(own[indices][..., None] - own) for axis, own in each)
        return sum(rest, first)

    def matrix(self) -> Tensor:
        return self.rows(slice(None))

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return None, None  # no tensor defines a grid

    def scales(self, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        return Scales.sampled(self, live_a, live_b, reg, self.rows)

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        return Survey.all_finite(self._like.new_full((), diameter(self.axes)))

    def _block_width(self, axis: GridAxis) -> int:
        reach = self._widest ** (1 / POWERS[axis.metric]) / axis.spacing
        widest = 1 + int(min(reach, axis.size, WIDEST_BLOCK - 1))
        return math.ceil(axis.size / math.ceil(axis.size / widest))

    def multiplier(self, reg: Tensor, marked: Marked = ()) -> "_Multiplier":
        """The product with ``exp(-C / reg)``. Exact if the grid ``is_narrow``."""
        costs = [axis.cost_rows(self._like) for axis in self.axes]
        factors = [(-own / reg[:, None, None]).exp() for own in costs]
        for index in marked:
            factors[index] = factors[index] * costs[index]
        return _Multiplier(factors)

    def blocked(self, reg: Tensor) -> "_Blocked":
        """The counterpart of ``multiplier`` in the log domain, for any grid."""
        return _Blocked([_BlockedAxis(axis, self._block_width(axis), reg) for axis in self.axes])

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
        lift = KERNEL_LIFT / len(self.axes)
        costs = [axis.cost_rows(self._like) / reg[:, None, None] for axis in self.axes]
        factors = [lifted(own, lift) for own in costs]
        if order == 0:
            return _Multiplier(factors)
        marked = [
            _Multiplier([*factors[:axis], factors[axis] * own.float(), *factors[axis + 1 :]])
            for axis, own in enumerate(costs)
        ]
        return lambda *arguments: functools.reduce(Tensor.add_, (own(*arguments) for own in marked))

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        marks = [(index,) for index in range(len(self.axes))]
        if self.is_narrow:
            weights = scaled_weights(g, b, reg)
            parts = torch.stack([self.multiplier(reg, marked)(weights, False) for marked in marks])
            return parts.sum(0) / self.multiplier(reg)(weights, False)
        h, blocked = g / reg[:, None] + b.log(), self.blocked(reg)
        parts = torch.stack([blocked.means(h, torch.ones_like(h), marked)[1] for marked in marks])
        return parts.sum(0).clamp_min_(0)

    def best_columns(self, h: Tensor, reg: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores, columns = best_on_grid(self.axes, h, reg, k)
        return scores - self.blocked(reg)(h)[..., None], columns

    def draw_columns(self, h: Tensor, reg: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
        return draw_on_grid(self.axes, self.blocked(reg).partial_sums(h), reg, rows, uniforms)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        logs = traded_exponents(f, g, reg)
        if not self.is_narrow:
            return _BlockedKernel(self, logs, reg)
        sides = scalings(*logs)
        multiplier = functools.cache(functools.partial(self.multiplier, reg))

        def apply(values: Tensor, transpose: bool, marked: Marked) -> Tensor:
            own, other = reversed(sides) if transpose else sides
            return own * multiplier(marked)(other * values, transpose)

        return _Moments(len(self.axes), logs, reg, apply)

    def footprint(self) -> int:
        widths = [self._block_width(axis) for axis in self.axes]
        partners = list(map(_partner_count, self.axes, widths))
        images = max(4 * max(partners), SAMPLED_ROWS * self.anneals)  # two sums, in and out
        factors = (
            width**2 * (1 if _shares_one_factor(axis) else count)
            for axis, width, count in zip(self.axes, widths, partners, strict=True)
        )
        return images * math.prod(self.shape) + max(factors)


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


def _partner_count(axis: GridAxis, width: int) -> int:
    """How many blocks of sources each block of targets meets."""
    if axis.is_periodic:
        return 2 * math.ceil(axis.farthest() / width) + 1
    return math.ceil(axis.size / width)


def _shares_one_factor(axis: GridAxis) -> bool:
    return axis.metric == "sqeuclidean" and not axis.is_periodic


class _BlockedAxis:
    """The log-sum-exp along lines that are too long for one exact product.

    A line is cut into blocks that are short enough. For cells at offsets s and t from the centres
    of two blocks a distance D apart, the cost is ``c(D + s - t) = c(D) + c'(D) (s - t) + rest``.
    The rest is ``c(s - t)``, or 0 for the cityblock cost between two different blocks. It makes a
    small matrix, the *factor*, and the other terms stay in the log domain. Blocks of one cell give
    the textbook log-sum-exp.

    The k-th *partner* of a block is k blocks further on, going round the end of the line. A
    periodic line is unrolled instead, and its partners begin half a turn back. The factors then
    leave out what is more than half a turn away.
    """

    def __init__(self, axis: GridAxis, width: int, reg: Tensor) -> None:
        self.size = axis.size
        blocks, partners = math.ceil(axis.size / width), _partner_count(axis, width)
        first = -(partners // 2) if axis.is_periodic else 0
        cells = torch.arange(
            first * width, (first + partners + blocks - 1) * width, device=reg.device
        )
        self._sources = cells % (axis.size if axis.is_periodic else blocks * width)

        # The dimensions from here on are (partner, line, block, cell), or (partner, t, s).
        starts = (cells if axis.is_periodic else self._sources)[::width].unfold(0, blocks, 1)
        cells_apart = (starts[-first] - starts).to(reg.dtype)[:, None, :, None]
        offsets = _centred(width, reg)
        cells_within = (offsets - offsets[:, None])[None]
        apart, separations = cells_apart * axis.spacing, cells_within * axis.spacing
        between, rest = axis.line_costs(apart), axis.line_costs(separations)
        slopes = 2 * apart
        if axis.metric == "cityblock":
            slopes, rest = apart.sign(), rest * (apart[:, :, 0] == 0)
        self._terms = (between, 1.0), (slopes, separations), (1.0, rest)

        self._factor = (-rest / reg[:, None, None, None]).exp()
        if axis.is_periodic:  # the opposite cell is met twice, and counts half each time
            distances = (cells_apart[:, :, 0] + cells_within).abs()
            self._factor = self._factor * ((axis.size + 1) / 2 - distances).clamp_(0, 1)
        reg = reg[:, None, None, None, None]
        self._before = slopes * (offsets * axis.spacing) / reg
        self._after = -between / reg - self._before
        self._most_lines = max(1, working_set(reg) // self._before.numel())

    def _by_partner(self, lines: Tensor, absent: float) -> Tensor:
        """From (B, lines, size) to (B, partner, line, block, cell)."""
        blocks, width = self._before.shape[-2:]
        lines = torch.nn.functional.pad(lines, (0, blocks * width - self.size), value=absent)
        sources = lines[..., self._sources].unfold(-1, blocks * width, width)
        return sources.transpose(1, 2).unflatten(-1, (blocks, width))

    def _tilted(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The exponential of each partner's part of the exponent, over its peak, and that peak."""
        sources = self._by_partner(h, -math.inf)
        return scaled_exp_(torch.add(sources, self._before, out=h.new_empty(sources.shape)))

    def _within_blocks(self, tilted: Tensor, order: int) -> Tensor:
        """The product with the factors, times this power of the cost."""
        rows = tilted.view(len(tilted), self._factor.shape[1], -1, tilted.shape[-1])
        if not order:
            return (rows @ self._factor).view_as(tilted)
        sums = torch.zeros_like(tilted)
        for terms in itertools.product(self._terms, repeat=order):
            of_blocks, of_cells = map(math.prod, zip(*terms, strict=True))
            sums += of_blocks * (rows @ (self._factor * of_cells)).view_as(tilted)
        return sums

    def _across_blocks(self, sums: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        """The partners' sums over the largest, in the last dimension, and the log-sum-exp."""
        parts, top = scaled_exp_(sums.log_().add_(peak).add_(self._after).movedim(1, -1))
        return parts, parts.sum(-1).log_().add_(top[..., 0]).flatten(-2)[..., : self.size]

    def __call__(self, h: Tensor) -> Tensor:
        """Map (B, lines, size) to the same."""
        if h.shape[1] > self._most_lines:
            return torch.cat([self(own) for own in h.split(self._most_lines, 1)], 1)
        tilted, peak = self._tilted(h)
        return self._across_blocks(self._within_blocks(tilted, 0), peak)[1]

    def means(self, h: Tensor, values: Tensor, order: int) -> tuple[Tensor, Tensor]:
        """The log-sum-exp, and the mean over its terms of ``values`` times a power of the cost."""
        if h.shape[1] > self._most_lines:
            pieces = zip(
                h.split(self._most_lines, 1), values.split(self._most_lines, 1), strict=True
            )
            results = [self.means(lines, own, order) for lines, own in pieces]
            return torch.cat([own[0] for own in results], 1), torch.cat(
                [own[1] for own in results], 1
            )
        tilted, peak = self._tilted(h)
        sums = self._within_blocks(tilted, 0)
        weighted = self._within_blocks(tilted.mul_(self._by_partner(values, 0.0)), order)
        means = divide(weighted, sums).movedim(1, -1)
        parts, logs = self._across_blocks(sums, peak)
        return logs, (means.mul_(parts).sum(-1) / parts.sum(-1)).flatten(-2)[..., : self.size]


class _Blocked(LogSumExp):
    def __init__(self, axes: list[_BlockedAxis]) -> None:
        self._axes = axes
        self._cells = math.prod(axis.size for axis in axes)

    def _lines(self, images: Tensor, axis: _BlockedAxis) -> Tensor:
        """Move the first axis of the grid to the end."""
        return images.reshape(len(images), -1, axis.size, self._cells // axis.size).mT.flatten(1, 2)

    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        shape = h.shape
        for axis in self._axes:
            h = axis(self._lines(h, axis))
        return h.reshape(shape)

    def partial_sums(self, h: Tensor) -> list[Tensor]:
        """The lines that each axis is given, on the way to the log-sum-exp."""
        sums = [self._lines(h, self._axes[0])]
        for axis, following in itertools.pairwise(self._axes):
            sums.append(self._lines(axis(sums[-1]), following))
        return sums

    def means(self, h: Tensor, values: Tensor, marked: Marked) -> tuple[Tensor, Tensor]:
        """The log-sum-exp, and the mean over its terms of ``values`` times the marked costs."""
        shape = h.shape
        for index, axis in enumerate(self._axes):
            h, values = self._lines(h, axis), self._lines(values, axis)
            h, values = axis.means(h, values, marked.count(index))
        return h.reshape(shape), values.reshape(shape)


class _Moments(MomentKernel):
    """A grid's kernel, from ``apply``: the product with ``K`` times the marked parts of ``C``."""

    def __init__(
        self,
        axes: int,
        logs: tuple[Tensor, Tensor],
        reg: Tensor,
        apply: Callable[[Tensor, bool, Marked], Tensor],
    ) -> None:
        super().__init__(*logs)
        self._axes, self._reg, self._apply = axes, reg[:, None, None], apply

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        return None, None

    def moment(self, values: Tensor, order: int, transpose: bool) -> Tensor:
        terms = itertools.product(range(self._axes), repeat=order)
        first, *rest = (self._apply(values, transpose, marked) for marked in terms)
        total = sum(rest, first)
        for _ in range(order):
            total = total / self._reg
        return total


class _BlockedKernel(Kernel):
    """The kernel of a grid that is not narrow.

    The moments of a product with a power of ``log K`` are far larger than their sum. So they all
    take their exponents from the same sizes of the values, and round alike.
    """

    def __init__(self, cost: Separable, logs: tuple[Tensor, Tensor], reg: Tensor) -> None:
        self._axes, self._logs, self._reg = len(cost.axes), logs, reg
        self._blocked = cost.blocked(reg)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        return None, None

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        own, other = reversed(self._logs) if transpose else self._logs
        h = values.abs().log_() + other

        def apply(factors: Tensor, transpose: bool, marked: Marked) -> Tensor:
            logs, means = self._blocked.means(h, factors.expand_as(h), marked)
            return logs.add_(own).clamp_max_(LIMITS[h.dtype].depth).exp_().mul_(means)

        moments = _Moments(self._axes, self._logs, self._reg, apply)
        return moments.product(values.sign(), power, transpose)
