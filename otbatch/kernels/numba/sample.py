"""One sample in a thread's cache: its kernel and its iteration.

Logarithms are in bits, ``scale = log2(e) / reg``, and both sides have unit mass. The plan is
``u K v``, with the kernel ``K = 2**(phi + psi - scale * C)``, the iterate ``v = 2**log_v``, and
``u = target_a / (K v)``.

``1.0 * number`` widens a float32 to float64.
"""

import math
from typing import NamedTuple

from ...algorithm.schedule import WIDEST_RATIO
from . import grid, marginals
from .blocks import GRID, LOG2_E, choose_shifts, clear, exponentiate, padded
from .components import GRIDS, KERNEL_MATRIX, UNBALANCED
from .jit import routine, separate
from .pairs import cost_block, is_kept, kernel_block, place_of
from .passes import add_up, in_parts, mine, part_of
from .scratch import Work
from .simd import (
    LANES,
    Pointer,
    absolute,
    at,
    exp2,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    minimum,
    store,
    total,
)
from .tiles import add_rows, row_dots


@routine
def scale_of(work: Work, reg: float) -> float:
    """``log2(e) / reg`` as the dtype rounds it, or NaN if it is too extreme for the dtype."""
    scale, bound = LOG2_E / reg, work.limits.root_of_huge
    work.scale[0] = scale  # which rounds it
    return 1.0 * work.scale[0] if 1 / bound < scale < bound else math.nan


@routine
def split_scaling(work: Work) -> float:
    """Set ``psi`` and ``log_v`` from ``work.scaling`` less its largest entry. Return its range."""
    top, size = -math.inf, 0.0
    for j in range(work.m):
        top = work.scaling[j] if work.scaling[j] > top else top
    for j in range(work.m):
        scaling = work.scaling[j] - top
        size = size if -scaling < size or size != size else -scaling
        work.psi[j] = scaling + 1.5 * 2.0**52 - 1.5 * 2.0**52  # the nearest integer
        work.log_v[j] = scaling - work.psi[j]
    for j in range(work.m, work.width):
        work.psi[j], work.log_v[j] = -math.inf, 0
    return size


@routine
def are_shifts_exact(work: Work, range_of_psi: float) -> bool:
    shifts = filled(work.phi, range_of_psi)
    for i in range(0, work.n, LANES):
        shifts = maximum(absolute(load(work.phi, i)), shifts)
    return largest(shifts) < work.limits.largest_shift


@in_parts
def _build_kernel(work: Work, index: int) -> None:
    part, scale = part_of(work, index), work.scale[0]
    for i in range(part.first, part.end, LANES):
        cost = cost_block(work, part, i)
        store(work.phi, i, choose_shifts(cost, work.width, scale, work.psi, work.limits.eps))
        if is_kept(work, part, i):
            kernel = at(work.kernel, place_of(work, part, i))
            exponentiate(cost, kernel, work.width, scale, at(work.phi, i), work.psi)


@KERNEL_MATRIX.function
def absorb(work: Work, scale: float) -> bool:
    """Rebuild the kernel around ``work.scaling``. False if its integers are not exact."""
    work.scale[0] = scale
    if work.is_soft:
        marginals.lift_columns(work, scale)
    range_of_psi = split_scaling(work)
    if work.kind != GRID:
        _build_kernel(work)
    elif not grid.absorb(work):
        return False
    if work.is_soft:
        marginals.anchor_targets(work)
    return are_shifts_exact(work, range_of_psi)


@routine
def _answer_rows(work: Work, i: int, products: Pointer, is_iteration: bool, gain: float) -> Pointer:
    """From eight rows' products with the kernel, find their factors for the way back."""
    if not is_iteration:
        means = products / load(work.sums, i)
        store(work.row_means, i, means)
        return load(work.u, i) * (load(work.row_offsets, i) + means * gain)
    store(work.sums, i, products)
    if work.is_soft:
        store(work.target_a, i, marginals.row_targets(work, i, products))
    return load(work.target_a, i) / products


@in_parts
def _through_stored_rows(
    work: Work, index: int, values: Pointer, out: Pointer, is_iteration: bool, gain: float
) -> None:
    """It reads the kernel from memory once.

    Several blocks of rows go together, since the steps of a single block each wait for the one
    before.
    """
    part, width = part_of(work, index), work.width
    factors, sums = work.u if is_iteration else work.row_factors, mine(part, out)
    clear(sums, width)
    first = part.first
    while first < part.end:
        blocks = kernel_block(work, part, first)
        kept_end = part.first + work.sharing.kept_rows  # up to here the blocks follow each other
        end = max(min(first + work.cached_rows, part.end, kept_end), first + 1)
        for i in range(first, end, LANES):
            products = row_dots(at(blocks, (i - first) * width), width, values)
            store(factors, i, _answer_rows(work, i, products, is_iteration, gain))
        for i in range(first, end, LANES):
            add_rows(at(blocks, (i - first) * width), width, at(factors, i), sums)
        first = padded(end)


@GRIDS.function
def _through_grid(
    work: Work, values: Pointer, out: Pointer, is_iteration: bool, gain: float
) -> None:
    factors = work.u if is_iteration else work.row_factors
    grid.to_rows(work, values, grid.PLAIN, factors)
    for i in range(0, work.n, LANES):
        store(factors, i, _answer_rows(work, i, load(factors, i), is_iteration, gain))
    grid.to_columns(work, factors, grid.PLAIN, out)


@routine
def _through_rows(
    work: Work, values: Pointer, out: Pointer, is_iteration: bool, gain: float
) -> None:
    """``out = K' answer(K values)``, with the answer of ``_answer_rows``."""
    if work.kind == GRID:
        _through_grid(work, values, out, is_iteration, gain)
    else:
        _through_stored_rows(work, values, out, is_iteration, gain)
        add_up(work, out, work.width)


@routine
def inlined_round_trip(work: Work, values: Pointer, gain: float, out: Pointer) -> None:
    """With the last iteration's plan P, set ``out = P' (row_offsets + gain * row_means)``.

    It sets ``row_means`` to the mean of ``values`` over each row of P.
    """
    for j in range(0, work.width, LANES):
        store(work.column_factors, j, load(values, j) * load(work.v, j))
    _through_rows(work, work.column_factors, out, False, gain)
    for j in range(0, work.width, LANES):
        store(out, j, load(out, j) * load(work.v, j))


@KERNEL_MATRIX.function
def round_trip(work: Work, values: Pointer, gain: float, out: Pointer) -> None:
    """The same, compiled only once. It is for all callers but an inner loop."""
    inlined_round_trip(work, values, gain, out)


@routine
def _move_columns(work: Work, multiple: int) -> None:
    for j in range(0, work.width, LANES):
        if multiple:
            ratio = load(work.ratio, j)
            v = load(work.v, j) * ratio
            ratio = minimum(maximum(ratio, 1 / WIDEST_RATIO), WIDEST_RATIO)
            for _ in range(1, multiple):
                v = v * ratio
        else:
            v = exp2(load(work.log_v, j))
        store(work.v, j, v)


@routine
def _compare_columns(work: Work) -> tuple[float, bool]:
    tiny, bound = work.limits.tiny, filled(work.v, work.limits.widest_scaling)
    error = highest = filled(work.log_v, 0.0)
    lowest = filled(work.log_v, 1.0)
    for j in range(0, work.width, LANES):
        v, b = load(work.v, j), load(work.b, j)
        marginal = maximum(load(work.marginal, j) * v, tiny)
        ratio = maximum(b, tiny) / marginal
        store(work.marginal, j, marginal)
        store(work.ratio, j, ratio)
        error = error + absolute(marginal - b)
        highest, lowest = maximum(v * ratio, highest), minimum(v * ratio, lowest)
    return total(error), largest(if_less(lowest * bound, 1.0, math.inf, highest - bound)) <= 0


@routine
def iteration(work: Work, multiple: int) -> tuple[float, bool]:
    """Both half-iterations: at ``log_v``, or else this multiple of the plain step on from the last one.

    Return the error, and whether a plain step from here stays within the kernel's range.
    """
    if work.is_soft:
        marginals.move_columns(work, multiple)
    else:
        _move_columns(work, multiple)
    _through_rows(work, work.v, work.marginal, True, 0.0)
    return marginals.compare_columns(work) if work.is_soft else _compare_columns(work)


@routine
def are_weights_faithful(work: Work) -> bool:
    """Whether no weight that was raised, or lifted by ``marginals``, can have changed the plan."""
    return not work.is_soft or _are_lifts_harmless(work)


@UNBALANCED.function
def _are_lifts_harmless(work: Work) -> bool:
    if not marginals.holds_the_weights(work):
        return False
    is_lifted, count = work.shared, filled(work.b, 0.0)  # the iteration is over
    for j in range(0, work.width, LANES):
        true_log_b = log2(maximum(load(work.b, j), work.limits.tiny))
        store(is_lifted, j, if_less(true_log_b, load(work.log_b, j), 1.0, 0.0))
        count = count + load(is_lifted, j)
    if total(count) == 0:
        return True
    clear(work.row_offsets, work.n)
    round_trip(work, is_lifted, 0.0, at(work.shared, work.width))
    shares = filled(work.b, 0.0)
    for i in range(0, work.n, LANES):
        shares = maximum(load(work.row_means, i), shares)
    return largest(shares) < work.limits.eps


@in_parts
def _find_row_costs(work: Work, index: int) -> None:
    part, width = part_of(work, index), work.width
    products = mine(part, work.shared)  # the iteration is over
    for i in range(part.first, part.end, LANES):
        kernel, cost = kernel_block(work, part, i), at(work.cost, place_of(work, part, i))
        for j in range(0, LANES * width, LANES):
            store(products, j, load(kernel, j) * minimum(load(cost, j), work.limits.huge))
        store(work.row_means, i, row_dots(products, width, work.v) / load(work.sums, i))


@KERNEL_MATRIX.function
def find_row_costs(work: Work) -> None:
    """Set ``row_means`` to the mean cost of each row of the last iteration's plan."""
    if work.kind == GRID:
        grid.find_row_costs(work, work.row_means, 1 / work.scale[0])
    else:
        _find_row_costs(work)


@routine
def mean_cost(work: Work) -> float:
    """``<P, C>`` at unit mass. It overwrites ``work.row_means`` and ``work.shared``."""
    find_row_costs(work)
    result = 0.0
    for i in range(0, work.n, LANES):
        result += total(load(work.row_means, i) * load(work.target_a, i))
    return result


@routine
def dual_value(work: Work, moved: bool) -> float:
    """The dual objective at the last iteration. If that had ``moved``, this updates ``log_v``."""
    if work.is_soft:
        return marginals.soft_value(work)
    value = filled(work.log_v, 0.0)
    for j in range(0, work.width, LANES):
        if moved:
            store(work.log_v, j, log2(load(work.v, j)))
        value = value + load(work.log_v, j) * load(work.b, j)
    for i in range(0, work.n, LANES):
        value = value - load(work.a, i) * log2(load(work.sums, i))
    return 1.0 * total(value)


class Gap(NamedTuple):
    """As ``algorithm.accuracy.Gap``, in bits."""

    duality: float
    relative: float
    rounding: float
    """The part of the loss's error that is due to rounded distances, which no iteration removes."""
    size: float
    """Of the loss, plus reg."""


@separate
def measure_gap(work: Work) -> Gap:
    """Price the last iteration's misplaced mass."""
    worth_a = worth_b = gap = variance = filled(work.log_v, 0.0)
    for i in range(0, work.n, LANES):
        f = load(work.phi, i) - log2(load(work.sums, i))
        worth_a = worth_a + load(work.target_a, i) * f
    for j in range(0, work.width, LANES):
        b, g = (
            load(work.target_b, j),
            load(work.psi, j) + (load(work.log_v, j) - load(work.log_b, j)),
        )
        worth_b = worth_b + b * if_less(0.0, b, g, 0.0)
    mean = total(worth_b)
    size = abs(1.0 * total(worth_a) + mean) + LOG2_E
    for j in range(0, work.width, LANES):
        b = load(work.target_b, j)
        g = (load(work.psi, j) - mean) + (load(work.log_v, j) - load(work.log_b, j))
        g = if_less(0.0, b, g, 0.0)
        gap = gap + (load(work.marginal, j) - b) * g
        # A column pays about |g| + size, and the rounding of that misplaces a share of its mass.
        misplaced = b * (absolute(g) + size) * work.limits.cost_rounding
        variance = variance + (misplaced * g) * (misplaced * g)
    duality = first_order = 1.0 * total(gap)
    if work.soft.softness_b:
        duality = marginals.column_penalty(work)
    return Gap(
        duality, max(abs(first_order), duality) / size, math.sqrt(total(variance)) / size, size
    )
