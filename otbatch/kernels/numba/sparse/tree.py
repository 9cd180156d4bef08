"""Points in an order in which each aligned run of 8, 16, 32 and so on is compact.

In many dimensions no order achieves that, and the points keep their own.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ....costs.sparse import MOST_AXES
from ..internals.annotations import Doubles2D, Indices
from ..jit import FLOAT64, kernel, off_main_thread, routine
from ..simd import LANES


class Tree:
    def __init__(self, given: Tensor) -> None:
        size, d = given.shape
        points = np.array(given.numpy(), order="C")
        self.order = np.arange(size, dtype=np.int64)
        """Where each point of the tree is in the input."""
        if d <= MOST_AXES:
            off_main_thread(lambda: _sort.load(FLOAT64)(points, self.order))
        self.places = np.empty_like(self.order)
        """Where each point of the input is in the tree."""
        self.places[self.order] = np.arange(size)
        padded = np.pad(points, ((0, -size % LANES), (0, 0)), "edge")
        self.width = len(padded)
        self.blocks = functools.cache(
            functools.partial(np.ascontiguousarray, padded.reshape(-1, LANES, d).swapaxes(1, 2))
        )
        """The points (blocks, d, 8) in a given dtype. The last one fills up its block."""

    def arranged(self, values: Tensor, padding: float = 0.0) -> np.ndarray:
        """From (..., size) in the input's order to (..., width) in the tree's, in float64."""
        result = np.full((*values.shape[:-1], self.width), padding)
        result[..., : len(self.order)] = values.numpy().take(self.order, -1)
        return result

    def restored(self, values: np.ndarray) -> Tensor:
        """The reverse of ``arranged``."""
        return torch.from_numpy(values.take(self.places, -1))


@routine
def _longest_axis(points: Doubles2D, start: int, end: int) -> int:
    longest, greatest = 0, 0.0
    for axis in range(points.shape[1]):
        low = high = points[start, axis]
        for k in range(start, end):
            low, high = min(low, points[k, axis]), max(high, points[k, axis])
        if high - low > greatest:
            longest, greatest = axis, high - low
    return longest


@routine
def _swap(points: Doubles2D, order: Indices, first: int, second: int) -> None:
    order[first], order[second] = order[second], order[first]
    for axis in range(points.shape[1]):
        points[first, axis], points[second, axis] = points[second, axis], points[first, axis]


@routine
def _split(points: Doubles2D, order: Indices, start: int, middle: int, end: int) -> None:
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


@kernel("the trees of large clouds", dtypes=[FLOAT64])
def _sort(points: Doubles2D, order: Indices) -> None:
    size, half = len(order), LANES
    while 2 * half < size:
        half *= 2
    while half >= LANES:
        for start in range(0, size - half, 2 * half):
            _split(points, order, start, start + half, min(start + 2 * half, size))
        half //= 2
