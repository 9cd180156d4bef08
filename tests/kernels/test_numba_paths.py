"""Each of Numba's routes on both sides of its limits. The float64 torch engine is the oracle."""

import math
import signal

import pytest
import torch

from otbatch import Grid, PointCloud, divergence, solve
from otbatch.algorithm import outputs, torch_engine
from otbatch.routing import backward

from ..helpers import FIELDS, close, read, relative_error, simplex, spy
from .helpers import against_torch, called, on_separable_grids, shared_among

pytestmark = pytest.mark.cpu
pytest.importorskip("numba")

RHOS = [None, 1.0, (math.inf, 0.3), (20.0, math.inf)]


def left_to_torch():
    """Collects the steps that the kernels did not do."""
    steps = [(outputs, name) for name in ("complete", "write_plan", "apply_plan")]
    return called((torch_engine, "solve"), (backward, "_by_rule"), *steps)


def compare(function, *tensors, tolerance=1e-6):
    """Check the output and its gradients, and return what was left to torch."""
    with on_separable_grids():
        return against_torch(left_to_torch, function, *tensors, tolerance=tolerance)


def problem(kind, field, rho):
    """A function of the engine and of every differentiable input, and those inputs."""

    def function(engine, x, y, a, b, reg):
        if kind == "grid":
            cost, a, b = Grid((3, 9), 0.2), a.view(-1, 3, 9), b.view(-1, 3, 9)
        else:
            cost = x @ y.mT if kind == "dense" else PointCloud(x, y, kind)
        return read(solve(cost, a, b, reg=reg, unbalanced=rho, engine=engine), field)

    n, m = (27, 27) if kind == "grid" else (37, 21)
    x, y = torch.rand(2, n, 11) - 0.3, torch.rand(2, m, 11) - 0.3
    x[0, 1] = y[0, 2] = 0  # for cosines, these have an axis of their own
    return (
        function,
        x,
        y,
        2 * simplex(2, n),
        (3 if rho else 2) * simplex(2, m),
        torch.tensor([0.1, 0.3]),
    )


@pytest.mark.parametrize("rho", RHOS, ids=str)
@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("kind", ["dense", "cosine", "euclidean", "grid"])
def test_every_field_and_gradient_comes_from_the_kernels(kind, field, rho):
    assert compare(*problem(kind, field, rho)) == []


@pytest.mark.parametrize("rho", RHOS, ids=str)
@pytest.mark.parametrize("field", ["linear", "regularized"])
@pytest.mark.parametrize("kind", ["dense", "sqeuclidean", "grid"])
def test_a_loss_has_its_slopes_at_empty_bins_from_the_kernels(kind, field, rho):
    function, x, y, a, b, reg = problem(kind, field, rho)
    a, b = 2 * simplex(*a.shape, zeros=0.3), 2 * simplex(*b.shape, zeros=0.3)
    assert compare(function, x, y, a, b, reg) == []


@pytest.mark.parametrize("transpose", [False, True])
def test_the_values_of_a_product_have_their_gradient(transpose):
    def function(engine, cost, values):
        return solve(cost, mask, reg=0.1, engine=engine).apply(values, transpose)

    mask = torch.arange(13) < torch.tensor([[13], [9]])
    assert compare(function, torch.rand(2, 13, 13), torch.randn(13, 19)) == []


@pytest.mark.parametrize(("light", "left"), [(1e-15, False), (1e-25, True)])
@pytest.mark.parametrize("field", ["log_plan", "g"])
def test_a_seed_on_a_bin_that_float32_raises_goes_to_the_rule(field, light, left):
    def function(engine, cost):
        return read(solve(cost, None, b.to(cost), reg=0.2, engine=engine), field)

    b = simplex(10).index_fill(0, torch.tensor(3), light)
    b = b / b.sum()
    assert ("_by_rule" in compare(function, torch.rand(9, 10).float(), tolerance=1e-3)) == left


@pytest.mark.parametrize(("rho", "left"), [(10.0, False), (1e5, True)])
def test_float32_keeps_the_slopes_only_while_a_slow_mode_cannot_spoil_them(rho, left):
    def function(engine, a):
        return solve(cost.to(a), a, reg=0.05, unbalanced=rho, engine=engine).linear

    cost = torch.rand(9, 10).float()
    assert ("_by_rule" in compare(function, simplex(9).float(), tolerance=1e-3)) == left


def test_steps_on_mere_rounding_add_no_constant_to_the_slopes():
    """With two columns, one step solves the system, and any further one sees only rounding."""

    def slopes(engine, dtype):
        weights = a.to(dtype, copy=True).requires_grad_()
        options = {"reg": 0.0127, "unbalanced": (3000.0, math.inf), "tol": 2e-6, "engine": engine}
        linear = solve(cost.to(dtype), weights, b.to(dtype), **options).linear
        return torch.autograd.grad(linear.sum(), weights)[0]

    cost = (torch.rand(3000, 12, 1) - torch.rand(3000, 1, 2)).abs()
    a, b = simplex(3000, 12), 1.1 * simplex(3000, 2)
    with spy(backward, "_by_rule") as by_rule:
        actual = slopes("numba", torch.float32)
    declined = sum(len(call.args[0].a) for call in by_rule.call_args_list)
    assert declined < 0.9 * len(a)
    error = actual - slopes("torch", torch.float64)
    assert error.mean(-1).abs().max() < 1e-4


@pytest.mark.parametrize(("partner", "left"), [(-9.0, False), (12.0, True)])
def test_destroyed_outliers_stay_in_the_kernel_unless_they_trade_with_each_other(partner, left):
    def function(engine, x, y):
        solution = solve(PointCloud(x, y), reg=0.05, unbalanced=0.05, engine=engine)
        return torch.cat([solution.f, solution.g, solution.linear[None]])

    x, y = torch.rand(2, 12, 2).float()
    x[0], y[0] = 9.0, partner
    with left_to_torch() as names:
        actual = function("numba", x, y)
    assert ("solve" in names) == left
    close(actual, function("torch", x.double(), y.double()), 1e-4, 1e-5)


@pytest.mark.parametrize(("light", "left"), [(1e-30, False), (1e-40, True)])
@pytest.mark.parametrize("side", [0, 1])
def test_a_very_light_bin_can_gain_mass(side, light, left):
    def function(engine, cost):
        weights = [t.to(cost) for t in (sparse, torch.tensor([0.5, 0.5]))]
        if side:
            cost, weights = cost.T, weights[::-1]
        rho = (math.inf, 0.01) if side else (0.01, math.inf)
        return solve(cost, *weights, reg=0.002, unbalanced=rho, engine=engine).plan

    sparse, cost = torch.tensor([1.0, light]).float(), torch.tensor([[0.0, 0.8], [1.0, 0.0]])
    assert ("solve" in compare(function, cost.float(), tolerance=1e-3)) == left


@pytest.mark.parametrize("rho", [0.3, (0.3, math.inf)], ids=str)
def test_an_unbalanced_divergence_comes_from_the_kernels(rho):
    def function(engine, x, y):
        return divergence(PointCloud(x, y), reg=0.05, unbalanced=rho, engine=engine)

    assert compare(function, torch.rand(2, 30, 2), torch.rand(2, 20, 2)) == []


@pytest.mark.parametrize("offset", [0.0, 1e3])
@pytest.mark.parametrize("gap", [0.0, 1e-3, 1.0])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine"])
def test_near_coincident_and_far_off_points_in_many_dimensions(metric, gap, offset):
    def function(engine, x, y):
        return solve(PointCloud(x, y, metric), reg=reg, engine=engine).linear

    x = torch.randn(20, 300) / 300**0.5
    y = torch.cat([x[:10] + gap * torch.randn(10, 300) / 300**0.5, torch.randn(7, 300) / 300**0.5])
    shift = offset / 300**0.5 / (100 if metric == "cosine" else 1)
    reg = 1e-3 if metric == "cosine" and offset else 0.2
    assert compare(function, (x + shift).float(), (y + shift).float(), tolerance=2e-3) == []


@pytest.mark.parametrize(
    ("length", "left"), [(1e-11, False), (1e11, False), (1e-30, True), (1e30, True)]
)
def test_cosines_of_extreme_vectors_are_left_to_torch(length, left):
    def function(engine, y):
        return solve(PointCloud(x.to(y), y, "cosine"), reg=0.2, engine=engine).plan

    x = torch.rand(10, 5).float() * length
    assert bool(compare(function, torch.rand(9, 5).float(), tolerance=1e-3)) == left


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("kind", "field", "rho"),
    [
        ("dense", "linear", None),
        ("dense", "log_plan", None),
        ("sqeuclidean", "linear", 1.0),
        ("euclidean", "regularized", 1.0),
        ("cosine", "apply_transposed", 1.0),
    ],
)
@pytest.mark.parametrize("working_set", [25, 70])
def test_threads_that_store_only_some_rows_give_the_same(kind, field, rho, threads, working_set):
    """The larger working set holds all of a cloud's kernel, but not of its cost."""
    function, x, y, a, b, reg = problem(kind, field, rho)
    with shared_among(threads, working_set) as sizes:
        assert compare(function, x, y, a, b, reg) == []
    assert sizes == {threads}


def test_threads_find_the_far_and_the_forbidden_costs_of_every_part():
    def function(engine, cost):
        return solve(cost, reg=0.01, engine=engine).linear

    cost = torch.rand(40, 20)
    cost[-3, :9], cost[20, 5:], cost[:30, 4] = 1e9, math.inf, math.inf
    with shared_among(3, working_set=100) as sizes:
        assert compare(function, cost) == []
    assert sizes == {3}


@pytest.mark.parametrize(("samples", "sizes"), [(2, {3}), (3, {1})])
def test_threads_share_a_sample_only_if_there_are_too_few(samples, sizes):
    cost = torch.rand(samples, 40, 20)
    with shared_among(3, working_set=2**22) as formed:
        actual = solve(cost, reg=0.1, engine="numba").linear
    assert formed == sizes
    close(actual, solve(cost, reg=0.1, engine="torch").linear)


def assert_a_signal_stops(run):
    def interrupt(*_):
        raise TimeoutError

    if not hasattr(signal, "SIGALRM"):
        pytest.skip("this system has no timer signal")
    run(engine="numba")  # which compiles
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(TimeoutError):
            run(engine="numba", tol=0, n_iter=10**9)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_signal_stops_threads_within_their_sample():
    cost = torch.rand(400, 400)
    with shared_among(2, working_set=100):
        assert_a_signal_stops(lambda **options: solve(cost, reg=0.1, **options))


def test_a_signal_stops_a_large_grid_within_its_sample():
    a = simplex(2500).view(50, 50)
    assert_a_signal_stops(lambda **options: solve(Grid((50, 50)), a, reg=4.0, **options))


@pytest.mark.parametrize("shape", [(8, 8), (1, 5), (3, 1), (9, 8), (8, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_samples_of_about_one_vector_agree_with_torch(shape, dtype):
    cost, a = torch.rand(19, *shape), 3 * simplex(19, shape[0], zeros=0.2)
    cost[:, 0, 0], cost[:, -1, -1] = 0, 1
    b = 3 * simplex(19, shape[1], zeros=0.2)
    actual = solve(cost.to(dtype), a.to(dtype), b.to(dtype), reg=0.05, engine="numba")
    truth = solve(cost, a, b, reg=0.05, engine="torch")
    for field in ("linear", "regularized", "plan"):
        assert relative_error(read(actual, field), read(truth, field)) < (
            2e-4 if dtype == torch.float32 else 1e-8
        )


@pytest.mark.parametrize("m", [7, 8, 13, 32])
@pytest.mark.parametrize("offset", [0, 30, 3000], ids="offset {}".format)
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_of_regularized_in_a_dense_cost_is_the_plan(m, offset, is_shared, dtype):
    """Eight columns and small potentials take the single pass of `envelope`."""
    cost = torch.rand(1 if is_shared else 5, 11, m) + offset * torch.rand(11, 1)
    cost[:, 2, 3] = math.inf
    a, b, cotangent = 3 * simplex(5, 11, zeros=0.2), 3 * simplex(5, m), torch.randn(5)
    cost, a, b, cotangent = (tensor.to(dtype) for tensor in (cost, a, b, cotangent))
    solution = solve(cost.requires_grad_(), a, b, reg=0.05, engine="numba")
    (gradient,) = torch.autograd.grad(solution.regularized, cost, cotangent)
    plans = (cotangent[:, None, None] * solution.plan.detach()).sum_to_size(cost.shape)
    assert relative_error(gradient, plans) < (2e-6 if dtype == torch.float32 else 1e-11)


@pytest.mark.parametrize(
    ("m", "offset", "is_taken"), [(8, 0, True), (7, 0, False), (8, 3e3, False)]
)
def test_only_the_single_pass_reads_f(m, offset, is_taken):
    cost = (torch.rand(11, m) + offset).requires_grad_()
    solution = solve(cost, reg=0.05, engine="numba")
    solution._result.f.add_(0.05 * math.log(2))
    (gradient,) = torch.autograd.grad(solution.regularized, cost)
    close(gradient.sum(), 2.0 if is_taken else 1.0)


def test_mass_crosses_a_far_cost_within_a_short_budget():
    """This takes a reheating whose stages run to `tol`, and extrapolation between them."""
    cost = torch.rand(100, 20, 16).float()
    cost[:, :10, 8:] += 1e3
    cost[:, 10:, :8] += 1e3
    a, b = simplex(100, 20).float(), simplex(100, 16).float()
    assert solve(cost, a, b, reg=0.1, n_iter=100, check="ignore").converged.sum() >= 75


@pytest.mark.parametrize("distance", [15, 100])
def test_clusters_of_unequal_mass_start_again_within_the_kernel(distance):
    """Their first start ignores the costs between the clusters, and fails its trial."""
    x, y = torch.rand(2, 4, 32, 2)
    x[:, 16:, 0] += distance
    y[:, 12:, 0] += distance
    cost = torch.cdist(x, y).square().float()
    with left_to_torch() as steps:
        loss = solve(cost, reg=0.05, engine="numba").linear
    assert not steps
    assert relative_error(loss, solve(cost.double(), reg=0.05, engine="torch").linear) < 1e-3


def test_a_sample_does_not_depend_on_the_others():
    cost = torch.rand(20, 5, 6).float()
    cost[3, 0, 0], cost[4, 1, 1], cost[5] = math.nan, math.inf, 100 * cost[5]
    options = {"reg": 0.03, "engine": "numba", "check": "ignore"}
    together = solve(cost, **options)
    for field in ("linear", "g", "n_iter", "status"):
        alone = torch.stack([getattr(solve(own, **options), field) for own in cost])
        torch.testing.assert_close(getattr(together, field), alone, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("distance", "by_torch"), [(3.0, False), (11.0, True)])
def test_a_sample_that_torch_solved_has_the_plan_of_its_loss(distance, by_torch):
    """The far column pays about ``1e5 reg``, of which a float32 distance rounds off too much."""
    x, y = torch.rand(9, 2).float() / 10, torch.rand(12, 2).float() / 10
    y[0] += distance
    b = torch.tensor([0.5] + [0.5 / 11] * 11).float()
    with left_to_torch() as names:
        solution = solve(PointCloud(x, y, "cityblock"), None, b, reg=2.5e-4 * (11 / distance) ** 3)
        plan = solution.plan
    assert {"solve", "write_plan"} & set(names) == ({"solve", "write_plan"} if by_torch else set())
    cost = torch.cdist(x.double(), y.double(), 1)
    close((plan * cost).sum(), solution.linear, 0, 2e-4)


@pytest.mark.parametrize("forbidden", [math.inf, 1e9])
@pytest.mark.parametrize("light", [0.005, 0.0005])
def test_the_slope_of_a_light_separate_block(forbidden, light):
    def function(engine, a):
        cost = torch.tensor([[0.8, 0.1, forbidden], [0.8, 0.9, forbidden], [0.2, 0.7, 0.0]])
        b = torch.tensor([0.5, 0.5, 20 * light])
        return solve(cost.to(a), a, b.to(a), reg=0.05, unbalanced=100.0, engine=engine).linear

    compare(function, torch.tensor([0.6, 0.4, light]).float(), tolerance=1e-2)
