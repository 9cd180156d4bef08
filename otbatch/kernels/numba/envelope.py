"""The gradient of ``regularized`` in a dense cost, in one pass from the cost to the gradient.

By the envelope theorem that gradient is the plan. The general backward pass rebuilds the plan from
``g`` alone, in several passes. While the potentials are small, ``f`` gives the rows' scalings as
accurately, and nothing needs to be stored.
"""

import math

from .blocks import DENSE
from .intake import take_log_b
from .jit import routine, separate
from .pairs import prefetch_next_sample
from .sample import scale_of, set_scaling, split_scaling
from .simd import LANES, Pointer, Vector, at, exp2, filled, fma, load, store
from .work import Work

_LARGEST_POTENTIAL = 2.0**12  # in bits; float64 rounds one of this size by 1e-12
_ROUNDER = 1.5 * 2.0**52  # adding and subtracting this leaves the nearest integer


@separate
def add_plan(
    work: Work, f: Pointer, g: Pointer, reg: float, mass: float, cotangent: float, gradient: Pointer
) -> bool:
    """Add ``cotangent`` times the plan to ``gradient``, or return False if this pass cannot.

    It takes a balanced sample that one thread has to itself, with no empty column.
    """
    has_whole_rows = work.kind == DENSE and LANES <= work.m == work.matrix.row_stride
    if work.is_soft or work.sharing.size > 1 or not has_whole_rows:
        return False
    if not _set_scalings(work, f, g, scale_of(work, reg), reg * math.log(mass)):
        return False
    # A last vector may overlap the one before it. Its `v` is zero in the columns that both have.
    whole, last = work.m & -LANES, work.m - LANES
    for k in range(LANES):
        work.tile[k] = work.v[last + k] if last + k >= whole else 0.0
    factor = filled(gradient, -work.scale[0])
    for i in range(work.n):
        prefetch_next_sample(work, work.matrix.entries, i)
        prefetch_next_sample(work, gradient, i)
        start = work.rows[i] * work.m
        costs, row = at(work.matrix.entries, start), at(gradient, start)
        phi, u = filled(row, work.phi[i]), filled(row, cotangent * mass * work.u[i])
        for j in range(0, whole, LANES):
            _add_entries(work, costs, row, j, factor, phi, u * load(work.v, j))
        if whole < work.m:
            _add_entries(work, costs, row, last, factor, phi, u * load(work.tile, 0))
    return True


@routine
def _set_scalings(work: Work, f: Pointer, g: Pointer, scale: float, offset: float) -> bool:
    """Set ``phi``, ``psi``, ``u`` and ``v``. False if the potentials are too large.

    Args:
        offset: What ``forward.write_potentials`` has subtracted from ``f``.
    """
    take_log_b(work)
    set_scaling(work, g, scale)
    are_small = split_scaling(work) + abs(work.scaling[0]) < _LARGEST_POTENTIAL
    for j in range(0, work.width, LANES):
        store(work.v, j, exp2(load(work.log_v, j)))
    offset_in_bits = offset * scale + (work.scaling[0] - work.psi[0] - work.log_v[0])
    for i in range(work.n):
        bits = f[work.rows[i]] * scale + offset_in_bits
        are_small &= abs(bits) < _LARGEST_POTENTIAL
        whole = bits + _ROUNDER - _ROUNDER
        work.phi[i], work.u[i] = whole, bits - whole
    for i in range(0, work.n, LANES):
        store(work.u, i, load(work.a, i) * exp2(load(work.u, i)))
    return are_small


@routine
def _add_entries(
    work: Work, costs: Pointer, row: Pointer, j: int, factor: Vector, phi: Vector, scalings: Vector
) -> None:
    kernel = exp2(fma(load(costs, j), factor, load(work.psi, j) + phi))
    store(row, j, load(row, j) + kernel * scalings)
