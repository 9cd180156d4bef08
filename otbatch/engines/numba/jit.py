"""How the kernels are compiled and cached."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numba
from numba.core import event

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is inlined: a ``Work`` is slow to pass."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def separate(function: Callable[..., Any]) -> Any:
    """Compile a routine that is not inlined, since its loop needs every register."""
    return numba.njit(no_cpython_wrapper=True, forceinline=False, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point. It is cached on disk if any of Numba's cache folders is writable."""
    try:
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(nogil=True, **_OPTIONS)(function)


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
