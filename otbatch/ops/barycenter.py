"""The operators of barycenters, and their derivative."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..algorithm import barycentric
from ..algorithm.batch import Batch, collapse, flatten
from ..algorithm.screening import report_residuals, report_statuses
from ..core.problem import Problem, Settings
from ..core.status import EMPTY, INVALID, Status
from ..costs.symmetry import is_asymmetric
from .first_order import final
from .operators import unflatten
from .registry import Outputs, Shape, operator

_CAUSES = {
    Status.INVALID: (
        "INVALID: a sample has a NaN, -inf or asymmetric cost, a non-finite or negative histogram "
        "or weight, or reg <= 0. Its barycenter is NaN and it adds no gradient. Correct the input."
    ),
    Status.EMPTY: (
        "EMPTY: a sample has a histogram without mass, or no weights. Its barycenter and gradient "
        "are 0. Give an empty histogram the weight 0."
    ),
    Status.MASS_MISMATCH: (
        "MASS_MISMATCH: a sample's histograms have different masses, so all were rescaled to their "
        "weighted mean. Normalise them."
    ),
    Status.NOT_CONVERGED: (
        "NOT_CONVERGED: a barycenter did not reach tol within n_iter iterations, so it is approximate. "
        "Raise n_iter or tol."
    ),
}


def _mixtures(
    problem: Problem,
    shape: Shape,
    histograms: Tensor,
    weights: Tensor,
    debias: bool,
    rejected: Tensor,
) -> barycentric.Mixtures:
    batch = Batch.of(problem, shape)
    histograms, weights, rejected = (flatten(t, shape) for t in (histograms, weights, rejected))
    return barycentric.Mixtures(batch, histograms, weights, debias, rejected)


def _allocate_mixed(problem: Problem, shape: Shape, histograms: Tensor, *_: object) -> Outputs:
    count, bins = histograms.shape[-2:]
    status = histograms.new_empty(shape, dtype=torch.int32)
    return (
        histograms.new_empty((*shape, bins)),
        histograms.new_empty((*shape, 2, count + 1, bins)),
        status,
    )


@operator(
    "Tensor histograms, Tensor weights, bool debias) -> (Tensor, Tensor, Tensor)", _allocate_mixed
)
def mix(
    problem: Problem, shape: Shape, histograms: Tensor, weights: Tensor, debias: bool
) -> Outputs:
    """The barycenter at unit mass, the iterates that gave it, and the status."""
    rejected = torch.zeros_like(problem.reg, dtype=torch.bool)
    if problem.x is not None:
        cost = collapse(problem.x, len(shape))
        live = torch.ones_like(cost[..., 0], dtype=torch.bool)
        rejected = is_asymmetric(cost, live, problem.settings.working_dtype)
        rejected = rejected | ~(cost.amin((-2, -1)) > -math.inf)
    mixtures = _mixtures(problem, shape, histograms, weights, debias, rejected)
    flat = barycentric.solve(mixtures)
    shares, x, error, status = (unflatten(field, shape) for field in flat)
    least, greatest = histograms.sum(-1).aminmax(dim=-1)
    masses = {"least mass": least, "greatest mass": greatest}
    report_statuses(problem, status, error, _CAUSES, masses)
    return shares, x, status


def _allocate_unmixed(problem: Problem, shape: Shape, histograms: Tensor, *_: object) -> Outputs:
    count, bins = histograms.shape[-2:]
    return histograms.new_empty((*shape, count, bins)), histograms.new_empty((*shape, count))


@operator(
    "Tensor histograms, Tensor weights, bool debias, Tensor x, Tensor status, Tensor grad_output)"
    " -> (Tensor, Tensor)",
    _allocate_unmixed,
)
def unmix(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """Each sample's gradients in the histograms and the weights."""
    histograms, weights, debias, x, status, grad_output = arguments
    mixtures = _mixtures(problem, shape, histograms, weights, debias, status == INVALID)
    flat = barycentric.pull_back(mixtures, flatten(x, shape), flatten(grad_output, shape))
    in_histograms, in_weights, residual = (unflatten(field.contiguous(), shape) for field in flat)
    report_residuals(problem.settings, residual)
    return in_histograms, in_weights


def differentiable_barycenter(
    problem: Problem, histograms: Tensor, weights: Tensor, debias: bool
) -> tuple[Tensor, Tensor]:
    """That of ``mix``, and which samples have one."""
    shares, x, status = mix(problem, histograms.detach(), weights.detach(), debias)
    if torch.compiler.is_compiling():
        from . import compiler  # noqa: F401 (importing it is what registers the call below)
    tensors = shares, histograms, weights, x, status, *problem.tensors()
    return attach_mixed(tuple(problem.settings), debias, *tensors), (
        status & (INVALID | EMPTY)
    ) == 0


def attach_mixed(settings: tuple[Any, ...], debias: bool, *tensors: Tensor | None) -> Tensor:
    return _AttachMixed.apply(_Options(Settings(*settings), debias), *tensors)


@dataclass(frozen=True)
class _Options:
    settings: Settings
    debias: bool


class _AttachMixed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(options: _Options, shares: Tensor, *others: Tensor | None) -> Tensor:
        return shares.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options, _, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        histograms, weights, x, status, *of_problem = ctx.saved_tensors
        problem = Problem(*of_problem, ctx.options.settings)  # type: ignore[call-arg]
        detached = histograms.detach(), weights.detach()
        gradients = unmix(problem, *detached, ctx.options.debias, x, status, grad_output.detach())
        in_histograms, in_weights = (
            final(gradient.sum_to_size(t.shape), histograms, weights, grad_output)
            for gradient, t in zip(gradients, detached, strict=True)
        )
        return None, None, in_histograms, in_weights, *(None for _ in (x, status, *of_problem))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise NotImplementedError("barycenter has no forward mode. Use backward, grad or jacrev.")
