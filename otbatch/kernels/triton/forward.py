"""The annealed, accelerated iteration: one launch solves a batch. See ``sample`` for the terms."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.problem import Result
from . import constants as c
from . import soft
from .anderson import accept, extrapolate, new_history, reject, restart
from .annealing import Survey, advance, begin, near_spread, survey
from .sample import (
    Columns,
    Options,
    Outcome,
    Point,
    Sample,
    across_tile,
    are_exact,
    centred,
    column_sums,
    less_mean,
    load_rows,
    load_sample,
    mean_costs,
    row_potentials,
    scale_fits,
    split,
    zero_tile,
)


class Gap(NamedTuple):
    duality: tl.tensor
    """The plan's objective less the dual one."""
    excess: tl.tensor
    """The losses' error over what is allowed. It is in proportion to the marginals' error."""
    rounding: tl.tensor
    """What the rounding of the costs may add to that."""


@triton.jit
def _iteration(
    sample: Sample, options: Options, scaling: tl.tensor, scale: tl.tensor, potentials: tl.tensor
) -> Point:
    """An iteration. That of a self term also writes ``f * scale`` to the pointer ``potentials``."""
    psi, _, v = split(sample, scaling)
    columns = Columns(across_tile(sample, psi), across_tile(sample, v), scale)
    received = zero_tile(sample)
    worth = tl.zeros(sample.tile_rows.shape, tl.float64)
    largest_phi = tl.zeros(sample.tile_rows.shape, tl.float32)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, columns)
        received += rows.kernel * (rows.a / rows.sums)[None, :, None]
        f = row_potentials(rows)
        worth += rows.a * f
        largest_phi = tl.maximum(largest_phi, tl.abs(rows.phi))
        if options.symmetric:
            tl.store(potentials + rows.indices, f, rows.indices < sample.n)
        start += sample.tile_rows.shape[0]
    marginal = tl.maximum(column_sums(sample, received) * v, c.TINY)
    value = tl.sum(worth) + tl.sum(sample.b * (scaling - sample.log_b))
    return Point(
        marginal=marginal,
        target=sample.b,
        step=tl.where(sample.b > 0, tl.log2(sample.b / marginal), 0.0),
        error=tl.sum(tl.abs(marginal - sample.b)),
        noise=tl.full((), 0, tl.float32),
        value=value,
        loss=value,
        level=tl.full((), 0, tl.float64),
        exact=are_exact(largest_phi, psi, options.largest_shift),
    )


@triton.jit
def _loss_size(point: Point) -> tl.tensor:
    return tl.abs(point.loss).to(tl.float32) + c.LOG2_E


@triton.jit
def _measure_gap(
    sample: Sample, options: Options, scaling: tl.tensor, point: Point, SOFT: tl.constexpr
) -> Gap:
    g = less_mean(point.target, scaling - sample.log_b)
    duality = tl.sum((point.marginal - point.target) * g)
    size = tl.abs(duality)
    allowed = _loss_size(point) * options.loss_tol
    if SOFT:  # noqa: SIM102 (this one is decided at compile time)
        if sample.softness_b > 0:
            duality = soft.penalty(sample, point)
            size = tl.maximum(size, tl.sqrt(duality * allowed))
    # A column pays about |g| + the loss, and the rounding of that misplaces a share of its mass.
    misplaced = point.target * (tl.abs(g) + _loss_size(point)) * options.cost_rounding
    rounding = tl.sqrt(tl.sum((misplaced * g) * (misplaced * g)))
    return Gap(duality, size / allowed, rounding / allowed)


@triton.jit
def _averaging_step(
    sample: Sample, scaling: tl.tensor, potentials: tl.tensor, SOFT: tl.constexpr
) -> tl.tensor:
    """Half of ``f - g``, less a constant. On a self term it converges in a few iterations."""
    tl.debug_barrier()  # other threads wrote f
    f = tl.load(potentials + tl.arange(0, sample.b.shape[0]), sample.b > 0, 0.0)
    tl.debug_barrier()  # and will write it again
    if SOFT:
        f *= soft.rates_at(sample, sample.final).damping_a
    return less_mean(sample.b, f - (scaling - sample.log_b)) / 2


@triton.jit
def _warm_start(sample: Sample, init: tl.tensor, given: tl.tensor, whole: tl.tensor) -> tuple:
    """Whether to start from ``init``, and the first ``g * scale``. An unknown entry is lowest."""
    g = tl.full(sample.b.shape, c.INF, tl.float64)
    if given:
        g = tl.load(init + tl.arange(0, sample.b.shape[0]), sample.b > 0, c.INF)
    known = tl.abs(g) < c.INF
    lowest = tl.min(tl.where(known, g, c.INF))
    g = tl.where(known, g - lowest, 0.0)
    warm = (lowest < c.INF) & (tl.max(g) <= (whole + sample.reg) * c.WARM_RANGE)
    return warm, tl.where(warm, g * sample.final, 0.0)


@triton.jit
def _iterate(
    sample: Sample,
    options: Options,
    costs: Survey,
    init: tl.tensor,
    has_init: tl.tensor,
    potentials: tl.tensor,
    SOFT: tl.constexpr,
) -> Outcome:
    whole = costs.largest - costs.least
    near = near_spread(sample, costs)
    warm, first_g = _warm_start(sample, init, has_init, whole)
    # The part of a warm start's range that the near costs do not explain must be paid in the loss.
    unexplained = tl.max(first_g).to(tl.float32) - (near * sample.final + c.LOG2_E) * c.WARM_RANGE
    anneals = (options.budget > 1) & ~options.symmetric
    stage, trial = begin(near, whole, sample.final, anneals, warm)
    scaling = centred(sample, first_g + sample.log_b)
    history = new_history(scaling)

    count = tl.full((), 0, tl.int32)
    error = tl.full((), 0, tl.float32)
    gap = tl.full((), 0, tl.float32)
    target = soft.first_target(sample, options.tol, near) if SOFT else options.tol
    level = tl.full((), 0, tl.float64)
    value_to_reach = tl.full((), -c.INF, tl.float64)  # an iteration below this undoes its step
    closing = tl.full((), 0, tl.int1)  # within the target, with one plain step to go
    converged = tl.full((), 0, tl.int1)
    declined = tl.full((), 0, tl.int1)
    running = tl.full((), 1, tl.int1)
    while running:
        if SOFT:
            point = soft.iteration(sample, options, scaling, stage.scale, potentials, level)
            level = point.level
        else:
            point = _iteration(sample, options, scaling, stage.scale, potentials)
        count += 1
        error = point.error
        accepted = point.value >= value_to_reach
        is_within = error <= tl.maximum(target, point.noise)
        close = (stage.scale == sample.final) & is_within & (options.tol > 0)
        # If the sum of a tiny column underflows, its step is clipped, and the error does not show
        # it. An unbalanced iteration sums the columns in the log domain.
        if not SOFT:
            close &= tl.max(point.step) < c.LONGEST_STEP
        declined = ~point.exact
        if (count == options.budget) | (close & closing):
            measured = _measure_gap(sample, options, scaling, point, SOFT)
            gap = measured.duality
            declined |= measured.rounding > 1
            converged = (error <= options.tol) & (measured.excess <= 1)
            # Aim at the error that the loss needs. One that is all rounding is left to torch.
            target = tl.minimum(error / measured.excess * 0.5, options.tol)
            is_in_reach = target > tl.maximum(point.noise, c.ROUNDING)
            running = ~converged & (count < options.budget) & is_in_reach
            close = tl.full((), 0, tl.int1)
        closing = close & accepted
        running &= ~declined

        if running:
            if accepted:
                step = point.step
                if options.symmetric & ~closing:
                    step = _averaging_step(sample, scaling, potentials, SOFT)
                history = accept(history, scaling + step, step * tl.sqrt(sample.b))
            else:
                history = reject(history)

            is_explained = unexplained <= _loss_size(point) * c.WARM_RANGE_PAID
            is_fair_start = (error < c.COLD_ERROR) & is_explained
            scale = stage.scale
            stage, trial, restarts = advance(
                stage, trial, options, sample.final, count, error, accepted, is_fair_start
            )

            scaling = history.end
            value_to_reach = tl.full((), -c.INF, tl.float64)
            if stage.start == count:  # a new stage
                # Unlike the other engines, this does not extrapolate between reheated stages:
                # float32 declines all but a few of those.
                g = tl.where(restarts, 0.0, scaling - sample.log_b) * (stage.scale / scale)
                scaling = centred(sample, g + sample.log_b)
                history = restart(history)
                closing = tl.full((), 0, tl.int1)
            elif (history.length > 0) & ~closing & (count < options.budget - 1):
                history, scaling = extrapolate(history)
                value_to_reach = point.value - c.SLACK
    return Outcome(declined, scaling, error, count, converged, gap)


@triton.jit
def _screen(sample: Sample, costs: Survey, mass_rtol: tl.tensor) -> tl.tensor:
    """Every status but ``NOT_CONVERGED``."""
    is_finite = sample.reg + sample.mass + sample.mass_b < c.INF
    valid = (costs.least > -c.INF) & (sample.reg > 0) & is_finite
    unequal = tl.abs(sample.mass - sample.mass_b) > mass_rtol * sample.mass
    status = tl.where(unequal, c.MASS_MISMATCH, 0) | tl.where(costs.paid == c.INF, c.INFEASIBLE, 0)
    status = tl.where((sample.mass == 0) | (sample.mass_b == 0), c.EMPTY, status)
    return tl.where(valid, status, c.INVALID)


@triton.jit
def _write_solution(sample: Sample, outcome: Outcome, out: Result) -> None:
    """Write the potentials and the losses through the sample's pointers ``out``."""
    psi, _, v = split(sample, outcome.scaling)
    columns = Columns(across_tile(sample, psi), across_tile(sample, v), sample.final)
    unit = 1 / sample.final.to(tl.float64)
    offset = sample.reg * tl.log(sample.mass)
    linear = tl.zeros(sample.tile_rows.shape, tl.float64)
    worth = linear
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, columns)
        inside = rows.indices < sample.n
        linear += rows.a.to(tl.float64) * mean_costs(rows, columns)
        f = row_potentials(rows) * unit - offset
        worth += f * tl.load(sample.a_pointer + rows.indices, inside, 0.0)
        tl.store(out.f + rows.indices, tl.where(rows.a > 0, f, c.INF), inside)
        start += sample.tile_rows.shape[0]

    indices = tl.arange(0, sample.b.shape[0])
    g = (outcome.scaling - sample.log_b) * unit
    tl.store(out.g + indices, tl.where(sample.b > 0, g, c.INF), indices < sample.m)
    tl.store(out.linear, sample.mass * tl.sum(linear))
    per_mass = tl.sum(g * sample.given_b) / sample.mass_b + sample.reg * (sample.mass - 1)
    per_mass += tl.where(outcome.converged, 0.0, outcome.duality_gap * unit)  # the plan's own
    tl.store(out.regularized, tl.sum(worth) + sample.mass * per_mass)
    tl.store(out.error, outcome.error)


@triton.jit
def _write_unsolved(sample: Sample, is_empty: tl.tensor, out: Result) -> None:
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
    softness_a: tl.float32,
    softness_b: tl.float32,
    largest_shift: tl.float32,
    cost_rounding: tl.float32,
    inits: tl.tensor,
    has_init: tl.int32,
    results: Result,
    declined: tl.tensor,
    budget: tl.int32,
    patience: tl.int32,
    trial_patience: tl.int32,
    tol: tl.float32,
    trial_tol: tl.float32,
    loss_tol: tl.float32,
    mass_rtol: tl.float32,
    least_spread: tl.float32,
    symmetric: tl.int32,
    SOFT: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Solve one sample in each program. A stride leads from one sample's input to the next's.

    Args:
        SOFT: Whether the samples are unbalanced.
    """
    index = tl.program_id(0).to(tl.int64)
    sample = load_sample(
        costs + index * cost_stride,
        weights_a + index * a_stride,
        weights_b + index * b_stride,
        regs + index * reg_stride,
        n,
        m,
        softness_a,
        softness_b,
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
    options = Options(
        budget=budget,
        patience=patience,
        trial_patience=trial_patience,
        tol=tl.full((), tol, tl.float32),
        trial_tol=tl.full((), trial_tol, tl.float32),
        loss_tol=tl.full((), loss_tol, tl.float32),
        largest_shift=tl.full((), largest_shift, tl.float32),
        cost_rounding=tl.full((), cost_rounding, tl.float32),
        symmetric=symmetric != 0,
    )
    own_costs = survey(sample)
    status = _screen(sample, own_costs, mass_rtol)
    solvable = (status == 0) | (status == c.MASS_MISMATCH)
    spread = (own_costs.largest - own_costs.least) * sample.final
    is_too_flat = (spread > 0) & (spread < least_spread * c.LOG2_E)
    fits = solvable & scale_fits(sample) & ~is_too_flat
    if SOFT:  # a sample with mass that has nowhere to go is declined
        fits &= soft.is_in_range(sample)
        solvable = status != c.INVALID
        status &= c.INVALID

    iterations = tl.full((), 0, tl.int32)
    solved = tl.full((), 0, tl.int1)
    converged = tl.full((), 0, tl.int1)
    if fits:
        init = inits + index * m
        outcome = _iterate(sample, options, own_costs, init, has_init != 0, out.f, SOFT)
        solved = ~outcome.declined
        if solved:
            if SOFT:
                solved = soft.write_solution(sample, outcome, out)
            else:
                _write_solution(sample, outcome, out)
            iterations = outcome.iterations
            converged = outcome.converged & solved
    if ~solved:
        _write_unsolved(sample, status == c.EMPTY, out)
    tl.store(declined + index, solvable & ~solved)
    tl.store(out.is_tuned, True)
    tl.store(out.n_iter, iterations)
    tl.store(out.status, status | tl.where(solvable & ~converged, c.NOT_CONVERGED, 0))
