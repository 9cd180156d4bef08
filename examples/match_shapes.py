"""Match a spiral in the plane to a shuffled one in space, from their own distances alone."""

import argparse
import math

import torch
from matplotlib.figure import Figure

import otbatch


def main(quick: bool = False) -> float:
    torch.manual_seed(0)
    count = 60 if quick else 300
    along = torch.linspace(0, 1, count)

    def spiral(places: torch.Tensor) -> torch.Tensor:
        angles = 3 * math.pi * places
        return (0.3 + places)[:, None] * torch.stack([angles.cos(), angles.sin()], -1)

    flat = spiral(along)
    rotation = torch.linalg.qr(torch.randn(3, 3)).Q
    shuffled = along[torch.randperm(count)]
    lifted = torch.cat([spiral(shuffled), 0.3 * shuffled[:, None]], -1) @ rotation

    exact = "donot_use_mm_for_euclid_dist"
    distances = (torch.cdist(points, points, compute_mode=exact) for points in (flat, lifted))
    solution = otbatch.gromov(*distances, reg=0.01)
    matched = along @ solution.plan * count  # where each point in space lies on the flat spiral
    error = float((matched - shuffled).abs().mean())
    print(f"After {solution.n_iter} iterations, the mean match is off by {error:.1%} of the spiral")

    figure = Figure((8, 4), layout="constrained")
    figure.add_subplot(121, title="Coloured along its length").scatter(*flat.T, c=along)
    axes = figure.add_subplot(122, projection="3d", title="Coloured by its matches")
    axes.scatter(*lifted.T, c=matched)
    figure.savefig("match_shapes.png")
    print("Saved match_shapes.png")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(**vars(parser.parse_args()))
