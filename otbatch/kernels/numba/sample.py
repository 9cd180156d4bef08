"""One sample in a thread's cache: its kernel and its iteration.

Logarithms are in bits, ``scale = log2(e) / reg``, and both sides have unit mass. The plan is
``u K v``, with the kernel ``K = 2**(phi + psi - scale * C)``, the iterate ``v = 2**log_v``, and
``u = target_a / (K v)``. ``phi`` and ``psi`` are integers, which *absorb* most of the potentials.

A kernel that has underflowed converges to a wrong answer with a tiny error. So it is used only
within a range, which ``blocks.limits_of`` gives for each dtype. In float32:

- The kernel is rebuilt when ``log_v`` has moved by 16 bits.
- A sample is declined if ``phi`` or ``psi`` reaches 2**21, where their sums would round. A cloud's
  distances are rounded too, so its limit is a cost of ``2**17 reg``.
- A sample is declined if its costs vary, but by less than ``0.03 reg``.
"""

import math
from typing import NamedTuple

from ...algorithm.schedule import WIDEST_RATIO
from . import grid, marginals, spare
from .blocks import GRID, LOG2_E, choose_shifts, clear, exponentiate, least_of, padded
from .components import GRIDS, KERNEL_MATRIX, UNBALANCED
from .jit import routine, separate
from .pairs import (
    cost_block,
    cost_place,
    is_kept,
    kernel_block,
    kernel_place,
    kernel_with_cost,
    prefetch_next_sample,
)
from .passes import add_up, in_parts, own_copy, part_of
from .simd import (
    LANES,
    WIDE,
    Pointer,
    absolute,
    as_float64,
    at,
    clamp,
    converted,
    exp2,
    filled,
    floor,
    if_less,
    largest,
    load,
    load_wide,
    log2,
    maximum,
    minimum,
    store,
    store_wide,
    total,
)
from .tiles import add_rows, row_dots
from .work import Work


@routine
def scale_of(work: Work, reg: float) -> float:
    """``log2(e) / reg`` as the dtype rounds it, or NaN if it is too extreme for the dtype."""
    scale, bound = LOG2_E / reg, work.limits.root_of_huge
    work.scale[0] = scale  # which rounds it
    return as_float64(work.scale[0]) if 1 / bound < scale < bound else math.nan


@routine
def set_cold_scaling(work: Work) -> None:
    """Set ``work.scaling`` to that of ``g = 0``."""
    for j in range(0, work.width, LANES):
        store(work.scaling, j, converted(work.scaling, load(work.log_b, j)))


@routine
def set_scaling(work: Work, g: Pointer, scale: float) -> None:
    """Set ``work.scaling`` from a potential that has an entry for each of the user's bins."""
    for j in range(work.m):
        work.scaling[j] = g[work.columns[j]] * scale + work.log_b[j]


@routine
def split_scaling(work: Work) -> float:
    """Set ``psi`` and ``log_v`` from ``work.scaling`` less its largest entry. Return its range."""
    for j in range(work.m, work.width):
        work.scaling[j] = work.scaling[0]
    tops, depths = filled(work.scaling, -math.inf), filled(work.scaling, 0.0)
    for j in range(0, work.width, LANES):
        tops = maximum(load(work.scaling, j), tops)
    top = largest(tops)
    for j in range(0, work.width, LANES):
        scaling = load(work.scaling, j) - top
        whole = floor(scaling + 0.5)
        store(work.psi, j, converted(work.psi, whole))
        store(work.log_v, j, converted(work.log_v, scaling - whole))
        depths = maximum(minimum(0.0 - scaling, math.inf), depths)  # NaN counts as inf
    for j in range(work.m, work.width):
        work.psi[j], work.log_v[j] = -math.inf, 0
    return largest(depths)


@routine
def are_shifts_exact(work: Work, range_of_psi: float) -> bool:
    """Whether the integers ``phi`` and ``psi`` are small enough to be added without rounding."""
    shifts = filled(work.phi, range_of_psi)
    for i in range(0, work.n, LANES):
        shifts = maximum(absolute(load(work.phi, i)), shifts)
    return largest(shifts) < work.limits.largest_shift


@in_parts
def _build_kernel(work: Work, index: int, highest_shift: float) -> None:
    part, scale = part_of(work, index), work.scale[0]
    for i in range(part.first, part.end, LANES):
        cost = cost_block(work, part, i)
        shifts = choose_shifts(cost, work.width, scale, work.psi, work.limits.eps)
        store(work.phi, i, minimum(shifts, highest_shift))
        prefetch_next_sample(work, work.matrix.entries, i)
        if is_kept(work, part, i):
            kernel = kernel_place(work, part, i)
            exponentiate(cost, kernel, work.width, scale, at(work.phi, i), work.psi)


@KERNEL_MATRIX.function
def absorb(work: Work, scale: float) -> bool:
    """Rebuild the kernel around ``work.scaling``. False if its integers are not exact."""
    work.scale[0] = scale
    if work.is_soft:
        marginals.prepare_columns(work, scale)
    range_of_psi = split_scaling(work)
    if work.kind != GRID:
        _build_kernel(work, spare.choose_origins(work) if work.is_partial else math.inf)
    elif not grid.absorb(work):
        return False
    if work.is_soft:
        marginals.anchor_targets(work)
    return are_shifts_exact(work, range_of_psi)


@routine
def _row_factors(work: Work, i: int, products: Pointer, is_iteration: bool, gain: float) -> Pointer:
    """From eight entries of ``K values``, find those of the vector that ``K'`` is applied to.

    In an iteration that vector is ``u``. For the other case, see ``round_trip``.
    """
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
    """``_through_rows`` on a matrix. Each group of rows is used twice while it is in the cache.

    A group has several blocks, since the steps on a single block each wait for the one before.
    """
    part, width = part_of(work, index), work.width
    factors, sums = work.u if is_iteration else work.row_factors, own_copy(part, out)
    for j in range(0, width, LANES):
        store(sums, j, filled(sums, -0.0))  # for +0.0, LLVM would call memset
    first = part.first
    while first < part.end:
        blocks = kernel_block(work, part, first)
        kept_end = part.first + work.sharing.kept_rows  # up to here the blocks follow each other
        end = max(min(first + work.cached_rows, part.end, kept_end), first + 1)
        for i in range(first, end, LANES):
            products = row_dots(at(blocks, (i - first) * width), width, values)
            store(factors, i, _row_factors(work, i, products, is_iteration, gain))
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
        store(factors, i, _row_factors(work, i, load(factors, i), is_iteration, gain))
    grid.to_columns(work, factors, grid.PLAIN, out)


@routine
def _through_rows(
    work: Work, values: Pointer, out: Pointer, is_iteration: bool, gain: float
) -> None:
    """``out = K' _row_factors(K values)``."""
    if work.kind == GRID:
        _through_grid(work, values, out, is_iteration, gain)
    else:
        _through_stored_rows(work, values, out, is_iteration, gain)
        add_up(work, out, work.width)


@KERNEL_MATRIX.function
def round_trip(work: Work, values: Pointer, gain: float, out: Pointer) -> None:
    """With the last iteration's plan P, set ``out = P' (row_offsets + gain * row_means)``.

    It first sets ``row_means`` to the mean of ``values`` over each row of P.
    """
    if work.is_partial:
        spare.round_trip(work, values, gain, out)
        return
    for j in range(0, work.width, LANES):
        store(work.column_factors, j, load(values, j) * load(work.v, j))
    _through_rows(work, work.column_factors, out, False, gain)
    for j in range(0, work.width, LANES):
        store(out, j, load(out, j) * load(work.v, j))


@routine
def _move_columns(work: Work, step_multiple: int) -> None:
    """Take this multiple of the last plain step in ``v``, or set it from ``log_v`` if that is 0."""
    for j in range(0, work.width, LANES):
        if step_multiple:
            ratio = load(work.ratio, j)
            v = load(work.v, j) * ratio
            ratio = clamp(ratio, 1 / WIDEST_RATIO, WIDEST_RATIO)
            for _ in range(1, step_multiple):
                v = v * ratio
        else:
            v = exp2(load(work.log_v, j))
        store(work.v, j, v)


@routine
def _compare_columns(work: Work) -> tuple[float, bool]:
    """Find the plain step. Return the error, and whether that step is in the kernel's range."""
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
    beyond_range = if_less(lowest * bound, 1.0, math.inf, highest - bound)
    return total(error), largest(beyond_range) <= 0


@routine
def iteration(work: Work, step_multiple: int) -> tuple[float, bool]:
    """One iteration: after this multiple of the last plain step, or at ``log_v`` if that is 0.

    Return the error, and whether a plain step from here stays within the kernel's range.
    """
    if work.is_soft:
        marginals.move_columns(work, step_multiple)
    else:
        _move_columns(work, step_multiple)
    if work.is_partial:
        return spare.iteration(work)
    _through_rows(work, work.v, work.marginal, True, 0.0)
    return marginals.compare_columns(work) if work.is_soft else _compare_columns(work)


@routine
def are_weights_faithful(work: Work) -> bool:
    """Whether no weight that was raised, or lifted by ``marginals``, can have changed the plan."""
    return not work.is_soft or _are_lifts_harmless(work)


@UNBALANCED.function
def _are_lifts_harmless(work: Work) -> bool:
    if min(least_of(work.a, work.n), least_of(work.b, work.m)) <= work.limits.tiny:
        return False  # a weight was too light for the dtype, and its bin may yet gain much mass
    is_lifted, count = work.shared, filled(work.b, 0.0)  # the iteration is over
    for j in range(0, work.width, LANES):
        true_log_b = marginals.log_weights(work, work.b, j)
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
    products = own_copy(part, work.shared)  # the iteration is over
    for i in range(part.first, part.end, LANES):
        kernel, cost = kernel_with_cost(work, part, i), cost_place(work, part, i)
        for k in range(LANES * width // WIDE):
            finite_costs = minimum(load_wide(cost, k), work.limits.huge)
            store_wide(products, k, load_wide(kernel, k) * finite_costs)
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
def dual_value(work: Work, has_moved: bool) -> float:
    """The dual objective at the last iteration. If ``v`` has moved, it updates ``log_v``."""
    if work.is_soft:
        return marginals.dual_value(work)
    value = filled(work.log_v, 0.0)
    for j in range(0, work.width, LANES):
        if has_moved:
            store(work.log_v, j, log2(load(work.v, j)))
        value = value + load(work.log_v, j) * load(work.b, j)
    if work.is_partial:
        return spare.dual_value(work)
    for i in range(0, work.n, LANES):
        value = value - load(work.a, i) * log2(load(work.sums, i))
    return as_float64(total(value))


class LossError(NamedTuple):
    """How far the loss may be from its optimum, as ``algorithm.accuracy`` estimates it. In bits."""

    duality_gap: float
    relative: float
    """The estimated error, over ``size``."""
    rounding: float
    """The relative error that is due to rounded distances, which no iteration removes."""
    size: float
    """Of the loss, plus reg."""


@separate
def estimate_loss_error(work: Work) -> LossError:
    """At the last iteration."""
    f_terms = g_terms = gap = variance = filled(work.log_v, 0.0)
    for i in range(0, work.n, LANES):
        f = load(work.phi, i) - log2(load(work.sums, i))
        masses = spare.row_masses(work, i) if work.is_partial else load(work.target_a, i)
        f_terms = f_terms + masses * f
    for j in range(0, work.width, LANES):
        b = load(work.target_b, j)
        g = load(work.psi, j) + (load(work.log_v, j) - load(work.log_b, j))
        g_terms = g_terms + b * if_less(0.0, b, g, 0.0)
    mean_g = total(g_terms)
    size = abs(as_float64(total(f_terms)) + mean_g) + LOG2_E
    for j in range(0, work.width, LANES):
        b = load(work.target_b, j)
        g = (load(work.psi, j) - mean_g) + (load(work.log_v, j) - load(work.log_b, j))
        g = if_less(0.0, b, g, 0.0)
        gap = gap + (load(work.marginal, j) - b) * g
        # A column's costs are about |g| + size, and their rounding changes its sum by this much.
        noise = b * (absolute(g) + size) * work.limits.cost_rounding
        variance = variance + (noise * g) * (noise * g)
    first_order = as_float64(total(gap))
    duality_gap = marginals.column_penalty(work) if work.soft.softness_b else first_order
    relative = max(abs(first_order), duality_gap) / size
    return LossError(duality_gap, relative, math.sqrt(total(variance)) / size, size)
