"""``topk``, ``sample`` and sparse values. The oracle is the plan itself."""

import contextlib
import math

import pytest
import scipy.sparse
import torch
from torch.func import vmap

from otbatch import Grid, PointCloud, solve
from otbatch.costs.sparse import Sparse

from .helpers import Operations, close, simplex, small_working_set, spy, with_gradients

N, M = 21, 30

GRIDS = {
    "grid": Grid((2, 5, 3), (0.5, 0.2, 0.3)),
    "torus": Grid((5, 6), 0.2, metric="cityblock", periodic=(True, False)),
    "line": Grid(M, 0.1),
}
KINDS = ("dense", "shared", "sqeuclidean", "euclidean", "cosine", *GRIDS)
OPTIONS = {
    "balanced": {},
    "unbalanced": {"unbalanced": 0.3},
    "partial": {"partial": 0.6},
    "unrolled": {"unroll": True, "n_iter": 4, "check": "ignore"},
}


def problem(kind):
    """Two samples, with empty bins."""
    if kind in GRIDS:
        a, b = simplex(2, 2, M, zeros=0.2).unflatten(-1, GRIDS[kind].shape)
        return GRIDS[kind], a, b
    weights = simplex(2, N, zeros=0.2), simplex(2, M, zeros=0.2)
    if kind in ("dense", "shared"):
        cost = torch.rand(2, N, M) if kind == "dense" else torch.rand(N, M)
        return cost.masked_fill(torch.rand(N, M) < 0.1, math.inf), *weights
    return PointCloud(torch.rand(2, N, 2), torch.rand(2, M, 2), kind), *weights


def in_size(size):
    return small_working_set(100) if size == "large" else contextlib.nullcontext()


def assert_is_topk(solution, k, rtol=1e-6):
    plan, (values, indices) = solution.plan, solution.topk(k)
    close(values, plan.topk(k).values, 1e-200, rtol)
    close(plan.gather(-1, indices), values, 1e-200, rtol)
    assert (indices.sort(-1).values.diff(dim=-1) > 0).all()


def assert_follows_the_plan(solution, count=20_000):
    """By a chi-squared test over the entries, with the rare ones pooled."""
    plans, pairs = solution.plan, solution.sample(count)
    for plan, rows, columns in zip(plans, *pairs, strict=True):
        assert (plan[rows, columns] > 0).all()
        seen = (rows * plan.shape[1] + columns).bincount(minlength=plan.numel())
        expected = count * plan.flatten() / plan.sum()
        is_common = expected >= 5
        terms = ((seen - expected) ** 2 / expected)[is_common]
        assert terms.sum() < len(terms) + 5 * math.sqrt(2 * len(terms))
        rare = expected[~is_common].sum()
        assert abs(seen[~is_common].sum() - rare) <= 5 * rare.sqrt() + 1


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("kind", KINDS)
def test_topk_is_that_of_the_plan(fast_engine, kind, size):
    solution = solve(*problem(kind), reg=0.05, engine=fast_engine)
    with in_size(size):
        for k in (1, 4, M):
            assert_is_topk(solution, k)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("kind", KINDS)
def test_pairs_are_drawn_from_the_plan(fast_engine, kind, size):
    solution = solve(*problem(kind), reg=0.05, engine=fast_engine)
    count = 2000 if kind in GRIDS and size == "large" else 20_000
    with in_size(size):
        assert_follows_the_plan(solution, count)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("mode", OPTIONS)
def test_every_kind_of_transport(engine, mode, size):
    solution = solve(*problem("sqeuclidean"), reg=0.1, engine=engine, **OPTIONS[mode])
    with in_size(size):
        assert_is_topk(solution, 3)
        assert_follows_the_plan(solution)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-3), (torch.float64, 1e-6)])
def test_the_search_finds_entries_far_below_those_that_count_in_a_sum(numba, dtype, rtol):
    x, y = torch.rand(2, 300, 2, dtype=dtype)
    solution = solve(PointCloud(x, y), reg=1e-3, engine=numba)
    plan = solution.plan
    expected = plan.topk(25).values
    assert (expected[:, -1] / expected[:, 0]).min() < 1e-18
    with small_working_set(1000), spy(Sparse, "best_columns") as searches:
        values, indices = solution.topk(25)
    assert searches.called
    close(plan.gather(-1, indices), expected, 1e-34, rtol)
    close(values, expected, 1e-34, rtol)


@pytest.mark.parametrize("kind", ["sqeuclidean", "grid"])
def test_the_plan_is_not_formed(fast_engine, kind):
    cost = PointCloud(*torch.rand(2, 400, 2)) if kind != "grid" else Grid((20, 20), 0.05)
    solution = solve(cost, reg=0.1, engine=fast_engine)
    with small_working_set(4000), Operations() as seen:
        solution.topk(3), solution.sample(400)
    assert 0 < seen.largest < 400 * 400 / 4


@pytest.mark.parametrize("size", ["small", "large"])
def test_a_failed_or_empty_sample_harms_no_other(fast_engine, size):
    cloud, (a, b) = PointCloud(*torch.rand(2, 4, M, 2)), simplex(2, 4, M)
    a[1, 0], a[2] = math.nan, 0
    reg = torch.tensor([0.1, 0.1, 0.1, 0.0])
    solution = solve(cloud, a, b, reg=reg, engine=fast_engine, check="ignore")
    with in_size(size):
        (values, indices), (rows, columns) = solution.topk(2), solution.sample(5)
    close(values[0], solution.plan[0].topk(2).values)
    assert values[[1, 3]].isnan().all() and (values[2] == 0).all()
    assert ((indices >= 0) & (indices < M)).all()
    for own in (rows, columns):
        assert (own[0] >= 0).all() and (own[1:] == -1).all()


def test_sides_without_points_and_counts_of_zero():
    solution = solve(torch.rand(2, 0, 3), reg=0.1, check="ignore")
    assert solution.topk(2).values.shape == (2, 0, 2)
    assert (solution.sample(4)[0] == -1).all()
    solution = solve(torch.rand(2, 4, 3), reg=0.1)
    assert solution.topk(0).indices.shape == (2, 4, 0)
    assert solution.sample(0)[1].shape == (2, 0)


def test_neither_has_a_gradient():
    moved = torch.tensor(0.5, requires_grad=True)
    solution = solve(torch.rand(4, 3, requires_grad=True), reg=0.1, partial=moved)
    assert not solution.topk(2).values.requires_grad


def test_a_generator_fixes_the_pairs(device):
    solution, state = solve(torch.rand(3, 4, 5), reg=0.1), torch.get_rng_state()
    first, again, other = (
        torch.stack(solution.sample(50, torch.Generator(device).manual_seed(seed)))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def best_and_drawn(cost):
    solution = solve(cost, reg=0.02)
    return *solution.topk(2), *solution.sample(7)


@pytest.mark.parametrize(
    "transform",
    [
        lambda function: vmap(function, randomness="different"),
        lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    ],
    ids=["vmap", "compile"],
)
def test_under_a_transform(transform):
    matches = torch.stack([torch.randperm(6) for _ in range(3)])
    cost = 1 + torch.rand(3, 6, 6) / 10 - torch.eye(6)[matches]
    values, indices, rows, columns = transform(best_and_drawn)(cost)
    close((values, indices), tuple(solve(cost, reg=0.02).plan.topk(2)))
    assert torch.equal(matches.gather(1, rows), columns)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda solution: solution.topk(4), ValueError, "k is 4. Pass an integer from 0 to 3"),
        (lambda solution: solution.topk(1.0), TypeError, "k is a float"),
        (lambda solution: solution.sample(-1), ValueError, "count is -1"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(solve(torch.rand(5, 3), reg=0.1))


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    "make_sparse",
    [
        torch.Tensor.to_sparse_coo,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        pytest.param(lambda t: scipy.sparse.csr_matrix(t.numpy()), marks=pytest.mark.cpu),
    ],
)
def test_sparse_values_give_the_dense_product(engine, make_sparse, transpose):
    values = torch.randn(4 if transpose else 5, 300).relu()

    def product(cost):
        return solve(cost, reg=0.3, engine=engine).apply(make_sparse(values), transpose)

    def expected(cost):
        plan = solve(cost, reg=0.3, engine="reference").plan
        return (plan.mT if transpose else plan) @ values

    cost = torch.rand(2, 4, 5)
    close(with_gradients(product, cost), with_gradients(expected, cost), 1e-6)


@pytest.mark.cpu
def test_sparse_labels_and_vectors_and_their_gradients():
    solution, labels = solve(torch.rand(4, 5), reg=0.3), torch.eye(3).long()[[0, 2, 1, 1, 0]]
    close(solution.apply(labels.to_sparse()), solution.plan @ labels.double())
    close(solution.apply(labels[:, 0].to_sparse()), solution.plan @ labels[:, 0].double())
    vector = scipy.sparse.coo_array(labels[:, 0].numpy())
    close(solution.apply(vector), solution.plan @ labels[:, 0].double())
    values = labels.double().to_sparse().requires_grad_()
    (gradient,) = torch.autograd.grad(solution.apply(values).sum(), values)
    close(gradient.to_dense() * labels, solution.plan.sum(0)[:, None] * labels)
