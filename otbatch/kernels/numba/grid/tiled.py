"""The kernel of a grid that is not narrow: along each axis, a band of tiles for each line.

Along one line it is ``2**(h_j - c(i - j) - peak_i)``, whose rows peak at 1. The scaled cost
``c(d)`` is ``step * d**2`` or ``step * |d|``. The first axis has ``psi`` for h, and each later one
the peaks of the axis before.

A line is cut into blocks. For cells at the offsets s and t from the centres of two blocks that are
D apart, ``c(D + s - t) = c(D) + c'(D) s - c'(D) t + rest``. The rest is ``c(s - t)``, or 0 for the
cityblock cost between two different blocks. So a *tile*, which joins two blocks, is a matrix with
constant diagonals between two vectors: its *tilts*.

A periodic line is unrolled: its columns and their blocks repeat one *lap* before it and one lap
after. A tile's diagonals are 0 where they are more than half a lap away.

A tile is left out only if all its entries are below ``2**-depth``. Since c is convex, both ends of
the range of a row's larger entries rise with the row, so two scans of a line find them for certain.
"""

import math
from typing import NamedTuple

from ....costs.separable import WIDEST_BLOCK
from ..blocks import clear, fill, padded
from ..inputs import SeparableGrid
from ..jit import routine, separate
from ..simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    at,
    clamp,
    exp2,
    filled,
    if_less,
    largest,
    load,
    maximum,
    store,
    total,
)
from ..tiles import transpose_rows
from .separable import GridLayout, factor_of, line_cost, order_along

# The range of the costs within a block, in bits. Blocks are as wide as the first figure allows, and
# a vector at least. Up to the second, what float64 loses in the tilts is below the lightest column.
_USUAL_RANGE, WIDEST_RANGE = 200.0, 330.0


class Axis(NamedTuple):
    size: int
    inner: int
    """The stride along it, in an image."""
    step: float
    """``scale * C`` between neighbours."""
    is_squared: bool
    is_periodic: bool
    overhang: int
    """How many columns of the other laps are within half a lap, at each end."""
    width: int
    """The cells in a block."""
    blocks: int
    factor: Pointer
    """``2**-c(d)`` for d from ``-width`` up to ``width``."""
    diagonals: Pointer
    """Room for as many numbers."""
    bands: Pointer
    """For each block of each line, its first partner and the end of them."""
    sources: Pointer
    """Eight lines of ``blocks * width``, as ``targets`` is."""
    targets: Pointer
    offsets: Pointer
    """Of a block's cells, from its centre."""
    spare: Pointer
    """Two lines."""


@routine
def _block_width(separable: SeparableGrid, index: int, scale: float) -> int:
    size, reach = separable.sizes[index], _USUAL_RANGE / (scale * separable.unit_costs[index])
    if separable.is_squared:
        reach = math.sqrt(reach)
    widest = max(int(min(1 + reach, WIDEST_BLOCK)) & -LANES, LANES)
    blocks = (size + widest - 1) // widest
    return padded((size + blocks - 1) // blocks)


@routine
def fill_factors(separable: SeparableGrid, layout: GridLayout, scale: float) -> None:
    for index in range(layout.axes):
        width, factor = _block_width(separable, index, scale), factor_of(layout, index, 0)
        step = scale * separable.unit_costs[index]
        for k in range(2 * width):
            factor[k] = line_cost(step, separable.is_squared, k - width)
        for k in range(0, 2 * width, LANES):
            store(factor, k, exp2(0.0 - load(factor, k)))


@routine
def _open_axis(
    separable: SeparableGrid, layout: GridLayout, index: int, scale: float, absent: float
) -> Axis:
    """``absent`` is put beyond the ends of its source lines."""
    size, is_periodic, inner = separable.sizes[index], separable.periodic[index], 1
    for later in range(index + 1, layout.axes):
        inner *= padded(separable.sizes[later])
    width = _block_width(separable, index, scale)
    blocks = (size + width - 1) // width
    length, overhang = blocks * width, size // 2 if is_periodic else 0
    fill(layout.lines, LANES * length, absent)
    offsets = at(layout.lines, 2 * LANES * length)
    for k in range(width):
        offsets[k] = k - (width - 1) / 2
    return Axis(
        size=size,
        inner=inner,
        step=scale * separable.unit_costs[index],
        is_squared=separable.is_squared,
        is_periodic=is_periodic,
        overhang=overhang,
        width=width,
        blocks=blocks,
        factor=factor_of(layout, index, 0),
        diagonals=factor_of(layout, index, 1),
        bands=at(layout.bands, index * layout.cells),
        sources=layout.lines,
        targets=at(layout.lines, LANES * length),
        offsets=offsets,
        spare=at(layout.lines, (2 * LANES + 1) * length),
    )


@routine
def _lap(place: int, count: int) -> int:
    """Of a column or a block on the unrolled line, if each lap has this many."""
    return -1 if place < 0 else 1 if place >= count else 0


@routine
def _height(axis: Axis, h: Pointer, j: int) -> float:
    """``h`` on the unrolled line."""
    return h[j - _lap(j, axis.size) * axis.size]


@routine
def _exponent(axis: Axis, h: Pointer, i: int, j: int) -> float:
    return _height(axis, h, j) - line_cost(axis.step, axis.is_squared, i - j)


@routine
def _block_of(axis: Axis, j: int) -> int:
    """On the unrolled line."""
    lap = _lap(j, axis.size)
    return lap * axis.blocks + (j - lap * axis.size) // axis.width


@routine
def _place_of(axis: Axis, block: int, partner: int) -> tuple[int, int]:
    """Where a partner's columns are stored, and by how many cells the block is ahead of it."""
    lap = _lap(partner, axis.blocks)
    start = (partner - lap * axis.blocks) * axis.width
    return start, block * axis.width - start - lap * axis.size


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
def _peaks_of_parabolas(axis: Axis, h: Pointer, hull: Pointer, peaks: Pointer) -> None:
    """Find them on the parabolas' upper envelope."""
    takeovers, count = axis.spare, 0  # where each parabola of the hull becomes the highest
    for j in range(-axis.overhang, axis.size + axis.overhang):
        height = _height(axis, h, j)
        if height > -math.inf:
            takeover = -math.inf
            while count:
                k = hull[count - 1]
                takeover = ((_height(axis, h, k) - height) / (axis.step * (j - k)) + j + k) / 2
                if count == 1 or takeover > takeovers[count - 1]:
                    break
                count -= 1
            hull[count], takeovers[count] = j, takeover
            count += 1
    place = 0
    for i in range(axis.size if count else 0):
        while place + 1 < count and takeovers[place + 1] <= i:
            place += 1
        peaks[i] = _exponent(axis, h, i, hull[place])


@routine
def _peaks_of_cones(axis: Axis, h: Pointer, peaks: Pointer) -> None:
    """Find them by a scan from each end."""
    from_before = from_after = -math.inf
    for i in range(-axis.overhang, axis.size):
        opposite = axis.size - 1 - i
        from_before = max(from_before - axis.step, _height(axis, h, i))
        from_after = max(from_after - axis.step, _height(axis, h, opposite))
        if i >= 0:
            peaks[i] = max(peaks[i], from_before)
            peaks[opposite] = max(peaks[opposite], from_after)


@routine
def _find_peaks(axis: Axis, h: Pointer, hull: Pointer, peaks: Pointer) -> bool:
    """False if the line has none."""
    fill(peaks, axis.blocks * axis.width, -math.inf)
    if axis.is_squared:
        _peaks_of_parabolas(axis, h, hull, peaks)
    else:
        _peaks_of_cones(axis, h, peaks)
    return peaks[0] > -math.inf


@routine
def _find_bands(axis: Axis, h: Pointer, peaks: Pointer, depth: float, bands: Pointer) -> int:
    """Find each block's range of partners. Return how many tiles that makes."""
    first, last = -axis.overhang, axis.size - 1 + axis.overhang
    farthest = axis.overhang if axis.is_periodic else axis.size
    j, tiles = first, 0
    for block in range(axis.blocks):
        i = block * axis.width
        j = max(j, i - farthest)
        while j < last and _exponent(axis, h, i, j) < peaks[i] - depth:
            j += 1
        bands[2 * block] = _block_of(axis, j)
    j = last
    for block in range(axis.blocks - 1, -1, -1):
        i = min((block + 1) * axis.width, axis.size) - 1
        j = min(j, i + farthest)
        while j > first and _exponent(axis, h, i, j) < peaks[i] - depth:
            j -= 1
        bands[2 * block + 1] = _block_of(axis, j) + 1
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
    offsets, between = axis.offsets, line_cost(axis.step, axis.is_squared, apart)
    tilt_per_cell = axis.step * (2 * apart if axis.is_squared else max(-1, min(apart, 1)))
    tops = filled(h, -math.inf)
    for k in range(0, axis.width, LANES):
        tops = maximum(load(h, k) + load(offsets, k) * tilt_per_cell, tops)
    top = largest(tops)
    for k in range(0, axis.width, LANES):
        tilt, peak = load(offsets, k) * tilt_per_cell, load(peaks, k)
        rows = if_less(-math.inf, peak, (top - between) - peak - tilt, -math.inf)
        store(tilts, k, _power_above(rows, -depth))
        columns = load(h, k) + tilt - top
        store(tilts, axis.width + k, _power_above(columns, -depth - WIDEST_RANGE))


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
                        start, apart = _place_of(axis, block, partner)
                        own = at(peaks, block * width)
                        _fill_tilts(axis, at(h, start), own, apart, depth, tilts)
                        tilts = at(tilts, 2 * width)
            _move_lines(axis, layout.image, first, count, lanes, True)
    return True


@routine
def _write_diagonals(axis: Axis, apart: int, order: int) -> None:
    """Those of a tile's matrix, times this power of their scaled costs."""
    first = load(axis.offsets, 0) + (apart - (axis.width + 1) / 2)  # from ``apart - width`` on
    for k in range(0, 2 * axis.width, LANES):
        distances = absolute(first + k)
        entries = load(axis.factor, k) if axis.is_squared or not apart else filled(axis.factor, 1.0)
        if axis.is_periodic:  # the opposite cell is met twice, and counts half each time
            entries = entries * clamp((axis.size + 1) / 2 - distances, 0.0, 1.0)
        costs = (distances * distances if axis.is_squared else distances) * axis.step
        for _ in range(order):
            entries = entries * costs
        store(axis.diagonals, k, entries)


@routine
def _add_tile(
    axis: Axis,
    diagonals: Pointer,
    source: Pointer,
    before: Pointer,
    after: Pointer,
    target: Pointer,
) -> None:
    """``target[t] += after[t] * sum(diagonals[width + t - s] * before[s] * source[s])``."""
    width, tilted = axis.width, axis.spare
    for s in range(0, width, LANES):
        store(tilted, s, load(source, s) * load(before, s))
    for t in range(0, width, LANES):
        first = second = third = fourth = filled(target, 0.0)  # they hide each other's latency
        for s in range(0, width, 4):
            entries = at(diagonals, width + t - s)
            first = first + load(entries, 0) * tilted[s]
            second = second + load(entries, -1) * tilted[s + 1]
            third = third + load(entries, -2) * tilted[s + 2]
            fourth = fourth + load(entries, -3) * tilted[s + 3]
        sums = (first + second) + (third + fourth)
        store(target, t, load(target, t) + sums * load(after, t))


@routine
def _add_tile_of_ones(
    axis: Axis, source: Pointer, before: Pointer, after: Pointer, target: Pointer
) -> None:
    sums = filled(target, 0.0)
    for s in range(0, axis.width, LANES):
        sums = sums + load(source, s) * load(before, s)
    whole = total(sums)
    for t in range(0, axis.width, LANES):
        store(target, t, load(target, t) + load(after, t) * whole)


@separate
def _through_line(axis: Axis, line: int, tilts: Pointer, order: int, transposed: bool) -> Pointer:
    """Apply the tiles of one line. Return where the next line's tilts are."""
    width, length = axis.width, axis.blocks * axis.width
    sources = at(axis.sources, line % LANES * length)
    targets = at(axis.targets, line % LANES * length)
    bands = at(axis.bands, 2 * line * axis.blocks)
    clear(targets, length)
    for block in range(axis.blocks):
        for partner in range(bands[2 * block], bands[2 * block + 1]):
            start, apart = _place_of(axis, block, partner)
            end, before, after = block * width, at(tilts, width), tilts
            if transposed:
                start, end, apart = end, start, -apart
                before, after = after, before
            source, target = at(sources, start), at(targets, end)
            is_cut = axis.is_periodic and 2 * (abs(apart) + width - 1) >= axis.size
            if order or is_cut:
                _write_diagonals(axis, apart, order)
                _add_tile(axis, axis.diagonals, source, before, after, target)
            elif axis.is_squared or not apart:
                _add_tile(axis, axis.factor, source, before, after, target)
            else:
                _add_tile_of_ones(axis, source, before, after, target)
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
                tilts = _through_line(axis, line, tilts, order, transposed)
            _move_lines(axis, layout.image, first, count, lanes, True)
