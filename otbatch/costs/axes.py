"""The axes of a grid. Its cost is the sum of one cost along each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.problem import Settings

POWERS = {"sqeuclidean": 2, "cityblock": 1}
"""Of the distance along an axis, by metric."""


class GridAxis(NamedTuple):
    size: int
    spacing: float
    metric: str
    is_periodic: bool

    def farthest(self) -> int:
        """The largest distance, in cells."""
        return self.size // 2 if self.is_periodic else self.size - 1

    def cost_at(self, cells: int) -> float:
        return float((cells * self.spacing) ** POWERS[self.metric])

    def line_costs(self, separations: Tensor) -> Tensor:
        """The costs of these differences of coordinates, if the axis did not wrap around."""
        return separations.abs() if self.metric == "cityblock" else separations**2

    def costs(self, separations: Tensor) -> Tensor:
        """The costs of these differences between the coordinates of its cells."""
        if self.is_periodic:
            distances = separations.abs()
            separations = distances.minimum(self.size * self.spacing - distances)
        return self.line_costs(separations)

    def cost_rows(self, like: Tensor, rows: Tensor | None = None) -> Tensor:
        """The costs (..., size) from these cells (...), or from all, in the dtype of ``like``."""
        places = torch.arange(self.size, dtype=like.dtype, device=like.device)
        return self.costs(((places if rows is None else rows)[..., None] - places) * self.spacing)


def as_floats(spacing: Sequence[float], metric: str, periodic: Sequence[bool]) -> tuple[float, ...]:
    """A grid's ``Settings.cost_floats``: the spacings, the power, and 1 for each periodic axis.

    The default options are left out, as they are in older pickles.
    """
    if metric == "sqeuclidean" and not any(periodic):
        return tuple(spacing)
    return (*spacing, float(POWERS[metric]), *[float(flag) for flag in periodic])


def axes_from(shape: Sequence[int], floats: Sequence[float]) -> tuple[GridAxis, ...]:
    """The inverse of ``as_floats``."""
    spacing, options = floats[: len(shape)], floats[len(shape) :]
    power, *periodic = options or (POWERS["sqeuclidean"], *[False] * len(shape))
    metric = "cityblock" if power == POWERS["cityblock"] else "sqeuclidean"
    each = zip(shape, spacing, periodic, strict=True)
    return tuple(GridAxis(size, step, metric, bool(flag)) for size, step, flag in each)


def grid_axes(settings: Settings) -> tuple[GridAxis, ...]:
    return axes_from(settings.cost_integers, settings.cost_floats)


def diameter(axes: Sequence[GridAxis]) -> float:
    """The largest cost."""
    return sum(axis.cost_at(axis.farthest()) for axis in axes)


def wraps_around(axes: Sequence[GridAxis]) -> bool:
    """If not, the grid's cost is that of the cloud of its cells."""
    return any(axis.is_periodic for axis in axes)


def has_squared_distances(axes: Sequence[GridAxis]) -> bool:
    """Whether the cost is the squared Euclidean distance between the cells' coordinates."""
    return axes[0].metric == "sqeuclidean" and not wraps_around(axes)
