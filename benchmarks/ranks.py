"""One problem on two one-thread gloo ranks, against one process with one thread."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import otbatch

from .measure import in_new_process, keep_freed_memory, progress, resident, timed
from .tables import against, line, print_table

Step = Callable[[], Any]


def _own(rows: int) -> slice:
    rank, size = dist.get_rank(), dist.get_world_size()
    return slice(rows * rank // size, rows * (rank + 1) // size)


def _clouds(points: int, engine: str) -> Step:
    x, y = torch.rand(2, points, 3, generator=torch.Generator().manual_seed(0))
    cloud = otbatch.PointCloud(x[_own(points)].clone().requires_grad_(), y)
    options = {"reg": 0.02, "engine": engine, "check": "raise", "group": dist.group.WORLD}
    return lambda: otbatch.solve(cloud, **options).regularized.backward()


def _dense(size: int, engine: str) -> Step:
    rows = _own(size)
    cost = torch.rand(rows.stop - rows.start, size, requires_grad=True)
    options = {"reg": 0.02, "engine": engine, "check": "raise", "group": dist.group.WORLD}
    return lambda: torch.autograd.grad(otbatch.solve(cost, **options).linear, cost)


def _assignments(samples: int, engine: str) -> Step:
    rows = _own(samples)
    scores = torch.rand(rows.stop - rows.start, 3000)
    options = {"temperature": 0.05, "n_iter": 3, "engine": engine, "group": dist.group.WORLD}
    return lambda: otbatch.normalize(scores, **options)


def _exchange(columns: int, engine: str) -> Step:
    vector = torch.zeros(columns, dtype=torch.float64)
    return lambda: [dist.all_reduce(vector) for _ in range(100)]


_CASES = {"clouds": _clouds, "dense": _dense, "assignments": _assignments, "exchange": _exchange}
_HEAP = 2**30  # bytes for each rank
_WARM_UP = 3000  # rows and columns: enough to take the routes of the large problems


def _rank(store: str, rank: int, ranks: int, case: str, size: int, engine: str) -> list[float]:
    """The best seconds of a step, and the rise of the peak in MB, inputs included."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    _CASES[case](_WARM_UP, engine)()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, step = resident("VmRSS"), _CASES[case](size, engine)
    step()
    megabytes = resident("VmHWM") - before
    keep_freed_memory(_HEAP)
    seconds = min(timed(step)[0] for _ in range(4))
    dist.destroy_process_group()
    return [seconds, megabytes]


def _measure(ranks: int, *arguments: object) -> tuple[float, float]:
    """The slowest rank's seconds, and the largest one's memory."""
    progress(f"-- ranks: {ranks}, {arguments}")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as launcher:
        jobs = [json.dumps([f"{folder}/store", rank, ranks, *arguments]) for rank in range(ranks)]
        figures = list(launcher.map(lambda job: in_new_process(__name__, job, env=env), jobs))
    seconds, megabytes = map(max, zip(*figures, strict=True))
    return seconds, megabytes


def run(device: torch.device) -> None:
    if sys.platform != "linux" or device.type != "cpu":
        progress("ranks is skipped: it runs on the CPU, and reads /proc")
        return
    rows = []
    for name, arguments, speed_target, memory_target in (
        ("Clouds of 20,000 points, `regularized`", ("clouds", 20_000, "auto"), 1.6, None),
        ("Clouds of 6,000 points, `regularized`", ("clouds", 6_000, "auto"), None, None),
        ("A matrix of 8192 x 8192, `linear`", ("dense", 8192, "auto"), None, 0.6),
        ("The same, torch engine", ("dense", 8192, "torch"), None, 0.6),
        ("`normalize`, 2048 x 3000, 3 iterations", ("assignments", 2048, "auto"), None, None),
    ):
        (alone, whole), (together, share) = (_measure(ranks, *arguments) for ranks in (1, 2))
        rows.append(
            [
                name,
                f"{alone:.3g} / {together:.3g}",
                against(alone / together, speed_target),
                f"{whole:.0f} / {share:.0f}",
                against(share / whole, memory_target, at_most=True),
            ]
        )
        progress(line(rows[-1]))
    header = ["Step", "Seconds, one / two", "Speed-up", "MB a rank, one / two", "Share"]
    print_table("Two ranks against one process", header, rows)
    rows = [
        [f"{columns:,}", f"{_measure(2, 'exchange', columns, '')[0] * 1e4:.0f}"]
        for columns in (1000, 20_000)
    ]
    print_table("One all-reduce on loopback", ["Numbers in float64", "Microseconds"], rows)


if __name__ == "__main__":
    print(json.dumps(_rank(*json.loads(sys.argv[1]))))
