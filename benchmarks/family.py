"""Partial transport, barycenters and Gromov-Wasserstein, against POT's loop over torch tensors."""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import otbatch

from .contenders import installed
from .measure import best_times, milliseconds, progress, timed
from .tables import against, line, print_table

SAMPLES = 64
ACCURACY = 1e-2  # the L1 error of every sample's plan or barycenter, over its mass
TOLS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7)
_LONG = 20  # seconds: such a run is timed only once

Solver = Callable[[float, torch.dtype], Tensor]
"""From a tolerance and a dtype to each sample's result."""


class Contest(NamedTuple):
    name: str
    target: float
    ours: Solver
    theirs: Sequence[Solver]
    """POT's variants."""


def _digits(count: int) -> Tensor:
    return torch.tensor(importlib.import_module("sklearn.datasets").load_digits().data[:count])


def _partial(ot: Any) -> Contest:
    """Between sets of 32 digits, by their cosines."""
    digits = torch.nn.functional.normalize(_digits(1797) - _digits(1797).mean(0))
    sets = digits[torch.randint(1797, (2, SAMPLES, 32), generator=torch.Generator().manual_seed(0))]
    costs = 1 - sets[0] @ sets[1].mT

    def ours(tol: float, dtype: torch.dtype) -> Tensor:
        return otbatch.solve(costs.to(dtype), reg=0.05, partial=0.8, tol=tol).plan

    def theirs(tol: float, dtype: torch.dtype) -> Tensor:
        a, solve = torch.full((32,), 1 / 32, dtype=dtype), ot.partial.entropic_partial_wasserstein
        return torch.stack([solve(a, a, cost, 0.05, 0.8, stopThr=tol) for cost in costs.to(dtype)])

    return Contest("partial, 32 x 32", 30, ours, [theirs])


def _barycenter(ot: Any, debias: bool) -> Contest:
    """Of three digits, with unequal weights, at a blur of one pixel."""
    images = _digits(3 * SAMPLES).view(SAMPLES, 3, 64)
    images, weights = images / images.sum(-1, keepdim=True), torch.tensor([0.2, 0.3, 0.5]).double()
    pixels = torch.cartesian_prod(*[torch.arange(8.0).double()] * 2)
    cost = torch.cdist(pixels, pixels) ** 2

    def ours(tol: float, dtype: torch.dtype) -> Tensor:
        inputs = (t.to(dtype) for t in (cost, images, weights))
        return otbatch.barycenter(*inputs, reg=1.0, debias=debias, tol=tol)

    def theirs(method: str) -> Solver:
        solve = ot.bregman.barycenter_debiased if debias else ot.bregman.barycenter

        def run(tol: float, dtype: torch.dtype) -> Tensor:
            others = cost.to(dtype), 1.0, weights.to(dtype), method
            return torch.stack([solve(own.T, *others, stopThr=tol) for own in images.to(dtype)])

        return run

    name = f"{'debiased ' * debias}barycenter, 3 x 64 bins"
    return Contest(name, 30, ours, [theirs("sinkhorn"), theirs("sinkhorn_log")])


def _gromov(ot: Any) -> Contest:
    """Between sets of 32 digits, by their distances."""
    chosen = torch.randint(1797, (2, SAMPLES, 32), generator=torch.Generator().manual_seed(0))
    sets = _digits(1797)[chosen]
    distances = torch.cdist(sets, sets, compute_mode="donot_use_mm_for_euclid_dist")
    distances = distances / distances.amax((-2, -1), keepdim=True)

    def ours(tol: float, dtype: torch.dtype) -> Tensor:
        product = torch.ones(32, 32)  # POT's only start
        return otbatch.gromov(*distances.to(dtype), reg=0.02, tol=tol, init=product).plan

    def theirs(warm: bool) -> Solver:
        def run(tol: float, dtype: torch.dtype) -> Tensor:
            options = {"epsilon": 0.02, "tol": tol, "stopThr": tol / 10, "warmstart": warm}
            pairs = zip(*distances.to(dtype), strict=True)
            return torch.stack(
                [ot.gromov.entropic_gromov_wasserstein(*p, **options) for p in pairs]
            )

        return run

    return Contest("Gromov-Wasserstein, 32 x 32", 100, ours, [theirs(False), theirs(True)])


def _fastest(solver: Solver, truth: Tensor) -> tuple[float, float] | None:
    """The seconds and the error at the loosest accurate setting, in float32 or else float64."""
    for dtype in (torch.float32, torch.float64):
        last = None
        for tol in TOLS:
            seconds, result = timed(functools.partial(solver, tol, dtype))
            differences = (result - truth).flatten(1).abs().sum(-1)
            error = float((differences / truth.flatten(1).sum(-1)).max())
            progress(f"{dtype}, {tol:g}: {error:.1e} in {seconds:.2f} s")
            if error <= ACCURACY:
                again = functools.partial(solver, tol, dtype)
                return (best_times(again, seconds=3)[0] if seconds < _LONG else seconds), error
            if not error < 10 or (tol < 3e-5 and last and error > 0.99 * last):
                break  # it has failed, or has settled on another answer
            last = error
    return None


def _print_debiasing() -> None:
    """How far the debiased barycenters of 8 triples of digits are from ones at a tight ``tol``."""
    images = _digits(24).view(8, 3, 8, 8)
    images, regs = images / images.sum((-2, -1), keepdim=True), (0.01, 0.1, 1, 2, 5)

    def with_gradient(reg: float, tol: float) -> tuple[Tensor, Tensor]:
        weights = torch.tensor([0.2, 0.3, 0.5]).double().repeat(8, 1).requires_grad_()
        options = {"reg": reg, "tol": tol, "check": "ignore"}
        means = otbatch.barycenter(otbatch.Grid((8, 8)), images, weights, **options)
        return means.detach(), *torch.autograd.grad((means - images[:, 0]).square().sum(), weights)

    distances, gradients = [], []
    for reg in regs:
        (loose, slope), (tight, true_slope) = (with_gradient(reg, tol) for tol in (1e-4, 1e-9))
        distances.append(f"{(loose - tight).abs().sum((1, 2)).max():.0e}")
        gradients.append(f"{(slope - true_slope).norm() / true_slope.norm():.1%}")
    rows = [
        ["The worst barycenter, in L1", *distances],
        ["A squared loss's gradient in the weights", *gradients],
    ]
    print_table("Debiasing", ["`reg`, in squared pixels", *map(str, regs)], rows)


def run(device: torch.device) -> None:
    if device.type != "cpu" or not installed("ot"):
        progress("family is skipped: it needs POT, and runs on the CPU")
        return
    import ot

    rows = []
    for contest in (_partial(ot), _barycenter(ot, False), _barycenter(ot, True), _gromov(ot)):
        progress(f"-- family: {contest.name}")
        truth = contest.ours(1e-8, torch.float64)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ours, *variants = (_fastest(own, truth) for own in (contest.ours, *contest.theirs))
        theirs = min(filter(None, variants), default=None)
        cells = [f"{milliseconds(own[0])} ({own[1]:.0e})" if own else "-" for own in (ours, theirs)]
        ratio = against(theirs[0] / ours[0], contest.target) if ours and theirs else "-"
        rows.append([contest.name, *cells, ratio])
        progress(line(rows[-1]))
    header = ["Problem", "otbatch, ms (error)", "POT loop, ms (error)", "Speed-up"]
    print_table("The family", header, rows)
    _print_debiasing()
