"""Float32 matrix products that keep their accuracy where the user has allowed TF32.

TF32 keeps 10 of an operand's 23 mantissa bits. A number is therefore split into a high part, which
TF32 holds exactly, and a remainder. With the parts laid side by side along the summed dimension,
one product of three times the length adds up ``low * high + high * low + high * high``. A matrix is
split once, and then keeps three copies for each direction. One that meets only a single vector is
multiplied entry by entry instead, and summed.

A remainder that underflows loses less than float32's smallest normal number. The ranges of the
float32 forms already allow for that loss in every entry.
"""

import torch
from torch import Tensor

from ..core.precision import matmul_precision

_LAST_KEPT_BIT = 1 << 13  # of a float32's bits, read as an integer


def unrounded(matrix: Tensor) -> "Tensor | SplitMatrix":
    """An operand for ``@``, on either side, whose products have the full precision of its dtype."""
    is_rounded = matrix.dtype == torch.float32 and matmul_precision(matrix.device) == "tf32"
    return SplitMatrix(matrix) if is_rounded else matrix


class SplitMatrix:
    """Float32 matrices (..., n, m), which are split at their first product. It has no gradient."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        self._parts: dict[int, Tensor] = {}  # by the summed dimension

    def __matmul__(self, values: Tensor) -> Tensor:
        if self._is_used_once(values, -1):
            return (self._matrix * values.mT).sum(-1, keepdim=True)
        return self._split(-1) @ _split_values(values, -2)

    def __rmatmul__(self, values: Tensor) -> Tensor:
        if self._is_used_once(values, -2):
            return (values.mT * self._matrix).sum(-2, keepdim=True)
        return _split_values(values, -1) @ self._split(-2)

    def _is_used_once(self, values: Tensor, dim: int) -> bool:
        """Whether each matrix meets one vector, whose terms then take less room than the parts."""
        return values.shape[dim] == 1 and values.shape[:-2] in (self._matrix.shape[:-2], ())

    def _split(self, dim: int) -> Tensor:
        """High, low, high. Rounding to nearest leaves the omitted ``low * low`` without a bias."""
        if dim not in self._parts:
            bits = self._matrix.view(torch.int32) + _LAST_KEPT_BIT // 2
            self._parts[dim] = _side_by_side(self._matrix, bits, dim, place_of_low=1)
        return self._parts[dim]


def _split_values(values: Tensor, dim: int) -> Tensor:
    """Low, high, high. Truncating takes one launch less than rounding."""
    return _side_by_side(values, values.view(torch.int32), dim, place_of_low=0)


def _side_by_side(tensor: Tensor, bits: Tensor, dim: int, place_of_low: int) -> Tensor:
    """Three parts along ``dim``: the remainder of ``tensor``, and twice the truncated ``bits``."""
    sizes = list(tensor.shape)
    sizes.insert(tensor.ndim + dim, 3)
    copies = bits.unsqueeze(dim - 1).expand(sizes)
    parts = copies.bitwise_and(-_LAST_KEPT_BIT).view(torch.float32)
    low = parts.select(dim - 1, place_of_low)
    torch.sub(tensor, low, out=low)
    return parts.flatten(dim - 1, dim)
