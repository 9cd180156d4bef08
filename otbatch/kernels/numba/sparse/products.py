"""The kernels that sum a block's entries."""

from typing import NamedTuple

import numpy as np

from ..internals.annotations import Doubles, Doubles2D, Indices, Reals
from ..jit import kernel, routine
from ..simd import LANES, Pointer, at, clamp, converted, filled, load, pointer, store, total
from ..threads import claim
from .entries import BlockMemory, column_at, find_entries, sum_block, transposed_tile
from .search import Search
from .store import NOT_STORED, Store, keep_block, stored_sums

_LARGEST_LOG = 1e18  # beyond any C / reg that a plan resolves, yet its square is a float32
_LEAST = 1e-30  # of a divisor


class SparseProduct(NamedTuple):
    """The arguments and results of ``Pass.sums``, in the trees' orders."""

    values: Doubles2D
    """Times ``Search.factors``."""
    power: int
    row_offsets: Doubles
    column_offsets: Doubles
    peaks: Doubles
    sums: Doubles2D
    store: Store
    is_first: bool
    """Whether this is the first pass with its ``Search``. It then fills the store."""


@routine
def _multiply_by_logs(
    search: Search, memory: BlockMemory, product: SparseProduct, block: int, width: int
) -> None:
    costs, entries = pointer(memory.costs), pointer(memory.entries)
    column_offsets = pointer(product.column_offsets)
    for j in range(0, width, LANES):
        offsets = load(column_offsets, column_at(memory, j))
        for row in range(LANES):
            place, own = row * width + j, product.row_offsets[block * LANES + row]
            logs = offsets + own - converted(column_offsets, load(costs, place)) * search.scale
            factors = converted(entries, clamp(logs, -_LARGEST_LOG, _LARGEST_LOG))
            factors = factors * factors if product.power == 2 else factors
            store(entries, place, load(entries, place) * factors)


@routine
def _values(product: SparseProduct, channel: int) -> Pointer:
    return at(pointer(product.values), channel * product.values.shape[1])


@routine
def _sums(product: SparseProduct, channel: int, block: int) -> Pointer:
    return at(pointer(product.sums), channel * product.sums.shape[1] + block * LANES)


@kernel("the sums over large clouds")
def sum_rows(cursor: Indices, search: Search, memory: BlockMemory, product: SparseProduct) -> bool:
    """Take one turn of the cursor's blocks of rows. Return True if there were none."""
    first, end = claim(cursor)
    peaks, kept = pointer(product.peaks), product.store
    # Each turn has its own part of the store, so what is stored does not depend on timing.
    free, end_of_room = first * kept.room, end * kept.room
    for block in range(first, end):
        if product.is_first:
            kept.starts[block] = NOT_STORED
        if kept.starts[block] != NOT_STORED and not product.power:
            for channel in range(len(product.values)):
                stored_sums(kept, block, _values(product, channel), _sums(product, channel, block))
            continue
        width = find_entries(search, memory, block)
        store(peaks, block * LANES, converted(peaks, load(pointer(memory.peaks), 0)))
        if product.is_first and free + width <= end_of_room:
            free = keep_block(kept, memory, width, block, free)
        if product.power:
            _multiply_by_logs(search, memory, product, block, width)
        for channel in range(len(product.values)):
            sum_block(memory, width, _values(product, channel), _sums(product, channel, block))
    return first >= end


class CellFlows(NamedTuple):
    """One thread's part of ``Pass.flows``, in the trees' orders."""

    masses: Doubles
    cells: Indices
    """Each column's."""
    reached: Indices
    """The cells that a block of rows sends mass to."""
    last_blocks: Indices
    """For each cell, the last block that has reached it."""
    shares: Reals
    """For each cell, the share of each row that it receives."""
    flows: Doubles2D
    """Each pair of cells is counted on one side of the diagonal."""

    @staticmethod
    def empty(masses: np.ndarray, cells: np.ndarray, count: int, dtype: np.dtype) -> "CellFlows":
        return CellFlows(
            masses=masses,
            cells=cells,
            reached=np.empty(count, np.int64),
            last_blocks=np.full(count, -1, np.int64),
            shares=np.empty(count * LANES, dtype),
            flows=np.zeros((count, count)),
        )


@routine
def _sum_cells(search: Search, memory: BlockMemory, task: CellFlows, block: int, width: int) -> int:
    """Fill ``task.reached``, and put those cells' sums in ``task.shares``. Return their number."""
    sums, last_blocks, count = pointer(task.shares), pointer(task.last_blocks), 0
    for j in range(0, width, LANES):
        tile = transposed_tile(memory, width, j)
        cells = at(pointer(task.cells), column_at(memory, j))
        factors = at(pointer(search.factors), column_at(memory, j))
        for lane in range(LANES):
            cell, own = cells[lane], load(tile, lane * LANES) * factors[lane]
            if last_blocks[cell] == block:
                own = own + load(sums, cell * LANES)
            else:
                last_blocks[cell], task.reached[count] = block, cell
                count += 1
            store(sums, cell * LANES, own)
    return count


@routine
def _normalise_rows(task: CellFlows, count: int) -> None:
    shares, reached = pointer(task.shares), pointer(task.reached)
    sums = filled(shares, _LEAST)
    for place in range(count):
        sums = sums + load(shares, reached[place] * LANES)
    for place in range(count):
        store(shares, reached[place] * LANES, load(shares, reached[place] * LANES) / sums)


@kernel("the preconditioner of fine clouds")
def add_flows(cursor: Indices, search: Search, memory: BlockMemory, task: CellFlows) -> bool:
    """Take one turn of the cursor's blocks of rows. Return True if there were none."""
    first, end = claim(cursor)
    shares, reached = pointer(task.shares), pointer(task.reached)
    for block in range(first, end):
        count = _sum_cells(search, memory, task, block, find_entries(search, memory, block))
        _normalise_rows(task, count)
        masses = converted(shares, load(pointer(task.masses), block * LANES))
        for own in range(count):
            weighted = load(shares, reached[own] * LANES) * masses
            flows = at(pointer(task.flows), reached[own] * len(task.flows))
            for other in range(own):
                flows[reached[other]] += total(weighted * load(shares, reached[other] * LANES))
    return first >= end
