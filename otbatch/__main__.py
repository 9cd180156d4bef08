"""Print the versions, the engines, the kernels' cache and a quick self-check, for a bug report.

The exit status is 1 if an engine fails the check.
"""

import argparse
import importlib.metadata
import platform
import sys

import torch
from torch import Tensor

import otbatch

from .routing.engines import EXTRAS, INSTALLED, load
from .solver import solve

_LARGEST_ERROR = 1e-2  # relative, in any sample's loss and in the gradient
_ENGINES = {"cpu": ("torch", "numba"), "cuda": ("torch", "triton")}
_FAILED = "FAILED"


def _versions() -> str:
    versions = {"otbatch": otbatch.__version__, "Python": platform.python_version()}
    for package in ("torch", "numpy", *EXTRAS):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "absent"
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _cache() -> str:
    if not INSTALLED["numba"]:
        return "none, without Numba"
    try:
        load("numba")
    except Exception as error:  # the self-check then fails too
        return f"unknown, since Numba does not load: {error}"
    from .kernels.numba import cache
    from .kernels.numba.jit import UNITS

    is_cached = [unit.is_cached(dtype) for unit in UNITS for dtype in unit.dtypes]
    folders = ", then ".join(map(str, cache.folders()))
    advice = "" if all(is_cached) else "; python -m otbatch.compile adds the others"
    return f"{folders} ({sum(is_cached)} of {len(is_cached)} kernels compiled{advice})"


def _loss_and_gradient(cost: Tensor, engine: str) -> tuple[Tensor, Tensor]:
    cost = cost.detach().requires_grad_()
    losses = solve(cost, reg=0.1, engine=engine, check="raise").linear
    (gradient,) = torch.autograd.grad(losses.sum(), cost)
    return losses.detach().cpu(), gradient.cpu()


def _error_against_reference(engine: str, device: str) -> float:
    """Of a small float32 batch, against the textbook loop in float64 on the CPU."""
    cost = torch.rand(4, 12, 10, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    losses, gradient = _loss_and_gradient(cost.to(device), engine)
    true_losses, true_gradient = _loss_and_gradient(cost.double(), "reference")
    loss_error = (losses / true_losses - 1).abs().max()
    gradient_error = (gradient - true_gradient).norm() / true_gradient.norm()
    return float(loss_error.maximum(gradient_error))


def _verdict(engine: str, device: str) -> str:
    if not INSTALLED.get(engine, True):
        return f"not installed; it comes with the extra '{EXTRAS[engine]}'"
    try:
        error = _error_against_reference(engine, device)
    except Exception as failure:  # whatever it is, a bug report needs it
        return f"{_FAILED} with {failure!r}"
    return f"{'ok' if error <= _LARGEST_ERROR else _FAILED}, relative error {error:.0e}"


def main() -> None:
    argparse.ArgumentParser(prog="python -m otbatch", description=__doc__).parse_args()
    devices = ["cpu"]
    if torch.accelerator.is_available():
        devices.append(str(torch.accelerator.current_accelerator()))
    print("Versions:", _versions())
    print(f"Machine: {platform.platform()}, {torch.get_num_threads()} threads, devices {devices}")
    print("Kernel cache:", _cache())
    print("Engines, each checked against the reference engine:", flush=True)
    has_failed = False
    for device in devices:
        for engine in _ENGINES.get(device, ("torch",)):
            verdict = _verdict(engine, device)
            print(f"  {engine} on {device}: {verdict}", flush=True)
            has_failed |= verdict.startswith(_FAILED)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
