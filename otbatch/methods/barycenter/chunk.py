"""The inputs of a chunk of barycenters, as the iteration and the gradient take them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...costs import Cost

UNREACHED = -1e30  # in place of the logarithm of 0, in a bin that only infinite costs lead to


class BarycenterChunk(NamedTuple):
    """Each histogram has unit mass, and so have each sample's weights.

    Per-sample numbers are (B, 1, 1).
    """

    forms: tuple[Cost, Cost]
    """Of the cost: one with a sample for each histogram, and one for each barycenter."""
    cost_rows: Callable[[slice], Tensor]
    may_read: bool
    """Whether values may be read on the host, to choose a faster way to the same result."""
    histograms: Tensor
    """(B, k, n)."""
    log_histograms: Tensor
    weights: Tensor
    """(B, k, 1)."""
    debias: bool
    reg: Tensor
    tol: Tensor
    log_prior: Tensor | None
    """(B, 1, n). The objective gains ``prior_weight * reg * KL(barycenter, prior)``."""
    prior_weight: Tensor
