"""Agreement with POT, and the accuracy of the defaults on real data."""

import functools

import pytest
import torch

import otbatch
from benchmarks import workloads

from ..helpers import close, simplex, with_gradients

ot = pytest.importorskip("ot")


def converged_pot(a, b, cost, reg):
    return ot.sinkhorn2(a, b, cost, reg, numItermax=20_000, stopThr=1e-13, warn=True)


@pytest.mark.parametrize("reg", [1.0, 0.05])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 6), (7, 1), (5, 9), (16, 8), (33, 17)])
@pytest.mark.parametrize(("batch", "cost_batch"), [((), ()), ((2, 2), (2, 1))])
@pytest.mark.slow_for(engine="reference", reg=0.05)
def test_values_and_gradients_match_converged_pot(engine, batch, cost_batch, n, m, reg):
    inputs = simplex(*batch, n), simplex(*batch, m), torch.rand(*cost_batch, n, m)

    def loop(a, b, cost):
        samples = a.view(-1, n), b.view(-1, m), cost.expand(*batch, n, m).reshape(-1, n, m)
        losses = [converged_pot(*sample, reg) for sample in zip(*samples, strict=True)]
        return torch.stack(losses).view(batch)

    value, *gradients = with_gradients(
        lambda *t: otbatch.sinkhorn2(*t, reg, engine=engine), *inputs
    )
    expected, *expected_gradients = with_gradients(loop, *inputs)
    close(value, expected, 1e-7)
    close(gradients, expected_gradients, 1e-5)


@pytest.mark.parametrize("n_iter", [1, 3, 50])
def test_reference_follows_pot_iterate_for_iterate(n_iter):
    inputs = simplex(6), simplex(9), torch.rand(6, 9)

    def ours(a, b, cost):
        return otbatch.solve(cost, a, b, reg=0.01, n_iter=n_iter, tol=0, engine="reference").plan

    def theirs(a, b, cost):
        return ot.sinkhorn(a, b, cost, 0.01, "sinkhorn_log", n_iter, stopThr=0, warn=False)

    close(with_gradients(ours, *inputs), with_gradients(theirs, *inputs), 1e-11)


def test_regularized_matches_pot(engine):
    a, b, cost = simplex(5), simplex(7), torch.rand(5, 7)
    expected = ot.solve(cost, a, b, reg=0.1, tol=1e-13).value
    close(otbatch.solve(cost, a, b, reg=0.1, engine=engine).regularized, expected, 1e-10)


@functools.cache
def truth(name, objective, device):
    return workloads.WORKLOADS[name]().to(device).truth(objective)


@pytest.mark.parametrize("objective", ["linear", "regularized"])
@pytest.mark.parametrize("name", list(workloads.WORKLOADS))
@pytest.mark.slow_for(fast_engine="torch", name=["images", "grid"])
def test_float32_defaults_are_accurate_on_the_workloads(fast_engine, device, name, objective):
    if name in ("images", "grid"):
        pytest.importorskip("mlxtend")
    work = workloads.WORKLOADS[name]().to(device)
    result = work.solve(objective, engine=fast_engine)
    loss_error, gradient_error = workloads.errors(result, truth(name, objective, device))
    assert result[0].dtype == torch.float32
    assert loss_error <= 1e-3
    assert gradient_error <= 1e-2


@pytest.mark.parametrize("name", ["digits", "sets", "colours", "images"])
def test_the_workloads_truth_is_pots(device, name):
    if name == "images":
        pytest.importorskip("mlxtend")
    work = workloads.WORKLOADS[name]().to(device).head(1)
    exact = work.to(torch.float64)

    def loss(leaf):
        cost, a, b = (t[0] for t in exact.dense_inputs(leaf))
        return converged_pot(a, b / b.sum(), cost, work.reg)[None]

    assert max(workloads.errors(exact.step(loss), work.truth("linear"))) < 1e-6
