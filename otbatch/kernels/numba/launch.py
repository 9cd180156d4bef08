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
from ...core.memory import working_set
from ...core.problem import Settings
from ...costs.separable import WIDEST_BLOCK
from . import scratch
from .blocks import DENSE, GRID, KINDS, limits_of, padded
from .components import CLOUDS, GRIDS, UNBALANCED
from .grid.separable import NO_GRID, make_separable_grid
from .inputs import Inputs, SeparableGrid
from .jit import DTYPES, FLOAT32, FLOAT64, Component, Kernel
from .scratch import Sharing
from .simd import LANES
from .threads import (
    NO_WATCH,
    PAIRS_PER_RETURN,
    Watch,
    openmp,
    share_out,
    thread_count,
    watch_for_interrupts,
)

# The pairs that one sample may visit, during which Ctrl-C cannot stop it: about a second.
_UNINTERRUPTED = 8 * PAIRS_PER_RETURN
_LEAST_PART = 2**17  # pairs: a shorter pass is over before another thread has started
# A large cloud stores a working set of its pairs, for each so many of its dimensions: they make
# the other pairs dearer to compute again.
_AXES_PER_WORKING_SET = 8
_MOST_WORKING_SETS = 8

NUMPY = {torch.float32: FLOAT32, torch.float64: FLOAT64}
NO_ENTRIES = {dtype: np.empty((0, 0, 0), dtype) for dtype in DTYPES}
"""In place of a stack of matrices that a call does not have."""


def kernel_dtype(settings: Settings) -> torch.dtype:
    """That of the kernels' arithmetic."""
    return torch.float64 if settings.kind == "grid" else settings.dtype


def iteration_cost(batch: Batch) -> int:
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


def must_share(batch: Batch) -> bool:
    """Whether a sample is too large for each thread to hold one."""
    return batch.settings.kind != "grid" and batch.pairs > working_set(batch.a)


def iterations_between_interrupts(batch: Batch) -> int:
    """The most that a sample may take. A large one can be stopped between them."""
    if batch.pairs > working_set(batch.a):
        return batch.settings.n_iter
    return _UNINTERRUPTED // ((batch.a.shape[1] + LANES) * (batch.b.shape[1] + 4 * LANES))


def _sharing_threads(batch: Batch) -> int:
    """How many threads share each sample; 0 if each takes samples of its own."""
    threads = torch.get_num_threads()
    if batch.settings.kind == "grid" or not (len(batch) < threads or must_share(batch)):
        return 0
    size = min(threads, batch.a.shape[1] // LANES, batch.pairs // _LEAST_PART) if openmp() else 1
    if must_share(batch):
        return max(size, 1)
    return size if size > len(batch) else 0


class Launch:
    """A batch, as the kernels read it."""

    def __init__(self, batch: Batch) -> None:
        self._batch, settings, samples = batch, batch.settings, len(batch)
        self.dtype = dtype = NUMPY[kernel_dtype(settings)]
        self.inputs = Inputs(
            kind=DENSE if settings.kind == "scores" else KINDS.index(settings.kind),
            x=as_array(batch.x.entries, dtype) if batch.x else NO_ENTRIES[dtype],
            x_index=index_of(batch.x, samples),
            y=as_array(batch.y.entries, dtype) if batch.y else NO_ENTRIES[dtype],
            y_index=index_of(batch.y, samples),
            a=as_array(batch.a, dtype),
            b=as_array(batch.b, dtype),
            reg=as_array(batch.reg, np.float64),
            is_transposed=False,
        )
        rows, columns = marginals(settings)
        self.softness = rows.softness, columns.softness
        self._sharing_threads = _sharing_threads(batch)
        self.threads = 1 if self._sharing_threads else thread_count(samples, batch.pairs)
        """How many take samples."""

    def transposed(self) -> Inputs:
        inputs = self.inputs._replace(a=self.inputs.b, b=self.inputs.a)
        if inputs.kind in (DENSE, GRID):
            return inputs._replace(is_transposed=True)
        return inputs._replace(
            x=inputs.y, x_index=inputs.y_index, y=inputs.x, y_index=inputs.x_index
        )

    def run(
        self,
        kernel: Kernel,
        arguments: Sequence[tuple[Any, ...]],
        iterations: int = 1,
        inputs: Inputs | None = None,
        is_soft: bool = False,
        stores: bool = True,
        channels: int = 0,
        components: Sequence[Component] = (),
        fixed: bool = False,
    ) -> None:
        """Run ``kernel(cursor, setting, *arguments[thread])`` until all the samples are done.

        Args:
            iterations: The most that a sample takes.
            inputs: In place of the batch's own.
            is_soft: Whether the kernel is to treat the samples as unbalanced.
            stores: Whether it holds more than one block of the cost and the kernel.
            channels: Of the points in ``Work.spare``.
            components: Those that the call needs, besides those of its cost and marginals.
            fixed: As in ``threads.share_out``.
        """
        inputs = inputs or self.inputs
        loaded = kernel.load(self.dtype, *components, *_components(inputs, is_soft, channels))
        kept_rows = self._kept_rows(inputs) if stores else 0
        matrix_rows = 1 if inputs.kind == GRID else kept_rows + LANES
        holders = self._sharing_threads or self.threads
        memories = scratch.allocate(inputs, holders, matrix_rows, channels, self.dtype)
        errors: list[BaseException] = []
        polls = []  # which must outlive the kernels

        def new_watch() -> Watch:
            polls.append(watch_for_interrupts(errors))
            return Watch(_address(polls[-1]), iteration_cost(self._batch), np.zeros(1, np.int64))

        has_long_samples = self._sharing_threads or inputs.kind == GRID
        per_thread = [
            scratch.Setting(
                inputs=inputs,
                memory=memory,
                limits=limits_of(self.dtype, inputs.kind),
                separable=self._new_grid() if inputs.kind == GRID else NO_GRID,
                sharing=self._sharing(memory, kept_rows),
                watch=new_watch() if has_long_samples else NO_WATCH,
                is_soft=is_soft,
                softness=self.softness if is_soft else (0.0, 0.0),
                table=loaded.table,
            )
            for memory in memories[: self.threads]
        ]

        def work(k: int, cursor: np.ndarray) -> bool:
            is_last = loaded(cursor, per_thread[k], *arguments[k])
            if errors:
                raise errors[0]
            return is_last

        turn = max(1, PAIRS_PER_RETURN // (iterations * iteration_cost(self._batch)))
        share_out(work, len(self._batch), self.threads, turn, fixed)

    def _kept_rows(self, inputs: Inputs) -> int:
        """How many rows a thread stores."""
        parts = max(self._sharing_threads, 1)
        rows = math.ceil(inputs.a.shape[1] / parts)
        if must_share(self._batch) and inputs.kind != DENSE:
            sets = min(math.ceil(inputs.y.shape[2] / _AXES_PER_WORKING_SET), _MOST_WORKING_SETS)
            rows = min(rows, sets * working_set(self._batch.a) // (parts * inputs.b.shape[1]))
        return padded(rows)

    def _new_grid(self) -> SeparableGrid:
        settings = self._batch.settings
        return make_separable_grid(settings.cost_integers, settings.cost_floats)

    def _sharing(self, memory: scratch.Memory, kept_rows: int) -> Sharing:
        size = max(self._sharing_threads, 1)
        start = _address(openmp()) if size > 1 else 0
        return Sharing(size=size, start=start, stride=memory.floats.size, kept_rows=kept_rows)


def _components(inputs: Inputs, is_soft: bool, channels: int) -> list[Component]:
    """Those that the cost and the marginals need."""
    is_needed = {
        CLOUDS: inputs.kind not in (DENSE, GRID) or channels > 0,
        GRIDS: inputs.kind == GRID,
        UNBALANCED: is_soft,
    }
    return [component for component, needed in is_needed.items() if needed]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
