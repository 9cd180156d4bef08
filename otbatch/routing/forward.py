"""Choose the engines for a batch, and hand what one leaves unfinished to the next."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..algorithm import potentials
from ..algorithm.accelerators import Accelerator, Anderson, IterativeNewton, Newton
from ..algorithm.batch import Batch, Targets
from ..algorithm.loop import Leg
from ..algorithm.schedule import direct_after
from ..core.problem import Problem, Result, Settings
from ..core.status import NOT_CONVERGED
from ..costs.streamed import Reduce
from ..kernels.base import KernelError

ENGINES = ("auto", "reference", "torch", "numba", "triton")
EXTRAS = {"numba": "cpu", "triton": "gpu"}
INSTALLED = {name: importlib.util.find_spec(name) is not None for name in EXTRAS}

_NEWTON_STEPS = 100  # or a tenth of a larger budget; most samples need under 30
_ITERATIVE_NEWTON_STEPS = 10  # each may cost half of the budget; most samples need under 6
_NEWTON_PAIRS = 2**22  # each step holds a few matrices of this size
_NEWTON_BUDGET = 500  # a smaller n_iter asks for speed, and Newton's steps are slow

Outputs = tuple[Tensor, ...]

_OLDEST_TRITON = "3.6"
_OLDEST_GPU = (8, 0)  # the compute capability of Ampere

_failures: dict[str, str] = {}  # by device type: why "auto" no longer tries its tuned engine


class Tuned(Protocol):
    """A module of kernels for the cases that it is good at."""

    def reducers(self, settings: Settings) -> dict[torch.dtype, Reduce]:
        """Its passes over large clouds for these settings, by the dtype in which they compute."""

    def capacity(self, batch: Batch) -> int:
        """For how many sweeps it takes this batch whole; 0 if not at all."""

    def solve(self, batch: Batch, init: Tensor | None, budget: int) -> Result:
        """A sample that it declines has ``NOT_CONVERGED``, NaN potentials and no sweeps."""

    def pull_back(
        self,
        batch: Batch,
        f: Tensor,
        g: Tensor,
        seed: Tensor,
        linear: bool,
        in_weights: bool,
        targets: Targets,
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """Differentiate ``seed`` times ``linear`` or ``regularized``, on the bins that have mass.

        The gradients in ``x`` and ``y`` go to ``targets``. It returns those in ``a`` and ``b`` if
        ``in_weights``, and the adjoint system's residual over the mass. That is NaN for a sample
        that it declines, whose gradients are zero.
        """


def _triton_version() -> TorchVersion:
    return TorchVersion(importlib.import_module("triton").__version__)


@functools.cache
def _load(name: str) -> Tuned:
    if name == "triton" and _triton_version() < _OLDEST_TRITON:
        raise ImportError(
            f"engine is 'triton', which needs Triton {_OLDEST_TRITON} or later, but this is Triton "
            f"{_triton_version()}. Use torch 2.11 or later, which brings it, or pass engine='auto'."
        )
    return cast(Tuned, importlib.import_module(f"..kernels.{name}", __package__))


@functools.cache
def _usual_engine(device: torch.device) -> str | None:
    """The installed tuned engine that is known to work on this kind of device."""
    if device.type == "cpu" and INSTALLED["numba"]:
        return "numba"
    if device.type == "cuda" and INSTALLED["triton"] and torch.version.hip is None:
        is_recent = torch.cuda.get_device_capability(device) >= _OLDEST_GPU
        return "triton" if is_recent and _triton_version() >= _OLDEST_TRITON else None
    return None


def tuned_engine(settings: Settings, device: torch.device) -> Tuned | None:
    """The tuned engine that the settings ask for.

    "auto" takes none if it may not read, since it could not hand on the samples that are declined.
    """
    if settings.engine in EXTRAS:
        return _load(settings.engine)
    may_read = settings.may_read() or device.type == "cpu"
    if settings.engine != "auto" or not may_read or device.type in _failures:
        return None
    try:
        name = _usual_engine(device)
        return _load(name) if name else None
    except Exception as error:  # a compiler that does not fit its libraries can raise anything
        raise KernelError(f"The tuned kernels do not load: {error}") from error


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


def taking(batch: Batch) -> Tuned | None:
    """The tuned engine, if it takes this batch whole."""
    engine = tuned_engine(batch.settings, batch.a.device)
    return engine if engine and engine.capacity(batch) else None


def solve(batch: Batch, init: Tensor | None) -> Result:
    """Solve a batch, starting from ``g = init``.

    Samples that are still running near the end of the budget, or once it is the cheaper way on,
    get Newton's steps.
    """
    settings, budget, engine = batch.settings, batch.settings.n_iter, taking(batch)
    patience = direct_after(batch.b.shape[1]) if batch.pairs <= _NEWTON_PAIRS else None
    newton = settings.tol > 0 and budget >= _NEWTON_BUDGET
    newton_steps = max(_NEWTON_STEPS, budget // 10) if patience else _ITERATIVE_NEWTON_STEPS
    budget -= newton_steps if newton else 0
    if engine:
        result = engine.solve(batch, init, min(budget, engine.capacity(batch)))
    else:
        result = potentials.solve(batch, init, Leg(budget, patience if newton else None))
    if not (batch.may_read() and (engine or newton) and result.status.any()):
        return result

    if engine and len(declined := _unfinished(result, 1)):
        rest = replace(batch.select(declined), settings=settings._replace(engine="torch"))
        solved = solve(rest, None if init is None else init[declined])
        for field, update in zip(result, solved, strict=True):
            field[declined] = update
    if newton:
        _resume(batch, result, newton_steps, Newton if patience else IterativeNewton)
    _resume(batch, result, settings.n_iter, Anderson)
    return result


def _resume(batch: Batch, result: Result, sweeps: int, accelerator: type[Accelerator]) -> None:
    """Give the unfinished samples up to this many more sweeps, and keep what improves on them."""
    n_iter = batch.settings.n_iter
    samples = _unfinished(result, n_iter)
    if not len(samples):
        return
    spent = result.n_iter[samples]
    leg = Leg(min(sweeps, n_iter - int(spent.max())), resumed=True)
    more = potentials.solve(batch.select(samples), result.g[samples], leg, accelerator)
    better = ((more.status & NOT_CONVERGED) == 0) | (more.error <= result.error[samples])
    for field, update in zip(result, more, strict=True):
        field[samples[better]] = update[better]
    result.n_iter[samples] = spent + more.n_iter


def _unfinished(result: Result, sweeps: int) -> Tensor:
    """The samples that have not converged, and have had fewer sweeps than this."""
    return (((result.status & NOT_CONVERGED) != 0) & (result.n_iter < sweeps)).nonzero()[:, 0]
