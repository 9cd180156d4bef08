"""The adjoint system of one balanced sample. The v of ``Engine.solve_system`` is ``unknowns``."""

import math
from typing import Any

from . import grid
from .blocks import LOG2_E, clear, padded
from .intake import Bins, Inputs, take_geometry
from .jit import routine
from .sample import absorb, sweep, through_rows
from .scratch import System, Work
from .simd import LANES, Pointer, absolute, at, filled, fma, load, log2, maximum, store, total
from .tiles import add_rows, row_dots

_LEAST_LOG = -1e4  # below any kernel entry that is not zero, and finite


@routine
def load_plan(
    work: Work, lattice: Any, inputs: Inputs, sample: int, bins: Bins, g: Pointer, scale: float
) -> bool:
    """Rebuild the plan of ``g``. False if the sample must be declined."""
    costs = take_geometry(work, lattice, inputs, sample, bins, scale)
    for j in range(bins.m):
        work.scaling[j] = g[work.columns[j]] * scale + work.log_b[j]
    if not (costs.usable and scale < math.inf and absorb(work, lattice, bins.n, bins.m, scale)):
        return False
    sweep(work, lattice, bins.n, bins.m, 0, 1.0)
    return True


@routine
def make_shares(work: Work, system: System, n: int, width: int) -> None:
    """Turn a stored kernel into ``system.shares``."""
    for i in range(padded(n)):
        shares, inverse = at(system.shares, i * width), filled(work.v, 1.0) / work.sums[i]
        for j in range(0, width, LANES):
            store(shares, j, load(shares, j) * load(work.v, j) * inverse)


@routine
def pose_linear(work: Work, system: System, n: int, width: int, scale: float) -> None:
    """From a stored kernel, make the shares, the logs, and the right-hand side of ``linear``."""
    right, ones, factors = system.residual, system.column_factors, work.row_factors
    log_sums, inverse_sums = system.row_unknowns, work.u  # one is not known yet, one is done with
    for j in range(0, width, LANES):
        store(system.log_offsets, j, load(work.log_v, j) - load(work.log_b, j))
        store(ones, j, filled(ones, 1.0))
    clear(right, width)
    for i in range(0, n, LANES):
        store(log_sums, i, log2(load(work.sums, i)))
        store(inverse_sums, i, 1 / load(work.sums, i))
    for first in range(0, n, LANES):
        for i in range(first, first + LANES):
            costs, kernel = at(work.cost, i * width), at(work.kernel, i * width)
            logs, shares = at(system.logs, i * width), at(system.shares, i * width)
            phi, log_sum, inverse = work.phi[i], log_sums[i], inverse_sums[i]
            for j in range(0, width, LANES):
                exponent = fma(load(costs, j), -scale, load(work.psi, j) + phi)
                bits = exponent + load(system.log_offsets, j) - log_sum
                log = maximum(bits, _LEAST_LOG) * (1 / LOG2_E)
                share = load(kernel, j) * load(work.v, j) * inverse
                store(logs, j, log)
                store(shares, j, share)
                store(system.products, (i - first) * width + j, share * log)
        store(system.mean_logs, first, row_dots(system.products, width, ones))
        store(factors, first, 0.0 - load(work.a, first))
        add_rows(system.products, width, at(factors, first), right)
    for i in range(0, n, LANES):
        store(factors, i, load(system.mean_logs, i) * load(work.a, i))
        add_rows(at(system.shares, i * width), width, at(factors, i), right)


@routine
def _apply(work: Work, system: System, lattice: Any, n: int, m: int) -> float:
    """Set ``image`` to the system's matrix times ``direction``, and return their dot product."""
    direction, image, width = system.direction, system.image, padded(m)
    for j in range(0, width, LANES):
        store(image, j, load(direction, j) * load(work.marginal, j))
    if lattice is not None:
        grid.row_means(work, system, lattice, n, m, direction, work.row_factors)
        grid.subtract_column_sums(work, system, lattice, n, m, grid.PLAIN, image)
    else:
        through_rows(work, n, width, direction, False, work.row_factors, image)
    curvature = filled(image, 0.0)
    for j in range(0, width, LANES):
        curvature = curvature + load(direction, j) * load(image, j)
    return total(curvature)


@routine
def conjugate_gradients(
    work: Work, system: System, lattice: Any, n: int, m: int, budget: int, tol: float
) -> tuple[float, int]:
    """Solve for the right-hand side in ``residual``. Return the residual's norm and the steps."""
    unknowns, residual, scaled = system.unknowns, system.residual, system.scaled_residual
    direction, image, marginal, width = system.direction, system.image, work.marginal, padded(m)
    clear(unknowns, width)
    clear(direction, width)
    clear(image, width)
    length, last_energy, count = 0.0, math.inf, 0
    excess = filled(image, 0.0)
    for j in range(0, width, LANES):
        excess = excess + load(residual, j)
    while True:
        drift = total(excess)  # rounding, along the singular direction, up to the last step
        excess = norm = energy = filled(image, 0.0)
        for j in range(0, width, LANES):
            store(unknowns, j, load(unknowns, j) + load(direction, j) * length)
            entries = load(residual, j) - load(marginal, j) * drift - load(image, j) * length
            store(residual, j, entries)
            store(scaled, j, entries * (1 / load(marginal, j)))
            excess = excess + entries
            norm = norm + absolute(entries)
            energy = energy + entries * load(scaled, j)
        if not total(norm) > tol or count == budget:
            break
        momentum = total(energy) * (1 / last_energy)
        last_energy = 1.0 * total(energy)
        for j in range(0, width, LANES):
            store(direction, j, load(scaled, j) + load(direction, j) * momentum)
        curvature = _apply(work, system, lattice, n, m)
        length = last_energy / curvature if curvature > 0 else 0.0
        count = count + 1 if length > 0 else budget
    for j in range(0, width, LANES):  # a last plain step, for the columns too light to count
        store(unknowns, j, load(unknowns, j) + load(scaled, j))
    return 1.0 * total(norm), count


@routine
def solve_linear(
    work: Work, system: System, lattice: Any, n: int, m: int, scale: float, budget: int, tol: float
) -> tuple[float, int]:
    """Find both sides' unknowns for ``linear``. Return the residual's norm and the steps."""
    width, means = padded(m), work.row_factors
    if lattice is not None:
        grid.pose_linear(work, system, lattice, n, m)
    else:
        pose_linear(work, system, n, width, scale)
    outcome = conjugate_gradients(work, system, lattice, n, m, budget, tol)
    if lattice is not None:
        grid.row_means(work, system, lattice, n, m, system.unknowns, means)
    else:
        for i in range(0, n, LANES):
            store(means, i, row_dots(at(system.shares, i * width), width, system.unknowns))
    for i in range(0, n, LANES):
        store(system.row_unknowns, i, 0.0 - load(system.mean_logs, i) - load(means, i))
    return outcome
