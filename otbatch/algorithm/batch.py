"""A problem with one flat batch dimension, cut into chunks of bounded memory.

This lives inside the custom operators. Only there may an expanded tensor be collapsed: outside,
that would corrupt its gradient.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.problem import Problem, Settings
from ..core.ranks import ranks_of
from ..costs import Cost
from ..costs.base import Passes
from ..costs.description import Request, cost_class

Samples = slice | Tensor

_VECTORS = 24  # per side and sample, that the solver holds at once; most are Anderson's history
_SYSTEM_COPIES = 3  # of the plan and of its system's matrix, while that is formed and factorised
_FEW_CHUNKS = 4  # so many lean chunks take about the launches of one that is iterated


def collapse(tensor: Tensor, batch_ndim: int) -> Tensor:
    """Undo ``expand`` along the batch dimensions."""
    for dim, stride in enumerate(tensor.stride()[:batch_ndim]):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def flatten(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast the batch dimensions to ``shape``, and merge them."""
    own = tensor.shape
    if not shape:
        return tensor.unsqueeze(0)
    if len(shape) == 1:
        return tensor if own[0] == shape[0] else tensor.expand(*shape, *own[1:])
    rest = own[len(shape) :]
    return tensor.expand(shape + rest).reshape(math.prod(shape), *rest)


@dataclass
class Table:
    """A tensor that samples may share."""

    entries: Tensor
    is_whole: bool
    """Whether sample s has entry s."""
    index: Tensor | None = None
    """Each sample's entry. It is None if the table is whole, or has a single entry."""

    @staticmethod
    def of(tensor: Tensor, shape: tuple[int, ...]) -> "Table":
        own = tensor.shape[: len(shape)]
        entries, is_whole = flatten(tensor, own), own == shape
        if is_whole or entries.shape[0] == 1:
            return Table(entries, is_whole)
        index = torch.arange(entries.shape[0], device=tensor.device).view(own)
        return Table(entries, False, flatten(index, shape))

    def select(self, samples: Samples) -> "Table":
        if self.index is not None:
            return Table(self.entries, False, self.index[samples])
        if self.is_whole and isinstance(samples, slice):
            return Table(self.entries[samples], True)
        if len(self.entries) == 1:
            return Table(self.entries, False)
        assert isinstance(samples, Tensor)
        return Table(self.entries, False, samples)

    def gather(self) -> Tensor:
        """One entry per sample, or a single one if all share it."""
        return self.entries if self.index is None else self.entries.index_select(0, self.index)

    def add(self, values: Tensor) -> None:
        """Give each sample's values to its entry. A single entry may be given their sum."""
        if self.is_whole:
            self.entries.copy_(values)
        elif self.index is None:
            self.entries.add_(values.sum(0, keepdim=True))
        else:
            self.entries.index_add_(0, self.index, values.to(self.entries.dtype))


Targets = Sequence[Table | None]
"""Where gradients go; None for those that are not wanted.

A table that samples share starts at zero and sums them. A whole one starts uninitialised, which
saves a pass over it, so every sample must be written.
"""


class Chunk(NamedTuple):
    """Samples that are worked on together: few enough to fit ``core.memory.working_set``.

    They share one *form* of their cost, which is one way to apply its kernel; see ``costs``.
    """

    cost: Cost
    a: Tensor
    b: Tensor
    reg: Tensor
    settings: Settings

    def wide(self) -> "Chunk":
        """The same, with products in the working dtype."""
        return self._replace(cost=self.cost.widened())


@dataclass
class Batch:
    """All the samples of a call."""

    x: Table | None
    y: Table | None
    a: Tensor
    b: Tensor
    reg: Tensor
    settings: Settings
    passes: Passes | None = None
    in_float32: bool = False
    """Whether its chunks get forms with float32 products, where there are any."""
    is_lean: bool = False
    """As in ``Route``. Its chunks then have a GPU's size on every device."""

    @staticmethod
    def of(problem: Problem, shape: tuple[int, ...]) -> "Batch":
        x, y, a, b, reg, settings = problem
        return Batch(
            None if x is None else Table.of(collapse(x, len(shape)), shape),
            None if y is None else Table.of(collapse(y, len(shape)), shape),
            flatten(a, shape),
            flatten(b, shape),
            flatten(reg, shape),
            settings,
        )

    def __len__(self) -> int:
        return self.a.shape[0]

    @property
    def pairs(self) -> int:
        """The size of one sample's cost, on the rank that has the most of it."""
        return ranks_of(self.settings).most_rows(self.a.shape[1]) * self.b.shape[1]

    def is_huge(self) -> bool:
        """Whether the lean route would need more than a few chunks, each with its own launches.

        A dense sample takes about ``6 n m + 3 m^2`` numbers there. So the limit is some 450 samples
        of 256 x 256, or 25,000 of 32 x 32. A larger batch is iterated instead, and agrees with a
        smaller one within ``tol``.
        """
        footprint = self._vectors() + self._stored_cost() + self._system()
        return len(self) * footprint > _FEW_CHUNKS * working_set(self.a, is_lean=True)

    def _vectors(self) -> int:
        """This and the next two count the numbers that are held for each sample."""
        return _VECTORS * (self.a.shape[1] + self.b.shape[1])

    def _stored_cost(self) -> int:
        shapes = (table.entries.shape[1:] for table in (self.x, self.y) if table)
        return 2 * self.pairs + sum(map(math.prod, shapes))

    def _system(self) -> int:
        return _SYSTEM_COPIES * (self.pairs + self.b.shape[1] ** 2)

    def may_hand_on(self) -> bool:
        return self.settings.may_hand_on(self.a.device)

    def select(self, samples: Samples) -> "Batch":
        x, y = (None if table is None else table.select(samples) for table in (self.x, self.y))
        return replace(self, x=x, y=y, a=self.a[samples], b=self.b[samples], reg=self.reg[samples])

    def gather(self) -> Problem:
        """The samples as a problem with one batch dimension."""
        x, y = (None if table is None else table.gather() for table in (self.x, self.y))
        return Problem(x, y, self.a, self.b, self.reg, self.settings)

    def slices(self, footprint: int, is_lean: bool) -> list[slice]:
        """Equal parts that fit the working set, if each sample holds this many numbers."""
        count = math.ceil(len(self) / max(1, working_set(self.a, is_lean) // footprint))
        size = math.ceil(len(self) / count)
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def chunks(
        self, stored: bool = False, factorises: bool = False, apart: bool = False, extra: int = 0
    ) -> Iterator[tuple[slice, Chunk]]:
        """Cut the batch up, and give each part the fastest exact form of its cost.

        Args:
            stored: Whether the form must hold a matrix for each sample.
            factorises: Whether the caller also factorises a system for each sample.
            apart: Whether samples that share a cost need their own gradients in it. A form for the
                whole batch would give only their sum.
            extra: How many more numbers the caller holds for each sample.
        """
        forms, widen = cost_class(self.settings), self.settings.widen
        ranks, device = ranks_of(self.settings), self.a.device  # all must cut and choose alike

        def request(part: Batch) -> Request:
            return Request(part.gather(), stored, self.passes, self.is_lean)

        def chunk_of(part: Batch) -> Chunk:
            cost = shared or forms.chunk_form(request(part))
            a, b, reg = widen(part.a), widen(part.b), widen(part.reg)
            if self.in_float32:
                cost = cost.in_float32(a, b, reg, self.settings)
            return Chunk(cost, a, b, reg, self.settings)

        shares_cost = all(len(table.entries) == 1 for table in (self.x, self.y) if table)
        may_share = shares_cost and not stored and not apart
        shared = forms.shared_form(request(self)) if may_share else None
        if not ranks.holds(shared is not None, device):
            shared = None
        footprint = self._vectors() + extra + (self._system() if factorises else 0)
        if self.is_lean:  # forming one sample's cost to measure it would double the launches
            footprint += self._stored_cost()
        elif len(self) > 1:  # a single sample is a chunk at any size, and its form may be costly
            footprint += chunk_of(self.select(slice(1))).cost.footprint()
            footprint = ranks.greatest(footprint, device)
        for samples in self.slices(footprint, self.is_lean):
            yield samples, chunk_of(self.select(samples))
