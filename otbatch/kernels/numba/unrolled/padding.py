"""Find the padding of scores, as ``algorithm.padding`` does, without reading all of them.

The search along a row or a column stops at its first ordinary score.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....algorithm.batch import Batch
from ..inputs import row
from ..internals.annotations import Indices, Reals, Reals2D
from ..jit import kernel, routine
from ..launch import NUMPY, as_array, index_of
from ..simd import Pointer, at, pointer


class ScoreLayout(NamedTuple):
    n: int
    m: int
    sample_stride: int
    row_stride: int
    column_stride: int
    lowest: float
    """Padding has no score above this one."""


@routine
def _mark_rows(scores: Pointer, layout: ScoreLayout, b: Pointer, is_kept: Pointer) -> None:
    for i in range(layout.n):
        entries = at(scores, i * layout.row_stride)
        for j in range(layout.m):
            if not entries[j * layout.column_stride] <= layout.lowest and b[j] != 0:
                is_kept[i] = 1
                break


@routine
def _mark_columns(scores: Pointer, layout: ScoreLayout, a: Pointer, is_kept: Pointer) -> None:
    """Row by row, within the range of the columns that are still undecided."""
    first, end = 0, layout.m
    for i in range(layout.n):
        if a[i] == 0:
            continue
        entries, next_first, next_end = at(scores, i * layout.row_stride), layout.m, 0
        for j in range(first, end):
            if not entries[j * layout.column_stride] <= layout.lowest:
                is_kept[j] = 1
            elif not is_kept[j]:
                next_first, next_end = min(next_first, j), j + 1
        first, end = next_first, next_end
        if first >= end:
            break


@kernel("the padding of scores")
def mark_samples(
    memory: Reals,
    layout: ScoreLayout,
    index: Indices,
    a: Reals2D,
    b: Reals2D,
    rows: Reals2D,
    columns: Reals2D,
) -> None:
    """Write 1 for the rows and columns that are not padding."""
    for sample in range(index.size):
        scores = at(pointer(memory), index[sample] * layout.sample_stride)
        _mark_rows(scores, layout, row(b, sample), row(rows, sample))
        _mark_columns(scores, layout, row(a, sample), row(columns, sample))


def unpadded(batch: Batch) -> tuple[Tensor, Tensor]:
    """The scores are read where they are, since a copy would take longer than the search."""
    assert batch.x is not None
    lowest, dtype = torch.finfo(batch.x.entries.dtype).min, batch.settings.dtype
    scores = batch.x.entries.detach().to(dtype)
    last = sum((size - 1) * step for size, step in zip(scores.shape, scores.stride(), strict=True))
    memory = scores.as_strided((last + 1,), (1,)).numpy(force=True)
    layout = ScoreLayout._make([*scores.shape[1:], *scores.stride(), lowest])
    a, b = as_array(batch.a, NUMPY[dtype]), as_array(batch.b, NUMPY[dtype])
    rows, columns = np.zeros(batch.a.shape, a.dtype), np.zeros(batch.b.shape, b.dtype)
    mark_samples.load(a.dtype)(memory, layout, index_of(batch.x, len(batch)), a, b, rows, columns)
    return torch.from_numpy(rows), torch.from_numpy(columns)
