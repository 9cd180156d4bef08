"""A flat batch's checked inputs, cut into chunks on the forms of its cost."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ...core.memory import working_set
from ...core.precision import zero_nonfinite
from ...core.problem import Problem
from ...core.status import EMPTY, INVALID, MASS_MISMATCH
from ...costs import Cost
from ...costs.dense import Dense
from ...costs.description import Request, cost_class
from .chunk import BarycenterChunk
from .factorisation import MOST_CELLS

_VECTORS = 40  # for each histogram, that the loop holds at once; most are the extrapolation's
_MATRICES = 6  # the same for Newton's steps


def with_zero_diagonal(costs: Tensor) -> Tensor:
    """Take off a cost of the form ``u_i + u_j``, which changes no debiased barycenter."""
    halves = zero_nonfinite(costs.diagonal(dim1=1, dim2=2)) / 2
    return (costs - halves[:, :, None]).sub_(halves[:, None])


class PhaseRequest(NamedTuple):
    """What one phase solves for. ``BarycenterChunk`` describes all but the first."""

    is_wanted: Tensor
    """(B, 1, 1). Only samples that can be solved are."""
    reg: Tensor
    tol: Tensor
    log_prior: Tensor | None
    prior_weight: Tensor


class BarycenterBatch:
    """A batch's checked inputs. A sample that cannot be solved gets harmless ones.

    Args:
        batch: Its weights only give the shape.
        histograms, weights: (B, k, n) and (B, k), as the user gave them.
        is_rejected: The samples whose cost is invalid.
    """

    def __init__(
        self, batch: Batch, histograms: Tensor, weights: Tensor, debias: bool, is_rejected: Tensor
    ) -> None:
        self.batch, self.debias, settings = batch, debias, batch.settings
        histograms, weights, reg = map(settings.widen, (histograms, weights[..., None], batch.reg))
        self.masses, self.total = histograms.sum(-1, keepdim=True), weights.sum(1, keepdim=True)
        is_good = (histograms.amin(-1, keepdim=True) >= 0) & self.masses.isfinite()
        counts = weights != 0  # a histogram without weight may be padding
        is_valid = (is_good | ~counts).all(1) & (weights >= 0).all(1) & self.total[:, 0].isfinite()
        is_valid = is_valid[:, 0] & (reg > 0) & reg.isfinite() & ~is_rejected

        highest = self.masses.where(counts, 0).amax((1, 2))
        lowest = self.masses.where(counts, math.inf).amin((1, 2))
        status = (highest - lowest > settings.mass_rtol * highest) * MASS_MISMATCH
        status = torch.where((lowest == 0) | (highest == 0), EMPTY, status)
        self.status = torch.where(is_valid, status, INVALID).int()
        self.is_solved = ((self.status & ~MASS_MISMATCH) == 0)[:, None, None]
        self.is_used = self.is_solved & is_good & (self.masses > 0)
        uniform = 1 / histograms.shape[-1]
        self.histograms = (histograms / self.masses).where(self.is_used, uniform)
        self.log_histograms = self.histograms.log()
        self.weights = (weights / self.total).where(self.is_solved, 1 / weights.shape[1])
        self.reg = reg[:, None, None].where(self.is_solved, 1)

    def chunks(
        self, request: PhaseRequest, factorises: bool
    ) -> Iterator[tuple[Tensor, BarycenterChunk]]:
        """Of the wanted samples, or of all if no value may be read."""
        settings, (size, count, bins) = self.batch.settings, self.log_histograms.shape
        samples = torch.arange(size, device=self.reg.device)
        if settings.may_read():
            samples = samples[request.is_wanted[:, 0, 0]]
        if not len(samples):
            return
        form = self._form(self._problem(samples[:1], request), factorises)
        footprint = _VECTORS * bins + 2 * form.footprint()
        footprint += factorises * _MATRICES * bins * min(bins, MOST_CELLS)
        for part in samples.split(max(1, working_set(samples) // (footprint * (count + 1)))):
            problem = self._problem(part, request)
            of_histograms = self._form(
                self._problem(part.repeat_interleave(count), request), factorises
            )
            yield (
                part,
                BarycenterChunk(
                    (of_histograms, self._form(problem, factorises)),
                    functools.partial(cost_class(settings).matrix_rows, problem),
                    self.batch.may_hand_on(),
                    self.histograms[part],
                    self.log_histograms[part],
                    self.weights[part],
                    self.debias,
                    request.reg[part],
                    request.tol[part],
                    None if request.log_prior is None else request.log_prior[part],
                    request.prior_weight[part],
                ),
            )

    def _problem(self, samples: Tensor, request: PhaseRequest) -> Problem:
        problem = self.batch.select(samples).gather()
        settings = problem.settings
        if request.reg is not self.reg:  # the sharp one
            settings = settings._replace(known_reg=0.0)
        if self.debias and problem.x is not None:
            problem = problem._replace(x=with_zero_diagonal(settings.widen(problem.x)))
        return problem._replace(reg=request.reg[samples, 0, 0], settings=settings)

    def _form(self, problem: Problem, factorises: bool) -> Cost:
        """Newton's steps anneal, which a matrix that the whole batch shares cannot."""
        forms, bins = cost_class(problem.settings), problem.a.shape[1]
        if factorises and (problem.x is not None or bins <= MOST_CELLS):
            return Dense(forms.general_form(problem).matrix().reshape(-1, bins, bins))
        is_shared = problem.x is None or len(problem.x) == 1
        shared = forms.shared_form(Request(problem, False, None)) if is_shared else None
        return shared or forms.general_form(problem)
