"""Scan size, dimension and ``reg`` in small steps, and find the largest jump in time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import otbatch

from .measure import best_times, milliseconds, progress
from .tables import against, print_header, print_row
from .workloads import CELLS_REG, blobs, cells

_FACTOR = 1.25
_LARGEST_JUMP = 3.0
_PAIRS = 2**19  # of a batch, or more if one sample has more
_SECONDS = 0.15  # spent on a step that is quicker than that
_LARGE = "cells", "blobs"

Step = Callable[[], Any]


def _ladder(first: float, last: float) -> Iterator[float]:
    factor = _FACTOR if last > first else 1 / _FACTOR
    values = (first * factor**k for k in itertools.count())
    return itertools.takewhile(lambda value: min(first, last) <= value <= max(first, last), values)


def _problem(kind: str, size: int, d: int, reg: float, samples: int, device: torch.device) -> Step:
    """``linear`` and its gradient, with costs of the order of 1. A grid is square."""
    torch.manual_seed(0)
    if kind == "Grid":
        side = round(size**0.5)
        leaf, other = torch.rand(2, samples, side, side, device=device) + 0.1
        grid, b = otbatch.Grid((side, side), 1 / side), other / other.sum((1, 2), keepdim=True)

        def inputs(leaf: torch.Tensor) -> tuple:
            return grid, leaf / leaf.sum((1, 2), keepdim=True), b
    else:
        leaf, y = torch.rand(2, samples, size, d, device=device) - 0.5
        norm = d if kind == "cityblock" else d**0.5
        leaf, y = 2 * leaf / norm, 2 * y / norm
        if kind == "dense":
            leaf = torch.cdist(leaf, y).square()

        def inputs(leaf: torch.Tensor) -> tuple:
            return (leaf if kind == "dense" else otbatch.PointCloud(leaf, y, kind),)

    return _step(leaf, inputs, reg)


def _step(leaf: torch.Tensor, inputs: Callable[[torch.Tensor], tuple], reg: float) -> Step:
    def step() -> Any:
        own = leaf.detach().requires_grad_()
        loss = otbatch.solve(*inputs(own), reg=reg, check="ignore").linear
        return torch.autograd.grad(loss.sum(), own)

    return step


def _on_clouds(clouds: tuple[torch.Tensor, ...], reg: float, device: torch.device) -> Step:
    x, y = (own.to(device) for own in clouds)
    return _step(x, lambda leaf: (otbatch.PointCloud(leaf, y),), reg)


def _seconds(step: Step) -> float:
    """The first run may compile, or load kernels."""
    return best_times(step, seconds=_SECONDS, least=2)[0]


def _scans(kind: str, device: torch.device) -> Iterator[tuple[str, dict[float, float]]]:
    """Each scan's seconds per sample."""
    sizes = {}
    for size in sorted({round(size) for size in _ladder(4, 2**17 if kind == "Grid" else 5000)}):
        samples = max(1, min(_PAIRS // size**2, 1024))
        sizes[size] = _seconds(_problem(kind, size, 3, 0.05, samples, device)) / samples
    yield "Bins", sizes
    if kind not in ("dense", "Grid"):
        dimensions = sorted({round(d) for d in _ladder(2, 3072)})
        yield (
            "Dimensions",
            {d: _seconds(_problem(kind, 100, d, 0.05, 16, device)) / 16 for d in dimensions},
        )
    yield (
        "`reg`",
        {reg: _seconds(_problem(kind, 144, 3, reg, 16, device)) / 16 for reg in _ladder(1, 5e-4)},
    )


def _large_scans(kind: str, device: torch.device) -> Iterator[tuple[str, dict[float, float]]]:
    """Of one pair of clouds: "cells" at their usual ``reg``, or "blobs" at a fine one.

    The blobs are parts of one draw, since their iterations differ severalfold between draws.
    """
    whole = blobs(20_000, 60, is_shared=False)

    def seconds(points: int = 5000, d: int = 2, reg: float = 2e-4) -> float:
        if kind == "cells":
            return _seconds(_on_clouds(cells(points, d), CELLS_REG, device))
        return _seconds(_on_clouds(tuple(own[:points, :d] for own in whole), reg, device))

    sizes = reversed([round(size) for size in _ladder(20_000, 500)])
    yield "Points", {size: seconds(size, 30 if kind == "cells" else 2) for size in sizes}
    points = 20_000 if kind == "cells" else 5000
    dimensions = sorted({round(d) for d in _ladder(2, 60)})
    yield f"Dimensions, at {points:,} points", {d: seconds(points, d) for d in dimensions}
    if kind == "blobs":
        yield "`reg`, at 5,000 points", {reg: seconds(reg=reg) for reg in _ladder(0.1, 1e-4)}


def run(device: torch.device) -> None:
    progress("-- scan")
    header = [
        "Cost",
        "Scanned",
        "Range",
        "Largest jump",
        "Between",
        "Milliseconds a sample",
    ]
    print_header("Jumps in time between neighbours", header)
    for kind in ("dense", "sqeuclidean", "euclidean", "cityblock", "cosine", "Grid", *_LARGE):
        for name, seconds in (_large_scans if kind in _LARGE else _scans)(kind, device):
            jumps = [
                (max(seconds[p] / seconds[q], seconds[q] / seconds[p]), p, q)
                for p, q in itertools.pairwise(seconds)
            ]
            first, *_, last = seconds
            shown = [jump for jump in jumps if jump[0] > _LARGEST_JUMP] or [max(jumps)]
            for jump, p, q in shown:
                times = f"{milliseconds(seconds[p])}, {milliseconds(seconds[q])}"
                figure = against(jump, _LARGEST_JUMP, at_most=True)
                print_row(
                    [kind, name, f"{first:.6g} to {last:.6g}", figure, f"{p:.6g}, {q:.6g}", times]
                )
