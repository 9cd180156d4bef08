"""The rows and columns of scores that an attention mask has turned into padding."""

import math

import torch
from torch import Tensor

from ..core.problem import Problem
from ..core.ranks import ranks_of


def unpadded(problem: Problem) -> tuple[Tensor, Tensor]:
    """0 for the rows (..., n) and columns (..., m) that are padding, and 1 for the others.

    Padding has only the scores -inf and ``finfo.min`` with those of its partners that have mass.
    A NaN is neither, so it still makes its sample invalid.
    """
    scores, _, a, b, _, settings = problem.detached()
    assert scores is not None
    in_rows = in_columns = scores
    if settings.weights != "uniform":
        in_rows = scores.where(b[..., None, :] != 0, -math.inf)
        in_columns = scores.where(a[..., :, None] != 0, -math.inf)
    lowest = torch.finfo(scores.dtype).min
    rows = ~(in_rows.amax(-1) <= lowest)
    columns = ~(in_columns.amax(-2) <= lowest)
    return rows.to(settings.dtype), ranks_of(settings).any(columns).to(settings.dtype)


def without_padding(problem: Problem, rows: Tensor, columns: Tensor) -> Problem:
    """With no mass where ``unpadded`` has given 0. Uniform weights become 1 on the other bins."""
    scores, _, a, b, temperature, settings = problem
    if settings.weights == "uniform":
        return Problem(scores, None, rows, columns, temperature, settings.with_masks())
    a, b = a.where(rows > 0, 0), b.where(columns > 0, 0)
    return Problem(scores, None, a, b, temperature, settings)
