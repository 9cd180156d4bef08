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
from otbatch.core.problem import Settings
from otbatch.routing import backward, engines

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

pytest.importorskip("triton", minversion="3.6")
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


def loss(field, **options):
    return lambda engine, *tensors: read(
        otbatch.solve(*tensors, **{"reg": 0.1, "check": "ignore", **options}, engine=engine), field
    )


@pytest.mark.parametrize("field", ["linear", "regularized"])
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
@pytest.mark.slow_for(field="regularized")
@pytest.mark.slow_for(n=[128, 130])
def test_a_batch_is_one_launch_each_way(launches, unchecked, field, n, m, shared):
    tensors = torch.rand(1 if shared else 2, n, m), 2 * simplex(2, n), 2 * simplex(2, m)
    assert not compare(loss(field), *tensors).called
    assert launches == ["solve_samples", "pull_back_samples"]


@pytest.mark.parametrize("case", ["too wide", "too many pairs", "float64", "huge rho"])
def test_anything_else_falls_to_torch(launches, case):
    shape = {"too wide": (3, 1025), "too many pairs": (2049, 1024)}.get(case, (3, 3))
    cost = torch.rand(shape, dtype=None if case == "float64" else torch.float32)
    function = loss("regularized", unbalanced=1e31 if case == "huge rho" else None)
    close(function("triton", cost), function("torch", cost), 0.0)
    assert not launches


@pytest.mark.parametrize(
    ("metric", "field", "d"),
    [
        ("sqeuclidean", "linear", 3),
        ("euclidean", "regularized", 2),
        ("cityblock", "linear", 1),
        ("cosine", "regularized", 4),
    ],
)
@pytest.mark.slow_for(field="regularized")
def test_small_clouds_with_padding_and_a_shared_side(launches, metric, field, d):
    x, y, a = torch.rand(2, 35, d), torch.rand(67, d), simplex(2, 35, zeros=0.2)
    x[a == 0] = math.nan

    def run(engine, x, y):
        return loss(field, reg=0.3)(engine, PointCloud(x, y, metric), a.to(x))

    assert not compare(run, x, y, atol=5e-5).called
    assert launches.count("pull_points") == 2


def test_an_undefined_point_is_invalid_even_if_the_other_side_is_empty():
    x, y = torch.rand(2, 3, 3, 2, dtype=torch.float32)
    x[0, 0, 0] = x[1, 0, 1] = y[2, 1, 0] = math.inf
    a = torch.tensor([[1, 1, 1], [0, 1, 1], [0, 0, 0]]).bool()
    b = torch.tensor([[0, 0, 0], [0, 0, 0], [1, 1, 1]]).bool()
    for name in ("triton", "reference"):
        status = loss("status")(name, PointCloud(x, y), a, b)
        assert status.tolist() == [Status.INVALID, Status.EMPTY, Status.INVALID]


@pytest.mark.parametrize(("apart", "declined"), [(3.0, False), (200.0, True), (1e25, True)])
def test_distances_that_float32_rounds_too_coarsely_are_handed_to_torch(apart, declined):
    x, y = torch.rand(2, 4, 1, dtype=torch.float32)
    cloud = PointCloud(x, y + apart)
    with spy(torch_engine, "solve") as fallback:
        actual = loss("linear")("triton", cloud)
    assert fallback.called == declined
    close(actual, loss("linear")("torch", cloud), 0, 1e-4)


def test_a_small_grid(launches, unchecked):
    def run(engine, a, b):
        return loss("linear", reg=0.05)(engine, Grid((3, 5), (0.2, 0.1)), a, b)

    assert not compare(run, *simplex(2, 2, 15).unflatten(-1, (3, 5))).called
    assert launches == ["solve_samples", "pull_back_samples"]


@pytest.mark.parametrize("kind", ["dense", "cloud"])
def test_a_batch_in_parts_with_partly_shared_inputs(launches, kind):
    def run(engine, x, y, a):
        cost = PointCloud(x, y) if kind == "cloud" else x @ y.mT
        return loss("linear", reg=0.5)(engine, cost, a)

    with small_working_set(30):
        fallback = compare(run, torch.rand(2, 1, 5, 1), torch.rand(6, 1), simplex(2, 2, 5))
    assert not fallback.called
    assert min(launches.count("solve_samples"), launches.count("pull_back_samples")) > 1


@pytest.mark.parametrize("field", ["linear", "regularized", "plan"])
@pytest.mark.slow_for(field=["regularized", "plan"])
def test_empty_bins_infinite_costs_and_failed_samples(field):
    cost, a, b = torch.rand(6, 6, 7), simplex(6, 6), simplex(6, 7)
    a[0, 2] = b[0, 3] = b[4] = 0
    cost[0, 2] = math.nan
    cost[1, 0, :3] = math.inf
    cost[2, 1, 1] = math.nan
    cost[3, :, 0] = math.inf
    a[5, 0] = -1
    assert not compare(lambda engine, c: loss(field)(engine, c, a.to(c), b.to(c)), cost).called
    compare(loss(field), cost, a, b, atol=2e-3)
    status = loss("status")("triton", cost.float(), a.float(), b.float())
    assert status.tolist() == [
        Status.MASS_MISMATCH,
        0,
        Status.INVALID,
        Status.INFEASIBLE,
        Status.EMPTY,
        Status.INVALID,
    ]


@pytest.mark.parametrize("field", ["linear", "regularized"])
@pytest.mark.slow
def test_small_reg(field):
    axis = torch.linspace(0, 1, 9)
    tensors = (axis[:, None] - axis) ** 2, simplex(2, 9), simplex(2, 9)
    assert not compare(loss(field, reg=1e-3, n_iter=20_000), *tensors, atol=2e-3).called


def test_exponents_beyond_float32_are_handed_to_torch():
    cost = torch.randint(8, (2, 4, 5)) / 8 + torch.tensor([1e4, 1e6])[:, None, None]
    fallback = compare(loss("plan"), cost)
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
    ("field", "rho", "n", "m"),
    [
        ("linear", 1.0, 7, 19),
        ("regularized", (0.5, math.inf), 7, 19),
        *(
            pytest.param(field, rho, 70, 5, marks=pytest.mark.slow)
            for field in ("linear", "regularized")
            for rho in (0.02, 1.0, 300.0, (0.5, math.inf), (math.inf, 0.5))
        ),
    ],
    ids=str,
)
def test_an_unbalanced_batch_is_one_launch_each_way(launches, field, rho, n, m):
    a, b = 2 * simplex(2, n, zeros=0.2), 3 * simplex(2, m, zeros=0.2)

    def run(engine, cost):
        name = "torch" if engine == "reference" else engine  # which is slow at a large rho
        return loss(field, unbalanced=rho)(name, cost, a.to(cost), b.to(cost))

    with spy(backward, "_hand_on") as handed:
        fallback = compare(run, torch.rand(2, n, m), atol=1e-2 if rho == 300 else 5e-4)
    assert torch.float32 not in [call.args[0].settings.dtype for call in fallback.call_args_list]
    assert not handed.called
    assert launches == ["solve_samples", "pull_back_samples"]


def test_an_unbalanced_divergence_between_clouds_with_outliers(launches):
    def run(engine, x, y, a):
        return otbatch.divergence(PointCloud(x, y), a, reg=0.05, unbalanced=0.3, engine=engine)

    x, y = torch.rand(2, 12, 2)
    x[0], y[3] = 6.0, -5.0
    assert not compare(run, x, y, 2 * simplex(12)).called
    assert launches.count("pull_back_samples") == 3


def test_unbalanced_samples_beyond_the_kernel_are_handed_to_torch():
    cost, a, b = torch.rand(6, 4, 5), simplex(6, 4), simplex(6, 5)
    cost[1, 0] = math.inf
    a[2, 1], b[3], cost[4, 0, 0] = 1e-25, 0, math.nan
    cost[5] -= 200

    def run(engine, cost):
        value = loss("linear", unbalanced=1.0)(engine, cost, a.to(cost), b.to(cost))
        return value[:5]

    fallback = compare(run, cost)
    assert [len(call.args[0]) for call in fallback.call_args_list] == [4]


@pytest.mark.parametrize(
    ("shape", "programs"), [((70, 4, 4), 3), ((3, 1, 1), 1), ((2, 128, 128), 2), ((1, 3, 4096), 1)]
)
def test_normalize_is_one_launch_each_way_with_many_tiny_samples_to_a_program(shape, programs):
    def run(engine, scores, temperature):
        return otbatch.normalize(scores, temperature=temperature, n_iter=3, engine=engine)

    with spy(jit, "launch") as launch, spy(unrolled, "Iterations") as on_torch:
        compare(run, 3 * torch.randn(shape), torch.rand(shape[0]) + 1, atol=5e-4)
    assert [call.args[1] for call in launch.call_args_list] == [(programs,)] * 2
    assert not on_torch.called


@pytest.mark.parametrize("case", ["too large", "unbalanced", "warm start"])
def test_other_unrolled_problems_fall_to_torch(launches, case):
    cost = torch.rand((129, 128) if case == "too large" else (3, 3), dtype=torch.float32)
    options = {"unbalanced": {"unbalanced": 1.0}, "warm start": {"init": (cost[0], cost[1])}}
    function = loss("linear", unroll=True, n_iter=2, **options.get(case, {}))
    results = (
        with_gradients(functools.partial(function, own), cost) for own in ("triton", "torch")
    )
    close(*results, 0.0)
    assert not launches


@pytest.mark.parametrize(("offset", "declined"), [(90.0, False), (1e5, True)])
def test_an_unrolled_loss_with_a_dear_column_has_its_gradient_from_torch(offset, declined):
    cost = torch.randint(8, (2, 4, 5)) / 8
    cost[1, :, 0] += offset

    def run(engine, cost):
        return loss("linear", unroll=True, n_iter=30)(engine, cost) / torch.tensor([1, offset])

    with spy(unrolled, "Reversal") as on_torch:
        compare(run, cost, atol=1e-5)
    assert [len(call.args[0].a) for call in on_torch.call_args_list] == [1] * declined


@pytest.mark.parametrize("field", ["linear", "plan", "f"])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.slow_for(warm=True)
def test_unrolled_iterations_read_nothing_where_they_may_not(field, warm):
    """As on a GPU. The values are checked on the CPU, and meta tensors refuse any read."""

    def run(engine, cost):
        mask = torch.arange(4, device=cost.device) != 2
        init = (cost[0, :, 0].detach(), cost[0, 0].detach()) if warm else None
        value = loss(field, unroll=True, n_iter=3, init=init)(engine, cost, mask)
        return value + otbatch.normalize(cost, engine=engine)[0, 0, 0]

    with mock.patch.object(Settings, "may_route", return_value=False):
        compare(run, torch.rand(2, 4, 5))
    cost = torch.empty(2, 4, 5, dtype=torch.float32, device="meta", requires_grad=True)
    with mock.patch.object(jit, "launch") as launch, Operations():
        run("triton", cost).sum().backward()
    assert launch.call_count >= 2


@pytest.mark.parametrize(
    ("field", "reg", "unbalanced"),
    [("linear", 0.1, None), ("regularized", 0.005, None), ("apply", 0.3, 1.0)],
)
@pytest.mark.slow
def test_large_clouds(launches, field, reg, unbalanced):
    x = 100 + torch.rand(3, 70, 2)
    y = 100 + torch.rand(67, 2)
    a = simplex(3, 70, zeros=0.2)
    b = simplex(67)
    x[1, 0], a[1, 0], x[2, 1], a[2, 1] = 1e30, 0, math.nan, 0.1

    def run(engine, x, y, reg):
        return loss(field, reg=reg, unbalanced=unbalanced, n_iter=5000)(
            engine, PointCloud(x, y), a.to(x), b.to(x)
        )

    single = [t.float() for t in (x, y, torch.tensor(reg))]
    with small_working_set(70 * 67 - 1):
        value, *gradients = with_gradients(lambda *t: run("triton", *t), *single)
    expected, *expected_gradients = with_gradients(
        lambda *t: run("reference", *t), *(t.double() for t in single)
    )
    assert set(launches) == {"reduce_pairs"}
    assert value[2].isnan().all()
    assert relative_error(value[:2], expected[:2]) < 1e-3
    assert max(map(relative_error, gradients, expected_gradients)) < 1e-2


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
    assert done.stdout.count(" / ") == 2 + 32 * 2 * 2  # the title, then 32 kernels on each
    small = [line for line in done.stdout.splitlines() if re.search(" (4|32|64) x ", line)]
    spilling = [line for line in small if re.findall(r"/ (\d+) /", line) != ["0", "0"]]
    assert len(small) == 16
    assert all("unrolled regularized" in line for line in spilling)  # as docs/gpu.md shows
