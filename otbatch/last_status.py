"""The ``status`` that each loss module keeps of its last call, and how a loss brings it along."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import direct
from .arguments import AnyCost, Options
from .core.status import FAILED, NOT_CONVERGED
from .ops import private


def merged(statuses: Sequence[Tensor]) -> Tensor:
    """The first status, which is the problem's own, with the failures of the others added.

    The others come from a divergence: from its self terms, and from its check of the accuracy.
    """
    status = statuses[0]
    for other in statuses[1:]:
        status = status | (other & (NOT_CONVERGED | FAILED))
    return status


class SolvedLoss(NamedTuple):
    """A loss (...), and the statuses of the solves behind it."""

    value: Tensor
    statuses: tuple[Tensor, ...]
    """The arguments of ``merged``. There are none on the direct route, which takes only calls on a
    CPU in which no sample has a flag."""

    def status(self) -> Tensor:
        if self.statuses:
            return merged(self.statuses)
        return torch.zeros(private.unmapped(self.value).shape, dtype=torch.int32, device="cpu")


def solve_loss(
    output: str,
    cost: AnyCost,
    a: Tensor | None,
    b: Tensor | None,
    reg: float | Tensor,
    options: Options,
    general: Callable[[Any, Tensor | None, Tensor | None], SolvedLoss],
) -> SolvedLoss:
    """``direct.compute``, with the statuses that the general route finds if it runs."""
    found: list[tuple[Tensor, ...]] = []

    def value_alone(cost: AnyCost, a: Tensor | None, b: Tensor | None) -> Tensor:
        loss = general(cost, a, b)
        found.append(loss.statuses)
        return loss.value

    value = direct.compute(output, cost, a, b, reg, options, value_alone)
    return SolvedLoss(value, found[0] if found else ())


class KeepsStatus(nn.Module):
    """The base of the loss modules."""

    status: Tensor | None = None
    """The flags of ``Status`` for each sample of the last call, before any reduction.

    It is None before the first call, after a solve that raised, and in a deep copy. Under ``vmap``
    the mapped dimensions come first, and with ``chunk_size`` it covers the last chunk. Inside
    ``torch.compile``, a transform of ``torch.func`` leaves None, and activation checkpointing
    leaves it unchanged. So does ``nn.DataParallel``, which calls copies.
    """

    def _keep_status(self, status: Tensor | None) -> None:
        if not torch.compiler.is_compiling():
            if not private.is_in_backward():  # where checkpointing repeats earlier calls
                self.status = None if status is None else private.unmapped(status)
        elif torch.compiler.is_dynamo_compiling() and not private.is_exporting():
            from .ops.compiler import may_set_attributes

            if may_set_attributes():  # a transform's tensors cannot leave the graph
                self.status = None if private.may_be_transformed() else status

    def __getstate__(self) -> dict[str, Any]:
        """A status would tie a saved module to the device of its last call."""
        return {name: value for name, value in super().__getstate__().items() if name != "status"}
