"""From a user's points and weights to two sides on which every operation is finite."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...arguments import Options, make_problem
from ...core.arrays import from_array
from ...core.limits import check_memory, count_samples
from ...core.precision import LIMITS
from ...costs import PointCloud
from ...ops import private
from ...ops.registry import batch_shape

_NUMBERS_PER_POINT = 4  # about as many are held for each point on a line


class Measure(NamedTuple):
    """One side. Bad points are replaced by 0, and bad or massless weights by equal ones."""

    points: Tensor
    """(..., n, d), in the working dtype."""
    weights: Tensor
    """(..., n), which add up to 1."""
    is_uniform: bool
    needs_gradient: bool
    """Whether a derivative in the weights may be taken."""
    is_valid: Tensor
    has_mass: Tensor


class Pair(NamedTuple):
    """The two sides of a call."""

    first: Measure
    second: Measure
    dtype: torch.dtype
    """That of the result."""
    numbers_per_line: int
    """How many the batch holds for each direction."""

    def result(self, costs: Tensor) -> Tensor:
        """The mean of (..., k), or what a bad or an empty sample gets in its place."""
        mean = costs.mean(-1).where(self.first.has_mass & self.second.has_mass, 0)
        return mean.where(self.first.is_valid & self.second.is_valid, math.nan).to(self.dtype)


def make_pair(x: Any, y: Any, a: Any, b: Any) -> Pair:
    """For clouds (..., n, d) and (..., m, d), which are checked as ``solve`` checks them."""
    cloud, a, b = PointCloud(x, y), from_array(a), from_array(b)
    problem = make_problem(cloud, a, b, 1.0, *Options(engine="torch"))
    points = count_samples([batch_shape(problem)]) * (problem.a.shape[-1] + problem.b.shape[-1])
    check_memory("Sorting these points", _NUMBERS_PER_POINT * points, "Split the batch.")
    working_dtype = problem.settings.working_dtype
    first = _measure(cloud.x.to(working_dtype), problem.a.to(working_dtype), a)
    second = _measure(cloud.y.to(working_dtype), problem.b.to(working_dtype), b)
    return Pair(first, second, problem.settings.dtype, _NUMBERS_PER_POINT * points)


def _measure(points: Tensor, weights: Tensor, given: Tensor | None) -> Measure:
    if points.shape[-2] == 0:  # its weights have been given one empty bin
        points = pad(points, (0, 0, 0, 1))
    is_usable = points.detach().abs().amax(-1) < LIMITS[points.dtype].coordinate
    points = points.where(is_usable[..., None], 0)
    lightest, heaviest = weights.detach().amin(-1), weights.detach().amax(-1)
    unusable_mass = weights.detach().where(~is_usable, 0).sum(-1)
    is_valid = (lightest >= 0) & (heaviest < math.inf) & (unusable_mass == 0)
    has_mass = heaviest > 0

    if given is None:
        weights = torch.ones_like(weights)
    else:
        is_kept = (is_valid & has_mass)[..., None]
        scale = heaviest[..., None].where(is_kept, 1)  # so that the sum cannot overflow
        weights = weights.where(is_usable, 0).where(is_kept, 1) / scale
    weights = weights / weights.sum(-1, keepdim=True)
    needs_gradient = given is not None and given.is_floating_point() and private.is_watched(weights)
    return Measure(points, weights, given is None, needs_gradient, is_valid, has_mass)
