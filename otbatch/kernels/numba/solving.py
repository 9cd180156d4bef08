"""The engine's call that launches the solver."""

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ...core.problem import Result
from ..base import Attempt
from . import forward, unrolled
from .annealing import options_for
from .components import WARM_START
from .launch import Launch, as_array

_COLD_START = np.empty((0, 0))


def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    inits = _COLD_START if init is None else as_array(init, np.float64)
    outputs = run_solver(Launch.of(batch), budget, inits)
    *fields, declined = map(torch.from_numpy, outputs[:-1])
    is_tuned = torch.from_numpy(~outputs.declined)
    return Attempt(Result._make([*fields, is_tuned]), declined)


def run_solver(
    launch: Launch, budget: int, inits: np.ndarray = _COLD_START
) -> forward.SolverOutputs:
    settings, samples, inputs = launch.settings, launch.samples, launch.inputs
    outputs = forward.SolverOutputs(
        f=np.empty((samples, inputs.a.shape[1])),
        g=np.empty((samples, inputs.b.shape[1])),
        linear=np.zeros(samples),
        regularized=np.zeros(samples),
        error=np.zeros(samples),
        n_iter=np.zeros(samples, np.int32),
        status=np.zeros(samples, np.int32),
        declined=np.zeros(samples, np.bool_),
        weight_distance=np.zeros(samples),
    )
    if settings.unroll:
        unrolled.solve(launch, outputs)
        return outputs
    launch.run(
        forward.solve_samples,
        [(forward.SolverTask(inits, options_for(settings, budget), outputs),)] * launch.threads,
        budget,
        is_soft=any(launch.softness),
        components=(WARM_START,) if inits.size else (),
    )
    return outputs
