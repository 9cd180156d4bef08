"""Barycenters of a flat batch, a chunk at a time, on the forms of its cost."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import divide
from ...core.problem import Problem
from ...core.status import EMPTY, INVALID, MASS_MISMATCH, NOT_CONVERGED
from ...costs import Cost
from ...costs.base import NO_PASSES, working_set
from ...costs.dense import Dense
from ...costs.description import Request, cost_class
from ..batch import Batch
from ..schedule import NEWTON_BUDGET, NEWTON_STEPS, direct_after
from . import loop, rule
from .sweep import Mixture

_VECTORS = 40  # for each histogram, that the loop holds at once; most are the extrapolation's
_MATRICES = 6  # the same for Newton's steps


class Solved(NamedTuple):
    barycenter: Tensor
    """(B, n), of unit mass. It is NaN for an invalid sample, and 0 for an empty one."""
    x: Tensor
    error: Tensor
    status: Tensor


class Mixtures:
    """A batch's checked inputs. A sample that cannot be solved gets harmless ones.

    Args:
        batch: Its weights only give the shape.
        histograms, weights: (B, k, n) and (B, k), as the user gave them.
        is_rejected: The samples whose cost is invalid.
    """

    def __init__(
        self, batch: Batch, histograms: Tensor, weights: Tensor, debias: bool, is_rejected: Tensor
    ) -> None:
        self._batch, self._debias, settings = batch, debias, batch.settings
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
        self._logs = (histograms / self.masses).where(self.is_used, uniform).log()
        self._weights = (weights / self.total).where(self.is_solved, 1 / weights.shape[1])
        self._reg = reg.where(self.is_solved[:, 0, 0], 1)

    def chunks(self, samples: Tensor, factorises: bool) -> Iterator[tuple[Tensor, Mixture]]:
        """Of these samples, without any that cannot be solved if values may be read."""
        if self._batch.settings.may_read():
            samples = samples[self.is_solved[samples, 0, 0]]
        if not len(samples):
            return
        _, count, bins = self._logs.shape
        footprint = _VECTORS * bins + 2 * self._form(samples[:1], 1, factorises).footprint()
        footprint += factorises * _MATRICES * bins**2
        for part in samples.split(max(1, working_set(samples) // (footprint * (count + 1)))):
            forms = self._form(part, count, factorises), self._form(part, 1, factorises)
            reg = self._reg[part, None, None]
            yield part, Mixture(forms, self._logs[part], self._weights[part], reg, self._debias)

    def _form(self, samples: Tensor, copies: int, factorises: bool) -> Cost:
        """Newton's steps anneal, which a form for the whole batch may not."""
        samples = samples.repeat_interleave(copies)
        x, y, a, b, _, settings = self._batch.select(samples).gather()
        request = Request(Problem(x, y, a, b, self._reg[samples], settings), False, NO_PASSES)
        forms = cost_class(settings)
        if factorises:
            return Dense(forms.general_form(request.problem).matrix().reshape(-1, *2 * a.shape[1:]))
        shared = forms.shared_form(request) if x is None or len(x) == 1 else None
        return shared or forms.general_form(request.problem)


def _patience(batch: Batch) -> int | None:
    """After how many sweeps a factorisation takes over, if one may."""
    settings, patience = batch.settings, direct_after(batch.a.shape[1])
    if patience is None or settings.tol == 0 or settings.n_iter < NEWTON_BUDGET:
        return None
    return min(patience, settings.n_iter - NEWTON_STEPS)


def _first_eps(mixture: Mixture, may_read: bool) -> Tensor:
    form = mixture.forms[1]
    if not form.anneals:
        return mixture.reg
    live = torch.ones_like(mixture.log_histograms[:, 0], dtype=torch.bool)
    return loop.first_eps(mixture, form.survey(live, live, may_read).spread.reshape(-1, 1, 1))


def solve(batch: Batch, mixtures: Mixtures, count: int) -> Solved:
    """``count`` is the number of a sample's histograms."""
    settings, patience, like = batch.settings, _patience(batch), mixtures.total
    samples, bins = batch.a.shape
    result = loop.Reached(
        *(like.new_zeros(samples, *own) for own in ((count + 1, bins), (1, bins), (1, 1)))
    )
    everyone = torch.arange(samples, device=like.device)
    for part, mixture in mixtures.chunks(everyone, factorises=False):
        eps = _first_eps(mixture, settings.may_read())
        reached = loop.by_sweeps(mixture, eps, patience or settings.n_iter, settings)
        for field, update in zip(result, reached, strict=True):
            field[part] = update
    if patience:
        slow = everyone[~(result.error[:, 0, 0] <= settings.tol)]
        for part, mixture in mixtures.chunks(slow, factorises=True):
            reached = loop.by_newton(mixture, _first_eps(mixture, True), NEWTON_STEPS, settings)
            is_better = ~(result.error[part] <= reached.error) & reached.error.isfinite()
            for field, update in zip(result, reached, strict=True):
                field[part] = update.where(is_better, field[part])

    error = result.error[:, 0, 0].where(mixtures.is_solved[:, 0, 0], 0)
    barycenter = divide(result.barycenter, result.barycenter.sum(-1, keepdim=True))
    barycenter = barycenter.where(mixtures.is_solved, 0)[:, 0]
    barycenter = barycenter.masked_fill((mixtures.status == INVALID)[:, None], math.nan)
    status = mixtures.status | (~(error <= settings.tol)).int() * NOT_CONVERGED
    return Solved(barycenter, result.x, error, status)


def pull_back(batch: Batch, mixtures: Mixtures, x: Tensor, seed: Tensor) -> rule.Pulled:
    """The gradients in the histograms and weights as they were given."""
    settings, patience = batch.settings, _patience(batch)
    like = torch.zeros_like
    result = rule.Pulled(like(x[:, 1:]), like(mixtures.masses), like(mixtures.total))
    everyone = torch.arange(len(x), device=x.device)

    def run(samples: Tensor, sweeps: int | None) -> None:
        for part, mixture in mixtures.chunks(samples, factorises=sweeps is None):
            pulled = rule.pull_back(mixture, x[part], seed[part, None], sweeps, settings)
            is_better = ~(result.residual[part] <= pulled.residual) | (sweeps is not None)
            for field, update in zip(result, pulled, strict=True):
                field[part] = update.where(is_better, field[part])

    run(everyone, patience or settings.n_iter)
    if patience:
        run(everyone[~(result.residual[:, 0, 0] <= settings.tol)], None)
    return rule.Pulled(
        (result.histograms / mixtures.masses).where(mixtures.is_used, 0),
        (result.weights / mixtures.total).where(mixtures.is_used, 0)[..., 0],
        result.residual.where(mixtures.is_solved, 0)[:, 0, 0],
    )
