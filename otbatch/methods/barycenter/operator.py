"""The operators of barycenters, and their derivative."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...algorithm.batch import Batch, collapse, flatten
from ...algorithm.causes import Cause, bad_reg, perhaps_no_plan
from ...algorithm.reports import report_residuals, report_statuses
from ...core.limits import check_axes, check_memory
from ...core.problem import Problem, Settings
from ...core.status import EMPTY, INVALID, Status
from ...costs.symmetry import is_asymmetric
from ...ops.operators import unflatten
from ...ops.registry import Outputs, Shape, opaque, operator
from ..first_order import final
from . import gradient, phases
from .inputs import BarycenterBatch

_FAILURE = "Its barycenter is NaN, and it adds no gradient."


def _causes(problem: Problem, histograms: Tensor, weights: Tensor) -> Iterator[Cause]:
    def in_histograms(is_bad: Tensor) -> Tensor:
        return (is_bad & (weights != 0)).any(-1)

    yield bad_reg(problem.reg)
    yield Cause(
        Status.INVALID,
        "A sample has a negative, NaN or infinite entry in weights.",
        "Pass weights of 0 or more, such as a softmax of logits.",
        lambda: ~(weights.sum(-1).isfinite() & (weights >= 0).all(-1)),
    )
    yield Cause(
        Status.INVALID,
        "A sample has a NaN or infinite histogram.",
        "If it is padding, give it the weight 0.",
        lambda: in_histograms(~histograms.sum(-1).isfinite()),
    )
    yield Cause(
        Status.INVALID,
        "A sample has a histogram with a negative bin.",
        "Pass histograms of 0 or more, such as a softmax of logits.",
        lambda: in_histograms((histograms < 0).any(-1)),
    )
    yield Cause(
        Status.INVALID,
        "A sample has a NaN or -inf cost.",
        "Pass finite costs, or +inf to forbid a pair.",
        lambda: None if problem.x is None else _is_undefined(problem.x),
    )
    what = "A sample's cost is asymmetric, and a barycenter needs a symmetric one."
    yield Cause(Status.INVALID, what, "Pass (cost + cost.mT) / 2.")
    yield Cause(
        Status.EMPTY,
        "All the weights of a sample are 0, and so are its barycenter and gradient.",
        "Give some histogram a positive weight.",
        lambda: ~weights.any(-1),
    )
    what = "A sample has a histogram without mass, so its barycenter and gradient are 0."
    yield Cause(Status.EMPTY, what, "Give that histogram the weight 0.")
    what = "A sample's histograms have different masses, so all were rescaled to their mean mass."
    yield Cause(Status.MASS_MISMATCH, what, "Divide each by its sum.")
    yield perhaps_no_plan(problem.x, problem.settings)
    what = "A barycenter did not reach tol within n_iter iterations, so it is approximate."
    yield Cause(Status.NOT_CONVERGED, what, "Raise n_iter.")


def _is_undefined(cost: Tensor) -> Tensor:
    return ~(cost.amin((-2, -1)) > -math.inf)


def _flat_inputs(
    problem: Problem,
    shape: Shape,
    histograms: Tensor,
    weights: Tensor,
    debias: bool,
    rejected: Tensor,
) -> BarycenterBatch:
    batch = Batch.of(problem, shape)
    histograms, weights, rejected = (flatten(t, shape) for t in (histograms, weights, rejected))
    return BarycenterBatch(batch, histograms, weights, debias, rejected)


def _allocate_barycenter(problem: Problem, shape: Shape, histograms: Tensor, *_: object) -> Outputs:
    count, bins = histograms.shape[-2:]
    status = histograms.new_empty(shape, dtype=torch.int32)
    return (
        histograms.new_empty((*shape, bins)),
        histograms.new_empty((*shape, 2, count + 1, bins)),
        status,
    )


@operator(
    "Tensor histograms, Tensor weights, bool debias) -> (Tensor, Tensor, Tensor)",
    _allocate_barycenter,
)
def solve_barycenter(
    problem: Problem, shape: Shape, histograms: Tensor, weights: Tensor, debias: bool
) -> Outputs:
    """The barycenter at unit mass, the iterates that gave it, and the status."""
    if problem.settings.kind == "grid":
        check_axes(problem.settings.cost_integers)
    samples, (count, bins) = math.prod(shape), histograms.shape[-2:]
    iterates = 2 * samples * (count + 1) * bins
    check_memory(f"The iterates of {samples} barycenters", iterates, "Split the batch.")
    rejected = torch.zeros_like(problem.reg, dtype=torch.bool)
    if problem.x is not None:
        cost = collapse(problem.x, len(shape))
        live = torch.ones_like(cost[..., 0], dtype=torch.bool)
        rejected = is_asymmetric(cost, live, problem.settings.working_dtype)
        rejected = rejected | _is_undefined(cost)
    inputs = _flat_inputs(problem, shape, histograms, weights, debias, rejected)
    flat = phases.solve(inputs)
    shares, x, error, status = (unflatten(t, shape) for t in flat)
    least, greatest = histograms.sum(-1).aminmax(dim=-1)
    masses = {"least mass": least, "greatest mass": greatest}
    causes = _causes(problem, histograms, weights)
    report_statuses(problem, status, error, causes, masses, failure=_FAILURE)
    return shares, x, status


def _allocate_gradients(problem: Problem, shape: Shape, histograms: Tensor, *_: object) -> Outputs:
    count, bins = histograms.shape[-2:]
    return histograms.new_empty((*shape, count, bins)), histograms.new_empty((*shape, count))


@operator(
    "Tensor histograms, Tensor weights, bool debias, Tensor x, Tensor status, Tensor grad_output)"
    " -> (Tensor, Tensor)",
    _allocate_gradients,
)
def barycenter_pullback(problem: Problem, shape: Shape, *arguments: Any) -> Outputs:
    """Each sample's gradients in the histograms and the weights."""
    histograms, weights, debias, x, status, grad_output = arguments
    inputs = _flat_inputs(problem, shape, histograms, weights, debias, status == INVALID)
    flat = gradient.pull_back(inputs, flatten(x, shape), flatten(grad_output, shape))
    in_histograms, in_weights, residual = (unflatten(t.contiguous(), shape) for t in flat)
    report_residuals(problem.settings, residual)
    return in_histograms, in_weights


def differentiable_barycenter(
    problem: Problem, histograms: Tensor, weights: Tensor, debias: bool
) -> tuple[Tensor, Tensor]:
    """The barycenter at unit mass, and which samples have one."""
    shares, x, status = solve_barycenter(problem, histograms.detach(), weights.detach(), debias)
    if torch.compiler.is_compiling():
        from ...ops import compiler  # noqa: F401 (importing it is what registers the call below)
    tensors = shares, histograms, weights, x, status, *problem.tensors()
    is_solved = (status & (INVALID | EMPTY)) == 0
    return attach_barycenter(tuple(problem.settings), debias, *tensors), is_solved


@opaque
def attach_barycenter(settings: tuple[Any, ...], debias: bool, *tensors: Tensor | None) -> Tensor:
    return _AttachBarycenter.apply(_BarycenterOptions(Settings(*settings), debias), *tensors)


@dataclass(frozen=True)
class _BarycenterOptions:
    settings: Settings
    debias: bool


class _AttachBarycenter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(options: _BarycenterOptions, shares: Tensor, *others: Tensor | None) -> Tensor:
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
        gradients = barycenter_pullback(
            problem, *detached, ctx.options.debias, x, status, grad_output.detach()
        )
        in_histograms, in_weights = (
            final(in_t.sum_to_size(t.shape), histograms, weights, grad_output)
            for in_t, t in zip(gradients, detached, strict=True)
        )
        return None, None, in_histograms, in_weights, *(None for _ in (x, status, *of_problem))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        raise NotImplementedError("barycenter has no forward mode. Use backward, grad or jacrev.")
