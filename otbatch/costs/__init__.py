"""Ground costs. Each knows how to apply its kernel; see ``base.Cost``."""

from torch import Tensor

from ..core.precision import widen
from ..core.problem import Settings
from .base import Cost
from .dense import Dense
from .grid import Grid, Separable
from .point_cloud import Cloud, PointCloud

__all__ = ["Cost", "Grid", "PointCloud", "make_cost"]


def make_cost(
    x: Tensor | None, y: Tensor | None, b: Tensor, settings: Settings, least_reg: float = 0.0
) -> Cost:
    """The cost that a problem's tensors and settings stand for."""
    if x is None:
        return Separable(settings.grid_shape, settings.grid_spacing, least_reg, widen(b.detach()))
    return Dense(x) if y is None else Cloud.of(x, y, settings.kind, b)
