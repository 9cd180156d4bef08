"""A new user's first calls. As a script it prints their seconds, from having imported torch."""

import importlib
import json
import time

import torch


def tour() -> tuple[float, float]:
    """The seconds to the first loss and gradient, and to the end. Each call has its gradient."""
    torch.manual_seed(0)
    start = time.perf_counter()
    otbatch = importlib.import_module("otbatch")
    cost = torch.rand(4, 16, 16, requires_grad=True)
    otbatch.solve(cost, reg=0.1, engine="numba").linear.sum().backward()
    first = time.perf_counter() - start

    x, y = torch.rand(8, 50, 3, requires_grad=True), torch.rand(8, 60, 3)
    otbatch.PointCloudLoss(0.01)(x, y).backward()
    otbatch.SamplesLoss(p=1)(x, y).sum().backward()

    tokens = torch.randn(8, 30, 64, requires_grad=True), torch.randn(8, 20, 64)
    otbatch.solve(otbatch.PointCloud(*tokens, "cosine"), reg=0.1).linear.sum().backward()

    scores = torch.randn(8, 50, 50, requires_grad=True)
    otbatch.normalize(scores, n_iter=5).square().sum().backward()

    otbatch.solve(cost, reg=0.1, unbalanced=1.0).plan.square().sum().backward()

    logits = torch.randn(2, 2, 64 * 64, requires_grad=True)
    images = logits.softmax(-1).unflatten(-1, (64, 64))
    otbatch.solve(otbatch.Grid((64, 64)), *images, reg=1.0).linear.sum().backward()
    return first, time.perf_counter() - start


if __name__ == "__main__":
    print(json.dumps(tour()))
