"""The calls under ``unroll``. Backward runs the iterations again, so forward keeps nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....algorithm.batch import Batch, Targets
from ....algorithm.derivatives import MATRICES, Gradients, Needs
from ....core.problem import Settings
from ...base import PulledBack, Vjp
from ..blocks import DENSE, LINEAR, OUTPUTS, limits_of
from ..cotangents import cotangents_of
from ..evaluation import opposite_product
from ..forward import Outputs
from ..jit import Kernel
from ..launch import NO_ENTRIES, Launch
from ..simd import WIDE
from ..targets import CostTargets
from ..threads import PAIRS_PER_RETURN, share_out
from . import backward, forward, iterations, lanes

_PASSES = 4  # over a sample's pairs in backward, for each iteration


def _sign(settings: Settings) -> float:
    """The factor that turns the given matrix into a cost."""
    return -1.0 if settings.kind == "scores" else 1.0


def solve(launch: Launch, settings: Settings, outputs: Outputs) -> None:
    _run_forward(launch, settings, LINEAR, NO_ENTRIES[launch.dtype], outputs)


def normalize(batch: Batch, output: str, out: Tensor) -> Tensor:
    launch, matrices, declined = Launch(batch), out.numpy(), np.ones(len(batch), np.bool_)
    if batch.pairs <= lanes.MOST_PAIRS:
        arguments = [(matrices, declined)] * launch.threads
        _run_in_lanes(launch, batch, output, lanes.normalize_groups, arguments)
    if declined.any():
        numbers, counts, vectors = np.empty(0), np.empty(0, np.int32), np.empty((0, 0))
        unused = Outputs(vectors, vectors, numbers, numbers, numbers, counts, counts, declined)
        _run_forward(launch, batch.settings, OUTPUTS.index(output), matrices, unused)
    return torch.from_numpy(declined)


def _run_forward(
    launch: Launch, settings: Settings, output: int, matrices: np.ndarray, outputs: Outputs
) -> None:
    options = forward.UnrollOptions(
        output=output,
        n_iter=settings.n_iter,
        sign=_sign(settings),
        tol=float(settings.tol),
        mass_rtol=settings.mass_rtol,
        matrices=matrices,
    )
    launch.run(forward.unroll_samples, [(options, outputs)] * launch.threads, settings.n_iter)


def _run_in_lanes(
    launch: Launch,
    batch: Batch,
    output: str,
    kernel: Kernel,
    arguments: Sequence[tuple[Any, ...]],
    fixed: bool = False,
) -> None:
    settings, n, m = batch.settings, batch.a.shape[1], batch.b.shape[1]
    options = lanes.LaneOptions(len(batch), settings.n_iter, _sign(settings), output == "log_plan")
    common = launch.inputs, limits_of(launch.dtype, launch.inputs.kind), options
    loaded = kernel.load(launch.dtype)
    memories = [lanes.allocate(n, m, settings.n_iter, launch.dtype) for _ in arguments]

    def work(thread: int, cursor: np.ndarray) -> bool:
        return loaded(cursor, *common, *memories[thread], *arguments[thread])

    turn = PAIRS_PER_RETURN // (WIDE * batch.pairs * settings.n_iter * _PASSES)
    share_out(work, math.ceil(len(batch) / WIDE), launch.threads, turn, fixed)


def pull_back(batch: Batch, vjp: Vjp, needs: Needs, targets: Targets) -> PulledBack:
    settings, samples, launch = batch.settings, len(batch), Launch(batch)
    in_weights = needs.a or needs.b
    cotangents = cotangents_of(vjp, launch.dtype)
    arrays = backward.GradientArrays(
        in_a=np.zeros((samples if in_weights else 0, batch.a.shape[1])),
        in_b=np.zeros((samples if in_weights else 0, batch.b.shape[1])),
        in_reg=np.zeros(samples if needs.reg else 0),
        is_wanted=vjp.is_tuned.numpy().copy(),
        is_left=np.ones(samples, np.bool_),
    )
    in_values = None
    if needs.values:
        in_values, declined = opposite_product(batch, vjp)
        arrays.is_wanted[declined] = False

    cost_targets = CostTargets(targets, launch)
    per_thread, fixed = cost_targets.per_thread, cost_targets.are_copies()
    is_tiny = launch.inputs.kind == DENSE and batch.pairs <= lanes.MOST_PAIRS
    if is_tiny and vjp.output in MATRICES and not in_weights:
        arguments = [(cotangents.matrix, arrays, x) for x, _ in per_thread]
        _run_in_lanes(launch, batch, vjp.output, lanes.pull_back_groups, arguments, fixed)
    if arrays.is_left.any():
        options = OUTPUTS.index(vjp.output), settings.n_iter, _sign(settings)
        tapes = (iterations.allocate(launch.inputs, settings.n_iter) for _ in per_thread)
        common = (backward.BackwardArguments(*options, cotangents, arrays, *t) for t in tapes)
        launch.run(
            backward.pull_back_samples,
            [(first, *own) for first, own in zip(common, per_thread, strict=True)],
            _PASSES * settings.n_iter,
            channels=cotangents.left.shape[2],
            fixed=fixed,
        )
    cost_targets.deliver()

    left = torch.from_numpy(arrays.is_left)
    gradients = Gradients(
        a=torch.from_numpy(arrays.in_a) if needs.a else None,
        b=torch.from_numpy(arrays.in_b) if needs.b else None,
        reg=torch.from_numpy(arrays.in_reg) if needs.reg else None,
        values=None if in_values is None else in_values.masked_fill_(left[:, None, None], 0),
    )
    incomplete = None
    if in_weights:
        incomplete = ((batch.a == 0).any(-1) & needs.a) | ((batch.b == 0).any(-1) & needs.b)
    return PulledBack(gradients, torch.from_numpy(np.zeros(samples)), left, incomplete)
