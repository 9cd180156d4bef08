"""Learn a ground cost under which digits of one class are close, from per-sample gradients.

``vmap(grad)`` gives each triplet's own gradient in the cost, and each is clipped before they are
averaged, as differentially private training does.
"""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import otbatch

CLIP, MARGIN = 1.0, 0.05


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    images, labels = (torch.tensor(t) for t in load_digits(return_X_y=True))
    images = (images / images.sum(-1, keepdim=True)).float()
    pixels = torch.cartesian_prod(torch.arange(8), torch.arange(8)).float()
    cost = nn.Parameter(torch.cdist(pixels, pixels) / 4)
    distance = otbatch.SinkhornLoss(cost, 0.1, objective="regularized", reduction="none")

    def triplets(among: Tensor, count: int) -> Tensor:
        """An image, one of its class, and one of another: (count, 3, 64)."""
        anchors = among[torch.randint(len(among), (count,))]
        same = (labels[anchors, None] == labels[among]) & (anchors[:, None] != among)
        other = labels[anchors, None] != labels[among]
        chosen = [among[torch.multinomial(mask.float(), 1)[:, 0]] for mask in (same, other)]
        return images[torch.stack([anchors, *chosen], 1)]

    def gap(parameters: dict[str, Tensor], triplet: Tensor) -> Tensor:
        near, far = functional_call(distance, parameters, (triplet[0], triplet[1:]))
        return near - far

    def loss(parameters: dict[str, Tensor], triplet: Tensor) -> Tensor:
        return nn.functional.softplus(gap(parameters, triplet) / MARGIN)

    def ordered() -> float:
        return float((vmap(gap, (None, 0))({"cost": cost.detach()}, held_out) < 0).float().mean())

    held_out, initial = triplets(torch.arange(1200, len(images)), 2000), cost.detach().clone()
    before, optimiser = ordered(), torch.optim.Adam([cost], 0.02)
    for step in range(1, 31 if quick else 301):
        batch = triplets(torch.arange(1200), 128)
        gradients = vmap(grad(loss), (None, 0))({"cost": cost.detach()}, batch)["cost"]
        norms = gradients.norm(dim=(1, 2), keepdim=True)
        cost.grad = (gradients / (norms / CLIP).clamp_min(1)).mean(0)
        optimiser.step()
        if step % 50 == 0:
            print(f"step {step}: {(norms > CLIP).float().mean():.0%} of the gradients are clipped")
    after = ordered()
    print(f"Held-out triplets in the right order: {before:.1%} at first, {after:.1%} when learned")

    figure = Figure((7, 3), layout="constrained")
    for axes, name, matrix in zip(
        figure.subplots(1, 2), ("initial", "learned"), (initial, cost), strict=True
    ):
        figure.colorbar(axes.imshow(matrix.detach()[27].view(8, 8)))
        axes.set(title=f"{name} cost from pixel (3, 3)")
    figure.savefig("learned_cost.png")
    print("Saved learned_cost.png")
    return {"before": before, "after": after}


if __name__ == "__main__":
    main()
