"""How long Ctrl-C may take to end a solve, on each route.

A child process solves while it gets a stream of SIGINTs. It lets them pass for a while, and notes
the longest time for which it saw none. The last one raises, and ending the call is added to that.
"""

import functools
import itertools
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

import otbatch
from otbatch import Grid, PointCloud

_PERIOD = 0.01  # seconds between signals
_WATCHED = 1.2  # seconds of each call

Call = Callable[[], Any]


def _histograms(*shape: int) -> torch.Tensor:
    return torch.rand(shape).flatten().softmax(0).view(shape)


def _cloud(points: int, dimension: int) -> PointCloud:
    x, y = torch.rand(2, points, dimension)
    return PointCloud(x.requires_grad_(), y)


def _matrix(*shape: int) -> torch.Tensor:
    return torch.rand(shape, requires_grad=True)


def _forward(cost: Any, *weights: torch.Tensor, **options: Any) -> Call:
    return functools.partial(otbatch.solve, cost, *weights, **{"tol": 0, **options})


def _backward(cost: Any, *weights: torch.Tensor, **options: Any) -> Call:
    loss = otbatch.solve(cost, *weights, **options).linear.sum()
    return functools.partial(loss.backward, retain_graph=True)


def _on_grid(size: int, **options: Any) -> Call:
    return _forward(Grid((size, size)), *(_histograms(size, size) for _ in "ab"), **options)


# Each builds its call at the relative size k. A small one first loads the kernels.
_ROUTES: dict[str, Callable[[float], Call]] = {
    "many small samples": lambda k: _forward(
        _matrix(32, 32), torch.rand(int(10**5 * k), 32).softmax(-1), reg=0.01
    ),
    "a medium sample": lambda k: _forward(
        _matrix(2000, 2000).double(), reg=1e-3, n_iter=int(999 * k)
    ),
    "a large dense cost": lambda k: _forward(_matrix(int(10**4 * k), 10**4), reg=1e-3),
    "a large dense cost, torch": lambda k: _forward(
        _matrix(int(4000 * k), 4000), reg=1e-3, engine="torch"
    ),
    "Newton's steps, torch": lambda k: _forward(
        _matrix(int(100 * k), 256, 256), reg=1e-3, engine="torch", n_iter=int(999 * k)
    ),
    "clouds in 512 dimensions": lambda k: _forward(_cloud(int(3000 * k), 512), reg=1.0),
    "large clouds": lambda k: _forward(_cloud(17_000, 4), reg=0.5, n_iter=int(100 * k)),
    "fine clouds": lambda k: _forward(_cloud(int(3e5 * k), 2), reg=1e-4, tol=None),
    "a large grid": lambda k: _on_grid(int(1024 * k), reg=4.0),
    "a large grid, torch": lambda k: _on_grid(int(1024 * k), reg=1e3, engine="torch", tol=None),
    "the reference engine": lambda k: _forward(
        torch.rand(int(1000 * k), 1000), reg=0.01, engine="reference", n_iter=int(999 * k)
    ),
    "barycenters": lambda k: functools.partial(
        otbatch.barycenter, Grid((int(512 * k),) * 2), _histograms(2, *(int(512 * k),) * 2), reg=1.0
    ),
    "gromov": lambda k: functools.partial(
        otbatch.gromov, *torch.rand(2, int(1000 * k), int(1000 * k)), reg=0.01
    ),
    "exact transport": lambda k: functools.partial(
        otbatch.exact, PointCloud(*torch.rand(2, int(6000 * k), 2), "cityblock")
    ),
    "backward, a dense cost": lambda k: _backward(_matrix(int(6000 * k), 6000), reg=0.1),
    "backward, unrolled": lambda k: _backward(
        _matrix(int(2000 * k), 2000), reg=0.01, unroll=True, n_iter=100
    ),
    "backward, clouds, torch": lambda k: _backward(
        _cloud(int(4000 * k), 4), reg=0.5, engine="torch"
    ),
}


def _longest_delay(call: Call) -> float:
    """A call that ends too soon is repeated."""
    times = [time.perf_counter()]

    def note(*_: Any) -> None:
        times.append(time.perf_counter())
        if times[-1] - times[0] > _WATCHED:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        while True:
            call()
    except KeyboardInterrupt:
        ending = time.perf_counter() - times[-1]
    return max(later - earlier for earlier, later in itertools.pairwise(times)) + ending


def _child(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", otbatch.OTWarning)
    connection.send(None)
    for build in _ROUTES.values():
        torch.manual_seed(0)
        build(0.01)()
        connection.send(_longest_delay(build(1)))


def delays() -> Iterator[tuple[str, float]]:
    """The longest delay on each route, in seconds."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender,), daemon=True)
    child.start()
    sender.close()  # so that `recv` raises if the child dies
    receiver.recv()  # it now survives the signals
    for label in _ROUTES:
        while not receiver.poll(_PERIOD):
            os.kill(child.pid, signal.SIGINT)
        yield label, receiver.recv()
    child.join()
