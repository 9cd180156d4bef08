"""``unroll`` and ``normalize``, against the reference engine in float64."""

import math

import pytest
import torch

from otbatch import PointCloud, Status, normalize, solve

from ..helpers import close, read, simplex, with_gradients
from .conftest import ENGINES, use
from .helpers import beyond_triton, in_float32

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(params=[name for name in ENGINES if name not in ("reference", "torch-apple")])
def engine(request, device):
    yield from use(request, device)


def check(function, engine, *tensors, tolerance=1e-4):
    """Each of the result and its gradients is right to this share of its largest entry, or of 1."""
    actual = with_gradients(lambda *t: function(engine, *t), *tensors)
    expected = with_gradients(lambda *t: function("reference", *t), *(t.double() for t in tensors))
    for own, true in zip(actual, expected, strict=True):
        size = max(1, float(true.nan_to_num(0, 0, 0).abs().max()))
        atol = size * (tolerance if in_float32() else 1e-7)
        torch.testing.assert_close(own.double(), true, atol=atol, rtol=0, equal_nan=True)


@pytest.mark.parametrize("field", ["linear", "regularized", "plan", "log_plan", "g"])
@pytest.mark.parametrize("n_iter", [1, 6])
@pytest.mark.parametrize("kind", ["dense", "cloud"])
@beyond_triton
def test_every_gradient(engine, kind, n_iter, field):
    def function(engine, x, y, a, b, reg):
        cost = x @ y.mT if kind == "dense" else PointCloud(x, y)
        options = {"n_iter": n_iter, "unroll": True, "check": "ignore"}
        return read(solve(cost, a, b, reg=reg, engine=engine, **options), field)

    a, b = 2 * simplex(3, 7), 3 * simplex(5)
    a[0, 1] = 0
    reg = torch.tensor([0.1, 0.3, 0.02])
    check(function, engine, torch.rand(3, 7, 2), torch.rand(5, 2), a, b, reg)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("n_iter", [1, 30])
@pytest.mark.parametrize("spread", [1, 1000])
@pytest.mark.slow_for(engine="triton-float32", log=True)
def test_scores_of_any_spread_with_masks_and_forbidden_pairs(engine, spread, n_iter, log):
    def function(engine, scores):
        return normalize(scores, rows, n_iter=n_iter, log=log, engine=engine)

    scores, rows = spread * torch.randn(9, 5, 6), torch.arange(5) != 2
    scores[:, 2], scores[1, 0, :3], scores[2, 1, 1] = math.nan, -math.inf, LOWEST
    scores[3, 0], scores[4, :, 0] = -1e6, -1e6
    check(function, engine, scores)


def test_bad_samples_are_nan_and_harm_no_other(engine):
    cost, a, b = torch.rand(7, 4, 5), simplex(7, 4), simplex(7, 5)
    cost[1, 0, 0], cost[2, :, 1], a[3, 0], b[4] = math.nan, math.inf, -1, 0
    b[5] *= 2
    reg = torch.tensor([0.5] * 6 + [-1.0])

    def solved(engine, cost, reg):
        options = {"n_iter": 20, "unroll": True, "check": "ignore", "tol": 1e-4}
        return solve(cost, a.to(cost), b.to(cost), reg=reg, engine=engine, **options)

    invalid = Status.INVALID
    expected = [0, invalid, Status.INFEASIBLE, invalid, Status.EMPTY, Status.MASS_MISMATCH, invalid]
    assert solved(engine, cost, reg).status.tolist() == expected
    check(lambda *arguments: solved(*arguments).regularized, engine, cost, reg)
    check(
        lambda engine, cost, reg: normalize(
            -cost, a.to(cost), b.to(cost), temperature=reg, engine=engine
        ),
        engine,
        cost,
        reg,
    )


@beyond_triton
def test_the_error_is_that_of_the_plan(engine):
    b = simplex(3, 5)
    solution = solve(torch.rand(3, 4, 5), b=b, reg=0.05, n_iter=2, unroll=True, engine=engine)
    close(solution.error, (solution.plan.sum(-2) - b).abs().sum(-1), 1e-5)
    assert solution.n_iter.tolist() == [2] * 3
    assert not solution.converged.any()


@beyond_triton
def test_the_slopes_of_weights_that_are_large_counts(engine):
    def function(engine, cost, b):
        options = {"n_iter": 4, "unroll": True, "engine": engine}
        return solve(cost, a.to(cost), b, reg=0.1, **options).regularized

    a = 1e6 * simplex(20)
    check(function, engine, torch.rand(20, 24), 1e6 * simplex(24), tolerance=1e-3)
