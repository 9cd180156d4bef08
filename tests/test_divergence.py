import math

import pytest
import torch

from otbatch import Grid, PointCloud, divergence, solve
from otbatch.routing import forward

from .helpers import close, relative_error, simplex, spy, with_gradients


@pytest.mark.parametrize("unbalanced", [None, 0.7, (math.inf, 2.0)], ids=str)
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
@pytest.mark.slow_for(engine="reference", unbalanced=(math.inf, 2.0))
@pytest.mark.slow_for(metric="euclidean")
def test_divergence_is_its_three_terms(engine, metric, unbalanced):
    inputs = (
        torch.rand(2, 5, 2),
        torch.rand(6, 2),
        2 * simplex(2, 5, zeros=0.3),
        3 * simplex(6),
        torch.tensor(0.3),
    )
    options = {"unbalanced": unbalanced, "check": "ignore"}

    def by_definition(x, y, a, b, reg):
        def term(*sides):
            cost = PointCloud(*sides[::2], metric)
            return solve(cost, *sides[1::2], reg=reg, engine="reference", **options).regularized

        b = b if unbalanced else b * a.sum(-1, keepdim=True) / b.sum()
        return (
            term(x, a, y, b)
            - term(x, a, x, a) / 2
            - term(y, b, y, b) / 2
            + reg / 2 * (a.sum(-1) - b.sum(-1)) ** 2
        )

    def actual(x, y, a, b, reg):
        return divergence(PointCloud(x, y, metric), a, b, reg=reg, engine=engine, **options)

    close(with_gradients(actual, *inputs), with_gradients(by_definition, *inputs))


def test_second_derivatives(fast_engine):
    def loss(x, a):
        return divergence(
            PointCloud(x, x.detach().new_ones(3, 1).cumsum(0) / 3),
            a.softmax(-1),
            reg=0.3,
            tol=1e-13,
            engine=fast_engine,
        )

    assert torch.autograd.gradgradcheck(
        loss, (torch.rand(4, 1).requires_grad_(), torch.rand(4).requires_grad_())
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("unbalanced", [None, 1.0])
@pytest.mark.parametrize("reg", [3.0, 0.3])
def test_divergence_is_positive_and_zero_on_equal_inputs(fast_engine, dtype, unbalanced, reg):
    a, b = simplex(2, 30, 20, zeros=0.3).to(dtype).view(2, 30, 4, 5)
    options = {"reg": reg, "unbalanced": unbalanced, "engine": fast_engine}
    assert divergence(Grid((4, 5)), a, b, **options).min() > 0
    same = divergence(Grid((4, 5)), a, a, **options)
    assert same.min() >= 0
    assert same.max() < (1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.slow_for(engine="reference")
def test_dense_and_grid_divergences_agree(engine):
    a = simplex(3, 6, zeros=0.3)
    b = simplex(3, 6)
    cost = (torch.arange(6.0)[:, None] - torch.arange(6.0)) ** 2
    dense, grid = (
        with_gradients(lambda a, b, c=c: divergence(c, a, b, reg=2.0, engine=engine), a, b)
        for c in (cost, Grid(6))
    )
    close(dense, grid)


@pytest.mark.slow_for(engine="reference")
def test_divergence_is_twice_converged_geomloss(engine):
    geomloss = pytest.importorskip("geomloss")
    x, y, a, b = torch.rand(12, 2), torch.rand(9, 2), simplex(12), simplex(9)
    theirs = geomloss.SamplesLoss(p=2, blur=0.25, scaling=0.9995, backend="tensorized")
    expected = with_gradients(lambda x: 2 * theirs(a, x, b, y), x)
    actual = with_gradients(
        lambda x: divergence(PointCloud(x, y), a, b, reg=2 * 0.25**2, engine=engine), x
    )
    close(actual[0], expected[0], 1e-6)
    close(actual[1], expected[1], 1e-4)


def test_self_terms_are_solved_once_each_and_quickly(fast_engine, iterative):
    x = torch.rand(4, 1, 30, 2)
    y = torch.rand(1, 5, 30, 2)
    a = simplex(4, 1, 30)
    b = simplex(1, 5, 30)
    results = []
    with spy(forward, "solve") as solver:
        original = solver.side_effect
        solver.side_effect = lambda *arguments: results.append(original(*arguments)) or results[-1]
        divergence(PointCloud(x, y.expand(4, 5, 30, 2)), a, b, reg=0.01, engine=fast_engine)
    assert [len(result.n_iter) for result in results] == [20, 4, 5]
    alternating = solve(PointCloud(x, x), a, a, reg=0.01, engine=fast_engine)
    assert results[1].n_iter.sum() < alternating.n_iter.sum() / 2


def test_a_failed_sample_adds_no_gradient_through_a_self_term(engine):
    x, y, a = torch.rand(3, 4, 2), torch.rand(5, 2), simplex(3, 4)
    x[1, 0], a[2, 0] = math.nan, math.nan

    def run(count):
        leaves = [t.clone().requires_grad_() for t in (y, torch.tensor(0.3))]
        losses = divergence(
            PointCloud(x[:count], leaves[0]),
            a[:count],
            reg=leaves[1],
            check="ignore",
            engine=engine,
        )
        assert losses[1:].isnan().all()
        return torch.autograd.grad(losses.square().sum(), leaves)

    close(run(3), run(1))


def test_uniform_weights_on_a_grid_follow_the_other_side():
    a = simplex(5)
    expected = divergence(Grid(5), a, torch.full((5,), 0.2), reg=1.0)
    torch.set_default_dtype(torch.float32)
    close(divergence(Grid(5), a, reg=1.0), expected, 1e-12)
    assert divergence(Grid(5), a.to("meta"), reg=1.0).is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_counts_as_weights_keep_float32s_accuracy(fast_engine, dtype):
    """The divergence is in proportion to the mass, so its slopes do not depend on that."""
    x, y = torch.rand(2, 3, 12, 2)
    a = simplex(3, 12).to(dtype)
    b, masses = a.flip(-1), torch.tensor([1.0, 2.0**12, 2.0**30])

    def loss(a, b):
        cloud = PointCloud(*(t.to(torch.promote_types(a.dtype, torch.float32)) for t in (x, y)))
        return divergence(cloud, a, b, reg=0.1, engine=fast_engine)

    value, *slopes = with_gradients(loss, *((masses[:, None] * t).to(dtype) for t in (a, b)))
    expected = with_gradients(loss, a.double(), b.double())
    close([value / masses, *(t.double() for t in slopes)], expected, 1e-3 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("mass_of_b", [1e-3, 1.0, 1e9])
def test_counts_against_another_mass_keep_float32s_accuracy(fast_engine, mass_of_b):
    def loss(x, y, a, b):
        return divergence(PointCloud(x, y), a, b, reg=0.1, engine=fast_engine, check="ignore")

    inputs = *torch.rand(2, 12, 2), 1e7 * simplex(12), mass_of_b * simplex(12)
    single = with_gradients(loss, *(t.float() for t in inputs))
    assert max(map(relative_error, single, with_gradients(loss, *inputs))) < 2e-3


def test_unbalanced_slopes_in_half_precision_weights_cancel_before_they_round(fast_engine):
    x, y = torch.rand(2, 12, 2).float()
    a, b = (300 * simplex(2, 12)).bfloat16()

    def loss(a, b):
        return divergence(PointCloud(x, y), a, b, reg=0.2, unbalanced=1.0, engine=fast_engine)

    expected = with_gradients(loss, a.double(), b.double())
    assert max(map(relative_error, with_gradients(loss, a, b), expected)) < 1e-2
