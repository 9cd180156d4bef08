"""The adjoint system of ``linear``, and the gradient in the cost, one sample at a time.

These are ``derivatives.Rule.linear`` and ``regularized`` for a balanced problem, fused.
"""

import math
from typing import Any

from . import grid
from .blocks import AIR, DENSE, LOG2_E, SQEUCLIDEAN, clear, padded
from .gradients import add_forces, add_moments, add_to_matrix, is_compact
from .intake import entry, row, take_geometry, take_weights
from .jit import kernel, routine
from .sample import Work, absorb, make_work, scale_of, sweep, through_rows
from .simd import (
    LANES,
    absolute,
    at,
    fetch_add,
    filled,
    fma,
    load,
    log2,
    maximum,
    pointer,
    store,
    total,
    zero,
)
from .tiles import add_rows, row_dots

_LEAST_LOG = -1e4  # below any kernel entry that is not zero, and finite


@routine
def _conjugate_gradients(
    work: Work, lattice: Any, n: int, m: int, budget: int, tol: float
) -> tuple[float, int]:
    """Solve for ``v`` with the right-hand side in ``x``. Return the residual and the steps."""
    residual, marginal, width = work.x, work.marginal, padded(m)
    direction, image, scaled = work.spare, at(work.spare, width), work.ratio
    clear(work.v, width)
    clear(direction, 2 * width)
    length, energy, count, excess = 0.0, math.inf, 0, filled(image, 0.0)
    for j in range(0, width, LANES):
        excess = excess + load(residual, j)
    while True:
        drift = total(excess)  # rounding, along the singular direction, up to the last step
        excess = norm = energies = filled(image, 0.0)
        for j in range(0, width, LANES):
            store(work.v, j, load(work.v, j) + load(direction, j) * length)
            entries = load(residual, j) - load(marginal, j) * drift - load(image, j) * length
            store(residual, j, entries)
            store(scaled, j, entries * (1 / load(marginal, j)))
            excess, norm = excess + entries, norm + absolute(entries)
            energies = energies + entries * load(scaled, j)
        if not total(norm) > tol or count == budget:
            break
        momentum, energy = total(energies) * (1 / energy), 1.0 * total(energies)
        for j in range(0, width, LANES):
            store(direction, j, load(scaled, j) + load(direction, j) * momentum)
            store(image, j, load(direction, j) * load(marginal, j))
        if lattice is not None:
            grid.row_means(work, lattice, n, m, direction)
            grid.subtract_column_sums(work, lattice, n, m, grid.PLAIN, image)
        else:
            through_rows(work, n, width, direction, False, image)
        curvature = filled(image, 0.0)
        for j in range(0, width, LANES):
            curvature = curvature + load(direction, j) * load(image, j)
        length = energy / total(curvature) if total(curvature) > 0 else 0.0
        count = count + 1 if length > 0 else budget
    for j in range(0, width, LANES):  # a last plain step, for the columns too light to count
        store(work.v, j, load(work.v, j) + load(scaled, j))
    return 1.0 * total(norm), count


@routine
def _entropies(work: Work, n: int, width: int, scale: float) -> None:
    """Put each row's mean of ``log K`` in ``phi``, and the system's right-hand side in ``x``.

    The cost becomes ``log K``, and the kernel becomes the plan with rows that sum to 1.
    """
    entropy, right, offsets = work.phi, work.x, work.log_b
    ones, products = work.ratio, work.spare
    for j in range(0, width, LANES):
        store(offsets, j, load(work.x, j) - load(work.log_b, j))
        store(ones, j, filled(ones, 1.0))
    clear(right, width)
    for i in range(0, n, LANES):
        store(work.u, i, log2(load(work.sums, i)))
        store(work.sums, i, 1 / load(work.sums, i))
    for first in range(0, n, LANES):
        for i in range(first, first + LANES):
            costs, shares = at(work.cost, i * width), at(work.kernel, i * width)
            phi, log_sum, inverse = work.phi[i], work.u[i], work.sums[i]
            for j in range(0, width, LANES):
                exponent = fma(load(costs, j), -scale, load(work.psi, j) + phi)
                log = maximum(exponent + load(offsets, j) - log_sum, _LEAST_LOG) * (1 / LOG2_E)
                share = load(shares, j) * load(work.v, j) * inverse
                store(costs, j, log)
                store(shares, j, share)
                store(products, (i - first) * width + j, share * log)
        store(entropy, first, row_dots(products, width, ones))
        store(work.u, first, 0.0 - load(work.a, first))
        add_rows(products, width, at(work.u, first), right)
    for i in range(0, n, LANES):
        store(work.u, i, load(entropy, i) * load(work.a, i))
        add_rows(at(work.kernel, i * width), width, at(work.u, i), right)


@routine
def _solve(
    work: Work, lattice: Any, n: int, m: int, scale: float, budget: int, tol: float
) -> tuple[float, int]:
    """Find ``work.u`` and ``work.v``."""
    width = padded(m)
    if lattice is not None:
        grid.entropies(work, lattice, n, m)
    else:
        _entropies(work, n, width, scale)
    outcome = _conjugate_gradients(work, lattice, n, m, budget, tol)
    if lattice is not None:
        grid.row_means(work, lattice, n, m, work.v)
    else:
        for i in range(0, n, LANES):
            store(work.u, i, row_dots(at(work.kernel, i * width), width, work.v))
    for i in range(0, n, LANES):
        store(work.u, i, 0.0 - load(work.phi, i) - load(work.u, i))
    return outcome


@routine
def _cost_gradient(work: Work, n: int, width: int, linear: bool, seed: float) -> None:
    """Overwrite the kernel with the gradient in the cost."""
    for i in range(padded(n)):
        logs, entries, u = at(work.cost, i * width), at(work.kernel, i * width), work.u[i]
        weight, shift = filled(logs, seed * (work.a[i] if linear else u)), filled(logs, u) + 1
        for j in range(0, width, LANES):
            factor = load(work.v, j) + load(logs, j) + shift if linear else load(work.v, j)
            store(entries, j, load(entries, j) * weight * factor)


@kernel
def pull_back_samples(
    cursor: Any,
    floats: Any,
    wide: Any,
    indices: Any,
    lattice: Any,
    limits: Any,
    kind: int,
    x: Any,
    x_index: Any,
    y: Any,
    y_index: Any,
    a: Any,
    b: Any,
    reg: Any,
    budget: int,
    tol: float,
    must_converge: bool,
    linear: bool,
    f: Any,
    g: Any,
    seeds: Any,
    in_a: Any,
    in_b: Any,
    residuals: Any,
    in_x: Any,
    in_x_index: Any,
    clear_x: bool,
    in_y: Any,
    in_y_index: Any,
    clear_y: bool,
) -> bool:
    """Differentiate the cursor's samples. Return True once there are no more.

    An empty ``in_a``, ``in_x`` or ``in_y`` is not wanted; ``in_b`` goes with ``in_a``. With
    ``clear_x`` or ``clear_y``, each sample has an uninitialised entry of its own.
    """
    size_a, size_b, d, visited = a.shape[1], b.shape[1], y.shape[2], 0
    n, m, mass, mass_b, in_cost = -1, -1, 0.0, 0.0, in_x.size + in_y.size > 0
    work = make_work(floats, wide, indices, limits, size_a, size_b, d, kind)
    sample = end = 0
    while sample < end or visited < AIR:
        if sample == end:
            sample = fetch_add(pointer(cursor), cursor[2])
            end = sample + cursor[2]
        if sample >= cursor[1]:
            return True
        given_b, own_f, own_g = row(b, sample), row(f, sample), row(g, sample)
        own_x, own_y = entry(x, x_index, sample), entry(y, y_index, sample)
        if n < 0 or len(a) > 1:  # shared weights are taken once
            n, mass = take_weights(row(a, sample), size_a, work.a, work.rows, work.limits)
        if m < 0 or len(b) > 1:
            m, mass_b = take_weights(given_b, size_b, work.b, work.columns, work.limits)
        solved = n > 0 and m > 0 and own_g[work.columns[0]] < math.inf  # not failed, nor empty
        eps, seed = reg[min(sample, reg.size - 1)], seeds[min(sample, seeds.size - 1)]
        residual, count = 0.0, 0
        if solved and (linear or in_cost):
            scale, residual = scale_of(work, eps), math.nan
            _, spread = take_geometry(work, lattice, kind, own_x, own_y, size_b, d, n, m, scale)
            for j in range(m):
                work.scaling[j] = own_g[work.columns[j]] * scale + work.log_b[j]
            if scale + spread < math.inf and absorb(work, lattice, n, m, scale):
                sweep(work, lattice, n, m, 0, 1.0)
                residual, count = (
                    _solve(work, lattice, n, m, scale, budget, tol) if linear else (0.0, 0)
                )
            residual = math.nan if must_converge and residual > tol else residual
            solved = residual >= 0

        if solved and in_a.size:
            mean, offset = 0.0, math.log(mass) if linear else mass - 1
            for j in range(m):
                work.scaling[j] = own_g[work.columns[j]] + eps * (work.v[j] if linear else offset)
                mean += work.scaling[j] * given_b[work.columns[j]]
            mean, ratio = mean / mass_b, seed * mass / mass_b  # through the rescaling of b
            own_a, own_b = row(in_a, sample), row(in_b, sample)
            for i in range(n):
                slope = own_f[work.rows[i]] + eps * (offset + work.u[i] if linear else offset)
                own_a[work.rows[i]] = seed * (slope + mean)
            for j in range(m):
                own_b[work.columns[j]] = ratio * (work.scaling[j] - mean)
        sum_x, sum_y = entry(in_x, in_x_index, sample), entry(in_y, in_y_index, sample)
        zero(sum_x, clear_x * in_x.shape[1] * in_x.shape[2])
        zero(sum_y, clear_y * in_y.shape[1] * in_y.shape[2])
        if lattice is None and solved and in_cost:
            slope = 2.0 if kind == SQEUCLIDEAN else 1.0
            _cost_gradient(work, n, padded(m), linear, seed * mass * slope)
            wanted = in_x.size > 0, in_y.size > 0
            origin = at(own_y, work.columns[0] * d)
            if kind == DENSE:
                add_to_matrix(work, n, m, sum_x, size_b)
            elif kind == SQEUCLIDEAN and is_compact(work, m, d, origin, eps):
                add_moments(work, n, m, d, origin, sum_x, sum_y, wanted)
            else:
                add_forces(work, kind, n, m, d, sum_x, sum_y, wanted)
        residuals[sample] = residual
        visited += (count + 4 + d) * (n + LANES) * (m + 4 * LANES)
        sample += 1
    return False
