"""The three kinds of compiled code.

- A *kernel* is a function that Python calls.
- A *component* is a group of functions that several kernels share, or that only some calls need,
  such as those for point clouds. Kernels call them through a table of their addresses.
- A *routine* is compiled into each kernel or component that calls it.

Kernels and components are the *units*: each is compiled once for each dtype, when a call first
needs it, and cached on disk. Their argument types follow from their annotations, so no option can
make a second variant.
"""

import functools
import gc
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir

from ..base import KernelError
from . import cache, subnormals
from .internals import machine_code
from .internals.annotations import Indices, numba_type, signature_of
from .internals.lowering import emit_call, function_type
from .internals.references import contents, load_field
from .internals.routines import array_address, compile_routine, declare, declare_routine

if numba.config.DISABLE_JIT:
    raise KernelError("NUMBA_DISABLE_JIT is set, and otbatch's kernels do not run as Python.")

FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT64: np.dtype = np.dtype(np.float64)
DTYPES = FLOAT32, FLOAT64

LONGEST_WAIT = 0.05
"""The seconds for which the main thread may block. A signal does not always wake it."""

UNITS: list["Unit"] = []
_TABLE: list[Callable[..., Any]] = []  # the functions of all the components

_I64 = ir.IntType(64)


def routine(function: Callable[..., Any]) -> Any:
    """Let compiled code call this function. It is inlined."""
    declare_routine(function, is_inlined=True)
    return function


def separate(function: Callable[..., Any]) -> Any:
    """A routine that need not be inlined: it has many callers, or its loop needs every register.

    Within it, the fields of a ``Work`` are known not to change, and so stay in registers.
    """
    declare_routine(function, is_inlined=False)
    return function


class Unit:
    """Compiled code with a file of its own in the cache."""

    def __init__(self, purpose: str, dtypes: Sequence[np.dtype]) -> None:
        self.purpose, self.dtypes = purpose, dtypes
        self._compiled: dict[np.dtype, Any] = {}
        self._failures: dict[np.dtype, Exception] = {}
        UNITS.append(self)

    def _entry(self, real: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A new function of one tuple for Python to call, and the types of that tuple's values."""
        raise NotImplementedError

    def file_name(self, dtype: np.dtype) -> str:
        return "_".join([*self.purpose.split(), dtype.name])

    def is_cached(self, dtype: np.dtype) -> bool:
        return cache.read(self.file_name(dtype)) is not None

    def has_been_tried(self, dtype: np.dtype) -> bool:
        return dtype in self._compiled or dtype in self._failures

    def prepare(self, dtype: np.dtype) -> None:
        """Load it from the cache, or compile it. A failure is kept, since it may take seconds."""
        try:
            content = cache.read(self.file_name(dtype))
            compiled = machine_code.from_bytes(content) if content else self._compile(dtype)
        except Exception as error:  # a Numba that does not fit can raise anything
            self._failures[dtype] = error
        else:
            self._compiled[dtype] = compiled

    def _compile(self, dtype: np.dtype) -> Any:
        function, arguments = self._entry(numba.from_dtype(dtype))
        function.__qualname__ = f"{self.file_name(dtype)}_{cache.fingerprint()}"  # its symbol
        was_collecting = gc.isenabled()
        gc.disable()  # the compiler makes millions of objects, and frees few
        try:
            compiled = machine_code.compile_entry_point(function, arguments)
        finally:
            if was_collecting:
                gc.enable()
        cache.write(self.file_name(dtype), machine_code.to_bytes(compiled))
        return compiled

    def entry_point(self, dtype: np.dtype) -> Callable[[tuple[Any, ...]], Any]:
        if error := self._failures.get(dtype):
            message = f"Numba cannot compile otbatch's kernel for {self.purpose}. {error}"
            raise KernelError(message) from error
        return self._compiled[dtype].entry_point


class Component(Unit):
    """Its entry point writes the addresses of its functions into a table."""

    def __init__(self, purpose: str, dtypes: Sequence[np.dtype] = DTYPES) -> None:
        super().__init__(purpose, dtypes)
        self._functions: list[Callable[..., Any]] = []

    def function(self, function: Callable[..., Any]) -> Any:
        """Add a function. Its first argument is a ``Work``, whose ``table`` its callers read."""
        slot = len(_TABLE)
        _TABLE.append(function)
        self._functions.append(function)

        def signature_for(work: Any, *_: Any) -> Any:
            own = (signature_of(function, numba.from_dtype(dtype)) for dtype in DTYPES)
            return next(signature for signature in own if signature.args[0] == work)

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            table = load_field(context, builder, call.args[0], values[0], "table")
            address = builder.load(_slot_in(builder, table, slot), typ=_I64)
            callee = builder.inttoptr(address, ir.PointerType(function_type(context, call)))
            return emit_call(context, builder, callee, call, values)

        declare(function, signature_for, lower)
        return function

    def _entry(self, real: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        table_type = numba_type(Indices, real)

        def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
            table = array_address(context, builder, table_type, values[0])
            for function in self._functions:
                signature = signature_of(function, real)
                compiled = compile_routine(function, signature.args, False, signature.return_type)
                address = builder.ptrtoint(compiled.declared_in(context, builder), _I64)
                builder.store(address, _slot_in(builder, table, _TABLE.index(function)))
            return context.get_dummy_value()

        write_addresses = numba.extending.intrinsic(lambda _, table: (numba.void(table), emit))
        return lambda values: write_addresses(*contents(values)), (table_type,)


def _slot_in(builder: Any, table: Any, slot: int) -> Any:
    return builder.gep(table, [_I64(slot)], source_etype=_I64)


class Loaded(NamedTuple):
    """A kernel that is ready to run."""

    entry_point: Callable[[tuple[Any, ...]], Any]
    table: np.ndarray
    """The addresses of its components' functions. Those of the other components are null."""

    def __call__(self, *arguments: Any) -> Any:
        return self.entry_point(arguments)


class CompiledKernel(Unit):
    """``kernel.load(dtype, *components)`` gives a function to call."""

    def __init__(
        self,
        function: Callable[..., Any],
        purpose: str,
        needs: Sequence[Component],
        dtypes: Sequence[np.dtype],
    ) -> None:
        super().__init__(purpose, dtypes)
        self._function, self._needs = routine(function), needs
        self.load = functools.cache(self._load)

    def _entry(self, real: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        function = self._function

        def entry(values: Any) -> Any:
            mode = subnormals.swap_mode(subnormals.FLUSH)
            result = function(*contents(values))
            subnormals.swap_mode(mode)
            return result

        return entry, signature_of(function, real).args

    def _load(self, dtype: np.dtype, *optional: Component) -> Loaded:
        """With the components that it always needs, and these. It compiles what is not cached."""
        components = *self._needs, *optional
        off_main_thread(functools.partial(_prepare, [self, *components], dtype))
        table = np.zeros(len(_TABLE), np.int64)
        for component in components:
            component.entry_point(dtype)((table,))
        return Loaded(self.entry_point(dtype), table)


def kernel(
    purpose: str, needs: Sequence[Component] = (), dtypes: Sequence[np.dtype] = DTYPES
) -> Callable[[Callable[..., Any]], CompiledKernel]:
    """Make a ``CompiledKernel`` of a function. ``purpose`` completes "compiling kernels for"."""
    return lambda function: CompiledKernel(function, purpose, needs, dtypes)


def off_main_thread(task: Callable[[], None]) -> None:
    """Run a task that would delay Ctrl-C, or lose it as LLVM's calls back into Python do.

    Only the main thread gets that signal. It then returns at once, and leaves the task running.
    """
    if threading.current_thread() is not threading.main_thread():
        return task()
    helper = ThreadPoolExecutor(1)
    done = helper.submit(task)
    helper.shutdown(wait=False)
    while wait([done], LONGEST_WAIT).not_done:
        pass
    return done.result()


def _prepare(units: Sequence[Unit], dtype: np.dtype) -> None:
    """A wait is announced by the logger, because a warning could be turned into an error."""
    with machine_code.COMPILER_LOCK:
        new = [unit for unit in units if not unit.has_been_tried(dtype)]
        if purposes := ", ".join(unit.purpose for unit in new if not unit.is_cached(dtype)):
            logging.getLogger("otbatch").warning(
                f"otbatch is compiling its {dtype} CPU kernels for {purposes}. "
                "This takes some seconds, and is cached. python -m otbatch.compile does all ahead."
            )
        for unit in new:
            unit.prepare(dtype)
