"""The gradient of a barycenter, from its optimality condition.

That condition's Jacobian is symmetric under the barycenter's weights. So the adjoint is the change
of the iterate under a linear term in the objective, ``grad_output`` itself.

That is one linear system in the Jacobian of the fixed-point map, for each of the ``phases``. They
are first solved on to ``1e-5 tol``, or ``1e-3 tol`` beyond 256 bins, but not below 1e-9. So the
backward pass takes about twice as long as the forward pass, or more.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithm.schedule import NEWTON_STEPS
from ...core.precision import TIGHTEST_TOL, divide, zero_nonfinite
from .chunk import BarycenterChunk
from .factorisation import MOST_CELLS, Factorisation, cells_of
from .inputs import BarycenterBatch, PhaseRequest
from .iteration import BarycenterIteration
from .jacobian import Jacobian
from .phases import SolvedPhase, largest_error, newton_patience, solve_phases, tightened_tol

# A light bin that each iteration still lowers by this much is on its way to 0. It is taken the rest
# of the way, or it would attract the mass that is added to a histogram's empty bins.
_LIGHT, _EMPTYING, _DROP = 1e-7, 1e-3, 40.0
_RIDGE = 1e-10  # a plan that splits into blocks leaves a constant free on each

# A gradient depends on which bins are empty and which clusters trade mass, and an error of tol does
# not settle that. So the backward pass first goes on to tol times this factor.
_GRADIENT_FACTOR = 1e-5
_LARGE_GRADIENT_FACTOR = 1e-3  # beyond MOST_CELLS bins, each of which matters less
# The gradient is NOT_CONVERGED unless those iterations end this many times below tol. Its linear
# system is smooth, and may stop at a residual this many times above their tolerance.
_GRADIENT_MARGIN = 100


class BarycenterGradients(NamedTuple):
    """The gradients in a ``BarycenterChunk``, along the directions that keep its masses."""

    histograms: Tensor
    weights: Tensor
    prior: Tensor
    residual: Tensor
    """(B, 1, 1), relative to the cotangent."""


def _pull_back_chunk(
    chunk: BarycenterChunk,
    x: Tensor,
    grad_output: Tensor,
    budget: int,
    factorises: bool,
    stops: bool,
) -> BarycenterGradients:
    """``grad_output`` is (B, 1, n). Without ``stops``, the whole budget is spent."""
    point = BarycenterIteration(chunk, chunk.reg)(x)
    is_emptied = (point.correction[:, -1:] > _EMPTYING) & (point.barycenter < _LIGHT)
    x = torch.cat([x[:, :-1], x[:, -1:] - _DROP * is_emptied], 1)
    jacobian = Jacobian(chunk, x, BarycenterIteration(chunk, chunk.reg)(x))
    barycenter = jacobian.barycenter

    def centred(values: Tensor, weights: Tensor, dim: int = -1) -> Tensor:
        return values - (weights * values).sum(dim, keepdim=True)

    grad_output = grad_output.where(grad_output.isfinite() | (barycenter > 0), 0)
    grad_output = centred(grad_output, barycenter)
    size = jacobian.size(grad_output)
    cotangent = divide(grad_output, size)

    factorisation = None
    if factorises:
        ridge, slack = torch.full_like(size, _RIDGE), jacobian.slack
        cells = cells_of(chunk)
        factorisation = Factorisation(chunk, x, barycenter, cells, ridge, slack)
    right, _ = jacobian.product(torch.zeros_like(x), cotangent)
    tol = chunk.tol if stops else None
    step, residual = jacobian.solve(right, 0.0, factorisation, budget, tol)

    in_y, in_d = step[:, :-1], step[:, -1:]
    in_histograms = centred(jacobian.row_means(in_y + in_d), chunk.histograms)
    _, in_mean = jacobian.product(step, cotangent)
    response = size * barycenter * centred(in_mean + in_d, barycenter)
    in_weights = -zero_nonfinite(response * x[:, :-1]).sum(-1, keepdim=True)
    in_prior = torch.zeros_like(response)
    if chunk.log_prior is not None:
        in_prior = chunk.prior_weight * response / chunk.log_prior.exp()
    return BarycenterGradients(
        size * chunk.weights * in_histograms,
        centred(in_weights, chunk.weights, dim=1),
        in_prior,
        residual,
    )


def _pull_back_phase(
    inputs: BarycenterBatch, phase: SolvedPhase, grad_output: Tensor
) -> BarycenterGradients:
    settings, patience, x = inputs.batch.settings, newton_patience(inputs), phase.reached.x
    likes = inputs.log_histograms, inputs.masses, grad_output, inputs.total
    result = BarycenterGradients(*map(torch.zeros_like, likes))

    def run(request: PhaseRequest, budget: int, factorises: bool) -> None:
        for part, chunk in inputs.chunks(request, factorises):
            found = _pull_back_chunk(
                chunk, x[part], grad_output[part], budget, factorises, settings.tol > 0
            )
            is_better = ~(result.residual[part] <= found.residual) | (not factorises)
            for output, update in zip(result, found, strict=True):
                output[part] = update.where(is_better & request.is_wanted[part], output[part])

    tol = (_GRADIENT_MARGIN * phase.request.tol).clamp_max(settings.tol)
    request = phase.request._replace(tol=tol.clamp_min(TIGHTEST_TOL[x.dtype]))
    run(request, patience or settings.n_iter, factorises=False)
    if patience:
        slow = request._replace(is_wanted=~(result.residual <= request.tol))
        run(slow, NEWTON_STEPS, factorises=True)
    return result


def _at_empty_bins(inputs: BarycenterBatch, in_histograms: Tensor, grad_output: Tensor) -> Tensor:
    """Correct the gradient of the samples whose histograms with weight are all the same.

    Their debiased barycenter is that histogram, so it gains whatever an empty bin gains. The
    optimality condition cannot show this: it is degenerate there, and would keep the bin empty.
    """
    histograms, weights = inputs.histograms, inputs.weights
    common = histograms.where(weights > 0, 0).amax(1, keepdim=True)
    is_same = ((histograms == common) | (weights == 0)).flatten(1).all(-1)[:, None, None]
    grad_output = zero_nonfinite(grad_output)
    exact = weights * (grad_output - (common * grad_output).sum(-1, keepdim=True))
    return exact.where(is_same & (common == 0), in_histograms)


def pull_back(
    inputs: BarycenterBatch, iterates: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients in the histograms and weights as they were given, and the residual."""
    tol, grad_output = inputs.batch.settings.tol, grad_output[:, None]
    factor = _GRADIENT_FACTOR if iterates.shape[-1] <= MOST_CELLS else _LARGE_GRADIENT_FACTOR
    tighter = tightened_tol(inputs, factor)
    phases = solve_phases(inputs, tighter, iterates)

    gradients = [_pull_back_phase(inputs, phases[-1], grad_output)]
    if len(phases) > 1:
        gradients.append(_pull_back_phase(inputs, phases[0], gradients[0].prior))
    in_histograms = torch.stack([own.histograms for own in gradients]).sum(0)
    in_weights = torch.stack([own.weights for own in gradients]).sum(0)
    error = largest_error(phases) * (_GRADIENT_MARGIN if _GRADIENT_MARGIN * tighter <= tol else 1)
    residual = torch.stack([error, *(own.residual for own in gradients)]).amax(0)
    if inputs.debias:
        in_histograms = _at_empty_bins(inputs, in_histograms, grad_output)
    return (
        (in_histograms / inputs.masses).where(inputs.is_used, 0),
        (in_weights / inputs.total).where(inputs.is_used, 0)[..., 0],
        residual.where(inputs.is_solved, 0)[:, 0, 0],
    )
