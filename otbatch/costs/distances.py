"""Squared distances from differences, in blocks of rows. They stay accurate for near points.

``torch.cdist`` holds all the differences at once on Apple's GPUs, and takes a thread block for each
pair on CUDA.
"""

import math

import torch
from torch import Tensor

from ..core.memory import working_set

_CPU_BLOCK = 2**18  # differences. They are summed while they are still in the cache.
_MANY_COORDINATES = 32  # from which a point is long enough for a vectorised inner loop


def squared_distances(x: Tensor, y: Tensor, is_lean: bool = False) -> Tensor:
    """(..., n, m), from points (..., n, d) and (..., m, d). It has no gradient.

    Args:
        is_lean: Whether the blocks have a GPU's size on every device.
    """
    rows = laid_out(x.detach()).unsqueeze(-2)
    columns = laid_out(y.detach()).unsqueeze(-3)
    rows, columns = torch.broadcast_tensors(rows, columns)
    *batch, n, m, d = rows.shape
    block_size = working_set(x, is_lean)
    if x.is_cpu and not is_lean:
        block_size = min(block_size, _CPU_BLOCK)
    height = max(1, block_size // max(1, math.prod(batch) * m * d))
    first = _block(rows, columns, slice(height))
    if height >= n:
        return first.contiguous()
    # Blocks that were kept for a concatenation would fragment the heap between their differences.
    squares = first.new_empty(*batch, n, m)
    squares[..., :height, :] = first
    for start in range(height, n, height):
        own = slice(start, start + height)
        squares[..., own, :] = _block(rows, columns, own)
    return squares


def laid_out(points: Tensor) -> Tensor:
    """The same points. If they have few coordinates, each coordinate is contiguous."""
    if points.shape[-1] < _MANY_COORDINATES:
        return points.mT.contiguous().mT
    return points.contiguous()


def _block(rows: Tensor, columns: Tensor, own: slice) -> Tensor:
    """``mse_loss`` subtracts and squares in one launch."""
    pairs = rows[..., own, :, :], columns[..., own, :, :]
    return torch.nn.functional.mse_loss(*pairs, reduction="none").sum(-1)
