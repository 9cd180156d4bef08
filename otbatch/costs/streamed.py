"""Clouds whose cost is too large to store: every pass recomputes it, a tile at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .base import (
    SAMPLED_ROWS,
    Cost,
    CostGradients,
    Kernel,
    LogSumExp,
    Scales,
    Survey,
    Term,
    Wanted,
    row_tiles,
)
from .cloud import Cloud
from .stored import scaled_exp_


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

    def matrix_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, tile.matrix()) for rows, tile in _tiles(self.cloud))

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return _StreamedLogSumExp(self.cloud, reg)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return StreamedKernel(self.cloud, f, g, reg)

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


class StreamedKernel(Kernel):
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
