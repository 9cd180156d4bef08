"""The derivative of the iterations: run them again, and then backwards, as products with vectors.

The second run keeps each iteration's scalings, and the reverse takes two more products an
iteration. Each half-iteration adds a term of rank one to a matrix R. A stage's gradient in the cost
is ``K R``, elementwise, plus the cotangent's own term in the last stage. So that gradient is formed
once a stage, and nothing of its size is kept for each iteration.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.precision import divide, zero_nonfinite
from ...costs.base import CostGradients, Term
from ...costs.stored import StoredKernel
from ..batch import Chunk
from ..derivatives import Gradients, Needs
from ..reference import has_gradient
from .iterations import KernelStage, UnrolledIterations, UnrolledSide


def _times_cost(term: Term, stage: KernelStage) -> list[Term]:
    """The term times ``C / reg``, which is ``f + g - log K``."""
    power, left, right = term
    lefts, rights = torch.cat([left * stage.f, left], -2), torch.cat([right, right * stage.g], -2)
    return [Term(power, lefts, rights), Term(power + 1, -left, right)]


class Reversal:
    """The vector-Jacobian product of one output of a chunk's iterations. It can be used once."""

    def __init__(self, chunk: Chunk, start: Tensor | None, needs: Needs) -> None:
        self._chunk, self._settings, self._needs = chunk, chunk.settings, needs
        self._iterations = iterations = UnrolledIterations(chunk, start, records=True)
        self._rows, self._columns, self._reg = iterations.rows, iterations.columns, iterations.reg
        self._last, self._over_rows = iterations.stages[-1], iterations.over_rows
        sides = self._rows, self._columns
        self._in_potential = {side: torch.zeros_like(side.weights) for side in sides}
        self._in_weights = {side: torch.zeros_like(side.weights) for side in sides}
        self._in_reg = torch.zeros_like(self._reg)
        self._in_cost: CostGradients = None, None
        self._terms: list[Term] = []
        """The gradient in ``C / reg`` at fixed potentials is these on the last kernel, plus
        ``_matrix``."""
        self._matrix: Tensor | None = None

    def pullback(
        self, output: str, cotangents: Sequence[Tensor], values: Tensor | None
    ) -> Gradients:
        """The gradients of ``sum(cotangents * output)``, per sample."""
        widened, in_values = [self._settings.widen(cotangent) for cotangent in cotangents], None
        if values is not None:
            in_values = self._apply(widened[0], values, output == "apply_transposed")
        else:
            getattr(self, f"_{output}")(*widened)
        for stage in reversed(self._iterations.stages):
            self._reverse(stage)

        # The first f is a constant in the cost's units.
        in_first_f = self._in_potential[self._rows]
        self._in_reg -= self._over_rows.dot(in_first_f, self._iterations.first_f) / self._reg
        in_a, in_b = self._in_given_weights() if self._needs.a or self._needs.b else (None, None)
        return Gradients(*self._in_cost, in_a, in_b, self._in_reg[:, 0, 0], in_values)

    # Each output's gradients at fixed potentials

    def _cotangent_of_loss(self, cotangent: Tensor) -> Tensor:
        return cotangent.masked_fill(self._iterations.failed, 0)[:, None, None]

    def _add_in_weights(self, side: UnrolledSide, in_weights: Tensor) -> None:
        """Add a gradient in the weights. The plan depends on a potential as on a log-weight."""
        self._in_weights[side] += in_weights
        self._in_potential[side] += (side.weights * in_weights).where(side.weights > 0, 0)

    def _add_weighted_sum(self, term: Term) -> tuple[Tensor, Tensor]:
        """Add ``sum(P * W)`` for the constant ``W = log(K)**power * (left' right)``.

        Return the products of ``P * log(K)**power`` with ``right`` and ``left``, over the weights.
        """
        rows, columns, kernel = self._rows, self._columns, self._iterations.kernel_of(self._last)
        left = rows.weights * rows.scaling * term.left
        right = columns.weights * columns.scaling * term.right
        to_rows = rows.scaling * rows.product(kernel, right, term.power)
        to_columns = columns.scaling * columns.product(kernel, left, term.power)
        self._add_in_weights(rows, (term.left * to_rows).sum(-2, keepdim=True))
        self._add_in_weights(columns, (term.right * to_columns).sum(-2, keepdim=True))
        self._terms.append(Term(term.power, -left, right))
        return to_rows, to_columns

    def _add_sum_over_bins(self, of_rows: Tensor, of_columns: Tensor) -> None:
        """``_add_weighted_sum`` for ``W = of_rows + of_columns``."""
        ones_a, ones_b = torch.ones_like(self._rows.weights), torch.ones_like(self._columns.weights)
        lefts = torch.cat([of_rows * ones_a, ones_a], -2)
        self._add_weighted_sum(Term(0, lefts, torch.cat([ones_b, of_columns * ones_b], -2)))

    def _plan_term(self, factor: Tensor) -> Term:
        rows, columns = self._rows, self._columns
        return Term(0, factor * rows.weights * rows.scaling, columns.weights * columns.scaling)

    def _linear(self, cotangent: Tensor) -> None:
        """``sum(P C)``, where C is ``reg (f + g - log K)`` plus the sides' offsets."""
        cotangent, rows, columns = self._cotangent_of_loss(cotangent), self._rows, self._columns
        whole = Term(0, cotangent * self._reg * rows.active, torch.ones_like(columns.weights))
        for term in _times_cost(whole, self._last):
            self._add_weighted_sum(term)
        self._add_sum_over_bins(cotangent * rows.offsets, cotangent * columns.offsets)
        self._terms.append(self._plan_term(cotangent * self._reg))
        if self._needs.reg:
            self._in_reg += self._against_cost([self._plan_term(cotangent)], self._last)

    def _regularized(self, cotangent: Tensor) -> None:
        """Its gradient in the plan is ``f + g``, plus the gradients of the penalties."""
        cotangent, iterations, reg = self._cotangent_of_loss(cotangent), self._iterations, self._reg
        rows, columns = self._rows, self._columns
        soft_minima = iterations.soft_minima(columns)
        f, g = (zero_nonfinite(iterations.in_cost_units(side)) for side in (rows, columns))
        if not rows.marginal.is_hard:  # the rows are optimal
            f = torch.zeros_like(f)
        if not columns.marginal.is_hard:
            g = g + (columns.potential - soft_minima) / columns.marginal.softness
        self._add_sum_over_bins(cotangent * f, cotangent * g)
        self._terms.append(self._plan_term(cotangent * reg))

        # At a fixed plan
        mass_a, mass_b = self._over_rows.total(rows.given), columns.given.sum(-1, keepdim=True)
        ratio_a, ratio_b = iterations.row_ratios(), iterations.column_ratios(soft_minima)
        for side, ratio, other_mass in ((rows, ratio_a, mass_b), (columns, ratio_b, mass_a)):
            penalty = 0 if side.marginal.is_hard else (1 - ratio) / side.marginal.softness
            self._in_weights[side] += cotangent * (reg * (other_mass - ratio) + penalty)
        entropy = self._over_rows.dot(rows.weights * ratio_a, rows.potential - 1)
        entropy = entropy + (columns.weights * ratio_b * columns.potential).sum(-1, keepdim=True)
        self._in_reg += cotangent * (entropy + mass_a * mass_b)

    def _potentials(self, cotangent_f: Tensor, cotangent_g: Tensor) -> None:
        cotangent_f = cotangent_f[:, None].where(self._rows.active, 0)
        cotangent_g = cotangent_g[:, None].where(self._columns.active, 0)
        self._in_potential = {
            self._rows: self._reg * cotangent_f,
            self._columns: self._reg * cotangent_g,
        }
        self._in_reg += self._over_rows.dot(cotangent_f, self._rows.potential)
        self._in_reg += (cotangent_g * self._columns.potential).sum(-1, keepdim=True)

    def _plan(self, cotangent: Tensor) -> None:
        rows, columns, kernel = self._rows, self._columns, self._iterations.kernel_of(self._last)
        assert isinstance(kernel, StoredKernel)
        # Where the plan is zero, a cotangent may be undefined, as that of its logarithm is.
        counts = kernel.matrix > 0
        if self._settings.weights != "uniform":
            counts &= ((rows.weights > 0).mT & (columns.weights > 0)) | cotangent.isfinite()
        weighted = cotangent.where(counts, 0).mul_(kernel.matrix)
        _, left, right = self._plan_term(torch.ones_like(self._reg))
        self._add_in_weights(rows, rows.scaling * (right @ weighted.mT))
        self._add_in_weights(columns, columns.scaling * self._over_rows.matmul(left, weighted))
        self._matrix = weighted.mul_(right).mul_(-left.mT)

    def _log_plan(self, cotangent: Tensor) -> None:
        rows, columns = self._rows, self._columns
        has_mass = (rows.weights > 0).mT & (columns.weights > 0)
        cotangent = cotangent.where(has_mass & self._iterations.cost.matrix().isfinite(), 0)
        row_sums, column_sums = cotangent.sum(-1)[:, None], self._over_rows.total(cotangent.mT).mT
        self._add_in_weights(rows, divide(row_sums, rows.weights))
        self._add_in_weights(columns, divide(column_sums, columns.weights))
        self._matrix = cotangent.neg_()

    def _apply(self, cotangent: Tensor, values: Tensor, transposed: bool) -> Tensor:
        """Return the gradient in the values."""
        rows, columns, values = self._rows, self._columns, self._settings.widen(values)
        left, right = (values.mT, cotangent.mT) if transposed else (cotangent.mT, values.mT)
        left = left.where(rows.active & ((rows.weights > 0) | left.isfinite()), 0)
        right = right.where(columns.active & ((columns.weights > 0) | right.isfinite()), 0)
        to_rows, to_columns = self._add_weighted_sum(Term(0, left, right))
        return (rows.weights * to_rows if transposed else columns.weights * to_columns).mT

    # Through the iterations

    def _reverse(self, stage: KernelStage) -> None:
        iterations, kernel = self._iterations, self._iterations.kernel_of(stage)
        lefts, rights = [], []
        for step in reversed(stage.steps):
            side, other = step.side, iterations.other(step.side)
            in_potential = self._in_potential.pop(side)
            if not side.marginal.is_hard:  # the stage is this step, whose damping depends on reg
                in_potential = in_potential * side.damping
                absorbed = stage.g if side.is_columns else stage.f
                in_log_damping = side.total(in_potential * absorbed)
                self._in_reg -= in_log_damping * side.damping * side.marginal.softness
            factors = in_potential * step.result
            in_weighted = other.product(kernel, factors)
            from_step = -step.weighted * in_weighted
            self._in_potential[other] = from_step.add_(self._in_potential.get(other, 0))
            if self._needs.a or self._needs.b:
                in_weights = step.source * in_weighted
                if step is iterations.stages[0].steps[0]:  # a cold start does not use the weights
                    in_weights = in_weights.where(iterations.is_warm, 0)
                self._in_weights[other] -= in_weights
            lefts.append(step.weighted if side.is_columns else factors)
            rights.append(factors if side.is_columns else step.weighted)
        self._add_stage_gradient(stage, Term(0, torch.cat(lefts, -2), torch.cat(rights, -2)))

    def _against_cost(self, terms: Sequence[Term], stage: KernelStage) -> Tensor:
        """The sum of the terms times ``C / reg``."""
        kernel, total = self._iterations.kernel_of(stage), torch.zeros_like(self._reg)
        for power, left, right in (part for term in terms for part in _times_cost(term, stage)):
            per_row = (left * kernel.product(right, power)).sum(-2, keepdim=True)
            total += self._over_rows.total(per_row)
        return total

    def _add_stage_gradient(self, stage: KernelStage, term: Term) -> None:
        """Add a stage's gradient in ``C / reg``. This is the last use of its kernel."""
        cost, reg, needs = self._iterations.cost, self._reg, self._needs
        terms, matrix = [term, *self._terms], self._matrix
        self._terms, self._matrix = [], None  # they go with the last stage, which comes first
        if needs.reg:
            self._in_reg -= self._against_cost(terms, stage) / reg
        if needs.reg and matrix is not None:
            row_sums = (matrix * zero_nonfinite(cost.matrix())).sum(-1)
            self._in_reg -= self._over_rows.total(row_sums)[:, None] / reg**2
        if not (needs.x or needs.y):
            return
        kernel, wanted = self._iterations.kernel_of(stage), (needs.x, needs.y)
        if matrix is None:
            terms = [term._replace(left=term.left / reg) for term in terms]
            gradients = kernel.pullback(terms, wanted)
        else:
            assert isinstance(kernel, StoredKernel)
            matrix.addcmul_(term.left.mT @ term.right, kernel.matrix)
            gradients = cost.pullback(matrix.div_(reg), wanted)
        in_x, in_y = (
            new if old is None or new is None else old.add_(new)
            for old, new in zip(self._in_cost, gradients, strict=True)
        )
        self._in_cost = in_x, in_y

    def _in_given_weights(self) -> tuple[Tensor, Tensor]:
        """The gradients in the weights as they were given."""
        rows, columns, chunk = self._rows, self._columns, self._chunk
        in_a, in_b = self._in_weights[rows][:, 0], self._in_weights[columns][:, 0]
        active_a, active_b = rows.active[:, 0], columns.active[:, 0]
        if not self._settings.balanced():
            solved = ~self._iterations.failed[:, None]
            counts_a = solved & has_gradient(chunk.a, active_a, chunk.b)
            counts_b = solved & has_gradient(chunk.b, active_b, self._over_rows.total(chunk.a))
            return in_a.where(counts_a, 0), in_b.where(counts_b, 0)
        # Through the rescaling of b
        b, mass = columns.weights[:, 0], self._over_rows.total(rows.weights[:, 0])
        mean = divide((b * in_b).where(b > 0, 0).sum(-1, keepdim=True), mass)
        in_b = (in_b - mean) * divide(mass, chunk.b.sum(-1, keepdim=True))
        return (in_a + mean).where(active_a, 0), in_b.where(active_b, 0)
