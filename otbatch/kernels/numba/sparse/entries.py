"""The kernel's entries between a block of eight rows and the columns that ``search`` leaves.

Those columns are copied side by side, so that the block is like one of a dense kernel. Its
entries are ``2**(phi + psi - scale * C)``, where ``psi`` is the whole part of ``h``.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..blocks import DtypeLimits, distances, exponentiate, limits_of
from ..internals.annotations import Doubles, Indices, Reals, Reals2D
from ..jit import routine, separate
from ..simd import (
    LANES,
    Pointer,
    absolute,
    at,
    converted,
    filled,
    floor,
    if_less,
    load,
    minimum,
    pointer,
    store,
    total,
)
from ..tiles import row_peaks, transpose_rows
from .search import Search, SearchMemory, find_candidates, new_search_memory


class BlockMemory(NamedTuple):
    """What a thread holds during one pass. Only the part that it uses takes memory."""

    search: SearchMemory
    limits: DtypeLimits
    y: Reals2D
    """(d, m). This and the next two are of the columns on the list."""
    psi: Reals
    values: Doubles
    phi: Reals
    peaks: Reals
    """Each row's best score, which is ``-phi`` unless the row is too far off to have entries."""
    lowest_peaks: Reals
    """The least of them so far, in each lane."""
    costs: Reals
    entries: Reals
    tile: Reals
    """Room for eight vectors, for any routine that needs it."""
    lanes: Indices
    """0 to 7."""


def new_block_memory(search: Search) -> BlockMemory:
    def aligned(*shape: int) -> Reals:
        """Unlike NumPy, torch starts its memory on a cache line."""
        return torch.from_numpy(search.y).new_empty(shape).numpy()

    blocks, d, _ = search.y.shape
    width = (blocks + 1) * LANES  # `distances` may read one more vector
    return BlockMemory(
        search=new_search_memory(search),
        limits=limits_of(search.y.dtype, search.kind),
        y=aligned(d, width),
        psi=aligned(width),
        values=np.empty(width),
        phi=aligned(LANES),
        peaks=aligned(LANES),
        lowest_peaks=np.zeros(LANES, search.y.dtype),
        costs=aligned(LANES * width),
        entries=aligned(LANES * width),
        tile=aligned(LANES * LANES),
        lanes=np.arange(LANES, dtype=np.int64),
    )


@routine
def column_at(memory: BlockMemory, j: int) -> int:
    """Where the block's column ``j`` is in the tree."""
    return memory.search.lists[0, 1 + (j >> 3)] * LANES + (j & (LANES - 1))


@routine
def gather(memory: BlockMemory, width: int, values: Pointer, target: Pointer) -> None:
    """Copy the entries that belong to the block's columns."""
    for j in range(0, width, LANES):
        store(target, j, load(values, column_at(memory, j)))


@routine
def _gather_points(search: Search, memory: BlockMemory, width: int) -> None:
    d, stride = memory.y.shape
    for j in range(0, width, LANES):
        given = at(pointer(search.y), column_at(memory, j) * d)
        for axis in range(d):
            store(pointer(memory.y), axis * stride + j, load(given, axis * LANES))


@separate
def find_entries(search: Search, memory: BlockMemory, block: int) -> int:
    """Set ``costs``, ``peaks`` and ``entries`` for this block of rows, and return their width."""
    has_new_list = find_candidates(search, memory.search, block)
    width, psi = LANES * memory.search.lists[0, 0], pointer(memory.psi)
    if has_new_list:
        _gather_points(search, memory, width)
        gather(memory, width, pointer(search.psi), psi)
    d, stride = memory.y.shape
    x, costs = at(pointer(search.x), block * LANES * d), pointer(memory.costs)
    distances(search.kind, x, pointer(memory.y), stride, d, costs, width)
    peaks = 0.0 - floor(0.0 - row_peaks(costs, width, filled(costs, -search.scale), psi))
    store(pointer(memory.peaks), 0, peaks)
    store(pointer(memory.lowest_peaks), 0, minimum(peaks, load(pointer(memory.lowest_peaks), 0)))
    # The exponents of a row with a larger peak would be all rounding, so its entries are 0.
    phi = pointer(memory.phi)
    store(phi, 0, if_less(absolute(peaks), 8 / memory.limits.eps, 0.0 - peaks, -math.inf))
    exponentiate(costs, pointer(memory.entries), width, search.scale, phi, psi)
    return width


@separate
def sum_block(memory: BlockMemory, width: int, values: Pointer, sums: Pointer) -> None:
    """Write the entries times ``values``, which are in the tree's order.

    The sums are in float64: a point's gradient is a difference of two, which may be far smaller.
    """
    own_values = pointer(memory.values)
    gather(memory, width, values, own_values)
    for row in range(0, LANES, 2):  # two chains hide the latency of a multiply-add
        entries = at(pointer(memory.entries), row * width)
        first = second = filled(sums, 0.0)
        for j in range(0, width, LANES):
            first = first + converted(sums, load(entries, j)) * load(own_values, j)
            second = second + converted(sums, load(entries, width + j)) * load(own_values, j)
        sums[row], sums[row + 1] = total(first), total(second)


@routine
def transposed_tile(memory: BlockMemory, width: int, j: int) -> Pointer:
    """The entries of the eight columns from ``j`` on, with a vector of rows for each."""
    tile = pointer(memory.tile)
    transpose_rows(at(pointer(memory.entries), j), pointer(memory.lanes), width, tile, LANES)
    return tile
