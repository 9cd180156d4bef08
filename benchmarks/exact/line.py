"""``exact_1d`` and ``sliced`` against a loop over POT, with the gradient in the points."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import otbatch

from ..cliffs import Comparison

_BATCH = 64
_TARGET = 0.2

Loss = Callable[..., Tensor]


def _compare(
    label: str, ours: Loss, theirs: Loss, inputs: list[Tensor], target: float | None
) -> Comparison:
    x, *others = inputs
    x.requires_grad_()

    def loop() -> Tensor:
        return torch.stack([theirs(*sample) for sample in zip(x, *others, strict=True)])

    return Comparison(
        f"{label}, over POT's loop",
        lambda: torch.autograd.grad(ours(x, *others).sum(), x),
        lambda: torch.autograd.grad(loop().sum(), x),
        target,
    )


def comparisons(device: torch.device) -> Iterator[Comparison]:
    import ot

    def draw(n: int, m: int, weighted: bool, *coordinates: int) -> list[Tensor]:
        points = [torch.rand(_BATCH, size, *coordinates, device=device) for size in (n, m)]
        weights = [torch.rand(_BATCH, size, device=device).softmax(-1) for size in (n, m)]
        return points + weights if weighted else points

    torch.manual_seed(0)
    cases = [(n, n, weighted) for n in (256, 1000) for weighted in (False, True)]
    for n, m, weighted in [*cases, (256, 400, False)]:
        sizes = f"{_BATCH} pairs of {n} and {m} {'weighted' if weighted else 'uniform'} points"
        target = _TARGET if n == m else None
        inputs = draw(n, m, weighted)
        yield _compare(f"`exact_1d`, {sizes}", otbatch.exact_1d, ot.wasserstein_1d, inputs, target)
        label, inputs = f"`sliced`, {sizes} in 3-D", draw(n, m, weighted, 3)
        yield _compare(label, otbatch.sliced, ot.sliced_wasserstein_distance, inputs, target)
    yield _compare(
        f"`exact_1d`, {_BATCH} pairs of 256 weighted points on a circle",
        lambda *inputs: otbatch.exact_1d(*inputs, p=2, period=1),
        lambda *inputs: ot.wasserstein_circle(*inputs, p=2),
        draw(256, 256, True),
        None,
    )
