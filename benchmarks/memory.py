"""Peak memory of a loss and its gradient, each case in a new process."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import otbatch

from .measure import in_new_process, progress, resident
from .tables import against, print_table

N_ITER = 6  # every buffer exists by then; memory does not depend on the budget


def _clouds(scale: float, **options: object) -> None:
    x, y = torch.rand(2, int(20_000 * scale), 3)
    cost = otbatch.PointCloud(x.requires_grad_(), y)
    otbatch.solve(cost, reg=0.01, **options).linear.backward()


def _images(scale: float, **options: object) -> None:
    logits, target = torch.randn(2, max(1, int(32 * scale)), 1, 128, 128)
    loss = otbatch.SinkhornLoss(
        otbatch.Grid((128, 128)), 4.0, from_logits=True, normalize=True, **options
    )
    loss(logits.requires_grad_(), target.relu()).backward()


def _histograms(scale: float, **options: object) -> None:
    logits, target = torch.randn(2, int(1024 * scale), 784)
    pixels = torch.cartesian_prod(*[torch.arange(28.0)] * 2)
    cost = torch.cdist(pixels, pixels) ** 2 / 1458

    def loss(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return otbatch.solve(cost, a, b, reg=0.003, **options).linear

    torch.func.vmap(loss)(logits.requires_grad_().softmax(-1), target.softmax(-1)).sum().backward()


CASES: dict[str, tuple[Callable[..., None], int]] = {
    "Two 3-D clouds of 20,000 points": (_clouds, 300),
    "32 images of 128 x 128": (_images, 500),
    "1024 histograms of 784 bins, under vmap": (_histograms, 400),
}


def measure(case: str, scale: float, engine: str, n_iter: int, device: str) -> float:
    """Megabytes above the interpreter's own with torch and otbatch imported, inputs included."""
    before = resident("VmRSS")
    with torch.device(device):
        CASES[case][0](scale, engine=engine, n_iter=n_iter, check="ignore")
    return (
        resident("VmHWM") - before if device == "cpu" else torch.cuda.max_memory_allocated() / 2**20
    )


def _reading(field: str, engine: str, device: str) -> float:
    """The rise of the peak as one field of 128 MB is read, over that size."""
    with torch.device(device):
        getattr(
            otbatch.solve(torch.rand(3000, 3000), reg=1.0, engine=engine), field
        )  # loads kernels
        cost = torch.rand(2**12, 2**13, requires_grad=True)
        solution = otbatch.solve(cost, reg=0.1, engine=engine)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        getattr(solution, field)
        return (torch.cuda.max_memory_allocated() - before) / cost.nbytes
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    getattr(solution, field)
    return (resident("VmHWM") - before) * 2**20 / cost.nbytes


def _second_derivative(field: str, engine: str, device: str) -> float:
    """Bytes per entry of the plan."""

    def differentiate(size: int) -> None:
        x, y = torch.rand(2, size, 3, device=device)
        solution = otbatch.solve(otbatch.PointCloud(x.requires_grad_(), y), reg=0.1, engine=engine)
        loss = getattr(solution, field).square().sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    differentiate(600)
    before = resident("VmRSS")
    differentiate(2000)
    rise = (
        (resident("VmHWM") - before) * 2**20
        if device == "cpu"
        else torch.cuda.max_memory_allocated()
    )
    return rise / 2000**2


_MEASURES = {"case": measure, "reading": _reading, "second": _second_derivative}


def run(device: torch.device) -> None:
    if sys.platform != "linux":
        progress("memory is skipped: it reads /proc")
        return

    def figure(*arguments: object) -> float:
        progress(f"-- memory: {arguments}")
        return in_new_process(__name__, json.dumps([*arguments, str(device)]))

    megabytes = functools.partial(figure, "case")
    rows = []
    for case, (function, target) in CASES.items():
        megabytes(case, 0.15, "auto", 2)  # fills the cache of compiled kernels
        auto, plain = (megabytes(case, 1, engine, N_ITER) for engine in ("auto", "torch"))
        tenfold = megabytes(case, 10, "auto", 1 if function is _clouds else N_ITER)
        sizes = (against(size, target, True) for size in (auto, plain))
        rows.append([case, *sizes, f"{tenfold:.0f}", against(tenfold / auto, 10, True)])
    header = [
        "Case",
        "auto",
        "torch engine",
        "auto at ten times the size",
        "Growth",
    ]
    print_table("Peak memory in MB", header, rows)

    engines = ("auto", "torch")
    rows = [
        [f"Reading `{field}`, over its size"]
        + [against(figure("reading", field, engine), 1.5, True) for engine in engines]
        for field in ("plan", "log_plan")
    ]
    rows += [
        [f"A second derivative of `{field}`, in bytes per entry"]
        + [f"{figure('second', field, engine):.0f}" for engine in engines]
        for field in ("regularized", "linear", "plan")
    ]
    print_table("The plan's memory", ["Rise of the peak", "auto", "torch engine"], rows)


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(_MEASURES[name](*arguments))
