"""Clouds whose cost is too large to store: every pass recomputes it, a tile at a time."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.precision import LIMITS, divide, zero_nonfinite
from .base import (
    SAMPLED_ROWS,
    Cost,
    CostGradients,
    Kernel,
    LogSumExp,
    Reduce,
    Scales,
    Survey,
    Term,
    Wanted,
    row_tiles,
)
from .cloud import Cloud
from .stored import exponents, scaled_exp_


class Streamed(Cost):
    """Large clouds (B, n, d) and (B, m, d), in plain torch operations."""

    def __init__(self, cloud: Cloud) -> None:
        self.cloud = cloud

    def matrix(self) -> Tensor:
        return self.cloud.matrix()

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self.cloud.pullback(gradient, wanted)

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        return self.cloud.survey(live_a, live_b, may_read)

    def scales(self, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        def rows_of(indices: Tensor) -> Tensor:
            points = self.cloud.x.take_along_dim(indices[..., None], -2)
            return replace(self.cloud, x=points, _matrix=None).matrix()

        return Scales.sampled(self, live_a, live_b, reg, rows_of)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        return torch.cat([tile.mean_costs(g, b, reg) for _, tile in _tiles(self.cloud)], -1)

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return _StreamedLogSumExp(self.cloud, reg)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return _StreamedKernel(self.cloud, f, g, reg)

    def footprint(self) -> int:
        points = self.cloud.x[0].numel() + self.cloud.y[0].numel()
        return 4 * points + SAMPLED_ROWS * self.cloud.y.shape[1]


def _tiles(cloud: Cloud) -> Iterator[tuple[slice, Cloud]]:
    for rows in row_tiles(cloud.x.shape[1], cloud.y[..., 0]):
        yield rows, cloud.tile(rows)


class _StreamedLogSumExp(LogSumExp):
    def __init__(self, cloud: Cloud, reg: Tensor) -> None:
        self._cloud, self._scale = cloud, -1 / reg[:, None, None]

    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        cloud = self._cloud.transposed() if transpose else self._cloud
        result = h.new_empty(cloud.x.shape[:2])
        for rows, tile in _tiles(cloud):
            values, peak = scaled_exp_(tile.matrix().mul_(self._scale).add_(h[:, None]))
            result[:, rows] = values.sum(-1).log_() + peak[..., 0]
        return result


class _StreamedKernel(Kernel):
    def __init__(self, cloud: Cloud, f: Tensor, g: Tensor, reg: Tensor) -> None:
        self._cloud, self._f, self._g, self._reg = cloud, f, g, reg

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        cloud = self._cloud.transposed() if transpose else self._cloud
        f, g = (self._g, self._f) if transpose else (self._f, self._g)
        result = values.new_empty(*values.shape[:2], f.shape[1])
        for rows, tile in _tiles(cloud):
            result[..., rows] = tile.kernel(f[:, rows], g, self._reg).product(values, power)
        return result

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        in_x, in_y = torch.empty_like(self._cloud.x), torch.zeros_like(self._cloud.y)
        for rows, tile in _tiles(self._cloud):
            kernel = tile.kernel(self._f[:, rows], self._g, self._reg)
            own = [term._replace(left=term.left[..., rows]) for term in terms]
            part_x, part_y = kernel.pullback(own, wanted)
            if part_x is not None:
                in_x[:, rows] = part_x
            if part_y is not None:
                in_y += part_y
        return in_x if wanted[0] else None, in_y if wanted[1] else None


class Reducing(Streamed):
    """Clouds all of whose passes are ``sums``, which run in a tuned engine's kernel."""

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return _ReducingLogSumExp(self, reg)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return ReducingKernel(self, f, g, reg)

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        h = (g / reg[:, None] + b.log())[:, None]
        _, totals = self.sums(reg, h, None, transpose=False)
        _, logs = self.sums(reg, h, None, transpose=False, power=1)
        return -reg[:, None] * divide(logs, totals)[:, 0]

    @abstractmethod
    def sums(
        self,
        reg: Tensor,
        h: Tensor,
        values: Tensor | None,
        transpose: bool,
        power: int = 0,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """``peak`` and ``sums``, where ``exp(peak) * sums`` is the sum over j of::

            exp(h_j - C_ij / reg) * values_kj * log_ij**power

        ``h`` is (B, 1, m), and the values are 1 if there are none. ``log`` is
        ``rows_i + h_j - C_ij / reg`` given ``rows`` (B, 1, n), and otherwise ``-C_ij / reg``.
        """


class Fused(Reducing):
    """Large clouds whose sums a tuned engine takes over all the pairs."""

    def __init__(self, cloud: Cloud, reduce: Reduce, dtype: torch.dtype) -> None:
        super().__init__(cloud)
        self._reduce, self._dtype = reduce, dtype
        self._points = cloud.x.to(dtype), cloud.y.to(dtype)

    def sums(
        self,
        reg: Tensor,
        h: Tensor,
        values: Tensor | None,
        transpose: bool,
        power: int = 0,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        values = torch.ones_like(h) if values is None else values
        bit = math.log(2)
        x, y = reversed(self._points) if transpose else self._points
        size = values.abs().amax(1, keepdim=True)
        weighted = (h + size.log()) / bit
        top = zero_nonfinite(weighted.amax(-1, keepdim=True)).round()
        whole = (weighted - top).round()
        values = divide(values, size) * zero_nonfinite(weighted - top - whole).exp2()
        if rows is None:
            offsets = [h.new_zeros(len(h), 1, points.shape[1]) for points in (x, y)]
        else:
            offsets = [zero_nonfinite(rows / bit + top), zero_nonfinite(h / bit - top)]
        rows, columns = (torch.cat([t.round(), t - t.round()], 1) for t in offsets)
        scale, h, values, rows, columns = (
            t.to(self._dtype) for t in (1 / (bit * reg), whole[:, 0], values, rows, columns)
        )
        peak, sums = self._reduce(x, y, self.cloud.metric, scale, h, values, rows, columns, power)
        return (peak[:, None] + top) * bit, sums.to(top.dtype) * bit**power


class _ReducingLogSumExp(LogSumExp):
    def __init__(self, cost: Reducing, reg: Tensor) -> None:
        self._cost, self._reg = cost, reg

    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        peak, sums = self._cost.sums(self._reg, h[:, None], None, transpose)
        return (peak + sums.log())[:, 0].clamp_min(torch.finfo(h.dtype).min / 4)


class ReducingKernel(_StreamedKernel):
    def __init__(self, cost: Reducing, f: Tensor, g: Tensor, reg: Tensor) -> None:
        super().__init__(cost.cloud, f, g, reg)
        self.cost, self.reg = cost, reg
        self.rows, self.columns = exponents(f, reg), exponents(g, reg)

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        own, other = (self.columns, self.rows) if transpose else (self.rows, self.columns)
        peak, sums = self.cost.sums(self.reg, other, values, transpose, power, rows=own)
        return (own + peak).clamp_max(LIMITS[own.dtype].depth).exp() * sums

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        if self._cloud.metric != "sqeuclidean":
            return super().pullback(terms, wanted)
        x, y = self._cloud.x - self._cloud.origin, self._cloud.y - self._cloud.origin
        swapped = [Term(power, right, left) for power, left, right in terms]
        return (
            self._gradient_in_points(terms, x, y, False) if wanted[0] else None,
            self._gradient_in_points(swapped, y, x, True) if wanted[1] else None,
        )

    def _gradient_in_points(
        self, terms: Sequence[Term], x: Tensor, y: Tensor, transpose: bool
    ) -> Tensor:
        """``2 sum_j W_ij (x_i - y_j)``, from the products of the gradient W with 1 and y."""
        features = torch.cat([torch.ones_like(y[..., :1]), y], -1).mT[:, None]
        total = x.new_zeros(x.shape[0], x.shape[2] + 1, x.shape[1])
        for power, left, right in terms:
            sums = self.product((right[:, :, None] * features).flatten(1, 2), power, transpose)
            total += (left[:, :, None] * sums.unflatten(1, (left.shape[1], -1))).sum(1)
        return 2 * (total[:, :1].mT * x - total[:, 1:].mT)
