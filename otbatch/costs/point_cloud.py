"""Distances between two clouds of points."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.precision import DEFAULT_TOL, LIMITS, divide, nearest_to_zero, widen
from .base import Cost, CostGradients, Kernel, LogSumExp, Survey, Wanted
from .stored import Absorbed, StoredKernel

Metric = str | Callable[[Tensor, Tensor], Tensor]

METRICS = ("sqeuclidean", "euclidean", "cityblock", "cosine")

_ROUNDINGS = 32  # in a squared distance from a matrix product, relative to the squared norms


def check_metric(metric: Metric) -> None:
    """Raise unless this is a metric."""
    if not callable(metric) and metric not in METRICS:
        raise ValueError(f"metric is {metric!r}. Pass one of {METRICS}, or a callable.")


@dataclass(frozen=True, eq=False)
class PointCloud:
    """The cost between two clouds of points. Large clouds never form it.

    Args:
        x: Points (..., n, d).
        y: Points (..., m, d).
        metric: "sqeuclidean" (with no factor 1/2), "euclidean", "cityblock", "cosine"
            (``1 - cos``), or a callable ``metric(x, y)`` that returns (..., n, m).
    """

    x: Tensor
    y: Tensor
    metric: Metric = "sqeuclidean"

    def __post_init__(self) -> None:
        check_metric(self.metric)
        for name, points in (("x", self.x), ("y", self.y)):
            if not isinstance(points, Tensor) or points.is_complex():
                kind = points.dtype if isinstance(points, Tensor) else type(points).__name__
                raise TypeError(f"{name} is a {kind}. Pass a real tensor (..., points, d).")
            if points.ndim < 2 or points.shape[-1] == 0:
                raise ValueError(
                    f"{name} has shape {tuple(points.shape)}. Pass (..., points, d) with d >= 1; "
                    f"for points on a line, write {name}[..., None]."
                )
        if not callable(self.metric) and self.x.shape[-1] != self.y.shape[-1]:
            raise ValueError(
                f"x has {self.x.shape[-1]} coordinates and y has {self.y.shape[-1]}. Pass points "
                "of one space, with the coordinates last."
            )
        if self.x.device != self.y.device:
            raise ValueError(
                f"x is on {self.x.device} and y on {self.y.device}. Move one with .to(device)."
            )


def defined_points(points: Tensor) -> Tensor:
    """Which points (..., n, 1) are finite, and small enough that their distances are too."""
    sizes = widen(points.detach().abs().amax(-1, keepdim=True))
    return sizes < LIMITS[sizes.dtype].coordinate


def heaviest_point(points: Tensor, weights: Tensor) -> Tensor:
    """A detached point (..., 1, d) that is not padding, if there is one."""
    chosen = weights.detach().nan_to_num(0.0).argmax(-1)[..., None, None]
    return points.detach().take_along_dim(chosen, -2).nan_to_num(0.0, 0.0, 0.0)


def on_sphere(points: Tensor) -> Tensor:
    """Points whose squared distances are ``1 - cos`` of the given ones.

    A zero vector gets an axis of its own, at right angles to every other vector.
    """
    defined = defined_points(points)
    points = widen(points).where(defined, 1)
    points = torch.cat([points, (points == 0).all(-1, keepdim=True)], -1)
    points = points / points.detach().abs().amax(-1, keepdim=True)  # the norm cannot underflow
    return (points * (2 * (points**2).sum(-1, keepdim=True)).rsqrt()).where(defined, math.nan)


def evaluate_metric(
    metric: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    """Call a user's metric so that bad points give NaN costs but no NaN gradients."""
    good_x, good_y = x.isfinite().all(-1, keepdim=True), y.isfinite().all(-1, keepdim=True)
    matrix = metric(x.where(good_x, heaviest_point(x, a)), y.where(good_y, heaviest_point(y, b)))
    expected = (x.shape[-2], y.shape[-2])
    if not isinstance(matrix, Tensor) or matrix.shape[-2:] != expected:
        arrived = tuple(matrix.shape) if isinstance(matrix, Tensor) else type(matrix).__name__
        raise ValueError(
            f"metric returned {arrived}. Return a tensor (..., {expected[0]}, {expected[1]}) with "
            "the cost of every pair."
        )
    return matrix.where(good_x & good_y.mT, math.nan)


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
    _matrix: Tensor | None = None

    @staticmethod
    def of(x: Tensor, y: Tensor, metric: str, b: Tensor) -> "Cloud":
        defined_x, defined_y = defined_points(x), defined_points(y)
        origin = widen(nearest_to_zero(y, defined_y & (b > 0)[..., None], dim=-2))
        x, y = widen(x).where(defined_x, origin), widen(y).where(defined_y, origin)
        return Cloud(x, y, origin, metric, defined_x, defined_y)

    def product_is_exact(self, a: Tensor, b: Tensor, reg: Tensor, dtype: torch.dtype) -> bool:
        """Whether ``by_product`` moves ``C / reg`` by less than the default tol of ``dtype``."""
        norms_x = (self.x - self.origin).square().sum(-1).where(a > 0, 0)
        norms_y = (self.y - self.origin).square().sum(-1).where(b > 0, 0)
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
        norms_x, norms_y = (x**2).sum(-1, keepdim=True), (y**2).sum(-1, keepdim=True)
        left = torch.cat([-2 * x, norms_x, torch.ones_like(norms_x)], -1)
        squares = left @ torch.cat([y, torch.ones_like(norms_y), norms_y], -1).mT
        rounding = _ROUNDINGS * torch.finfo(x.dtype).eps
        if not self.by_product:
            # The value comes from differences. The product still gives the derivatives, which it
            # does not cancel, and saves autograd a matrix for each coordinate.
            points = self.x.detach(), self.y.detach()
            exact = torch.cdist(*points, compute_mode="donot_use_mm_for_euclid_dist") ** 2
            squares, rounding = exact + (squares - squares.detach()), rounding**2
        if self.metric == "sqeuclidean":
            return squares
        # Points within rounding of each other coincide. The distance's slope is taken as 0 there.
        apart = squares > rounding * norms_x
        return squares.where(apart, 1).sqrt() * apart

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        return super().mean_costs(g, b, reg).clamp_min_(0)  # a product can round below zero

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        x, y = self.x - self.origin, self.y - self.origin
        if self.metric == "cityblock":
            slopes = (gradient * self._differences(axis).sign() for axis in range(x.shape[-1]))
            in_x, in_y = zip(*((s.sum(-1), -s.sum(-2)) for s in slopes), strict=True)
            return torch.stack(in_x, -1), torch.stack(in_y, -1)
        if self.metric == "euclidean":
            distances = self.matrix()
            gradient = gradient / (2 * distances.where(distances > 0, 1)) * (distances > 0)
        return (
            2 * (gradient.sum(-1)[..., None] * x - gradient @ y) if wanted[0] else None,
            2 * (gradient.sum(-2)[..., None] * y - gradient.mT @ x) if wanted[1] else None,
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

    def logsumexp(self, reg: Tensor, for_balanced_sweeps: bool = False) -> LogSumExp:
        return Absorbed(self.matrix(), reg, for_balanced_sweeps)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return StoredKernel(self, f, g, reg)

    def footprint(self) -> int:
        return 2 * self.x.shape[-2] * self.y.shape[-2] + self.x[0].numel() + self.y[0].numel()
