"""What can go wrong with a sample, and how it is reported."""

import enum
import sys
import warnings
from collections.abc import Mapping, Sequence

from torch import Tensor


class Status(enum.IntFlag):
    """The flags in ``Solution.status``, which is 0 for a sample without any."""

    NOT_CONVERGED = 1
    MASS_MISMATCH = 2
    EMPTY = 4
    INFEASIBLE = 8
    INVALID = 16


# Plain integers, for traced code and for kernels.
NOT_CONVERGED = Status.NOT_CONVERGED.value
MASS_MISMATCH = Status.MASS_MISMATCH.value
EMPTY = Status.EMPTY.value
INFEASIBLE = Status.INFEASIBLE.value
INVALID = Status.INVALID.value
FAILED = INFEASIBLE | INVALID


class _Report(Exception):
    def __init__(
        self,
        message: str,
        status: Status | None = None,
        samples: Sequence[tuple[int, ...]] = (),
        figures: Mapping[str, list[float]] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.samples = list(samples)
        self.figures = dict(figures or {})


class OTWarning(_Report, UserWarning):
    """Issued under ``check="warn"``, with one constant text per cause.

    Attributes:
        status: The cause.
        samples: The batch index of each affected sample. Mapped dimensions come first.
        figures: Named lists with one number per affected sample.
    """


class OTError(_Report, ValueError):
    """Raised under ``check="raise"``. It has the attributes of :class:`OTWarning`."""


CAUSES = {
    Status.INVALID: (
        "INVALID: a sample has a NaN or -inf cost, a non-finite point or weight, a negative "
        "weight, reg <= 0, or an asymmetric cost in a divergence. Its loss is NaN and it adds no "
        "gradient. Correct the input, or mask those points."
    ),
    Status.INFEASIBLE: (
        "INFEASIBLE: a point with mass has no partner at a finite cost, or partial is more than a "
        "side can move. That sample's loss is NaN and it adds no gradient. Allow a pair, lower "
        "partial, or pass unbalanced=."
    ),
    Status.EMPTY: (
        "EMPTY: one side of a sample has no mass. Its loss and gradient are 0. Pass unbalanced= "
        "to make that cost something."
    ),
    Status.MASS_MISMATCH: (
        "MASS_MISMATCH: a and b have different masses, so b was rescaled to the mass of a. "
        "Normalise both, or pass unbalanced=."
    ),
    Status.NOT_CONVERGED: (
        "NOT_CONVERGED: a sample did not reach tol within n_iter iterations, so its loss is "
        "approximate. Raise n_iter, reg or tol, and check that infinite costs leave a valid plan. "
        "If its error is already small, the costs that it pays are too large against reg for the "
        "arithmetic to resolve: raise reg or lower those costs."
    ),
}
ADJOINT_CAUSE = (
    "NOT_CONVERGED: a sample's derivative did not reach its accuracy within the budget, so its "
    "gradient is approximate. Raise n_iter, reg or tol."
)
ACCURACY_CAUSE = (
    "NOT_CONVERGED: a sample is within tol, but its potentials or its divergence need more "
    "accuracy than the budget gave, and are approximate. Raise n_iter or reg."
)

_SHOWN = 5  # samples quoted in an error's text


def report(
    check: str, cause: Status, affected: Tensor, figures: Mapping[str, Tensor], text: str
) -> None:
    """Warn or raise if any sample is ``affected``. Figures broadcast against that mask."""
    if not affected.any():
        return
    samples = [tuple(index) for index in affected.nonzero().tolist()]
    numbers = {name: t.expand(affected.shape)[affected].tolist() for name, t in figures.items()}
    if check == "warn":
        warnings.warn(OTWarning(text, cause, samples, numbers), stacklevel=_caller_depth())
        return
    quoted = "; ".join(
        f"{list(index)}: " + ", ".join(f"{name} = {row[k]:.6g}" for name, row in numbers.items())
        for k, index in enumerate(samples[:_SHOWN])
    )
    count = f"{len(samples)} of {affected.numel()} samples"
    raise OTError(f"{text} This affects {count}. Sample {quoted}.", cause, samples, numbers)


def _caller_depth() -> int:
    """The stack level, seen from ``report``, of the first frame outside otbatch and torch."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("otbatch", "torch"):
            break
        frame, depth = frame.f_back, depth + 1
    return depth
