"""The ``status`` that each loss module keeps of its last call."""

from typing import Any

import torch
from torch import Tensor, nn

from .ops import private


class KeepsStatus(nn.Module):
    status: Tensor | None = None
    """The flags of ``Status`` for each sample of the last call, before any reduction.

    It is None before the first call, and in a copy. Under ``vmap`` the mapped dimensions come
    first. Inside ``torch.compile``, a transform of ``torch.func`` leaves None, and activation
    checkpointing leaves it unchanged.
    """

    def _keep_status(self, status: Tensor) -> None:
        if not torch.compiler.is_compiling():
            self.status = private.unmapped(status)
        elif torch.compiler.is_dynamo_compiling() and not private.is_exporting():
            from .ops.compiler import may_set_attributes

            if may_set_attributes():  # a transform's tensors cannot leave the graph
                self.status = None if private.may_be_transformed() else status

    def __getstate__(self) -> dict[str, Any]:
        """A status would tie a saved module to the device of its last call."""
        return {name: value for name, value in super().__getstate__().items() if name != "status"}
