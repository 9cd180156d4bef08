"""Point clouds and grids equal their dense forms."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from otbatch import Grid, PointCloud, Status, solve
from otbatch.costs import Cost, streamed
from otbatch.costs.dense import Dense

from ..helpers import (
    Operations,
    close,
    read,
    relative_error,
    simplex,
    small_working_set,
    spy,
    weighted_sum,
    with_gradients,
)

DENSE = {
    "sqeuclidean": lambda x, y: (x[..., None, :] - y[..., None, :, :]).square().sum(-1),
    "euclidean": lambda x, y: (x[..., None, :] - y[..., None, :, :]).norm(dim=-1),
    "cityblock": lambda x, y: (x[..., None, :] - y[..., None, :, :]).abs().sum(-1),
    "cosine": lambda x, y: 1 - torch.cosine_similarity(x[..., None, :], y[..., None, :, :], -1),
}
FIELDS = ["linear", "regularized", "plan", "f", "apply", "apply_transposed"]


@pytest.fixture(params=["stored", "streamed"])
def storage(request):
    with small_working_set(40) if request.param == "streamed" else contextlib.nullcontext():
        yield request.param


def two_orders(function, *inputs):
    """The value, the gradients, and a product with the Hessian."""
    leaves = [t.clone().requires_grad_() for t in inputs]
    value = function(*leaves)
    first = torch.autograd.grad(weighted_sum(value), leaves, create_graph=True)
    return value, first, torch.autograd.grad(sum(map(weighted_sum, first)), leaves)


@pytest.mark.parametrize(
    ("metric", "field", "unbalanced"),
    [  # A metric meets an output only in the gradient in the cost.
        *((metric, "linear", None) for metric in DENSE),
        ("sqeuclidean", "regularized", 0.8),
        ("euclidean", "plan", 0.8),
        ("cityblock", "f", 0.8),
        ("cosine", "apply", 0.8),
        ("sqeuclidean", "apply_transposed", None),
    ],
)
def test_a_cloud_equals_its_dense_form(fast_engine, storage, metric, field, unbalanced):
    inputs = (
        torch.randn(2, 9, 3) / 2,
        torch.randn(11, 3) / 2,
        simplex(2, 9, zeros=0.2),
        simplex(2, 11),
    )

    def run(make, engine):
        def function(x, y, a, b):
            options = {"reg": 0.5, "tol": 1e-11, "unbalanced": unbalanced, "engine": engine}
            return read(solve(make(x, y), a, b, **options), field)

        return two_orders(function, *inputs)

    close(
        run(lambda x, y: PointCloud(x, y, metric), fast_engine),
        run(DENSE[metric], "torch"),
        1e-7,
        1e-6,
    )


@pytest.mark.parametrize(
    ("metric", "field"), [*((metric, "linear") for metric in DENSE), ("sqeuclidean", "regularized")]
)
@pytest.mark.parametrize(("reg", "pairs"), [(0.003, 21 * 300), (0.003, 20 * 300)])
@pytest.mark.slow_for(metric="cityblock")
def test_float32_clouds_far_from_the_origin(fast_engine, pairs, metric, field, reg):
    offset = 0 if metric == "cosine" else 1000
    inputs = [(torch.rand(size, 3) + offset).float() for size in (21, 300)] + [torch.tensor(reg)]

    def run(make, dtype):
        function = lambda x, y, r: read(solve(make(x, y), reg=r, engine=fast_engine), field)  # noqa: E731
        x, y, r = (t.to(dtype) for t in inputs)
        return with_gradients(lambda x, y: function(x, y, reg), x, y) + with_gradients(
            lambda r: function(x, y, r), r
        )

    with small_working_set(pairs):
        actual = run(lambda x, y: PointCloud(x, y, metric), torch.float32)
    assert max(map(relative_error, actual, run(DENSE[metric], torch.float64))) < 3e-3


@pytest.mark.parametrize(("pairs", "is_streamed"), [(98, True), (99, False)])
def test_the_switch_to_streaming_is_by_size(fast_engine, pairs, is_streamed):
    with small_working_set(pairs), spy(streamed.Streamed, "__init__") as made:
        solve(PointCloud(torch.rand(9, 2), torch.rand(11, 2)), reg=0.5, engine=fast_engine)
    assert made.called == is_streamed


@pytest.mark.parametrize(
    ("metric", "field"),
    [("sqeuclidean", "f"), ("euclidean", "linear"), ("cityblock", "apply"), ("cosine", "linear")],
)
def test_streamed_clouds_never_form_the_cost(fast_engine, metric, field):
    x, y = torch.rand(2, 400, 2)
    small_survey = mock.patch("otbatch.costs.coarse._SAMPLED_POINTS", 32)
    small_store = contextlib.nullcontext()
    if fast_engine == "numba":  # its least size would hold all of so small a kernel
        sizes = {"_ENTRIES_PER_POINT": 16, "_WORKING_SETS": 1}
        small_store = mock.patch.multiple("otbatch.kernels.numba.sparse.store", **sizes)
    with small_working_set(10_000), small_survey, small_store, Operations() as seen:
        with_gradients(
            lambda x, y: read(solve(PointCloud(x, y, metric), reg=1.0, engine=fast_engine), field),
            x,
            y,
        )
    assert 400 <= seen.largest <= 400 * 400 / 16


@pytest.mark.parametrize(("junk", "field"), [(1e300, "linear"), (math.nan, "apply")])
@pytest.mark.parametrize("metric", [*DENSE, DENSE["euclidean"]], ids=[*DENSE, "callable"])
def test_padded_points_may_hold_anything(engine, storage, metric, junk, field):
    x, y = torch.rand(7, 2), torch.rand(8, 2)
    padded = [torch.cat([t, torch.full((9, 2), junk)]) for t in (x, y)]
    masks = torch.arange(16) < 7, torch.arange(17) < 8

    def function(x, y, *masks):
        solution = solve(PointCloud(x, y, metric), *masks, reg=0.3, engine=engine)
        return solution.apply(y)[:7] if field == "apply" else read(solution, field)

    value, in_x, in_y = with_gradients(lambda x, y: function(x, y, *masks), *padded)
    close((value, in_x[:7], in_y[:8]), with_gradients(function, x, y))
    assert not in_x[7:].any()
    assert not in_y[8:].any()


@pytest.mark.parametrize("metric", [*DENSE, DENSE["euclidean"]], ids=[*DENSE, "callable"])
@pytest.mark.parametrize("junk", [math.nan, pytest.param(math.inf, marks=pytest.mark.slow)])
def test_a_bad_point_fails_only_its_sample(engine, storage, metric, junk):
    x, y = torch.rand(2, 7, 2), torch.rand(8, 2)
    x[1, 3, 0] = junk

    def solution(x, y):
        return solve(PointCloud(x, y, metric), reg=0.3, check="ignore", engine=engine)

    assert solution(x, y).status.tolist() == [0, Status.INVALID]
    value, in_x, in_y = with_gradients(lambda x, y: solution(x, y).linear, x, y)
    close((value[:1], in_x[:1], in_y), with_gradients(lambda x, y: solution(x, y).linear, x[:1], y))
    assert not in_x[1].any()


def test_a_zero_vector_is_at_right_angles_to_all_others(engine):
    x, y = torch.zeros(1, 3), torch.randn(4, 3)
    value, _, in_y = with_gradients(
        lambda *t: solve(PointCloud(*t, "cosine"), reg=1.0, engine=engine).linear, x, y
    )
    close((value, in_y), (torch.tensor(1.0), torch.zeros(4, 3)))


def test_a_callable_metric_trains_its_parameters():
    x, y, scale = torch.rand(5, 2), torch.rand(6, 2), torch.rand(2)
    called = with_gradients(
        lambda s: (
            solve(PointCloud(x, y, lambda x, y: DENSE["sqeuclidean"](s * x, s * y)), reg=0.1).linear
        ),
        scale,
    )
    close(called, with_gradients(lambda s: solve(PointCloud(s * x, s * y), reg=0.1).linear, scale))


def test_all_pairs_of_clouds_fit_in_bounded_memory(fast_engine):
    x, y = torch.rand(6, 40, 8), torch.rand(5, 40, 8)

    def loss(make):
        return lambda x, y: solve(make(x[:, None], y[None]), reg=0.5, engine=fast_engine).linear

    with small_working_set(8000), Operations() as seen:
        actual = with_gradients(loss(PointCloud), x, y)
    assert seen.largest <= 8000 < 30 * 40 * 8
    close(actual, with_gradients(loss(DENSE["sqeuclidean"]), x, y))


def grid_cost(grid):
    cells = torch.cartesian_prod(*map(torch.arange, grid.shape)).view(-1, len(grid.shape))
    steps = (cells[:, None] - cells).abs()
    steps = steps.minimum(torch.tensor(grid.shape) - steps).where(
        torch.tensor(grid.periodic), steps
    )
    distances = steps * torch.tensor(grid.spacing, dtype=torch.float64)
    return (distances if grid.metric == "cityblock" else distances.square()).sum(-1)


def on_grid_and_dense(grid, field, engine, dense_engine, **options):
    def on_grid(a, b, reg=None):
        a, b = (t.unflatten(-1, grid.shape) for t in (a, b))
        result = read(solve(grid, a, b, engine=engine, **{"reg": reg, **options}), field)
        return result.flatten(1) if field == "f" else result

    def dense(a, b, reg=None):
        return read(
            solve(grid_cost(grid), a, b, engine=dense_engine, **{"reg": reg, **options}), field
        )

    return on_grid, dense


@pytest.mark.parametrize("unbalanced", [None, 3.0])
@pytest.mark.parametrize(
    ("grid", "field"),
    [
        *((Grid((3, 5), (1.0, 0.5)), field) for field in FIELDS),
        *((grid, "linear") for grid in (Grid(7), Grid((2, 3, 2), 0.7), Grid((1, 4)))),
    ],
    ids=str,
)
def test_a_grid_equals_its_dense_form(fast_engine, grid, field, unbalanced):
    n = math.prod(grid.shape)
    inputs = simplex(2, n), simplex(2, n, zeros=0.3), torch.tensor([2.0, 3.0])
    on_grid, dense = on_grid_and_dense(
        grid, field, fast_engine, "torch", tol=1e-11, unbalanced=unbalanced
    )
    close(two_orders(on_grid, *inputs), two_orders(dense, *inputs), 1e-6, 1e-6)


@pytest.mark.parametrize(("field", "dtype"), [("linear", torch.float32), ("apply", torch.float64)])
@pytest.mark.parametrize("ratio", [80, 550, 555, 3000, 100_000])
@pytest.mark.parametrize(
    "grid",
    [Grid((13, 10)), pytest.param(Grid((4, 5, 6), (1, 2, 0.5)), marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.slow_for(ratio=100_000)
def test_a_grid_stays_exact_on_sparse_images(fast_engine, grid, ratio, field, dtype):
    """On both sides of the ratios up to which one product along an axis is exact."""
    n, reg = math.prod(grid.shape), float(grid_cost(grid).max()) / ratio
    a, b = simplex(3, n, zeros=0.9), simplex(3, n, zeros=0.9)
    a[0], b[0] = torch.eye(n)[0], torch.eye(n)[-1]
    on_grid, dense = on_grid_and_dense(grid, field, fast_engine, "torch", reg=reg)
    # Only the gradient in logits: towards an empty bin the slope of a product can be astronomical.
    actual = with_gradients(
        lambda t: on_grid(t * a.to(dtype), b.to(dtype)), torch.ones(3, n, dtype=dtype)
    )
    expected = with_gradients(lambda t: dense(t * a, b), torch.ones(3, n))
    tol = 1e-2 if dtype == torch.float32 else 1e-6
    assert relative_error(actual[0], expected[0]) < tol / 10
    assert relative_error(actual[1], expected[1]) < tol


@pytest.mark.parametrize("reg", [50.0, 0.5])
def test_a_grid_never_forms_the_cost(fast_engine, reg):
    a, b = simplex(2, 900).view(2, 30, 30)
    with Operations() as seen:
        options = {"n_iter": 5, "check": "ignore", "engine": fast_engine}
        with_gradients(
            lambda a, reg: solve(Grid((30, 30)), a, b, reg=reg, **options).linear,
            a,
            torch.tensor(reg),
        )
    assert 900 <= seen.largest <= 900 * 900 / 10


def test_a_cost_class_without_pullback_cannot_be_made():
    methods = ("matrix", "survey", "logsumexp", "kernel", "footprint")
    incomplete = type("Incomplete", (Cost,), {name: vars(Dense)[name] for name in methods})
    with pytest.raises(TypeError, match="pullback"):
        incomplete()
