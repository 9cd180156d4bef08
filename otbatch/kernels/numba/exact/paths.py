"""Successive shortest paths: each row in turn sends its mass to the nearest columns with room.

Distances are in the reduced costs ``C - f - g``. Those are 0 on the edges, and never negative in a
row that has had its turn. So Dijkstra's search applies, and the plan so far is always optimal. Any
``g`` will do at the start, and the nearer it is to the optimal one, the sooner each search ends.
"""

import math
from typing import NamedTuple

from ....core.status import INFEASIBLE, NOT_CONVERGED
from ..jit import routine, separate
from ..simd import pointer
from ..threads import Watch, sees_interrupt
from .network import (
    MASK_RATIO,
    NONE,
    Extent,
    Network,
    add_edge,
    clear_edges,
    costs_of,
    largest_cost,
    remove_edge,
    row_in_turn,
    tail,
)
from .scans import clear_estimates, column_at, reset_prices, scan
from .simplex import improve

_HEAD_START = 32  # sources that count as done from the outset, so that no one search decides


class Bounds(NamedTuple):
    scans: float
    """The searches are long when they have scanned this many rows for each source."""
    may_pivot: bool
    """Whether the simplex method then finishes the sample. Otherwise it is given up."""
    most_stranded: int
    """The most mass that may be left without a path."""
    longest_step: float
    """A search ends without a path if the next column is this much farther than the last."""


@routine
def _nearest_room(network: Network, extent: Extent, row: int) -> int:
    """Of the columns with room whose cost is not far above those paid so far; or ``NONE``."""
    paid = largest_cost(network, extent)
    dearest = MASK_RATIO * paid if paid > 0 else math.inf
    costs, best, least = costs_of(network, extent, row), NONE, math.inf
    for j in range(extent.columns):
        reduced = costs[j] - network.potentials[j]
        if network.balances[j] > 0 and costs[j] <= dearest and reduced < least:
            best, least = j, reduced
    return best


@separate
def _search(
    network: Network, extent: Extent, source: int, longest_step: float, is_greedy: bool
) -> tuple[int, int, int]:
    """Find the nearest column with room, or ``NONE``.

    Also return how many nodes are settled, and how many rows were scanned. A tree of the plan is
    settled as a whole. So a path enters each tree only once, and its new edges close no cycle.

    Args:
        is_greedy: Whether to take a pair from the source over any longer path, unless it is a mask.
    """
    queue, scanned = pointer(network.queue), pointer(network.scanned)
    arrivals, heads = pointer(network.arrivals), pointer(network.heads)
    first_arcs, next_arcs = pointer(network.first_arcs), pointer(network.next_arcs)
    estimates, prices = pointer(network.estimates), pointer(network.prices)
    distances, balances = pointer(network.distances), pointer(network.balances)
    clear_estimates(network, extent)
    settled, scans = 0, 0
    root, distance = source, 0.0
    while True:
        queue[settled], arrivals[root], network.scans_before[root] = root, NONE, scans
        queued, first_scan = settled + 1, scans
        while settled < queued:  # a branch on the kind of node would be mispredicted
            node = queue[settled]
            settled += 1
            distances[node] = distance
            if balances[node] > 0 and node != source:
                return node, settled, first_scan
            estimates[node], prices[node] = math.inf, -math.inf
            scanned[scans] = node
            scans += node >= extent.width
            arc = first_arcs[node]
            while arc != NONE:
                is_new = arc ^ 1 != arrivals[node]
                queue[queued] = heads[arc]
                arrivals[heads[arc]] = arc if is_new else arrivals[heads[arc]]
                queued += is_new
                arc = next_arcs[arc]

        if is_greedy and root == source:
            root = _nearest_room(network, extent, source)
            if root != NONE:
                scans = 1  # which leaves the source as its only predecessor
                continue
        least = math.inf
        for place in range(first_scan, scans):
            least = scan(network, extent, scanned[place], distance)
        # The first step of a source without edges includes its potential, which is not yet set.
        if least == math.inf or (settled > 1 and least - distance > longest_step):
            return NONE, settled, scans
        root, distance = column_at(network, extent, least), least


@routine
def _predecessor(network: Network, extent: Extent, column: int) -> int:
    """The row that gave this column its distance. Finding it again is faster than recording it."""
    scanned, potentials = pointer(network.scanned), pointer(network.potentials)
    best, least = scanned[0], math.inf
    for place in range(network.scans_before[column]):
        row = scanned[place]
        reduced = costs_of(network, extent, row)[column] - potentials[column] + potentials[row]
        length = reduced + pointer(network.distances)[row]
        best, least = row if length < least else best, min(length, least)
    return best


@separate
def _augment(network: Network, extent: Extent, source: int, sink: int) -> None:
    """Send as much as the path can take. It adds to an edge from its row, and else takes off."""
    arrivals, flows = pointer(network.arrivals), pointer(network.flows)
    amount = min(network.balances[source], network.balances[sink])
    node = sink
    while node != source:
        if arrivals[node] == NONE:
            arrivals[node] = add_edge(network, extent, _predecessor(network, extent, node), node)
        elif node >= extent.width:
            amount = min(amount, flows[arrivals[node] >> 1])
        node = tail(network, arrivals[node])

    node = sink
    while node != source:
        edge = arrivals[node] >> 1
        flows[edge] += amount if node < extent.width else -amount
        node = tail(network, arrivals[node])
        if flows[edge] == 0:
            remove_edge(network, edge)
    network.balances[source] -= amount
    network.balances[sink] -= amount


@routine
def _update_potentials(network: Network, settled: int) -> None:
    """Make the reduced costs 0 along the shortest paths to the settled nodes."""
    queue, distances = pointer(network.queue), pointer(network.distances)
    potentials, prices = pointer(network.potentials), pointer(network.prices)
    farthest = distances[queue[settled - 1]]
    for place in range(settled):
        node = queue[place]
        potentials[node] -= farthest - distances[node]
        prices[node] = potentials[node]


@separate
def send_all(network: Network, extent: Extent, bounds: Bounds, watch: Watch) -> int:
    """Fill an empty plan from the balances and the potentials, and return the status.

    Once the searches are long, the other rows send their mass greedily, and pivots correct that.
    """
    clear_edges(network, extent)
    reset_prices(network, extent)
    stranded, total_scans, is_greedy = 0, 0, False
    for turn in range(extent.rows):
        source = row_in_turn(extent, turn)
        while network.balances[source] > 0:
            is_greedy |= total_scans > bounds.scans * (turn + _HEAD_START)
            if is_greedy and not bounds.may_pivot:
                return NOT_CONVERGED
            sink, settled, scans = _search(network, extent, source, bounds.longest_step, is_greedy)
            if sink != NONE:
                _augment(network, extent, source, sink)
            else:
                stranded += network.balances[source]
                network.balances[source] *= -1
                if stranded > bounds.most_stranded or settled == 1:  # it may have no partner at all
                    return INFEASIBLE
            if is_greedy:
                reset_prices(network, extent)
            else:
                _update_potentials(network, settled)
            total_scans += scans
            if sees_interrupt(watch, settled):
                return NOT_CONVERGED
    return improve(network, extent, watch) if is_greedy else 0
