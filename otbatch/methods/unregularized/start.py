"""Rough potentials from Sinkhorn's iteration, which leave the exact solver little to do."""

import math

import torch
from torch import Tensor

from ...arguments import Options, make_problem
from ...costs.base import evenly_spaced
from ...solver import find_result

_SAMPLED_ROWS = 64
_REG = 0.03  # of the spacing of the costs
_OPTIONS = Options(n_iter=200, tol=1e-2, check="ignore")


def rough_potentials(cost: Tensor, a: Tensor, b: Tensor, is_uneven: bool) -> tuple[Tensor, Tensor]:
    """``f`` and ``g``, for costs (B or 1, n, m). They need not be finite.

    Args:
        is_uneven: Whether it is a matching whose sides may have different sizes.
    """
    n, m = cost.shape[1:]
    reg = _REG * _spacing(cost, a > 0, b > 0)
    if is_uneven:  # one more bin on the smaller side takes the other's spare ones, at no cost
        a, b = a.sign(), b.sign()
        spare = b.sum(1, keepdim=True) - a.sum(1, keepdim=True)
        a, b = torch.cat([a, spare.relu()], 1), torch.cat([b, spare.neg().relu()], 1)
        cost = torch.nn.functional.pad(cost, (0, 1, 0, 1))
    result = find_result(make_problem(cost, a, b, reg, *_OPTIONS), None)
    return result.f[:, :n], result.g[:, :m]


def _spacing(cost: Tensor, live_a: Tensor, live_b: Tensor) -> Tensor:
    """The median difference between a column's least costs in two sets of rows.

    Unlike the costs' deviation, it does not grow with masks, outliers or a shift between clouds.
    """
    sampled = evenly_spaced(live_a, _SAMPLED_ROWS, torch.float32)
    samples = torch.arange(len(cost), device=cost.device)[:, None]
    rows = cost[samples, sampled].where(live_b[:, None], math.inf)
    rows = rows - rows.amin(-1, keepdim=True)
    gaps = (rows[:, ::2].amin(1) - rows[:, 1::2].amin(1)).abs()
    return gaps.where((gaps > 0) & (gaps < math.inf), math.nan).nanmedian(-1).values.nan_to_num(1.0)
