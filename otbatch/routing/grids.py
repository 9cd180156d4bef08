"""A tuned engine takes a small grid as the cloud of its cells where that is faster.

A grid is small up to 2048 cells, and only the cells with mass count towards its cloud's time. For
``plan``, ``log_plan`` and ``apply``, which visit every pair, a small grid always runs that way. No
cloud has a periodic grid's cost, so that is given as one shared matrix instead.
"""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..algorithm.batch import Batch, Table
from ..costs.axes import GridAxis, grid_axes, wraps_around
from .route import Route


def for_engine(batch: Batch, route: Route, needs_pairs: bool = False) -> Batch:
    """The batch as the route's tuned engine is to get it.

    Args:
        needs_pairs: Whether the work visits every pair, so that it cannot go an axis at a time.
    """
    most_pairs = route.offer.cloud_pairs
    if most_pairs is None:
        return batch
    if needs_pairs or batch.pairs <= most_pairs or _mean_pairs_with_mass(batch) <= most_pairs:
        return _as_matrix(batch) if wraps_around(grid_axes(batch.settings)) else _as_cloud(batch)
    return batch


def _mean_pairs_with_mass(batch: Batch) -> float:
    return int(batch.a.count_nonzero()) * int(batch.b.count_nonzero()) / len(batch) ** 2


def _as_matrix(batch: Batch) -> Batch:
    settings = batch.settings
    matrix = torch.zeros(1, 1, dtype=settings.dtype, device=batch.a.device)
    for axis in grid_axes(settings):
        costs = axis.cost_rows(settings.widen(batch.reg)).to(settings.dtype)
        matrix = matrix[:, None, :, None] + costs[:, None]
        matrix = matrix.flatten(2).flatten(0, 1)
    shared = Table.of(matrix[None], (len(batch),))
    return replace(batch, x=shared, settings=settings._replace(kind="dense"))


def _as_cloud(batch: Batch) -> Batch:
    settings, axes = batch.settings, grid_axes(batch.settings)
    cells = Table.of(_cells(axes, settings.dtype), (len(batch),))
    return replace(batch, x=cells, y=cells, settings=settings._replace(kind=axes[0].metric))


@functools.lru_cache(8)
def _cells(axes: tuple[GridAxis, ...], dtype: torch.dtype) -> Tensor:
    """Their coordinates (1, n, d) about the grid's centre, on the CPU."""
    shape, spacing = [axis.size for axis in axes], [axis.spacing for axis in axes]
    places = np.indices(shape).reshape(len(shape), -1).T - (np.array(shape) - 1) / 2
    return torch.from_numpy(places * spacing)[None].to(dtype).contiguous()
