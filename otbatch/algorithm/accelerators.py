"""Ways to do better than the plain step. The loop undoes a proposal that makes things worse."""

from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import divide, solve_linear, zero_nonfinite
from .cells import CellSystem
from .iteration import Evaluation, Iteration
from .linearisation import kernel_at, newton_gradient, system_at
from .schedule import (
    FIRST_RADIUS,
    GROWTH,
    HISTORY,
    LEAST_RADIUS,
    PLATEAU_BIAS,
    PLATEAU_RIDGE,
    SHRINKAGE,
    newton_products,
)
from .spare import is_spare

_LEAST_RIDGE = 1e-13  # a balanced system without one is singular


class Accelerator(Protocol):
    is_newton: bool
    """Whether its steps are Newton's: few, dear, and far longer than plain ones."""
    needs_matrix: bool
    """Whether each sample must hold its own cost matrix."""

    def __init__(self, iteration: Iteration) -> None: ...

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The plain step's end and a better iterate, after the iteration at ``x``.

        Only the ``wanted`` samples (B, 1) will use the better one.
        """

    def forget(self, samples: Tensor) -> None:
        """These samples (B, 1) start a new stage."""


class History:
    """The last few plain steps of iterates ``like`` this (B, size), to extrapolate from."""

    def __init__(self, like: Tensor) -> None:
        samples, zeros = len(like), like.new_zeros
        self._ends, self._residuals = like.new_empty(2, HISTORY, *like.shape)
        self._gram = zeros(samples, HISTORY, HISTORY)
        self._count = 0
        # A slot that is out of use has so large a diagonal that it gets no weight.
        self._unused = torch.finfo(self._gram.dtype).max ** 0.25
        self._penalty = zeros(samples, HISTORY) + self._unused
        identity = torch.eye(HISTORY, dtype=self._gram.dtype, device=self._gram.device)
        self._ridge = 1 + PLATEAU_RIDGE * identity
        self._constraints = 1 + PLATEAU_BIAS * (identity - identity.roll(-1, 1))

    def forget(self, samples: Tensor) -> None:
        self._penalty.masked_fill_(samples, self._unused)

    def record(
        self, x: Tensor, correction: Tensor, root: Tensor, accepted: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The end of this plain step, and the mixture (B, 1, k) in which the residuals cancel.

        ``root`` weighs their entries. The first step has nothing to mix with.
        """
        slot, self._count = self._count % HISTORY, self._count + 1
        used = min(self._count, HISTORY)
        ends, residuals = self._ends[:used], self._residuals[:used]
        gram = self._gram[:, :used, :used]
        end = torch.sub(x, correction, out=ends[slot])
        residual = torch.mul(correction, root, out=residuals[slot])
        overlaps = (residual[:, None] @ residuals.permute(1, 2, 0))[:, 0]
        gram[:, slot], gram[:, :, slot] = overlaps, overlaps
        self._penalty[:, slot].fill_(1 / self._unused)  # not 0, lest a zero residual be singular
        self.forget(~accepted)
        if used == 1:
            return end, None

        system = gram * self._ridge[:used, :used]
        system.diagonal(dim1=1, dim2=2).add_(self._penalty[:, :used])
        constraint = self._constraints[slot, :used].expand_as(overlaps)
        mixture = solve_linear(system, constraint)[:, None]
        return end, mixture / mixture.sum(-1, keepdim=True)

    def mixed_end(self, mixture: Tensor) -> Tensor:
        return _mix(mixture, self._ends)


class Anderson(History):
    """Mix the last few plain steps so that their residuals cancel, within a trust region."""

    is_newton = False
    needs_matrix = False

    def __init__(self, iteration: Iteration) -> None:
        super().__init__(iteration.shares)
        self._root, self._taken = iteration.shares.sqrt(), torch.zeros_like(iteration.shares[:, :1])
        self._radius = self._taken + FIRST_RADIUS

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        end, mixture = self.record(x, evaluation.correction, self._root, accepted)
        if mixture is None:
            return end, end
        grown = self._radius.maximum(GROWTH * self._taken)
        self._radius = grown.where(accepted, self._taken.div_(SHRINKAGE).add_(LEAST_RADIUS))

        step = self._mixed_end(mixture, evaluation).sub_(end).nan_to_num_(0.0, 0.0, 0.0)
        size = step.abs().amax(-1, keepdim=True)
        self._taken = size.minimum(self._radius)
        return end, end.addcmul(step, self._radius / size.maximum(self._radius))

    def _mixed_end(self, mixture: Tensor, evaluation: Evaluation) -> Tensor:
        return self.mixed_end(mixture)


def _mix(mixture: Tensor, history: Tensor) -> Tensor:
    return (mixture @ history[: mixture.shape[-1]].transpose(0, 1))[:, 0]


class TwoLevel(Anderson):
    """What is left of the mixed residual is solved for on cells, where the form has them."""

    _PERIOD = 4  # steps for which one system serves
    # Times the error over the trust radius. It keeps the step of a nearly separate cell in bounds.
    _RIDGE = 0.1

    def __init__(self, iteration: Iteration) -> None:
        super().__init__(iteration)
        self._iteration, self._age = iteration, 0
        self._system: CellSystem | None = None

    def _mixed_end(self, mixture: Tensor, evaluation: Evaluation) -> Tensor:
        if self._age % self._PERIOD == 0:
            self._system = self._system_at(evaluation)
        self._age += 1
        end = super()._mixed_end(mixture, evaluation)
        if self._system is None:
            return end
        step = self._system.solve(divide(_mix(mixture, self._residuals), self._root))
        return end.sub_(
            step.sub_(vecdot(step, self._iteration.shares)).masked_fill_(self._iteration.empty_b, 0)
        )

    def _system_at(self, evaluation: Evaluation) -> CellSystem | None:
        iteration, plan = self._iteration, self._iteration.plan(evaluation)
        graph = kernel_at(iteration, evaluation).cell_graph(plan.b, plan.rows)
        if graph is None:
            return None
        ridge = self._RIDGE * evaluation.error / self._radius + _LEAST_RIDGE
        return CellSystem(graph, plan.columns, iteration.damping_a * iteration.damping_b, ridge)


class Newton:
    """Newton's steps within a trust region, each a dense factorisation.

    A plan that nearly splits into blocks has many slow modes, on which no short history converges.
    Each column's ridge is its gradient over the trust radius. So a block that trades no mass yet
    moves by about the radius, and the step is Newton's own where the marginals are nearly right.
    """

    is_newton = True
    needs_matrix = True

    _RESIZING = 4.0  # the radius grows by this after an accepted step, and shrinks after another
    _LARGEST_RADIUS = 1e6  # where no plan exists, longer steps would soon round the iterate away

    def __init__(self, iteration: Iteration) -> None:
        self._iteration = iteration
        self._radius = torch.full_like(iteration.shares[:, :1], FIRST_RADIUS)
        self._taken = torch.zeros_like(self._radius)  # the last step's length; 0 for a plain one

    def forget(self, samples: Tensor) -> None:
        self._radius = self._radius.masked_fill(samples, FIRST_RADIUS)
        self._taken = self._taken.masked_fill(samples, 0)

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        grown = (self._RESIZING * self._radius).clamp_max(self._LARGEST_RADIUS)
        resized = grown.where(accepted, self._taken / self._RESIZING + LEAST_RADIUS)
        self._radius = radius = resized.where(self._taken > 0, self._radius)

        step = torch.zeros_like(x)
        if wanted.any():
            gradient = newton_gradient(evaluation).where(wanted, 0)
            step = self._solve(
                x, evaluation, gradient, ridge=gradient.abs() / radius + _LEAST_RIDGE
            )
            step = zero_nonfinite(step).masked_fill(self._iteration.empty_b, 0)
        length = step.abs().amax(-1, keepdim=True)
        self._taken = length.minimum(radius)
        return x - evaluation.correction, x + step * (radius / length).clamp_max(1)

    def _solve(self, x: Tensor, evaluation: Evaluation, gradient: Tensor, ridge: Tensor) -> Tensor:
        iteration, over_rows = self._iteration, self._iteration.over_rows
        scaled = iteration.cost.matrix() / iteration.eps[..., None]
        scaled.nan_to_num_(torch.inf, torch.inf, torch.inf)
        rows = zero_nonfinite(((x + iteration.log_b)[:, None] - scaled).softmax(-1))
        logs = (iteration.log_a - evaluation.minus_f)[:, None] - scaled.mT
        # Taking out the peak first keeps the digits of the sum, however large the potentials are.
        terms = logs.sub_(over_rows.largest(logs)).exp_()
        columns = zero_nonfinite(terms.div_(over_rows.total(terms)))
        if evaluation.log_sums is not None:
            log_rows, log_columns = evaluation.log_sums
            rows = _pooled(rows, -evaluation.minus_f, log_rows)
            columns = _pooled(columns, x - evaluation.correction, log_columns)
        for shares in (rows, columns):  # products that are subnormal would be slow
            torch.threshold_(shares, torch.finfo(shares.dtype).tiny ** 0.5, 0.0)
        coupling = iteration.damping_a * iteration.damping_b * torch.ones_like(iteration.eps)
        system = over_rows.matmul(columns, rows) * -coupling[..., None]
        system.diagonal(dim1=-2, dim2=-1).add_(1 + ridge)
        return solve_linear(system, gradient)


def _pooled(jacobian: Tensor, potential: Tensor, log_sums: Tensor) -> Tensor:
    """From that of a side's soft minima to that of its capped potentials."""
    spare = is_spare(potential, log_sums > -torch.inf, 1.0)
    shares = zero_nonfinite(log_sums.where(spare, -torch.inf).softmax(-1))
    return (shares[:, None] @ jacobian).where(spare[..., None], jacobian)


class IterativeNewton(Newton):
    """Newton's steps by conjugate gradients, for problems that are too large to factorise."""

    needs_matrix = False

    _ACCURACY = 0.02  # of a step: more would be lost to the curvature, or to the next step

    def _solve(self, x: Tensor, evaluation: Evaluation, gradient: Tensor, ridge: Tensor) -> Tensor:
        system = system_at(self._iteration, evaluation, ridge)
        budget = newton_products(self._iteration.settings.n_iter)
        return system.solve_roughly(gradient[:, None], self._ACCURACY, budget)[:, 0]
