"""Each shortcut on both sides of its limit, and the handovers between engines."""

import math

import pytest
import torch

import otbatch
from otbatch import Grid, PointCloud, solve
from otbatch.algorithm import accelerators, torch_engine
from otbatch.algorithm.iteration import Iteration
from otbatch.costs.dense import SharedDense

from ..helpers import (
    Operations,
    close,
    read,
    relative_error,
    simplex,
    small_working_set,
    spy,
    with_gradients,
)


def far_apart(n=30, samples=3):
    """Histograms at the two ends of a line, whose plan lives where the plain kernel is least."""
    axis = torch.linspace(0, 1, n)
    a, b = simplex(samples, n) * (axis < 0.2), simplex(samples, n) * (axis > 0.8)
    return (axis[:, None] - axis) ** 2, a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("ratio", "shared"), [(333, True), (551, True), (553, False), (1200, False)]
)
@pytest.mark.parametrize("field", ["linear", "regularized"])
@pytest.mark.slow_for(field="regularized")
def test_one_product_serves_a_shared_cost_only_where_it_is_exact(ratio, shared, field):
    def run(engine):
        return with_gradients(
            lambda *t: read(solve(*t, reg=1 / ratio, engine=engine, n_iter=5000), field), *tensors
        )

    tensors = far_apart()
    with spy(SharedDense, "__init__") as made:
        actual = run("torch")
    assert made.called == shared
    close(actual, run("reference"), 1e-6)


def test_different_regs_do_not_share_a_kernel():
    cost, a, b = far_apart()
    reg = torch.tensor([0.1, 0.02, 0.3])
    close(*(solve(cost, a, b, reg=reg, engine=engine).linear for engine in ("torch", "reference")))


@pytest.mark.parametrize(("offset", "declined"), [(1e4, False), (1e6, True)])
def test_numba_declines_exponents_that_float32_cannot_hold(numba, offset, declined):
    cost = torch.randint(8, (4, 6, 7)).float() / 8
    cost[1] += offset
    with spy(torch_engine, "solve") as fallback:
        actual = with_gradients(lambda c: solve(c, reg=0.1, engine=numba).linear, cost)
    assert [len(call.args[0]) for call in fallback.call_args_list] == [1] * declined
    close(
        actual,
        with_gradients(lambda c: solve(c, reg=0.1, engine="reference").linear, cost.double()),
        1e-4,
        1e-6,
    )


@pytest.mark.parametrize("light", [1e-12, 1e-18, 1e-22, 1e-30, 1e-42])
@pytest.mark.parametrize("field", ["linear", "regularized"])
def test_very_light_bins_have_the_right_gradient(fast_engine, light, field):
    cost, a, b = (t.float() for t in (torch.rand(6, 7), simplex(6), simplex(7)))
    a[0] = b[1] = light

    def run(engine, dtype):
        loss = lambda *t: read(solve(*t, reg=0.05, engine=engine, check="ignore"), field)  # noqa: E731
        return with_gradients(loss, *(t.to(dtype) for t in (cost, a, b)))

    close(run(fast_engine, torch.float32), run("reference", torch.float64), 2e-4)


def test_huge_finite_costs_act_as_forbidden(fast_engine):
    cost = torch.rand(3, 8, 8, dtype=torch.float32)
    marked = (cost.masked_fill(torch.eye(8, dtype=torch.bool), high) for high in (1e9, math.inf))
    close(
        *(
            with_gradients(lambda c: solve(c, reg=0.05, engine=fast_engine).linear, c)
            for c in marked
        ),
        2e-4,
    )


def test_newton_finishes_plans_near_a_permutation(fast_engine, iterative):
    cost = torch.rand(4, 30, 30)
    with spy(accelerators.Newton, "__init__") as newton:
        solution = solve(cost, reg=2e-3, engine=fast_engine)
    assert newton.called
    assert solution.converged.all()
    assert solution.n_iter.max() <= 1000
    close(solution.plan.sum(-2), torch.full((4, 30), 1 / 30), 1e-9)


@pytest.mark.parametrize(("n", "relaxed"), [(1023, True), (1024, False)])
def test_the_torch_engine_over_relaxes_only_small_problems(n, relaxed):
    cloud = PointCloud(*torch.rand(2, n, 1))
    cost = torch.stack([(cloud.x - cloud.y.T) ** 2] * 2)
    with spy(Iteration, "relax") as relax:
        actual = solve(cost, reg=0.3, engine="torch").linear
    assert relax.called == relaxed
    close(actual[0], solve(cloud, reg=0.3, engine="reference").linear)


@pytest.mark.parametrize("m", [128, 129])
def test_numba_is_right_with_and_without_over_relaxation(numba, m):
    def run(engine):
        return with_gradients(lambda c: solve(c, reg=0.05, engine=engine).linear, cost)

    cost = torch.rand(128, m)
    close(run(numba), run("reference"))


@pytest.mark.parametrize("n_iter", range(1, 14))
def test_over_relaxation_keeps_to_the_budget(fast_engine, n_iter):
    cost, a, b = far_apart()
    solution = solve(
        cost + torch.rand(3, 1, 1), a, b, reg=2e-3, n_iter=n_iter, tol=0, engine=fast_engine
    )
    assert solution.n_iter.tolist() == [n_iter] * 3
    close(solution.plan.sum(-1), a)
    close(solution.error, (solution.plan.sum(-2) - b).abs().sum(-1))


@pytest.mark.parametrize("d", [1, 7, 8, 9, 19])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock"])
def test_either_cloud_alone_gets_its_gradient(fast_engine, metric, d):
    def loss(x, y, engine=fast_engine):
        return solve(PointCloud(x, y, metric), a, reg=0.2 * d, engine=engine).linear

    x, y, a = torch.rand(2, 11, d), torch.rand(2, 21, d), simplex(2, 11, zeros=0.2)
    _, in_x, in_y = with_gradients(lambda *t: loss(*t, "reference"), x, y)
    close(with_gradients(lambda x: loss(x, y), x)[1], in_x)
    close(with_gradients(lambda y: loss(x, y), y)[1], in_y)


@pytest.mark.parametrize("kind", ["dense", "cloud"])
@pytest.mark.parametrize("field", ["linear", "regularized"])
def test_every_entry_of_a_gradient_is_written(fast_engine, field, kind):
    """Empty, failed and declined samples too, since gradients start uninitialised."""

    def loss(x, y, a):
        cost = PointCloud(x, y) if kind == "cloud" else x @ y.mT
        return read(solve(cost, a, reg=reg, engine=fast_engine, check="ignore"), field).nan_to_num()

    x, y, a = torch.rand(4, 5, 2), torch.rand(4, 6, 2), simplex(4, 5, zeros=0.3)
    a[0], a[1, 0], reg = 0, -1, torch.tensor([0.1, 0.1, 1e-11, 0.1])
    gradients = with_gradients(loss, x, y, a)[1:]
    assert all(t.isfinite().all() and not t[:2].any() and t[3].any() for t in gradients)


@pytest.mark.parametrize("kind", ["dense", "cloud"])
def test_threads_change_nothing(numba, kind):
    shared, other = torch.rand(40, 40), torch.rand(67, 40, 40)

    def run(threads):
        torch.set_num_threads(threads)
        make = (
            (lambda t: (t, other[:, 0].softmax(-1)))
            if kind == "dense"
            else lambda t: (PointCloud(t, other),)
        )
        return with_gradients(lambda t: solve(*make(t), reg=0.3, engine=numba).linear, shared)

    before = torch.get_num_threads()
    try:
        one, three, again = run(1), run(3), run(3)
    finally:
        torch.set_num_threads(before)
    close(three, one, 1e-13)
    close(three, again, 0.0)


READS = {
    "aten::_local_scalar_dense",
    "aten::nonzero",
    "aten::is_nonzero",
    "aten::equal",
    "aten::item",
}
CASES = {
    "dense": lambda x: x @ x.mT,
    "shared": lambda x: x[0] @ x[0].T,
    "cloud": lambda x: PointCloud(x, x.flip(0), "euclidean"),
    "streamed": lambda x: PointCloud(x, x.flip(0)),
    "grid": lambda x: Grid(6, 0.3),
}


def every_step(kind, x, a, reg, **options):
    """Every field and a divergence, with their gradients."""
    leaves = [t.detach().requires_grad_() for t in (x, a, reg)]
    x, a, reg = leaves
    options = {"reg": reg, "n_iter": 7, "engine": "torch", **options}
    with small_working_set(35 if kind == "streamed" else 2**22):
        solution = solve(CASES[kind](x), a, **options)
        outputs = [getattr(solution, name) for name in ("linear", "regularized", "plan", "f")]
        outputs += [
            solution.apply(x),
            otbatch.divergence(CASES[kind](x), a, init=solution, **options),
        ]
        return torch.autograd.grad(sum(t.sum() for t in outputs), leaves)


@pytest.mark.parametrize("unbalanced", [None, 1.0])
@pytest.mark.parametrize("kind", CASES)
@pytest.mark.slow_for(kind="streamed")
@pytest.mark.slow_for(unbalanced=None, kind=["shared", "cloud"])
def test_the_torch_engine_reads_nothing_on_the_host(kind, unbalanced):
    tensors = torch.rand(2, 6, 2), simplex(2, 6), torch.tensor(0.5)
    with Operations() as quiet:
        every_step(kind, *tensors, tol=0, check="ignore", unbalanced=unbalanced)
    assert "aten::log_" in quiet.names
    assert not READS & set(quiet.names)
    with Operations() as usual:  # shows that a read would be seen
        every_step(kind, *tensors, check="ignore", unbalanced=unbalanced)
    assert READS & set(usual.names)


@pytest.mark.parametrize("unbalanced", [None, 1.0])
@pytest.mark.parametrize("kind", CASES)
@pytest.mark.slow_for(kind=["shared", "cloud", "streamed", "grid"])
@pytest.mark.slow_for(unbalanced=None)
def test_every_tensor_is_made_on_the_inputs_device(kind, unbalanced):
    """On meta tensors, any read, copy to the host or mix of devices raises."""
    tensors = [torch.empty(shape, device="meta") for shape in ((2, 6, 2), (2, 6), ())]
    with Operations() as seen:
        gradients = every_step(kind, *tensors, tol=0, check="ignore", unbalanced=unbalanced)
    assert "aten::log_" in seen.names
    assert seen.largest <= 1  # of what is not on meta: Python numbers
    assert all(t.is_meta for t in gradients)


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.slow_for(kind="streamed")
def test_running_the_whole_budget_stays_converged(kind):
    tensors = torch.rand(2, 6, 2), simplex(2, 6, zeros=0.3), torch.tensor(0.05)
    whole = every_step(kind, *tensors, tol=0, check="ignore", n_iter=150)
    assert max(map(relative_error, whole, every_step(kind, *tensors, n_iter=1000))) < 1e-6


@pytest.mark.parametrize("n_iter", [60, 100, 120])
def test_a_fixed_budget_is_not_spent_on_restarting_for_an_avoidable_mask(fast_engine, n_iter):
    cost = torch.rand(48, 20, 20, dtype=torch.float32)
    mask = (torch.rand(48, 20, 20, dtype=torch.float32) < 0.85) & ~torch.eye(20, dtype=torch.bool)
    options = {"reg": 0.05, "tol": 0, "n_iter": n_iter, "engine": fast_engine}
    masked, forbidden = (
        solve(cost.masked_fill(mask, k), **options).linear for k in (1e9, math.inf)
    )
    close(masked, forbidden, 0, 1e-2)


@pytest.mark.parametrize("n_iter", [20, 25, 30, 100])
def test_a_fixed_budget_keeps_a_fair_warm_start(fast_engine, n_iter):
    x, y = torch.rand(2, 32, 40, 2, dtype=torch.float32)
    moved, init = PointCloud(x + 0.03 * torch.randn_like(x), y), solve(PointCloud(x, y), reg=0.01)
    warm = solve(moved, reg=0.01, tol=0, n_iter=n_iter, init=init, engine=fast_engine)
    close(warm.linear, solve(moved, reg=0.01).linear, 0, 5e-3)
