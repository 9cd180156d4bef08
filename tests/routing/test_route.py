"""Which route a call takes."""

import pytest
import torch

from otbatch import Grid, PointCloud, solve
from otbatch.arguments import Options, make_problem
from otbatch.ops.registry import batch_shape
from otbatch.routing.route import choose_route, routed_batch

pytestmark = pytest.mark.cpu


def route_for(cost, **options):
    problem = make_problem(cost, None, None, 0.1, *Options(**options))
    return routed_batch(problem, batch_shape(problem))[1]


def test_calls_that_differ_only_in_values_and_batch_size_share_a_route():
    for samples in (1, 3, 8):
        solve(torch.rand(samples, 4, 5, requires_grad=True), reg=0.1).plan.sum().backward()
    assert choose_route.cache_info().misses == 1


@pytest.mark.parametrize(
    ("options", "is_tuned", "in_float32", "has_newton"),
    [
        ({}, True, False, True),
        ({"engine": "torch"}, False, True, True),
        ({"engine": "torch", "tol": 5e-6}, False, False, True),
        ({"engine": "torch", "tol": 0, "check": "ignore"}, False, False, False),
        ({"n_iter": 499}, True, False, False),
        ({"unroll": True}, True, False, False),
        ({"unroll": True, "unbalanced": 1.0}, False, False, False),
    ],
    ids=str,
)
def test_the_options_decide_the_route(numba, iterative, options, is_tuned, in_float32, has_newton):
    route = route_for(torch.rand(4, 5).float(), **options)
    assert (route.engine is not None) == is_tuned
    assert route.in_float32 == in_float32
    assert (route.newton is not None) == has_newton


@pytest.mark.cpu
def test_allowing_bfloat16_later_changes_the_route(iterative):
    cost = torch.rand(4, 5).float()
    assert route_for(cost, engine="torch").in_float32
    torch.set_float32_matmul_precision("medium")
    try:
        assert not route_for(cost, engine="torch").in_float32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_only_a_small_grid_may_run_as_a_cloud(numba):
    costs = Grid((8, 8), 0.1), Grid((64, 64), 0.1), PointCloud(*torch.rand(2, 4, 2))
    assert [route_for(cost).offer.cloud_pairs is not None for cost in costs] == [True, False, False]
