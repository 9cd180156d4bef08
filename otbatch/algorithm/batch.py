"""A problem with one flat batch dimension, cut into chunks of bounded memory.

This lives inside the custom operators. Only there may an expanded tensor be collapsed: outside,
that would corrupt its gradient.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.precision import FLOAT32_OUTLIERS, widen
from ..core.problem import Problem, Settings
from ..costs import Cost, make_cost
from ..costs.base import working_set
from ..costs.dense import Dense, SharedDense
from ..costs.point_cloud import Cloud
from ..costs.streamed import Fused, Reduce, Streamed

Samples = slice | Tensor

_VECTORS = 24  # per side and sample, that the solver holds at once; most are Anderson's history


def collapse(tensor: Tensor, batch_ndim: int) -> Tensor:
    """Undo ``expand`` along the batch dimensions."""
    for dim, stride in enumerate(tensor.stride()[:batch_ndim]):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def flatten(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast the batch dimensions to ``shape``, and merge them."""
    own = tensor.shape
    if len(shape) == 1:
        return tensor if own[0] == shape[0] else tensor.expand(*shape, *own[1:])
    rest = own[len(shape) :]
    return tensor.expand(shape + rest).reshape(math.prod(shape), *rest)


@dataclass
class Table:
    """A tensor that samples may share: sample s has ``entries[index[s]]``."""

    entries: Tensor
    make_index: Callable[[], Tensor]
    """Most uses need no index, and on a small batch making it takes a share of the time."""
    is_whole: bool = False
    """Whether sample s has entry s."""

    @staticmethod
    def of(tensor: Tensor, shape: tuple[int, ...]) -> "Table":
        own = tensor.shape[: len(shape)]

        def make_index() -> Tensor:
            return flatten(torch.arange(math.prod(own), device=tensor.device).view(own), shape)

        return Table(flatten(tensor, own), make_index, own == shape)

    @cached_property
    def index(self) -> Tensor:
        return self.make_index()

    def select(self, samples: Samples) -> "Table":
        if self.is_whole and isinstance(samples, slice):
            return Table.of(entries := self.entries[samples], entries.shape[:1])
        return Table(self.entries, lambda: self.index[samples])

    def gather(self) -> Tensor:
        """One entry per sample, or a single one if all share it."""
        if self.is_whole or len(self.entries) == 1:
            return self.entries
        return self.entries.index_select(0, self.index)

    def add(self, values: Tensor) -> None:
        """Give each sample's values to its entry. A single entry may be given their sum."""
        if self.is_whole:
            self.entries.copy_(values)
        elif len(self.entries) == 1:
            self.entries.add_(values.sum(0, keepdim=True))
        else:
            self.entries.index_add_(0, self.index, values.to(self.entries.dtype))


Targets = Sequence[Table | None]
"""Where gradients go; None for those that are not wanted.

A table that samples share starts at zero and sums them. A whole one starts uninitialised, which
saves a pass over it, so every sample must be written.
"""


class Chunk(NamedTuple):
    """Samples that are worked on together."""

    cost: Cost
    a: Tensor
    b: Tensor
    reg: Tensor
    settings: Settings


@dataclass
class Batch:
    """All the samples of a call."""

    x: Table | None
    y: Table | None
    a: Tensor
    b: Tensor
    reg: Tensor
    settings: Settings
    reducers: Mapping[torch.dtype, Reduce] = field(default_factory=dict)
    """A tuned engine's kernels for large clouds, by the dtype in which they compute."""

    @staticmethod
    def of(problem: Problem, shape: tuple[int, ...]) -> "Batch":
        x, y = (
            None if t is None else Table.of(collapse(t, len(shape)), shape)
            for t in (problem.x, problem.y)
        )
        a, b, reg = (flatten(t, shape) for t in (problem.a, problem.b, problem.reg))
        return Batch(x, y, a, b, reg, problem.settings)

    def __len__(self) -> int:
        return self.a.shape[0]

    @property
    def pairs(self) -> int:
        """The size of one sample's cost."""
        return self.a.shape[1] * self.b.shape[1]

    def may_read(self) -> bool:
        """Whether the host may look at values in order to use a tuned engine."""
        return self.settings.may_read() or self.a.is_cpu

    def select(self, samples: Samples) -> "Batch":
        x, y = (None if table is None else table.select(samples) for table in (self.x, self.y))
        return replace(self, x=x, y=y, a=self.a[samples], b=self.b[samples], reg=self.reg[samples])

    def chunks(self, stored: bool = False) -> Iterator[tuple[slice, Chunk]]:
        """Cut the batch up, and give each part its fastest exact form of the cost.

        Args:
            stored: Whether every sample needs a matrix of its own.
        """
        shared = None if stored else self._shared_cost()
        footprint = (shared or self.select(slice(1))._cost(stored)).footprint()
        footprint += _VECTORS * (self.a.shape[1] + self.b.shape[1])
        if stored:
            footprint += self.b.shape[1] ** 2
        count = math.ceil(len(self) / max(1, working_set(self.a) // footprint))
        size = math.ceil(len(self) / count)
        for start in range(0, len(self), size):
            samples = slice(start, start + size)
            part = self.select(samples)
            yield samples, Chunk(shared or part._cost(stored), *part._inputs(), self.settings)

    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return widen(self.a), widen(self.b), widen(self.reg)

    def _shared_cost(self) -> Cost | None:
        settings = self.settings
        if self.x is None:
            least = settings.known_reg
            if not least and settings.may_read():
                least = float(self.reg.where(self.reg > 0, math.inf).min())
            return make_cost(None, None, self.b[0], settings, least)
        if self.y is None and len(self.x.entries) == 1 and settings.may_read():
            reg = widen(self.reg)
            if SharedDense.is_exact(self.x.entries, reg):
                return SharedDense(self.x.entries, reg[0])
        return None

    def _cost(self, stored: bool) -> Cost:
        x, y = (None if table is None else table.gather() for table in (self.x, self.y))
        cost = make_cost(x, y, self.b, self.settings)
        if x is None:
            return Dense(cost.matrix()[None])
        if not isinstance(cost, Cloud):
            return cost
        if self.settings.may_read():
            cost.by_product = cost.product_is_exact(self.a, self.b, self.reg, self.settings.dtype)
        if stored or self.pairs <= working_set(self.a):
            return cost
        if not self.reducers:
            return Streamed(cost)
        dtype = torch.float32 if self._fits_float32(cost) else torch.float64
        reduce = self.reducers.get(dtype)
        return Fused(cost, reduce, dtype) if reduce else Streamed(cost)

    def _fits_float32(self, cloud: Cloud) -> bool:
        """Whether float32 distances are known to be accurate enough for every sample."""
        if self.settings.dtype != torch.float32 or not self.may_read():
            return False
        spread = cloud.survey(self.a > 0, self.b > 0, may_read=True).spread
        return not ((spread > FLOAT32_OUTLIERS * self.reg) & (self.reg > 0)).any()
