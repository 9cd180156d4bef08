"""From a function that Python calls to its machine code, and from that to bytes and back."""

import graphlib
import pickle
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import codegen, compiler, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .references import Reference
from .routines import Fragment

COMPILER_LOCK = global_compiler_lock
"""The functions here need it to be held."""


class _Whole(Fragment):
    """A kernel's LLVM code, with that of all its routines."""

    _linking_libraries: list[Any]

    def finalize(self) -> None:
        """Link in every routine that it needs, each after all its callers."""
        if self._finalized:
            return
        self._exported = {function.name for function in self.get_defined_functions()}
        callees: dict[Any, list[Any]] = {}
        waiting = [self]
        while waiting:
            library = waiting.pop()
            if library not in callees:
                callees[library] = library._linking_libraries
                waiting += callees[library]
        *needed, _ = graphlib.TopologicalSorter(callees).static_order()
        self._linking_libraries = needed[::-1]
        codegen.JITCodeLibrary.finalize(self)

    def _optimize_final_module(self) -> None:
        """Its loops are short and already hold vectors, so they are not unrolled or vectorised."""
        for function in self.get_defined_functions():
            # Another kernel, from another process, may have given the name to another routine.
            if function.name not in self._exported:
                function.linkage = "internal"
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


def compile_entry_point(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Compile ``function(values)``, for the address of a tuple with these types. It frees the GIL.

    The result's ``entry_point`` takes a Python tuple. It does not check the types.
    """
    typing, target = cpu_target.typing_context, cpu_target.target_context
    flags = compiler.Flags()
    flags.nrt, flags.no_cfunc_wrapper, flags.release_gil = False, True, True
    library = _Whole(target.codegen(), function.__qualname__)
    library.enable_object_caching()
    values = Reference(types.Tuple(arguments))
    return compiler.compile_extra(typing, target, function, (values,), None, flags, {}, library)


def processor() -> str:
    """What the machine code is for."""
    return repr(cpu_target.target_context.codegen().magic_tuple())


def to_bytes(compiled: Any) -> bytes:
    return serialize.dumps(compiled._reduce())


def from_bytes(content: bytes) -> Any:
    return compiler.CompileResult._rebuild(cpu_target.target_context, *pickle.loads(content))
