"""Vectorised, threaded CPU kernels. This module is a ``dispatch.Tuned``.

Balanced problems on a dense cost or on small clouds are solved one sample at a time, in cache.
Large clouds get a fused pass under the torch engine's loop. The kernels judge only clean and empty
samples: they decline the others, and the torch engine gives those their status.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, Table
from ...costs.base import working_set
from ...costs.streamed import Reduce
from ...precision import TIGHTEST_TOL
from ...problem import Result, Settings
from ..schedule import direct_after, stage_patience
from .backward import pull_back_samples
from .blocks import AIR, KINDS, limits_of
from .forward import solve_samples
from .sample import scratch_size
from .simd import LANES
from .streamed import reduce
from .threads import share_out, thread_count

_UNINTERRUPTED = 8 * AIR  # pairs visited by one sample, which Ctrl-C cannot stop: about a second


def reducer(settings: Settings) -> Reduce | None:
    return reduce


def _sweep_cost(batch: Batch) -> int:
    return (batch.a.shape[1] + LANES) * (batch.b.shape[1] + 4 * LANES)


def capacity(batch: Batch) -> int:
    taken = batch.x is not None and batch.settings.balanced and batch.pairs <= working_set(batch.a)
    return _UNINTERRUPTED // _sweep_cost(batch) if taken else 0


def _array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        tensor = tensor.to(dtype).contiguous()
    return tensor.numpy(force=True)


def _run(
    kernel: Any, batch: Batch, budget: int, arguments: list[tuple[Any, ...]], fixed: bool = False
) -> None:
    """Run one of the two kernels on a thread for each tuple of further ``arguments``."""
    assert batch.x is not None
    dtype, threads, (n, m) = (
        batch.settings.dtype,
        len(arguments),
        (batch.a.shape[1], batch.b.shape[1]),
    )
    x, x_index = _array(batch.x.entries, dtype), _array(batch.x.index, torch.int64)
    y, y_index = np.empty((0, m, 0), x.dtype), x_index
    if batch.y is not None:
        y, y_index = _array(batch.y.entries, dtype), _array(batch.y.index, torch.int64)
    problem = (
        *(limits_of(x.dtype), KINDS.index(batch.settings.kind), x, x_index, y, y_index),
        *(_array(batch.a, dtype), _array(batch.b, dtype), _array(batch.reg, torch.float64), budget),
    )
    # torch aligns these to cache lines, which NumPy does not.
    floats = [torch.empty(scratch_size(n, m, y.shape[2]), dtype=dtype).numpy() for _ in arguments]
    wide, indices = np.empty((threads, m + LANES)), np.empty((threads, n + m + 4 * LANES), np.int64)

    def work(thread: int, cursor: np.ndarray) -> bool:
        scratch = floats[thread], wide[thread], indices[thread]
        return kernel(cursor, *scratch, *problem, *arguments[thread])

    turn = max(1, AIR // (budget * _sweep_cost(batch)))
    share_out(work, len(batch), threads, turn, fixed)


def solve(batch: Batch, init: Tensor | None, budget: int) -> Result:
    settings, samples = batch.settings, len(batch)
    outputs = (
        *(np.empty(shape) for shape in (batch.a.shape, batch.b.shape, samples, samples, samples)),
        *(np.empty(samples, np.int32) for _ in range(2)),
    )
    start = np.empty((0, 0)) if init is None else _array(init, torch.float64)
    options = settings.tol, stage_patience(settings.n_iter), settings.mass_rtol, settings.symmetric
    threads = thread_count(samples, batch.pairs)
    _run(solve_samples, batch, budget, [(*options, start, *outputs)] * threads)
    return Result(*map(torch.from_numpy, outputs))


def adjoint(
    batch: Batch, g: Tensor, seed: Tensor, linear: bool, targets: tuple[Table | None, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    settings, samples = batch.settings, len(batch)
    budget = min(settings.n_iter, capacity(batch))
    if settings.tol > 0:
        budget = min(budget, direct_after(batch.b.shape[1]) or budget)
    rows = samples if linear else 0
    outputs = (
        np.zeros((rows, batch.a.shape[1])),
        np.zeros((rows, batch.b.shape[1])),
        np.empty(samples),
    )
    common = (
        *(max(settings.tol, TIGHTEST_TOL[settings.dtype]), settings.tol > 0, linear),
        *(_array(g, torch.float64), _array(seed, torch.float64), *outputs),
    )

    # Threads add to an entry that samples share through copies of their own.
    threads, wanted = thread_count(samples, batch.pairs), any(t is not None for t in targets)
    arguments, copies = [common] * threads, []
    for table, target in zip((batch.x, batch.y), targets, strict=True):
        shape = table.entries.shape[1:] if table and wanted else (0, 0)
        index = np.zeros(samples, np.int64) if target is None else _array(target.index, torch.int64)
        direct = (
            target and len(target.entries) == samples and target.entries.dtype == settings.dtype
        )
        if target and direct:
            sums = [target.entries] * threads
        else:
            count = len(target.entries) if target else 1
            sums = [torch.zeros(count, *shape, dtype=settings.dtype) for _ in range(threads)]
            copies += [(target, own) for own in sums if target]
        arguments = [(*more, own.numpy(), index) for more, own in zip(arguments, sums, strict=True)]
    _run(pull_back_samples, batch, budget, arguments, fixed=bool(copies))
    for target, own in copies:
        target.entries.add_(own)
    u, v, residual = map(torch.from_numpy, outputs)
    return u, v, residual
