"""A cost less a constant in each column and then in each row, without losing any digits.

The first iteration removes these constants. Subtracting them in floating point would not do: in a
row of 1e20, ``C - c`` rounds the columns' constants away, and a constant of -1e20 rounds the costs
away. So each difference is held as a rounded part and a remainder until the large parts have gone.

The torch, Triton and reference engines take the constants off before they iterate. Numba does not,
and leaves a sample to torch if they would cost it digits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import is_finite, saturate, zero_nonfinite
from ..core.problem import Problem, Settings
from .over_rows import OverRows

_TILE_TEMPORARIES = 3  # matrices of a tile's size that its reduction holds, itself included
_TILES_PER_WORKING_SET = 32  # those of a tile then stay in a CPU's cache


class Reduction(NamedTuple):
    matrix: Tensor
    """(..., n, m). The least entry of every row and column is 0, among its partners with mass. It
    is +inf where the cost, or a constant of its row or column, is not finite."""
    rows: Tensor
    """(..., n, 1), and ``columns`` (..., 1, m): what has been taken off. It is +inf for a bin
    without a partner, and NaN or -inf for one with such a cost."""
    columns: Tensor

    def doubled(self) -> "Reduction":
        """That of twice the cost, in the memory of this matrix. A finite value stays finite."""
        matrix, *constants = self
        is_forbidden, largest = matrix == math.inf, torch.finfo(matrix.dtype).max
        matrix.mul_(2).clamp_max_(largest).masked_fill_(is_forbidden, math.inf)
        rows, columns = [(2 * own).nan_to_num().where(is_finite(own), own) for own in constants]
        return Reduction(matrix, rows, columns)


def reduce_halves(
    halves: Tensor,
    a: Tensor,
    b: Tensor,
    settings: Settings,
    harmless: Tensor | None = None,
    in_tiles: bool = False,
) -> Reduction:
    """Reduce half of a cost, in place. No difference of two halves can overflow.

    Args:
        halves: With every batch dimension.
        harmless: (..., 1, 1). Constants up to about this size stay in the matrix.
        in_tiles: Whether to go a few rows at a time if the temporaries exceed the working set.
    """
    over_rows, largest = OverRows(settings), torch.finfo(halves.dtype).max
    # A bin that `normalize` masks needs no potential. Any other empty bin may.
    is_masked = settings.weights == "masks" and settings.kind == "scores"
    has_empty_bins = settings.weights != "uniform" and not is_masked

    def with_mass(matrix: Tensor, weights: Tensor, dim: int) -> Tensor:
        return matrix.where(weights.unsqueeze(dim) > 0, math.inf) if has_empty_bins else matrix

    def harmful(constants: Tensor) -> Tensor:
        return constants if harmless is None else constants.where(constants.abs() > harmless, 0)

    def reduce_rows(tile: Tensor) -> Tensor:
        """Return the rows' constants."""
        rounded = _split_difference(tile, column_constants)
        coarse = with_mass(rounded, b, -2).amin(-1, keepdim=True)
        tile.add_(rounded.sub_(harmful(coarse)))
        if torch.jit.is_tracing():  # the older ONNX exporter writes `nan_to_num` in float64
            tile.masked_fill_(~is_finite(tile), math.inf)
        else:
            tile.nan_to_num_(math.inf, math.inf, math.inf)
        fine = with_mass(tile, b, -2).amin(-1, keepdim=True).clamp_max(largest)
        tile.sub_(harmful(fine))
        return coarse + fine

    if is_masked:
        has_mass = a[..., :, None].logical_and(b[..., None, :])
        halves.masked_fill_(~has_mass, math.inf)
    columns = over_rows.least(with_mass(halves, a, -1))
    column_constants = harmful(columns.clamp_max(largest))
    if in_tiles and _TILE_TEMPORARIES * halves.numel() > working_set(a):
        count = math.ceil(_TILES_PER_WORKING_SET * halves.numel() / working_set(a))
        rows = torch.cat([reduce_rows(tile) for tile in halves.chunk(count, -2)], -2)
    else:
        rows = reduce_rows(halves)
    if has_empty_bins:  # the rows' constants were chosen without the empty columns
        more = harmful(zero_nonfinite(over_rows.least(with_mass(halves, a, -1))))
        halves.sub_(more)
        columns = columns + more
    return Reduction(halves, rows, columns)


def _split_difference(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left - right`` as it rounds, and leave its error in ``left`` (Knuth's TwoSum)."""
    rounded = left - right
    rounded_left = rounded + right
    left.sub_(rounded_left)
    right_error = rounded_left.sub_(rounded).sub_(right)
    left.add_(right_error)
    return rounded


def reduce_scores(
    problem: Problem, dtype: torch.dtype, harmless: Tensor | None = None
) -> Reduction:
    """Reduce the cost ``-scores``, under any transform. For a derivative, see ``with_value``.

    A score that is not finite keeps its cost, so that a solver finds the bad samples.
    """
    scores, _, a, b, reg, settings = problem.detached()
    assert scores is not None
    per_sample = torch.zeros_like(a[..., 0] + b[..., 0] + reg, dtype=dtype)  # under vmap too
    halves = per_sample[..., None, None].sub(scores.to(dtype), alpha=0.5)
    matrix, rows, columns = reduce_halves(halves, a, b, settings, harmless).doubled()
    return Reduction(matrix.where(is_finite(scores), -scores), rows, columns)


def with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """``value``, with the derivatives of ``tensor`` where that is finite."""
    finite = zero_nonfinite(tensor)
    return value.detach() + (finite - finite.detach())


def finite_in(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """Raise the finite logarithms that are below the range of ``dtype`` to its ``finfo.min``."""
    if logs.dtype == dtype:
        return logs
    return logs.where(logs == -math.inf, saturate(logs, dtype))


def cast_logs(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to ``dtype``, with the values of ``finite_in`` and the derivatives of ``logs``."""
    return logs if logs.dtype == dtype else with_value(logs, finite_in(logs, dtype)).to(dtype)
