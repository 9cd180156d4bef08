"""What it costs to check the sensitive outputs, and to refine the samples that need it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import otbatch

from .contenders import installed
from .measure import best_times, milliseconds, progress
from .tables import against, print_table
from .workloads import WORKLOADS

_UNCHECKED = 1.01e-4  # the tightest tol that asks for speed instead

Step = Callable[..., object]


def _with_gradient(loss: Callable[..., Tensor], leaf: Tensor) -> Step:
    def step(**options: float) -> object:
        own = leaf.detach().requires_grad_()
        return torch.autograd.grad(loss(own, **options).sum(), own)

    return step


def _steps(device: torch.device) -> dict[str, Step]:
    torch.manual_seed(0)
    steps: dict[str, Step] = {}
    for name in ("digits", "grid") if installed("mlxtend") else ("digits",):
        work = WORKLOADS[name]().to(device)
        for objective in ("linear", "regularized"):
            steps[f"{work.name}, `{objective}`"] = functools.partial(work.solve, objective)

    grid, heatmaps = otbatch.Grid((64, 64)), torch.randn(2, 8, 64, 64, device=device)
    target = heatmaps[1].flatten(1).softmax(-1).view_as(heatmaps[1])
    steps["8 noisy heatmaps of 64 x 64, `linear`"] = _with_gradient(
        lambda logits, **own: otbatch.SinkhornLoss(grid, 1.0, from_logits=True, **own)(
            logits, target
        ),
        heatmaps[0],
    )

    x = torch.rand(64, 50, 2, device=device)
    near = otbatch.PointCloud(x, x + 0.02 * torch.randn_like(x))
    steps["64 near permutations of 50 points, in the weights"] = _with_gradient(
        lambda a, **own: otbatch.solve(near, a, reg=0.005, **own).linear,
        torch.full((64, 50), 0.02, device=device),
    )

    y = torch.rand(500, 3, device=device)
    for noise in (1e-2, 1e-4):
        steps[f"`SamplesLoss()` on 500 points that are {noise:g} apart"] = _with_gradient(
            lambda x, **own: otbatch.SamplesLoss(**own)(x, y), y + noise * torch.randn_like(y)
        )
    return steps


def run(device: torch.device) -> None:
    rows = []
    for name, step in _steps(device).items():
        progress(f"-- sensitive: {name}")
        step()  # compiles
        checked, unchecked = best_times(step, functools.partial(step, tol=_UNCHECKED), least=3)
        ratio = against(checked / unchecked, None)
        rows.append([name, milliseconds(checked), milliseconds(unchecked), ratio])
    print_table("Sensitive outputs", ["Step", "Default, ms", "Unchecked, ms", "Ratio"], rows)
