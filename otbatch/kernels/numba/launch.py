"""Run a kernel on a batch: its inputs as arrays, its threads, and their memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Table
from ...algorithm.marginals import marginals
from ...core.memory import WORKING_SET
from ...core.problem import Settings
from ...core.progress_log import ProgressLog
from . import scratch
from .blocks import DENSE, GRID, KINDS, DtypeLimits, limits_of, padded
from .components import CLOUDS, GRIDS, PARTIAL, UNBALANCED
from .grid.separable import NO_GRID, make_separable_grid
from .inputs import Inputs
from .jit import DTYPES, FLOAT32, FLOAT64, CompiledKernel, Component
from .simd import LANES
from .threads import (
    PAIRS_PER_RETURN,
    Watcher,
    address_of,
    openmp,
    share_out,
    thread_count,
)
from .work import Context, Layout, Sharing

# The pairs that one sample may visit in one kernel, since not all kernels poll for Ctrl-C.
_UNINTERRUPTED = 8 * PAIRS_PER_RETURN
_LEAST_PART = 2**17  # pairs: a shorter pass is over before another thread has started
# A large cloud stores some rows of its kernel, and computes the others again in each iteration. The
# more coordinates it has, the dearer that is. So it stores `2 + dimension**2 / 8` working sets of
# 2**22 entries. It stores as much of the cost, which it needs far less often, within these limits.
_MOST_SETS = 96  # of float32, in all: 1.5 GiB
_MOST_COST_SETS = 8

NUMPY = {torch.float32: FLOAT32, torch.float64: FLOAT64}
NO_ENTRIES = {dtype: np.empty((0, 0, 0), dtype) for dtype in DTYPES}
"""In place of a stack of matrices that a call does not have."""

_KIND_NUMBERS = {"scores": DENSE, **{name: number for number, name in enumerate(KINDS)}}


def kernel_dtype(settings: Settings) -> torch.dtype:
    """That of the kernels' arithmetic."""
    return torch.float64 if settings.kind == "grid" else settings.dtype


def as_array(tensor: Tensor, dtype: Any) -> np.ndarray:
    """A contiguous array. Of rows that only repeat it has the first, and kernels know that."""
    if tensor.itemsize < 4:
        tensor = tensor.float()  # NumPy lacks most of the narrow types
    array = tensor.numpy(force=True)
    return np.ascontiguousarray(array if array.strides[0] else array[:1], dtype)


def index_of(table: Table | None, samples: int) -> np.ndarray:
    """Each sample's entry of the table."""
    if table is None or table.index is None:
        return np.arange(samples) if table and table.is_whole else np.zeros(samples, np.int64)
    return np.ascontiguousarray(table.index.numpy())


def iterations_between_interrupts(n: int, m: int, working_set: int, n_iter: int) -> int:
    """The most that a sample may take. A large one can be stopped between any two."""
    if n * m > working_set:
        return n_iter
    return _UNINTERRUPTED // ((n + LANES) * (m + 4 * LANES))


class _Sizes(NamedTuple):
    """All that the memory of a launch depends on."""

    kind: int
    dtype: np.dtype
    n: int
    m: int
    dimension: int
    """Of a cloud's points. Otherwise 0."""
    grid_shape: tuple[int, ...]
    working_set: int
    sharing_threads: int
    """How many threads share each sample; 0 if each takes samples of its own."""


class _Preparation(NamedTuple):
    components: tuple[Component, ...]
    """Those that the cost and the marginals need."""
    layout: Layout
    limits: DtypeLimits
    sharing: Sharing
    iteration_cost: int
    """In pairs, with what the padding, the vector work and any distances are worth."""


@functools.lru_cache(256)
def _prepare(
    sizes: _Sizes, is_soft: bool, is_partial: bool, stores: bool, channels: int
) -> _Preparation:
    kind, dtype, n, m, dimension, grid_shape, _, sharing_threads = sizes
    is_needed = {
        CLOUDS: kind not in (DENSE, GRID) or channels > 0,
        GRIDS: kind == GRID,
        UNBALANCED: is_soft,
        PARTIAL: is_partial,
    }
    kept = _kept_rows(sizes) if stores else (0, 0)
    kernel_rows, cost_rows = (1 if kind == GRID else rows + LANES for rows in kept)
    layout = scratch.layout_for(kind, n, m, dimension, cost_rows, kernel_rows, channels)
    parts = max(sharing_threads, 1)
    # At a wide blur, a grid's cell has all the others along each axis for partners.
    partners = 4 * sum(grid_shape) if kind == GRID else m
    return _Preparation(
        components=tuple(component for component, needed in is_needed.items() if needed),
        layout=layout,
        limits=limits_of(dtype, kind),
        sharing=Sharing(parts, address_of(openmp()) if parts > 1 else 0, layout.floats, *kept),
        iteration_cost=(n + LANES) * (4 * LANES + partners) * (1 + dimension // 16),
    )


def _kept_rows(sizes: _Sizes) -> tuple[int, int]:
    """How many rows of the kernel matrix a thread stores, and how many of the cost."""
    parts = max(sizes.sharing_threads, 1)
    of_kernel = of_cost = sizes.n * sizes.m
    if sizes.dimension and of_kernel > sizes.working_set:
        room = _MOST_SETS * sizes.working_set * FLOAT32.itemsize // sizes.dtype.itemsize
        wanted = (2 + sizes.dimension**2 // 8) * sizes.working_set
        of_kernel = min(of_kernel, wanted, room)
        of_cost = min(of_kernel, _MOST_COST_SETS * sizes.working_set, room - of_kernel)
    pairs_per_row = parts * sizes.m
    return padded(math.ceil(of_kernel / pairs_per_row)), padded(math.ceil(of_cost / pairs_per_row))


def _sharing_threads(samples: int, n: int, m: int, working_set: int) -> int:
    """Threads share a sample if there are too few to go round, or each is too large to hold."""
    if n * m > working_set:
        return max(_most_parts(n, m), 1)
    parts = _most_parts(n, m) if n * m > _LEAST_PART else 0
    return parts if parts > samples else 0


def _most_parts(n: int, m: int) -> int:
    return min(torch.get_num_threads(), n // LANES, n * m // _LEAST_PART) if openmp() else 1


class Launch:
    """A batch, as the kernels read it."""

    def __init__(self, settings: Settings, samples: int, inputs: Inputs) -> None:
        self.settings, self.samples, self.inputs = settings, samples, inputs
        self.dtype = dtype = inputs.a.dtype
        kind, n, m = inputs.kind, inputs.a.shape[1], inputs.b.shape[1]
        self.softness = (0.0, 0.0)
        if not settings.balanced():
            rows, columns = marginals(settings)
            self.softness = rows.softness, columns.softness
        room = WORKING_SET["cpu"]
        sharing = 0 if kind == GRID else _sharing_threads(samples, n, m, room)
        dimension = inputs.y.shape[2]
        self._sizes = _Sizes(kind, dtype, n, m, dimension, settings.cost_integers, room, sharing)
        self.threads = 1 if sharing else thread_count(samples, n * m)
        """How many take samples."""

    @staticmethod
    def of(batch: Batch) -> "Launch":
        settings, x, y, samples = batch.settings, batch.x, batch.y, len(batch)
        dtype = NUMPY[kernel_dtype(settings)]
        inputs = Inputs(
            _KIND_NUMBERS[settings.kind],
            as_array(x.entries, dtype) if x else NO_ENTRIES[dtype],
            index_of(x, samples),
            as_array(y.entries, dtype) if y else NO_ENTRIES[dtype],
            index_of(y, samples),
            as_array(batch.a, dtype),
            as_array(batch.b, dtype),
            as_array(batch.reg, np.float64),
        )
        return Launch(settings, samples, inputs)

    @staticmethod
    def of_arrays(
        settings: Settings,
        samples: int,
        x: np.ndarray,
        y: np.ndarray | None,
        a: np.ndarray,
        b: np.ndarray,
    ) -> "Launch":
        """Each array has an entry for every sample, or a single one. ``reg`` is a number."""
        y = NO_ENTRIES[x.dtype] if y is None else y
        own, shared = np.arange(samples), np.zeros(samples, np.int64)
        x_index, y_index = own if len(x) > 1 else shared, own if len(y) > 1 else shared
        kind, reg = _KIND_NUMBERS[settings.kind], np.array([settings.known_reg])
        return Launch(settings, samples, Inputs(kind, x, x_index, y, y_index, a, b, reg))

    def most_iterations(self) -> int:
        sizes, n_iter = self._sizes, self.settings.n_iter
        return iterations_between_interrupts(sizes.n, sizes.m, sizes.working_set, n_iter)

    def transposed(self) -> Inputs:
        inputs = self.inputs._replace(a=self.inputs.b, b=self.inputs.a)
        if inputs.kind in (DENSE, GRID):
            return inputs._replace(is_transposed=True)
        return inputs._replace(
            x=inputs.y, x_index=inputs.y_index, y=inputs.x, y_index=inputs.x_index
        )

    def run(
        self,
        kernel: CompiledKernel,
        arguments: Sequence[tuple[Any, ...]],
        iterations: int = 1,
        inputs: Inputs | None = None,
        is_soft: bool = False,
        stores: bool = True,
        channels: int = 0,
        components: Sequence[Component] = (),
        fixed: bool = False,
    ) -> None:
        """Run ``kernel(cursor, context, *arguments[thread])`` until all the samples are done.

        Args:
            iterations: The most that a sample takes.
            inputs: In place of the batch's own.
            is_soft: Whether the kernel is to treat the samples as unbalanced.
            stores: Whether it holds more than one block of the cost and the kernel.
            channels: Of the points in ``Work.spare``.
            components: Those that the call needs, besides those of its cost and marginals.
            fixed: As in ``threads.share_out``.
        """
        sizes = self._sizes
        if inputs is not None:
            sizes = sizes._replace(n=inputs.a.shape[1], m=inputs.b.shape[1])
        is_partial = self.settings.partial
        preparation = _prepare(sizes, is_soft, is_partial, stores, channels)
        own, layout, limits, sharing, iteration_cost = preparation
        entry_point, table = kernel.load(self.dtype, *components, *own)
        is_grid = sizes.kind == GRID
        log = ProgressLog(f"Computing {kernel.purpose}", self.samples)
        watcher = Watcher(log, iteration_cost, self.samples * iterations)
        per_thread = [
            Context(
                inputs or self.inputs,
                scratch.allocate(layout, sharing.size, self.dtype),
                limits,
                make_separable_grid(sizes.grid_shape, self.settings.cost_floats)
                if is_grid
                else NO_GRID,
                sharing,
                watcher.new_watch(),
                is_soft,
                self.softness if is_soft else (0.0, 0.0),
                is_partial,
                table,
            )
            for _ in range(self.threads)
        ]

        def work(thread: int, cursor: np.ndarray) -> bool:
            return entry_point((cursor, per_thread[thread], *arguments[thread]))

        turn = PAIRS_PER_RETURN // (iterations * iteration_cost)
        share_out(work, self.samples, self.threads, turn, fixed, watcher)
