"""Whether the kernels take a grid as one, or as the cloud of its cells."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ....algorithm.batch import Batch, Table
from ....core.memory import working_set
from ....core.precision import LIMITS
from ....costs.separable import diameter
from ..blocks import LOG2_E, padded
from ..launch import NUMPY
from .tiled import STEEPEST

# Up to this many of a cloud's pairs for each cell of a separable grid, the cloud is the faster. A
# separable grid pays for each cell, and for each of its partners along an axis.
_PER_CELL, _PER_PARTNER = 60.0, 0.9
_PER_TILED_CELL = 250.0
# Of the largest cost to reg. Beyond it, a float32 cloud's samples begin to be declined.
_STEEPEST_CLOUD = 2.0**14


def _least_reg(batch: Batch) -> float:
    reg = batch.settings.known_reg
    return reg or float(batch.reg.where(batch.reg > 0, math.inf).min())


def fits_tiles(batch: Batch) -> bool:
    return LOG2_E * max(batch.settings.cost_floats) ** 2 <= STEEPEST * _least_reg(batch)


def is_small(batch: Batch) -> bool:
    """Whether a thread can hold a sample's pairs."""
    return batch.pairs <= working_set(batch.a)


def _is_cloud_faster(batch: Batch) -> bool:
    """A cloud has only the cells with mass."""
    shape, spacing = batch.settings.cost_integers, batch.settings.cost_floats
    ratio = diameter(shape, spacing) / _least_reg(batch)
    if ratio > _STEEPEST_CLOUD:
        return False
    sizes = [padded(size) for size in shape]
    is_tiled = ratio > LIMITS[torch.float64].span
    per_cell = _PER_TILED_CELL if is_tiled else _PER_CELL + _PER_PARTNER * sum(sizes)
    most_pairs = per_cell * math.prod(sizes)
    if batch.pairs <= most_pairs:
        return True
    n, m = (int(side.count_nonzero()) / len(batch) for side in (batch.a, batch.b))
    return n * m <= most_pairs


@functools.lru_cache(8)
def _cells(shape: tuple[int, ...], spacing: tuple[float, ...], dtype: torch.dtype) -> np.ndarray:
    places = np.indices(shape).reshape(len(shape), -1).T - (np.array(shape) - 1) / 2
    return np.ascontiguousarray((places * spacing)[None], NUMPY[dtype])


def _as_cloud(batch: Batch) -> Batch:
    settings = batch.settings
    points = _cells(tuple(settings.cost_integers), tuple(settings.cost_floats), settings.dtype)
    cells = Table.of(torch.from_numpy(points), (len(batch),))
    return replace(batch, x=cells, y=cells, settings=settings._replace(kind="sqeuclidean"))


def best_form(batch: Batch, needs_pairs: bool = False) -> Batch:
    """The batch, or else the same with a cloud for its grid.

    Args:
        needs_pairs: Whether the work is something that no separable grid can do.
    """
    if batch.settings.kind != "grid" or batch.settings.unroll or not is_small(batch):
        return batch
    prefers_cloud = needs_pairs or not fits_tiles(batch) or _is_cloud_faster(batch)
    return _as_cloud(batch) if prefers_cloud else batch


def in_best_form(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an engine's function whose first argument is the batch."""

    @functools.wraps(function)
    def call(batch: Batch, *rest: Any) -> Any:
        return function(best_form(batch), *rest)

    return call
