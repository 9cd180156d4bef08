"""Large finite costs that are meant to forbid pairs.

The parts that they keep apart have equal masses only up to the weights' rounding. Sent across a
cost of 1e9, that difference would swamp the loss. So it is left unsent, as it is beside +inf.
"""

import math

from ..jit import routine
from .layout import Layout, Side
from .network import MASK_RATIO, Network, costs_of, largest_cost

FLOAT32_ROUNDING, FLOAT64_ROUNDING = 2.0**-20, 2.0**-46
"""The share of their mass by which weights of these dtypes may be off. A softmax adds the
rounding of its sum."""


@routine
def mask_level(network: Network, layout: Layout, rounding: float) -> float:
    """A cost above which the plan sends no more than rounding, and pays much for it; or +inf."""
    shape = layout.shape
    level = largest_cost(network, shape) / MASK_RATIO
    mass_above, paid_above, paid = 0, 0.0, 0.0
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            cost = network.arc_costs[2 * edge]
            term = network.flows[edge] / layout.total * abs(cost)
            paid += term
            if cost > level:
                mass_above += network.flows[edge]
                paid_above += term
    return (
        level
        if mass_above <= rounding * layout.total and paid_above > rounding * paid
        else math.inf
    )


@routine
def _share_of(network: Network, side: Side, node: int) -> float:
    return side.weights[network.bins[node]] / side.heaviest / side.mass


@routine
def _share_nearby(network: Network, layout: Layout, node: int, level: float) -> float:
    """How much of the other side's mass this node reaches at costs up to the level."""
    shape, share = layout.shape, 0.0
    if node < shape.width:
        for row in range(shape.width, shape.width + shape.rows):
            if costs_of(network, shape, row)[node] <= level:
                share += _share_of(network, layout.rows, row)
    else:
        for j in range(shape.columns):
            if costs_of(network, shape, node)[j] <= level:
                share += _share_of(network, layout.columns, j)
    return share


@routine
def leaves_only_rounding(network: Network, layout: Layout, level: float, rounding: float) -> bool:
    """Whether what each node has left is rounding of the mass near it, and not a light outlier."""
    shape = layout.shape
    for node in range(shape.width + shape.rows):
        if not shape.columns <= node < shape.width:
            left = abs(network.balances[node]) / layout.total
            if left > FLOAT64_ROUNDING and left > rounding * _share_nearby(
                network, layout, node, level
            ):
                return False
    return True
