"""Passes over two large clouds that skip the negligible pairs. See ``costs.base.Pass``.

The kernels work in bits. A pass searches for the pairs that count, and computes their entries as
it goes. Later sums use the same entries, for as long as those hold all the large terms.

``tree`` orders the points, ``search`` finds the columns that matter to a block of rows, ``entries``
computes their kernel, and ``store`` keeps it. ``products`` and ``matches`` are the kernels.

The stored entries go ``_MARGIN`` deeper than a sum needs, and the search is repeated once the
columns' exponents have moved apart by that much. The entries are in float32 while every row's
largest exponent is within ``FLOAT32_OUTLIERS`` of the largest ``h``, and from then on in float64.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....core.memory import working_set
from ....core.precision import FLOAT32_OUTLIERS
from ....costs.base import Logits
from ....costs.sparse import MOST_AXES
from ..blocks import KINDS, LOG2_E, SQEUCLIDEAN
from ..jit import FLOAT32, FLOAT64, CompiledKernel
from ..launch import NUMPY
from ..simd import LANES
from ..threads import PAIRS_PER_RETURN, share_out, thread_count
from .entries import new_block_memory
from .matches import BestColumns, Draws, draw_columns, find_best_columns
from .products import CellFlows, SparseProduct, add_flows, sum_rows
from .search import Search
from .store import Store, new_store
from .tree import Tree

_MARGIN = 7.0  # bits by which the entries of h may move apart before the next search
_AXES_PER_PAIR = 8  # so many coordinates or channels take as long as the rest of a pair's work


@dataclass
class _Distances:
    """How both directions compute them. They must agree, to be each other's transposes."""

    kind: int
    dtype: np.dtype


class _Anchor(NamedTuple):
    """The search that has filled the store, and what its first pass has left for the later ones."""

    h: np.ndarray
    scale: float
    search: Search
    store: Store
    peaks: np.ndarray


def passes(
    x: Tensor, y: Tensor, metric: str, dtype: torch.dtype
) -> tuple["SparsePass", "SparsePass"]:
    """See ``costs.base.Passes``."""
    rows, columns, distances = Tree(x), Tree(y), _Distances(KINDS.index(metric), NUMPY[dtype])
    return SparsePass(rows, columns, distances), SparsePass(columns, rows, distances)


class SparsePass:
    """Each method runs its kernel again if float32 has proved too coarse."""

    def __init__(self, rows: Tree, columns: Tree, distances: _Distances) -> None:
        self._rows, self._columns, self._distances = rows, columns, distances
        self._threads = thread_count(rows.width // LANES, LANES * columns.width)
        self._anchor: _Anchor | None = None

    def _in_bits(self, logits: Logits) -> np.ndarray:
        return self._columns.arranged(logits.h, -math.inf) * LOG2_E

    def _search(self, logits: Logits, margin: float = 0.0, k: int = 1) -> Search:
        kind, dtype = self._distances.kind, self._distances.dtype
        h, x = self._in_bits(logits), self._rows.blocks(dtype)
        has_mass = h > -math.inf
        # Float32 needs small exponents. In float64, one huge entry must not round the others away.
        origin = float(h.max()) if dtype == FLOAT32 and has_mass.any() else 0.0
        h -= origin
        with np.errstate(over="ignore"):  # what the dtype cannot hold is as good as infinite
            psi, scale = h.round().astype(dtype), dtype.type(LOG2_E * logits.scale)
        return Search(
            kind=kind,
            x=x,
            y=self._columns.blocks(dtype),
            h=h,
            origin=origin,
            psi=psi,
            factors=np.exp2(_difference(h, h.round())),
            largest_h=float(np.abs(h).max(initial=0, where=has_mass)),
            scale=scale,
            depth=LOG2_E * logits.depth + margin,
            k=k,
            has_boxes=kind == SQEUCLIDEAN and x.shape[1] <= MOST_AXES,
        )

    def _run(
        self,
        kernel: CompiledKernel,
        search: Search,
        tasks: Sequence[Any],
        channels: int = 0,
        fixed: bool = False,
    ) -> bool:
        """Run the kernel on every block of rows, with a thread for each task.

        Return False if float32 was too coarse. The next search is then in float64.
        """
        memories, run = [new_block_memory(search) for _ in tasks], kernel.load(search.x.dtype)

        def work(thread: int, cursor: np.ndarray) -> bool:
            is_last: bool = run(cursor, search, memories[thread], tasks[thread])
            return is_last

        blocks, d, _ = search.x.shape
        block_cost = LANES * len(search.h) * (1 + (d + channels) // _AXES_PER_PAIR)
        share_out(work, blocks, len(tasks), PAIRS_PER_RETURN // block_cost, fixed)

        # In float32, a row's peak bounds the costs of the pairs that count for it.
        lowest_peak = min(memory.lowest_peaks.min() for memory in memories)
        has_columns = search.h.max() > -math.inf
        if search.x.dtype == FLOAT32 and has_columns and lowest_peak < -LOG2_E * FLOAT32_OUTLIERS:
            self._distances.dtype = FLOAT64
        return search.x.dtype == self._distances.dtype

    def _drift(self, logits: Logits) -> np.ndarray | None:
        """How far ``h`` has moved from the anchor's, if the store still holds the large terms."""
        anchor = self._anchor
        if not anchor or anchor.scale != logits.scale:
            return None
        if anchor.search.x.dtype != self._distances.dtype:
            return None
        h = self._in_bits(logits)
        has_mass = h > -math.inf
        if not np.array_equal(has_mass, anchor.h > -math.inf) or not has_mass.any():
            return None
        drift = _difference(h, anchor.h)
        drift[~has_mass] = drift[has_mass.argmax()]
        return drift if np.ptp(drift) <= _MARGIN else None

    def _new_anchor(self, logits: Logits) -> _Anchor:
        """An anchor at these logits. It reuses the memory of the last one's store."""
        last, search = self._anchor, self._search(logits, _MARGIN)
        has_store = last and last.search.x.dtype == search.x.dtype
        store = last.store if last and has_store else new_store(search)
        return _Anchor(
            self._in_bits(logits), logits.scale, search, store, np.empty(self._rows.width)
        )

    def sums(
        self,
        logits: Logits,
        values: Tensor,
        power: int = 0,
        offsets: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, columns, drift = self._rows, self._columns, self._drift(logits)
        if drift is None or self._anchor is None:
            self._anchor = self._new_anchor(logits)
        *_, search, store, peaks = self._anchor
        factors, origin = search.factors, search.origin
        if drift is not None:
            factors, origin = factors * np.exp2(drift - drift.max()), origin + drift.max()
        product = SparseProduct(
            values=columns.arranged(values) * factors,
            power=power,
            row_offsets=rows.arranged(offsets[0]) * LOG2_E if offsets else np.empty(0),
            column_offsets=columns.arranged(offsets[1]) * LOG2_E if offsets else np.empty(0),
            peaks=peaks,
            sums=np.empty((len(values), rows.width)),
            store=store,
            is_first=drift is None,
        )
        if not self._run(sum_rows, search, [product] * self._threads, len(values)):
            return self.sums(logits, values, power, offsets)
        return rows.restored(peaks + origin) / LOG2_E, rows.restored(product.sums) / LOG2_E**power

    def flows(self, logits: Logits, masses: Tensor, cells: Tensor) -> Tensor:
        search, count = self._search(logits), int(cells.max()) + 1
        threads = max(1, min(self._threads, working_set(masses) // count**2))
        arranged = self._rows.arranged(masses), self._columns.arranged(cells).astype(np.int64)
        tasks = [CellFlows.empty(*arranged, count, search.x.dtype) for _ in range(threads)]
        if not self._run(add_flows, search, tasks, fixed=True):
            return self.flows(logits, masses, cells)
        flows = torch.from_numpy(functools.reduce(np.add, (task.flows for task in tasks)))
        return flows + flows.T

    def best_columns(self, logits: Logits, k: int) -> tuple[Tensor, Tensor]:
        rows, shape = self._rows, (self._rows.width, k)
        best = BestColumns(np.empty(shape), np.zeros(shape, np.int64), np.empty(rows.width))
        if not self._run(find_best_columns, self._search(logits, k=k), [best] * self._threads):
            return self.best_columns(logits, k)
        log_shares = (rows.restored(best.scores.T) - rows.restored(best.log_totals)) / LOG2_E
        return log_shares.T, rows.restored(self._columns.order[best.columns.T]).T

    def draw_columns(self, logits: Logits, rows: Tensor, uniforms: Tensor) -> Tensor:
        places, order = torch.from_numpy(self._rows.places)[rows].sort()
        starts = torch.searchsorted(places, torch.arange(self._rows.width + 1))
        draws = Draws(starts.numpy(), uniforms[order].numpy(), np.zeros(len(rows), np.int64))
        if not self._run(draw_columns, self._search(logits), [draws] * self._threads):
            return self.draw_columns(logits, rows, uniforms)
        columns = torch.from_numpy(self._columns.order.take(draws.columns, mode="clip"))
        return torch.empty_like(rows).scatter_(0, order, columns)


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """It is 0 where both are -inf."""
    return np.subtract(first, second, np.zeros_like(first), where=first != second)
