"""Any cost as float32 matrices, which are all that the solver's kernels know."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...algorithm.batch import Batch, Table, Targets
from ...core.memory import working_set
from ...core.precision import FLOAT32_DISTANCES
from ...costs import general_form
from ...costs.sphere import measured_as, off_sphere, on_sphere
from . import constants as c
from . import jit
from .distances import pair_costs, pull_points
from .tiles import PAIR_TILE, PULL_TILE

MATRIX_KINDS = ("dense", "scores")

_ROUNDING = torch.finfo(torch.float32).eps / 2


class Strided(NamedTuple):
    """A tensor with contiguous samples."""

    tensor: Tensor
    stride: int
    """From one sample to the next: 0 if they share one."""


def strided(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Strided:
    is_shared = tensor.shape[0] == 1 or tensor.stride(0) == 0
    tensor = (tensor[:1] if is_shared else tensor).to(dtype).contiguous()
    return Strided(tensor, 0 if is_shared else tensor.stride(0))


def parts(batch: Batch, extra: int = 0) -> Iterator[tuple[slice, Batch]]:
    """Cut the batch so that its inputs, and this many more numbers a sample, fit a working set."""
    footprint = extra
    if batch.x and batch.y:  # points, whose costs are stored for each sample
        points = math.prod(batch.x.entries.shape[1:]) + math.prod(batch.y.entries.shape[1:])
        footprint += batch.pairs + 2 * points
    elif batch.x and not batch.x.is_whole and len(batch.x.entries) > 1:
        footprint += batch.pairs
    room = 2 * working_set(batch.a)  # which counts float64 numbers
    if len(batch) * footprint <= room:
        yield slice(None), batch
        return
    size = max(1, room // footprint)
    for start in range(0, len(batch), size):
        samples = slice(start, start + size)
        yield samples, batch.select(samples)


class Inputs:
    """A batch, as the kernels read it."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._a, self._b = strided(batch.a), strided(batch.b)
        self._points: tuple[Strided, Strided] | None = None
        problem = batch.gather()
        if batch.settings.kind == "grid":
            self._costs = strided(general_form(problem).matrix().clamp_max(c.LARGEST.value)[None])
        elif batch.settings.kind in MATRIX_KINDS:
            assert problem.x is not None
            self._costs = strided(problem.x)
        else:
            assert problem.x is not None and problem.y is not None
            x, y = problem.x, problem.y
            if batch.settings.kind == "cosine":
                x, y = (on_sphere(batch.settings.widen(points)) for points in (x, y))
            self._points = strided(x), strided(y)
            self._costs, self._a, self._b = self._measure(*self._points)

    @property
    def cost_rounding(self) -> float:
        """The relative error of the costs. A user's matrix is exact by definition."""
        return 0.0 if self._batch.settings.kind in MATRIX_KINDS else _ROUNDING

    @property
    def largest_shift(self) -> float:
        """As in ``sample.Options``."""
        return FLOAT32_DISTANCES * c.LOG2_E.value if self.cost_rounding else c.EXACT.value

    def arguments(self) -> dict[str, Any]:
        """Those that all the kernels on samples have in common."""
        reg = strided(self._batch.reg, torch.float64)
        return {
            "costs": self._costs.tensor,
            "cost_stride": self._costs.stride,
            "weights_a": self._a.tensor,
            "a_stride": self._a.stride,
            "weights_b": self._b.tensor,
            "b_stride": self._b.stride,
            "regs": reg.tensor,
            "reg_stride": reg.stride,
            "n": self._batch.a.shape[1],
            "m": self._batch.b.shape[1],
        }

    def _measure(self, x: Strided, y: Strided) -> tuple[Strided, Strided, Strided]:
        """The costs between two clouds, and their checked weights."""
        samples, n, m = len(self._batch), x.tensor.shape[1], y.tensor.shape[1]
        costs = x.tensor.new_empty(samples, n, m)
        a, b = x.tensor.new_empty(samples, n), x.tensor.new_empty(samples, m)
        tiles = triton.cdiv(n, PAIR_TILE["ROWS"]) * triton.cdiv(m, PAIR_TILE["COLUMNS"])
        jit.launch(
            pair_costs,
            (samples * tiles,),
            costs.device,
            x=x.tensor,
            x_stride=x.stride,
            y=y.tensor,
            y_stride=y.stride,
            weights_a=self._a.tensor,
            a_stride=self._a.stride,
            weights_b=self._b.tensor,
            b_stride=self._b.stride,
            costs=costs,
            checked_a=a,
            checked_b=b,
            n=n,
            m=m,
            d=x.tensor.shape[2],
            METRIC=measured_as(self._batch.settings.kind),
            **PAIR_TILE,
        )
        return Strided(costs, n * m), Strided(a, n), Strided(b, m)

    def new_cost_gradient(self, targets: Targets) -> Tensor:
        """Room for the gradient in the costs: the target itself, if it has that form."""
        shape = (len(self._batch), *self._costs.tensor.shape[1:])
        return _room(None if self._points else targets[0], shape, self._costs.tensor)

    def pull_back(self, in_costs: Tensor, targets: Targets) -> None:
        """Give the gradient in the costs to the tensors that define them."""
        if self._points is None:
            _deliver(in_costs, targets[0])
            return
        x, y = self._points
        is_on_sphere = self._batch.settings.kind == "cosine"
        for target, given, own, others, own_are_rows in (
            (targets[0], self._batch.x, x, y, True),
            (targets[1], self._batch.y, y, x, False),
        ):
            if target is None:
                continue
            samples, (count, d) = len(in_costs), own.tensor.shape[1:]
            in_own = _room(None if is_on_sphere else target, (samples, count, d), in_costs)
            jit.launch(
                pull_points,
                (samples * triton.cdiv(count, PULL_TILE["OWN"]) * d,),
                in_costs.device,
                own=own.tensor,
                own_stride=own.stride,
                others=others.tensor,
                others_stride=others.stride,
                costs=self._costs.tensor,
                in_costs=in_costs,
                in_own=in_own,
                own_count=count,
                others_count=others.tensor.shape[1],
                d=d,
                METRIC=measured_as(self._batch.settings.kind),
                OWN_ARE_ROWS=own_are_rows,
                **PULL_TILE,
            )
            if given and is_on_sphere:
                in_own = off_sphere(self._batch.settings.widen(given.gather()), in_own)
            _deliver(in_own, target)


def _room(target: Table | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Where a kernel writes each sample's gradient for this target."""
    if target and target.is_whole and target.entries.dtype == like.dtype:
        return target.entries
    return like.new_empty(shape)


def _deliver(gradient: Tensor, target: Table | None) -> None:
    if target and gradient is not target.entries:
        target.add(gradient)
