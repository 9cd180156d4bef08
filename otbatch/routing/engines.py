"""Which engines there are, and which tuned one a call gets."""

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..algorithm.batch import Batch
from ..core.problem import Problem, Settings
from ..kernels.base import Engine, KernelError

ENGINES = ("auto", "reference", "torch", "numba", "triton")
EXTRAS = {"numba": "cpu", "triton": "gpu"}
"""The tuned engines, each with the extra that installs it."""
INSTALLED = {name: importlib.util.find_spec(name) is not None for name in EXTRAS}

_OLDEST_TRITON = "3.6"
_OLDEST_GPU = (8, 0)  # the compute capability of Ampere

_failures: dict[str, str] = {}  # by device type: why "auto" no longer tries its tuned engine

Outputs = tuple[Tensor, ...]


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


def _triton_version() -> TorchVersion:
    return TorchVersion(importlib.import_module("triton").__version__)


@functools.cache
def load(name: str) -> Engine:
    if name == "triton" and _triton_version() < _OLDEST_TRITON:
        raise ImportError(
            f"engine is 'triton', which needs Triton {_OLDEST_TRITON} or later, but this is Triton "
            f"{_triton_version()}. Use torch 2.11 or later, which brings it, or pass engine='auto'."
        )
    return cast(Engine, importlib.import_module(f"..kernels.{name}", __package__))


@functools.cache
def _usual_engine(device: torch.device) -> str | None:
    """The installed tuned engine that is known to work on this kind of device."""
    if device.type == "cpu" and INSTALLED["numba"]:
        return "numba"
    if device.type == "cuda" and INSTALLED["triton"] and torch.version.hip is None:
        is_recent = torch.cuda.get_device_capability(device) >= _OLDEST_GPU
        return "triton" if is_recent and _triton_version() >= _OLDEST_TRITON else None
    return None


def tuned_engine(settings: Settings, device: torch.device) -> Engine | None:
    """The tuned engine that the settings ask for.

    "auto" takes none if it may not read, since it could not hand on the samples that are declined.
    """
    if settings.engine in EXTRAS:
        return load(settings.engine)
    if settings.engine != "auto" or not settings.may_route(device) or device.type in _failures:
        return None
    try:
        name = _usual_engine(device)
        return load(name) if name else None
    except Exception as error:  # a compiler that does not fit its libraries can raise anything
        raise KernelError(f"The tuned kernels do not load: {error}") from error


def engine_for(batch: Batch) -> Engine | None:
    """The tuned engine, if it supports this batch."""
    engine = tuned_engine(batch.settings, batch.a.device)
    return engine if engine and engine.capacity(batch) else None


def with_fallback(operator: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Run ``operator(problem, ...)`` again on torch if "auto" cannot compile its tuned engine."""

    @functools.wraps(operator)
    def run(problem: Problem, *rest: Any) -> Outputs:
        try:
            return operator(problem, *rest)
        except KernelError as error:
            if problem.settings.engine != "auto":
                raise
            reason = str(error)
        if _failures.setdefault(problem.a.device.type, reason) is reason:  # once, among threads
            warnings.warn(f"engine='auto' runs on torch, more slowly. {reason}", stacklevel=1)
        return operator(problem, *rest)

    return run
