"""The kernel of a grid that is not narrow: along each axis, a band of tiles for each line.

Along one line it is ``2**(h_j - step * (i - j)**2 - peak_i)``, whose rows peak at 1. The first axis
has ``psi`` for h, and each later one the peaks of the axis before.

A line is cut into blocks. For cells at the offsets s and t from the centres of two blocks that are
D apart, ``(D + s - t)**2 = D**2 + 2 D s - 2 D t + (s - t)**2``. So a *tile*, which joins two
blocks, is one matrix that all tiles share, between two vectors: its *tilts*.

A tile is left out only if all its entries are below ``2**-depth``. Both ends of the range of a
row's larger entries rise with the row, so two scans of a line find them for certain.
"""

import math
from typing import NamedTuple

from ....costs.separable import WIDEST_BLOCK
from ..blocks import clear, fill, padded
from ..inputs import SeparableGrid
from ..jit import routine, separate
from ..simd import LANES, Pointer, Vector, at, exp2, filled, if_less, largest, load, maximum, store
from ..tiles import add_rows, transpose_rows
from .separable import GridLayout, factor_of, order_along

# The range of the shared matrix, in bits. Blocks are as wide as the first figure allows, and a
# vector at least. Up to the second, what float64 loses in the tilts is below the lightest column.
_USUAL_RANGE, _WIDEST_RANGE = 200.0, 330.0
STEEPEST = _WIDEST_RANGE / (LANES - 1) ** 2
"""The largest ``step`` that tiles can hold."""


class Axis(NamedTuple):
    size: int
    inner: int
    """The stride along it, in an image."""
    step: float
    """``scale * C`` between neighbours."""
    width: int
    """The cells in a block."""
    blocks: int
    factor: Pointer
    factor_times_cost: Pointer
    bands: Pointer
    """For each block of each line, its first partner and the end of them."""
    sources: Pointer
    """Eight lines of ``blocks * width``, as ``targets`` is."""
    targets: Pointer
    spare: Pointer
    second_spare: Pointer


@routine
def block_width(size: int, step: float) -> int:
    widest = max(int(min(1 + math.sqrt(_USUAL_RANGE / step), WIDEST_BLOCK)) & -LANES, LANES)
    blocks = (size + widest - 1) // widest
    return padded((size + blocks - 1) // blocks)


@routine
def _open_axis(
    separable: SeparableGrid, layout: GridLayout, index: int, scale: float, absent: float
) -> Axis:
    """``absent`` is put beyond the ends of its source lines."""
    size, step, inner = separable.sizes[index], scale * separable.spacing[index] ** 2, 1
    for later in range(index + 1, layout.axes):
        inner *= padded(separable.sizes[later])
    width = block_width(size, step)
    blocks = (size + width - 1) // width
    length = blocks * width
    fill(layout.lines, LANES * length, absent)
    return Axis(
        size=size,
        inner=inner,
        step=step,
        width=width,
        blocks=blocks,
        factor=factor_of(layout, index, 0),
        factor_times_cost=factor_of(layout, index, 1),
        bands=at(layout.bands, index * layout.cells),
        sources=layout.lines,
        targets=at(layout.lines, LANES * length),
        spare=at(layout.lines, 2 * LANES * length),
        second_spare=at(layout.lines, (2 * LANES + 1) * length),
    )


@separate
def _move_lines(
    axis: Axis, image: Pointer, first: int, count: int, lanes: Pointer, is_back: bool
) -> None:
    """Copy lines of the image to ``axis.sources``, or back from ``axis.targets``."""
    size, length, inner = padded(axis.size), axis.blocks * axis.width, axis.inner
    start = at(image, first // inner * inner * size + first % inner)
    for k in range(0, size, LANES):
        if inner > 1 and is_back:
            transpose_rows(at(axis.targets, k), lanes, length, at(start, k * inner), inner)
        elif inner > 1:
            transpose_rows(at(start, k * inner), lanes, inner, at(axis.sources, k), length)
        elif is_back:
            for line in range(count):
                store(start, line * size + k, load(axis.targets, line * length + k))
        else:
            for line in range(count):
                store(axis.sources, line * length + k, load(start, line * size + k))


@routine
def _find_peaks(axis: Axis, h: Pointer, hull: Pointer, peaks: Pointer) -> bool:
    """Find them on the upper envelope of the line's parabolas. False if it has none."""
    takeovers, count = axis.spare, 0  # where each parabola of the hull becomes the highest
    for j in range(axis.size):
        if h[j] > -math.inf:
            takeover = -math.inf
            while count:
                k = hull[count - 1]
                takeover = ((h[k] - h[j]) / (axis.step * (j - k)) + j + k) / 2
                if count == 1 or takeover > takeovers[count - 1]:
                    break
                count -= 1
            hull[count], takeovers[count] = j, takeover
            count += 1
    fill(peaks, axis.blocks * axis.width, -math.inf)
    place = 0
    for i in range(axis.size if count else 0):
        while place + 1 < count and takeovers[place + 1] <= i:
            place += 1
        j = hull[place]
        peaks[i] = h[j] - axis.step * (i - j) * (i - j)
    return count > 0


@routine
def _find_bands(axis: Axis, h: Pointer, peaks: Pointer, depth: float, bands: Pointer) -> int:
    """Find each block's range of partners. Return how many tiles that makes."""
    j, tiles = 0, 0
    for block in range(axis.blocks):
        i = block * axis.width
        while j < axis.size - 1 and h[j] - axis.step * (i - j) * (i - j) < peaks[i] - depth:
            j += 1
        bands[2 * block] = j // axis.width
    j = axis.size - 1
    for block in range(axis.blocks - 1, -1, -1):
        i = min((block + 1) * axis.width, axis.size) - 1
        while j > 0 and h[j] - axis.step * (i - j) * (i - j) < peaks[i] - depth:
            j -= 1
        bands[2 * block + 1] = j // axis.width + 1
        tiles += max(bands[2 * block + 1] - bands[2 * block], 0)
    return tiles


@routine
def _power_above(exponents: Vector, floor: float) -> Vector:
    """``2**exponents``, or 0 below ``floor``, where products would be subnormal and slow."""
    return if_less(floor, exponents, exp2(exponents), 0.0)


@separate
def _fill_tilts(
    axis: Axis, h: Pointer, peaks: Pointer, apart: int, depth: float, tilts: Pointer
) -> None:
    """Write a tile's row tilts and then its column tilts, from the two blocks' h and peaks."""
    offsets, tilt_per_cell = axis.second_spare, 2 * axis.step * apart
    tops = filled(h, -math.inf)
    for k in range(0, axis.width, LANES):
        tops = maximum(load(h, k) + load(offsets, k) * tilt_per_cell, tops)
    top = largest(tops)
    for k in range(0, axis.width, LANES):
        tilt, peak = load(offsets, k) * tilt_per_cell, load(peaks, k)
        rows = if_less(-math.inf, peak, (top - axis.step * apart * apart) - peak - tilt, -math.inf)
        store(tilts, k, _power_above(rows, -depth))
        columns = load(h, k) + tilt - top
        store(tilts, axis.width + k, _power_above(columns, -depth - _WIDEST_RANGE))


@separate
def build(
    separable: SeparableGrid, layout: GridLayout, scale: float, depth: float, lanes: Pointer
) -> bool:
    """Replace ``psi`` in ``layout.image`` by the rows' peaks. False if the tiles do not fit."""
    for index in range(layout.axes):
        axis = _open_axis(separable, layout, index, scale, -math.inf)
        width, length, lines = (
            axis.width,
            axis.blocks * axis.width,
            layout.cells // padded(axis.size),
        )
        for k in range(width):
            axis.second_spare[k] = k - (width - 1) / 2
        tilts, used = at(layout.tilts, index * layout.tilt_count), 0
        for first in range(0, lines, LANES):
            count = min(LANES, lines - first)
            _move_lines(axis, layout.image, first, count, lanes, False)
            for line in range(count):
                h, peaks = at(axis.sources, line * length), at(axis.targets, line * length)
                bands = at(axis.bands, 2 * (first + line) * axis.blocks)
                for k in range(2 * axis.blocks):
                    bands[k] = 0
                if _find_peaks(axis, h, layout.hull, peaks):
                    used += 2 * width * _find_bands(axis, h, peaks, depth, bands)
                if used > layout.tilt_count:
                    return False
                for block in range(axis.blocks):
                    for partner in range(bands[2 * block], bands[2 * block + 1]):
                        own, apart = at(peaks, block * width), (block - partner) * width
                        _fill_tilts(axis, at(h, partner * width), own, apart, depth, tilts)
                        tilts = at(tilts, 2 * width)
            _move_lines(axis, layout.image, first, count, lanes, True)
    return True


@separate
def _multiply_factor_by_cost(axis: Axis, apart: int, order: int, lanes: Pointer) -> None:
    """Multiply a tile's matrix by this power of its scaled costs."""
    for k in range(LANES):
        axis.spare[k] = lanes[k]
    for source in range(axis.width):
        for target in range(0, axis.width, LANES):
            distances = load(axis.spare, 0) + (apart + target - source)
            costs, place = distances * distances * axis.step, source * axis.width + target
            powers = costs if order == 1 else costs * costs
            store(axis.factor_times_cost, place, load(axis.factor, place) * powers)


@routine
def _add_tile(
    axis: Axis, factor: Pointer, source: Pointer, before: Pointer, after: Pointer, target: Pointer
) -> None:
    """``target += after * ((before * source) @ factor)``."""
    width, tilted, sums = axis.width, axis.spare, axis.second_spare
    for k in range(0, width, LANES):
        store(tilted, k, load(source, k) * load(before, k))
        store(sums, k, filled(sums, 0.0))
    for k in range(0, width, LANES):
        add_rows(at(factor, k * width), width, at(tilted, k), sums)
    for k in range(0, width, LANES):
        store(target, k, load(target, k) + load(sums, k) * load(after, k))


@separate
def _through_line(
    axis: Axis, line: int, tilts: Pointer, order: int, transposed: bool, lanes: Pointer
) -> Pointer:
    """Apply the tiles of one line. Return where the next line's tilts are."""
    width, length = axis.width, axis.blocks * axis.width
    source = at(axis.sources, line % LANES * length)
    target = at(axis.targets, line % LANES * length)
    bands = at(axis.bands, 2 * line * axis.blocks)
    factor = axis.factor_times_cost if order else axis.factor
    clear(target, length)
    for block in range(axis.blocks):
        for partner in range(bands[2 * block], bands[2 * block + 1]):
            start, end = partner * width, block * width
            before, after = at(tilts, width), tilts
            if transposed:
                start, end = end, start
                before, after = after, before
            if order:
                _multiply_factor_by_cost(axis, end - start, order, lanes)
            _add_tile(axis, factor, at(source, start), before, after, at(target, end))
            tilts = at(tilts, 2 * width)
    return tilts


@separate
def multiply(
    separable: SeparableGrid,
    layout: GridLayout,
    scale: float,
    orders: int,
    transposed: bool,
    lanes: Pointer,
) -> None:
    """Apply the kernel or its transpose to ``layout.image``, in place."""
    for turn in range(layout.axes):
        index = layout.axes - 1 - turn if transposed else turn
        axis, order = _open_axis(separable, layout, index, scale, 0.0), order_along(orders, index)
        tilts, lines = (
            at(layout.tilts, index * layout.tilt_count),
            layout.cells // padded(axis.size),
        )
        for first in range(0, lines, LANES):
            count = min(LANES, lines - first)
            _move_lines(axis, layout.image, first, count, lanes, False)
            for line in range(first, first + count):
                tilts = _through_line(axis, line, tilts, order, transposed, lanes)
            _move_lines(axis, layout.image, first, count, lanes, True)
