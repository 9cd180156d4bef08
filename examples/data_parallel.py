"""Train a digit classifier and its cost between classes, under DistributedDataParallel.

torchrun --standalone --nproc-per-node 2 examples/data_parallel.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn

import otbatch

TRAIN = 1440  # images, which divide evenly among most numbers of processes


class Trainee(nn.Module):
    """The loss is inside the wrapped module, so that the cost's gradient is averaged too."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.classifier = nn.Linear(64, 10)
        self.criterion = otbatch.SinkhornLoss(
            nn.Parameter(1 - torch.eye(10)), 0.2, from_logits=True
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        smoothed = 0.9 * nn.functional.one_hot(labels, 10) + 0.01
        # Left alone a learned cost would sink for ever, so it is tied to its start.
        tether = (self.criterion.cost - (1 - torch.eye(10))).square().sum()
        return self.criterion(self.classifier(images), smoothed) + tether


def main(quick: bool = False, gradients_file: Path | None = None) -> float:
    images, labels = (torch.tensor(t) for t in load_digits(return_X_y=True))
    images, rank, size = images.float() / 16, 0, 1
    model = trainee = Trainee()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, size = dist.get_rank(), dist.get_world_size()
        model = nn.parallel.DistributedDataParallel(trainee)

    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(60 if quick else 300):
        optimiser.zero_grad()
        loss = model(images[rank:TRAIN:size], labels[rank:TRAIN:size])
        loss.backward()
        if rank == 0 and step == 0 and gradients_file:
            torch.save({name: p.grad for name, p in trainee.named_parameters()}, gradients_file)
        if rank == 0 and step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
        optimiser.step()

    accuracy = float(
        (trainee.classifier(images[TRAIN:]).argmax(-1) == labels[TRAIN:]).float().mean()
    )
    if rank == 0:
        print(f"Held-out accuracy with {size} process(es): {accuracy:.1%}")
    if dist.is_initialized():
        dist.destroy_process_group()
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--gradients-file", type=Path, help="save the first step's gradients here")
    main(**vars(parser.parse_args()))
