"""Points in an order in which each aligned run of 8, 16, 32 and so on is a compact *cell*."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ....costs.sparse import MOST_AXES
from ..internals.annotations import Doubles2D, Int32s
from ..jit import FLOAT64, kernel, routine
from ..simd import LANES


class Tree(NamedTuple):
    points: Any
    """(blocks, 3, 8), in float64. Missing axes are 0, and the last point fills up its block."""
    order: Any
    """Where each of them is in the input."""

    @staticmethod
    def of(given: Tensor) -> "Tree":
        size, axes = given.shape
        points, order = np.zeros((size, MOST_AXES)), np.arange(size, dtype=np.int32)
        points[:, :axes] = given.numpy()
        _sort.load(FLOAT64)(points, order)
        blocks = np.pad(points, ((0, -size % LANES), (0, 0)), "edge").reshape(-1, LANES, MOST_AXES)
        return Tree(np.ascontiguousarray(blocks.transpose(0, 2, 1)), order)


@routine
def _longest_axis(points: Doubles2D, start: int, end: int) -> int:
    longest, greatest = 0, 0.0
    for axis in range(MOST_AXES):
        low = high = points[start, axis]
        for k in range(start, end):
            low, high = min(low, points[k, axis]), max(high, points[k, axis])
        if high - low > greatest:
            longest, greatest = axis, high - low
    return longest


@routine
def _swap(points: Doubles2D, order: Int32s, first: int, second: int) -> None:
    order[first], order[second] = order[second], order[first]
    for axis in range(MOST_AXES):
        points[first, axis], points[second, axis] = points[second, axis], points[first, axis]


@routine
def _split(points: Doubles2D, order: Int32s, start: int, middle: int, end: int) -> None:
    """Bring the lowest points along the longest axis before ``middle``, by Hoare's selection."""
    axis, low, high = _longest_axis(points, start, end), start, end - 1
    while low < high:
        pivot, left, right = points[middle, axis], low, high
        while left <= right:
            while points[left, axis] < pivot:
                left += 1
            while points[right, axis] > pivot:
                right -= 1
            if left <= right:
                _swap(points, order, left, right)
                left, right = left + 1, right - 1
        if right < middle:
            low = left
        if middle < left:
            high = right


@kernel("the trees of fine clouds", dtypes=[FLOAT64])
def _sort(points: Doubles2D, order: Int32s) -> None:
    size, half = len(order), LANES
    while 2 * half < size:
        half *= 2
    while half >= LANES:
        for start in range(0, size - half, 2 * half):
            _split(points, order, start, start + half, min(start + 2 * half, size))
        half //= 2
