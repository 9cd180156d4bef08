"""Print the seconds from having imported torch to a first loss and gradient."""

import importlib
import time

import torch

if __name__ == "__main__":
    start = time.perf_counter()
    otbatch = importlib.import_module("otbatch")
    cost = torch.rand(4, 16, 16, requires_grad=True)
    otbatch.solve(cost, reg=0.1, engine="numba").linear.sum().backward()
    print(time.perf_counter() - start)
