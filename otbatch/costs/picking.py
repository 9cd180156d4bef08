"""Pick columns from rows of logits: the best ones, or random ones.

A matrix or a cloud does this a tile of rows at a time, and a grid an axis at a time, in
``grid_picking``.
"""

import math

import torch
from torch import Tensor

_STEPS = 2**36  # into which a row's probability is cut. Integers can be offset without rounding.


def logits_of(h: Tensor, costs: Tensor, reg: Tensor) -> Tensor:
    """``h_j - C_ij / reg`` (B, n, m), with -inf where it is undefined."""
    logits = torch.addcdiv(h[:, None], costs, reg[:, None, None], value=-1)
    return logits.nan_to_num_(-math.inf, -math.inf, -math.inf)


def draw_in_rows(logits: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a column for each of ``rows`` (B, count), by the softmax of its logits (B, n, m).

    It is the first column at which the running sum exceeds the uniform number. A row that is out
    of range, or has no finite logit, gets any column.
    """
    _, n, m = logits.shape
    running_sums = logits.softmax(-1).cumsum_(-1)
    steps = (running_sums / running_sums[..., -1:]).nan_to_num_(1.0).mul_(_STEPS).long()
    # With each row above the one before it, one search serves them all.
    steps += _STEPS * torch.arange(n, device=rows.device)[:, None]
    targets = (uniforms * _STEPS).long() + _STEPS * rows
    return torch.searchsorted(steps.flatten(1), targets, right=True) % m
