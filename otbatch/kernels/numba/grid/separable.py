"""A grid's memory. An *image* has a number for each cell, with every axis padded to vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ....costs.axes import axes_from
from ....costs.separable import WIDEST_BLOCK
from ..blocks import padded
from ..inputs import SeparableGrid
from ..jit import routine
from ..simd import LANES, Pointer, aligned, at, pointer

ORDERS = 3
"""The kernel can be multiplied by a power of each axis's part of the cost. These powers are the
digits of one number in this base, its ``orders``."""

# There is room for this many tiles for each block, of which a stage mostly keeps four. A very long
# line needs more while it is hot, and may have this many numbers for them.
_TILES, _MOST_TILTS = 12, 2**25
# Of the scratch: eight sources, eight targets, and three for one line's work.
_LINES = 2 * LANES + 3


NO_GRID = SeparableGrid(
    sizes=np.empty(0, np.int64),
    unit_costs=np.empty(0),
    is_squared=True,
    periodic=np.empty(0, np.bool_),
    places=np.empty(0, np.int64),
    floats=np.empty(0),
    integers=np.empty(0, np.int32),
    tilt_count=0,
)
"""For the other costs."""


class GridLayout(NamedTuple):
    """The layout of a ``SeparableGrid``."""

    axes: int
    cells: int
    """The size of an image."""
    notes: Pointer
    """See ``FACTORS_SCALE`` and ``DROPPED``."""
    image: Pointer
    second_image: Pointer
    lines: Pointer
    hull: Pointer
    """Integers for one line."""
    factors: Pointer
    """For each axis, room for ``ORDERS`` square matrices."""
    factor_size: int
    tilts: Pointer
    """For each axis, ``tilt_count`` numbers."""
    tilt_count: int
    bands: Pointer
    """For each axis, ``cells`` integers."""


FACTORS_SCALE, DROPPED = range(2)
"""The ``notes``: the scale of the factors, and a bound on what a column's sum has lost."""


def make_separable_grid(shape: Sequence[int], cost_floats: Sequence[float]) -> SeparableGrid:
    axes = axes_from(shape, cost_floats)
    is_squared = axes[0].metric == "sqeuclidean"
    sizes = [padded(size) for size in shape]
    cells, line = math.prod(sizes), 2 * max(sizes)
    # A cityblock potential can rise as fast as the cost, so even its cold stages keep every tile.
    width = WIDEST_BLOCK if is_squared else LANES
    hot_tilts = 2 * cells * (max(sizes) // width + _TILES)
    tilt_count = max(2 * cells * _TILES, min(hot_tilts, _MOST_TILTS))
    per_axis = ORDERS * min(max(sizes), WIDEST_BLOCK) ** 2 + tilt_count
    size = 2 * LANES + 2 * cells + _LINES * line + len(sizes) * per_axis
    floats = torch.empty(size, dtype=torch.float64, device="cpu").numpy()
    floats[: 2 * LANES] = math.nan  # no factors yet
    return SeparableGrid(
        sizes=np.array(shape, np.int64),
        unit_costs=np.array([axis.cost_at(1) for axis in axes]),
        is_squared=is_squared,
        periodic=np.array([axis.is_periodic for axis in axes]),
        places=np.arange(cells).reshape(sizes)[tuple(map(slice, shape))].flatten(),
        floats=floats,
        integers=np.empty(line + len(sizes) * cells, np.int32),
        tilt_count=tilt_count,
    )


@routine
def layout_of(separable: SeparableGrid) -> GridLayout:
    axes, cells, longest = separable.sizes.size, 1, 0
    for axis in range(axes):
        cells *= padded(separable.sizes[axis])
        longest = max(longest, padded(separable.sizes[axis]))
    notes, factor_size = aligned(pointer(separable.floats)), min(longest, WIDEST_BLOCK) ** 2
    lines = at(notes, LANES + 2 * cells)
    factors = at(lines, _LINES * 2 * longest)
    return GridLayout(
        axes=axes,
        cells=cells,
        notes=notes,
        image=at(notes, LANES),
        second_image=at(notes, LANES + cells),
        lines=lines,
        hull=pointer(separable.integers),
        factors=factors,
        factor_size=factor_size,
        tilts=at(factors, axes * ORDERS * factor_size),
        tilt_count=separable.tilt_count,
        bands=at(pointer(separable.integers), 2 * longest),
    )


@routine
def line_cost(step: float, is_squared: bool, cells: int) -> float:
    """The cost of a move by this many cells, if a move by one costs ``step``."""
    return step * cells * cells if is_squared else step * abs(cells)


@routine
def factor_of(layout: GridLayout, axis: int, order: int) -> Pointer:
    return at(layout.factors, (axis * ORDERS + order) * layout.factor_size)


@routine
def order_along(orders: int, axis: int) -> int:
    return orders // ORDERS**axis % ORDERS
