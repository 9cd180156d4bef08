"""How a kernel is launched."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    """Run a kernel, which compiles it if this is the first use of its options."""
    with torch.cuda.device(device if device.type == "cuda" else -1):  # -1 selects none
        kernel[grid](**arguments, enable_fp_fusion=True)
