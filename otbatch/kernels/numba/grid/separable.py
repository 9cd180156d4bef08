"""A grid's memory. An *image* has a number for each cell, with every axis padded to vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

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
_LINES = 2 * LANES + 2  # of the scratch: eight sources, eight targets, and two for one line's work


_NO_INDICES, _NO_DOUBLES = np.empty(0, np.int64), np.empty(0)
NO_GRID = SeparableGrid(
    _NO_INDICES, _NO_DOUBLES, _NO_INDICES, _NO_DOUBLES, np.empty(0, np.int32), 0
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
    """For each axis, ``ORDERS`` square matrices."""
    factor_size: int
    tilts: Pointer
    """For each axis, ``tilt_count`` numbers."""
    tilt_count: int
    bands: Pointer
    """For each axis, ``cells`` integers."""


FACTORS_SCALE, DROPPED = range(2)
"""The ``notes``: the scale of the factors, and a bound on what a column's sum has lost."""


def make_separable_grid(shape: Sequence[int], spacing: Sequence[float]) -> SeparableGrid:
    sizes = [padded(size) for size in shape]
    cells, line = math.prod(sizes), 2 * max(sizes)
    hot_tilts = 2 * cells * (max(sizes) // WIDEST_BLOCK + _TILES)
    tilt_count = max(2 * cells * _TILES, min(hot_tilts, _MOST_TILTS))
    per_axis = ORDERS * min(max(sizes), WIDEST_BLOCK) ** 2 + tilt_count
    size = 2 * LANES + 2 * cells + _LINES * line + len(sizes) * per_axis
    floats = torch.empty(size, dtype=torch.float64, device="cpu").numpy()
    floats[: 2 * LANES] = math.nan  # no factors yet
    return SeparableGrid(
        sizes=np.array(shape, np.int64),
        spacing=np.array(spacing, np.float64),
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
def factor_of(layout: GridLayout, axis: int, order: int) -> Pointer:
    return at(layout.factors, (axis * ORDERS + order) * layout.factor_size)


@routine
def order_along(orders: int, axis: int) -> int:
    return orders // ORDERS**axis % ORDERS
