"""The gradient of a barycenter, from its optimality condition.

That condition's Jacobian is symmetric under the barycenter's weights. So the adjoint is the answer
of the iterate to a tilt by the seed, and is found by sweeps of the linearised problem.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import TIGHTEST_TOL, divide, zero_nonfinite
from ...core.problem import Settings
from ..accelerators import History
from .loop import extrapolate
from .sweep import Jacobian, Mixture, Point, Sweep

_RIDGE = 1e-10  # a plan that splits into blocks leaves a constant free on each
_REFINEMENTS = 4  # of a factorisation's answer, which take the ridge out again


class Pulled(NamedTuple):
    """The gradients in a ``Mixture``, along the directions that keep its masses."""

    histograms: Tensor
    weights: Tensor
    residual: Tensor
    """(B, 1, 1), relative to the seed."""


def pull_back(
    mixture: Mixture, x: Tensor, seed: Tensor, sweeps: int | None, settings: Settings
) -> Pulled:
    """By up to this many sweeps, or else by a factorisation. The seed is (B, 1, n)."""
    point = Sweep(mixture, mixture.reg)(x)
    barycenter, jacobian = point.barycenter, Jacobian(mixture, mixture.reg, x, point)
    products = jacobian.operators()
    seed = seed.where(seed.isfinite() | (barycenter > 0), 0)
    seed = seed - (barycenter * seed).sum(-1, keepdim=True)
    size = (barycenter * seed.abs()).sum(-1, keepdim=True)
    tilt = divide(seed, size)

    def swept(step: Tensor) -> tuple[Point, Tensor]:
        end, change = products.sweep(step, tilt)
        correction = step - end / (1 + jacobian.slack)
        in_g = correction[:, :-1]
        in_g -= (barycenter * in_g).sum(-1, keepdim=True)  # a constant is only a shift of the tilt
        error = (barycenter * correction.abs()).sum(-1, keepdim=True).mean(1, keepdim=True)
        return Point(correction, error, barycenter), change

    step, tol = torch.zeros_like(x), max(settings.tol, TIGHTEST_TOL[x.dtype])
    for _ in range(_REFINEMENTS if sweeps is None else 0):
        linear = swept(step)[0]
        if (linear.error <= tol).all():
            break
        right = -linear.correction * (1 + jacobian.slack)
        step = step + jacobian.solve(right, torch.full_like(size, _RIDGE))
    history, accepted = History(x.flatten(1)), torch.ones_like(size, dtype=torch.bool)
    for _ in range(sweeps or 0):
        linear = swept(step)[0]
        finished = ~(linear.error > tol)
        if settings.tol > 0 and finished.all():
            break
        proposal = step - linear.correction + extrapolate(history, step, linear, accepted)
        step = step.where(finished, proposal)

    linear, change = swept(step)
    slopes = products.rows((step - linear.correction)[:, :-1])
    slopes = slopes - (mixture.log_histograms.exp() * slopes).sum(-1, keepdim=True)
    response = barycenter * (change - (barycenter * change).sum(-1, keepdim=True))
    in_weights = -zero_nonfinite(response * x[:, :-1]).sum(-1, keepdim=True)
    in_weights = in_weights - (mixture.weights * in_weights).sum(1, keepdim=True)
    return Pulled(size * mixture.weights * slopes, size * in_weights, linear.error)
