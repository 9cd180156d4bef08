"""Refine the potentials of the samples that need it, when an output that follows them is read."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import refinement
from ..algorithm.batch import Batch
from ..algorithm.looseness import system_tolerances
from ..core.precision import DEFAULT_TOL
from ..core.problem import Optimum
from .engines import engine_for
from .tighter import iterate_further


class Refinement(NamedTuple):
    """For all the samples."""

    f: Tensor
    g: Tensor
    is_changed: Tensor
    system_tols: Tensor
    """As ``looseness.system_tolerances``. A sample with 0 has been solved to rounding."""
    is_inaccurate: Tensor
    """The samples that could not be refined far enough."""


def refined(
    batch: Batch, f: Tensor, g: Tensor, field: str, suspects: Tensor | None = None
) -> Refinement:
    """Make the potentials accurate enough for this field. Only the ``suspects`` may not be."""
    tols = _tolerances(batch, f, g, field, suspects)
    is_changed, is_unsolved = tols == 0, torch.zeros_like(tols, dtype=torch.bool)
    if not is_changed.any():
        return Refinement(f, g, is_changed, tols, is_unsolved)

    f, g = f.clone(), g.clone()
    if g.shape[1] > refinement.SMALL_SYSTEM:
        loose = is_changed.nonzero()[:, 0]
        f[loose], g[loose] = iterate_further(batch.select(loose), f[loose], g[loose])
        tols = _tolerances(batch, f, g, field, is_changed).where(is_changed, tols)
    if len(loose := (tols == 0).nonzero()[:, 0]):
        f[loose], g[loose], is_solved = _refine(batch.select(loose), f[loose], g[loose])
        is_unsolved[loose] = ~is_solved
    is_inaccurate = _tolerances(batch, f, g, field, is_unsolved) == 0
    return Refinement(f, g, is_changed, tols, is_inaccurate)


def refined_for_reading(batch: Batch, optimum: Optimum, field: str) -> Refinement:
    """As ``refined``, after a tuned engine has cleared the samples that it can."""
    f, g, is_tuned, _ = optimum
    engine = engine_for(batch, is_tuned)
    suspects = engine.find_loose(batch, optimum, field) if engine else None
    if engine and suspects is not None and len(own := (suspects & is_tuned).nonzero()[:, 0]):
        f, g, part = f.clone(), g.clone(), batch.select(own)
        f[own], g[own] = iterate_further(part, f[own], g[own])
        still_loose = engine.find_loose(part, Optimum(f[own], g[own], is_tuned[own]), field)
        assert still_loose is not None
        suspects[own] = still_loose
    return refined(batch, f, g, field, suspects)


def _tolerances(batch: Batch, f: Tensor, g: Tensor, field: str, samples: Tensor | None) -> Tensor:
    """Those of the samples in this mask, and +inf for the others."""
    if samples is None:
        return system_tolerances(batch, f, g, field)
    tols = torch.full_like(g[:, 0], math.inf)
    if len(own := samples.nonzero()[:, 0]):
        tols[own] = system_tolerances(batch.select(own), f[own], g[own], field)
    return tols


def _refine(batch: Batch, f: Tensor, g: Tensor) -> refinement.Refined:
    # These settings select the forms that are exact in the working dtype.
    dtype = batch.settings.working_dtype
    exact = replace(batch, settings=batch.settings._replace(dtype=dtype, tol=DEFAULT_TOL[dtype]))
    chunks = exact.chunks(extra=refinement.system_size(batch.pairs, g.shape[1]))
    parts = [refinement.refine(chunk, f[own], g[own]) for own, chunk in chunks]
    return refinement.Refined(*map(torch.cat, zip(*parts, strict=True)))
