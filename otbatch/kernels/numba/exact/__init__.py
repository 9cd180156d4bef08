"""Transport without regularisation, and matchings. Each thread takes whole samples."""

from collections.abc import Callable

import numpy as np

from ....core.progress_log import ProgressLog
from ....core.status import NOT_CONVERGED
from ..threads import Watcher, share_out, thread_count
from .network import NONE, allocate_network
from .samples import Attempt, Problems, Vertices, solve_samples

Start = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps the indices of some samples to rough potentials for them."""

_NO_START = np.empty((0, 0)), np.empty((0, 0))
_SCAN_OVERHEAD = 64  # in pairs
_TYPICAL_SCANS = 4  # of each row


def find_vertices(problems: Problems, start: Start) -> Vertices:
    """Solve the easy samples outright, and the others from a start.

    Ties make a sample easy, and a start would break them the wrong way. A start with huge
    potentials can cost too many digits, and such a sample is solved without one after all.
    """
    count, n, m = len(problems.cost_index), *problems.costs.shape[1:]
    out = _allocate(count, n, m, problems.is_matching)
    _run(problems, Attempt(np.arange(count), *_NO_START, is_quick=True), out)
    for find_start in (start, lambda _: _NO_START):
        (left,) = (out.status & NOT_CONVERGED).nonzero()
        if not left.size:
            break
        _run(problems, Attempt(left, *find_start(left), is_quick=False), out)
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


def _run(problems: Problems, attempt: Attempt, out: Vertices) -> None:
    count, n, m = len(attempt.samples), *problems.costs.shape[1:]
    kernel = solve_samples.load(problems.costs.dtype)
    threads = thread_count(count, _TYPICAL_SCANS * n * m)
    scan_cost = _SCAN_OVERHEAD + (max(n, m) if problems.is_matching else min(n, m))
    most_scans = (n + m) ** 2  # about
    watcher = Watcher(ProgressLog("Exact transport", count), scan_cost, count * most_scans)
    networks = [allocate_network(n, m, problems.costs.dtype) for _ in range(threads)]
    watches = [watcher.new_watch() for _ in range(threads)]

    def work(thread: int, cursor: np.ndarray) -> bool:
        return kernel(cursor, problems, attempt, networks[thread], out, watches[thread])

    share_out(work, count, threads, turn=1, watcher=watcher)
