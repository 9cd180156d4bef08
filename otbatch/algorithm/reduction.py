"""A cost less a constant in each column and then in each row, without losing any digits.

The first iteration removes these constants. Subtracting them in floating point would not do: in a
row of 1e20, ``C - c`` rounds the columns' constants away, and a constant of -1e20 rounds the costs
away. So each difference is held as a rounded part and a remainder until the large parts have gone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import is_finite, saturate, zero_nonfinite
from ..core.problem import Problem, Settings
from .over_rows import OverRows


class Reduction(NamedTuple):
    matrix: Tensor
    """(..., n, m). The least entry of every row and column is 0, among its partners with mass."""
    rows: Tensor
    """(..., n, 1), and ``columns`` (..., 1, m): what has been taken off. Where that is not finite,
    it is the least cost, and nothing has been taken off."""
    columns: Tensor


def keeps_empty_bins(settings: Settings) -> bool:
    """Whether a bin without mass may need a potential. What ``normalize`` masks needs none."""
    return settings.weights == "any" or (settings.weights == "masks" and settings.kind != "scores")


def reduce_halves(
    halves: Tensor,
    a: Tensor,
    b: Tensor,
    settings: Settings,
    dtype: torch.dtype,
    harmless: Tensor | None = None,
    tiles: Sequence[slice] = (slice(None),),
) -> Reduction:
    """Reduce the cost ``2 * halves``. No difference of two halves can overflow.

    Args:
        halves: It is overwritten, so it needs every batch dimension.
        dtype: Of the result. It may be wider than that of ``halves``.
        harmless: (..., 1, 1). Constants up to about this size stay in the matrix.
        tiles: Ranges that cover the rows. The temporaries have the size of one.
    """
    over_rows, has_empty_bins = OverRows(settings), keeps_empty_bins(settings)

    def with_mass(matrix: Tensor, weights: Tensor, dim: int) -> Tensor:
        return matrix.where(weights.unsqueeze(dim) > 0, math.inf) if has_empty_bins else matrix

    def constants(least: Tensor) -> Tensor:
        finite = zero_nonfinite(least)
        return finite if harmless is None else finite.where(finite.abs() > harmless, 0)

    def reduce_rows(own: Tensor, out: Tensor) -> Tensor:
        """Write these rows, and return their constants."""
        rounded, remainder = _exact_difference(own, column_constants)
        coarse = with_mass(rounded, b, -2).amin(-1, keepdim=True).to(dtype)
        out.copy_(rounded).sub_(constants(coarse)).add_(remainder)
        fine = with_mass(out, b, -2).amin(-1, keepdim=True)
        out.sub_(constants(fine))
        if dtype == own.dtype:
            out.copy_(_doubled(out))
        else:  # a wider dtype cannot overflow
            out.mul_(2)
        return coarse + fine

    if settings.weights == "masks" and not has_empty_bins:
        halves.masked_fill_(a[..., :, None] == 0, math.inf)
        halves.masked_fill_(b[..., None, :] == 0, math.inf)
    columns = over_rows.least(with_mass(halves, a, -1))
    column_constants, matrix = constants(columns), torch.empty_like(halves, dtype=dtype)
    rows = [reduce_rows(halves[..., tile, :], matrix[..., tile, :]) for tile in tiles]
    columns = _doubled(columns.to(dtype))
    if has_empty_bins:  # the rows' constants were chosen without the empty columns
        more = constants(over_rows.least(with_mass(matrix, a, -1)))
        matrix.sub_(more)
        columns = columns + more
    return Reduction(matrix, _doubled(torch.cat(rows, -2)), columns)


def _exact_difference(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """``left - right`` as it rounds, and what that lacks (Knuth's TwoSum). It overwrites left."""
    rounded = left - right
    rounded_left = rounded + right
    left_error = left.sub_(rounded_left)
    right_error = rounded_left.sub_(rounded).sub_(right)
    return rounded, left_error.add_(right_error).nan_to_num_(0.0, 0.0, 0.0)


def _doubled(values: Tensor) -> Tensor:
    """A finite value stays finite."""
    return saturate(2 * values, values.dtype).where(is_finite(values), values)


def reduce_scores(
    problem: Problem, dtype: torch.dtype, harmless: Tensor | None = None
) -> Reduction:
    """Reduce the cost ``-scores``, under any transform. For a derivative, see ``with_value``."""
    scores, _, a, b, reg, settings = problem.detached()
    assert scores is not None
    per_sample = torch.zeros_like(a[..., 0] + b[..., 0] + reg, dtype=dtype)  # under vmap too
    halves = per_sample[..., None, None].sub(scores.to(dtype), alpha=0.5)
    return reduce_halves(halves, a, b, settings, dtype, harmless)


def with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """``value``, with the derivatives of ``tensor`` where that is finite."""
    finite = zero_nonfinite(tensor)
    return value.detach() + (finite - finite.detach())


def finite_in(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to ``dtype``. A finite logarithm beyond its range becomes ``finfo.min``."""
    if logs.dtype == dtype:
        return logs
    return with_value(logs, saturate(logs, dtype).where(is_finite(logs), logs)).to(dtype)
