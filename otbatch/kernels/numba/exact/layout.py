"""From a sample as the user gave it to a network."""

import math
from typing import NamedTuple

from ..internals.annotations import DoublePointer, IndexPointer
from ..jit import routine, separate
from ..simd import LANES, Pointer, at, filled, if_less, load, pointer, smallest, store
from .network import Network, Shape, costs_of

_MASS_BITS = 61  # the total mass is about 2 to this power at most
_GOLDEN_SECTION = 0.382

SHRINK = 2.0**-24
"""The network's float64 costs are the user's times this, so that no sum of them overflows."""


class Side(NamedTuple):
    """The rows or the columns of the user's problem. Either may be the network's rows."""

    weights: DoublePointer
    size: int
    stride: int
    """Between its bins in the cost."""
    live: int
    """How many of its bins have mass."""
    heaviest: float
    mass: float
    """Over the heaviest weight, and so a whole number if they are uniform. NaN for a bad weight."""
    start: DoublePointer
    potentials: DoublePointer
    ends: IndexPointer
    """Where to write its bin of each edge."""


class Layout(NamedTuple):
    """How a sample lies in the network."""

    rows: Side
    columns: Side
    shape: Shape
    is_matching: bool
    scale: float
    """Of the costs."""
    unit: float
    """The heaviest bin of each side has this times the other side's ``mass``."""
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
) -> Side:
    live, heaviest, mass = 0, 0.0, 0.0
    for k in range(size):
        live += weights[k] > 0
        heaviest = max(heaviest, weights[k])
        mass = mass if 0 <= weights[k] < math.inf else math.nan
    lost = 0.0  # by Kahan's summation, since an error here would unbalance masked parts
    for k in range(size if live else 0):
        term = weights[k] / heaviest - lost
        mass, lost = mass + term, ((mass + term) - mass) - term
    return Side(weights, size, stride, live, heaviest, mass, start, potentials, ends)


@routine
def _list_bins(network: Network, side: Side, first_node: int) -> None:
    node = first_node
    for k in range(side.size):
        if side.weights[k] > 0:
            network.bins[node] = k
            node += 1


@routine
def lay_out(
    network: Network, rows: Side, columns: Side, is_matching: bool, has_zeros: bool, scale: float
) -> Layout:
    """Uniform weights become exact integers, since the unit is a power of two."""
    width = -(-columns.live // LANES) * LANES
    _list_bins(network, columns, 0)
    _list_bins(network, rows, width)
    # Neighbours would use up the same columns, so rows take scattered turns. A matching without a
    # start keeps their order, in which it breaks ties as SciPy mostly does.
    count = rows.live + int(has_zeros)
    stride = 1 if is_matching and not has_zeros else int(_GOLDEN_SECTION * count)
    while math.gcd(stride, count) != 1:
        stride += 1
    shape = Shape(count, columns.live, width, stride)
    unit = 2.0 ** (_MASS_BITS - math.ceil(math.log2(rows.mass * columns.mass)))
    total = columns.live if is_matching else int(rows.mass * columns.mass * unit)
    return Layout(rows, columns, shape, is_matching, scale, unit, total)


@separate
def copy_costs(network: Network, layout: Layout, cost: Pointer) -> bool:
    """Copy the costs between the bins with mass, and return whether none is NaN or -inf.

    A row of zeros follows, for a matching that needs one.
    """
    rows, columns, shape = layout.rows, layout.columns, layout.shape
    bins, are_valid = pointer(network.bins), filled(cost, 1.0)
    is_contiguous = columns.stride == 1 and columns.live == columns.size
    in_vectors = shape.columns // LANES * LANES if is_contiguous else 0
    zeros = shape.width + rows.live
    for row in range(shape.width, zeros):
        given, own = at(cost, bins[row] * rows.stride), costs_of(network, shape, row)
        store(own, shape.width - LANES, filled(own, 0.0))
        for j in range(in_vectors, shape.columns):
            own[j] = given[bins[j] * columns.stride]
        for j in range(0, shape.width, LANES):
            entries = load(given if j < in_vectors else own, j)
            are_valid = if_less(-math.inf, entries, are_valid, 0.0)
            store(own, j, layout.scale * entries)
    for j in range(shape.columns):
        costs_of(network, shape, zeros)[j] = 0.0
    return smallest(are_valid) > 0


@routine
def _set_balances(network: Network, side: Side, first_node: int, heaviest: float) -> int:
    """In proportion to the weights, but at least 1. Return their sum."""
    total = 0
    for node in range(first_node, first_node + side.live):
        share = side.weights[network.bins[node]] / side.heaviest
        network.balances[node] = max(1, int(share * heaviest))
        total += network.balances[node]
    return total


@routine
def set_masses(network: Network, layout: Layout) -> None:
    """Both sides get the same total, if the row of zeros counts."""
    rows, columns, shape = layout.rows, layout.columns, layout.shape
    if layout.is_matching:
        room = _set_balances(network, columns, 0, 1.0)
        mass = _set_balances(network, rows, shape.width, 1.0)
        network.balances[shape.width + rows.live] = room - mass
        return
    room = _set_balances(network, columns, 0, rows.mass * layout.unit)
    mass = _set_balances(network, rows, shape.width, columns.mass * layout.unit)
    largest = 0
    for j in range(shape.columns):
        largest = j if network.balances[j] > network.balances[largest] else largest
    network.balances[largest] += mass - room
