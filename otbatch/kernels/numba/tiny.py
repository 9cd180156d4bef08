"""The kernel that tries a batch of tiny samples in ``lanes``, before ``forward`` takes the rest."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...core.status import MASS_MISMATCH
from . import lanes
from .annealing import Options
from .blocks import GRID
from .components import KERNEL_MATRIX
from .forward import Outputs
from .inputs import Bins, Inputs, number, row
from .intake import is_too_flat, take_geometry
from .internals.annotations import Doubles2D, Indices, Reals, Reals2D
from .internals.references import by_reference
from .jit import kernel, routine, separate
from .lanes import SAMPLE_VECTORS, Group
from .sample import scale_of
from .scratch import Setting, Work, make_work
from .simd import LANES, Pointer, at, load, pointer, store
from .tiles import transpose_rows
from .turns import FIRST_TURN, next_turn

_LARGEST_SHIFT = 2.0**10  # of the least cost times scale: far below where distances round
_ROUNDINGS = 4  # without absorbing, the exponents round by this much more than the tightest tol

STAGED = SAMPLE_VECTORS * LANES  # numbers of one sample: its cost, and then its weights


class Waiting(NamedTuple):
    """Samples that wait for a group to fill."""

    staged: Reals2D
    """(8, STAGED)."""
    samples: Indices
    masses: Doubles2D
    """(8, 2)."""


def suits(inputs: Inputs, options: Options, tightest_tol: float) -> bool:
    """Whether to try a balanced batch with a cold start."""
    is_tiny = (
        inputs.kind != GRID and max(inputs.a.shape[1], inputs.b.shape[1]) <= lanes.LARGEST_SIDE
    )
    has_room = options.budget >= lanes.MOST_SWEEPS and options.tol >= _ROUNDINGS * tightest_tol
    return is_tiny and has_room and not options.symmetric  # whose own steps are quicker


def allocate(dtype: np.dtype) -> tuple[Any, Waiting]:
    """One thread's memory."""
    waiting = Waiting(
        np.zeros((LANES, STAGED), dtype), np.empty(LANES, np.int64), np.empty((LANES, 2))
    )
    return lanes.allocate(dtype), waiting


@separate
def _stage(work: Work, group: Group, waiting: Waiting, lane: int, bins: Bins, reg: float) -> bool:
    """Put a sample in this lane, unless it is outside the range of ``lanes``."""
    scale = scale_of(work, reg)
    if not (bins.mass + bins.mass_b + scale < math.inf and bins.n > 0 and bins.m > 0):
        return False
    costs = take_geometry(work)
    staged = row(waiting.staged, lane)
    for j in range(0, LANES * LANES, LANES):
        store(staged, j, load(work.cost, j))
    store(staged, LANES * LANES, load(work.a, 0))
    store(staged, LANES * LANES + LANES, load(work.b, 0))
    lightest = 1.0
    for j in range(bins.m):
        lightest = min(lightest, work.b[j])
    shift = np.floor(costs.least * scale)
    group.scale[lane], group.shift[lane] = scale, shift
    waiting.masses[lane, 0], waiting.masses[lane, 1] = bins.mass, bins.mass_b
    is_narrow = (
        costs.spread * scale <= lanes.WIDEST_RANGE and abs(costs.least) * scale < _LARGEST_SHIFT
    )
    is_plain = costs.usable and not costs.has_forbidden_pairs and not is_too_flat(work, costs, reg)
    return is_plain and is_narrow and lightest >= lanes.LIGHTEST


@routine
def _write_side(
    weights: Pointer, size: int, bits: Pointer, unit: float, offset: float, potential: Pointer
) -> float:
    """From one lane's potential on the bins with mass. Return its sum under the weights."""
    worth, place = 0.0, 0
    for k in range(size):
        potential[k] = math.inf
        if weights[k] > 0:
            potential[k] = bits[place] * unit + offset
            worth += weights[k] * potential[k]
            place += LANES
    return worth


@routine
def _deliver(
    group: Group, waiting: Waiting, lane: int, inputs: Inputs, options: Options, outputs: Outputs
) -> None:
    sample, mass, mass_b = waiting.samples[lane], waiting.masses[lane, 0], waiting.masses[lane, 1]
    reg, unit = number(inputs.reg, sample), 1 / (1.0 * group.scale[lane])
    a, b, f, g = (
        row(inputs.a, sample),
        row(inputs.b, sample),
        row(outputs.f, sample),
        row(outputs.g, sample),
    )
    offset = group.shift[lane] * unit - reg * math.log(mass)
    worth_a = _write_side(a, group.n, at(group.sums, lane), unit, offset, f)
    worth_b = _write_side(b, group.m, at(group.v, lane), unit, 0.0, g)
    outputs.regularized[sample] = worth_a + mass * (worth_b / mass_b + reg * (mass - 1))
    outputs.linear[sample] = mass * group.linear[lane]
    outputs.error[sample] = group.error[lane]
    outputs.n_iter[sample] = int(group.sweeps[lane])
    outputs.status[sample] = MASS_MISMATCH if abs(mass - mass_b) > options.mass_rtol * mass else 0


@kernel("tiny problems", needs=[KERNEL_MATRIX])
def try_samples(
    cursor: Indices,
    setting: Setting,
    memory: Reals,
    waiting: Waiting,
    options: Options,
    outputs: Outputs,
) -> bool:
    """Try the cursor's samples. Return True once there are no more.

    A sample that it leaves keeps an ``n_iter`` of 0.
    """
    inputs = setting.inputs
    group = by_reference(lanes.group_in(pointer(memory), inputs.a.shape[1], inputs.b.shape[1]))
    turn, count = FIRST_TURN, 0
    while True:
        turn = next_turn(cursor, setting, turn, 0)
        work = by_reference(make_work(setting, 0 if turn.is_over else turn.sample, turn.bins))
        if not turn.is_over:
            waiting.samples[count] = turn.sample
            count += _stage(work, group, waiting, count, turn.bins, number(inputs.reg, turn.sample))
        if count == LANES or (turn.is_over and count > 0):
            for j in range(0, STAGED, LANES):
                staged = at(pointer(waiting.staged), j)
                transpose_rows(staged, work.lanes, STAGED, at(group.cost, j * LANES), LANES)
            lanes.solve_group(group, options.tol, options.loss_tol, work.limits.eps)
            for lane in range(count):
                if group.error[lane] <= options.tol:
                    _deliver(group, waiting, lane, inputs, options, outputs)
            count = 0
        if turn.is_over:
            return turn.is_last
