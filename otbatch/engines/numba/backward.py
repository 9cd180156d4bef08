"""The adjoint system of ``linear``, and the gradient in the cost, one sample at a time.

These are ``derivatives.Rule.linear`` and ``regularized`` for a balanced problem, fused.
"""

import math
from typing import Any

from .blocks import AIR, CITYBLOCK, DENSE, EUCLIDEAN, SQEUCLIDEAN, distances, padded
from .jit import kernel, routine
from .sample import LOG2_E, Work, absorb, clear, make_work, scale_of, sweep, take_cost, take_weights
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
    work: Work, n: int, width: int, budget: int, tol: float
) -> tuple[float, int]:
    """Solve for ``work.v``, from the right-hand side in ``work.x``. Return the residual and steps.

    ``work.kernel`` is the plan with each row scaled to sum to 1.
    """
    residual, marginal = work.x, work.marginal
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
def _solve(
    work: Work, n: int, width: int, scale: float, budget: int, tol: float
) -> tuple[float, int]:
    """Find ``work.u`` and ``work.v``, leaving ``log K`` in the cost and row shares in the kernel."""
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
    outcome = _conjugate_gradients(work, n, width, budget, tol)
    for i in range(0, n, LANES):
        store(
            work.u, i, 0.0 - load(entropy, i) - row_dots(at(work.kernel, i * width), width, work.v)
        )
    return outcome


@routine
def _cost_gradient(work: Work, n: int, width: int, linear: bool, seed: float) -> None:
    """Overwrite the kernel with the gradient in the cost."""
    for i in range(n):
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
    width = padded(m)
    clear(work.pull_y, d * width)
    for i in range(n):
        row = at(work.kernel, i * width)
        if kind == EUCLIDEAN:
            if i % LANES == 0:
                distances(kind, at(work.points_x, i * d), work.points_y, width, d, work.cost, width)
            for j in range(0, width, LANES):
                apart = load(work.cost, i % LANES * width + j)
                store(row, j, if_less(0.0, apart, load(row, j) / apart, 0.0))
        for axis in range(d):
            own, others = work.points_x[i * d + axis], at(work.points_y, axis * width)
            pull, pulls = filled(row, 0.0), at(work.pull_y, axis * width)
            for j in range(0, width, LANES):
                gap = own - load(others, j)
                if kind == CITYBLOCK:
                    gap = if_less(0.0, gap, 1.0, if_less(gap, 0.0, -1.0, 0.0))
                force = load(row, j) * gap
                pull = pull + force
                store(pulls, j, load(pulls, j) + force)
            in_x[work.rows[i] * d + axis] += total(pull)
    for j in range(m):
        for axis in range(d):
            in_y[work.columns[j] * d + axis] -= work.pull_y[axis * width + j]


@kernel
def pull_back_samples(
    cursor: Any,
    floats: Any,
    wide: Any,
    indices: Any,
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
    g: Any,
    seeds: Any,
    u: Any,
    v: Any,
    residuals: Any,
    in_x: Any,
    in_x_index: Any,
    in_y: Any,
    in_y_index: Any,
) -> bool:
    """Differentiate the cursor's samples. Return True once there are no more.

    An empty ``in_x`` means that no gradient in the cost is wanted.
    """
    size_a, size_b, d, visited = a.shape[1], b.shape[1], y.shape[2], 0
    work = make_work(floats, wide, indices, limits, size_a, size_b, d)
    sample = end = 0
    while sample < end or visited < AIR:
        if sample == end:
            sample = fetch_add(pointer(cursor), cursor[2])
            end = sample + cursor[2]
        if sample >= cursor[1]:
            return True
        given_a, given_b = at(pointer(a), sample * size_a), at(pointer(b), sample * size_b)
        n, mass = take_weights(given_a, size_a, work.a, work.rows, work.limits)
        m = take_weights(given_b, size_b, work.b, work.columns, work.limits)[0]
        own_g, width, residual, count = at(pointer(g), sample * size_b), padded(m), 0.0, 0
        if n and m and own_g[work.columns[0]] < math.inf:  # else it failed, or is empty
            own_x = at(pointer(x), x_index[sample] * x.shape[1] * x.shape[2])
            own_y = at(pointer(y), y_index[sample] * size_b * d)
            scale = scale_of(work, reg[sample])
            valid = scale + take_cost(work, kind, own_x, own_y, d, size_b, n, m) < math.inf
            for j in range(m):
                work.scaling[j] = own_g[work.columns[j]] * scale + work.log_b[j]
            if valid and absorb(work, n, m, scale):
                sweep(work, n, width)
                if linear:
                    residual, count = _solve(work, n, width, scale, budget, tol)
            else:
                residual = math.nan
            if must_converge and residual > tol:
                residual = math.nan

            if linear and residual >= 0:
                offset = math.log(mass)
                for i in range(n):
                    u[sample, work.rows[i]] = work.u[i] + offset
                for j in range(m):
                    v[sample, work.columns[j]] = work.v[j]
            if in_x.size and residual >= 0:
                slope = 2.0 if kind == SQEUCLIDEAN else 1.0
                _cost_gradient(work, n, width, linear, seeds[sample] * mass * slope)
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
