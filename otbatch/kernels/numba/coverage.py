"""Which calls the kernels can take.

They take every dense cost and all clouds. They take a grid if it has at most 2048 cells, and so can
run as a cloud or a matrix, or if it fits ``grid.tiled``. For that, ``reg`` must be at least 0.214
times the widest spacing squared, or under the cityblock metric 0.031 times that spacing. Under
``unroll`` they take only balanced problems, on a dense cost or on clouds small enough to store it.

Of a call that they take, these are left to torch, besides the samples that they decline:

- ``plan``, ``log_plan`` and ``apply`` on a grid that cannot run as a cloud or a matrix.
- The gradients at empty bins of every output but the two losses.
- A sample with a cotangent on the potential of an empty bin.
- In float32, the gradients in the weights of an unbalanced sample with ``rho`` above about
  ``1e4 reg``.
- In partial transport: the empty bins' potentials, ``find_loose``, the gradients of ``f``, ``g``
  and ``log_plan``, and all gradients in the weights.
"""

import math
from collections.abc import Sequence

import torch

from ...core.precision import FLOAT32_DISTANCES, LIMITS
from ...costs.axes import GridAxis, diameter, grid_axes, wraps_around
from ...costs.separable import WIDEST_BLOCK
from ..base import Facts, Offer
from .blocks import KINDS, LOG2_E, padded
from .grid.tiled import WIDEST_RANGE
from .launch import iterations_between_interrupts
from .simd import LANES
from .sparse import passes
from .steps import run_step

# A grid's time for each cell and for each of its partners along an axis, in pairs of a cloud.
_PER_CELL, _PER_PARTNER = 60.0, 0.9
_PER_TILED_CELL = 250.0
# Of the largest cost to reg. Beyond it, a float32 cloud's samples begin to be declined.
_STEEPEST_CLOUD = 2.0**14
_STEEPEST_LONG_LINE = 200.0  # beyond this ratio, a long line's float32 potentials are inaccurate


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
        may_visit_pairs = is_small and _has_exact_pairs(facts)
        has_kernel = may_visit_pairs or _fits_tiles(facts)
        cloud_pairs = _cloud_pairs(facts) if may_visit_pairs else None
    else:
        has_kernel = settings.kind == "dense" or is_cloud
    return Offer(iterations if has_kernel else 0, passes, cloud_pairs, run_step)


def _has_exact_pairs(facts: Facts) -> bool:
    """A cloud declines a sample whose distances round too coarsely, but a matrix counts as exact.

    So a periodic grid becomes a float32 matrix only if none of its costs do.
    """
    axes = grid_axes(facts.settings)
    is_rounded = wraps_around(axes) and facts.settings.dtype == torch.float32
    return not is_rounded or diameter(axes) <= FLOAT32_DISTANCES * facts.least_reg


def _fits_tiles(facts: Facts) -> bool:
    """Whether a grid's blur is wide enough for the kernels that go an axis at a time."""
    across_a_tile = max(axis.cost_at(LANES - 1) for axis in grid_axes(facts.settings))
    return LOG2_E * across_a_tile <= WIDEST_RANGE * facts.least_reg


def _gains_by_the_chain(axes: Sequence[GridAxis], steepness: float, is_tiled: bool) -> bool:
    """Whether the grid is a line that needs ``grid.chain``, which its cloud would lack."""
    sizes = [axis.size for axis in axes if axis.size > 1]
    if len(sizes) != 1:
        return False
    return is_tiled or (sizes[0] > WIDEST_BLOCK and steepness > _STEEPEST_LONG_LINE)


def _cloud_pairs(facts: Facts) -> float:
    """See ``Offer.cloud_pairs``."""
    if not _fits_tiles(facts):
        return math.inf
    axes = grid_axes(facts.settings)
    steepness = diameter(axes) / facts.least_reg
    is_tiled = steepness > LIMITS[torch.float64].span
    if steepness > _STEEPEST_CLOUD or _gains_by_the_chain(axes, steepness, is_tiled):
        return -math.inf
    sizes = [padded(axis.size) for axis in axes]
    per_cell = _PER_TILED_CELL if is_tiled else _PER_CELL + _PER_PARTNER * sum(sizes)
    return per_cell * math.prod(sizes)
