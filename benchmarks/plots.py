"""Error against time, and time against batch size and problem size."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import contenders, workloads
from .contenders import Contender
from .measure import best_times, progress
from .race import attempts, fastest
from .workloads import GRADIENT_RTOL, Workload

_OBJECTIVE = "regularized"  # the one that every peer has
_LIMIT = 1.0  # seconds per step
_COLOURS = {
    "otbatch, auto": "C3",
    "otbatch, torch": "C1",
    "otbatch, no Numba": "C1",
    "ot.solve_batch": "C0",
    "OTT": "C2",
    "GeomLoss": "C4",
}


def _field(work: Workload) -> dict[str, list[Contender]]:
    """Every library, in its first variant."""
    engines = "auto", contenders.plain_engine(work.leaf.device)
    field = {f"otbatch, {e}": [contenders.ours(_OBJECTIVE, e)] for e in engines}
    if contenders.installed("ot"):
        field["ot.solve_batch"] = list(contenders.pot_batch(_OBJECTIVE, work))[:1]
    field["OTT"] = list(contenders.ott(_OBJECTIVE, work))[:1]
    field["GeomLoss"] = list(contenders.geomloss(_OBJECTIVE, work))
    return field


def _error_against_time(axes: Any, work: Workload) -> None:
    truth = work.truth(_OBJECTIVE)
    for name, variants in _field(work).items():
        best = fastest(variants, work, truth, _LIMIT)
        for contender in [best.contender] if best else variants[:1]:
            runs = attempts(contender, work, truth, probe=False)
            points = [
                (
                    1e3 * best_times(contender.prepare(work, o.setting), seconds=0.1)[0],
                    o.gradient_error,
                )
                for o in itertools.takewhile(lambda outcome: outcome.seconds < _LIMIT, runs)
            ]
            axes.loglog(*zip(*points, strict=True), ".-", label=name, color=_COLOURS[name])
    axes.axhline(GRADIENT_RTOL, color="grey", linestyle=":")
    axes.set(title=work.name, xlabel="ms per step", ylabel="gradient error")


def _time_against(axes: Any, sizes: Sequence[int], make: Callable[[int], Workload]) -> None:
    curves: dict[str, list[tuple[int, float]]] = {}
    for size in sizes:
        work = make(size)
        truth = work.truth(_OBJECTIVE)
        for name, variants in _field(work).items():
            if name != "GeomLoss" and (best := fastest(variants, work, truth, 2 * _LIMIT)):
                curves.setdefault(name, []).append((size, 1e3 * best.seconds))
    for name, points in curves.items():
        axes.loglog(*zip(*points, strict=True), ".-", label=name, color=_COLOURS[name])
    axes.set(ylabel="ms per accurate step")
    axes.set_xticks(sizes, labels=map(str, sizes))
    axes.set_xticks([], minor=True)


def run(device: torch.device, folder: Path) -> None:
    if not contenders.installed("matplotlib"):
        progress("plots are skipped: they need matplotlib")
        return
    from matplotlib.figure import Figure

    progress("-- plots")
    folder.mkdir(parents=True, exist_ok=True)
    figures = {name: Figure((9, 3.6), layout="constrained") for name in ("error", "scaling")}
    for axes, make in zip(
        figures["error"].subplots(1, 2), (workloads.digits, workloads.colours), strict=True
    ):
        _error_against_time(axes, make().to(device))
    left, right = figures["scaling"].subplots(1, 2)
    _time_against(left, (1, 10, 100, 1000), lambda size: workloads.digits(size).to(device))
    _time_against(right, (16, 50, 160, 500), lambda n: workloads.colours("", 8, n, n).to(device))
    left.set(title="digits", xlabel="batch size")
    right.set(title="colours, batch of 8", xlabel="points per cloud")
    for name, figure in figures.items():
        entries = {line.get_label(): line for axes in figure.axes for line in axes.lines}
        lines = [line for label, line in entries.items() if label in _COLOURS]
        figure.legend(handles=lines, loc="outside lower center", ncols=len(lines))
        figure.savefig(folder / f"{name}.png", dpi=100)
    print(f"\nThe plots are in {folder}.")
