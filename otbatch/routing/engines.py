"""Which engines there are, and how they are loaded."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.torch_version import TorchVersion

from ..core.problem import Problem
from ..kernels.base import Engine, KernelError

ENGINES = ("auto", "reference", "torch", "numba", "triton")
EXTRAS = {"numba": "cpu", "triton": "gpu"}
"""The tuned engines, each with the extra that installs it."""
INSTALLED = {name: importlib.util.find_spec(name) is not None for name in EXTRAS}

_OLDEST_TRITON = "3.6"

_Outputs = TypeVar("_Outputs")


def check_installed(engine: str) -> None:
    if not INSTALLED.get(engine, True):
        raise ImportError(
            f"engine is {engine!r}, which is not installed. Install otbatch with its "
            f"'{EXTRAS[engine]}' extra, or pass engine='auto'."
        )


def check_device(engine: str, device: torch.device) -> None:
    if engine not in EXTRAS or device.type == "meta":
        return
    on_gpu = engine == "triton" and os.environ.get("TRITON_INTERPRET") != "1"
    if device.type != ("cuda" if on_gpu else "cpu"):
        raise ValueError(
            f"engine is {engine!r}, which does not run on {device}. Pass engine='auto'."
        )


@functools.cache
def load(name: str) -> Engine:
    if name == "triton":
        version = TorchVersion(importlib.import_module("triton").__version__)
        if version < _OLDEST_TRITON:
            raise ImportError(
                f"engine is 'triton', which needs Triton {_OLDEST_TRITON} or later, but this is "
                f"{version}. Use torch 2.10 or later, which brings it, or pass engine='auto'."
            )
    return cast(Engine, importlib.import_module(f"..kernels.{name}", __package__))


def tuned_engine(name: str, device: torch.device) -> Engine | None:
    """The tuned engine that this name asks for. Off the CPU, "auto" asks for none."""
    if name in EXTRAS:
        return load(name)
    if name != "auto" or device.type != "cpu" or not INSTALLED["numba"]:
        return None
    return _numba_if_it_loads()


@functools.cache
def _numba_if_it_loads() -> Engine | None:
    try:
        return load("numba")
    except Exception as error:  # a Numba that does not fit its NumPy or LLVM can raise anything
        _warn_once(f"Numba's kernels do not load: {error}")
        return None


@functools.cache
def _warn_once(failure: str) -> None:
    warnings.warn(f"engine='auto' falls back to torch, which is slower. {failure}", stacklevel=1)


def with_fallback(operator: Callable[..., _Outputs], problem: Problem, *rest: Any) -> _Outputs:
    """``operator(problem, *rest)``, run again on torch if "auto" needs a kernel that is broken.

    That holds for this call alone, so the other kernels stay in use.
    """
    try:
        return operator(problem, *rest)
    except KernelError as error:
        if problem.settings.engine != "auto" or problem.settings.group:  # the others go on
            raise
        _warn_once(str(error))
    return operator(problem._replace(settings=problem.settings.with_engine("torch")), *rest)
