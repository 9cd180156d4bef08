"""``exact_1d`` and ``sliced``: exact transport by sorting."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...arguments import check_real, is_number
from ...core.arrays import TensorLike, from_array
from ...core.limits import check_memory
from ...core.memory import working_set
from ...core.precision import is_finite, zero_nonfinite
from . import circle
from .measures import Measure, Pair, make_pair
from .quantiles import Quantiles, mean_cost, power, take, to_units, weight_term


def exact_1d(
    x: TensorLike,
    y: TensorLike,
    a: TensorLike | None = None,
    b: TensorLike | None = None,
    *,
    p: float = 1,
    period: float | None = None,
) -> Tensor:
    """The least mean of ``|x - y|^p`` between weighted points on a line or a circle, with no root.

    It is a mean: each side's weights are divided by their own sum, so counts may be passed, and
    masses need not be equal. POT's ``wasserstein_1d`` and ``solve`` multiply by the mass instead.
    The result has the shape (...). It is 0 if a side has no mass. It is NaN, with no gradient and
    no warning, if a weight is negative or not finite, or if a point with mass is not finite.

    It is differentiable in the points and the weights. At a kink, as where cumulative weights tie,
    the gradient in the weights is a subgradient: an optimal dual potential with a mean of 0.

    Args:
        x: Points (..., n), in any order. They may be integers.
        y: Points (..., m).
        a: Weights (..., n). None is uniform. A boolean mask is uniform on its true entries, and
            padding elsewhere. A share below 1e-18 counts as 0.
        b: Weights (..., m), likewise.
        p: A number, 1 or more.
        period: The length of a circle. Points are taken modulo it, and go the shorter way round.

    Examples:
        >>> exact_1d(torch.tensor([0.0, 1.0]), torch.tensor([3.0, 2.0]), p=2)
        tensor(4.)
        >>> exact_1d(torch.tensor([23]), torch.tensor([1]), period=24)
        tensor(2.)
    """
    _check_power(p)
    if period is not None and not (is_number(period) and 0 < period < math.inf):
        raise ValueError(f"period is {period!r}. Pass a positive, finite number, or None.")
    pair = make_pair(_as_cloud("x", x), _as_cloud("y", y), a, b)
    length = None if period is None else float(period)
    return pair.result(_costs(pair.first.points.mT, pair.second.points.mT, pair, float(p), length))


def sliced(
    x: TensorLike,
    y: TensorLike,
    a: TensorLike | None = None,
    b: TensorLike | None = None,
    *,
    p: float = 2,
    directions: int | TensorLike = 50,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The mean of ``exact_1d`` over projections of two clouds, with no root.

    It is the ``p``-th power of POT's ``sliced_wasserstein_distance``.

    Args:
        x: Points (..., n, d).
        y: Points (..., m, d).
        a: As in ``exact_1d``.
        b: As in ``exact_1d``.
        p: As in ``exact_1d``.
        directions: How many to draw, uniformly on the sphere. All samples share them, so ``vmap``
            needs ``randomness="same"`` to agree with a batch; "different" draws for each sample.
            Or unit vectors (k, d), which are used as they are and get gradients.
        generator: For that draw. Under ``torch.compile``, pass None or the vectors.

    Examples:
        >>> sliced(torch.zeros(5, 2), torch.tensor([[1.0, 3.0]]), directions=torch.eye(2))
        tensor(5.)
    """
    _check_power(p)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}. Pass a torch.Generator, or None.")
    pair = make_pair(x, y, a, b)
    vectors = _directions(from_array(directions), pair, generator)

    # The projections of clouds far from the origin would round away their differences.
    centre = (pair.second.weights[..., None] * pair.second.points).sum(-2, keepdim=True).detach()
    x, y = pair.first.points - centre, pair.second.points - centre
    costs = [
        _costs(_project(x, chunk), _project(y, chunk), pair, float(p), None)
        for chunk in _chunks(zero_nonfinite(vectors), pair)
    ]
    return pair.result(torch.cat(costs, -1)).where(is_finite(vectors).all(), math.nan)


def _costs(x: Tensor, y: Tensor, pair: Pair, p: float, period: float | None) -> Tensor:
    """(..., k), between the points (..., k, n) and (..., k, m), with the pair's weights."""
    first, second = pair.first, pair.second
    if period is not None:
        x, y = x.remainder(period), y.remainder(period)
    (x, x_order), (y, y_order) = x.sort(stable=True), y.sort(stable=True)
    if first.is_uniform and second.is_uniform and x.shape[-1] == y.shape[-1] and period is None:
        return power(x - y, p).mean(-1)

    source, target = _quantiles(x, x_order, first), _quantiles(y, y_order, second)
    shift: Tensor | int
    share: Tensor | float
    if period is None:
        shift, share = 0, 0.5
        costs = mean_cost(source, target, p)
    else:
        shift = circle.best_shift(source, target, p, period)
        share = circle.share_of_left(source, target, shift, p, period)
        costs = mean_cost(source, circle.shifted(target, shift, period), p)
    if first.needs_gradient:
        weights = take(first.weights[..., None, :], x_order)
        costs = costs + weight_term(source, target, weights, shift, share, p, period)
    if second.needs_gradient:
        weights = take(second.weights[..., None, :], y_order)
        costs = costs + weight_term(target, source, weights, -shift, 1 - share, p, period)
    return costs


def _quantiles(points: Tensor, order: Tensor, measure: Measure) -> Quantiles:
    """Uniform weights need no reordering, so that all samples share their levels and their plan."""
    masses = to_units(measure.weights)[..., None, :]
    return Quantiles(points, (masses if measure.is_uniform else take(masses, order)).cumsum(-1))


def _directions(directions: Any, pair: Pair, generator: torch.Generator | None) -> Tensor:
    """(k, d), in the working dtype."""
    points = pair.first.points
    _check_directions(directions, points)
    count = len(directions) if isinstance(directions, Tensor) else int(directions)
    held = count * (pair.numbers_per_line + points.shape[-1])
    check_memory("These projections", held, "Split the batch, or use fewer directions.")
    if isinstance(directions, Tensor):
        return directions.to(points.dtype)
    shape = count, points.shape[-1]
    if generator is None:
        return normalize(torch.randn(shape, dtype=points.dtype, device=points.device))
    normals = torch.randn(shape, dtype=points.dtype, device=generator.device, generator=generator)
    return normalize(normals).to(points.device)


def _chunks(vectors: Tensor, pair: Pair) -> tuple[Tensor, ...]:
    """As many directions at a time as fit the working set. A compiled graph takes them all."""
    if torch.compiler.is_compiling():
        return (vectors,)
    return vectors.split(max(1, working_set(vectors) // pair.numbers_per_line))


def _project(points: Tensor, vectors: Tensor) -> Tensor:
    """(..., k, n). Autocast leaves float64 alone, but Apple's GPUs work in float32."""
    with torch.autocast("cpu" if points.is_meta else points.device.type, enabled=False):
        return vectors @ points.mT


def _as_cloud(name: str, points: Any) -> Tensor:
    points = from_array(points)
    if not isinstance(points, Tensor):
        raise TypeError(f"{name} is a {type(points).__name__}. Pass a real tensor or array.")
    check_real(name, points)
    if points.ndim == 0:
        raise ValueError(f"{name} has shape (). Pass (..., points); for one, write {name}[None].")
    return points[..., None]


def _check_power(p: Any) -> None:
    if not (is_number(p) and 1 <= p < math.inf):
        raise ValueError(
            f"p is {p!r}. Pass a finite number, 1 or more. Below 1 sorting is not optimal: pass "
            "the matrix of costs to otbatch.exact."
        )


def _check_directions(directions: Any, points: Tensor) -> None:
    d = points.shape[-1]
    remedy = f"Pass a count of 1 or more, or unit vectors (k, {d}) with k >= 1."
    if not isinstance(directions, Tensor):
        is_count = is_number(directions) and isinstance(directions, (int, numbers.Integral))
        if not is_count or directions < 1:
            raise ValueError(f"directions is {directions!r}. {remedy}")
        return
    check_real("directions", directions)
    if directions.ndim != 2 or directions.shape[0] == 0 or directions.shape[1] != d:
        raise ValueError(f"directions has shape {tuple(directions.shape)}. {remedy}")
    if directions.device != points.device:
        raise ValueError(f"directions is on {directions.device}. Move it to {points.device}.")
