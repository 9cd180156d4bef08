"""The kernel that solves a batch, one sample at a time."""

import math
from typing import Any, NamedTuple

from ...core.status import EMPTY, MASS_MISMATCH, NOT_CONVERGED
from . import grid
from .annealing import Options, Scales, cold_trial, near_spread, plan_scales, warm_trial
from .blocks import Limits, padded
from .intake import (
    NO_BINS,
    Bins,
    Inputs,
    are_defined,
    entry,
    number,
    row,
    take_geometry,
    take_weights,
    work_for,
)
from .jit import kernel, routine
from .loop import DECLINED, Outcome, is_plausible, iterate
from .sample import scale_of
from .scratch import Arrays, Work
from .simd import LANES, Pointer, at, load, log2, store, total
from .threads import PAIRS_PER_RETURN, claim
from .tiles import row_dots


class Outputs(NamedTuple):
    f: Any
    g: Any
    linear: Any
    regularized: Any
    error: Any
    n_iter: Any
    status: Any
    declined: Any


@routine
def _warm_start(work: Work, m: int, init: Pointer, scale: float, spread: float, reg: float) -> bool:
    """Add a plausible ``init`` to the cold scaling, or say no. An unknown entry starts lowest."""
    lowest, highest = math.inf, -math.inf
    for j in range(m):
        g = init[work.columns[j]]
        lowest = g if -math.inf < g < lowest else lowest
        highest = g if highest < g < math.inf else highest
    if not (lowest < math.inf and is_plausible(highest - lowest, spread, reg, 0.0)):
        return False
    for j in range(m):
        g = init[work.columns[j]]
        work.scaling[j] += (g - lowest) * scale if lowest < g < math.inf else 0.0
    return True


@routine
def _transport_cost(work: Work, lattice: Any, n: int, m: int, scale: float) -> float:
    """``<P, C>``. It overwrites the kernel."""
    result, width = 0.0, padded(m)
    if lattice is not None:
        grid.row_costs(work, lattice, n, m, work.row_factors)
        for i in range(n):
            result += work.a[i] * work.row_factors[i] / scale
    else:
        for i in range(0, n, LANES):
            block = at(work.kernel, i * width)
            for j in range(0, LANES * width, LANES):
                store(block, j, load(block, j) * load(work.cost, i * width + j))
            result += total(row_dots(block, width, work.v) * load(work.u, i))
    return result


@routine
def _clear_potentials(outputs: Outputs, sample: int) -> None:
    """Give every bin the potential of one that moves nothing."""
    f, g = row(outputs.f, sample), row(outputs.g, sample)
    for i in range(outputs.f.shape[1]):
        f[i] = math.inf
    for j in range(outputs.g.shape[1]):
        g[j] = math.inf


@routine
def _write_potentials(
    work: Work, inputs: Inputs, sample: int, bins: Bins, scale: float, outputs: Outputs
) -> float:
    """Write those of the bins with mass, and return the dual objective."""
    f, g = row(outputs.f, sample), row(outputs.g, sample)
    given_a, given_b = row(inputs.a, sample), row(inputs.b, sample)
    reg, unit, log_sums = number(inputs.reg, sample), 1 / scale, work.row_factors
    for i in range(0, bins.n, LANES):
        store(log_sums, i, log2(load(work.sums, i)))
    offset = reg * math.log(bins.mass)
    worth_a = worth_b = 0.0
    for i in range(bins.n):
        potential = (1.0 * work.phi[i] - log_sums[i]) * unit - offset
        f[work.rows[i]] = potential
        worth_a += potential * given_a[work.rows[i]]
    for j in range(bins.m):
        potential = (1.0 * work.psi[j] + work.log_v[j] - work.log_b[j]) * unit
        g[work.columns[j]] = potential
        worth_b += potential * given_b[work.columns[j]]
    return worth_a + bins.mass * (worth_b / bins.mass_b + reg * (bins.mass - 1))


@routine
def _run(
    work: Work,
    lattice: Any,
    inputs: Inputs,
    sample: int,
    bins: Bins,
    scale: float,
    inits: Any,
    options: Options,
) -> Outcome:
    """Load the cost of a sample that has mass on both sides, choose its start, and iterate."""
    costs = take_geometry(work, lattice, inputs, sample, bins, scale)
    if not costs.usable:
        return DECLINED
    reg, near = number(inputs.reg, sample), costs.spread
    scales = Scales(scale, scale, scale, near)
    if lattice is None and not options.symmetric:
        near = near_spread(work, bins.n, bins.m, costs.least, costs.spread, reg)
        scales = plan_scales(near, costs.spread, scale) if options.budget > 1 else scales
    trial = cold_trial(scales.first > scales.for_all_costs, 0)
    for j in range(bins.m):
        work.scaling[j] = work.log_b[j]
    if inits.size > 0 and _warm_start(work, bins.m, row(inits, sample), scale, costs.spread, reg):
        trial = warm_trial(near / reg)
    return iterate(work, lattice, bins.n, bins.m, scales, trial, options)


@routine
def _has_defined_points(work: Work, inputs: Inputs, sample: int, bins: Bins) -> bool:
    x, y = entry(inputs.x, inputs.x_index, sample), entry(inputs.y, inputs.y_index, sample)
    d = inputs.y.shape[2]
    return are_defined(x, work.rows, bins.n, d) and are_defined(y, work.columns, bins.m, d)


@kernel
def solve_samples(
    cursor: Any,
    arrays: Any,
    lattice: Any,
    limits: Any,
    input_fields: Any,
    inits: Any,
    option_fields: Any,
    output_fields: Any,
) -> bool:
    """Solve the cursor's samples. Return True once there are no more.

    The outputs but for ``f`` and ``g`` come as zeros. ``inits`` is empty if there is no warm start.
    """
    inputs, options, outputs = (
        Inputs(*input_fields),
        Options(*option_fields),
        Outputs(*output_fields),
    )
    work = work_for(inputs, Arrays(*arrays), Limits(*limits))
    bins, visited = NO_BINS, 0
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for sample in range(first, end):
            _clear_potentials(outputs, sample)
            bins = take_weights(work, inputs, sample, bins)
            scale = scale_of(work, number(inputs.reg, sample))
            is_valid = bins.mass + bins.mass_b + scale < math.inf
            is_empty = bins.n == 0 or bins.m == 0
            if is_valid and is_empty and _has_defined_points(work, inputs, sample, bins):
                outputs.status[sample] = EMPTY
                continue
            outcome = DECLINED
            if is_valid and not is_empty:
                outcome = _run(work, lattice, inputs, sample, bins, scale, inits, options)
            visited += (
                (outcome.sweeps + inputs.y.shape[2]) * (bins.n + LANES) * (bins.m + 4 * LANES)
            )
            outputs.declined[sample] = outcome.declined
            outputs.status[sample] = 0 if outcome.converged else NOT_CONVERGED
            if outcome.declined:
                continue

            linear = bins.mass * _transport_cost(work, lattice, bins.n, bins.m, scale)
            regularized = _write_potentials(work, inputs, sample, bins, scale, outputs)
            if not outcome.converged:  # the dual objective is then no plan's
                regularized += bins.mass * outcome.duality_gap / scale
            if abs(bins.mass - bins.mass_b) > options.mass_rtol * bins.mass:
                outputs.status[sample] |= MASS_MISMATCH
            outputs.linear[sample] = linear
            outputs.regularized[sample] = regularized
            outputs.error[sample] = outcome.error
            outputs.n_iter[sample] = outcome.sweeps
    return False
