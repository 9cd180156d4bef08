"""Vectorised, threaded CPU kernels. This module is a ``kernels.base.Engine``.

A problem on a dense cost, clouds or a grid is solved one sample at a time, by one thread in its
cache or by a team. The largest clouds, and fine ones, get passes under the torch engine's loop. The
kernels judge only clean and empty samples: they decline the others, and the torch engine gives
those their status.
"""

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import Needs
from ...core.memory import working_set
from ...core.problem import Result, Settings
from ...costs.base import Passes
from .. import base
from ..base import Attempt, PulledBack, Vjp
from . import derivatives, evaluation, forward, unrolled
from .annealing import options_for
from .blocks import KINDS
from .components import WARM_START
from .grid.choice import best_form, fits_tiles, in_best_form, is_small
from .launch import Launch, as_array, iterations_between_interrupts
from .sparse import truncations
from .streamed import reduce
from .unrolled import normalize
from .unrolled.padding import unpadded

__all__ = [
    "capacity",
    "evaluate",
    "extend",
    "find_loose",
    "normalize",
    "passes",
    "pull_back",
    "solve",
    "unpadded",
]


find_loose = in_best_form(derivatives.find_loose)
extend = in_best_form(evaluation.extend)


def passes(settings: Settings) -> Passes:
    return Passes({torch.float32: reduce, torch.float64: reduce}, truncations)


def capacity(batch: Batch) -> int:
    settings = batch.settings
    if settings.unroll:
        fits = unrolled.suits(batch)
    elif settings.kind == "grid":
        fits = is_small(batch) or fits_tiles(batch)
    elif settings.kind == "dense":
        fits = True
    else:
        fits = settings.kind in KINDS and batch.pairs <= base.LARGEST_CLOUD * working_set(batch.a)
    return iterations_between_interrupts(batch) if fits else 0


def evaluate(
    batch: Batch, output: str, f: Tensor, g: Tensor, values: Tensor | None, out: Tensor
) -> Tensor | None:
    return evaluation.evaluate(best_form(batch, needs_pairs=True), output, f, g, values, out)


def pull_back(batch: Batch, vjp: Vjp, needs: Needs, targets: Targets) -> PulledBack | None:
    if vjp.values is not None and vjp.values.shape[2] == 0:
        return None
    batch = best_form(batch, needs_pairs=vjp.output not in derivatives.WITH_VECTOR_COTANGENTS)
    kernels = unrolled if batch.settings.unroll else derivatives
    return kernels.pull_back(batch, vjp, needs, targets)


@in_best_form
def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    samples, launch = len(batch), Launch(batch)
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
    if batch.settings.unroll:
        unrolled.solve(launch, batch.settings, outputs)
    else:
        _converge(launch, batch.settings, init, budget, outputs)
    *fields, declined = map(torch.from_numpy, outputs)
    is_tuned = torch.from_numpy(np.ones(samples, np.bool_))
    return Attempt(Result._make([*fields, is_tuned]), declined)


def _converge(
    launch: Launch, settings: Settings, init: Tensor | None, budget: int, outputs: forward.Outputs
) -> None:
    options = options_for(settings, budget)
    inits = np.empty((0, 0)) if init is None else as_array(init, np.float64)
    arguments = [(forward.Task(inits, options, outputs),)] * launch.threads
    is_soft, components = not settings.balanced(), [] if init is None else [WARM_START]
    launch.run(forward.solve_samples, arguments, budget, is_soft=is_soft, components=components)
