"""A coarse-grid correction: Newton's system, on vectors that are constant on cells of columns.

If the blur is far below a problem's extent, an iteration moves mass only between neighbours, so
smooth errors take thousands of iterations to die out. This small system removes them at once. It
corrects Anderson's step (``accelerators.TwoLevel``), and preconditions the adjoint system. Only the
sparse form of a cost, which needs Numba, supplies cells; see ``costs.coarse.compact_cells``.
"""

import torch
from torch import Tensor

from ..core.precision import zero_nonfinite
from ..costs.base import CellGraph


class CellSystem:
    """The factorised system of one sample.

    Args:
        masses: The plan's column sums.
        coupling: The product of the two sides' dampings.
        ridge: Added to the diagonal, which is otherwise at most 1. It may differ by column.
    """

    def __init__(
        self, graph: CellGraph, masses: Tensor, coupling: Tensor | float, ridge: Tensor | float
    ) -> None:
        self._cells, self._masses = graph.cells, masses.reshape(1, -1)
        self._cell_masses = self._sum_cells(self._masses)
        uncoupled = self._sum_cells((1 - coupling + ridge) * self._masses)
        diagonal = coupling * graph.flows.sum(-1) + uncoupled
        matrix = graph.flows.mul_(-coupling)
        matrix.diagonal().copy_(diagonal.where(diagonal > 0, 1).flatten())
        self._factor = torch.linalg.cholesky_ex(matrix)[0]

    def _sum_cells(self, values: Tensor) -> Tensor:
        """From (k, m) to (k, cells)."""
        return torch.stack([self._cells.bincount(own) for own in values])

    def _on_cells(self, rights: Tensor) -> tuple[Tensor, Tensor]:
        """For right-hand sides (k, m): the cells' totals, and the cells' corrections."""
        totals = self._sum_cells(self._masses * rights)
        halfway = torch.linalg.solve_triangular(self._factor, totals.T, upper=False)
        solutions = torch.linalg.solve_triangular(self._factor.T, halfway, upper=True).T
        return totals, zero_nonfinite(solutions - totals / self._cell_masses)

    def correction(self, right: Tensor) -> Tensor:
        """What to add to a plain step for this right-hand side on the columns.

        Each column gets its cell's solution, less the cell's mean, which that step already has.
        """
        _, corrections = self._on_cells(right.reshape(1, -1))
        return corrections[0, self._cells].view_as(right)

    def overlaps(self, rights: Tensor) -> Tensor:
        """The mean of each of the right-hand sides (k, m) times each one's correction."""
        totals, corrections = self._on_cells(rights)
        return totals @ corrections.T / self._masses.sum()
