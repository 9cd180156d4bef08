"""The form of a ``PointCloud`` that stores its distances.

Distances come from differences, in ``distances``. A matrix product is used instead where a bound on
its rounding, against ``reg``, allows it; see ``Cloud.product_is_exact``.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.precision import DEFAULT_TOL, LIMITS, divide, zero_nonfinite
from ..core.problem import Settings
from ..core.ranks import nearest_to_zero
from .base import Cost, CostGradients, Kernel, LogSumExp, Survey, Wanted
from .distances import squared_distances
from .float32 import Float32Stored, fits_float32, is_too_flat
from .products import unrounded
from .stored import Absorbed, StoredKernel

_ROUNDINGS = 32  # in a squared distance from a matrix product, relative to the squared norms


def defined_points(points: Tensor) -> Tensor:
    """Which points (..., n, 1) are finite, and small enough that their distances are too."""
    squared_norms = torch.linalg.vecdot(points.detach(), points.detach())
    return squared_norms[..., None] < points.shape[-1] * LIMITS[points.dtype].coordinate ** 2


def _gradient_in_points(own: Tensor, others: Tensor, weights: Tensor) -> Tensor:
    """``2 sum_j weights_ji (own_i - others_j)``, in one pass over the weights."""
    sums = (torch.cat([torch.ones_like(others[..., :1]), others], -1).mT @ unrounded(weights)).mT
    return -2 * torch.addcmul(sums[..., 1:], sums[..., :1], own, value=-1)


@dataclass
class Cloud(Cost):
    """Clouds that are small enough to store their cost."""

    x: Tensor
    y: Tensor
    origin: Tensor
    """Products of coordinates are taken about this. It also stands in for undefined points."""
    metric: str
    defined_x: Tensor
    defined_y: Tensor
    by_product: bool = False
    """Whether distances come from ``|x|^2 + |y|^2 - 2 x.y``, which is quick but cancels."""
    is_differentiable: bool = True
    """Whether autograd may have to follow ``matrix``."""
    is_lean: bool = False
    """As in ``Request``."""
    _matrix: Tensor | None = None

    is_stored = True
    least_cost = 0.0

    @staticmethod
    def of(x: Tensor, y: Tensor, metric: str, b: Tensor) -> "Cloud":
        """From points in the working dtype, and the weights of ``y``."""
        defined_x, defined_y = defined_points(x), defined_points(y)
        origin = nearest_to_zero(y, defined_y & (b > 0)[..., None], dim=-2)
        x, y = x.where(defined_x, origin), y.where(defined_y, origin)
        return Cloud(x, y, origin, metric, defined_x, defined_y)

    def product_is_exact(self, a: Tensor, b: Tensor, reg: Tensor, dtype: torch.dtype) -> bool:
        """Whether ``by_product`` moves ``C / reg`` by less than the default tol of ``dtype``."""
        (_, norms_x), (_, norms_y) = self._centred
        largest_x = norms_x[..., 0].where(a > 0, 0).amax(-1)
        largest = largest_x.maximum(norms_y[..., 0].where(b > 0, 0).amax(-1))
        rounding = _ROUNDINGS * torch.finfo(largest.dtype).eps
        if self.metric == "euclidean":
            largest, rounding = largest.sqrt(), math.sqrt(rounding)
        # A sample with bad weights or a bad reg has no say.
        return rounding * float(zero_nonfinite(largest / reg).max()) <= DEFAULT_TOL[dtype]

    @cached_property
    def _centred(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Each side's points about the origin, and their squared norms (..., size, 1)."""
        x, y = self.x - self.origin, self.y - self.origin
        # A product is several times as fast as a sum over a few coordinates.
        ones = x.new_ones(x.shape[-1], 1)
        return (x, unrounded(x.square()) @ ones), (y, unrounded(y.square()) @ ones)

    def tile(self, rows: slice) -> "Cloud":
        return replace(self, x=self.x[:, rows], defined_x=self.defined_x[:, rows], _matrix=None)

    def transposed(self) -> "Cloud":
        swapped = replace(self, x=self.y, y=self.x, _matrix=None)
        return replace(swapped, defined_x=self.defined_y, defined_y=self.defined_x)

    def _differences(self, axis: int) -> Tensor:
        return self.x[..., :, None, axis] - self.y[..., None, :, axis]

    def matrix(self) -> Tensor:
        if self._matrix is None:
            self._matrix = self._distances()
        return self._matrix

    def _squares_by_product(self) -> Tensor:
        (x, norms_x), (y, norms_y) = self._centred
        one = x.new_ones(())
        left = torch.cat([-2 * x, norms_x, one.expand_as(norms_x)], -1)
        right = torch.cat([y, one.expand_as(norms_y), norms_y], -1)
        return left @ unrounded(right.mT)

    def _distances(self) -> Tensor:
        if self.metric == "cityblock":
            first, axes = self._differences(0).abs(), range(1, self.x.shape[-1])
            return sum((self._differences(axis).abs() for axis in axes), first)
        rounding = _ROUNDINGS * torch.finfo(self.x.dtype).eps
        if self.by_product:
            squares = self._squares_by_product()
        else:
            squares, rounding = squared_distances(self.x, self.y, self.is_lean), rounding**2
            if self.is_differentiable:
                # The product gives the derivatives, which it does not cancel. It saves autograd a
                # matrix for each coordinate.
                product = self._squares_by_product()
                squares = squares + (product - product.detach())
        if self.metric == "sqeuclidean":
            return squares
        # Points within rounding of each other coincide. The distance's gradient is 0 there.
        (_, norms_x), _ = self._centred
        apart = squares > rounding * norms_x
        return squares.where(apart, 1).sqrt() * apart

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        x, y = self.x - self.origin, self.y - self.origin
        if self.metric == "cityblock":
            terms = (gradient * self._differences(axis).sign() for axis in range(x.shape[-1]))
            in_x, in_y = zip(*((t.sum(-1), -t.sum(-2)) for t in terms), strict=True)
            return torch.stack(in_x, -1), torch.stack(in_y, -1)
        if self.metric == "euclidean":
            distances = self.matrix()
            gradient = gradient / (2 * distances.where(distances > 0, 1)) * (distances > 0)
        return (
            _gradient_in_points(x, y, gradient.mT) if wanted[0] else None,
            _gradient_in_points(y, x, gradient) if wanted[1] else None,
        )

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        rows, columns = (
            torch.where(defined[..., 0], 0, math.nan)
            for defined in (self.defined_x, self.defined_y)
        )
        if not self.is_lean:
            return Survey(rows, columns, self._widest_cost(live_a, live_b))
        # The bound would take more launches, and often a needless stage of annealing.
        is_live = live_a[..., :, None] & live_b[..., None, :]
        least = self.matrix().where(is_live, math.inf).amin((-2, -1))
        greatest = self.matrix().where(is_live, 0).amax((-2, -1))
        return Survey(rows, columns, greatest.sub_(least).clamp_min_(0))

    def _widest_cost(self, live_a: Tensor, live_b: Tensor) -> Tensor:
        """Two radii about one centre bound every distance. In high dimensions a box is loose."""
        sides = (self.x.detach(), live_a), (self.y.detach(), live_b)
        mean_x, mean_y = (
            divide(live[..., None, :].to(points.dtype) @ points, live.sum(-1)[..., None, None])
            for points, live in sides
        )
        centre = (mean_x + mean_y) / 2
        order = 1 if self.metric == "cityblock" else 2
        radius_x, radius_y = (
            torch.linalg.vector_norm(points - centre, order, -1).where(live, 0).amax(-1)
            for points, live in sides
        )
        diameter = radius_x + radius_y
        return diameter**2 if self.metric == "sqeuclidean" else diameter

    def least_between(self, a: Tensor, b: Tensor) -> Tensor:
        return a.new_zeros(())

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return Absorbed(self.matrix(), reg, for_balanced_iterations)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return StoredKernel(self, f, g, reg)

    def in_float32(self, a: Tensor, b: Tensor, reg: Tensor, settings: Settings) -> Cost:
        if is_too_flat(self.survey(a > 0, b > 0, may_read=True).spread, reg, settings):
            return self
        return Float32Stored(self, a, b, settings, self._rounded(reg, settings))

    def _rounded(self, reg: Tensor, settings: Settings) -> "Cloud | None":
        """The clouds in float32, about their centre, if all their points are near enough to it.

        The other metrics have kinks, which rounding the points could cross.
        """
        if self.metric != "sqeuclidean":
            return None
        centre = self.y.mean(-2, keepdim=True)
        x, y = (self.x - centre).float(), (self.y - centre).float()
        radius_x, radius_y = (torch.linalg.vector_norm(own, dim=-1).amax(-1) for own in (x, y))
        if not fits_float32((radius_x + radius_y) ** 2, reg, settings):
            return None
        return replace(self, x=x, y=y, origin=x.new_zeros(()), by_product=True, _matrix=None)

    def footprint(self) -> int:
        return 2 * self.x.shape[-2] * self.y.shape[-2] + self.x[0].numel() + self.y[0].numel()
