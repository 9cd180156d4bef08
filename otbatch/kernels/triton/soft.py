"""The iteration of an unbalanced sample. ``sample`` defines the terms.

With the softness ``eps / rho`` of each side, the plan's row sums are in proportion to
``a * 2**(-rate * F)``, where F is the rows' undamped potential and ``rate`` is
``softness_a / (1 + softness_a)``. Its column sums are to be in proportion to
``b * 2**(-softness_b * x)``, where ``x = g * scale``. Both are kept at unit mass, which is the best
constant shift of ``algorithm.iteration``. A column whose mass is destroyed would underflow, so the
columns are summed in the log domain.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.problem import Result
from . import constants as c
from .sample import (
    Columns,
    Options,
    Outcome,
    Point,
    Sample,
    across_tile,
    are_exact,
    column_peaks,
    column_sums,
    load_rows,
    mean_costs,
    row_potentials,
    split,
    zero_tile,
)


class Rates(NamedTuple):
    """The marginals at one scale, in float64."""

    softness_a: tl.tensor
    softness_b: tl.tensor
    damping_a: tl.tensor
    damping_b: tl.tensor
    rate: tl.tensor


class Tilted(NamedTuple):
    """A side's unit weights, times ``2**(-rate * potential)``."""

    log_mass: tl.tensor
    mean: tl.tensor
    """Of the potential, under them."""


@triton.jit
def rates_at(sample: Sample, scale: tl.tensor) -> Rates:
    eps = c.LOG2_E / scale.to(tl.float64)
    softness_a = eps * sample.softness_a
    softness_b = eps * sample.softness_b
    damping_a = 1 / (1 + softness_a)
    return Rates(softness_a, softness_b, damping_a, 1 / (1 + softness_b), softness_a * damping_a)


@triton.jit
def is_in_range(sample: Sample) -> tl.tensor:
    """False if a weight would be raised, or if a penalty is too stiff for float64's logarithms."""
    is_raised = (sample.given_b > 0) & (sample.b <= c.LIGHTEST)
    start = sample.n * 0
    while start < sample.n:
        rows = start + tl.arange(0, sample.b.shape[0])
        given = tl.load(sample.a_pointer + rows, rows < sample.n, 0.0)
        is_raised |= (given > 0) & (given <= sample.mass * c.LIGHTEST)
        start += sample.b.shape[0]
    rates = rates_at(sample, sample.final)
    fits_a = (rates.softness_a == 0) | (rates.softness_a > c.LEAST_SOFTNESS)
    fits_b = (rates.softness_b == 0) | (rates.softness_b > c.LEAST_SOFTNESS)
    return (tl.max(tl.where(is_raised, 1, 0)) == 0) & fits_a & fits_b


@triton.jit
def first_target(sample: Sample, tol: tl.tensor, near: tl.tensor) -> tl.tensor:
    """The error at which the sample stops, as in ``algorithm.loop``."""
    softness = tl.maximum(sample.softness_a, sample.softness_b)
    share = tl.minimum((sample.reg * softness).to(tl.float32) * c.SOFT_AIM, 1.0)
    share = tl.where(near * softness > c.SOFT_RANGE, share, 1.0)
    return tl.maximum(share * tol, tl.minimum(tol, c.LEAST_SOFT_AIM))


@triton.jit
def _tilt_rows(sample: Sample, potentials: tl.tensor, rate: tl.tensor) -> Tilted:
    """From the pointer to F. As plain vectors, the rows share out the work in float64."""
    tl.debug_barrier()  # other threads wrote F
    least = tl.full((), c.FAR, tl.float64)
    mass = tl.full((), 0, tl.float64)
    moment = tl.full((), 0, tl.float64)
    start = sample.n * 0
    while start < sample.n:
        rows = start + tl.arange(0, sample.b.shape[0])
        given = tl.load(sample.a_pointer + rows, rows < sample.n, 0.0)
        f = tl.load(potentials + rows, given > 0, c.FAR)
        lower = tl.minimum(least, tl.min(f))
        terms = given * tl.exp2(rate * (lower - f))
        fading = tl.exp2(rate * (lower - least))
        mass = mass * fading + tl.sum(terms)
        moment = moment * fading + tl.sum(terms * f)
        least = lower
        start += sample.b.shape[0]
    tl.debug_barrier()  # and will write it again
    return Tilted(tl.log2(mass / sample.mass) - rate * least, moment / mass)


@triton.jit
def _tilt_columns(sample: Sample, x: tl.tensor, softness: tl.tensor) -> Tilted:
    least = tl.min(tl.where(sample.b > 0, x, c.FAR))
    terms = tl.where(sample.b > 0, sample.given_b * tl.exp2(softness * (least - x)), 0.0)
    mass = tl.sum(terms)
    return Tilted(tl.log2(mass / sample.mass_b) - softness * least, tl.sum(terms * x) / mass)


@triton.jit
def _soft_mean(side: Tilted, rate: tl.tensor) -> tl.tensor:
    """The side's term in a number that rises with the dual objective at its best shift."""
    return tl.where(rate > 0, -side.log_mass / rate, side.mean)


@triton.jit
def _best_shift(sample: Sample, rates: Rates, rows: Tilted, columns: Tilted) -> tl.tensor:
    """What is added to ``x`` for the two sides' true masses to agree."""
    log_mass_b = tl.log2(sample.mass_b)
    gap = log_mass_b * rates.damping_a + columns.log_mass - tl.log2(sample.mass) - rows.log_mass
    return gap / (rates.rate + rates.softness_b)


@triton.jit
def iteration(
    sample: Sample,
    options: Options,
    scaling: tl.tensor,
    scale: tl.tensor,
    potentials: tl.tensor,
    level: tl.tensor,
) -> Point:
    """An iteration, which also writes F to the pointer ``potentials``.

    Args:
        level: The last iteration's. Taking it off keeps the exponents that matter small.
    """
    rates = rates_at(sample, scale)
    psi, fraction, v = split(sample, scaling)
    columns = Columns(across_tile(sample, psi), across_tile(sample, v), scale)
    received = zero_tile(sample)
    peaks = received - c.FAR
    largest_phi = tl.zeros(sample.tile_rows.shape, tl.float32)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, columns)
        f = row_potentials(rows)
        tl.store(potentials + rows.indices, f, rows.indices < sample.n)
        offsets = tl.log2(tl.maximum(rows.a, c.TINY) / rows.sums)
        offsets -= (rates.rate * f + level).to(tl.float32)
        logs = rows.exponent + offsets[None, :, None]
        higher = tl.maximum(peaks, logs)
        received = received * tl.exp2(peaks - higher) + tl.exp2(logs - higher)
        peaks = higher
        largest_phi = tl.maximum(largest_phi, tl.abs(rows.phi))
        start += sample.tile_rows.shape[0]
    tops = column_peaks(sample, peaks)
    sums = column_sums(sample, received * tl.exp2(peaks - across_tile(sample, tops)))

    live = sample.b > 0
    x = scaling - sample.log_b
    tilted_rows = _tilt_rows(sample, potentials, rates.rate)
    tilted_columns = _tilt_columns(sample, x, rates.softness_b)
    log_marginal = tops + (level - tilted_rows.log_mass) + (tl.log2(sums) + fraction)
    log_target = sample.log_b - rates.softness_b * x - tilted_columns.log_mass
    step = tl.where(live, rates.damping_b * (log_target - log_marginal), 0.0).to(tl.float32)

    shift = _best_shift(sample, rates, tilted_rows, tilted_columns)
    mean_f = rates.damping_a * (tilted_rows.mean - tl.log2(sample.mass_b) - shift)
    rounded = tl.sum(tl.where(live, sample.b * tl.abs(tops), 0.0)) * rates.damping_b.to(tl.float32)
    return Point(
        marginal=tl.where(live, tl.exp2(log_marginal.to(tl.float32)), 0.0),
        target=tl.where(live, tl.exp2(log_target.to(tl.float32)), 0.0),
        step=step,
        error=tl.sum(sample.b * tl.abs(tl.exp2(-step) - 1)),
        noise=rounded * c.EPSILON,
        value=_soft_mean(tilted_rows, rates.rate) + _soft_mean(tilted_columns, rates.softness_b),
        loss=mean_f + tilted_columns.mean + shift,
        level=tilted_rows.log_mass,
        exact=are_exact(largest_phi, psi, options.largest_shift),
    )


@triton.jit
def penalty(sample: Sample, point: Point) -> tl.tensor:
    """``rho KL(column sums, targets)`` in bits. It is of second order, so it needs float64."""
    rates = rates_at(sample, sample.final)
    logs = tl.minimum(-point.step / rates.damping_b, c.LARGEST_BITS) / c.LOG2_E
    divergence = tl.sum(point.target * (tl.exp(logs) * (logs - 1) + 1))
    return (tl.maximum(divergence, 0.0) * c.LOG2_E / rates.softness_b).to(tl.float32)


@triton.jit
def _dual_term(
    mass: tl.tensor, moved: tl.tensor, mean: tl.tensor, softness: tl.tensor
) -> tl.tensor:
    """A side's, in bits. Under a hard constraint it is the mass times the mean potential."""
    return tl.where(softness > 0, (mass - moved) * c.LOG2_E / softness, mass * mean)


@triton.jit
def write_solution(sample: Sample, outcome: Outcome, out: Result) -> tl.tensor:
    """As for a balanced sample; ``out.f`` holds the last F. False if the plan's mass is huge."""
    rates = rates_at(sample, sample.final)
    x = outcome.scaling - sample.log_b
    tilted_rows = _tilt_rows(sample, out.f, rates.rate)
    tilted_columns = _tilt_columns(sample, x, rates.softness_b)
    shift = _best_shift(sample, rates, tilted_rows, tilted_columns)
    offset = tl.log2(sample.mass_b) + shift
    log_moved = tl.log2(sample.mass) + tilted_rows.log_mass + rates.rate * offset
    moved = tl.exp2(log_moved)

    psi, _, v = split(sample, outcome.scaling)
    columns = Columns(across_tile(sample, psi), across_tile(sample, v), sample.final)
    unit = 1 / sample.final.to(tl.float64)
    linear = tl.zeros(sample.tile_rows.shape, tl.float64)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, columns)
        f = row_potentials(rows)
        shares = rows.a * tl.exp2((-rates.rate * f - tilted_rows.log_mass).to(tl.float32))
        linear += tl.where(rows.a > 0, shares.to(tl.float64) * mean_costs(rows, columns), 0.0)
        f = tl.where(rows.a > 0, rates.damping_a * (f - offset) * unit, c.INF)
        tl.store(out.f + rows.indices, f, rows.indices < sample.n)
        start += sample.tile_rows.shape[0]

    indices = tl.arange(0, sample.b.shape[0])
    tl.store(out.g + indices, tl.where(sample.b > 0, (x + shift) * unit, c.INF), indices < sample.m)
    dual = _dual_term(sample.mass, moved, tilted_rows.mean - offset, rates.softness_a)
    dual += _dual_term(sample.mass_b, moved, tilted_columns.mean + shift, rates.softness_b)
    dual += moved * tl.where(outcome.converged, 0.0, outcome.duality_gap)  # the plan's own
    tl.store(out.regularized, dual * unit + sample.reg * (sample.mass * sample.mass_b - moved))
    tl.store(out.linear, moved * tl.sum(linear))
    tl.store(out.error, outcome.error)
    return log_moved < c.LARGEST_BITS
