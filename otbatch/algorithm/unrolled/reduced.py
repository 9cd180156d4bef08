"""A stored cost, less the constants that the first sweep would remove."""

import math

from torch import Tensor

from ...core.precision import zero_nonfinite
from ...costs.base import Cost, CostGradients, Survey, Wanted
from ...costs.dense import Dense
from ..over_rows import OverRows


class Reduced(Dense):
    """The least cost of every row and of every column is 0, among its partners with mass.

    So one kernel serves both halves of the first sweep, and the potentials stay small however
    large the costs are. This holds for balanced sweeps only: a penalty feels the constants.

    Args:
        live_a, live_b: Which bins have mass, or None if all do.
    """

    def __init__(
        self, cost: Cost, live_a: Tensor | None, live_b: Tensor | None, over_rows: OverRows
    ) -> None:
        def among(matrix: Tensor, live: Tensor | None, dim: int) -> Tensor:
            return matrix if live is None else matrix.where(live.unsqueeze(dim), math.inf)

        self._original = cost
        columns = over_rows.least(among(cost.matrix(), live_a, -1))
        self.column_offsets = zero_nonfinite(columns)
        """(B, 1, m), and ``row_offsets`` (B, 1, n): what has been taken off."""
        matrix = cost.matrix() - self.column_offsets
        rows = among(matrix, live_b, -2).amin(-1, keepdim=True)
        self.row_offsets = zero_nonfinite(rows).mT
        matrix.sub_(self.row_offsets.mT)
        if live_a is not None:  # an empty column has had no say in the rows' offsets
            more = zero_nonfinite(over_rows.least(among(matrix, live_a, -1)))
            matrix.sub_(more)
            self.column_offsets = self.column_offsets + more
        super().__init__(matrix)
        self._least = Survey(rows[..., 0], columns[..., 0, :], rows.new_zeros(1))

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        """Without a ``spread``, which only a warm start needs."""
        if isinstance(self._original, Dense):
            return self._least
        return self._original.survey(live_a, live_b, may_read)

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self._original.pullback(gradient, wanted)
