"""Refuse an operator's call that is too large. Only here is its batch known, with ``vmap``'s.

``core.limits`` has the limits, and how the memory is counted.
"""

import math

from ..algorithm.batch import Batch
from ..algorithm.unrolled import tape_size
from ..core import limits
from ..core.problem import Problem
from ..core.ranks import ranks_of
from ..costs.coarse import NEAR
from ..costs.description import cost_class
from .multiscale import fine_samples
from .route import routed_batch

_SAMPLED_ROWS = 8

_FEWER_PAIRS = (
    "Use fewer points or cells. In a few dimensions, a smaller reg also lets engine='auto' on a "
    "CPU skip more of the far pairs."
)
_SPLIT = "Split the batch, and check that its dimensions broadcast as you meant."


def check_solvable(problem: Problem, shape: tuple[int, ...]) -> None:
    """Raise if the potentials are too many to hold, or a single iteration would take too long."""
    settings, samples = problem.settings, math.prod(shape)
    n, m = ranks_of(settings).most_rows(problem.a.shape[-1]), problem.b.shape[-1]
    limits.check_memory(f"The potentials of {samples} samples", samples * (n + m), _SPLIT)
    most_pairs = limits.MOST_PAIRS["cpu" if problem.a.is_cpu else "other"]
    is_grid = settings.kind == "grid"
    is_large = max(settings.cost_integers) > limits.LONGEST_AXIS if is_grid else n * m > most_pairs
    if not is_large:
        return

    batch, _ = routed_batch(problem, shape)
    for index in range(samples):
        share = _visited_share(batch.select(slice(index, index + 1)))
        if is_grid and share == 1:
            limits.check_axes(settings.cost_integers)
        what = f"Each iteration on {n} x {m} bins would visit"
        limits.check_size(what, round(share * n * m), "pairs", most_pairs, _FEWER_PAIRS)


def _visited_share(sample: Batch) -> float:
    """The share of the pairs that an iteration visits.

    Under sparse sums, it is about that of the near pairs among the rows' own points.
    """
    if sample.passes is None or fine_samples(sample) is None:
        return 1.0
    problem = sample.gather()
    problem = problem._replace(y=problem.x, b=problem.a)
    rows = slice(None, None, math.ceil(problem.a.shape[1] / _SAMPLED_ROWS))
    is_near = cost_class(sample.settings).matrix_rows(problem, rows) < NEAR * problem.reg
    is_near = is_near & (problem.a[:, rows, None] > 0) & (problem.b[:, None] > 0)
    return int(is_near.count_nonzero()) / is_near.numel()


def check_plans(problem: Problem, shape: tuple[int, ...]) -> None:
    """Raise if the batch's plans are too large to hold."""
    settings, samples = problem.settings, math.prod(shape)
    n, m = ranks_of(settings).most_rows(problem.a.shape[-1]), problem.b.shape[-1]
    remedy = _SPLIT if settings.kind == "scores" else limits.PLAN_REMEDY
    what = f"A plan of shape {(*shape, n, m)}"
    limits.check_memory(what, samples * n * m, remedy, settings.dtype.itemsize)


def check_tape(batch: Batch) -> None:
    """Raise if one sample's unrolled iterations are too many to keep for their derivative."""
    what = f"The derivative of {batch.settings.n_iter} unrolled iterations"
    limits.check_memory(what, tape_size(batch), "Lower n_iter, or solve to convergence.")
