"""How ill-conditioned debiasing is at a given ``reg``.

Debiasing inverts the kernel ``exp(-C / reg)``. A residual of ``tol`` leaves an error of up to
``tol`` over the kernel's least eigenvalue, where the largest is 1. On a grid the least one falls
exponentially as ``reg`` grows: it is 0.03 at one squared pixel, and 1e-10 at five.

That eigenvalue is bounded by Cholesky factorisations, with each row of the kernel divided by its
sum. Below 0.02, ``tol`` is made ten times tighter. Below 0.002 the sample counts as *singular*, and
gets the prior of ``phases``. If it is negative, the prior's weight rises until it outweighs that.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.memory import working_set
from ...core.problem import Settings
from ...costs.axes import grid_axes
from ...costs.description import cost_class
from ...costs.separable import Separable
from .inputs import BarycenterBatch

WELL_CONDITIONED = 2e-2  # the least eigenvalue down to which tol needs no tightening
SINGULAR = 2e-3  # below this one, a prior decides the fine detail
# The prior decides the detail that the kernel shrinks by more than its weight. The larger weights
# are for kernels with negative eigenvalues, as on a circle, and make the objective convex again.
_PRIOR_WEIGHTS = 5e-3, 2e-2, 8e-2, 0.32
_BISECTIONS = 6
_PATCH = 256  # bins of a grid. So many have nearly the least eigenvalue of any larger grid.
_COPIES = 6  # of a cost, held at once


class Conditioning(NamedTuple):
    """The tensors are (B, 1, 1)."""

    is_ill_conditioned: Tensor
    prior_weight: Tensor
    """It is 0 unless the sample is singular."""
    sharp_reg: Tensor
    """For a singular sample, about the largest ``reg`` that is well-conditioned."""
    may_be_singular: bool
    """Whether any sample is, or only a forbidden read could tell."""


def conditioning(inputs: BarycenterBatch) -> Conditioning:
    """A sample that is not debiased, or cannot be solved, counts as well-conditioned."""
    batch, reg, is_solved = inputs.batch, inputs.reg, inputs.is_solved
    if not (inputs.debias and len(reg)):
        return Conditioning(torch.zeros_like(is_solved), torch.zeros_like(reg), reg, False)
    settings, bins, regs = batch.settings, batch.a.shape[1], reg[:, 0, 0]
    samples = torch.arange(len(reg), device=reg.device)
    is_shared = batch.x is None or len(batch.x.entries) == 1
    if is_shared and (settings.known_reg or (batch.may_hand_on() and (regs == regs[0]).all())):
        samples = samples[:1]

    # A grid at a known reg needs no tensor of the device's, so it needs no read either.
    is_on_host = batch.x is None and settings.known_reg > 0
    may_read = is_on_host or batch.may_hand_on()
    patch = None
    if batch.x is None:
        patch = _patch_costs(settings, reg.new_empty(0, device="cpu") if is_on_host else reg)
        bins = len(patch)
    chunks = []
    for part in samples.split(max(1, working_set(reg) // (_COPIES * bins**2))):
        own_reg = regs[part]
        if settings.known_reg:
            device = "cpu" if is_on_host else reg.device
            own_reg = torch.full(part.shape, settings.known_reg, dtype=reg.dtype, device=device)
        problem = batch.select(part).gather()._replace(reg=own_reg)
        costs = cost_class(settings).general_form(problem).matrix() if patch is None else patch
        chunks.append(_of_costs(costs.reshape(-1, bins, bins), own_reg, may_read))
    facts = [torch.cat(own)[:, None, None] for own in zip(*chunks, strict=True)]
    may_be_singular = not may_read or bool(facts[1].any())
    if is_on_host:
        facts = [reg.new_full((), own.item(), dtype=own.dtype) for own in facts]
    is_ill_conditioned, prior_weight, sharp_reg = facts
    prior_weight = prior_weight * is_solved
    sharp_reg = sharp_reg.where(prior_weight > 0, reg)
    return Conditioning(is_ill_conditioned & is_solved, prior_weight, sharp_reg, may_be_singular)


def _patch_costs(settings: Settings, like: Tensor) -> Tensor:
    """A cost (n, n) whose kernel has about the least eigenvalue of a grid's.

    Negative eigenvalues come from going all round a periodic axis. So each one that the patch cuts
    short is added as a block of its own.
    """
    axes = grid_axes(settings)
    side = max(2, int(_PATCH ** (1 / len(axes))))
    patch = [own._replace(size=side, is_periodic=False) if own.size > side else own for own in axes]
    cut = [own for own in axes if own.is_periodic and own.size > side]
    rings = [[own._replace(size=min(own.size, _PATCH))] for own in cut]
    blocks = [Separable(own, 0.0, like).matrix() for own in (patch, *rings)]
    is_within = torch.block_diag(*map(torch.ones_like, blocks)) > 0
    return torch.block_diag(*blocks).where(is_within, math.inf)


def _of_costs(costs: Tensor, reg: Tensor, may_read: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors of a ``Conditioning``, each (B,), from costs (B or 1, n, n)."""
    # A cost of the form u_i + u_j changes no plan. Without it, the kernel's diagonal is 1.
    halves = costs.diagonal(dim1=1, dim2=2) / 2
    distances = (costs - halves[:, :, None] - halves[:, None]).nan_to_num_(math.inf, math.inf)
    distances.diagonal(dim1=1, dim2=2).zero_()
    is_ill_conditioned = ~_has_eigenvalues_above(WELL_CONDITIONED, distances, reg)
    if may_read and not is_ill_conditioned.any():
        return is_ill_conditioned, torch.zeros_like(reg), reg

    # Bins that nearly coincide are left unresolved, since so small a reg would be slow.
    to_nearest = distances.where(distances > 0, math.inf).amin(-1)
    low, high = (_finite_median(to_nearest) / 4).fmin(reg), reg
    # A cost that is nothing like a distance has no reg at which debiasing is well-conditioned.
    is_ill_conditioned &= _has_eigenvalues_above(-SINGULAR, distances, low)
    is_singular = (low < reg) & ~_has_eigenvalues_above(SINGULAR, distances, reg)
    is_singular &= is_ill_conditioned
    if may_read and not is_singular.any():
        return is_ill_conditioned, torch.zeros_like(reg), reg

    weight = torch.full_like(reg, _PRIOR_WEIGHTS[0])
    for smaller, larger in itertools.pairwise(_PRIOR_WEIGHTS):
        weight.masked_fill_(~_has_eigenvalues_above(-smaller / 2, distances, reg), larger)
    for _ in range(_BISECTIONS):
        middle = low.sqrt() * high.sqrt()
        passes = _has_eigenvalues_above(WELL_CONDITIONED, distances, middle)
        low, high = middle.where(passes, low), high.where(passes, middle)
    return is_ill_conditioned, weight * is_singular, low


def _finite_median(values: Tensor) -> Tensor:
    """Of the entries below +inf, or else +inf. Apple's GPUs lack ``nanmedian`` in torch 2.6."""
    count = (values < math.inf).sum(-1, keepdim=True)
    middle = (count - 1).clamp_min(0) // 2
    return values.sort(-1).values.gather(-1, middle)[..., 0]


def _has_eigenvalues_above(least: float, distances: Tensor, reg: Tensor) -> Tensor:
    """Whether all of the kernel's are, once each of its rows is divided by its sum."""
    kernel = (distances / -reg[:, None, None]).clamp_min_(math.log(torch.finfo(reg.dtype).eps))
    kernel.exp_().diagonal(dim1=1, dim2=2).sub_(least * kernel.sum(-1))
    return torch.linalg.cholesky_ex(kernel)[1] == 0
