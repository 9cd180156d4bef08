import pytest
import torch

from .. import helpers

FLOAT32_ACCURACY = 5e-4  # of numbers of order 1, at the default tol of 1e-4

beyond_triton = pytest.mark.beyond("triton")
beyond_kernels = pytest.mark.beyond("numba", "triton")
needs_float64 = pytest.mark.needs_float64

# Triton's interpreter and the reference's textbook loop take seconds over a hard problem.
slow_on_triton = [
    pytest.mark.slow_for(engine="triton-float32"),
    pytest.mark.slow_for(fast_engine="triton-float32"),
]
slow_on_reference = pytest.mark.slow_for(engine="reference")


def in_float32():
    return torch.get_default_dtype() == torch.float32


def close(actual, expected, atol=1e-7, rtol=0.0):
    """Tolerances are written for float64. An engine that runs in float32 gets that dtype's."""
    if in_float32():
        atol, rtol = max(atol, FLOAT32_ACCURACY), max(rtol, FLOAT32_ACCURACY)
    helpers.close(actual, expected, atol, rtol)
