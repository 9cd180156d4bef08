"""The large entries of a pass, kept for the next ones. Those that do not fit are recomputed."""

from typing import NamedTuple

import numpy as np
import torch

from ....core.memory import working_set
from ..internals.annotations import Indices, Int32s, Real, Reals
from ..jit import routine, separate
from ..simd import LANES, Pointer, Vector, any_less, converted, filled, load, pointer, store
from .entries import BlockMemory, column_at, transposed_tile
from .search import Search

# There is room for so many entries a point of the smaller cloud, or for eight working sets (2**25
# entries) if that is more.
_ENTRIES_PER_POINT, _WORKING_SETS = 1024, 8

NOT_STORED = -1


class Store(NamedTuple):
    """A block of rows has a list of columns, and a vector of eight entries for each."""

    room: int
    """The mean length that the lists may have."""
    least_entry: Real
    starts: Indices
    """Where each block's list starts, or ``NOT_STORED``."""
    ends: Indices
    columns: Int32s
    entries: Reals


def new_store(search: Search) -> Store:
    """Only the part that is used takes memory."""
    blocks, like = len(search.x), torch.from_numpy(search.x)
    height, width = LANES * blocks, len(search.h)
    entries = max(_ENTRIES_PER_POINT * min(height, width), _WORKING_SETS * working_set(like))
    room = min(entries // height, width)
    return Store(
        room=room,
        least_entry=search.x.dtype.type(2 ** -(search.depth + 2)),  # phi and psi are rounded
        starts=np.empty(blocks, np.int64),
        ends=np.empty(blocks, np.int64),
        columns=like.new_empty(blocks * room, dtype=torch.int32).numpy(),
        entries=like.new_empty(blocks * room * LANES).numpy(),
    )


@separate
def keep_block(kept: Store, memory: BlockMemory, width: int, block: int, start: int) -> int:
    """Store the block's list from ``start`` on, where ``width`` places are free. Return its end."""
    end, entries, columns = start, pointer(kept.entries), pointer(kept.columns)
    for j in range(0, width, LANES):
        tile, first_column = transposed_tile(memory, width, j), column_at(memory, j)
        for lane in range(LANES):
            own = load(tile, lane * LANES)
            store(entries, end * LANES, own)
            columns[end] = first_column + lane
            end += any_less(kept.least_entry, own)
    kept.starts[block], kept.ends[block] = start, end
    return end


@routine
def _term(kept: Store, place: int, values: Pointer) -> Vector:
    entries = converted(values, load(pointer(kept.entries), place * LANES))
    return entries * values[pointer(kept.columns)[place]]


@separate
def stored_sums(kept: Store, block: int, values: Pointer, sums: Pointer) -> None:
    """As ``entries.sum_block``, for a stored block."""
    start, end = kept.starts[block], kept.ends[block]
    even = odd = filled(values, 0.0)
    for place in range(start, end - 1, 2):
        even = even + _term(kept, place, values)
        odd = odd + _term(kept, place + 1, values)
    if (end - start) & 1:
        even = even + _term(kept, end - 1, values)
    store(sums, 0, even + odd)
