"""Warn or raise about the samples that have a status."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from ..core.precision import TIGHTEST_TOL
from ..core.problem import Problem, Settings
from ..core.status import FAILED, NOT_CONVERGED, Status, flags_in, report
from .causes import Cause
from .over_rows import OverRows
from .screening import ROUNDING_MARGIN

NAN_LOSS = "Its loss is NaN, and it adds no gradient."


def report_causes(
    check: str,
    status: Tensor,
    causes: Iterable[Cause],
    figures: Callable[[Status], Mapping[str, Tensor]],
    failure: str = NAN_LOSS,
) -> None:
    """Warn or raise about each flag of each sample, as ``check`` says.

    Args:
        figures: The numbers to quote with a flag.
        failure: What the call returns for a sample that is ``INVALID`` or ``INFEASIBLE``.
    """
    present = flags_in(status)
    for flag, what, remedy, find in causes:
        if flag not in present:
            continue
        affected = (status & flag.value) != 0
        fits = affected if find is None or not affected.any() else find()
        if fits is not None:
            affected = affected & fits
            status = status - affected * flag.value
            sentences = (what, failure, remedy) if flag & FAILED else (what, remedy)
            report(check, flag, affected, figures(flag), f"{flag.name}: {' '.join(sentences)}")
    assert not status.any(), "The last cause of each flag must fit every sample."


def report_statuses(
    problem: Problem,
    status: Tensor,
    error: Tensor,
    causes: Iterable[Cause],
    masses: Mapping[str, Tensor] | None = None,
    unit: Tensor | None = None,
    failure: str = NAN_LOSS,
) -> None:
    """``report_causes`` for the statuses of a transport problem, less those that go unreported.

    Args:
        masses: Figures to quote in place of the sides' masses.
        unit: What the user's weights were divided by.
    """
    settings = problem.settings
    status = status & ~NOT_CONVERGED if settings.unroll else status
    if settings.check == "ignore" or not status.any():
        return
    mass_a = OverRows(settings).total(settings.widen(problem.a))[..., 0]
    mass_b = settings.widen(problem.b).sum(-1)
    status = status.where(mass_a + mass_b > 0, status & ~Status.EMPTY.value)
    if settings.tol == 0:
        status = status.where(error > settings.reported_error, status & ~NOT_CONVERGED)
    scale = 1 if unit is None else unit
    quoted = masses or {"mass of a": scale * mass_a, "mass of b": scale * mass_b}

    def figures(flag: Status) -> Mapping[str, Tensor]:
        if flag is Status.NOT_CONVERGED:
            return {"error": error}
        return {**quoted, "reg": problem.reg} if flag is Status.INVALID else quoted

    report_causes(settings.check, status, causes, figures, failure)


def report_residuals(settings: Settings, residual: Tensor) -> None:
    """Warn or raise about the samples whose adjoint system was not solved."""
    if settings.stopping_tol() == 0 or settings.check == "ignore":
        return
    limit = max(settings.tol, TIGHTEST_TOL[residual.dtype] * ROUNDING_MARGIN)
    if not residual.max().item() <= limit:
        text = (
            "NOT_CONVERGED: A sample's derivative did not reach its accuracy within n_iter "
            "iterations, so its gradient is approximate. Raise n_iter (POT's numItermax)."
        )
        missed = ~(residual <= limit)
        report(settings.check, Status.NOT_CONVERGED, missed, {"error": residual}, text)


def report_inaccurate(settings: Settings, samples: Tensor) -> None:
    """Warn or raise about the samples that need more accuracy than ``tol``, and did not get it."""
    if settings.check != "ignore":
        text = (
            "NOT_CONVERGED: A sample is within tol, but its potentials or its divergence need more "
            "accuracy than n_iter iterations gave, and are approximate. Raise n_iter."
        )
        report(settings.check, Status.NOT_CONVERGED, samples, {}, text)
