"""``normalize`` as a chain of log-softmaxes on the reduced scores, for an export to ONNX.

An iteration is two ``LogSoftmax`` nodes, and two more additions if ``a`` or ``b`` gives the sums.
At the defaults the graph has 103 nodes, where a plain loop of divisions has 81 and one of
log-softmaxes 41. No operation is wider than the result's dtype, and none depends on a size. It has
no derivative in the scores.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.problem import Problem
from .padding import unpadded, without_padding
from .reduction import reduce_halves


def normalized(given: Problem, output: str) -> Tensor:
    """The plan or its logarithm, in the dtype of the scores."""
    problem = without_padding(given, *unpadded(given)).detached()
    scores, _, a, b, reg, settings = problem
    assert scores is not None
    halves = scores.to(settings.dtype).expand(*a.shape, -1) * -0.5
    cost, row_offsets, _ = reduce_halves(halves, a, b, settings.with_masks())
    factor = -2 / (settings.known_reg or reg.to(settings.dtype)[..., None, None])

    # The first normalisation of the columns sees the rows' constants. Each sum has a term of 1.
    column_sums = ((cost + row_offsets) * factor).exp().sum(-2, keepdim=True)
    logs = cost * factor - column_sums.clamp_min(1).log()
    logs = _iterate(logs, a[..., :, None], b[..., None, :], problem)

    if output == "log_plan":
        matrix = logs.clamp_min(torch.finfo(scores.dtype).min).where(cost < math.inf, -math.inf)
    else:
        matrix = logs.exp().where(cost < math.inf, 0.0)
    return matrix.where(_is_valid(given), math.nan).to(scores.dtype)


def _iterate(logs: Tensor, a: Tensor, b: Tensor, problem: Problem) -> Tensor:
    """All the iterations, but for the first softmax. ``logs`` is -inf on the bins without mass.

    The softmax of such a bin would be NaN. So these bins, and one more on each side, form a block
    of their own, which exchanges no mass with the others.
    """
    a, b = pad(a, (0, 0, 0, 1)), pad(b, (0, 1))
    has_row, has_column = a > 0, b > 0
    logs = pad(logs, (0, 1, 0, 1), value=-math.inf).where(has_row | has_column, 0.0)
    has_sums = problem.settings.weights == "any"
    if has_sums:
        log_a = a.to(logs.dtype).where(has_row, 1.0).log()
        log_b = b.to(logs.dtype).where(has_column, 1.0).log()
    for iteration in range(problem.settings.n_iter):
        if iteration:
            logs = logs.log_softmax(-2)
        logs = (logs + log_b).log_softmax(-1) + log_a if has_sums else logs.log_softmax(-1)
    return logs[..., :-1, :-1]


def _is_valid(problem: Problem) -> Tensor:
    """(..., 1, 1). A runtime's maximum may drop a NaN, so bad values are looked for."""
    scores, _, a, b, reg, settings = problem
    assert scores is not None
    a, b, reg = a[..., :, None], b[..., None, :], reg[..., None, None]
    is_valid = scores < math.inf
    if settings.weights != "uniform":
        is_valid = is_valid | (a == 0) | (b == 0)
    if settings.weights == "any":
        is_valid = is_valid & (a >= 0) & (a < math.inf) & (b >= 0) & (b < math.inf)
    if not settings.known_reg:
        is_valid = is_valid & (reg > 0) & (reg < math.inf)
    return is_valid.to(settings.dtype).amin((-2, -1), keepdim=True) > 0
