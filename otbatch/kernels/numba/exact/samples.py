"""The kernel: it checks a sample, finds its plan, certifies that and writes the results."""

import math
from typing import NamedTuple

from ....core.status import EMPTY, INFEASIBLE, INVALID, MASS_MISMATCH, NOT_CONVERGED
from ..inputs import entry, row
from ..internals.annotations import Doubles, Doubles2D, Indices, Indices2D, Int32s, Reals3D
from ..jit import kernel, routine, separate
from ..simd import LANES, Pointer
from ..threads import Watch, claim
from .network import Network, Shape, cost_of, ends_of
from .paths import Bounds, clear_estimates, reset_prices, scan, send_all
from .sides import (
    SHRINK,
    Side,
    copy_costs,
    extend,
    list_bins,
    set_balances,
    weigh,
    write_potentials,
)

_MASS_BITS = 61  # the total mass is at most 2 to this power
_EPSILON = 2.0**-52
_LARGEST_GAP = 2.0**-36  # relative to the terms that it is a sum of
_MASK_RATIO = 1024  # a cost this many times the others may be meant to forbid a pair

# A quick attempt on a large sample only finds out whether it is trivial. A small one gets more
# scans, because a start takes a millisecond at any size.
_SMALL_SAMPLE = 2**15  # pairs
_SMALL_SCANS, _LARGE_SCANS = 64, 3


class Problems(NamedTuple):
    costs: Reals3D
    cost_index: Indices
    a: Doubles2D
    b: Doubles2D
    is_matching: bool
    """Whether each bin with mass takes one partner at most, and all of the smaller side do."""
    mass_rtol: float
    rounding: float
    """The share of the mass by which rounding may have changed the weights."""


class Attempt(NamedTuple):
    samples: Indices
    f: Doubles2D
    """With ``g``, the potentials to start those samples from. Both may be empty."""
    g: Doubles2D
    is_quick: bool
    """Whether to give up a sample that a start would save time on."""


class Vertices(NamedTuple):
    """The results, which are 0 until a sample is solved. A matching gets only the last two."""

    rows: Indices2D
    """With the next two, the plan's edges (B, n + m). The unused ones have no mass."""
    columns: Indices2D
    masses: Doubles2D
    linear: Doubles
    f: Doubles2D
    """With ``g``, feasible potentials. Empty bins have one too, or else NaN."""
    g: Doubles2D
    one_sided_g: Doubles2D
    """As ``g``, but only rows with mass bound it, as they do ``f``. So it is a derivative."""
    status: Int32s
    partners: Indices2D
    """Each row's column, or ``NONE``."""


class Layout(NamedTuple):
    """How a sample lies in the network."""

    rows: Side
    columns: Side
    shape: Shape
    scale: float
    """Of the costs."""
    is_matching: bool
    has_start: bool


@routine
def _set_masses(network: Network, layout: Layout) -> int:
    """Return the total. Uniform weights stay exact, since their unit is a power of two."""
    rows, columns, shape = layout.rows, layout.columns, layout.shape
    if layout.is_matching:
        set_balances(network, columns, 0, 1.0)
        set_balances(network, rows, shape.width, 1.0)
        network.balances[shape.width + rows.count] = columns.count - rows.count  # the zeros' row
        return columns.count
    unit = 2.0 ** (_MASS_BITS - math.ceil(math.log2(rows.mass * columns.mass)))
    room = set_balances(network, columns, 0, rows.mass * unit)
    total = set_balances(network, rows, shape.width, columns.mass * unit)
    largest = 0
    for j in range(shape.columns):
        largest = j if network.balances[j] > network.balances[largest] else largest
    network.balances[largest] += total - room
    return total


@routine
def _set_potentials(network: Network, layout: Layout) -> bool:
    """Return False if a column that must be filled has no partner."""
    shape, potentials = layout.shape, network.potentials
    for node in range(shape.width + shape.rows):
        potentials[node] = 0.0
    if layout.has_start:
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


@routine
def _step_to_masks(network: Network, shape: Shape, rounding: int) -> float:
    """If only the weights' rounding pays costs far above the rest, a step below those; else inf."""
    step, mass_beyond = 0.0, 0
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            step = max(step, cost_of(network, shape, edge) / _MASK_RATIO)
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge] and cost_of(network, shape, edge) > step:
            mass_beyond += network.flows[edge]
    return step if 0 < mass_beyond <= rounding else math.inf


@separate
def _send(network: Network, layout: Layout, bounds: Bounds, watch: Watch) -> int:
    _set_masses(network, layout)
    if not _set_potentials(network, layout):
        return INFEASIBLE
    return send_all(network, layout.shape, bounds, watch)


@routine
def _is_certified(network: Network, layout: Layout, total: int) -> bool:
    """Make ``f`` the largest that is feasible, and check the duality gap.

    Columns that a matching leaves free still have the potential 0, the highest, and add no term.
    Large potentials excuse a gap only without a start, since then the costs have made them so.
    """
    shape, potentials = layout.shape, network.potentials
    for node in range(shape.width, shape.width + shape.rows):
        clear_estimates(network, shape)
        potentials[node] = 0.0
        potentials[node] = -scan(network, shape, node, 0.0)
    gap, size_of_costs, size_of_potentials = 0.0, 0.0, 0.0
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            node, column = ends_of(network, edge)
            share, cost = network.flows[edge] / total, cost_of(network, shape, edge)
            gap += share * (cost - potentials[column] + potentials[node])
            size_of_costs += share * abs(cost)
            size_of_potentials += share * (abs(potentials[column]) + abs(potentials[node]))
    size = size_of_costs if layout.has_start else size_of_costs + size_of_potentials
    return gap + _EPSILON * size_of_potentials <= _LARGEST_GAP * size


@routine
def _find_plan(
    network: Network, layout: Layout, total: int, rounding: float, is_quick: bool, watch: Watch
) -> int:
    """Return the status."""
    shape, stranded = layout.shape, int(rounding * total)
    quick_scans = _SMALL_SCANS if shape.rows * shape.width <= _SMALL_SAMPLE else _LARGE_SCANS
    # With a start, a matching has as many sources as columns.
    scans = quick_scans * max(1.0, shape.columns / shape.rows) if is_quick else math.inf
    status = _send(network, layout, Bounds(scans, stranded, math.inf), watch)
    step = math.inf if status else _step_to_masks(network, shape, stranded)
    if step < math.inf and _send(network, layout, Bounds(math.inf, stranded, step), watch):
        status = _send(network, layout, Bounds(scans, stranded, math.inf), watch)
    if status == 0 and not _is_certified(network, layout, total):
        return NOT_CONVERGED
    return status


@routine
def _write_partners(
    network: Network, layout: Layout, is_transposed: bool, partners: Pointer
) -> None:
    first_row = layout.shape.width
    for node in range(first_row, first_row + layout.rows.count):
        own, partner = network.bins[node], network.bins[network.heads[network.first_arcs[node]]]
        if is_transposed:
            own, partner = partner, own
        partners[own] = partner


@routine
def _write_plan(
    network: Network, layout: Layout, total: int, mass: float, masses: Pointer
) -> float:
    """With the potentials, which get equal means. Return the plan's cost."""
    shape, potentials = layout.shape, network.potentials
    mean_cost, middle = 0.0, 0.0
    for edge in range(shape.rows + shape.columns):
        if network.flows[edge]:
            node, column = ends_of(network, edge)
            share, cost = network.flows[edge] / total, cost_of(network, shape, edge)
            layout.rows.ends[edge] = network.bins[node]
            layout.columns.ends[edge] = network.bins[column]
            masses[edge] = mass * share
            mean_cost += share * cost
            middle += share * (potentials[column] + potentials[node]) / 2
    write_potentials(network, layout.rows, shape.width, middle, -layout.scale)
    write_potentials(network, layout.columns, 0, middle, layout.scale)
    return mass * mean_cost / layout.scale


@routine
def _sides(problems: Problems, attempt: Attempt, place: int, out: Vertices) -> tuple[Side, Side]:
    sample, n, m = attempt.samples[place], problems.a.shape[1], problems.b.shape[1]
    a, b = row(problems.a, sample), row(problems.b, sample)
    outputs_a = row(attempt.f, place), row(out.f, sample), row(out.rows, sample)
    outputs_b = row(attempt.g, place), row(out.g, sample), row(out.columns, sample)
    return Side(a, n, m, *weigh(a, n), *outputs_a), Side(b, m, 1, *weigh(b, m), *outputs_b)


@routine
def _solve_sample(
    problems: Problems, attempt: Attempt, place: int, network: Network, out: Vertices, watch: Watch
) -> int:
    """Return the status."""
    sample, is_matching = attempt.samples[place], problems.is_matching
    cost = entry(problems.costs, problems.cost_index, sample)
    a, b = _sides(problems, attempt, place, out)
    mass_a, mass_b = a.heaviest * a.mass, b.heaviest * b.mass
    if not math.isfinite(mass_a + mass_b):
        return INVALID
    if a.count == 0 or b.count == 0:
        return 0 if is_matching else EMPTY
    mismatch = MASS_MISMATCH if abs(mass_a - mass_b) > problems.mass_rtol * mass_a else 0

    # Every row must send all its mass. Short rows make each search cheaper.
    is_transposed = a.count > b.count if is_matching else a.count < b.count
    rows, columns = (b, a) if is_transposed else (a, b)
    # After a start, the free columns of a matching are those that a row of zeros takes.
    has_start = attempt.f.size > 0
    width = -(-columns.count // LANES) * LANES
    shape = Shape(rows.count + int(is_matching and has_start), columns.count, width)
    scale = SHRINK if problems.costs.itemsize == 8 else 1.0
    layout = Layout(rows, columns, shape, scale, is_matching, has_start)
    list_bins(network, columns, 0)
    list_bins(network, rows, shape.width)
    if not copy_costs(network, shape, cost, rows, columns, scale):
        return INVALID

    total = _set_masses(network, layout)
    status = _find_plan(network, layout, total, problems.rounding, attempt.is_quick, watch)
    if status:
        return status | mismatch
    if is_matching:
        _write_partners(network, layout, is_transposed, row(out.partners, sample))
        return 0
    out.linear[sample] = _write_plan(network, layout, total, mass_a, row(out.masses, sample))
    one_sided_g = row(out.one_sided_g, sample)
    for j in range(b.size):
        one_sided_g[j] = b.potentials[j]
    extend(one_sided_g, cost, b, a)
    extend(a.potentials, cost, a, b)
    extend(b.potentials, cost, b, a)
    return mismatch


@kernel("exact transport")
def solve_samples(
    cursor: Indices,
    problems: Problems,
    attempt: Attempt,
    network: Network,
    out: Vertices,
    watch: Watch,
) -> bool:
    """Take the cursor's samples one by one. Return True when none is left.

    It returns after an unfinished sample too, since Ctrl-C may be the cause.
    """
    while True:
        place, end = claim(cursor)
        if place >= end:
            return True
        status = _solve_sample(problems, attempt, place, network, out, watch)
        out.status[attempt.samples[place]] = status
        if status & NOT_CONVERGED:
            return False
