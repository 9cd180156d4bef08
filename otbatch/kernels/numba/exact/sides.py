"""From a sample as the user gave it to a network, and from the network to its results."""

import math
from typing import NamedTuple

from ..internals.annotations import DoublePointer, IndexPointer
from ..jit import routine, separate
from ..simd import LANES, Pointer, at, filled, if_less, load, pointer, smallest, store
from .network import NONE, Network, Shape, costs_of

SHRINK = 2.0**-24
"""The network's float64 costs are the user's times this, so that no sum of them overflows."""


class Side(NamedTuple):
    """The rows or the columns of the user's problem. Either may be the network's rows."""

    weights: DoublePointer
    size: int
    stride: int
    """Between its bins in the cost."""
    count: int
    """Of the bins with mass."""
    heaviest: float
    mass: float
    """Over the heaviest weight, and so a whole number if they are uniform. NaN for a bad weight."""
    start: DoublePointer
    potentials: DoublePointer
    ends: IndexPointer
    """Where to write its bin of each edge."""


@routine
def weigh(weights: DoublePointer, size: int) -> tuple[int, float, float]:
    """The ``count``, ``heaviest`` and ``mass`` of a side."""
    count, heaviest, mass = 0, 0.0, 0.0
    for k in range(size):
        if not 0 <= weights[k] < math.inf:
            return 0, 0.0, math.nan
        count += weights[k] > 0
        heaviest = max(heaviest, weights[k])
    for k in range(size if count else 0):
        mass += weights[k] / heaviest
    return count, heaviest, mass


@routine
def list_bins(network: Network, side: Side, first_node: int) -> None:
    node = first_node
    for k in range(side.size):
        if side.weights[k] > 0:
            network.bins[node] = k
            node += 1


@separate
def copy_costs(
    network: Network, shape: Shape, cost: Pointer, rows: Side, columns: Side, scale: float
) -> bool:
    """Copy the costs between the bins with mass, and return whether none is NaN or -inf.

    A row of zeros follows, for a matching that needs one.
    """
    bins, are_valid = pointer(network.bins), filled(cost, 1.0)
    is_contiguous = columns.stride == 1 and columns.count == columns.size
    in_vectors = shape.columns // LANES * LANES if is_contiguous else 0
    zeros = shape.width + rows.count
    for row in range(shape.width, zeros):
        given, own = at(cost, bins[row] * rows.stride), costs_of(network, shape, row)
        store(own, shape.width - LANES, filled(own, 0.0))
        for j in range(in_vectors, shape.columns):
            own[j] = given[bins[j] * columns.stride]
        for j in range(0, shape.width, LANES):
            entries = load(given if j < in_vectors else own, j)
            are_valid = if_less(-math.inf, entries, are_valid, 0.0)
            store(own, j, scale * entries)
    for j in range(shape.columns):
        costs_of(network, shape, zeros)[j] = 0.0
    return smallest(are_valid) > 0


@routine
def set_balances(network: Network, side: Side, first_node: int, unit: float) -> int:
    """The heaviest bin gets ``unit``, and the others their share, but at least 1. Return the sum."""
    total = 0
    for node in range(first_node, first_node + side.count):
        share = side.weights[network.bins[node]] / side.heaviest
        network.balances[node] = max(1, int(share * unit))
        total += network.balances[node]
    return total


@routine
def write_potentials(
    network: Network, side: Side, first_node: int, origin: float, scale: float
) -> None:
    """Those of the bins that have edges. The others are NaN."""
    for k in range(side.size):
        side.potentials[k] = math.nan
    for node in range(first_node, first_node + side.count):
        if network.first_arcs[node] != NONE:
            side.potentials[network.bins[node]] = (network.potentials[node] - origin) / scale


@separate
def extend(potentials: DoublePointer, cost: Pointer, side: Side, other: Side) -> None:
    """Replace each NaN by ``min(C - the other side's potentials)``, if that is finite."""
    for k in range(side.size):
        if math.isnan(potentials[k]):
            costs, least = at(cost, k * side.stride), math.inf
            for partner in range(other.size):
                reduced = costs[partner * other.stride] - other.potentials[partner]
                least = reduced if reduced < least else least
            potentials[k] = least if math.isfinite(least) else math.nan
