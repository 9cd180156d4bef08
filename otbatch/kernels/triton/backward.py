"""The gradients of the two losses: one launch differentiates a batch.

``sample`` defines the terms. A row's *shares* are its entries of the plan, over their sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants as c
from .sample import (
    ProgramSample,
    TileColumns,
    TileRows,
    across_tile,
    are_exact,
    centred,
    column_sums,
    load_rows,
    load_sample,
    row_sums,
    scale_fits,
    split,
    tile_offsets,
    zero_tile,
)


class TiledPlan(NamedTuple):
    """A solution, in the form in which its tiles are rebuilt."""

    columns: TileColumns
    v: tl.tensor
    """As a plain vector."""
    log_offsets: tl.tensor
    """What each column adds to the kernel's exponent, in ``log2 K``."""


@triton.jit
def _shares_and_logs(rows: TileRows, plan: TiledPlan) -> tuple:
    """A tile's shares, and its ``log K``."""
    shares = rows.kernel * plan.columns.v * (1 / rows.sums)[None, :, None]
    bits = rows.exponent + plan.log_offsets - tl.log2(rows.sums)[None, :, None]
    return shares, tl.maximum(bits, -c.LARGEST_LOG) * (1 / c.LOG2_E)


@triton.jit
def _load_plan(sample: ProgramSample, g: tl.tensor) -> tuple:
    """The plan of ``g``, its column sums, and whether float32 holds it."""
    scaling = centred(sample, g * sample.final_scale + sample.log_b)
    psi, fraction, v = split(sample, scaling)
    plan = TiledPlan(
        columns=TileColumns(across_tile(sample, psi), across_tile(sample, v), sample.final_scale),
        v=v,
        log_offsets=across_tile(sample, fraction - sample.log_b),
    )
    received = zero_tile(sample)
    largest_phi = tl.zeros(sample.tile_rows.shape, tl.float32)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, plan.columns)
        received += rows.kernel * (rows.a / rows.sums)[None, :, None]
        largest_phi = tl.maximum(largest_phi, tl.abs(rows.phi))
        start += sample.tile_rows.shape[0]
    marginal = tl.maximum(column_sums(sample, received) * v, c.TINY)
    return plan, marginal, scale_fits(sample) & are_exact(largest_phi, psi)


@triton.jit
def _right_hand_side(sample: ProgramSample, plan: TiledPlan) -> tl.tensor:
    """Of the adjoint system of ``linear``, with the rows' unknowns eliminated."""
    total = zero_tile(sample)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, plan.columns)
        shares, logs = _shares_and_logs(rows, plan)
        mean_logs = row_sums(shares * logs)
        total += rows.a[None, :, None] * shares * (mean_logs[None, :, None] - logs)
        start += sample.tile_rows.shape[0]
    return column_sums(sample, total)


@triton.jit
def _through_rows(sample: ProgramSample, plan: TiledPlan, vector: tl.tensor) -> tl.tensor:
    """``P' diag(1 / a) P vector``."""
    weighted = across_tile(sample, vector * plan.v)
    total = zero_tile(sample)
    start = sample.n * 0
    while start < sample.n:
        rows = load_rows(sample, start, plan.columns)
        means = row_sums(rows.kernel * weighted) / rows.sums
        total += rows.kernel * (rows.a / rows.sums * means)[None, :, None]
        start += sample.tile_rows.shape[0]
    return column_sums(sample, total) * plan.v


@triton.jit
def _conjugate_gradients(
    sample: ProgramSample, plan: TiledPlan, marginal: tl.tensor, budget: tl.tensor, tol: tl.tensor
) -> tuple:
    """The columns' unknowns of the adjoint system, centred, and the L1 norm of its residual."""
    right = _right_hand_side(sample, plan)
    residual = right - marginal * tl.sum(right)
    adjoint = tl.zeros(marginal.shape, tl.float32)
    direction = residual / marginal
    energy = tl.sum(residual * direction)
    norm = tl.sum(tl.abs(residual))
    count = tl.full((), 0, tl.int32)
    while (norm > tol) & (count < budget):
        image = marginal * direction - _through_rows(sample, plan, direction)
        curvature = tl.sum(direction * image)
        length = tl.where(curvature > 0, energy / curvature, 0.0)
        adjoint += length * direction
        residual -= length * image
        residual -= marginal * tl.sum(residual)
        last_energy = energy
        energy = tl.sum(residual * residual / marginal)
        direction = residual / marginal + energy / last_energy * direction
        norm = tl.sum(tl.abs(residual))
        count = tl.where(curvature > 0, count + 1, budget)
    # A last plain step settles the columns that are too light to count in the norm.
    adjoint = tl.where(sample.b > 0, adjoint + residual / marginal, 0.0)
    return adjoint - tl.sum(marginal * adjoint), norm


@triton.jit(do_not_specialize=c.PLAIN_INTEGERS)
def pull_back_samples(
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
    potentials_f: tl.tensor,
    potentials_g: tl.tensor,
    cotangents: tl.tensor,
    cotangent_stride: tl.int64,
    in_costs: tl.tensor,
    wants_cost: tl.int32,
    in_a: tl.tensor,
    in_b: tl.tensor,
    residuals: tl.tensor,
    declined: tl.tensor,
    budget: tl.int32,
    tol: tl.float32,
    must_converge: tl.int32,
    of_linear: tl.int32,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Differentiate one sample in each program. The inputs are those of ``solve_samples``.

    Args:
        must_converge: Whether to decline a sample whose residual stays above ``tol``.
        of_linear: Whether the loss is ``linear``, and not ``regularized``.
    """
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
    cotangent = tl.load(cotangents + index * cotangent_stride)
    columns = tl.arange(0, GROUPS * LANES)
    g = tl.load(potentials_g + index * m + columns, sample.b > 0, c.INF)
    solved = tl.max(tl.where(g < c.INF, 1, 0)) > 0  # false if the sample failed, or is empty
    plan, marginal, is_exact = _load_plan(sample, g)
    usable = solved & is_exact
    adjoint = tl.zeros(marginal.shape, tl.float32)
    residual = tl.full((), 0, tl.float32)
    if usable & (of_linear != 0):
        adjoint, residual = _conjugate_gradients(sample, plan, marginal, budget, tol)
        usable = (residual <= tol) | ((must_converge == 0) & (residual < c.INF))
    tl.store(residuals + index, tl.where(usable, residual, 0.0))
    tl.store(declined + index, solved & ~usable)

    gradient_b = g + sample.reg * tl.where(of_linear != 0, adjoint, sample.mass - 1)
    gradient_b = tl.where(sample.b > 0, gradient_b, 0.0)
    mean = tl.sum(gradient_b * sample.given_b) / sample.mass_b  # through the rescaling of b
    gradient_b = cotangent * (gradient_b - mean) * (sample.mass / sample.mass_b)
    gradient_b = tl.where(tl.where(usable, sample.b, 0.0) > 0, gradient_b, 0.0)
    tl.store(in_b + index * m + columns, gradient_b, columns < m)

    tile_adjoint = across_tile(sample, adjoint)
    offset_a = tl.where(of_linear != 0, tl.log(sample.mass), sample.mass - 1)
    start = n * 0
    while start < n:
        rows = load_rows(sample, start, plan.columns)
        gradient, logs = _shares_and_logs(rows, plan)
        row_adjoint = tl.zeros((ROWS,), tl.float32)
        if of_linear != 0:
            row_adjoint = -row_sums(gradient * (logs + tile_adjoint))
            gradient *= 1 + row_adjoint[None, :, None] + tile_adjoint + logs

        inside = rows.indices < n
        live = tl.where(usable, rows.a, 0.0) > 0
        f = tl.load(potentials_f + index * n + rows.indices, live, 0.0)
        gradient_a = cotangent * (f + sample.reg * (row_adjoint + offset_a) + mean)
        tl.store(in_a + index * n + rows.indices, tl.where(live, gradient_a, 0.0), inside)

        if wants_cost != 0:
            gradient *= (rows.a * (cotangent * sample.mass)).to(tl.float32)[None, :, None]
            gradient = tl.where(live[None, :, None] & (plan.columns.v > 0), gradient, 0.0)
            places = in_costs + index * n * m + tile_offsets(sample, rows.indices)
            tl.store(places, gradient, inside[None, :, None] & (sample.tile_columns < m))
        start += ROWS
