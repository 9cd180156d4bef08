"""The adjoint system of one sample, whatever the output. See ``algorithm.adjoint``.

With the plan P at unit mass, its column sums c, and the softness ``reg / rho`` of each side::

    (1 + softness_a) U + row_means(V) = s
    P' U + (1 + softness_b) c V = T

s comes in ``Work.row_unknowns``, where U then takes its place. T comes in
``AdjointMemory.column_sums``, and V is ``AdjointMemory.unknowns``.
"""

import math
from typing import NamedTuple

from ...algorithm.schedule import NEGLIGIBLE_MASS
from .blocks import clear, multiply, sum_of
from .components import ADJOINT, UNBALANCED
from .grid import chain
from .intake import take_geometry
from .jit import routine
from .marginals import softness_of
from .passes import is_interrupted
from .sample import (
    absorb,
    are_weights_faithful,
    iteration,
    round_trip,
    set_scaling,
)
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    as_float64,
    filled,
    if_less,
    largest,
    load,
    maximum,
    store,
    total,
)
from .spare import pool_equations
from .work import AdjointMemory, Work


class Solved(NamedTuple):
    """How a system was solved."""

    residual: float
    """Its L1 norm, over the size that was given."""
    worst_share: float
    """If unbalanced, the largest residual of a column over its mass. A light block shows in it."""
    steps: int
    constant_a: float
    """This is left out of U, and ``constant_b`` out of V. At a large rho they nearly cancel."""
    constant_b: float
    constant: float
    """Their sum."""


NOT_POSED = Solved(0.0, 0.0, 0, 0.0, 0.0, 0.0)


@routine
def load_plan(work: Work, g: Pointer, scale: float) -> tuple[bool, float]:
    """Rebuild the plan of ``g``. Return whether the kernel can hold it, and the least cost."""
    costs = take_geometry(work)
    set_scaling(work, g, scale)
    if not (costs.usable and scale < math.inf and absorb(work, scale)):
        return False, costs.least
    iteration(work, 0)
    return are_weights_faithful(work), costs.least


@routine
def _apply(work: Work, system: AdjointMemory, coupling: float) -> float:
    """Set ``image`` to the system's matrix times ``direction``, and return their dot product."""
    round_trip(work, system.direction, -coupling, system.image)
    curvature = filled(system.image, 0.0)
    for j in range(0, work.width, LANES):
        direction = load(system.direction, j)
        image = load(system.image, j) + direction * load(work.marginal, j)
        store(system.image, j, image)
        curvature = curvature + direction * image
    return total(curvature)


@routine
def _products(first: Pointer, second: Pointer, size: int) -> Vector:
    sums = filled(first, 0.0)
    for j in range(0, size, LANES):
        sums = sums + load(first, j) * load(second, j)
    return sums


@routine
def _centre(work: Work, unknowns: Pointer) -> None:
    """Subtract the mean of V.

    The system is nearly singular along the constants. So a step on a residual that is all rounding
    can add a constant of up to ``rho / reg`` times that rounding, which the residual does not show.
    """
    mean = total(_products(work.marginal, unknowns, work.width))
    for j in range(0, work.width, LANES):
        store(unknowns, j, load(unknowns, j) - mean)


@ADJOINT.function
def conjugate_gradients(
    work: Work, system: AdjointMemory, coupling: float, budget: int, tol: float
) -> tuple[float, int]:
    """Solve ``c V - coupling P' row_means(V) = residual``, less the constants on both sides.

    It goes on until the residual's L1 norm is within ``tol``, and each column whose mass counts is
    within ``system.allowed``. Return that norm, or +inf if a column is not, and the steps.
    """
    unknowns, residual, scaled = system.unknowns, system.residual, system.scaled_residual
    direction, image, marginal, width = system.direction, system.image, work.marginal, work.width
    clear(unknowns, width)
    clear(direction, width)
    clear(image, width)
    clear(work.row_offsets, work.n)
    if chain.applies(work):
        chain.measure(work)
    length, last_energy, count = 0.0, math.inf, 0
    drift = sum_of(residual, width)  # along the constants; after the first step it is rounding
    while True:
        excess = norm = beyond = energy = filled(image, 0.0)
        for j in range(0, width, LANES):
            store(unknowns, j, load(unknowns, j) + load(direction, j) * length)
            entries = load(residual, j) - load(marginal, j) * drift - load(image, j) * length
            store(residual, j, entries)
            store(scaled, j, entries * (1 / load(marginal, j)))
            excess = excess + entries
            norm = norm + absolute(entries)
            allowed = load(system.allowed, j)
            beyond = beyond + if_less(allowed, absolute(entries), load(marginal, j), 0.0)
            energy = energy + entries * load(scaled, j)
        left = math.inf if total(beyond) > NEGLIGIBLE_MASS else as_float64(total(norm))
        if not left > tol or count == budget or is_interrupted(work):
            break
        if chain.applies(work):
            chain.add_solution(work, residual, coupling, math.inf, scaled)
            energy = _products(residual, scaled, width)
        drift = total(excess)
        momentum = total(energy) * (1 / last_energy)
        last_energy = as_float64(total(energy))
        for j in range(0, width, LANES):
            store(direction, j, load(scaled, j) + load(direction, j) * momentum)
        curvature = _apply(work, system, coupling)
        length = last_energy / curvature if curvature > 0 else 0.0
        count = count + 1 if length > 0 else budget
    for j in range(0, width, LANES):  # a last plain step, for the columns too light to count
        store(unknowns, j, load(unknowns, j) + load(scaled, j))
    _centre(work, unknowns)
    return left, count


@routine
def size_of_equations(work: Work, system: AdjointMemory) -> float:
    """The L1 norm of the right-hand sides, or 1 if that is 0."""
    sizes = filled(work.u, 0.0)
    for i in range(0, work.n, LANES):
        sizes = sizes + load(work.target_a, i) * absolute(load(work.row_unknowns, i))
    for j in range(0, work.width, LANES):
        sizes = sizes + absolute(load(system.column_sums, j))
    return 1.0 if total(sizes) == 0 else as_float64(total(sizes))


@UNBALANCED.function
def sizes_of_unknowns(work: Work, system: AdjointMemory) -> tuple[float, float]:
    """The mean size of V under the plan's column sums, and the largest."""
    means = peaks = filled(work.u, 0.0)
    for j in range(0, work.width, LANES):
        sizes = if_less(0.0, load(work.b, j), absolute(load(system.unknowns, j)), 0.0)
        means, peaks = means + load(work.marginal, j) * sizes, maximum(sizes, peaks)
    return as_float64(total(means)), as_float64(largest(peaks))


@UNBALANCED.function
def _worst_share(work: Work, system: AdjointMemory, coupling: float) -> float:
    """The largest residual of a column over its mass, after the last plain step."""
    round_trip(work, system.scaled_residual, coupling, system.image)
    shares = filled(work.u, 0.0)
    for j in range(0, work.width, LANES):
        shares = maximum(absolute(load(system.image, j)) / load(work.marginal, j), shares)
    return as_float64(largest(shares))


@routine
def solve_equations(
    work: Work,
    system: AdjointMemory,
    reg: float,
    imbalance: float,
    size: float,
    budget: int,
    tol: float,
    column_tol: float,
) -> Solved:
    """Eliminate U, and solve for V to a residual of ``tol * size``.

    Args:
        imbalance: The sum of T less that of s under the row sums, in closed form.
        column_tol: The residual that each column may have, over ``size`` and its own mass.
    """
    if work.is_partial:
        pool_equations(work, work.row_unknowns, system.column_sums)
    softness_a, softness_b = softness_of(work)
    damping_a, damping_b = 1 / (1 + reg * softness_a), 1 / (1 + reg * softness_b)
    mean_s = filled(work.u, 0.0)
    for i in range(0, work.n, LANES):
        store(work.row_offsets, i, load(work.row_unknowns, i) * -damping_a)
        mean_s = mean_s + load(work.row_unknowns, i) * load(work.target_a, i)
    round_trip(work, system.ones, 0.0, system.residual)
    for j in range(0, work.width, LANES):
        right = load(system.residual, j) + load(system.column_sums, j)
        store(system.residual, j, right * (damping_b / size))
        store(system.allowed, j, load(work.marginal, j) * column_tol)

    norm, steps = conjugate_gradients(work, system, damping_a * damping_b, budget, tol * damping_b)
    multiply(system.unknowns, work.width, size)
    round_trip(work, system.unknowns, 0.0, system.image)
    for i in range(0, work.n, LANES):
        store(
            work.row_unknowns, i, (load(work.row_unknowns, i) - load(work.row_means, i)) * damping_a
        )
    if not work.is_soft:
        return Solved(norm, 0.0, steps, 0.0, 0.0, 0.0)
    worst_share = _worst_share(work, system, damping_a * damping_b) * size / damping_b
    rate_a = reg * softness_a * damping_a
    constant = (imbalance + rate_a * total(mean_s)) / (rate_a + reg * softness_b)
    return Solved(
        residual=norm / damping_b,
        worst_share=worst_share,
        steps=steps,
        constant_a=-damping_a * constant,
        constant_b=constant,
        constant=rate_a * constant,
    )
