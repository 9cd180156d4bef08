"""A stored cost, less the constants that the first iteration would remove."""

from torch import Tensor

from ...core.precision import zero_nonfinite
from ...costs.base import CostGradients, Survey, Wanted
from ...costs.dense import Dense
from ..batch import Chunk
from ..reduction import reduce_halves


class ReducedCost(Dense):
    """The least cost of every row and of every column is 0, among its partners with mass.

    So one kernel serves both halves of the first iteration, and the potentials stay small however
    large the costs are. It is for balanced iterations only: a penalty depends on the constants.
    """

    def __init__(self, chunk: Chunk) -> None:
        cost, a, b, _, settings = chunk
        self._original = cost
        halves = cost.matrix().expand(len(a), -1, -1) * 0.5
        matrix, rows, columns = reduce_halves(halves, a, b, settings, in_tiles=True).doubled()
        super().__init__(matrix)
        self.column_offsets = zero_nonfinite(columns)
        """(B, 1, m), and ``row_offsets`` (B, 1, n): what has been taken off."""
        self.row_offsets = zero_nonfinite(rows).mT
        self._least = Survey(rows[..., 0], columns[..., 0, :], rows.new_zeros(1))

    def survey(self, live_a: Tensor, live_b: Tensor, may_read: bool) -> Survey:
        """Without a ``spread``, which only a warm start needs."""
        if isinstance(self._original, Dense):
            return self._least
        return self._original.survey(live_a, live_b, may_read)

    def pullback(self, gradient: Tensor, wanted: Wanted) -> CostGradients:
        return self._original.pullback(gradient, wanted)
