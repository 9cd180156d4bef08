"""``SamplesLoss``: GeomLoss's conventions on top of ``solve`` and the kernel losses."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import (
    Options,
    broadcast_batches,
    check_options,
    check_reg,
    is_number,
    make_problem,
)
from ..core.arrays import from_array
from ..core.precision import zero_nonfinite
from ..core.problem import Problem
from ..core.progress_log import printing_if
from ..core.status import INVALID
from ..costs import PointCloud
from ..costs.point_cloud import Metric
from ..costs.potential import KERNELS
from ..debiased import SMALLEST_MASS, solve_divergence
from ..last_status import KeepsStatus, SolvedLoss, merged
from ..methods.discrepancy import discrepancy
from ..solver import solve, solve_problem
from .constants import as_number
from .solved import usable


class _Translation(NamedTuple):
    metric: Metric
    factor: float
    """The metric is this many times GeomLoss's cost. Losses and potentials are in proportion."""
    reg: float | Tensor
    options: Options


class SamplesLoss(KeepsStatus):
    """GeomLoss's ``SamplesLoss``: the Sinkhorn loss, solved to convergence, or a kernel loss.

    Call it on ``(x, y)`` or ``(a, x, b, y)``, with points (n, d) or (B, n, d). The arguments are
    attributes, and may be changed between calls. ``diameter``, ``scaling``, ``truncate``,
    ``cluster_scale`` and ``backend`` change nothing. As in GeomLoss, a boolean weight is a mass of
    0 or 1, and not a mask with a total of 1. Equal points are at the distance 0, where GeomLoss's
    tensorized backend puts them at 1e-4, or for "laplacian" at ``1e-4 blur``.

    A kernel loss is ``<a - b, k (a - b)> / 2``, half of a squared maximum mean discrepancy. It
    reads only ``blur``, ``potentials`` and ``check``:

    - Weights may be negative, and masses unequal. A point of weight 0 may hold NaN, and then has
      the potential 0. Any other non-finite point or weight, or a ``blur`` that is not positive, is
      ``INVALID``.
    - Its time is quadratic in the points. Equal points exert no force on each other.
    - It has first derivatives in reverse mode, in points, weights and ``blur``, also through
      ``potentials``. In a module from ``torch.export``, ``potentials`` have none.
    - Its sums are in float64 where the device has it, so float32 clouds that nearly coincide, or
      lie far from the origin, keep an accurate loss and gradient.

    Args:
        loss: "sinkhorn", or the kernel ``k``. At a distance ``r``, "energy" is ``-r``, "gaussian"
            ``exp(-r^2 / (2 blur^2))`` and "laplacian" ``exp(-r / blur)``.
        p: The cost is the distance for 1, and half of its square for 2.
        blur: The width of the kernel. For "sinkhorn", ``reg`` is ``blur ** p``. For a kernel loss,
            a tensor is one number, or one per sample as (B, 1, 1). For one per coordinate, divide
            the points by it and pass 1.
        reach: If given, the problem is unbalanced, with ``rho = reach ** p``. Otherwise unequal
            masses are rescaled to that of the first side, with a warning.
        cost: A callable from points (B, n, d) and (B, m, d) to symmetric costs (B, n, m). A KeOps
            formula alone raises.
        kernel: A kernel loss refuses it, and "sinkhorn" ignores it.
        debias: Give the Sinkhorn divergence.
        potentials: Return the two potentials in place of the loss. Balanced ones can differ from
            GeomLoss's by a constant and its negative. A kernel loss gives ``k (a - b)`` at ``x``,
            and ``k (b - a)`` at ``y``.
        verbose: Print the progress of a long solve.
        n_iter: As in ``solve``.
        tol: As in ``solve``.
        engine: As in ``solve``.
        check: As in ``solve``.

    Examples:
        >>> x = torch.tensor([[0.0], [1.0]])
        >>> SamplesLoss(blur=0.5)(x, x + 1)
        tensor(0.5000)
        >>> SamplesLoss("energy")(x, x + 2)
        tensor(1.5000)
    """

    def __init__(
        self,
        loss: str = "sinkhorn",
        p: float = 2,
        blur: float | Tensor = 0.05,
        reach: float | None = None,
        diameter: float | None = None,
        scaling: float = 0.5,
        truncate: float | None = 5,
        cost: Any = None,
        kernel: Any = None,
        cluster_scale: float | None = None,
        debias: bool = True,
        potentials: bool = False,
        verbose: bool = False,
        backend: str = "auto",
        *,
        n_iter: int = 1000,
        tol: float | None = None,
        engine: str = "auto",
        check: str = "warn",
    ) -> None:
        super().__init__()
        self.loss, self.p, self.blur, self.reach, self.cost = loss, p, blur, reach, cost
        self.debias, self.potentials = debias, potentials
        self.diameter, self.scaling, self.truncate = diameter, scaling, truncate
        self.kernel, self.cluster_scale = kernel, cluster_scale
        self.verbose, self.backend = verbose, backend
        self.n_iter, self.tol, self.engine, self.check = n_iter, tol, engine, check
        check_options(n_iter, tol, None, engine, check)
        if loss == "sinkhorn":
            self._translate()
        else:
            self._kernel_blur()

    def forward(self, *arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
        """The loss () or (B,), or the potentials (B, n) and (B, m), with ``B = 1`` for no batch."""
        self._keep_status(None)  # in case the solve raises
        a, x, b, y = map(from_array, _sides(arguments))
        if self.loss != "sinkhorn":
            return self._kernel_loss(a, x, b, y)
        metric, factor, reg, options = self._translate()
        cloud = PointCloud(x, y, metric)  # which checks the points
        a, b = _weights(a, x), _weights(b, y)
        is_batch = _is_batch(a, x, b, y)
        if callable(metric) and is_batch:  # it is promised one batch size
            batch = broadcast_batches({"x": x.shape[:-2], "y": y.shape[:-2]})
            cloud = PointCloud(x.expand(*batch, -1, -1), y.expand(*batch, -1, -1), metric)
        elif (callable(metric) or self.potentials) and not is_batch:  # both have a batch of one
            cloud = PointCloud(x[None], y[None], metric)
        with printing_if(self.verbose):
            if self.potentials:
                f, g, status = _potentials(cloud, a, b, self.debias, reg, options)
                self._keep_status(status)
                return f / factor, g / factor
            loss = (solve_divergence if self.debias else _biased_loss)(cloud, a, b, reg, options)
        return self._returned(loss.value / factor, loss.status(), is_batch)

    def _returned(self, value: Tensor, status: Tensor, is_batch: bool) -> Tensor:
        if value.ndim and not is_batch:
            value, status = value.squeeze(0), status.squeeze(0)
        self._keep_status(status)
        return value

    def _kernel_loss(self, a: Any, x: Any, b: Any, y: Any) -> Tensor | tuple[Tensor, Tensor]:
        cloud = PointCloud(x, y)
        a, b = _weights(a, x), _weights(b, y)
        blur = _per_sample(self._kernel_blur(), x.shape[-1])
        problem = make_problem(cloud, a, b, blur, *Options(check=self.check))
        if not self.potentials:
            (value,) = discrepancy(problem, self.loss, False)
            return self._returned(value, value.isnan().int() * INVALID, _is_batch(a, x, b, y))
        f, g = torch.atleast_2d(*discrepancy(problem, self.loss, True))
        self._keep_status(f[..., 0].isnan().int() * INVALID)
        return f[..., : x.shape[-2]], g[..., : y.shape[-2]]  # an empty side was padded

    def _kernel_blur(self) -> float | Tensor:
        """The blur, once the arguments of a kernel loss are checked."""
        if self.loss not in KERNELS:
            listed = ", ".join(map(repr, ("sinkhorn", *KERNELS)))
            raise NotImplementedError(f"loss is {self.loss!r}. Pass one of {listed}.")
        if self.kernel is not None:
            raise NotImplementedError(
                f"kernel is {self.kernel!r}, but otbatch has only the named kernels. Pass None, or "
                "keep GeomLoss for it."
            )
        blur = 1.0 if self.loss == "energy" else self.blur
        check_reg(blur, "blur")
        return blur

    def _translate(self) -> _Translation:
        metric, factor = _metric(self.cost, self.p)
        reg = factor * _checked_blur(self.blur) ** self.p
        reach = as_number("reach", self.reach)
        rho = None if reach is None else factor * _positive("reach", reach) ** self.p
        options = Options(self.n_iter, self.tol, rho, self.engine, self.check)
        return _Translation(metric, factor, reg, options)

    def extra_repr(self) -> str:
        names = "loss", "p", "blur", "reach", "debias", "potentials"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _positive(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a positive number.")
    if not 0 < float(value) <= math.inf:
        raise ValueError(f"{name} is {value!r}. Pass a positive number.")
    return float(value)


def _checked_blur(blur: Any) -> float | Tensor:
    """A bad entry of a tensor becomes 0, which is ``INVALID`` at any power."""
    check_reg(blur, "blur")
    if not isinstance(blur, Tensor):
        return float(blur)
    return blur.where(blur > 0, 0).to(torch.promote_types(blur.dtype, torch.float32))


def _per_sample(blur: float | Tensor, dimension: int) -> float | Tensor:
    """GeomLoss divides the points by a kernel's blur, so (d,) would be one for each coordinate."""
    if not isinstance(blur, Tensor):
        return blur
    if blur.shape[-2:] == (1, 1):
        return blur[..., 0, 0]
    if blur.ndim > 1 or (blur.shape == (dimension,) and dimension > 1):
        raise ValueError(
            f"blur has shape {tuple(blur.shape)}. Pass (B, 1, 1) for one per sample. For one per "
            "coordinate, divide the points by it and pass blur=1."
        )
    return blur


def _metric(cost: Any, p: Any) -> tuple[Metric, float]:
    """The metric and the factor of a ``_Translation``."""
    _positive("p", p)
    if isinstance(cost, (tuple, list)) and len(cost) == 2:  # a KeOps formula, and the same in torch
        cost = cost[1]
    if callable(cost):
        return cost, 1.0
    if cost is not None:
        raise TypeError(
            f"cost is {cost!r}. Pass a function of two tensors; KeOps formulas are not read."
        )
    if p not in (1, 2):
        raise ValueError(f"p is {p!r}. Pass 1 or 2, or a function as cost.")
    return ("euclidean", 1.0) if p == 1 else ("sqeuclidean", 2.0)


def _sides(arguments: tuple[Any, ...]) -> tuple[Any, Any, Any, Any]:
    """``(a, x, b, y)`` from any of the call forms."""
    if len(arguments) == 2:
        x, y = arguments
        return None, x, None, y
    if len(arguments) == 4:
        return arguments
    if len(arguments) != 6:
        raise ValueError(f"There are {len(arguments)} arguments. Pass (x, y) or (a, x, b, y).")
    labels_x, a, x, labels_y, b, y = arguments
    if labels_x is not None or labels_y is not None:
        raise NotImplementedError(
            "otbatch takes no cluster labels, and finds its own clusters. Pass (a, x, b, y)."
        )
    return a, x, b, y


def _is_batch(a: Any, x: Tensor, b: Any, y: Tensor) -> bool:
    unbatched = (a, 1), (b, 1), (x, 2), (y, 2)
    return any(isinstance(t, Tensor) and t.ndim > own for t, own in unbatched)


def _weights(weights: Any, points: Tensor) -> Any:
    """GeomLoss also takes a column, and reads integers and booleans as masses."""
    if not isinstance(weights, Tensor) or weights.is_complex():
        return weights
    if weights.shape == (*points.shape[:-1], 1):
        weights = weights[..., 0]
    if weights.is_floating_point():
        return weights
    return weights.to(torch.promote_types(points.dtype, torch.float32))


def _biased_loss(
    cloud: PointCloud, a: Tensor | None, b: Tensor | None, reg: float | Tensor, options: Options
) -> SolvedLoss:
    """``regularized - reg (sum a sum b - (sum a + sum b) / 2)``."""
    problem, unit = _at_moderate_mass(make_problem(cloud, a, b, reg, *options))
    settings = problem.settings
    solution = solve_problem(problem, cloud.bins(), None, unit=unit)
    a, b, reg = usable(problem, solution)
    mass_a, mass_b = a.sum(-1), b.sum(-1)
    of_masses = reg * (mass_a * mass_b - (mass_a + mass_b) / 2)
    of_unit = reg * mass_a * unit.log()  # the unit enters log(P / (a x b)) once
    value = solution._loss("regularized", settings.working_dtype) - of_masses - of_unit
    return SolvedLoss((unit * value).to(settings.dtype), (solution.status,))


def _at_moderate_mass(problem: Problem) -> tuple[Problem, Tensor]:
    """A balanced problem in a unit of mass in which ``sum(a) < 2``, and that unit.

    ``regularized`` has a term in the square of that mass. GeomLoss's loss lacks that term, whose
    rounding would swamp the gradient. The unit is a power of two, so the weights stay exact. It is
    smaller where ``b`` would otherwise fall below ``SMALLEST_MASS``.
    """
    x, y, a, b, reg, settings = problem = problem.widened()
    if not settings.balanced():
        return problem, torch.ones_like(reg)
    mass = zero_nonfinite(a.detach().sum(-1).minimum(b.detach().sum(-1) / SMALLEST_MASS))
    unit = mass.clamp_min(1).log2().floor().exp2()
    return Problem(x, y, a / unit[..., None], b / unit[..., None], reg, settings), unit


def _potentials(
    cloud: PointCloud,
    a: Tensor | None,
    b: Tensor | None,
    debias: bool,
    reg: float | Tensor,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    """``f``, ``g`` and the status."""
    keywords: dict[str, Any] = dict(zip(Options._fields, options, strict=True))
    solution = solve(cloud, a, b, reg=reg, **keywords)
    if not debias:
        return solution.f, solution.g, solution.status
    statuses = [solution.status]

    def against_itself(points: Tensor, weights: Tensor) -> Tensor:
        """The mean is the symmetric potential, whatever constants the two have traded."""
        weights = weights[..., : points.shape[-2]].to(solution.f.dtype)
        own = solve(PointCloud(points, points, cloud.metric), weights, weights, reg=reg, **keywords)
        statuses.append(own.status)
        return (own.f + own.g) / 2

    a, b, _ = usable(solution._problem, solution)
    f, g = solution.f - against_itself(cloud.x, a), solution.g - against_itself(cloud.y, b)
    return f, g, merged(statuses)
