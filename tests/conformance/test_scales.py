"""Very different scales in one problem: masks, blocks, outliers, a large rho and wild starts."""

import math

import pytest
import torch

from otbatch import Grid, PointCloud, Status, divergence, solve

from ..helpers import close as exactly_close
from ..helpers import relative_error, simplex, small_working_set, with_gradients
from .helpers import (
    beyond_kernels,
    beyond_triton,
    close,
    in_float32,
    needs_float64,
    slow_on_reference,
    slow_on_triton,
)

pytestmark = [*slow_on_triton, slow_on_reference]

LARGEST = torch.finfo(torch.float32).max
LONG = 3000  # iterations, in which the reference settles its derivative too


def rand(*shape):
    """The same numbers in either dtype."""
    return torch.rand(shape, dtype=torch.float32).to(torch.get_default_dtype())


def objective(solution, cost, a, b, reg):
    """The cost and the objective of the returned plan, by their definitions."""
    plan, product = solution.plan.double(), a[:, None].double() * b
    linear = (plan * cost).where(plan > 0, 0).sum()
    entropy = (torch.xlogy(plan, plan) - torch.xlogy(plan, product) - plan + product).sum()
    return linear, linear + reg * entropy


def test_a_large_cost_that_the_plan_avoids_acts_as_inf(engine):
    torch.manual_seed(1)
    cost, mask = rand(50, 50), rand(50, 50) < 0.3

    def run(large):
        leaf = cost.masked_fill(mask, large).requires_grad_()
        solution = solve(leaf, reg=0.01, tol=1e-4, n_iter=LONG, engine=engine)
        gradient = torch.autograd.grad(solution.linear, leaf)[0]
        return solution.linear, solution.regularized, gradient, solution.n_iter

    forbidden = run(math.inf)
    exactly_close(forbidden[0], 0.05166, 1e-5)
    for large in (1e4, 1e10, torch.finfo().max):
        exactly_close(run(large), forbidden, 1e-7)


@pytest.mark.parametrize("reg", [0.1, 0.002])
def test_a_band_of_allowed_pairs_takes_about_as_many_iterations_as_with_inf(fast_engine, reg):
    index = torch.arange(24)
    cost, outside = rand(24, 24), (index[:, None] - index).abs() > 5
    forbidden, masked = (
        solve(cost.masked_fill(outside, large), reg=reg, tol=1e-4, engine=fast_engine)
        for large in (math.inf, 1e9)
    )
    exactly_close(masked.linear, forbidden.linear, 1e-4)
    assert masked.n_iter <= 1.5 * forbidden.n_iter


def blocks(large):
    return torch.tensor([[1, 2, large], [3, 1, large], [large, large, 2]])


def test_blocks_whose_masses_agree_to_rounding_trade_nothing(engine):
    a, b = torch.tensor([[0.1, 0.2, 0.7], [0.15, 0.15, 0.7]])
    solution = solve(blocks(1e18), a, b, reg=0.5, engine=engine)
    exactly_close(solution.linear, 1.80217, 1e-4)
    exactly_close(solution.regularized, 2.1528, 1e-4)
    a, b = torch.tensor([[3.0, 4, 3], [1, 6, 3]])
    close(solve(blocks(1e30), a, b, reg=0.5, engine=engine).linear, 15.01474, 1e-5)


def swap(large, moved):
    """A problem that must move this much mass at the large cost."""
    a, b = torch.tensor([[1 + moved, 1 - moved], [1 - moved, 1 + moved]]) / 2
    return large * (1 - torch.eye(2)), a, b


@pytest.mark.parametrize("moved", [0.2, 0.01])
@pytest.mark.parametrize(
    ("large", "reg"),
    [(1e3, 0.01), *(pytest.param(1e9, reg, marks=beyond_kernels) for reg in (0.5, 0.001))],
)
@needs_float64
@beyond_triton
def test_a_large_cost_that_the_plan_must_use_is_paid(fast_engine, large, reg, moved):
    solution = solve(*swap(large, moved), reg=reg, engine=fast_engine)
    exactly_close(solution.linear, moved * large, 0, 5e-4)
    exactly_close(solution.regularized, moved * large, reg, 5e-4)


@beyond_kernels
@pytest.mark.parametrize("large", [1e18, LARGEST])
def test_a_cost_beyond_float64s_resolution_is_paid_and_reported(fast_engine, large):
    cost, a, b = swap(large, 0.2)
    cost.requires_grad_()
    solution = solve(cost, a, b, reg=0.1, engine=fast_engine, check="ignore")
    assert solution.status == Status.NOT_CONVERGED
    for loss in (solution.linear, solution.regularized, (solution.plan * cost).sum()):
        exactly_close(loss, 0.2 * large, 0, 1e-3)
    exactly_close(torch.autograd.grad(solution.linear, cost)[0], [[0.4, 0.2], [0, 0.4]], 1e-2)


@beyond_kernels
@pytest.mark.parametrize("large", [1e9, LARGEST])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bin_with_only_large_costs_pays_one(engine, large, transposed):
    cost = rand(6, 6).index_fill(0, torch.tensor(2), large)
    cost = cost.T if transposed else cost
    solution = solve(cost, reg=0.1, engine=engine, check="ignore")
    has_float64 = solution._result.f.dtype == torch.float64
    assert solution.converged == (large == 1e9 and has_float64)
    if large == LARGEST and not has_float64:  # a potential may overflow, and the sample be NaN
        return
    exactly_close(solution.plan.sum(-1), torch.full((6,), 1 / 6), 1e-6)
    exactly_close(solution.linear, (solution.plan.double() * cost).sum(), 0, 1e-5)
    if solution.converged or not transposed:
        exactly_close(solution.linear, large / 6, 0, 1e-3)


@beyond_kernels
def test_a_loss_beyond_the_dtypes_range_stays_finite(engine):
    cost, ones = rand(4, 4), torch.ones(4)
    cost[:2] = torch.finfo().max
    solution = solve(cost, ones, ones, reg=0.1, engine=engine, check="ignore", n_iter=50)
    assert solution.status == Status.NOT_CONVERGED
    assert solution.linear == torch.finfo().max
    assert solution.regularized.isfinite()


@pytest.mark.parametrize("n_iter", [1, 3, 12])
@pytest.mark.parametrize("large", [5.0, 1e9, LARGEST])
def test_unconverged_losses_are_those_of_the_returned_plan(engine, n_iter, large):
    cost, a, b = rand(9, 8), simplex(9), simplex(8)
    cost[:5, 4:] = cost[5:, :4] = large
    solution = solve(cost, a, b, reg=0.002, n_iter=n_iter, engine=engine, check="ignore")
    assert solution.status == Status.NOT_CONVERGED
    assert 0 <= solution.linear < math.inf
    expected = objective(solution, cost, a, b, 0.002)
    exactly_close((solution.linear, solution.regularized), expected, 1e-6, 1e-4)


@needs_float64
def test_a_large_rho_with_unequal_masses(fast_engine):
    a, b = torch.full((60,), 1 / 60), torch.full((3,), 1000 / 3)
    cost = rand(60, 3)

    def run(a, b, **options):
        return solve(cost, a, b, reg=0.1, engine=fast_engine, **options).linear

    # In the limit, both sides are rescaled to the geometric mean of their masses.
    actual = with_gradients(lambda a, b: run(a, b, unbalanced=1e7), a, b)
    limit = with_gradients(
        lambda a, b: (a.sum() * b.sum()).sqrt() * run(a / a.sum(), b / b.sum()), a, b
    )
    close(actual[0], 7.8567, 1e-4)
    close(actual, limit, 1e-4)


@beyond_kernels
@pytest.mark.parametrize("far", [1e3, 1e6, 1e15])
def test_unbalanced_outliers_are_destroyed_at_any_distance(engine, far):
    x, y = rand(2, 12, 2)
    x[0], y[5] = far, -far
    cost = (x[:, None] - y).square().sum(-1)
    options = {"reg": 0.05, "unbalanced": 0.5, "engine": engine}
    expected = solve(cost.masked_fill(cost > 10, math.inf), **options)
    solution = solve(PointCloud(x, y), **options)
    close((solution.linear, solution.regularized), (expected.linear, expected.regularized))
    # An iterate of 1e31 rounds, so the farthest column needs several steps to settle.
    assert solution.n_iter <= expected.n_iter + (12 if far < 1e15 else 50)


@pytest.mark.parametrize("streamed", [False, pytest.param(True, marks=beyond_kernels)])
@pytest.mark.parametrize(
    ("far", "metric", "reg"), [(1e6, "sqeuclidean", 0.01), (1e30, "euclidean", 0.05)]
)
@needs_float64
@beyond_triton
def test_twin_outliers_spoil_no_other_point_in_any_order(engine, streamed, far, metric, reg):
    x, y = rand(2, 60, 2)
    x[0] = y[0] = far

    def run(x, y, engine=engine):
        def loss(x):
            return len(x) * solve(PointCloud(x, y, metric), reg=reg, engine=engine).linear

        return with_gradients(loss, x)

    expected, expected_gradient = run(x[1:].double(), y[1:].double(), "torch")
    for others in (y, y.roll(5, 0)):
        with small_working_set(60 * 60 - streamed):
            value, gradient = run(x, others)
        assert relative_error(value, expected) < (1e-3 if in_float32() else 1e-5)
        assert relative_error(gradient[1:], expected_gradient) < (3e-3 if in_float32() else 1e-4)


@beyond_kernels
@pytest.mark.parametrize("side", [0, 1])
@needs_float64
def test_one_outlier_spoils_no_other_points_gradient(engine, side):
    clouds = rand(2, 8, 2)
    clouds[side, 0] = 100

    def gradient(clouds, **options):
        loss = lambda x: solve(PointCloud(x, clouds[1]), reg=0.3, **options).linear  # noqa: E731
        return with_gradients(loss, clouds[0])[1][1:]

    weights = {"a": torch.full((8,), 0.125), "b": torch.full((8,), 0.125)}
    weights["ab"[side]] = torch.tensor([0.05, *[0.95 / 7] * 7])
    actual = gradient(clouds, engine=engine, tol=1e-4, **weights)
    weights = {name: t.double() for name, t in weights.items()}
    assert relative_error(actual, gradient(clouds.double(), engine="torch", **weights)) < 1e-2


@beyond_triton
def test_twin_outliers_add_nothing_to_a_divergence(engine):
    x, y = rand(2, 20, 2)
    options = {"reg": 0.1, "n_iter": LONG, "engine": engine}
    expected = divergence(PointCloud(x[1:], y[1:]), **options)
    x[0] = y[0] = 1e6
    close(divergence(PointCloud(x, y), **options) * 20, expected * 19, 1e-6)


@beyond_triton
def test_a_wild_warm_start_of_an_unbalanced_problem_is_dropped(engine):
    cost, wild = rand(100, 100), 1e18 * torch.randn(100)
    solution = solve(cost, reg=0.01, unbalanced=1.0, init=(wild, wild), engine=engine, tol=1e-4)
    exactly_close(solution.linear, 0.018259, 1e-5)


@pytest.mark.parametrize(
    ("entries", "offset"), [(1, -1000.0), (1, -5.0), (1, 5.0), (20, -3.0), (100, 1e18)]
)
def test_a_poor_warm_start_costs_at_most_twice_a_cold_one(engine, entries, offset):
    cost, init = rand(100, 100), offset * (torch.arange(100) < entries)
    cold, warm = (
        solve(cost, reg=0.01, init=start, engine=engine, tol=1e-4) for start in (None, (init, init))
    )
    exactly_close(warm.linear, cold.linear, 1e-5)
    assert warm.n_iter <= 2 * cold.n_iter


def test_a_warm_start_that_sets_blocks_far_apart_changes_nothing(engine):
    a, b = torch.tensor([[0.1, 0.2, 0.7], [0.15, 0.15, 0.7]])
    f, g = torch.tensor([[0, 0, -1e17], [0, 0, 1e17]])
    solution = solve(blocks(math.inf), a, b, reg=0.5, init=(f, g), engine=engine)
    exactly_close(solution.regularized, 2.1528, 1e-4)


@beyond_triton
def test_linear_keeps_its_digits_when_it_is_far_below_the_costs(engine):
    a = simplex(12).view(3, 4)
    for reg in (0.05, 0.02):  # on both sides of the range of one product
        on_grid = solve(Grid((3, 4)), a, a, reg=reg, engine=engine, tol=0, n_iter=40)
        cells = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0))
        expected = (on_grid.plan.double() * torch.cdist(cells, cells) ** 2).sum()
        assert 0 < on_grid.linear < 1e-3
        exactly_close(on_grid.linear, expected, 0, 1e-4)


def two_unequal_clusters():
    x, y = rand(2, 16, 2)
    x[:8] += 10
    y[:5] += 10
    return (x[:, None] - y).square().sum(-1)


def causal():
    return rand(12, 12).masked_fill(torch.ones(12, 12).triu(2) > 0, math.inf)


@pytest.mark.parametrize("make_cost", [two_unequal_clusters, causal])
@needs_float64
def test_a_solution_with_wide_potentials_is_kept_as_a_warm_start(fast_engine, make_cost):
    cost = make_cost()
    cold = solve(cost, reg=0.05, engine="torch")
    warm = solve(cost, reg=0.05, init=cold, engine=fast_engine)
    assert warm.n_iter <= 3
    close(warm.linear, cold.linear, 1e-6)


@needs_float64
def test_a_warm_start_from_paid_blocks_does_not_make_balanced_ones_pay(fast_engine):
    a, b, unequal = torch.tensor([[0.1, 0.2, 0.7], [0.15, 0.15, 0.7], [0.3, 0.3, 0.4]])
    for weights in ((a, unequal), (unequal, b)):
        init = solve(blocks(1e5), *weights, reg=0.5, engine="torch")
        solution = solve(blocks(1e5), a, b, reg=0.5, init=init, engine=fast_engine)
        exactly_close(solution.linear, 1.80217, 1e-4)


@beyond_kernels
def test_a_grid_with_one_very_long_axis(fast_engine):
    a, b = (t / (4 * t.sum(0)) for t in rand(2, 6, 4))
    cells = torch.cartesian_prod(0.1 * torch.arange(6.0), 1e3 * torch.arange(4.0))
    options = {"reg": 0.01, "engine": fast_engine}
    expected = solve(PointCloud(cells, cells), a.flatten(), b.flatten(), **options).linear
    exactly_close(solve(Grid((6, 4), (0.1, 1e3)), a, b, **options).linear, expected, 1e-5)


@beyond_kernels
@pytest.mark.parametrize("large", [1e6, 1e15, 1e20])
def test_a_hard_column_pays_whatever_the_rows_may_give_up(fast_engine, large):
    cost = rand(3, 4).index_fill(1, torch.tensor(0), large)
    options = {"reg": 0.01, "unbalanced": (1.0, math.inf), "check": "ignore"}
    exactly_close(solve(cost, engine=fast_engine, **options).linear, large / 4, 0, 1e-3)
