"""Functions that only compiled code calls: how they get their types and their LLVM code."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types
from numba.core import (
    bytecode,
    callconv,
    cgutils,
    codegen,
    funcdesc,
    interpreter,
    ir_utils,
    ssa,
    typed_passes,
)
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, fold_arguments, infer_global
from numba.extending import lower_builtin

from .lowering import RoutineLowering, emit_call, function_type

DECLARED: list[Any] = []
"""Every function that compiled code may call."""

_serial_numbers = itertools.count()


def declare(
    function: Any, signature_for: Callable[..., Any], lower: Any, *forms: tuple[Any, ...]
) -> None:
    """Let compiled code call ``function``.

    Args:
        signature_for: Maps the arguments' types to the call's signature, or to None.
        lower: ``lower(context, builder, signature, values)`` emits the call.
        forms: The classes of the arguments' types that this is for. By default it is for all.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature_for(*map(types.unliteral, arguments))

    infer_global(function, types.Function(Template))
    for form in forms or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *form)(lower)
    DECLARED.append(function)


def array_address(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """The address of an array's first entry, in code that is being emitted."""
    return context.data_model_manager[kind].get(builder, array, "data")


class Fragment(codegen.JITCodeLibrary):
    """LLVM code that is optimised only once it is part of a whole kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def finalize(self) -> None:
        self._finalized = True


@functools.cache
def _typing_context() -> Any:
    """Numba's, but it resolves each kind of call once, and ignores the values of constants."""
    context, known = copy.copy(cpu_target.typing_context), {}

    def resolve(function: Any, arguments: Any, keywords: Any) -> Any:
        plain = tuple(map(types.unliteral, arguments))
        named = {name: types.unliteral(kind) for name, kind in dict(keywords).items()}
        call = function, plain, *named.items()
        if call not in known:
            known[call] = cpu_target.typing_context.resolve_function_type(function, plain, named)
        return known[call]

    context.resolve_function_type = resolve
    return context


@functools.cache
def _target_context() -> Any:
    """Numba's, with no reference counts, and no exception for a division by zero."""
    usual = cpu_target.target_context
    errors = callconv.create_error_model("numpy", usual)
    context = usual.subtarget(enable_nrt=False, error_model=errors)
    context.get_function = functools.cache(context.get_function)
    return context


@functools.cache
def _in_ssa_form(function: Any) -> Any:
    identity = bytecode.FunctionIdentity.from_function(function)
    function_ir = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    function_ir = ssa.reconstruct_ssa(function_ir)
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
    return function_ir


class Routine(NamedTuple):
    """A function's LLVM code for some types of arguments."""

    name: str
    signature: Any
    library: Any

    def declared_in(self, context: Any, builder: Any) -> Any:
        """The LLVM function, for code that is being emitted."""
        context.add_linking_libs([self.library])
        kind = function_type(context, self.signature)
        return cgutils.get_or_insert_function(builder.module, kind, self.name)

    def emit_call(self, context: Any, builder: Any, values: Sequence[Any]) -> Any:
        callee = self.declared_in(context, builder)
        return emit_call(context, builder, callee, self.signature, values)


@functools.cache
def compile_routine(
    function: Any, arguments: tuple[Any, ...], is_inlined: bool, result: Any = None
) -> Routine:
    """For these types. That of the result is inferred unless it is given."""
    context, name = _target_context(), f"{function.__name__}.{next(_serial_numbers)}"
    function_ir = _in_ssa_form(function)
    variables, result, calls, _ = typed_passes.type_inference_stage(
        _typing_context(), context, function_ir, arguments, result
    )
    description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        function_ir, variables, result, calls, lambda *_, **__: name, is_inlined, False, ()
    )
    library = Fragment(context.codegen(), name)
    with context.push_code_library(library):
        RoutineLowering(context, library, description, function_ir).lower()
    return Routine(name, result(*arguments), library)


def declare_routine(function: Any, is_inlined: bool) -> None:
    """Let compiled code call a Python function, which is compiled for each call's types."""
    parameters = inspect.signature(function)

    def signature_for(*arguments: Any) -> Any:
        folded = fold_arguments(
            parameters,
            arguments,
            {},
            normal_handler=lambda index, parameter, kind: kind,
            default_handler=None,
            stararg_handler=lambda index, parameter, kinds: types.StarArgTuple(kinds),
        )
        return compile_routine(function, folded, is_inlined).signature.replace(pysig=parameters)

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return compile_routine(function, call.args, is_inlined).emit_call(context, builder, values)

    declare(function, signature_for, lower)
