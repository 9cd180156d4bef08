"""The kernels that pick columns: each row's best ones, and random ones."""

import math
from typing import NamedTuple

from ..internals.annotations import Doubles, Doubles2D, Indices, Indices2D
from ..jit import kernel, routine
from ..simd import LANES, Pointer, any_less, at, converted, load, log2, pointer, store, total
from ..threads import claim
from .entries import BlockMemory, column_at, find_entries, gather, sum_block
from .heap import clear_heap, push_each
from .search import Search

_ROUNDING = 1e-6  # of a score in float32, relative to it


class BestColumns(NamedTuple):
    """The results of ``Pass.best_columns``, in the trees' orders. Each row is a heap."""

    scores: Doubles2D
    columns: Indices2D
    log_totals: Doubles
    """For each row, ``log2`` of the sum of ``2**score`` over all its columns."""


@routine
def _collect(
    search: Search, memory: BlockMemory, width: int, row: int, scores: Pointer, columns: Pointer
) -> None:
    """Find the best scores of one of the block's rows."""
    costs, h = at(pointer(memory.costs), row * width), pointer(search.h)
    psi, least = pointer(memory.psi), pointer(memory.tile)  # the least rough score that may count
    clear_heap(scores, search.k)
    least[0] = -math.inf
    for j in range(0, width, LANES):
        rough = load(psi, j) - load(costs, j) * search.scale
        if any_less(least[0], rough):
            column = column_at(memory, j)
            own = load(h, column) - converted(h, load(costs, j)) * search.scale
            push_each(scores, columns, search.k, own, column, pointer(memory.search.vector))
            least[0] = scores[0] - 1 - _ROUNDING * abs(scores[0])


@kernel("the best matches of large clouds")
def find_best_columns(
    cursor: Indices, search: Search, memory: BlockMemory, best: BestColumns
) -> bool:
    """Take one turn of the cursor's blocks of rows. Return True if there were none."""
    first, end = claim(cursor)
    log_totals = pointer(best.log_totals)
    for block in range(first, end):
        width = find_entries(search, memory, block)
        sum_block(memory, width, pointer(search.factors), at(log_totals, block * LANES))
        logs = log2(load(log_totals, block * LANES))
        store(
            log_totals, block * LANES, logs + converted(log_totals, load(pointer(memory.peaks), 0))
        )
        for row in range(LANES):
            start = (block * LANES + row) * search.k
            scores, columns = at(pointer(best.scores), start), at(pointer(best.columns), start)
            _collect(search, memory, width, row, scores, columns)
    return first >= end


class Draws(NamedTuple):
    """The arguments and results of ``Pass.draw_columns``, sorted by the rows' places."""

    starts: Indices
    """Where each row's draws begin."""
    uniforms: Doubles
    columns: Indices


@routine
def _accumulate(terms: Pointer, factors: Pointer, width: int, running_sums: Pointer) -> None:
    """Multiply a row's entries by their factors. Sum them up to the end of each vector."""
    so_far = 0.0
    for j in range(0, width, LANES):
        store(terms, j, load(terms, j) * converted(terms, load(factors, j)))
        so_far += total(load(terms, j))
        running_sums[j >> 3] = so_far


@routine
def _draw(terms: Pointer, running_sums: Pointer, width: int, uniform: float) -> int:
    """The first positive term at which the running sum exceeds this share of the total."""
    low, high = 0, (width >> 3) - 1
    threshold = uniform * running_sums[high]
    while low < high:
        middle = (low + high) >> 1
        if running_sums[middle] > threshold:
            high = middle
        else:
            low = middle + 1
    chosen, so_far = low * LANES, running_sums[low - 1] if low else 0.0
    for j in range(low * LANES, (low + 1) * LANES):
        chosen = j if terms[j] > 0 and so_far <= threshold else chosen
        so_far += terms[j]
    return chosen


@kernel("the draws from large clouds")
def draw_columns(cursor: Indices, search: Search, memory: BlockMemory, draws: Draws) -> bool:
    """Take one turn of the cursor's blocks of rows. Return True if there were none."""
    first, end = claim(cursor)
    factors, running_sums = pointer(memory.values), pointer(memory.search.scores)
    for block in range(first, end):
        starts = at(pointer(draws.starts), block * LANES)
        if starts[0] == starts[LANES]:
            continue
        width = find_entries(search, memory, block)
        gather(memory, width, pointer(search.factors), factors)
        for row in range(LANES if width else 0):
            terms = at(pointer(memory.entries), row * width)
            if starts[row] < starts[row + 1]:
                _accumulate(terms, factors, width, running_sums)
            for draw in range(starts[row], starts[row + 1]):
                chosen = _draw(terms, running_sums, width, draws.uniforms[draw])
                draws.columns[draw] = column_at(memory, chosen)
    return first >= end
