"""Learn to sort images of digits, from nothing but the right order of each hand of five.

A network gives each image a key. ``normalize`` turns a hand's keys into a soft permutation, and the
loss is the likelihood of the true one. The keys end up ordered as the digits are.
"""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import otbatch

HAND, TRAINING = 5, 1500


def deal(labels: Tensor, hands: int) -> tuple[Tensor, Tensor]:
    """Hands of images that show different digits, and each image's place in the right order."""
    digits = torch.rand(hands, 10).argsort(-1)[:, :HAND]
    shows_digit = labels == digits.reshape(-1, 1)
    return shows_digit.float().multinomial(1).view(hands, HAND), digits.argsort(-1).argsort(-1)


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.data).float() / 16, torch.tensor(data.target)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1)
    )
    positions = torch.linspace(-1, 1, HAND)

    held_out, true_places = deal(labels[TRAINING:], 1000)
    held_out = images[TRAINING:][held_out]

    def share_sorted() -> float:
        places = model(held_out)[..., 0].argsort(-1).argsort(-1)
        return float((places == true_places).all(-1).float().mean())

    result = {"before": share_sorted()}
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(1, 301 if quick else 2001):
        hands, places = deal(labels[:TRAINING], 64)
        # The best hard permutation of these scores sorts the keys.
        scores = model(images[hands]) * positions
        gumbel_noise = -torch.empty_like(scores).exponential_().log()
        logs = otbatch.normalize(scores + gumbel_noise, n_iter=20, log=True)
        loss = -logs.gather(-1, places[..., None]).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.3f}, {share_sorted():.0%} sorted")
    result["after"] = share_sorted()
    print(f"Held-out hands in the right order: {result['before']:.0%}, then {result['after']:.0%}")

    shown = held_out[:6]
    soft_sorted = otbatch.normalize(model(shown).detach() * positions).mT @ shown
    figure = Figure((7, 4), layout="constrained")
    panels = {"Held-out hands": shown, "Times their soft permutations": soft_sorted}
    for axes, (title, panel) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        framed = torch.nn.functional.pad(panel.view(-1, HAND, 8, 8), (1, 1, 2, 2))
        rows = framed.transpose(1, 2).flatten(2)
        axes.imshow(rows.flatten(0, 1), cmap="gray_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("sorting_digits.png")
    print("Saved sorting_digits.png")
    return result


if __name__ == "__main__":
    main()
