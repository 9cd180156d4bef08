"""The engine's calls for derivatives."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import LOSSES, Gradients, Needs
from ...algorithm.looseness import is_sensitive
from ...algorithm.schedule import Allowance, allowance, system_tolerance
from ...core.precision import TIGHTEST_TOL
from ...core.problem import Optimum
from ..base import VECTORS, PulledBack, Vjp
from . import backward
from .blocks import OUTPUTS
from .components import OTHER_GRADIENTS
from .cotangents import cotangents_of
from .evaluation import extend_side, opposite_product
from .launch import Launch, as_array, kernel_dtype
from .sensitivity import Accuracy
from .solving import budget_of, iterate_further
from .targets import CostTargets

_UNCHECKED = Allowance(0.0, 0.0)


def find_loose(
    batch: Batch, optimum: Optimum, output: str, tighter_tols: Sequence[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward kernel declines them. It is asked for no gradient."""
    vjp = Vjp("regularized", *optimum, cotangents=[optimum.f.new_ones(1)], values=None)
    launch, allowed = Launch(batch), allowance(output, batch.settings.role)
    job = _make_job(launch, vjp, Needs(), allowed)
    job = _run(launch, job, vjp, (None, None), tighter_tols)
    f, g = (torch.from_numpy(t).expand(len(batch), -1) for t in (job.task.f, job.task.g))
    return f, g, torch.from_numpy(job.outputs.declined)


def pull_back(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, tighter_tols: Sequence[float]
) -> PulledBack | None:
    settings = batch.settings
    if settings.kind == "grid" and vjp.output not in VECTORS:
        return None
    is_checked = is_sensitive(settings, vjp.output, needs)
    launch = Launch(batch)
    allowed = allowance(vjp.output, settings.role) if is_checked else _UNCHECKED
    job = _make_job(launch, vjp, needs, allowed)
    in_values = None
    if needs.values:
        in_values, without_plan = opposite_product(batch, vjp)
        job.outputs.declined[without_plan] = True
    job = _run(launch, job, vjp, targets, tighter_tols if is_checked else ())

    incomplete = _add_empty_bins(launch, job, vjp.output, needs)
    declined = torch.from_numpy(job.outputs.declined)
    gradients = Gradients(
        a=torch.from_numpy(job.rows.gradient) if needs.a else None,
        b=torch.from_numpy(job.columns.gradient) if needs.b else None,
        reg=torch.from_numpy(job.outputs.in_reg) if needs.reg else None,
        values=None if in_values is None else in_values.masked_fill_(declined[:, None, None], 0),
    )
    return PulledBack(gradients, torch.from_numpy(job.outputs.residual), declined, incomplete)


def _make_job(launch: Launch, vjp: Vjp, needs: Needs, allowed: Allowance) -> backward.Job:
    settings, samples, inputs = launch.settings, launch.samples, launch.inputs
    tightest = TIGHTEST_TOL[kernel_dtype(settings)]
    task = backward.Task(
        output=OUTPUTS.index(vjp.output),
        f=as_array(vjp.f, np.float64),
        g=as_array(vjp.g, np.float64),
        budget=budget_of(launch),
        tol=max(system_tolerance(vjp.output, settings.tol), tightest),
        worst_residual=max(settings.tol, tightest),
        must_converge=settings.tol > 0,
    )
    outputs = backward.Outputs(
        in_reg=np.zeros(samples if needs.reg else 0),
        residual=np.zeros(samples),
        declined=~vjp.is_tuned.numpy(),
    )
    with_weights = samples if needs.a or needs.b else 0
    return backward.Job(
        task,
        Accuracy(*allowed, task.worst_residual, tightest),
        cotangents_of(vjp, launch.dtype),
        outputs,
        _side_outputs(with_weights, inputs.a.shape[1]),
        _side_outputs(with_weights, inputs.b.shape[1]),
    )


def _side_outputs(samples: int, size: int) -> backward.SideOutputs:
    return backward.SideOutputs(
        gradient=np.zeros((samples, size)),
        responses=np.empty((samples, size)),
        transform=np.empty((samples, 2)),
        has_empty_bins=np.zeros(samples, np.bool_),
    )


def _run(
    launch: Launch, job: backward.Job, vjp: Vjp, targets: Targets, tighter_tols: Sequence[float]
) -> backward.Job:
    """Run the kernel. A sample that it declines is iterated to each tolerance, and tried again.

    Return the job with the potentials that were used in the end.
    """
    is_left_alone, declined = job.outputs.declined.copy(), job.outputs.declined
    in_others = job.rows.gradient.size or job.outputs.in_reg.size or job.needed.absolute > 0
    cost_targets = CostTargets(targets, launch)

    def run(job: backward.Job, samples: np.ndarray | None) -> None:
        launch.run(
            backward.pull_back_samples,
            [(job, x, y) for x, y in cost_targets.per_thread],
            job.task.budget,
            samples=samples,
            is_soft=not launch.settings.balanced(),
            channels=job.cotangents.left.shape[2],
            components=(OTHER_GRADIENTS,) if in_others or vjp.output == "potentials" else (),
            fixed=cost_targets.are_copies(),
        )

    run(job, None)
    for tol in tighter_tols if np.count_nonzero(declined) else ():
        (samples,) = (declined & ~is_left_alone).nonzero()
        if samples.size:
            f, g = (_own_copy(potential, launch.samples) for potential in (job.task.f, job.task.g))
            iterate_further(launch, samples, f, g, tol)
            job = job._replace(task=job.task._replace(f=f, g=g))
            declined[samples] = False
            run(job, samples)
    cost_targets.deliver()
    return job


def _own_copy(potential: np.ndarray, samples: int) -> np.ndarray:
    """With a row for each sample."""
    return potential.repeat(samples // len(potential), 0)


def _add_empty_bins(launch: Launch, job: backward.Job, output: str, needs: Needs) -> Tensor | None:
    """Find a loss's gradient there. Return the samples that still lack some, if any may."""
    incomplete = None
    for side, needed, own, other, other_potential in (
        (0, needs.a, job.rows, job.columns, job.task.g),
        (1, needs.b, job.columns, job.rows, job.task.f),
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
    return None if incomplete is None else torch.from_numpy(incomplete)
