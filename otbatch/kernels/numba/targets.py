"""Where the backward kernels add the gradients in a cost's two tensors."""

import functools
from typing import NamedTuple

import numpy as np

from ...algorithm.batch import Targets
from .blocks import fill
from .inputs import entry
from .internals.annotations import Indices, Reals3D
from .jit import routine
from .launch import NO_ENTRIES, Launch, index_of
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


class Destination(NamedTuple):
    """A ``batch.Table`` for a gradient, as arrays."""

    entries: np.ndarray
    indices: np.ndarray
    is_whole: bool


Destinations = tuple[Destination | None, Destination | None]
"""For the cost's two tensors. None if that gradient is not wanted."""


def destinations_of(tables: Targets, launch: Launch) -> Destinations:
    x, y = (
        None
        if table is None
        else Destination(table.entries.numpy(), index_of(table, launch.samples), table.is_whole)
        for table in tables
    )
    return x, y


class CostTargets:
    """A pair of targets for each thread.

    Unless each sample has its own entry, they are private copies, which ``deliver`` adds up.
    """

    def __init__(self, destinations: Destinations, launch: Launch) -> None:
        self._copies: list[tuple[Destination, list[np.ndarray]]] = []
        x, y = destinations
        for_x, for_y = self._for_threads(x, launch), self._for_threads(y, launch)
        self.per_thread = list(zip(for_x, for_y, strict=True))

    def _for_threads(self, destination: Destination | None, launch: Launch) -> list[Target]:
        if destination is None:
            return [Target(NO_ENTRIES[launch.dtype], launch.inputs.x_index, False)] * launch.threads
        entries, indices, is_whole = destination
        if is_whole and entries.dtype == launch.dtype:
            return [Target(entries, indices, True)] * launch.threads
        copies = [np.zeros(entries.shape, launch.dtype) for _ in range(launch.threads)]
        self._copies.append((destination, copies))
        return [Target(copy, indices, False) for copy in copies]

    def are_copies(self) -> bool:
        return bool(self._copies)

    def deliver(self) -> None:
        for (entries, _, is_whole), copies in self._copies:
            total = functools.reduce(np.add, copies)
            entries[...] = total if is_whole else entries + total
