"""A call that is too large is refused at once, with its size, the limit and the remedy."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

import otbatch
from otbatch import Grid, PointCloud, solve
from otbatch.core import limits
from otbatch.costs.separable import _BlockedAxis

from ..helpers import close, python, simplex, small_working_set, spy

HUGE = {
    "solve(Grid(100_000), reg=1, engine='torch')": ("100,000 cells", "65,536", "Merge"),
    "solve(Grid(100_000), reg=1e9)": ("100,000 cells", "65,536", "Merge"),
    "barycenter(Grid(100_000), rand(2, 100_000), reg=1)": ("100,000 cells", "65,536", "Merge"),
    "solve(Grid((10**5, 10**5)), reg=1)": ("9,537 GiB", "256", "coarser"),
    "solve(Grid((512, 512)), reg=1, engine='reference')": ("8,192 GiB", "256", "'auto'"),
    "solve(leaf(999, 999), reg=1, tol=0, n_iter=10**5, engine='reference')": ("2,975 GiB",),
    "divergence(cloud(10**6), reg=1)": ("1,000,000,000,000 pairs", "274,877,906,944", "fewer"),
    "solve(PointCloud(*two_blobs(12 * 10**5)), reg=1e-4)": ("274,877,906,944", "fewer"),
    "solve(cloud(10**6), reg=1e-6, engine='torch')": ("1,000,000,000,000 pairs", "'auto'"),
    "solve(cloud(10**5, torch.cdist), reg=1)": ("10,000,000,000 entries", "8,589,934,592", "named"),
    "solve(rand(9, 9), rand(10**5, 1, 9), rand(10**5, 9), reg=1)": ("1,342 GiB", "256", "Split"),
    "vmap(lambda a: solve(Grid(9), a, torch.ones(10**5, 9), reg=1).f)(rand(10**5, 9))": (
        "1,342 GiB",
    ),
    "wide_grid(256).plan": ("4,294,967,296 entries", "2,147,483,648", "apply", "topk", "sample"),
    "wide_grid(64, 300).log_plan": ("5,033,164,800 entries", "2,147,483,648", "topk"),
    "solve(rand(4000, 4000), reg=torch.tensor(9.0).expand(5000)).plan": ("299 GiB", "256", "topk"),
    "normalize(rand(4000, 4000), temperature=rand(5000))": ("299 GiB", "256", "Split"),
    "twice(leaf(2, 10**5))": ("1,193 GiB", "256", "first derivatives"),
    "gromov(*rand(1).expand(2, 20_000, 20_000), reg=1)": ("16,000,000,000,000 pairs", "init="),
    "gromov(rand(60, 1, 9, 9), rand(60, 1, 1, 9, 9), rand(10**4, 9), reg=1)": ("348 GiB", "Split"),
}


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory")
def test_huge_calls_are_refused_within_a_cap_on_memory():
    code = f"""
import resource, signal, torch
from torch import rand, vmap
from otbatch import *
def cloud(n, *metric): return PointCloud(rand(n, 2), rand(n, 2), *metric)
def two_blobs(n):
    x = rand(n, 2) / 200 + (rand(n, 1) < 0.5)
    return x, x + 0.5
def leaf(*shape): return rand(shape, requires_grad=True)
def wide_grid(n, *batch):
    return solve(Grid((n, n)), reg=torch.tensor(1e4).expand(batch), engine="torch")
def twice(cost):
    loss = solve(cost, reg=1, engine="torch").linear
    torch.autograd.grad(loss, cost, create_graph=True)[0].sum().backward()
torch.set_num_threads(1)
signal.alarm(100)
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**32, held + 2**32))
for call in {list(HUGE)}:
    try:
        print("not refused", eval(call))
    except ValueError as error:
        print(error)
"""
    messages = python(code).stdout.splitlines()
    for (call, parts), message in zip(HUGE.items(), messages, strict=True):
        assert [part for part in parts if part not in message] == [], (call, message)


def refused_if(is_refused, match):
    return pytest.raises(ValueError, match=match) if is_refused else contextlib.nullcontext()


@pytest.mark.parametrize("limit", [39, 40])
def test_the_limit_on_a_plan_counts_a_mapped_batch_and_spares_a_dense_cost(monkeypatch, limit):
    monkeypatch.setattr(limits, "LARGEST_PLAN", limit)
    xs, y = torch.rand(2, 4, 2), torch.rand(5, 2)
    assert solve(torch.cdist(xs, y), reg=0.5).plan.shape == (2, 4, 5)
    with refused_if(limit < 40, "40 entries"):
        torch.vmap(lambda x: solve(PointCloud(x, y), reg=0.5).plan)(xs)


@pytest.mark.parametrize(("reg", "is_refused"), [(1e-4, False), (1e-3, True), (1.0, True)])
def test_only_the_near_pairs_of_a_fine_cloud_count(numba, monkeypatch, reg, is_refused):
    cloud = PointCloud(*torch.rand(2, 600, 2))
    monkeypatch.setitem(limits.MOST_PAIRS, "cpu", 10**4)
    with small_working_set(10**4), refused_if(is_refused, "pairs, and the limit is 10,000"):
        assert solve(cloud, reg=reg, tol=1e-4).converged


@pytest.mark.parametrize(
    ("size", "name", "is_refused"),
    [(500, "torch", False), (501, "torch", True), (501, "numba", False)],
)
def test_only_sparse_sums_take_a_longer_axis(numba, monkeypatch, size, name, is_refused):
    monkeypatch.setattr(limits, "LONGEST_AXIS", 500)
    with small_working_set(10**5), refused_if(is_refused, "501 cells"):
        assert solve(Grid(size), reg=4.0, tol=1e-4, engine=name).converged


def test_the_derivative_of_too_many_unrolled_iterations(monkeypatch, fast_engine):
    cost = torch.rand(4, 4, requires_grad=True)
    loss = solve(cost, reg=0.5, n_iter=10, unroll=True, engine=fast_engine).regularized
    monkeypatch.setattr(limits, "MOST_GIB", 0)
    with pytest.raises(ValueError, match="10 unrolled iterations would take 1 GiB"):
        loss.backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda: solve(PointCloud(*torch.rand(2, 50_000, 50)), reg=1.0),
        lambda: solve(PointCloud(*torch.rand(2, 10**6, 3)), reg=1e-4),
        lambda: solve(Grid((1024, 1024)), reg=0.01, engine="torch"),
        lambda: otbatch.divergence(Grid((128, 128, 128)), reg=1.0),
        lambda: solve(torch.rand(1).expand(140_000, 140_000), reg=1.0),
    ],
    ids=["cells", "fine clouds", "image", "volume", "dense"],
)
def test_what_users_bring_reaches_the_solver(numba, call):
    solver = mock.patch("otbatch.routing.forward.solve", side_effect=InterruptedError)
    with solver, pytest.raises(InterruptedError):
        call()


def test_a_large_grid_takes_its_lines_a_few_at_a_time():
    a, b = simplex(2, 12 * 14).view(2, 12, 14)
    options = {"reg": 0.05, "n_iter": 5, "tol": 0, "unroll": True}
    expected = solve(Grid((12, 14)), a, b, engine="reference", **options).regularized
    with small_working_set(200), spy(_BlockedAxis, "_tilted") as products:
        close(solve(Grid((12, 14)), a, b, engine="torch", **options).regularized, expected)
    assert max(call.args[1].shape[1] for call in products.call_args_list) < 12
