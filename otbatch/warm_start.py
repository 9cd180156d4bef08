"""From the argument ``init`` to the potential that the solver starts from."""

import torch
from torch import Tensor

from .arguments import broadcast_batches, with_batch_ndim
from .core.arrays import TensorLike, from_array
from .core.problem import Problem
from .costs import GroundCost
from .costs.description import Bins
from .ops.registry import batch_shape
from .sharding import Shared, fingerprint
from .solution import Solution

Init = Solution | tuple[TensorLike, TensorLike] | None


def with_start(problem: Problem, bins: Bins, init: Init) -> tuple[Problem, Tensor | None]:
    """The problem and the start, with the same number of batch dimensions.

    The textbook iteration starts from ``f``, and the accelerated one from ``g``.
    """
    if init is None:
        return problem, None
    f, g = _potentials(problem, bins, init)
    start = f if problem.settings.is_reference() or problem.settings.unroll else g
    problem = with_batch_ndim(problem, start.ndim - 1)
    return problem, start[(None,) * (problem.a.ndim - start.ndim)]


def shared_by_ranks(call: str, init: Init, cost: GroundCost, problem: Problem) -> Shared:
    """What the ranks of a group must agree on, besides the problem."""
    if init is None:
        return {"the call": call, "init": None}
    f, g = _potentials(problem, cost.bins(), init)
    return {"the call": call, "init": (tuple(f.shape[:-1]), tuple(g.shape), fingerprint(g))}


def _potentials(problem: Problem, bins: Bins, init: Init) -> list[Tensor]:
    """Checked, flat and detached."""
    pair = list(map(from_array, init)) if isinstance(init, (tuple, list)) else []
    if isinstance(init, Solution):
        pair, arrived = [init._result.f, init._result.g], list(init._bins)
    elif [isinstance(t, Tensor) for t in pair] == [True, True]:
        arrived = [tuple(t.shape[-len(own) :]) for t, own in zip(pair, bins, strict=True)]
        pair = [t.flatten(-min(len(own), t.ndim)) for t, own in zip(pair, bins, strict=True)]
    else:
        raise TypeError(f"init is a {type(init).__name__}. Pass a Solution or two tensors (f, g).")
    if arrived != list(bins) or pair[1].device != problem.a.device:
        raise ValueError(
            f"init has potentials on {arrived[0]} and {arrived[1]} bins, on {pair[1].device}. Pass "
            f"those of a problem with {bins[0]} and {bins[1]} bins, on {problem.a.device}."
        )
    shapes = {"init f": pair[0].shape[:-1], "init g": pair[1].shape[:-1]}
    broadcast_batches({"the problem": batch_shape(problem), **shapes})
    pad, widen = torch.nn.functional.pad, problem.settings.widen
    return [widen(t.detach() if t.shape[-1] else pad(t.detach(), (0, 1))) for t in pair]
