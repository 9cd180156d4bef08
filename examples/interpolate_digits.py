"""Morph one handwritten digit into another, by barycenters, beside a plain blend."""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor

import otbatch

SIDE, FRAMES = 24, 7


def spread(images: Tensor) -> Tensor:
    """The variance of each image's ink about its centre, in squared pixels."""
    pixels = torch.cartesian_prod(*[torch.arange(float(SIDE))] * 2)
    shares = images.flatten(-2)
    return shares @ pixels.square().sum(-1) - (shares @ pixels).square().sum(-1)


def main(quick: bool = False) -> dict[str, float]:
    digits = torch.tensor(load_digits().images[: 2 if quick else 6]).float()
    digits = torch.nn.functional.interpolate(digits[:, None], size=16, mode="bilinear")[:, 0]
    # The first of each pair starts in one corner, and the second ends in the opposite one.
    margins = (0, SIDE - 16) * 2, (SIDE - 16, 0) * 2
    ends = [torch.nn.functional.pad(digits[k::2], own) for k, own in enumerate(margins)]
    pairs = torch.stack(ends, 1)[:, None]
    pairs = pairs / pairs.sum((-2, -1), keepdim=True)

    times = torch.linspace(0, 1, FRAMES)
    weights = torch.stack([1 - times, times], -1)
    morphs = otbatch.barycenter(otbatch.Grid((SIDE, SIDE)), pairs, weights, reg=1.0)
    blends = (weights[..., None, None] * pairs).sum(-3)

    figure = Figure((7, 7 if not quick else 3), layout="constrained")
    panels = {"Barycenters": morphs, "Blends": blends}
    for axes, (title, panel) in zip(figure.subplots(2), panels.items(), strict=True):
        axes.imshow(panel.transpose(1, 2).flatten(2).flatten(0, 1), cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("interpolate_digits.png")

    halfway = {name: float(spread(own[:, FRAMES // 2]).mean()) for name, own in panels.items()}
    result = {"ends": float(spread(pairs).mean()), **halfway}
    print("Spread of the ink: " + ", ".join(f"{name} {size:.0f}" for name, size in result.items()))
    print("Saved interpolate_digits.png")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(**vars(parser.parse_args()))
