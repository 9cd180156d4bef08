"""Options that other libraries also take as tensors, and that are numbers here."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_number(name: str, value: Any) -> Any:
    """The number in a tensor or an array of one entry. Anything else is left to the checks."""
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"There is no gradient in {name}. Pass {name}.detach().")
    is_single = isinstance(value, (Tensor, np.ndarray)) and value.reshape(-1).shape == (1,)
    return value.item() if is_single else value
