"""``unroll=True``: the reference engine's iterations, and their derivative."""

import copy
import math

import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import Grid, PointCloud, Status, divergence, solve

from ..helpers import FIELDS, close, read, simplex, small_working_set, with_gradients


def check(function, engine, *tensors):
    """``function(options, *tensors)`` and its gradients equal the reference engine's."""
    actual = with_gradients(lambda *t: function({"engine": engine, "unroll": True}, *t), *tensors)
    expected = with_gradients(lambda *t: function({"engine": "reference", "tol": 0}, *t), *tensors)
    for own, true in zip(actual, expected, strict=True):
        close(own, true, 1e-9 * max(1, float(true.nan_to_num(0, 0, 0).abs().max())))


def inputs(kind, zeros=0.0):
    """Points, weights and ``reg``."""
    n, m = (12, 12) if kind == "grid" else (19, 14)
    a, b = 2 * simplex(2, n, zeros=zeros), 2 * simplex(2, m, zeros=zeros)
    return torch.rand(2, n, 3), torch.rand(2, m, 3), a, b, torch.tensor([0.02, 0.3])


def solved(kind, x, y, a, b, reg, **options):
    if kind == "grid":
        return solve(Grid((3, 4), 0.3), a.view(-1, 3, 4), b.view(-1, 3, 4), reg=reg, **options)
    cost = x @ y.mT if kind == "dense" else PointCloud(x, y, kind)
    return solve(cost, a, b, reg=reg, **options)


@pytest.mark.parametrize("rho", [None, 0.5, (math.inf, 0.3)], ids=str)
@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("kind", ["dense", "sqeuclidean", "grid"])
def test_every_cost_and_field(fast_engine, kind, field, rho):
    def function(options, *tensors):
        return read(solved(kind, *tensors, n_iter=3, unbalanced=rho, **options), field)

    check(function, fast_engine, *inputs(kind))


@pytest.mark.parametrize("n_iter", [1, 2, 50])
@pytest.mark.parametrize("field", ["linear", "regularized", "plan", "g"])
def test_empty_bins(fast_engine, field, n_iter):
    def function(options, *tensors):
        return read(solved("dense", *tensors, n_iter=n_iter, **options), field)

    check(function, fast_engine, *inputs("dense", zeros=0.3))


@pytest.mark.parametrize("field", ["linear", "regularized", "apply"])
def test_a_streamed_cloud(fast_engine, field):
    def function(options, *tensors):
        return read(solved("sqeuclidean", *tensors, n_iter=3, **options), field)

    with small_working_set(100):
        check(function, fast_engine, *inputs("sqeuclidean"))


def test_a_warm_start(fast_engine):
    def function(options, *tensors):
        return solved("dense", *tensors, n_iter=4, init=start, **options).linear

    tensors = inputs("dense")
    start = solved("dense", *tensors, n_iter=2, unroll=True)
    check(function, fast_engine, *tensors)


def test_the_divergence_and_the_modules(fast_engine):
    def function(options, x, y):
        cloud_loss = otbatch.PointCloudLoss(0.1, n_iter=3, **options)
        histogram_loss = otbatch.SinkhornLoss(x[0] @ y[0].T, 0.1, n_iter=3, **options)
        own = divergence(PointCloud(x, y), reg=0.1, n_iter=3, **options)
        return own + cloud_loss(x, y) + histogram_loss(a / 2, b / 2)

    x, y, a, b, _ = inputs("sqeuclidean")
    check(function, fast_engine, x, y)


@pytest.mark.parametrize("n_iter", [1, 3, 50])
@pytest.mark.parametrize("reg", [0.5, 0.002])
@pytest.mark.parametrize("call", ["sinkhorn", "sinkhorn2"])
def test_the_loss_and_its_gradients_are_those_of_pot(engine, call, reg, n_iter):
    def run(library, **options):
        def function(a, b, cost):
            a, b = a.softmax(-1), b.softmax(-1)
            return getattr(library, call)(a, b, cost, reg, numItermax=n_iter, stopThr=0, **options)

        return with_gradients(function, *tensors)

    tensors = torch.randn(9), torch.randn(12), torch.rand(9, 12)
    theirs = run(pytest.importorskip("ot"), method="sinkhorn_log", warn=False)
    close(run(otbatch, unroll=True, engine=engine), theirs, 1e-9)


def test_the_error_says_how_far_it_got_and_nothing_is_reported(engine):
    cost, b = torch.rand(9, 7), simplex(7)
    options = {"reg": 0.1, "unroll": True, "engine": engine, "check": "raise"}
    early, late = (solve(cost, None, b, n_iter=n_iter, **options) for n_iter in (2, 200))
    close(early.error, (early.plan.sum(0) - b).abs().sum())
    assert (early.status, early.n_iter) == (Status.NOT_CONVERGED, 2)
    assert (late.status, late.n_iter) == (0, 200)


def test_a_bad_sample_is_reported_and_harms_no_other(engine):
    def losses(cost):
        return solve(cost, reg=0.1, n_iter=3, unroll=True, engine=engine).linear

    cost = torch.rand(3, 9, 7)
    clean = with_gradients(losses, cost)
    cost[1, 0, 0] = math.nan
    with pytest.warns(otbatch.OTWarning, match="INVALID"):
        value, gradient = with_gradients(losses, cost)
    assert value[1].isnan() and not gradient[1].any()
    close((value[::2], gradient[::2]), (clean[0][::2], clean[1][::2]), 1e-12)


def test_a_warm_solution_can_be_mapped_and_copied(fast_engine):
    def warm(cost, f, g):
        return solve(cost, reg=0.1, n_iter=2, init=(f, g), unroll=True, engine=fast_engine)

    tensors = torch.rand(3, 5, 6), torch.rand(3, 5) / 10, torch.rand(3, 6) / 10
    together = warm(*tensors)
    close(vmap(warm)(*tensors).plan, together.plan)
    close(copy.deepcopy(together).plan, together.plan)


@pytest.mark.parametrize("field", ["linear", "plan"])
@pytest.mark.slow_for(fast_engine="torch")
def test_forward_mode_and_higher_orders(fast_engine, field):
    def function(cost, reg):
        return read(solve(cost, reg=reg, n_iter=2, unroll=True, engine=fast_engine), field)

    tensors = torch.rand(3, 2, requires_grad=True), torch.tensor(0.3, requires_grad=True)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors)
