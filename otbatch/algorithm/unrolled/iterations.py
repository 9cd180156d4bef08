"""The textbook iterations of a chunk, in stages. The half-iterations of one stage share a kernel.

A bound on the potentials' drift fixes the stages in advance; see ``drift``. Where there is no
bound, each half-iteration is a stage, in the log domain. That goes for unbalanced iterations, costs
that are not stored, float64 weights that may not be read, a single iteration with weights, and the
first two iterations from a warm start.

Potentials are in units of ``reg`` here. Vectors are (B, 1, size), and numbers (B, 1, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import LIMITS, saturate, zero_nonfinite
from ...core.progress_log import ProgressLog
from ...core.status import FAILED
from ...costs.base import Kernel
from ..batch import Chunk
from ..marginals import Marginal, marginals
from ..over_rows import OverRows
from ..plan import usable_inputs
from ..reference import first_iterate
from ..screening import screen
from .drift import longest_stage
from .reduced import ReducedCost

_SETTLING = 4  # half-iterations, after which the drift from any start is bounded, on empty bins too


class UnrolledSide:
    """The rows or the columns, and their iterate."""

    def __init__(
        self,
        is_columns: bool,
        given: Tensor,
        active: Tensor,
        marginal: Marginal,
        reg: Tensor,
        over_rows: OverRows,
    ) -> None:
        self.is_columns, self.marginal, self._over_rows = is_columns, marginal, over_rows
        self.given, self.active = given[:, None], active.expand_as(given)[:, None]
        self.weights = self.given * self.active
        """Those of the bins that take part."""
        self.damping = marginal.in_units_of(reg).damping()
        self.offsets = torch.zeros_like(reg)
        """What ``ReducedCost`` has taken off the cost."""
        self.potential = torch.zeros_like(self.weights)
        self.scaling = torch.ones_like(self.weights)
        """``exp(potential - absorbed)``, for the potential in the last stage's kernel."""

    def total(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True) if self.is_columns else self._over_rows.total(values)

    def product(self, kernel: Kernel, values: Tensor, power: int = 0) -> Tensor:
        """The kernel's product with values on the other side."""
        if self.is_columns:
            return self._over_rows.kernel_product(kernel, values, power)
        return kernel.product(values, power)


class RecordedStep(NamedTuple):
    """A half-iteration, whose terms have the shares ``result * K * weighted``."""

    side: UnrolledSide
    """The side that it updates."""
    source: Tensor
    """The other side's scaling."""
    weighted: Tensor
    """That, times the other side's weights."""
    result: Tensor
    """The new scaling, before any damping."""


class KernelStage(NamedTuple):
    """The half-iterations that share a kernel."""

    f: Tensor
    """This and ``g`` are the potentials that the kernel has absorbed."""
    g: Tensor
    steps: list[RecordedStep]


class UnrolledIterations:
    """Runs all the iterations when it is built.

    Args:
        start: The first ``f``, if the start is warm.
        records: Whether to keep every stage and step for ``Reversal``, and not only the last stage.
    """

    def __init__(self, chunk: Chunk, start: Tensor | None, records: bool = False) -> None:
        self.cost, settings = chunk.cost, chunk.settings
        self._settings, self._records = settings, records
        self.over_rows = over_rows = OverRows(settings)
        has_drift_bound = chunk.cost.is_stored and settings.balanced()
        if has_drift_bound and start is None:
            self.cost = ReducedCost(chunk)
        screening = screen(self.cost, chunk.a, chunk.b, chunk.reg, settings, settings.may_read())
        self.status, self.failed = screening.status, (screening.status & FAILED) != 0
        a, b, reg = usable_inputs(chunk.a, chunk.b, chunk.reg, self.failed, settings)
        self.reg, self._depth = reg[:, None, None], LIMITS[reg.dtype].depth
        marginal_a, marginal_b = marginals(settings)
        self.rows = rows = UnrolledSide(
            False, a, screening.active_a, marginal_a, self.reg, over_rows
        )
        self.columns = UnrolledSide(True, b, screening.active_b, marginal_b, self.reg, over_rows)
        if isinstance(self.cost, ReducedCost):
            rows.offsets, self.columns.offsets = self.cost.row_offsets, self.cost.column_offsets
        longest, columns = 0, self.columns
        # After one iteration, an empty column's potential can be out of any range.
        if has_drift_bound and (settings.n_iter > 1 or settings.weights == "uniform"):
            longest, rows.weights, columns.weights = longest_stage(
                rows.weights, columns.weights, settings
            )

        f, is_warm = first_iterate(
            start, rows.weights[:, 0], reg[:, None], screening.spread, settings
        )
        self.is_warm = is_warm[:, None]
        first_f = (f[:, None] - rows.offsets.where(rows.weights > 0, 0)) / self.reg
        self.first_f = saturate(first_f, first_f.dtype)
        rows.potential = self.first_f
        self.stages: list[KernelStage] = []
        self._kernel: tuple[KernelStage, Kernel] | None = None
        self._run(longest)

    def other(self, side: UnrolledSide) -> UnrolledSide:
        return self.rows if side.is_columns else self.columns

    def kernel_of(self, stage: KernelStage) -> Kernel:
        """The stage's kernel. Only the latest one is kept, to bound the memory."""
        if self._kernel is None or self._kernel[0] is not stage:
            self._kernel = None
            f = (stage.f * self.reg).where(self.rows.active, math.inf)
            g = (stage.g * self.reg).where(self.columns.active, math.inf)
            self._kernel = stage, self.cost.kernel(f[:, 0], g[:, 0], self.reg[:, 0, 0])
        return self._kernel[1]

    def in_cost_units(self, side: UnrolledSide) -> Tensor:
        """The side's potential for the whole cost, which is +inf on the bins that take no part."""
        return (side.potential * self.reg + side.offsets).where(side.active, math.inf)

    def soft_minima(self, side: UnrolledSide, weights: Tensor | None = None) -> Tensor:
        """The side's next potential before damping, from the log domain."""
        other, logsumexp = self.other(side), self.cost.logsumexp(self.reg[:, 0, 0])
        logs = (other.potential + (other.weights if weights is None else weights).log())[:, 0]
        sums = (
            self.over_rows.half_iteration(logsumexp, logs) if side.is_columns else logsumexp(logs)
        )
        return zero_nonfinite(-sums[:, None]).where(side.active, 0)

    def row_ratios(self) -> Tensor:
        """The plan's row sums over the weights."""
        rows = self.rows
        return rows.marginal.ratio(rows.potential * self.reg, self._depth) * rows.active

    def column_ratios(self, soft_minima: Tensor) -> Tensor:
        """The same for the columns, from their ``soft_minima``."""
        logs = (self.columns.potential - soft_minima).clamp_max(self._depth)
        return logs.exp() * self.columns.active

    def _run(self, longest: int) -> None:
        rows, done, count = self.rows, 0, 2 * self._settings.n_iter
        weights = rows.weights.where(self.is_warm, (rows.weights > 0).to(rows.weights.dtype))
        log = ProgressLog("Unrolled Sinkhorn", len(weights))
        while done < count:
            if log.is_due():
                log.write(len(weights), done // 2)
            if not self._records:
                self.stages.clear()
            if longest and (done >= _SETTLING or isinstance(self.cost, ReducedCost)):
                length = min(2 * longest, count - done)
                self._product_stage(length // 2, weights, is_first=done == 0)
            else:
                length, side = 1, rows if done % 2 else self.columns
                self._log_domain_stage(side, weights if side.is_columns else self.columns.weights)
            done, weights = done + length, rows.weights

    def _log_domain_stage(self, side: UnrolledSide, weights: Tensor) -> None:
        """A stage of one half-iteration."""
        other, absorbed = self.other(side), self.soft_minima(side, weights)
        other.scaling = torch.ones_like(weights)
        step = RecordedStep(side, other.scaling, weights, torch.ones_like(absorbed))
        f, g = (other.potential, absorbed) if side.is_columns else (absorbed, other.potential)
        self.stages.append(KernelStage(f, g, [step]))
        side.potential = side.damping * absorbed
        side.scaling = (side.potential - absorbed).clamp_max(self._depth).exp()

    def _product_stage(self, iterations: int, weights: Tensor, is_first: bool) -> None:
        """A stage of whole iterations. The first has the kernel of the reduced cost itself."""
        rows, columns = self.rows, self.columns
        f = torch.zeros_like(rows.potential) if is_first else rows.potential
        stage = KernelStage(f, columns.potential, [])
        self.stages.append(stage)
        kernel, least_sum = self.kernel_of(stage), math.exp(-self._depth)
        scaling = (rows.potential - f).exp()
        for _ in range(iterations):
            for side in (columns, rows):
                source, weighted = scaling, weights * scaling
                scaling = side.product(kernel, weighted).clamp_min_(least_sum).reciprocal_()
                side.scaling, weights = scaling, side.weights
                if self._records:
                    stage.steps.append(RecordedStep(side, source, weighted, scaling))
        rows.potential = (stage.f + rows.scaling.log()).where(rows.active, 0)
        columns.potential = (stage.g + columns.scaling.log()).where(columns.active, 0)
