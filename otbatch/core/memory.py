"""How much a call may hold at once."""

from torch import Tensor

# 32 MB keeps a CPU near its last cache. A GPU needs more work per launch.
WORKING_SET = {"cpu": 2**22, "other": 2**26}


def working_set(tensor: Tensor, is_lean: bool = False) -> int:
    """The *working set*: how many numbers one chunk of a batch may hold on this tensor's device.

    Args:
        is_lean: As in ``Route``. A CPU then runs what a GPU would.
    """
    return WORKING_SET["cpu" if tensor.is_cpu and not is_lean else "other"]
