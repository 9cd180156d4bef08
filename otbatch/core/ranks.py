"""The processes among which a problem's rows are divided, and every message between them.

``sharding`` compares the ranks' arguments, and notes the group and each rank's number of rows in
``Settings``. The torch engine then runs unchanged: ``algorithm.over_rows`` takes each sum over the
rows, and ``Ranks`` combines it. Each rank holds its own rows, and repeats all the work on the
columns. A rank without rows has one empty bin.

**No branch may depend on a rank's own rows, not even on their number, if a message follows in
either arm.** Take the size from ``Ranks.most_rows``, and put a condition through ``Ranks.holds`` or
``Ranks.all``.

In backward, an output that all ranks hold gets the sum of their cotangents. The gradients in ``b``
and ``reg`` are then whole on each rank, and are divided by the number of ranks. Those in ``y`` are
partial, and ``replicated`` averages them.

**What is sent.** These are the all-reduces for each sample, with m columns and W ranks::

                                                       Messages   Most bytes from each rank
    An iteration on a balanced matrix, or on clouds    1          8 (m + 1)
    of up to 2^22 pairs a rank
    An unbalanced iteration, or one on larger clouds   2          8 (2 m + W + 1)
    A step of backward's linear system                 1          8 m

A solve has some 20 more for its checks, stages and stopping, and ``normalize`` some 15. The
gradient in ``y`` is sent once. A slow sample of up to 1024 columns is finished by factorisations,
forward or backward, each of which sends m x m numbers. ``f``, ``g``, ``log_plan`` and a gradient in
the weights first solve one more linear system. A divergence gathers ``x`` on every rank, or a dense
cost if that is learned. In its self terms, a message has twice as many numbers as that side has
points.

More ranks help while a rank's own work in an iteration outlasts its messages. With k messages of
latency L, a bandwidth B and a time c for each pair, that needs ``k (L / m + 16 / B) / c`` rows a
rank, since an all-reduce moves each byte about twice. With fewer rows the messages take the time,
though the ranks still divide the memory.
"""

import itertools
import math
import uuid
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .precision import zero_nonfinite
from .problem import Settings

# An operator cannot take a group as an argument, so it gets a key to this table.
_GROUPS: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


class Ranks:
    """What the ranks compute together. This base class is a lone process, with nothing to add."""

    size = 1

    def sum(self, values: Tensor) -> Tensor:
        """Over the ranks, entry by entry. Autograd can follow it."""
        return values

    def sums(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """``sum`` of each part (B, size), in one message."""
        return parts

    def maximum(self, values: Tensor) -> Tensor:
        """A NaN may come out as +inf."""
        return values

    def minimum(self, values: Tensor) -> Tensor:
        """A NaN may come out as -inf."""
        return values

    def any(self, flags: Tensor) -> Tensor:
        return flags

    def all(self, flags: Tensor) -> Tensor:
        return flags

    def holds(self, condition: bool, device: torch.device) -> bool:
        """``all`` for a condition on the host."""
        return condition

    def greatest(self, number: int, device: torch.device) -> int:
        """``maximum`` for a number on the host."""
        return number

    def peaks(self, logs: Tensor, log_total: Tensor) -> tuple[Tensor, Tensor]:
        """In one message, the ``maximum`` of ``logs`` and the log-sum-exp of a number (B, 1)."""
        return logs, log_total

    def logsumexp(self, logs: Tensor, peaks: Tensor, *addends: Tensor) -> tuple[Tensor, ...]:
        """That of ``logs`` (B, size), given their ``maximum``; and the ``sums`` of the addends."""
        return logs, *addends

    def most_rows(self, own: int) -> int:
        """Those of the rank that has the most, given this rank's."""
        return own

    def all_rows(self, own: int) -> int:
        return own

    def placed(self, values: Tensor, dim: int = -1) -> Tensor:
        """This rank's rows at their place among all the rows, with zeros for the others."""
        return values

    def gather(self, values: Tensor, dim: int = -1) -> Tensor:
        """All the ranks' rows, in order."""
        return self.sum(self.placed(values, dim))

    def own(self, values: Tensor, dim: int = -1) -> Tensor:
        """This rank's part of all the rows. If it has none, it gets one of zeros."""
        return values


class GroupRanks(Ranks):
    """The ranks of a process group, of which number r holds ``shards[r]`` rows."""

    def __init__(self, group: "dist.ProcessGroup", shards: tuple[int, ...]) -> None:
        self.group, self.size, self._shards = group, group.size(), shards

    def sum(self, values: Tensor) -> Tensor:
        return _Sum.apply(values, self.group)

    def sums(self, *parts: Tensor) -> tuple[Tensor, ...]:
        pieces = self.sum(torch.cat(parts, -1)).split([part.shape[-1] for part in parts], -1)
        return tuple(piece.to(part.dtype) for piece, part in zip(pieces, parts, strict=True))

    def maximum(self, values: Tensor) -> Tensor:
        if values.is_floating_point():  # the backends differ on whether a NaN wins
            values = values.nan_to_num(math.inf, math.inf, -math.inf)
        return _reduced(values, dist.ReduceOp.MAX, self.group)

    def minimum(self, values: Tensor) -> Tensor:
        return -self.maximum(-values)

    def any(self, flags: Tensor) -> Tensor:
        return self.maximum(flags.int()).bool()

    def all(self, flags: Tensor) -> Tensor:
        return ~self.any(~flags)

    def holds(self, condition: bool, device: torch.device) -> bool:
        return not self.greatest(int(not condition), device)

    def greatest(self, number: int, device: torch.device) -> int:
        return int(self.maximum(torch.tensor([number], device=device)))

    def peaks(self, logs: Tensor, log_total: Tensor) -> tuple[Tensor, Tensor]:
        slots = logs.new_full((len(logs), self.size), -math.inf)
        slots[:, self.group.rank()] = log_total[:, 0]
        peaks, slots = self.maximum(torch.cat([logs, slots], -1)).split_with_sizes(
            [logs.shape[-1], self.size], -1
        )
        return peaks, slots.logsumexp(-1, keepdim=True)

    def logsumexp(self, logs: Tensor, peaks: Tensor, *addends: Tensor) -> tuple[Tensor, ...]:
        peaks = peaks.nan_to_num(0.0, 0.0, 0.0)
        terms, *sums = self.sums((logs - peaks).exp_(), *addends)
        return terms.log().add_(peaks), *sums

    def most_rows(self, own: int) -> int:
        return max(1, *self._shards)

    def all_rows(self, own: int) -> int:
        return max(1, sum(self._shards))

    def _span(self) -> tuple[int, int]:
        """The place of this rank's first row, and how many it has."""
        rank = self.group.rank()
        return sum(self._shards[:rank]), self._shards[rank]

    def placed(self, values: Tensor, dim: int = -1) -> Tensor:
        start, count = self._span()
        after = self.all_rows(count) - start - count
        return _padded(values.narrow(dim, 0, count), dim, start, after)

    def own(self, values: Tensor, dim: int = -1) -> Tensor:
        start, count = self._span()
        return _padded(values.narrow(dim, start, count), dim, 0, int(count == 0))


ALONE = Ranks()


def ranks_of(settings: Settings) -> Ranks:
    return GroupRanks(group_of(settings), settings.shards) if settings.group else ALONE


def group_of(settings: Settings) -> "dist.ProcessGroup":
    if settings.group not in _GROUPS:
        raise RuntimeError(
            "This was solved across a process group that is gone, or in another process. Read the "
            "outputs of a Solution before it is saved or its group is destroyed."
        )
    return _GROUPS[settings.group]


def key_of(group: "dist.ProcessGroup") -> str:
    """For ``Settings.group``. No other process, and no later group, has the same one."""
    key = next((key for key, known in _GROUPS.items() if known is group), None) or uuid.uuid4().hex
    _GROUPS[key] = group
    return key


def divided_like(shards: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """This many rows, divided in the proportions of ``shards``."""
    starts = [0, *itertools.accumulate(shards[:-1])]
    bounds = [start * rows // max(1, sum(shards)) for start in starts] + [rows]
    return tuple(end - start for start, end in itertools.pairwise(bounds))


def nearest_to_zero(values: Tensor, counted: Tensor, dim: int, ranks: Ranks = ALONE) -> Tensor:
    """The detached number of least size in the range of the ``counted`` values along ``dim``.

    Subtracting it removes an offset that they share, and makes none of them larger. So, unlike a
    mean or one of the values, it never lets an outlier cost the others their digits.
    """
    low = values.detach().where(counted, math.inf).amin(dim, keepdim=True)
    high = values.detach().where(counted, -math.inf).amax(dim, keepdim=True)
    low, high = ranks.minimum(low), ranks.maximum(high)
    return zero_nonfinite(low.clamp_min(0) + high.clamp_max(0))


def replicated(values: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """What every rank has a copy of. Each copy gets the mean of their gradients."""
    return _Replicated.apply(values, group)


def _padded(values: Tensor, dim: int, before: int, after: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, 0) * (-dim - 1) + (before, after))


def _reduced(values: Tensor, operation: Any, group: "dist.ProcessGroup") -> Tensor:
    result = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, operation, group)
    return result


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return _reduced(values, dist.ReduceOp.SUM, group)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(cotangent, ctx.group), None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(cotangent / ctx.group.size(), ctx.group), None
