"""What a kernel is given, and how it finds a sample's share of that."""

from typing import Any, NamedTuple

from .internals.annotations import Doubles, Flags, Indices, Int32s, Reals2D, Reals3D
from .jit import routine
from .simd import Pointer, at, at_byte, pointer


class Inputs(NamedTuple):
    """A batch. ``x`` and ``y`` are the entries of a ``batch.Table``, or empty."""

    kind: int
    x: Reals3D
    x_index: Indices
    y: Reals3D
    y_index: Indices
    a: Reals2D
    b: Reals2D
    reg: Doubles
    is_transposed: bool = False
    """Whether a dense cost in ``x`` has the columns first."""


class SeparableGrid(NamedTuple):
    """A grid, and what Python allocates for it on one thread."""

    sizes: Indices
    unit_costs: Doubles
    """Between neighbours, along each axis."""
    is_squared: bool
    """Whether a cost goes with the square of the distance, or else with the distance."""
    periodic: Flags
    places: Indices
    """Of each cell, in an image."""
    floats: Doubles
    integers: Int32s
    tilt_count: int
    """How many of the floats each axis has for its tilts."""


class Bins(NamedTuple):
    """The number of bins with mass on each side, and their mass, which is NaN if it is invalid."""

    n: int
    m: int
    mass: float
    mass_b: float


NO_BINS = Bins(-1, -1, 0.0, 0.0)  # before a thread's first sample


@routine
def number(array: Any, sample: int) -> float:
    """A sample's entry of a vector that has one for each sample, or a single one."""
    return array[min(sample, array.size - 1)]


@routine
def row(array: Any, sample: int) -> Pointer:
    """A sample's numbers in an array that has them for each sample, or a single time."""
    return at_byte(pointer(array), min(sample, len(array) - 1) * array.strides[0])


@routine
def entry(table: Any, index: Any, sample: int) -> Pointer:
    """A sample's matrix in a ``batch.Table``."""
    return at(pointer(table), index[sample] * table.shape[1] * table.shape[2])
