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
from .network import NONE, Extent, Network, add_edge, remove_edge, row_in_turn, tail
from .scans import column_at, least_reduced_cost, reset_prices

_CANDIDATES = 16  # rows, of which the most negative reduced cost enters
_ROUNDING = 2.0**-46  # of a sum along a path, relative to its largest partial sum
_MOST_PIVOTS = 64  # for each node. The hardest samples take about 10.


@routine
def _set_node(
    network: Network, node: int, arrival: int, depth: int, potential: float, error: float
) -> None:
    """A potential rounds as the largest on its way from the root does.

    The price is lowered by that much, so that rounding alone never makes a reduced cost negative.
    """
    error = max(error, _ROUNDING * abs(potential))
    pointer(network.arrivals)[node], pointer(network.depths)[node] = arrival, depth
    pointer(network.potentials)[node], pointer(network.errors)[node] = potential, error
    pointer(network.prices)[node] = potential - error


@routine
def _set_child(network: Network, parent: int, arc: int) -> int:
    """Return the child that the arc leads to."""
    child, depth = pointer(network.heads)[arc], pointer(network.depths)[parent] + 1
    potential = pointer(network.potentials)[parent] + pointer(network.arc_costs)[arc]
    _set_node(network, child, arc, depth, potential, pointer(network.errors)[parent])
    return child


@separate
def _hang_below(network: Network, top: int) -> None:
    """Set the parents, depths and potentials of all the nodes below this one."""
    queue, next_arcs = pointer(network.queue), pointer(network.next_arcs)
    queue[0], done, queued = top, 0, 1
    while done < queued:
        node = queue[done]
        done += 1
        arc, to_parent = pointer(network.first_arcs)[node], pointer(network.arrivals)[node] ^ 1
        while arc != NONE:
            if arc != to_parent:
                child = _set_child(network, node, arc)
                is_leaf = next_arcs[pointer(network.first_arcs)[child]] == NONE
                queue[queued] = child
                queued += not is_leaf
            arc = next_arcs[arc]


@routine
def _hang_all(network: Network, extent: Extent) -> None:
    for node in range(extent.width + extent.rows):
        network.depths[node] = NONE
    for node in range(extent.width + extent.rows):
        if network.depths[node] == NONE and not extent.columns <= node < extent.width:
            _set_node(network, node, NONE, 0, network.potentials[node], 0.0)
            _hang_below(network, node)


@routine
def _push(network: Network, extent: Extent, node: int, apex: int, amount: int) -> None:
    """Send mass from the node up to the apex. A negative amount goes down."""
    while node != apex:
        arc = network.arrivals[node]
        network.flows[arc >> 1] += amount if node >= extent.width else -amount
        node = tail(network, arc)


@separate
def _pivot(network: Network, extent: Extent, row: int, column: int) -> None:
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
            if down >= extent.width and flows[edge] < most_down:
                leaving_down, most_down = edge, flows[edge]
            down = tail(network, arrivals[down])
        else:
            edge = arrivals[up] >> 1
            if up < extent.width and flows[edge] <= most_up:
                leaving_up, most_up = edge, flows[edge]
            up = tail(network, arrivals[up])

    amount = min(most_down, most_up) if down == up else 0
    if amount > 0:
        _push(network, extent, row, down, -amount)
        _push(network, extent, column, up, amount)
    if most_up == amount:
        remove_edge(network, leaving_up)
    elif most_down == amount:
        remove_edge(network, leaving_down)
    arc = add_edge(network, extent, row, column)
    flows[arc >> 1] = amount
    if most_up == amount:
        _hang_below(network, _set_child(network, row, arc))
    else:
        _hang_below(network, _set_child(network, column, arc + 1))


@separate
def improve(network: Network, extent: Extent, watch: Watch) -> int:
    """Pivot until no row has a negative reduced cost, and return the status."""
    _hang_all(network, extent)
    turn = 0
    for _ in range(_MOST_PIVOTS * (extent.rows + extent.columns)):
        best, least, scans = NONE, math.inf, 0
        while scans < extent.rows and (scans < _CANDIDATES or best == NONE):
            row = row_in_turn(extent, turn + scans)
            reduced = least_reduced_cost(network, extent, row)
            if reduced < min(least, -network.errors[row]):
                best, least = row, reduced
            scans += 1
        if best == NONE:
            reset_prices(network, extent)
            return 0
        if sees_interrupt(watch, scans + _CANDIDATES):
            break
        turn = (turn + scans) % extent.rows
        column = column_at(network, extent, least_reduced_cost(network, extent, best))
        _pivot(network, extent, best, column)
    return NOT_CONVERGED
