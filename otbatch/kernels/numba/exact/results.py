"""From a solved network to the results, in the user's order of bins."""

import math

from ..internals.annotations import DoublePointer
from ..jit import routine, separate
from ..simd import Pointer, at
from .layout import Layout, Side
from .network import NONE, Network, ends_of


@routine
def _write_potentials(
    network: Network, side: Side, first_node: int, origin: float, scale: float
) -> None:
    """Those of the bins that have edges. The others are NaN."""
    for k in range(side.size):
        side.potentials[k] = math.nan
    for node in range(first_node, first_node + side.live):
        if network.first_arcs[node] != NONE:
            side.potentials[network.bins[node]] = (network.potentials[node] - origin) / scale


@routine
def write_partners(
    network: Network, layout: Layout, is_transposed: bool, partners: Pointer
) -> None:
    shape = layout.shape
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            row, column = ends_of(network, edge)
            if row < shape.width + layout.rows.live:  # which leaves out the row of zeros
                own, partner = (column, row) if is_transposed else (row, column)
                partners[network.bins[own]] = network.bins[partner]


@routine
def write_plan(network: Network, layout: Layout, mass: float, masses: Pointer) -> float:
    """With the potentials, which get equal means. Return the plan's cost."""
    shape, potentials = layout.shape, network.potentials
    mean_cost, middle = 0.0, 0.0
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            node, column = ends_of(network, edge)
            share, cost = network.flows[edge] / layout.total, network.arc_costs[2 * edge]
            layout.rows.ends[edge] = network.bins[node]
            layout.columns.ends[edge] = network.bins[column]
            masses[edge] = mass * share
            mean_cost += share * cost
            middle += share * (potentials[column] + potentials[node]) / 2
    _write_potentials(network, layout.rows, shape.width, middle, -layout.scale)
    _write_potentials(network, layout.columns, 0, middle, layout.scale)
    return mass * mean_cost / layout.scale


@separate
def extend(potentials: DoublePointer, cost: Pointer, side: Side, other: Side, unset: float) -> None:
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
