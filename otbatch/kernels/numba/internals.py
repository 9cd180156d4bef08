"""Every use of Numba's internals. A new release of Numba can break this file, and no other.

If the rest of this file fails, so does loading the engine, and ``engine="auto"`` runs on torch.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import event
from numba.core.typing.templates import AbstractTemplate, infer_global, signature


def lean_options(is_entry_point: bool) -> dict[str, bool]:
    """Undocumented options that only save time. Those that this Numba lacks are left out."""
    options = {"no_cfunc_wrapper": True, "_nrt": False}  # the kernels allocate nothing
    if not is_entry_point:
        options["no_cpython_wrapper"] = True
    known = getattr(numba.core.cpu, "CPUTargetOptions", None)
    return {name: value for name, value in options.items() if hasattr(known, name)}


def declare_type(function: Any, returns: Callable[..., Any]) -> None:
    """Let compiled code call ``function``. ``returns`` maps the arguments' types to its own."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            result = returns(*arguments)
            return result and signature(result, *map(types.unliteral, arguments))

    infer_global(function, types.Function(Template))


def array_address(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """The address of an array's first entry, in code that is being emitted."""
    return context.make_array(kind)(context, builder, array).data


def on_compilation(callback: Callable[[Any], None]) -> None:
    """Call ``callback(function)`` whenever Numba starts to compile a Python function."""

    class Listener(event.Listener):
        def on_start(self, started: Any) -> None:
            callback(started.data["dispatcher"].py_func)

        def on_end(self, ended: Any) -> None:
            pass

    event.register("numba:compile", Listener())


def name_cache_after(function: Any, fingerprint: str) -> None:
    """Numba notices a change only in an entry point's own file, but names its cache after this."""
    function.__qualname__ += f"_{fingerprint}"
