"""What a tuned engine offers. It decides nothing: ``routing`` calls it, and finishes its work."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..algorithm.batch import Batch, Samples, Targets
from ..algorithm.derivatives import Gradients, Needs
from ..core.problem import Optimum, Result, Settings
from ..costs.base import Passes

# A forked child inherits no OpenMP threads. This is noted on import, long before any kernel loads.
FIRST_PROCESS = os.getpid()

# In working sets: up to this many pairs, an engine may solve clouds without storing all of them.
# Beyond it, eight rows of a square cost outgrow the cache, and the tiles of a `Reduce` do better.
LARGEST_CLOUD = 64


class KernelError(RuntimeError):
    """One of a tuned engine's kernels cannot be compiled here."""


class Attempt(NamedTuple):
    result: Result
    declined: Tensor
    """The samples that are outside the engine's range. They have the status ``NOT_CONVERGED``, and
    their other outputs mean nothing."""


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
    """A module of kernels. All but the first two are called only on a batch that it supports."""

    def passes(self, settings: Settings) -> Passes:
        """Those that it has for these settings."""

    def capacity(self, batch: Batch) -> int:
        """For how many iterations it supports this batch; 0 if not at all."""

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
        """``evaluate`` for the plan or its logarithm, from unrolled iterations that it runs itself."""

    def extend(self, batch: Batch, f: Tensor, g: Tensor) -> Tensor | None:
        """Give the empty bins their potentials, in place. It returns what ``evaluate`` does."""

    def find_loose(self, batch: Batch, optimum: Optimum, output: str) -> Tensor | None:
        """At least the samples that ``algorithm.looseness`` would find; None if it cannot tell."""

    def pull_back(
        self, batch: Batch, vjp: Vjp, needs: Needs, targets: Targets
    ) -> PulledBack | None:
        """The whole rule, fused; or None if it has no kernel for this.

        The gradients in the cost's two tensors go to ``targets``. If the output ``is_sensitive``,
        each loose sample must be declined or incomplete; see ``algorithm.looseness``.
        """
