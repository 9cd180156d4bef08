"""Clouds like those of single cells, against the same costs as a matrix."""

import json
import sys

import torch

import otbatch

from .measure import in_new_process, resident, timed
from .tables import against, print_header, print_row
from .workloads import CELLS_REG, cells

# Points, dimensions, and rho.
_CASES = (
    (6000, 50, None),
    (6000, 30, 1.0),
    (20_000, 50, None),
    (20_000, 30, 1.0),
    (50_000, 50, None),
)
_MOST_DENSE_POINTS = 10_000


def _per_pair(cost: object, points: int, rho: float | None) -> tuple[float, int, float]:
    """A solve's seconds and iterations, and its nanoseconds for each pair and iteration."""
    seconds, solution = timed(
        lambda: otbatch.solve(cost, reg=CELLS_REG, unbalanced=rho, check="raise")
    )
    iterations = int(solution.n_iter)
    return seconds, iterations, 1e9 * seconds / (points**2 * iterations)


def _measure(points: int, d: int, rho: float | None) -> list[float]:
    """The cloud's figures, the process's peak in GiB after it, and the matrix's nanoseconds."""
    _per_pair(otbatch.PointCloud(*cells(100, d)), 100, rho)  # which loads the kernels
    x, y = cells(points, d)
    figures, peak = _per_pair(otbatch.PointCloud(x, y), points, rho), resident("VmHWM") / 1024
    matrix = torch.cdist(x[:_MOST_DENSE_POINTS], y[:_MOST_DENSE_POINTS]).square_()
    return [*figures, peak, _per_pair(matrix, len(matrix), rho)[2]]


def run() -> None:
    header = ["Points", "Dimensions", "`unbalanced`", "Seconds", "Iterations"]
    print_header("Single cells", [*header, "ns, cloud / dense", "Ratio", "Peak GiB"])
    for points, d, rho in _CASES:
        case = json.dumps([points, d, rho])
        seconds, iterations, own, peak, dense = in_new_process(__name__, case)
        sizes = f"{points:,}", str(d), str(rho or "-"), f"{seconds:.1f}", str(iterations)
        ratio = against(own / dense, 2, at_most=True)
        print_row([*sizes, f"{own:.2f} / {dense:.2f}", ratio, against(peak, 2, at_most=True)])


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
