"""How near each kernel comes to the machine's matrix-product peak."""

import functools

import torch

import otbatch
from otbatch.core.memory import working_set

from . import workloads
from .contenders import as_engine, installed, plain_engine
from .large import uniform_clouds
from .measure import best_times, progress
from .tables import line, print_table

_PEAK_SIZE = 2048


def _peak(device: torch.device, dtype: torch.dtype) -> float:
    """Timed at length, since a peak from a noisy moment would flatter every kernel."""
    matrix = torch.rand(_PEAK_SIZE, _PEAK_SIZE, dtype=dtype, device=device)
    return 2 * _PEAK_SIZE**3 / best_times(lambda: matrix @ matrix, seconds=15)[0]


def _seconds_per_iteration(
    work: workloads.Workload, engine: str, budgets: tuple[int, int]
) -> float:
    """From the difference between two budgets, so that all that happens once drops out."""
    with as_engine(engine) as argument:
        solve = functools.partial(
            otbatch.solve, *work.inputs(work.leaf), reg=work.reg, tol=0, engine=argument
        )
        solve(n_iter=1)  # compiles
        short, long = best_times(*(functools.partial(solve, n_iter=k) for k in budgets), seconds=2)
    return (long - short) / (budgets[1] - budgets[0])


def _flops(work: workloads.Workload, drops_empty_bins: bool) -> float:
    """Of an iteration's two products. Exponentials and acceleration do not count."""
    n, m = work.sizes
    if work.as_grid:
        return 4 * len(work) * n * 2 * work.side
    if work.kind == "logits" and drops_empty_bins:
        return 4 * n * int(work.other.count_nonzero())
    return 4 * len(work) * n * m


def run(device: torch.device) -> None:
    progress("-- kernels")
    peaks = {dtype: _peak(device, dtype) for dtype in (torch.float32, torch.float64)}
    tuned = "triton" if device.type == "cuda" else "numba"
    names = ["digits", "sets", "colours"] + ["images", "grid"] * installed("mlxtend")
    rows = []
    for work in [*(workloads.WORKLOADS[name]() for name in names), uniform_clouds(5000)]:
        streamed = work.name == "uniform"
        is_covered = tuned == "numba" or not (work.as_grid or work.kind == "points")
        for engine in [tuned] * (installed(tuned) and is_covered) + [plain_engine(device)]:
            seconds = _seconds_per_iteration(
                work.to(device), engine, (3, 6) if streamed else (48, 96)
            )
            flops = _flops(work, engine == "numba")
            if streamed:  # Numba recomputes what it does not store; the others all, twice
                pairs = work.sizes[0] * work.sizes[1]
                recomputed = pairs - working_set(work.leaf) if engine == "numba" else 2 * pairs
                flops += 3 * work.leaf.shape[2] * recomputed
            is_wide = work.as_grid or (streamed and engine != tuned)
            peak = peaks[torch.float64 if is_wide else torch.float32]
            name = "5000 points, streamed" if streamed else work.name
            rate = flops / seconds
            rows.append(
                [name, engine, f"{seconds * 1e6:.0f}", f"{rate / 1e9:.1f}", f"{rate / peak:.0%}"]
            )
            progress(line(rows[-1]))
    for dtype, peak in peaks.items():
        rows.append([f"`torch.matmul` in {str(dtype)[6:]}", "-", "-", f"{peak / 1e9:.1f}", "100%"])
    header = ["Workload", "Engine", "Microseconds per iteration", "GFLOP/s", "Share of the peak"]
    print_table("Kernels", header, rows)
