"""The files that hold the compiled code: one for each kernel or component, and each dtype.

Each file begins with a checksum, and lies in a folder that is named by the ``fingerprint``.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import numba
from numba.misc.appdirs import user_cache_dir

from .internals.machine_code import processor
from .internals.routines import DECLARED

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_COMPILER = f"{__package__}.internals", f"{__package__}.jit"


def folders() -> list[Path]:
    """Files are read from all of them, and written to the first one that is writable."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "otbatch")]
    return [Path(__file__).with_name("__pycache__"), Path(user_cache_dir("otbatch", False))]


def _source_of(module_name: str) -> bytes:
    """Through the module's loader, which can also read from an archive."""
    module: Any = sys.modules[module_name]
    return module.__loader__.get_data(module.__file__)


@functools.cache
def fingerprint() -> str:
    """A hash of the kernels' sources, the processor, and the versions of Numba and Python.

    The sources are the modules that hold compiled code or its compiler. Of the rest of the package,
    only the numbers that compiled code reads count.
    """
    functions = list(filter(inspect.isfunction, DECLARED))
    modules = {function.__module__ for function in functions}
    modules.update(name for name in list(sys.modules) if name.startswith(_COMPILER))
    digest = hashlib.sha256(f"{numba.__version__} {sys.version_info[:2]} {processor()}".encode())
    for name in sorted(modules):
        digest.update(_source_of(name))
    for function in functions:  # in their order, which is also that of the components' table
        values = map(function.__globals__.get, function.__code__.co_names)
        numbers = [value for value in values if isinstance(value, int | float | tuple)]
        digest.update(f"{function.__qualname__} {numbers}".encode())
    return digest.hexdigest()[:16]


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{fingerprint()} {name}".encode() + content).digest()


def read(name: str) -> bytes | None:
    """A damaged or misplaced file counts as absent: its machine code would load, and then crash."""
    for folder in folders():
        with contextlib.suppress(OSError):
            stored = (folder / fingerprint() / name).read_bytes()
            checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
            if _checksum(name, content) == checksum:
                return content
    return None


def write(name: str, content: bytes) -> None:
    """Another process sees the whole file or none. If no folder takes it, nothing happens."""
    for folder in folders():
        path = folder / fingerprint() / name
        draft = path.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(name, content) + content)
            os.replace(draft, path)
            return
