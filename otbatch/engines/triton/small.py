"""One program solves, or differentiates, one small dense problem on chip.

The notation is that of ``engines.numba.sample``, with masks in place of dropped bins.
"""

import triton
import triton.language as tl

from . import constants as c
from .annealing import scale_for, spreads, stage_tolerance, warm_window


@triton.jit
def _weights(pointer: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """As given, in float64; of unit mass; and the mass, which is NaN if it is invalid."""
    given = tl.load(pointer + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < size, 0.0).to(tl.float64)
    mass = tl.sum(tl.where(given >= 0, given, float("nan")))
    unit = tl.maximum((given / mass).to(tl.float32), c.LIGHTEST)
    return given, tl.where(given > 0, unit, 0.0), mass


@triton.jit
def _cost(pointer: tl.tensor, m: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """+inf wherever a bin has no mass."""
    offsets = tl.arange(0, a.shape[0])[:, None] * m + tl.arange(0, b.shape[0])[None, :]
    return tl.load(pointer + offsets, (a > 0)[:, None] & (b > 0)[None, :], c.INF)


@triton.jit
def _absorb(
    cost: tl.tensor, scale: tl.tensor, scaling: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tuple:
    """The kernel's exponent, ``phi``, ``psi``, ``x``, and whether the integers are exact."""
    scaling = tl.where(b > 0, scaling - tl.max(tl.where(b > 0, scaling, -c.INF)), 0.0)
    psi = tl.floor(scaling + 0.5).to(tl.float32)
    phi = tl.where(a > 0, tl.floor(-tl.max(psi[None, :] - scale * cost, 1)), 0.0)
    exponent = tl.fma(cost, tl.full(cost.shape, -scale, tl.float32), phi[:, None] + psi[None, :])
    exact = (
        tl.sum(tl.where(tl.abs(phi) < c.EXACT, 0, 1)) + tl.sum(tl.where(-psi < c.EXACT, 0, 1)) == 0
    )
    return exponent, phi, psi, (scaling - psi).to(tl.float32), exact


@triton.jit
def _sweep(kernel: tl.tensor, x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tuple:
    """``K v``, and the plan's column sums."""
    v = tl.exp2(x)
    sums = tl.where(a > 0, tl.sum(kernel * v[None, :], 1), 1.0)
    return sums, tl.maximum(tl.sum(kernel * (a / sums)[:, None], 0) * v, c.TINY)


@triton.jit
def _duality_gap(
    phi: tl.tensor,
    scaling: tl.tensor,
    sums: tl.tensor,
    marginal: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
) -> tuple:
    """The plan's objective less the dual one, and their size. ``scaling`` is g in bits."""
    mean = tl.sum(b * scaling)
    gap = tl.sum(tl.where(b > 0, (marginal - b) * (scaling - mean), 0.0))
    return gap, tl.abs(tl.sum(a * (phi - tl.log2(sums))) + mean) + c.LOG2_E


@triton.jit
def _mixture(
    gram: tl.tensor, overlaps: tl.tensor, energy: tl.tensor, slot: tl.tensor, kept: tl.tensor
) -> tl.tensor:
    """Anderson's weights for the first ``kept`` slots, by Gauss-Jordan elimination."""
    slots = tl.arange(0, c.SLOTS)
    used, diagonal = slots < kept, slots[:, None] == slots[None, :]
    system = tl.where(diagonal, gram * (1 + c.RIDGE) + energy * c.PLATEAU_RIDGE, gram)
    system = tl.where(used[:, None] & used[None, :], system, diagonal.to(tl.float32))
    mixture = tl.where(used, overlaps - tl.where(slots == slot, energy * c.PLATEAU_BIAS, 0.0), 0.0)
    for k in tl.static_range(c.HISTORY):
        column = tl.sum(tl.where(slots[None, :] == k, system, 0.0), 1)
        row = tl.sum(tl.where(slots[:, None] == k, system, 0.0), 0)
        pivot = 1 / tl.sum(tl.where(slots == k, column, 0.0))
        factors = tl.where(slots == k, 1 - pivot, column * pivot)
        system -= factors[:, None] * row[None, :]
        mixture -= factors * tl.sum(tl.where(slots == k, mixture, 0.0))
    return tl.where(tl.sum(tl.abs(mixture)) < c.EXACT, mixture, 0.0)  # NaN fails this too


@triton.jit
def solve_samples(
    costs: tl.tensor,
    cost_index: tl.tensor,
    weights_a: tl.tensor,
    weights_b: tl.tensor,
    regs: tl.tensor,
    init: tl.tensor,
    out_f: tl.tensor,
    out_g: tl.tensor,
    out_linear: tl.tensor,
    out_regularized: tl.tensor,
    out_error: tl.tensor,
    out_n_iter: tl.tensor,
    out_status: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    budget: tl.int32,
    patience: tl.int32,
    trial_patience: tl.int32,
    tol: tl.float32,
    trial_tol: tl.float32,
    loss_tol: tl.float32,
    mass_rtol: tl.float32,
    WARM: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    sample, rows, columns = tl.program_id(0).to(tl.int64), tl.arange(0, N), tl.arange(0, M)
    own_cost, reg = costs + tl.load(cost_index + sample) * n * m, tl.load(regs + sample)
    given_a, a, mass = _weights(weights_a + sample * n, n, N)
    given_b, b, mass_b = _weights(weights_b + sample * m, m, M)
    log_b, final = tl.log2(tl.maximum(b, c.TINY)), (1 / reg * c.LOG2_E).to(tl.float32)

    cost = _cost(own_cost, m, a, b)
    stranded = tl.sum(((a > 0) & (tl.min(cost, 1) == c.INF)).to(tl.int32))
    stranded += tl.sum(((b > 0) & (tl.min(cost, 0) == c.INF)).to(tl.int32))
    valid = (tl.sum(tl.where(cost > -c.INF, 0, 1)) == 0) & (reg > 0) & (reg + mass + mass_b < c.INF)
    status = tl.where(tl.abs(mass - mass_b) > mass_rtol * mass, c.MASS_MISMATCH, 0)
    status |= tl.where(stranded > 0, c.INFEASIBLE, 0)
    status = tl.where(valid, tl.where((mass == 0) | (mass_b == 0), c.EMPTY, status), c.INVALID)
    solvable = (status | c.MASS_MISMATCH) == c.MASS_MISMATCH

    near, whole = spreads(cost, a, b, reg)
    first, for_all_costs = scale_for(near, final, budget), scale_for(whole, final, budget)
    if SYMMETRIC:
        first, for_all_costs = final, final
    scaling, warm, extent = log_b.to(tl.float64), tl.full((), 0, tl.int1), final * 0
    if WARM:  # an unknown entry starts lowest
        start = tl.load(init + sample * m + columns, b > 0, c.INF)
        known = tl.abs(start) < c.INF
        lowest = tl.min(tl.where(known, start, c.INF))
        start = tl.where(known, start - lowest, 0.0)
        warm = (lowest < c.INF) & (tl.max(start) <= (whole + reg) * c.WARM_RANGE)
        extent = (tl.max(start) * final).to(tl.float32)
        scaling += tl.where(warm, start * final, 0.0)
    scale, stage_tol = tl.where(warm, final, first), stage_tolerance(first, final)
    on_trial, window_start = warm | (first > for_all_costs), tl.full((), 0, tl.int32)
    reheated = tl.full((), 0, tl.int1)
    window = tl.where(warm, warm_window(near * final / c.LOG2_E), c.FAR_WINDOW)
    least_error, last_window_error = tl.full((), c.INF, tl.float32), tl.full((), c.INF, tl.float32)
    target, gap, converged = final * 0 + tol, final * 0, tl.full((), 0, tl.int1)

    count, stage_start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    error, radius = tl.full((), 0, tl.float32), tl.full((), c.FIRST_RADIUS * c.LOG2_E, tl.float32)
    phi, sums = tl.zeros((N,), tl.float32), tl.zeros((N,), tl.float32)
    psi, x = tl.zeros((M,), tl.float32), tl.zeros((M,), tl.float32)
    running, exact, closing = solvable, solvable, tl.full((), 0, tl.int1)
    slots = tl.arange(0, c.SLOTS)
    while running:  # one turn per kernel; the cost is read again so that it holds no registers
        exponent, phi, psi, x, exact = _absorb(_cost(own_cost, m, a, b), scale, scaling, a, b)
        kernel = tl.exp2(exponent)
        moves, changes = tl.zeros((c.SLOTS, M), tl.float32), tl.zeros((c.SLOTS, M), tl.float32)
        gram, plain, residual = tl.zeros((c.SLOTS, c.SLOTS), tl.float32), x, x * 0
        steps, floor = tl.full((), -1, tl.int32), tl.full((), -c.INF, tl.float32)
        taken, following, restarts = scale * 0, scale, tl.full((), 0, tl.int1)
        running = exact
        sweeping = running
        while sweeping:
            sums, marginal = _sweep(kernel, x, a, b)
            error, value = tl.sum(tl.abs(marginal - b)), tl.sum(b * x) - tl.sum(a * tl.log2(sums))
            count += 1
            accepted, close = value >= floor, (scale == final) & (error <= target) & (tol > 0)
            if (count == budget) | (close & closing):
                gap, loss_size = _duality_gap(phi, psi + x - log_b, sums, marginal, a, b)
                loss_error = tl.abs(gap) / loss_size
                converged = (error <= tol) & (loss_error <= loss_tol)
                # Aim at the error that the loss needs. One that is all rounding is left to torch.
                target = error * loss_tol / loss_error * 0.5
                running = ~converged & (count < budget) & (target > c.ROUNDING)
                close = tl.full((), 0, tl.int1)
            closing = close & accepted

            step = tl.log2(b / marginal)
            if SYMMETRIC:  # half of f - g, less a constant
                origin = tl.max(tl.where(b > 0, phi - psi, -c.INF))
                half = tl.where(b > 0, (phi - psi - origin + (log_b - x - tl.log2(sums))) / 2, 0.0)
                step = tl.where(closing, step, half - tl.sum(b * half))
            step = tl.where(b > 0, step, 0.0)
            slot, weighted = tl.maximum(steps, 0) % c.HISTORY, step * tl.sqrt(b)
            is_slot, change = slots == slot, weighted - residual
            moves = tl.where(is_slot[:, None], (plain - x - step)[None, :], moves)
            changes = tl.where(is_slot[:, None], change[None, :], changes)
            overlaps = tl.sum(changes * change[None, :], 1)
            gram = tl.where(is_slot[:, None], overlaps[None, :], gram)
            gram = tl.where(is_slot[None, :], overlaps[:, None], gram)
            plain = tl.where(accepted, x + step, plain)
            residual = tl.where(accepted, weighted, residual)
            steps = tl.where(accepted, steps + 1, 0)
            grown = tl.minimum(tl.maximum(radius, taken * c.GROWTH), c.LONGEST_STEP)
            radius = tl.where(accepted, grown, taken / c.SHRINKAGE + c.LEAST_RADIUS)

            last = count == budget - 1
            settled = (accepted & (error < stage_tol)) | (count - stage_start >= patience)
            restarts = tl.full((), 0, tl.int1)
            if on_trial:
                least_error = tl.where(error < least_error, error, least_error)
                judges_init, ended = warm & (count == 1), count - window_start >= window
                required = last_window_error * tl.where(warm, c.WARM_PROGRESS, c.FAR_PROGRESS)
                has_time = budget - count >= count * tl.where(warm, c.WARM_RESERVE, c.FAR_RESERVE)
                is_level = error <= least_error * c.PLATEAU_BAND
                passed = error <= trial_tol
                restarts = ended & (least_error > required) & is_level & has_time & ~passed
                if judges_init & ~last:
                    loss = _duality_gap(phi, psi + x - log_b, sums, marginal, a, b)[1]
                    explained = (near * final + c.LOG2_E) * c.WARM_RANGE + loss * c.WARM_RANGE_PAID
                    restarts = ~((error < c.COLD_ERROR) & (extent <= explained))
                deep = scale * c.DEEP_TRIAL < final
                settled = tl.where(deep, passed | (count - stage_start >= trial_patience), settled)
                moves_on = restarts | (settled & (scale != final))
                last_window_error = tl.where(judges_init | ended, least_error, last_window_error)
                window_start = tl.where(ended | moves_on, count, window_start)

                reheats = restarts & ~warm
                hotter = first / tl.where(reheated, c.REHEATING, c.FLATTENING)
                hotter = tl.where(
                    hotter < for_all_costs * c.OVERHEATING, for_all_costs / c.OVERHEATING, hotter
                )
                first, reheated = tl.where(reheats, hotter, first), reheated | reheats
                stage_tol = tl.where(reheats, trial_tol, stage_tol)
                on_trial = tl.where(restarts, first > for_all_costs, ~passed & ~(deep & settled))
                warm, window = warm & ~restarts, tl.where(restarts, c.FAR_WINDOW, window)
                least_error = tl.where(moves_on, c.INF, least_error)
                last_window_error = tl.where(moves_on, c.INF, last_window_error)
            cooler = tl.where(scale * c.COOLING * c.LAST_STAGE < final, scale * c.COOLING, final)
            following = tl.where(restarts, first, tl.where(settled, cooler, scale))
            following = tl.where(last, final, following)
            new_stage = restarts | (following != scale)
            stage_start = tl.where(new_stage, count, stage_start)
            sweeping = running & ~new_stage & (tl.max(tl.abs(plain)) <= c.DRIFT)

            kept = tl.where(closing | last, 0, tl.minimum(steps, c.HISTORY))
            overlaps, energy = tl.sum(changes * residual[None, :], 1), tl.sum(residual * residual)
            jump = tl.sum(_mixture(gram, overlaps, energy, slot, kept)[:, None] * moves, 0)
            size = tl.max(tl.abs(jump))
            taken, floor = tl.minimum(size, radius), tl.where(kept > 0, value - c.SLACK, -c.INF)
            x = tl.where(running, plain + jump * (radius / tl.maximum(size, radius)), x)
        # No extrapolation follows a reheating here: float32 declines all but a few such stages.
        potential = tl.where(restarts, 0.0, psi.to(tl.float64) - log_b + plain)
        scaling, scale = potential * (following / scale).to(tl.float64) + log_b, following

    cost = _cost(own_cost, m, a, b)
    exponent = tl.fma(cost, tl.full((N, M), -final, tl.float32), phi[:, None] + psi[None, :])
    plan = tl.exp2(exponent) * tl.exp2(x)[None, :] * (a / sums)[:, None]
    linear = mass * tl.sum(tl.sum(tl.where(cost < c.INF, plan * cost, 0.0), 1).to(tl.float64))
    f = (phi.to(tl.float64) - tl.log2(sums)) / final - reg * tl.log(mass)
    g = (psi.to(tl.float64) + x - log_b) / final
    regularized = tl.sum(f * given_a) + mass * (tl.sum(g * given_b) / mass_b + reg * (mass - 1))
    regularized += tl.where(converged, 0.0, mass * gap / final)  # the dual is then no plan's

    # A sample whose exponents float32 cannot hold is declined.
    absent = tl.where(exact | (status == c.EMPTY), c.INF, float("nan"))
    otherwise = tl.where(status == c.EMPTY, 0.0, float("nan"))
    tl.store(out_f + sample * n + rows, tl.where(exact & (a > 0), f, absent), rows < n)
    tl.store(out_g + sample * m + columns, tl.where(exact & (b > 0), g, absent), columns < m)
    tl.store(out_linear + sample, tl.where(exact, linear, otherwise))
    tl.store(out_regularized + sample, tl.where(exact, regularized, otherwise))
    tl.store(out_error + sample, tl.where(exact, error, otherwise))
    tl.store(out_n_iter + sample, tl.where(exact, count, 0))
    unfinished = solvable & ~(exact & converged)
    tl.store(out_status + sample, status | tl.where(unfinished, c.NOT_CONVERGED, 0))


@triton.jit
def pull_back_samples(
    costs: tl.tensor,
    cost_index: tl.tensor,
    weights_a: tl.tensor,
    weights_b: tl.tensor,
    regs: tl.tensor,
    potentials_f: tl.tensor,
    potentials_g: tl.tensor,
    seeds: tl.tensor,
    in_a: tl.tensor,
    in_b: tl.tensor,
    out_residual: tl.tensor,
    in_cost: tl.tensor,
    in_cost_index: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    budget: tl.int32,
    tol: tl.float32,
    MUST_CONVERGE: tl.constexpr,
    LINEAR: tl.constexpr,
    IN_COST: tl.constexpr,
    SHARED: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """``derivatives.Rule.linear`` and ``regularized`` for a balanced problem, fused."""
    sample, rows, columns = tl.program_id(0).to(tl.int64), tl.arange(0, N), tl.arange(0, M)
    _, a, mass = _weights(weights_a + sample * n, n, N)
    given_b, b, mass_b = _weights(weights_b + sample * m, m, M)
    reg, seed = tl.load(regs + sample), tl.load(seeds + sample)
    log_b, scale = (tl.log2(tl.maximum(b, c.TINY)), (1 / reg * c.LOG2_E).to(tl.float32))
    g = tl.load(potentials_g + sample * m + columns, b > 0, c.INF)
    solved = tl.sum((g < c.INF).to(tl.int32)) > 0  # else it failed, or is empty
    cost = _cost(costs + tl.load(cost_index + sample) * n * m, m, a, b)
    exponent, _, _, x, usable = _absorb(cost, scale, g * scale + log_b, a, b)
    kernel = tl.exp2(exponent)
    sums, marginal = _sweep(kernel, x, a, b)
    shares = kernel * tl.exp2(x)[None, :] / sums[:, None]
    gradient, norm = shares, tl.full((), 0, tl.float32)

    if LINEAR:
        log = exponent + (x - log_b)[None, :] - tl.log2(sums)[:, None]
        log = tl.maximum(log, -c.LARGEST_LOG) / c.LOG2_E
        entropy = tl.sum(shares * log, 1)
        residual = tl.sum(a[:, None] * shares * (entropy[:, None] - log), 0)
        residual -= marginal * tl.sum(residual)  # rounding, along the singular direction
        v, direction = tl.zeros((M,), tl.float32), residual / marginal
        energy, norm = tl.sum(residual * direction), tl.sum(tl.abs(residual))
        count = tl.full((), 0, tl.int32)
        while solved & (norm > tol) & (count < budget):  # conjugate gradients
            across = a * tl.sum(shares * direction[None, :], 1)
            image = marginal * direction - tl.sum(shares * across[:, None], 0)
            curvature = tl.sum(direction * image)
            length = tl.where(curvature > 0, energy / curvature, 0.0)
            v, residual = v + length * direction, residual - length * image
            residual -= marginal * tl.sum(residual)
            previous, energy = energy, tl.sum(residual * residual / marginal)
            direction = residual / marginal + energy / previous * direction
            norm, count = tl.sum(tl.abs(residual)), tl.where(curvature > 0, count + 1, budget)
        v += residual / marginal  # a last plain step, for the columns too light to count
        u = -entropy - tl.sum(shares * v[None, :], 1)
        gradient = shares * (1 + u[:, None] + v[None, :] + log)
        if MUST_CONVERGE:
            usable &= norm <= tol
        shift_a, shift_b = u + tl.log(mass), v.to(tl.float64)
    else:
        shift_a, shift_b = mass - 1, mass - 1

    slope_a = tl.load(potentials_f + sample * n + rows, a > 0, 0.0) + reg * shift_a
    slope_b = tl.where(b > 0, g + reg * shift_b, 0.0)
    mean = tl.sum(slope_b * given_b) / mass_b  # through the rescaling of b
    slope_a = tl.where(a > 0, seed * (slope_a + mean), 0.0)
    slope_b = tl.where(b > 0, seed * (slope_b - mean) * mass / mass_b, 0.0)
    tl.store(in_a + sample * n + rows, tl.where(solved & usable, slope_a, 0.0), rows < n)
    tl.store(in_b + sample * m + columns, tl.where(solved & usable, slope_b, 0.0), columns < m)
    tl.store(out_residual + sample, tl.where(solved, tl.where(usable, norm, float("nan")), 0.0))
    if IN_COST:
        gradient *= (a * (seed * mass).to(tl.float32))[:, None]
        places = (
            in_cost + tl.load(in_cost_index + sample) * n * m + rows[:, None] * m + columns[None, :]
        )
        gradient = tl.where((a > 0)[:, None] & (b > 0)[None, :], gradient, 0.0)
        gradient = tl.where(solved & usable, gradient, 0.0)
        inside = (rows < n)[:, None] & (columns < m)[None, :]
        if SHARED:
            tl.atomic_add(places, gradient, inside, sem="relaxed")
        else:
            tl.store(places, gradient, inside)
