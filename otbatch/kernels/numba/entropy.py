"""Sums over a grid's plan P of powers of L, which ``rule`` defines.

In bits, ``L = log_offsets_j + phi_i - log2(sums_i) - scale * C_ij``, so all are kernel products.
"""

from . import grid
from .blocks import LOG2_E, clear
from .components import GRIDS
from .jit import routine
from .sample import round_trip
from .simd import LANES, Pointer, Vector, filled, load, log2, store, total
from .work import AdjointMemory, Work


@routine
def _log_sums(work: Work, i: int) -> Vector:
    return log2(load(work.sums, i)) - load(work.phi, i)


@GRIDS.function
def find_logs(work: Work, system: AdjointMemory, row_logs: Pointer, column_logs: Pointer) -> None:
    """Minus the mean of L over each row, and minus the sum of ``P L`` over each column."""
    for i in range(0, work.n, LANES):
        store(work.row_offsets, i, _log_sums(work, i))
    round_trip(work, system.log_offsets, 0.0, column_logs)
    grid.find_row_costs(work, row_logs, 1.0)
    grid.add_column_costs(work, 1.0, column_logs)
    for i in range(0, work.n, LANES):
        bits = load(row_logs, i) + load(work.row_offsets, i) - load(work.row_means, i)
        store(row_logs, i, bits * (1 / LOG2_E))
    for j in range(0, work.width, LANES):
        bits = load(column_logs, j) - load(work.marginal, j) * load(system.log_offsets, j)
        store(column_logs, j, bits * (1 / LOG2_E))


@routine
def _mean_square_log(
    work: Work, system: AdjointMemory, row_logs: Pointer, column_logs: Pointer
) -> float:
    """The sum of ``P L**2``, from the results of ``find_logs``."""
    row_costs, column_costs = work.row_means, system.image
    grid.find_row_costs(work, row_costs, 1.0)
    clear(column_costs, work.width)
    grid.add_column_costs(work, 1.0, column_costs)
    sums = filled(work.u, 0.0)
    for i in range(0, work.n, LANES):
        factors = load(row_logs, i) * LOG2_E + load(row_costs, i)
        sums = sums + load(work.target_a, i) * _log_sums(work, i) * factors
    for j in range(0, work.width, LANES):
        factors = load(column_logs, j) * LOG2_E + load(column_costs, j)
        sums = sums - load(system.log_offsets, j) * factors
    return (total(sums) + grid.mean_square_cost(work)) / LOG2_E**2


@GRIDS.function
def against_logs(work: Work, system: AdjointMemory, has_logs: bool) -> float:
    """The sum of ``G L``, for ``G = P (U + V)``, plus ``P L`` if it ``has_logs``.

    It leaves the row sums of G in ``row_unknowns``.
    """
    row_logs, column_logs = work.cost, system.column_sums  # a grid stores no cost
    find_logs(work, system, row_logs, column_logs)
    result = _mean_square_log(work, system, row_logs, column_logs) if has_logs else 0.0
    round_trip(work, system.unknowns, 0.0, system.image)
    sums = filled(work.u, 0.0)
    for j in range(0, work.width, LANES):
        sums = sums - load(system.unknowns, j) * load(column_logs, j)
    for i in range(0, work.n, LANES):
        mass, unknowns = load(work.target_a, i), load(work.row_unknowns, i)
        sums = sums - mass * unknowns * load(row_logs, i)
        means = unknowns + load(work.row_means, i) - load(row_logs, i) * (1 if has_logs else 0)
        store(work.row_unknowns, i, mass * means)
    return result + total(sums)
