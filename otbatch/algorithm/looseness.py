"""Find the *loose* samples: those that are within ``tol``, but whose potentials may be far off.

Near a permutation, or between blocks, little mass links the parts of a plan. A marginal error of
``tol`` then leaves their potentials free to shift against each other. That hardly changes the
losses or the plan, but it does change the *sensitive* outputs: ``f``, ``g``, ``log_plan`` and the
gradients in the weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import TIGHTEST_TOL
from ..core.problem import Settings
from .batch import Batch, Chunk
from .derivatives import Needs
from .iteration import Iteration
from .linearisation import has_mass, moving_weights, system_at
from .outputs import transport_cost
from .over_rows import OverRows
from .schedule import SYSTEM_SHARE, allowance, linear_gradient_scale, promises_accuracy


class Check(NamedTuple):
    """For each sample. One that is not within ``tol`` promises nothing, so it is not loose."""

    is_loose: Tensor
    system_tol: Tensor
    """The relative residual that its adjoint system may keep, if it is not loose."""


def may_be_loose(settings: Settings) -> bool:
    """Whether samples are checked. A self term has ``f = g``, so its blocks cannot shift."""
    return promises_accuracy(settings.stopping_tol()) and not settings.symmetric()


def is_sensitive(settings: Settings, output: str, needs: Needs) -> bool:
    """Whether these gradients of an output follow the potentials themselves."""
    return may_be_loose(settings) and (needs.a or needs.b or output in ("potentials", "log_plan"))


def check(batch: Batch, f: Tensor, g: Tensor, output: str) -> Check:
    """Judge the potentials by what this output tolerates.

    Newton's step would measure the error of ``g``. This bounds that step for all marginal errors
    of the present size, so it also finds a plan whose blocks are in balance only by chance. The
    adjoint system magnifies its residual by the same factor.
    """
    parts = [_check_chunk(chunk, f[own], g[own], output) for own, chunk in batch.chunks()]
    return Check(*map(torch.cat, zip(*parts, strict=True)))


def _check_chunk(chunk: Chunk, f: Tensor, g: Tensor, output: str) -> Check:
    settings, reg = chunk.settings, chunk.reg[:, None]
    iteration = Iteration(chunk.cost, *moving_weights(chunk, f, g), settings)
    iteration.set_eps(reg)
    evaluation = iteration(iteration.above_least(g) / reg)
    masses = iteration.plan(evaluation).columns
    shares = masses / masses.sum(-1, keepdim=True)
    distances = (evaluation.g - vecdot(shares, evaluation.g)[:, None]).abs()
    deviation = vecdot(shares, distances)[:, None]

    # Rounded distances or potentials give a slightly different plan from the one that was solved.
    rounding = torch.finfo(settings.dtype).eps * deviation + iteration.noise(evaluation)
    is_converged = evaluation.error <= 2 * (settings.tol + rounding)
    error = evaluation.error.clamp_min(TIGHTEST_TOL[reg.dtype])
    errors = (evaluation.excess.expm1().abs() + error).where(is_converged & ~iteration.empty_b, 0)
    rtol, ceiling = allowance(output, settings.role)
    system = system_at(iteration, evaluation)
    bounds = system.bound_solutions(errors[:, None], ceiling, settings.n_iter)[:, 0]

    counts = is_converged & has_mass(iteration, evaluation)
    bounds, distances = bounds.where(counts, 0), distances.where(counts, 0)
    mean_distance = distances.sum(-1, keepdim=True) / counts.sum(-1, keepdim=True)
    sizes = distances + mean_distance
    if output == "linear":
        moved = iteration.mass * masses.sum(-1, keepdim=True)
        magnification = bounds.amax(-1, keepdim=True) / error
        scale = linear_gradient_scale(_excess_cost(chunk, f, g, moved) / reg, magnification)
        sizes = sizes.fmin(scale)  # which is NaN if no mass moves
    allowed = (rtol * sizes).clamp_max(ceiling)
    in_worst_column = (bounds / allowed).where(bounds != 0, 0).amax(-1)
    # Behind a softmax, the gradient is weighted by the masses.
    mean_bound = vecdot(shares, bounds)
    by_mass = (mean_bound / (2 * rtol * deviation[:, 0])).where(mean_bound != 0, 0)
    used = in_worst_column.maximum(by_mass).where(counts.any(-1), 0)  # of the allowance
    system_tol = (SYSTEM_SHARE * error[:, 0] / used).where(used > 0, math.inf)
    return Check(is_loose=~(used <= 1), system_tol=system_tol)


def _excess_cost(chunk: Chunk, f: Tensor, g: Tensor, moved: Tensor) -> Tensor:
    """By how much the mean cost of the ``moved`` mass (B, 1) exceeds the least cost."""
    survey = OverRows(chunk.settings).survey(chunk.cost, chunk.a > 0, chunk.b > 0, may_read=True)
    return (transport_cost(chunk, f, g) / moved[:, 0] - survey.least)[:, None]
