"""Launch the kernels of ``normalize``. Backward runs the iterations again, so nothing is kept."""

from typing import Any

import torch
import triton
from torch import Tensor

from ....algorithm.batch import Batch, Table
from ...base import Facts, Vjp
from .. import jit
from ..inputs import common_arguments, cost_gradient, gradient_size, parts, strided
from ..tiles import MOST_UNROLLED_PAIRS, unrolled_tile
from .backward import pull_back_tiles
from .forward import normalize_tiles

_MOST_ITERATIONS = 10**4  # a scaling's whole part then stays exact, however fast it drifts


def supports(facts: Facts) -> bool:
    settings, tile = facts.settings, unrolled_tile(facts.n, facts.m)
    fits = tile["ROWS"] * tile["COLUMNS"] <= MOST_UNROLLED_PAIRS
    return settings.kind == "scores" and fits and settings.n_iter <= _MOST_ITERATIONS


def _launch(kernel: Any, batch: Batch, output: str, **arguments: Any) -> None:
    tile = unrolled_tile(batch.a.shape[1], batch.b.shape[1])
    jit.launch(
        kernel,
        (triton.cdiv(len(batch), tile["SAMPLES"]),),
        batch.a.device,
        **common_arguments(batch),
        count=len(batch),
        budget=batch.settings.n_iter,
        of_log=int(output == "log_plan"),
        **arguments,
        **tile,
    )


def normalize(batch: Batch, output: str, out: Tensor) -> None:
    """Write the plan or its logarithm to ``out``."""
    for samples, part in parts(batch):
        _launch(normalize_tiles, part, output, matrices=out[samples])


def pull_back(batch: Batch, vjp: Vjp, target: Table | None) -> Tensor:
    """Give ``target`` the gradient in the scores, and return that in ``reg``."""
    tape_size = (2 * batch.settings.n_iter + 2) * (batch.a.shape[1] + batch.b.shape[1])
    in_reg = batch.a.new_empty(len(batch), dtype=torch.float64)
    for samples, part in parts(batch, tape_size + gradient_size(batch, target)):
        cotangents, cotangent_stride = strided(vjp.cotangents[0][samples])
        with cost_gradient(part, target and target.select(samples)) as in_costs:
            _launch(
                pull_back_tiles,
                part,
                vjp.output,
                cotangents=cotangents,
                cotangent_stride=cotangent_stride,
                tapes=cotangents.new_empty(len(part) * tape_size),
                in_costs=in_costs,
                wants_cost=int(target is not None),
                in_regs=in_reg[samples],
            )
    return in_reg
