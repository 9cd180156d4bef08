"""Ground costs. ``description`` says how one is described, and ``base`` how it is applied."""

from .base import Cost
from .description import GroundCost, general_form
from .grid import Grid
from .matrix import Matrix
from .point_cloud import PointCloud

__all__ = ["Cost", "Grid", "GroundCost", "Matrix", "PointCloud", "general_form"]
