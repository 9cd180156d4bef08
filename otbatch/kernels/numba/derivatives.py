"""The engine's calls for derivatives."""

import functools

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import LOSSES, Gradients, Needs
from ...algorithm.looseness import is_sensitive
from ...algorithm.schedule import Allowance, allowance, factorise_after, system_tolerance
from ...core.precision import TIGHTEST_TOL
from ...core.problem import Optimum, Settings
from ..base import VECTORS, PulledBack, Vjp
from . import backward
from .annealing import options_for
from .blocks import OUTPUTS
from .components import ITERATION, OTHER_GRADIENTS, WARM_START
from .cotangents import Cotangents, cotangents_of, loss_cotangents
from .evaluation import extend_side, opposite_product
from .launch import Launch, as_array, kernel_dtype
from .sensitivity import Accuracy
from .targets import CostTargets, Destinations, destinations_of


def find_loose(
    batch: Batch, optimum: Optimum, output: str, tighter_tols: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The backward kernel declines them. It is asked for no gradient."""
    if batch.settings.partial:
        return None
    launch, needs = Launch.of(batch), Needs()
    f, g = as_array(optimum.f, np.float64), as_array(optimum.g, np.float64)
    declined, ones = ~optimum.is_tuned.numpy(), loss_cotangents(np.ones(1), launch.dtype)
    job = make_job(launch, "regularized", f, g, declined, ones, needs, tighter_tols, output)
    run_job(launch, job, needs, (None, None))
    return torch.from_numpy(job.f), torch.from_numpy(job.g), torch.from_numpy(declined)


def pull_back(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, tighter_tols: tuple[float, ...]
) -> PulledBack | None:
    if batch.settings.kind == "grid" and vjp.output not in VECTORS:
        return None
    follows_potentials = needs.a or needs.b or vjp.output in ("potentials", "log_plan")
    if batch.settings.partial and follows_potentials:
        return None
    launch, declined, in_values = Launch.of(batch), ~vjp.is_tuned.numpy(), None
    if needs.values:
        in_values, without_plan = opposite_product(batch, vjp)
        declined[without_plan] = True
    f, g = as_array(vjp.f, np.float64), as_array(vjp.g, np.float64)
    cotangents = cotangents_of(vjp, launch.dtype)
    job = make_job(launch, vjp.output, f, g, declined, cotangents, needs, tighter_tols)
    incomplete = run_job(launch, job, needs, destinations_of(targets, launch))

    left = torch.from_numpy(declined)
    gradients = Gradients(
        a=torch.from_numpy(job.rows.gradient) if needs.a else None,
        b=torch.from_numpy(job.columns.gradient) if needs.b else None,
        reg=torch.from_numpy(job.outputs.in_reg) if needs.reg else None,
        values=None if in_values is None else in_values.masked_fill_(left[:, None, None], 0),
    )
    residual = torch.from_numpy(job.outputs.residual)
    return PulledBack(
        gradients, residual, left, None if incomplete is None else torch.from_numpy(incomplete)
    )


def make_job(
    launch: Launch,
    output: str,
    f: np.ndarray,
    g: np.ndarray,
    declined: np.ndarray,
    cotangents: Cotangents,
    needs: Needs,
    tighter_tols: tuple[float, ...],
    checked_for: str | None = None,
) -> backward.Job:
    """The backward kernel's arguments.

    Args:
        declined: The samples to leave alone. The kernel adds those that it declines.
        checked_for: The output whose accuracy the potentials must have. By default it is
            ``output``, if that is sensitive.
    """
    samples, n, m = launch.samples, f.shape[1], g.shape[1]
    if checked_for is None and is_sensitive(launch.settings, output, needs):
        checked_for = output
    if checked_for:  # the kernel overwrites the potentials of a sample that it iterates further
        f, g = f.repeat(samples // len(f), 0), g.repeat(samples // len(g), 0)
    with_weights = samples if needs.a or needs.b else 0
    return backward.Job(
        _task_for(launch.settings, output, checked_for, tighter_tols, launch.most_iterations(), m),
        f,
        g,
        cotangents,
        backward.BackwardOutputs(
            np.zeros(samples if needs.reg else 0), np.zeros(samples), declined
        ),
        _side_outputs(with_weights, n),
        _side_outputs(with_weights, m),
    )


@functools.lru_cache(256)
def _task_for(
    settings: Settings,
    output: str,
    checked_for: str | None,
    tighter_tols: tuple[float, ...],
    most_iterations: int,
    columns: int,
) -> backward.BackwardTask:
    # Beyond `factorise_after` steps, torch's factorisation is the cheaper way on.
    patience = factorise_after(columns) if settings.tol > 0 else None
    budget = min(settings.n_iter, most_iterations, patience or settings.n_iter)
    tightest = TIGHTEST_TOL[kernel_dtype(settings)]
    worst_residual = max(settings.tol, tightest)
    allowed = allowance(checked_for, settings.role) if checked_for else Allowance(0.0, 0.0)
    return backward.BackwardTask(
        output=OUTPUTS.index(output),
        budget=budget,
        tol=max(system_tolerance(output, settings.tol), tightest),
        worst_residual=worst_residual,
        must_converge=settings.tol > 0,
        needed=Accuracy(*allowed, worst_residual, tightest),
        tighter_tols=np.array(tighter_tols if checked_for else (), np.float64),
        loop_options=options_for(settings, budget),
    )


def _side_outputs(samples: int, size: int) -> backward.SideOutputs:
    return backward.SideOutputs(
        gradient=np.zeros((samples, size)),
        responses=np.empty((samples, size)),
        transform=np.empty((samples, 2)),
        has_empty_bins=np.zeros(samples, np.bool_),
    )


def run_job(
    launch: Launch, job: backward.Job, needs: Needs, destinations: Destinations
) -> np.ndarray | None:
    """Return the samples whose gradients in the weights are incomplete, if any may be."""
    task, output = job.task, OUTPUTS[job.task.output]
    components = [ITERATION, WARM_START] if task.tighter_tols.size else []
    if needs.a or needs.b or needs.reg or task.needed.absolute > 0 or output == "potentials":
        components.append(OTHER_GRADIENTS)
    targets = CostTargets(destinations, launch)
    launch.run(
        backward.pull_back_samples,
        [(job, x, y) for x, y in targets.per_thread],
        task.budget,
        is_soft=any(launch.softness),
        channels=job.cotangents.left.shape[2],
        components=components,
        fixed=targets.are_copies(),
    )
    targets.deliver()
    return _add_empty_bins(launch, job, output, needs)


def _add_empty_bins(
    launch: Launch, job: backward.Job, output: str, needs: Needs
) -> np.ndarray | None:
    """Find a loss's gradient there. Return the samples that still lack some, if any may."""
    incomplete = None
    for side, needed, own, other, other_potential in (
        (0, needs.a, job.rows, job.columns, job.g),
        (1, needs.b, job.columns, job.rows, job.f),
    ):
        if not (needed and np.count_nonzero(own.has_empty_bins)):
            continue
        lacking = own.has_empty_bins
        if output in LOSSES:
            left_out = ~own.has_empty_bins
            arrays = other.responses, own.transform, own.gradient, left_out
            extend_side(launch, side, OUTPUTS.index(output), other_potential, *arrays)
            lacking = lacking & left_out
        incomplete = lacking if incomplete is None else incomplete | lacking
    return incomplete
