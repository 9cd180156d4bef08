"""The two backward kernels: the general adjoint, and the whole rule for the two losses."""

import math
from typing import Any, NamedTuple

from .adjoint import conjugate_gradients, load_plan, make_shares, solve_linear
from .blocks import DENSE, SQEUCLIDEAN, Limits, padded, zero
from .gradients import add_forces, add_moments, add_to_matrix, is_compact
from .intake import NO_BINS, Bins, Inputs, entry, number, row, take_weights, work_for
from .jit import kernel, routine
from .sample import scale_of
from .scratch import Arrays, System, Work, system_in
from .simd import LANES, Pointer, at, filled, load, store
from .threads import PAIRS_PER_RETURN, claim

_SET_UP = 4  # sweeps' worth of work on a sample before its system is solved


class Task(NamedTuple):
    """What to differentiate."""

    f: Any
    g: Any
    seeds: Any
    of_linear: bool
    """Whether the loss is ``linear``, and not ``regularized``."""
    budget: int
    tol: float
    must_converge: bool
    """Whether to decline a sample whose residual stays above ``tol``."""


class Outputs(NamedTuple):
    """They come filled with zeros. The two gradients are empty if they are not wanted."""

    in_a: Any
    in_b: Any
    residual: Any
    declined: Any


class Target(NamedTuple):
    """Where the gradient in one of the cost's tensors is added. It is empty if not wanted."""

    entries: Any
    indices: Any
    must_clear: bool
    """Whether each sample has an uninitialised entry of its own."""


@routine
def _is_solved(work: Work, bins: Bins, g: Pointer) -> bool:
    """False for a sample that failed, or is empty."""
    return bins.n > 0 and bins.m > 0 and g[work.columns[0]] < math.inf


@routine
def _pairs_visited(inputs: Inputs, bins: Bins, steps: int) -> int:
    return (steps + _SET_UP + inputs.y.shape[2]) * (bins.n + LANES) * (bins.m + 4 * LANES)


@kernel
def solve_systems(
    cursor: Any,
    arrays: Any,
    lattice: Any,
    limits: Any,
    input_fields: Any,
    potentials_g: Any,
    rights: Any,
    budget: int,
    tol: float,
    solutions: Any,
) -> bool:
    """``Engine.solve_system`` for the cursor's samples. Return True once there are no more."""
    inputs = Inputs(*input_fields)
    work = work_for(inputs, Arrays(*arrays), Limits(*limits))
    bins, visited = NO_BINS, 0
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for sample in range(first, end):
            bins = take_weights(work, inputs, sample, bins)
            g, scale = row(potentials_g, sample), scale_of(work, number(inputs.reg, sample))
            if not _is_solved(work, bins, g):
                continue
            if not load_plan(work, lattice, inputs, sample, bins, g, scale):
                continue
            width = padded(bins.m)
            system = system_in(work, width)
            if lattice is None:
                make_shares(work, system, bins.n, width)
            right, solution = row(rights, sample), row(solutions, sample)
            for j in range(width):
                system.residual[j] = right[work.columns[j]] if j < bins.m else 0.0
            norm, steps = conjugate_gradients(work, system, lattice, bins.n, bins.m, budget, tol)
            if norm <= tol:
                for j in range(bins.m):
                    solution[work.columns[j]] = system.unknowns[j]
            visited += _pairs_visited(inputs, bins, steps)
    return False


@routine
def _write_slopes(
    work: Work, system: System, inputs: Inputs, sample: int, bins: Bins, task: Task, out: Outputs
) -> None:
    """The gradients in the weights, on the bins with mass.

    Before the rescaling of b, each is the bin's potential plus ``reg`` times a shift. That is
    ``mass - 1`` for ``regularized``, and the system's unknown for ``linear``. The system is posed
    at unit mass, where the rows' ``log K`` is larger by ``log(mass)``.
    """
    f, g, given_b = row(task.f, sample), row(task.g, sample), row(inputs.b, sample)
    in_a, in_b = row(out.in_a, sample), row(out.in_b, sample)
    reg, seed = number(inputs.reg, sample), number(task.seeds, sample)
    slopes_b = work.scaling  # the plan has been built from it

    mean = 0.0  # through the rescaling of b
    for j in range(bins.m):
        shift = system.unknowns[j] if task.of_linear else bins.mass - 1
        slopes_b[j] = g[work.columns[j]] + reg * shift
        mean += slopes_b[j] * given_b[work.columns[j]]
    mean /= bins.mass_b
    log_mass, rescaled_seed = math.log(bins.mass), seed * bins.mass / bins.mass_b
    for i in range(bins.n):
        shift = log_mass + system.row_unknowns[i] if task.of_linear else bins.mass - 1
        in_a[work.rows[i]] = seed * (f[work.rows[i]] + reg * shift + mean)
    for j in range(bins.m):
        in_b[work.columns[j]] = rescaled_seed * (slopes_b[j] - mean)


@routine
def _cost_gradient(
    work: Work, system: System, n: int, width: int, of_linear: bool, seed: float
) -> None:
    """Overwrite the kernel, or the shares in its place, with the gradient in the cost."""
    for i in range(padded(n)):
        entries, logs = at(work.kernel, i * width), at(system.logs, i * width)
        if of_linear:
            weight = filled(logs, seed * work.a[i])
            shift = filled(logs, system.row_unknowns[i]) + 1
            for j in range(0, width, LANES):
                factor = load(system.unknowns, j) + load(logs, j) + shift
                store(entries, j, load(entries, j) * weight * factor)
        else:
            weight = filled(logs, seed * work.u[i])
            for j in range(0, width, LANES):
                store(entries, j, load(entries, j) * weight * load(work.v, j))


@routine
def _open(target: Target, sample: int) -> Pointer:
    """The sample's entry, ready to be added to."""
    place = entry(target.entries, target.indices, sample)
    if target.must_clear:
        zero(place, target.entries.shape[1] * target.entries.shape[2])
    return place


@routine
def _deliver(
    work: Work,
    inputs: Inputs,
    sample: int,
    bins: Bins,
    in_x: Pointer,
    in_y: Pointer,
    wanted: tuple[bool, bool],
) -> None:
    """Add the gradient in the cost to that in the tensors which define it."""
    n, m, d = bins.n, bins.m, inputs.y.shape[2]
    origin = at(entry(inputs.y, inputs.y_index, sample), work.columns[0] * d)
    if inputs.kind == DENSE:
        add_to_matrix(work, n, m, in_x, inputs.b.shape[1])
    elif inputs.kind == SQEUCLIDEAN and is_compact(work, m, d, origin, number(inputs.reg, sample)):
        add_moments(work, n, m, d, origin, in_x, in_y, wanted)
    else:
        add_forces(work, inputs.kind, n, m, d, in_x, in_y, wanted)


@kernel
def pull_back_samples(
    cursor: Any,
    arrays: Any,
    lattice: Any,
    limits: Any,
    input_fields: Any,
    task_fields: Any,
    output_fields: Any,
    x_fields: Any,
    y_fields: Any,
) -> bool:
    """Differentiate the cursor's samples. Return True once there are no more."""
    inputs, task, outputs = Inputs(*input_fields), Task(*task_fields), Outputs(*output_fields)
    target_x, target_y = Target(*x_fields), Target(*y_fields)
    wanted = target_x.entries.size > 0, target_y.entries.size > 0
    wants_cost = wanted[0] or wanted[1]
    work = work_for(inputs, Arrays(*arrays), Limits(*limits))
    bins, visited = NO_BINS, 0
    while visited < PAIRS_PER_RETURN:
        first, end = claim(cursor)
        if first >= end:
            return True
        for sample in range(first, end):
            in_x, in_y = _open(target_x, sample), _open(target_y, sample)
            bins = take_weights(work, inputs, sample, bins)
            g, scale = row(task.g, sample), scale_of(work, number(inputs.reg, sample))
            if not _is_solved(work, bins, g):
                continue
            n, m = bins.n, bins.m
            system = system_in(work, padded(m))
            usable, residual, steps = True, 0.0, 0
            if task.of_linear or wants_cost:
                usable = load_plan(work, lattice, inputs, sample, bins, g, scale)
            if usable and task.of_linear:
                residual, steps = solve_linear(
                    work, system, lattice, n, m, scale, task.budget, task.tol
                )
                usable = residual <= task.tol if task.must_converge else not math.isnan(residual)
            visited += _pairs_visited(inputs, bins, steps)
            if not usable:
                outputs.declined[sample] = True
                continue

            outputs.residual[sample] = residual
            if outputs.in_a.size:
                _write_slopes(work, system, inputs, sample, bins, task, outputs)
            if lattice is None and wants_cost:
                slope = 2.0 if inputs.kind == SQEUCLIDEAN else 1.0  # of the metric
                seed = number(task.seeds, sample) * bins.mass * slope
                _cost_gradient(work, system, n, padded(m), task.of_linear, seed)
                _deliver(work, inputs, sample, bins, in_x, in_y, wanted)
    return False
