"""Transport without regularisation, and matchings. Each thread takes whole samples.

Masses are 64-bit integers, and the plan is always a forest, and so a vertex (``network``).

1. Each row in turn sends its mass along a shortest path in the reduced costs, by Dijkstra's search
   (``paths``).
2. A large sample whose searches are not trivial is given up early (``attempts``). It gets
   potentials from a rough Sinkhorn solve, and starts again. Those only shorten the searches: any
   potentials lead to the optimum, so a sample whose Sinkhorn solve fails goes on without them.
3. If searches still grow long, as they do for plain distances, the other rows send their mass
   greedily, and the network simplex method corrects the plan (``simplex``).
4. The duality gap is checked. A sample that fails is solved by searches alone, without a start.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ....core.problem import Settings
from ....core.progress_log import ProgressLog
from ....core.status import NOT_CONVERGED
from ..launch import as_array
from ..threads import Watcher, share_out, thread_count
from .attempts import FIRST, LAST, SMALL_MATCHING, SMALL_PLAN, STARTED
from .masks import FLOAT32_ROUNDING, FLOAT64_ROUNDING
from .network import NONE, allocate_network
from .samples import Attempt, ExactBatch, Vertices, solve_samples

Start = Callable[[np.ndarray], Sequence[Tensor]]
"""Maps the indices of some samples to rough potentials for them."""

_NO_START = np.empty((0, 0)), np.empty((0, 0))
_SCAN_OVERHEAD = 64  # in pairs


def may_need_start(pairs: int, is_matching: bool) -> bool:
    """A smaller sample needs one only if it fails the certificate."""
    return pairs > (SMALL_MATCHING if is_matching else SMALL_PLAN)


def find_vertices(
    cost: Tensor, a: Tensor, b: Tensor, settings: Settings, is_matching: bool, start: Start
) -> Vertices:
    """Make each attempt on the samples that the one before has left. Costs are (B or 1, n, m)."""
    count, (_, n, m) = len(a), cost.shape
    rounding = FLOAT64_ROUNDING if a.dtype == b.dtype == torch.float64 else FLOAT32_ROUNDING
    batch = ExactBatch(
        costs=as_array(cost, None),
        a=as_array(a, np.float64),
        b=as_array(b, np.float64),
        is_matching=is_matching,
        mass_rtol=settings.mass_rtol,
        rounding=rounding if settings.weights == "any" and not is_matching else 0.0,
    )
    out = _allocate(count, n, m, is_matching)
    left = np.arange(count)
    for stage in (FIRST, STARTED, LAST):
        f, g = (as_array(t, np.float64) for t in start(left)) if stage == STARTED else _NO_START
        _run(batch, Attempt(stage, left, f, g), out)
        (left,) = (out.status & NOT_CONVERGED).nonzero()
        if not left.size:
            break
    return out


def _allocate(count: int, n: int, m: int, is_matching: bool) -> Vertices:
    plans = 0 if is_matching else count
    return Vertices(
        rows=np.zeros((plans, n + m), np.int64),
        columns=np.zeros((plans, n + m), np.int64),
        masses=np.zeros((plans, n + m)),
        linear=np.zeros(plans),
        f=np.zeros((plans, n)),
        g=np.zeros((plans, m)),
        one_sided_g=np.zeros((plans, m)),
        status=np.zeros(count, np.int32),
        partners=np.full((count - plans, n), NONE),
    )


def _run(batch: ExactBatch, attempt: Attempt, out: Vertices) -> None:
    count, (_, n, m) = len(attempt.samples), batch.costs.shape
    kernel = solve_samples.load(batch.costs.dtype)
    threads = thread_count(count, n * m)
    scan_cost = _SCAN_OVERHEAD + (max(n, m) if batch.is_matching else min(n, m))
    most_scans = (n + m) ** 2  # about
    watcher = Watcher(ProgressLog("Exact transport", count), scan_cost, count * most_scans)
    networks = [allocate_network(n, m, batch.costs.dtype) for _ in range(threads)]
    watches = [watcher.new_watch() for _ in range(threads)]

    def work(thread: int, cursor: np.ndarray) -> bool:
        return kernel(cursor, batch, attempt, networks[thread], out, watches[thread])

    share_out(work, count, threads, turn=1, watcher=watcher)
