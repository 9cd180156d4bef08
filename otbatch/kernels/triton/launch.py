"""Allocate the outputs of the solver's two kernels, and launch those on each part of a batch."""

import torch
from torch import Tensor

from ...algorithm.batch import Batch, Table
from ...algorithm.schedule import loss_tolerance, stage_patience
from ...core.problem import Result
from ..base import Vjp
from . import jit
from .backward import pull_back_samples
from .forward import solve_samples
from .inputs import common_arguments, cost_gradient, gradient_size, parts, strided
from .tiles import sample_tile


def solve(batch: Batch, init: Tensor | None, budget: int) -> tuple[Result, Tensor]:
    """The result, and which samples the kernel declined."""
    settings, a, b = batch.settings, batch.a, batch.b
    result = Result(
        f=a.new_empty(a.shape, dtype=torch.float64),
        g=a.new_empty(b.shape, dtype=torch.float64),
        linear=a.new_empty(len(batch), dtype=torch.float64),
        regularized=a.new_empty(len(batch), dtype=torch.float64),
        error=a.new_empty(len(batch), dtype=torch.float64),
        n_iter=a.new_empty(len(batch), dtype=torch.int32),
        status=a.new_empty(len(batch), dtype=torch.int32),
        is_tuned=a.new_empty(len(batch), dtype=torch.bool),
    )
    declined = torch.empty_like(result.is_tuned)
    inits = result.g if init is None else init.contiguous()  # not read without has_init
    for samples, part in parts(batch):
        jit.launch(
            solve_samples,
            (len(part),),
            a.device,
            **common_arguments(part),
            inits=inits[samples],
            has_init=int(init is not None),
            results=Result(*(tensor[samples] for tensor in result)),
            declined=declined[samples],
            budget=budget,
            patience=min(budget, stage_patience(settings.n_iter)),
            tol=float(settings.tol),
            trial_tol=settings.trial_tol(),
            loss_tol=loss_tolerance(settings.tol),
            mass_rtol=settings.mass_rtol,
            symmetric=int(settings.symmetric()),
            **sample_tile(a.shape[1], b.shape[1]),
        )
    return result, declined


def pull_back(
    batch: Batch, vjp: Vjp, target: Table | None, tol: float, budget: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give ``target`` a loss's gradient in the cost.

    Returns:
        The gradients in ``a`` and ``b``, the adjoint system's residuals, and the declined samples.
    """
    f, g = vjp.f.contiguous(), vjp.g.contiguous()
    in_a = torch.empty_like(f, dtype=torch.float32)
    in_b = torch.empty_like(g, dtype=torch.float32)
    residuals = f.new_empty(len(batch))
    declined = f.new_empty(len(batch), dtype=torch.bool)
    for samples, part in parts(batch, gradient_size(batch, target)):
        cotangents, cotangent_stride = strided(vjp.cotangents[0][samples])
        with cost_gradient(part, target and target.select(samples)) as in_costs:
            jit.launch(
                pull_back_samples,
                (len(part),),
                f.device,
                **common_arguments(part),
                potentials_f=f[samples],
                potentials_g=g[samples],
                cotangents=cotangents,
                cotangent_stride=cotangent_stride,
                in_costs=in_costs,
                wants_cost=int(target is not None),
                in_a=in_a[samples],
                in_b=in_b[samples],
                residuals=residuals[samples],
                declined=declined[samples],
                budget=budget,
                tol=tol,
                must_converge=int(batch.settings.tol > 0),
                of_linear=int(vjp.output == "linear"),
                **sample_tile(f.shape[1], g.shape[1]),
            )
    return in_a, in_b, residuals, declined
