"""Compile all the CPU kernels into the cache, so that no later call waits for them."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

import numpy as np

from .kernels.numba import cache
from .kernels.numba.jit import UNITS

_BAR_WIDTH = 30


def _compile(index: int, dtype: np.dtype) -> None:
    unit = UNITS[index]
    unit.compile(dtype)
    unit.entry_point(dtype)  # which raises if that has failed
    if cache.read(unit.file_name(dtype)) is None:
        raise OSError("No cache folder is writable. Set NUMBA_CACHE_DIR to one that is.")


def _show_progress(done: int, total: int) -> None:
    bar = "#" * (_BAR_WIDTH * done // total)
    end = "\r" if done < total else "\n"
    print(f"Compiling [{bar:{_BAR_WIDTH}}] {done}/{total}", end=end, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m otbatch.compile", description=__doc__)
    parser.add_argument("--jobs", type=int, help="how many processes; one per core by default")
    options = parser.parse_args()

    missing = [
        (index, dtype)
        for index, unit in enumerate(UNITS)
        for dtype in unit.dtypes
        if cache.read(unit.file_name(dtype)) is None
    ]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_compile, *job) for job in missing]
        if jobs:
            _show_progress(0, len(jobs))
        try:
            for done, job in enumerate(as_completed(jobs), 1):
                job.result()
                _show_progress(done, len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
    print(
        "otbatch's CPU kernels are in", *(folder for folder in cache.folders() if folder.exists())
    )


if __name__ == "__main__":
    main()
