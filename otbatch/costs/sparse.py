"""Clouds at a fine blur, where nearly all pairs carry no mass. Their passes leave those out."""

import math

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import DEFAULT_TOL, zero_nonfinite
from ..core.problem import Problem
from .base import CellGraph, Kernel, Truncate, Truncation
from .cloud import Cloud
from .streamed import Reducing, ReducingKernel

MOST_AXES = 3  # in more, cells rule out few pairs

_DROPPED = 0.05  # the most that a sum may lose, as a share of tol
_MARGIN = 5.0  # nats by which the columns' exponents may move apart before the next search
# A system on this many cells, times the cube root of the columns, takes about an iteration to
# factorise.
_CELLS = 28
_BIT = math.log(2)


class _Direction:
    """Sums over one side's points, which stay exact however their exponents change."""

    def __init__(self, truncation: Truncation, weights: Tensor, dropped: float) -> None:
        self.truncation, self.shares = truncation, zero_nonfinite(weights / weights.sum())
        self._depth = math.log(len(weights) / dropped) + _MARGIN
        self.anchor = torch.zeros_like(weights)
        """The exponents of the last search, less their largest. The entries have absorbed them."""
        self._reg = math.nan  # of the last search; none has run yet

    def cover(self, exponents: Tensor, reg: float) -> Tensor:
        """Search again unless the entries at hand hold the large terms of these exponents.

        Return how far they are above the anchor's, at most.
        """
        if reg == self._reg:
            drift = exponents - self.anchor  # NaN where both are -inf
            highest = drift.nan_to_num(-math.inf, math.inf, -math.inf).max()
            lowest = drift.nan_to_num_(math.inf, math.inf, -math.inf).min()
            if highest - lowest <= _MARGIN:
                return highest
        exponents = exponents.nan_to_num(-math.inf, -math.inf, -math.inf)
        top = zero_nonfinite(exponents.max())
        self.anchor, self._reg = exponents - top, reg
        self.truncation.anchor(self.anchor / _BIT, 1 / (reg * _BIT), self._depth / _BIT)
        return top

    def relative(self, h: Tensor, top: Tensor) -> Tensor:
        """``exp(h)``, over what the entries have absorbed of it."""
        return zero_nonfinite((h - self.anchor - top).exp_())


class Sparse(Reducing):
    """One sample's clouds, with squared distances.

    Each direction has its own entries, so a light bin's sum is as exact as a heavy one's.
    """

    def __init__(self, cloud: Cloud, problem: Problem, truncate: Truncate) -> None:
        super().__init__(cloud)
        settings = problem.settings
        dropped = _DROPPED * min(settings.trial_tol(), DEFAULT_TOL[settings.dtype])
        to_rows, to_columns = truncate(cloud.x[0], cloud.y[0], settings.dtype)
        self._directions = {
            False: _Direction(to_rows, settings.widen(problem.b[0]), dropped),
            True: _Direction(to_columns, settings.widen(problem.a[0]), dropped),
        }

    def footprint(self) -> int:
        return working_set(self.cloud.x)  # so that it is alone in its chunk

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return _SparseKernel(self, f, g, reg)

    def sums(
        self,
        reg: Tensor,
        h: Tensor,
        values: Tensor | None,
        transpose: bool,
        power: int = 0,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        direction, h = self._directions[transpose], h[0, 0]
        if values is None:
            top = direction.cover(h, float(reg))
            scaled = direction.relative(h, top)[None]
        else:
            # Signed values pass through zero. What is dropped counts against their mean size.
            finite = zero_nonfinite(values[0])
            sizes = finite.abs().amax(0)
            sizes = sizes.maximum(direction.shares * sizes.sum())
            exponents = h + sizes.log()
            top = direction.cover(exponents, float(reg))
            scaled = (finite / sizes).where(sizes > 0, 0) * direction.relative(exponents, top)
        offsets = self._offsets(h, transpose, rows) if power else None
        peaks, sums = direction.truncation.sums(scaled, power, offsets)
        if power:
            sums = sums * _BIT**power
        if values is not None:  # as in a dense product, one undefined value spoils its channel
            sums = sums.where(values[0].isfinite().all(-1, keepdim=True), math.nan)
        return (peaks * _BIT + top)[None, None], sums[None]

    def _offsets(self, h: Tensor, transpose: bool, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """What each side adds to an entry's stored exponent, in bits, for its power in a sum."""
        anchor = self._directions[transpose].anchor
        if rows is None:
            points = self.cloud.y if transpose else self.cloud.x
            own, others = h.new_zeros(points.shape[1]), -anchor
        else:
            own, others = rows[0, 0], h - anchor
        return zero_nonfinite(own / _BIT), zero_nonfinite(others / _BIT)

    def cell_graph(self, reg: Tensor, h: Tensor, masses: Tensor) -> CellGraph:
        direction = self._directions[False]
        values = direction.relative(h, direction.cover(h, float(reg)))
        return direction.truncation.flows(values, masses, round(_CELLS * len(h) ** (1 / 3)))


class _SparseKernel(ReducingKernel):
    cost: Sparse

    def cell_graph(self, b: Tensor, masses: Tensor) -> CellGraph:
        return self.cost.cell_graph(self.reg, (self.columns + b.log()).flatten(), masses.flatten())
