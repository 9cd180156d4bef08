"""Train an autoencoder on digits, with the Sinkhorn divergence between images as its only loss."""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import otbatch


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    images = torch.tensor(load_digits().images).float()
    train, test = images[:1500], images[1500:]
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10)),
        *(nn.Linear(10, 128), nn.GELU(), nn.Linear(128, 64), nn.Unflatten(1, (8, 8))),
    )
    # reg is in squared pixels.
    criterion = otbatch.SinkhornLoss(
        otbatch.Grid((8, 8)), 0.5, objective="divergence", from_logits=True, normalize=True
    )
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(1, 5 if quick else 61):
        for batch in train[torch.randperm(len(train))].split(100):
            optimiser.zero_grad()
            criterion(model(batch / 16), batch).backward()
            optimiser.step()
        with torch.no_grad():
            held_out = float(criterion(model(test / 16), test))
        if epoch % 10 == 0:
            print(f"epoch {epoch}: held-out divergence {held_out:.3f}")
    baseline = float(criterion(train.mean(0).log(), test))
    print(f"Held-out divergence: {held_out:.3f}. The mean training image gets {baseline:.3f}.")

    rebuilt = model(test[:12] / 16).flatten(1).softmax(-1).view(-1, 8, 8).detach()
    figure = Figure((9, 2), layout="constrained")
    for axes, image in zip(figure.subplots(2, 12).flat, [*test[:12], *rebuilt], strict=True):
        axes.imshow(image, cmap="gray_r")
        axes.set_axis_off()
    figure.suptitle("Held-out digits, and below them their reconstructions")
    figure.savefig("autoencoder.png")
    print("Saved autoencoder.png")
    return {"held out": held_out, "baseline": baseline}


if __name__ == "__main__":
    main()
