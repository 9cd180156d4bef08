"""The sizes beyond which a call is refused at once, and not left to exhaust the memory or run on.

They are fixed, so that a program does the same on every machine. The memory that a call is known
to need is counted in float64 numbers, except for a result::

    Memory for                          Counts as                     Reaches MOST_GIB at
    plan or log_plan, and normalize     the result                    2^36 float32 entries
    The potentials of a batch           1 a bin                       2^35 bins
    The iterates of barycenters         2 a bin of each histogram     2^34 bins
                                        and of the result
    A grid                              VECTORS_PER_CELL a cell       2^28 cells, or 16,384^2
    The reference engine, gromov, and   MATRICES_PER_PLAN matrices    2^31 entries in the batch
    derivatives on whole plans          a sample
    The derivative under unroll         5 a bin and iteration, for    n_iter (n + m) = 7e9
                                        one sample

The reference engine counts 4 more matrices for each iteration that autograd is sure to record.
"""

import math
from collections.abc import Sequence

MOST_GIB = 256
"""The most memory that a call may be known to need."""

LARGEST_PLAN = 2**31
"""The entries of the plans between clouds or on a grid, whose cost the user does not hold."""

LARGEST_METRIC = 2**33
"""The entries of a callable metric's matrices. With one copy, they fill the largest GPU."""

MOST_PAIRS = {"cpu": 2**38, "other": 2**42}
"""The pairs that an iteration visits in one sample. So many take minutes."""

LONGEST_AXIS = 2**16
"""The cells along one axis of a grid, if a product visits all their pairs."""

MOST_GREEDY_PAIRS = 2**42
"""The pairs that the greedy start of ``gromov`` visits. So many take a CPU hours."""

VECTORS_PER_CELL = 128
"""About how many numbers a solver holds for each cell of a grid."""

MATRICES_PER_PLAN = 16
"""The fewest matrices that are held wherever torch operations work on a whole plan."""

PLAN_REMEDY = "Use Solution.apply, Solution.topk or Solution.sample, which never form it."


def count_samples(shapes: Sequence[Sequence[int]]) -> int:
    """Of batch shapes of one length, which broadcast. A symbolic size counts as 1."""
    dims = zip(*shapes, strict=True)
    return math.prod([max([1] + [size for size in dim if isinstance(size, int)]) for dim in dims])


def check_size(what: str, size: int, unit: str, limit: int, remedy: str) -> None:
    """Raise if the size is above the limit. One that an export leaves symbolic passes."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{what} {size:,} {unit}, and the limit is {limit:,}. {remedy}")


def check_memory(what: str, numbers: int, remedy: str, itemsize: int = 8) -> None:
    """Raise if so many numbers are too many to hold."""
    gib = -(-numbers * itemsize // 2**30)
    check_size(f"{what} would take", gib, "GiB", MOST_GIB, remedy)


def check_axes(shape: tuple[int, ...]) -> None:
    """Raise if a grid is too long for products that are not sparse."""
    remedy = "Merge cells. Only a fine blur, with engine='auto' on a CPU, allows more."
    check_size("An axis of the grid has", max(shape), "cells", LONGEST_AXIS, remedy)
