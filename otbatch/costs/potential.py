"""The potential ``u_i = sum_j w_j k(z_i, z_j)`` of a radial kernel, in linear memory.

The kernel is symmetric, so one pass visits the tiles on and above the diagonal, in the dtype of the
points. Distances come from a matrix product, and where that cancels, from differences.
"""

import itertools
import math

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import LIMITS
from .base import TILE_COPIES
from .distances import laid_out

KERNELS = ("energy", "gaussian", "laplacian")

# A pair is near if its squared distance is below this share of a point's squared norm. A matrix
# product cancels too many of its digits, so it is computed from the difference.
_NEAR = {torch.float64: 1e-5, torch.float32: 1e-2}

# Within this squared norm a kernel is so flat that ``k - 1`` is summed, though ``expm1`` is slow.
_FLAT = 1e-2

_SAMPLES_PER_TILE = 16  # Smaller tiles leave out more of the symmetric matrix.

Block = tuple[slice, slice, slice]
"""Some points of some samples, as an index into (B, d, n)."""


def potential(kernel: str, points: Tensor, weights: Tensor, wanted: range) -> tuple[Tensor, Tensor]:
    """``u`` (B, 1, n) and its gradient (B, d, n), from the tiles on and above the diagonal.

    Args:
        points: (B, d, n), finite and in units of the blur.
        weights: (B, 1, n), of any sign.
        wanted: The points at which the gradient is right.
    """
    count, _, size = points.shape
    entries = _tile_entries(points)
    side = min(size, max(1, math.isqrt(entries // min(count, _SAMPLES_PER_TILE))))
    sums = _Sums(kernel, points, weights, wanted)
    for samples in _slices(count, entries // side**2):
        blocks = [(samples, slice(None), own) for own in _slices(size, side)]
        for rows, columns in itertools.combinations_with_replacement(blocks, 2):
            sums.add_tile(rows, columns)
    return sums.values, sums.gradient()


class _Sums:
    """The potential, and the sums behind its gradient ``sum_j factor_ij w_j (z_j - z_i)``."""

    def __init__(self, kernel: str, points: Tensor, weights: Tensor, wanted: range) -> None:
        self._kernel, self._points, self._weights, self._wanted = kernel, points, weights, wanted
        self._norms = points.square().sum(1, keepdim=True)
        self._is_live = weights != 0
        least_extent = (self._norms * self._is_live).amax(-1).min()
        self._is_flat = kernel != "energy" and bool(least_extent < _FLAT)
        self.values = weights.sum(-1, keepdim=True).expand_as(weights) * self._is_flat
        # A last coordinate of 1 sums the factor of z_i.
        with_ones = torch.nn.functional.pad(points.mT, (0, 1), value=1)
        self._sources = laid_out(with_ones).mT.mul_(weights)
        self._moments = torch.zeros_like(self._sources)

    def gradient(self) -> Tensor:
        return self._moments[:, :-1].addcmul_(self._moments[:, -1:], self._points, value=-1)

    def add_tile(self, rows: Block, columns: Block) -> None:
        """Add what each of the two blocks gives the other."""
        points, norms = self._points, self._norms
        squares = norms[rows].mT + norms[columns]
        squares.baddbmm_(points[rows].mT, points[columns], alpha=-2)
        is_near = squares <= _NEAR[points.dtype] * norms[columns]
        is_near &= self._is_live[rows].mT | self._is_live[columns]
        if rows == columns:
            squares.diagonal(0, 1, 2).zero_()
            is_near.diagonal(0, 1, 2).zero_()
        values, factors = _profile(self._kernel, squares, self._is_flat)
        if rows == columns:
            factors.diagonal(0, 1, 2).zero_()

        near = is_near.nonzero()
        for part in _slices(len(near), max(1, _tile_entries(points) // points.shape[1])):
            pairs = near[part].unbind(1)
            values[pairs], factors[pairs] = self._add_near_pairs(rows, columns, *pairs), 0

        self._add_products(rows, columns, values, factors)
        if rows != columns:
            self._add_products(columns, rows, values.mT, factors.mT)

    def _add_near_pairs(
        self, rows: Block, columns: Block, samples: Tensor, i: Tensor, j: Tensor
    ) -> Tensor:
        """Add their terms of the gradient, from their differences. Return their kernel's values."""
        differences = self._points[rows][samples, :, i] - self._points[columns][samples, :, j]
        values, factors = _profile(self._kernel, differences.square().sum(-1), self._is_flat)
        terms = differences.mul_(factors[:, None])
        at_j = terms * self._weights[rows][samples, :, i]
        self._moments[columns].mT[..., :-1].index_put_((samples, j), at_j, accumulate=True)
        if rows != columns:
            at_i = terms * -self._weights[columns][samples, :, j]
            self._moments[rows].mT[..., :-1].index_put_((samples, i), at_i, accumulate=True)
        return values

    def _add_products(self, source: Block, target: Block, values: Tensor, factors: Tensor) -> None:
        self.values[target] += self._weights[source] @ values
        if target[-1].start < self._wanted.stop and self._wanted.start < target[-1].stop:
            self._moments[target] += self._sources[source] @ factors


def _tile_entries(points: Tensor) -> int:
    return max(1, working_set(points) // TILE_COPIES)


def _slices(size: int, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, size, length)]


def _profile(kernel: str, squares: Tensor, is_flat: bool) -> tuple[Tensor, Tensor]:
    """``k(r)``, less 1 if ``is_flat``, and ``-k'(r) / r``, which is finite. Overwrites ``r^2``."""
    depth = LIMITS[squares.dtype].depth
    if kernel == "gaussian":
        exponents = squares.clamp_(0, 2 * depth).mul_(-0.5)
        exponentials = exponents.exp()
        return exponents.expm1_() if is_flat else exponentials.clone(), exponentials
    inverses = squares.clamp_min_(torch.finfo(squares.dtype).tiny).rsqrt()
    exponents = squares.mul_(inverses).neg_()
    if kernel == "energy":
        return exponents, inverses
    exponentials = exponents.clamp_min_(-depth).exp()
    return exponents.expm1_() if is_flat else exponentials, inverses.mul_(exponentials)
