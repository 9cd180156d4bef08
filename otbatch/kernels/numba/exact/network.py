"""One sample as a flow network, whose nodes are the columns and then the rows.

Masses are integers, so no rounding can make the search cycle. The plan is held as its edges: the
pairs that carry mass. They always form a forest, so the plan is a vertex, and there are fewer of
them than nodes. Edge ``e`` is the arc ``2 e`` from its row and the arc ``2 e + 1`` from its column.
"""

from typing import Any, NamedTuple

import numpy as np

from ..internals.annotations import Doubles, Indices, Reals
from ..jit import routine
from ..simd import LANES, Pointer, at, pointer

NONE = -1
MASK_RATIO = 1024
"""A cost this many times the others may be meant to forbid a pair."""


class Extent(NamedTuple):
    rows: int
    columns: int
    width: int
    """The columns, rounded up to whole vectors. It is also the first row's node."""
    leap: int
    """From each row to the one whose turn is next. It has no factor in common with ``rows``."""


class Network(NamedTuple):
    """One thread's memory."""

    costs: Reals
    """(rows, width). What lies beyond the columns has no effect, because its price is -inf."""
    bins: Indices
    """Each node's index in the user's weights."""
    balances: Indices
    """The mass that each column has room for, and that each row has yet to send. A row's is
    negated once it has no path."""
    potentials: Doubles
    """``g`` for a column, and ``-f`` for a row."""
    first_arcs: Indices
    """Where each node's list of arcs begins. The last entry is for the list of unused edges."""
    next_arcs: Indices
    heads: Indices
    """The node that each arc leads to."""
    arc_costs: Doubles
    """The pair's cost for an arc from a row, and minus that for the arc back."""
    flows: Indices
    """The mass on each edge."""
    queue: Indices
    """The nodes that the present search has reached, in that order."""
    arrivals: Indices
    """The arc by which it reached each one; ``NONE`` if that pair is no edge."""
    scanned: Indices
    """The rows in the queue."""
    scans_before: Indices
    """How many of those it had scanned when it reached a column by a pair that is no edge."""
    distances: Doubles
    """From the search's source to each node in the queue."""
    estimates: Doubles
    """The least distance found so far to each column that is not in the queue; else +inf."""
    prices: Doubles
    """The potentials of those columns; else -inf."""
    depths: Indices
    """In the simplex method, how far each node is below its tree's root."""
    errors: Doubles
    """There too, how far rounding may have moved each potential."""


def allocate_network(n: int, m: int, dtype: Any) -> Network:
    """For up to ``n`` by ``m`` bins either way round, and one more row."""
    nodes = n + m + 2 * LANES
    return Network(
        costs=np.empty((n + LANES) * (m + LANES), dtype),
        bins=np.empty(nodes, np.int64),
        balances=np.empty(nodes, np.int64),
        potentials=np.empty(nodes),
        first_arcs=np.empty(nodes, np.int64),
        next_arcs=np.empty(2 * nodes, np.int64),
        heads=np.empty(2 * nodes, np.int64),
        arc_costs=np.empty(2 * nodes),
        flows=np.empty(nodes, np.int64),
        queue=np.empty(nodes, np.int64),
        arrivals=np.empty(nodes, np.int64),
        scanned=np.empty(nodes, np.int64),
        scans_before=np.empty(nodes, np.int64),
        distances=np.empty(nodes),
        estimates=np.empty(nodes),
        prices=np.empty(nodes),
        depths=np.empty(nodes, np.int64),
        errors=np.empty(nodes),
    )


@routine
def costs_of(network: Network, extent: Extent, row: int) -> Pointer:
    """The costs from this node to the columns."""
    return at(pointer(network.costs), (row - extent.width) * extent.width)


@routine
def ends_of(network: Network, edge: int) -> tuple[int, int]:
    """Its row and its column."""
    return network.heads[2 * edge + 1], network.heads[2 * edge]


@routine
def row_in_turn(extent: Extent, turn: int) -> int:
    return extent.width + turn * extent.leap % extent.rows


@routine
def largest_cost(network: Network, extent: Extent) -> float:
    """The largest magnitude among the costs that the plan pays."""
    largest = 0.0
    for edge in range(extent.rows + extent.columns):
        if network.flows[edge]:
            largest = max(largest, abs(network.arc_costs[2 * edge]))
    return largest


@routine
def tail(network: Network, arc: int) -> int:
    """The node that the arc leaves."""
    return network.heads[arc ^ 1]


@routine
def clear_edges(network: Network, extent: Extent) -> None:
    for node in range(extent.width + extent.rows):
        network.first_arcs[node] = NONE
        network.flows[node] = 0
        network.next_arcs[2 * node] = 2 * node + 2
    network.first_arcs[-1] = 0


@routine
def _link(network: Network, arc: int, node: int) -> None:
    network.next_arcs[arc] = network.first_arcs[node]
    network.first_arcs[node] = arc


@routine
def _unlink(network: Network, arc: int, node: int) -> None:
    earlier = network.first_arcs[node]
    if earlier == arc:
        network.first_arcs[node] = network.next_arcs[arc]
        return
    while network.next_arcs[earlier] != arc:
        earlier = network.next_arcs[earlier]
    network.next_arcs[earlier] = network.next_arcs[arc]


@routine
def add_edge(network: Network, extent: Extent, row: int, column: int) -> int:
    """Join two trees by an edge without mass, and return its arc from the row."""
    arc = network.first_arcs[-1]
    _unlink(network, arc, -1)
    network.heads[arc], network.heads[arc + 1] = column, row
    cost = costs_of(network, extent, row)[column]
    network.arc_costs[arc], network.arc_costs[arc + 1] = cost, -cost
    _link(network, arc, row)
    _link(network, arc + 1, column)
    return arc


@routine
def remove_edge(network: Network, edge: int) -> None:
    for arc in range(2 * edge, 2 * edge + 2):
        _unlink(network, arc, tail(network, arc))
    _link(network, 2 * edge, -1)
