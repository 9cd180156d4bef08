"""Rough potentials from Sinkhorn's iteration, which leave the exact solver little to do."""

import math

import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ...arguments import Options, make_problem
from ...costs.base import evenly_spaced
from ...routing.engines import load
from ...solver import find_result

_SAMPLED_ROWS = 32
# A difference this many times that between a row's two least costs comes from a mask.
_WIDEST_GAP = 1e5
_REG = 0.015  # of the spacing of the costs
_STEP = 0.5  # of reg: the potentials are rounded to a power of two near this
_OPTIONS = Options(n_iter=200, tol=2e-2, check="ignore")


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
    problem = make_problem(cost, a, b, reg, *_OPTIONS)
    if cost.is_cpu:  # for a sample that the kernel declines, torch would take longer than it saves
        result, _ = load("numba").solve(Batch.of(problem, reg.shape), None, _OPTIONS.n_iter)
    else:
        result = find_result(problem, None)
    # Unrounded, they would break every tie between whole costs, and make each search long.
    step = (_STEP * reg[:, None]).log2().round().exp2()
    return (result.f[:, :n] / step).round() * step, (result.g[:, :m] / step).round() * step


def _spacing(cost: Tensor, live_a: Tensor, live_b: Tensor) -> Tensor:
    """The median difference between a column's least costs in two sets of rows.

    Unlike the costs' deviation, it does not grow with masks, outliers or a shift between clouds.
    """
    sampled = evenly_spaced(live_a, _SAMPLED_ROWS, torch.float32)
    samples = torch.arange(len(cost), device=cost.device)[:, None]
    rows = cost[samples, sampled].masked_fill_(~live_b[:, None], math.inf)
    rows -= rows.amin(-1, keepdim=True)
    runner_up = torch.threshold(rows, 0, math.inf).amin(-1).nanmedian(-1, keepdim=True).values
    gaps = (rows[:, ::2].amin(1) - rows[:, 1::2].amin(1)).abs()
    is_typical = (gaps > 0) & (gaps < _WIDEST_GAP * runner_up)
    spacing = gaps.where(is_typical, math.nan).nanmedian(-1).values
    return runner_up[:, 0].where(spacing.isnan(), spacing).nan_to_num(1.0, 1.0)
