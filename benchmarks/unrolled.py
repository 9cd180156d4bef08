"""``normalize`` against the loops that people write by hand, on the same number of iterations."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import otbatch

from .measure import best_in_rounds, in_new_process, milliseconds, progress, resident
from .tables import Row, against, print_header, print_row, print_table

Loop = Callable[[Tensor, int], Tensor]

_ROUNDS, _TURN = 4, 0.2  # of the timing, and the seconds that each contender gets in one
_LARGEST_ERROR = 1e-4  # of a result or a gradient, over its largest entry


class Use(NamedTuple):
    name: str
    shape: tuple[int, ...]
    spread: float
    """The standard deviation of the normal scores."""
    iterations: int
    trains: bool
    target: float


USES = (
    Use("mixing", (16384, 4, 4), 1, 20, True, 30),
    Use("attention", (64, 128, 128), 2, 5, True, 6),
    Use("permutations", (256, 32, 32), 4, 20, True, 3),
    Use("matching", (2, 513, 513), 3, 50, True, 5),
    Use("clustering", (1024, 3000), 4, 3, False, 2),
    Use("routing", (8192, 8), 1, 20, False, 2),
    Use("wide", (512, 65536), 4, 3, False, 2),
)


def by_division(scores: Tensor, iterations: int) -> Tensor:
    """In place, if no gradient is wanted."""
    matrix, divide = scores.exp(), Tensor.div if scores.requires_grad else Tensor.div_
    for _ in range(iterations):
        matrix = divide(matrix, matrix.sum(-2, keepdim=True))
        matrix = divide(matrix, matrix.sum(-1, keepdim=True))
    return matrix


def by_scalings(scores: Tensor, iterations: int) -> Tensor:
    kernel, u = scores.exp(), torch.ones_like(scores[..., 0]).unsqueeze(-2)
    rows, columns = scores.shape[-2:]
    for _ in range(iterations):
        v = (rows / columns) / (u @ kernel)
        u = 1 / (v @ kernel.mT)
    return u.mT * kernel * v if scores.requires_grad else kernel.mul_(u.mT).mul_(v)


def by_logsumexp(scores: Tensor, iterations: int) -> Tensor:
    for _ in range(iterations):
        scores = scores - scores.logsumexp(-2, keepdim=True)
        scores = scores - scores.logsumexp(-1, keepdim=True)
    return scores.exp()


def with_engine(engine: str) -> Loop:
    return lambda scores, iterations: otbatch.normalize(scores, n_iter=iterations, engine=engine)


LOOPS: dict[str, Loop] = {
    "auto": with_engine("auto"),
    "torch": with_engine("torch"),
    "division": by_division,
    "scalings": by_scalings,
    "logsumexp": by_logsumexp,
}
_EAGER = ("division", "scalings", "logsumexp")


def scores_for(use: Use, device: torch.device | str) -> Tensor:
    torch.manual_seed(0)
    return torch.empty(use.shape, device=device).normal_(0, use.spread).requires_grad_(use.trains)


def step(loop: Loop, use: Use, scores: Tensor, seed: Tensor) -> list[Tensor]:
    matrix = loop(scores, use.iterations)
    return [matrix, *torch.autograd.grad(matrix, scores, seed)] if use.trains else [matrix]


def _saved_megabytes(loop: Loop, use: Use, scores: Tensor) -> float:
    """What backward keeps alive, besides the scores."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loop(scores, use.iterations)
    storages.pop(scores.untyped_storage().data_ptr(), None)
    return sum(storages.values()) / 2**20


def _peak_megabytes(name: str, loop: str) -> float:
    """The rise of a new process's peak in one step, once the kernels are loaded."""
    use = next(use for use in USES if use.name == name)
    scores = scores_for(use, "cpu")
    LOOPS[loop](scores[..., :64, :8192], use.iterations)
    before = resident("VmRSS")
    LOOPS[loop](scores, use.iterations)
    return resident("VmHWM") - before


def _race(use: Use, device: torch.device) -> Row:
    progress(f"-- unrolled: {use.name}")
    scores, loops = scores_for(use, device), dict(LOOPS)
    seed = torch.randn_like(scores)
    if use.trains:
        torch.compiler.reset()
        for name in ("division", "scalings"):
            loops[f"compiled {name}"] = torch.compile(LOOPS[name], dynamic=False)
    truth = step(
        by_logsumexp, use, scores.detach().double().requires_grad_(use.trains), seed.double()
    )
    steps: dict[str, Callable[[], Any]] = {}
    for name, loop in loops.items():
        steps[name] = functools.partial(step, loop, use, scores, seed)
        for own, true in zip(steps[name](), truth, strict=True):
            if not (own - true).abs().max() <= _LARGEST_ERROR * true.abs().max():
                raise AssertionError(f"{name} is not accurate on {use.name}")

    times = dict(zip(steps, best_in_rounds([*steps.values()], _ROUNDS, _TURN), strict=True))
    eager = min(_EAGER, key=times.__getitem__)
    compiled = min((t for name, t in times.items() if name.startswith("compiled")), default=0)
    rival_of_torch = times[eager if use.trains else "logsumexp"]
    saved = "-"
    if use.trains:
        saved = " / ".join(
            f"{_saved_megabytes(LOOPS[k], use, scores):.2f}" for k in ("auto", eager)
        )
    return [
        f"{use.name}, {' x '.join(map(str, use.shape))}, {use.iterations} iterations",
        milliseconds(times["auto"]),
        f"{milliseconds(times[eager])} ({eager})",
        against(times[eager] / times["auto"], use.target),
        against(compiled / times["auto"], 1) if compiled else "-",
        against(rival_of_torch / times["torch"], 1),
        saved,
    ]


def run(device: torch.device) -> None:
    header = [
        "Use",
        "otbatch, ms",
        "Best eager loop, ms",
        "Over that loop",
        "Over the compiled loop",
        "torch engine over its rival",
        "MB saved for backward, otbatch / loop",
    ]
    print_header("Fixed iterations", header)
    for use in USES:
        print_row(_race(use, device))
    if device.type == "cpu" and sys.platform == "linux":
        names = "auto", "division", "scalings"
        own, *loops = (in_new_process(__name__, json.dumps(["wide", name])) for name in names)
        row = [f"{own:.0f}", f"{min(loops):.0f}", against(own / min(loops), 1, at_most=True)]
        print_table("Peak MB on wide", ["otbatch", "Leanest eager loop", "Ratio"], [row])


if __name__ == "__main__":
    print(_peak_megabytes(*json.loads(sys.argv[1])))
