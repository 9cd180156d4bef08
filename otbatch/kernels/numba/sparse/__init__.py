"""The large entries of the kernel between two clouds. This is a ``costs.base.Truncation``."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ....core.memory import working_set
from ....costs.base import CellGraph
from ..launch import NUMPY
from ..simd import LANES
from ..threads import PAIRS_PER_RETURN, share_out, thread_count
from .products import SparseProduct, add_flows, add_sums
from .search import Search, Stored, search_patches
from .tree import Tree

# So many entries are stored for each row, or eight working sets if that is more. If that is too
# few, every product searches again, a part at a time.
_ENTRIES_PER_ROW, _WORKING_SETS = 1024, 8
_PATCHES = 64  # at most. Each begins with a pass over all the columns.
_USUAL_COLUMNS = 256  # of a block of rows


def truncations(
    x: Tensor, y: Tensor, dtype: torch.dtype
) -> tuple["TruncatedKernel", "TruncatedKernel"]:
    """See ``costs.base.Truncate``."""
    rows, columns = Tree.of(x), Tree.of(y)
    least = _WORKING_SETS * working_set(x)
    by_rows = TruncatedKernel(rows, columns, NUMPY[dtype], least)
    by_columns = TruncatedKernel(columns, rows, NUMPY[dtype], least)
    return by_rows, by_columns


class TruncatedKernel:
    def __init__(self, rows: Tree, columns: Tree, dtype: np.dtype, least_entries: int) -> None:
        self._rows, self._columns, self._dtype = rows, columns, dtype
        blocks, width = len(rows.points), LANES * len(columns.points)
        self._threads = thread_count(blocks, LANES * _USUAL_COLUMNS)
        self._levels = max(0, math.ceil(math.log2(blocks / _PATCHES)))
        wanted = max(blocks * _ENTRIES_PER_ROW, least_entries // LANES)
        self._share = min(wanted // self._threads + width, blocks * width)
        """Each thread's share of the lists. Only what is used of it takes memory."""
        self._stored = Stored(
            starts=np.zeros(blocks, np.int64),
            ends=np.zeros(blocks, np.int64),
            columns=np.empty(self._threads * self._share, np.int32),
            entries=np.empty(self._threads * self._share * LANES, dtype),
            peaks=np.empty(blocks * LANES),
        )
        self._places = np.empty(len(rows.order), np.int64)
        self._places[rows.order] = np.arange(len(rows.order))
        """Where each row is in the tree."""

    def anchor(self, h: Tensor, scale: float, depth: float) -> None:
        in_order = _in_order(h, self._columns, -math.inf)
        self._search = Search(
            x=self._rows.points,
            y=self._columns.points,
            columns=self._columns.order,
            h=in_order,
            range_of_h=-float(in_order.min(initial=0, where=in_order > -math.inf)),
            scale=scale,
            depth=depth,
            levels=self._levels,
            progress=np.empty(0, np.int64),
        )
        self._holds_all = False

    def _parts(self) -> Iterator[Stored]:
        """Have each block of rows stored once. The others have empty lists meanwhile."""
        if self._holds_all:
            yield self._stored
            return
        blocks, patch = len(self._rows.points), 1 << self._levels
        search = self._search._replace(progress=np.arange(0, blocks, patch))
        ends = np.minimum(search.progress + patch, blocks)
        is_first = True
        while (search.progress < ends).any():
            self._store_more(search)
            self._holds_all = is_first and bool((search.progress == ends).all())
            is_first = False
            yield self._stored

    def _store_more(self, search: Search) -> None:
        threads, blocks = self._threads, len(search.y)
        self._stored.ends[:] = 0
        rooms = [np.array([k, k + 1]) * self._share for k in range(threads)]
        lists = np.empty((threads, self._levels + 2, blocks + 1), np.int32)
        lists[:, -1, 0], lists[:, -1, 1:] = blocks, np.arange(blocks)
        scores = np.empty((threads, blocks * LANES**2))
        run = search_patches.load(self._dtype)

        def work(k: int, cursor: np.ndarray) -> bool:
            return run(cursor, search, self._stored, rooms[k], lists[k], scores[k])

        share_out(work, len(search.progress), threads, 1)

    def sums(
        self, values: Tensor, power: int = 0, offsets: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = columns = np.empty(0)
        if offsets is not None:
            rows, columns = _in_order(offsets[0], self._rows, 0.0), offsets[1].contiguous().numpy()
        sums = np.zeros((len(values), len(self._stored.peaks)))
        product = SparseProduct(values.contiguous().numpy(), power, rows, columns, sums)
        turn = PAIRS_PER_RETURN // (_ENTRIES_PER_ROW * LANES * len(values))
        run = add_sums.load(self._dtype)
        for stored in self._parts():

            def work(_: int, cursor: np.ndarray, stored: Stored = stored) -> bool:
                return run(cursor, stored, product)

            share_out(work, len(stored.starts), self._threads, turn)
        peaks = self._stored.peaks.take(self._places)
        return torch.from_numpy(peaks), torch.from_numpy(sums.take(self._places, 1))

    def flows(self, values: Tensor, masses: Tensor, most_cells: int) -> CellGraph:
        order = self._columns.order
        level = max(0, math.ceil(math.log2(len(order) / most_cells)))
        cells = np.empty(len(order), np.int64)
        cells[order] = np.arange(len(order)) >> level
        count = int(cells[order[-1]]) + 1
        flows, scratch = np.zeros((count, count)), (np.empty(count * LANES), np.empty_like(cells))
        weights = values.contiguous().numpy(), _in_order(masses, self._rows, 0.0)
        for stored in self._parts():
            add_flows.load(self._dtype)(stored, *weights, cells, *scratch, flows)
        lower = torch.from_numpy(flows)
        return CellGraph(torch.from_numpy(cells), lower + lower.T)


def _in_order(values: Tensor, tree: Tree, padding: float) -> np.ndarray:
    result = np.full(LANES * len(tree.points), padding)
    result[: len(tree.order)] = values.numpy()[tree.order]
    return result
