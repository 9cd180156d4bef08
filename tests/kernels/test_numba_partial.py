"""Partial transport in the CPU kernels: what they take, and that torch finds the same."""

import math

import pytest
import torch

from otbatch import Grid, PointCloud, Status, solve
from otbatch.algorithm import outputs, torch_engine
from otbatch.routing import backward

from ..helpers import close, read, relative_error, simplex, with_gradients
from .helpers import against_torch, called, shared_among

pytestmark = pytest.mark.cpu
pytest.importorskip("numba")

FUSED_FIELDS = ("linear", "regularized", "plan", "apply", "apply_transposed")


def steps_in_torch():
    return called(
        (torch_engine, "solve"),
        (outputs, "write_plan"),
        (outputs, "apply_plan"),
        (backward, "_by_rule"),
    )


def field_of(field, a, b, mass, make_cost=lambda cost: cost, reg=0.05):
    """As a function of the engine, the cost's tensors and optionally ``reg``."""

    def function(engine, *tensors):
        *of_cost, own_reg = tensors if tensors[-1].ndim == 0 else (*tensors, reg)
        weights = (side.to(of_cost[0].dtype) for side in (a, b))
        options = {"reg": own_reg, "partial": mass, "engine": engine}
        return read(solve(make_cost(*of_cost), *weights, **options), field)

    return function


def ragged_weights():
    return simplex(3, 21, zeros=0.2).float(), 1.5 * simplex(3, 13, zeros=0.2).float()


@pytest.mark.parametrize("field", FUSED_FIELDS)
@pytest.mark.parametrize("mass", [1e-5, 0.6, 1.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-3), (torch.float64, 1e-6)])
def test_the_kernels_give_the_gradients_in_the_cost_and_reg(field, mass, dtype, tolerance):
    function = field_of(field, *ragged_weights(), mass)
    tensors = torch.rand(3, 21, 13, dtype=dtype), torch.tensor(0.05, dtype=dtype)
    assert not against_torch(steps_in_torch, function, *tensors, tolerance=tolerance)


def test_the_gradient_of_regularized_in_the_cost_alone_is_the_plan():
    function = field_of("regularized", simplex(3, 21), 2 * simplex(3, 13), 0.7)
    cost = torch.rand(3, 21, 13).float()
    assert not against_torch(steps_in_torch, function, cost, tolerance=1e-3)


@pytest.mark.parametrize("field", ["linear", "plan", "apply"])
@pytest.mark.parametrize(("threads", "working_set"), [(1, 2**22), (2, 2**22), (2, 100)])
def test_clouds_whether_shared_among_threads_or_not_stored(field, threads, working_set):
    function = field_of(field, simplex(1, 37), simplex(1, 19), 0.8, PointCloud)
    x, y = torch.rand(1, 37, 2).float(), torch.rand(1, 19, 2).float()
    with shared_among(threads, working_set):
        assert not against_torch(steps_in_torch, function, x, y, tolerance=3e-3)


@pytest.mark.parametrize("field", ["linear", "plan"])
@pytest.mark.parametrize(("far", "is_declined"), [(30.0, False), (1e9, False), (math.inf, True)])
def test_outliers_get_no_mass_when_the_other_bins_hold_just_enough(field, far, is_declined):
    cost = torch.rand(3, 12, 12).float()
    cost[:, :3], cost[:, :, :3] = far, far
    weights = torch.ones(12)
    function = field_of(field, weights, weights, 9.0)
    with steps_in_torch() as names:
        actual = with_gradients(lambda cost: function("numba", cost), cost)
    assert bool(names) == is_declined

    def among_the_others(cost):
        plan = solve(cost[:, 3:, 3:], weights[3:], weights[3:], reg=0.05, engine="reference").plan
        plan = torch.nn.functional.pad(plan, (3, 0, 3, 0))
        return plan if field == "plan" else (plan * cost.clamp_max(1)).sum((-2, -1))

    for own, true in zip(actual, with_gradients(among_the_others, cost.double()), strict=True):
        assert relative_error(own, true) < 3e-3


@pytest.mark.parametrize("transposed", [False, True])
def test_a_side_that_moves_all_its_mass_has_no_spare_bins(transposed):
    """Its two dearest bins are so alike that the rounding of the mass leaves both short."""
    cost = torch.rand(1, 8).float()
    cost[0, :2] = torch.tensor([2.0, 2.000001])
    cost = cost.T if transposed else cost
    options = {"reg": 1.0, "partial": 1.0, "engine": "numba"}
    plan, gradient = with_gradients(lambda cost: solve(cost, **options).plan, cost)
    close([plan, gradient], [torch.full_like(cost, 1 / 8), torch.zeros_like(cost)], 1e-5)


@pytest.mark.parametrize(("mass", "is_declined"), [(2e-7, False), (1e-7, True)])
def test_float32_declines_a_mass_below_the_rounding_of_a_sides(mass, is_declined):
    function = field_of("linear", simplex(9), simplex(8), mass)
    names = against_torch(steps_in_torch, function, torch.rand(9, 8).float(), tolerance=1e-3)
    assert bool(names) == is_declined


def test_a_sample_without_targets_stays_in_the_kernels():
    counts = torch.tensor([0, 1, 5])
    is_target = torch.arange(5) < counts[:, None]
    function = field_of("linear", torch.ones(12), is_target, counts.float())
    cost = torch.rand(3, 12, 5).float()
    assert not against_torch(steps_in_torch, function, cost, tolerance=3e-3)


def test_a_side_without_mass_cannot_move_any():
    a, b = simplex(3, 4), simplex(3, 5)
    a[0] = b[1] = 0
    solution = solve(torch.rand(4, 5), a, b, reg=0.1, partial=0.5, engine="numba", check="ignore")
    assert solution.status.tolist() == [Status.INFEASIBLE, Status.INFEASIBLE, 0]


def test_a_grid_is_left_to_torch():
    with steps_in_torch() as names:
        solve(Grid(6, 0.2), simplex(6), simplex(6), reg=0.1, partial=0.5, engine="numba")
    assert names == ["solve"]


def test_a_column_that_creeps_up_to_the_level_does_not_stall():
    """With equal weights at a small ``reg``, some pairs of bins trade mass with no others."""
    cost = torch.rand(200, 24, 24).float()
    assert solve(cost, reg=0.003, partial=0.5, engine="numba").n_iter.max() < 400


def test_a_warm_start_from_the_solution_stops_at_once():
    cost, (a, b) = torch.rand(3, 21, 13).float(), ragged_weights()
    cold = solve(cost, a, b, reg=0.01, partial=0.7, engine="numba")
    with steps_in_torch() as names:
        warm = solve(cost, a, b, reg=0.01, partial=0.7, engine="numba", init=cold)
    assert not names and warm.n_iter.max() <= 4 < cold.n_iter.min()
    close(warm.plan, cold.plan, 1e-4)


@pytest.mark.parametrize("n_iter", [1, 2, 5])
def test_an_unfinished_sample_reports_the_losses_of_its_plan(n_iter):
    cost, a, b, reg, mass = torch.rand(3, 9, 8), simplex(3, 9), 2 * simplex(3, 8), 0.02, 0.8
    options = {"n_iter": n_iter, "tol": 0, "check": "ignore", "engine": "numba"}
    solution = solve(cost, a, b, reg=reg, partial=mass, **options)
    plan = solution.plan
    linear = (plan * cost).sum((-2, -1))
    entropy = torch.xlogy(plan, plan / (a[..., None] * b[:, None])).sum((-2, -1))
    close([solution.linear, solution.regularized], [linear, linear + reg * (entropy - mass + 2)])


@pytest.mark.parametrize("field", ["linear", "f", "log_plan"])
def test_float32_does_not_decide_which_light_bins_are_spare(field):
    """The first row is the dearest, and is half full. Its weight is below float32's rounding."""
    cost, a, b = torch.rand(8, 8).float() / 4, torch.ones(8).float(), 2 * torch.ones(8).float()
    cost[0] += 0.5
    a[0] = 2e-7

    def function(engine, cost, a):
        return read(solve(cost, a, b.to(a.dtype), reg=0.1, partial=7 + 1e-7, engine=engine), field)

    assert "solve" not in against_torch(steps_in_torch, function, cost, a, tolerance=1e-2)
