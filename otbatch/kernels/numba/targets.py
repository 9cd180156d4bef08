"""Where the backward kernels add the gradients in a cost's two tensors."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ...algorithm.batch import Table, Targets
from .blocks import fill
from .inputs import entry
from .internals.annotations import Indices, Reals3D
from .jit import routine
from .launch import NO_ENTRIES, Launch, index_of, kernel_dtype
from .simd import Pointer


class Target(NamedTuple):
    """That of one tensor. It is empty if the gradient is not wanted."""

    entries: Reals3D
    indices: Indices
    must_clear: bool
    """Whether each sample has an uninitialised entry of its own."""


@routine
def open_target(target: Target, sample: int) -> Pointer:
    """The sample's entry, ready to be added to."""
    place = entry(target.entries, target.indices, sample)
    if target.must_clear:
        fill(place, target.entries.shape[1] * target.entries.shape[2], 0.0)
    return place


class CostTargets:
    """A pair of targets for each thread.

    Unless each sample has its own entry, they are private copies, which ``deliver`` adds up.
    """

    def __init__(self, tables: Targets, launch: Launch) -> None:
        self._copies: list[tuple[Table, list[np.ndarray]]] = []
        x, y = tables
        for_x, for_y = self._for_threads(x, launch), self._for_threads(y, launch)
        self.per_thread = list(zip(for_x, for_y, strict=True))

    def _for_threads(self, table: Table | None, launch: Launch) -> list[Target]:
        indices = index_of(table, launch.samples)
        if table is None:
            return [Target(NO_ENTRIES[launch.dtype], indices, False)] * launch.threads
        if table.is_whole and table.entries.dtype == kernel_dtype(launch.settings):
            return [Target(table.entries.numpy(), indices, True)] * launch.threads
        copies = [np.zeros(table.entries.shape, launch.dtype) for _ in range(launch.threads)]
        self._copies.append((table, copies))
        return [Target(copy, indices, False) for copy in copies]

    def are_copies(self) -> bool:
        return bool(self._copies)

    def deliver(self) -> None:
        for table, copies in self._copies:
            deliver = table.entries.copy_ if table.is_whole else table.entries.add_
            deliver(torch.from_numpy(functools.reduce(np.add, copies)))
