"""From a sample as the user gave it to a network."""

import math
from typing import NamedTuple

from ..blocks import clear, padded
from ..internals.annotations import DoublePointer, IndexPointer
from ..jit import routine, separate
from ..simd import LANES, Pointer, at, filled, if_less, load, pointer, smallest, store
from .network import Extent, Network, costs_of

_MASS_BITS = 61  # the total mass is about 2 to this power at most
_GOLDEN_SECTION = 0.382

SHRINK = 2.0**-24
"""The network's float64 costs are the user's times this, so that no sum of them overflows."""


class Histogram(NamedTuple):
    """The rows or the columns of the user's problem. Either may be the network's rows."""

    weights: DoublePointer
    size: int
    stride: int
    """Between its bins in the cost."""
    live: int
    """How many of its bins have mass."""
    heaviest: float
    relative_mass: float
    """Over the heaviest weight, and so a whole number if they are uniform. NaN for a bad weight."""
    start: DoublePointer
    potentials: DoublePointer
    ends: IndexPointer
    """Where to write its bin of each edge."""


class Placement(NamedTuple):
    """How a sample lies in the network."""

    rows: Histogram
    columns: Histogram
    extent: Extent
    is_matching: bool
    scale: float
    """Of the costs."""
    unit: float
    """A power of two. A bin's whole number is its share, times this and both ``relative_mass``."""
    total: int
    """The mass that is to be sent, up to rounding."""


@routine
def weigh(
    weights: DoublePointer,
    size: int,
    stride: int,
    start: DoublePointer,
    potentials: DoublePointer,
    ends: IndexPointer,
) -> Histogram:
    live, heaviest, mass = 0, 0.0, 0.0
    for k in range(size):
        live += weights[k] > 0
        heaviest = max(heaviest, weights[k])
        mass = mass if 0 <= weights[k] < math.inf else math.nan
    lost = 0.0  # by Kahan's summation, since an error here would unbalance masked parts
    for k in range(size if live else 0):
        term = weights[k] / heaviest - lost
        mass, lost = mass + term, ((mass + term) - mass) - term
    return Histogram(weights, size, stride, live, heaviest, mass, start, potentials, ends)


@routine
def _list_bins(network: Network, side: Histogram, first_node: int) -> None:
    node = first_node
    for k in range(side.size):
        if side.weights[k] > 0:
            network.bins[node] = k
            node += 1


@routine
def lay_out(
    network: Network,
    rows: Histogram,
    columns: Histogram,
    is_matching: bool,
    has_spare_row: bool,
    scale: float,
) -> Placement:
    """Uniform weights become exact integers, since the unit is a power of two."""
    width = padded(columns.live)
    _list_bins(network, columns, 0)
    _list_bins(network, rows, width)
    # Neighbours would use up the same columns, so rows take scattered turns. A matching without a
    # start keeps their order, in which it breaks ties as SciPy mostly does.
    count = rows.live + int(has_spare_row)
    leap = 1 if is_matching and not has_spare_row else int(_GOLDEN_SECTION * count)
    while math.gcd(leap, count) != 1:
        leap += 1
    extent = Extent(count, columns.live, width, leap)
    unit = 2.0 ** (_MASS_BITS - math.ceil(math.log2(rows.relative_mass * columns.relative_mass)))
    total = columns.live if is_matching else int(rows.relative_mass * columns.relative_mass * unit)
    return Placement(rows, columns, extent, is_matching, scale, unit, total)


@separate
def copy_costs(network: Network, placement: Placement, cost: Pointer) -> bool:
    """Copy the costs between the bins with mass, and return whether none is NaN or -inf.

    A spare row of zeros follows, for a matching that needs one.
    """
    rows, columns, extent = placement.rows, placement.columns, placement.extent
    bins, are_valid = pointer(network.bins), filled(cost, 1.0)
    is_contiguous = columns.stride == 1 and columns.live == columns.size
    in_vectors = extent.columns // LANES * LANES if is_contiguous else 0
    spare_row = extent.width + rows.live
    for row in range(extent.width, spare_row):
        given, own = at(cost, bins[row] * rows.stride), costs_of(network, extent, row)
        store(own, extent.width - LANES, filled(own, 0.0))
        for j in range(in_vectors, extent.columns):
            own[j] = given[bins[j] * columns.stride]
        for j in range(0, extent.width, LANES):
            entries = load(given if j < in_vectors else own, j)
            are_valid = if_less(-math.inf, entries, are_valid, 0.0)
            store(own, j, placement.scale * entries)
    clear(costs_of(network, extent, spare_row), extent.width)
    return smallest(are_valid) > 0


@routine
def share_of(network: Network, side: Histogram, node: int) -> float:
    """The node's share of its side's mass."""
    return side.weights[network.bins[node]] / side.heaviest / side.relative_mass


@routine
def units_of(network: Network, placement: Placement, node: int) -> int:
    """The node's mass as a whole number. However light it is, it gets an edge."""
    if placement.is_matching:
        return 1
    side, other = placement.rows, placement.columns
    if node < placement.extent.width:
        side, other = other, side
    relative_weight = side.weights[network.bins[node]] / side.heaviest
    return max(1, int(relative_weight * other.relative_mass * placement.unit))


@routine
def set_masses(network: Network, placement: Placement) -> None:
    """A matching's spare row, or else the largest column, makes the sides' totals equal."""
    extent, balances = placement.extent, network.balances
    spare_row, largest, excess = extent.width + placement.rows.live, 0, 0
    for j in range(extent.columns):
        balances[j] = units_of(network, placement, j)
        excess += balances[j]
        largest = j if balances[j] > balances[largest] else largest
    for row in range(extent.width, spare_row):
        balances[row] = units_of(network, placement, row)
        excess -= balances[row]
    if placement.is_matching:
        balances[spare_row] = excess
    else:
        balances[largest] -= excess
