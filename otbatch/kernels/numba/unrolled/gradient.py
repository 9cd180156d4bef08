"""The two passes over a sample's pairs that begin and end its backward.

The first finds the output's *direct terms* Q: its gradient in ``log P`` with the iterations held
fixed. The second adds the iterations' share, which gives the gradient in ``-C / reg``.

For ``log_plan``, Q is the cotangent. The potentials have none. Otherwise ``Q = P * W``, where W is
the gradient in P: the cotangent for ``plan`` and ``apply``, the cost less ``phi / scale`` for
``linear``, and g for ``regularized``. The row sums of P are exact, so a constant in a row of W
affects only the gradient in ``a``.
"""

import math
from typing import NamedTuple

from ..blocks import (
    COSINE,
    DENSE,
    LINEAR,
    LOG2_E,
    LOG_PLAN,
    PLAN,
    POTENTIALS,
    REGULARIZED,
    SQEUCLIDEAN,
    clear,
    exponentiate,
    padded,
)
from ..gradients import SampleTargets
from ..jit import routine
from ..pairs import fill_pairs, write_rows
from ..passes import Part, add_up, in_parts, own_copy, part_of
from ..point_gradients import (
    add_point_gradients,
    finish_point_gradients,
    shortest_for_products,
    start_point_gradients,
)
from ..rounding import sum_or_zero
from ..scratch import system_in
from ..simd import (
    LANES,
    WIDE,
    Pointer,
    absolute,
    as_float64,
    at,
    filled,
    fma,
    if_less,
    load,
    load_wide,
    store,
    store_wide,
    total,
)
from ..tiles import add_rows, inner_products, row_dots
from ..work import Points, StridedMatrix, Work, has_points
from .iterations import UnrolledRun, block_of, costs_at, direct_row_adjoints, kernel_at

# The exponent of a finite cost can overflow. Times this power of two it does not.
_SHRINKAGE = 2.0**-16


class SampleCotangent(NamedTuple):
    output: int
    factor: float
    """The plan's mass, times the cotangent of a loss."""
    reg: float
    matrix: StridedMatrix
    """For the plan and its logarithm."""
    factors: Points
    """For ``apply``."""


@routine
def _centre_rows(work: Work, i: int, kernel: Pointer, block: Pointer, row_sums: Pointer) -> None:
    """Take Q back through the last normalisation of the rows, as through a softmax.

    A row whose mass is in a single entry is then exactly 0.
    """
    width, v, limits = work.width, work.v, work.limits
    store(row_sums, i, row_dots(block, width, system_in(work.shared, width).ones))
    store(work.row_factors, i, 1.0 / load(work.sums, i))
    for k in range(LANES):
        start, inverse_sum, row_sum = k * width, work.row_factors[i + k], row_sums[i + k]
        for j in range(0, width, LANES):
            shares = load(kernel, start + j) * load(v, j) * inverse_sum
            store(block, start + j, sum_or_zero(load(block, start + j), shares * -row_sum, limits))


@routine
def _fill_direct_terms(
    work: Work, cotangent: SampleCotangent, i: int, kernel: Pointer, cost: Pointer, block: Pointer
) -> None:
    """Q in the eight rows from ``i`` on, from their blocks of the last kernel and of the cost."""
    width, cotangents, stride = work.width, cost, work.width
    if cotangent.output == PLAN or cotangent.output == LOG_PLAN:
        cotangents = block_of(work, cotangent.matrix, i, block)
    elif cotangent.output == REGULARIZED:
        cotangents, stride = system_in(work.shared, width).log_offsets, 0
    elif cotangent.output != LINEAR:
        cotangents = block
        fill_pairs(work, cotangent.factors, i, block)

    for k in range(LANES):
        start, own = k * width, at(cotangents, k * stride)
        if cotangent.output == LOG_PLAN:  # forbidden pairs and padding get 0
            lowest_psi = filled(block, -math.inf if i + k < work.n else math.inf)
            for j in range(0, width, LANES):
                terms = if_less(absolute(load(cost, start + j)), math.inf, load(own, j), 0.0)
                store(block, start + j, if_less(lowest_psi, load(work.psi, j), terms, 0.0))
        else:
            offset = work.phi[i + k] / work.scale[0] if cotangent.output == LINEAR else 0.0
            u, v, factor = work.u[i + k], work.v, filled(block, cotangent.factor)
            for j in range(0, width, LANES):  # the cotangent may be NaN where the plan is zero
                plan = load(kernel, start + j) * (load(v, j) * u)
                terms = plan * factor * (load(own, j) - offset)
                store(block, start + j, if_less(0.0, plan, terms, 0.0))


@in_parts
def find_direct_terms(work: Work, index: int, run: UnrolledRun, cotangent: SampleCotangent) -> None:
    """Put Q in ``run.result``. Its row and column sums are the last iteration's direct adjoints."""
    part, width, system = part_of(work, index), work.width, system_in(work.shared, work.width)
    column_sums = own_copy(part, system.column_sums)
    clear(column_sums, width)
    for i in range(part.first, part.end, LANES):
        kernel, block = kernel_at(work, run, part, i), at(run.result, i * width)
        _fill_direct_terms(work, cotangent, i, kernel, costs_at(work, part, i), block)
        if cotangent.output == PLAN or cotangent.output == LOG_PLAN:
            _centre_rows(work, i, kernel, block, run.tape.row_totals)
        store(direct_row_adjoints(run, i), 0, row_dots(block, width, system.ones))
        add_rows(block, width, system.ones, column_sums)


@routine
def _add_stages(
    work: Work, run: UnrolledRun, part: Part, i: int, cost: Pointer, block: Pointer, wants_reg: bool
) -> None:
    """Add the iterations' share of the gradient. This leaves the last stage's block in the kernel.

    If reg wants them, the adjoints of the first u go to ``row_offsets``.
    """
    tape, width = run.tape, work.width
    kernel = kernel_at(work, run, part, i)
    products, first = own_copy(part, system_in(work.shared, width).second_block), 0
    while first <= run.n_iter:
        end = first + 1
        while end <= run.n_iter and tape.stages[end] == first:
            end += 1
        if tape.stages[run.n_iter] > 0:
            phi, psi = at(tape.phi, first * padded(work.n) + i), at(tape.psi, first * width)
            exponentiate(cost, kernel, width, work.scale[0], phi, psi)
        rows = at(tape.rows, i * tape.depth + 2 * first * LANES)
        columns = at(tape.columns, 2 * first * width)
        if first == 0 and wants_reg:
            store(work.row_offsets, i, load(rows, 0) * row_dots(kernel, width, columns))
        inner_products(rows, columns, width, 2 * (end - first), products, width)
        for k in range(LANES * width // WIDE):
            terms = load_wide(kernel, k) * load_wide(products, k)
            store_wide(block, k, sum_or_zero(load_wide(block, k), terms, work.limits))
        first = end


@routine
def _add_plan(work: Work, i: int, kernel: Pointer, factor: float, block: Pointer) -> None:
    factors = filled(block, factor)
    for k in range(LANES):
        start, u = k * work.width, work.u[i + k]
        for j in range(0, work.width, LANES):
            plan = load(kernel, start + j) * (load(work.v, j) * u)
            store(block, start + j, load(block, start + j) + plan * factors)


@routine
def _dot_with_exponents(work: Work, i: int, cost: Pointer, block: Pointer) -> float:
    """The block's sum, weighted by ``_SHRINKAGE * (phi + psi - scale * C)``.

    The gradient's columns sum to 0, so ``psi`` adds nothing. For ``phi``, see ``_dot_with_phi``.
    """
    factor, result = filled(block, -work.scale[0] * _SHRINKAGE), 0.0
    for k in range(LANES):
        start, sums = k * work.width, filled(block, 0.0)
        for j in range(0, work.width, LANES):
            shifts = load(work.psi, j) + work.phi[i + k]
            exponent = fma(load(cost, start + j), factor, shifts * _SHRINKAGE)
            entries = load(block, start + j)
            sums = sums + if_less(absolute(exponent), math.inf, entries * exponent, 0.0)
        result += total(sums)
    return result


@routine
def _dot_with_phi(work: Work, cotangent: SampleCotangent) -> float:
    """What ``phi`` has added to ``_dot_with_exponents``.

    A row of the gradient sums to the adjoint of its first u. That is exactly 0 for a row far below
    the others, whose large phi would magnify the rounding of the sum. A constant factor in the
    first u moves only the potentials, so for any other output the adjoints sum to 0.
    """
    least, result = math.inf, 0.0
    for i in range(work.n):
        least = min(least, as_float64(work.phi[i]))
    origin = 0.0 if cotangent.output == POTENTIALS else least
    for i in range(work.n):
        result += work.row_offsets[i] * (work.phi[i] - origin)
    return result


@in_parts
def _finish_parts(
    work: Work,
    index: int,
    run: UnrolledRun,
    cotangent: SampleCotangent,
    targets: SampleTargets,
    shortest: float,
) -> None:
    """If reg needs a gradient, the part's ``tally`` gets its sum of ``_dot_with_exponents``."""
    part, width, tally = part_of(work, index), work.width, 0.0
    # The 2 is from the derivative of a square, which `add_point_gradients` leaves out.
    to_cost = -(2.0 if work.kind in (SQEUCLIDEAN, COSINE) else 1.0) * work.scale[0] / LOG2_E
    # A loss also depends on the cost at a fixed plan. In `regularized`, so does the entropy.
    plan_factor = -cotangent.factor * cotangent.reg
    if has_points(work):
        start_point_gradients(work, part, targets.wanted[1])
    for i in range(part.first, part.end, LANES):
        cost, kernel = costs_at(work, part, i), kernel_at(work, run, part, i)
        block = at(run.result, i * width)
        _add_stages(work, run, part, i, cost, block, targets.wants_reg)
        if cotangent.output == REGULARIZED:
            _add_plan(work, i, kernel, plan_factor, block)
        if targets.wants_reg:
            tally += _dot_with_exponents(work, i, cost, block)
        if cotangent.output == LINEAR:
            _add_plan(work, i, kernel, plan_factor, block)
        for k in range(LANES * width // WIDE):
            store_wide(block, k, load_wide(block, k) * to_cost)

        if work.kind == DENSE and targets.wanted[0] and not run.is_in_place:
            write_rows(work, i, block, targets.in_x, work.matrix.row_stride, True)
        if has_points(work) and (targets.wanted[0] or targets.wanted[1]):
            typical = math.sqrt(cotangent.reg)
            add_point_gradients(
                work, part, i, block, cost, typical, shortest, targets.in_x, targets.wanted
            )
    store(own_copy(part, work.tally), 0, filled(work.tally, tally))


@routine
def finish_cost_gradient(
    work: Work, run: UnrolledRun, cotangent: SampleCotangent, targets: SampleTargets
) -> float:
    """Add it to the targets. Return the gradient in reg through the kernel's exponents."""
    shortest = shortest_for_products(work) if has_points(work) else 0.0
    _finish_parts(work, run, cotangent, targets, shortest)
    if has_points(work) and targets.wanted[1]:
        finish_point_gradients(work, targets.in_y)
    if not targets.wants_reg:
        return 0.0
    add_up(work, work.tally, LANES)
    in_bits = _dot_with_phi(work, cotangent) - work.tally[0] / _SHRINKAGE
    return in_bits / (LOG2_E * cotangent.reg)
