"""Run a kernel on as many threads as ``torch.set_num_threads`` allows."""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base import FIRST_PROCESS
from .internals.annotations import Indices
from .jit import routine
from .simd import at, call_back, fetch_add, pointer

PAIRS_PER_RETURN = 2**29  # that a kernel visits between returns to Python: some 0.1 s

_NEXT, _END, _TURN = range(3)  # the entries of a cursor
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
) -> None:
    """Call ``work(thread, cursor)`` on each thread until it returns True.

    A cursor is ``[next item, end, items per turn]``, and ``claim`` advances it. Kernels return to
    Python about every 0.1 s, so that Ctrl-C is seen.

    Args:
        turn: The most items that a thread may take at once.
        fixed: Give each thread a range of its own, so that its sums round the same way every run.
    """
    turn = max(1, min(turn, items // (threads * _TURNS)))
    cursors = [np.array([0, items, turn], np.int64)] * threads
    if threads == 1:
        while not work(0, cursors[0]):
            pass
        return
    if fixed:
        bounds = [items * k // threads for k in range(threads + 1)]
        cursors = [np.array([*bounds[k : k + 2], turn], np.int64) for k in range(threads)]
    waiting, errors = iter(range(threads)), []

    def serve(_: Any = None) -> None:
        try:
            for thread in waiting:  # OpenMP may start fewer threads than it was asked for
                while not work(thread, cursors[thread]):
                    pass
        except BaseException as error:  # a callback from C cannot raise
            errors.append(error)
            for cursor in cursors:
                cursor[_END] = 0

    if parallel := openmp():
        parallel(_Task(serve), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(serve)
            serve()
    if errors:
        raise errors[0]


class Watch(NamedTuple):
    """How a kernel lets Python see Ctrl-C, within a sample that takes too long to wait for."""

    poll: int
    """The address of a function that is not 0 after an interrupt; or 0 if no sample is so long."""
    iteration_cost: int
    """In pairs."""
    visited: Indices
    """One number: the pairs since the last poll."""


NO_WATCH = Watch(0, 0, np.empty(0, np.int64))


@routine
def sees_interrupt(watch: Watch) -> bool:
    """Count an iteration, and poll if it is time to."""
    visited = pointer(watch.visited)
    visited[0] += watch.iteration_cost
    if visited[0] < PAIRS_PER_RETURN // 4:
        return False
    visited[0] = 0
    return call_back(watch.poll) != 0


class Interrupts:
    """Lets Python handle its signals while kernels run, and keeps what the handlers raise."""

    def __init__(self, iteration_cost: int) -> None:
        self._iteration_cost = iteration_cost
        self._errors: list[BaseException] = []
        self._polls: list[Any] = []  # which must outlive the kernels

    def new_watch(self) -> Watch:
        answers = _answers(self._errors)
        next(answers)
        self._polls.append(ctypes.CFUNCTYPE(ctypes.c_int64)(answers.__next__))
        return Watch(address_of(self._polls[-1]), self._iteration_cost, np.zeros(1, np.int64))

    def raise_any(self) -> None:
        if self._errors:
            raise self._errors[0]


def _answers(errors: list[BaseException]) -> Iterator[int]:
    """0 until there are errors.

    A generator resumes inside its ``try``. A plain function could be interrupted before that.
    """
    try:
        for _ in itertools.repeat(None):
            yield len(errors)
    except GeneratorExit:
        return
    except BaseException as error:  # a callback from C cannot raise
        errors.append(error)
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
