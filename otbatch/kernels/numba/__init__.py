"""Vectorised, threaded CPU kernels. This module is a ``kernels.base.Engine``.

A problem on a dense cost, clouds or a grid is solved one sample at a time, mostly by one thread in
its cache. The largest clouds, and fine ones, get passes under the torch engine's loop. The kernels
judge only clean and empty samples: they decline the others, and the torch engine gives those their
status.
"""

from ...algorithm.batch import Batch, Targets
from ...algorithm.derivatives import Needs
from ..base import PulledBack, Vjp
from . import derivatives, unrolled
from .coverage import offer
from .derivatives import find_loose
from .evaluation import evaluate, extend
from .exact import find_vertices
from .solving import solve
from .unrolled import normalize
from .unrolled.padding import unpadded

__all__ = [
    "evaluate",
    "extend",
    "find_loose",
    "find_vertices",
    "normalize",
    "offer",
    "pull_back",
    "solve",
    "unpadded",
]


def pull_back(
    batch: Batch, vjp: Vjp, needs: Needs, targets: Targets, tighter_tols: tuple[float, ...]
) -> PulledBack | None:
    if vjp.values is not None and vjp.values.shape[2] == 0:
        return None
    if batch.settings.unroll:
        return unrolled.pull_back(batch, vjp, needs, targets)
    return derivatives.pull_back(batch, vjp, needs, targets, tighter_tols)
