"""Small inputs with known answers. Each is a fault that other Sinkhorn solvers have had."""

import math

import pytest
import torch
from torch.func import grad, hessian, vmap

import otbatch
from otbatch import PointCloud, Status, divergence, solve

from ..helpers import reported, swap_cost
from .helpers import beyond_triton, close, in_float32, needs_float64

L, R, DIGITS = 1 / (1 + math.e**2), 0.283110, 1e-6


def line(*points, dtype=None):
    return torch.tensor(points, dtype=dtype or torch.get_default_dtype())[:, None]


def test_two_bins(engine):
    solution = solve(swap_cost(), reg=0.5, engine=engine)
    close(solution.linear, L, 1e-9)
    close(solution.regularized, R, DIGITS)


def test_vmap_over_histograms(engine):
    a = torch.tensor([[0.5, 0.5], [0.9, 0.1], [0.2, 0.8]])
    b = torch.tensor([[0.5, 0.5], [0.3, 0.7], [0.6, 0.4]])
    losses = vmap(otbatch.sinkhorn2, (0, 0, None, None))(a, b, swap_cost(), 0.5, engine=engine)
    close(losses, [0.119203, 0.601807, 0.407071], DIGITS)


def test_gradient_of_linear_is_not_the_plan(engine):
    in_cost = grad(lambda cost: solve(cost, reg=0.5, engine=engine).linear)(swap_cost())
    close(in_cost, [[0.545392, -0.045392], [-0.045392, 0.545392]], DIGITS)
    in_cost = grad(lambda cost: solve(cost, reg=0.5, engine=engine).regularized)(swap_cost())
    close(in_cost, [[(1 - L) / 2, L / 2], [L / 2, (1 - L) / 2]], 1e-8)


@pytest.mark.parametrize(("field", "slope"), [("linear", 0.419974), ("regularized", 0.327813)])
def test_gradient_in_reg(engine, field, slope):
    loss = grad(lambda reg: getattr(solve(swap_cost(), reg=reg, engine=engine), field))
    close(loss(torch.tensor(0.5)), slope, DIGITS)


@pytest.mark.parametrize(("field", "second"), [("linear", -0.100124), ("regularized", -0.209987)])
def test_second_derivative_in_the_scale(engine, field, second):
    loss = hessian(lambda s: getattr(solve(s * swap_cost(), reg=0.5, engine=engine), field))
    close(loss(torch.tensor(1.0)), second, DIGITS)


@pytest.mark.parametrize("shift", [400, -400])
def test_shifted_cost(engine, shift):
    close(solve(swap_cost() + shift, reg=0.5, engine=engine).linear, shift + L, 1e-8)


@pytest.mark.parametrize(
    ("field", "value", "slope"),
    [("linear", 1.423910, -2.38406), ("regularized", 1.575197, -2.39483)],
)
def test_slope_into_an_empty_bin(engine, field, value, slope):
    a = torch.tensor([0.5, 0, 0.5], requires_grad=True)
    b = torch.tensor([0, 0.25, 0.75])
    for cost in ((line(0, 1, 2) - line(0, 1, 2).T) ** 2, otbatch.Grid((3,))):
        loss = getattr(solve(cost, a, b, reg=2.0, engine=engine), field)
        (gradient,) = torch.autograd.grad(loss, a)
        close(loss, value, DIGITS)
        close(gradient[1] - gradient[0], slope, 1e-5)


def test_forbidden_pairs(engine):
    cost = torch.tensor([[0, 1, math.inf], [math.inf, 0, 1], [1, math.inf, 0]])
    solution = solve(cost, reg=0.5, engine=engine)
    close(solution.linear, L, 1e-8)
    close(solution.regularized, 0.485842, DIGITS)


@needs_float64
@beyond_triton
def test_tiny_reg_converges(fast_engine):
    a, b = torch.tensor([[0.6, 0.4], [0.4, 0.6]])
    solution = solve(swap_cost(), a, b, reg=1e-4, engine=fast_engine)
    assert solution.converged
    assert abs(solution.linear - 0.2) <= (1e-4 if in_float32() else 1e-8)


@pytest.mark.slow
def test_tiny_reg_on_the_textbook_loop_is_reported_until_the_budget_suffices():
    # Each textbook iteration moves the potentials by about 0.8 reg, and they have 1e4 reg to go.
    a, b = torch.tensor([[0.6, 0.4], [0.4, 0.6]])
    with reported() as causes:
        solve(swap_cost(), a, b, reg=1e-4, engine="reference")
    assert causes == [Status.NOT_CONVERGED]
    close(solve(swap_cost(), a, b, reg=1e-4, engine="reference", n_iter=20_000).linear, 0.2)


@pytest.mark.parametrize(("a", "b", "value"), [(0.5, 1.0, L), (1.0, 0.5, 2 * L)])
def test_unequal_masses(engine, a, b, value):
    with reported() as causes:
        solution = solve(
            swap_cost(), torch.full((2,), a), torch.full((2,), b), reg=0.5, engine=engine
        )
    close(solution.linear, value, 1e-8)
    assert causes == [Status.MASS_MISMATCH]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "autocast"])
def test_half_precision(engine, dtype, device):
    cost = (swap_cost() + 16).to(torch.float32 if dtype == "autocast" else dtype)
    with torch.autocast(device.type, enabled=dtype == "autocast"):
        loss = solve(cost, reg=0.5, engine=engine).linear
    assert loss.dtype == torch.float32
    assert abs(loss.item() - (16 + L)) <= 1e-5


@pytest.mark.parametrize("padding", [0, 1e30, math.nan])
@beyond_triton
def test_padded_points(engine, padding):
    cost = PointCloud(line(1, 2, padding, padding), line(1, 3))
    mask = torch.tensor([True, True, False, False])
    close(solve(cost, mask, reg=1.0, engine=engine).linear, 0.738406, DIGITS)


@beyond_triton
def test_points_far_from_the_origin(engine):
    x = line(10000, 10001, dtype=torch.float32)
    assert abs(solve(PointCloud(x, x), reg=0.5, engine=engine).linear.item() - L) <= DIGITS


@beyond_triton
def test_coincident_points_have_a_euclidean_gradient(engine):
    x = line(0, 1).requires_grad_()
    loss = solve(PointCloud(x, line(0, 1), "euclidean"), reg=0.5, engine=engine).linear
    close(loss, L, 1e-8)
    close(torch.autograd.grad(loss, x)[0], line(0.045392, -0.045392), DIGITS)


@beyond_triton
def test_divergence_of_two_points(engine):
    def from_x(y):
        return divergence(PointCloud(line(0, 1), y), reg=0.5, engine=engine)

    close(from_x(line(0, 1)), 0.0, 1e-14)
    close(grad(from_x)(line(0, 1)), line(0, 0), 1e-9)
    close(from_x(line(0.01, 1.01)), 1e-4, 1e-12)
    with reported() as causes:
        close(from_x(line(0, 2)), 0.522741, DIGITS)
    # Those two points trade so little mass that textbook iterations do not settle the derivative.
    assert causes == [Status.NOT_CONVERGED] * (engine == "reference")


@beyond_triton
def test_unbalanced_single_bins(engine):
    a, b = torch.tensor([[2.0], [3.0]])
    solution = solve(torch.ones(1, 1), a, b, reg=0.5, unbalanced=1.0, engine=engine)
    close(solution.plan, [[1.964142]], DIGITS)
    close(solution.regularized, 3.089644, DIGITS)
