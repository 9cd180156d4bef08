"""*Sharp* clouds: float32 points whose squared distances round too coarsely for their ``reg``.

Features with 64 or more coordinates are all about equally far apart. If that squared distance is
above ``2**17 reg``, the float32 kernel would decline every sample. So the direct route solves them
on a float64 matrix. It is smaller than the points, so it is kept for the backward pass, where
nearly all of the plan has underflowed to 0.
"""

import numpy as np
import torch

from ...core.precision import FLOAT32_DISTANCES
from ...core.problem import Settings

_MANY_AXES = 64  # from which all distances are alike, so that one pair shows their size
_LARGEST_NORM = 2.0**27  # squared, over reg: a float64 product then moves C / reg by 1e-6


def is_sharp(settings: Settings, x: np.ndarray, y: np.ndarray | None) -> bool:
    """Whether every sample is of this kind, and has only finite points that a product resolves."""
    if y is None or y.shape[2] < _MANY_AXES:
        return False
    if settings.kind != "sqeuclidean" or settings.dtype != torch.float32:
        return False
    rows, columns, reg = torch.from_numpy(x), torch.from_numpy(y), settings.known_reg
    if not (rows[:, 0] - columns[:, 0]).square().sum(-1).min() > FLOAT32_DISTANCES * reg:
        return False
    return all(points.norm(dim=-1).max() ** 2 < _LARGEST_NORM * reg for points in (rows, columns))


class WideDistances:
    """The squared distances between points (B or 1, n, d) and (B or 1, m, d), in float64."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self._x = torch.from_numpy(x).double()
        self._y = self._x if y is x else torch.from_numpy(y).double()
        norms_x, norms_y = (points.norm(dim=-1) ** 2 for points in (self._x, self._y))
        products = self._x @ self._y.mT
        self.matrix = (norms_x[..., None] + norms_y[:, None]).sub_(products, alpha=2).numpy()

    def pullback(self, gradient: np.ndarray, side: int) -> np.ndarray:
        """From a gradient in the matrix to that in ``x`` (side 0) or in ``y``, of their shape."""
        weights = -2 * torch.from_numpy(gradient)
        own, others, weights = (
            (self._y, self._x, weights.mT) if side else (self._x, self._y, weights)
        )
        sums = torch.bmm(weights.to_sparse(), others.expand(len(weights), -1, -1))
        sums.addcmul_(weights.sum(-1, keepdim=True), own, value=-1)
        return sums.sum_to_size(own.shape).numpy()
