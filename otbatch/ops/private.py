"""Every use of a private torch API. A new release of torch can break this file, and no other.

What only saves time has a public route, which is taken if a name is missing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _functorch as transforms
from torch.autograd import forward_ad
from torch.utils import _pytree

# Shortcuts


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


_PLAIN_TYPES = Tensor, nn.Parameter
_CAN_UNWRAP = _has(
    transforms,
    "peek_interpreter_stack",
    "unwrap_if_dead",
    "_unwrap_batched",
    "_add_batch_dim",
    "pop_dynamic_layer_stack",
    "push_dynamic_layer_stack",
)
_SEES_TRANSFORMS = _has(torch._C, "_are_functorch_transforms_active")
_SEES_FORWARD_MODE = _has(forward_ad, "_current_level")
_SEES_MODES = _has(torch._C, "_len_torch_dispatch_stack", "_len_torch_function_stack")


def _is_traced() -> bool:
    """False only if no compiler, tracer or mode of torch sees the operations."""
    if not _SEES_MODES or torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def is_unobserved(arguments: Sequence[Any]) -> bool:
    """True only if an operator's call would go straight to its Python function.

    So it would with plain tensors, while nothing traces, transforms or profiles it.
    """
    if _is_traced() or may_be_transformed() or has_tangents():
        return False
    for argument in arguments:
        # The batches of `is_grads_batched` and a transform's leftovers have no storage.
        if type(argument) in _PLAIN_TYPES:
            if argument.is_meta or not torch._C._has_storage(argument):
                return False
        elif argument is not None and isinstance(argument, Tensor):
            return False
    return not torch._C._autograd._profiler_enabled()


def has_values(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose values no tracer or transform hides."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_plain = type(tensor) is Tensor and not tensor.is_meta and torch._C._has_storage(tensor)
    return is_plain and not torch._C._len_torch_dispatch_stack()


def peek(tensor: Tensor) -> np.ndarray | None:
    """Its values, if they can be read at no cost and with no tracer or transform noticing."""
    return tensor.numpy(force=True) if is_unobserved((tensor,)) and tensor.is_cpu else None


def apply_unobserved(function: Any, *arguments: Any) -> Any:
    """``function.apply(*arguments)`` for an ``autograd.Function``, if they are ``is_unobserved``.

    PyTorch first binds and unwraps the arguments, which takes as long as a small solve.
    """
    return super(torch.autograd.Function, function).apply(*arguments)


def call_or_map(function: Callable[..., Any], rule: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, going straight to its rule if the innermost transform is ``vmap``.

    PyTorch gets there through a dozen walks over the arguments, which cost as much as a solve.
    """
    if not _CAN_UNWRAP or torch.compiler.is_compiling():
        return function(*arguments)
    innermost = transforms.peek_interpreter_stack()
    if innermost is None or innermost.key() != transforms.TransformType.Vmap:
        return function(*arguments)

    level, unwrapped = innermost.level(), list(arguments)
    in_dims: list[int | None] = [None] * len(arguments)
    for k, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            alive = transforms.unwrap_if_dead(argument)
            unwrapped[k], in_dims[k] = transforms._unwrap_batched(alive, level)
    sizes = [t.shape[dim] for t, dim in zip(unwrapped, in_dims, strict=True) if dim is not None]
    if not sizes:
        return function(*arguments)

    layer = transforms.pop_dynamic_layer_stack()
    try:
        outputs = rule(sizes[0], in_dims, *unwrapped)
    finally:
        transforms.push_dynamic_layer_stack(layer)
    if isinstance(outputs, Tensor):
        return transforms._add_batch_dim(outputs, 0, level)
    return tuple(transforms._add_batch_dim(output, 0, level) for output in outputs)


def may_be_transformed() -> bool:
    """False only if no transform of ``torch.func`` is running."""
    return not _SEES_TRANSFORMS or torch._C._are_functorch_transforms_active()


def has_tangents() -> bool:
    """False only if forward mode is off."""
    return not _SEES_FORWARD_MODE or forward_ad._current_level >= 0


def may_be_differentiated() -> bool:
    """False only if nothing is watching for a derivative of what is computed now."""
    return torch.is_grad_enabled() or has_tangents() or may_be_transformed()


def is_exporting() -> bool:
    """Before torch 2.7 an export cannot be told from a compilation."""
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def is_watched(tensor: Tensor) -> bool:
    """False only if no derivative in this tensor can be taken. An export's inputs come later."""
    return tensor.requires_grad or has_tangents() or may_be_transformed() or is_exporting()


# What has no public counterpart


def without_autocast() -> Any:
    """A context that turns it off on every device. ``torch.autocast`` refuses some, and is slow."""
    return torch._C._DisableAutocast()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing or the like decides what autograd saves."""
    if not torch.is_grad_enabled():
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend the running transforms of ``torch.func``."""
    layers = [
        transforms.pop_dynamic_layer_stack() for _ in transforms.get_interpreter_stack() or ()
    ]
    try:
        yield
    finally:
        for layer in reversed(layers):
            transforms.push_dynamic_layer_stack(layer)


def forward_mode_depth() -> int:
    """How many of the running transforms are in forward mode."""
    levels = transforms.get_interpreter_stack() or ()
    return sum(level.key() == transforms.TransformType.Jvp for level in levels)


def is_tracing_a_subgraph() -> bool:
    """Whether Dynamo, which must be running, is inside checkpointing, ``cond`` or the like."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


def is_mapped(tensor: Tensor) -> bool:
    return transforms.is_batchedtensor(tensor)


def unmapped(tensor: Tensor) -> Tensor:
    """The whole batch behind a sample of ``vmap``."""
    while not torch.compiler.is_compiling() and transforms.is_functorch_wrapped_tensor(tensor):
        tensor = transforms.get_unwrapped(tensor)
    return tensor


def versions(inputs: Sequence[Any]) -> list[int]:
    """The counters of in-place changes. Inference tensors and compiled graphs have none."""
    if torch.compiler.is_compiling():
        return []
    tensors = [unmapped(t) for t in inputs if isinstance(t, Tensor)]
    return [0 if t.is_inference() else t._version for t in tensors]


def register_container(
    kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any], name: str
) -> None:
    """Let transforms take instances of a class apart, and put them together."""
    _pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=name)


class CastAwareModule(nn.Module):
    """A module that hears of every ``to``, ``half`` and the like, its parents' too."""

    def _after_cast(self, buffers_before: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CastAwareModule":
        before = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        self._after_cast(before)
        return self
