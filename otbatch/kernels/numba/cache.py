"""The files that hold the compiled kernels."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import uuid
from pathlib import Path

import numba
from numba.misc.appdirs import user_cache_dir

from .internals.machine_code import processor
from .internals.routines import DECLARED

_HERE = Path(__file__).parent
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def folders() -> list[Path]:
    """Files are read from all of them, and written to the first one that is writable."""
    chosen = Path(numba.config.CACHE_DIR or _HERE / "__pycache__")
    return [folder / "otbatch" for folder in (chosen, Path(user_cache_dir("numba", False)))]


@functools.cache
def fingerprint() -> str:
    """Of what the kernels are built from, and of what they are built for.

    The sources are the files that hold compiled code or its compiler. Of the rest of the package,
    only the numbers that compiled code reads count.
    """
    functions = list(filter(inspect.isfunction, DECLARED))
    sources = {Path(inspect.getfile(function)) for function in functions}
    sources.update(_HERE.glob("internals/*.py"), [_HERE / "jit.py"])
    digest = hashlib.sha256(f"{numba.__version__} {sys.version_info[:2]} {processor()}".encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    for function in functions:  # in their order, which is also that of the components' table
        values = map(function.__globals__.get, function.__code__.co_names)
        numbers = [value for value in values if isinstance(value, int | float | tuple)]
        digest.update(f"{function.__qualname__} {numbers}".encode())
    return digest.hexdigest()[:16]


def _paths(name: str) -> list[Path]:
    return [folder / fingerprint() / name for folder in folders()]


def read(name: str) -> bytes | None:
    """A damaged file counts as absent: its machine code would load, and then crash."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
            if hashlib.sha256(content).digest() == checksum:
                return content
    return None


def write(name: str, content: bytes) -> None:
    """Another process sees the whole file or none. If no folder takes it, nothing happens."""
    for path in _paths(name):
        draft = path.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            os.replace(draft, path)
            return
