"""The kernel and the Jacobian of the Sinkhorn iteration at an iterate, for Newton's method."""

import math

from torch import Tensor

from ..core.precision import LIMITS, is_finite
from ..costs.base import Kernel
from .adjoint import System
from .batch import Chunk
from .iteration import Evaluation, Iteration
from .plan import usable_inputs
from .schedule import NEGLIGIBLE_MASS
from .spare import is_spare


def moving_weights(chunk: Chunk, f: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The weights as the solver used them: zero on the bins that move no mass."""
    a, b, _ = usable_inputs(chunk.a, chunk.b, chunk.reg, g[:, 0].isnan(), chunk.settings)
    return a * is_finite(f), b * is_finite(g)


def has_mass(iteration: Iteration, evaluation: Evaluation) -> Tensor:
    """The columns that should get, or do get, more than a negligible share of the mass."""
    optimal = iteration.plan(evaluation).columns
    masses = optimal * evaluation.excess.clamp(0, LIMITS[optimal.dtype].depth).exp()
    return masses > NEGLIGIBLE_MASS * optimal.sum(-1, keepdim=True)


def newton_gradient(evaluation: Evaluation) -> Tensor:
    """The right-hand side of Newton's step: each column's optimal sum over its sum, less 1.

    Unlike ``-excess``, it has no part along the singular direction. It is capped, so a column far
    below its optimal sum is left to plain steps.
    """
    return (-evaluation.excess).clamp_max(1).expm1()


def kernel_at(iteration: Iteration, evaluation: Evaluation) -> Kernel:
    """``exp((f + g - C) / eps)`` at these potentials."""
    f = (-iteration.eps * evaluation.minus_f).where(iteration.log_a > -math.inf, math.inf)
    g = (iteration.eps * evaluation.g).masked_fill(iteration.empty_b, math.inf)
    return iteration.cost.kernel(f, g, iteration.eps[:, 0])


def system_at(iteration: Iteration, evaluation: Evaluation, ridge: Tensor | None = None) -> System:
    """The identity less the Jacobian of the plain step, with a ridge (B, 1) or (B, m)."""
    a, b = iteration.log_a.exp(), iteration.log_b.exp()
    spare = None
    if iteration.settings.partial:
        spare_rows = is_spare(-evaluation.minus_f, a, 1.0)
        spare_columns = is_spare(evaluation.g - evaluation.correction, b, 1.0)
        spare = spare_rows[:, None], spare_columns[:, None]
    return System(
        kernel=kernel_at(iteration, evaluation),
        a=a[:, None],
        b=b[:, None],
        reg=iteration.eps[:, None],
        settings=iteration.settings,
        ridge=None if ridge is None else ridge[:, None],
        spare=spare,
    )
