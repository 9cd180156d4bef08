"""Give accurate potentials to the samples for which ``tol`` is not enough.

It runs when ``f``, ``g`` or ``log_plan`` is read, and for their gradients and those in the weights:

1. A check finds the *loose* samples, whose potentials may be too far off for that output. It is
   ``algorithm.looseness``, or ``sensitivity`` in Numba's backward kernel.
2. They are iterated further, to each of ``Route.tighter_tols``. Numba does that within its kernel.
   Torch does it (``tighter``) only above 256 columns.
3. Those that are still loose get Newton's steps to rounding (``algorithm.refinement``).

On a GPU a loose sample takes thousands of operator calls, as the gradient in the weights does near
a permutation. So can a divergence between nearly equal sides. A ``tol`` above 1e-4 skips all this.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm import looseness, refinement
from ..algorithm.batch import Batch
from ..algorithm.iteration import has_light_bins
from ..core.precision import DEFAULT_TOL
from ..core.problem import Optimum
from ..core.status import NOT_CONVERGED
from . import forward
from .grids import for_engine
from .route import Route
from .tighter import iterate_further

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
    batch: Batch, route: Route, f: Tensor, g: Tensor, output: str, checked: looseness.Check
) -> AccuratePotentials:
    """Refine the samples that the check has found loose."""
    was_loose, system_tol = checked
    if not was_loose.any():
        return AccuratePotentials(f, g, was_loose, was_loose, system_tol)

    f, g, is_loose = f.clone(), g.clone(), was_loose.clone()
    may_iterate = g.shape[1] > _NEWTON_FIRST and not route.engine  # a tuned engine already has
    for tol in route.tighter_tols if may_iterate else ():
        for own, part in route.hand_on(batch, is_loose):
            f[own], g[own] = iterate_further(part, f[own], g[own], tol)
            is_loose[own], system_tol[own] = _check(part, route, f[own], g[own], output, None)

    # A sample that is solved to rounding may be at a kink, where it would never pass the check.
    is_unsolved = torch.zeros_like(is_loose)
    for own, part in route.hand_on(batch, is_loose):
        f[own], g[own], is_solved = refinement.refine(part, f[own], g[own])
        is_unsolved[own] = ~is_solved
    is_still_loose = _check(batch, route, f, g, output, is_unsolved).is_loose
    return AccuratePotentials(f, g, was_loose, is_still_loose, system_tol.masked_fill(is_loose, 0))


def make_accurate_for_reading(
    batch: Batch, route: Route, optimum: Optimum, output: str
) -> AccuratePotentials:
    """The same, after a tuned engine has cleared the samples that it can.

    In a backward pass, the engine's own kernel does that part.
    """
    f, g, is_tuned, _ = optimum
    engine = route.engine_that_solved(is_tuned)
    if engine is None:
        return make_accurate(batch, route, f, g, output, _check(batch, route, f, g, output, None))

    f, g = at_exact_mass(batch, route, f, g, is_tuned)
    found = engine.find_loose(for_engine(batch, route), optimum, output, route.tighter_tols)
    f, g, suspects = found or (f, g, torch.ones_like(is_tuned))
    is_distorted = suspects & is_tuned & _has_raised_weights(batch)
    for own, part in route.hand_on(batch, is_distorted):
        f, g = f.clone(), g.clone()
        again = forward.solve(part, route.on_torch(), None)
        is_solved = ((again.status & NOT_CONVERGED) == 0)[:, None]
        f[own], g[own] = again.f.where(is_solved, f[own]), again.g.where(is_solved, g[own])
    checked = _check(batch, route, f, g, output, suspects)
    accurate = make_accurate(batch, route, f, g, output, checked)
    return accurate._replace(was_loose=accurate.was_loose | is_distorted)


def at_exact_mass(
    batch: Batch, route: Route, f: Tensor, g: Tensor, is_tuned: Tensor
) -> tuple[Tensor, Tensor]:
    """Go on in float64 with the samples of partial transport that a float32 kernel has solved.

    That kernel moves the mass only to its rounding. If some bins hold just the mass, the rounding
    decides which are spare. That moves the potentials, and no error shows it.
    """
    settings = batch.settings
    if not (settings.partial and route.engine) or settings.dtype == settings.working_dtype:
        return f, g
    f, g, tol = f.clone(), g.clone(), min(settings.tol, DEFAULT_TOL[settings.working_dtype])
    for own, part in route.hand_on(batch, is_tuned):
        f[own], g[own] = iterate_further(part, f[own], g[own], tol)
    return f, g


def _has_raised_weights(batch: Batch) -> Tensor | bool:
    """Which samples have a weight below 1e-10 of the mass on both sides, in a float32 call.

    A float32 kernel raises the lightest weights. If both sides have one, that moves their
    potentials, and no error shows it. So the torch engine solves such a sample again.
    """
    if batch.settings.dtype == batch.settings.working_dtype:
        return False
    a, b = (batch.settings.widen(weights) for weights in (batch.a, batch.b))
    return has_light_bins(a / a.sum(-1, keepdim=True)) & has_light_bins(b / b.sum(-1, keepdim=True))


def _check(
    batch: Batch, route: Route, f: Tensor, g: Tensor, output: str, samples: Tensor | None
) -> looseness.Check:
    """Check the samples in this mask, or all. The others pass."""
    check = functools.partial(
        looseness.check_batch, output=output, has_rounded_f=route.has_rounded_f
    )
    if samples is None:
        return check(batch, f, g)
    is_loose, system_tol = torch.zeros_like(samples), torch.full_like(g[:, 0], math.inf)
    for own, part in route.hand_on(batch, samples):
        is_loose[own], system_tol[own] = check(part, f[own], g[own])
    return looseness.Check(is_loose, system_tol)
