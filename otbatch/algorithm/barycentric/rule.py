"""The gradient of a barycenter, from its optimality condition.

That condition's Jacobian is symmetric under the barycenter's weights. So the adjoint is the change
of the iterate under a linear term in the objective, ``grad_output`` itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import divide, zero_nonfinite
from .factorisation import Factorisation, cells_of
from .iteration import Iteration, Jacobian
from .mixture import Mixture

# A light bin that each iteration still lowers by this much is on its way to 0. It is taken the rest
# of the way, or it would attract the mass that is added to a histogram's empty bins.
_LIGHT, _EMPTYING, _DROP = 1e-7, 1e-3, 40.0
_RIDGE = 1e-10  # a plan that splits into blocks leaves a constant free on each


class Pulled(NamedTuple):
    """The gradients in a ``Mixture``, along the directions that keep its masses."""

    histograms: Tensor
    weights: Tensor
    prior: Tensor
    residual: Tensor
    """(B, 1, 1), relative to the cotangent."""


def pull_back(
    mixture: Mixture, x: Tensor, grad_output: Tensor, budget: int, factorises: bool, stops: bool
) -> Pulled:
    """``grad_output`` is (B, 1, n). If it ``stops``, a sample does so at its ``tol``."""
    point = Iteration(mixture, mixture.reg)(x)
    is_emptied = (point.correction[:, -1:] > _EMPTYING) & (point.barycenter < _LIGHT)
    x = x - _DROP * is_emptied
    jacobian = Jacobian(mixture, x, Iteration(mixture, mixture.reg)(x))
    barycenter = jacobian.barycenter

    def centred(values: Tensor, weights: Tensor, dim: int = -1) -> Tensor:
        return values - (weights * values).sum(dim, keepdim=True)

    grad_output = grad_output.where(grad_output.isfinite() | (barycenter > 0), 0)
    grad_output = centred(grad_output, barycenter)
    size = jacobian.size(grad_output)
    tilt = divide(grad_output, size)

    factorisation = None
    if factorises:
        ridge, slack = torch.full_like(size, _RIDGE), jacobian.slack[:, -1:]
        cells = cells_of(mixture)
        factorisation = Factorisation(mixture, x, barycenter, cells, ridge, slack)
    right, _ = jacobian.product(torch.zeros_like(x), tilt)
    tol = mixture.tol if stops else None
    step, residual = jacobian.solve(right, 0.0, factorisation, budget, tol)

    in_histograms = centred(jacobian.row_means(step[:, :-1]), mixture.log_histograms.exp())
    response = size * barycenter * centred(jacobian.product(step, tilt)[1], barycenter)
    in_weights = -zero_nonfinite(response * x[:, :-1]).sum(-1, keepdim=True)
    in_prior = torch.zeros_like(response)
    if mixture.log_prior is not None:
        in_prior = mixture.prior_weight * response / mixture.log_prior.exp()
    return Pulled(
        size * mixture.weights * in_histograms,
        centred(in_weights, mixture.weights, dim=1),
        in_prior,
        residual,
    )
