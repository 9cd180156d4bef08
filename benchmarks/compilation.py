"""How long the first calls wait for the compiler."""

import os
import subprocess
import sys
import tempfile

from .contenders import installed
from .measure import in_new_process, progress, timed
from .tables import against, print_table

# In seconds, at most. Release 0.2.0 took 77 for the tour, and its target is a third of that.
_FIRST_LOSS, _TOUR, _CACHED_FIRST_LOSS = 8, 25.6, 1.5
_RUNS = 3  # of which the best counts


def _environment(cache: str) -> dict[str, str]:
    return {**os.environ, "NUMBA_CACHE_DIR": cache}


def _tour(cache: str) -> list[float]:
    return in_new_process("benchmarks.first_calls", env=_environment(cache))


def _cold_tour() -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        return _tour(cache)


def run() -> None:
    progress("-- compilation")
    if not installed("numba"):
        return
    first, whole = map(min, zip(*(_cold_tour() for _ in range(_RUNS)), strict=True))
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "otbatch.compile"]
        options = {"env": _environment(cache), "stdout": sys.stderr, "check": True}
        filling, _ = timed(lambda: subprocess.run(command, **options))
        cached_first, cached_whole = map(min, zip(*map(_tour, [cache] * _RUNS), strict=True))
    rows = [
        [
            "The first loss and gradient",
            against(first, _FIRST_LOSS, at_most=True),
            against(cached_first, _CACHED_FIRST_LOSS, at_most=True),
        ],
        ["The tour", against(whole, _TOUR, at_most=True), against(cached_whole, None)],
        ["`python -m otbatch.compile`", against(filling, None), ""],
    ]
    print_table("Seconds to compile", ["", "Empty cache", "Full cache"], rows)
