"""Train two small flow-matching models, on random pairs and on pairs from exact transport.

Both carry a ring of blobs to two moons. Transport gives straighter paths, so that sampling
needs fewer steps.
"""

import math

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import otbatch

BATCH = 256


def ring_of_blobs(count: int) -> Tensor:
    angles = 2 * math.pi * torch.randint(8, (count,)) / 8
    return 4 * torch.stack([angles.cos(), angles.sin()], -1) + 0.3 * torch.randn(count, 2)


def two_moons(count: int) -> Tensor:
    angles, sides = math.pi * torch.rand(count), 2 * torch.randint(2, (count, 1)) - 1
    arc = torch.stack([angles.cos() - 0.5, angles.sin() - 0.25], -1)
    return 1.5 * sides * arc + 0.1 * torch.randn(count, 2)


def train(is_paired: bool, steps: int) -> nn.Module:
    """A model of the velocity at a place and a time."""
    model = nn.Sequential(
        nn.Linear(3, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 2)
    )
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        noise, data, time = ring_of_blobs(BATCH), two_moons(BATCH), torch.rand(BATCH, 1)
        if is_paired:
            data = data[otbatch.assign(otbatch.PointCloud(noise, data))]
        velocities = model(torch.cat([noise.lerp(data, time), time], -1))
        optimizer.zero_grad()
        nn.functional.mse_loss(velocities, data - noise).backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def paths_of(model: nn.Module, noise: Tensor, steps: int) -> Tensor:
    """(steps + 1, points, 2), by Euler's method."""
    places = [noise]
    for step in range(steps):
        time = torch.full((len(noise), 1), step / steps)
        places.append(places[-1] + model(torch.cat([places[-1], time], -1)) / steps)
    return torch.stack(places)


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    noise, held_out = ring_of_blobs(1000), two_moons(1000)
    figure = Figure((9, 5), layout="constrained")
    errors = {}
    for axes, name in zip(figure.subplots(1, 2), ("random", "transport"), strict=True):
        model = train(name == "transport", 200 if quick else 2000)
        samples = paths_of(model, noise, steps=2)[-1]
        errors[name] = otbatch.exact(otbatch.PointCloud(samples, held_out)).linear.sqrt().item()
        print(f"{name} pairs: after two steps, samples are {errors[name]:.2f} from the data")

        paths = paths_of(model, noise[:300], steps=50)
        axes.plot(*paths.unbind(-1), color="tab:gray", linewidth=0.4)
        axes.scatter(*paths[0].T, s=4, color="black", zorder=2)
        axes.scatter(*paths[-1].T, s=4, color="tab:blue", zorder=2)
        axes.set(title=f"{name.capitalize()} pairs", aspect="equal")
        axes.set_axis_off()

    figure.savefig("flow_matching.png", dpi=130)
    print("Saved flow_matching.png")
    return errors


if __name__ == "__main__":
    main()
