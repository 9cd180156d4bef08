"""Cluster handwritten digits into equal parts, with the images divided among processes.

torchrun --standalone --nproc-per-node 2 examples/balanced_clusters.py

Each rank holds different digits. Balancing its images alone spreads them over all the clusters.
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import normalize as unit_length
from torch.nn.functional import one_hot

import otbatch

CLUSTERS = 10


def total(values: Tensor) -> Tensor:
    """Over the ranks."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def cluster(images: Tensor, centres: Tensor, steps: int, group: dist.ProcessGroup | None) -> Tensor:
    """Each image's cluster, after alternating balanced assignments and their means."""
    for _ in range(steps):
        targets = otbatch.normalize(images @ centres.T, temperature=0.05, n_iter=10, group=group)
        centres = unit_length(total(targets.T @ images))
    return targets.argmax(-1)


def main(quick: bool = False) -> float:
    images, labels = (torch.tensor(t) for t in load_digits(return_X_y=True))
    images = unit_length((images - images.mean(0)).float())
    centres, rank, size = images[100 : 100 + CLUSTERS], 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, size = dist.get_rank(), dist.get_world_size()
    own = labels % size == rank

    purities = {}
    for name, group in (("each rank alone", None), ("all ranks", dist.group.WORLD)):
        chosen = cluster(images[own], centres, 10 if quick else 40, group)
        counts = total(one_hot(chosen, CLUSTERS).T @ one_hot(labels[own], 10))
        sizes, purities[name] = counts.sum(1), float(counts.amax(1).sum() / len(images))
        if rank == 0:
            print(
                f"Balanced over {name}: clusters of {sizes.min()} to {sizes.max()} images, "
                f"{purities[name]:.1%} of them of their cluster's commonest digit"
            )
    if dist.is_initialized():
        dist.destroy_process_group()
    return purities["all ranks"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(**vars(parser.parse_args()))
