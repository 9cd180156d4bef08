"""The Jacobian of an iteration as dense matrices, and the solution of its linear system.

A large problem is factorised on cells of neighbouring bins. That is only a preconditioner, but it
holds the slow modes, in which whole clusters trade mass.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...core.memory import working_set
from ...core.precision import invert, positive, zero_nonfinite
from .chunk import UNREACHED, BarycenterChunk

MOST_CELLS = 256
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples spread most evenly, modulo 1


def _cost_tiles(chunk: BarycenterChunk) -> Iterator[tuple[slice, Tensor]]:
    """Slices of the rows, and their costs (B or 1, 1, rows, n)."""
    histograms = chunk.log_histograms
    height = max(1, working_set(histograms) // (4 * histograms.numel()))
    for start in range(0, histograms.shape[-1], height):
        rows = slice(start, start + height)
        costs = chunk.cost_rows(rows).nan_to_num(math.inf, math.inf)
        yield rows, costs.reshape(-1, 1, *costs.shape[-2:])


def cells_of(chunk: BarycenterChunk) -> Tensor:
    """Each bin's cell (B, 1, n): that of the nearest of some evenly scattered centres."""
    samples, _, bins = chunk.log_histograms.shape
    cells = torch.arange(bins, device=chunk.reg.device)
    if bins > MOST_CELLS:
        centres = (cells.to(chunk.reg.dtype) * _GOLDEN_RATIO).frac().argsort()[:MOST_CELLS]
        cells = torch.cat([costs[..., centres].argmin(-1) for _, costs in _cost_tiles(chunk)], -1)
    return cells.expand(samples, 1, bins)


class Factorisation:
    """A direct solver of ``(1 + ridge + slack) step = J step + right``, at the iterate ``x``.

    Each ``g_k = y_k + d`` follows from the change of the log barycenter, which is solved for first.

    Args:
        barycenter: (B, 1, n), of unit mass.
        ridge: (B, 1, 1).
        slack: (B, 1, n). It is on ``d`` only.
    """

    def __init__(
        self,
        chunk: BarycenterChunk,
        x: Tensor,
        barycenter: Tensor,
        cells: Tensor,
        ridge: Tensor,
        slack: Tensor,
    ) -> None:
        self._chunk, self._cells = chunk, cells
        self._count = min(MOST_CELLS, x.shape[-1])
        self.is_exact = self._count == x.shape[-1]
        masses = barycenter + torch.finfo(x.dtype).eps ** 2
        self._shares = masses / self._spread(self._sums(masses))
        identity = torch.eye(self._count, dtype=x.dtype, device=x.device)

        to_columns, log_sums = zip(*self._row_plans(x[:, :-1] + x[:, -1:]), strict=True)
        sent = chunk.log_histograms - torch.cat(log_sums, -1)
        to_rows = self._cell_means(sent)
        round_trips = to_rows @ torch.cat(to_columns, -2)
        # The g_k can trade constants, which move no plan. The last term fixes those.
        constants = self._sums(barycenter)[:, None]
        self._to_g = invert((1 + ridge[..., None]) * identity - round_trips + constants)
        weights = chunk.weights / (1 + chunk.prior_weight)
        self._returns = weights[..., None] * (round_trips @ self._to_g)
        self._feedback = self._returns.sum(1)
        if not chunk.debias:
            self._to_change = invert(identity + self._feedback)
            return

        halves = self._sums(self._cell_means(x[:, -1:]))[:, 0] / 2
        prior_share = chunk.prior_weight / (1 + chunk.prior_weight)
        diagonal = self._sums(self._shares * slack) + ridge + prior_share / 2
        self._to_d = invert(halves + diagonal * identity)
        self._from_d = (1 + ridge - prior_share) * self._to_d
        self._from_mean = identity + self._from_d / 2
        self._to_change = invert(identity + self._from_mean @ self._feedback)

    def _sums(self, values: Tensor) -> Tensor:
        """Over each cell: (B, ..., n) to (B, ..., cells)."""
        if self.is_exact:
            return values
        cells = self._cells if values.ndim == 3 else self._cells[:, None]
        sums = values.new_zeros(*values.shape[:-1], self._count)
        return sums.scatter_add_(-1, cells.expand_as(values), values)

    def _spread(self, values: Tensor) -> Tensor:
        """Give each bin the value of its cell: (B, k, cells) to (B, k, n)."""
        return values.gather(-1, self._cells.expand(-1, values.shape[1], -1))

    def _softmaxes(self, h: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Tiles of ``softmax(h - C / reg)``, and the log-sum-exp of each of their rows."""
        least = 2 * math.log(torch.finfo(h.dtype).eps)  # subnormal numbers would slow the products
        reg = self._chunk.reg[..., None]
        for rows, costs in _cost_tiles(self._chunk):
            exponents = torch.addcdiv(h[:, :, None], costs, reg, value=-1)
            peaks = exponents.amax(-1, keepdim=True).clamp_min_(UNREACHED)
            terms = exponents.sub_(peaks).clamp_min_(least - 1).exp_()
            sums = torch.threshold_(terms, math.exp(least), 0.0).sum(-1, keepdim=True)
            yield (
                rows,
                terms.div_(positive(sums)),
                (peaks + sums.log()).clamp_min_(UNREACHED)[..., 0],
            )

    def _row_plans(self, h: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Tiles of the share that each row sends to each cell, and the rows' log-sum-exps."""
        return ((self._sums(shares), log_sums) for _, shares, log_sums in self._softmaxes(h))

    def _cell_means(self, h: Tensor) -> Tensor:
        """The mean over each cell's rows of ``softmax(h - C / reg)``: (B, k, cells, n)."""
        samples, count, bins = h.shape
        firsts = self._count * torch.arange(samples * count, device=h.device).view(
            samples, count, 1
        )
        means = h.new_zeros(samples * count * self._count, bins)
        for rows, shares, _ in self._softmaxes(h):
            shares.mul_(self._shares[:, :, rows, None])
            means.index_add_(0, (firsts + self._cells[:, :, rows]).flatten(), shares.flatten(0, 2))
        return means.view(samples, count, self._count, bins)

    def solve(self, right: Tensor) -> Tensor:
        """The step. What varies within a cell gets the plain step, which is ``right`` itself."""
        means = self._sums(self._shares * right)
        right_y, right_d = means[:, :-1, :, None], means[:, -1, :, None]
        own_mean = -(self._returns @ right_y).sum(1)
        if self._chunk.debias:
            change = self._to_change @ (self._from_mean @ own_mean + self._from_d @ right_d)
            in_d = self._to_d @ (right_d + (own_mean - self._feedback @ change) / 2)
        else:
            change, in_d = self._to_change @ own_mean, torch.zeros_like(right_d)
        in_g = self._to_g @ (right_y + change[:, None])
        step = self._spread(torch.cat([in_g[..., 0] - in_d.mT, in_d.mT], 1))
        return zero_nonfinite(step + (right - self._spread(means)))
