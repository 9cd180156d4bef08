"""Run a kernel on as many threads as ``torch.set_num_threads`` allows.

Each thread takes samples of its own, unless they all share one; see ``passes``. On Linux they are
torch's own OpenMP threads. Elsewhere, and in a forked child, they are Python's.

Ctrl-C and the progress log need Python. So kernels return to it between samples, and in a launch
that may be long they also poll it between iterations. If even one pass over the pairs is too long
to wait for, the kernel runs off the main thread, which is then free to raise.
"""

import ctypes
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.progress_log import ProgressLog
from ..base import FIRST_PROCESS
from .internals.annotations import Doubles, Indices
from .jit import LONGEST_WAIT, off_main_thread, routine
from .simd import at, call_back, fetch_add, pointer

PAIRS_PER_RETURN = 2**29  # that a kernel visits between returns to Python: some 0.1 s

_NEXT, _END, _TURN = range(3)  # the entries of a cursor
_VISITED, _ITERATION, _ERROR = range(3)  # those of a watch's notes
_NOTES = 16  # with room that keeps other threads' notes out of their cache line
# Pairs, in a pass so long that Ctrl-C cannot wait for the few of them between two polls.
_LONG_PASS = PAIRS_PER_RETURN // 16
_LEAST_PAIRS = 2**15  # per thread: less work is over before another thread has started
_TURNS = 16  # how many times a thread comes back for more, so that all end together

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def thread_count(items: int, pairs: int) -> int:
    """How many threads to use on ``items`` tasks with this many pairs of points each."""
    return max(1, min(torch.get_num_threads(), items, items * pairs // _LEAST_PAIRS))


@routine
def claim(cursor: Indices) -> tuple[int, int]:
    """The bounds of the items that this thread is to do next. There are none if all are taken."""
    first = fetch_add(at(pointer(cursor), _NEXT), cursor[_TURN])
    return first, min(first + cursor[_TURN], cursor[_END])


def share_out(
    work: Callable[[int, np.ndarray], bool],
    items: int,
    threads: int,
    turn: int,
    fixed: bool = False,
    watcher: "Watcher | None" = None,
) -> None:
    """Call ``work(thread, cursor)`` on each thread until it returns True.

    A cursor is ``[next item, end, items per turn]``, and ``claim`` advances it. Kernels return to
    Python about every 0.1 s, so that Ctrl-C is seen and progress is logged.

    Args:
        turn: The most items that a thread may take at once.
        fixed: Give each thread a range of its own, so that its sums round the same way every run.
        watcher: The one whose watches the kernel polls, if it has any.
    """
    watcher = watcher or Watcher(ProgressLog("A pass over the pairs", items, "blocks"))
    turn = max(1, min(turn, items // (threads * _TURNS)))
    bounds = [items * k // threads for k in range(threads + 1)] if fixed else [0, items]
    cursors = [np.array([*own, turn], np.int64) for own in itertools.pairwise(bounds)]
    watcher.cursors = cursors

    def serve(thread: int) -> None:
        while not (work(thread, cursors[thread if fixed else 0]) or watcher.errors):
            watcher.log_if_due()

    try:
        if watcher.has_long_passes:
            off_main_thread(functools.partial(_in_parallel, serve, threads, watcher))
        elif threads > 1:
            _in_parallel(serve, threads, watcher)
        else:
            serve(0)
    except BaseException as error:
        watcher.errors.append(error)  # a kernel that is left running stops at its next poll
    if watcher.errors:
        raise watcher.errors[0]


def _in_parallel(serve: Callable[[int], None], threads: int, watcher: "Watcher") -> None:
    """Call ``serve(thread)`` on each thread. What it raises goes to the watcher's errors."""
    waiting, caller = iter(range(threads)), threading.get_ident()
    finished = threading.Semaphore(0)

    def task(_: Any = None) -> None:
        try:
            for thread in waiting:  # OpenMP may start fewer threads than it was asked for
                try:
                    serve(thread)
                finally:
                    finished.release()
            # Only the main thread handles signals, which it could not do in OpenMP's barrier.
            if watcher.watches and threading.get_ident() == caller:
                count = 0
                while count < threads:
                    count += finished.acquire(timeout=LONGEST_WAIT)
        except BaseException as error:  # a callback from C cannot raise
            watcher.errors.append(error)

    if parallel := openmp():
        parallel(_Task(task), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(threads - 1):
                pool.submit(task)
            task()


class Watch(NamedTuple):
    """How one thread of a kernel lets Python see Ctrl-C and its progress, within a sample."""

    poll: int
    """The address of a function that is not 0 after an interrupt; or 0 if the launch is short."""
    iteration_cost: int
    """In pairs."""
    notes: Doubles
    """The pairs since the last poll, and the iteration and error that were last recorded."""


NO_WATCH = Watch(0, 0, np.empty(0))


@routine
def sees_interrupt(watch: Watch, iterations: int) -> bool:
    """Count these iterations, and poll if it is time to."""
    if watch.poll == 0:
        return False
    notes = pointer(watch.notes)
    notes[_VISITED] += iterations * watch.iteration_cost
    if notes[_VISITED] < PAIRS_PER_RETURN // 4:
        return False
    notes[_VISITED] = 0.0
    return call_back(watch.poll) != 0


@routine
def record_progress(watch: Watch, iteration: int, error: float) -> None:
    """Leave these for the progress log."""
    if watch.poll != 0:
        notes = pointer(watch.notes)
        notes[_ITERATION], notes[_ERROR] = iteration, error


class Watcher:
    """Python's side of a running kernel: it handles signals, and logs the progress.

    Args:
        iterations: The most that all the samples take together.
    """

    def __init__(self, log: ProgressLog, iteration_cost: int = 0, iterations: int = 0) -> None:
        self._log, self._iteration_cost = log, iteration_cost
        self.has_long_passes = iteration_cost > _LONG_PASS
        self._is_polled = self.has_long_passes or iterations * iteration_cost > PAIRS_PER_RETURN
        self._polls: list[Any] = []  # which must outlive the kernel
        self.watches: list[Watch] = []
        self.cursors: list[np.ndarray] = []
        self.errors: list[BaseException] = []
        """What the threads and the signal handlers have raised. It stops all the threads."""

    def new_watch(self) -> Watch:
        if not self._is_polled:
            return NO_WATCH
        answers = _answers(weakref.proxy(self))  # a cycle would wait for the garbage collector
        next(answers)
        poll = ctypes.CFUNCTYPE(ctypes.c_int64)(answers.__next__)
        self._polls.append(poll)
        self.watches.append(Watch(address_of(poll), self._iteration_cost, np.zeros(_NOTES)))
        return self.watches[-1]

    def log_if_due(self) -> None:
        """The threads' present turns count as left. The figures are the slowest sample's."""
        if not self._log.is_due():
            return
        turns = max(len(self.watches) // len(self.cursors), 1)  # that are taken from each cursor
        left = sum(max(end - max(first - turns * turn, 0), 0) for first, end, turn in self.cursors)
        notes = (watch.notes[[_ITERATION, _ERROR]].tolist() for watch in self.watches)
        iteration, error = max(notes, default=(0, None))
        self._log.write(left, int(iteration), error if iteration else None)


def _answers(watcher: Watcher) -> Iterator[int]:
    """0 until there are errors.

    A generator resumes inside its ``try``. A plain function could be interrupted before that.
    """
    try:
        for _ in itertools.repeat(None):
            yield len(watcher.errors)
            watcher.log_if_due()
    except GeneratorExit:
        return
    except BaseException as error:  # a callback from C cannot raise
        watcher.errors.append(error)
    yield from itertools.repeat(1)


def address_of(function: Any) -> int:
    """That of a C function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def openmp() -> Any:
    """The entry to torch's own OpenMP threads, if it has any. It does not survive a fork.

    Its threads spin for milliseconds after each torch operation, so other threads would have to
    fight them for the cores.
    """
    return _find_openmp() if os.getpid() == FIRST_PROCESS else None


@functools.cache
def _find_openmp() -> Any:
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    # As in the dynamic linker, a preloaded runtime comes before the one that torch ships.
    preloaded = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    parallel = preloaded or getattr(ctypes.CDLL("libtorch_cpu.so"), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = _Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel
