"""Why a sample has a flag of ``Status``, and the one remedy for that cause.

Causes come from generators, and are looked for only once a sample has their flag. So a call
without any flag pays nothing for them. The texts are constant, so they give an argument's names in
all the calls that share them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import LIMITS
from ..core.problem import Problem, Result, Settings
from ..core.ranks import Ranks, ranks_of
from ..core.status import NOT_CONVERGED, Status
from .plan import extent
from .schedule import NEWTON_BUDGET
from .screening import asymmetric_samples

NO_SUCH_CLASS = -math.inf
"""``SinkhornLoss`` gives this weight to every bin of a target whose class index is out of range."""


class Cause(NamedTuple):
    """One reason for a flag. A sample is reported under the first cause of its flag that fits."""

    status: Status
    what: str
    remedy: str
    find: Callable[[], Tensor | None] | None = None
    """Returns the samples that it fits, or None if there are none. Without it, all do."""


UNEQUAL_MASSES = Cause(
    Status.MASS_MISMATCH,
    "a and b have different masses, so b was rescaled to the mass of a.",
    "Divide each by its sum (in SinkhornLoss, pass normalize=True).",
)


def bad_reg(reg: Tensor, name: str = "reg") -> Cause:
    return Cause(
        Status.INVALID,
        f"A sample's {name} is not a positive, finite number.",
        "To keep a learned one positive, learn its logarithm.",
        lambda: ~reg.log().isfinite(),
    )


def nonfinite_weight(problem: Problem) -> Cause:
    return Cause(
        Status.INVALID,
        "A sample has a NaN or infinite weight.",
        "Check what produces the weights, such as a model's logits or a division by zero.",
        lambda: _on_either_side(problem, lambda weights: ~weights.sum(-1).isfinite()),
    )


def bad_weights(problem: Problem) -> Iterator[Cause]:
    yield nonfinite_weight(problem)
    yield Cause(
        Status.INVALID,
        "A sample has a negative weight.",
        "Pass weights of 0 or more, such as a softmax (in SinkhornLoss, pass from_logits=True).",
        lambda: _on_either_side(problem, lambda weights: (weights < 0).any(-1)),
    )


def _on_either_side(problem: Problem, is_bad: Callable[[Tensor], Tensor]) -> Tensor:
    a, b = map(problem.settings.widen, (problem.a, problem.b))
    return ranks_of(problem.settings).any(is_bad(a)) | is_bad(b)


def bad_cost(problem: Problem) -> Cause:
    """It has no ``find`` and so takes every sample left: yield it last among those of INVALID."""
    if problem.y is None:
        what = "A sample has a NaN or -inf cost (in normalize, a NaN or +inf score)."
        return Cause(Status.INVALID, what, "Make it finite.")
    what = "A sample has a point with mass that is NaN, infinite or too large to square."
    return Cause(Status.INVALID, what, "If it is padding, give it the weight 0.")


def perhaps_no_plan(cost: Tensor | None, settings: Settings) -> Cause:
    """For methods that have no potentials from which ``_without_plan`` could prove it.

    It is given only after a long budget, since a short one is the likelier cause.
    """
    return Cause(
        Status.NOT_CONVERGED,
        "A sample did not converge, and its infinite costs may leave no plan.",
        "Allow more pairs.",
        lambda: (
            None
            if cost is None or settings.n_iter < NEWTON_BUDGET
            else cost.isposinf().any((-2, -1))
        ),
    )


def causes_of_solve(problem: Problem, result: Result, unit: Tensor | None) -> Iterator[Cause]:
    """In partial transport, ``unit`` is the mass to move, and NaN if that is invalid."""
    settings = problem.settings
    yield bad_reg(problem.reg, "reg (or blur, or temperature)")
    if settings.partial:
        yield Cause(
            Status.INVALID,
            "A sample's partial is negative or not finite.",
            "Pass a mass of 0 or more.",
            lambda: None if unit is None else unit.isnan(),
        )
    yield Cause(
        Status.INVALID,
        "A sample's class index is out of range.",
        "Pass indices from 0 to the number of bins less 1, or ignore_index.",
        lambda: (problem.b == NO_SUCH_CLASS).all(-1),
    )
    yield from bad_weights(problem)
    yield Cause(
        Status.INVALID,
        "A sample's cost is asymmetric, and a divergence needs a symmetric one.",
        "Pass (cost + cost.mT) / 2.",
        lambda: asymmetric_samples(problem, may_read=True),
    )
    yield bad_cost(problem)

    if settings.partial:
        what = "partial is more than the mass that a side of a sample can move."
        yield Cause(Status.INFEASIBLE, what, "Lower partial.")
    yield Cause(
        Status.INFEASIBLE,
        "One side of a sample has no mass, and the other's constraint is hard.",
        "Pass a finite rho for both sides.",
        lambda: (ranks_of(settings).sum(problem.a.sum(-1)) == 0) | (problem.b.sum(-1) == 0),
    )
    what = "A sample has a bin with mass whose costs are all infinite."
    yield Cause(Status.INFEASIBLE, what, "Give that bin the weight 0.")
    what = "One side of a sample has no mass, so its loss and gradient are 0."
    yield Cause(Status.EMPTY, what, "To make that cost something, use an unbalanced loss.")
    yield UNEQUAL_MASSES

    yield Cause(
        Status.NOT_CONVERGED,
        "The infinite costs of a sample leave no plan that moves its mass, so its loss means "
        "nothing.",
        "Lower partial." if settings.partial else "Allow more pairs.",
        lambda: _without_plan(problem, result),
    )
    resolvable = LIMITS[settings.working_dtype].resolvable
    yield Cause(
        Status.NOT_CONVERGED,
        "A sample must pay costs that are too large against reg for the arithmetic to resolve, so "
        "its plan is blurred.",
        "Raise reg.",
        lambda: extent(result.g, problem.b) > resolvable * problem.reg,
    )
    what = "A sample did not reach tol within n_iter iterations, so its loss is approximate."
    yield Cause(Status.NOT_CONVERGED, what, "Raise n_iter (POT's numItermax).")


def _without_plan(problem: Problem, result: Result) -> Tensor | None:
    """The unconverged samples whose infinite costs provably leave no plan.

    A short budget is often meant not to converge, and is spared the search.
    """
    cost, y, a, b, _, settings = problem
    is_constrained = settings.balanced() or settings.partial
    if cost is None or y is not None or not is_constrained or settings.n_iter < NEWTON_BUDGET:
        return None
    ranks, batch = ranks_of(settings), result.status.shape
    if not ranks.any(cost.isposinf().any()[None]):
        return None
    cost, a, b = cost.expand(*batch, -1, -1), a.expand(*batch, -1), b.expand(*batch, -1)
    lacks_plan = torch.zeros_like(result.status, dtype=torch.bool)
    for sample in map(tuple, (result.status & NOT_CONVERGED).nonzero().tolist()):
        own_a, own_b = settings.widen(a[sample]), settings.widen(b[sample])
        if settings.balanced():  # partial transport has a mass of 1 to move already
            own_a, own_b = own_a / ranks.sum(own_a.sum(-1, keepdim=True)), own_b / own_b.sum()
        movable = _most_movable(cost[sample], own_a, own_b, result.g[sample], ranks)
        lacks_plan[sample] = movable < 1 - max(settings.tol, settings.mass_rtol)
    return lacks_plan


def _most_movable(cost: Tensor, a: Tensor, b: Tensor, g: Tensor, ranks: Ranks) -> Tensor:
    """An upper bound on the mass that any plan of one sample can move.

    By Hall's condition, a set of columns can receive no more than the mass of the rows that reach
    it. Columns that receive too little have the highest potentials, so the sets that are tried are
    those of the k highest, for every k.
    """
    order = g.where(b > 0, -math.inf).argsort(descending=True)
    first_reached = (~cost[:, order].isposinf()).byte().argmax(-1)
    into_the_set = ranks.sum(torch.zeros_like(b).index_add(0, first_reached, a)).cumsum(0)
    into_the_others = b.sum() - b[order].cumsum(0)
    return (into_the_set + into_the_others).min()
