"""A tuned engine takes a small grid as the cloud of its cells where that is faster."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..algorithm.batch import Batch, Table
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
        return _as_cloud(batch)
    return batch


def _mean_pairs_with_mass(batch: Batch) -> float:
    return int(batch.a.count_nonzero()) * int(batch.b.count_nonzero()) / len(batch) ** 2


def _as_cloud(batch: Batch) -> Batch:
    settings = batch.settings
    points = _cells(settings.cost_integers, settings.cost_floats, settings.dtype)
    cells = Table.of(points, (len(batch),))
    return replace(batch, x=cells, y=cells, settings=settings._replace(kind="sqeuclidean"))


@functools.lru_cache(8)
def _cells(shape: tuple[int, ...], spacing: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """Their coordinates (1, n, d) about the grid's centre, on the CPU."""
    places = np.indices(shape).reshape(len(shape), -1).T - (np.array(shape) - 1) / 2
    return torch.from_numpy(places * spacing)[None].to(dtype).contiguous()
