"""Gloo processes on loopback. A test hands them a function, in which every rank asserts."""

import datetime
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

import otbatch

from ..strict_memory import fill_fresh_buffers_with_nan

PATIENCE = 120  # seconds, after which a rank that waits for the others fails


def _join(path, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    fill_fresh_buffers_with_nan()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{path}", timeout, size, rank)


def _run(function, *arguments):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", otbatch.OTWarning)
        return function(*arguments)


class World:
    def __init__(self, size, folders):
        self.size, self._folders, self._ranks = size, folders, []

    def _start(self):
        path, spawn = self._folders.mktemp("world") / "store", multiprocessing.get_context("spawn")
        self._ranks = [
            ProcessPoolExecutor(1, spawn, _join, (path, rank, self.size))
            for rank in range(self.size)
        ]

    def __call__(self, function, *arguments):
        """Each rank's result."""
        if not self._ranks:
            self._start()
        futures = [rank.submit(_run, function, *arguments) for rank in self._ranks]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            self.stop()  # they may be out of step
            raise min(errors, key=lambda error: "gloo" in str(error))
        return [future.result() for future in futures]

    def stop(self):
        for rank in self._ranks:
            rank.shutdown()
        self._ranks = []


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    by_size = {size: World(size, tmp_path_factory) for size in (2, 3)}
    yield by_size
    for world in by_size.values():
        world.stop()


@pytest.fixture(params=[2, pytest.param(3, marks=pytest.mark.slow)])
def world(request, worlds):
    return worlds[request.param]


@pytest.fixture
def pair(worlds):
    return worlds[2]
