"""Flow a sphere of 20,000 points onto a trefoil knot, at a blur of about the points' spacing.

Each step moves the points most of the way down the gradient of the Sinkhorn divergence.
"""

import math
import time

import torch
from matplotlib.figure import Figure
from torch import Tensor

import otbatch

STEPS, SHOWN = 6, (0, 1, 2, 6)


def trefoil(points: int) -> Tensor:
    """A tube around the knot."""

    def curve(angles: Tensor) -> Tensor:
        radii = 0.3 + 0.13 * (3 * angles).cos()
        axes = radii * (2 * angles).cos(), radii * (2 * angles).sin(), 0.15 * (3 * angles).sin()
        return torch.stack(axes, -1)

    along = 2 * math.pi * torch.rand(points)
    tangents = curve(along + 0.01) - curve(along - 0.01)
    outwards = torch.nn.functional.normalize(torch.linalg.cross(tangents, torch.randn(points, 3)))
    return curve(along) + 0.04 * outwards


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    points = 2500 if quick else 20_000
    target = trefoil(points)
    x = (0.5 * torch.nn.functional.normalize(torch.randn(points, 3))).requires_grad_()
    colours = x.detach() + 0.5
    criterion = otbatch.PointCloudLoss(reg=2 / points)

    figure = Figure((12, 3.3), layout="constrained")
    panels = iter(figure.subplots(1, len(SHOWN), subplot_kw={"projection": "3d"}))
    losses = []
    for step in range(STEPS + 1):
        start = time.perf_counter()
        loss = criterion(x, target)
        (gradient,) = torch.autograd.grad(loss, x)
        losses.append(loss.item())
        print(f"step {step}: divergence {losses[-1]:.2e}, in {time.perf_counter() - start:.1f} s")
        if step in SHOWN:
            axes = next(panels)
            axes.scatter(*x.detach().clone().T, s=0.5, c=colours.clamp(0, 1), depthshade=False)
            axes.set(xlim=(-0.35, 0.35), ylim=(-0.35, 0.35), zlim=(-0.3, 0.3), title=f"Step {step}")
            axes.view_init(elev=55)
            axes.set_axis_off()
        with torch.no_grad():  # a point's gradient is twice its mass times its way to go
            x -= 0.6 * points / 2 * gradient

    figure.savefig("shape_fitting.png", dpi=130)
    print("Saved shape_fitting.png")
    return {"before": losses[0], "after": losses[-1]}


if __name__ == "__main__":
    main()
