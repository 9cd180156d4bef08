"""Choose the engines for a batch, and hand what one leaves unfinished to the next."""

import functools
import importlib
import importlib.util
import warnings
from dataclasses import replace
from typing import Protocol, cast

import torch
from torch import Tensor

from ..batch import Batch, Targets
from ..costs.streamed import Reduce
from ..problem import Result, Settings
from ..status import NOT_CONVERGED
from .schedule import direct_after
from .torch import potentials

ENGINES = ("auto", "reference", "torch", "numba", "triton")
EXTRAS = {"numba": "cpu", "triton": "gpu"}
INSTALLED = {name: importlib.util.find_spec(name) is not None for name in EXTRAS}

_NEWTON_STEPS = 100  # or a tenth of a larger budget; most samples need under 30
_NEWTON_PAIRS = 2**22  # each step holds a few matrices of this size
_NEWTON_BUDGET = 500  # a smaller n_iter asks for speed, and Newton's steps are slow


class Tuned(Protocol):
    """A module of kernels for the cases that it is good at."""

    def reducer(self, settings: Settings) -> Reduce | None:
        """Its pass over large clouds, if it has one for these settings."""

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


def taking(batch: Batch) -> Tuned | None:
    """The tuned engine, if it takes this batch whole."""
    engine = tuned_engine(batch.settings, batch.a.device)
    return engine if engine and engine.capacity(batch) else None


def can_hand_over(batch: Batch) -> bool:
    """Whether the host may look at what a tuned engine has left unfinished."""
    return batch.settings.may_read() or batch.a.is_cpu


def solve(batch: Batch, init: Tensor | None) -> Result:
    """Solve a batch, starting from ``g = init``.

    Samples that are still running near the end of the budget, or once it is the cheaper way on,
    get Newton's steps.
    """
    settings, budget, engine = batch.settings, batch.settings.n_iter, taking(batch)
    patience = direct_after(batch.b.shape[1]) if batch.pairs <= _NEWTON_PAIRS else None
    newton = patience is not None and settings.tol > 0 and budget >= _NEWTON_BUDGET
    newton_steps = max(_NEWTON_STEPS, budget // 10) if newton else 0
    budget -= newton_steps
    if engine:
        budget = min(budget, engine.capacity(batch))
        result = engine.solve(batch, init, budget)
    else:
        budget = min(budget, patience) if newton and patience else budget
        result = potentials.solve(batch, init, budget)
    if not (can_hand_over(batch) and (engine or newton) and result.status.any()):
        return result

    if engine and len(declined := _unfinished(result, 1)):
        rest = replace(batch.select(declined), settings=settings._replace(engine="torch"))
        for field, update in zip(result, solve(rest, None), strict=True):
            field[declined] = update
    for with_newton, most in [(True, newton_steps)] * newton + [(False, settings.n_iter)]:
        samples = _unfinished(result, settings.n_iter)
        if not len(samples):
            break
        spent = result.n_iter[samples]
        budget = min(most, settings.n_iter - int(spent.max()))
        more = potentials.solve(batch.select(samples), result.g[samples], budget, with_newton)
        better = ~(more.error > result.error[samples])
        for field, update in zip(result, more, strict=True):
            field[samples[better]] = update[better]
        result.n_iter[samples] = spent + more.n_iter
    return result


def _unfinished(result: Result, sweeps: int) -> Tensor:
    """The samples that have not converged, and have had fewer sweeps than this."""
    return (((result.status & NOT_CONVERGED) != 0) & (result.n_iter < sweeps)).nonzero()[:, 0]
