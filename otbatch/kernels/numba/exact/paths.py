"""Successive shortest paths: each row in turn sends its mass to the nearest columns with room.

Distances are in the reduced costs ``C - f - g``. Those are 0 on the edges, and never negative in a
row that has had its turn. So Dijkstra's search applies, and the plan so far is always optimal. Any
``g`` will do at the start, and the nearer it is to the optimal one, the sooner each search ends.
"""

import math
from typing import NamedTuple

from ....core.status import INFEASIBLE, NOT_CONVERGED
from ..jit import routine, separate
from ..simd import (
    LANES,
    converted,
    equal_lanes,
    filled,
    load,
    lowest_bit,
    minimum,
    pointer,
    smallest,
    store,
)
from ..threads import Watch, sees_interrupt
from .network import NONE, Network, Shape, add_edge, clear_edges, costs_of, remove_edge, tail

_HEAD_START = 32  # sources


class Bounds(NamedTuple):
    scans: float
    """A sample is given up when its searches have scanned this many rows for each source."""
    stranded: int
    """The most mass that may be left without a path."""
    step: float
    """A search ends without a path if the next column is this much farther than the last."""


@routine
def reset_prices(network: Network, shape: Shape) -> None:
    for j in range(shape.width):
        network.prices[j] = network.potentials[j] if j < shape.columns else -math.inf


@routine
def clear_estimates(network: Network, shape: Shape) -> None:
    estimates = pointer(network.estimates)
    for j in range(0, shape.width, LANES):
        store(estimates, j, filled(estimates, math.inf))


@routine
def scan(network: Network, shape: Shape, row: int, distance: float) -> float:
    """Lower the estimates by the paths through a row at this distance. Return the least of all."""
    costs, potential = costs_of(network, shape, row), network.potentials[row]
    estimates, prices = pointer(network.estimates), pointer(network.prices)
    least = filled(estimates, math.inf)
    for j in range(0, shape.width, LANES):
        reduced = converted(estimates, load(costs, j)) - load(prices, j) + potential
        lowered = minimum(reduced + distance, load(estimates, j))
        store(estimates, j, lowered)
        least = minimum(lowered, least)
    return smallest(least)


@routine
def _column_at(network: Network, shape: Shape, distance: float) -> int:
    """A column with this estimate. Among ties, one that has room ends the search."""
    estimates, balances, found = pointer(network.estimates), pointer(network.balances), NONE
    for first in range(0, shape.width, LANES):
        lanes = equal_lanes(distance, load(estimates, first))
        while lanes:
            found = first + lowest_bit(lanes)
            if balances[found] > 0:
                return found
            lanes &= lanes - 1
    return found


@separate
def _search(network: Network, shape: Shape, source: int, step: float) -> tuple[int, int, int]:
    """Find the nearest column with room, or ``NONE``.

    Also return how many nodes are settled, and how many rows were scanned. A tree of the plan is
    settled as a whole. So a path enters each tree only once, and its new edges close no cycle.
    """
    queue, arrivals, scanned = (
        pointer(network.queue),
        pointer(network.arrivals),
        pointer(network.scanned),
    )
    first_arcs, next_arcs, heads = (
        pointer(network.first_arcs),
        pointer(network.next_arcs),
        pointer(network.heads),
    )
    distances, estimates, prices = (
        pointer(network.distances),
        pointer(network.estimates),
        pointer(network.prices),
    )
    clear_estimates(network, shape)
    settled, scans = 0, 0
    root, distance = source, 0.0
    while True:
        queue[settled], arrivals[root], network.scans_before[root] = root, NONE, scans
        queued, first_scan = settled + 1, scans
        while settled < queued:  # a branch on the kind of node would be mispredicted
            node = queue[settled]
            settled += 1
            distances[node] = distance
            if pointer(network.balances)[node] > 0 and node != source:
                return node, settled, first_scan
            estimates[node], prices[node] = math.inf, -math.inf
            scanned[scans] = node
            scans += node >= shape.width
            arc = first_arcs[node]
            while arc != NONE:
                is_new = arc ^ 1 != arrivals[node]
                queue[queued] = heads[arc]
                arrivals[heads[arc]] = arc if is_new else arrivals[heads[arc]]
                queued += is_new
                arc = next_arcs[arc]

        least = math.inf
        for place in range(first_scan, scans):
            least = scan(network, shape, scanned[place], distance)
        if least == math.inf or (settled > 1 and least - distance > step):
            return NONE, settled, scans
        root, distance = _column_at(network, shape, least), least


@routine
def _predecessor(network: Network, shape: Shape, column: int) -> int:
    """The row that gave this column its distance. Finding it again is faster than recording it."""
    scanned, potentials = pointer(network.scanned), pointer(network.potentials)
    best, least = scanned[0], math.inf
    for place in range(network.scans_before[column]):
        row = scanned[place]
        reduced = costs_of(network, shape, row)[column] - potentials[column] + potentials[row]
        length = reduced + pointer(network.distances)[row]
        best, least = row if length < least else best, min(length, least)
    return best


@separate
def _augment(network: Network, shape: Shape, source: int, sink: int) -> None:
    """Send as much as the path can take. It adds to an edge from its row, and else takes off."""
    arrivals, flows = pointer(network.arrivals), pointer(network.flows)
    amount = min(network.balances[source], network.balances[sink])
    node = sink
    while node != source:
        if arrivals[node] == NONE:
            arrivals[node] = add_edge(network, _predecessor(network, shape, node), node)
        elif node >= shape.width:
            amount = min(amount, flows[arrivals[node] >> 1])
        node = tail(network, arrivals[node])

    node = sink
    while node != source:
        edge = arrivals[node] >> 1
        flows[edge] += amount if node < shape.width else -amount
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
def send_all(network: Network, shape: Shape, bounds: Bounds, watch: Watch) -> int:
    """Fill an empty plan from the balances and the potentials, and return the status."""
    clear_edges(network, shape)
    reset_prices(network, shape)
    stranded, total_scans = 0, 0
    for source in range(shape.width, shape.width + shape.rows):
        while network.balances[source] > 0:
            sink, settled, scans = _search(network, shape, source, bounds.step)
            if sink != NONE:
                _augment(network, shape, source, sink)
            else:
                stranded += network.balances[source]
                network.balances[source] = 0
                if stranded > bounds.stranded or settled == 1:  # it may have no partner at all
                    return INFEASIBLE
            _update_potentials(network, settled)
            total_scans += scans
            sources = source - shape.width + _HEAD_START
            if total_scans > bounds.scans * sources or sees_interrupt(watch, settled):
                return NOT_CONVERGED
    return 0
