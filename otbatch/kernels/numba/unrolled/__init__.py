"""The calls under ``unroll``: the reference engine's iterations, and their exact derivative.

``iterations`` runs them as products with a kernel matrix, and ``forward`` writes the result. It
keeps nothing: ``backward`` runs them again and records their scalings. It then goes through them in
reverse, with two more products an iteration. Each half-iteration adds a term of rank one to a
matrix R, and the gradient in the log of each kernel is ``K * R``; see ``gradient``.

A sample is declined if the powers of two that its kernel absorbs would round, as they would for a
row of 1e20. ``lanes`` takes ``normalize`` on up to 256 pairs, with 32 samples in one wide vector.
"""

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
from ..cotangents import Cotangents, cotangents_of
from ..evaluation import opposite_product
from ..forward import SolverOutputs
from ..jit import CompiledKernel
from ..launch import NO_ENTRIES, Launch
from ..simd import WIDE
from ..targets import CostTargets, Destinations, destinations_of
from ..threads import PAIRS_PER_RETURN, share_out
from . import backward, forward, iterations, lanes

_PASSES = 4  # over a sample's pairs in backward, for each iteration


def _sign(settings: Settings) -> float:
    """The factor that turns the given matrix into a cost."""
    return -1.0 if settings.kind == "scores" else 1.0


def solve(launch: Launch, outputs: SolverOutputs) -> None:
    _run_forward(launch, LINEAR, NO_ENTRIES[launch.dtype], outputs)


def normalize(batch: Batch, output: str, out: Tensor) -> Tensor:
    return torch.from_numpy(write_matrices(Launch.of(batch), output, out.numpy()))


def write_matrices(launch: Launch, output: str, matrices: np.ndarray) -> np.ndarray:
    """Write the plans or their logarithms. Return the samples that are declined."""
    declined = np.ones(launch.samples, np.bool_)
    if _is_tiny(launch):
        arguments = [(matrices, declined)] * launch.threads
        _run_in_lanes(launch, output, lanes.normalize_groups, arguments)
    if np.count_nonzero(declined):
        numbers, counts, vectors = np.empty(0), np.empty(0, np.int32), np.empty((0, 0))
        unused = vectors, vectors, numbers, numbers, numbers, counts, counts
        _run_forward(
            launch, OUTPUTS.index(output), matrices, SolverOutputs(*unused, declined, numbers)
        )
    return declined


def _is_tiny(launch: Launch) -> bool:
    inputs = launch.inputs
    return inputs.kind == DENSE and inputs.a.shape[1] * inputs.b.shape[1] <= lanes.MOST_PAIRS


def _run_forward(launch: Launch, output: int, matrices: np.ndarray, outputs: SolverOutputs) -> None:
    settings = launch.settings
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
    output: str,
    kernel: CompiledKernel,
    arguments: Sequence[tuple[Any, ...]],
    fixed: bool = False,
) -> None:
    settings, n, m = launch.settings, launch.inputs.a.shape[1], launch.inputs.b.shape[1]
    options = lanes.LaneOptions(
        launch.samples, settings.n_iter, _sign(settings), output == "log_plan"
    )
    common = launch.inputs, limits_of(launch.dtype, launch.inputs.kind), options
    loaded = kernel.load(launch.dtype)
    memories = [lanes.allocate(n, m, settings.n_iter, launch.dtype) for _ in arguments]

    def work(thread: int, cursor: np.ndarray) -> bool:
        return loaded(cursor, *common, *memories[thread], *arguments[thread])

    turn = PAIRS_PER_RETURN // (WIDE * n * m * settings.n_iter * _PASSES)
    share_out(work, math.ceil(launch.samples / WIDE), launch.threads, turn, fixed)


def reverse(
    launch: Launch,
    output: str,
    cotangents: Cotangents,
    is_wanted: np.ndarray,
    needs: Needs,
    destinations: Destinations,
) -> backward.GradientArrays:
    """Differentiate the iterations of the samples that are wanted."""
    settings, samples, inputs = launch.settings, launch.samples, launch.inputs
    in_weights = needs.a or needs.b
    arrays = backward.GradientArrays(
        in_a=np.zeros((samples if in_weights else 0, inputs.a.shape[1])),
        in_b=np.zeros((samples if in_weights else 0, inputs.b.shape[1])),
        in_reg=np.zeros(samples if needs.reg else 0),
        is_wanted=is_wanted,
        is_left=np.ones(samples, np.bool_),
    )
    targets = CostTargets(destinations, launch)
    per_thread, fixed = targets.per_thread, targets.are_copies()
    if _is_tiny(launch) and output in MATRICES and not in_weights:
        arguments = [(cotangents.matrix, arrays, x) for x, _ in per_thread]
        _run_in_lanes(launch, output, lanes.pull_back_groups, arguments, fixed)
    if np.count_nonzero(arrays.is_left):
        options = OUTPUTS.index(output), settings.n_iter, _sign(settings)
        tapes = (iterations.allocate(inputs, settings.n_iter) for _ in per_thread)
        common = (backward.BackwardArguments(*options, cotangents, arrays, *t) for t in tapes)
        launch.run(
            backward.pull_back_samples,
            [(first, *own) for first, own in zip(common, per_thread, strict=True)],
            _PASSES * settings.n_iter,
            channels=cotangents.left.shape[2],
            fixed=fixed,
        )
    targets.deliver()
    return arrays


def pull_back(batch: Batch, vjp: Vjp, needs: Needs, targets: Targets) -> PulledBack:
    launch, is_wanted, in_values = Launch.of(batch), vjp.is_tuned.numpy().copy(), None
    if needs.values:
        in_values, declined = opposite_product(batch, vjp)
        is_wanted[declined] = False
    cotangents, destinations = cotangents_of(vjp, launch.dtype), destinations_of(targets, launch)
    arrays = reverse(launch, vjp.output, cotangents, is_wanted, needs, destinations)

    left = torch.from_numpy(arrays.is_left)
    gradients = Gradients(
        a=torch.from_numpy(arrays.in_a) if needs.a else None,
        b=torch.from_numpy(arrays.in_b) if needs.b else None,
        reg=torch.from_numpy(arrays.in_reg) if needs.reg else None,
        values=None if in_values is None else in_values.masked_fill_(left[:, None, None], 0),
    )
    incomplete = None
    if needs.a or needs.b:
        incomplete = ((batch.a == 0).any(-1) & needs.a) | ((batch.b == 0).any(-1) & needs.b)
    return PulledBack(gradients, torch.from_numpy(np.zeros(launch.samples)), left, incomplete)
