"""Entries of a chunk's plan, picked without forming it.

A row of the plan is its sum times the softmax of the logits ``log b + (g - C) / reg``. ``topk``
asks the cost's form for each row's largest logits. ``sample`` draws a row and then a column by
their cumulative sums, from uniform numbers that are made outside the operator. A matrix or a cloud
does either a tile of rows at a time, and a grid an axis at a time (``costs.grid_picking``).
"""

import math

import torch
from torch import Tensor

from ..costs.picking import draw_in_rows
from .batch import Chunk
from .outputs import row_sums, usable_at


def _rows(chunk: Chunk, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' sums, what each column adds to their logits, and the plan's ``reg``."""
    (a, b, reg), _ = usable_at(chunk, f, g)
    h = (g / reg[:, None] + b.log()).nan_to_num_(-math.inf, -math.inf, -math.inf)
    return row_sums(chunk._replace(a=a, b=b, reg=reg), f, g), h, reg


def largest_entries(chunk: Chunk, f: Tensor, g: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``plan.topk(k)``."""
    sums, h, reg = _rows(chunk, f, g)
    log_shares, columns = chunk.cost.best_columns(h, reg, k)
    values = (sums[..., None] * log_shares.exp()).nan_to_num_(0.0, math.inf)
    return values.masked_fill_(f[:, :1, None].isnan(), math.nan), columns


def draw_pairs(chunk: Chunk, f: Tensor, g: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A row and a column for each draw of uniforms (B, count, k); -1 if there is no mass."""
    sums, h, reg = _rows(chunk, f, g)
    for_rows, for_columns = uniforms[..., 0], uniforms[..., 1:]
    rows = draw_in_rows(sums.log()[:, None], torch.zeros_like(for_rows).long(), for_rows)
    columns = chunk.cost.draw_columns(h, reg, rows, for_columns)
    has_mass = sums.sum(-1, keepdim=True) > 0
    return rows.where(has_mass, -1), columns.where(has_mass, -1)
