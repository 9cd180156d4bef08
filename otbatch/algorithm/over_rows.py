"""The sums over a problem's rows that the torch engine and the derivative rule take.

Everything else works on each row alone, or on the columns' vectors. So when the rows are divided
among processes, these are the results that ``core.ranks`` combines.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.problem import Settings
from ..core.ranks import ALONE, ranks_of
from ..costs.base import Cost, Kernel, LogSumExp, Product, Scales, Survey


def dot(weights: Tensor, values: Tensor) -> Tensor:
    """Along the last dimension, which it keeps."""
    return vecdot(weights, values.to(weights.dtype)).unsqueeze(-1)


class OverRows:
    """The rows are the last dimension of ``values``, and a reduction keeps that dimension."""

    def __init__(self, settings: Settings) -> None:
        self.ranks = ranks_of(settings)

    def total(self, values: Tensor) -> Tensor:
        return self.ranks.sum(values.sum(-1, keepdim=True))

    def dot(self, weights: Tensor, values: Tensor) -> Tensor:
        return self.ranks.sum(dot(weights, values))

    def largest(self, values: Tensor) -> Tensor:
        return self.ranks.maximum(values.amax(-1, keepdim=True))

    def smallest(self, values: Tensor) -> Tensor:
        return self.ranks.minimum(values.amin(-1, keepdim=True))

    def least(self, matrix: Tensor) -> Tensor:
        """The least entry of each column: (..., n, m) to (..., 1, m)."""
        return self.ranks.minimum(matrix.amin(-2, keepdim=True))

    def matmul(self, values: Tensor, matrix: Tensor) -> Tensor:
        """(..., k, n) times (..., n, m)."""
        return self.ranks.sum(values @ matrix)

    def kernel_product(self, kernel: Kernel, values: Tensor, power: int = 0) -> Tensor:
        return self.ranks.sum(kernel.product(values, power, transpose=True))

    def multiply(self, product: Product, values: Tensor) -> Tensor:
        return self.ranks.sum(product.multiply(values, transpose=True))

    def half_iteration(self, operator: LogSumExp, values: Tensor) -> Tensor:
        """Each column's log-sum-exp."""
        logs = operator(values, transpose=True)
        return self.ranks.logsumexp(logs, self.ranks.maximum(logs))[0]

    def survey(self, cost: Cost, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        own = cost.survey(live_a, live_b, may_read)
        if self.ranks is ALONE:
            return own
        has_rows = live_a.any(-1)
        low = (own.least + torch.zeros_like(own.spread)).nan_to_num(math.inf, math.inf, math.inf)
        high = (low + own.spread).where(has_rows & (low < math.inf), -math.inf)
        low = self.ranks.minimum(low.where(has_rows, math.inf))
        spread = (self.ranks.maximum(high) - low).nan_to_num(0.0, neginf=0.0)
        return Survey(own.rows, self.ranks.minimum(own.columns.expand(live_b.shape)), spread, low)

    def scales(self, cost: Cost, live_a: Tensor, live_b: Tensor, reg: Tensor) -> Scales:
        own = cost.scales(live_a, live_b, reg)
        if self.ranks is ALONE:
            return own
        own_origin = (own.origin + torch.zeros_like(reg)[:, None]).nan_to_num(math.inf, math.inf)
        origin = self.ranks.minimum(own_origin)
        shift = own_origin - origin
        columns = self.ranks.minimum((own.columns + shift).nan_to_num(math.inf, math.inf))
        return Scales(own.rows + shift, columns, own.costs.add_(shift[..., None]), origin)
