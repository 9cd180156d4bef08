"""The dtype of the internal arithmetic, and the ranges in which its shortcuts are exact.

An iteration is fastest as products with a stored kernel. But a kernel that has underflowed
converges to a wrong answer with a tiny error. So each shortcut has a range in which it is exact,
and something else takes over outside it::

    Shortcut                            Exact while                     Otherwise
    One float64 product for a shared    range(C) / reg < span           a matrix per sample, or
    cost, or one per axis of a grid                                     blocks of cells
    A float64 matrix per sample, with   the iterate stays within        it is rebuilt
    the potentials absorbed             reach * reg of them
    A tuned engine's float32 kernel     distances are below             torch, in float64
                                        FLOAT32_DISTANCES * reg
    Any float32 kernel                  range(C) / reg is above         torch, in float64
                                        LEAST_FLOAT32_SPREAD

``span`` and ``reach`` are in ``Limits``. The tuned engines also keep a sample whose costs are all
equal. The other ranges of float32 are in ``costs.float32`` and in the tuned engines.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}  # device types: Apple's GPUs
_LARGEST_ELIMINATION = 7  # unknowns: as many as Anderson's step has


def working_dtype_for(device: torch.device) -> torch.dtype:
    """The ``Settings.working_dtype`` of a call on this device, whatever the input's dtype.

    ``(f + g - C) / reg`` cancels ``log10(C / reg)`` digits, which float32 cannot spare. Neither
    TF32 nor autocast touches float64.
    """
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def matmul_precision(device: torch.device) -> str:
    """What a float32 matrix product may round its operands to: "ieee", "tf32" or "bf16"."""
    if device.type in WITHOUT_FLOAT64:
        return "ieee"
    is_cuda = device.type == "cuda"
    backend = torch.backends.cuda if is_cuda else torch.backends.mkldnn
    try:
        precision: str = backend.matmul.fp32_precision
    except AttributeError:  # before torch 2.9, one setting serves all the backends
        if is_cuda:
            return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
        names = {"highest": "ieee", "high": "tf32", "medium": "bf16"}
        return names[torch.get_float32_matmul_precision()]
    return "ieee" if precision == "none" else precision


def has_exact_float32_products(device: torch.device) -> bool:
    """Whether float32 products have their full precision, or regain it in ``costs.products``."""
    return matmul_precision(device) in ("ieee", "tf32")


def invert(matrix: Tensor) -> Tensor:
    """A singular matrix gives no error. Apple's GPUs refuse a column-major one in torch 2.8."""
    return torch.linalg.inv_ex(matrix.contiguous())[0]


def solve_linear(matrix: Tensor, right: Tensor) -> Tensor:
    """Solve (..., k, k) for a vector (..., k). A singular system gives no error, and no read.

    A small float32 system is solved without pivoting. That is stable if the matrix is positive
    definite up to a scaling of its rows, as are those of Anderson's and Newton's steps.
    """
    if matrix.dtype != torch.float32:
        return torch.linalg.solve_ex(matrix, right[..., None])[0][..., 0]
    # On Apple's GPUs, where torch 2.6 has only the inverse, which loops over the samples.
    if matrix.shape[-1] <= _LARGEST_ELIMINATION:
        return _eliminate(matrix, right)
    return (invert(matrix) @ right[..., None])[..., 0]


def _eliminate(matrix: Tensor, right: Tensor) -> Tensor:
    """Gaussian elimination, in two launches for each unknown.

    The solution is the Schur complement of ``matrix`` in ``[[matrix, -right], [I, 0]]``.
    """
    size = matrix.shape[-1]
    upper = torch.cat([matrix, -right[..., None]], -1)
    lower = torch.eye(size, size + 1, dtype=matrix.dtype, device=matrix.device)
    rest = torch.cat([upper, lower.expand_as(upper)], -2)
    for _ in range(size):
        pivot_row = rest[..., :1, 1:] / rest[..., :1, :1]
        rest = torch.addcmul(rest[..., 1:, 1:], rest[..., 1:, :1], pivot_row, value=-1)
    return rest[..., 0]


def is_finite(tensor: Tensor) -> Tensor:
    """As ``Tensor.isfinite``, which takes twice as many launches."""
    return tensor.abs() < math.inf


def zero_nonfinite(tensor: Tensor) -> Tensor:
    """Replace NaN and infinities by zeros, which pass no gradient."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def saturate(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Clamp to the range of ``dtype``, so that a cast to it stays finite."""
    return tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def positive(tensor: Tensor) -> Tensor:
    """Replace zeros by 1 in a non-negative divisor."""
    return torch.threshold(tensor, 0.0, 1.0)


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide by a non-negative number, or by 1 where it is zero."""
    return numerator / positive(denominator)


class Limits(NamedTuple):
    """Bounds for one dtype, mostly on natural logarithms. The figures are float64's."""

    depth: float
    """602. Exponents are clamped to +-depth: ``exp`` is slow on arguments that underflow."""
    span: float
    """552. Up to this ``range(C) / reg``, clamped terms of ``exp(-C / reg) @ v`` round away: with a
    largest ``v`` of 1, a sum is at least ``exp(-span)``, and a million terms of ``exp(-depth)`` add
    one rounding to it."""
    reach: float
    """100. How far a log-scaling may move from where it was absorbed into a kernel."""
    lightest: float
    """301. Smaller positive weights count as ``exp(-lightest)``, which an absorbed kernel
    resolves with ``depth - 2 reach - lightest`` to spare."""
    resolvable: float
    """1.1e12. A larger ``|potential| / reg`` rounds so coarsely that the plan is off by more than
    ``_PLAN_ROUNDING``."""
    coordinate: float
    """5e138. Up to this size, points have finite squared distances."""


_PLAN_ROUNDING = 2.5e-4  # relative; a converged plan may carry this much of it


def _limits(dtype: torch.dtype) -> Limits:
    info = torch.finfo(dtype)
    depth = -0.85 * math.log(info.tiny)  # the other 15% are room for sums and for factors
    longest_sum = math.log(1e6)
    return Limits(
        depth=depth,
        span=depth + math.log(info.eps) - longest_sum,
        reach=depth / 6,
        lightest=depth / 2,
        resolvable=_PLAN_ROUNDING / info.eps,
        coordinate=info.max**0.45,
    )


LIMITS = {dtype: _limits(dtype) for dtype in (torch.float32, torch.float64)}

# Up to this C / reg, the rounding of a float32 distance moves a plan's entry by less than 1%.
FLOAT32_DISTANCES = 2.0**17
# Up to this one it moves a loss by less than 1e-3, even if a single far point pays all of it.
FLOAT32_OUTLIERS = 2.0**15

# The least range(C) / reg for a float32 kernel. The gradient in reg goes with its square, and is
# then 1000 times float32's noise.
LEAST_FLOAT32_SPREAD = 0.03

DEFAULT_TOL = {torch.float32: 1e-4, torch.float64: 1e-9}

# A few tens of roundings: no marginal is summed more accurately than this.
TIGHTEST_TOL = {torch.float32: 2e-6, torch.float64: 1e-14}

# From this tol on, float32 products are well within it: ten times the noise in their error.
FLOAT32_PRODUCTS_TOL = 1e-5

# Masses are equal up to this relative difference: the rounding of a normalised histogram. In
# float64 it admits weights that were normalised in float32.
MASS_RTOL = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 5e-7}
