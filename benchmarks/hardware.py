"""Check otbatch on a GPU: the tests that matter there, and then the speed of its engines.

It needs only torch, Triton and pytest, and also races POT and GeomLoss if they are installed. It
prints as it goes. Without a GPU it runs small forms of the same steps, with the kernels in Triton's
interpreter, whose times mean nothing.
"""

import argparse
import contextlib
import functools
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from . import contenders, unrolled
from .contenders import Contender
from .measure import best_times, describe, milliseconds
from .race import attempts
from .tables import print_header, print_row
from .workloads import Workload, errors

STEPS = ("tests", "speed")

_SECONDS = 0.3  # of timing, for each figure
_PATIENCE = 1.0  # seconds: a peer that needs a longer step is not pursued


def run_tests(device: torch.device) -> bool:
    """Conformance, then graph capture, TF32 and the kernels' own tests. True if all pass."""
    paths = ["tests/conformance", "tests/test_gpu.py", "tests/kernels/test_triton.py"]
    paths += ["tests/costs/test_float32.py", "-k", "not apple", "-m", ""]
    if device.type == "cpu":
        paths = ["tests/conformance/test_known_answers.py", "-k", "two_bins", "tests/test_gpu.py"]
    command = [sys.executable, "-m", "pytest", "--device", str(device), "--tb=short", *paths]
    if device.type != "cpu" and contenders.installed("xdist"):
        command += ["--numprocesses", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode == 0


def _costs(samples: int, n: int, m: int) -> Workload:
    return Workload(f"{samples} costs of {n} x {m}", "costs", 0.05, torch.rand(samples, n, m))


def _histograms(samples: int, side: int) -> Workload:
    logits, target = torch.randn(2, samples, side**2)
    name = f"{samples} histograms of {side} x {side}"
    return Workload(name, "logits", 0.01, logits, target.softmax(-1))


def workloads(device: torch.device) -> Iterator[Workload]:
    """Seeded random problems: the benchmark's shapes, and the edges of the kernels' range."""
    torch.manual_seed(0)
    if device.type == "cpu":
        yield from (_costs(2, 8, 8), _histograms(2, 3))
        return
    yield _histograms(8, 8)
    yield _costs(1024, 32, 32)
    yield _costs(2**17, 8, 8)
    yield _costs(256, 128, 128)
    yield _costs(32, 1024, 1024)
    yield _costs(1, 2048, 1024)
    yield _costs(1, 2048, 1025)
    yield _costs(1, 2**17, 16)
    yield _histograms(256, 8)
    yield _histograms(64, 28)
    yield _histograms(2048, 28)


def _peer_seconds(
    variants: Iterable[Contender], work: Workload, truth: tuple[Tensor, Tensor]
) -> float:
    """Seconds per step of the first accurate variant, at its cheapest such setting; or inf."""
    for variant in variants:  # from the fastest on
        with contextlib.suppress(torch.OutOfMemoryError):
            for outcome in attempts(variant, work, truth, probe=False):
                if outcome.accurate:
                    return best_times(variant.prepare(work, outcome.setting), seconds=_SECONDS)[0]
                if outcome.seconds > _PATIENCE or math.isnan(outcome.gradient_error):
                    break
    return math.inf


def _race(work: Workload, objective: str) -> list[str]:
    truth, cells = work.truth(objective), []
    for engine in ("triton", "torch"):
        step = functools.partial(work.solve, objective, engine=engine)
        loss_error, gradient_error = errors(step(), truth)  # it compiles
        (seconds,) = best_times(step, seconds=_SECONDS)
        cells.append(f"{milliseconds(seconds)} ({loss_error:.0e}, {gradient_error:.0e})")
    pot = contenders.pot_batch(objective, work) if contenders.installed("ot") else ()
    for variants in (contenders.by_hand(objective), pot, contenders.geomloss(objective, work)):
        seconds = _peer_seconds(variants, work, truth)
        cells.append(milliseconds(seconds) if seconds < math.inf else "-")
    return cells


def run_speed(device: torch.device) -> None:
    header = ["Workload", "Loss", "triton", "torch", "By hand", "`ot.solve_batch`", "GeomLoss"]
    print_header("Milliseconds for a loss and its gradient (loss error, gradient error)", header)
    for work in workloads(device):
        for objective in ("linear", "regularized"):
            print_row([work.name, f"`{objective}`", *_race(work.to(device), objective)])


def run_fixed_iterations(device: torch.device) -> None:
    header = ["Use", "triton", "torch", "Best eager loop", "That over triton", "Largest error"]
    print_header("Milliseconds for `normalize` and its gradient", header)
    loops = (
        unrolled.with_engine("triton"),
        unrolled.with_engine("torch"),
        unrolled.by_division,
        unrolled.by_scalings,
    )
    for use in (use for use in unrolled.USES if use.trains):
        if device.type == "cpu":
            use = use._replace(shape=(2, *(min(size, 8) for size in use.shape[1:])), iterations=2)
        scores = unrolled.scores_for(use, device)
        cotangent = torch.randn_like(scores)
        steps = [functools.partial(unrolled.step, loop, use, scores, cotangent) for loop in loops]
        wide = scores.detach().double().requires_grad_()
        truth = unrolled.step(unrolled.by_logsumexp, use, wide, cotangent.double())
        pairs = zip(steps[0](), truth, strict=True)
        error = max(((own - true).abs().max() / true.abs().max()).item() for own, true in pairs)
        triton, plain, *by_hand = best_times(*steps, seconds=_SECONDS, least=2)
        cells = map(milliseconds, (triton, plain, min(by_hand)))
        print_row([use.name, *cells, f"{min(by_hand) / triton:.1f}", f"{error:.0e}"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("--only", choices=STEPS, help="one step; both by default")
    only = parser.parse_args().only
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's, on masked lanes
    print(describe(device), flush=True)
    passed = only == "speed" or run_tests(device)
    if only != "tests":
        run_fixed_iterations(device)
        run_speed(device)
    sys.exit(0 if passed else "Some tests failed; see above.")


if __name__ == "__main__":
    main()
