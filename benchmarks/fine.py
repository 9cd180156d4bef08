"""Fine detail: grids at a blur of about a pixel, and clouds at about their points' spacing."""

import functools
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import otbatch

from . import contenders, workloads
from .measure import best_times, in_new_process, milliseconds, progress, resident, timed
from .tables import against, print_header, print_row

Outputs = tuple[Tensor, Tensor]

_CLOUDS = (20_000, 2e-4), (200_000, 2e-5)  # points, and reg
_PEER_ITERATIONS = 1000  # as our own budget


class Case(NamedTuple):
    """``regularized``, differentiated in the leaf."""

    leaf: Tensor
    inputs: Callable[[Tensor], tuple[Any, ...]]
    reg: float

    def step(self, dtype: torch.dtype = torch.float32, **options: Any) -> Outputs:
        leaf = self.leaf.detach().to(dtype).requires_grad_()
        solution = otbatch.solve(*self.inputs(leaf), reg=self.reg, **{"check": "raise", **options})
        return solution.regularized.detach(), *torch.autograd.grad(solution.regularized.sum(), leaf)


def on_grid(a: Tensor, b: Tensor, reg: float, is_dense: bool = False) -> Case:
    """The leaf is the logits of ``a``. The spacing is 1."""
    shape, cost = a.shape[1:], otbatch.Grid(a.shape[1:])
    if is_dense:
        cells = torch.cartesian_prod(*map(torch.arange, shape)).view(math.prod(shape), -1).to(a)
        cost, shape = (cells[:, None] - cells).square().sum(-1), (len(cells),)

    def inputs(logits: Tensor) -> tuple[Any, ...]:
        other = b.flatten(1).to(logits)
        weights = logits.softmax(-1), other / other.sum(-1, keepdim=True)
        return cost, *(side.view(-1, *shape) for side in weights)

    return Case(a.flatten(1).log(), inputs, reg)


def images(samples: int, side: int) -> Outputs:
    """The race's, enlarged."""
    work = workloads.images().head(samples)
    a, b = (own.view(-1, 1, 28, 28) for own in (work.leaf.exp(), work.other))
    enlarge = functools.partial(torch.nn.functional.interpolate, size=side, mode="bilinear")
    return enlarge(a)[:, 0], enlarge(b)[:, 0]


def spectra(bins: int, samples: int = 4) -> Outputs:
    """Eight narrow harmonics, of heights up to 1, over a floor."""
    generator = torch.Generator().manual_seed(0)
    pitches = 40 + 80 * torch.rand(2, samples, 1, 1, generator=generator)
    heights = 0.1 + 0.9 * torch.rand(2, samples, 8, 1, generator=generator)
    distances = torch.arange(bins) - pitches * torch.arange(1, 9)[:, None]
    a, b = (heights * (-(distances**2) / 8).exp()).sum(-2) + 1e-4
    return a, b


def sphere_to_torus(points: int, reg: float) -> Case:
    generator = torch.Generator().manual_seed(0)
    x = 0.5 * torch.nn.functional.normalize(torch.randn(1, points, 3, generator=generator), dim=-1)
    around, through = 2 * math.pi * torch.rand(2, 1, points, generator=generator)
    radii = 0.35 + 0.12 * through.cos()
    y = torch.stack([radii * around.cos(), radii * around.sin(), 0.12 * through.sin()], -1)
    return Case(x, lambda leaf: (otbatch.PointCloud(leaf, y.to(leaf)),), reg)


def _grids() -> Iterator[tuple[str, Outputs, float, float, float]]:
    """Images, a fine and a wide ``reg``, and the target for their ratio."""
    yield "64 images of 28 x 28", images(64, 28), 1.0, 4.0, 4
    yield "8 of 64 x 64", images(8, 64), 2.0, 16.0, 10
    yield "2 of 128 x 128", images(2, 128), 2.0, 64.0, 15


def _errors(outputs: Outputs, truth: Outputs) -> str:
    return ", ".join(f"{error:.0e}" for error in workloads.errors(outputs, truth))


def _truth(case: Case) -> Outputs:
    return case.step(torch.float64, tol=1e-7, n_iter=5000)


def _ott(a: Tensor, b: Tensor, reg: float) -> Callable[[], Outputs]:
    """Its `Grid`, with momentum, at a threshold of 1e-3."""
    import jax
    import jax.numpy as jnp
    from ott.geometry.grid import Grid
    from ott.solvers import linear
    from ott.solvers.linear.acceleration import Momentum

    def loss(logits: Any, other: Any) -> Any:
        grid = Grid([jnp.arange(size, dtype=jnp.float32) for size in a.shape[1:]], epsilon=reg)
        weights = jax.nn.softmax(logits), jnp.maximum(other / other.sum(), 1e-12)
        momentum = Momentum(start=20)
        options = {"threshold": 1e-3, "max_iterations": _PEER_ITERATIONS, "momentum": momentum}
        return linear.solve(grid, *weights, **options).reg_ot_cost

    step = jax.jit(jax.vmap(jax.value_and_grad(loss)))
    arrays = [jnp.asarray(side.flatten(1).numpy()) for side in (a.log(), b)]
    compiled = step.lower(*arrays).compile()
    return lambda: tuple(torch.from_dlpack(own).clone() for own in compiled(*arrays))


def _print_grids() -> None:
    header = ["Case", "`reg`", "ms (errors)", "Over the wide `reg`", "OTT, ms (errors)"]
    print_header("Grids at a fine blur", header)
    for name, sides, reg, wide_reg, target in _grids():
        fine, wide = on_grid(*sides, reg), on_grid(*sides, wide_reg)
        outputs, truth, peer = fine.step(), _truth(fine), "-"
        seconds, wide_seconds = best_times(fine.step, wide.step, seconds=2, least=3)
        if contenders.installed("ott"):
            peer_seconds, peer_outputs = timed(_ott(*sides, reg))
            peer = f"{milliseconds(peer_seconds)} ({_errors(peer_outputs, truth)})"
        own = f"{milliseconds(seconds)} ({_errors(outputs, truth)})"
        ratio = against(seconds / wide_seconds, target, at_most=True)
        print_row([name, f"{reg:g}, wide {wide_reg:g}", own, ratio, peer])


def _print_spectra() -> None:
    print_header("Four spectra at `reg = 4`", ["Bins", "ms (errors)", "Over 1024 bins"])
    cases = {bins: on_grid(*spectra(bins), 4.0) for bins in (1024, 1025)}
    errors = [_errors(case.step(), _truth(case)) for case in cases.values()]
    times = best_times(*(case.step for case in cases.values()))
    for bins, seconds, error in zip(cases, times, errors, strict=True):
        ratio = against(seconds / times[0], 2, at_most=True)
        print_row([str(bins), f"{milliseconds(seconds)} ({error})", ratio])


def _over_dense(shape: tuple[int, ...], ratio: float, share_with_mass: float) -> float:
    cells = math.prod(shape)
    torch.manual_seed(0)
    a, b = torch.rand(2, max(2, min(1024, 2**21 // cells**2)), *shape) + 0.1
    b = b * (b >= b.flatten(1).quantile(1 - share_with_mass, 1).view(-1, *[1] * len(shape)))
    reg = sum((size - 1) ** 2 for size in shape) / ratio
    cases = on_grid(a, b, reg), on_grid(a, b, reg, is_dense=True)
    steps = [functools.partial(case.step, check="ignore") for case in cases]
    as_grid, as_dense = best_times(*steps, seconds=0.3, least=3)
    return as_grid / as_dense


def _print_dense_forms() -> None:
    """The ratios are the largest cost over ``reg``."""
    header = ["Shape", "Worst ratio", "At largest cost / `reg`", "Best ratio"]
    print_header("A `Grid` over its dense form", header)
    for shape in ((32,), (256,), (1024,), (8, 8), (16, 16), (32, 32), (4, 4, 4), (10, 10, 10)):
        ratios = [
            (_over_dense(shape, ratio, share), ratio)
            for ratio in (30, 300, 3000)
            for share in (1, 0.2)
        ]
        (worst, where), (best, _) = max(ratios), min(ratios)
        name = " x ".join(map(str, shape))
        print_row([name, against(worst, 1.2, at_most=True), str(where), f"{best:.2f}"])


def _geomloss(case: Case) -> Callable[[], Outputs]:
    from geomloss import SamplesLoss

    loss = SamplesLoss(blur=math.sqrt(case.reg / 2), debias=False, backend="multiscale")

    def step() -> Outputs:
        leaf = case.leaf.detach().requires_grad_()
        value = 2 * loss(leaf[0], case.inputs(leaf)[0].y[0])
        return value.detach()[None], *torch.autograd.grad(value, leaf)

    return step


def _peak_megabytes(points: int, reg: float) -> float:
    """The rise of a new process's peak in one step, once the kernels are loaded."""
    sphere_to_torus(2500, 1e-3).step()
    case, before = sphere_to_torus(points, reg), resident("VmRSS")
    case.step()
    return resident("VmHWM") - before


def _print_clouds() -> None:
    header = ["Solver", "Points", "`reg`", "Seconds", "Errors", "Over the first row"]
    print_header("From a sphere to a torus", header)
    small, large = (sphere_to_torus(*size) for size in _CLOUDS)
    outputs, truth = small.step(), _truth(small)
    (first,) = best_times(small.step, seconds=3)

    def print_result(name: str, case: Case, seconds: float, errors: str, ratio: Any) -> None:
        size = f"{case.leaf.shape[1]:,}", f"{case.reg:g}"
        print_row([name, *size, f"{seconds:.2f}", errors, ratio])

    print_result("otbatch", small, first, _errors(outputs, truth), "1")
    if contenders.installed("geomloss") and contenders.installed("pykeops"):
        step = _geomloss(small)
        errors = _errors(step(), truth)  # which compiles
        seconds, _ = timed(step)
        print_result("GeomLoss, multiscale", small, seconds, errors, against(seconds / first, 3))
    seconds, outputs = timed(large.step)
    errors = _errors(outputs, large.step(tol=2e-6))
    print_result("otbatch", large, seconds, errors, against(seconds / first, 30, at_most=True))
    if sys.platform == "linux":
        few, many = (in_new_process(__name__, json.dumps(size)) for size in _CLOUDS)
        print_header("Peak MB of those", ["Small", "Large", "Ratio"])
        print_row([f"{few:.0f}", f"{many:.0f}", against(many / few, 10, at_most=True)])


def run(device: torch.device) -> None:
    progress("-- fine detail" if device.type == "cpu" else "fine detail is measured on a CPU only")
    if device.type == "cpu":
        _print_grids()
        _print_spectra()
        _print_dense_forms()
        _print_clouds()


if __name__ == "__main__":
    print(_peak_megabytes(*json.loads(sys.argv[1])))
