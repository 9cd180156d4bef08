"""The lines that a long loop writes to the logger ``otbatch``, to show that it does not hang.

A solve can have several loops in turn, such as one for each coarser problem. Each has its own log,
and counts its iterations from 0. A line is written between iterations, so a slow one delays it.

Torch's loops quote the largest error among the samples that are being iterated, or none if values
may not be read. Numba's kernels quote the sample with the most iterations, and count the samples
that are left only roughly.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

PERIOD = 2.0
"""The seconds before a loop's first line, and between its lines."""

_LOGGER = logging.getLogger("otbatch")
_IS_VERBOSE = ContextVar("is_verbose", default=False)


class ProgressLog:
    """The log of one loop. Nested loops each have their own, so a quick inner one stays silent.

    Args:
        task: What the loop does.
        size: How many samples it has, or else how many of ``unit``.
    """

    def __init__(self, task: str, size: int, unit: str = "samples") -> None:
        self._task, self._size, self._unit = task, size, unit
        self._is_verbose = _IS_VERBOSE.get()
        self._start = self._last = time.monotonic()
        self.waiting = 0
        """How many samples are in the chunks after the present one."""

    def is_due(self) -> bool:
        """Whether it is time for a line, and anyone listens."""
        is_time = time.monotonic() - self._last >= PERIOD
        return is_time and (self._is_verbose or _LOGGER.isEnabledFor(logging.INFO))

    def write(self, left: int, iteration: int = 0, error: float | None = None) -> None:
        """Write a line, without the figures that are not given."""
        self._last = time.monotonic()
        line = f"{self._task}, after {self._last - self._start:.0f} s: "
        if iteration:
            line += f"iteration {iteration}, "
        if error is not None:
            line += f"error {error:.1e}, "
        line += f"{left + self.waiting} of {self._size} {self._unit} left"
        _LOGGER.info(line)
        if self._is_verbose:
            print(line, flush=True)

    def write_chunk(self, iteration: int, errors: Tensor, running: Tensor, may_read: bool) -> None:
        """Write the largest error of the samples that are running, if values may be read."""
        if not may_read:
            self.write(running.numel(), iteration)
        elif left := int(running.sum()):
            self.write(left, iteration, float(errors.detach().where(running, 0).max()))


def printing_if(verbose: bool) -> contextlib.AbstractContextManager[None]:
    """A context in which the lines are also printed. A compiled graph cannot hold one."""
    is_printed = verbose and not torch.compiler.is_compiling()
    return _printing() if is_printed else contextlib.nullcontext()


@contextlib.contextmanager
def _printing() -> Iterator[None]:
    token = _IS_VERBOSE.set(True)
    try:
        yield
    finally:
        _IS_VERBOSE.reset(token)
