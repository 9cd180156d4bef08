"""Launch a kernel, or say that it cannot be compiled."""

from typing import Any

import torch
from triton.runtime.errors import InterpreterError

from ..base import KernelError


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    """Run a kernel, which compiles it if this is the first use of its options."""
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel[grid](**arguments, enable_fp_fusion=True)
    except (InterpreterError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a missing C compiler or an unknown GPU can raise anything
        raise KernelError(f"Triton's kernels do not compile: {error}") from error
