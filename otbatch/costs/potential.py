"""The potential ``u_i = sum_j w_j k(z_i, z_j)`` of a radial kernel, in linear memory."""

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


def potential(kernel: str, points: Tensor, weights: Tensor, wanted: range) -> tuple[Tensor, Tensor]:
    """``u`` (B, 1, n) and its gradient (B, d, n), from the tiles on and above the diagonal.

    Args:
        points: (B, d, n), finite and in units of the blur.
        weights: (B, 1, n), of any sign.
        wanted: The points at which the gradient is right.
    """
    count, dimension, size = points.shape
    entries = max(1, working_set(points) // TILE_COPIES)
    side = min(size, max(1, math.isqrt(entries // min(count, _SAMPLES_PER_TILE))))
    norms, is_live = points.square().sum(1, keepdim=True), weights != 0
    is_flat = kernel != "energy" and bool((norms * is_live).amax(-1).min() < _FLAT)
    values = weights.sum(-1, keepdim=True).expand_as(weights) * is_flat
    # The gradient is sum_j slope_ij w_j (z_j - z_i). A last coordinate of 1 sums the factor of z_i.
    sources = laid_out(torch.nn.functional.pad(points.mT, (0, 1), value=1)).mT.mul_(weights)
    sums = torch.zeros_like(sources)

    tiles = itertools.combinations_with_replacement(_slices(size, side), 2)
    for samples, (rows, columns) in itertools.product(_slices(count, entries // side**2), tiles):
        own, others = (samples, slice(None), rows), (samples, slice(None), columns)
        squares = (norms[own].mT + norms[others]).baddbmm_(points[own].mT, points[others], alpha=-2)
        is_near = squares <= _NEAR[points.dtype] * norms[others]
        is_near &= is_live[own].mT | is_live[others]
        if rows == columns:
            for tile in (squares, is_near):
                tile.diagonal(0, 1, 2).zero_()
        heights, slopes = _profile(kernel, squares, is_flat)
        if rows == columns:
            slopes.diagonal(0, 1, 2).zero_()

        near = is_near.nonzero()
        for pairs in _slices(len(near), max(1, entries // dimension)):
            sample, i, j = near[pairs].unbind(1)
            differences = points[own][sample, :, i] - points[others][sample, :, j]
            height, slope = _profile(kernel, differences.square().sum(-1), is_flat)
            heights[sample, i, j], slopes[sample, i, j] = height, 0
            terms = differences.mul_(slope[:, None])
            at_j = terms * weights[own][sample, :, i]
            sums[others].mT[..., :-1].index_put_((sample, j), at_j, accumulate=True)
            if rows != columns:
                at_i = terms * -weights[others][sample, :, j]
                sums[own].mT[..., :-1].index_put_((sample, i), at_i, accumulate=True)

        directions = (own, others, heights, slopes), (others, own, heights.mT, slopes.mT)
        for source, target, heights, slopes in directions[: 1 if rows == columns else 2]:
            values[target] += weights[source] @ heights
            if target[-1].start < wanted.stop and wanted.start < target[-1].stop:
                sums[target] += sources[source] @ slopes
    return values, sums[:, :-1].addcmul_(sums[:, -1:], points, value=-1)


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
