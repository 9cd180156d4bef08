"""Solve fine problems from coarse to fine. ``costs.coarse`` says which those are."""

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
    """Each column's answer to the rows of the coarser solution."""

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
