"""Float32 GPU kernels. This module is a ``dispatch.Tuned``.

Balanced dense problems up to 128 x 128 take one launch forward and one backward. Large
squared-Euclidean clouds get a fused pass under the torch engine's loop.
"""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor

from ...batch import Batch, Targets
from ...costs.streamed import Reduce
from ...precision import TIGHTEST_TOL
from ...problem import Result, Settings
from ..schedule import loss_tolerance, stage_patience, trial_patience
from .cloud import reduce_pairs
from .small import pull_back_samples, solve_samples

_LARGEST_SIDE = 128  # a larger kernel does not fit a program's registers
_MOST_SWEEPS = 10**5  # per launch, which nothing can interrupt
_ENTRIES_PER_THREAD = 32  # of a small problem's kernel


def small_options(n: int, m: int) -> dict[str, int]:
    """The launch options of the two kernels for small problems."""
    height, width = (max(16, triton.next_power_of_2(size)) for size in (n, m))
    return {
        "N": height,
        "M": width,
        "num_warps": max(1, height * width // (32 * _ENTRIES_PER_THREAD)),
    }


def cloud_options(channels: int) -> dict[str, int]:
    """The launch options of ``reduce_pairs``. A matrix product needs 16 channels or more."""
    return {"ROWS": 64, "COLUMNS": 64, "CHANNELS": 1 if channels == 1 else 16, "num_warps": 4}


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dense = (t.contiguous() if isinstance(t, Tensor) else t for t in arguments)
        kernel[grid](*dense, **options, enable_fp_fusion=True)


def reducers(settings: Settings) -> dict[torch.dtype, Reduce]:
    return {torch.float32: _reduce} if settings.kind == "sqeuclidean" else {}


def _reduce(
    x: Tensor,
    y: Tensor,
    metric: str,
    scale: Tensor,
    h: Tensor,
    values: Tensor,
    rows: Tensor,
    columns: Tensor,
    power: int,
) -> tuple[Tensor, Tensor]:
    (samples, n, d), (_, k, m) = x.shape, values.shape
    outputs, options = (x.new_empty(samples, n), x.new_empty(samples, k, n)), cloud_options(k)
    grid = samples * triton.cdiv(n, options["ROWS"]), triton.cdiv(k, options["CHANNELS"])
    inputs = x.mT, y.mT, scale, h, values, rows, columns
    _launch(reduce_pairs, grid, *inputs, *outputs, n, m, d, k, power, **options)
    return outputs


def capacity(batch: Batch) -> int:
    settings, side = batch.settings, max(batch.a.shape[1], batch.b.shape[1])
    suits = (settings.kind, settings.dtype) == ("dense", torch.float32) and settings.balanced()
    return _MOST_SWEEPS if suits and side <= _LARGEST_SIDE else 0


def _problem(batch: Batch) -> tuple[Tensor, ...]:
    assert batch.x is not None
    return (
        batch.x.entries.float(),
        batch.x.index,
        batch.a.float(),
        batch.b.float(),
        batch.reg.double(),
    )


def solve(batch: Batch, init: Tensor | None, budget: int) -> Result:
    settings, (samples, n), m = batch.settings, batch.a.shape, batch.b.shape[1]
    counts = (batch.a.new_empty(samples, dtype=torch.int32) for _ in range(2))
    shapes = (samples, n), (samples, m), (samples,), (samples,), (samples,)
    result = Result(*(batch.a.new_empty(shape, dtype=torch.float64) for shape in shapes), *counts)
    _launch(
        solve_samples,
        (samples,),
        *(*_problem(batch), result.g if init is None else init, *result, n, m),
        *(budget, stage_patience(settings.n_iter), trial_patience(settings.n_iter)),
        *(settings.tol, settings.trial_tol(), loss_tolerance(settings.tol), settings.mass_rtol),
        *(init is not None, settings.symmetric()),
        **small_options(n, m),
    )
    return result


def pull_back(
    batch: Batch,
    f: Tensor,
    g: Tensor,
    seed: Tensor,
    linear: bool,
    in_weights: bool,
    targets: Targets,
) -> tuple[Tensor, Tensor, Tensor]:
    settings, (samples, n), m, target = batch.settings, batch.a.shape, batch.b.shape[1], targets[0]
    in_a, in_b = (t.new_empty(t.shape, dtype=torch.float32) for t in (f, g))
    residual = f.new_empty(samples)
    in_cost = (target.entries, target.index) if target else (in_a, in_a)
    _launch(
        pull_back_samples,
        (samples,),
        *(*_problem(batch), f, g, seed, in_a, in_b, residual, *in_cost, n, m),
        *(min(settings.n_iter, _MOST_SWEEPS), max(settings.tol, TIGHTEST_TOL[torch.float32])),
        *(settings.tol > 0, linear, target is not None, target is not None and not target.is_whole),
        **small_options(n, m),
    )
    return in_a, in_b, residual
