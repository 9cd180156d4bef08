"""Large finite costs that are meant to forbid pairs.

The parts that they keep apart have equal masses only up to the weights' rounding. Sent across a
cost of 1e9, that difference would swamp the loss. So it is left unsent, as it is beside +inf.
"""

import math

from ..jit import routine
from .network import MASK_RATIO, Extent, Network, costs_of, largest_cost
from .placement import Placement, share_of

FLOAT32_ROUNDING, FLOAT64_ROUNDING = 2.0**-20, 2.0**-46
"""The share of their mass by which weights of these dtypes may be off. A softmax adds the
rounding of its sum."""

_LEAST_GAP = 32  # the ratio of the least mask to the largest other cost


@routine
def _is_in_gap(network: Network, extent: Extent, level: float) -> bool:
    """Whether all costs are far below or far above it, unlike those that merely span a range."""
    below, above = 0.0, math.inf
    for row in range(extent.width, extent.width + extent.rows):
        costs = costs_of(network, extent, row)
        for j in range(extent.columns):
            if costs[j] > level:
                above = min(above, costs[j])
            else:
                below = max(below, abs(costs[j]))
    return above > _LEAST_GAP * below


@routine
def mask_level(network: Network, placement: Placement, rounding: float) -> float:
    """A cost below the masks, if the plan sends only rounding across them; otherwise +inf."""
    extent = placement.extent
    level, mass_above = largest_cost(network, extent) / MASK_RATIO, 0
    for edge in range(extent.rows + extent.columns):
        if network.flows[edge] and network.arc_costs[2 * edge] > level:
            mass_above += network.flows[edge]
    is_rounding = 0 < mass_above <= rounding * placement.total
    return level if is_rounding and _is_in_gap(network, extent, level) else math.inf


@routine
def _share_nearby(network: Network, placement: Placement, node: int, level: float) -> float:
    """How much of the other side's mass this node reaches at costs up to the level."""
    extent, share = placement.extent, 0.0
    if node < extent.width:
        for row in range(extent.width, extent.width + extent.rows):
            if costs_of(network, extent, row)[node] <= level:
                share += share_of(network, placement.rows, row)
    else:
        for j in range(extent.columns):
            if costs_of(network, extent, node)[j] <= level:
                share += share_of(network, placement.columns, j)
    return share


@routine
def leaves_only_rounding(
    network: Network, placement: Placement, level: float, rounding: float
) -> bool:
    """Whether what each node has left is rounding of the mass near it, and not a light outlier."""
    extent = placement.extent
    for node in range(extent.width + extent.rows):
        is_padding = extent.columns <= node < extent.width
        left = 0.0 if is_padding else abs(network.balances[node]) / placement.total
        if left <= FLOAT64_ROUNDING:
            continue
        if left > rounding * _share_nearby(network, placement, node, level):
            return False
    return True
