"""The lean route: bursts of Newton steps and a factorised adjoint, in few launches."""

import functools
import math

import pytest
import torch

from benchmarks import workloads
from benchmarks.contenders import WITHOUT_NUMBA, as_engine
from benchmarks.launches import count
from otbatch import Grid, PointCloud, divergence, solve
from otbatch.algorithm import adjoint, torch_engine
from otbatch.algorithm.bursts import Bursts

from ..helpers import (
    Operations,
    as_on_apple,
    close,
    relative_error,
    rerouted,
    simplex,
    spy,
    with_gradients,
)

CAPTURED = {"tol": 0, "check": "ignore"}


def takes_bursts(cost, **options):
    with spy(Bursts, "step") as step:
        solve(cost, reg=0.5, **{"engine": "torch", **options})
    return step.called


def test_the_counter_sees_calls_and_every_kind_of_read():
    ones = torch.ones(3)

    def step():
        doubled = (2 * ones).view(1, 3).to(ones.dtype).float()
        return doubled.tolist(), bool(doubled.any()), doubled[doubled > 0]

    assert count(step) == (6, 3)


@pytest.mark.parametrize(
    ("name", "most_calls"), [("digits", 500), ("sets", 500), ("colours", 800), ("64d", 800)]
)
def test_the_launches_of_a_step_and_of_a_captured_one(device, name, most_calls):
    work = workloads.WORKLOADS[name]().head(4).to(device)
    n_iter = int(solve(*work.inputs(work.leaf), reg=work.reg, engine="torch").n_iter.max())
    step = functools.partial(work.solve, "linear", engine="torch")
    ordinary, captured = count(step), count(functools.partial(step, n_iter=n_iter, **CAPTURED))
    assert ordinary.calls <= most_calls
    assert ordinary.reads <= 25
    assert captured.calls <= 1.5 * most_calls
    assert captured.reads == 0
    close(step(n_iter=n_iter, **CAPTURED), step(), 1e-6, 1e-4)


@pytest.mark.parametrize(("unbalanced", "most_calls"), [(None, 800), (30.0, 1200)])
@pytest.mark.parametrize("kind", ["dense", "cloud"])
def test_the_launches_near_a_permutation_at_a_ratio_of_200(kind, unbalanced, most_calls):
    x, y = torch.rand(2, 32, 24, 2).float()
    cost = torch.cdist(x, y).square()
    leaf = (cost if kind == "dense" else x).requires_grad_()
    options = {"reg": cost.max().item() / 200, "unbalanced": unbalanced, "engine": "torch"}

    def step():
        solution = solve(leaf if kind == "dense" else PointCloud(leaf, y), **options)
        (solution.regularized if unbalanced else solution.linear).sum().backward()

    with spy(Bursts, "step") as bursts:
        calls, reads = count(step)
    assert bursts.call_count == 2
    assert calls <= most_calls
    assert reads <= 25


def test_the_launches_of_a_divergence():
    x, y = torch.rand(2, 4, 100, 3).float()
    cloud = PointCloud(x.requires_grad_(), y + 0.5)
    calls, reads = count(lambda: divergence(cloud, reg=0.05, engine="torch").sum().backward())
    assert calls <= 1200
    assert reads <= 37


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["dense", "cloud"])
def test_a_batch_beyond_the_cpus_working_set_has_the_operations_of_another_device(kind):
    def names(device):
        x = torch.rand(600, 64, 64 if kind == "dense" else 3, device=device, requires_grad=True)
        cost = x if kind == "dense" else PointCloud(x, x)
        with Operations() as seen:
            solve(cost, reg=0.1, n_iter=2, engine="torch", **CAPTURED).linear.sum().backward()
        return [name for name in seen.names if name not in ("aten::detach", "aten::alias")]

    assert names("cpu") == names("meta")


@pytest.mark.parametrize(("columns", "is_lean"), [(256, True), (257, False)])
@pytest.mark.parametrize("field", ["linear", "plan"])
def test_both_sides_of_the_limit_on_the_columns(columns, is_lean, field):
    def run(engine):
        return lambda cost, b: getattr(solve(cost, None, b, reg=0.1, engine=engine), field)

    tensors = torch.rand(2, 9, columns), simplex(2, columns)
    with spy(Bursts, "step") as step, spy(adjoint.System, "solve_by_factorising") as factorised:
        actual = with_gradients(run("torch"), *tensors)
    assert step.called == factorised.called == is_lean
    assert max(map(relative_error, actual, with_gradients(run("reference"), *tensors))) < 1e-5


def test_a_batch_that_would_need_many_chunks_is_iterated():
    cost = torch.rand(60, 8, 8)
    with rerouted("core.memory.WORKING_SET", {"cpu": 10_000, "other": 10_000}):
        assert takes_bursts(cost[:40])
        assert not takes_bursts(cost)
        few, many = (solve(own, reg=0.05, engine="torch").linear for own in (cost[:40], cost))
    close(few, many[:40], 1e-8)
    close(few, solve(cost[:40], reg=0.05, engine="torch").linear, 1e-15)  # in one chunk


@pytest.mark.parametrize("options", [{"partial": 0.5}, {"unroll": True, "n_iter": 20}], ids=str)
def test_the_options_that_take_no_bursts(options):
    assert takes_bursts(torch.rand(3, 3))
    assert not takes_bursts(torch.rand(3, 3), **options)


def test_a_device_without_float64_takes_no_bursts():
    with as_on_apple():
        assert not takes_bursts(torch.rand(3, 3).float())


@pytest.mark.cpu
def test_a_cpu_without_numba_takes_no_bursts():
    with as_engine(WITHOUT_NUMBA) as engine:
        assert not takes_bursts(torch.rand(3, 3), engine=engine)


@pytest.mark.parametrize("unbalanced", [None, 0.5, (math.inf, 0.5)])
def test_a_sample_is_the_same_beside_any_others(unbalanced):
    """The others take more bursts, anneal, are masked, or fail."""
    cost = torch.rand(5, 12, 12)
    cost[1] *= 100
    cost[2, :6, 6:] = 1e9
    cost[3, 0, 0] = math.nan
    options = {"reg": 0.05, "unbalanced": unbalanced, "engine": "torch", "check": "ignore"}
    beside_hard, beside_easy = (solve(cost[own], **options) for own in ([0, 1, 2, 3], [0, 4]))
    assert beside_hard.n_iter[0] == beside_easy.n_iter[0] < beside_hard.n_iter[1]
    close(beside_hard.plan[0], beside_easy.plan[0], 1e-15)


@pytest.mark.parametrize("ratio", [10, 200, 3000, 1e5])
@pytest.mark.parametrize("kind", ["dense", "grid"])
def test_bursts_alone_solve_at_any_ratio(kind, ratio):
    cost = torch.rand(8, 30, 30) if kind == "dense" else Grid(30, 1 / 29)
    with spy(torch_engine, "solve") as phases:
        solution = solve(cost, simplex(8, 30), simplex(8, 30), reg=1 / ratio, engine="torch")
    assert phases.call_count == 1
    assert solution.converged.all()


@pytest.mark.parametrize("n_iter", [1, 2, 5, 11, 12, 13, 20, 21, 47])
@pytest.mark.parametrize("is_warm", [False, True])
def test_every_budget_is_spent_exactly_and_ends_at_reg(n_iter, is_warm):
    cost, options = torch.rand(3, 20, 20), {"reg": 1e-3, "engine": "torch"}
    init = solve(cost + 0.01 * torch.rand(20, 20), **options) if is_warm else None
    solution = solve(cost, n_iter=n_iter, init=init, **options, **CAPTURED)
    assert solution.n_iter.tolist() == [n_iter] * 3
    close((solution.plan.sum(-2) - 1 / 20).abs().sum(-1), solution.error, 1e-9)


def test_the_weights_rounding_does_not_drive_masked_blocks_apart():
    cost = torch.rand(10, 10).float()
    cost[:5, 5:] = cost[5:, :5] = 1e9
    b = torch.full((10,), 0.1).float()
    b[0] += 1e-8
    a = torch.full((10,), 0.1).float().requires_grad_()
    solve(cost, a, b, reg=0.05, engine="torch").regularized.backward()
    assert a.grad.abs().max() < 2


def test_a_burst_whose_scalings_overflow_is_dropped():
    cost = torch.rand(2, 10, 10)
    expected = solve(cost, reg=0.05, engine="torch").linear
    with spy(Bursts, "_row_totals_after_newton") as newton_step:
        newton_step.side_effect = lambda _, plan, scalings: torch.full_like(scalings, math.inf)
        close(solve(cost, reg=0.05, engine="torch").linear, expected, 1e-8)
    assert newton_step.called


def test_the_iterations_of_nearly_equal_sides_suffice_for_a_captured_step():
    cost, a = torch.rand(4, 16, 16).float(), simplex(4, 16).float()
    b = a * (1 + 0.01 * torch.randn_like(a))
    run = functools.partial(solve, cost, a, b / b.sum(-1, keepdim=True), reg=0.05, engine="torch")
    close(run(n_iter=int(run().n_iter.max()), **CAPTURED).linear, run().linear, 1e-6)


@pytest.mark.parametrize(("reg", "n_iter"), [(0.2, 11), (1e-3, 56)])
def test_a_captured_divergence_with_a_kernel_that_is_not_positive_definite(reg, n_iter):
    """Averaging does not solve its self terms. At the small reg, their plans start in pieces."""
    a, b = torch.tensor([0.7, 0.3]), torch.tensor([0.4, 0.6])
    run = functools.partial(divergence, torch.eye(2), a, b, reg=reg, engine="torch")
    close(run(n_iter=n_iter, **CAPTURED), run(), 1e-8)
