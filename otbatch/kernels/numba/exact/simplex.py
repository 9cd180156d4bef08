"""The network simplex method, which makes any plan optimal.

It finishes the samples in which searches grow long, as they do for plain distances, where a great
many pairs are nearly tight. A pivot moves about as much mass as a search, and scans few rows.

Each tree hangs from a root, and ``arrivals`` are the arcs from the parents. An edge without mass
always has its row as the child. Pivots keep that true, which is Cunningham's rule against cycling.
"""

import math

from ....core.status import NOT_CONVERGED
from ..jit import routine, separate
from ..simd import pointer
from ..threads import Watch, sees_interrupt
from .network import NONE, Network, Shape, add_edge, remove_edge, row_in_turn, tail
from .scans import clear_estimates, column_at, scan

_CANDIDATES = 16  # rows, of which the most negative reduced cost enters
_ROUNDING = 2.0**-44  # of a reduced cost, relative to the potentials
_MOST_PIVOTS = 256  # for each node. Only rounding could exhaust them.


@separate
def _hang(network: Network, top: int, arrival: int) -> None:
    """Set the parents, depths and potentials from ``top`` down."""
    queue, arrivals, heads = (
        pointer(network.queue),
        pointer(network.arrivals),
        pointer(network.heads),
    )
    depths, potentials = pointer(network.depths), pointer(network.potentials)
    queue[0], arrivals[top], depths[top] = top, arrival, 0
    if arrival != NONE:
        depths[top] = depths[tail(network, arrival)] + 1
        potentials[top] = potentials[tail(network, arrival)] + network.arc_costs[arrival]
    done, queued = 0, 1
    while done < queued:
        node = queue[done]
        done += 1
        pointer(network.prices)[node] = potentials[node]
        arc = pointer(network.first_arcs)[node]
        while arc != NONE:
            if arc ^ 1 != arrivals[node]:
                child = heads[arc]
                queue[queued], arrivals[child], depths[child] = child, arc, depths[node] + 1
                potentials[child] = potentials[node] + pointer(network.arc_costs)[arc]
                queued += 1
            arc = pointer(network.next_arcs)[arc]


@routine
def _hang_all(network: Network, shape: Shape) -> float:
    """Return the potentials' mean size."""
    nodes, size = shape.width + shape.rows, 0.0
    for node in range(nodes):
        network.depths[node] = NONE
    for node in range(nodes):
        if network.depths[node] == NONE and not shape.columns <= node < shape.width:
            _hang(network, node, NONE)
        size += abs(network.potentials[node]) / nodes
    return size


@routine
def _push(network: Network, shape: Shape, node: int, apex: int, amount: int) -> None:
    """Send mass from the node up to the apex. A negative amount goes down."""
    while node != apex:
        arc = network.arrivals[node]
        network.flows[arc >> 1] += amount if node >= shape.width else -amount
        node = tail(network, arc)


@separate
def _pivot(network: Network, shape: Shape, row: int, column: int) -> None:
    """Add this pair, and send mass round the cycle that it closes until an edge is empty.

    The mass goes from the apex down to the row, across, and up from the column. Of the edges that
    are then empty, the last on that way leaves. Between two trees no mass moves.
    """
    depths, arrivals, flows = pointer(network.depths), pointer(network.arrivals), network.flows
    down, up = row, column
    leaving_down, leaving_up, most_down, most_up = NONE, NONE, 2**62, 2**62
    while down != up and depths[down] + depths[up] > 0:
        if depths[down] >= depths[up]:
            edge = arrivals[down] >> 1
            if down >= shape.width and flows[edge] < most_down:
                leaving_down, most_down = edge, flows[edge]
            down = tail(network, arrivals[down])
        else:
            edge = arrivals[up] >> 1
            if up < shape.width and flows[edge] <= most_up:
                leaving_up, most_up = edge, flows[edge]
            up = tail(network, arrivals[up])

    amount = min(most_down, most_up) if down == up else 0
    if amount > 0:
        _push(network, shape, row, down, -amount)
        _push(network, shape, column, up, amount)
    if most_up == amount:
        remove_edge(network, leaving_up)
    elif most_down == amount:
        remove_edge(network, leaving_down)
    arc = add_edge(network, shape, row, column)
    flows[arc >> 1] = amount
    if most_up == amount:
        _hang(network, column, arc)
    else:
        _hang(network, row, arc + 1)


@routine
def _least_reduced_cost(network: Network, shape: Shape, row: int) -> float:
    clear_estimates(network, shape)
    return scan(network, shape, row, 0.0)


@separate
def improve(network: Network, shape: Shape, watch: Watch) -> int:
    """Pivot until no row has a negative reduced cost, and return the status."""
    size, turn = _hang_all(network, shape), 0
    for _ in range(_MOST_PIVOTS * (shape.rows + shape.columns)):
        best, least, scans = NONE, math.inf, 0
        while scans < shape.rows and (scans < _CANDIDATES or best == NONE):
            row = row_in_turn(shape, turn + scans)
            reduced = _least_reduced_cost(network, shape, row)
            if reduced < min(least, -_ROUNDING * (size + abs(network.potentials[row]))):
                best, least = row, reduced
            scans += 1
        if best == NONE:
            return 0
        if sees_interrupt(watch, scans + _CANDIDATES):
            break
        turn = (turn + scans) % shape.rows
        column = column_at(network, shape, _least_reduced_cost(network, shape, best))
        _pivot(network, shape, best, column)
    return NOT_CONVERGED
