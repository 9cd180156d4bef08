"""What each output asks of the adjoint system. ``algorithm.derivatives`` has the mathematics.

With P at unit mass, the gradient in the cost is ``mass * (P (U + V) + row sums * D)``. The *direct
terms* D are what a change of the cost does at fixed potentials. With ``share`` for P over its row
sums, ``L = log(share / b)``, and the cotangent W of a matrix, they are:

- ``linear``: ``share * L``; U gains 1 afterwards.
- ``plan`` and ``apply``: ``-share * W / reg``.
- ``log_plan``: ``-W / reg``, over the row's mass.

Minus their sums are the right-hand sides. The potentials need only vectors, and ``regularized`` has
no system: its U is 1.
"""

import math
from typing import NamedTuple

from . import entropy
from .blocks import GRID, LINEAR, LOG2_E, LOG_PLAN, PLAN, POTENTIALS, REGULARIZED, clear, fill
from .components import OTHER_GRADIENTS, UNBALANCED
from .internals.annotations import DoublePointer
from .jit import routine, separate
from .marginals import softness_of
from .pairs import cost_place, fill_pairs, kernel_place, kernel_with_cost, read_rows
from .passes import Part, add_up, in_parts, own_copy, part_of
from .sample import round_trip
from .scratch import system_in
from .simd import LANES, Pointer, Vector, at, fma, if_less, load, log2, maximum, store
from .tiles import add_rows, row_dots
from .work import AdjointMemory, Points, StridedMatrix, Work


class SampleVjp(NamedTuple):
    """An output of one solved sample, and its cotangent."""

    output: int
    f: DoublePointer
    g: DoublePointer
    reg: float
    mass: float
    """The plan's mass."""
    log_mass_b: float
    """The logarithm of the mass of ``b``, as the plan uses it."""
    shift: float
    """At a large rho the potentials hold opposite constants. This is the one in ``g``."""
    weight: float
    """The cotangent of a loss, and otherwise 1."""
    cotangent_matrix: StridedMatrix
    """W, for the plan and its logarithm."""
    cotangent_factors: Points
    """For a product with the plan: the points whose inner products are W."""
    cotangent_f: DoublePointer
    """With ``cotangent_g``, for the potentials."""
    cotangent_g: DoublePointer


@routine
def prepare(work: Work, system: AdjointMemory) -> None:
    """Set the vectors of an ``AdjointMemory`` that follow from the plan."""
    fill(system.ones, work.width, 1.0)
    for j in range(0, work.width, LANES):
        offsets = load(work.log_v, j) - load(work.log_b, j)
        if work.kind == GRID:
            offsets = if_less(0.0, load(work.b, j), offsets + load(work.psi, j), 0.0)
        store(system.log_offsets, j, offsets)


@routine
def row_constant(work: Work, vjp: SampleVjp, i: int) -> float:
    """``log K - L`` in row ``i``."""
    softness_a, _ = softness_of(work)
    return -vjp.f[work.rows[i]] * softness_a - vjp.log_mass_b


@routine
def row_part(work: Work, vjp: SampleVjp, i: int) -> float:
    """Row ``i``'s term in ``C = row part + column part - reg L``."""
    return vjp.f[work.rows[i]] - vjp.reg * row_constant(work, vjp, i) + vjp.shift


@routine
def column_part(work: Work, vjp: SampleVjp, j: int) -> float:
    return vjp.g[work.columns[j]] - vjp.shift


@routine
def logs_at(
    work: Work, system: AdjointMemory, costs: Pointer, j: int, phi: float, log_sum: float
) -> Vector:
    """L in eight columns of one row. It is finite."""
    exponent = fma(load(costs, j), -work.scale[0], load(work.psi, j) + phi)
    bits = exponent + load(system.log_offsets, j) - log_sum
    return maximum(bits, -work.limits.root_of_huge) * (1 / LOG2_E)


@routine
def has_direct_terms(vjp: SampleVjp) -> bool:
    return vjp.output != REGULARIZED and vjp.output != POTENTIALS


@separate
def fill_direct_terms(work: Work, vjp: SampleVjp, part: Part, i: int, block: Pointer) -> None:
    """D in the eight rows from ``i`` on, whose ``kernel_with_cost`` is in place."""
    width, system, log_sums = (
        work.width,
        system_in(work.shared, work.width),
        own_copy(part, work.tile),
    )
    inverse_sums = at(log_sums, LANES)
    store(log_sums, 0, log2(load(work.sums, i)))
    store(inverse_sums, 0, 1 / load(work.sums, i))
    if vjp.output in (PLAN, LOG_PLAN):
        read_rows(work, vjp.cotangent_matrix, i, block)
    elif vjp.output != LINEAR:
        fill_pairs(work, vjp.cotangent_factors, i, block)
    for k in range(LANES):
        terms, costs = at(block, k * width), at(cost_place(work, part, i), k * width)
        kernel = at(kernel_place(work, part, i), k * width)
        phi, log_sum, inverse = work.phi[i + k], log_sums[k], inverse_sums[k]
        if vjp.output == LINEAR:
            for j in range(0, width, LANES):
                shares = load(kernel, j) * load(work.v, j) * inverse
                store(terms, j, shares * logs_at(work, system, costs, j, phi, log_sum))
        elif vjp.output == LOG_PLAN:
            mass = vjp.mass * work.target_a[i + k]
            factor = -1 / (vjp.reg * mass) if i + k < work.n else 0.0
            for j in range(0, width, LANES):
                gains = load(work.psi, j) - load(costs, j)  # -inf if forbidden, and on padding
                store(terms, j, if_less(-math.inf, gains, load(terms, j) * factor, 0.0))
        else:  # where the plan is zero, a cotangent may be undefined, as that of its logarithm is
            factor = -1 / vjp.reg
            for j in range(0, width, LANES):
                shares = load(kernel, j) * load(work.v, j) * inverse
                store(terms, j, if_less(0.0, shares, shares * load(terms, j) * factor, 0.0))


@in_parts
def _sum_direct_terms(work: Work, index: int, vjp: SampleVjp) -> None:
    part, width = part_of(work, index), work.width
    system = system_in(work.shared, width)
    block, column_sums = own_copy(part, system.block), own_copy(part, system.column_sums)
    clear(column_sums, width)
    for i in range(part.first, part.end, LANES):
        kernel_with_cost(work, part, i)
        fill_direct_terms(work, vjp, part, i, block)
        store(work.row_unknowns, i, 0.0 - row_dots(block, width, system.ones))
        store(work.row_factors, i, 0.0 - load(work.target_a, i))
        add_rows(block, width, at(work.row_factors, i), column_sums)


@UNBALANCED.function
def _add_destroyed_costs(work: Work, system: AdjointMemory, vjp: SampleVjp) -> float:
    """For ``linear``: as the marginals change, so does what their parts of the cost add up to."""
    softness_a, softness_b = softness_of(work)
    imbalance = 0.0
    for i in range(work.n):
        loss = softness_a * row_part(work, vjp, i)
        work.row_unknowns[i] -= loss
        imbalance += loss * work.target_a[i]
    for j in range(work.m):
        loss = softness_b * column_part(work, vjp, j) * work.marginal[j]
        system.column_sums[j] -= loss
        imbalance -= loss
    return imbalance


@OTHER_GRADIENTS.function
def add_potentials_terms(
    work: Work, vjp: SampleVjp, rows: Pointer, columns: Pointer, sign: float
) -> float:
    """Add what the cotangents of ``f`` and ``g`` give to U and V directly. Return the imbalance."""
    softness_a, softness_b = softness_of(work)
    unit_a = 1 / (vjp.mass * (1 + vjp.reg * softness_a))
    unit_b = 1 / (vjp.mass * (1 + vjp.reg * softness_b))
    imbalance = 0.0
    for i in range(work.n):
        cotangent = vjp.cotangent_f[work.rows[i]] * unit_a
        rows[i] += sign * cotangent / work.target_a[i]
        imbalance -= cotangent
    for j in range(work.m):
        cotangent = vjp.cotangent_g[work.columns[j]] * unit_b
        columns[j] += sign * cotangent / work.marginal[j]
        imbalance += cotangent
    return imbalance


@OTHER_GRADIENTS.function
def _pose_potentials(work: Work, system: AdjointMemory, vjp: SampleVjp) -> float:
    clear(work.row_offsets, work.n)
    clear(system.unknowns, work.width)
    imbalance = add_potentials_terms(work, vjp, work.row_offsets, system.unknowns, -1.0)
    round_trip(work, system.unknowns, 0.0, system.column_sums)
    for i in range(0, work.n, LANES):
        store(work.row_unknowns, i, load(work.row_means, i))
    return imbalance


@routine
def pose(work: Work, system: AdjointMemory, vjp: SampleVjp) -> float:
    """Set the right-hand sides of ``adjoint.solve_equations``, and return their imbalance."""
    if vjp.output == POTENTIALS:
        return _pose_potentials(work, system, vjp)
    if work.kind == GRID:
        entropy.find_logs(work, system, work.row_unknowns, system.column_sums)
    else:
        _sum_direct_terms(work, vjp)
        add_up(work, system.column_sums, work.width)
    destroys_costs = work.is_soft and vjp.output == LINEAR
    return _add_destroyed_costs(work, system, vjp) if destroys_costs else 0.0


@routine
def is_loss(vjp: SampleVjp) -> bool:
    return vjp.output == LINEAR or vjp.output == REGULARIZED
