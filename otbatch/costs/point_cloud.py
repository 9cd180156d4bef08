"""Distances between two clouds of points."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.arrays import from_array
from ..core.limits import LARGEST_METRIC, check_size, count_samples
from ..core.memory import working_set
from ..core.problem import Problem
from ..core.ranks import Ranks, ranks_of
from .base import Cost, CostGradients
from .cloud import Cloud
from .coarse import Coarser, coarser_cloud, fine_clouds, may_be_fine
from .description import CostTensors, Description, Given, GroundCost, Request
from .sparse import MOST_AXES, Sparse
from .sphere import off_sphere, on_sphere
from .streamed import Streamed

Metric = str | Callable[[Tensor, Tensor], Tensor]

METRICS = ("sqeuclidean", "euclidean", "cityblock", "cosine")

# Up to this many, differences cost a GPU less than the launches that check and form a product.
_FEW_COORDINATES = 8


def check_metric(metric: Metric) -> None:
    """Raise unless this is a metric."""
    if not callable(metric) and metric not in METRICS:
        raise ValueError(f"metric is {metric!r}. Pass one of {METRICS}, or a callable.")


@dataclass(frozen=True, eq=False)
class PointCloud(GroundCost):
    """The cost between two clouds of points.

    With a named metric, the losses of large clouds and their gradients never form it. They take
    memory linear in ``n + m``, and on a CPU a store of entries of at most 1.5 GiB, or 9 kB for each
    point of the smaller cloud if that is more. Those 9 kB double in float64, and in the backward
    pass of all but ``regularized`` in the points. Euclidean and cityblock distances have the
    gradient 0 where coordinates coincide.

    Args:
        x: Points (..., n, d).
        y: Points (..., m, d).
        metric: "sqeuclidean" (with no factor 1/2), "euclidean", "cityblock", "cosine" (``1 - cos``,
            with a zero vector at right angles to every other), or a callable ``metric(x, y)`` that
            returns (..., n, m) and is run as a dense cost.

    Examples:
        >>> from otbatch import solve
        >>> x, y = torch.rand(4, 1, 30, 2), torch.rand(5, 40, 2)
        >>> solve(PointCloud(x, y), reg=0.05).linear.shape  # every x against every y
        torch.Size([4, 5])
    """

    x: Tensor
    y: Tensor
    metric: Metric = "sqeuclidean"

    kinds = METRICS

    def __post_init__(self) -> None:
        check_metric(self.metric)
        for name, points in (("x", from_array(self.x)), ("y", from_array(self.y))):
            object.__setattr__(self, name, points)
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

    def tensors(self) -> dict[str, Tensor]:
        return {"x": self.x, "y": self.y}

    def describe(self, given: Given) -> Description:
        x, y = (_as_floats(points, given.dtype) for points in given.tensors)
        if not isinstance(self.metric, str):
            return Description("dense", _evaluate_metric(self.metric, x, y, given.a, given.b))
        return Description(self.metric, x, y)

    def against_itself(
        self, problem: Problem, side: int, weights: Tensor, ranks: Ranks
    ) -> CostTensors:
        if isinstance(self.metric, str):
            return GroundCost.against_itself(self, problem, side, weights, ranks)
        # The problem holds only the metric's matrix, so the points are aligned and padded again.
        points = _as_floats((self.x, self.y)[side], problem.settings.dtype)
        points = points[(None,) * (weights.ndim + 1 - points.ndim)]
        points = ranks.gather(points, -2) if side == 0 else points
        points = torch.nn.functional.pad(points, (0, 0, 0, weights.shape[-1] - points.shape[-2]))
        own_points, own_weights = ranks.own(points, -2), ranks.own(weights)
        return _evaluate_metric(self.metric, own_points, points, own_weights, weights), None

    @classmethod
    def general_form(cls, problem: Problem) -> Cloud:
        x, y, _, b, _, settings = problem
        assert x is not None and y is not None
        x, y = settings.widen(x), settings.widen(y)
        if settings.kind == "cosine":
            return Cloud.of(on_sphere(x), on_sphere(y), "sqeuclidean", b)
        return Cloud.of(x, y, settings.kind, b)

    @classmethod
    def to_tensors(cls, problem: Problem, gradients: CostGradients) -> CostGradients:
        if problem.settings.kind != "cosine":
            return gradients
        in_x, in_y = (
            None
            if own is None or points is None
            else off_sphere(problem.settings.widen(points), own)
            for points, own in zip((problem.x, problem.y), gradients, strict=True)
        )
        return in_x, in_y

    @classmethod
    def chunk_form(cls, request: Request) -> Cost:
        _, _, a, b, reg, settings = problem = request.problem
        cloud = cls.general_form(problem)
        cloud.is_differentiable = False  # chunks are formed only inside the operators
        cloud.is_lean = request.is_lean
        has_cheap_differences = request.is_lean and cloud.x.shape[-1] <= _FEW_COORDINATES
        if settings.may_read() and not has_cheap_differences:
            cloud.by_product = cloud.product_is_exact(a, b, reg, settings.dtype)
        pairs = ranks_of(settings).most_rows(a.shape[1]) * b.shape[1]
        if request.stored or pairs <= working_set(a):
            return cloud
        if request.passes is None:
            return Streamed(cloud)
        return Sparse(cloud, problem, request.passes, cls.fine_samples(problem) is not None)

    @classmethod
    def fine_samples(cls, problem: Problem) -> Tensor | None:
        assert problem.x is not None
        has_cells = problem.settings.kind == "sqeuclidean" and problem.x.shape[-1] <= MOST_AXES
        if not (has_cells and may_be_fine(problem)):
            return None
        is_fine = fine_clouds(cls.general_form(problem), problem)
        return is_fine if is_fine.any() else None

    @classmethod
    def coarser(cls, problem: Problem) -> Coarser:
        return coarser_cloud(cls.general_form(problem), problem)


def paired_distances(x: Tensor, y: Tensor, metric: str) -> Tensor:
    """The cost from each point of ``x`` (..., k, d) to the same one of ``y``."""
    differences = on_sphere(x) - on_sphere(y) if metric == "cosine" else x - y
    if metric in ("sqeuclidean", "cosine"):
        return differences.square().sum(-1)
    return torch.linalg.vector_norm(differences, 1 if metric == "cityblock" else 2, -1)


def _as_floats(points: Tensor, dtype: torch.dtype) -> Tensor:
    return points if points.is_floating_point() else points.to(dtype)


def _heaviest_point(points: Tensor, weights: Tensor) -> Tensor:
    """A detached point (..., 1, d) that is not padding, if there is one."""
    chosen = weights.detach().nan_to_num(0.0).argmax(-1)[..., None, None]
    return points.detach().take_along_dim(chosen, -2).nan_to_num(0.0, 0.0, 0.0)


def _evaluate_metric(
    metric: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    """Call a user's metric so that bad points give NaN costs but no NaN gradients."""
    entries = count_samples([x.shape[:-2], y.shape[:-2]]) * x.shape[-2] * y.shape[-2]
    remedy = "Pass a named metric, which never forms it, or fewer points."
    check_size("The matrix of a callable metric has", entries, "entries", LARGEST_METRIC, remedy)
    good_x, good_y = x.isfinite().all(-1, keepdim=True), y.isfinite().all(-1, keepdim=True)
    matrix = metric(x.where(good_x, _heaviest_point(x, a)), y.where(good_y, _heaviest_point(y, b)))
    expected = (x.shape[-2], y.shape[-2])
    if not isinstance(matrix, Tensor) or matrix.shape[-2:] != expected:
        arrived = tuple(matrix.shape) if isinstance(matrix, Tensor) else type(matrix).__name__
        raise ValueError(
            f"metric returned {arrived}. Return a tensor (..., {expected[0]}, {expected[1]}) with "
            "the cost of every pair."
        )
    return matrix.where(good_x & good_y.mT, math.nan)
