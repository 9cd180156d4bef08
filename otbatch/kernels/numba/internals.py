"""Every use of Numba's internals. A new release of Numba can break this file, and no other.

If the rest of this file fails, so does loading the engine, and ``engine="auto"`` runs on torch.
"""

import contextlib
import graphlib
import hashlib
import operator
import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding
from llvmlite.ir import IntType, PointerType
from numba import extending, types
from numba.core import (
    caching,
    cgutils,
    codegen,
    compiler,
    compiler_machinery,
    event,
    imputils,
    ir,
    ir_utils,
    serialize,
    untyped_passes,
)
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global, signature

# These are for closures and array expressions, which routines do not have.
_IDLE_PASSES = ("inline_closure_likes", "nopython_rewrites", "inline_overloads")


class Reference(types.Type):
    """The type of a named tuple's address, whose fields read as the tuple's own do."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record})")

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return "Reference", (self._code,)  # the whole name would make very long symbols


@extending.register_model(Reference)
class _ReferenceModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Reference) -> None:
        super().__init__(manager, kind, PointerType(manager.lookup(kind.record).get_value_type()))


@extending.infer_getattr
class _ReferenceFields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        return kind.record[kind.record.fields.index(name)]


@extending.lower_getattr_generic(Reference)
def load_field(context: Any, builder: Any, kind: Reference, address: Any, name: str) -> Any:
    place = kind.record.fields.index(name)
    indices = [IntType(32)(0), IntType(32)(place)]
    field = builder.gep(address, indices, inbounds=True)
    value = builder.load(field, typ=context.get_value_type(kind.record[place]))
    return imputils.impl_ret_borrowed(context, builder, kind.record[place], value)


@extending.intrinsic
def by_reference(typing_context: Any, record: Any) -> Any:
    """A named tuple that is cheap to pass on. It lasts until the calling function returns.

    Numba passes a tuple field by field, and for a large one that is most of the code to compile.
    """

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return cgutils.alloca_once_value(builder, values[0])

    return Reference(record)(record), emit


class _Whole(codegen.JITCodeLibrary):
    """A kernel's LLVM code.

    Numba would optimise it twice, to prune reference counts, of which it has none. Its loops are
    short and already hold vectors, so unrolling and vectorising them would only take time.
    """

    _linking_libraries: list[Any]

    def finalize(self) -> None:
        """Link in every routine that it needs, each after all its callers."""
        callees: dict[Any, list[Any]] = {}
        waiting = [self]
        while waiting:
            library = waiting.pop()
            if library not in callees:
                callees[library] = library._linking_libraries
                waiting += callees[library]
        *needed, _ = graphlib.TopologicalSorter(callees).static_order()
        self._linking_libraries = needed[::-1]
        super().finalize()

    def _optimize_final_module(self) -> None:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


class _Fragment(codegen.JITCodeLibrary):
    """A routine's LLVM code, which is only ever linked into a kernel.

    Numba would optimise it and make machine code of it, and again within each of its callers. That
    is half of the time of a compilation.
    """

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def finalize(self) -> None:
        self._finalized = True


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _DecideAbsentFields(compiler_machinery.FunctionPass):
    """Replace ``argument.field is None`` by its answer, which the argument's type gives.

    Numba then drops the branch that is not taken. By itself it does so only for a whole argument.
    """

    _name = "decide_absent_fields"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        def definition(variable: Any) -> Any:
            return ir_utils.guard(ir_utils.get_definition, state.func_ir, variable)

        def type_of(value: Any) -> Any:
            if isinstance(value, ir.Arg):
                return state.args[value.index]
            is_field = isinstance(value, ir.Expr) and value.op == "getattr"
            owner = type_of(definition(value.value)) if is_field else None
            owner = owner.record if isinstance(owner, Reference) else owner
            if isinstance(owner, types.BaseNamedTuple):
                return owner[owner.fields.index(value.attr)]
            return None

        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                test = assignment.value
                is_binary = isinstance(test, ir.Expr) and test.op == "binop"
                if not (is_binary and test.fn in (operator.is_, operator.is_not)):
                    continue
                kind = type_of(definition(test.lhs))
                if kind is not None:
                    assignment.value = ir.Const(test.fn(kind, types.none), test.loc)
        state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
        return True


class KernelCompiler(compiler.Compiler):
    """Numba's pipeline, for an entry point."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _Whole(self.state.targetctx.codegen(), "kernel")
        self.state.library.enable_object_caching()


class RoutineCompiler(compiler.Compiler):
    """Numba's pipeline, for a function that only kernels call."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _Fragment(self.state.targetctx.codegen(), "routine")

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.add_pass_after(_DecideAbsentFields, untyped_passes.RewriteSemanticConstants)
        pipeline.passes = [
            entry for entry in pipeline.passes if entry[0].name() not in _IDLE_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


def lean_options(is_entry_point: bool) -> dict[str, bool]:
    """Undocumented options that only save time. Those that this Numba lacks are left out."""
    options = {"no_cfunc_wrapper": True, "_nrt": False}  # the kernels allocate nothing
    if not is_entry_point:
        options["no_cpython_wrapper"] = True
    known = getattr(numba.core.cpu, "CPUTargetOptions", None)
    return {name: value for name, value in options.items() if hasattr(known, name)}


def emit_call(context: Any, builder: Any, routine: Any, kinds: Sequence[Any], values: Any) -> None:
    """Call a routine from code that is being emitted, in a function of any convention."""
    routine.compile(tuple(kinds))
    compiled = routine.overloads[tuple(kinds)]
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)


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


def _sealed(content: Any) -> tuple[bytes, bytes]:
    pickled = serialize.dumps(content)
    return hashlib.sha256(pickled).digest(), pickled


def _unsealed(digest: bytes, pickled: bytes) -> Any:
    if hashlib.sha256(pickled).digest() != digest:
        raise ValueError("The checksum does not match.")
    return pickle.loads(pickled)


class _CheckedFiles(caching.IndexDataCacheFile):
    """A cache in which a damaged file counts as absent, so that Numba writes it again.

    Each file has a checksum, since damaged machine code would load, and then crash. A data file
    also holds its key: two processes that save at once can give different kernels the same name.
    """

    def _load_index(self) -> dict[Any, str]:
        try:
            return _unsealed(*super()._load_index())
        except Exception:  # unpickling garbage can raise anything
            return {}

    def _save_index(self, overloads: dict[Any, str]) -> None:
        super()._save_index(_sealed(overloads))

    def load(self, key: Any) -> Any:
        try:
            saved_key, data = _unsealed(*super().load(key))
        except Exception:
            return None
        return data if saved_key == key else None

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk the kernel still runs
            super().save(key, _sealed((key, data)))


def check_cache_files(dispatcher: Any) -> None:
    """Have the dispatcher compile again when its cache is damaged."""
    dispatcher._cache._cache_file.__class__ = _CheckedFiles


def remember_failures(dispatcher: Any) -> None:
    """Compile only once for each combination of argument types, since a failure takes seconds."""
    compile_for, failures = dispatcher.compile, {}

    def compile_once(argument_types: Any) -> Any:
        if argument_types not in failures:
            try:
                return compile_for(argument_types)
            except Exception as error:
                failures[argument_types] = f"{type(error).__name__}: {error}"
        raise RuntimeError(failures[argument_types])

    dispatcher.compile = compile_once
