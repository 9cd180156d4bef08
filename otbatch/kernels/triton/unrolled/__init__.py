"""The engine's calls under ``unroll``. Backward runs the iterations again, so forward keeps nothing."""

from typing import Any

import torch
import triton
from torch import Tensor

from ....algorithm.batch import Batch, Targets
from ....core.problem import Result
from ...base import Vjp
from .. import jit
from ..inputs import Inputs, strided
from ..tiles import MOST_UNROLLED_PAIRS, unrolled_tile
from .backward import pull_back_tiles
from .forward import normalize_tiles, unroll_tiles

_MOST_ITERATIONS = 10**4  # a scaling's whole part then stays exact, however fast it drifts


def suits(batch: Batch) -> bool:
    settings, tile = batch.settings, unrolled_tile(batch.a.shape[1], batch.b.shape[1])
    fits = tile["ROWS"] * tile["COLUMNS"] <= MOST_UNROLLED_PAIRS
    return fits and settings.balanced() and settings.n_iter <= _MOST_ITERATIONS


def tape_size(batch: Batch) -> int:
    """How many numbers backward holds for each sample's iterations."""
    return (2 * batch.settings.n_iter + 2) * (batch.a.shape[1] + batch.b.shape[1])


def _launch(kernel: Any, batch: Batch, inputs: Inputs, **arguments: Any) -> None:
    tile = unrolled_tile(batch.a.shape[1], batch.b.shape[1])
    jit.launch(
        kernel,
        (triton.cdiv(len(batch), tile["SAMPLES"]),),
        batch.a.device,
        **inputs.arguments(),
        sign=-1.0 if batch.settings.kind == "scores" else 1.0,
        count=len(batch),
        budget=batch.settings.n_iter,
        **arguments,
        **tile,
    )


def solve(batch: Batch, result: Result, declined: Tensor) -> None:
    inputs = Inputs(batch)
    _launch(
        unroll_tiles,
        batch,
        inputs,
        cost_rounding=inputs.cost_rounding,
        results=result,
        declined=declined,
        tol=float(batch.settings.tol),
        mass_rtol=batch.settings.mass_rtol,
    )


def normalize(batch: Batch, output: str, out: Tensor) -> None:
    _launch(normalize_tiles, batch, Inputs(batch), matrices=out, of_log=int(output == "log_plan"))


def pull_back(batch: Batch, vjp: Vjp, targets: Targets) -> tuple[Tensor, ...]:
    """The gradients in ``a``, ``b`` and ``reg``, and the declined samples."""
    inputs, cotangents, wants_cost = Inputs(batch), strided(vjp.cotangents[0]), any(targets)
    in_a, in_b = (cotangents.tensor.new_empty(weights.shape) for weights in (batch.a, batch.b))
    in_reg = in_a.new_empty(len(batch), dtype=torch.float64)
    declined = in_a.new_empty(len(batch), dtype=torch.bool)
    in_costs = inputs.new_cost_gradient(targets) if wants_cost else in_a  # which is then unused
    _launch(
        pull_back_tiles,
        batch,
        inputs,
        is_tuned=vjp.is_tuned.contiguous(),
        cotangents=cotangents.tensor,
        cotangent_stride=cotangents.stride,
        tapes=in_a.new_empty(len(batch) * tape_size(batch)),
        in_costs=in_costs,
        wants_cost=int(wants_cost),
        in_a=in_a,
        in_b=in_b,
        in_regs=in_reg,
        declined=declined,
        OUTPUT=vjp.output,
    )
    if wants_cost:
        inputs.pull_back(in_costs, targets)
    return in_a, in_b, in_reg, declined
