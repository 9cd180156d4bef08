"""The kernel: it checks a sample, finds its plan, certifies that and writes the results."""

import math
from typing import NamedTuple

from ....core.status import EMPTY, INVALID, MASS_MISMATCH, NOT_CONVERGED
from ..inputs import row
from ..internals.annotations import Doubles, Doubles2D, Indices, Indices2D, Int32s, Reals3D
from ..jit import kernel, routine
from ..threads import Watch, claim
from .attempts import STARTED, find_plan
from .network import Network
from .placement import SHRINK, Histogram, copy_costs, lay_out, weigh
from .results import extend, write_partners, write_plan


class ExactBatch(NamedTuple):
    """Each array has an entry for each sample, or a single one."""

    costs: Reals3D
    a: Doubles2D
    b: Doubles2D
    is_matching: bool
    """Whether each bin with mass takes one partner at most, and all of the smaller side do."""
    mass_rtol: float
    rounding: float
    """The share of the mass by which rounding may have changed the weights."""


class Attempt(NamedTuple):
    stage: int
    samples: Indices
    f: Doubles2D
    """With ``g``, the potentials to start those samples from. They are empty at other stages."""
    g: Doubles2D


class Vertices(NamedTuple):
    """The results, which are 0 until a sample is solved. A matching gets only the last two."""

    rows: Indices2D
    """With the next two, the plan's edges (B, n + m). The unused ones have no mass."""
    columns: Indices2D
    masses: Doubles2D
    linear: Doubles
    f: Doubles2D
    """With ``g``, the potentials. An empty bin without a finite one has NaN, which means 0."""
    g: Doubles2D
    one_sided_g: Doubles2D
    """As ``g``, but only rows with mass bound it, as they do ``f``. So it is a derivative."""
    status: Int32s
    partners: Indices2D
    """Each row's column, or ``NONE``."""


@routine
def _sides(
    batch: ExactBatch, attempt: Attempt, place: int, out: Vertices
) -> tuple[Histogram, Histogram]:
    sample, n, m = attempt.samples[place], batch.a.shape[1], batch.b.shape[1]
    a = weigh(
        row(batch.a, sample),
        n,
        m,
        row(attempt.f, place),
        row(out.f, sample),
        row(out.rows, sample),
    )
    b = weigh(
        row(batch.b, sample),
        m,
        1,
        row(attempt.g, place),
        row(out.g, sample),
        row(out.columns, sample),
    )
    return a, b


@routine
def _solve_sample(
    batch: ExactBatch, attempt: Attempt, place: int, network: Network, out: Vertices, watch: Watch
) -> int:
    """Return the status."""
    sample, is_matching = attempt.samples[place], batch.is_matching
    cost = row(batch.costs, sample)
    a, b = _sides(batch, attempt, place, out)
    mass_a, mass_b = a.heaviest * a.relative_mass, b.heaviest * b.relative_mass
    if not math.isfinite(mass_a + mass_b):
        return INVALID
    if a.live == 0 or b.live == 0:
        return 0 if is_matching else EMPTY
    mismatch = MASS_MISMATCH if abs(mass_a - mass_b) > batch.mass_rtol * mass_a else 0

    # Every row must send all its mass. Short rows make each search cheaper.
    is_transposed = a.live > b.live if is_matching else a.live < b.live
    rows, columns = (b, a) if is_transposed else (a, b)
    # After a start, the free columns of a matching are those that a spare row takes.
    has_spare_row = is_matching and attempt.stage == STARTED
    scale = SHRINK if batch.costs.itemsize == 8 else 1.0
    placement = lay_out(network, rows, columns, is_matching, has_spare_row, scale)
    if not copy_costs(network, placement, cost):
        return INVALID

    status = find_plan(network, placement, attempt.stage, batch.rounding, watch)
    if status:
        return status | mismatch
    if is_matching:
        write_partners(network, placement, is_transposed, row(out.partners, sample))
        return 0
    out.linear[sample] = write_plan(network, placement, mass_a, row(out.masses, sample))
    one_sided_g = row(out.one_sided_g, sample)
    for j in range(b.size):
        one_sided_g[j] = b.potentials[j]
    extend(one_sided_g, cost, b, a, math.nan)
    extend(a.potentials, cost, a, b, math.nan)
    extend(b.potentials, cost, b, a, 0.0)
    return mismatch


@kernel("exact transport")
def solve_samples(
    cursor: Indices,
    batch: ExactBatch,
    attempt: Attempt,
    network: Network,
    out: Vertices,
    watch: Watch,
) -> bool:
    """Take the cursor's samples one by one. Return True when none is left.

    It returns after an unfinished sample too, since Ctrl-C may be the cause.
    """
    while True:
        place, end = claim(cursor)
        if place >= end:
            return True
        status = _solve_sample(batch, attempt, place, network, out, watch)
        out.status[attempt.samples[place]] = status
        if status & NOT_CONVERGED:
            return False
