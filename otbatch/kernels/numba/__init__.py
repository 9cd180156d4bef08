"""Vectorised, threaded CPU kernels. This module is a ``kernels.base.Engine``.

A problem on a dense cost, clouds or a grid is solved one sample at a time, mostly by one thread in
its cache. Large clouds at a small ``reg`` run in the torch engine's loop instead, on the sums of
``sparse``. The kernels judge only valid and empty samples: they decline the others, and the torch
engine gives those their status. ``coverage`` says which calls and outputs are left to torch.

The kernels use an explicit vector type (``simd``, ``tiles``), and work on blocks of eight rows.
``launch`` runs one on a batch. A sample and its memory are a ``work.Work``, and ``sample`` defines
the symbols::

    Kernel      Computes                            Built from
    forward     the potentials and the losses       intake, loop, annealing, anderson, sample,
                                                    marginals, spare, grid/
    plans       plan, log_plan and apply            pairs
    backward    every output's gradients            sensitivity, rule, adjoint, gradients,
                                                    point_gradients, entropy, envelope
    empty_bins  potentials and gradients there      sample
    unrolled/   a fixed number of iterations
    sparse/     sums and matches of large clouds
    exact/      transport without regularisation

To write a kernel, read ``jit`` for the three kinds of compiled code, and keep to these rules:

- Compiled code is a subset of Numba's Python. It loops only over a ``range`` or with ``while``, and
  allocates and raises nothing. Its functions take no keyword arguments. In return ``internals``
  emits far less code for it than Numba would.
- Every option is a run-time value, so that a kernel compiles only once for each dtype.
- A function that only some calls need goes into a component, with ``@CLOUDS.function`` or the like.
  The launch must load that component, or the call jumps to a null address.
- A kernel does not check its arrays' dtype or layout. The tests do, in ``tests/strict_memory.py``.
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
