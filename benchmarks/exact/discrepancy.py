"""The kernel losses and their gradient in one cloud, against GeomLoss's tensorized backend."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import otbatch

from ..cliffs import Comparison, Step

_SHAPES = (32, 256, 3), (100, 2), (2000, 3), (512, 512)


def _step(loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Step:
    def step() -> tuple[Tensor, ...]:
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(loss(leaf, y).sum(), leaf)

    return step


def comparisons(device: torch.device) -> Iterator[Comparison]:
    import geomloss

    for shape in _SHAPES:
        x, y = torch.rand(2, *shape, device=device)
        blur = 0.2 * math.sqrt(shape[-1])  # about half of a typical distance
        for name in ("energy", "gaussian", "laplacian"):
            yield Comparison(
                f"`{name}` over GeomLoss, clouds of {' x '.join(map(str, shape))}",
                _step(otbatch.SamplesLoss(name, blur=blur), x, y),
                _step(geomloss.SamplesLoss(name, blur=blur, backend="tensorized"), x, y),
                None,
            )
