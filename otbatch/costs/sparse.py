"""Large clouds whose passes a tuned engine runs. It leaves out the pairs that carry no mass.

A truncated kernel can converge to a wrong answer with a tiny error, so what is left out is bounded
over all pairs. A sum of m terms keeps those whose exponents are within ``log(20 m / tol)`` of its
largest. So every sum, in any iteration, output or derivative, has lost less than ``tol / 20`` of
itself. For signed values, or several channels, that share is of the same sum over the values'
largest sizes, each taken as at least their mean.

With Numba, every large cloud that reaches the torch engine gets these sums, at any ``reg``.
"""

import copy
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.memory import working_set
from ..core.precision import DEFAULT_TOL, LIMITS, divide, positive, zero_nonfinite
from ..core.problem import Problem
from .base import CellGraph, CostGradients, Kernel, Logits, LogSumExp, Passes, Term, Wanted
from .cloud import Cloud
from .coarse import compact_cells
from .stored import exponents
from .streamed import Streamed, StreamedKernel

MOST_AXES = 8  # in more, boxes rule out few pairs, and cubes pool few points

_DROPPED = 0.05  # the most that a sum may lose, as a share of tol
# A system on this many cells, times the cube root of the columns, takes about an iteration to
# factorise.
_CELLS = 28
_POINT_ROUNDING = 3e-5  # over the root of reg: it moves a typical entry by about tol


class Sparse(Streamed):
    """One sample's clouds.

    Each sum leaves out only what is small against its own largest term. So a light bin's sum is as
    exact as a heavy one's, and the solver need not know of the truncation.

    Args:
        is_fine: Whether the kernel is to have a ``cell_graph``.
    """

    def __init__(self, cloud: Cloud, problem: Problem, passes: Passes, is_fine: bool) -> None:
        super().__init__(cloud)
        settings, self._is_fine = problem.settings, is_fine
        sides = (settings.widen(weights[0]) for weights in (problem.b, problem.a))
        self._shares = [zero_nonfinite(weights / weights.sum()) for weights in sides]
        """For each direction, the weights that it sums over, at unit mass."""
        self._cells: Tensor | None = None
        self._dropped = _DROPPED * min(settings.trial_tol(), DEFAULT_TOL[settings.dtype])
        dtype = torch.float32 if _fits_float32(cloud, problem) else torch.float64
        self._passes_in = functools.partial(passes, cloud.x[0], cloud.y[0], cloud.metric)
        self._passes = self._passes_in(dtype)
        self._is_wide = dtype == torch.float64

    def widened(self) -> "Sparse":
        return self if self._is_wide else self._in_float64

    @functools.cached_property
    def _in_float64(self) -> "Sparse":
        """The same clouds with float64 entries, which a linear system needs.

        If the plan splits into blocks, float32 entries make that system inconsistent. Its solution
        then grows without bound along the constants that the blocks leave free.
        """
        wide = copy.copy(self)
        wide._passes, wide._is_wide = self._passes_in(torch.float64), True
        return wide

    def footprint(self) -> int:
        return working_set(self.cloud.x)  # so that it is alone in its chunk

    def _logits(self, h: Tensor, reg: Tensor) -> Logits:
        h = h.flatten().nan_to_num(-math.inf, -math.inf, -math.inf)
        return Logits(h, float(1 / reg), depth=math.log(len(h) / self._dropped))

    def logsumexp(self, reg: Tensor, for_balanced_iterations: bool = False) -> LogSumExp:
        return _SparseLogSumExp(self, reg)

    def kernel(self, f: Tensor, g: Tensor, reg: Tensor) -> Kernel:
        return _SparseKernel(self, f, g, reg)

    def sums(
        self,
        reg: Tensor,
        h: Tensor,
        values: Tensor | None = None,
        transpose: bool = False,
        power: int = 0,
        offsets: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As ``Pass.sums``, for values of any size. They are 1 if there are none."""
        finite, log_sizes = torch.ones_like(h)[None], torch.zeros_like(h)
        if values is not None:
            # A large value can make a pair count, so its size goes into h. Signed values pass
            # through zero, so no size counts as less than their mean.
            finite = zero_nonfinite(values)
            sizes = finite.abs().amax(0)
            sizes = sizes.maximum(sizes.sum() * self._shares[transpose])
            finite, log_sizes = divide(finite, sizes), sizes.log()
        logits = self._logits(h + log_sizes, reg)
        peaks, sums = self._passes[transpose].sums(logits, finite, power, offsets)
        if values is not None:  # as in a dense product, one undefined value spoils its channel
            sums = sums.where(values.isfinite().all(-1, keepdim=True), math.nan)
        return peaks, sums

    def mean_costs(self, g: Tensor, b: Tensor, reg: Tensor) -> Tensor:
        h = g[0] / reg + b[0].log()
        _, totals = self.sums(reg, h)
        only_costs = h.new_zeros(self.cloud.x.shape[1]), torch.zeros_like(h)
        _, logs = self.sums(reg, h, power=1, offsets=only_costs)
        return (-reg * divide(logs, totals)).clamp_min_(0)

    def cell_graph(self, reg: Tensor, h: Tensor, masses: Tensor) -> CellGraph | None:
        """None if it would not pay. The rows couple no more modes than their number."""
        count = round(_CELLS * h.numel() ** (1 / 3))
        if not self._is_fine or masses.numel() < count:
            return None
        if self._cells is None:
            self._cells = compact_cells(self.cloud.y[0], self._shares[0] > 0, float(reg), count)
        logits = self._logits(h, reg)
        return CellGraph(self._cells, self._passes[0].flows(logits, masses.flatten(), self._cells))

    def best_columns(self, h: Tensor, reg: Tensor, k: int) -> tuple[Tensor, Tensor]:
        logits = self._logits(h, reg)
        log_shares, columns = self._passes[0].best_columns(logits, k)
        log_shares, order = log_shares.nan_to_num_(-math.inf, -math.inf, -math.inf).sort(-1, True)
        columns = columns.gather(-1, order)
        # If fewer than k columns have mass, the list goes on with the others.
        empty = logits.h.isneginf().nonzero()[:, 0]
        with_mass = min(k, len(logits.h) - len(empty))
        columns[:, with_mass:] = empty[: k - with_mass]
        return log_shares[None], columns[None]

    def draw_columns(self, h: Tensor, reg: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
        logits = self._logits(h, reg)
        return self._passes[0].draw_columns(logits, rows[0], uniforms[0, :, 0])[None]


def _fits_float32(cloud: Cloud, problem: Problem) -> bool:
    """Whether float32 holds the points, as it may not those of a grid or on a sphere."""
    if problem.settings.dtype != torch.float32:
        return False
    rounding = max((points - points.float()).abs().max() for points in (cloud.x, cloud.y))
    return bool(rounding**2 <= _POINT_ROUNDING**2 * problem.reg)


class _SparseLogSumExp(LogSumExp):
    def __init__(self, cost: Sparse, reg: Tensor) -> None:
        self._cost, self._reg = cost, reg

    def __call__(self, h: Tensor, transpose: bool = False) -> Tensor:
        peaks, sums = self._cost.sums(self._reg, h[0], transpose=transpose)
        return positive(sums).log_().add_(peaks).clamp_min_(torch.finfo(h.dtype).min / 4)


class _SparseKernel(StreamedKernel):
    def __init__(self, cost: Sparse, f: Tensor, g: Tensor, reg: Tensor) -> None:
        super().__init__(cost.cloud, f, g, reg)
        self._cost = cost
        self._exponents = exponents(f, reg)[0, 0], exponents(g, reg)[0, 0]

    def product(self, values: Tensor, power: int = 0, transpose: bool = False) -> Tensor:
        own, other = reversed(self._exponents) if transpose else self._exponents
        offsets = (zero_nonfinite(own), zero_nonfinite(other)) if power else None
        peaks, sums = self._cost.sums(self._reg, other, values[0], transpose, power, offsets)
        return ((own + peaks).clamp_max(LIMITS[own.dtype].depth).exp() * sums)[None]

    def cell_graph(self, b: Tensor, masses: Tensor) -> CellGraph | None:
        return self._cost.cell_graph(self._reg, self._exponents[1] + b.log(), masses)

    def pullback(self, terms: Sequence[Term], wanted: Wanted) -> CostGradients:
        if self._cloud.metric != "sqeuclidean":
            return super().pullback(terms, wanted)
        x, y = self._cloud.x - self._cloud.origin, self._cloud.y - self._cloud.origin
        swapped = [Term(power, right, left) for power, left, right in terms]
        return (
            self._gradient_in_points(terms, x, y, False) if wanted[0] else None,
            self._gradient_in_points(swapped, y, x, True) if wanted[1] else None,
        )

    def _gradient_in_points(
        self, terms: Sequence[Term], x: Tensor, y: Tensor, transpose: bool
    ) -> Tensor:
        """``2 sum_j W_ij (x_i - y_j)``, from the products of the gradient W with 1 and y."""
        features = torch.cat([torch.ones_like(y[..., :1]), y], -1).mT[:, None]
        total = x.new_zeros(x.shape[0], x.shape[2] + 1, x.shape[1])
        for power, left, right in terms:
            sums = self.product((right[:, :, None] * features).flatten(1, 2), power, transpose)
            total += (left[:, :, None] * sums.unflatten(1, (left.shape[1], -1))).sum(1)
        return 2 * (total[:, :1].mT * x - total[:, 1:].mT)
