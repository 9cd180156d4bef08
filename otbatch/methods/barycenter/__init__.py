"""``barycenter``: the weighted mean of histograms, under transport.

This file checks the arguments. ``operator`` flattens the batch, ``phases`` finds the barycenters
with the loops in ``loop``, and ``gradient`` differentiates them.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...arguments import (
    broadcast_batches,
    check_flag,
    check_real,
    ground_cost,
    make_problem,
    with_batch_ndim,
)
from ...core.arrays import TensorLike, from_array
from ...core.precision import divide, zero_nonfinite
from ...costs import Grid
from .operator import differentiable_barycenter


def barycenter(
    cost: TensorLike | Grid,
    histograms: TensorLike,
    weights: TensorLike | None = None,
    *,
    reg: float | Tensor,
    debias: bool = True,
    n_iter: int = 1000,
    tol: float | None = None,
    engine: str = "auto",
    check: str = "warn",
) -> Tensor:
    """The histogram (..., *bins) with the least weighted ``divergence`` from the given ones.

    Detail that is much finer than ``sqrt(reg)`` hardly changes a divergence, so it is taken from
    the barycenter at a small ``reg``, and shapes stay sharp. That second solve happens when the
    kernel ``exp(-C / reg)``, with rows that sum to 1, has an eigenvalue below 0.002.

    The result has first derivatives in reverse mode, in ``histograms`` and ``weights``. Other
    derivatives raise. It has a kink where a bin is about to empty or a cluster to split, and the
    gradient there is that of one side or lies between the two. At a histogram's empty bin, it is
    the derivative for an infinitesimal mass.

    Args:
        cost: A symmetric tensor (..., n, n), or a ``Grid``.
        histograms: (..., k, *bins). Unequal masses are rescaled to their weighted mean, with
            ``MASS_MISMATCH``.
        weights: (..., k), uniform by default. They are divided by their sum. A histogram with the
            weight 0 may hold anything.
        reg: As in ``solve``.
        debias: If False, minimise ``<P, C> + reg sum(P log P)`` instead, which blurs the result.
        n_iter: The most iterations of each solve. From 500 on, Newton's method finishes slow
            samples of up to 16,384 bins.
        tol: The bound on the L1 errors of the plans' marginals. The backward pass first solves on,
            to ``1e-5 tol``, or ``1e-3 tol`` beyond 256 bins, but not below 1e-9.
        engine: Every engine runs it in plain torch.
        check: As in ``solve``. No statuses are returned, so pass "raise" to stop at one.

    Examples:
        >>> ends = torch.tensor([[1.0, 0, 0, 0, 0], [0, 0, 0, 0, 1.0]])
        >>> barycenter(Grid(5), ends, torch.tensor([0.75, 0.25]), reg=0.1).round(decimals=3)
        tensor([0., 1., 0., 0., 0.])
    """
    cost, histograms, weights, reg = map(from_array, (cost, histograms, weights, reg))
    check_flag("debias", debias)
    bins = _checked_bins(cost, histograms, reg)
    first = histograms.select(-len(bins) - 1, 0)
    problem = make_problem(cost, first, None, reg, n_iter, tol, None, engine, check)
    settings, histograms = problem.settings, histograms.flatten(-len(bins))
    if histograms.dtype == torch.bool:
        histograms = divide(histograms.to(settings.dtype), histograms.sum(-1, keepdim=True))
    weights = _checked_weights(weights, histograms)

    shapes = [t.shape[: problem.reg.ndim] for t in problem.tensors() if t is not None]
    batch = broadcast_batches({str(k): shape for k, shape in enumerate(shapes)})
    ndim = len(broadcast_batches({"the problem": batch, "weights": weights.shape[:-1]}))
    histograms = settings.widen(histograms[(None,) * (ndim + 2 - histograms.ndim)])
    weights = settings.widen(weights[(None,) * (ndim + 1 - weights.ndim)])
    problem = with_batch_ndim(problem, ndim).detached()
    shares, is_solved = differentiable_barycenter(problem, histograms, weights, debias)

    weights = zero_nonfinite(weights).where(is_solved[..., None], 0)
    masses = zero_nonfinite(histograms.sum(-1))  # padding may hold anything
    mass = divide((weights * masses).sum(-1), weights.sum(-1))
    result = (mass[..., None] * zero_nonfinite(shares)).masked_fill(shares.isnan(), math.nan)
    return result.unflatten(-1, bins).to(settings.dtype)


def _checked_bins(cost: Any, histograms: Any, reg: Any) -> tuple[int, ...]:
    if not isinstance(cost, (Tensor, Grid)):
        raise TypeError(f"cost is a {type(cost).__name__}. Pass a symmetric tensor or a Grid.")
    bins, other_bins = ground_cost(cost).bins()
    if bins != other_bins or 0 in bins:
        raise ValueError(f"cost has {bins[0]} rows and {other_bins[0]} columns. Pass a square one.")
    if not isinstance(histograms, Tensor):
        raise TypeError(f"histograms is a {type(histograms).__name__}. Pass a tensor.")
    check_real("histograms", histograms)
    if not (histograms.is_floating_point() or histograms.dtype == torch.bool):
        raise TypeError(f"histograms has dtype {histograms.dtype}. Pass histograms.float().")
    shape = tuple(histograms.shape)
    if len(shape) <= len(bins) or shape[-len(bins) :] != bins or shape[-len(bins) - 1] == 0:
        raise ValueError(
            f"histograms has shape {shape}. Pass (..., k, {', '.join(map(str, bins))}), k >= 1."
        )
    for name, value in (("cost", cost), ("reg", reg)):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"barycenter has no gradient in {name}. Pass {name}.detach()."
            )
    return bins


def _checked_weights(weights: Any, histograms: Tensor) -> Tensor:
    count = histograms.shape[-2]
    if weights is None:
        return histograms.new_ones(count)
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights is a {type(weights).__name__}. Pass a tensor, or None.")
    check_real("weights", weights)
    if weights.shape[-1:] != (count,) or weights.device != histograms.device:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, on {weights.device}. Pass "
            f"(..., {count}), one for each histogram, on {histograms.device}."
        )
    return weights
