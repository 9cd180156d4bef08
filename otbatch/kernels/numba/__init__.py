"""Vectorised, threaded CPU kernels. This module is a ``kernels.base.Engine``.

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
from ...costs.base import Reduce, working_set
from ...costs.separable import is_narrow
from ..base import SYSTEM_ACCURACY, Attempt, PulledBack
from . import backward, forward, scratch
from .annealing import Options
from .blocks import KINDS, limits_of
from .grid import make_lattices
from .intake import Inputs
from .simd import LANES
from .streamed import reduce
from .threads import PAIRS_PER_RETURN, share_out, thread_count

# The pairs that one sample may visit, during which Ctrl-C cannot stop it: about a second.
_UNINTERRUPTED = 8 * PAIRS_PER_RETURN

_NUMPY: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


def reducers(settings: Settings) -> dict[torch.dtype, Reduce]:
    return {torch.float32: reduce, torch.float64: reduce}


def _sweep_cost(batch: Batch) -> int:
    """In pairs, with what the padding and the vector work around the products are worth."""
    n, m, settings = batch.a.shape[1], batch.b.shape[1], batch.settings
    per_row = 4 * sum(settings.cost_integers) if settings.kind == "grid" else m
    return (n + LANES) * (4 * LANES + per_row)


def capacity(batch: Batch) -> int:
    settings = batch.settings
    if settings.kind == "grid":  # an unknown reg is judged sample by sample
        least_reg = settings.known_reg or math.inf
        fits = is_narrow(settings.cost_integers, settings.cost_floats, least_reg)
    else:
        fits = settings.kind in KINDS and batch.pairs <= working_set(batch.a)
    return _UNINTERRUPTED // _sweep_cost(batch) if fits and settings.balanced() else 0


def _dtype(settings: Settings) -> torch.dtype:
    """That of the kernels' arithmetic."""
    return torch.float64 if settings.kind == "grid" else settings.dtype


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
    """Run a kernel on a thread for each tuple of the ``arguments`` that follow its inputs."""
    settings, threads, samples = batch.settings, len(arguments), len(batch)
    dtype, kind = _NUMPY[_dtype(settings)], KINDS.index(settings.kind)
    absent = np.empty((0, 0, 0), dtype)
    inputs = Inputs(
        kind=kind,
        x=_array(batch.x.entries, dtype) if batch.x else absent,
        x_index=_index(batch.x, samples),
        y=_array(batch.y.entries, dtype) if batch.y else absent,
        y_index=_index(batch.y, samples),
        a=_array(batch.a, dtype),
        b=_array(batch.b, dtype),
        reg=_array(batch.reg, np.float64),
    )
    n, m, d = inputs.a.shape[1], inputs.b.shape[1], inputs.y.shape[2]
    arrays, limits = scratch.allocate(threads, n, m, d, kind, dtype), limits_of(dtype, kind)
    lattices: list[Any] = [None] * threads
    if settings.kind == "grid":
        lattices = make_lattices(settings.cost_integers, settings.cost_floats, threads)

    def work(k: int, cursor: np.ndarray) -> bool:
        return kernel(cursor, arrays[k], lattices[k], limits, inputs, *arguments[k])

    turn = max(1, PAIRS_PER_RETURN // (budget * _sweep_cost(batch)))
    share_out(work, samples, threads, turn, fixed)


def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    settings, samples = batch.settings, len(batch)
    options = Options(
        budget=budget,
        tol=float(settings.tol),
        trial_tol=settings.trial_tol(),
        loss_tol=loss_tolerance(settings.tol),
        patience=stage_patience(settings.n_iter),
        trial_patience=trial_patience(settings.n_iter),
        mass_rtol=settings.mass_rtol,
        symmetric=settings.symmetric(),
    )
    outputs = forward.Outputs(
        f=np.empty(batch.a.shape),
        g=np.empty(batch.b.shape),
        linear=np.zeros(samples),
        regularized=np.zeros(samples),
        error=np.zeros(samples),
        n_iter=np.zeros(samples, np.int32),
        status=np.zeros(samples, np.int32),
        declined=np.zeros(samples, np.bool_),
    )
    inits = np.empty((0, 0)) if init is None else _array(init, np.float64)
    threads = thread_count(samples, batch.pairs)
    _run(forward.solve_samples, batch, budget, [(inits, options, outputs)] * threads)
    *fields, declined = map(torch.from_numpy, outputs)
    has_linear = torch.from_numpy(np.ones(samples, np.bool_))
    return Attempt(Result._make([*fields, has_linear]), declined)


def _adjoint_budget(batch: Batch) -> int:
    """Beyond ``direct_after`` steps, torch's factorisation is the cheaper way on."""
    budget = min(batch.settings.n_iter, capacity(batch))
    patience = direct_after(batch.b.shape[1]) if batch.settings.tol > 0 else None
    return min(budget, patience or budget)


def solve_system(batch: Batch, g: Tensor, right: Tensor, accuracy: float) -> Tensor:
    budget, tol = _adjoint_budget(batch), max(accuracy, SYSTEM_ACCURACY[_dtype(batch.settings)])
    solutions = np.zeros(right.shape)
    arguments = _array(g, np.float64), _array(right, np.float64), budget, tol, solutions
    _run(backward.solve_systems, batch, budget, [arguments] * thread_count(len(batch), batch.pairs))
    return torch.from_numpy(solutions).to(right.dtype)


def _targets(table: Table | None, batch: Batch, threads: int) -> list[backward.Target]:
    """One for each thread. Unless each sample has its own entry, they are private copies."""
    dtype, indices = _dtype(batch.settings), _index(table, len(batch))
    if table is None:
        return [backward.Target(np.empty((0, 0, 0), _NUMPY[dtype]), indices, False)] * threads
    if table.is_whole and table.entries.dtype == dtype:
        return [backward.Target(table.entries.numpy(), indices, True)] * threads
    copies = (np.zeros(table.entries.shape, _NUMPY[dtype]) for _ in range(threads))
    return [backward.Target(copy, indices, False) for copy in copies]


def pull_back(
    batch: Batch,
    f: Tensor,
    g: Tensor,
    seed: Tensor,
    of_linear: bool,
    in_weights: bool,
    targets: Targets,
) -> PulledBack:
    settings, samples, dtype = batch.settings, len(batch), _dtype(batch.settings)
    task = backward.Task(
        f=_array(f, np.float64),
        g=_array(g, np.float64),
        seeds=_array(seed, np.float64),
        of_linear=of_linear,
        budget=_adjoint_budget(batch),
        tol=max(settings.tol, TIGHTEST_TOL[dtype]),
        must_converge=settings.tol > 0,
    )
    slope_rows = samples if in_weights else 0
    outputs = backward.Outputs(
        in_a=np.zeros((slope_rows, f.shape[1]), _NUMPY[dtype]),
        in_b=np.zeros((slope_rows, g.shape[1]), _NUMPY[dtype]),
        residual=np.zeros(samples),
        declined=np.zeros(samples, np.bool_),
    )
    threads = thread_count(samples, batch.pairs)
    for_x, for_y = (_targets(table, batch, threads) for table in targets)
    copied = [
        (table, own)
        for table, own in zip(targets, (for_x, for_y), strict=True)
        if table and not own[0].must_clear
    ]
    arguments = [(task, outputs, x, y) for x, y in zip(for_x, for_y, strict=True)]
    _run(backward.pull_back_samples, batch, task.budget, arguments, fixed=bool(copied))
    for table, copies in copied:
        summed = functools.reduce(np.add, (copy.entries for copy in copies))
        table.entries.copy_(torch.from_numpy(summed))

    in_a, in_b, residual, declined = map(torch.from_numpy, outputs)
    if in_weights:
        return PulledBack(in_a, in_b, residual, declined)
    return PulledBack(None, None, residual, declined)
