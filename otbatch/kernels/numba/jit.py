"""How the kernels are compiled and cached."""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from ..base import KernelError

if numba.config.DISABLE_JIT:
    raise KernelError("NUMBA_DISABLE_JIT is set, and otbatch's kernels do not run as Python.")

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is inlined: a ``Work`` is slow to pass."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def separate(function: Callable[..., Any]) -> Any:
    """Compile a routine that is not inlined, since its loop needs every register."""
    return numba.njit(no_cpython_wrapper=True, forceinline=False, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point. It is cached on disk if any of Numba's cache folders is writable."""
    # Numba notices a change only in the entry point's own file, but names its cache after this.
    function.__qualname__ += f"_{_sources_digest()}"
    try:
        compiled = numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:
        compiled = numba.njit(nogil=True, **_OPTIONS)(function)

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except Exception as error:  # compiled code raises nothing, so this is from the compiler
            raise KernelError(f"Numba cannot compile otbatch's kernels: {error}") from error

    return call


@functools.cache
def _sources_digest() -> str:
    """A fingerprint of the whole package, since kernels take constants from outside this folder."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class _Notice(event.Listener):
    """Explains the pause, once. It logs, because a warning could be turned into an error."""

    _once = threading.Lock()

    def on_start(self, started: Any) -> None:
        ours = started.data["dispatcher"].py_func.__module__.startswith(__package__)
        if ours and self._once.acquire(blocking=False):
            logging.getLogger("otbatch").warning(
                "otbatch is compiling its CPU kernels. This takes some seconds, and is cached."
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())
