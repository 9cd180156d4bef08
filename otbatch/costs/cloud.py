"""The form of a ``PointCloud`` that stores its distances."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.precision import DEFAULT_TOL, LIMITS, divide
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
    sizes = points.detach().abs().amax(-1, keepdim=True)
    return sizes < LIMITS[sizes.dtype].coordinate


def _gradient_in_points(own: Tensor, others: Tensor, weights: Tensor) -> Tensor:
    """``2 sum_j weights_ji (own_i - others_j)``, in one pass over the weights."""
    sums = (torch.cat([torch.ones_like(others[..., :1]), others], -1).mT @ unrounded(weights)).mT
    return 2 * (sums[..., :1] * own - sums[..., 1:])


def _squared_norms(points: Tensor) -> Tensor:
    """(..., n, 1). A product is several times as fast as a sum over a few coordinates."""
    return unrounded(points.square()) @ points.new_ones(points.shape[-1], 1)


def _squares_by_product(x: Tensor, y: Tensor, norms_x: Tensor) -> Tensor:
    """``|x|^2 + |y|^2 - 2 x.y``, in one product."""
    norms_y = _squared_norms(y)
    left = torch.cat([-2 * x, norms_x, torch.ones_like(norms_x)], -1)
    right = torch.cat([y, torch.ones_like(norms_y), norms_y], -1)
    return left @ unrounded(right.mT)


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
        norms_x = _squared_norms(self.x - self.origin)[..., 0].where(a > 0, 0)
        norms_y = _squared_norms(self.y - self.origin)[..., 0].where(b > 0, 0)
        largest = norms_x.amax(-1).maximum(norms_y.amax(-1))
        rounding = _ROUNDINGS * torch.finfo(largest.dtype).eps * largest
        rounding = rounding.sqrt() if self.metric == "euclidean" else rounding
        return not ((rounding > DEFAULT_TOL[dtype] * reg) & (reg > 0)).any()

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

    def _distances(self) -> Tensor:
        if self.metric == "cityblock":
            first, axes = self._differences(0).abs(), range(1, self.x.shape[-1])
            return sum((self._differences(axis).abs() for axis in axes), first)
        x, y = self.x - self.origin, self.y - self.origin
        norms_x = _squared_norms(x)
        rounding = _ROUNDINGS * torch.finfo(x.dtype).eps
        if self.by_product:
            squares = _squares_by_product(x, y, norms_x)
        else:
            squares, rounding = squared_distances(self.x, self.y), rounding**2
            if self.is_differentiable:
                # The product gives the derivatives, which it does not cancel. It saves autograd a
                # matrix for each coordinate.
                product = _squares_by_product(x, y, norms_x)
                squares = squares + (product - product.detach())
        if self.metric == "sqeuclidean":
            return squares
        # Points within rounding of each other coincide. The distance's gradient is 0 there.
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
        # Two radii about one centre bound every distance. A box is too loose in high dimensions.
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
        rows, columns = (
            torch.where(defined[..., 0], 0, math.nan)
            for defined in (self.defined_x, self.defined_y)
        )
        return Survey(rows, columns, diameter**2 if self.metric == "sqeuclidean" else diameter)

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
