"""Eight barycenters of four 28 x 28 digits, with the gradient, against a hand-written loop.

The loop runs convolutional Bregman iterations in float32, and autograd follows them. It gets just
too few of them to be as accurate as otbatch at its defaults. Its gradient is useless at a pixel
without ink, so neither side is judged there.

With debiasing, its gradient is still 3% off after 2500 iterations. So there it need only bring the
barycenters to ``EVERYDAY`` accuracy, while otbatch must reach all of that. From a ``reg`` of 2 on,
the debiased loop does not settle at all, and there is nothing to compare.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import otbatch

from .. import workloads
from ..cliffs import Comparison

SAMPLES, COUNT, SIDE = 8, 4, 28
_ITERATIONS = 40, 1200  # of the loop: too few, and enough
_EVERYDAY_TOL = 5e-5  # at the default, the worst debiased barycenter is just beyond 1e-3
_TINY = 1e-37  # added to each convolution, which underflows far from the ink
_LIFT = 10.0  # the logarithm of a factor on the kernel, so that it underflows later

Mean = Callable[[Tensor, Tensor], Tensor]
"""From images (B, k, side, side) and weights (B, k) to the barycenters."""


class Result(NamedTuple):
    barycenters: Tensor
    in_ink: Tensor
    in_weights: Tensor


class Errors(NamedTuple):
    """The worst barycenter's in L1, and the relative ones of the gradients."""

    barycenter: float
    in_ink: float
    in_weights: float


EVERYDAY = Errors(1e-3, 1e-2, 1e-2)


def bregman(images: Tensor, weights: Tensor, reg: float, debias: bool, n_iter: int) -> Tensor:
    pixels = torch.arange(SIDE, dtype=images.dtype, device=images.device)
    kernel = (_LIFT - (pixels[:, None] - pixels) ** 2 / reg).exp()

    def blur(values: Tensor) -> Tensor:
        return kernel @ values @ kernel + _TINY

    scalings, log_own = torch.ones_like(images), torch.zeros_like(images[:, :1])
    for _ in range(n_iter):
        sums = blur(scalings)
        # Below a reg of 2, the gradient of the faster quotient overflows.
        sent = images / sums if reg >= 2 else images * (-sums.log()).exp()
        log_received = blur(sent).log()
        log_mean = (weights[..., None, None] * log_received).sum(1, keepdim=True)
        if debias:
            log_mean = log_mean + log_own
            log_own = (log_own + log_mean - blur(log_own.exp()).log()) / 2
        scalings = (log_mean - log_received).exp()
    return log_mean[:, 0].exp()


def _step(mean: Mean, device: torch.device, dtype: torch.dtype = torch.float32) -> Result:
    """The loss is the squared distance to another digit."""
    digits = workloads.images().other.view(-1, SIDE, SIDE).to(device, dtype, copy=True)
    images = digits[: SAMPLES * COUNT].unflatten(0, (SAMPLES, COUNT)).requires_grad_()
    weights = 0.5 + torch.rand(SAMPLES, COUNT, generator=torch.Generator().manual_seed(0))
    weights = weights.to(digits).requires_grad_()
    means = mean(images / images.sum((2, 3), keepdim=True), weights / weights.sum(1, keepdim=True))
    loss = (means - digits[-SAMPLES:]).square().sum()
    in_images, in_weights = torch.autograd.grad(loss, (images, weights))
    return Result(means.detach(), in_images[images > 0], in_weights)


def _loop_step(device: torch.device, reg: float, debias: bool, n_iter: int) -> Result:
    """Subnormal numbers would slow the loop, so they are flushed to zero."""
    torch.set_flush_denormal(True)
    result = _step(functools.partial(bregman, reg=reg, debias=debias, n_iter=n_iter), device)
    torch.set_flush_denormal(False)
    return result


def _errors(result: Result, truth: Result) -> Errors:
    distance = (result.barycenters - truth.barycenters).abs().sum((1, 2)).max()
    gradients = zip(result[1:], truth[1:], strict=True)
    return Errors(float(distance), *(float((own - t).norm() / t.norm()) for own, t in gradients))


def _is_within(result: Result, truth: Result, bounds: Errors) -> bool:
    return all(error <= bound for error, bound in zip(_errors(result, truth), bounds, strict=True))


def _too_few(loop: Callable[[int], Result], truth: Result, bounds: Errors) -> int:
    """The most iterations that miss the bounds, to within a tenth."""
    low, high = _ITERATIONS
    while high > 1.1 * low:
        middle = round(math.sqrt(low * high))
        low, high = (low, middle) if _is_within(loop(middle), truth, bounds) else (middle, high)
    return low


def _comparison(device: torch.device, reg: float, debias: bool) -> Comparison:
    def ours(tol: float | None, dtype: torch.dtype = torch.float32) -> Result:
        options = {"reg": reg, "debias": debias, "tol": tol, "check": "raise"}
        mean = functools.partial(otbatch.barycenter, otbatch.Grid((SIDE, SIDE)), **options)
        return _step(mean, device, dtype)

    truth = ours(1e-8, torch.float64)
    step = functools.partial(ours, _EVERYDAY_TOL if debias else None)
    if debias:
        assert _is_within(step(), truth, EVERYDAY)
        name, bounds = "Debiased", Errors(EVERYDAY.barycenter, math.inf, math.inf)
    else:
        name, bounds = "Plain", _errors(step(), truth)
    loop = functools.partial(_loop_step, device, reg, debias)
    n_iter = _too_few(loop, truth, bounds)
    label = f"{name} barycenters at `reg={reg:g}` over a loop of {n_iter} iterations"
    return Comparison(label, step, functools.partial(loop, n_iter), 0.5)


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for reg, debias in (1.0, True), (2.0, False), (4.0, False):
        yield _comparison(device, reg, debias)
