"""The direct route: a small step on a CPU goes straight from the user's tensors to the kernels.

On such a step, the operators, ``Batch`` and ``Solution`` take several times as long as the kernels.
``sinkhorn2`` without ``log`` or ``verbose``, ``divergence``, ``normalize``, ``SinkhornLoss``,
``PointCloudLoss`` and a debiased ``SamplesLoss`` take the direct route if all of this holds:

- Numba takes the call, on a dense cost or clouds with at most ``MOST_PAIRS`` pairs in the batch.
- The tensors have one dtype, float32 or float64, and each is per sample or shared by all. ``reg``
  is a number.
- Nothing traces or checkpoints the call. A ``vmap`` of one sample's call counts as a batch.
- A loss has ``tol > 0``, ``n_iter >= 500``, and no ``init``, ``unroll``, ``partial`` or ``group``.
  A divergence is balanced. ``normalize`` has a fixed ``n_iter`` and no weights.

It runs the same kernels on arrays (``kernels.numba.steps``), and has no other solver to fall back
on. If the kernels do not suffice, the general route computes the call again, so the call pays for
both. That happens if a sample has a status, is declined, or has padded scores or nearly equal
sides. In backward it happens if a gradient is declined, is in a divergence's matrix, or is itself
to be differentiated. One kind of sample that would always be declined stays here: see
``kernels.numba.sharp``.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .algorithm.derivatives import MATRICES
from .arguments import AnyCost, Options, make_problem
from .costs import PointCloud
from .costs.matrix import Scores
from .kernels.base import KernelError, SmallCall, Step
from .ops import private
from .ops.registry import batch_shape
from .routing.route import routed_batch

General = Callable[[Any, Tensor | None, Tensor | None], Tensor]
"""A call on the general route, as a function of the cost, ``a`` and ``b``."""

MOST_PAIRS = 2**18
"""In a whole batch. Beyond that, the kernels take most of a step on either route."""

_OWN_DIMS = 2, 2, 1, 1  # of x, y, a and b, after those of the batch

_TensorType = tuple[torch.Size, torch.dtype] | None


def compute(
    output: str,
    cost: AnyCost,
    a: Tensor | None,
    b: Tensor | None,
    reg: float | Tensor,
    options: Options,
    general: General,
) -> Tensor:
    """``general(cost, a, b)``, by the direct route if that can take the call.

    Args:
        output: "linear", "regularized" or "divergence"; or, for scores, "plan" or "log_plan".
    """
    tensors: tuple[Tensor | None, ...]
    if isinstance(reg, Tensor):
        return general(cost, a, b)
    if isinstance(cost, Tensor):
        metric, tensors = "", (cost, None, a, b)
    elif type(cost) is PointCloud and isinstance(cost.metric, str):
        metric, tensors = cost.metric, (cost.x, cost.y, a, b)
    else:
        return general(cost, a, b)

    def on_general_route(x: Any, y: Any, a: Any, b: Any) -> Tensor:
        return general(_cost(metric, x, y), a, b)

    def as_a_batch(size: int, in_dims: Sequence[Any], *mapped: Any) -> Tensor:
        pairs = zip(mapped, in_dims, strict=True)
        x, y, a, b = (t.movedim(dim, 0) if dim else t for t, dim in pairs)
        return compute(output, _cost(metric, x, y), a, b, reg, options, general)

    if private.is_unobserved(tensors):
        # A step keeps views of the inputs, which no hook on saved tensors could replace.
        may_keep_inputs = not private.has_saved_tensor_hooks()
        if may_keep_inputs and (step := _run_forward(output, metric, tensors, reg, options)):
            return private.apply_unobserved(_Direct, step, on_general_route, *tensors)
    elif _is_one_sample(tensors):
        return private.call_or_map(on_general_route, as_a_batch, *tensors)
    return general(cost, a, b)


def _cost(metric: str, x: Tensor, y: Any) -> AnyCost:
    return PointCloud(x, y, metric) if metric else x


def _is_one_sample(tensors: Sequence[Any]) -> bool:
    """If so, a ``vmap`` of the call is the same call on a batch."""
    pairs = zip(tensors, _OWN_DIMS, strict=True)
    return all(t is None or (isinstance(t, Tensor) and t.ndim == own) for t, own in pairs)


def _run_forward(
    output: str, metric: str, tensors: Sequence[Any], reg: float, options: Options
) -> Step | None:
    types: list[_TensorType] = []
    for tensor in tensors:
        if tensor is not None and not (isinstance(tensor, Tensor) and tensor.is_cpu):
            return None
        types.append(None if tensor is None else (tensor.shape, tensor.dtype))
    try:
        call = _prepare(output, metric, tuple(types), reg, *options)
    except (TypeError, ValueError):  # an option is wrong or cannot be hashed
        return None
    if call is None:
        return None
    try:
        with np.errstate(all="ignore"):  # a bad value is for the general route to report
            return call.run(call, *map(_flat_array, tensors, _OWN_DIMS))
    except KernelError:
        return None


def _flat_array(tensor: Tensor | None, own_dims: int) -> np.ndarray | None:
    """Contiguous, and with one batch dimension."""
    if tensor is None:
        return None
    array = np.ascontiguousarray(tensor.numpy(force=True))
    return array.reshape(-1, *array.shape[-own_dims:])


@functools.lru_cache(256, typed=True)
def _prepare(
    output: str, metric: str, types: tuple[_TensorType, ...], reg: float, *options: Any
) -> SmallCall | None:
    """Check and route a call on tensors of these types. None if it is for the general route."""
    if {own[1] for own in types if own} not in ({torch.float32}, {torch.float64}):
        return None
    given: list[Any] = [own and torch.empty((), dtype=own[1]).expand(own[0]) for own in types]
    x, y, a, b = given
    cost = Scores(x) if output in MATRICES else _cost(metric, x, y)
    problem = make_problem(cost, a, b, reg, *options)
    shape, n, m = batch_shape(problem), problem.a.shape[-1], problem.b.shape[-1]
    samples = math.prod(shape)
    pairs = zip(given, _OWN_DIMS, strict=True)
    entries = {t.shape[:-own].numel() if t.numel() else 0 for t, own in pairs if t is not None}
    is_own_or_shared = entries <= {1, samples}
    if not (is_own_or_shared and 0 not in entries and samples * n * m <= MOST_PAIRS):
        return None
    _, route = routed_batch(problem, shape)
    if route.direct is None:
        return None
    budget, tighter_tols = route.engine_budget(), route.tighter_tols
    return SmallCall(route.direct, output, problem.settings, shape, n, m, budget, tighter_tols)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, on_general_route: Callable[..., Tensor], *tensors: Any
    ) -> Tensor:
        ctx.steps, ctx.on_general_route = [step], on_general_route
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(step.value)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.steps, ctx.on_general_route, ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.compiler.is_compiling():
            return None, None, *_run_backward(*saved, cotangent)
        from .ops.compiler import outside_the_graph

        return None, None, *outside_the_graph(_run_backward, *saved, cotangent)


def _run_backward(
    steps: list[Step],
    on_general_route: Callable[..., Tensor],
    tensors: Sequence[Any],
    needs: Sequence[bool],
    cotangent: Tensor,
) -> list[Tensor | None]:
    # The step holds the inputs, so it is released when autograd releases those.
    step = steps[0] if private.keeps_graph() else steps.pop()
    gradients = None
    if not torch.is_grad_enabled() and private.is_unobserved((cotangent,)):
        with contextlib.suppress(KernelError), np.errstate(all="ignore"):
            gradients = step.pull_back(cotangent.numpy(force=True), needs)
    if gradients is None:
        return _pull_back(on_general_route, tensors, needs, cotangent)
    pairs = zip(gradients, tensors, strict=True)
    return [None if own is None else torch.from_numpy(own.reshape(t.shape)) for own, t in pairs]


def _pull_back(
    function: Callable[..., Tensor],
    tensors: Sequence[Any],
    needs: Sequence[bool],
    cotangent: Tensor,
) -> list[Tensor | None]:
    """Compute the call again, and differentiate that."""
    is_differentiated = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad(), private.outside_transforms():
        # A tensor may be given twice, or depend on another. Each view has only its own gradient.
        views = [t.view_as(t) if needed else t for t, needed in zip(tensors, needs, strict=True)]
        value = function(*views)
    wanted = [view for view, needed in zip(views, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(value, wanted, cotangent, create_graph=is_differentiated))
    return [next(found) if needed else None for needed in needs]
