"""The adjoint system of ``linear``, and the gradient in the cost, one sample at a time.

These are ``derivatives.Rule.linear`` and ``regularized`` for a balanced problem, fused.
"""

import math
from typing import Any

from . import grid
from .blocks import AIR, CITYBLOCK, DENSE, EUCLIDEAN, LOG2_E, SQEUCLIDEAN, clear, distances, padded
from .jit import kernel, routine
from .sample import Work, absorb, make_work, scale_of, sweep, take_geometry, take_weights
from .simd import (
    LANES,
    Pointer,
    absolute,
    add_rows,
    at,
    fetch_add,
    filled,
    fma,
    if_less,
    load,
    log2,
    maximum,
    pointer,
    row_dots,
    store,
    total,
)

_LEAST_LOG = -1e4  # below any kernel entry that is not zero, and finite


@routine
def _conjugate_gradients(
    work: Work, lattice: Any, n: int, m: int, budget: int, tol: float
) -> tuple[float, int]:
    """Solve for ``v`` with the right-hand side in ``x``. Return the residual and the steps."""
    residual, marginal, width = work.x, work.marginal, padded(m)
    direction, image = work.spare, at(work.spare, width)
    clear(work.v, width)
    clear(direction, 2 * width)
    length, energy, count = 0.0, math.inf, 0
    while True:
        excess = norm = energies = filled(image, 0.0)
        for j in range(0, width, LANES):
            store(work.v, j, load(work.v, j) + load(direction, j) * length)
            store(residual, j, load(residual, j) - load(image, j) * length)
            excess = excess + load(residual, j)
        drift = total(excess)  # rounding, along the singular direction
        for j in range(0, width, LANES):
            entries = load(residual, j) - load(marginal, j) * drift
            store(residual, j, entries)
            store(image, j, entries / load(marginal, j))
            norm, energies = norm + absolute(entries), energies + entries * load(image, j)
        if not total(norm) > tol or count == budget:
            break
        momentum, energy = total(energies) / energy, 1.0 * total(energies)
        for j in range(0, width, LANES):
            store(direction, j, load(image, j) + load(direction, j) * momentum)
            store(image, j, load(direction, j) * load(marginal, j))
        if lattice is not None:
            grid.row_means(work, lattice, n, m, direction)
            grid.subtract_column_sums(work, lattice, n, m, grid.PLAIN, image)
        else:
            for i in range(0, n, LANES):
                block = at(work.kernel, i * width)
                store(work.u, i, (0.0 - load(work.a, i)) * row_dots(block, width, direction))
                add_rows(block, width, at(work.u, i), image)
        curvature = filled(image, 0.0)
        for j in range(0, width, LANES):
            curvature = curvature + load(direction, j) * load(image, j)
        length = energy / total(curvature) if total(curvature) > 0 else 0.0
        count = count + 1 if length > 0 else budget
    for j in range(0, width, LANES):  # a last plain step, for the columns too light to count
        store(work.v, j, load(work.v, j) + load(residual, j) / load(marginal, j))
    return 1.0 * total(norm), count


@routine
def _entropies(work: Work, n: int, width: int, scale: float) -> None:
    """Put each row's mean of ``log K`` in ``phi``, and the system's right-hand side in ``x``.

    The cost becomes ``log K``, and the kernel becomes the plan with rows that sum to 1.
    """
    entropy, right, offsets = work.phi, work.x, work.log_b
    for j in range(0, width, LANES):
        store(offsets, j, load(work.x, j) - load(work.log_b, j))
    clear(right, width)
    for first in range(0, n, LANES):
        store(work.u, first, log2(load(work.sums, first)))
        for i in range(first, first + LANES):
            mean, row, inverse = filled(right, 0.0), i * width, 1 / filled(right, work.sums[i])
            phi, log_sum, a = work.phi[i], work.u[i], work.a[i]
            for j in range(0, width, LANES):
                exponent = fma(load(work.cost, row + j), -scale, load(work.psi, j) + phi)
                log = maximum(exponent + load(offsets, j) - log_sum, _LEAST_LOG) * (1 / LOG2_E)
                share = load(work.kernel, row + j) * load(work.v, j) * inverse
                store(work.cost, row + j, log)
                store(work.kernel, row + j, share)
                store(right, j, load(right, j) - share * log * a)
                mean = mean + share * log
            entropy[i] = total(mean)
        store(work.u, first, load(entropy, first) * load(work.a, first))
        add_rows(at(work.kernel, first * width), width, at(work.u, first), right)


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
        row, u = i * width, work.u[i]
        weight = filled(work.v, seed * (work.a[i] if linear else u))
        for j in range(0, width, LANES):
            factor = load(work.v, j)
            if linear:
                factor = factor + load(work.cost, row + j) + (u + 1)
            store(work.kernel, row + j, load(work.kernel, row + j) * weight * factor)


@routine
def _add_to_matrix(work: Work, n: int, m: int, target: Pointer, stride: int) -> None:
    whole = m & -LANES if m == stride else 0
    for i in range(n):
        source, row = at(work.kernel, i * padded(m)), at(target, work.rows[i] * stride)
        for j in range(0, whole, LANES):
            store(row, j, load(row, j) + load(source, j))
        for j in range(whole, m):
            row[work.columns[j]] += source[j]


@routine
def _add_to_points(
    work: Work, kind: int, n: int, m: int, d: int, in_x: Pointer, in_y: Pointer
) -> None:
    """Each pair pulls its two points together, by the kernel's entry times the metric's slope."""
    width, pulls, ones, columns = padded(m), work.u, work.x, work.marginal
    clear(work.pull_y, d * width)
    clear(columns, width)
    for j in range(0, width, LANES):
        store(ones, j, filled(ones, 1.0))
    if kind == SQEUCLIDEAN:  # matrix products, about an origin in the cloud
        for axis in range(d):
            origin = work.points_y[axis * width]
            for j in range(axis * width, (axis + 1) * width, LANES):
                store(work.points_y, j, load(work.points_y, j) - origin)
            for i in range(padded(n)):
                work.points_x[i * d + axis] -= origin
    for first in range(0, n, LANES):
        block, points = at(work.kernel, first * width), at(work.points_x, first * d)
        weights = row_dots(block, width, ones)
        if kind == SQEUCLIDEAN:
            add_rows(block, width, ones, columns)
        elif kind == EUCLIDEAN:
            distances(kind, points, work.points_y, width, d, work.cost, width)
            for j in range(0, LANES * width, LANES):
                apart = load(work.cost, j)
                store(block, j, if_less(0.0, apart, load(block, j) / apart, 0.0))
        for axis in range(d):
            others, received = at(work.points_y, axis * width), at(work.pull_y, axis * width)
            for i in range(LANES):
                pulls[i] = points[i * d + axis]
            if kind == SQEUCLIDEAN:
                add_rows(block, width, pulls, received)
                store(pulls, 0, load(pulls, 0) * weights - row_dots(block, width, others))
            for i in range(0 if kind == SQEUCLIDEAN else LANES):
                own, pull = pulls[i], filled(pulls, 0.0)
                for j in range(0, width, LANES):
                    gap = own - load(others, j)
                    if kind == CITYBLOCK:
                        gap = if_less(0.0, gap, 1.0, if_less(gap, 0.0, -1.0, 0.0))
                    force = load(block, i * width + j) * gap
                    pull = pull + force
                    store(received, j, load(received, j) + force)
                pulls[i] = total(pull)
            for i in range(first, min(first + LANES, n)):
                in_x[work.rows[i] * d + axis] += pulls[i - first]
    for j in range(m):
        for axis in range(d):
            place = axis * width + j
            in_y[work.columns[j] * d + axis] += (
                columns[j] * work.points_y[place] - work.pull_y[place]
            )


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
    in_y: Any,
    in_y_index: Any,
) -> bool:
    """Differentiate the cursor's samples. Return True once there are no more.

    An empty ``in_a`` or ``in_x`` means that the weights' or the cost's gradient is not wanted.
    """
    size_a, size_b, d, visited = a.shape[1], b.shape[1], y.shape[2], 0
    work = make_work(floats, wide, indices, limits, size_a, size_b, d, kind)
    sample = end = 0
    while sample < end or visited < AIR:
        if sample == end:
            sample = fetch_add(pointer(cursor), cursor[2])
            end = sample + cursor[2]
        if sample >= cursor[1]:
            return True
        given_a, given_b = at(pointer(a), sample * size_a), at(pointer(b), sample * size_b)
        n, mass = take_weights(given_a, size_a, work.a, work.rows, work.limits)
        m, mass_b = take_weights(given_b, size_b, work.b, work.columns, work.limits)
        own_f, own_g = at(pointer(f), sample * size_a), at(pointer(g), sample * size_b)
        solved = n > 0 and m > 0 and own_g[work.columns[0]] < math.inf  # not failed, nor empty
        eps, seed, residual, count = reg[sample], seeds[sample], 0.0, 0
        if solved and (linear or in_x.size):
            scale, residual = scale_of(work, eps), math.nan
            spread = take_geometry(
                work, lattice, kind, x, x_index[sample], y, y_index[sample], n, m, scale
            )
            for j in range(m):
                work.scaling[j] = own_g[work.columns[j]] * scale + work.log_b[j]
            if scale + spread < math.inf and absorb(work, lattice, n, m, scale):
                sweep(work, lattice, n, m)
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
            own_a, own_b = at(pointer(in_a), sample * size_a), at(pointer(in_b), sample * size_b)
            for i in range(n):
                slope = own_f[work.rows[i]] + eps * (offset + work.u[i] if linear else offset)
                own_a[work.rows[i]] = seed * (slope + mean)
            for j in range(m):
                own_b[work.columns[j]] = ratio * (work.scaling[j] - mean)
        if lattice is None and solved and in_x.size:
            slope = 2.0 if kind == SQEUCLIDEAN else 1.0
            _cost_gradient(work, n, padded(m), linear, seed * mass * slope)
            own_x = at(pointer(in_x), in_x_index[sample] * x.shape[1] * x.shape[2])
            if kind == DENSE:
                _add_to_matrix(work, n, m, own_x, size_b)
            else:
                own_y = at(pointer(in_y), in_y_index[sample] * size_b * d)
                _add_to_points(work, kind, n, m, d, own_x, own_y)
        residuals[sample] = residual
        visited += (count + 4 + d) * (n + LANES) * (m + 4 * LANES)
        sample += 1
    return False
