"""``exact`` and ``assign`` against POT and SciPy, on 5,000 seeded problems each."""

import warnings

import numpy as np
import ot
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse import bmat, csr_array
from scipy.sparse.csgraph import connected_components

from otbatch import Status, assign, exact

pytest.importorskip("numba")

GROUPS, SAMPLES = 100, 50
LARGE_GROUPS, LARGE_SAMPLES = (
    30,
    6,
)  # beside those: samples that are large enough for pivots or a start


def _points(random, n, m, power=2, decimals=15, dimension=2):
    x, y = random.normal(size=(n, 1, dimension)), random.normal(1, 0.5, (m, dimension))
    return (np.abs(x.round(decimals) - y.round(decimals)) ** power).sum(-1)


def _outliers(random, n, m):
    x, y = (random.normal(size=(k, 2)) * 1e3 ** (random.random((k, 1)) < 0.05) for k in (n, m))
    return np.square(x[:, None] - y).sum(-1)


COSTS = [
    lambda random, n, m: random.random((n, m)),
    lambda random, n, m: random.normal(size=(n, m)) * 10.0 ** random.integers(-20, 20),
    lambda random, n, m: random.integers(random.integers(1, 6), size=(n, m)).astype(float),
    lambda random, n, m: random.integers(3, size=(n, m)) / 10,
    lambda random, n, m: random.random((n, 1)) + random.random(m),  # all plans tie, up to rounding
    lambda random, n, m: np.outer(np.arange(n), np.arange(m)).astype(float),
    lambda random, n, m: np.abs(np.arange(n)[:, None] - np.arange(m)).astype(float),
    lambda random, n, m: 1e4 + random.random((n, m)),
    _points,
    _outliers,
    lambda random, n, m: _points(random, n, m, dimension=1),
    lambda random, n, m: _points(random, n, m, power=1),
    lambda random, n, m: _points(random, n, m, power=1, decimals=0),
    lambda random, n, m: np.sqrt(_points(random, n, m)),
]

WEIGHTS = [
    lambda random, size: np.ones(size),
    lambda random, size: random.random(size),
    lambda random, size: random.integers(4, size=size).astype(float),
    lambda random, size: np.exp(10 * random.normal(size=size)),
    lambda random, size: (random.random(size) < 0.5).astype(float),
]


def _draw(group):
    """Costs of one shape and dtype, a third of them with forbidden pairs."""
    random, is_large = np.random.default_rng(group), group >= GROUPS
    n, m = random.integers(60, 260, 2) if is_large else (40 ** random.random(2)).astype(int)
    m = n if group % 3 == 0 else m
    count = LARGE_SAMPLES if is_large else SAMPLES
    costs = np.stack([random.choice(COSTS)(random, n, m) for _ in range(count)])
    shares = random.random((count, 1, 1)) * (random.random((count, 1, 1)) < 1 / 3)
    costs[random.random(costs.shape) < shares] = np.inf
    return random, costs.astype(np.float32 if group % 2 else np.float64)


def _weights(random, count, size):
    weights = np.stack([random.choice(WEIGHTS)(random, size) for _ in range(count)])
    weights[weights.sum(-1) == 0] = 1
    return weights / weights.sum(-1, keepdims=True)


def _by_pot(cost, a, b):
    """The plan's cost, and the least mass on forbidden pairs. POT needs moderate costs."""
    is_forbidden = np.isinf(cost)
    allowed = np.where(is_forbidden, 0, cost)
    scale = np.abs(allowed).max() or 1.0
    stand_in = np.where(is_forbidden, 4 * sum(cost.shape), allowed / scale + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = ot.emd(a, b, stand_in, numItermax=10**8)
    return (plan * allowed).sum(), plan[is_forbidden].sum(), scale


def _is_forest(plan):
    edges = csr_array(plan > 0)
    trees, _ = connected_components(bmat([[None, edges], [edges.T, None]]))
    return edges.nnz == sum(plan.shape) - trees


@pytest.mark.parametrize("first", range(10))
def test_exact_agrees_with_pot_and_gives_a_vertex_and_optimal_potentials(first):
    for group in range(first, GROUPS + LARGE_GROUPS, 10):
        random, costs = _draw(group)
        weights = [_weights(random, len(costs), size) for size in costs.shape[1:]]
        solution = exact(*map(torch.tensor, (costs, *weights)), check="ignore")
        fields = solution.status, solution.linear, solution.plan, solution.f, solution.g
        samples = zip(
            costs.astype(float), *weights, *(t.cpu().numpy() for t in fields), strict=True
        )
        for cost, a, b, status, linear, plan, f, g in samples:
            expected, forbidden_mass, scale = _by_pot(cost, a, b)
            has_orphan = any(np.isinf(cost[a > 0][:, b > 0]).all(axis).any() for axis in range(2))
            if forbidden_mass > 1e-13 or has_orphan:
                assert status == Status.INFEASIBLE
            if status == Status.INFEASIBLE:
                assert forbidden_mass > 1e-15 or has_orphan
                continue
            assert status == 0
            assert abs(linear - expected) <= 1e-10 * scale
            assert (plan >= 0).all() and _is_forest(plan)
            assert np.abs(plan.sum(1) - a).sum() + np.abs(plan.sum(0) - b).sum() < 1e-13
            assert (f[:, None] + g <= cost + 1e-12 * scale).all()
            terms = a @ np.abs(f) + b @ np.abs(g)  # which outliers with little mass leave small
            assert abs(a @ f + b @ g - linear) <= 1e-11 * terms


@pytest.mark.parametrize("first", range(10))
def test_assign_agrees_with_scipy(first):
    for group in range(first, GROUPS + LARGE_GROUPS, 10):
        random, costs = _draw(group)
        shares = random.choice([1.0, 1.0, 0.9, 0.3], (2, len(costs), 1))
        masks = [
            random.random((len(costs), k)) < s for k, s in zip(costs.shape[1:], shares, strict=True)
        ]
        costs[~(masks[0][:, :, None] & masks[1][:, None])] = np.nan
        partners = assign(*map(torch.tensor, (costs, *masks)), check="ignore").cpu().numpy()
        for cost, a, b, own in zip(costs.astype(float), *masks, partners, strict=True):
            live = cost[a][:, b]
            try:
                expected = live[linear_sum_assignment(live)]
            except ValueError:  # infeasible
                expected = np.zeros(0)
            paid = cost[own >= 0, own[own >= 0]]
            assert len(set(own[own >= 0])) == len(paid) == len(expected)
            assert abs(paid.sum() - expected.sum()) <= 1e-13 * np.abs(expected).sum()
