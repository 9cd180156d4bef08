"""How the kernels are compiled and cached."""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from ..base import KernelError
from . import internals, subnormals

if numba.config.DISABLE_JIT:
    raise KernelError("NUMBA_DISABLE_JIT is set, and otbatch's kernels do not run as Python.")

_ROUTINE = {
    "error_model": "numpy",
    "pipeline_class": internals.RoutineCompiler,
    **internals.lean_options(is_entry_point=False),
}
_ENTRY_POINT = {
    "error_model": "numpy",
    "nogil": True,
    "pipeline_class": internals.KernelCompiler,
    **internals.lean_options(is_entry_point=True),
}


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is inlined.

    Of a test ``argument.field is None``, only the branch that is taken is compiled. So a kernel
    holds nothing for the options that its call leaves out.
    """
    return numba.njit(forceinline=True, **_ROUTINE)(function)


def separate(function: Callable[..., Any]) -> Any:
    """Compile a routine that is not inlined, since its loop needs every register."""
    return numba.njit(forceinline=False, **_ROUTINE)(function)


def _entry_point(function: Callable[..., Any]) -> Any:
    """It is cached on disk if any of Numba's cache folders is writable."""
    internals.name_cache_after(function, _sources_digest())
    try:
        compiled = numba.njit(cache=True, **_ENTRY_POINT)(function)
        internals.check_cache_files(compiled)
    except RuntimeError:
        compiled = numba.njit(**_ENTRY_POINT)(function)
    internals.remember_failures(compiled)
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls.

    Named tuples arrive as plain ones, whose type Numba recognises far sooner. The kernel names
    their fields again.
    """
    compiled = _entry_point(function)

    def call(*arguments: Any) -> Any:
        plain = [tuple(own) if isinstance(own, tuple) else own for own in arguments]
        try:
            mode = _swap_subnormal_mode(subnormals.FLUSH)
            try:
                return compiled(*plain)
            finally:
                _swap_subnormal_mode(mode)
        except Exception as error:  # compiled code raises nothing, so this is from the compiler
            raise KernelError(f"Numba cannot compile a kernel of otbatch. {error}") from error

    return call


@functools.cache
def _sources_digest() -> str:
    """A fingerprint of the whole package, since kernels take constants from outside this folder."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@_entry_point
def _swap_subnormal_mode(mode: int) -> int:
    return subnormals.swap_mode(mode)


_announced = threading.Lock()


def _announce(function: Any) -> None:
    """Explain the pause, once. This logs, because a warning could be turned into an error."""
    if function.__module__.startswith(__package__) and _announced.acquire(blocking=False):
        logging.getLogger("otbatch").warning(
            "otbatch is compiling its CPU kernels. This takes some seconds, and is cached."
        )


internals.on_compilation(_announce)
