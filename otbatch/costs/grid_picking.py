"""Pick a grid's columns one axis at a time.

Each step exchanges the column's place along one axis for the row's, and moves that axis from the
front of the cells' order to its end.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .axes import GridAxis
from .base import row_tiles
from .picking import draw_in_rows


def best_on_grid(axes: Sequence[GridAxis], h: Tensor, reg: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The ``k`` largest entries (B, n, k) of each row of ``h - C / reg``, and their columns."""
    scores = h[..., None]
    columns = torch.arange(h.shape[1], device=h.device)[:, None].expand_as(scores)
    for axis in axes:
        scores, columns = (
            t.unflatten(1, (axis.size, -1)).transpose(1, 2) for t in (scores, columns)
        )
        scores, columns = (t.flatten(1, 2) for t in _best_on_lines(axis, scores, columns, reg, k))
    return scores, columns


def _best_on_lines(
    axis: GridAxis, scores: Tensor, columns: Tensor, reg: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Merge the lists (B, lines, size, length), which fall, for each place on each line."""
    samples, lines, size, length = scores.shape
    sources, new_length = min(k, size), min(k, size * length)
    new_scores = scores.new_empty(samples, lines, size, new_length)
    new_columns = columns.new_empty(new_scores.shape)
    leaders, places = scores[..., 0].contiguous(), torch.arange(size, device=reg.device)
    per_cell = leaders.new_empty(()).expand(samples, size + sources * length)
    for targets in row_tiles(size, per_cell):
        costs = axis.cost_rows(reg, places[targets]) / reg[:, None, None, None]
        for own in row_tiles(lines, per_cell.expand(costs.shape[2], -1, -1)):
            # Only the lists with the best first entries can hold the best of all.
            _, chosen = (leaders[:, own, None] - costs).topk(sources)
            offered_scores, offered_columns = (
                t[:, own, None].take_along_dim(chosen[..., None], -2) for t in (scores, columns)
            )
            offered_scores -= costs.take_along_dim(chosen, -1)[..., None]
            new_scores[:, own, targets], order = offered_scores.flatten(-2).topk(new_length)
            new_columns[:, own, targets] = offered_columns.flatten(-2).gather(-1, order)
    return new_scores, new_columns


def draw_on_grid(
    axes: Sequence[GridAxis], sums: Sequence[Tensor], reg: Tensor, rows: Tensor, uniforms: Tensor
) -> Tensor:
    """Draw a column for each of ``rows`` (B, count), from the last axis to the first.

    Args:
        sums: For each axis, the log-sum-exp over the axes before it: (B, lines, size).
        uniforms: (B, count, axes).
    """
    cells = rows.clone()
    for index in reversed(range(len(axes))):
        axis, lines = axes[index], sums[index]
        for own in row_tiles(rows.shape[1], lines[:, 0]):
            line, target = cells[:, own] // axis.size, cells[:, own] % axis.size
            costs = axis.cost_rows(reg, target) / reg[:, None, None]
            logits = lines.take_along_dim(line[..., None], 1) - costs
            each = torch.arange(line.shape[1], device=rows.device)
            source = draw_in_rows(logits, each, uniforms[:, own, index])
            cells[:, own] = source * lines.shape[1] + line
    return cells
