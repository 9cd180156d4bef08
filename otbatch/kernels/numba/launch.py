"""Run a kernel on a batch: its inputs as arrays, its threads, and their memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Table
from ...algorithm.marginals import marginals
from ...core.problem import Settings
from ...costs.base import working_set
from ...costs.separable import WIDEST_BLOCK
from . import scratch
from .blocks import DENSE, GRID, KINDS, limits_of, padded
from .grid.lattice import make_lattice
from .inputs import Inputs
from .simd import LANES
from .team import Team
from .threads import PAIRS_PER_RETURN, Watch, openmp, share_out, thread_count, watch_for_interrupts

# The pairs that one sample may visit, during which Ctrl-C cannot stop it: about a second.
_UNINTERRUPTED = 8 * PAIRS_PER_RETURN
_LEAST_PART = 2**17  # pairs: a shorter pass is over before another thread has started
# A large cloud stores a working set of its pairs, for each so many of its dimensions: they make
# the other pairs dearer to compute again.
_AXES_PER_WORKING_SET = 8
_MOST_WORKING_SETS = 8

NUMPY: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


def kernel_dtype(settings: Settings) -> torch.dtype:
    """That of the kernels' arithmetic."""
    return torch.float64 if settings.kind == "grid" else settings.dtype


def sweep_cost(batch: Batch) -> int:
    """In pairs, with what the padding and the vector work around the products are worth."""
    n, m, settings = batch.a.shape[1], batch.b.shape[1], batch.settings
    per_row = m
    if settings.kind == "grid":  # a longer axis is tiled
        per_row = 4 * sum(min(size, WIDEST_BLOCK) for size in settings.cost_integers)
    return (n + LANES) * (4 * LANES + per_row)


def as_array(tensor: Tensor, dtype: Any) -> np.ndarray:
    """A contiguous array. Of rows that only repeat it has the first, and kernels know that."""
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4:
        tensor = tensor.float()  # NumPy lacks most of these types
    array = tensor.numpy(force=True)
    return np.ascontiguousarray(array if array.strides[0] else array[:1], dtype)


def index_of(table: Table | None, samples: int) -> np.ndarray:
    if table is None or table.entries.shape[0] == 1:
        return np.zeros(samples, np.int64)
    return np.arange(samples) if table.is_whole else np.ascontiguousarray(table.index.numpy())


def needs_team(batch: Batch) -> bool:
    """Whether a sample is too large for each thread to hold one."""
    return batch.settings.kind != "grid" and batch.pairs > working_set(batch.a)


def sweeps_between_interrupts(batch: Batch) -> int:
    """The most that a sample may take. A large one can be stopped between them."""
    if batch.pairs > working_set(batch.a):
        return batch.settings.n_iter
    return _UNINTERRUPTED // ((batch.a.shape[1] + LANES) * (batch.b.shape[1] + 4 * LANES))


def _team_size(batch: Batch) -> int:
    """How many threads share each sample; 0 if each takes samples of its own."""
    threads = torch.get_num_threads()
    if batch.settings.kind == "grid" or not (len(batch) < threads or needs_team(batch)):
        return 0
    size = min(threads, batch.a.shape[1] // LANES, batch.pairs // _LEAST_PART) if openmp() else 1
    if needs_team(batch):
        return max(size, 1)
    return size if size > len(batch) else 0


class Launch:
    """A batch, as the kernels read it."""

    def __init__(self, batch: Batch) -> None:
        self._batch, settings, samples = batch, batch.settings, len(batch)
        self.dtype = dtype = NUMPY[kernel_dtype(settings)]
        self.inputs = Inputs(
            kind=DENSE if settings.kind == "scores" else KINDS.index(settings.kind),
            x=batch.x and as_array(batch.x.entries, dtype),
            x_index=batch.x and index_of(batch.x, samples),
            y=batch.y and as_array(batch.y.entries, dtype),
            y_index=batch.y and index_of(batch.y, samples),
            a=as_array(batch.a, dtype),
            b=as_array(batch.b, dtype),
            reg=as_array(batch.reg, np.float64),
            is_transposed=False,
        )
        rows, columns = marginals(settings)
        self.softness = rows.softness, columns.softness
        self._team_size = _team_size(batch)
        self.threads = 1 if self._team_size else thread_count(samples, batch.pairs)
        """How many take samples."""

    def transposed(self) -> Inputs:
        inputs = self.inputs._replace(a=self.inputs.b, b=self.inputs.a)
        if inputs.y is None:
            return inputs._replace(is_transposed=True)
        return inputs._replace(
            x=inputs.y, x_index=inputs.y_index, y=inputs.x, y_index=inputs.x_index
        )

    def run(
        self,
        kernel: Any,
        arguments: Sequence[tuple[Any, ...]],
        sweeps: int = 1,
        inputs: Inputs | None = None,
        is_soft: bool = False,
        stores: bool = True,
        channels: int = 0,
        fixed: bool = False,
    ) -> None:
        """Run ``kernel(cursor, setting, *arguments[thread])`` until all the samples are done.

        Args:
            sweeps: The most that a sample takes.
            inputs: In place of the batch's own.
            is_soft: Whether the kernel is to treat the samples as unbalanced.
            stores: Whether it holds more than one block of the cost and the kernel.
            channels: Of the points in ``Work.spare``.
            fixed: As in ``threads.share_out``.
        """
        inputs, settings = inputs or self.inputs, self._batch.settings
        kept_rows = self._kept_rows(inputs) if stores else 0
        matrix_rows = 1 if inputs.kind == GRID else kept_rows + LANES
        holders = self._team_size or self.threads
        memories = scratch.allocate(inputs, holders, matrix_rows, channels, self.dtype)
        errors: list[BaseException] = []
        polls = []  # which must outlive the kernels

        def new_watch() -> Watch:
            polls.append(watch_for_interrupts(errors))
            return Watch(_address(polls[-1]), sweep_cost(self._batch), np.zeros(1, np.int64))

        lattices: list[Any] = [None] * self.threads
        if inputs.kind == GRID:
            grid = settings.cost_integers, settings.cost_floats
            lattices = [tuple(make_lattice(*grid, new_watch())) for _ in lattices]
        team = tuple(self._team(memories[0], kept_rows, new_watch())) if self._team_size else None
        limits, softness = (
            tuple(limits_of(self.dtype, inputs.kind)),
            self.softness if is_soft else None,
        )

        def work(k: int, cursor: np.ndarray) -> bool:
            setting = tuple(inputs), tuple(memories[k]), limits, lattices[k], team, softness
            is_last = kernel(cursor, setting, *arguments[k])
            if errors:
                raise errors[0]
            return is_last

        turn = max(1, PAIRS_PER_RETURN // (sweeps * sweep_cost(self._batch)))
        share_out(work, len(self._batch), self.threads, turn, fixed)

    def _kept_rows(self, inputs: Inputs) -> int:
        """How many rows a thread stores."""
        parts = max(self._team_size, 1)
        rows = math.ceil(inputs.a.shape[1] / parts)
        if needs_team(self._batch) and inputs.kind != DENSE:
            sets = min(math.ceil(inputs.y.shape[2] / _AXES_PER_WORKING_SET), _MOST_WORKING_SETS)
            rows = min(rows, sets * working_set(self._batch.a) // (parts * inputs.b.shape[1]))
        return padded.py_func(rows)

    def _team(self, memory: scratch.Memory, kept_rows: int, watch: Watch) -> Team:
        return Team(
            size=self._team_size,
            start=_address(openmp()),
            stride=memory.floats.size,
            kept_rows=kept_rows,
            watch=tuple(watch),
        )


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
