"""What is computed from a chunk's potentials only when it is read.

``f + g - C`` cancels if the potentials are large. So the plan and ``linear`` normalise each row
from ``g`` alone, and never subtract a large potential: ``linear`` is the sum of the plan's row sums
times each row's mean cost (``Cost.mean_costs``).
"""

import math

from torch import Tensor

from ..core.precision import is_finite, saturate
from ..core.problem import Problem
from ..costs.base import HalfIteration
from ..costs.description import cost_class
from ..costs.stored import exponents
from .batch import Chunk
from .marginals import marginals
from .over_rows import OverRows
from .plan import Usable, exact_slack, log_plan_entries, plan_entries, plan_reg, usable_inputs
from .spare import level_of


def usable_at(chunk: Chunk | Problem, f: Tensor, g: Tensor) -> tuple[Usable, Tensor]:
    """The inputs of the plan of these potentials, and which samples failed."""
    failed = f[:, 0].isnan()
    a, b, reg = usable_inputs(chunk.a, chunk.b, chunk.reg, failed, chunk.settings)
    return Usable(a, b, plan_reg(reg, g, b, chunk.settings)), failed


def row_sums(chunk: Chunk, f: Tensor, g: Tensor) -> Tensor:
    """The sums of the plan's rows. The chunk has the plan's ``reg``."""
    cost, a, b, reg, settings = chunk
    if settings.partial:
        return a * cost.kernel(f, g, reg).product(b[:, None])[:, 0]
    rows, _ = marginals(settings)
    return rows.sums(a, f).where(is_finite(f), 0)


def transport_cost(chunk: Chunk, f: Tensor, g: Tensor) -> Tensor:
    """``<P, C>``. A failed sample's inputs may hold anything, since its result is NaN."""
    cost, _, b, reg, settings = chunk
    reg = plan_reg(reg, g, b, settings)
    # Dividing by the sign leaves g finite only on the columns that receive mass.
    receiving_g = (g / b.sign()).nan_to_num_(-math.inf, -math.inf, -math.inf)
    mean_costs = cost.mean_costs(receiving_g, b, reg)
    sums = row_sums(chunk._replace(reg=reg), f, g)
    linear = OverRows(settings).dot(sums, mean_costs.where(sums > 0, 0))[:, 0]
    return saturate(linear, settings.dtype).masked_fill(f[:, 0].isnan(), math.nan)


def write_plan(problem: Problem, f: Tensor, g: Tensor, log: bool, out: Tensor, height: int) -> None:
    """Write ``P`` or its logarithm, this many rows at a time."""
    settings = problem.settings
    usable, failed = usable_at(problem, f, g)
    entries = log_plan_entries if log else plan_entries
    for start in range(0, f.shape[1], height):
        rows = slice(start, start + height)
        own = usable._replace(a=usable.a[:, rows])
        costs = cost_class(settings).matrix_rows(problem, rows)
        matrix = entries(exact_slack(costs, f[:, rows], g, own, settings), own)
        out[:, rows] = matrix.masked_fill_(failed[:, None, None], math.nan)


def apply_plan(chunk: Chunk, f: Tensor, g: Tensor, values: Tensor, transpose: bool) -> Tensor:
    """``P @ values``, or ``P' @ values``."""
    (a, b, reg), failed = usable_at(chunk, f, g)
    kernel, vectors = chunk.cost.kernel(f, g, reg), chunk.settings.widen(values).mT
    a, b = a[:, None], b[:, None]
    if transpose:
        product = b * OverRows(chunk.settings).kernel_product(kernel, (a * vectors).where(a > 0, 0))
    else:
        product = a * kernel.product((b * vectors).where(b > 0, 0))
    return product.mT.masked_fill(failed[:, None, None], math.nan)


def is_resolved(chunk: Chunk, f: Tensor, g: Tensor) -> bool:
    """Whether the chunk's form has the range for the kernel of these balanced potentials."""
    if chunk.cost.is_stored:
        return True
    (a, b, reg), _ = usable_at(chunk, f, g)
    rows, columns = (exponents(potential, reg)[:, 0] for potential in (f, g))
    halves = [HalfIteration(columns + b.log(), -rows), HalfIteration(rows + a.log(), -columns)]
    return bool(OverRows(chunk.settings).ranks.all(chunk.cost.resolves(halves, reg).all()))


def complete(chunk: Chunk, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Extend the potentials to the empty bins, which the solvers skip.

    This also computes ``f`` again, so that the row sums are exact in the working dtype.
    """
    (a, b, reg), _ = usable_at(chunk, f, g)
    eps, may_read = reg[:, None], chunk.settings.may_read()
    rows, columns = (marginal.in_units_of(eps) for marginal in marginals(chunk.settings))
    known_a, known_b = is_finite(f) & (a > 0), is_finite(g) & (b > 0)
    solved = known_b.any(-1, keepdim=True)
    over_rows = OverRows(chunk.settings)
    survey = over_rows.survey(chunk.cost, known_a, known_b, may_read)
    logsumexp = chunk.cost.logsumexp(reg)

    from_columns = logsumexp((g / eps + b.log()).where(known_b, -math.inf))
    new_f = (-eps * rows.damping() * from_columns).where(solved & survey.rows.isfinite(), f)
    if chunk.settings.partial:
        new_f = _capped(new_f, f, a)
    if may_read and known_b.all():
        return new_f, g
    from_rows = over_rows.half_iteration(logsumexp, (f / eps + a.log()).where(known_a, -math.inf))
    is_new = solved & survey.columns.isfinite() & ~known_b
    new_g = (-eps * columns.damping() * from_rows).where(is_new, g)
    return new_f, _capped(new_g, g, b) if chunk.settings.partial else new_g


def _capped(soft_minima: Tensor, potential: Tensor, weights: Tensor) -> Tensor:
    """The potential, extended by the soft minima up to its level."""
    is_new = is_finite(soft_minima) & ~is_finite(potential)
    return soft_minima.minimum(level_of(potential, weights)).where(is_new, potential)
