"""The seeds of a vector-Jacobian product, as both backward kernels read them."""

from typing import NamedTuple

import numpy as np

from ...algorithm.derivatives import LOSSES
from ..base import Output
from .blocks import PRODUCT, padded
from .inputs import Inputs, row
from .internals.annotations import DoublePointer, Doubles, Doubles2D, Reals3D
from .jit import routine
from .launch import as_array
from .pairs import gather
from .scratch import Matrix, Points, Work, points_in
from .simd import Pointer


class Seeds(NamedTuple):
    """Those that the field does not have are stand-ins."""

    weights: Doubles
    """Of a loss. For the other fields it is a single 1."""
    f: Doubles2D
    g: Doubles2D
    matrix: Reals3D
    left: Reals3D
    """With ``right``, for a seed ``left @ right'`` of the plan."""
    right: Reals3D


def seeds_of(output: Output, dtype: np.dtype) -> Seeds:
    vector, matrix = np.zeros((1, 0)), np.zeros((1, 1, 0), dtype)
    seeds = Seeds(np.ones(1), vector, vector, matrix, matrix, matrix)
    first, last = output.seeds[0], output.seeds[-1]
    if output.field in LOSSES:
        return seeds._replace(weights=as_array(first, np.float64))
    if output.field == "potentials":
        return seeds._replace(f=as_array(first, np.float64), g=as_array(last, np.float64))
    if output.values is None:
        return seeds._replace(matrix=as_array(first, dtype))
    left, right = (first, output.values) if output.field == "apply" else (output.values, first)
    return seeds._replace(left=as_array(left, dtype), right=as_array(right, dtype))


@routine
def seed_matrix(seeds: Seeds, sample: int) -> Matrix:
    return Matrix(row(seeds.matrix, sample), seeds.matrix.shape[2], 1)


@routine
def load_seed_factors(work: Work, seeds: Seeds, sample: int) -> Points:
    """``left`` and ``right``, in ``work.spare``."""
    left, right, channels = row(seeds.left, sample), row(seeds.right, sample), seeds.left.shape[2]
    factors = points_in(work.spare, PRODUCT, left, right, channels, padded(work.n), work.width)
    if channels:
        gather(work, factors)
    return factors


@routine
def _has_seed_on_empty_bin(seed: DoublePointer, weights: Pointer, size: int) -> bool:
    found = False
    for k in range(size):
        found |= weights[k] == 0 and seed[k] != 0
    return found


@routine
def has_seed_on_empty_bin(seeds: Seeds, inputs: Inputs, sample: int) -> bool:
    """Of ``f`` or of ``g``."""
    f, g = row(seeds.f, sample), row(seeds.g, sample)
    on_rows = _has_seed_on_empty_bin(f, row(inputs.a, sample), inputs.a.shape[1])
    return on_rows or _has_seed_on_empty_bin(g, row(inputs.b, sample), inputs.b.shape[1])
