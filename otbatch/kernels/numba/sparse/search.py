"""Find the blocks of columns that may matter to a block of eight rows.

In bits, a pair's *score* is ``h_j - scale * C_ij``. It matters if it is within ``depth`` of its
row's best, or among the row's ``k`` best. Each box of rows inherits a list of blocks of columns
from the box around it, and strikes out those that cannot matter anywhere in it. For squared
distances, if column w is the best at the box's centre c, then for any x::

    score(x, j) - score(x, w) = score(c, j) - score(c, w) + 2 scale (x - c) . (y_j - y_w)

The last term is bounded over the box. So no pair is ever left out on a guess.
"""

import math
from typing import NamedTuple

import numpy as np

from ..internals.annotations import Doubles, Doubles2D, Indices, Int32s2D, Real, Reals, Reals3D
from ..jit import routine, separate
from ..simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    any_less,
    as_float64,
    at,
    converted,
    filled,
    if_less,
    largest,
    load,
    maximum,
    minimum,
    pointer,
    store,
)
from .heap import clear_heap, push_each

# A box of the lowest level has 2**_FIRST blocks of rows, and each level 2**_STEP times as many.
_FIRST, _STEP = 1, 2
_ROUNDING = 2.0**-48  # of a score, relative to its terms
_CENTRE, _REACH, _WINNER = range(3)


class Search(NamedTuple):
    kind: int
    x: Reals3D
    """As ``Tree.blocks``, and so is ``y``."""
    y: Reals3D
    h: Doubles
    """In the order of the columns' tree, with -inf in the padding."""
    origin: float
    """The constant that has been subtracted from ``h``."""
    psi: Reals
    """The integers that are nearest to ``h``."""
    factors: Doubles
    """``2**(h - psi)``."""
    largest_h: float
    """The largest absolute value of its finite entries."""
    scale: Real
    depth: float
    k: int
    has_boxes: bool
    """Whether the bound is used: for squared distances in few dimensions. If not, every block of
    columns is on the list."""


class SearchMemory(NamedTuple):
    lists: Int32s2D
    """One for each level of boxes, and then that of all columns. Each begins with its length."""
    boxes: Indices
    """For each level, the box that its list is for."""
    box: Doubles2D
    """Its centre; its sides, times ``scale``; and the column that is best at the centre."""
    vector: Doubles
    """Room for one, so that its lanes can be read."""
    heap: Doubles
    heap_columns: Indices
    scores: Doubles
    """At the box's centre, of the columns on the list above it. It is free after a search."""


def new_search_memory(search: Search) -> SearchMemory:
    blocks, d, _ = search.y.shape
    levels = len(range(_FIRST, len(search.x).bit_length(), _STEP)) if search.has_boxes else 0
    lists = np.empty((levels + 1, blocks + 1), np.int32)
    lists[-1, 0], lists[-1, 1:] = blocks, np.arange(blocks)
    return SearchMemory(
        lists=lists,
        boxes=np.full(levels + 1, -1, np.int64),
        box=np.empty((3, d)),
        vector=np.empty(LANES),
        heap=np.empty(search.k),
        heap_columns=np.empty(search.k, np.int64),
        scores=np.empty(blocks * LANES),
    )


@routine
def _measure_box(search: Search, box: Doubles2D, first: int, end: int) -> None:
    """Find the centre and the sides of the box around these blocks of rows."""
    x, d = pointer(search.x), search.x.shape[1]
    for axis in range(d):
        lows = highs = load(x, (first * d + axis) * LANES)
        for block in range(first, min(end, len(search.x))):
            own = load(x, (block * d + axis) * LANES)
            lows, highs = minimum(own, lows), maximum(own, highs)
        low, high = -as_float64(largest(0.0 - lows)), as_float64(largest(highs))
        box[_CENTRE, axis], box[_REACH, axis] = (low + high) / 2, search.scale * (high - low)


@routine
def _gaps(search: Search, block: int, axis: int, coordinate: float) -> Vector:
    """From a point to a block of columns, along one axis, in float64."""
    own = load(pointer(search.y), (block * search.y.shape[1] + axis) * LANES)
    return converted(pointer(search.h), own) - coordinate


@routine
def _score_at_centre(search: Search, memory: SearchMemory, given: Pointer, count: int) -> float:
    """Score the given blocks at the box's centre, and note the winner. Return its score."""
    h, scores, box = pointer(search.h), pointer(memory.scores), memory.box
    best, places = filled(h, -math.inf), filled(h, 0.0)
    for place in range(count):
        squares = filled(h, 0.0)
        for axis in range(box.shape[1]):
            gaps = _gaps(search, given[place], axis, box[_CENTRE, axis])
            squares = squares + gaps * gaps
        own = load(h, given[place] * LANES) - squares * search.scale
        store(scores, place * LANES, own)
        places, best = if_less(best, own, place, places), maximum(own, best)
    top = largest(best)
    place, lane = int(largest(if_less(best, top, 0.0, places))), 0
    while lane < LANES - 1 and scores[place * LANES + lane] < top:
        lane += 1
    for axis in range(box.shape[1]):
        box[_WINNER, axis] = search.y[given[place], axis, lane]
    return top


@routine
def _gains(search: Search, box: Doubles2D, block: int) -> Vector:
    """The most that these columns gain on the winner, or lose to it, anywhere in the box."""
    gains = filled(pointer(box), 0.0)
    for axis in range(box.shape[1]):
        gains = gains + absolute(_gaps(search, block, axis, box[_WINNER, axis])) * box[_REACH, axis]
    return gains


@routine
def _score_of_k_columns(search: Search, memory: SearchMemory, given: Pointer, count: int) -> float:
    """A score that ``k`` columns reach everywhere in the box, with the winner's held fixed."""
    heap, columns = pointer(memory.heap), pointer(memory.heap_columns)
    clear_heap(heap, search.k)
    for place in range(count):
        own = load(pointer(memory.scores), place * LANES) - _gains(search, memory.box, given[place])
        push_each(heap, columns, search.k, own, 0, pointer(memory.vector))
    return heap[0]


@separate
def _strike_out(
    search: Search, memory: SearchMemory, given: Pointer, count: int, kept: Pointer
) -> int:
    """Copy the blocks of columns that may matter to the box, and return how many there are."""
    if count == 0:
        return 0
    floor = _score_at_centre(search, memory, given, count) - search.depth
    if search.k > 1:
        floor = min(floor, _score_of_k_columns(search, memory, given, count))
    floor -= _ROUNDING * (abs(floor) + search.largest_h)
    survivors, scores = 0, pointer(memory.scores)
    for place in range(count):
        best = load(scores, place * LANES) + _gains(search, memory.box, given[place])
        kept[survivors] = given[place]
        survivors += any_less(floor, minimum(best, math.inf))  # NaN counts as inf
    return survivors


@routine
def find_candidates(search: Search, memory: SearchMemory, block: int) -> bool:
    """Make the lowest list right for this block of rows. Return whether it is a new one."""
    lists, stride, top = pointer(memory.lists), memory.lists.shape[1], len(memory.lists) - 1
    is_new, memory.boxes[top] = memory.boxes[top] < 0, 0
    for level in range(top - 1, -1, -1):
        shift = _FIRST + level * _STEP
        box = block >> shift
        if memory.boxes[level] != box:
            is_new, memory.boxes[level] = True, box
            _measure_box(search, memory.box, box << shift, (box + 1) << shift)
            given, kept = at(lists, (level + 1) * stride), at(lists, level * stride)
            kept[0] = _strike_out(search, memory, at(given, 1), given[0], at(kept, 1))
    return is_new
