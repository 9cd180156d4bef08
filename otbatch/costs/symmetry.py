"""Whether a matrix is symmetric, as a divergence needs it to be."""

import math

import torch
from torch import Tensor

from ..core.precision import zero_nonfinite
from ..core.ranks import Ranks

# A row is asymmetric if its differences from its column, beyond rounding, add up to this share of
# its mean entry. Distances from a float32 matrix product stay far below it.
_ASYMMETRY = 1e-3
_PROBES = 8  # vectors that test for it across ranks: some of them meets any one pair in full


def _rounding(matrix: Tensor) -> float:
    return 4 * torch.finfo(matrix.dtype).eps if matrix.is_floating_point() else 0


def is_asymmetric(matrix: Tensor, live: Tensor, working_dtype: torch.dtype) -> Tensor:
    """Whether a square matrix differs from its transpose among the ``live`` points (..., n)."""
    rounding = _rounding(matrix)
    matrix = matrix.detach().to(working_dtype)
    size = zero_nonfinite(matrix).abs()
    huge = math.sqrt(torch.finfo(matrix.dtype).max)
    excess = ((matrix - matrix.mT).abs() - rounding * size).nan_to_num(0.0, huge).clamp_min(0)
    weights = live.to(matrix.dtype)
    excess, size = (torch.einsum("...ij,...j->...i", t, weights) for t in (excess, size))
    return (live & (excess * weights.sum(-1, keepdim=True) > _ASYMMETRY * size)).any(-1)


def is_asymmetric_across(
    ranks: Ranks, own_rows: Tensor, live: Tensor, working_dtype: torch.dtype
) -> Tensor:
    """``is_asymmetric`` for rows divided among ranks, which exchange only a few products."""
    rounding, own_rows = _rounding(own_rows), own_rows.detach().to(working_dtype)
    weights = live.to(working_dtype)[..., None, :]
    places = torch.arange(1, live.shape[-1] + 1, dtype=working_dtype, device=live.device)
    turns = torch.arange(_PROBES, dtype=working_dtype, device=live.device)[:, None]
    probes = weights * (turns * places**2).cos()  # any irregular vectors will do

    def differences(part: Tensor) -> Tensor:
        return ranks.sum(ranks.placed(probes @ part.mT) - ranks.own(probes) @ part).abs()

    finite = zero_nonfinite(own_rows)
    size = ranks.gather(weights @ finite.abs().mT)
    allowed = size * (rounding + _ASYMMETRY / weights.sum(-1, keepdim=True))
    differs = differences(finite) > allowed
    differs |= differences(own_rows.isposinf().to(working_dtype)) > _ASYMMETRY
    return (live & differs.any(-2)).any(-1)
