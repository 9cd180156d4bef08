"""Two large clouds, against GeomLoss with KeOps on its default schedule."""

import torch

from .contenders import installed
from .measure import against, best_times, print_table, progress, timed
from .workloads import Workload, errors

POINTS, REG = 10_000, 0.005


def uniform_clouds(points: int) -> Workload:
    x, y = torch.rand(2, 1, points, 3, generator=torch.Generator().manual_seed(0))
    return Workload("uniform", "points", REG, x, y)


def run(device: torch.device) -> None:
    progress("-- large clouds")
    work = uniform_clouds(POINTS).to(device)
    engines = ["auto"] + ["triton"] * (device.type == "cuda" and installed("triton"))
    steps = {
        f"otbatch, {e}": lambda e=e: work.solve("regularized", engine=e, check="raise")
        for e in engines
    }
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
        progress(" ".join(rows[-1]))
    header = ["Solver", "Seconds", "Loss error", "Gradient error", "Over otbatch (target)"]
    print_table(f"Two 3-D clouds of {POINTS} points", header, rows)
