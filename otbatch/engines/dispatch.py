"""Choose the engines for a batch, and hand what one leaves unfinished to the next."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, cast

import torch
from torch import Tensor

from ..batch import Batch, Table
from ..costs.streamed import Reduce
from ..problem import Result, Settings
from ..status import NOT_CONVERGED
from .schedule import direct_after
from .torch import potentials

ENGINES = ("auto", "reference", "torch", "numba", "triton")
EXTRAS = {"numba": "cpu", "triton": "gpu"}
INSTALLED = {name: importlib.util.find_spec(name) is not None for name in EXTRAS}

_NEWTON_STEPS = 100  # several times what the hardest tested problems take
_NEWTON_BUDGET = 500  # a smaller n_iter asks for speed, and Newton's steps are slow


class Tuned(Protocol):
    """A module of kernels for the cases that it is good at."""

    def reducer(self, settings: Settings) -> Reduce | None:
        """Its pass over large clouds, if it has one for these settings."""

    def capacity(self, batch: Batch) -> int:
        """For how many sweeps it takes this batch whole; 0 if not at all."""

    def solve(self, batch: Batch, init: Tensor | None, budget: int) -> Result:
        """A sample that it declines has ``NOT_CONVERGED``, NaN potentials and no sweeps."""

    def adjoint(
        self, batch: Batch, g: Tensor, seed: Tensor, linear: bool, targets: tuple[Table | None, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add ``seed`` times the cost's gradient of ``linear`` or ``regularized`` to ``targets``.

        Returns u and v, which solve the adjoint system of ``linear`` on the bins with mass, and
        the residual over the mass. That is NaN for a sample that it declines, which adds nothing.
        """


@functools.cache
def _load(name: str, required: bool) -> Tuned | None:
    try:
        return cast(Tuned, importlib.import_module(f".{name}", __package__))
    except ImportError as error:
        if required:
            raise
        warnings.warn(f"{name} does not import, so the torch engine runs: {error}", stacklevel=1)
        return None


def tuned_engine(settings: Settings, device: torch.device) -> Tuned | None:
    """The tuned engine that the settings ask for. "auto" takes Triton only once it is measured."""
    if settings.engine in EXTRAS:
        return _load(settings.engine, True)
    if settings.engine == "auto" and device.type == "cpu" and INSTALLED["numba"]:
        return _load("numba", False)
    return None


Stage = Callable[[Batch, Tensor | None, int], Result]


def _stages(batch: Batch) -> Iterator[tuple[Stage, int]]:
    """The solvers to run in turn, each on what the last left unfinished, and their sweeps."""
    settings, budget = batch.settings, batch.settings.n_iter
    patience = direct_after(batch.b.shape[1])
    newton = patience and batch.pairs <= 2**22 and settings.tol > 0 and budget >= _NEWTON_BUDGET
    if newton:
        budget -= _NEWTON_STEPS
    engine = tuned_engine(settings, batch.a.device)
    if engine and (capacity := engine.capacity(batch)):
        yield engine.solve, min(budget, capacity)
    elif newton and patience:
        yield potentials.solve, min(budget, patience)
    if newton:
        yield functools.partial(potentials.solve, newton=True), _NEWTON_STEPS
    yield potentials.solve, settings.n_iter


def solve(batch: Batch, init: Tensor | None) -> Result:
    """Solve a batch, starting from ``g = init``."""
    settings, stages = batch.settings, _stages(batch)
    stage, budget = next(stages)
    result = stage(batch, init, budget)
    if not settings.may_read and not batch.a.is_cpu:
        return result
    for stage, budget in stages:
        if not result.status.any():
            break
        unfinished = ((result.status & NOT_CONVERGED) != 0) & (result.n_iter < settings.n_iter)
        samples = unfinished.nonzero()[:, 0]
        if not len(samples):
            break
        spent = result.n_iter[samples]
        budget = min(budget, settings.n_iter - int(spent.max()))
        more = stage(batch.select(samples), result.g[samples], budget)
        better = ~(more.error > result.error[samples])
        for field, update in zip(result, more, strict=True):
            field[samples[better]] = update[better]
        result.n_iter[samples] = spent + more.n_iter
    return result
