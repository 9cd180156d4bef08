"""Clouds at a fine blur, on inputs built to fool a truncation. The oracle is the dense cost."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch

from otbatch import PointCloud, Status, divergence, solve
from otbatch.arguments import make_problem
from otbatch.costs.coarse import compact_cells
from otbatch.costs.sparse import Sparse
from otbatch.routing import multiscale
from otbatch.routing.route import routed_batch

from ..helpers import close, read, relative_error, small_working_set, spy, with_gradients

pytestmark = pytest.mark.cpu

N, M, REG = 150, 170, 1e-3


@contextlib.contextmanager
def as_if_large():
    """Collects the routes that the clouds then take."""
    with (
        small_working_set(3000),
        spy(multiscale, "solve") as coarse_to_fine,
        spy(Sparse, "sums") as sparse,
    ):
        routes = set()
        yield routes
    routes.update(["coarse to fine"] * coarse_to_fine.called + ["sparse"] * sparse.called)


def routes_of(engine):
    return {"coarse to fine", "sparse"} if engine == "numba" else {"coarse to fine"}


def trap(name):
    """Points and weights that float32 holds exactly."""
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.rand(size, 2, generator=generator) for size in (N, M))
    a, b = (torch.rand(size, generator=generator) + 0.5 for size in (N, M))
    if name == "far clusters of unequal mass":
        x[:50] += 5
        y[:70] += 5
    elif name == "a light far bin":
        y[0], b[0], x[0], a[0] = 3, 1e-12, -2, 1e-20
    elif name == "outliers":
        x[0], y[0], y[1] = 30, 30.1, -4
    elif name == "empty bins and repeated points":
        x[:20], y[:9], a[::7], b[::5] = x[20:40].clone(), y[9].clone(), 0, 0
    elif name == "a line":
        x, y = 4 * x[:, :1], 4 * y[:, :1] ** 2
    return [t.float().double() for t in (x, y, a / a.sum(), b / b.sum(), torch.tensor(REG))]


TRAPS = (
    "far clusters of unequal mass",
    "a light far bin",
    "outliers",
    "empty bins and repeated points",
    "a line",
)


def distances(x, y):
    return (x[:, None] - y).square().sum(-1)


def outputs(make_cost, name, field, dtype=torch.float64, **options):
    def function(x, y, a, b, reg):
        return read(solve(make_cost(x, y), a, b, reg=reg, **options), field)

    return with_gradients(function, *(t.to(dtype) for t in trap(name)))


@functools.cache
def truth(name, field, rho=None):
    return outputs(distances, name, field, engine="torch", unbalanced=rho)


@pytest.mark.parametrize("rho", [None, 0.5], ids=str)
@pytest.mark.parametrize("field", ["regularized", "linear"])
@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.slow_for(field="regularized")
@pytest.mark.slow_for(
    name=["outliers", "far clusters of unequal mass", "a light far bin"], rho=None
)
def test_losses_and_all_their_gradients(numba, name, field, rho):
    with as_if_large() as routes:
        actual = outputs(PointCloud, name, field, engine=numba, unbalanced=rho)
    assert routes == routes_of(numba)
    for own, true in zip(actual, truth(name, field, rho), strict=True):
        close(own, true, 1e-5 * float(true.abs().max()))


@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.slow_for(fast_engine="torch")
@pytest.mark.slow_for(name=["a light far bin", "outliers", "a line"])
def test_float32(fast_engine, name):
    with as_if_large() as routes:
        value, in_x, in_y, *_ = outputs(
            PointCloud, name, "linear", torch.float32, engine=fast_engine
        )
    assert routes == routes_of(fast_engine)
    true_value, true_in_x, true_in_y, *_ = truth(name, "linear")
    assert relative_error(value, true_value) < 1e-3
    assert max(relative_error(in_x, true_in_x), relative_error(in_y, true_in_y)) < 1e-2


@pytest.mark.parametrize("field", ["g", "apply_transposed", "plan"])
@pytest.mark.slow
def test_the_other_fields(numba, field):
    with as_if_large() as routes:
        actual = outputs(PointCloud, "a light far bin", field, engine=numba)
    assert routes == routes_of(numba)
    for own, true in zip(actual[:3], truth("a light far bin", field)[:3], strict=True):
        close(own, true, 1e-5 * float(true.abs().max()))


@pytest.mark.parametrize("flaw", [math.nan, math.inf])
@pytest.mark.slow
def test_an_undefined_value_spoils_only_its_channel(numba, flaw):
    x, y, a, b, _ = trap("plain")
    values = y.clone()
    values[7, 0] = flaw
    with as_if_large() as routes:
        actual = solve(PointCloud(x, y), a, b, reg=REG, engine=numba).apply(values)
    assert routes == routes_of(numba)
    assert actual[:, 0].isnan().all()
    close(actual[:, 1], solve(distances(x, y), a, b, reg=REG).apply(y)[:, 1], 1e-8)


def test_padding_may_hold_undefined_values(numba):
    x, y, *_ = trap("plain")
    mask = torch.arange(M) != 7
    values = y.where(mask[:, None], math.nan)
    with as_if_large() as routes:
        actual = solve(PointCloud(x, y), None, mask, reg=REG, engine=numba).apply(values)
    assert routes == routes_of(numba)
    close(actual, solve(distances(x, y[mask]), reg=REG).apply(y[mask]), 1e-8)


@pytest.mark.parametrize("rho", [None, 0.5], ids=str)
@pytest.mark.slow_for(rho=None)
def test_the_divergence(numba, rho):
    def function(x, y):
        return divergence(PointCloud(x, y), reg=REG, unbalanced=rho, engine=numba)

    x, y, *_ = trap("far clusters of unequal mass")
    with as_if_large() as routes:
        actual = with_gradients(function, x, y)
    assert routes == routes_of(numba)
    close(actual, with_gradients(function, x, y), 1e-6)


@pytest.mark.parametrize("stored", [1024, 60, 1])
@pytest.mark.parametrize("transpose", [False, True])
def test_every_sum_is_exact_however_the_exponents_move(numba, transpose, stored):
    """Once a far column is raised, the kept entries would be wrong. Not all need fit the store."""
    x, y, a, b, _ = trap("outliers")
    x[5] = 1e120  # padding
    a[5] = 0
    problem = make_problem(PointCloud(x, y), a, b, REG, 1, None, None, numba, "warn")
    with (
        small_working_set(100),
        mock.patch("otbatch.kernels.numba.sparse.store._ENTRIES_PER_POINT", stored),
    ):
        ((_, chunk),) = routed_batch(problem, ())[0].chunks()
        assert isinstance(chunk.cost, Sparse)
        logsumexp, scaled = chunk.cost.logsumexp(chunk.reg), distances(x, y) / REG
        h = (a if transpose else b).log()
        for change in (0, 1, 0, 4, 0, 30, 0, 3000, 0, -math.inf, 0):
            h = h + torch.rand_like(h)
            h[7] += change
            expected = (h - (scaled.T if transpose else scaled)).logsumexp(-1)
            actual = logsumexp(h[None].clone(), transpose)[0]
            close(actual.clamp_min(-1e200), expected.clamp_min(-1e200), 1e-9, 1e-12)  # on padding


@pytest.mark.parametrize(
    ("axes", "metric", "reg", "is_fine"),
    [
        (3, "sqeuclidean", 2e-3, True),
        (3, "sqeuclidean", 2e-2, False),
        (8, "sqeuclidean", 2e-3, True),
        (9, "sqeuclidean", 2e-3, False),
        (3, "euclidean", 1e-2, False),
    ],
)
def test_which_clouds_are_fine(numba, axes, metric, reg, is_fine):
    cloud = PointCloud(torch.rand(80, axes), torch.rand(90, axes), metric)
    with as_if_large() as routes:
        actual = solve(cloud, reg=reg, tol=1e-5, engine=numba).regularized
    assert ("coarse to fine" in routes) == is_fine
    close(actual, solve(cloud, reg=reg, tol=1e-5, engine="torch").regularized, 1e-6)


@pytest.mark.slow_for(fast_engine="torch")
def test_fine_wide_and_bad_samples_in_one_batch(fast_engine):
    x, y, a, b, _ = trap("plain")
    x, a, reg = x.repeat(5, 1, 1), a.repeat(5, 1), torch.tensor([REG, 0.1, REG, REG, REG])
    x[2, 0], a[3, 0], a[4] = math.nan, -1, 0
    options = {"reg": reg, "tol": 1e-6, "check": "ignore"}
    with as_if_large() as routes:
        solution = solve(PointCloud(x, y), a, b, engine=fast_engine, **options)
    assert routes == routes_of(fast_engine)
    assert solution.status.tolist() == [0, 0, Status.INVALID, Status.INVALID, Status.EMPTY]
    expected = solve(PointCloud(x, y), a, b, engine="torch", **options).regularized
    close(solution.regularized[[0, 1, 4]], expected[[0, 1, 4]], 1e-8)


@pytest.mark.parametrize(("noise", "starts_coarse"), [(0.1, False), (100.0, True)])
def test_a_poor_warm_start_gives_way_to_the_coarse_one(numba, noise, starts_coarse):
    cloud = PointCloud(*trap("plain")[:2])
    cold = solve(cloud, reg=REG, engine="torch")
    init = cold.f, cold.g + noise * REG * torch.randn(M)
    with as_if_large(), spy(multiscale, "_coarse_start") as coarse_start:
        warm = solve(cloud, reg=REG, init=init, engine=numba)
    assert coarse_start.called == starts_coarse
    close(warm.regularized, cold.regularized, 1e-9)


def test_the_system_on_cells_saves_most_of_the_iterations(numba):
    cloud = PointCloud(torch.rand(700, 2), torch.rand(700, 2) ** 2)
    with small_working_set(2**17):
        with_cells = solve(cloud, reg=4e-4, tol=1e-5, engine=numba).n_iter
        with mock.patch.object(Sparse, "cell_graph", return_value=None):
            without = solve(cloud, reg=4e-4, tol=1e-5, engine=numba).n_iter
    assert 2 * with_cells < without


def test_no_cell_spans_a_gap_between_clusters():
    cluster = torch.arange(500) % 7
    points = 3 * torch.randn(7, 2)[cluster] + 0.02 * torch.randn(500, 2)
    cells = compact_cells(points, torch.ones(500, dtype=torch.bool), reg=1e-5, most=40)
    assert len(cells.unique()) == len((7 * cells + cluster).unique()) == 40


@pytest.mark.parametrize(("reg", "is_fine"), [(1e-3, True), (1e-2, False)])
def test_two_clusters_start_coarse_if_they_are_far_apart(numba, reg, is_fine):
    x, y = 0.02 * torch.randn(2, 100, 5)
    x[:40] += 1
    y[:47] += 1
    with as_if_large() as routes:
        actual = solve(PointCloud(x, y), reg=reg, engine=numba).linear
    assert ("coarse to fine" in routes) == is_fine
    close(actual, solve(distances(x, y), reg=reg).linear)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock", "cosine"])
@pytest.mark.parametrize("d", [5, 9])
def test_the_passes_serve_every_metric(numba, metric, d):
    def outputs_on(engine):
        def function(x, y):
            return solve(PointCloud(x, y, metric), reg=0.1, engine=engine).linear

        return with_gradients(function, x, y)

    x, y = torch.randn(50, d) / 3, torch.randn(70, d) / 3
    with as_if_large() as routes:
        actual = outputs_on(numba)
    assert "sparse" in routes
    close(actual, outputs_on("torch"))


def test_float32_gradients_keep_their_digits_far_from_the_origin(numba):
    x, y, *_ = trap("plain")
    x, y = x.float(), y[:N].float()
    x[:50] += 30_000
    y[:50] += 30_000

    def gradient(make_cost, x):
        def loss(x):
            return solve(make_cost(x, y.to(x)), reg=REG, engine=numba).regularized

        return with_gradients(loss, x)[1]

    with as_if_large() as routes:
        actual = gradient(PointCloud, x)
    assert "sparse" in routes
    assert relative_error(actual, gradient(distances, x.double())) < 2e-3


@pytest.mark.parametrize("far", [1e5, 1e7, 1e9])
@pytest.mark.parametrize("side", [0, 1])
def test_an_unbalanced_problem_gives_up_a_very_far_point(numba, side, far):
    clouds = [own.float() for own in trap("plain")[:2]]
    weights = [torch.full((len(own),), 1 / len(own)).float() for own in clouds]
    options = {"reg": REG, "unbalanced": 1.0, "engine": numba}
    clouds[side][0] = far
    with as_if_large() as routes:
        solution = solve(PointCloud(*clouds), *weights, **options)
        actual = solution.linear, solution.apply(torch.ones(M))
    assert "sparse" in routes
    weights[side][0] = 0
    without = solve(PointCloud(*clouds), *weights, **options)
    assert max(map(relative_error, actual, (without.linear, without.plan.sum(1)))) < 1e-3


def test_a_float32_row_of_many_columns_is_summed_exactly(numba):
    x, y = torch.rand(4, 2, dtype=torch.float32), torch.rand(200_000, 2, dtype=torch.float32)
    with small_working_set(2**18), spy(Sparse, "sums") as passes:
        solution = solve(PointCloud(x, y), reg=0.05, engine=numba)
        sums = solution.apply(torch.ones(200_000))
    assert passes.called
    close(sums, [0.25] * 4, 1e-7)
