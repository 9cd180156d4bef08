"""The attempts at a sample's plan, and the certificate that ends them."""

import math

from ....core.status import INFEASIBLE, NOT_CONVERGED
from ..jit import routine, separate
from ..threads import Watch
from .layout import Layout, set_masses
from .masks import leaves_only_rounding, mask_level
from .network import Network, Shape, ends_of, largest_cost
from .paths import Bounds, send_all
from .scans import clear_estimates, reset_prices, scan

FIRST, STARTED, LAST = range(3)
"""The first attempt solves a small sample, and a large one only if that is trivial, as with many
ties. The second has a start. The last has neither a start nor pivots, which can both lose digits
to huge potentials."""

SMALL_PLAN, SMALL_MATCHING = 2**13, 2**15
"""So many pairs take about as long without a start as the least that a start does."""

_TRIVIAL_SCANS = 3  # for each source
_SCANS_BEFORE_PIVOTS = 40
_EPSILON = 2.0**-52
_LARGEST_GAP = 2.0**-36  # relative to the terms that it is a sum of


@routine
def _set_potentials(network: Network, layout: Layout, stage: int) -> bool:
    """Return False if a column that must be filled has no partner."""
    shape, potentials = layout.shape, network.potentials
    for node in range(shape.width + shape.rows):
        potentials[node] = 0.0
    if stage == STARTED and math.isfinite(layout.columns.start[network.bins[0]]):
        for j in range(shape.columns):
            start = layout.columns.start[network.bins[j]]
            potentials[j] = layout.scale * start if math.isfinite(start) else 0.0
    elif not layout.is_matching:  # each column's least cost, so that a far one looks near
        reset_prices(network, shape)
        clear_estimates(network, shape)
        for node in range(shape.width, shape.width + shape.rows):
            scan(network, shape, node, 0.0)
        for j in range(shape.columns):
            if network.estimates[j] == math.inf:
                return False
            potentials[j] = network.estimates[j]
    return True


@separate
def _send(
    network: Network, layout: Layout, stage: int, stranded: int, step: float, watch: Watch
) -> int:
    """Solve from an empty plan, and return the status."""
    shape = layout.shape
    set_masses(network, layout)
    if not _set_potentials(network, layout, stage):
        return INFEASIBLE
    small = SMALL_MATCHING if layout.is_matching else SMALL_PLAN
    if stage == FIRST and shape.rows * shape.columns > small:
        # With a start, a matching would have as many sources as columns.
        scans, may_pivot = _TRIVIAL_SCANS * max(1.0, shape.columns / shape.rows), False
    elif stage == LAST or (stage == FIRST and layout.is_matching):  # pivots need equal masses
        scans, may_pivot = math.inf, False
    else:
        scans, may_pivot = _SCANS_BEFORE_PIVOTS, True
    return send_all(network, shape, Bounds(scans, may_pivot, stranded, step), watch)


@routine
def _is_certified(network: Network, shape: Shape, total: int, is_last: bool) -> bool:
    """Make ``f`` the largest that is feasible, and check the duality gap.

    Columns that a matching leaves free still have the potential 0, the highest, and add no term.
    Large potentials excuse a gap only in the last attempt, where only the costs can cause them.
    """
    potentials = network.potentials
    if not is_last and largest_cost(network, shape) == 0:  # only these leave no rounding
        for j in range(shape.columns):
            potentials[j] = network.prices[j] = 0.0
    for node in range(shape.width, shape.width + shape.rows):
        clear_estimates(network, shape)
        potentials[node] = 0.0
        potentials[node] = -scan(network, shape, node, 0.0)
    gap, size_of_costs, size_of_potentials = 0.0, 0.0, 0.0
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            node, column = ends_of(network, edge)
            share, cost = network.flows[edge] / total, network.arc_costs[2 * edge]
            gap += share * (cost - potentials[column] + potentials[node])
            size_of_costs += share * abs(cost)
            size_of_potentials += share * (abs(potentials[column]) + abs(potentials[node]))
    size = size_of_costs + size_of_potentials if is_last else size_of_costs
    return gap + _EPSILON * size_of_potentials <= _LARGEST_GAP * size


@routine
def find_plan(network: Network, layout: Layout, stage: int, rounding: float, watch: Watch) -> int:
    """Return the status. A sample may be solved again, to keep rounding off its masks."""
    stranded = int(rounding * layout.total)
    status = _send(network, layout, stage, stranded, math.inf, watch)
    level = math.inf if status else mask_level(network, layout, rounding)
    if level < math.inf:
        status = _send(network, layout, stage, stranded, level, watch)
        if status == INFEASIBLE or (
            status == 0 and not leaves_only_rounding(network, layout, level, rounding)
        ):
            status = _send(network, layout, stage, stranded, math.inf, watch)
    if status == 0 and not _is_certified(network, layout.shape, layout.total, stage == LAST):
        return NOT_CONVERGED
    return status
