"""Predict the set of a digit's darkest pixels, as points with confidences.

The sets differ in size, and those of faint images are empty. Unbalanced transport makes a missed
point and a false detection each cost something.
"""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import otbatch

SLOTS, DARK = 24, 14.5


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    images = torch.tensor(load_digits().data).float()
    images[::5] *= 0.5  # nothing in these is dark
    # Each target is padded to the largest, and a mask says which of its points are real.
    darkness, places = images.topk(int((images > DARK).sum(-1).max()))
    targets, masks = torch.stack([places % 8, places // 8], -1).float(), darkness > DARK

    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 3 * SLOTS))
    homes = torch.rand(SLOTS, 2) * torch.tensor([4.0, 7.0]) + torch.tensor([1.5, 0.0])

    def predict(batch: Tensor) -> tuple[Tensor, Tensor]:
        outputs = model((images[batch] / 16) ** 4).view(-1, SLOTS, 3)
        return homes + outputs[..., :2], outputs[..., 2].sigmoid()

    criterion = otbatch.PointCloudLoss(0.5, unbalanced=2.0, tol=1e-3)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(1, 4 if quick else 26):
        for batch in torch.randperm(1500).split(100):
            points, confidences = predict(batch)
            # As a mask the targets would have mass 1 in all; as floats each point has mass 1.
            loss = criterion(points, targets[batch], confidences, masks[batch].float())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if epoch % 5 == 0:
            print(f"epoch {epoch}: loss {loss.item():.2f}")

    test = torch.arange(1500, len(images))
    points, confidences = (t.detach() for t in predict(test))
    counts, predicted = masks[test].sum(-1).float(), confidences.sum(-1)
    result = {
        "count error": float((predicted - counts).abs().mean()),
        "of the median count": float((counts - counts.median()).abs().mean()),
        "mass on empty targets": float(predicted[counts == 0].mean()),
    }
    print("Held out:", ", ".join(f"{name} {value:.2f}" for name, value in result.items()))

    figure = Figure((10, 2.2), layout="constrained")
    for k, axes in enumerate(figure.subplots(1, 6)):
        axes.scatter(*targets[test[k], masks[test[k]]].T, s=150, marker="s", color="lightgrey")
        axes.scatter(*points[k].T, s=40 * confidences[k], color="C3")
        axes.set(xlim=(-1, 8), ylim=(8, -1), xticks=[], yticks=[], aspect="equal")
    figure.suptitle("Held-out targets (grey) and predictions (red, sized by confidence)")
    figure.savefig("set_prediction.png")
    print("Saved set_prediction.png")
    return result


if __name__ == "__main__":
    main()
