"""Give the loose samples accurate potentials, when an output that follows them is read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import looseness, refinement
from ..algorithm.batch import Batch
from ..algorithm.iteration import has_light_bins
from ..core.problem import Optimum
from .engines import engine_for
from .tighter import further_tolerances, iterate_further, solve_afresh

_NEWTON_FIRST = 256  # columns. Up to this many, Newton's steps cost less than more iterations.


class AccuratePotentials(NamedTuple):
    """Those of a whole batch, and what was done to each sample."""

    f: Tensor
    g: Tensor
    was_loose: Tensor
    is_still_loose: Tensor
    system_tol: Tensor
    """The relative residual that the adjoint system may keep. 0 asks for a factorisation."""


def make_accurate(
    batch: Batch, f: Tensor, g: Tensor, output: str, suspects: Tensor | None = None
) -> AccuratePotentials:
    """Check the samples, or only the ``suspects``, and refine those that are loose."""
    was_loose, system_tol = _check(batch, f, g, output, suspects)
    if not was_loose.any():
        return AccuratePotentials(f, g, was_loose, was_loose, system_tol)

    f, g, is_loose = f.clone(), g.clone(), was_loose.clone()
    for tol in further_tolerances(batch.settings) if g.shape[1] > _NEWTON_FIRST else ():
        if len(own := is_loose.nonzero()[:, 0]):
            part = batch.select(own)
            f[own], g[own] = iterate_further(part, f[own], g[own], tol)
            is_loose[own], system_tol[own] = looseness.check(part, f[own], g[own], output)

    # A sample that is solved to rounding may be at a kink, where it would never pass the check.
    is_unsolved = torch.zeros_like(is_loose)
    if len(own := is_loose.nonzero()[:, 0]):
        f[own], g[own], is_solved = refinement.refine(batch.select(own), f[own], g[own])
        is_unsolved[own] = ~is_solved
    is_still_loose = _check(batch, f, g, output, is_unsolved).is_loose
    return AccuratePotentials(f, g, was_loose, is_still_loose, system_tol.masked_fill(is_loose, 0))


def make_accurate_for_reading(batch: Batch, optimum: Optimum, output: str) -> AccuratePotentials:
    """The same, after a tuned engine has cleared the samples that it can.

    In a backward pass, the engine's own kernel does that part.
    """
    f, g, is_tuned, _ = optimum
    engine = engine_for(batch, is_tuned)
    suspects = engine.find_loose(batch, optimum, output) if engine else None
    for tol in further_tolerances(batch.settings):
        if engine and suspects is not None and len(own := (suspects & is_tuned).nonzero()[:, 0]):
            f, g, part = f.clone(), g.clone(), batch.select(own)
            f[own], g[own] = iterate_further(part, f[own], g[own], tol)
            still_loose = engine.find_loose(part, Optimum(f[own], g[own], is_tuned[own]), output)
            assert still_loose is not None
            suspects[own] = still_loose

    is_distorted = torch.zeros_like(is_tuned)
    if engine and batch.settings.dtype != batch.settings.working_dtype:
        is_distorted = _is_light_on_both_sides(batch) & is_tuned
        is_distorted = is_distorted if suspects is None else is_distorted & suspects
        if len(own := is_distorted.nonzero()[:, 0]):
            f, g = f.clone(), g.clone()
            f[own], g[own] = solve_afresh(batch.select(own), f[own], g[own])
    accurate = make_accurate(batch, f, g, output, suspects)
    return accurate._replace(was_loose=accurate.was_loose | is_distorted)


def _is_light_on_both_sides(batch: Batch) -> Tensor:
    """A float32 kernel raises such weights. That moves their potentials, and no error shows it."""
    a, b = (batch.settings.widen(weights) for weights in (batch.a, batch.b))
    return has_light_bins(a / a.sum(-1, keepdim=True)) & has_light_bins(b / b.sum(-1, keepdim=True))


def _check(
    batch: Batch, f: Tensor, g: Tensor, output: str, samples: Tensor | None
) -> looseness.Check:
    """Check the samples in this mask. The others pass."""
    if samples is None:
        return looseness.check(batch, f, g, output)
    is_loose, system_tol = torch.zeros_like(samples), torch.full_like(g[:, 0], math.inf)
    if len(own := samples.nonzero()[:, 0]):
        is_loose[own], system_tol[own] = looseness.check(batch.select(own), f[own], g[own], output)
    return looseness.Check(is_loose, system_tol)
