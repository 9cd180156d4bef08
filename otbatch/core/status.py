"""What can go wrong with a sample, and how it is reported."""

import enum
import sys
import warnings
from collections.abc import Mapping, Sequence

from torch import Tensor


class Status(enum.IntFlag):
    """The flags in a ``status``, which is 0 for a sample without any.

    Test for one with ``(status & Status.INVALID) != 0``, or name them with ``Status(int(status))``.
    """

    NOT_CONVERGED = 1
    """The sample did not reach ``tol``. Its plan has exact row sums, and its losses are that
    plan's own. It is not reported if ``solve`` is given ``tol=0`` or ``unroll=True``."""
    MASS_MISMATCH = 2
    """Balanced masses differ by more than rounding. ``b`` was rescaled to the mass of ``a``."""
    EMPTY = 4
    """A side of a balanced problem has no mass. The loss and its gradient are 0. It is not reported
    if both sides are empty."""
    INFEASIBLE = 8
    """A bin whose mass must move has no partner at a finite cost, or ``partial`` is more than a
    side can move. The loss is NaN, and adds no gradient."""
    INVALID = 16
    """An input is out of its range, such as a NaN or -inf cost, a non-finite point, a negative or
    non-finite weight, a tensor ``reg <= 0``, an asymmetric cost in a divergence, or a class index.
    The warning says which. The loss is NaN, and adds no gradient."""


# Plain integers, for traced code and for kernels.
NOT_CONVERGED = Status.NOT_CONVERGED.value
MASS_MISMATCH = Status.MASS_MISMATCH.value
EMPTY = Status.EMPTY.value
INFEASIBLE = Status.INFEASIBLE.value
INVALID = Status.INVALID.value
FAILED = INFEASIBLE | INVALID


def flags_in(status: Tensor) -> list[Status]:
    """Those that any sample has."""
    distinct = status.unique().tolist()
    return [flag for flag in Status if any(own & flag for own in distinct)]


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

    So Python shows each cause once per line of your code.

    Attributes:
        status: The flag.
        samples: The batch index of each affected sample. Mapped dimensions come first.
        figures: Named lists with one number per affected sample.
    """


class OTError(_Report, ValueError):
    """Raised under ``check="raise"``. It has the attributes of ``OTWarning``."""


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
