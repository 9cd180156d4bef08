"""The largest scores seen so far, with their columns. The least of them comes first."""

import math

from ..jit import routine, separate
from ..simd import LANES, Pointer, Vector, any_less, store


@routine
def clear_heap(scores: Pointer, size: int) -> None:
    for place in range(size):
        scores[place] = -math.inf


@separate
def _push(scores: Pointer, columns: Pointer, size: int, score: float, column: int) -> None:
    """Put the score in place of the least one, if it is larger."""
    if not score > scores[0]:
        return
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and scores[child + 1] < scores[child]:
            child += 1
        if score <= scores[child]:
            break
        scores[place], columns[place] = scores[child], columns[child]
        place = child
    scores[place], columns[place] = score, column


@routine
def push_each(
    scores: Pointer, columns: Pointer, size: int, offered: Vector, first_column: int, room: Pointer
) -> None:
    """Offer the scores of eight columns in a row. ``room`` holds a vector."""
    if any_less(scores[0], offered):
        store(room, 0, offered)
        for lane in range(LANES):
            _push(scores, columns, size, room[lane], first_column + lane)
