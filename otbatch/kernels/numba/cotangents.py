"""The cotangents of a vector-Jacobian product, as both backward kernels read them."""

from typing import NamedTuple

import numpy as np

from ...algorithm.derivatives import LOSSES
from ..base import Vjp
from .blocks import PRODUCT, padded
from .inputs import Inputs, row
from .internals.annotations import DoublePointer, Doubles, Doubles2D, Reals3D
from .jit import DTYPES, routine
from .launch import as_array
from .pairs import gather
from .scratch import points_in
from .simd import Pointer
from .work import Points, StridedMatrix, Work


class Cotangents(NamedTuple):
    """Those that the output does not have are stand-ins."""

    weights: Doubles
    """Of a loss. For the other outputs it is a single 1."""
    f: Doubles2D
    g: Doubles2D
    matrix: Reals3D
    left: Reals3D
    """With ``right``, for a cotangent ``left @ right'`` of the plan."""
    right: Reals3D


_NO_VECTORS, _ONE = np.zeros((1, 0)), np.ones(1)
_NO_MATRICES = {dtype: np.zeros((1, 1, 0), dtype) for dtype in DTYPES}


def loss_cotangents(weights: np.ndarray, dtype: np.dtype) -> Cotangents:
    none = _NO_MATRICES[dtype]
    flat = np.ascontiguousarray(weights, np.float64).reshape(-1)
    return Cotangents(flat, _NO_VECTORS, _NO_VECTORS, none, none, none)


def matrix_cotangents(matrix: np.ndarray) -> Cotangents:
    none = _NO_MATRICES[matrix.dtype]
    return Cotangents(_ONE, _NO_VECTORS, _NO_VECTORS, matrix, none, none)


def cotangents_of(vjp: Vjp, dtype: np.dtype) -> Cotangents:
    first, last, none = vjp.cotangents[0], vjp.cotangents[-1], _NO_MATRICES[dtype]
    if vjp.output in LOSSES:
        return loss_cotangents(as_array(first, np.float64), dtype)
    if vjp.output == "potentials":
        f, g = as_array(first, np.float64), as_array(last, np.float64)
        return Cotangents(_ONE, f, g, none, none, none)
    if vjp.values is None:
        return matrix_cotangents(as_array(first, dtype))
    factors = (first, vjp.values) if vjp.output == "apply" else (vjp.values, first)
    left, right = (as_array(factor, dtype) for factor in factors)
    return Cotangents(_ONE, _NO_VECTORS, _NO_VECTORS, none, left, right)


@routine
def cotangent_matrix(cotangents: Cotangents, sample: int) -> StridedMatrix:
    return StridedMatrix(row(cotangents.matrix, sample), cotangents.matrix.shape[2], 1)


@routine
def load_cotangent_factors(work: Work, cotangents: Cotangents, sample: int) -> Points:
    """``left`` and ``right``, in ``work.spare``."""
    left, right, channels = (
        row(cotangents.left, sample),
        row(cotangents.right, sample),
        cotangents.left.shape[2],
    )
    factors = points_in(work.spare, PRODUCT, left, right, channels, padded(work.n), work.width)
    if channels:
        gather(work, factors)
    return factors


@routine
def _has_cotangent_on_empty_bin(cotangent: DoublePointer, weights: Pointer, size: int) -> bool:
    found = False
    for k in range(size):
        found |= weights[k] == 0 and cotangent[k] != 0
    return found


@routine
def has_cotangent_on_empty_bin(cotangents: Cotangents, inputs: Inputs, sample: int) -> bool:
    """Of ``f`` or of ``g``."""
    f, g = row(cotangents.f, sample), row(cotangents.g, sample)
    on_rows = _has_cotangent_on_empty_bin(f, row(inputs.a, sample), inputs.a.shape[1])
    return on_rows or _has_cotangent_on_empty_bin(g, row(inputs.b, sample), inputs.b.shape[1])
