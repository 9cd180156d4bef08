"""A checked problem and its result: what passes between the layers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .precision import DEFAULT_TOL, LIMITS, divide, widen
from .status import CAUSES, Status, report


class Settings(NamedTuple):
    """All that is not a tensor. Each field is an argument of the custom operators."""

    kind: str
    """A point cloud's metric, "dense" or "grid"."""
    grid_shape: tuple[int, ...]
    grid_spacing: tuple[float, ...]
    dtype: torch.dtype
    """Of the results."""
    n_iter: int
    tol: float
    rho_a: float
    rho_b: float
    engine: str
    check: str
    mass_rtol: float
    known_reg: float
    """``reg`` if it was given as a number, and so is known without a read; otherwise 0."""
    role: str
    """The term of a divergence that this is, "cross" or "self"; otherwise "alone"."""
    reported_error: float = math.inf
    """With ``tol=0``, ``NOT_CONVERGED`` is reported only above this error. A pickle from before
    this field existed takes the default."""

    def in_role(self, role: str) -> "Settings":
        """As ``_replace``, which older compilers cannot trace."""
        *others, _, reported_error = self
        return Settings(*others, role, reported_error)  # type: ignore[call-arg, arg-type]

    def balanced(self) -> bool:
        return self.rho_a == math.inf and self.rho_b == math.inf

    def symmetric(self) -> bool:
        """Whether both sides are the same, so that ``f = g`` is a solution."""
        return self.role == "self" and self.rho_a == self.rho_b

    def trial_tol(self) -> float:
        """The error at which a start has proved itself, even if no sample is to stop there."""
        return self.tol or DEFAULT_TOL[self.dtype]

    def may_read(self) -> bool:
        """Whether values may be read on the host, which CUDA graphs forbid."""
        return self.tol > 0 or self.check != "ignore"


class Problem(NamedTuple):
    """Tensors with the same number of leading dimensions, each of size 1 or the batch's."""

    x: Tensor | None
    """A dense cost (..., n, m), points (..., n, d), or None on a grid."""
    y: Tensor | None
    """Points (..., m, d), or None."""
    a: Tensor
    b: Tensor
    reg: Tensor
    settings: Settings

    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor, Tensor]:
        return self.x, self.y, self.a, self.b, self.reg


class Result(NamedTuple):
    """What an engine returns, per sample. Floats have the wide dtype.

    A potential that is not finite takes no part in the plan. It is NaN throughout a sample that
    failed, and +inf on a bin that moves nothing. Engines may leave +inf on every empty bin,
    and for a ``linear`` that would take them another pass: it is computed when it is read.
    """

    f: Tensor
    g: Tensor
    linear: Tensor
    regularized: Tensor
    error: Tensor
    n_iter: Tensor
    status: Tensor


def usable_inputs(
    a: Tensor, b: Tensor, reg: Tensor, failed: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Wide ``a``, ``b`` and ``reg`` as the plan uses them, with ``b`` rescaled if balanced.

    Failed samples get harmless values and pass no gradient.
    """
    a, b = (widen(weights).masked_fill(failed[..., None], 0) for weights in (a, b))
    if settings.balanced():
        b = b * divide(a.sum(-1, keepdim=True), b.sum(-1, keepdim=True))
    return a, b, widen(reg).masked_fill(failed, 1)


def extent(potential: Tensor, weights: Tensor) -> Tensor:
    """The range of a potential's finite entries on the bins with mass; -inf if there are none."""
    used = (potential.abs() < math.inf) & (weights > 0)
    return potential.where(used, -math.inf).amax(-1) - potential.where(used, math.inf).amin(-1)


def plan_reg(reg: Tensor, g: Tensor, b: Tensor, settings: Settings) -> Tensor:
    """The regularisation of the plan of ``g``: ``reg``, unless ``g`` rounds too coarsely for that.

    A plan that must use an enormous cost is thus blurred rather than lost, and pays that cost. Its
    sample is ``NOT_CONVERGED``. Columns under a soft constraint give up such mass instead, and the
    reference never reaches it.
    """
    if settings.rho_b < math.inf or settings.engine == "reference":
        return reg
    return reg.maximum(extent(g.detach(), b) / (2 * LIMITS[g.dtype].resolvable))


def report_result(problem: Problem, result: Result) -> None:
    """Warn or raise about the statuses, as ``check`` says."""
    settings = problem.settings
    if settings.check == "ignore" or not result.status.any():
        return
    masses = {"mass of a": widen(problem.a).sum(-1), "mass of b": widen(problem.b).sum(-1)}
    for cause in CAUSES:
        affected, figures = (result.status & cause.value) != 0, masses
        if cause is Status.EMPTY:
            affected = affected & (sum(masses.values()) > 0)
        elif cause is Status.NOT_CONVERGED:
            figures = {"error": result.error}
            if settings.tol == 0:
                affected = affected & (result.error > settings.reported_error)
        elif cause is Status.INVALID:
            figures = {**masses, "reg": problem.reg}
        report(settings.check, cause, affected, figures)
