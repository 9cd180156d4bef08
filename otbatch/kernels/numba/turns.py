"""How a kernel goes through its thread's samples."""

from typing import NamedTuple

from .inputs import NO_BINS, Bins
from .intake import take_weights
from .internals.annotations import Indices
from .internals.references import by_reference
from .jit import routine
from .scratch import make_work
from .simd import LANES
from .threads import PAIRS_PER_RETURN, claim
from .work import Context

_SET_UP = 4  # iterations' worth of work on a sample, besides its iterations and its distances


class Turn(NamedTuple):
    """The sample that a thread is to do next."""

    sample: int
    end: int
    """Of the samples that the thread has claimed."""
    bins: Bins
    visited: int
    """The pairs of all the earlier samples of this call."""
    is_over: bool
    """Whether the kernel is to return instead."""
    is_last: bool
    """Whether that is because no sample is left."""


FIRST_TURN = Turn(0, 0, NO_BINS, 0, False, False)


@routine
def next_turn(cursor: Indices, context: Context, last: Turn, iterations: int) -> Turn:
    """Move on from a sample that took this many iterations, and load the next one's weights."""
    inputs, sample, end = context.inputs, last.sample + 1, last.end
    depth = inputs.y.shape[2]
    pairs = (last.bins.n + LANES) * (last.bins.m + 4 * LANES)
    visited = last.visited + (iterations + _SET_UP + depth) * pairs
    if sample >= end and visited >= PAIRS_PER_RETURN:
        return Turn(sample, end, last.bins, visited, True, False)
    if sample >= end:
        sample, end = claim(cursor)
    if sample >= end:
        return Turn(sample, end, last.bins, visited, True, True)
    bins = take_weights(
        by_reference(make_work(context, sample, last.bins)), inputs, sample, last.bins
    )
    return Turn(sample, end, bins, visited, False, False)
