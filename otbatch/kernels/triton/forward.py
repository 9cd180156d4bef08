"""The annealed, accelerated iteration: one launch solves a batch. See ``sample`` for the terms.

Unlike the other engines it never over-relaxes, and never anneals again from a larger ``eps``.

Two kinds of start may be wrong: a warm one, and one that anneals without regard to far costs, such
as a large finite mask. If such a start has not converged after ``LONGEST_TRIAL`` iterations, the
sample is declined. So is one whose exponents reach 2**21, where float32 no longer adds them
exactly, and one whose costs vary, but by less than ``0.03 reg``.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.problem import Result
from . import constants as c
from .anderson import accept, extrapolate, new_history, reject, restart
from .annealing import TileCosts, first_scale, near_spread, next_scale, stage_tolerance, survey
from .sample import (
    ProgramSample,
    TileColumns,
    across_tile,
    are_exact,
    centred,
    column_sums,
    less_mean,
    load_rows,
    load_sample,
    row_potentials,
    row_sums,
    scale_fits,
    split,
    zero_tile,
)


class LaunchOptions(NamedTuple):
    """What all the samples of a launch share."""

    budget: tl.tensor
    patience: tl.tensor
    """The most iterations that a stage of the annealing gets."""
    tol: tl.tensor
    trial_tol: tl.tensor
    """A start that may be wrong is kept if it gets within this error."""
    loss_tol: tl.tensor
    symmetric: tl.tensor
    """Whether the samples are self terms of a divergence."""


class IterationOutput(NamedTuple):
    """What an iteration finds at an iterate."""

    marginal: tl.tensor
    """The plan's column sums, at unit mass."""
    step: tl.tensor
    """Sinkhorn's plain step."""
    error: tl.tensor
    dual: tl.tensor
    """The dual objective times the scale. A plain step never lowers it."""
    is_exact: tl.tensor
    """Whether float32 could hold the exponents. If not, the rest means nothing."""


class LoopEnd(NamedTuple):
    """How a sample's iterations ended."""

    declined: tl.tensor
    scaling: tl.tensor
    error: tl.tensor
    iterations: tl.tensor
    converged: tl.tensor
    duality_gap: tl.tensor


@triton.jit
def _iteration(
    sample: ProgramSample,
    options: LaunchOptions,
    scaling: tl.tensor,
    scale: tl.tensor,
    potentials: tl.tensor,
) -> IterationOutput:
    """For a self term it also writes ``f * scale`` to the pointer ``potentials``."""
    psi, _, v = split(sample, scaling)
    columns = TileColumns(across_tile(sample, psi), across_tile(sample, v), scale)
    received = zero_tile(sample)
    row_terms = tl.zeros(sample.tile_rows.shape, tl.float64)
    largest_phi = tl.zeros(sample.tile_rows.shape, tl.float32)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, columns)
        received += rows.kernel * (rows.a / rows.sums)[None, :, None]
        f = row_potentials(rows)
        row_terms += rows.a * f
        largest_phi = tl.maximum(largest_phi, tl.abs(rows.phi))
        if options.symmetric:
            tl.store(potentials + rows.indices, f, rows.indices < sample.n)
        start += sample.tile_rows.shape[0]
    marginal = tl.maximum(column_sums(sample, received) * v, c.TINY)
    return IterationOutput(
        marginal=marginal,
        step=tl.where(sample.b > 0, tl.log2(sample.b / marginal), 0.0),
        error=tl.sum(tl.abs(marginal - sample.b)),
        dual=tl.sum(row_terms) + tl.sum(sample.b * (scaling - sample.log_b)),
        is_exact=are_exact(largest_phi, psi),
    )


@triton.jit
def _averaging_step(sample: ProgramSample, scaling: tl.tensor, potentials: tl.tensor) -> tl.tensor:
    """Half of ``f - g``, less a constant. On a self term it converges in a few iterations."""
    tl.debug_barrier()  # other threads wrote f
    f = tl.load(potentials + tl.arange(0, sample.b.shape[0]), sample.b > 0, 0.0)
    tl.debug_barrier()  # and will write it again
    return less_mean(sample.b, f - (scaling - sample.log_b)) / 2


@triton.jit
def _warm_start(
    sample: ProgramSample, init: tl.tensor, given: tl.tensor, whole: tl.tensor
) -> tuple:
    """Whether to start from ``init``, and the first ``g * scale``. An unknown entry is lowest."""
    g = tl.full(sample.b.shape, c.INF, tl.float64)
    if given:
        g = tl.load(init + tl.arange(0, sample.b.shape[0]), sample.b > 0, c.INF)
    known = tl.abs(g) < c.INF
    lowest = tl.min(tl.where(known, g, c.INF))
    g = tl.where(known, g - lowest, 0.0)
    warm = (lowest < c.INF) & (tl.max(g) <= (whole + sample.reg) * c.WARM_RANGE)
    return warm, tl.where(warm, g * sample.final_scale, 0.0)


@triton.jit
def _iterate(
    sample: ProgramSample,
    options: LaunchOptions,
    costs: TileCosts,
    init: tl.tensor,
    has_init: tl.tensor,
    potentials: tl.tensor,
) -> LoopEnd:
    whole = costs.largest - costs.least
    near = near_spread(sample, costs)
    anneals = (options.budget > 1) & ~options.symmetric
    cold_scale = first_scale(near, sample.final_scale, anneals)
    ignores_far_costs = cold_scale > first_scale(whole, sample.final_scale, anneals)
    stage_tol = stage_tolerance(cold_scale, sample.final_scale)

    warm, first_g = _warm_start(sample, init, has_init, whole)
    # A warm start with a wider range than the near costs explain is plausible only at a large loss.
    unexplained = (
        tl.max(first_g).to(tl.float32) - (near * sample.final_scale + c.LOG2_E) * c.WARM_RANGE
    )
    scale = tl.where(warm, sample.final_scale, cold_scale)
    scaling = centred(sample, first_g + sample.log_b)
    history = new_history(scaling)
    may_give_up = options.budget >= c.SHORTEST_TRIAL

    count = tl.full((), 0, tl.int32)
    stage_start = count
    error = tl.full((), 0, tl.float32)
    gap = tl.full((), 0, tl.float32)
    stopping_error = options.tol  # it is lowered if the loss needs that
    least_dual = tl.full((), -c.INF, tl.float64)  # an iteration below this undoes its step
    closing = tl.full((), 0, tl.int1)  # within the stopping error, with one plain step to go
    converged = tl.full((), 0, tl.int1)
    declined = tl.full((), 0, tl.int1)
    running = tl.full((), 1, tl.int1)
    while running:
        point = _iteration(sample, options, scaling, scale, potentials)
        count += 1
        error = point.error
        is_trial_over = (count == tl.minimum(options.budget, c.LONGEST_TRIAL)) & may_give_up
        fails_trial = is_trial_over & (warm | ignores_far_costs) & (error > options.trial_tol)
        declined = ~point.is_exact | fails_trial
        accepted = point.dual >= least_dual
        loss_size = tl.abs(point.dual).to(tl.float32) + c.LOG2_E
        close = (scale == sample.final_scale) & (error <= stopping_error) & (options.tol > 0)
        # If a tiny column's sum underflows, its step is clipped, and the error does not show it.
        close &= tl.max(point.step) < c.LONGEST_STEP
        if (count == options.budget) | (close & closing):
            g = less_mean(sample.b, scaling - sample.log_b)
            gap = tl.sum((point.marginal - sample.b) * g)
            excess = tl.abs(gap) / (loss_size * options.loss_tol)
            converged = (error <= options.tol) & (excess <= 1)
            # The gap is in proportion to the error. Torch goes on where float32 cannot close it.
            stopping_error = tl.minimum(error / excess * 0.5, options.tol)
            running = ~converged & (count < options.budget) & (stopping_error > c.ROUNDING)
            close = tl.full((), 0, tl.int1)
        closing = close & accepted
        running &= ~declined

        if running:
            if accepted:
                step = point.step
                if options.symmetric & ~closing:
                    step = _averaging_step(sample, scaling, potentials)
                history = accept(history, scaling + step, step * tl.sqrt(sample.b))
            else:
                history = reject(history)

            is_plausible = (error < c.COLD_ERROR) & (unexplained <= loss_size * c.WARM_RANGE_PAID)
            restarts = warm & ~is_plausible & (count == 1) & (options.budget > 2)
            warm &= ~restarts
            settled = (accepted & (error < stage_tol)) | (count - stage_start >= options.patience)
            new_scale = tl.where(settled, next_scale(scale, sample.final_scale), scale)
            new_scale = tl.where(restarts, cold_scale, new_scale)
            is_last_next = count == options.budget - 1  # the last iteration is always at reg
            new_scale = tl.where(is_last_next, sample.final_scale, new_scale)

            scaling = history.end
            least_dual = tl.full((), -c.INF, tl.float64)
            if restarts | (new_scale != scale):
                new_g = tl.where(restarts, 0.0, scaling - sample.log_b) * (new_scale / scale)
                scaling = centred(sample, new_g + sample.log_b)
                history = restart(history)
                scale = new_scale
                stage_start = count
                closing = tl.full((), 0, tl.int1)
            elif (history.length > 0) & ~closing & ~is_last_next:
                history, scaling = extrapolate(history)
                least_dual = point.dual - c.SLACK
    return LoopEnd(declined, scaling, error, count, converged, gap)


@triton.jit
def _screen(sample: ProgramSample, costs: TileCosts, mass_rtol: tl.tensor) -> tl.tensor:
    """Every status but ``NOT_CONVERGED``."""
    is_finite = sample.reg + sample.mass + sample.mass_b < c.INF
    valid = (costs.least > -c.INF) & (sample.reg > 0) & is_finite
    unequal = tl.abs(sample.mass - sample.mass_b) > mass_rtol * sample.mass
    status = tl.where(unequal, c.MASS_MISMATCH, 0) | tl.where(costs.paid == c.INF, c.INFEASIBLE, 0)
    status = tl.where((sample.mass == 0) | (sample.mass_b == 0), c.EMPTY, status)
    return tl.where(valid, status, c.INVALID)


@triton.jit
def _write_solution(sample: ProgramSample, outcome: LoopEnd, out: Result) -> None:
    """Write the potentials and the losses through the sample's pointers ``out``."""
    psi, _, v = split(sample, outcome.scaling)
    columns = TileColumns(across_tile(sample, psi), across_tile(sample, v), sample.final_scale)
    unit = 1 / sample.final_scale.to(tl.float64)
    offset = sample.reg * tl.log(sample.mass)
    linear = tl.zeros(sample.tile_rows.shape, tl.float64)
    row_terms = linear
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, columns)
        inside = rows.indices < sample.n
        paid = tl.where(rows.cost < c.INF, rows.kernel * columns.v * rows.cost, 0.0)
        linear += rows.a.to(tl.float64) * (row_sums(paid) / rows.sums)
        f = row_potentials(rows) * unit - offset
        row_terms += f * tl.load(sample.a_pointer + rows.indices, inside, 0.0)
        tl.store(out.f + rows.indices, tl.where(rows.a > 0, f, c.INF), inside)
        start += sample.tile_rows.shape[0]

    indices = tl.arange(0, sample.b.shape[0])
    g = (outcome.scaling - sample.log_b) * unit
    tl.store(out.g + indices, tl.where(sample.b > 0, g, c.INF), indices < sample.m)
    tl.store(out.linear, sample.mass * tl.sum(linear))
    per_mass = tl.sum(g * sample.given_b) / sample.mass_b + sample.reg * (sample.mass - 1)
    per_mass += tl.where(outcome.converged, 0.0, outcome.duality_gap * unit)  # the plan's own
    tl.store(out.regularized, tl.sum(row_terms) + sample.mass * per_mass)
    tl.store(out.error, outcome.error)


@triton.jit
def _write_unsolved(sample: ProgramSample, is_empty: tl.tensor, out: Result) -> None:
    potential = tl.where(is_empty, c.INF, float("nan"))
    start = sample.n * 0
    while start < sample.n:
        rows = start + sample.tile_rows
        tl.store(out.f + rows, potential, rows < sample.n)
        start += sample.tile_rows.shape[0]
    columns = tl.arange(0, sample.b.shape[0])
    tl.store(out.g + columns, potential, columns < sample.m)
    number = tl.where(is_empty, 0.0, float("nan"))
    tl.store(out.linear, number)
    tl.store(out.regularized, number)
    tl.store(out.error, number)


@triton.jit(do_not_specialize=c.PLAIN_INTEGERS)
def solve_samples(
    costs: tl.tensor,
    cost_stride: tl.int64,
    weights_a: tl.tensor,
    a_stride: tl.int64,
    weights_b: tl.tensor,
    b_stride: tl.int64,
    regs: tl.tensor,
    reg_stride: tl.int64,
    n: tl.int32,
    m: tl.int32,
    inits: tl.tensor,
    has_init: tl.int32,
    results: Result,
    declined: tl.tensor,
    budget: tl.int32,
    patience: tl.int32,
    tol: tl.float32,
    trial_tol: tl.float32,
    loss_tol: tl.float32,
    mass_rtol: tl.float32,
    symmetric: tl.int32,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Solve one sample in each program. A stride leads from one sample's input to the next's."""
    index = tl.program_id(0).to(tl.int64)
    sample = load_sample(
        costs + index * cost_stride,
        weights_a + index * a_stride,
        weights_b + index * b_stride,
        regs + index * reg_stride,
        n,
        m,
        GROUPS,
        ROWS,
        LANES,
    )
    out = Result(
        f=results.f + index * n,
        g=results.g + index * m,
        linear=results.linear + index,
        regularized=results.regularized + index,
        error=results.error + index,
        n_iter=results.n_iter + index,
        status=results.status + index,
        is_tuned=results.is_tuned + index,
    )
    options = LaunchOptions(
        budget=budget,
        patience=patience,
        tol=tl.full((), tol, tl.float32),
        trial_tol=tl.full((), trial_tol, tl.float32),
        loss_tol=tl.full((), loss_tol, tl.float32),
        symmetric=symmetric != 0,
    )
    own_costs = survey(sample)
    status = _screen(sample, own_costs, mass_rtol)
    solvable = (status == 0) | (status == c.MASS_MISMATCH)
    spread = (own_costs.largest - own_costs.least) * sample.final_scale
    is_too_flat = (spread > 0) & (spread < c.LEAST_SPREAD * c.LOG2_E)
    fits = solvable & scale_fits(sample) & ~is_too_flat

    iterations = tl.full((), 0, tl.int32)
    solved = tl.full((), 0, tl.int1)
    converged = tl.full((), 0, tl.int1)
    if fits:
        init = inits + index * m
        outcome = _iterate(sample, options, own_costs, init, has_init != 0, out.f)
        solved = ~outcome.declined
        if solved:
            _write_solution(sample, outcome, out)
            iterations = outcome.iterations
            converged = outcome.converged
    if ~solved:
        _write_unsolved(sample, status == c.EMPTY, out)
    tl.store(declined + index, solvable & ~solved)
    tl.store(out.is_tuned, True)
    tl.store(out.n_iter, iterations)
    tl.store(out.status, status | tl.where(solvable & ~converged, c.NOT_CONVERGED, 0))
