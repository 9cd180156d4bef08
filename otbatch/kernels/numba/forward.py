"""The annealed, accelerated iteration, one sample at a time."""

import math
from typing import Any, NamedTuple

from ...algorithm.schedule import (
    COLD_ERROR,
    COOLING,
    DEEP_TRIAL,
    DRIFT,
    FIRST_RADIUS,
    GROWTH,
    HISTORY,
    LAST_STAGE,
    LEAST_RADIUS,
    LONGEST_STEP,
    NOISE,
    PLATEAU_BIAS,
    PLATEAU_RIDGE,
    RELAXATIONS,
    RIDGE,
    SHRINKAGE,
    is_plausible_start,
)
from ...core.status import EMPTY, MASS_MISMATCH, NOT_CONVERGED
from . import grid
from .annealing import (
    Stages,
    Trial,
    cold_trial,
    judge,
    near_spread,
    plan_stages,
    reheated_scale,
    stage_tolerance,
    warm_trial,
)
from .blocks import AIR, DEPTH, EPS, LOG2_E, clear, padded
from .intake import are_defined, entry, row, take_geometry, take_weights
from .jit import kernel, routine
from .sample import Work, absorb, dual_value, make_work, measure_gap, scale_of, sweep
from .simd import (
    LANES,
    Pointer,
    absolute,
    at,
    exp2,
    fetch_add,
    filled,
    if_less,
    largest,
    load,
    log2,
    maximum,
    pointer,
    sqrt,
    store,
    total,
)
from .tiles import add_rows, row_dots

_RELAXED_PAIRS = 2**14  # up to this size an extrapolation takes a good part of a sweep

_is_plausible_start = routine(is_plausible_start)


@routine
def _record(work: Work, m: int, slot: int, average: bool) -> float:
    """Accept the sweep: note its plain step, and its change from the last one. Return its reach."""
    width = padded(m)
    moves, changes = work.spare, at(work.spare, LANES * width)
    residual, plain = at(changes, HISTORY * width), at(changes, LANES * width)
    steps = work.ratio
    mean = reach = filled(steps, 0.0)
    if average:  # half of f - g, less a constant
        origin = work.phi[0] - work.psi[0]
        for j in range(0, width, LANES):
            whole = load(work.phi, j) - load(work.psi, j) - origin
            gap = whole + (load(work.log_b, j) - load(work.x, j) - log2(load(work.sums, j)))
            store(steps, j, if_less(0.0, load(work.b, j), 0.5 * gap, 0.0))
            mean = mean + load(steps, j) * load(work.b, j)
        mean = filled(steps, total(mean))
    for j in range(0, width, LANES):
        b = load(work.b, j)
        step = if_less(0.0, b, load(steps, j) - mean, 0.0) if average else log2(load(steps, j))
        target, weighted = load(work.x, j) + step, step * sqrt(b)
        store(moves, slot * width + j, load(plain, j) - target)
        store(changes, slot * width + j, weighted - load(residual, j))
        store(plain, j, target)
        store(residual, j, weighted)
        reach = maximum(absolute(target), reach)
    return largest(reach)


@routine
def _extrapolate(work: Work, width: int, slot: int, kept: int, radius: float) -> float:
    """Set ``x`` to Anderson's point from the first ``kept`` slots. Return the step's length."""
    moves, changes = work.spare, at(work.spare, LANES * width)
    residual, plain = at(changes, HISTORY * width), at(changes, LANES * width)
    gram = at(plain, width)
    system = at(gram, HISTORY * LANES)
    lanes = load(system, LANES * LANES)

    store(gram, slot * LANES, row_dots(changes, width, at(changes, slot * width)))
    for k in range(kept):
        gram[k * LANES + slot] = gram[slot * LANES + k]
    mixture = row_dots(changes, width, residual)
    energy = total(if_less(lanes, HISTORY, 0.0, mixture))  # the residual follows the changes
    mixture = mixture - if_less(absolute(lanes - slot), 0.5, PLATEAU_BIAS * energy, 0.0)
    for k in range(kept):
        column = load(gram, k * LANES)
        store(
            system,
            k * LANES,
            if_less(
                absolute(lanes - k), 0.5, column * (1 + RIDGE) + PLATEAU_RIDGE * energy, column
            ),
        )
    store(system, kept * LANES, mixture)
    for k in range(kept):  # Gauss-Jordan elimination, a column at a time
        apart = absolute(lanes - k)
        factors = if_less(apart, 0.5, -1.0, load(system, k * LANES)) / system[k * LANES + k]
        for other in range((k + 1) * LANES, (kept + 1) * LANES, LANES):
            column = if_less(apart, 0.5, 0.0, load(system, other))
            store(system, other, column - factors * system[other + k])
    mixture = if_less(lanes, kept, load(system, kept * LANES), 0.0)

    clear(work.x, width)
    if total(absolute(mixture)) < 1 / work.limits[EPS]:  # NaN fails this too
        store(system, 0, mixture)
        add_rows(moves, width, system, work.x)
    sizes = filled(work.x, 0.0)
    for j in range(0, width, LANES):
        sizes = maximum(absolute(load(work.x, j)), sizes)
    size = largest(sizes)
    shrink = radius / size if size > radius else 1.0
    for j in range(0, width, LANES):
        store(work.x, j, load(plain, j) + load(work.x, j) * shrink)
    return size * shrink


@routine
def _carry_over(
    work: Work, m: int, x: Pointer, scale: float, following: float, cold: bool, predicts: bool
) -> None:
    """Set ``work.scaling`` for a new kernel at the scale ``following``, from the iterate ``x``."""
    onwards = (1 - scale / following) / (COOLING - 1) if predicts else 0.0
    for j in range(m):
        log_b = 1.0 * work.log_b[j]
        g = 0.0 if cold else (work.psi[j] - log_b + x[j]) / scale
        predicted = g + onwards * (g - work.earlier_g[j]) if predicts else g
        if following != scale:
            work.earlier_g[j] = g
        work.scaling[j] = predicted * following + log_b


@routine
def _is_fair_start(work: Work, n: int, m: int, error: float, value: float, stages: Stages) -> bool:
    """Judge a warm start by its first sweep. All sizes are in bits."""
    extent = 0.0
    for j in range(m):
        extent = max(extent, work.scaling[j] - work.log_b[j])
    near, loss = stages.near * stages.final, measure_gap(work, n, m, value).size
    return error < COLD_ERROR and _is_plausible_start(extent, near, LOG2_E, loss)


class Options(NamedTuple):
    """What all the samples of a call share."""

    tol: float
    trial_tol: float
    """``tol``, or its default if that is 0."""
    loss_tol: float
    patience: int
    trial_patience: int
    mass_rtol: float
    symmetric: bool


class Outcome(NamedTuple):
    """How a sample's iteration ended. No sweeps means that it is declined."""

    error: float
    sweeps: int
    converged: bool
    duality_gap: float


@routine
def _iterate(
    work: Work,
    lattice: Any,
    n: int,
    m: int,
    stages: Stages,
    trial: Trial,
    budget: int,
    options: Options,
) -> Outcome:
    """Iterate from ``work.scaling``, until the scale is the final one."""
    width, depth, noise = padded(m), work.limits[DEPTH], 4 * NOISE * work.limits[EPS]
    plain = at(work.spare, 2 * LANES * width)
    clear(work.spare, (2 * LANES + 1) * width)
    for k in range(LANES):
        plain[width + (HISTORY + LANES) * LANES + k] = k
    first, final, target = stages.first, stages.final, options.tol
    scale, radius, taken = final if trial.warm else first, FIRST_RADIUS * LOG2_E, 0.0
    stage_tol = stage_tolerance(first, final)
    bound = largest(exp2(filled(plain, DRIFT * depth)))
    relaxes = n * m <= _RELAXED_PAIRS and not options.symmetric
    fresh, guarded, closing = True, False, False
    count = stage_start = steps = 0
    best_value = best_error = reach = 0.0
    while True:
        if fresh and not absorb(work, lattice, n, m, scale):
            return Outcome(math.nan, 0, False, 0.0)
        step = turn = 0
        while True:
            error, steady = sweep(work, lattice, n, m, step, bound)
            count += 1
            close = scale == final and error <= target and target > 0
            done = count == budget or (close and closing)
            if done or turn == len(RELAXATIONS) or count == budget - 1:
                break
            if not (guarded and relaxes and steady):
                break
            step, turn, closing = 1 if close else RELAXATIONS[turn], turn + 1, close
        value = dual_value(work, n, m, step > 0)
        if done:
            gap = measure_gap(work, n, m, value)
            if gap.rounding > options.loss_tol:
                return Outcome(math.nan, 0, False, 0.0)
            converged = error <= options.tol and gap.relative <= options.loss_tol
            # Aim at the error that the loss needs. One that is all rounding is left to torch.
            target = 0.5 * error * options.loss_tol / gap.relative
            if converged or count == budget or not target > NOISE * work.limits[EPS]:
                return Outcome(1.0 * error, count, converged, gap.duality)
            close = False

        accepted = not guarded or value + noise >= best_value
        closing, slot = close and accepted, steps % HISTORY
        if accepted:
            reach = _record(work, m, slot, options.symmetric and not closing)
            best_value, best_error = value, error
            radius = GROWTH * taken if GROWTH * taken > radius else radius
            radius = radius if radius < LONGEST_STEP * depth else LONGEST_STEP * depth
        elif steps:
            radius = taken / SHRINKAGE + LEAST_RADIUS
        steps = steps + 1 if accepted and not fresh else 0

        restarts = False
        settled = best_error < stage_tol or count - stage_start >= options.patience
        if trial.running:
            trial, restarts = judge(trial, error, count, budget)
            passed, deep = error <= options.trial_tol, scale * DEEP_TRIAL < final
            restarts = restarts and not passed
            if count == 1 and trial.warm and budget > 2:
                restarts = not _is_fair_start(work, n, m, error, value, stages)
            if deep:
                settled = passed or count - stage_start >= options.trial_patience
            if restarts and not trial.warm:
                first, stage_tol = reheated_scale(first, stages), options.trial_tol
            if restarts:
                trial = cold_trial(first > stages.for_all_costs, count)
            elif passed or (settled and scale != final):
                trial = cold_trial(not (passed or deep), count)

        following = scale
        if count == budget - 1:
            following = final
        elif restarts:
            following = first
        elif settled:
            following = scale * COOLING if scale * COOLING * LAST_STAGE < final else final
        new_stage = restarts or following != scale
        fresh = new_stage or reach > DRIFT * depth
        guarded = (
            accepted and (relaxes or steps > 0) and not (fresh or closing or count == budget - 1)
        )
        taken = 0.0
        if guarded and steps > 0:
            taken = _extrapolate(work, width, slot, steps if steps < HISTORY else HISTORY, radius)
        elif fresh:
            reheated = first < stages.first
            predicts = reheated and following > scale > first
            _carry_over(work, m, plain, scale, following, restarts, predicts)
            stage_start = count if new_stage else stage_start
            scale = following
        else:
            for j in range(0, width, LANES):
                store(work.x, j, load(plain, j))


@routine
def _start(
    work: Work, m: int, init: Pointer, given: bool, scale: float, spread: float, reg: float
) -> bool:
    """Set the first scaling, and say whether it is a warm one. An unknown entry starts lowest."""
    lowest, highest = math.inf, -math.inf
    for j in range(m if given else 0):
        g = init[work.columns[j]]
        lowest = g if -math.inf < g < lowest else lowest
        highest = g if highest < g < math.inf else highest
    warm = lowest < math.inf and _is_plausible_start(highest - lowest, spread, reg, 0.0)
    for j in range(m):
        g = init[work.columns[j]] if warm else math.nan
        work.scaling[j] = ((g - lowest) * scale if lowest < g < math.inf else 0.0) + work.log_b[j]
    return warm


@routine
def _transport_cost(work: Work, lattice: Any, n: int, m: int, scale: float) -> float:
    """``<P, C>``. It overwrites the kernel."""
    result, width = 0.0, padded(m)
    if lattice is not None:
        grid.row_costs(work, lattice, n, m, work.u)
        for i in range(n):
            result += work.a[i] * work.u[i] / scale
    else:
        for i in range(0, n, LANES):
            block = at(work.kernel, i * width)
            for j in range(0, LANES * width, LANES):
                store(block, j, load(block, j) * load(work.cost, i * width + j))
            result += total(row_dots(block, width, work.v) * load(work.u, i))
    return result


@kernel
def solve_samples(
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
    option_values: tuple[Any, ...],
    init: Any,
    f: Any,
    g: Any,
    linear: Any,
    regularized: Any,
    errors: Any,
    n_iter: Any,
    status: Any,
) -> bool:
    """Solve the cursor's samples. Return True once there are no more."""
    options = Options(*option_values)  # Numba is slow to recognise a named tuple as an argument
    size_a, size_b, d, visited = a.shape[1], b.shape[1], y.shape[2], 0
    n, m, mass, mass_b = -1, -1, 0.0, 0.0
    work = make_work(floats, wide, indices, limits, size_a, size_b, d, kind)
    sample = end = 0
    while sample < end or visited < AIR:
        if sample == end:
            sample = fetch_add(pointer(cursor), cursor[2])
            end = sample + cursor[2]
        if sample >= cursor[1]:
            return True
        given_a, given_b = row(a, sample), row(b, sample)
        own_f, own_g, eps = row(f, sample), row(g, sample), reg[min(sample, reg.size - 1)]
        if n < 0 or len(a) > 1:  # shared weights are taken once
            n, mass = take_weights(given_a, size_a, work.a, work.rows, work.limits)
        if m < 0 or len(b) > 1:
            m, mass_b = take_weights(given_b, size_b, work.b, work.columns, work.limits)
        own_x, own_y = entry(x, x_index, sample), entry(y, y_index, sample)
        scale, flags = scale_of(work, eps), NOT_CONVERGED
        outcome = Outcome(math.nan, 0, False, 0.0)
        valid = mass + mass_b + scale < math.inf
        if valid and (n == 0 or m == 0):
            if are_defined(own_x, work.rows, n, d) and are_defined(own_y, work.columns, m, d):
                outcome, flags = Outcome(0.0, 0, True, 0.0), EMPTY
        elif valid:
            least, spread = take_geometry(work, lattice, kind, own_x, own_y, size_b, d, n, m, scale)
            if spread < math.inf:
                near, stages = spread, Stages(scale, scale, scale, spread)
                if lattice is None and not options.symmetric:
                    near = near_spread(work, n, m, least, spread, eps)
                    stages = plan_stages(near, spread, scale) if budget > 1 else stages
                trial = cold_trial(stages.first > stages.for_all_costs, 0)
                if _start(work, m, row(init, sample), init.size > 0, scale, spread, eps):
                    trial = warm_trial(near / eps)
                outcome = _iterate(work, lattice, n, m, stages, trial, budget, options)

        error, count = outcome.error, outcome.sweeps
        absent = math.inf if count or flags == EMPTY else math.nan
        for i in range(size_a):
            own_f[i] = absent
        for j in range(size_b):
            own_g[j] = absent
        linear[sample] = regularized[sample] = error
        if count:
            linear[sample] = mass * _transport_cost(work, lattice, n, m, scale)
            for i in range(0, n, LANES):
                store(work.sums, i, log2(load(work.sums, i)))
            unit, offset, dual_a, dual_b = 1 / scale, eps * math.log(mass), 0.0, 0.0
            for i in range(n):
                potential = (1.0 * work.phi[i] - work.sums[i]) * unit - offset
                own_f[work.rows[i]] = potential
                dual_a += potential * given_a[work.rows[i]]
            for j in range(m):
                potential = (1.0 * work.psi[j] + work.x[j] - work.log_b[j]) * unit
                own_g[work.columns[j]] = potential
                dual_b += potential * given_b[work.columns[j]]
            regularized[sample] = dual_a + mass * (dual_b / mass_b + eps * (mass - 1))
            flags = 0 if outcome.converged else NOT_CONVERGED
            if not outcome.converged:  # the dual objective is then no plan's
                regularized[sample] += mass * outcome.duality_gap * unit
            flags |= MASS_MISMATCH if abs(mass - mass_b) > options.mass_rtol * mass else 0
        errors[sample], n_iter[sample], status[sample] = error, count, flags
        visited += (count + d) * (n + LANES) * (m + 4 * LANES)
        sample += 1
    return False
