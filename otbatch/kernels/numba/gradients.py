"""From a sample's solved system to the gradients in its cost, its weights and ``reg``."""

import math
from typing import NamedTuple

from . import entropy
from .adjoint import Solved
from .blocks import COSINE, DENSE, GRID, LINEAR, REGULARIZED, SQEUCLIDEAN
from .components import OTHER_GRADIENTS
from .inputs import Bins
from .internals.annotations import DoublePointer
from .jit import routine, separate
from .marginals import dual_term, mass_ratio, softness_of
from .pairs import cost_place, kernel_with_cost, prefetch_next_sample, write_rows
from .passes import Part, add_up, in_parts, own_copy, part_of
from .point_gradients import (
    add_point_gradients,
    finish_point_gradients,
    shortest_for_products,
    start_point_gradients,
)
from .rule import (
    SampleVjp,
    column_part,
    fill_direct_terms,
    has_direct_terms,
    logs_at,
    row_constant,
    row_part,
)
from .scratch import system_in
from .simd import LANES, Pointer, at, filled, load, log2, store, total
from .work import AdjointMemory, Work, has_points


class SampleTargets(NamedTuple):
    """Where the gradients in the cost's two tensors are added, and which of all are wanted."""

    in_x: Pointer
    in_y: Pointer
    wanted: tuple[bool, bool]
    wants_reg: bool


class WeightGradients(NamedTuple):
    """Where one side's gradient in the weights goes, and what its empty bins need."""

    gradient: DoublePointer
    responses: DoublePointer
    """For ``linear``: the raw gradient, before it is multiplied by the bin's mass ratio."""
    transform: DoublePointer
    """Two numbers. The gradient is ``(raw gradient + transform[0]) * transform[1]``."""


@routine
def wants_cost_gradient(targets: SampleTargets) -> bool:
    return targets.wanted[0] or targets.wanted[1] or targets.wants_reg


@separate
def _fill_gradient(work: Work, vjp: SampleVjp, part: Part, i: int, factor: float) -> Pointer:
    """``factor`` times the gradient in the cost, in the eight rows from ``i`` on."""
    width, system = work.width, system_in(work.shared, work.width)
    kernel, block = kernel_with_cost(work, part, i), own_copy(part, system.block)
    is_direct = has_direct_terms(vjp)
    if is_direct:
        fill_direct_terms(work, vjp, part, i, block)
    for k in range(LANES):
        entries, row = at(block, k * width), at(kernel, k * width)
        of_kernel, unknown = filled(row, factor * work.u[i + k]), work.row_unknowns[i + k]
        of_direct = filled(row, factor * work.target_a[i + k])
        for j in range(0, width, LANES):
            plan = load(row, j) * load(work.v, j) * of_kernel
            gradient = plan * (load(system.unknowns, j) + unknown)
            store(entries, j, gradient + load(entries, j) * of_direct if is_direct else gradient)
    return block


@OTHER_GRADIENTS.function
def _against_logs(work: Work, part: Part, i: int, block: Pointer) -> float:
    """The block's sum of its entries times L. Its row sums go to ``row_means``."""
    width, system, log_sums = (
        work.width,
        system_in(work.shared, work.width),
        own_copy(part, work.tile),
    )
    store(log_sums, 0, log2(load(work.sums, i)))
    result = 0.0
    for k in range(LANES):
        costs, phi = at(cost_place(work, part, i), k * width), work.phi[i + k]
        sums = products = filled(block, 0.0)
        for j in range(0, width, LANES):
            entries = load(block, k * width + j)
            sums = sums + entries
            products = products + entries * logs_at(work, system, costs, j, phi, log_sums[k])
        work.row_means[i + k] = total(sums)
        result += total(products)
    return result


@in_parts
def _deliver(
    work: Work, index: int, vjp: SampleVjp, targets: SampleTargets, factor: float, shortest: float
) -> None:
    """Add the gradient in the cost to its targets. For ``reg``, ``tally`` gets its sum times L."""
    part, against_logs = part_of(work, index), 0.0
    if has_points(work):
        start_point_gradients(work, part, targets.wanted[1])
    for i in range(part.first, part.end, LANES):
        block = _fill_gradient(work, vjp, part, i, factor)
        if targets.wants_reg:
            against_logs += _against_logs(work, part, i, block)
        if work.kind == DENSE and targets.wanted[0]:
            prefetch_next_sample(work, targets.in_x, i)
            write_rows(work, i, block, targets.in_x, work.matrix.row_stride, True)
        if has_points(work) and (targets.wanted[0] or targets.wanted[1]):
            lengths, typical = cost_place(work, part, i), math.sqrt(vjp.reg)
            add_point_gradients(
                work, part, i, block, lengths, typical, shortest, targets.in_x, targets.wanted
            )
    store(own_copy(part, work.tally), 0, filled(work.tally, against_logs))


@OTHER_GRADIENTS.function
def _against_row_constants(work: Work, vjp: SampleVjp, row_sums: Pointer) -> float:
    result = 0.0
    for i in range(work.n):
        result += row_sums[i] * row_constant(work, vjp, i)
    return result


@routine
def deliver_cost_gradient(
    work: Work, system: AdjointMemory, vjp: SampleVjp, targets: SampleTargets
) -> float:
    """Add the gradient in the cost to its targets. For ``reg``, return its sum times ``log K``."""
    factor = vjp.weight * vjp.mass
    if work.kind == GRID:  # which has no tensors, so only reg can be wanted
        against_logs = entropy.against_logs(work, system, vjp.output == LINEAR)
        return factor * (against_logs + _against_row_constants(work, vjp, work.row_unknowns))
    metric_factor, shortest = 1.0, 0.0
    if has_points(work):
        kind, shortest = work.points.kind, shortest_for_products(work)
        metric_factor = 2.0 if kind in (SQEUCLIDEAN, COSINE) else 1.0
    _deliver(work, vjp, targets, factor * metric_factor, shortest)
    if has_points(work) and targets.wanted[1]:
        finish_point_gradients(work, targets.in_y)
    if not targets.wants_reg:
        return 0.0
    add_up(work, work.tally, LANES)
    return (work.tally[0] + _against_row_constants(work, vjp, work.row_means)) / metric_factor


@OTHER_GRADIENTS.function
def mean_log_kernel(work: Work, vjp: SampleVjp) -> float:
    """The mean of ``log K`` over the plan. The system of ``linear`` must be posed, not solved."""
    softness_a, _ = softness_of(work)
    result = 0.0
    for i in range(work.n):
        mean_log = -work.row_unknowns[i] - softness_a * row_part(work, vjp, i)
        result += work.target_a[i] * (mean_log + row_constant(work, vjp, i))
    return result


@routine
def envelope_gradient(potential: float, softness: float, reg: float) -> float:
    """The gradient of ``regularized`` in one weight, less ``reg`` times the other side's mass."""
    return dual_term(potential, softness) - reg * mass_ratio(potential, softness)


@routine
def _raw_column_gradient(
    work: Work, system: AdjointMemory, vjp: SampleVjp, solved: Solved, side: WeightGradients, j: int
) -> float:
    _, softness = softness_of(work)
    g, reg = vjp.g[work.columns[j]], vjp.reg
    if vjp.output == REGULARIZED:
        return envelope_gradient(g, softness, reg)
    response = reg * (system.unknowns[j] + solved.constant_b)
    gain = mass_ratio(g, softness) * (1 + reg * softness) * work.marginal[j] / work.target_b[j]
    if vjp.output == LINEAR:
        response += column_part(work, vjp, j)
        side.responses[work.columns[j]] = response
        gain = gain if work.is_soft else 1.0
    return gain * response


@routine
def _raw_row_gradient(
    work: Work, vjp: SampleVjp, solved: Solved, side: WeightGradients, i: int
) -> float:
    softness, _ = softness_of(work)
    f, reg = vjp.f[work.rows[i]], vjp.reg
    if vjp.output == REGULARIZED:
        return envelope_gradient(f, softness, reg)
    response = reg * (work.row_unknowns[i] + solved.constant_a)
    if vjp.output == LINEAR:
        response += row_part(work, vjp, i)
        side.responses[work.rows[i]] = response
    return mass_ratio(f, softness) * (1 + reg * softness) * response


@OTHER_GRADIENTS.function
def write_weight_gradients(
    work: Work,
    system: AdjointMemory,
    vjp: SampleVjp,
    solved: Solved,
    bins: Bins,
    given_b: Pointer,
    rows: WeightGradients,
    columns: WeightGradients,
) -> None:
    """The gradients in the weights, on the bins with mass."""
    raw_b, mean = work.scaling, 0.0  # the plan is built, so that memory is free
    for j in range(work.m):
        raw_b[j] = _raw_column_gradient(work, system, vjp, solved, columns, j)
        mean += raw_b[j] * given_b[work.columns[j]] / bins.mass_b
    both_masses = vjp.reg if vjp.output == REGULARIZED else 0.0  # the factor of their product
    offset_a, factor_a = both_masses * bins.mass_b, vjp.weight
    offset_b, factor_b = both_masses * bins.mass, vjp.weight
    if not work.is_soft:  # through the rescaling of b
        offset_a = 2 * offset_b + mean
        offset_b, factor_b = -mean, factor_b * bins.mass / bins.mass_b
    for i in range(work.n):
        raw = _raw_row_gradient(work, vjp, solved, rows, i)
        rows.gradient[work.rows[i]] = factor_a * (raw + offset_a)
    for j in range(work.m):
        columns.gradient[work.columns[j]] = factor_b * (raw_b[j] + offset_b)
    rows.transform[0], rows.transform[1] = offset_a, factor_a
    columns.transform[0], columns.transform[1] = offset_b, factor_b


@OTHER_GRADIENTS.function
def size_of_weight_gradients(
    work: Work, system: AdjointMemory, vjp: SampleVjp, solved: Solved
) -> float:
    """The mean size of the responses on both sides, over ``reg``."""
    size, of_parts = 0.0, 1 / vjp.reg if vjp.output == LINEAR else 0.0
    for i in range(work.n):
        unknown = work.row_unknowns[i] + solved.constant_a
        size += work.target_a[i] * abs(unknown + of_parts * row_part(work, vjp, i))
    for j in range(work.m):
        unknown = system.unknowns[j] + solved.constant_b
        size += work.marginal[j] * abs(unknown + of_parts * column_part(work, vjp, j))
    return size
