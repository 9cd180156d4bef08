"""The kernels that use the stored entries. They sum in float64."""

from typing import NamedTuple

from ..internals.annotations import Doubles, Doubles2D, Indices
from ..jit import kernel, routine
from ..simd import (
    LANES,
    Pointer,
    Vector,
    at,
    converted,
    filled,
    load,
    log2,
    maximum,
    pointer,
    store,
    total,
)
from ..threads import claim
from .search import Stored

_LEAST = 1e-300  # of a divisor or a logarithm's argument


class SparseProduct(NamedTuple):
    """The arguments of ``Truncation.sums``, with what is per row in the order of the rows' tree."""

    values: Doubles2D
    power: int
    rows: Doubles
    columns: Doubles
    sums: Doubles2D


@routine
def _entries(stored: Stored, place: int) -> Vector:
    return converted(pointer(stored.peaks), load(pointer(stored.entries), place * LANES))


@routine
def _sum(stored: Stored, block: int, values: Pointer) -> Vector:
    """A block's rows times ``values``. Two chains hide the latency of a multiply-add."""
    start, end, columns = stored.starts[block], stored.ends[block], pointer(stored.columns)
    even = odd = filled(values, 0.0)
    for place in range(start, end - 1, 2):
        even = even + _entries(stored, place) * values[columns[place]]
        odd = odd + _entries(stored, place + 1) * values[columns[place + 1]]
    if (end - start) & 1:
        even = even + _entries(stored, end - 1) * values[columns[end - 1]]
    return even + odd


@routine
def _sum_with_logs(stored: Stored, product: SparseProduct, block: int, values: Pointer) -> Vector:
    sums, rows = filled(values, 0.0), load(pointer(product.rows), block * LANES)
    rows = rows + load(pointer(stored.peaks), block * LANES)
    for place in range(stored.starts[block], stored.ends[block]):
        entries, j = _entries(stored, place), stored.columns[place]
        logs = log2(maximum(entries, _LEAST)) + (rows + product.columns[j])
        sums = sums + entries * (logs if product.power == 1 else logs * logs) * values[j]
    return sums


@kernel("the products of fine clouds")
def add_sums(cursor: Indices, stored: Stored, product: SparseProduct) -> bool:
    """Take one turn of the cursor's blocks of rows. Return True if there were none."""
    first, end = claim(cursor)
    for block in range(first, end):
        if stored.ends[block] <= stored.starts[block]:
            continue
        for channel in range(len(product.values)):
            values = at(pointer(product.values), channel * product.values.shape[1])
            if product.power:
                sums = _sum_with_logs(stored, product, block, values)
            else:
                sums = _sum(stored, block, values)
            store(pointer(product.sums), channel * product.sums.shape[1] + block * LANES, sums)
    return first >= end


@kernel("the preconditioner of fine clouds")
def add_flows(
    stored: Stored,
    values: Doubles,
    masses: Doubles,
    cells: Indices,
    shares: Doubles,
    owners: Indices,
    flows: Doubles2D,
) -> None:
    """Add to the lower triangle of ``Truncation.flows``.

    Args:
        shares, owners: Scratch for one block: its rows' sums over some cells, and which those are.
    """
    runs = pointer(shares)
    for block in range(len(stored.starts)):
        count, sums = 0, filled(runs, _LEAST)
        place, end = stored.starts[block], stored.ends[block]
        while place < end:  # the columns come in the order of their cells
            cell, run = cells[stored.columns[place]], filled(runs, 0.0)
            while place < end and cells[stored.columns[place]] == cell:
                run = run + _entries(stored, place) * values[stored.columns[place]]
                place += 1
            store(runs, count * LANES, run)
            owners[count], count, sums = cell, count + 1, sums + run
        for own in range(count):
            store(runs, own * LANES, load(runs, own * LANES) / sums)
            weighted = load(runs, own * LANES) * load(pointer(masses), block * LANES)
            for other in range(own):
                flows[owners[own], owners[other]] += total(weighted * load(runs, other * LANES))
