"""The kernel of the plan, its logarithm and its products. It holds one block of rows at a time."""

import math
from typing import NamedTuple

from .blocks import (
    APPLY,
    APPLY_TRANSPOSED,
    LOG2_E,
    LOG_PLAN,
    PLAN,
    PRODUCT,
    choose_shifts,
    clear,
    exponentiate,
    fill,
    padded,
)
from .inputs import Bins, Inputs, number, row
from .intake import restore_light_columns, take_log_b
from .internals.annotations import Doubles2D, Flags, Indices, Reals3D
from .internals.references import by_reference
from .jit import kernel, routine, separate
from .marginals import mass_ratio
from .pairs import (
    add_to_points,
    are_measurable,
    fill_costs,
    gather,
    gather_x,
    gather_y,
    write_rows,
)
from .passes import add_up, in_parts, own_copy, part_of
from .point_gradients import multiply_columns, multiply_rows
from .rounding import finite_logs
from .sample import are_shifts_exact, scale_of, set_scaling, split_scaling
from .scratch import make_work, points_in
from .simd import LANES, Pointer, as_float64, at, exp2, filled, fma, load, log2, store
from .spare import set_rows
from .tiles import row_dots
from .turns import FIRST_TURN, next_turn
from .work import Context, Points, Work, has_points


class PlanTask(NamedTuple):
    output: int
    f: Doubles2D
    g: Doubles2D
    softness_a: float
    values: Reals3D
    """What the plan is applied to. For a matrix they have no channels."""
    results: Reals3D
    declined: Flags


class _SampleOutput(NamedTuple):
    """The output that is wanted of one sample, and what it is computed from."""

    output: int
    a: Pointer
    f: Pointer
    softness_a: float
    values: Points
    """What the plan is applied to, as points on the side that the product sums over."""
    result: Pointer
    stride: int
    """The length of a row of the result."""


@routine
def _scale_to_plan(work: Work, wanted: _SampleOutput, i: int, block: Pointer) -> None:
    """Turn the kernel's block into the plan's."""
    for k in range(LANES):
        place, entries = work.rows[i + k], at(block, k * work.width)
        mass = (
            wanted.a[place] * mass_ratio(wanted.f[place], wanted.softness_a)
            if i + k < work.n
            else 0.0
        )
        inverse, masses = filled(block, 1.0) / work.sums[i + k], filled(block, mass)
        for j in range(0, work.width, LANES):
            store(entries, j, load(entries, j) * load(work.v, j) * inverse * masses)


@routine
def _fill_logs(work: Work, wanted: _SampleOutput, i: int, cost: Pointer, block: Pointer) -> None:
    store(work.row_factors, i, log2(load(work.sums, i)))
    for k in range(LANES):
        place, start = work.rows[i + k], k * work.width
        log_mass = math.log(as_float64(wanted.a[place])) - wanted.f[place] * wanted.softness_a
        offset, phi = filled(block, log_mass - work.row_factors[i + k] / LOG2_E), work.phi[i + k]
        for j in range(0, work.width, LANES):
            exponent = fma(load(cost, start + j), -work.scale[0], load(work.psi, j) + phi)
            logs = (exponent + load(work.log_v, j)) * (1 / LOG2_E) + offset
            logs = finite_logs(logs, load(cost, start + j), work.scale[0], work.limits)
            store(block, start + j, logs)


@in_parts
def _evaluate(work: Work, index: int, wanted: _SampleOutput) -> None:
    part, width, scale = part_of(work, index), work.width, work.scale[0]
    cost, block = own_copy(part, work.cost), own_copy(part, work.kernel)
    if wanted.output == APPLY_TRANSPOSED:
        clear(own_copy(part, wanted.values.gradients_y), wanted.stride * width)
    for i in range(part.first, part.end, LANES):
        fill_costs(work, i, cost)
        if work.is_partial:  # `set_rows` has set the shifts and the sums
            exponentiate(cost, block, width, scale, at(work.phi, i), work.psi)
        else:
            store(work.phi, i, choose_shifts(cost, width, scale, work.psi, work.limits.eps))
            exponentiate(cost, block, width, scale, at(work.phi, i), work.psi)
            store(work.sums, i, row_dots(block, width, work.v))
        if wanted.output == LOG_PLAN:
            _fill_logs(work, wanted, i, cost, block)
        else:
            _scale_to_plan(work, wanted, i, block)

        if wanted.output in (PLAN, LOG_PLAN):
            write_rows(work, i, block, wanted.result, wanted.stride, False)
        elif wanted.output == APPLY:
            sums, tile = own_copy(part, wanted.values.gradients_x), own_copy(part, work.tile)
            multiply_rows(block, width, wanted.values.y, wanted.stride, sums)
            places, count = at(work.rows, i), min(LANES, work.n - i)
            add_to_points(
                sums, LANES, wanted.stride, places, count, wanted.result, tile, work.lanes
            )
        else:
            x = at(wanted.values.x, i * wanted.stride)
            multiply_columns(
                block, width, x, wanted.stride, own_copy(part, wanted.values.gradients_y)
            )


@routine
def _take_values(work: Work, task: PlanTask, sample: int) -> Points:
    given, channels = row(task.values, sample), task.values.shape[2]
    values = points_in(work.spare, PRODUCT, given, given, channels, padded(work.n), work.width)
    if task.output == APPLY:
        gather_y(work, values)
    elif task.output == APPLY_TRANSPOSED:
        gather_x(work, values)
    return values


@routine
def _deliver_columns(work: Work, wanted: _SampleOutput) -> None:
    width, sums = work.width, wanted.values.gradients_y
    add_up(work, sums, wanted.stride * width)
    for j in range(0, width, LANES):
        places, count = at(work.columns, j), min(LANES, work.m - j)
        add_to_points(
            at(sums, j), width, wanted.stride, places, count, wanted.result, work.tile, work.lanes
        )


@separate
def _evaluate_sample(work: Work, inputs: Inputs, sample: int, bins: Bins, task: PlanTask) -> bool:
    """Return False if the sample must be declined."""
    f, g, result = row(task.f, sample), row(task.g, sample), row(task.results, sample)
    _, height, stride = task.results.shape
    if task.output in (APPLY, APPLY_TRANSPOSED) or work.n * work.m < height * stride:
        fill(result, height * stride, -math.inf if task.output == LOG_PLAN else 0.0)
    scale = scale_of(work, number(inputs.reg, sample))
    if math.isnan(g[0] + scale) or work.n == 0 or work.m == 0:
        return not math.isnan(g[0] + scale)

    take_log_b(work)
    restore_light_columns(work, row(inputs.b, sample), bins.mass_b)
    set_scaling(work, g, scale)
    range_of_psi = split_scaling(work)
    for j in range(0, work.width, LANES):
        store(work.v, j, exp2(load(work.log_v, j)))
    if work.is_partial:  # its row sums are not known beforehand
        set_rows(work, f, scale)
    if has_points(work):
        gather(work, work.points)
    values = _take_values(work, task, sample)
    wanted = _SampleOutput(
        task.output, row(inputs.a, sample), f, task.softness_a, values, result, stride
    )
    _evaluate(work, by_reference(wanted))
    if task.output == APPLY_TRANSPOSED:
        _deliver_columns(work, wanted)
    return are_shifts_exact(work, range_of_psi) and are_measurable(work)


@kernel("the plan and its products")
def evaluate_samples(cursor: Indices, context: Context, task: PlanTask) -> bool:
    """Do the cursor's samples. Return True once there are no more."""
    turn = FIRST_TURN
    while True:
        turn = next_turn(cursor, context, turn, 0)
        if turn.is_over:
            return turn.is_last
        work = by_reference(make_work(context, turn.sample, turn.bins))
        is_done = _evaluate_sample(work, context.inputs, turn.sample, turn.bins, task)
        task.declined[turn.sample] = not is_done
