"""Anderson's extrapolation within a trust region, as in ``algorithm.accelerators``."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants as c


class StepRing(NamedTuple):
    """The last plain steps. A ring of slots holds the differences between successive ones."""

    end: tl.tensor
    """Where the plain step from the last accepted iterate leads."""
    residual: tl.tensor
    """That step, times ``sqrt(b)``."""
    end_changes: tl.tensor
    residual_changes: tl.tensor
    gram: tl.tensor
    """Of ``residual_changes``."""
    length: tl.tensor
    """How many differences count. It is -1 before a stage's first iteration."""
    radius: tl.tensor
    taken: tl.tensor
    """The largest entry of the last extrapolation."""


@triton.jit
def new_history(scaling: tl.tensor) -> StepRing:
    slots = tl.zeros((c.SLOTS, scaling.shape[0]), tl.float32)
    return StepRing(
        end=scaling,
        residual=tl.zeros(scaling.shape, tl.float32),
        end_changes=slots,
        residual_changes=slots,
        gram=tl.zeros((c.SLOTS, c.SLOTS), tl.float32),
        length=tl.full((), -1, tl.int32),
        radius=tl.full((), c.FIRST_RADIUS, tl.float32),
        taken=tl.full((), 0, tl.float32),
    )


@triton.jit
def _with_scalars(
    history: StepRing, length: tl.tensor, radius: tl.tensor, taken: tl.tensor
) -> StepRing:
    return StepRing(
        end=history.end,
        residual=history.residual,
        end_changes=history.end_changes,
        residual_changes=history.residual_changes,
        gram=history.gram,
        length=length,
        radius=radius,
        taken=taken,
    )


@triton.jit
def accept(history: StepRing, end: tl.tensor, residual: tl.tensor) -> StepRing:
    """Note the plain step of an accepted iteration."""
    is_slot = tl.arange(0, c.SLOTS) == tl.maximum(history.length, 0) % c.HISTORY
    end_change = (history.end - end).to(tl.float32)
    change = residual - history.residual
    changes = tl.where(is_slot[:, None], change[None, :], history.residual_changes)
    overlaps = tl.sum(changes * change[None, :], 1)
    gram = tl.where(is_slot[:, None], overlaps[None, :], history.gram)
    return StepRing(
        end=end,
        residual=residual,
        end_changes=tl.where(is_slot[:, None], end_change[None, :], history.end_changes),
        residual_changes=changes,
        gram=tl.where(is_slot[None, :], overlaps[:, None], gram),
        length=history.length + 1,
        radius=tl.minimum(tl.maximum(history.radius, history.taken * c.GROWTH), c.LONGEST_STEP),
        taken=history.taken * 0,
    )


@triton.jit
def reject(history: StepRing) -> StepRing:
    """Forget the differences, and trust the next extrapolation less."""
    radius = history.taken / c.SHRINKAGE + c.LEAST_RADIUS
    return _with_scalars(history, history.length * 0, radius, history.taken * 0)


@triton.jit
def restart(history: StepRing) -> StepRing:
    """Forget every step, as a new stage must."""
    return _with_scalars(history, history.length * 0 - 1, history.radius, history.taken * 0)


@triton.jit
def _mixture(history: StepRing) -> tl.tensor:
    """The weights of the slots, by Gauss-Jordan elimination."""
    slots = tl.arange(0, c.SLOTS)
    count = tl.minimum(history.length, c.HISTORY)
    used = slots < count
    diagonal = slots[:, None] == slots[None, :]
    energy = tl.sum(history.residual * history.residual)
    ridged = history.gram * (1 + c.RIDGE) + energy * c.PLATEAU_RIDGE
    system = tl.where(used[:, None] & used[None, :], tl.where(diagonal, ridged, history.gram), 0.0)

    # The right-hand side is the system's last column, which no slot uses.
    is_right = slots[None, :] == c.SLOTS - 1
    right = tl.sum(history.residual_changes * history.residual[None, :], 1)
    right -= tl.where(slots == (history.length - 1) % c.HISTORY, energy * c.PLATEAU_BIAS, 0.0)
    system = tl.where(is_right, tl.where(used, right, 0.0)[:, None], system)

    k = count * 0
    while k < count:
        column = tl.sum(tl.where(slots[None, :] == k, system, 0.0), 1)
        row = tl.sum(tl.where(slots[:, None] == k, system, 0.0), 0)
        row /= tl.sum(tl.where(slots == k, row, 0.0))
        eliminated = system - column[:, None] * row[None, :]
        system = tl.where(slots[:, None] == k, row[None, :], eliminated)
        k += 1
    mixture = tl.sum(tl.where(is_right, system, 0.0), 1)
    return tl.where(tl.sum(tl.abs(mixture)) < c.EXACT, mixture, 0.0)  # NaN fails this too


@triton.jit
def extrapolate(history: StepRing) -> tuple:
    """The history after the extrapolation, and the next iterate."""
    jump = tl.sum(_mixture(history)[:, None] * history.end_changes, 0)
    size = tl.max(tl.abs(jump))
    scaling = history.end + jump * (history.radius / tl.maximum(size, history.radius))
    taken = tl.minimum(size, history.radius)
    return _with_scalars(history, history.length, history.radius, taken), scaling
