"""Keep Dynamo out of the ``autograd.Function``s, whose ``jvp`` and ``vmap`` it cannot trace, and
out of the calls that have a group.

Registering loads the compiler, which takes seconds. So this module is imported only from code that
is being traced.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import private
from .registry import OPAQUE

torch.compiler.allow_in_graph(OPAQUE)


@torch.compiler.assume_constant_result
def may_set_attributes() -> bool:
    """Dynamo runs this while it traces. It refuses a side effect inside a subgraph."""
    return not private.is_tracing_a_subgraph()


@torch.compiler.disable
def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.disable
def group_needs_a_graph_break(
    function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """Under ``fullgraph=True``, the compiler's error quotes this name."""
    return function(*arguments, **keywords)
