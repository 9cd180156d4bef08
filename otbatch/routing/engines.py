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
from ..core.precision import FLOAT32_PRODUCTS_TOL, has_exact_float32_products
from ..core.problem import Problem, Settings
from ..kernels.base import Engine, KernelError

ENGINES = ("auto", "reference", "torch", "numba", "triton")
EXTRAS = {"numba": "cpu", "triton": "gpu"}
"""The tuned engines, each with the extra that installs it."""
INSTALLED = {name: importlib.util.find_spec(name) is not None for name in EXTRAS}

_OLDEST_TRITON = "3.6"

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


@functools.cache
def load(name: str) -> Engine:
    if name == "triton":
        version = TorchVersion(importlib.import_module("triton").__version__)
        if version < _OLDEST_TRITON:
            raise ImportError(
                f"engine is 'triton', which needs Triton {_OLDEST_TRITON} or later, but this is "
                f"{version}. Use torch 2.11 or later, which brings it, or pass engine='auto'."
            )
    return cast(Engine, importlib.import_module(f"..kernels.{name}", __package__))


def tuned_engine(settings: Settings, device: torch.device) -> Engine | None:
    """The tuned engine that the settings ask for. "auto" takes Triton only once it is measured."""
    if settings.engine in EXTRAS:
        return load(settings.engine)
    if settings.engine != "auto" or device.type != "cpu" or not INSTALLED["numba"]:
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


def engine_for(batch: Batch, is_tuned: Tensor | None = None) -> Engine | None:
    """The tuned engine, if it supports this batch. Given ``is_tuned``, it must have solved some."""
    if batch.settings.group or batch.settings.partial:  # of these it can serve only the passes
        return None
    engine = tuned_engine(batch.settings, batch.a.device)
    if engine and is_tuned is not None and is_tuned.is_cpu and not is_tuned.any():
        return None
    return engine if engine and engine.capacity(batch) else None


def takes_float32_products(batch: Batch) -> bool:
    """Whether the torch engine is to try them. What a tuned engine leaves is beyond float32.

    Their range has to be checked, which takes reads.
    """
    settings = batch.settings
    is_narrower = settings.dtype == torch.float32 and settings.working_dtype == torch.float64
    is_too_tight = 0 < settings.tol < FLOAT32_PRODUCTS_TOL
    has_forms = settings.may_read() and not (settings.unroll or settings.partial)
    if not is_narrower or is_too_tight or not has_forms:
        return False
    return has_exact_float32_products() and engine_for(batch) is None


def has_rounded_f(batch: Batch) -> bool:
    """Whether ``f`` may come from a kernel in a narrower dtype than the working one."""
    settings = batch.settings
    may_be_narrow = settings.dtype != settings.working_dtype and not settings.unroll
    return may_be_narrow or engine_for(batch) is not None


def with_fallback(operator: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Run ``operator(problem, ...)`` again on torch if "auto" needs a kernel that is broken.

    That holds for this call alone, so the other kernels stay in use.
    """

    @functools.wraps(operator)
    def run(problem: Problem, *rest: Any) -> Outputs:
        try:
            return operator(problem, *rest)
        except KernelError as error:
            if problem.settings.engine != "auto" or problem.settings.group:  # the others go on
                raise
            _warn_once(str(error))
        return operator(problem._replace(settings=problem.settings._replace(engine="torch")), *rest)

    return run
