"""What one changed argument costs: each field, option and shape against its plain neighbour."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import otbatch

from . import workloads
from .measure import best_times, milliseconds, progress
from .tables import against, print_header, print_row
from .workloads import Workload

Step = Callable[[], Any]

_SECONDS = 1.5  # that a comparison takes
_SWITCH = 2048  # points a side, at which a sample no longer fits a working set


class Comparison(NamedTuple):
    label: str
    step: Step
    plain: Step
    target: float | None


Group = Callable[[torch.device], Iterator[Comparison]]


def _step(work: Workload, loss: Callable[[otbatch.Solution], Tensor], **options: Any) -> Step:
    options = {"reg": work.reg, **options}
    return lambda: work.step(lambda leaf: loss(otbatch.solve(*work.inputs(leaf), **options)))


def _plain(work: Workload, loss: str = "linear", **options: Any) -> Step:
    return _step(work, lambda solution: getattr(solution, loss), **options)


def _seeded(work: Workload, read: Callable[[otbatch.Solution], Tensor]) -> Step:
    """A loss whose gradient in the field is random, and which itself takes no time."""
    seed = torch.randn_like(read(otbatch.solve(*work.inputs(work.leaf), reg=work.reg)))

    def step() -> Any:
        leaf = work.leaf.detach().requires_grad_()
        return torch.autograd.grad(
            read(otbatch.solve(*work.inputs(leaf), reg=work.reg)), leaf, seed
        )

    return step


def fields(device: torch.device) -> Iterator[Comparison]:
    for work in (workloads.sets().to(device), workloads.colours().to(device)):
        values = torch.randn(len(work), work.sizes[1], 3, device=device)
        for name in ("plan", "log_plan", "apply", "f", "g"):

            def read(solution: otbatch.Solution, name: str = name, values: Tensor = values) -> Any:
                return solution.apply(values) if name == "apply" else getattr(solution, name)

            yield Comparison(
                f"`{name}` over `linear`, {work.name}", _seeded(work, read), _plain(work), 2
            )


def _divergence(work: Workload, **options: Any) -> Step:
    return lambda: work.step(
        lambda leaf: otbatch.divergence(*work.inputs(leaf), reg=work.reg, **options)
    )


def _everyday(device: torch.device) -> list[Workload]:
    grid = replace(workloads.digits(), name="digits, Grid", as_grid=True)
    works = workloads.sets(), workloads.digits(), workloads.colours(), grid
    return [work.to(device) for work in works]


def unbalanced(device: torch.device) -> Iterator[Comparison]:
    """The worst of several ``rho`` is printed."""
    rhos = [0.1, 1.0, 100.0, (math.inf, 1.0), (0.1, math.inf)]
    for work in _everyday(device):
        steps = {loss: functools.partial(_plain, work, loss) for loss in ("linear", "regularized")}
        if work.kind != "costs":
            steps["divergence"] = functools.partial(_divergence, work)
        for name, make in steps.items():
            soft = [make(unbalanced=rho) for rho in rhos]
            for step in soft:
                step()
            _, rho, slowest = max(zip(best_times(*soft), map(str, rhos), soft, strict=True))
            label = f"`unbalanced={rho}` over balanced, {work.name}, `{name}`"
            yield Comparison(label, slowest, make(), 2)


def learned(device: torch.device) -> Iterator[Comparison]:
    for work in _everyday(device):
        reg = torch.tensor(work.reg, device=device, requires_grad=True)

        def step(work: Workload = work, reg: Tensor = reg) -> Any:
            leaf = work.leaf.detach().requires_grad_()
            loss = otbatch.solve(*work.inputs(leaf), reg=reg).linear.sum()
            return torch.autograd.grad(loss, (leaf, reg))

        yield Comparison(f"Learned `reg` over a number, {work.name}", step, _plain(work), 1.5)


def _in_weights(cost: Any, a: Tensor, b: Tensor, reg: float, loss: str) -> Step:
    def step() -> Any:
        leaves = [(t / t.sum(-1, keepdim=True)).requires_grad_() for t in (a, b)]
        return torch.autograd.grad(
            getattr(otbatch.solve(cost, *leaves, reg=reg), loss).sum(), leaves
        )

    return step


def zeros(device: torch.device) -> Iterator[Comparison]:
    digits, sets = workloads.digits().to(device), workloads.sets().to(device)
    thinned = torch.rand(2, len(sets), sets.sizes[0], device=device).sub(0.25).relu()
    for work, cost, a, b in (
        (digits, digits.pixel_cost, digits.other.roll(1, 0), digits.other),
        (sets, sets.leaf, *thinned),
    ):
        for loss in ("linear", "regularized"):
            sparse = _in_weights(cost, a, b, work.reg, loss)
            positive = _in_weights(cost, a + 0.1 * a.mean(), b + 0.1 * b.mean(), work.reg, loss)
            label = f"Weights with zeros over positive ones, {work.name}, `{loss}`"
            yield Comparison(label, sparse, positive, 1.5)


def _by_product(x: Tensor, y: Tensor, metric: str) -> Tensor:
    if metric == "cosine":
        x, y = (torch.nn.functional.normalize(points, dim=-1) for points in (x, y))
        return 1 - x @ y.mT
    squares = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT
    return squares if metric == "sqeuclidean" else squares.clamp_min(1e-12).sqrt()


def _embeddings(make_cost: Callable[[Tensor, Tensor], Any], d: int, device: torch.device) -> Step:
    """64 pairs of up to 60 and 100 tokens, of which three quarters or more are no padding."""
    torch.manual_seed(0)
    x, y = (torch.randn(64, size, d, device=device) / d**0.5 for size in (60, 100))
    a, b = (
        torch.arange(size, device=device)
        < torch.randint(size * 3 // 4, size + 1, (64, 1), device=device)
        for size in (60, 100)
    )

    def step() -> Any:
        leaves = x.detach().requires_grad_(), y.detach().requires_grad_()
        return torch.autograd.grad(
            otbatch.solve(make_cost(*leaves), a, b, reg=0.05).linear.sum(), leaves
        )

    return step


def dimensions(device: torch.device) -> Iterator[Comparison]:
    for metric in ("cosine", "sqeuclidean", "euclidean"):
        for d in (64, 768, 3072):
            cloud, dense = (
                _embeddings(functools.partial(make, metric=metric), d, device)
                for make in (otbatch.PointCloud, _by_product)
            )
            yield Comparison(f"`PointCloud` over `@`, {metric}, {d} dimensions", cloud, dense, 1.2)


def _lone(n: int, device: torch.device, is_dense: bool = False) -> Step:
    work = workloads.colours("lone", 1, n, n).to(device)
    if is_dense:
        work = Workload("lone", "costs", work.reg, work.dense_inputs(work.leaf)[0])
    return _plain(work)


def _on_threads(threads: int, step: Step) -> Step:
    def run() -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        step()
        torch.set_num_threads(before)

    return run


def _iterations(samples: int, n: int, m: int, device: torch.device) -> Step:
    work = workloads.sets("shape", samples, n, m).to(device)
    return _plain(work, tol=0, n_iter=20, check="ignore")


def sizes(device: torch.device) -> Iterator[Comparison]:
    for label, size, is_dense, target in (
        ("One dense problem just above 2^22 pairs over just below", _SWITCH, True, 1.4),
        ("A cloud just above 2^22 pairs over just below", _SWITCH, False, 2),
    ):
        yield Comparison(
            label, _lone(size + 1, device, is_dense), _lone(size, device, is_dense), target
        )
    if device.type == "cpu":
        for size in (1024, 4096):
            steps = (_on_threads(threads, _lone(size, device)) for threads in (2, 1))
            yield Comparison(f"Two threads over one, one cloud of {size} points", *steps, None)
    for samples, n, m in ((16, 8192, 8), (16, 8, 8192), (16384, 8, 8), (65536, 4, 4)):
        label = f"{samples} x {n} x {m} over 16 x 256 x 256, 20 iterations"
        yield Comparison(
            label, _iterations(samples, n, m, device), _iterations(16, 256, 256, device), None
        )


GROUPS = (fields, unbalanced, learned, zeros, dimensions, sizes)


def print_comparisons(title: str, groups: Iterable[Group], device: torch.device) -> None:
    print_header(title, ["Step", "Milliseconds", "Ratio"])
    for group in groups:
        torch.manual_seed(0)
        for label, step, plain, target in group(device):
            step(), plain()  # compiles
            changed, usual = best_times(step, plain, seconds=_SECONDS)
            times = f"{milliseconds(changed)} / {milliseconds(usual)}"
            print_row([label, times, against(changed / usual, target, at_most=True)])


def run(device: torch.device) -> None:
    progress("-- cliffs")
    print_comparisons("One changed argument", GROUPS, device)
