"""A preconditioner for a line at a small ``reg``, whose linear system is nearly tridiagonal.

A *link* joins neighbouring columns. Its *conductance* is the mass that crosses it when the iterate
rises by 1 from each column to the next. Along a histogram these can differ by many powers of ten,
and iterations alone then never converge. On a periodic line, one more link joins the last column
to the first.
"""

import math

from ..blocks import GRID, clear
from ..components import GRIDS
from ..jit import routine
from ..sample import round_trip
from ..simd import Pointer
from ..work import Work
from . import is_narrow
from .separable import layout_of

_ROUNDINGS = 8  # of a conductance, for each column


@routine
def applies(work: Work) -> bool:
    return work.kind == GRID and _is_fine_line(work)


@GRIDS.function
def _is_fine_line(work: Work) -> bool:
    sizes, long_axes = work.context.separable.sizes, 0
    for axis in range(sizes.size):
        long_axes += sizes[axis] > 1
    return long_axes == 1 and not is_narrow(work, work.scale[0])


@routine
def _is_ring(work: Work) -> bool:
    separable, is_ring = work.context.separable, False
    for axis in range(separable.sizes.size):
        is_ring |= separable.periodic[axis] and separable.sizes[axis] > 1
    return is_ring


@routine
def _third(work: Work, first: int, direction: int) -> int:
    """How many columns, from this end on, have up to a third of the mass."""
    count, mass = 0, work.marginal[first]
    while 3 * mass <= 1 and count + 1 < work.m:
        count += 1
        mass += work.marginal[first + direction * count]
    return count


@routine
def _ties_to(work: Work, start: int, end: int) -> Pointer:
    """The mass that each column trades with this range of them, through the rows."""
    ties = layout_of(work.context.separable).second_image
    for j in range(work.width):
        ties[j] = 1.0 if start <= j < end else 0.0
    round_trip(work, ties, 1.0, ties)
    return ties


@routine
def _close_ring(work: Work, response: Pointer) -> float:
    """Take the ramp's drop at the seam out of its response. Return the seam's conductance.

    Mass between the first and the last third of the columns counts as crossing the seam, and all
    other mass as going along the line. A wrong guess only makes the preconditioned step shorter.
    Thirds are by mass, since one row can reach across any number of light columns.
    """
    m, conductance = work.m, 0.0
    head, tail = _third(work, 0, 1), m - _third(work, m - 1, -1)
    ties = _ties_to(work, tail, m)
    for j in range(head):
        response[j] += m * ties[j]
        conductance += j * ties[j]
    ties = _ties_to(work, 0, head)
    for j in range(tail, m):
        response[j] -= m * ties[j]
        conductance += (m - j) * ties[j]
    return conductance


@GRIDS.function
def measure(work: Work) -> None:
    """Find the conductances of the last iteration's plan. They go to ``work.cost``."""
    ramp = response = conductances = work.cost  # each takes the place of the one before
    for j in range(work.width):
        ramp[j] = j
    clear(work.row_offsets, work.n)
    round_trip(work, ramp, -1.0, response)
    crossing = _close_ring(work, response) if _is_ring(work) else 0.0
    noise = _ROUNDINGS * work.limits.eps * work.m
    for j in range(work.m):
        crossing -= response[j] + j * work.marginal[j]
        conductances[j] = max(crossing, 0.0) + noise


@GRIDS.function
def add_solution(
    work: Work, right: Pointer, coupling: float, steepest: float, out: Pointer
) -> None:
    """Add the x of mean 0 with ``(coupling * chain + (1 - coupling) * marginal) x = right``.

    Args:
        steepest: About the most by which x may change along a link, or inf.
    """
    layout, surplus = layout_of(work.context.separable), 0.0
    steps, shares = layout.image, layout.second_image  # x_j = step_j + share_j * x_(j + 1)
    for j in range(work.m):
        surplus += right[j]
    source = leak = 0.0  # of all the columns so far, as the next one feels them
    if _is_ring(work):  # the last column is held at 0, so the link to it is a leak
        leak = coupling * work.cost[work.m - 1]
    for j in range(work.m - 1):
        source += right[j] - surplus * work.marginal[j]
        leak += (1 - coupling) * work.marginal[j]
        link = coupling * work.cost[j] + abs(source) / steepest
        steps[j], shares[j] = source / (link + leak), link / (link + leak)
        source, leak = source * shares[j], leak * shares[j]
    steps[work.m - 1] = mean = 0.0
    for j in range(work.m - 2, -1, -1):
        steps[j] += shares[j] * steps[j + 1]
        mean += steps[j] * work.marginal[j]
    if abs(mean) < math.inf:  # a solution that has overflowed is left out
        for j in range(work.m):
            out[j] += steps[j] - mean
