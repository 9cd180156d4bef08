"""Ways to do better than the plain Sinkhorn step. ``loop`` undoes a proposal that is worse."""

from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..core.precision import divide, solve_linear, zero_nonfinite
from .adjoint import System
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

_LEAST_RIDGE = 1e-13  # a balanced system without one is singular


class Accelerator(Protocol):
    is_newton: bool
    """Whether its steps are Newton's: few, expensive, and far longer than plain ones."""
    may_over_relax: bool
    """Whether ``RELAXATIONS`` are worth taking between its steps."""
    needs_matrix: bool
    """Whether each sample must hold its own cost matrix."""

    def __init__(self, iteration: Iteration) -> None: ...

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return where the plain step from ``x`` leads, and a better iterate.

        Args:
            accepted: (B, 1). For which samples the step to ``x`` kept the dual objective up.
            wanted: (B, 1). Which samples will use the better iterate.
        """

    def forget(self, samples: Tensor) -> None:
        """These samples (B, 1) start a new stage."""


class History:
    """The last few plain steps of iterates ``like`` this (B, size), for Anderson's mixing."""

    def __init__(self, like: Tensor) -> None:
        self._ends, self._residuals = like.new_empty(2, HISTORY, *like.shape)
        self._gram = like.new_zeros(len(like), HISTORY, HISTORY)
        self._count = 0
        # A slot that is out of use has so large a penalty on its diagonal that it gets no weight.
        self._unused = torch.finfo(like.dtype).max ** 0.25
        self._penalty = like.new_full((len(like), HISTORY), self._unused)
        identity = torch.eye(HISTORY, dtype=like.dtype, device=like.device)
        self._ridge = 1 + PLATEAU_RIDGE * identity
        self._constraints = 1 + PLATEAU_BIAS * (identity - identity.roll(-1, 1))

    def forget(self, samples: Tensor) -> None:
        self._penalty.masked_fill_(samples, self._unused)

    def record(
        self, x: Tensor, correction: Tensor, scale: Tensor, accepted: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Add the plain step from ``x``, whose residual is ``scale * correction``.

        Return where it ends, and the weights (B, 1, k) of the stored steps that give the least
        residual. They sum to 1, and are None for the first step.
        """
        slot = self._count % HISTORY
        self._count += 1
        used = min(self._count, HISTORY)
        end = torch.sub(x, correction, out=self._ends[slot])
        residual = torch.mul(correction, scale, out=self._residuals[slot])
        overlaps = (residual[:, None] @ self._residuals[:used].permute(1, 2, 0))[:, 0]
        gram = self._gram[:, :used, :used]
        gram[:, slot], gram[:, :, slot] = overlaps, overlaps
        self._penalty[:, slot].fill_(1 / self._unused)  # with 0, a zero residual would be singular
        self.forget(~accepted)
        return end, None if used == 1 else self.best_mixture()

    def residuals(self) -> Tensor:
        """The residuals (k, B, size) of the stored steps."""
        return self._residuals[: self._count]

    def best_mixture(self, more_overlaps: Tensor | None = None) -> Tensor:
        """The weights of the stored steps. ``more_overlaps`` (k, k) adds a term to the norm."""
        slot, used = (self._count - 1) % HISTORY, min(self._count, HISTORY)
        gram = self._gram[:, :used, :used]
        if more_overlaps is not None:
            gram = gram + more_overlaps
        system = gram * self._ridge[:used, :used]
        system.diagonal(dim1=1, dim2=2).add_(self._penalty[:, :used])
        constraint = self._constraints[slot, :used].expand(len(gram), -1)
        mixture = solve_linear(system, constraint)[:, None]
        return mixture / mixture.sum(-1, keepdim=True)

    def mixed_end(self, mixture: Tensor) -> Tensor:
        return (mixture @ self._ends[: mixture.shape[-1]].transpose(0, 1))[:, 0]


class Anderson:
    """Mix the last few plain steps so that their residuals cancel, within a trust region."""

    is_newton = False
    may_over_relax = True
    needs_matrix = False

    def __init__(self, iteration: Iteration) -> None:
        self._history = History(iteration.shares)
        self._scale = iteration.shares.sqrt()
        self._last_length = torch.zeros_like(iteration.shares[:, :1])
        self._radius = self._last_length + FIRST_RADIUS

    def forget(self, samples: Tensor) -> None:
        self._history.forget(samples)

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        plain_x, mixture = self._history.record(x, evaluation.correction, self._scale, accepted)
        if mixture is None:
            return plain_x, plain_x
        grown = self._radius.maximum(GROWTH * self._last_length)
        shrunk = self._last_length.div_(SHRINKAGE).add_(LEAST_RADIUS)
        self._radius = radius = grown.where(accepted, shrunk)

        step = self._extrapolate(mixture, evaluation).sub_(plain_x).nan_to_num_(0.0, 0.0, 0.0)
        length = step.abs().amax(-1, keepdim=True)
        self._last_length = length.minimum(radius)
        return plain_x, plain_x.addcmul(step, radius / length.maximum(radius))

    def _extrapolate(self, mixture: Tensor, evaluation: Evaluation) -> Tensor:
        return self._history.mixed_end(mixture)


class TwoLevel(Anderson):
    """Anderson's step with a coarse-grid correction, if the cost's form groups columns in cells."""

    _PERIOD = 4  # steps for which one coarse system is used
    # Times the error over the trust radius. It bounds the step of a cell that trades little mass.
    _RIDGE = 0.1

    def __init__(self, iteration: Iteration) -> None:
        super().__init__(iteration)
        self._iteration, self._count = iteration, 0
        self._system: CellSystem | None = None

    def _extrapolate(self, mixture: Tensor, evaluation: Evaluation) -> Tensor:
        if self._count % self._PERIOD == 0:
            self._system = self._coarse_system(evaluation)
        self._count += 1
        if self._system is None:
            return self._history.mixed_end(mixture)
        # In the plain norm, the mixture would undo a correction, which trades a smooth error for a
        # rough one. So a residual counts by how much the dual objective can gain from it.
        residuals = divide(self._history.residuals()[:, 0], self._scale)
        mixture = self._history.best_mixture(self._system.overlaps(residuals))
        mixed = self._history.mixed_end(mixture)
        correction = self._system.correction(mixture[0] @ residuals)
        correction.sub_(vecdot(correction, self._iteration.shares))
        return mixed.sub_(correction.masked_fill_(self._iteration.empty_b, 0))

    def _coarse_system(self, evaluation: Evaluation) -> CellSystem | None:
        iteration, plan = self._iteration, self._iteration.plan(evaluation)
        graph = kernel_at(iteration, evaluation).cell_graph(plan.b, plan.rows)
        if graph is None:
            return None
        ridge = self._RIDGE * evaluation.error / self._radius + _LEAST_RIDGE
        return CellSystem(graph, plan.columns, iteration.damping_a * iteration.damping_b, ridge)


class Newton:
    """Newton's steps within a trust region, each a dense factorisation.

    A plan that nearly splits into blocks has more slow modes than Anderson's history can remove.
    Each column's ridge is its gradient over the trust radius. So a block that trades no mass yet
    moves by about the radius, and the step is Newton's own where the marginals are nearly right.
    """

    is_newton = True
    may_over_relax = False
    needs_matrix = True

    _RESIZING = 4.0  # by this the radius grows if a step is accepted, and shrinks if it is not
    _LARGEST_RADIUS = 1e6  # where no plan exists, longer steps would soon round the iterate away

    def __init__(self, iteration: Iteration) -> None:
        self._iteration = iteration
        self._radius = torch.full_like(iteration.shares[:, :1], FIRST_RADIUS)
        self._last_length = torch.zeros_like(self._radius)  # 0 after a plain step

    def forget(self, samples: Tensor) -> None:
        self._radius = self._radius.masked_fill(samples, FIRST_RADIUS)
        self._last_length = self._last_length.masked_fill(samples, 0)

    def propose(
        self, x: Tensor, evaluation: Evaluation, accepted: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        grown = (self._RESIZING * self._radius).clamp_max(self._LARGEST_RADIUS)
        shrunk = self._last_length / self._RESIZING + LEAST_RADIUS
        resized = grown.where(accepted, shrunk)
        self._radius = radius = resized.where(self._last_length > 0, self._radius)

        step = torch.zeros_like(x)
        if wanted.any():
            gradient = newton_gradient(evaluation).where(wanted, 0)
            system = system_at(self._iteration, evaluation, gradient.abs() / radius + _LEAST_RIDGE)
            step = self._solve(system, gradient[:, None])[:, 0]
            step = zero_nonfinite(step).masked_fill(self._iteration.empty_b, 0)
        length = step.abs().amax(-1, keepdim=True)
        self._last_length = length.minimum(radius)
        return x - evaluation.correction, x + step * (radius / length).clamp_max(1)

    def _solve(self, system: System, gradient: Tensor) -> Tensor:
        return system.solve_with_ridge(gradient)


class IterativeNewton(Newton):
    """Newton's steps by conjugate gradients, for problems that are too large to factorise."""

    needs_matrix = False

    _ACCURACY = 0.02  # of a step: more would be lost to the curvature, or to the next step

    def _solve(self, system: System, gradient: Tensor) -> Tensor:
        budget = newton_products(self._iteration.settings.n_iter)
        return system.solve_roughly(gradient, self._ACCURACY, budget)
