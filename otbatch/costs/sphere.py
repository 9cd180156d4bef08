"""The cosine cost, as a squared distance between points on a sphere."""

import math

import torch
from torch import Tensor

from .cloud import defined_points


def _scaled(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The points on the sphere, what each was multiplied by, and which are defined."""
    defined = defined_points(points)
    points = points.where(defined, 1)
    points = torch.cat([points, (points == 0).all(-1, keepdim=True)], -1)
    size = points.detach().abs().amax(-1, keepdim=True)
    points = points / size  # so that the norm cannot underflow
    factor = (2 * (points**2).sum(-1, keepdim=True)).rsqrt()
    return points * factor, factor / size, defined


def on_sphere(points: Tensor) -> Tensor:
    """Points whose squared distances are ``1 - cos`` of the given ones.

    A zero vector gets an axis of its own, at right angles to every other vector.
    """
    scaled, _, defined = _scaled(points)
    return scaled.where(defined, math.nan)


def off_sphere(points: Tensor, gradient: Tensor) -> Tensor:
    """The vector-Jacobian product of ``on_sphere``."""
    scaled, factor, defined = _scaled(points)
    tangent = gradient - 2 * scaled * (scaled * gradient).sum(-1, keepdim=True)
    return (tangent * factor)[..., :-1].where(defined, 0)
