"""What a kernel holds while it works on one sample. ``scratch`` lays out the memory for it."""

from typing import NamedTuple

from .blocks import DENSE, GRID, DtypeLimits
from .inputs import Inputs, SeparableGrid
from .internals.annotations import DoublePointer, Doubles, IndexPointer, Indices, Reals
from .jit import routine
from .simd import Pointer
from .threads import Watch


class Layout(NamedTuple):
    """The sizes of one thread's memory."""

    floats: int
    doubles: int
    indices: int
    cost: int
    kernel: int
    cloud: int
    """Of the cost's ``Points``."""


class Memory(NamedTuple):
    """What Python allocates for one thread."""

    floats: Reals
    """In the kernels' dtype. If threads share a sample, the other threads' floats follow."""
    doubles: Doubles
    indices: Indices
    lanes: Indices
    """0 to 7."""
    layout: Layout


class StridedMatrix(NamedTuple):
    """One of the user's matrices."""

    entries: Pointer
    row_stride: int
    column_stride: int


class Points(NamedTuple):
    """Two of the user's sets of points, and the copies of those with mass."""

    kind: int
    given_x: Pointer
    given_y: Pointer
    d: int
    depth: int
    """The axes of the copies: ``d``, and for cosines one more, on which the zero vectors lie."""
    x: Pointer  # (height / 8, depth, 8)
    y: Pointer  # (depth, width)
    scales_x: Pointer  # for cosines: what each point has been multiplied by
    scales_y: Pointer
    gradients_x: Pointer  # (depth, 8): sums for the points of one block of rows
    gradients_y: Pointer  # (depth, width)


class Sharing(NamedTuple):
    """The threads that share each sample; see ``passes``. Mostly there is only one."""

    size: int
    start: int
    """The address of ``GOMP_parallel``. A lone thread does not use it."""
    stride: int
    """From one thread's floats to the next's."""
    kept_rows: int
    """How many rows of its kernel a part stores. It computes the others at each visit."""
    kept_cost_rows: int
    """The same for the cost. They are no more than those."""


class Soft(NamedTuple):
    """What an unbalanced sample needs besides. ``marginals`` defines the symbols."""

    softness_a: float
    """``1 / rho``."""
    softness_b: float
    rates: Pointer
    base_a: Pointer
    base_b: Pointer
    anchor: Pointer  # log_v when the kernel was built
    steps: Pointer  # the plain step, in place of `Work.ratio`


class BoundedSide(NamedTuple):
    """What a side of partial transport needs, in the memory of ``Soft``. See ``spare``."""

    products: Pointer
    gains: Pointer
    numbers: Pointer  # the origin and the threshold


class Context(NamedTuple):
    """The arguments that every kernel has."""

    inputs: Inputs
    memory: Memory
    limits: DtypeLimits
    separable: SeparableGrid
    sharing: Sharing
    watch: Watch
    is_soft: bool
    """Whether to treat the samples as unbalanced."""
    softness: tuple[float, float]
    """``1 / rho`` of each side, or zeros unless ``is_soft``."""
    is_partial: bool
    table: Indices
    """As ``jit.Loaded.table``."""


class Work(NamedTuple):
    """A sample, and its memory. ``sample`` defines the symbols."""

    n: int
    m: int
    width: int
    part_rows: int
    """How many rows each of the threads that share the sample takes."""
    cached_rows: int
    """How many rows of the kernel a pass can read twice for the price of once."""
    context: Context
    table: IndexPointer
    sharing: Sharing
    kind: int
    """Of the cost. It says which of ``matrix``, ``points`` and ``context.separable`` is in use."""
    matrix: StridedMatrix
    points: Points
    is_soft: bool
    soft: Soft
    is_partial: bool
    bounded_rows: BoundedSide
    bounded_columns: BoundedSide
    limits: DtypeLimits
    cost: Pointer
    kernel: Pointer
    """For a grid, only a vector."""
    scale: Pointer  # one number: that of the kernel
    tally: Pointer  # the few numbers that a pass over the rows returns
    tile: Pointer  # (8, 8)
    # Per row
    a: Pointer
    target_a: Pointer  # `u * sums`: `a` itself, unless unbalanced
    phi: Pointer
    sums: Pointer  # K v
    u: Pointer
    row_factors: Pointer  # for a product with the kernel, within one routine
    row_means: Pointer  # the result of `sample.round_trip`
    row_offsets: Pointer  # and its argument
    row_unknowns: Pointer  # of the adjoint system
    # Per column
    b: Pointer
    target_b: Pointer  # what the column sums are to be: `b` itself, if balanced
    log_b: Pointer
    psi: Pointer
    log_v: Pointer
    v: Pointer
    marginal: Pointer
    ratio: Pointer  # b / marginal, by which a plain step multiplies v
    column_factors: Pointer  # for a product with the kernel, within one routine
    shared: Pointer  # seen as an `AndersonMemory` forward, and as an `AdjointMemory` backward
    spare: Pointer  # for the `Points` of an output or its cotangent
    # In other dtypes
    scaling: DoublePointer  # the whole log-scaling psi + log_v of each column, in float64
    earlier_g: DoublePointer  # at the end of the stage before this one, in float64
    rows: IndexPointer  # where each bin is in the input
    columns: IndexPointer
    lanes: IndexPointer  # 0 to 7


class AndersonMemory(NamedTuple):
    """Anderson's memory. A ring of slots holds the differences between successive plain steps."""

    end_changes: Pointer  # (8, width), of which the last row stays zero
    residual_changes: Pointer  # (HISTORY, width)
    residual: Pointer
    """The last plain step, times ``sqrt(b)``. With the changes it makes a block of eight rows."""
    end: Pointer
    """Where that step leads."""
    gram: Pointer  # (HISTORY, 8), of the residual's changes
    system: Pointer  # (8, 8)
    lanes: Pointer  # 0 to 7


class AdjointMemory(NamedTuple):
    """The memory of the adjoint system, and of the gradient that follows from it."""

    unknowns: Pointer
    residual: Pointer
    scaled_residual: Pointer
    direction: Pointer
    image: Pointer
    log_offsets: Pointer
    """What each column adds to the kernel's exponent, in ``log2 K``."""
    column_sums: Pointer
    ones: Pointer
    block: Pointer  # (8, width)
    second_block: Pointer
    allowed: Pointer
    """The residual that each column may keep."""


@routine
def has_points(work: Work) -> bool:
    return work.kind != DENSE and work.kind != GRID
