"""Partial transport on small dense costs, as in set prediction, against the balanced problem."""

from collections.abc import Iterator

import torch
from torch import Tensor

import otbatch

from .. import workloads
from ..cliffs import Comparison, Step
from ..workloads import Workload

_TARGET = 3.0


def _step(work: Workload, field: str, mask: Tensor | None, mass: float | None) -> Step:
    """The field, and its gradient in the costs for a random cotangent."""
    cotangent = torch.randn_like(work.leaf if field == "plan" else work.leaf[:, 0, 0])

    def step() -> tuple[Tensor, ...]:
        costs = work.leaf.detach().requires_grad_()
        solution = otbatch.solve(costs, b=mask, reg=work.reg, partial=mass)
        return torch.autograd.grad(getattr(solution, field), costs, cotangent)

    return step


def comparisons(device: torch.device) -> Iterator[Comparison]:
    square = workloads.sets("256 costs of 32 x 32", 256).to(device)
    ragged = workloads.sets("16 costs of 100 x up to 30", 16, 100, 30).to(device)
    targets = torch.linspace(1, 30, len(ragged), device=device).round()
    is_target = torch.arange(30, device=device) < targets[:, None]
    for work, mask, mass in ((square, None, 0.8), (square, None, 0.3), (ragged, is_target, 0.8)):
        for field in ("linear", "regularized", "plan"):
            yield Comparison(
                f"`partial={mass}` over balanced, `{field}`, {work.name}",
                _step(work, field, mask, mass),
                _step(work, field, mask, None),
                _TARGET if device.type == "cpu" else None,
            )
