"""Which calls the kernels can take."""

import math

import torch

from ...core.precision import LIMITS
from ...costs.separable import diameter
from ..base import Facts, Offer
from .blocks import KINDS, LOG2_E, padded
from .grid.tiled import STEEPEST
from .launch import iterations_between_interrupts
from .sparse import passes
from .steps import run_step

# A grid's time for each cell and for each of its partners along an axis, in pairs of a cloud.
_PER_CELL, _PER_PARTNER = 60.0, 0.9
_PER_TILED_CELL = 250.0
# Of the largest cost to reg. Beyond it, a float32 cloud's samples begin to be declined.
_STEEPEST_CLOUD = 2.0**14


def offer(facts: Facts) -> Offer:
    settings, is_small = facts.settings, facts.pairs <= facts.working_set
    iterations = iterations_between_interrupts(facts.n, facts.m, facts.working_set, settings.n_iter)
    is_matrix = settings.kind in ("dense", "scores")
    is_cloud = settings.kind in KINDS and not is_matrix and settings.kind != "grid"
    cloud_pairs = None
    if settings.unroll:
        is_stored = is_matrix or (is_cloud and is_small)
        has_kernel = is_stored and settings.balanced() and settings.n_iter <= iterations
    elif settings.kind == "grid":
        has_kernel = is_small or _fits_tiles(facts)
        cloud_pairs = _cloud_pairs(facts) if is_small else None
    else:
        has_kernel = settings.kind == "dense" or is_cloud
    return Offer(iterations if has_kernel else 0, passes, cloud_pairs, run_step)


def _fits_tiles(facts: Facts) -> bool:
    """Whether a grid's blur is wide enough for the kernels that go an axis at a time."""
    return LOG2_E * max(facts.settings.cost_floats) ** 2 <= STEEPEST * facts.least_reg


def _cloud_pairs(facts: Facts) -> float:
    """See ``Offer.cloud_pairs``."""
    if not _fits_tiles(facts):
        return math.inf
    shape, spacing = facts.settings.cost_integers, facts.settings.cost_floats
    steepness = diameter(shape, spacing) / facts.least_reg
    if steepness > _STEEPEST_CLOUD:
        return -math.inf
    sizes = [padded(size) for size in shape]
    is_tiled = steepness > LIMITS[torch.float64].span
    per_cell = _PER_TILED_CELL if is_tiled else _PER_CELL + _PER_PARTNER * sum(sizes)
    return per_cell * math.prod(sizes)
