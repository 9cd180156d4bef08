"""Partial transport at any mass, from that of a unit mass, which is all that the engines solve.

Dividing both sides' weights by the mass divides the plan by it. Autograd follows that division, and
so gives the derivatives in the mass.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from .algorithm.plan import Usable
from .algorithm.spare import is_spare, shared_level
from .arguments import broadcast_batches, check_real, is_number, on_device, with_batch_ndim
from .core.precision import divide, positive, zero_nonfinite
from .core.problem import Problem
from .ops.registry import batch_shape


class Masses(NamedTuple):
    """What the engines' problem has lost of the user's, for each sample."""

    moved: Tensor
    product: Tensor
    """``sum(a) sum(b)``."""


def check_partial(mass: Any, unbalanced: Any, is_divided: bool) -> None:
    if isinstance(mass, Tensor):
        check_real("partial", mass)
    elif not is_number(mass):
        raise TypeError(f"partial is {mass!r}. Pass the mass to move, as a number or a tensor.")
    elif not 0 <= float(mass) < math.inf:
        raise ValueError(f"partial is {mass!r}. Pass the mass to move, finite and not negative.")
    if unbalanced is not None:
        raise ValueError("partial and unbalanced are both given. Pass only one of them.")
    if is_divided:
        raise NotImplementedError(
            "group does not cover partial. Gather the rows, or use unbalanced."
        )


def at_unit_mass(problem: Problem, mass: float | Tensor) -> tuple[Problem, Masses, Tensor]:
    """The problem for the engines, its ``Masses``, and the unit of its weights.

    A sample that moves nothing has empty sides. The unit is NaN where ``mass`` is invalid.
    """
    settings = problem.settings
    mass = on_device(mass, problem.a.device, settings.working_dtype)
    ndim = len(broadcast_batches({"the problem": batch_shape(problem), "partial": mass.shape}))
    x, y, a, b, reg, _ = with_batch_ndim(problem, ndim)
    a, b, mass = settings.widen(a), settings.widen(b), settings.widen(mass)

    # All of a side's mass may have been rounded up.
    held = a.detach().sum(-1).minimum(b.detach().sum(-1))
    is_rounded_up = (mass > held) & (mass <= held * (1 + settings.mass_rtol))
    mass = mass + (held - mass.detach()).where(is_rounded_up, 0)
    is_valid = (mass >= 0) & mass.isfinite()
    has_points = (a != 0).any(-1) | (b != 0).any(-1)  # without any, a sample is all padding
    mass = mass.where(is_valid & has_points, 0)
    scale = divide((mass > 0).to(mass.dtype), mass)[..., None]

    def scaled(weights: Tensor) -> Tensor:
        """A bad weight or mass stays bad, and passes no gradient."""
        is_good = weights.isfinite() & (weights >= 0) & is_valid[..., None]
        bad = (weights * positive(scale)).detach().where(is_valid[..., None], math.nan)
        return (zero_nonfinite(weights) * scale).where(is_good, bad)

    masses = Masses(mass, zero_nonfinite(a).sum(-1) * zero_nonfinite(b).sum(-1))
    problem = Problem(x, y, scaled(a), scaled(b), settings.widen(reg), settings.as_partial())
    return problem, masses, mass.detach().where(is_valid, math.nan)


def times_mass(values: Tensor, mass: Tensor, failed: Tensor) -> Tensor:
    """An output in proportion to the plan. A failed sample passes no gradient to its mass."""
    own = (..., *[None] * (values.ndim - failed.ndim))
    product = values.masked_fill(failed[own], 0) * mass[own].to(values.dtype)
    return product.masked_fill(failed[own], math.nan)


def log_of(mass: Tensor) -> Tensor:
    """0 where there is none."""
    return mass.where(mass > 0, 1).log()


def regularized(at_unit: Tensor, reg: Tensor, masses: Masses, failed: Tensor) -> Tensor:
    """From the engines' value."""
    reg = reg.masked_fill(failed, 0)
    of_plan = times_mass(at_unit - reg * log_of(masses.moved), masses.moved, failed)
    return of_plan + reg * masses.product


def centred(f: Tensor, g: Tensor, weights: Usable, mass: Tensor) -> tuple[Tensor, Tensor]:
    """The potentials for the user's weights, with equal levels."""
    reg = weights.reg[..., None]
    level_f = shared_level(f, is_spare(f, weights.a, reg.detach()))
    level_g = shared_level(g, is_spare(g, weights.b, reg.detach()))
    level = (level_f + level_g - reg * log_of(mass)[..., None]) / 2
    return f - level_f + level, g - level_g + level
