"""Clouds, against GeomLoss on its default schedule: two large ones, and a batch."""

import functools

import torch

import otbatch

from .contenders import installed
from .measure import best_times, progress, timed
from .tables import against, line, print_table
from .workloads import Workload, errors

POINTS, REG = 10_000, 0.005


def uniform_clouds(points: int) -> Workload:
    x, y = torch.rand(2, 1, points, 3, generator=torch.Generator().manual_seed(0))
    return Workload("uniform", "points", REG, x, y)


def _print_drop_in(device: torch.device) -> None:
    """Both ``SamplesLoss`` at their defaults, on 8 pairs of 1024 points."""
    import geomloss

    x, y = torch.rand(2, 8, 1024, 3, generator=torch.Generator().manual_seed(0)).to(device)
    work = Workload("uniform", "points", REG, x, y)
    exact = otbatch.SamplesLoss(tol=1e-7, check="raise")
    truth = work.to(torch.float64).step(lambda leaf: exact(leaf, y.double()))
    rows, own = [], None
    for library in (otbatch, geomloss):
        loss = library.SamplesLoss()
        step = functools.partial(work.step, lambda leaf, loss=loss: loss(leaf, y))
        figures = [f"{error:.0e}" for error in errors(step(), truth)]
        (seconds,) = best_times(step, seconds=5)
        own = own or seconds
        rows.append([library.__name__, f"{seconds:.3g}", *figures, against(seconds / own, None)])
    header = ["`SamplesLoss` of", "Seconds", "Loss error", "Gradient error", "Over otbatch"]
    print_table("One changed import", header, rows)


def run(device: torch.device) -> None:
    progress("-- large clouds")
    work = uniform_clouds(POINTS).to(device)
    steps = {"otbatch, auto": lambda: work.solve("regularized", check="raise")}
    if installed("geomloss") and installed("pykeops"):
        from geomloss import SamplesLoss

        loss = SamplesLoss(blur=(REG / 2) ** 0.5, debias=False)
        steps["GeomLoss with KeOps"] = lambda: work.step(
            lambda x: 2 * loss(x[0], work.other[0])[None]
        )
    truth = work.to(torch.float64).solve("regularized", tol=1e-7, check="raise")

    rows, own = [], None
    for name, step in steps.items():
        result = timed(step)[1]  # compiles
        (seconds,) = best_times(step, seconds=5)
        own = own or seconds
        ratio = against(seconds / own, 3 if name.startswith("GeomLoss") else None)
        rows.append([name, f"{seconds:.2f}", *(f"{e:.0e}" for e in errors(result, truth)), ratio])
        progress(line(rows[-1]))
    header = ["Solver", "Seconds", "Loss error", "Gradient error", "Over otbatch"]
    print_table("Two large clouds", header, rows)
    if installed("geomloss"):
        _print_drop_in(device)
