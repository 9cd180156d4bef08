"""The plan that a pair of potentials stands for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS, divide, zero_nonfinite
from ..core.problem import Problem, Settings
from ..costs.stored import log_kernel, thresholded_exp
from .marginals import marginals
from .over_rows import OverRows


class Usable(NamedTuple):
    """The weights and ``reg`` as the plan uses them, in the working dtype."""

    a: Tensor
    b: Tensor
    reg: Tensor


def usable_inputs(
    a: Tensor, b: Tensor, reg: Tensor, failed: Tensor | None, settings: Settings
) -> Usable:
    """Rescale ``b`` if balanced. Failed samples get harmless values, and pass no gradient."""
    a, b, reg = settings.widen(a), settings.widen(b), settings.widen(reg)
    if failed is not None:
        a, b = a.masked_fill(failed[..., None], 0), b.masked_fill(failed[..., None], 0)
        reg = reg.masked_fill(failed, 1)
    if settings.balanced():
        b = b * divide(OverRows(settings).total(a), b.sum(-1, keepdim=True))
    return Usable(a, b, reg)


def usable_with(problem: Problem, f: Tensor, g: Tensor, failed: Tensor) -> Usable:
    """The same for autograd. An empty bin without a potential gets no gradient at all."""
    _, _, a, b, reg, settings = problem
    a, b = a.where(f.isfinite() | (a > 0), 0), b.where(g.isfinite() | (b > 0), 0)
    return usable_inputs(a, b, reg, failed, settings)


def extent(potential: Tensor, weights: Tensor) -> Tensor:
    """The range of a potential's finite entries on the bins with mass; -inf if there are none."""
    counted = potential / weights.sign()  # which is not finite on the others
    highest = counted.nan_to_num(-math.inf, -math.inf, -math.inf).amax(-1)
    return highest - counted.nan_to_num(math.inf, math.inf, math.inf).amin(-1)


def plan_reg(reg: Tensor, g: Tensor, b: Tensor, settings: Settings) -> Tensor:
    """The regularisation of the plan of ``g``: ``reg``, unless ``g`` rounds too coarsely for that.

    A plan that must use an enormous cost is thus smoother than was asked for, but not noise. Its
    sample is ``NOT_CONVERGED``. Columns under a soft constraint give up such mass instead, and
    textbook iterations never reach it.
    """
    _, columns = marginals(settings)
    if not columns.is_hard or settings.is_reference() or settings.unroll:
        return reg
    return reg.maximum(extent(g.detach(), b) / (2 * LIMITS[g.dtype].resolvable))


def exact_slack(matrix: Tensor, f: Tensor, g: Tensor, usable: Usable, settings: Settings) -> Tensor:
    """``f + g - C``, with ``f`` corrected for its rounding so that the plan's row sums are exact.

    A row of huge costs has an ``f`` that rounds by far more than ``reg``. In exact arithmetic the
    correction is zero, so it has no derivative.
    """
    if settings.partial:  # its row sums are not known beforehand
        return (g[..., None, :] - matrix + f[..., None]).nan_to_num(*[-math.inf] * 3)
    rows, _ = marginals(settings)
    weights, reg = usable.b.detach()[..., None, :], usable.reg.detach()[..., None, None]
    gains = (g[..., None, :] - matrix).nan_to_num(-math.inf, -math.inf, -math.inf)
    reachable = gains.detach().where(weights > 0, -math.inf)
    peak = zero_nonfinite(reachable.amax(-1, keepdim=True))
    log_total = ((reachable - peak) / reg + weights.log()).logsumexp(-1, keepdim=True)
    rounded = f.detach()[..., None]
    remainder = -reg * (log_total + rounded * rows.softness)  # f + peak, without the cancellation
    return (gains - peak) + (f[..., None] - rounded + remainder)


def plan_entries(slack: Tensor, usable: Usable) -> Tensor:
    """``P = a b exp(slack / reg)``."""
    kernel = thresholded_exp(log_kernel(slack, usable.reg, LIMITS[slack.dtype].depth))
    return usable.a[..., :, None] * (usable.b[..., None, :] * kernel)


def deepest_log(dtype: torch.dtype) -> float:
    """The bound on ``|log K|`` in ``log_plan``. Its derivatives are then finite too."""
    return float(torch.finfo(dtype).max ** 0.25)


def log_plan_entries(slack: Tensor, usable: Usable) -> Tensor:
    """``log P``, accurate where ``P`` underflows, and -inf where it is zero."""
    a, b = usable.a[..., :, None], usable.b[..., None, :]
    exponent = log_kernel(slack, usable.reg, deepest_log(slack.dtype))
    logs = exponent + a.where(a > 0, 1).log() + b.where(b > 0, 1).log()
    return logs.where((a > 0) & (b > 0) & slack.isfinite(), -math.inf)
