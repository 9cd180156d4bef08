"""Calls with a ``group``: each rank checks its own arguments, and then all compare them.

No rank starts to solve until all have answered, so a wrong argument on one raises on every one.
``core.ranks`` describes the solve itself, and its messages.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import AnyCost, Options, ground_cost, make_problem
from .core.precision import matmul_precision
from .core.problem import Problem
from .core.ranks import group_of, key_of, ranks_of, replicated
from .costs import GroundCost, Matrix, PointCloud
from .ops import private

ProcessGroup: TypeAlias = "dist.ProcessGroup"  # which some builds of torch lack
Group: TypeAlias = "dist.ProcessGroup | None"

Shared = dict[str, Any]
"""What the ranks must agree on, under the names that an error message is to use."""

_Result = TypeVar("_Result")


def is_divided(group: Any) -> TypeGuard[ProcessGroup]:
    """Whether the rows are divided among ranks, which they are not in a group of one."""
    if group is None:
        return False
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group is a {type(group).__name__}. Pass None, or a process group of which this rank "
            "is a member, such as torch.distributed.group.WORLD or a DeviceMesh's get_group()."
        )
    return group.size() > 1


def eagerly(function: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """Call it outside any compiled graph, which could reorder or drop one rank's messages."""
    if not torch.compiler.is_compiling():
        return function(*arguments, **keywords)
    from .ops.compiler import group_needs_a_graph_break

    return group_needs_a_graph_break(function, *arguments, **keywords)


def fingerprint(values: Tensor) -> int:
    """Equal for equal bits."""
    return zlib.crc32(values.detach().cpu().double().numpy().tobytes())


def of_columns(values: Tensor, b: Tensor) -> int:
    """The ``fingerprint`` of (..., m, k), without the padding, which may hold anything."""
    return fingerprint(values.where(b[..., None] != 0, 0))


def together(group: Group, check: Callable[..., _Result], *arguments: Any) -> _Result:
    """``check(*arguments)``. If that raises, so does the other ranks' next ``agree``."""
    if not is_divided(group):
        return check(*arguments)
    try:
        return check(*arguments)
    except Exception as error:
        _exchange(group, f"{type(error).__name__}: {error}")
        raise


def agree(
    group: ProcessGroup, prepare: Callable[[], tuple[_Result, Shared]]
) -> tuple[_Result, list[Any]]:
    """Run ``prepare``, and raise on every rank if it raises on any, or if what they share differs.

    Return its result, and each rank's entry "rows", which alone may differ.
    """
    if private.may_be_transformed() or private.has_tangents() or torch.compiler.is_compiling():
        raise NotImplementedError(
            "group does not work under torch.func, forward mode or torch.export. Use batch "
            "dimensions and backward()."
        )
    result, shared = together(group, prepare)
    answers = _exchange(group, shared)
    for rank, answer in enumerate(answers):
        if isinstance(answer, str):
            raise ValueError(f"Rank {rank} of the group could not make this call. {answer}")
    for name in answers[0]:
        values = [answer.get(name) for answer in answers]
        if name != "rows" and values != values[:1] * len(values):
            raise ValueError(
                f"The ranks of the group disagree on {name}: {values}. Only their rows may differ. "
                "Make the same calls on every rank, and broadcast what they are to share."
            )
    return result, [answer.get("rows") for answer in answers]


def _exchange(group: ProcessGroup, own: Shared | str) -> list[Any]:
    answers = [None] * group.size()
    dist.all_gather_object(answers, own, group)
    return answers


def make_shard(
    group: ProcessGroup,
    cost: AnyCost,
    a: Tensor | None,
    b: Tensor | None,
    reg: float | Tensor,
    options: Options,
    describe: Callable[[GroundCost, Problem], Shared],
) -> tuple[GroundCost, Problem]:
    """``make_problem``, for this rank's rows of one problem.

    Args:
        describe: What else the ranks must share in this call. It may raise.
    """

    def share(value: Any) -> Any:
        is_learned = isinstance(value, Tensor) and value.requires_grad
        return replicated(value, group) if is_learned else value

    def prepare() -> tuple[tuple[GroundCost, Problem], Shared]:
        own = ground_cost(cost)
        own = replace(own, y=share(own.y)) if isinstance(own, PointCloud) else own
        _check_covered(own, options.engine)
        problem = make_problem(own, a, share(b), reg, *options)
        # A scalar from the CPU is now on the problem's device, where NCCL can reduce its gradient.
        problem = problem._replace(reg=share(problem.reg))
        return (own, problem), {**describe(own, problem), **_shared(own, a, problem)}

    (own, problem), rows = agree(group, prepare)
    settings = problem.settings._replace(group=key_of(group), shards=tuple(rows), weights="any")
    weights = problem.a
    if a is None or a.dtype == torch.bool:  # these are uniform over all the ranks' rows
        count = ranks_of(settings).sum((weights > 0).sum(-1, keepdim=True))
        weights = weights.sign() / count.clamp_min(1)
    return own, problem._replace(a=weights, settings=settings)


def agree_on_reading(problem: Problem, name: str, check: Callable[[], None]) -> None:
    """Every rank must read the same output of a solution, and pass ``check``."""
    group = group_of(problem.settings)
    together(group, check)
    agree(group, lambda: (None, {"the call": f"reading {name}"}))


def agree_on_product(
    problem: Problem, values: Tensor, transpose: bool, check: Callable[[], None]
) -> None:
    """Each rank passes the values of its own rows, or else the same ones for the columns."""

    def prepare() -> tuple[None, Shared]:
        check()
        matrices = values if values.ndim > 1 else values[:, None]
        return None, {
            "the call": "apply",
            "transpose": transpose,
            "the shape of values": (*matrices.shape[:-2], matrices.shape[-1]),
            "whether values requires grad": values.requires_grad,
            "values": None if transpose else of_columns(matrices, problem.b),
        }

    agree(group_of(problem.settings), prepare)


def _check_covered(cost: GroundCost, engine: Any) -> None:
    if not isinstance(cost, (Matrix, PointCloud)):
        raise NotImplementedError(
            f"group cannot divide a {type(cost).__name__}. Pass this rank's rows of a dense cost, "
            "or its points in a PointCloud."
        )
    if engine == "reference":
        raise NotImplementedError("engine is 'reference', which has no group. Pass engine='auto'.")


def _shared(cost: GroundCost, a: Tensor | None, problem: Problem) -> Shared:
    (rows,), (columns,) = cost.bins()
    settings = problem.settings._asdict()
    del settings["weights"]
    tensors = {"the cost": problem.x, **cost.tensors(), "a": problem.a, "b": problem.b}
    shared = {
        "rows": rows,
        "the number of columns": columns,
        "whether a holds weights": a is not None and a.is_floating_point(),
        "the values of reg": fingerprint(problem.reg),
        **{f"the option {name}": value for name, value in settings.items()},
        "the kind of device": problem.a.device.type,
        "the matmul precision": matmul_precision(problem.a.device),
        "the grad mode": torch.is_grad_enabled(),
        "the batch shape of reg": tuple(problem.reg.shape),
        "whether reg requires grad": problem.reg.requires_grad,
    }
    for name, tensor in tensors.items():
        assert tensor is not None
        own_dims = 1 if name in ("a", "b") else 2
        shared[f"the batch shape of {name}"] = tuple(tensor.shape[:-own_dims])
        shared[f"the dtype of {name}"] = tensor.dtype
        shared[f"whether {name} requires grad"] = tensor.requires_grad
    shared["the values of b"] = fingerprint(problem.b)
    if isinstance(cost, PointCloud):
        shared["the number of coordinates"] = cost.x.shape[-1]
        shared["the values of y"] = of_columns(cost.y, problem.b)
    return shared


class HeldGroup:
    """A module's group. A copy shares it. A pickle cannot hold it, and notes which kind it was."""

    def __init__(self, group: Group, was_default: bool = False) -> None:
        self._group, self._was_default = group, was_default

    def get(self) -> Group:
        """After loading: the default group if it was that, and none in a lone process."""
        if self._group is not None or not (dist.is_available() and dist.is_initialized()):
            return self._group
        if not self._was_default:
            raise RuntimeError(
                "This module was saved with a process group, which a file cannot hold. Set its "
                "attribute group to a group, or to None."
            )
        return dist.group.WORLD

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldGroup":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGroup, (None, self._was_default)
