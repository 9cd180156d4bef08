"""Compile all the CPU kernels into the cache, so that no later call waits for them."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

import numpy as np

from .kernels.base import KernelError

try:
    from .kernels.numba import cache
    from .kernels.numba.jit import UNITS
except ImportError as error:
    sys.exit(f"The CPU kernels need otbatch's extra 'cpu'. {error}")

_BAR_WIDTH = 30


def _compile(index: int, dtype: np.dtype) -> None:
    unit = UNITS[index]
    unit.prepare(dtype)
    unit.entry_point(dtype)  # which raises if that has failed
    if not unit.is_cached(dtype):
        raise OSError(
            f"Cannot write to {cache.folders()[0]}. Set NUMBA_CACHE_DIR to another folder."
        )


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (_BAR_WIDTH * done // total)
    end = "\r" if done < total else "\n"
    print(f"Compiling [{bar:{_BAR_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)


def _fill_cache(processes: int | None) -> None:
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    jobs = [
        pool.submit(_compile, index, dtype)
        for index, unit in enumerate(UNITS)
        for dtype in unit.dtypes
        if not unit.is_cached(dtype)
    ]
    try:
        if jobs:
            _show_progress(0, len(jobs))
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            _show_progress(done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m otbatch.compile", description=__doc__)
    parser.add_argument("--jobs", type=int, help="how many processes; one per core by default")
    options = parser.parse_args()
    if options.jobs is not None and options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}, but must be at least 1")
    try:
        _fill_cache(options.jobs)
    except (KernelError, OSError) as error:
        sys.exit(f"\n{error}")
    in_use = [folder for folder in cache.folders() if (folder / cache.fingerprint()).exists()]
    print("otbatch's CPU kernels are in", *in_use)


if __name__ == "__main__":
    main()
