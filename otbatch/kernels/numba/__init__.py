"""Vectorised, threaded CPU kernels. This module is a ``forward.Tuned``.

Balanced problems on a dense cost, small clouds or a narrow grid are solved one sample at a time, in
cache. Large clouds get a fused pass under the torch engine's loop. The kernels judge only clean and
empty samples: they decline the others, and the torch engine gives those their status.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Table, Targets
from ...algorithm.schedule import direct_after, loss_tolerance, stage_patience, trial_patience
from ...core.precision import TIGHTEST_TOL
from ...core.problem import Result, Settings
from ...costs.base import working_set
from ...costs.grid import is_narrow
from ...costs.streamed import Reduce
from .backward import pull_back_samples
from .blocks import AIR, KINDS, limits_of
from .forward import Options, solve_samples
from .grid import make_lattice
from .sample import scratch_size
from .simd import LANES
from .streamed import reduce
from .threads import share_out, thread_count

_UNINTERRUPTED = 8 * AIR  # pairs visited by one sample, which Ctrl-C cannot stop: about a second


def reducers(settings: Settings) -> dict[torch.dtype, Reduce]:
    return {torch.float32: reduce, torch.float64: reduce}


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


def _dtype(batch: Batch) -> np.dtype:
    single = batch.x is not None and batch.settings.dtype == torch.float32
    return np.dtype(np.float32 if single else np.float64)


def _array(tensor: Tensor, dtype: Any) -> np.ndarray:
    """A contiguous array. Of rows that only repeat it has the first, and kernels know that."""
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4:
        tensor = tensor.float()  # NumPy lacks most of these types
    array = tensor.numpy(force=True)
    return np.ascontiguousarray(array if array.strides[0] else array[:1], dtype)


def _index(table: Table | None, samples: int) -> np.ndarray:
    if table is None or table.entries.shape[0] == 1:
        return np.zeros(samples, np.int64)
    return np.arange(samples) if table.is_whole else np.ascontiguousarray(table.index.numpy())


def _run(
    kernel: Any, batch: Batch, budget: int, arguments: list[tuple[Any, ...]], fixed: bool = False
) -> None:
    """Run one of the two kernels on a thread for each tuple of further ``arguments``."""
    settings, dtype, threads, samples = batch.settings, _dtype(batch), len(arguments), len(batch)
    a, b, kind = _array(batch.a, dtype), _array(batch.b, dtype), KINDS.index(settings.kind)
    n, m = a.shape[1], b.shape[1]
    x, y = (
        _array(t.entries, dtype) if t else np.empty((0, 0, 0), dtype) for t in (batch.x, batch.y)
    )
    tables = x, _index(batch.x, samples), y, _index(batch.y, samples)
    problem = limits_of(dtype, kind), kind, *tables, a, b, _array(batch.reg, np.float64), budget

    floats = np.empty((threads, scratch_size(n, m, y.shape[2], kind)), dtype)
    wide = np.empty((threads, 2 * m + 3 * LANES))  # with room between the threads' cache lines
    indices = np.empty((threads, n + m + 4 * LANES), np.int64)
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
    start = np.empty((0, 0)) if init is None else _array(init, np.float64)
    options = Options(
        tol=float(settings.tol),
        trial_tol=settings.trial_tol(),
        loss_tol=loss_tolerance(settings.tol),
        patience=stage_patience(settings.n_iter),
        trial_patience=trial_patience(settings.n_iter),
        mass_rtol=settings.mass_rtol,
        symmetric=settings.symmetric(),
    )
    threads = thread_count(samples, batch.pairs)
    _run(solve_samples, batch, budget, [(tuple(options), start, *outputs)] * threads)
    return Result(*map(torch.from_numpy, outputs))


def pull_back(
    batch: Batch,
    f: Tensor,
    g: Tensor,
    seed: Tensor,
    linear: bool,
    in_weights: bool,
    targets: Targets,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    settings, samples, dtype = batch.settings, len(batch), _dtype(batch)
    budget = min(settings.n_iter, capacity(batch))
    if settings.tol > 0:
        budget = min(budget, direct_after(g.shape[1]) or budget)
    slopes = [np.zeros((samples * in_weights, t.shape[1]), dtype) for t in (f, g)]
    residual = np.empty(samples)
    tightest = TIGHTEST_TOL[torch.float32 if dtype == np.float32 else torch.float64]
    common = (
        *(max(settings.tol, tightest), settings.tol > 0, linear),
        *(_array(t, np.float64) for t in (f, g, seed)),
        *(*slopes, residual),
    )

    # Threads add to an entry that samples share through copies of their own.
    threads = thread_count(samples, batch.pairs)
    arguments, copies = [common] * threads, []
    for target in targets:
        sums = [target.entries.numpy() if target else np.empty((0, 0, 0), dtype)] * threads
        direct = target is None or (target.is_whole and sums[0].dtype == dtype)
        if target and not direct:
            sums = [np.zeros(own.shape, dtype) for own in sums]
            copies.append((target, sums))
        index = _index(target, samples)
        arguments = [(*more, own, index, direct) for more, own in zip(arguments, sums, strict=True)]
    _run(pull_back_samples, batch, budget, arguments, fixed=bool(copies))
    for target, sums in copies:
        target.entries.copy_(torch.from_numpy(functools.reduce(np.add, sums)))
    in_a, in_b = map(torch.from_numpy, slopes) if in_weights else (None, None)
    return in_a, in_b, torch.from_numpy(residual)
