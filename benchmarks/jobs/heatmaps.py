"""Heatmaps with the cityblock cost, or on a torus, against the plain ``Grid``."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

import otbatch

from ..cliffs import Comparison, Step

_SPOTS = 3  # in each heatmap
_BACKGROUND = 1e-3  # of a spot's height
_TARGET = 1.5


def _heatmaps(batch: int, side: int, generator: torch.Generator) -> Tensor:
    """Gaussian spots at random places, each 4 to 10% of a side wide."""
    centres, widths = torch.rand(2, 2, batch, _SPOTS, 1, generator=generator)
    distances = (torch.arange(side) / side - centres) / (0.04 + 0.06 * widths)
    rows, columns = (-distances.square() / 2).exp()
    heatmaps = rows.mT @ columns + _BACKGROUND
    return heatmaps / heatmaps.sum((-2, -1), keepdim=True)


def _step(a: Tensor, b: Tensor, blur: float, metric: str, periodic: bool) -> Step:
    """``blur`` is the deviation of the kernel ``exp(-C / reg)`` along an axis, in cells."""
    grid = otbatch.Grid(a.shape[1:], metric=metric, periodic=periodic)
    reg = blur / math.sqrt(2) if metric == "cityblock" else 2 * blur**2

    def step() -> tuple[Tensor, ...]:
        leaf = a.detach().requires_grad_()
        return torch.autograd.grad(otbatch.solve(grid, leaf, b, reg=reg).linear.sum(), leaf)

    return step


def comparisons(device: torch.device) -> Iterator[Comparison]:
    generator = torch.Generator().manual_seed(0)
    for batch, side in ((64, 28), (8, 64)):
        a, b = (_heatmaps(batch, side, generator).to(device) for _ in range(2))
        for blur in (3.0, 0.7):
            plain = _step(a, b, blur, "sqeuclidean", False)
            size = f"{batch} heatmaps of {side} x {side}, a blur of {blur:g} cells"
            for name, step in (
                ("Cityblock", _step(a, b, blur, "cityblock", False)),
                ("A torus", _step(a, b, blur, "sqeuclidean", True)),
            ):
                yield Comparison(f"{name} over the plain `Grid`, {size}", step, plain, _TARGET)
