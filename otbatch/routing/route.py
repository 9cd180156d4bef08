"""Decide once how a call is computed. The rest of ``routing`` obeys that decision."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm.accelerators import Accelerator, IterativeNewton, Newton
from ..algorithm.batch import Batch, Samples
from ..algorithm.schedule import NEWTON_BUDGET, NEWTON_STEPS, factorise_after, promises_accuracy
from ..core.memory import working_set
from ..core.precision import FLOAT32_PRODUCTS_TOL, TIGHTEST_TOL, has_exact_float32_products
from ..core.problem import Problem, Settings
from ..kernels.base import NO_OFFER, Engine, Facts, Offer, Step
from .engines import tuned_engine

# The most entries of a matrix that Newton's method factorises. Each step holds a few of them.
_NEWTON_PAIRS = 2**22
# Up to this many columns, a factorisation costs a GPU less than the launches that it saves.
_LEAN_COLUMNS = 256
# Iterations, after which a lean sample goes on to Newton steps in a trust region, which can grow.
_LEAN_PATIENCE = 100

NEAR_ERROR = 1e-4
"""Below this marginal error, a sample is near its solution."""


class NewtonFinish(NamedTuple):
    """How Newton's method finishes the samples that converge slowly."""

    steps: int
    """They are taken out of ``n_iter``."""
    first: type[Accelerator]
    later: type[Accelerator]
    """For the samples that the first steps have not finished."""
    after: int | None
    """The number of iterations after which it is cheaper than iterating on, if it ever is."""


class Route(NamedTuple):
    """Who computes a call, in which precision, and what finishes the samples that are left."""

    engine: Engine | None
    """The tuned engine that gets the samples first. Without one, the torch engine gets them all."""
    offer: Offer
    """What the tuned engine can do for this call. It may have passes even if it takes no sample."""
    may_hand_on: bool
    """Whether the host may read which samples are left, so as to give those to the next solver."""
    is_lean: bool
    """Whether the torch engine saves launches rather than arithmetic. It then takes Newton's steps
    from the start, and factorises the adjoint system."""
    in_float32: bool
    """Whether the torch engine tries float32 products before float64 ones."""
    has_rounded_f: bool
    """Whether ``f`` may be less accurate than the working dtype."""
    may_be_fine: bool
    """Whether samples are large enough to be solved from coarse to fine; see ``multiscale``."""
    budget: int
    """The iterations before Newton's method."""
    newton: NewtonFinish | None
    tighter_tols: tuple[float, ...]
    """The errors to which a loose sample is iterated in turn, before it gets Newton's steps."""
    retries_in_float64: bool
    """Whether the tuned engine tries the gradients that it leaves again in float64. That is for a
    small grid, which may have run as a float32 cloud, and whose usual gradient is sensitive."""
    direct: Callable[..., Step | None] | None
    """What runs a small step on the direct route, if the call may take that; see ``direct``."""

    def engine_budget(self) -> int:
        """The iterations that the tuned engine gets."""
        return min(self.budget, self.offer.iterations)

    def on_torch(self) -> "Route":
        """For the samples that the tuned engine has declined. Float32 does not suffice for them."""
        return self._replace(engine=None)

    def engine_that_solved(self, is_tuned: Tensor) -> Engine | None:
        """The tuned engine, unless it is known to have declined every sample."""
        has_solved_none = self.engine and is_tuned.is_cpu and not is_tuned.any()
        return None if has_solved_none else self.engine

    def hand_on(self, batch: Batch, left: Tensor | None) -> Iterator[tuple[Samples, Batch]]:
        """Yield the samples that are left for the next solver, and their batch, if there are any.

        Args:
            left: A mask, or None for all the samples.
        """
        if left is None:
            yield slice(None), batch
        elif self.may_hand_on and left.any():
            samples = left.nonzero()[:, 0]
            yield samples, batch.select(samples)


@functools.lru_cache(256)
def choose_route(facts: Facts) -> Route:
    """Decide which engine computes an operator's call, and what finishes its samples."""
    settings = facts.settings
    tuned = tuned_engine(settings.engine, facts.device)
    offer = tuned.offer(facts) if tuned else NO_OFFER
    # No kernel solves a problem that is divided among ranks, or partial transport on a grid.
    lacks_kernel = settings.group or (settings.partial and settings.kind == "grid")
    takes_samples = offer.iterations > 0 and not lacks_kernel
    is_lean = _is_lean(facts)
    may_narrow = settings.dtype != settings.working_dtype and not is_lean
    newton = _newton_finish(facts, is_lean)
    # The direct route gives way to the general one at any status. A loss with a fixed or a short
    # budget often has one, and `normalize` reports none.
    rarely_has_status = newton is not None or settings.kind == "scores"
    may_be_cloud = takes_samples and offer.cloud_pairs is not None
    is_refined = promises_accuracy(settings.stopping_tol())
    return Route(
        engine=tuned if takes_samples else None,
        offer=offer,
        may_hand_on=settings.may_hand_on(facts.device),
        is_lean=is_lean,
        in_float32=may_narrow and not takes_samples and _suits_float32(facts),
        has_rounded_f=takes_samples or (may_narrow and not settings.unroll),
        may_be_fine=facts.pairs > facts.working_set,
        budget=settings.n_iter - newton.steps if newton else settings.n_iter,
        newton=newton,
        tighter_tols=_tighter_tols(settings),
        retries_in_float64=may_narrow and may_be_cloud and is_refined,
        direct=offer.run_step if takes_samples and rarely_has_status else None,
    )


def route_of(batch: Batch) -> Route:
    settings = batch.settings
    facts = Facts(
        settings,
        batch.a.device,
        batch.a.shape[1],
        batch.b.shape[1],
        working_set(batch.a),
        _least_reg(batch) if settings.kind == "grid" else 0.0,
        has_exact_float32_products(batch.a.device),
        batch.is_huge(),
    )
    return choose_route(facts)


def routed_batch(problem: Problem, shape: tuple[int, ...]) -> tuple[Batch, Route]:
    """The problem with one batch dimension, and its route."""
    batch = Batch.of(problem, shape)
    route = route_of(batch)
    batch.passes, batch.is_lean = route.offer.passes, route.is_lean
    return batch, route


def _least_reg(batch: Batch) -> float:
    """Only Numba's offer depends on it, so a tensor ``reg`` is read only for that engine."""
    settings = batch.settings
    if settings.known_reg or settings.engine == "torch" or not batch.reg.is_cpu:
        return settings.known_reg
    return float(batch.reg.where(batch.reg > 0, math.inf).min())


def _is_lean(facts: Facts) -> bool:
    """Whether the call is *lean*: the torch engine is to save launches rather than arithmetic.

    A small step on a GPU takes the time of its operator calls and of its reads on the host. So a
    lean call takes a few Newton steps (``algorithm.bursts``) in place of many iterations, and
    factorises its adjoint system at once.

    ``engine="torch"`` is the same on every device, so that a CPU tests what a GPU runs. On a CPU it
    is therefore slower than "auto" without Numba on all but small batches: up to 10 times on the
    benchmarks' digits, sets and colours, and up to 70 times on an easy grid or shared cost.
    """
    settings = facts.settings
    if settings.unroll or settings.partial or settings.group or facts.is_huge:
        return False
    if settings.working_dtype != torch.float64:  # float32 cannot hold a burst's scalings
        return False
    if facts.device.type == "cpu" and settings.engine in ("auto", "numba"):
        # There, iterations are faster at every size once the batch is large.
        return False
    return facts.m <= _LEAN_COLUMNS and facts.pairs <= min(_NEWTON_PAIRS, facts.working_set)


def _suits_float32(facts: Facts) -> bool:
    """The range of float32 products has to be checked, which takes reads."""
    settings = facts.settings
    has_forms = settings.may_read() and not (settings.unroll or settings.partial)
    is_too_tight = 0 < settings.tol < FLOAT32_PRODUCTS_TOL
    return has_forms and facts.has_exact_products and not is_too_tight


def _newton_finish(facts: Facts, is_lean: bool) -> NewtonFinish | None:
    """A step is a dense factorisation up to 1024 columns and 2^22 pairs.

    Beyond that it is at most ``n_iter / 2`` steps of conjugate gradients, except that at a small
    ``tol`` the later steps factorise up to 2048 columns.
    """
    settings, columns = facts.settings, facts.m
    if settings.stopping_tol() == 0 or settings.n_iter < NEWTON_BUDGET:
        return None
    steps, after = max(NEWTON_STEPS, settings.n_iter // 8), factorise_after(columns)
    if after is not None and facts.pairs <= _NEWTON_PAIRS:
        return NewtonFinish(steps, Newton, Newton, _LEAN_PATIENCE if is_lean else after)
    # Near a permutation conjugate gradients stall at small errors, and a factorisation does not.
    must_factorise = settings.tol < NEAR_ERROR and max(facts.pairs, columns**2) <= _NEWTON_PAIRS
    return NewtonFinish(steps, IterativeNewton, Newton if must_factorise else IterativeNewton, None)


def _tighter_tols(settings: Settings) -> tuple[float, ...]:
    """See ``Route.tighter_tols``. They suffice for a sample that is loose only from a small blur.

    Float32 kernels reach 2e-6. A grid is wide against ``reg``, and is solved in float64.
    """
    tols = (1e-7, 1e-11) if settings.kind == "grid" else (TIGHTEST_TOL[torch.float32],)
    return tuple(tol for tol in tols if tol < settings.tol)
