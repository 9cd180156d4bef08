"""How a kernel is launched."""

from typing import Any

import torch

# If a product were fused into the first addition of a sum over threads, each thread would round the
# sum differently. They could then take different sides of a branch, and wait for each other for
# ever. An explicit `tl.fma` is still fused.
COMPILER_OPTIONS = {"enable_fp_fusion": False}


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    """Run a kernel, which compiles it if this is the first use of its options."""
    with torch.cuda.device(device if device.type == "cuda" else -1):  # -1 selects none
        kernel[grid](**arguments, **COMPILER_OPTIONS)
