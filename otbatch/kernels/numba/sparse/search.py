"""The kernel that finds and stores the large entries of each block of eight rows.

In bits, a pair's *score* is ``h_j - scale * |x_i - y_j|**2``. An entry is large if it is within
``depth`` of its row's best. Each cell of rows inherits a list of blocks of columns from the cell
above it, and strikes out those that cannot be large anywhere in its box. If column k is the best
at the box's centre c, then for any x::

    score(x, j) - score(x, k) = score(c, j) - score(c, k) + 2 scale (x - c) . (y_j - y_k)

The last term is bounded over the box. So no pair is ever left out on a guess.
"""

import math
from typing import Any, NamedTuple

from ....costs.sparse import MOST_AXES
from ..internals.annotations import Doubles, Doubles3D, Indices, Int32s, Int32s2D, Reals
from ..jit import kernel, routine, separate
from ..simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    any_less,
    at,
    converted,
    exp2,
    filled,
    if_less,
    largest,
    load,
    maximum,
    minimum,
    pointer,
    store,
)
from ..threads import claim

_BLOCK = MOST_AXES * LANES  # coordinates
_ROUNDING = 2.0**-48  # of a score, relative to its terms


class Search(NamedTuple):
    x: Doubles3D
    """As ``Tree.points``, and so is ``y``."""
    y: Doubles3D
    columns: Int32s
    """Their ``Tree.order``."""
    h: Doubles
    """In that order, with -inf in the padding. Its largest entry is 0."""
    range_of_h: float
    scale: float
    depth: float
    levels: int
    """A *patch* of ``2**levels`` blocks of rows is one thread's task."""
    progress: Indices
    """For each patch, the first block that is yet to be stored."""


class Stored(NamedTuple):
    """A block of rows has a list of columns, and a vector of eight entries for each."""

    starts: Indices
    """Where each block's list starts."""
    ends: Indices
    columns: Int32s
    entries: Reals
    """``2**(score - peak)``."""
    peaks: Doubles
    """In the order of the rows' tree."""


class _Box(NamedTuple):
    centre: Any
    reach: Any
    """Its sides, times ``scale``."""


@routine
def _extent(x: Pointer, blocks: int, scale: float) -> tuple[float, float]:
    lows = highs = load(x, 0)
    for place in range(0, blocks * _BLOCK, _BLOCK):
        lows, highs = minimum(load(x, place), lows), maximum(load(x, place), highs)
    low, high = -largest(0.0 - lows), largest(highs)
    return (low + high) / 2, scale * (high - low)


@routine
def _box_of(search: Search, first: int, end: int) -> _Box:
    x, blocks = at(pointer(search.x), first * _BLOCK), min(end, len(search.x)) - first
    centre_0, reach_0 = _extent(x, blocks, search.scale)
    centre_1, reach_1 = _extent(at(x, LANES), blocks, search.scale)
    centre_2, reach_2 = _extent(at(x, 2 * LANES), blocks, search.scale)
    return _Box((centre_0, centre_1, centre_2), (reach_0, reach_1, reach_2))


@routine
def _gaps(block: Pointer, point: Any) -> tuple[Vector, Vector, Vector]:
    return (
        load(block, 0) - point[0],
        load(block, LANES) - point[1],
        load(block, 2 * LANES) - point[2],
    )


@routine
def _squared_distances(block: Pointer, point: Any) -> Vector:
    first, second, third = _gaps(block, point)
    return first * first + second * second + third * third


@routine
def _point(y: Pointer, j: int) -> tuple[float, float, float]:
    place = at(y, (j >> 3) * _BLOCK + (j & (LANES - 1)))
    return place[0], place[LANES], place[2 * LANES]


@separate
def _strike_out(
    search: Search, box: _Box, given: Pointer, count: int, kept: Pointer, scores: Pointer
) -> int:
    """Copy the blocks of columns that may matter to the box, and return how many there are."""
    y, h, scale = pointer(search.y), pointer(search.h), search.scale
    # Score every column at the box's centre. The winner is the best of them.
    best, places = filled(h, -math.inf), filled(h, 0.0)
    for k in range(count):
        own = (
            load(h, given[k] * LANES)
            - _squared_distances(at(y, given[k] * _BLOCK), box.centre) * scale
        )
        store(scores, k * LANES, own)
        places, best = if_less(best, own, k, places), maximum(own, best)
    top = largest(best)
    place, lane = int(largest(if_less(best, top, 0.0, places))), 0
    while lane < LANES - 1 and scores[place * LANES + lane] < top:
        lane += 1
    winner = _point(y, given[place] * LANES + lane)

    # Keep a block if a column could come within the depth of the winner anywhere in the box.
    floor, reach = top - search.depth - _ROUNDING * (abs(top) + search.range_of_h), box.reach
    survivors = 0
    for k in range(count):
        first, second, third = _gaps(at(y, given[k] * _BLOCK), winner)
        gains = (
            absolute(first) * reach[0] + absolute(second) * reach[1] + absolute(third) * reach[2]
        )
        kept[survivors] = given[k]
        survivors += any_less(floor, minimum(load(scores, k * LANES) + gains, math.inf))
    return survivors


@separate
def _store_block(
    search: Search,
    stored: Stored,
    block: int,
    given: Pointer,
    count: int,
    scores: Pointer,
    end: int,
) -> int:
    """Append its large entries to the lists, which have this ``end``. Return the new one."""
    x, y, h = at(pointer(search.x), block * _BLOCK), pointer(search.y), pointer(search.h)
    scale, peaks = search.scale, filled(h, -math.inf)
    for k in range(count):
        for lane in range(LANES):
            j = given[k] * LANES + lane
            own = h[j] - _squared_distances(x, _point(y, j)) * scale
            store(scores, (k * LANES + lane) * LANES, own)
            peaks = maximum(own, peaks)
    store(pointer(stored.peaks), block * LANES, peaks)

    start, last = end, len(search.columns) - 1
    entries, columns, depth = pointer(stored.entries), pointer(stored.columns), search.depth
    for k in range(count):
        for lane in range(LANES):
            exponents = load(scores, (k * LANES + lane) * LANES) - peaks
            store(entries, end * LANES, converted(entries, exponents))
            columns[end] = search.columns[min(given[k] * LANES + lane, last)]
            end += any_less(-depth, exponents)
    for place in range(start * LANES, end * LANES, LANES):
        store(entries, place, exp2(load(entries, place)))
    stored.starts[block], stored.ends[block] = start, end
    return end


@routine
def _do_patch(
    search: Search, stored: Stored, patch: int, room: Indices, lists: Int32s2D, scores: Doubles
) -> None:
    """Store a patch's blocks, until ``room``, this thread's range of the lists, runs out."""
    first, end = search.progress[patch], min((patch + 1) << search.levels, len(search.x))
    for block in range(first, end):
        for level in range(search.levels, -1, -1):  # a list begins with its length
            start = block >> level << level
            if block in (first, start):
                box = _box_of(search, start, start + (1 << level))
                given = at(pointer(lists), (level + 1) * lists.shape[1])
                kept = at(pointer(lists), level * lists.shape[1])
                kept[0] = _strike_out(
                    search, box, at(given, 1), given[0], at(kept, 1), pointer(scores)
                )
        count = lists[0, 0]
        if room[0] + count * LANES > room[1]:
            return
        given = at(pointer(lists), 1)
        room[0] = _store_block(search, stored, block, given, count, pointer(scores), room[0])
        search.progress[patch] = block + 1


@kernel("the search in fine clouds")
def search_patches(
    cursor: Indices, search: Search, stored: Stored, room: Indices, lists: Int32s2D, scores: Doubles
) -> bool:
    """Take one turn of the cursor's patches. Return True if there were none.

    Args:
        lists: Of blocks of columns: one for each level, and above them that of all.
    """
    first, end = claim(cursor)
    for patch in range(first, end):
        _do_patch(search, stored, patch, room, lists, scores)
    return first >= end
