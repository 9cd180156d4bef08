"""What a tuned engine offers. It decides nothing: ``routing`` calls it, and finishes its work."""

import os
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..algorithm.batch import Batch, Targets
from ..core.problem import Result, Settings
from ..costs.base import Reduce

# A forked child inherits no OpenMP threads. This is noted on import, long before any kernel loads.
FIRST_PROCESS = os.getpid()

# The best relative residual that is worth seeking in ``solve_system``, by the kernels' dtype.
SYSTEM_ACCURACY = {torch.float32: 1e-5, torch.float64: 1e-13}


class KernelError(RuntimeError):
    """A tuned engine's kernels cannot be compiled here."""


class Attempt(NamedTuple):
    result: Result
    declined: Tensor
    """The samples that are outside the engine's range. They have the status ``NOT_CONVERGED``, and
    their other fields mean nothing."""


class PulledBack(NamedTuple):
    in_a: Tensor | None
    """The gradient in the weights, 0 on the empty bins. It may be None unless it was asked for."""
    in_b: Tensor | None
    residual: Tensor
    """Of the adjoint system, over the mass."""
    declined: Tensor
    """The samples that are outside the engine's range. Their residual and gradients are 0."""


class Engine(Protocol):
    """A module of kernels. The last three are called only on a batch that it supports."""

    def reducers(self, settings: Settings) -> dict[torch.dtype, Reduce]:
        """Its passes over large clouds for these settings, by the dtype in which they compute."""

    def capacity(self, batch: Batch) -> int:
        """For how many sweeps it supports this batch; 0 if not at all."""

    def solve(self, batch: Batch, init: Tensor | None, budget: int) -> Attempt:
        """Run up to ``budget`` sweeps from ``g = init``.

        It gives a sample the status that ``algorithm.screening`` would, or declines it.
        """

    def solve_system(self, batch: Batch, g: Tensor, right: Tensor, accuracy: float) -> Tensor:
        """The general adjoint: v (B, m) with ``diag(P' 1) v - P' diag(1 / P 1) P v = right``.

        P is the plan of ``g`` with unit mass, and ``right`` has a zero sum and an L1 norm of 1. The
        engine aims at a residual of ``accuracy``, or as near as its dtype gets. Where it fails it
        returns 0. The caller checks the residual, so no mask is needed.
        """

    def pull_back(
        self,
        batch: Batch,
        f: Tensor,
        g: Tensor,
        seed: Tensor,
        of_linear: bool,
        in_weights: bool,
        targets: Targets,
    ) -> PulledBack:
        """The whole rule for ``seed`` times ``linear`` or else ``regularized``, fused.

        The gradients in the cost's two tensors go to ``targets``.
        """
