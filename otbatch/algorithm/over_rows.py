"""Every sum over a problem's rows that the torch engine and the derivative rule take.

Everything else works on each row alone, or on the columns' vectors. So if the rows were divided
among processes, these are the results that the processes would have to combine.

The rows are the last dimension of ``values``, and a reduction keeps that dimension.
"""

from torch import Tensor
from torch.linalg import vecdot

from ..costs.base import Kernel, LogSumExp, Product


def total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def dot(weights: Tensor, values: Tensor) -> Tensor:
    return vecdot(weights, values)[..., None]


def largest(values: Tensor) -> Tensor:
    return values.amax(-1, keepdim=True)


def least(matrix: Tensor) -> Tensor:
    """That of each column: (..., n, m) to (..., 1, m)."""
    return matrix.amin(-2, keepdim=True)


def logsumexp(values: Tensor) -> Tensor:
    return values.logsumexp(-1, keepdim=True)


def matmul(values: Tensor, matrix: Tensor) -> Tensor:
    """(..., k, n) times (..., n, m)."""
    return values @ matrix


def kernel_product(kernel: Kernel, values: Tensor, power: int = 0) -> Tensor:
    return kernel.product(values, power, transpose=True)


def multiply(product: Product, values: Tensor) -> Tensor:
    return product.multiply(values, transpose=True)


def half_sweep(operator: LogSumExp, values: Tensor) -> Tensor:
    """Each column's log-sum-exp."""
    return operator(values, transpose=True)
