"""The engine's calls that launch the solver."""

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch
from ...algorithm.schedule import direct_after
from ...core.problem import Result, Settings
from ...core.status import NOT_CONVERGED
from ..base import Attempt, pays_a_far_cost
from . import forward, unrolled
from .annealing import options_for
from .components import WARM_START
from .launch import Launch, as_array

_COLD_START = np.empty((0, 0))


def solve(batch: Batch, init: Tensor | None, budget: int) -> Attempt:
    settings, launch = batch.settings, Launch(batch)
    outputs = _allocate(launch)
    if settings.unroll:
        unrolled.solve(launch, settings, outputs)
    else:
        inits = _COLD_START if init is None else as_array(init, np.float64)
        _run(launch, settings, inits, budget, outputs)
    *fields, declined = map(torch.from_numpy, outputs)
    is_tuned = torch.from_numpy(~outputs.declined)
    return Attempt(Result._make([*fields, is_tuned]), declined)


def iterate_further(
    launch: Launch, samples: np.ndarray, f: np.ndarray, g: np.ndarray, tol: float
) -> None:
    """Bring these samples' potentials to this error, in place. One that fails keeps its own."""
    outputs = _allocate(launch)
    _run(launch, launch.settings._replace(tol=tol), g, budget_of(launch), outputs, samples)
    samples = samples[(outputs.status[samples] & NOT_CONVERGED) == 0]
    new_f, new_g, old_g = outputs.f[samples], outputs.g[samples], g[samples]
    has_mass = new_g < np.inf
    growth = _extent(new_g, has_mass) - _extent(old_g, has_mass)
    reg = launch.inputs.reg.take(samples, mode="clip")
    is_kept = ~pays_a_far_cost(growth, reg)[:, None]
    f[samples] = np.where(is_kept & (new_f < np.inf), new_f, f[samples])
    g[samples] = np.where(is_kept & has_mass, new_g, old_g)


def budget_of(launch: Launch) -> int:
    """For more work on a solved sample. Beyond ``direct_after``, torch's factorisation is faster."""
    budget = min(launch.settings.n_iter, launch.most_iterations())
    patience = direct_after(launch.inputs.b.shape[1]) if launch.settings.tol > 0 else None
    return min(budget, patience or budget)


def _extent(potentials: np.ndarray, counted: np.ndarray) -> np.ndarray:
    highest = potentials.max(-1, initial=-np.inf, where=counted)
    return highest - potentials.min(-1, initial=np.inf, where=counted)


def _allocate(launch: Launch) -> forward.Outputs:
    samples, inputs = launch.samples, launch.inputs
    return forward.Outputs(
        f=np.empty((samples, inputs.a.shape[1])),
        g=np.empty((samples, inputs.b.shape[1])),
        linear=np.zeros(samples),
        regularized=np.zeros(samples),
        error=np.zeros(samples),
        n_iter=np.zeros(samples, np.int32),
        status=np.zeros(samples, np.int32),
        declined=np.zeros(samples, np.bool_),
    )


def _run(
    launch: Launch,
    settings: Settings,
    inits: np.ndarray,
    budget: int,
    outputs: forward.Outputs,
    samples: np.ndarray | None = None,
) -> None:
    task = forward.Task(inits, options_for(settings, budget), outputs)
    launch.run(
        forward.solve_samples,
        [(task,)] * launch.threads,
        budget,
        samples=samples,
        is_soft=not settings.balanced(),
        components=(WARM_START,) if inits.size else (),
    )
