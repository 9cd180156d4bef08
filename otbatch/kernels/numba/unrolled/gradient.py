"""The passes over a sample's pairs in backward: from the cotangent, and to the gradient in the cost.

An output's *direct terms* Q are its gradient in ``log P``. The row sums are exact, so a constant in
a row of the cotangent W of P matters only to ``a``, and is left out:

- ``plan`` and ``apply``: ``Q = P W``; ``log_plan``: the cotangent itself; the potentials: none.
  Those of the two matrices are then centred; see ``_centre_rows``.
- ``linear``: W is the cost less ``phi / scale``; ``regularized``: W is ``g``.

With the tape's vectors, the gradient in ``-C / reg`` is ``Q + sum of K * (rows' columns)``.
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
    Limits,
    along_row,
    clear,
    exponentiate,
    padded,
)
from ..gradients import Targets
from ..jit import routine, separate
from ..pairs import fill_pairs, write_rows
from ..passes import Part, add_up, in_parts, mine, part_of
from ..point_gradients import (
    add_point_gradients,
    finish_point_gradients,
    shortest_point_gradient,
    start_point_gradients,
)
from ..rounding import sum_or_zero
from ..scratch import Matrix, Points, Work, has_points, system_in
from ..simd import (
    LANES,
    WIDE,
    Pointer,
    Vector,
    absolute,
    at,
    filled,
    fma,
    if_less,
    load,
    load_as,
    load_wide,
    store,
    store_wide,
    total,
)
from ..tiles import add_rows, inner_products, row_dots
from .iterations import Run, block_of, costs_at, kernel_of

# The exponent of a finite cost can overflow. Times this power of two it does not.
_SHRINKAGE = 2.0**-16


class Plan(NamedTuple):
    """One row of it, at unit mass."""

    u: float
    kernel: Pointer
    v: Pointer


class Cotangent(NamedTuple):
    """That of one sample."""

    output: int
    factor: float
    """The plan's mass, times the cotangent of a loss."""
    reg: float
    matrix: Matrix
    """For the plan and its logarithm."""
    factors: Points
    """For ``apply``."""


@along_row
def _weigh_row(
    like: Vector,
    j: int,
    terms: Pointer,
    plan: Plan,
    cotangents: Pointer,
    pivot: float,
    factor: float,
) -> None:
    """Where the plan is zero, a cotangent may be undefined, as that of its logarithm is."""
    masses = load_as(like, plan.kernel, j) * (load_as(like, plan.v, j) * plan.u)
    store(
        terms,
        j,
        if_less(0.0, masses, masses * factor * (load_as(like, cotangents, j) - pivot), 0.0),
    )


@along_row
def _centre_row(
    like: Vector, j: int, terms: Pointer, shares: Plan, row_sum: float, limits: Limits
) -> None:
    share = load_as(like, shares.kernel, j) * load_as(like, shares.v, j) * shares.u
    store(terms, j, sum_or_zero(load_as(like, terms, j), share * -row_sum, limits))


@routine
def _centre_rows(work: Work, i: int, kernel: Pointer, block: Pointer) -> None:
    """Take Q back through the last normalisation of the rows, as through a softmax.

    A row with a single entry of mass is then exactly 0. The sums that this takes off matter only
    to ``a``, and go to ``row_unknowns``.
    """
    width = work.width
    store(work.row_unknowns, i, row_dots(block, width, system_in(work.shared, width).ones))
    store(work.row_factors, i, 1.0 / load(work.sums, i))
    for k in range(LANES):
        shares = Plan(work.row_factors[i + k], at(kernel, k * width), work.v)
        _centre_row(width, at(block, k * width), shares, work.row_unknowns[i + k], work.limits)


@separate
def _fill_direct_terms(
    work: Work, cotangent: Cotangent, i: int, kernel: Pointer, cost: Pointer, block: Pointer
) -> None:
    """Q in the eight rows from ``i`` on, from their blocks of the last kernel and of the cost."""
    width, cotangents, stride = work.width, cost, work.width
    if cotangent.output == POTENTIALS:
        clear(block, LANES * width)
        return
    if cotangent.output == PLAN or cotangent.output == LOG_PLAN:
        cotangents = block_of(work, cotangent.matrix, i, block)
    elif cotangent.output == REGULARIZED:
        cotangents, stride = system_in(work.shared, width).log_offsets, 0
    elif cotangent.output != LINEAR:
        cotangents = block
        fill_pairs(work, cotangent.factors, i, block)

    for k in range(LANES):
        start, own = k * width, at(cotangents, k * stride)
        if cotangent.output == LOG_PLAN:
            floor = filled(block, -math.inf if i + k < work.n else math.inf)
            for j in range(0, width, LANES):
                terms = if_less(absolute(load(cost, start + j)), math.inf, load(own, j), 0.0)
                store(block, start + j, if_less(floor, load(work.psi, j), terms, 0.0))
        else:
            pivot = work.phi[i + k] / work.scale[0] if cotangent.output == LINEAR else 0.0
            plan = Plan(work.u[i + k], at(kernel, start), work.v)
            _weigh_row(width, at(block, start), plan, own, pivot, cotangent.factor)
    if cotangent.output == PLAN or cotangent.output == LOG_PLAN:
        _centre_rows(work, i, kernel, block)


@in_parts
def sum_direct_terms(work: Work, index: int, run: Run, cotangent: Cotangent) -> None:
    """Their row sums go to ``row_offsets``, and the parts of their column sums to ``unknowns``."""
    part, width, system = part_of(work, index), work.width, system_in(work.shared, work.width)
    kernel, column_sums = kernel_of(work, run, part), mine(part, system.unknowns)
    block = mine(part, system.block)
    clear(column_sums, width)
    for i in range(part.first, part.end, LANES):
        _fill_direct_terms(
            work, cotangent, i, at(kernel, i * width), costs_at(work, part, i), block
        )
        store(work.row_offsets, i, row_dots(block, width, system.ones))
        add_rows(block, width, system.ones, column_sums)


@routine
def _add_stages(
    work: Work, run: Run, part: Part, i: int, cost: Pointer, block: Pointer, wants_reg: bool
) -> None:
    """Add the iterations' share of the gradient. The last stage's block is then in the kernel again.

    If reg wants them, the adjoints of the first u go to ``row_offsets``.
    """
    tape, width = run.tape, work.width
    kernel = at(kernel_of(work, run, part), i * width)
    products, first = mine(part, system_in(work.shared, width).second_block), 0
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
def _against_exponents(work: Work, i: int, cost: Pointer, block: Pointer) -> float:
    """The block's sum, weighted by ``_SHRINKAGE * (phi + psi - scale * C)``.

    Its columns sum to 0 in the end, so ``psi`` changes nothing. For phi, see ``_against_shifts``.
    """
    slope, result = filled(block, -work.scale[0] * _SHRINKAGE), 0.0
    for k in range(LANES):
        start, sums = k * work.width, filled(block, 0.0)
        for j in range(0, work.width, LANES):
            shifts = load(work.psi, j) + work.phi[i + k]
            exponent = fma(load(cost, start + j), slope, shifts * _SHRINKAGE)
            entries = load(block, start + j)
            sums = sums + if_less(absolute(exponent), math.inf, entries * exponent, 0.0)
        result += total(sums)
    return result


@routine
def _against_shifts(work: Work, cotangent: Cotangent) -> float:
    """What ``phi`` has added to ``_against_exponents``.

    A row of the gradient sums to the adjoint of its first u. That is exactly 0 for a row far below
    the others, whose large phi would magnify the rounding of the sum. A constant factor in the
    first u moves only the potentials, so for any other output the adjoints sum to 0.
    """
    least, result = math.inf, 0.0
    for i in range(work.n):
        least = min(least, 1.0 * work.phi[i])
    origin = 0.0 if cotangent.output == POTENTIALS else least
    for i in range(work.n):
        result += work.row_offsets[i] * (work.phi[i] - origin)
    return result


@in_parts
def _deliver(
    work: Work,
    index: int,
    run: Run,
    cotangent: Cotangent,
    targets: Targets,
    slope: float,
    shortest: float,
) -> None:
    """Tally ``_against_exponents``, if reg wants it."""
    part, width, tally = part_of(work, index), work.width, 0.0
    block = mine(part, system_in(work.shared, width).block)
    # A loss pays the cost itself. That of `regularized` is also a part of its entropy.
    to_cost, paid = -slope * work.scale[0] / LOG2_E, -cotangent.factor * cotangent.reg
    if has_points(work):
        start_point_gradients(work, part, targets.wanted[1])
    for i in range(part.first, part.end, LANES):
        cost, kernel = costs_at(work, part, i), at(kernel_of(work, run, part), i * width)
        if run.tape.stages[run.n_iter] > 0:  # the way back has left an earlier stage's
            exponentiate(cost, kernel, width, work.scale[0], at(work.phi, i), work.psi)
        _fill_direct_terms(work, cotangent, i, kernel, cost, block)
        _add_stages(work, run, part, i, cost, block, targets.wants_reg)
        if cotangent.output == REGULARIZED:
            _add_plan(work, i, kernel, paid, block)
        if targets.wants_reg:
            tally += _against_exponents(work, i, cost, block)
        if cotangent.output == LINEAR:
            _add_plan(work, i, kernel, paid, block)
        for k in range(LANES * width // WIDE):
            store_wide(block, k, load_wide(block, k) * to_cost)

        if work.kind == DENSE and targets.wanted[0]:
            write_rows(work, i, block, targets.in_x, work.matrix.row_stride, True)
        if has_points(work) and (targets.wanted[0] or targets.wanted[1]):
            typical = math.sqrt(cotangent.reg)
            add_point_gradients(
                work, part, i, block, cost, typical, shortest, targets.in_x, targets.wanted
            )
    store(mine(part, work.tally), 0, filled(work.tally, tally))


@routine
def deliver_gradient(work: Work, run: Run, cotangent: Cotangent, targets: Targets) -> float:
    """Add it to the targets. Return the gradient in reg through the last kernel's exponents."""
    slope, shortest = 1.0, 0.0  # of the metric
    if has_points(work):
        kind, shortest = work.points.kind, shortest_point_gradient(work)
        slope = 2.0 if kind in (SQEUCLIDEAN, COSINE) else 1.0
    _deliver(work, run, cotangent, targets, slope, shortest)
    if has_points(work) and targets.wanted[1]:
        finish_point_gradients(work, targets.in_y)
    if not targets.wants_reg:
        return 0.0
    add_up(work, work.tally, LANES)
    return (_against_shifts(work, cotangent) - work.tally[0] / _SHRINKAGE) / (
        LOG2_E * cotangent.reg
    )
