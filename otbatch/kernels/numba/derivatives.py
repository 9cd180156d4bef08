"""The engine's calls for derivatives."""

import numpy as np
import torch
from torch import Tensor

from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import LOSSES, Gradients, Needs
from ...algorithm.looseness import is_sensitive
from ...algorithm.schedule import Allowance, allowance, direct_after, system_tolerance
from ...core.precision import TIGHTEST_TOL
from ...core.problem import Optimum
from ..base import Output, PulledBack
from . import backward
from .blocks import FIELDS
from .components import OTHER_GRADIENTS
from .evaluation import extend_side, opposite_product
from .launch import Launch, as_array, kernel_dtype, sweeps_between_interrupts
from .seeds import seeds_of
from .sensitivity import Accuracy
from .targets import CostTargets

WITH_VECTOR_SEEDS = (*LOSSES, "potentials")
"""The fields that a lattice can differentiate."""


def _budget(batch: Batch) -> int:
    """Beyond ``direct_after`` steps, torch's factorisation is the cheaper way on."""
    budget = min(batch.settings.n_iter, sweeps_between_interrupts(batch))
    patience = direct_after(batch.b.shape[1]) if batch.settings.tol > 0 else None
    return min(budget, patience or budget)


def _side_outputs(samples: int, size: int) -> backward.SideOutputs:
    return backward.SideOutputs(
        gradient=np.zeros((samples, size)),
        responses=np.empty((samples, size)),
        transform=np.empty((samples, 2)),
        has_empty_bins=np.zeros(samples, np.bool_),
    )


def find_loose(batch: Batch, optimum: Optimum, field: str) -> Tensor:
    """The backward kernel declines them. It is asked for no gradient."""
    output = Output("regularized", *optimum, seeds=[torch.ones(1)], values=None)
    allowed = allowance(field, batch.settings.role)
    return _pull_back(batch, output, Needs(), (None, None), allowed).declined


def pull_back(batch: Batch, output: Output, needs: Needs, targets: Targets) -> PulledBack | None:
    if batch.settings.kind == "grid" and output.field not in WITH_VECTOR_SEEDS:
        return None
    is_screened = is_sensitive(batch.settings, output.field, needs)
    allowed = allowance(output.field, batch.settings.role) if is_screened else Allowance(0.0, 0.0)
    return _pull_back(batch, output, needs, targets, allowed)


def _pull_back(
    batch: Batch, output: Output, needs: Needs, targets: Targets, allowed: Allowance
) -> PulledBack:
    settings, samples, field = batch.settings, len(batch), output.field
    channels = 0 if output.values is None else output.values.shape[2]
    launch, tightest = Launch(batch), TIGHTEST_TOL[kernel_dtype(settings)]
    task = backward.Task(
        field=FIELDS.index(field),
        f=as_array(output.f, np.float64),
        g=as_array(output.g, np.float64),
        budget=_budget(batch),
        tol=max(system_tolerance(field, settings.tol), tightest),
        worst_residual=max(settings.tol, tightest),
        must_converge=settings.tol > 0,
    )
    outputs = backward.Outputs(
        in_reg=np.zeros(samples if needs.reg else 0),
        residual=np.zeros(samples),
        declined=~output.is_tuned.numpy(),
    )
    in_values = None
    if needs.values:
        in_values, without_plan = opposite_product(batch, output)
        outputs.declined[without_plan] = True
    in_weights = needs.a or needs.b
    sides = [_side_outputs(samples if in_weights else 0, t.shape[1]) for t in (batch.a, batch.b)]

    needed = Accuracy(*allowed, task.worst_residual, tightest)
    job = backward.Job(task, needed, seeds_of(output, launch.dtype), outputs, *sides)
    needs_others = in_weights or needs.reg or field == "potentials" or allowed.absolute > 0
    with CostTargets(targets, batch, launch) as cost_targets:
        launch.run(
            backward.pull_back_samples,
            [(job, x, y) for x, y in cost_targets.per_thread],
            task.budget,
            is_soft=not settings.balanced(),
            channels=channels,
            components=[OTHER_GRADIENTS] if needs_others else [],
            fixed=cost_targets.are_copies(),
        )

    incomplete = _add_empty_bins(launch, batch, output, needs, sides) if in_weights else None
    declined = torch.from_numpy(outputs.declined)
    gradients = Gradients(
        a=torch.from_numpy(sides[0].gradient) if needs.a else None,
        b=torch.from_numpy(sides[1].gradient) if needs.b else None,
        reg=torch.from_numpy(outputs.in_reg) if needs.reg else None,
        values=None if in_values is None else in_values.masked_fill_(declined[:, None, None], 0),
    )
    return PulledBack(gradients, torch.from_numpy(outputs.residual), declined, incomplete)


def _add_empty_bins(
    launch: Launch, batch: Batch, output: Output, needs: Needs, sides: list[backward.SideOutputs]
) -> Tensor | None:
    """Find a loss's slopes there. Return the samples that still lack some, if any may."""
    incomplete = None
    for side, (needed, other_potential) in enumerate(((needs.a, output.g), (needs.b, output.f))):
        own, other = sides[side], sides[1 - side]
        if not (needed and own.has_empty_bins.any()):
            continue
        lacking = own.has_empty_bins
        if output.field in LOSSES:
            left_out, field = ~own.has_empty_bins, FIELDS.index(output.field)
            arrays = other.responses, own.transform, own.gradient, left_out
            extend_side(launch, batch, side, field, other_potential, *arrays)
            lacking = lacking & left_out
        incomplete = lacking if incomplete is None else incomplete | lacking
    return None if incomplete is None else torch.from_numpy(incomplete)
