"""The contract of a tuned engine. It decides nothing: ``routing`` calls it, and finishes its work.

An engine need not cover everything, and the torch engine does the rest:

- Its ``offer`` says which calls it supports. A function may return None where it has no kernel.
- It may *decline* single samples, which are outside the range in which its kernels are accurate.
  The torch engine then solves those in float64, and also computes their outputs and gradients.
- It need not compute anything on *empty* bins, which are the rows and columns of weight 0.
- A sample that it leaves above ``tol`` goes on in the torch engine, as far as ``n_iter`` allows.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..algorithm.batch import Batch, Samples, Targets
from ..algorithm.derivatives import LOSSES, Gradients, Needs
from ..core.problem import Optimum, Result, Settings
from ..costs.base import Passes

# A forked child inherits no OpenMP threads. This is noted on import, long before any kernel loads.
FIRST_PROCESS = os.getpid()

VECTORS = (*LOSSES, "potentials")
"""The outputs whose cotangents are numbers or vectors. Their gradients need not visit each pair."""


class KernelError(RuntimeError):
    """One of a tuned engine's kernels cannot be compiled here."""


class Facts(NamedTuple):
    """All that a call's route depends on. The number of samples counts only if it is huge."""

    settings: Settings
    device: torch.device
    n: int
    m: int
    working_set: int
    """How many numbers may be held at once on the device; see ``core.memory``."""
    least_reg: float
    """On a grid, the least positive ``reg`` if that is known. Otherwise 0."""
    has_exact_products: bool
    """Whether float32 matrix products have their full precision, or can be given it."""
    is_huge: bool
    """Whether the batch would need many chunks if each sample's system were factorised."""

    @property
    def pairs(self) -> int:
        """The size of one sample's cost, on the rank that has the most of it."""
        return max(self.n, *self.settings.shards, 1) * self.m


class Step(NamedTuple):
    """A small call's result on the direct route, which skips the operators; see ``direct``."""

    value: np.ndarray
    pull_back: Callable[[np.ndarray, Sequence[bool]], list[np.ndarray | None] | None]
    """From a cotangent to the gradients that are needed of those in x, y, a and b. It gives None
    if the general route must compute them."""


class SmallCall(NamedTuple):
    """A checked call for the direct route, without its tensors."""

    run: Callable[..., Step | None]
    """``run(call, x, y, a, b)``, on arrays that have an entry for every sample or a single one. It
    gives None if the general route would do more for any sample than run the kernels."""
    output: str
    settings: Settings
    shape: tuple[int, ...]
    n: int
    m: int
    budget: int
    tighter_tols: tuple[float, ...]


class Offer(NamedTuple):
    """What an engine can do for a call."""

    iterations: int
    """How many it can run on a sample. 0 if it has no kernel for the call."""
    passes: Passes | None = None
    """Over large clouds, for the torch engine's loop."""
    cloud_pairs: float | None = None
    """For a grid that it can also take as the cloud of its cells: the most pairs of cells with
    mass for which that is faster."""
    run_step: Callable[..., Step | None] | None = None
    """A ``SmallCall.run``, if it has one."""


NO_OFFER = Offer(0)


class Attempt(NamedTuple):
    result: Result
    declined: Tensor
    """The samples that are outside the engine's range. They have the status ``NOT_CONVERGED``, and
    their other fields mean nothing."""


class Vjp(NamedTuple):
    """An output of a solved batch, and the cotangents of its vector-Jacobian product."""

    output: str
    f: Tensor
    g: Tensor
    is_tuned: Tensor
    """As in ``Result``. An engine may decline the other samples unseen."""
    start: Tensor | None
    """As in ``Optimum``."""
    cotangents: Sequence[Tensor]
    values: Tensor | None
    """Those of ``apply``."""

    def select(self, samples: Samples) -> "Vjp":
        cotangents = [cotangent[samples] for cotangent in self.cotangents]
        values = None if self.values is None else self.values[samples]
        f, g, is_tuned = self.f[samples], self.g[samples], self.is_tuned[samples]
        start = None if self.start is None else self.start[samples]
        return Vjp(self.output, f, g, is_tuned, start, cotangents, values)


def lacks_potentials(vjp: Vjp, needs: Needs) -> Tensor | None:
    """The samples with an empty bin on a side whose gradient is wanted; None if there is none."""
    lacking = None
    for needed, potential in ((needs.a, vjp.f), (needs.b, vjp.g)):
        # This test is the quicker, though a failed sample's NaN also gets past it.
        if needed and not potential.max().item() < math.inf:
            own = potential.isposinf().any(-1)
            lacking = own if lacking is None else lacking | own
    return lacking if lacking is not None and lacking.any() else None


class PulledBack(NamedTuple):
    gradients: Gradients
    """Those that are needed, but for the cost's tensors."""
    residual: Tensor
    """Of the adjoint system, relative to its size."""
    declined: Tensor
    """The samples that are outside the engine's range. Their residual and gradients are 0."""
    incomplete: Tensor | None
    """The samples whose gradients in the weights may be wrong, if there can be any."""


class Engine(Protocol):
    """A module of kernels. Its other functions are called only after an ``offer`` of iterations."""

    def offer(self, facts: Facts) -> Offer:
        """It is asked once for each set of facts."""

    def solve(self, batch: Batch, init: Tensor | None, budget: int) -> Attempt:
        """Run up to ``budget`` iterations from ``g = init``.

        It gives a sample the status that ``algorithm.screening`` would, or declines it.
        """

    def evaluate(
        self, batch: Batch, output: str, f: Tensor, g: Tensor, values: Tensor | None, out: Tensor
    ) -> Tensor | None:
        """Write the plan, its logarithm, or its product with ``values`` to ``out``.

        Return the samples that it declines, or None if it has no kernel for this.
        """

    def unpadded(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """As ``algorithm.padding.unpadded``, or None if it has no kernel for this."""

    def normalize(self, batch: Batch, output: str, out: Tensor) -> Tensor | None:
        """``evaluate`` for the plan or its logarithm, after unrolled iterations."""

    def extend(self, batch: Batch, f: Tensor, g: Tensor) -> Tensor | None:
        """Give the empty bins their potentials, in place. It returns what ``evaluate`` does."""

    def find_loose(
        self, batch: Batch, optimum: Optimum, output: str, tighter_tols: tuple[float, ...]
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """``f``, ``g``, and at least the samples in which ``algorithm.looseness`` finds them loose.

        A sample is *loose* if it is within ``tol``, but its potentials may be too far off for this
        output. It is first iterated to each of ``tighter_tols``, until it no longer is. The result
        is None if there is no kernel for this.
        """

    def pull_back(
        self,
        batch: Batch,
        vjp: Vjp,
        needs: Needs,
        targets: Targets,
        tighter_tols: tuple[float, ...],
    ) -> PulledBack | None:
        """The gradients of ``algorithm.derivatives``, or None if it has no kernel for this.

        Those in the cost's two tensors go to ``targets``. A target that samples do not share starts
        uninitialised, so every entry of it must be written. If the output ``is_sensitive``, each
        loose sample must be declined or incomplete, or be iterated as in ``find_loose``.
        """
