"""Every use of Numba's internals. A new release of Numba can break this file, and no other.

If the rest of this file fails, so does loading the engine, and ``engine="auto"`` runs on torch.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
from numba import types
from numba.core import codegen, compiler, event
from numba.core.typing.templates import AbstractTemplate, infer_global, signature


class _Fragment(codegen.JITCodeLibrary):
    """A routine's LLVM code, which is only ever linked into a kernel.

    Numba would optimise it and make machine code of it, and again within each of its callers. That
    is half of the time of a compilation.
    """

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _FragmentCompiler(compiler.Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _Fragment(self.state.targetctx.codegen(), "routine")


def lean_options(is_entry_point: bool) -> dict[str, Any]:
    """Undocumented options that only save time. Those that this Numba lacks are left out."""
    flags = {"no_cfunc_wrapper": True, "_nrt": False}  # the kernels allocate nothing
    if not is_entry_point:
        flags["no_cpython_wrapper"] = True
    known = getattr(numba.core.cpu, "CPUTargetOptions", None)
    options = {name: value for name, value in flags.items() if hasattr(known, name)}
    return options if is_entry_point else {**options, "pipeline_class": _FragmentCompiler}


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
