"""The torch engine's ``normalize``, and its first derivative.

A *step* is half an iteration: ``v = b / (u K)``, or ``u = a / (K v)``, where the plan is ``u K v``.
The steps of a *stage* share the kernel ``K``; see ``drift``. On a GPU the time goes with the number
of operations. So a step is a product and a division, and its reverse is three operations. The
inputs are not checked for bad samples either: the padding has no mass, every other bin has a
partner, and a bad value makes its sample's first scalings NaN, which every product passes on.

Vectors are (B, 1, size), and numbers (B, 1, 1).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import LIMITS, divide, is_finite, zero_nonfinite
from ...core.problem import Problem
from ...core.ranks import ALONE, ranks_of
from ..batch import Batch
from ..derivatives import Gradients, Needs
from ..reduction import reduce_halves
from .drift import longest_stage

_ROWS, _COLUMNS = 0, 1  # the sides
_MATRICES = 3  # of a sample's size, that a stage holds at once
_BITS = 1 / math.log(2)  # per unit of a natural logarithm; exp2 is the faster on some CPUs


class _Stage(NamedTuple):
    steps: range
    potentials: list[Tensor]
    """Each side's, in bits, that the kernel has absorbed. The first stage has none."""


def _sides(step: int) -> tuple[int, int]:
    """The side that this step reads, and the one that it updates."""
    return (_COLUMNS, _ROWS) if step % 2 else (_ROWS, _COLUMNS)


def chunks(batch: Batch, records: bool) -> Iterator[tuple[slice, Problem]]:
    """Cut the batch into parts that fit the working set, alike on all ranks."""
    bins = ranks_of(batch.settings).most_rows(batch.a.shape[1]) + batch.b.shape[1]
    footprint = _MATRICES * batch.pairs + _tape_length(batch.settings.n_iter, records) * bins
    for samples in batch.slices(footprint, is_lean=batch.settings.engine == "torch"):
        yield samples, batch.select(samples).gather()


def _tape_length(n_iter: int, records: bool) -> int:
    return 2 * n_iter + 1 if records else 2


class Normalization:
    """Runs all the iterations when it is built. One of its two methods can then be called once.

    Args:
        output: "plan" or "log_plan".
        needs: The gradients that ``pullback`` is to give, if it will be called.
    """

    def __init__(self, problem: Problem, output: str, needs: Needs | None = None) -> None:
        scores, _, a, b, temperature, settings = problem
        assert scores is not None
        self._settings, self._is_log, self._needs = settings, output == "log_plan", needs or Needs()
        self._ranks = ranks_of(settings), ALONE
        """Among which each side is divided."""
        self._has_wanted_sums = settings.weights == "any"
        self._sharpness = (
            1 / settings.known_reg
            if settings.known_reg
            else _inverse_or_nan(settings.widen(temperature))
        )
        self._bits_per_cost = -2 * _BITS * self._sharpness
        weights = [a[:, None], b[:, None]]
        if self._has_wanted_sums:
            weights, self._units = self._in_units_of_heaviest(weights)
        longest, *self._weights = longest_stage(weights[_ROWS], weights[_COLUMNS], settings)

        halves = a.new_empty((*a.shape, b.shape[1]), dtype=settings.working_dtype)
        torch.mul(scores.to(settings.dtype).expand_as(halves), -0.5, out=halves)
        self._cost, offsets, _ = reduce_halves(halves, a, b, settings, in_tiles=True)
        """Half of the reduced cost. Unless it is needed again, the kernel takes its memory."""
        self._row_offsets = offsets.mT
        self._depth = LIMITS[halves.dtype].depth * _BITS
        self._least_sum = halves.new_full((), 2**-self._depth)  # keeps 0 / 0 from an empty bin
        length = _tape_length(settings.n_iter, records=needs is not None)
        self._tapes = [halves.new_empty((length, *own.shape)) for own in self._weights]
        """For each step, the scalings of the side that it reads and the sums of the other."""
        self._stages: list[_Stage] = []
        self._run(2 * longest or 1)

    def _in_units_of_heaviest(self, weights: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The shares, which are NaN for a bad weight, and the units."""
        shares, units = [], []
        for ranks, given in zip(self._ranks, weights, strict=True):
            own = self._settings.widen(given)
            units.append(ranks.maximum(own.amax(-1, keepdim=True)))
            shares.append(divide(own.where(own >= 0, math.nan), units[-1]))
        return shares, units

    def _on_tape(self, side: int, step: int) -> Tensor:
        tape = self._tapes[side]
        return tape[step % len(tape)]

    def _total(self, side: int, partial_sums: Tensor) -> Tensor:
        """Complete, in place, a sum over the other side for each bin of this one."""
        if side == _COLUMNS and self._settings.group:
            partial_sums.copy_(self._ranks[_ROWS].sum(partial_sums))
        return partial_sums

    def _product(self, side: int, matrix: Tensor, values: Tensor, factor: int = 1) -> Tensor:
        """The matrix's product with values on the other side, times the factor."""
        facing = matrix if side == _COLUMNS else matrix.mT
        return self._total(side, self._least_sum.baddbmm(values, facing, beta=0, alpha=factor))

    # Forward

    def _run(self, steps_per_stage: int) -> None:
        self._end = end = 2 * self._settings.n_iter
        # The first step sees the rows' constants. It does not use their weights.
        first = torch.exp2(self._row_offsets * self._bits_per_cost, out=self._on_tape(_ROWS, 0))
        if self._has_wanted_sums:
            first.masked_fill_(self._weights[_ROWS] == 0, 0)
        keeps_cost = end > steps_per_stage or self._is_log or self._needs.reg
        for start in range(0, end, steps_per_stage):
            steps = range(start, min(start + steps_per_stage, end))
            self._stages.append(_Stage(steps, self._absorb(start) if start else []))
            if not start:
                self._kernel = torch.empty_like(self._cost) if keeps_cost else self._cost
            self._build_kernel(self._stages[-1])
            facing = self._kernel.mT, self._kernel
            for step in steps:
                source, side = _sides(step)
                scalings, sums = self._on_tape(source, step), self._on_tape(side, step)
                torch.baddbmm(self._least_sum, scalings, facing[side], out=sums)
                self._total(side, sums)
                torch.div(self._weights[side], sums, out=self._on_tape(side, step + 1))

    def _absorb(self, step: int) -> list[Tensor]:
        """The potentials of a stage that begins here. Each first sum has 1 as its largest term."""
        (source, side), earlier = _sides(step), self._stages[-1].potentials
        potential = -self._on_tape(source, step - 1).log2()
        if earlier:
            potential += earlier[source]
        log_masses = potential + self._on_tape(source, step).copy_(self._weights[source]).log2()
        exponents = torch.mul(self._cost, self._bits_per_cost, out=self._kernel)
        terms = (exponents if side == _ROWS else exponents.mT).add_(log_masses)
        if self._has_wanted_sums:  # a pair of empty bins may have any exponent
            terms.nan_to_num_(-math.inf, -math.inf, -math.inf)
        peaks = self._ranks[source].maximum(terms.amax(-1)[:, None])
        other = -zero_nonfinite(peaks)
        return [other, potential] if side == _ROWS else [potential, other]

    def _build_kernel(self, stage: _Stage) -> None:
        exponents = torch.mul(self._cost, self._bits_per_cost, out=self._kernel)
        if stage.potentials:
            exponents.add_(stage.potentials[_ROWS].mT).add_(stage.potentials[_COLUMNS])
        if self._has_wanted_sums:
            exponents.clamp_max_(self._depth)
        torch.threshold_(exponents, -self._depth, -math.inf).exp2_()  # subnormal numbers are slow

    def _last_scalings(self) -> tuple[Tensor, Tensor]:
        rows, columns = self._on_tape(_ROWS, self._end), self._on_tape(_COLUMNS, self._end - 1)
        return rows * self._units[_ROWS] if self._has_wanted_sums else rows, columns

    def write(self, out: Tensor) -> None:
        """Write the plan or its logarithm."""
        rows, columns = self._last_scalings()
        if not self._is_log:
            torch.mul(self._kernel.mul_(columns), rows.mT, out=out)
            return
        log_rows, log_columns = rows.log(), columns.log()
        if potentials := self._stages[-1].potentials:
            log_rows.add_(potentials[_ROWS], alpha=1 / _BITS)
            log_columns.add_(potentials[_COLUMNS], alpha=1 / _BITS)
        is_forbidden, limits = self._cost == math.inf, torch.finfo(out.dtype)
        logs = self._cost.mul_(-2 * self._sharpness).clamp_(limits.min, limits.max)
        logs.masked_fill_(is_forbidden, -math.inf)
        torch.add(logs.add_(log_columns), log_rows.mT, out=out)

    # Backward

    def pullback(self, cotangent: Tensor) -> Gradients:
        """The gradients of ``sum(cotangent * output)``, per sample. A bad sample's are 0."""
        needs, failed = self._needs, self._on_tape(_ROWS, self._end)[..., :1].isnan()
        self._in_weights = {
            side: torch.zeros_like(self._weights[side])
            for side, is_needed in ((_ROWS, needs.a), (_COLUMNS, needs.b))
            if is_needed
        }
        in_exponents = self._of_log_plan(cotangent) if self._is_log else self._of_plan(cotangent)
        # The gradients in the logarithms of each side's latest scalings
        in_logs = {
            _ROWS: in_exponents.sum(-1)[:, None],
            _COLUMNS: self._total(_COLUMNS, in_exponents.sum(-2, keepdim=True)),
        }
        if self._is_log:
            for side, in_weights in self._in_weights.items():
                in_weights += divide(in_logs[side], self._weights[side])
        for stage in reversed(self._stages):
            self._reverse(stage, in_logs, in_exponents)

        if self._settings.known_reg != 1:
            in_exponents.mul_(self._sharpness)
        in_scores = in_exponents.masked_fill_(failed, 0)
        in_a = self._in_given_weights(_ROWS, failed) if needs.a else None
        in_b = self._in_given_weights(_COLUMNS, failed) if needs.b else None
        in_reg = None
        if needs.reg:
            in_reg = self._in_temperature(in_scores, in_logs[_ROWS])
            in_reg = in_reg.masked_fill_(failed, 0)[:, 0, 0]
        return Gradients(x=in_scores, a=in_a, b=in_b, reg=in_reg)

    def _has_mass(self) -> Tensor:
        return (self._weights[_ROWS] > 0).mT & (self._weights[_COLUMNS] > 0)

    def _of_log_plan(self, cotangent: Tensor) -> Tensor:
        """The gradient in ``scores / temperature`` at fixed scalings."""
        is_ignored = self._cost == math.inf
        if self._has_wanted_sums:
            is_ignored |= ~self._has_mass()
        return cotangent.to(self._cost.dtype, copy=True).masked_fill_(is_ignored, 0)

    def _of_plan(self, cotangent: Tensor) -> Tensor:
        """The same for the plan. Where that is 0, the cotangent may be undefined."""
        if self._has_wanted_sums:
            cotangent = cotangent.where(self._has_mass() | is_finite(cotangent), 0)
        # This is `cotangent.where(kernel > 0, 0)` in one launch.
        weighted = torch.ops.aten.threshold_backward(cotangent, self._kernel, 0).mul_(self._kernel)
        (rows, columns), last = self._last_scalings(), self._stages[-1]
        if _ROWS in self._in_weights:
            in_rows = self._product(_ROWS, weighted, columns) * self._units[_ROWS]
            self._add_in_weights(_ROWS, in_rows, last, self._end)
        if _COLUMNS in self._in_weights:
            in_columns = self._product(_COLUMNS, weighted, rows)
            self._add_in_weights(_COLUMNS, in_columns, last, self._end - 1)
        return weighted.mul_(columns).mul_(rows.mT)

    def _add_in_weights(self, side: int, in_scalings: Tensor, stage: _Stage, step: int) -> None:
        """From the gradient in the scalings that this step reads."""
        if step > stage.steps.start:
            self._in_weights[side].addcdiv_(in_scalings, self._on_tape(side, step - 1))
        elif step:  # a later stage starts from the weights themselves
            self._in_weights[side].add_(in_scalings)

    def _reverse(self, stage: _Stage, in_logs: dict[int, Tensor], in_exponents: Tensor) -> None:
        """Each step adds the kernel times a term of rank one, whose factors it leaves on tape."""
        if stage is not self._stages[-1]:
            self._build_kernel(stage)
        for step in reversed(stage.steps):
            source, side = _sides(step)
            sums, scalings = self._on_tape(side, step), self._on_tape(source, step)
            minus_in_sums = torch.div(in_logs.pop(side), sums, out=sums)
            if step == 0 and not self._needs.reg:
                break
            in_scalings = self._product(source, self._kernel, minus_in_sums, factor=-1)
            if source in self._in_weights:
                self._add_in_weights(source, in_scalings, stage, step)
            if source in in_logs:  # the output depends on these scalings too
                in_logs[source].addcmul_(scalings, in_scalings)
            else:
                in_logs[source] = in_scalings.mul_(scalings)
        rows, columns = (tape[stage.steps.start : stage.steps.stop, :, 0] for tape in self._tapes)
        terms = rows.permute(1, 2, 0).bmm(columns.transpose(0, 1))
        in_exponents.addcmul_(terms, self._kernel, value=-1)

    def _in_given_weights(self, side: int, failed: Tensor) -> Tensor:
        shares, in_shares = self._weights[side], self._in_weights[side]
        if side == _COLUMNS:  # their total changes nothing, so the gradient along it is rounding
            along_total = (shares * in_shares).where(shares > 0, 0).sum(-1, keepdim=True)
            in_shares = in_shares - divide(along_total, shares.sum(-1, keepdim=True))
        return divide(in_shares, self._units[side]).masked_fill_(failed, 0)[:, 0]

    def _in_temperature(self, in_scores: Tensor, in_first_logs: Tensor) -> Tensor:
        """The columns' constants change nothing, and the rows' only the first scalings."""
        per_row = self._cost.nan_to_num_(0.0, 0.0, 0.0).mul_(in_scores).sum(-1)[:, None]
        per_row.addcmul_(in_first_logs * self._sharpness, zero_nonfinite(self._row_offsets))
        return self._ranks[_ROWS].sum(per_row.sum(-1, keepdim=True)) * (2 * self._sharpness)


def _inverse_or_nan(temperature: Tensor) -> Tensor:
    """NaN unless the temperature is positive and finite, which is when its logarithm is finite."""
    logs = temperature.log()
    return (logs - logs).add_(temperature).reciprocal_()[:, None, None]
