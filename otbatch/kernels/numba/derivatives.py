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
from ..base import PulledBack, Vjp
from . import backward
from .blocks import OUTPUTS
from .components import OTHER_GRADIENTS
from .cotangents import cotangents_of
from .evaluation import extend_side, opposite_product
from .launch import Launch, as_array, iterations_between_interrupts, kernel_dtype
from .sensitivity import Accuracy
from .targets import CostTargets

WITH_VECTOR_COTANGENTS = (*LOSSES, "potentials")
"""The outputs that a separable grid can differentiate."""


def _budget(batch: Batch) -> int:
    """Beyond ``direct_after`` steps, torch's factorisation is the cheaper way on."""
    budget = min(batch.settings.n_iter, iterations_between_interrupts(batch))
    patience = direct_after(batch.b.shape[1]) if batch.settings.tol > 0 else None
    return min(budget, patience or budget)


def _side_outputs(samples: int, size: int) -> backward.SideOutputs:
    return backward.SideOutputs(
        gradient=np.zeros((samples, size)),
        responses=np.empty((samples, size)),
        transform=np.empty((samples, 2)),
        has_empty_bins=np.zeros(samples, np.bool_),
    )


def find_loose(batch: Batch, optimum: Optimum, output: str) -> Tensor:
    """The backward kernel declines them. It is asked for no gradient."""
    vjp = Vjp("regularized", *optimum, cotangents=[torch.ones(1)], values=None)
    allowed = allowance(output, batch.settings.role)
    return _pull_back(batch, vjp, Needs(), (None, None), allowed).declined


def pull_back(batch: Batch, vjp: Vjp, needs: Needs, targets: Targets) -> PulledBack | None:
    if batch.settings.kind == "grid" and vjp.output not in WITH_VECTOR_COTANGENTS:
        return None
    is_screened = is_sensitive(batch.settings, vjp.output, needs)
    allowed = allowance(vjp.output, batch.settings.role) if is_screened else Allowance(0.0, 0.0)
    return _pull_back(batch, vjp, needs, targets, allowed)


def _pull_back(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, allowed: Allowance
) -> PulledBack:
    settings, samples, output = batch.settings, len(batch), vjp.output
    channels = 0 if vjp.values is None else vjp.values.shape[2]
    launch, tightest = Launch(batch), TIGHTEST_TOL[kernel_dtype(settings)]
    task = backward.Task(
        output=OUTPUTS.index(output),
        f=as_array(vjp.f, np.float64),
        g=as_array(vjp.g, np.float64),
        budget=_budget(batch),
        tol=max(system_tolerance(output, settings.tol), tightest),
        worst_residual=max(settings.tol, tightest),
        must_converge=settings.tol > 0,
    )
    outputs = backward.Outputs(
        in_reg=np.zeros(samples if needs.reg else 0),
        residual=np.zeros(samples),
        declined=~vjp.is_tuned.numpy(),
    )
    in_values = None
    if needs.values:
        in_values, without_plan = opposite_product(batch, vjp)
        outputs.declined[without_plan] = True
    in_weights = needs.a or needs.b
    sides = [_side_outputs(samples if in_weights else 0, t.shape[1]) for t in (batch.a, batch.b)]

    needed = Accuracy(*allowed, task.worst_residual, tightest)
    job = backward.Job(task, needed, cotangents_of(vjp, launch.dtype), outputs, *sides)
    needs_others = in_weights or needs.reg or output == "potentials" or allowed.absolute > 0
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

    incomplete = _add_empty_bins(launch, batch, vjp, needs, sides) if in_weights else None
    declined = torch.from_numpy(outputs.declined)
    gradients = Gradients(
        a=torch.from_numpy(sides[0].gradient) if needs.a else None,
        b=torch.from_numpy(sides[1].gradient) if needs.b else None,
        reg=torch.from_numpy(outputs.in_reg) if needs.reg else None,
        values=None if in_values is None else in_values.masked_fill_(declined[:, None, None], 0),
    )
    return PulledBack(gradients, torch.from_numpy(outputs.residual), declined, incomplete)


def _add_empty_bins(
    launch: Launch, batch: Batch, vjp: Vjp, needs: Needs, sides: list[backward.SideOutputs]
) -> Tensor | None:
    """Find a loss's slopes there. Return the samples that still lack some, if any may."""
    incomplete = None
    for side, (needed, other_potential) in enumerate(((needs.a, vjp.g), (needs.b, vjp.f))):
        own, other = sides[side], sides[1 - side]
        if not (needed and own.has_empty_bins.any()):
            continue
        lacking = own.has_empty_bins
        if vjp.output in LOSSES:
            left_out, output = ~own.has_empty_bins, OUTPUTS.index(vjp.output)
            arrays = other.responses, own.transform, own.gradient, left_out
            extend_side(launch, batch, side, output, other_potential, *arrays)
            lacking = lacking & left_out
        incomplete = lacking if incomplete is None else incomplete | lacking
    return None if incomplete is None else torch.from_numpy(incomplete)
