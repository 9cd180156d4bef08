"""What surrounds the iterations: vmap, threads, Ctrl-C and operator calls."""

import _thread
import functools
import json
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import otbatch

from . import workloads
from .contenders import installed
from .launches import count
from .measure import best_times, in_new_process, milliseconds, progress
from .tables import Row, against, print_table


def _vmap(work: workloads.Workload) -> Row:
    def loss(cost: Any, a: Any, b: Any) -> torch.Tensor:
        return otbatch.solve(cost, a, b, reg=work.reg).linear

    mapped = torch.func.vmap(loss, (None, 0, 0) if work.kind == "logits" else (0, None, None))
    steps = [
        functools.partial(work.step, lambda t, f=f: f(*work.inputs(t))) for f in (mapped, loss)
    ]
    over, under = best_times(*steps, seconds=3)
    return [
        f"vmap over the batched call, {work.name}",
        _pair(over, under),
        against(over / under, 1.2, True),
    ]


def _threads(works: Sequence[workloads.Workload]) -> list[Row]:
    """All in the same turns, beside a matrix product that shows what the machine allows."""
    matrix, before = torch.rand(768, 768), torch.get_num_threads()
    steps = {f"{len(w)} {w.name}": (functools.partial(w.solve, "linear"), 1.7) for w in works}
    steps["`torch.matmul`"] = (lambda: matrix @ matrix, None)

    def on(threads: int, step: Callable[[], Any]) -> None:
        torch.set_num_threads(threads)
        step()

    turns = [functools.partial(on, k, step) for step, _ in steps.values() for k in (1, 2)]
    times = best_times(*turns, seconds=40)
    torch.set_num_threads(before)
    return [
        [f"One thread over two, {name}", _pair(one, two), against(one / two, target)]
        for (name, (_, target)), one, two in zip(
            steps.items(), times[::2], times[1::2], strict=True
        )
    ]


def _pair(first: float, second: float) -> str:
    return f"{milliseconds(first)} / {milliseconds(second)} ms"


def operator_calls(work: workloads.Workload, tol: float, backward: bool) -> float:
    """The torch engine's calls per iteration, as the difference between two budgets."""
    counts, budgets = [], (48, 72)
    for n_iter in budgets:
        leaf = work.leaf.detach().requires_grad_()
        options = {
            "reg": work.reg,
            "n_iter": n_iter,
            "tol": tol,
            "engine": "torch",
            "check": "ignore",
        }
        loss = otbatch.solve(*work.inputs(leaf), **options).linear.sum()
        solve = functools.partial(otbatch.solve, *work.inputs(leaf), **options)
        counts.append(count(loss.backward if backward else solve).calls)
    return (counts[1] - counts[0]) / (budgets[1] - budgets[0])


def _seconds_to_stop(cost: Any, a: Any, engine: str, delay: float) -> float:
    """From an interrupt after ``delay`` to the end of a solve that would take hours."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    stopped, start = threading.Event(), time.perf_counter()

    def interrupt() -> None:
        """Python drops an interrupt that lands in a finaliser, so a second one may be needed."""
        pause = delay
        while not stopped.wait(pause):
            _thread.interrupt_main()
            pause = 5.0

    try:
        threading.Thread(target=interrupt, daemon=True).start()
        otbatch.solve(cost, a, reg=0.01, tol=0, n_iter=10**9, engine=engine)
    except KeyboardInterrupt:
        return time.perf_counter() - start - delay
    finally:
        stopped.set()
    return math.inf


def _longest_stop(device: torch.device) -> float:
    """The most seconds that a solve takes to stop, over costs, engines and delays."""
    rand = functools.partial(torch.rand, device=device)
    otbatch.solve(otbatch.PointCloud(*rand(2, 3000, 3)), reg=1.0)  # compiles
    cases = (
        (rand(1, 200, 200), rand(10**4, 200).softmax(-1)),
        (rand(2, 2000, 2000), None),
        (otbatch.PointCloud(*rand(2, 300_000, 3)), None),
    )
    return max(
        _seconds_to_stop(*case, engine, delay)
        for case in cases
        for engine in ("auto", "torch")
        for delay in (0.3, 1.5)
    )


def _interrupts(device: torch.device) -> Row:
    # JAX adds a hook to the garbage collector that swallows interrupts. A new process has no JAX.
    seconds = in_new_process(__name__, str(device))
    return ["Seconds from Ctrl-C to the end of a solve, worst of 12", "", against(seconds, 1, True)]


def run(device: torch.device) -> None:
    progress("-- overheads")
    digits, sets, colours = (
        f().to(device) for f in (workloads.digits, workloads.sets, workloads.colours)
    )
    digits.solve("linear")  # compiles
    rows = [_vmap(digits), _vmap(sets)]
    if device.type == "cpu" and installed("numba"):
        rows += _threads((digits, workloads.digits(2048), sets, colours))
    rows.append(_interrupts(device))
    hard = workloads.colours("sharp", 2, 300, 300, 1e-4).to(device)  # outlasts both budgets
    for label, tol, backward in (
        ("iteration", 1e-5, False),
        ("iteration at tol=0", 0, False),
        ("adjoint step", 0, True),
    ):
        rows.append(
            [
                f"torch engine: operator calls per {label}",
                "",
                f"{operator_calls(hard, tol, backward):.0f}",
            ]
        )
    print_table("Overheads", ["Measure", "Times", "Figure"], rows)


if __name__ == "__main__":
    print(json.dumps(_longest_stop(torch.device(sys.argv[1]))))
