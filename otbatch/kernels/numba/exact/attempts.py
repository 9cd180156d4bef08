"""The attempts at a sample's plan, and the certificate that ends them."""

import math

from ....core.status import INFEASIBLE, NOT_CONVERGED
from ..jit import routine, separate
from ..threads import Watch
from .masks import leaves_only_rounding, mask_level
from .network import Extent, Network, ends_of, largest_cost
from .paths import Bounds, send_all
from .placement import Placement, set_masses
from .scans import clear_estimates, least_reduced_cost, reset_prices, scan

FIRST, STARTED, LAST = range(3)
"""The first attempt solves a small sample, and a large one only if that is trivial, as with many
ties. The second has a start. The last has neither a start nor pivots, which can both lose digits
to huge potentials."""

SMALL_PLAN, SMALL_MATCHING = 2**12, 2**14
"""In pairs. Up to these sizes, a start would slow a single sample. A batch gains sooner."""

_TRIVIAL_SCANS = 1.5  # for each source
_SCANS_BEFORE_PIVOTS = 40
_EPSILON = 2.0**-52
_DRIFT = 2.0**-46  # of a potential, over all its updates
_LARGEST_GAP = 2.0**-36  # relative to the terms that it is a sum of


@routine
def _set_potentials(network: Network, placement: Placement, stage: int) -> bool:
    """Return False if a column that must be filled has no partner."""
    extent, potentials = placement.extent, network.potentials
    for node in range(extent.width + extent.rows):
        potentials[node] = 0.0
    if stage == STARTED and math.isfinite(placement.columns.start[network.bins[0]]):
        for j in range(extent.columns):
            start = placement.columns.start[network.bins[j]]
            potentials[j] = placement.scale * start if math.isfinite(start) else 0.0
    elif not placement.is_matching:  # each column's least cost, so that a far one looks near
        reset_prices(network, extent)
        clear_estimates(network, extent)
        for node in range(extent.width, extent.width + extent.rows):
            scan(network, extent, node, 0.0)
        for j in range(extent.columns):
            if network.estimates[j] == math.inf:
                return False
            potentials[j] = network.estimates[j]
    return True


@separate
def _send(
    network: Network,
    placement: Placement,
    stage: int,
    most_stranded: int,
    longest_step: float,
    watch: Watch,
) -> int:
    """Solve from an empty plan, and return the status."""
    extent = placement.extent
    set_masses(network, placement)
    if not _set_potentials(network, placement, stage):
        return INFEASIBLE
    small = SMALL_MATCHING if placement.is_matching else SMALL_PLAN
    if stage == FIRST and extent.rows * extent.columns > small:
        # With a start, a matching would have as many sources as columns.
        scans, may_pivot = _TRIVIAL_SCANS * max(1.0, extent.columns / extent.rows), False
    elif stage == LAST or (stage == FIRST and placement.is_matching):  # pivots need equal masses
        scans, may_pivot = math.inf, False
    else:
        scans, may_pivot = _SCANS_BEFORE_PIVOTS, True
    return send_all(network, extent, Bounds(scans, may_pivot, most_stranded, longest_step), watch)


@routine
def _is_certified(network: Network, extent: Extent, total: int, is_last: bool) -> bool:
    """Make ``f`` the largest that is feasible, and check the duality gap.

    Columns that a matching leaves free still have the potential 0, the highest, and add no term.
    A start or a pivot can make the potentials larger than any cost that is paid. Their rounding
    then fails the check, unless this is the last attempt.
    """
    potentials = network.potentials
    largest = largest_cost(network, extent)
    # A loss of 0 allows no rounding at all, so it is checked with potentials of 0.
    if not is_last and largest == 0:
        for j in range(extent.columns):
            potentials[j] = network.prices[j] = 0.0
    for node in range(extent.width, extent.width + extent.rows):
        potentials[node] = 0.0
        potentials[node] = -least_reduced_cost(network, extent, node)
    gap, size_of_costs, size_of_potentials = 0.0, 0.0, 0.0
    for edge in range(extent.rows + extent.columns):
        if network.flows[edge]:
            node, column = ends_of(network, edge)
            share, cost = network.flows[edge] / total, network.arc_costs[2 * edge]
            gap += share * (cost - potentials[column] + potentials[node])
            size_of_costs += share * abs(cost)
            size_of_potentials += share * (abs(potentials[column]) + abs(potentials[node]))
    excused = _DRIFT * min(size_of_potentials, largest)
    if is_last:
        excused = _LARGEST_GAP * size_of_potentials
    return gap + _EPSILON * size_of_potentials <= _LARGEST_GAP * size_of_costs + excused


@routine
def find_plan(
    network: Network, placement: Placement, stage: int, rounding: float, watch: Watch
) -> int:
    """Return the status. A sample may be solved again, to keep rounding off its masks."""
    most_stranded = int(rounding * placement.total)
    status = _send(network, placement, stage, most_stranded, math.inf, watch)
    level = math.inf if status else mask_level(network, placement, rounding)
    if level < math.inf:
        status = _send(network, placement, stage, most_stranded, level, watch)
        omits_mass = status == 0 and not leaves_only_rounding(network, placement, level, rounding)
        if omits_mass or status == INFEASIBLE:
            status = _send(network, placement, stage, most_stranded, math.inf, watch)
    if status == 0 and not _is_certified(network, placement.extent, placement.total, stage == LAST):
        return NOT_CONVERGED
    return status
