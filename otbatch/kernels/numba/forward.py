"""The kernel that solves a batch, one sample at a time."""

import math
from typing import NamedTuple

import torch

from ...algorithm.schedule import FAR_GROWTH
from ...core.precision import LIMITS
from ...core.status import EMPTY, MASS_MISMATCH, NOT_CONVERGED
from . import grid
from .annealing import (
    LoopOptions,
    ScaleRange,
    at_tol,
    cold_start,
    near_spread,
    plan_scales,
    warm_start,
)
from .blocks import GRID, fill
from .components import ITERATION, KERNEL_MATRIX, UNBALANCED, WARM_START
from .inputs import NO_BINS, Bins, Inputs, number, row
from .intake import has_defined_points, is_too_flat, take_geometry, take_weights
from .internals.annotations import (
    DoublePointer,
    Doubles,
    Doubles2D,
    Flags,
    Indices,
    Int32s,
)
from .internals.references import by_reference
from .jit import kernel, routine, separate
from .loop import DECLINED, SampleResult, is_plausible, iterate
from .marginals import dual_term, log_mass, softness_of
from .sample import are_weights_faithful, mean_cost, scale_of, set_cold_scaling
from .scratch import make_work
from .simd import LANES, Pointer, as_float64, load, log2, store
from .spare import level_potential
from .turns import FIRST_TURN, next_turn
from .work import Context, Work

# Half of what `algorithm.accuracy.is_resolved` allows, to leave room for the rest of a potential.
_LARGEST_SHIFT = LIMITS[torch.float64].resolvable / 2


class SolverOutputs(NamedTuple):
    """The results for each sample. All but ``f`` and ``g`` must be zero beforehand."""

    f: Doubles2D
    g: Doubles2D
    linear: Doubles
    regularized: Doubles
    error: Doubles
    n_iter: Int32s
    status: Int32s
    declined: Flags
    weight_distance: Doubles
    """The L1 distance between ``a`` and ``b`` at unit mass, with zeros after the shorter one."""


class SolverTask(NamedTuple):
    inits: Doubles2D
    """Empty if there is no warm start."""
    options: LoopOptions
    outputs: SolverOutputs


@WARM_START.function
def _add_init(work: Work, init: DoublePointer, scale: float, spread: float, reg: float) -> bool:
    """Add ``init`` to the cold scaling, if it is plausible. A non-finite entry starts lowest."""
    lowest, highest = math.inf, -math.inf
    for j in range(work.m):
        g = init[work.columns[j]]
        lowest = g if -math.inf < g < lowest else lowest
        highest = g if highest < g < math.inf else highest
    if not (lowest < math.inf and is_plausible(highest - lowest, spread, reg, 0.0)):
        return False
    for j in range(work.m):
        g = init[work.columns[j]]
        work.scaling[j] += (g - lowest) * scale if lowest < g < math.inf else 0.0
    return True


@ITERATION.function
def _load_and_iterate(
    work: Work, options: LoopOptions, is_warm: bool, init: DoublePointer, reg: float, scale: float
) -> SampleResult:
    """Load the cost of a sample that has mass on both sides, choose its start, and iterate."""
    costs = take_geometry(work)
    if not costs.usable or is_too_flat(work, costs, reg):
        return DECLINED
    scales = ScaleRange(scale, scale, scale, costs.spread)
    if options.budget > 1 and not options.symmetric:
        if work.kind != GRID:
            scales = plan_scales(near_spread(work, costs, reg), costs.spread, scale)
        elif not grid.is_narrow(work, scale):
            scales = plan_scales(costs.spread, costs.spread, scale)
    stage = cold_start(scales, 0)
    set_cold_scaling(work)
    if is_warm and _add_init(work, init, scale, costs.spread, reg):
        stage = warm_start(scales, reg)
    outcome = iterate(work, scales, stage, options)
    return outcome if outcome.is_declined or are_weights_faithful(work) else DECLINED


@routine
def _potential_of_column(work: Work, j: int) -> float:
    """``g`` times the scale."""
    return as_float64(work.psi[j]) + work.log_v[j] - work.log_b[j]


@routine
def write_potentials(work: Work, f: Pointer, g: Pointer, scale: float, offset: float) -> None:
    """Write them for the bins with mass. ``f`` is undamped, and has ``offset`` subtracted."""
    unit, log_sums = 1 / scale, work.row_factors
    for i in range(0, work.n, LANES):
        store(log_sums, i, log2(load(work.sums, i)))
    for i in range(work.n):
        f[work.rows[i]] = (as_float64(work.phi[i]) - log_sums[i]) * unit - offset
    for j in range(work.m):
        g[work.columns[j]] = _potential_of_column(work, j) * unit


@routine
def _dual_terms(
    weights: Pointer, potential: Pointer, places: Pointer, count: int, softness: float
) -> float:
    """One side's part of the dual objective."""
    result = 0.0
    if softness:
        for k in range(count):
            result += weights[places[k]] * dual_term(potential[places[k]], softness)
    else:  # in a loop without a call, the sum stays in a register
        for k in range(count):
            result += weights[places[k]] * potential[places[k]]
    return result


@UNBALANCED.function
def _shift_potentials(
    work: Work, a: Pointer, b: Pointer, f: DoublePointer, g: DoublePointer, reg: float
) -> float:
    """Damp ``f``, and shift both so that the two sides' masses agree. Return that mass."""
    softness_a, softness_b = softness_of(work)
    damping = 1 / (1 + reg * softness_a)
    rate_a = softness_a * damping
    log_mass_a = log_mass(a, f, work.rows, work.n, rate_a)
    shift = (log_mass(b, g, work.columns, work.m, softness_b) - log_mass_a) / (rate_a + softness_b)
    for i in range(work.n):
        f[work.rows[i]] = damping * (f[work.rows[i]] - shift)
    for j in range(work.m):
        g[work.columns[j]] += shift
    return math.exp(log_mass_a + rate_a * shift) if abs(shift) < _LARGEST_SHIFT * reg else math.nan


@routine
def _finish_potentials(
    work: Work, inputs: Inputs, sample: int, bins: Bins, scale: float, f: Pointer, g: Pointer
) -> tuple[float, float]:
    """Write ``f`` and ``g``. Return the plan's mass, or NaN to decline, and the dual objective."""
    a, b, reg = row(inputs.a, sample), row(inputs.b, sample), number(inputs.reg, sample)
    mass, mass_b = bins.mass, bins.mass_b if work.is_soft else bins.mass
    write_potentials(work, f, g, scale, reg * math.log(mass_b))
    if work.is_partial:
        of_rows = level_potential(work, f, work.rows, work.n, work.a, reg)
        of_columns = level_potential(work, g, work.columns, work.m, work.target_b, reg)
        return mass, of_rows + of_columns - reg
    if work.is_soft:
        mass = _shift_potentials(work, a, b, f, g, reg)
    softness_a, softness_b = softness_of(work)
    of_rows = _dual_terms(a, f, work.rows, work.n, softness_a)
    of_columns = _dual_terms(b, g, work.columns, work.m, softness_b) * (mass_b / bins.mass_b)
    return mass, of_rows + of_columns + reg * (bins.mass * mass_b - mass)


@routine
def _weight_distance(inputs: Inputs, sample: int, bins: Bins) -> float:
    a, b, n, m = row(inputs.a, sample), row(inputs.b, sample), inputs.a.shape[1], inputs.b.shape[1]
    unit_a, unit_b, distance = 1 / bins.mass, 1 / bins.mass_b, 0.0
    for k in range(max(n, m)):
        distance += abs((a[k] * unit_a if k < n else 0.0) - (b[k] * unit_b if k < m else 0.0))
    return distance


@WARM_START.function
def iterate_further(
    work: Work, sample: int, given: LoopOptions, tol: float, f: DoublePointer, g: DoublePointer
) -> bool:
    """Bring a solved sample's potentials to this error, or else leave them and return False."""
    inputs = work.context.inputs
    bins, reg = take_weights(work, inputs, sample, NO_BINS), number(inputs.reg, sample)
    scale = scale_of(work, reg)
    outcome = _load_and_iterate(work, at_tol(given, tol), True, g, reg, scale)
    if outcome.is_declined or not outcome.is_converged:
        return False
    old_low = new_low = math.inf
    old_high = new_high = -math.inf
    for j in range(work.m):
        old, new = g[work.columns[j]], _potential_of_column(work, j) / scale
        old_low, old_high = min(old_low, old), max(old_high, old)
        new_low, new_high = min(new_low, new), max(new_high, new)
    if (new_high - new_low) - (old_high - old_low) > FAR_GROWTH * reg:
        return False
    return _finish_potentials(work, inputs, sample, bins, scale, f, g)[0] < math.inf


@separate
def _solve_sample(work: Work, inputs: Inputs, sample: int, bins: Bins, task: SolverTask) -> int:
    """Solve a sample whose weights are loaded. Return the iterations that it took."""
    outputs, reg = task.outputs, number(inputs.reg, sample)
    f, g = row(outputs.f, sample), row(outputs.g, sample)
    # The potential of a bin that moves nothing.
    fill(f, outputs.f.shape[1], math.inf)
    fill(g, outputs.g.shape[1], math.inf)
    scale = scale_of(work, reg)
    is_valid = bins.mass + bins.mass_b + scale < math.inf
    is_empty = bins.n == 0 or bins.m == 0
    moves_nothing = bins.n + bins.m == 0 if work.is_partial else is_empty and not work.is_soft
    if moves_nothing and is_valid and has_defined_points(work):
        outputs.status[sample] = EMPTY
        return 0

    outputs.declined[sample], outputs.status[sample] = True, NOT_CONVERGED
    if is_empty or not is_valid:
        return 0
    is_warm, init = task.inits.size > 0, row(task.inits, sample)
    outcome = _load_and_iterate(work, task.options, is_warm, init, reg, scale)
    if outcome.is_declined:
        return task.options.budget  # an upper bound
    mass, regularized = _finish_potentials(work, inputs, sample, bins, scale, f, g)
    if not mass < math.inf:
        return outcome.iterations

    status = 0
    if not outcome.is_converged:  # the plan's own objective is above the dual by the gap
        regularized += mass * outcome.duality_gap / scale
        status = NOT_CONVERGED
    if not work.is_soft and abs(bins.mass - bins.mass_b) > task.options.mass_rtol * bins.mass:
        status |= MASS_MISMATCH
    outputs.declined[sample], outputs.status[sample] = False, status
    outputs.linear[sample] = mass * mean_cost(work)
    outputs.regularized[sample] = regularized
    outputs.error[sample] = outcome.error
    outputs.n_iter[sample] = outcome.iterations
    outputs.weight_distance[sample] = _weight_distance(inputs, sample, bins)
    return outcome.iterations


@kernel("the losses", needs=[ITERATION, KERNEL_MATRIX])
def solve_samples(cursor: Indices, context: Context, task: SolverTask) -> bool:
    """Solve the cursor's samples. Return True once there are no more."""
    turn, iterations = FIRST_TURN, 0
    while True:
        turn = next_turn(cursor, context, turn, iterations)
        if turn.is_over:
            return turn.is_last
        work = by_reference(make_work(context, turn.sample, turn.bins))
        iterations = _solve_sample(work, context.inputs, turn.sample, turn.bins, task)
