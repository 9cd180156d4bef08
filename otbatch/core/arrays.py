"""NumPy arrays, which the public calls take in place of tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

TensorLike = Tensor | np.ndarray


def from_array(value: Any) -> Any:
    """A tensor for an array of real numbers. Anything else is left to the checks.

    It is a copy. Torch takes no read-only, reversed or byte-swapped array, and a ``Solution`` could
    not tell that a shared one has changed.
    """
    if not isinstance(value, np.ndarray):
        return value
    if torch.compiler.is_compiling():  # the compiler already holds it as a tensor
        return torch.as_tensor(value)
    if value.dtype.kind not in "biuf" or np.ma.is_masked(value):
        return value
    return torch.as_tensor(value.astype(value.dtype.newbyteorder("=")))
