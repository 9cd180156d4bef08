"""Numba's unrolled iterations on both sides of their limits, against the float64 torch engine."""

import math

import pytest
import torch

from otbatch import Grid, PointCloud, normalize, solve
from otbatch.algorithm import unrolled
from otbatch.algorithm.unrolled import scores as on_scores

from ..helpers import FIELDS, read, simplex, small_working_set
from .helpers import against_torch, shared_among, taken

pytestmark = pytest.mark.cpu
pytest.importorskip("numba")

LANES, ALONE, TORCH = {"lanes"}, {"alone"}, {"torch"}


def compare(function, *tensors, tolerance=3e-5):
    """Check the output and its gradients in float32, and return the routes that were taken."""
    from otbatch.kernels.numba.unrolled import backward, forward, lanes

    routes = {
        "lanes": [(lanes.normalize_groups, "load"), (lanes.pull_back_groups, "load")],
        "alone": [(forward.unroll_samples, "load"), (backward.pull_back_samples, "load")],
        "torch": [
            (unrolled, "UnrolledIterations"),
            (unrolled, "Reversal"),
            (on_scores, "Normalization"),
        ],
    }
    tensors = [tensor.float() for tensor in tensors]
    return set(against_torch(lambda: taken(routes), function, *tensors, tolerance=tolerance))


def normalized(engine, scores):
    return normalize(scores, n_iter=30, engine=engine)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((4, 4), LANES), ((16, 16), LANES), ((2, 128), LANES), ((16, 17), ALONE), ((300, 3), ALONE)],
)
def test_tiny_matrices_run_in_lanes(shape, expected):
    assert compare(normalized, 3 * torch.randn(37, *shape)) == expected


@pytest.mark.parametrize(("share", "expected"), [(1e-5, LANES), (1e-7, LANES | ALONE)])
def test_a_light_row_leaves_its_lane(share, expected):
    def function(engine, scores):
        return normalize(scores, torch.tensor([1, share, 0]).to(scores), log=True, engine=engine)

    assert compare(function, torch.randn(5, 3, 4)) == expected


@pytest.mark.parametrize(("n_iter", "expected"), [(10, LANES), (50, LANES | ALONE)])
def test_scalings_that_drift_leave_their_lane(n_iter, expected):
    """Seven rows have only one column within reach, so each iteration moves its potential."""

    def function(engine, scores):
        return normalize(scores, n_iter=n_iter, log=True, engine=engine)

    scores = torch.randn(3, 8, 2)
    scores[1, 1:, 0] -= 500
    scores[1, 0, 1] -= 500
    assert compare(function, scores) == expected


@pytest.mark.parametrize("shape", [(40, 24), (37, 21)])
@pytest.mark.parametrize(("spread", "expected"), [(1, ALONE), (300, ALONE), (1e7, ALONE | TORCH)])
def test_the_kernel_is_rebuilt_until_its_shifts_would_round(shape, spread, expected):
    def function(engine, scores):
        return normalize(scores, n_iter=30, log=True, engine=engine)

    assert compare(function, spread * torch.randn(2, *shape), tolerance=1e-4) == expected


def test_a_gradient_that_could_overflow_is_cleared_and_left_to_torch():
    """The kernel has by then written the direct terms into the gradient's own memory."""

    def function(engine, scores):
        return 1e35 * normalized(engine, scores)

    assert compare(function, torch.randn(2, 40, 24)) == ALONE | TORCH


@pytest.mark.parametrize("output", FIELDS)
@pytest.mark.parametrize("kind", ["dense", "sqeuclidean"])
def test_every_output_and_gradient_comes_from_the_kernels(kind, output):
    def function(engine, x, y, a, b, reg):
        cost = x @ y.mT if kind == "dense" else PointCloud(x, y)
        return read(solve(cost, a, b, reg=reg, n_iter=4, unroll=True, engine=engine), output)

    points = torch.rand(2, 37, 3), torch.rand(2, 21, 3)
    weights, reg = (simplex(2, 37), simplex(2, 21)), torch.tensor([0.1, 0.3])
    assert compare(function, *points, *weights, reg, tolerance=1e-4) == ALONE


@pytest.mark.parametrize("beyond", ["grid", "unbalanced", "warm start", "large cloud"])
def test_the_rest_is_left_to_torch(beyond):
    def function(engine, a):
        x = torch.linspace(0, 1, 20).to(a)[:, None]
        cost = Grid(20, 0.05) if beyond == "grid" else PointCloud(x, x)
        options = {"unbalanced": {"unbalanced": 1.0}, "warm start": {"init": (x[:, 0], x[:, 0])}}
        options = {"n_iter": 3, "unroll": True, "engine": engine, **options.get(beyond, {})}
        return solve(cost, a, reg=0.1, **options).linear

    with small_working_set(399 if beyond == "large cloud" else 400):
        assert compare(function, simplex(20)) >= TORCH


@pytest.mark.parametrize("spread", [1, 300])
@pytest.mark.parametrize("shape", [(40, 24), (37, 21)])
def test_threads_that_share_a_sample_give_the_same(shape, spread):
    scores = spread * torch.randn(shape)
    scores[:20, 3] = -math.inf
    with shared_among(3, working_set=2**22) as sizes:
        assert compare(normalized, scores, tolerance=1e-4) == ALONE
    assert sizes == {3}


def test_a_lane_does_not_depend_on_the_others():
    scores = torch.randn(20, 5, 6).float()
    scores[3, 0, 0], scores[4, 1, 1], scores[5] = math.nan, -math.inf, 1000 * scores[5]
    alone = torch.stack([normalized("numba", own) for own in scores])
    torch.testing.assert_close(normalized("numba", scores), alone, atol=0, rtol=0, equal_nan=True)
