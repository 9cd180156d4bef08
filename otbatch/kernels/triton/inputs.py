"""A batch as the kernels read it: contiguous float32 samples, in parts of bounded memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...algorithm.batch import Batch, Table
from ...core.memory import working_set


def strided(tensor: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, int]:
    """A contiguous tensor, and its stride from one sample to the next: 0 if they share one."""
    is_shared = tensor.shape[0] == 1 or tensor.stride(0) == 0
    tensor = (tensor[:1] if is_shared else tensor).to(dtype).contiguous()
    return tensor, 0 if is_shared else tensor.stride(0)


def parts(batch: Batch, extra: int = 0) -> Iterator[tuple[slice, Batch]]:
    """Cut the batch so that its costs, and this many more numbers a sample, fit a working set."""
    assert batch.x is not None
    copies_costs = not batch.x.is_whole and len(batch.x.entries) > 1
    footprint = extra + (batch.pairs if copies_costs else 0)
    room = 2 * working_set(batch.a)  # which counts float64 numbers
    if len(batch) * footprint <= room:
        yield slice(None), batch
        return
    size = max(1, room // footprint)
    for start in range(0, len(batch), size):
        samples = slice(start, start + size)
        yield samples, batch.select(samples)


def common_arguments(batch: Batch) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    assert batch.x is not None
    arguments: dict[str, Any] = {"n": batch.a.shape[1], "m": batch.b.shape[1]}
    arguments["costs"], arguments["cost_stride"] = strided(batch.x.gather())
    arguments["weights_a"], arguments["a_stride"] = strided(batch.a)
    arguments["weights_b"], arguments["b_stride"] = strided(batch.b)
    arguments["regs"], arguments["reg_stride"] = strided(batch.reg, torch.float64)
    return arguments


def _is_written_in_place(target: Table) -> bool:
    return target.is_whole and target.entries.dtype == torch.float32


def gradient_size(batch: Batch, target: Table | None) -> int:
    """How many numbers ``cost_gradient`` allocates for each sample."""
    return 0 if target is None or _is_written_in_place(target) else batch.pairs


@contextmanager
def cost_gradient(batch: Batch, target: Table | None) -> Iterator[Tensor]:
    """A tensor (B, n, m) for a kernel to fill, which ``target`` then receives."""
    if target is None:
        yield batch.a.new_empty(1, dtype=torch.float32)  # a pointer that is not used
    elif _is_written_in_place(target):
        yield target.entries
    else:
        gradient = batch.a.new_empty(*batch.a.shape, batch.b.shape[1], dtype=torch.float32)
        yield gradient
        target.add(gradient)
