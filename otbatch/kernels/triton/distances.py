"""From small clouds to their costs, and from a gradient in the costs back to the points.

Both work on differences of coordinates. A matrix product would cancel their digits.
"""

import triton
import triton.language as tl

from . import constants as c


@triton.jit
def _copy_weights(
    given: tl.tensor, checked: tl.tensor, indices: tl.tensor, size: tl.tensor, defined: tl.tensor
) -> None:
    weights = tl.load(given + indices, indices < size, 0.0)
    weights = tl.where(defined | (weights == 0), weights, float("nan"))
    tl.store(checked + indices, weights, indices < size)


@triton.jit(do_not_specialize=["x_stride", "y_stride", "a_stride", "b_stride", "n", "d"])
def pair_costs(
    x: tl.tensor,
    x_stride: tl.int64,
    y: tl.tensor,
    y_stride: tl.int64,
    weights_a: tl.tensor,
    a_stride: tl.int64,
    weights_b: tl.tensor,
    b_stride: tl.int64,
    costs: tl.tensor,
    checked_a: tl.tensor,
    checked_b: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    d: tl.int32,
    METRIC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program fills one tile of ``costs`` (B, n, m).

    The checked weights are the given ones, with NaN for a point that has mass and is undefined.
    That makes its sample invalid even if the other side is empty.
    """
    across = tl.cdiv(m, COLUMNS)
    down = tl.cdiv(n, ROWS)
    sample = (tl.program_id(0) // (across * down)).to(tl.int64)
    row_tile = tl.program_id(0) // across % down
    column_tile = tl.program_id(0) % across
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    points_x = x + sample * x_stride + rows.to(tl.int64) * d
    points_y = y + sample * y_stride + columns.to(tl.int64) * d

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    defined_x = rows >= 0
    defined_y = columns >= 0
    axis = d * 0
    while axis < d:
        own = tl.load(points_x + axis, rows < n, 0.0)
        others = tl.load(points_y + axis, columns < m, 0.0)
        defined_x &= tl.abs(own) < c.INF
        defined_y &= tl.abs(others) < c.INF
        gaps = own[:, None] - others[None, :]
        total += tl.abs(gaps) if METRIC == "cityblock" else gaps * gaps
        axis += 1
    if METRIC == "euclidean":
        total = tl.sqrt_rn(total)
    # A distance that overflows is far, but not forbidden: a sample that must pay it is declined.
    total = tl.where(total < c.LARGEST, total, c.LARGEST)
    places = costs + (sample * n + rows[:, None]) * m + columns[None, :]
    tl.store(places, total, (rows < n)[:, None] & (columns < m)[None, :])

    if column_tile == 0:
        _copy_weights(weights_a + sample * a_stride, checked_a + sample * n, rows, n, defined_x)
    if row_tile == 0:
        _copy_weights(weights_b + sample * b_stride, checked_b + sample * m, columns, m, defined_y)


@triton.jit(do_not_specialize=["own_stride", "others_stride", "own_count", "others_count", "d"])
def pull_points(
    own: tl.tensor,
    own_stride: tl.int64,
    others: tl.tensor,
    others_stride: tl.int64,
    costs: tl.tensor,
    in_costs: tl.tensor,
    in_own: tl.tensor,
    own_count: tl.int32,
    others_count: tl.int32,
    d: tl.int32,
    METRIC: tl.constexpr,
    OWN_ARE_ROWS: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Each program finds the gradient in one coordinate of ``OWN`` points of one cloud."""
    blocks = tl.cdiv(own_count, OWN)
    axis = tl.program_id(0) % d
    sample = (tl.program_id(0) // d // blocks).to(tl.int64)
    points = tl.program_id(0) // d % blocks * OWN + tl.arange(0, OWN)
    inside = points < own_count
    coordinates = tl.load(own + sample * own_stride + points.to(tl.int64) * d + axis, inside, 0.0)

    total = tl.zeros((OWN, OTHERS), tl.float32)
    start = others_count * 0
    while start < others_count:
        partners = start + tl.arange(0, OTHERS)
        places = others + sample * others_stride + partners.to(tl.int64) * d + axis
        gaps = coordinates[:, None] - tl.load(places, partners < others_count, 0.0)[None, :]
        if OWN_ARE_ROWS:
            pairs = points[:, None] * others_count + partners[None, :]
        else:
            pairs = points[:, None] + partners[None, :] * own_count
        pairs += sample * own_count * others_count
        exists = inside[:, None] & (partners < others_count)[None, :]
        if METRIC == "cityblock":
            slopes = tl.where(gaps > 0, 1.0, tl.where(gaps < 0, -1.0, 0.0))
        elif METRIC == "euclidean":  # the slope between coincident points is taken as 0
            distances = tl.load(costs + pairs, exists, 0.0)
            slopes = tl.where(distances > 0, gaps / distances, 0.0)
        else:
            slopes = 2 * gaps
        weights = tl.load(in_costs + pairs, exists, 0.0)
        total += tl.where(weights == 0, 0.0, weights * slopes)  # padding may hold anything
        start += OTHERS
    tl.store(in_own + (sample * own_count + points) * d + axis, tl.sum(total, 1), inside)
