"""Vectorised, threaded CPU kernels. This module is a ``dispatch.Tuned``.

Balanced problems on a dense cost, small clouds or a narrow grid are solved one sample at a time, in
cache. Large clouds get a fused pass under the torch engine's loop. The kernels judge only clean and
empty samples: they decline the others, and the torch engine gives those their status.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, Targets
from ...costs.base import working_set
from ...costs.grid import is_narrow
from ...costs.streamed import Reduce
from ...precision import TIGHTEST_TOL
from ...problem import Result, Settings
from ..schedule import direct_after, stage_patience
from .backward import pull_back_samples
from .blocks import AIR, KINDS, limits_of
from .forward import solve_samples
from .grid import make_lattice
from .sample import scratch_size
from .simd import LANES
from .streamed import reduce
from .threads import share_out, thread_count

_UNINTERRUPTED = 8 * AIR  # pairs visited by one sample, which Ctrl-C cannot stop: about a second


def reducer(settings: Settings) -> Reduce | None:
    return reduce


def _sweep_cost(batch: Batch) -> int:
    n, m, shape = batch.a.shape[1], batch.b.shape[1], batch.settings.grid_shape
    return (n + LANES) * (4 * LANES + (4 * sum(shape) if shape else m))


def capacity(batch: Batch) -> int:
    settings = batch.settings
    if batch.x is None:  # an unknown reg is judged sample by sample
        fits = is_narrow(settings.grid_shape, settings.grid_spacing, settings.known_reg or math.inf)
    else:
        fits = batch.pairs <= working_set(batch.a)
    return _UNINTERRUPTED // _sweep_cost(batch) if fits and settings.balanced() else 0


def _dtype(batch: Batch) -> torch.dtype:
    return torch.float64 if batch.x is None else batch.settings.dtype


def _array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        tensor = tensor.to(dtype).contiguous()
    return tensor.numpy(force=True)


def _run(
    kernel: Any, batch: Batch, budget: int, arguments: list[tuple[Any, ...]], fixed: bool = False
) -> None:
    """Run one of the two kernels on a thread for each tuple of further ``arguments``."""
    settings, dtype, threads = batch.settings, _dtype(batch), len(arguments)
    a, b, kind = _array(batch.a, dtype), _array(batch.b, dtype), KINDS.index(settings.kind)
    (samples, n), m = a.shape, b.shape[1]
    absent = np.empty((0, m, 0), a.dtype), np.zeros(samples, np.int64)
    x, y = (
        absent if t is None else (_array(t.entries, dtype), _array(t.index, torch.int64))
        for t in (batch.x, batch.y)
    )
    problem = limits_of(a.dtype), kind, *x, *y, a, b, _array(batch.reg, torch.float64), budget

    size = scratch_size(n, m, y[0].shape[2], kind)
    floats = [batch.a.new_empty(size, dtype=dtype).numpy() for _ in arguments]  # torch aligns them
    wide, indices = np.empty((threads, m + LANES)), np.empty((threads, n + m + 4 * LANES), np.int64)
    shape, spacing = settings.grid_shape, settings.grid_spacing
    lattices: list[Any] = make_lattice(shape, spacing, threads) if shape else [None] * threads

    def work(k: int, cursor: np.ndarray) -> bool:
        return kernel(cursor, floats[k], wide[k], indices[k], lattices[k], *problem, *arguments[k])

    share_out(work, samples, threads, max(1, AIR // (budget * _sweep_cost(batch))), fixed)


def solve(batch: Batch, init: Tensor | None, budget: int) -> Result:
    settings, samples = batch.settings, len(batch)
    outputs = (
        *(np.empty(shape) for shape in (batch.a.shape, batch.b.shape, samples, samples, samples)),
        *(np.empty(samples, np.int32) for _ in range(2)),
    )
    start = np.empty((0, 0)) if init is None else _array(init, torch.float64)
    options = (
        settings.tol,
        stage_patience(settings.n_iter),
        settings.mass_rtol,
        settings.symmetric(),
    )
    threads = thread_count(samples, batch.pairs)
    _run(solve_samples, batch, budget, [(*options, start, *outputs)] * threads)
    return Result(*map(torch.from_numpy, outputs))


def pull_back(
    batch: Batch,
    f: Tensor,
    g: Tensor,
    seed: Tensor,
    linear: bool,
    in_weights: bool,
    targets: Targets,
) -> tuple[Tensor, Tensor, Tensor]:
    settings, samples, dtype = batch.settings, len(batch), _dtype(batch)
    budget = min(settings.n_iter, capacity(batch))
    if settings.tol > 0:
        budget = min(budget, direct_after(batch.b.shape[1]) or budget)
    in_a, in_b = (t.new_zeros(samples * in_weights, t.shape[1], dtype=dtype) for t in (f, g))
    residual = f.new_empty(samples)
    common = (
        *(max(settings.tol, TIGHTEST_TOL[dtype]), settings.tol > 0, linear),
        *(_array(t, torch.float64) for t in (f, g, seed)),
        *(t.numpy() for t in (in_a, in_b, residual)),
    )

    # Threads add to an entry that samples share through copies of their own.
    threads, wanted = thread_count(samples, batch.pairs), any(targets)
    arguments, copies = [common] * threads, []
    for table, target in zip((batch.x, batch.y), targets, strict=True):
        if target and target.is_whole and target.entries.dtype == dtype:
            sums = [target.entries] * threads
        else:
            shape = table.entries.shape[1:] if table and wanted else (0, 0)
            count = len(target.entries) if target else 1
            sums = [f.new_zeros(count, *shape, dtype=dtype) for _ in range(threads)]
            copies += [(target, own) for own in sums if target]
        index = _array(target.index, torch.int64) if target else np.zeros(samples, np.int64)
        arguments = [(*more, own.numpy(), index) for more, own in zip(arguments, sums, strict=True)]
    _run(pull_back_samples, batch, budget, arguments, fixed=bool(copies))
    for target, own in copies:
        target.entries.add_(own)
    return in_a, in_b, residual
