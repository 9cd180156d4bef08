"""``exact`` and ``assign``: transport without regularisation.

This file checks the arguments and forms the differentiable value. ``operator`` finds the plan.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments import AnyCost, Options, ground_cost, make_problem
from ...core import limits
from ...core.arrays import TensorLike, from_array
from ...core.precision import divide, zero_nonfinite
from ...core.problem import Problem
from ...core.status import FAILED, NOT_CONVERGED
from ...costs.description import Bins
from ...costs.point_cloud import paired_distances
from ...ops import private
from ...routing.engines import INSTALLED
from ..first_order import once
from .operator import optimal_matching, optimal_vertex

_UNSOLVED = FAILED | NOT_CONVERGED


class ExactSolution(NamedTuple):
    """What ``exact`` returns."""

    linear: Tensor
    """The least cost (...), which is differentiable once. Nothing else here has a gradient."""
    f: Tensor
    """With ``g``, optimal potentials: ``f + g <= C``, and ``<a, f> = <b, g> = linear / 2``."""
    g: Tensor
    """The potential of ``b``."""
    status: Tensor
    """As in ``solve``. Any pattern of infinite costs that leaves no plan is ``INFEASIBLE``."""
    rows: Tensor
    """With the next two, the plan as a list (..., n + m) of entries. Unused ones have no mass."""
    columns: Tensor
    """The column of each entry."""
    masses: Tensor
    """The mass of each entry."""

    @property
    def converged(self) -> Tensor:
        """Whether each sample's plan is certified."""
        return (self.status & _UNSOLVED) == 0

    @property
    def plan(self) -> Tensor:
        """(..., n, m). It is a vertex, so at most ``n + m - 1`` of its entries are not 0."""
        batch = self.status.shape
        n, m = (math.prod(potential.shape[len(batch) :]) for potential in (self.f, self.g))
        entries = private.unmapped(self.status).numel() * n * m
        limits.check_memory("The plan", entries, "Read rows, columns and masses.", self.f.itemsize)
        blank = torch.where(self.converged, 0.0, math.nan).to(self.masses.dtype)
        blank = blank[..., None].expand(*batch, max(n * m, 1))
        flat = blank.scatter_add(-1, self.rows * m + self.columns, self.masses)
        return flat[..., : n * m].reshape(*batch, n, m)


def exact(
    cost: AnyCost, a: TensorLike | None = None, b: TensorLike | None = None, *, check: str = "warn"
) -> ExactSolution:
    """Minimise ``<P, C>`` over the plans between ``a`` and ``b``, with no regularisation.

    It needs the extra ``cpu``. The gradient of ``linear`` is the plan in the cost, and the centred
    potentials in the weights. Where several plans or potentials are optimal, it is that of one of
    them. An empty bin gets its one-sided derivative, which can be above its ``g`` if both sides
    have empty bins. These hold for ``assign`` too:

    - The duality gap certifies each sample, in float64, to 1.5e-11 of the costs that it pays, or of
      the potentials if those must be far larger. So a paid cost of 1e18 hides differences of 1
      among the others, as in SciPy and POT. Costs below 1e-300 count as 0.
    - A finite cost acts as +inf if it is over a thousand times all the ordinary ones, and a plan
      can avoid it. The parts that it keeps apart may differ by the weights' rounding, which is left
      unmoved: 1e-6 of their mass, or 1e-14 if both sides are float64.
    - Among equally cheap plans, the result may not be SciPy's or POT's. Beyond some thousands of
      pairs it may also change with the batch and the number of threads.

    Args:
        cost: As in ``solve``. The matrix of a ``PointCloud`` or a ``Grid`` is formed, and each
            thread copies its sample's.
        a: As in ``solve``.
        b: As in ``solve``.
        check: As in ``solve``.

    Examples:
        >>> exact(torch.tensor([[0.0, 1.0], [1.0, 0.0]]), torch.tensor([0.75, 0.25])).plan
        tensor([[0.5000, 0.2500],
                [0.0000, 0.2500]])
    """
    cost, a, b = map(from_array, (cost, a, b))
    problem, (bins_a, bins_b) = _checked("exact", cost, a, b, check)
    rows, columns, masses, linear, f, g, one_sided_g, status = optimal_vertex(problem)

    value = linear
    if problem.x is not None:
        value = (masses * _costs_at(problem, rows, columns, masses > 0)).sum(-1)
    if private.is_watched(problem.a) or private.is_watched(problem.b):
        value = value + _term_in_weights(problem, linear, f, one_sided_g)
    is_solved, dtype = (status & _UNSOLVED) == 0, problem.settings.dtype
    value = value.where(is_solved, math.nan).to(dtype)
    value = once(value) if private.is_watched(value) else value

    def for_user(potential: Tensor, bins: tuple[int, ...]) -> Tensor:
        potential = zero_nonfinite(potential).where(is_solved[..., None], math.nan).to(dtype)
        return potential[..., : math.prod(bins)].unflatten(-1, bins)

    has_padded_rows = a is not None and a.dtype == torch.bool  # whose costs must not bound g
    f, g = for_user(f, bins_a), for_user(one_sided_g if has_padded_rows else g, bins_b)
    return ExactSolution(value, f, g, status, rows, columns, masses.to(dtype))


def assign(
    cost: AnyCost, a: TensorLike | None = None, b: TensorLike | None = None, *, check: str = "warn"
) -> Tensor:
    """The cheapest one-to-one matching in which every bin of the smaller side has a partner.

    This is SciPy's ``linear_sum_assignment``, batched. It needs the extra ``cpu``. To maximise,
    negate the cost.

    Args:
        cost: A tensor (..., n, m) or a ``PointCloud``. +inf forbids a pair.
        a: A boolean mask (..., n), false on padding. An empty side is no error.
        b: The same (..., m) for the columns.
        check: How a sample with a NaN cost or with no such matching is reported, as in ``solve``.

    Returns:
        Each row's column (..., n), or -1 for a row that has none. All rows of a bad sample have -1.

    Examples:
        >>> assign(torch.tensor([[3.0, 1.0], [2.0, 2.0], [0.0, 1.0]]))
        tensor([ 1, -1,  0])
    """
    cost, a, b = map(from_array, (cost, a, b))
    for name, mask in (("a", a), ("b", b)):
        if isinstance(mask, Tensor) and mask.dtype != torch.bool:
            raise TypeError(
                f"{name} has dtype {mask.dtype}. Pass a mask, such as {name}.bool(). For weights, "
                "use otbatch.exact. Two sets of points go into one cost: PointCloud(x, y)."
            )
    problem, (bins_a, _) = _checked("assign", cost, a, b, check)
    return optimal_matching(problem)[..., : math.prod(bins_a)]


def _checked(
    call: str, cost: AnyCost, a: Tensor | None, b: Tensor | None, check: str
) -> tuple[Problem, Bins]:
    """``reg`` and ``engine`` are placeholders. With "auto", a broken kernel would be run twice."""
    if not INSTALLED["numba"]:
        raise ImportError(f"{call} needs Numba. Install otbatch with its 'cpu' extra.")
    cost = ground_cost(cost)
    return make_problem(cost, a, b, 1.0, *Options(engine="torch", check=check)), cost.bins()


def _pick(table: Tensor, indices: Tensor) -> Tensor:
    """``table[..., indices, :]`` in each sample. A shared table is not expanded, in either pass."""
    *batch, length, width = table.shape
    offsets = length * torch.arange(math.prod(batch), device=table.device).view(*batch, 1)
    places = offsets + indices
    return table.reshape(-1, width).index_select(0, places.flatten()).view(*places.shape, width)


def _costs_at(problem: Problem, rows: Tensor, columns: Tensor, is_used: Tensor) -> Tensor:
    """The costs of these pairs (..., k), from the matrix or the points. Unused pairs cost 0."""
    x, y, *_, settings = problem
    assert x is not None
    if y is None:
        entries = _pick(x.flatten(-2)[..., None], rows * x.shape[-1] + columns)
        return settings.widen(entries[..., 0].where(is_used, 0))
    x, y = (own.where(is_used[..., None], 0) for own in (_pick(x, rows), _pick(y, columns)))
    return paired_distances(settings.widen(x), settings.widen(y), settings.kind)


def _term_in_weights(problem: Problem, linear: Tensor, f: Tensor, g: Tensor) -> Tensor:
    """It is 0, and has the gradients of ``linear``, in which ``b`` is rescaled to the mass of a."""
    a, b = (zero_nonfinite(problem.settings.widen(t)) for t in (problem.a, problem.b))
    mass_a, mass_b = (t.detach().sum(-1, keepdim=True) for t in (a, b))
    mean_of_g = divide(linear[..., None], 2 * mass_a)
    in_a = zero_nonfinite(f + mean_of_g)
    in_b = zero_nonfinite((g - mean_of_g) * divide(mass_a, mass_b))
    return ((a - a.detach()) * in_a).sum(-1) + ((b - b.detach()) * in_b).sum(-1)
