"""The rows and columns of scores that an attention mask has turned into padding."""

import math

import torch
from torch import Tensor

from ..core.problem import Problem
from ..core.ranks import ranks_of


def unpadded(problem: Problem) -> tuple[Tensor, Tensor]:
    """0 for the rows (..., n) and columns (..., m) that are padding, and 1 for the others.

    Padding has only the scores -inf and ``finfo.min`` with those of its partners that have mass.
    A NaN is neither. Its row and column get 1 or NaN, so it still makes its sample invalid.
    """
    scores, _, a, b, _, settings = problem.detached()
    assert scores is not None
    if settings.weights != "uniform":
        in_rows = scores.masked_fill(b[..., None, :] == 0, -math.inf)
        in_columns = scores.masked_fill(a[..., :, None] == 0, -math.inf)
    else:
        in_rows = in_columns = scores
    rows = _is_above_lowest(in_rows.amax(-1))
    columns = _is_above_lowest(ranks_of(settings).maximum(in_columns.amax(-2)))
    return rows.to(settings.dtype), columns.to(settings.dtype)


def _is_above_lowest(peaks: Tensor) -> Tensor:
    """1 or 0, or NaN for NaN. Any other number is more than 1 above the lowest."""
    return (peaks - torch.finfo(peaks.dtype).min).clamp(0, 1)


def without_padding(problem: Problem, rows: Tensor, columns: Tensor) -> Problem:
    """With no mass where ``unpadded`` has given 0. Uniform weights become 1 on the other bins."""
    scores, _, a, b, temperature, settings = problem
    if settings.weights == "uniform":
        return Problem(scores, None, rows, columns, temperature, settings.with_masks())
    a, b = a.masked_fill(rows == 0, 0), b.masked_fill(columns == 0, 0)
    return Problem(scores, None, a, b, temperature, settings)
