"""``topk`` and ``sample``, in iterations of the solve that they follow."""

from collections.abc import Iterator
from typing import Any

import torch

import otbatch

from ..measure import best_times, milliseconds, timed
from ..tables import against, print_header, print_row
from ..workloads import CELLS_REG, cells


def _problems(device: torch.device) -> Iterator[tuple[str, tuple[Any, ...], float]]:
    x, y = (own.to(device) for own in cells(20_000, 50))
    yield "20,000 cells in 50 dimensions", (otbatch.PointCloud(x, y),), CELLS_REG
    for d, reg in ((2, 2e-4), (3, 5e-3)):
        cloud = otbatch.PointCloud(*torch.rand(2, 20_000, d, device=device))
        yield f"20,000 uniform points in {d}-D", (cloud,), reg
    a, b = torch.rand(2, 128**2, device=device).softmax(-1).view(2, 128, 128)
    yield "`Grid((128, 128))`", (otbatch.Grid((128, 128)), a, b), 8.0
    yield "A dense cost of 6,000 cells", (torch.cdist(x[:6000], y[:6000]).square(),), CELLS_REG


def _figures(inputs: tuple[Any, ...], reg: float) -> list[float]:
    """The seconds of a mean iteration, of ``topk(10)``, and of a draw for each row."""
    otbatch.solve(*inputs, reg=reg, n_iter=2, check="ignore")  # which loads the kernels
    seconds, solution = timed(lambda: otbatch.solve(*inputs, reg=reg, check="raise"))
    rows = solution.topk(1).indices.numel()
    times = best_times(lambda: solution.topk(10), lambda: solution.sample(rows), least=2)
    return [seconds / int(solution.n_iter), *times]


def run(device: torch.device) -> None:
    header = ["Problem", "An iteration, ms", "`topk(10)`", "`sample(n)`"]
    print_header("Picking from the plan, in iterations", header)
    torch.manual_seed(0)
    for name, inputs, reg in _problems(device):
        iteration, *times = _figures(inputs, reg)
        ratios = (against(seconds / iteration, 5, at_most=True) for seconds in times)
        print_row([name, milliseconds(iteration), *ratios])
