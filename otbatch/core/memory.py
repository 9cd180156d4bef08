"""How much a call may hold at once."""

from torch import Tensor

# 32 MB keeps a CPU near its last cache. A GPU needs more work per launch.
WORKING_SET = {"cpu": 2**22, "other": 2**26}


def working_set(tensor: Tensor) -> int:
    """How many numbers one chunk of a batch may hold on this tensor's device."""
    return WORKING_SET["cpu" if tensor.is_cpu else "other"]
