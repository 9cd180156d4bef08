"""The GPU kernels against the reference engine. Without a GPU, Triton's interpreter runs them."""

import functools
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import otbatch
from otbatch import Grid, PointCloud, Status
from otbatch.algorithm import looseness, torch_engine, unrolled
from otbatch.routing import engines

from ..helpers import (
    Operations,
    close,
    read,
    rerouted,
    simplex,
    small_working_set,
    spy,
    with_gradients,
)

triton = pytest.importorskip("triton", minversion="3.6")
tl = pytest.importorskip("triton.language")
jit = pytest.importorskip("otbatch.kernels.triton.jit")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on masked-out lanes


@pytest.fixture
def launches():
    """The names of the kernels that have been launched."""
    names, launch = [], jit.launch

    def record(kernel, *arguments, **options):
        names.append(kernel.__name__)
        launch(kernel, *arguments, **options)

    with mock.patch.object(jit, "launch", record):
        yield names


@pytest.fixture
def unchecked():
    """No sample is checked for looseness, so the kernel's gradients in the weights are kept."""
    with mock.patch.object(looseness, "promises_accuracy", return_value=False):
        yield


def compare(function, *tensors, atol=5e-4):
    """``function(engine, *tensors)`` and its gradients, in float32, against float64."""
    single = [t.float() for t in tensors]
    with spy(torch_engine, "solve") as fallback:
        actual = with_gradients(lambda *t: function("triton", *t), *single)
    expected = with_gradients(lambda *t: function("reference", *t), *(t.double() for t in single))
    torch.testing.assert_close(
        actual, expected, atol=atol, rtol=0, check_dtype=False, equal_nan=True
    )
    return fallback


def loss(output, **options):
    return lambda engine, *tensors: read(
        otbatch.solve(*tensors, **{"reg": 0.1, "check": "ignore", **options}, engine=engine), output
    )


@pytest.mark.parametrize("output", ["linear", "regularized"])
@pytest.mark.parametrize(
    ("n", "m", "shared"),
    [
        (1, 1, False),
        (7, 19, False),
        (33, 5, True),
        (128, 128, False),
        (130, 129, False),
        (9, 1024, False),
    ],
)
@pytest.mark.slow_for(output="regularized")
@pytest.mark.slow_for(n=[128, 130])
def test_a_batch_is_one_launch_each_way(launches, unchecked, output, n, m, shared):
    tensors = torch.rand(1 if shared else 2, n, m), 2 * simplex(2, n), 2 * simplex(2, m)
    assert not compare(loss(output), *tensors).called
    assert launches == ["solve_samples", "pull_back_samples"]


@pytest.mark.parametrize(
    ("make_cost", "options"),
    [
        pytest.param(lambda: torch.rand(3, 1025).float(), {}, id="too wide"),
        pytest.param(lambda: torch.rand(2049, 1024).float(), {}, id="too many pairs"),
        pytest.param(lambda: torch.rand(3, 3), {}, id="float64"),
        pytest.param(lambda: torch.rand(3, 3).float(), {"unbalanced": 1.0}, id="unbalanced"),
        pytest.param(lambda: torch.rand(3, 3).float(), {"unroll": True, "n_iter": 2}, id="unroll"),
        pytest.param(lambda: PointCloud(*torch.rand(2, 3, 2).float()), {}, id="cloud"),
        pytest.param(lambda: Grid(3), {"a": torch.ones(3).float() / 3}, id="grid"),
    ],
)
def test_anything_else_falls_to_torch(launches, make_cost, options):
    cost, function = make_cost(), loss("regularized", **options)
    close(function("triton", cost), function("torch", cost), 0.0)
    assert not launches


def test_the_solver_is_left_to_torch_where_nothing_may_be_read(launches):
    cost, function = torch.rand(2, 4, 5).float(), loss("linear", tol=0, n_iter=10)
    with rerouted("core.problem.Settings.may_hand_on", lambda *_: False):
        close(function("triton", cost), function("torch", cost), 0.0)
    assert not launches


@pytest.mark.parametrize("kernel", ["solve_samples", "normalize_tiles"])
def test_a_batch_in_parts_with_partly_shared_inputs(launches, kernel):
    def run(engine, cost, a):
        if kernel == "solve_samples":
            return loss("linear", reg=0.5)(engine, cost, a)
        return otbatch.normalize(cost, a.detach(), n_iter=2, engine=engine)

    with small_working_set(30):
        fallback = compare(run, torch.rand(2, 1, 5, 6), simplex(2, 2, 5))
    assert not fallback.called
    assert launches.count(kernel) > 1
    assert len(launches) - launches.count(kernel) > 1


@pytest.mark.parametrize("output", ["linear", "regularized", "plan"])
@pytest.mark.slow_for(output=["regularized", "plan"])
def test_empty_bins_infinite_costs_and_failed_samples(output):
    cost, a, b = torch.rand(6, 6, 7), simplex(6, 6), simplex(6, 7)
    a[0, 2] = b[0, 3] = b[4] = 0
    cost[0, 2] = math.nan
    cost[1, 0, :3] = math.inf
    cost[2, 1, 1] = math.nan
    cost[3, :, 0] = math.inf
    a[5, 0] = -1
    assert not compare(lambda engine, c: loss(output)(engine, c, a.to(c), b.to(c)), cost).called
    compare(loss(output), cost, a, b, atol=2e-3)
    status = loss("status")("triton", cost.float(), a.float(), b.float())
    assert status.tolist() == [
        Status.MASS_MISMATCH,
        0,
        Status.INVALID,
        Status.INFEASIBLE,
        Status.EMPTY,
        Status.INVALID,
    ]


@pytest.mark.parametrize("output", ["linear", "regularized"])
@pytest.mark.slow
def test_small_reg(output):
    axis = torch.linspace(0, 1, 9)
    tensors = (axis[:, None] - axis) ** 2, simplex(2, 9), simplex(2, 9)
    assert not compare(loss(output, reg=1e-3, n_iter=20_000), *tensors, atol=2e-3).called


def test_exponents_beyond_float32_are_handed_to_torch():
    cost = torch.randint(8, (2, 4, 5)) / 8 + torch.tensor([1e4, 1e6])[:, None, None]
    fallback = compare(loss("plan"), cost)
    assert [len(call.args[0]) for call in fallback.call_args_list] == [1]


def test_a_sample_that_must_pay_a_far_cost_is_handed_to_torch():
    """Both samples are masked, and only in the second must mass cross the mask."""
    cost, a = torch.rand(4, 4), torch.tensor([[1, 1, 1, 1], [1.5, 1.5, 0.5, 0.5]]) / 4
    cost[:2, 2:] = cost[2:, :2] = 1e6

    def run(engine, cost):
        name = "torch" if engine == "reference" else engine  # which cannot cross the mask in time
        return loss("linear", n_iter=200)(name, cost, a.to(cost)) / torch.tensor([1, 1e6])

    fallback = compare(run, cost)
    assert [len(call.args[0]) for call in fallback.call_args_list] == [1]


@pytest.mark.slow
def test_budget_tol_masks_and_warm_starts():
    cost = torch.rand(2, 9, 8, dtype=torch.float32)
    mask = torch.arange(9) < torch.tensor([[9], [5]])

    def run(**options):
        return otbatch.solve(cost, mask, reg=0.01, engine="triton", check="ignore", **options)

    for n_iter in (1, 4):
        short = run(n_iter=n_iter, tol=0)
        assert short.n_iter.tolist() == [n_iter] * 2
        assert short.status.tolist() == [Status.NOT_CONVERGED] * 2
        close(short.error, (short.plan.sum(1) - 1 / 8).abs().sum(-1), 1e-5)
        close(short.linear, (short.plan * cost).sum((1, 2)), 1e-5)
    loose, tight = run(tol=1e-2), run()
    assert (loose.n_iter < tight.n_iter).all()
    assert loose.error.max() <= 1e-2
    assert tight.error.max() <= 1e-4
    assert run(init=tight).n_iter.tolist() == [2, 2]


@pytest.mark.slow
def test_divergence():
    axis = torch.linspace(0, 1, 11)
    tensors = (axis[:, None] - axis) ** 2, simplex(2, 11), simplex(2, 11)
    assert not compare(
        lambda engine, *t: otbatch.divergence(*t, reg=0.03, engine=engine), *tensors
    ).called


@pytest.mark.parametrize(
    ("shape", "programs"), [((70, 4, 4), 3), ((3, 1, 1), 1), ((2, 128, 128), 2), ((1, 3, 4096), 1)]
)
def test_normalize_is_one_launch_each_way_with_many_tiny_samples_to_a_program(shape, programs):
    def run(engine, scores, temperature):
        return otbatch.normalize(scores, temperature=temperature, n_iter=3, engine=engine)

    with spy(jit, "launch") as launch, spy(unrolled.scores, "Normalization") as on_torch:
        compare(run, 3 * torch.randn(shape), torch.rand(shape[0]) + 1, atol=5e-4)
    assert [call.args[1] for call in launch.call_args_list] == [(programs,)] * 2
    assert not on_torch.called


def test_normalize_leaves_a_large_matrix_to_torch(launches):
    scores = torch.rand(129, 128, dtype=torch.float32)
    results = (
        with_gradients(functools.partial(otbatch.normalize, n_iter=2, engine=engine), scores)
        for engine in ("triton", "torch")
    )
    close(*results, 0.0)
    assert not launches


def test_normalize_leaves_gradients_in_the_sums_to_torch(launches):
    def run(engine, scores, a, b):
        return otbatch.normalize(scores, a, b, n_iter=3, engine=engine)

    compare(run, torch.randn(2, 4, 5), simplex(2, 4), simplex(2, 5))
    assert launches == ["normalize_tiles"]


def test_normalize_reads_nothing_where_it_may_not():
    """As on a GPU. The values are checked on the CPU, and meta tensors refuse any read."""

    def run(engine, scores):
        mask = torch.arange(4, device=scores.device) != 2
        return otbatch.normalize(scores, mask, n_iter=3, engine=engine)

    with rerouted("core.problem.Settings.may_hand_on", lambda *_: False):
        compare(run, torch.rand(2, 4, 5))
    scores = torch.empty(2, 4, 5, dtype=torch.float32, device="meta", requires_grad=True)
    with mock.patch.object(jit, "launch") as launch, Operations():
        run("triton", scores).sum().backward()
    assert launch.call_count == 2


@triton.jit
def extremes(values, results):
    x = tl.load(values + tl.arange(0, 2))
    tl.store(results + tl.arange(0, 2), tl.maximum(x, 1.0))
    tl.store(results + 2 + tl.arange(0, 2), tl.minimum(x, 1.0))
    tl.store(results + 4, tl.max(x))
    tl.store(results + 5, tl.min(x))


def test_a_maximum_and_a_minimum_ignore_nan_as_on_a_gpu():
    results = torch.zeros(6).float()
    extremes[(1,)](torch.tensor([math.nan, 2.0]).float(), results)
    assert results.tolist() == [1, 2, 1, 1, 2, 2]


def test_too_old_a_triton_is_refused_by_name():
    engines.load.cache_clear()
    with mock.patch("triton.__version__", "3.5.1"), pytest.raises(ImportError, match=r"3\.5\.1"):
        otbatch.solve(torch.rand(2, 2), reg=1.0, engine="triton")


@pytest.mark.cpu
@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90_and_the_small_ones_spill_nothing():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.triton_resources"]
    done = subprocess.run(
        command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" / ") == 2 + 16 * 2 * 2  # the title, then 16 kernels on each
    small = [line for line in done.stdout.splitlines() if re.search(" (4|32|64) x ", line)]
    assert len(small) == 10
    assert all(re.findall(r"/ (\d+) /", line) == ["0", "0"] for line in small)
