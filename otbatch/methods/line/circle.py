"""Transport on a circle, which is transport on a line once y's quantiles are shifted.

The points of y repeat with the period, and the unit ``t`` of x goes to the unit ``t + shift`` of y.
The cost is convex and piecewise linear in the shift, and its minimum is the circle's (Delon,
Salomon and Sobolevski, 2010). Bisection finds that shift.
"""

import torch
from torch import Tensor

from ...ops import mapping
from .quantiles import BITS, TIE, TOTAL, Quantiles, holder, level_derivatives, point_at, take


def best_shift(x: Quantiles, y: Quantiles, p: float, period: float) -> Tensor:
    """(..., 1), for points from 0 to ``period``."""
    tensors = x.points.detach() / period, x.levels, y.points.detach() / period, y.levels
    batch = torch.broadcast_tensors(*[tensor[..., :1] for tensor in tensors])[0].shape[:-1]
    return torch.ops.otbatch.circle_shift(*[tensor.expand(*batch, -1) for tensor in tensors], p)


def shifted(y: Quantiles, shift: Tensor, period: float) -> Quantiles:
    """Cut the circle at the unit ``shift``, and unroll it. The point there is first and last."""
    m = y.levels.shape[-1]
    start = shift & (TOTAL - 1)
    indices = holder(y.levels, start) + torch.arange(m + 1, device=shift.device)
    wraps = (indices >= m).long()
    indices = indices - m * wraps
    turns = ((shift >> BITS) + wraps).to(y.points.dtype)
    levels = take(y.levels, indices) + wraps * TOTAL - start
    return Quantiles(take(y.points, indices) + turns * period, levels.clamp_max(TOTAL))


def share_of_left(x: Quantiles, y: Quantiles, shift: Tensor, p: float, period: float) -> Tensor:
    """How to mix the derivatives left and right of the best shift, so that they cancel.

    The minimum is at a kink, which moves with the weights. Only this mixture of the two sides'
    derivatives in the weights is the derivative along that path.
    """
    fall = (-_derivative(x, y, shift - TIE - 1, p, period)).clamp_min(0)
    rise = _derivative(x, y, shift + TIE, p, period).clamp_min(0)
    return rise / (fall + rise).clamp_min(torch.finfo(rise.dtype).tiny)


def _derivative(x: Quantiles, y: Quantiles, shift: Tensor, p: float, period: float) -> Tensor:
    """Of the cost between ``shift`` and ``shift + 1``, which is as if all levels of x rose."""
    partners = point_at(y, x.levels + shift, period)
    return level_derivatives(x.points, partners, p, period).sum(-1, keepdim=True)


def _bisect(x: Tensor, x_levels: Tensor, y: Tensor, y_levels: Tensor, p: float) -> Tensor:
    """The least shift from which the cost does not fall, on a circle of length 1."""
    sides = Quantiles(x, x_levels), Quantiles(y, y_levels.contiguous())
    shift = torch.full_like(x_levels[..., :1], -TOTAL, memory_format=torch.contiguous_format)
    for bit in range(BITS, -1, -1):
        is_falling = _derivative(*sides, shift + (2**bit - 1), p, 1.0) < 0
        shift = shift + is_falling * 2**bit
    return shift


# As an operator, the bisection is one node of a compiled graph.
_LIBRARY = torch.library.Library("otbatch", "FRAGMENT")
_LIBRARY.define(
    "circle_shift(Tensor x, Tensor x_levels, Tensor y, Tensor y_levels, float p) -> Tensor"
)
_LIBRARY.impl("circle_shift", _bisect, "CompositeExplicitAutograd")
torch.library.register_fake(
    "otbatch::circle_shift", lambda x, levels, *_: levels.new_empty(*x.shape[:-1], 1), lib=_LIBRARY
)
torch.library.register_vmap(
    "otbatch::circle_shift",
    mapping.for_torch(
        lambda size, in_dims, *arguments: torch.ops.otbatch.circle_shift(
            *mapping.map_to_front(size, in_dims, arguments, expand=True)
        )
    ),
    lib=_LIBRARY,
)
