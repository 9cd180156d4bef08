"""Timing and progress."""

import ctypes
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

PACKAGES = ("otbatch", "torch", "numba", "triton", "pot", "geomloss", "pykeops", "ott-jax", "jax")

_HEAP = 7 * 2**30  # bytes: about the most that a peer uses


def _processor() -> str:
    listing = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    found = re.search(r"model name\s*: (.*)", listing)
    return found[1] if found else platform.machine()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}"
    versions = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    listed = ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    threads, python = torch.get_num_threads(), platform.python_version()
    return f"{hardware}, {threads} threads. Python {python}, {listed}."


def keep_freed_memory(heap: int = _HEAP) -> None:
    """Have glibc take a large heap now and never hand it back, for every contender alike.

    Otherwise a solver with large temporaries spends up to nine tenths of its time on page faults,
    in some runs and not in others.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # mallopt's names for them
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(most_mappings, 0)
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        torch.ones(min(heap, installed // 3), dtype=torch.uint8)


def timed(step: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def best_times(*steps: Callable[[], Any], seconds: float = 1.0, least: int = 1) -> list[float]:
    """The fastest run of each step, taking turns for about this long. Noise only ever adds time."""
    best, start, turns = [float("inf")] * len(steps), time.perf_counter(), 0
    while turns < least or time.perf_counter() - start < seconds:
        best = [min(so_far, timed(step)[0]) for so_far, step in zip(best, steps, strict=True)]
        turns += 1
    return best


def best_in_rounds(steps: Sequence[Callable[[], Any]], rounds: int, turn: float) -> list[float]:
    """The fastest run of each step. In every round each is repeated for ``turn`` seconds."""
    times = [[best_times(step, seconds=turn)[0] for step in steps] for _ in range(rounds)]
    return list(map(min, zip(*times, strict=True)))


def resident(field: str) -> float:
    """One of this process's sizes in MB, on Linux: "VmRSS" now, or "VmHWM" at its peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_new_process(*arguments: str, env: dict[str, str] | None = None) -> Any:
    """Run ``python -m`` with these arguments, and parse the JSON on its last line."""
    done = subprocess.run(
        [sys.executable, "-m", *arguments], env=env, check=True, stdout=subprocess.PIPE, text=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def progress(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"
