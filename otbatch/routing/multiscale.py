"""Solve from coarse to fine, if the blur is far below a problem's extent.

Such a problem is *fine*, and ``costs.coarse`` has the test. Nearly all its pairs carry no mass, and
an iteration moves mass only between neighbours. Three things make it fast:

1. A coarse start takes the place of annealing, whatever the engine. The points are pooled into
   cubes of about the blur at ``4 reg``, or a grid's cells are merged in pairs, and that problem is
   solved first, in the same way. A warm start is kept instead if its first error is below 0.5.
2. With Numba, sums skip the pairs that carry no mass (``costs.sparse``). A truncated kernel can
   converge to a wrong answer with a tiny error, so they bound what they leave out, over all pairs.
3. With Numba, a small system on cells of columns removes the smooth errors (``algorithm.cells``).

A grid comes here only if no tuned kernel takes it, its distances are squared and no axis is
periodic. Numba's own kernels for grids are cheaper, and anneal as on any other cost.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..algorithm import torch_engine
from ..algorithm.accelerators import TwoLevel
from ..algorithm.batch import Batch
from ..algorithm.loop import Phase
from ..algorithm.marginals import marginals
from ..algorithm.schedule import COARSE_TOL, COLD_ERROR
from ..core.problem import Problem, Result
from ..costs.description import cost_class
from .route import Route, route_of

Solve = Callable[[Batch, Route, None], Result]


def fine_samples(batch: Batch) -> Tensor | None:
    """A mask, or None if there are none."""
    return cost_class(batch.settings).fine_samples(batch.gather())


def solve(batch: Batch, init: Tensor | None, budget: int, solve_coarser: Solve) -> Result:
    """Only the iterations at the finest level count towards ``budget``."""
    start = batch.b.new_empty(batch.b.shape, dtype=batch.settings.working_dtype)
    is_cold = torch.ones_like(batch.reg, dtype=torch.bool)
    if init is not None:
        first = torch_engine.solve(batch, init, Phase(1))
        start, is_cold = first.g, ~(first.error < COLD_ERROR)
    if len(samples := is_cold.nonzero()[:, 0]):
        start[samples] = _coarse_start(batch.select(samples), solve_coarser)
    return torch_engine.solve(batch, start, Phase(budget, is_trusted=True), TwoLevel)


def _coarse_start(batch: Batch, solve_coarser: Solve) -> Tensor:
    """The first ``g``: half an iteration from the rows of the coarser solution to the columns."""

    def as_batch(problem: Problem) -> Batch:
        return replace(Batch.of(problem, (len(batch),)), passes=batch.passes)

    problem = batch.gather()
    settings = problem.settings._replace(tol=max(problem.settings.tol, COARSE_TOL))
    coarse, bridge, place = cost_class(settings).coarser(problem._replace(settings=settings))
    coarser = as_batch(coarse)
    f = place(solve_coarser(coarser, route_of(coarser), None).f)
    _, columns = marginals(settings)
    parts = []
    for samples, chunk in as_batch(bridge).chunks():
        eps = chunk.reg[:, None]
        logs = (f[samples] / eps + chunk.a.log()).nan_to_num(-math.inf, -math.inf, -math.inf)
        sums = chunk.cost.logsumexp(chunk.reg)(logs, transpose=True)
        parts.append(-eps * columns.in_units_of(eps).damping() * sums)
    has_failed = f[:, :1].isnan()
    return torch.cat(parts).masked_fill(has_failed, math.nan)
