"""What each field asks of the adjoint system. ``algorithm.derivatives`` has the mathematics.

With P at unit mass, the gradient in the cost is ``mass * (P (U + V) + row sums * D)``. The *direct
terms* D are what a change of the cost does at fixed potentials. With ``share`` for P over its row
sums, ``L = log(share / b)``, and the seed W of a matrix, they are:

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
from .pairs import fill_pairs, kernel_block, place_of, read_rows
from .sample import round_trip
from .scratch import Matrix, Points, System, Work, system_in
from .simd import LANES, Pointer, Vector, at, fma, if_less, load, log2, maximum, store
from .team import Part, add_up, in_parts, mine, part_of
from .tiles import add_rows, row_dots


class Output(NamedTuple):
    """A field of one solved sample, and its seed."""

    field: int
    f: DoublePointer
    g: DoublePointer
    reg: float
    mass: float
    """Of the plan."""
    log_mass_b: float
    """Of ``b`` as the plan uses it."""
    shift: float
    """At a large rho the potentials hold opposite constants. This is the one in ``g``."""
    weight: float
    """The seed of a loss, and otherwise 1."""
    seed_matrix: Matrix
    """W, for the plan and its logarithm."""
    seed_factors: Points
    """Whose inner products are W, for a product with the plan."""
    seed_f: DoublePointer
    """With ``seed_g``, for the potentials."""
    seed_g: DoublePointer


@routine
def prepare(work: Work, system: System) -> None:
    """Set the vectors of a ``System`` that follow from the plan."""
    fill(system.ones, work.width, 1.0)
    for j in range(0, work.width, LANES):
        offsets = load(work.log_v, j) - load(work.log_b, j)
        if work.kind == GRID:
            offsets = if_less(0.0, load(work.b, j), offsets + load(work.psi, j), 0.0)
        store(system.log_offsets, j, offsets)


@routine
def row_constant(work: Work, output: Output, i: int) -> float:
    """``log K - L`` in row ``i``."""
    softness_a, _ = softness_of(work)
    return -output.f[work.rows[i]] * softness_a - output.log_mass_b


@routine
def row_part(work: Work, output: Output, i: int) -> float:
    """Row ``i``'s term in ``C = row part + column part - reg L``."""
    return output.f[work.rows[i]] - output.reg * row_constant(work, output, i) + output.shift


@routine
def column_part(work: Work, output: Output, j: int) -> float:
    return output.g[work.columns[j]] - output.shift


@routine
def logs_at(
    work: Work, system: System, costs: Pointer, j: int, phi: float, log_sum: float
) -> Vector:
    """L in eight columns of one row. It is finite."""
    exponent = fma(load(costs, j), -work.scale[0], load(work.psi, j) + phi)
    bits = exponent + load(system.log_offsets, j) - log_sum
    return maximum(bits, -work.limits.root_of_huge) * (1 / LOG2_E)


@routine
def has_direct_terms(output: Output) -> bool:
    return output.field != REGULARIZED and output.field != POTENTIALS


@separate
def fill_direct_terms(work: Work, output: Output, part: Part, i: int, block: Pointer) -> None:
    """D in the eight rows from ``i`` on, whose ``kernel_block`` is in place."""
    width, system, log_sums = work.width, system_in(work.shared, work.width), mine(part, work.tile)
    inverse_sums = at(log_sums, LANES)
    store(log_sums, 0, log2(load(work.sums, i)))
    store(inverse_sums, 0, 1 / load(work.sums, i))
    if output.field in (PLAN, LOG_PLAN):
        read_rows(work, output.seed_matrix, i, block)
    elif output.field != LINEAR:
        fill_pairs(work, output.seed_factors, i, block)
    for k in range(LANES):
        place, terms = place_of(work, part, i) + k * width, at(block, k * width)
        costs, kernel = at(work.cost, place), at(work.kernel, place)
        phi, log_sum, inverse = work.phi[i + k], log_sums[k], inverse_sums[k]
        if output.field == LINEAR:
            for j in range(0, width, LANES):
                shares = load(kernel, j) * load(work.v, j) * inverse
                store(terms, j, shares * logs_at(work, system, costs, j, phi, log_sum))
        elif output.field == LOG_PLAN:
            mass = output.mass * work.target_a[i + k]
            factor = -1 / (output.reg * mass) if i + k < work.n else 0.0
            for j in range(0, width, LANES):
                gains = load(work.psi, j) - load(costs, j)  # -inf if forbidden, and on padding
                store(terms, j, if_less(-math.inf, gains, load(terms, j) * factor, 0.0))
        else:  # where the plan is zero, a seed may be undefined, as that of its logarithm is
            factor = -1 / output.reg
            for j in range(0, width, LANES):
                shares = load(kernel, j) * load(work.v, j) * inverse
                store(terms, j, if_less(0.0, shares, shares * load(terms, j) * factor, 0.0))


@in_parts
def _sum_direct_terms(work: Work, index: int, output: Output) -> None:
    part, width = part_of(work, index), work.width
    system = system_in(work.shared, width)
    block, column_sums = mine(part, system.block), mine(part, system.column_sums)
    clear(column_sums, width)
    for i in range(part.first, part.end, LANES):
        kernel_block(work, part, i)
        fill_direct_terms(work, output, part, i, block)
        store(work.row_unknowns, i, 0.0 - row_dots(block, width, system.ones))
        store(work.row_factors, i, 0.0 - load(work.target_a, i))
        add_rows(block, width, at(work.row_factors, i), column_sums)


@UNBALANCED.function
def _add_destroyed_costs(work: Work, system: System, output: Output) -> float:
    """For ``linear``: as the marginals change, so does what their parts of the cost add up to."""
    softness_a, softness_b = softness_of(work)
    imbalance = 0.0
    for i in range(work.n):
        loss = softness_a * row_part(work, output, i)
        work.row_unknowns[i] -= loss
        imbalance += loss * work.target_a[i]
    for j in range(work.m):
        loss = softness_b * column_part(work, output, j) * work.marginal[j]
        system.column_sums[j] -= loss
        imbalance -= loss
    return imbalance


@OTHER_GRADIENTS.function
def add_potentials_terms(
    work: Work, output: Output, rows: Pointer, columns: Pointer, sign: float
) -> float:
    """Add what the seeds of ``f`` and ``g`` give to U and V directly. Return the imbalance."""
    softness_a, softness_b = softness_of(work)
    unit_a = 1 / (output.mass * (1 + output.reg * softness_a))
    unit_b = 1 / (output.mass * (1 + output.reg * softness_b))
    imbalance = 0.0
    for i in range(work.n):
        seed = output.seed_f[work.rows[i]] * unit_a
        rows[i] += sign * seed / work.target_a[i]
        imbalance -= seed
    for j in range(work.m):
        seed = output.seed_g[work.columns[j]] * unit_b
        columns[j] += sign * seed / work.marginal[j]
        imbalance += seed
    return imbalance


@OTHER_GRADIENTS.function
def _pose_potentials(work: Work, system: System, output: Output) -> float:
    clear(work.row_offsets, work.n)
    clear(system.unknowns, work.width)
    imbalance = add_potentials_terms(work, output, work.row_offsets, system.unknowns, -1.0)
    round_trip(work, system.unknowns, 0.0, system.column_sums)
    for i in range(0, work.n, LANES):
        store(work.row_unknowns, i, load(work.row_means, i))
    return imbalance


@routine
def pose(work: Work, system: System, output: Output) -> float:
    """Set the right-hand sides of ``adjoint.solve_equations``, and return their imbalance."""
    if output.field == POTENTIALS:
        return _pose_potentials(work, system, output)
    if work.kind == GRID:
        entropy.find_logs(work, system, work.row_unknowns, system.column_sums)
    else:
        _sum_direct_terms(work, output)
        add_up(work, system.column_sums, work.width)
    destroys_costs = work.is_soft and output.field == LINEAR
    return _add_destroyed_costs(work, system, output) if destroys_costs else 0.0


@routine
def is_loss(output: Output) -> bool:
    return output.field == LINEAR or output.field == REGULARIZED
