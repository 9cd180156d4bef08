"""Ground costs. ``description`` says how one is described, and ``base`` how it is applied.

A *form* is one way to apply a cost's kernel ``exp(-C / reg)``. A kernel that has underflowed
converges to a wrong answer with a tiny error. So each form has a range in which it is exact, and
the cost's class picks another outside it. ``core.precision`` derives the float64 figures::

    Form         Applies the kernel as                  Exact while
    Dense        a matrix per sample, with the          the iterate stays within 100 reg of
                 potentials built in                    them; it is then rebuilt
    Cloud        the same, from two sets of points      the same
    Tiled        the same, built in tiles of rows       the same
    SharedDense  one matrix for the whole batch         range(C) < 552 reg
    Separable    one product along each axis of a grid  range(C) < 552 reg, or else in blocks
    Streamed     tiles, computed again in each pass     always
    Sparse       only the entries that count, by Numba  always, to tol / 20

The last two are for clouds with more pairs than a working set (``core.memory``), and ``Tiled`` is
for matrices of that size. ``float32`` has the forms that multiply in float32.
"""

from .base import Cost
from .description import GroundCost, general_form
from .grid import Grid
from .matrix import Matrix
from .point_cloud import PointCloud

__all__ = ["Cost", "Grid", "GroundCost", "Matrix", "PointCloud", "general_form"]
