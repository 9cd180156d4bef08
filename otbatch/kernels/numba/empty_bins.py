"""The kernel that gives empty rows their potentials, and a loss's gradient in their weights.

An empty row changes nothing else, so it is measured against the solved columns. The caller passes
a mask of those rows for ``a``, and transposes the problem to do the columns.
"""

import math
from typing import NamedTuple

from .blocks import LINEAR, REGULARIZED, clear
from .components import KERNEL_MATRIX
from .gradients import envelope_gradient
from .inputs import Bins, Inputs, number, row
from .intake import restore_light_columns, take_geometry
from .internals.annotations import DoublePointer, Doubles, Doubles2D, Flags, Indices
from .internals.references import by_reference
from .jit import kernel, routine, separate
from .marginals import mass_ratio
from .sample import absorb, find_row_costs, iteration, round_trip, scale_of, set_scaling
from .scratch import make_work
from .simd import LANES, as_float64, at, load, log2, store
from .turns import FIRST_TURN, next_turn
from .work import Context, Work


class EmptyBinsTask(NamedTuple):
    output: int
    """A loss, for its gradient, or else ``POTENTIALS``."""
    g: Doubles2D
    mass_b: Doubles
    """As the plan uses ``b``."""
    softness_a: float
    responses: Doubles2D
    """Of the columns, and the ``transform`` of the rows, as in ``gradients.WeightGradients``."""
    transform: Doubles2D
    results: Doubles2D
    """Only the empty rows are written."""
    declined: Flags


@routine
def _find_responses(work: Work, given: DoublePointer) -> None:
    """Set ``row_unknowns`` to each row's mean of its cost less the columns' responses."""
    find_row_costs(work)
    for i in range(0, work.n, LANES):
        store(work.row_unknowns, i, load(work.row_means, i))
    responses = work.shared
    for j in range(work.width):
        responses[j] = given[work.columns[j]]
    clear(work.row_offsets, work.n)
    round_trip(work, responses, 0.0, at(work.shared, work.width))
    for i in range(0, work.n, LANES):
        store(work.row_unknowns, i, load(work.row_unknowns, i) - load(work.row_means, i))


@separate
def _extend_sample(
    work: Work, inputs: Inputs, sample: int, bins: Bins, task: EmptyBinsTask
) -> None:
    g, reg = row(task.g, sample), number(inputs.reg, sample)
    if work.n == 0 or task.declined[sample]:
        return
    task.declined[sample], scale = True, scale_of(work, reg)
    if not (work.m > 0 and scale < math.inf and take_geometry(work).usable):
        return
    restore_light_columns(work, row(inputs.b, sample), bins.mass_b)
    set_scaling(work, g, scale)
    if not absorb(work, scale):
        return
    task.declined[sample] = False
    iteration(work, 0)
    if task.output == LINEAR:
        _find_responses(work, row(task.responses, sample))

    log_sums, results = work.row_factors, row(task.results, sample)
    for i in range(0, work.n, LANES):
        store(log_sums, i, log2(load(work.sums, i)))
    top = work.scaling[0] - work.psi[0] - work.log_v[0]  # which the kernel leaves out
    offset = top / scale + reg * math.log(number(task.mass_b, sample))
    for i in range(work.n):
        f = ((as_float64(work.phi[i]) - log_sums[i]) / scale - offset) / (1 + reg * task.softness_a)
        result = f
        if task.output == LINEAR:
            result = mass_ratio(f, task.softness_a) * work.row_unknowns[i]
        if task.output == REGULARIZED:
            result = envelope_gradient(f, task.softness_a, reg)
        if task.output == LINEAR or task.output == REGULARIZED:
            result = (result + task.transform[sample, 0]) * task.transform[sample, 1]
        results[work.rows[i]] = result
        task.declined[sample] |= not abs(result) < math.inf


@kernel("empty bins", needs=[KERNEL_MATRIX])
def extend_samples(cursor: Indices, context: Context, task: EmptyBinsTask) -> bool:
    """Do the cursor's samples. Return True once there are no more."""
    turn = FIRST_TURN
    while True:
        turn = next_turn(cursor, context, turn, 0)
        if turn.is_over:
            return turn.is_last
        work = by_reference(make_work(context, turn.sample, turn.bins))
        _extend_sample(work, context.inputs, turn.sample, turn.bins, task)
