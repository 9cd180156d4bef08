"""Repaint each of scikit-learn's two sample photos in the colours of the other.

The photos are by danielbuechele and vultilion, under CC BY 2.0; see ``load_sample_images``.
"""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images
from torch import Tensor

import otbatch

REG = 0.005  # colours are told apart down to about its root, 0.07 of the range


def palette(pixels: Tensor, size: int) -> Tensor:
    return pixels[torch.randperm(len(pixels))[:size]]


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    stride, size = (16, 200) if quick else (2, 1000)
    photos = [
        torch.tensor(p[::stride, ::stride] / 255).float() for p in load_sample_images().images
    ]
    figure, gaps = Figure((9, 6.4), layout="constrained"), {"before": 0.0, "after": 0.0}
    for row, photo, other in zip(figure.subplots(2, 2), photos, photos[::-1], strict=True):
        pixels, colours = photo.view(-1, 3), palette(other.view(-1, 3), size)
        print(f"Matching {len(pixels)} pixels with {size} colours")
        solution = otbatch.solve(otbatch.PointCloud(pixels, colours), reg=REG)
        # Each pixel becomes the mean colour of its row of the plan, which is never formed.
        repainted = solution.apply(colours) * len(pixels)

        for name, shown, axes in zip(gaps, (pixels, repainted), row, strict=True):
            gap = float(
                otbatch.divergence(otbatch.PointCloud(palette(shown, size), colours), reg=REG)
            )
            print(f"  divergence from the other photo's colours, {name}: {gap:.4f}")
            gaps[name] += gap
            axes.imshow(shown.view(photo.shape).clamp(0, 1))
            axes.set(title=name, xticks=[], yticks=[])
    figure.savefig("colour_transfer.png")
    print("Saved colour_transfer.png")
    return gaps


if __name__ == "__main__":
    main()
