"""From a solved network to the results, in the user's order of bins."""

import math

from ..blocks import fill
from ..internals.annotations import DoublePointer
from ..jit import routine, separate
from ..simd import Pointer, at
from .network import NONE, Network, ends_of
from .placement import Histogram, Placement, share_of, units_of


@routine
def _write_potentials(
    network: Network, side: Histogram, first_node: int, origin: float, scale: float
) -> None:
    """Those of the bins that have edges. The others are NaN."""
    fill(side.potentials, side.size, math.nan)
    for node in range(first_node, first_node + side.live):
        if network.first_arcs[node] != NONE:
            side.potentials[network.bins[node]] = (network.potentials[node] - origin) / scale


@routine
def write_partners(
    network: Network, placement: Placement, is_transposed: bool, partners: Pointer
) -> None:
    extent = placement.extent
    for edge in range(extent.rows + extent.columns):
        if network.flows[edge]:
            row, column = ends_of(network, edge)
            if row < extent.width + placement.rows.live:  # which leaves out the spare row
                own, partner = (column, row) if is_transposed else (row, column)
                partners[network.bins[own]] = network.bins[partner]


@routine
def _share_on(network: Network, placement: Placement, edge: int) -> float:
    """As a part of its lighter end's weight, which a whole number may have rounded by far."""
    row, column = ends_of(network, edge)
    of_row = share_of(network, placement.rows, row)
    of_column = share_of(network, placement.columns, column)
    lighter = row if of_row < of_column else column
    return network.flows[edge] / units_of(network, placement, lighter) * min(of_row, of_column)


@routine
def write_plan(network: Network, placement: Placement, mass: float, masses: Pointer) -> float:
    """With the potentials, which get equal means. Return the plan's cost."""
    extent, potentials = placement.extent, network.potentials
    mean_cost, middle = 0.0, 0.0
    for edge in range(extent.rows + extent.columns):
        if network.flows[edge]:
            node, column = ends_of(network, edge)
            share, cost = _share_on(network, placement, edge), network.arc_costs[2 * edge]
            placement.rows.ends[edge] = network.bins[node]
            placement.columns.ends[edge] = network.bins[column]
            masses[edge] = mass * share
            mean_cost += share * cost
            middle += share * (potentials[column] + potentials[node]) / 2
    _write_potentials(network, placement.rows, extent.width, middle, -placement.scale)
    _write_potentials(network, placement.columns, 0, middle, placement.scale)
    return mass * mean_cost / placement.scale


@separate
def extend(
    potentials: DoublePointer, cost: Pointer, side: Histogram, other: Histogram, unset: float
) -> None:
    """Replace each NaN by ``min(C - the other side's potentials)``, if that is finite.

    Args:
        unset: What a NaN of the other side stands for. If it is NaN too, that bin is left out.
    """
    for k in range(side.size):
        if math.isnan(potentials[k]):
            costs, least = at(cost, k * side.stride), math.inf
            for partner in range(other.size):
                given = other.potentials[partner]
                reduced = costs[partner * other.stride] - (unset if math.isnan(given) else given)
                least = reduced if reduced < least else least
            potentials[k] = least if math.isfinite(least) else math.nan
