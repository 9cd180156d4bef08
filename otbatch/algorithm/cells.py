"""A coarse-grid correction: Newton's system, on vectors that are constant on cells of columns.

At a fine blur an iteration moves mass only between neighbours, so smooth errors take thousands of
iterations to die out. This small system removes them at once.
"""

import torch
from torch import Tensor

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
        self._cells, self._masses = graph.cells, masses.flatten()
        uncoupled = self._sum_cells(((1 - coupling + ridge) * self._masses).flatten())
        diagonal = coupling * graph.flows.sum(-1) + uncoupled
        matrix = graph.flows.mul_(-coupling)
        matrix.diagonal().copy_(diagonal.where(diagonal > 0, 1).flatten())
        self._factor = torch.linalg.cholesky_ex(matrix)[0]

    def _sum_cells(self, values: Tensor) -> Tensor:
        return self._cells.bincount(values)

    def solve(self, right: Tensor) -> Tensor:
        """Solve for a right-hand side on the columns, and give each column its cell's value."""
        totals = self._sum_cells(self._masses * right.flatten())[:, None]
        halfway = torch.linalg.solve_triangular(self._factor, totals, upper=False)
        solution = torch.linalg.solve_triangular(self._factor.T, halfway, upper=True)
        return solution[:, 0].nan_to_num_(0.0, 0.0, 0.0)[self._cells].view_as(right)
