"""The product with a narrow grid's kernel: one whole matrix along each axis."""

from ..blocks import clear, padded
from ..inputs import SeparableGrid
from ..jit import routine, separate
from ..simd import LANES, Pointer, at, exp2, load, store
from ..tiles import add_rows
from .separable import GridLayout, factor_of, line_cost, order_along


@routine
def fill_factors(separable: SeparableGrid, layout: GridLayout, scale: float) -> None:
    """Each axis's kernel, times each power of its scaled cost."""
    for axis in range(layout.axes):
        size, step = separable.sizes[axis], scale * separable.unit_costs[axis]
        width, plain = padded(size), factor_of(layout, axis, 0)
        once, twice = factor_of(layout, axis, 1), factor_of(layout, axis, 2)
        for i in range(width):
            for j in range(width):
                cells = abs(i - j)
                if separable.periodic[axis]:
                    cells = min(cells, size - cells)
                once[i * width + j] = line_cost(step, separable.is_squared, cells)
        for j in range(0, width * width, LANES):
            cost = load(once, j)
            store(plain, j, exp2(0.0 - cost))
            store(once, j, cost * load(plain, j))
            store(twice, j, cost * load(once, j))


@separate
def multiply(separable: SeparableGrid, layout: GridLayout, orders: int) -> Pointer:
    """Apply ``2**(-scale * C)`` to ``layout.image``. Return where the result is."""
    source, target, inner = layout.image, layout.second_image, layout.cells
    for axis in range(layout.axes):
        size = padded(separable.sizes[axis])
        factor, inner = factor_of(layout, axis, order_along(orders, axis)), inner // size
        clear(target, layout.cells)
        for start in range(0, layout.cells, size * inner):
            for k in range(0, size, LANES):
                if inner == 1:
                    add_rows(at(factor, k * size), size, at(source, start + k), at(target, start))
                for i in range(separable.sizes[axis] if inner > 1 else 0):
                    block, row = at(source, start + k * inner), at(target, start + i * inner)
                    add_rows(block, inner, at(factor, i * size + k), row)
        source, target = target, source
    return source
