"""Hard problems on both sides of the sizes at which the solver changes its route."""

import math

import pytest
import torch

from otbatch import PointCloud, solve
from otbatch.algorithm.accelerators import IterativeNewton, Newton

from ..helpers import close, relative_error, small_working_set, spy, with_gradients


@pytest.mark.parametrize(("n", "expected"), [(2048, 0.010366), (2049, 0.010375)])
def test_a_band_behind_large_costs(fast_engine, n, expected):
    index = torch.arange(n)
    cost, outside = torch.rand(n, n, dtype=torch.float32), (index[:, None] - index).abs() > 1024
    masked, forbidden = (
        solve(cost.masked_fill(outside, large), reg=0.01, engine=fast_engine).linear
        for large in (1e9, math.inf)
    )
    close(masked, forbidden, 1e-8)
    if cost.is_cpu:  # other devices draw other numbers
        close(masked, expected, 1e-6)


@pytest.mark.parametrize("n", [2048, 2049])
def test_large_clouds_with_twin_outliers(fast_engine, n):
    x, y = torch.rand(2, n, 2, dtype=torch.float32)
    x[0] = y[0] = 1e4
    solution = solve(PointCloud(x, y), reg=0.05, engine=fast_engine)
    without = solve(PointCloud(x[1:], y[1:]), reg=0.05, engine=fast_engine)
    close(solution.linear * n, without.linear * (n - 1), 0, 1e-4)
    assert solution.n_iter <= 26


def clusters_against_a_blob(n):
    angles = torch.randint(8, (n,)) * math.pi / 4
    centres = 5 * torch.stack([angles.cos(), angles.sin()], 1)
    return PointCloud(centres + 0.3 * torch.randn(n, 2), 2 * torch.randn(n, 2))


@pytest.mark.parametrize(
    ("n", "finish"), [(1024, Newton), (1100, IterativeNewton), (2048, IterativeNewton)]
)
@pytest.mark.slow_for(n=2048)
def test_newton_finishes_slow_problems_of_any_size(numba, n, finish):
    with spy(finish, "_solve") as steps:
        solution = solve(clusters_against_a_blob(n), reg=0.02, engine=numba)
    assert steps.called
    assert (solution.plan.sum(0) - 1 / n).abs().sum() <= 1e-9


@pytest.mark.slow
def test_newton_finishes_streamed_clouds(numba):
    with (
        small_working_set(10**4),
        pytest.MonkeyPatch.context() as patch,
        spy(IterativeNewton, "_solve") as steps,
    ):
        patch.setattr("otbatch.routing.route._NEWTON_PAIRS", 10**4)
        patch.setattr("otbatch.costs.point_cloud.MOST_AXES", 0)  # a coarse start would need none
        solution = solve(clusters_against_a_blob(300), reg=0.02, engine=numba)
    assert steps.called
    assert (solution.plan.sum(0) - 1 / 300).abs().sum() <= 1e-9


@pytest.mark.parametrize(("far", "dtype"), [(5.0, torch.float32), (50.0, torch.float64)])
def test_streamed_float32_distances_serve_only_where_they_are_accurate(numba, far, dtype):
    x, y = torch.rand(2, 40, 2, dtype=torch.float32)
    y[7] = far

    def run(engine, x, y):
        return with_gradients(
            lambda x, y: solve(PointCloud(x, y), reg=0.01, engine=engine).linear, x, y
        )

    from otbatch.kernels.numba.sparse import SparsePass

    with small_working_set(1599), spy(SparsePass, "_run") as passes:
        solve(PointCloud(x, y), reg=0.01, engine=numba)
        search = passes.call_args.args[2]  # before the backward pass, which is in float64
        actual = run(numba, x, y)
    assert torch.from_numpy(search.x).dtype == dtype
    assert max(map(relative_error, actual, run("torch", x.double(), y.double()))) < 1e-3
