"""How many balanced iterations can share a kernel.

A kernel is exact only near the potentials that it was built from. They are never read to find out
how far they have moved. Once the row sums are exact, an iteration moves the columns' potentials
apart by no more than ``-log`` of the least share of ``a`` times that of ``b``.
"""

import math

import torch
from torch import Tensor

from ...core.precision import LIMITS
from ...core.problem import Settings
from ...core.ranks import ranks_of

# The least float32. A weight below this share of the heaviest one is raised to it.
_LIGHTEST_SHARE = 2.0**-149


def longest_stage(a: Tensor, b: Tensor, settings: Settings) -> tuple[int, Tensor, Tensor]:
    """The number of iterations, and the weights for which it holds.

    Float32 weights that may not be read are raised to ``_LIGHTEST_SHARE``, so that the bound is
    known. Weights in the working dtype have no such floor: float64 ones, or any on a device without
    float64. If those may not be read, the number is 0, which means that every half-iteration needs
    a kernel of its own.
    """
    ranks = ranks_of(settings)
    drift = math.log(ranks.all_rows(a.shape[-1]) * b.shape[-1])
    drift += 1  # a margin, which also keeps it positive for a single pair
    if settings.weights == "any" and settings.may_read():
        logs = (weights.where(weights > 0, 1).log() for weights in (a, b))
        extremes = torch.stack([end for own in logs for end in (own.max(), -own.min())])
        drift += float(ranks.maximum(extremes).clamp_min(0).sum())
    elif settings.weights == "any" and settings.dtype == settings.working_dtype:
        return 0, a, b
    elif settings.weights == "any":
        drift -= 2 * math.log(_LIGHTEST_SHARE)
        a, b = _raised(a), _raised(b)
    iterations = int(LIMITS[settings.working_dtype].span / drift)
    return iterations if iterations > 1 else 0, a, b


def _raised(weights: Tensor) -> Tensor:
    lightest = weights.amax(-1, keepdim=True) * _LIGHTEST_SHARE
    return weights.maximum(lightest).where(weights > 0, weights)
