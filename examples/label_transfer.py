"""Carry labels from one large set of feature vectors to another that was measured differently.

The features are patches of 4 x 4 pixels from scikit-learn's two sample photos, labelled by the
photo and the third of it that they come from. Half of them lose their labels, and are seen in a
dimmer and warmer light. The photos are by danielbuechele and vultilion, under CC BY 2.0; see
``load_sample_images``.
"""

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor

import otbatch

PATCH, BANDS = 4, 3
NEIGHBOURS = 10
REG = 0.1  # a fiftieth of a typical squared distance between two patches


def labelled_patches() -> tuple[Tensor, Tensor]:
    """The patches (n, pixels, 3), and their labels."""
    photos = torch.stack([torch.tensor(own / 255).float() for own in load_sample_images().images])
    patches = photos.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(-2).mT
    count, height, width = patches.shape[:3]
    labels = BANDS * torch.arange(count)[:, None] + BANDS * torch.arange(height) // height
    return patches.flatten(0, 2), labels.repeat_interleave(width)


def vote(weights: Tensor, labels: Tensor) -> Tensor:
    """The label with the most weight in each row."""
    return (weights[..., None] * torch.nn.functional.one_hot(labels)).sum(1).argmax(-1)


def main(quick: bool = False) -> dict[str, float]:
    torch.manual_seed(0)
    patches, labels = labelled_patches()
    known, unknown = torch.randperm(len(patches))[: 2000 if quick else None].chunk(2)
    atlas = patches[known].flatten(1)
    queries = (patches[unknown] * torch.tensor([0.6, 0.5, 0.4]) + 0.1).flatten(1)
    print(f"{len(queries)} queries and {len(atlas)} labelled vectors, of {atlas.shape[1]} features")

    # The plan has an entry for every pair, and is never formed.
    solution = otbatch.solve(otbatch.PointCloud(queries, atlas), reg=REG)
    masses, matches = solution.topk(NEIGHBOURS)

    distances = (torch.cdist(part, atlas) for part in queries.split(1000))
    nearest = torch.cat([own.topk(NEIGHBOURS, largest=False).indices for own in distances])
    guesses = {
        "nearest neighbours": vote(torch.ones(nearest.shape), labels[known][nearest]),
        "transport": vote(masses, labels[known][matches]),
    }
    accuracies = {
        name: float((own == labels[unknown]).float().mean()) for name, own in guesses.items()
    }
    for name, accuracy in accuracies.items():
        print(f"  right by {name}: {accuracy:.0%}")
    return accuracies


if __name__ == "__main__":
    main()
