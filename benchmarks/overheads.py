"""What surrounds the iterations: vmap, threads and operator calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import otbatch

from . import workloads
from .contenders import installed
from .launches import count
from .measure import best_times, milliseconds, progress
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


def run(device: torch.device) -> None:
    progress("-- overheads")
    digits, sets, colours = (
        f().to(device) for f in (workloads.digits, workloads.sets, workloads.colours)
    )
    digits.solve("linear")  # compiles
    rows = [_vmap(digits), _vmap(sets)]
    if device.type == "cpu" and installed("numba"):
        rows += _threads((digits, workloads.digits(2048), sets, colours))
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
