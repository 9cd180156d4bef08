"""The pass over one row's reduced costs ``C - f - g``, in which nearly all the time goes."""

import math

from ..blocks import fill
from ..jit import routine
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
from .network import NONE, Extent, Network, costs_of


@routine
def reset_prices(network: Network, extent: Extent) -> None:
    for j in range(extent.width):
        network.prices[j] = network.potentials[j] if j < extent.columns else -math.inf


@routine
def clear_estimates(network: Network, extent: Extent) -> None:
    fill(pointer(network.estimates), extent.width, math.inf)


@routine
def scan(network: Network, extent: Extent, row: int, distance: float) -> float:
    """Lower the estimates by the paths through a row at this distance. Return the least of all."""
    costs, potential = costs_of(network, extent, row), network.potentials[row]
    estimates, prices = pointer(network.estimates), pointer(network.prices)
    least = filled(estimates, math.inf)
    for j in range(0, extent.width, LANES):
        reduced = converted(estimates, load(costs, j)) - load(prices, j) + potential
        lowered = minimum(reduced + distance, load(estimates, j))
        store(estimates, j, lowered)
        least = minimum(lowered, least)
    return smallest(least)


@routine
def least_reduced_cost(network: Network, extent: Extent, row: int) -> float:
    """It leaves that row's reduced costs as the estimates."""
    clear_estimates(network, extent)
    return scan(network, extent, row, 0.0)


@routine
def column_at(network: Network, extent: Extent, distance: float) -> int:
    """A column with this estimate. Among ties, one that has room ends the search."""
    estimates, balances, found = pointer(network.estimates), pointer(network.balances), NONE
    for first in range(0, extent.width, LANES):
        lanes = equal_lanes(distance, load(estimates, first))
        while lanes:
            found = first + lowest_bit(lanes)
            if balances[found] > 0:
                return found
            lanes &= lanes - 1
    return found
