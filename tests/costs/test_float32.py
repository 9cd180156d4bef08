"""The torch engine's float32 products, on both sides of each of their limits."""

import math
from unittest import mock

import pytest
import torch

from otbatch import Grid, PointCloud, divergence, solve
from otbatch.algorithm import torch_engine
from otbatch.costs import dense, float32
from otbatch.routing import backward

from ..helpers import (
    FIELDS,
    Operations,
    as_on_apple,
    close,
    read,
    relative_error,
    simplex,
    spy,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("iterative")

PRODUCTS = ("aten::matmul", "aten::mm", "aten::bmm")


def against_float64(function, *tensors, tolerance=1e-3):
    """Check a float32 call and its gradients. Return its float32 products over all its products."""
    single = [t.float() for t in tensors]
    with Operations() as seen:
        actual = with_gradients(function, *single)
    expected = with_gradients(function, *(t.double() for t in single))
    assert max(map(relative_error, actual, expected)) < tolerance
    dtypes = [own for name, own in zip(seen.names, seen.dtypes, strict=True) if name in PRODUCTS]
    return dtypes.count(torch.float32) / len(dtypes)


def loss(field="linear", **options):
    return lambda *tensors: read(solve(*tensors, engine="torch", **options), field)


def line(size):
    axis = torch.linspace(0, 1, size)
    return (axis[:, None] - axis) ** 2


def ends(size, gap):
    """Histograms on a line, with this much of it between their supports."""
    axis = torch.linspace(0, 1, size)
    a, b = simplex(size) * (axis <= (1 - gap) / 2), simplex(size) * (axis >= (1 + gap) / 2)
    return a / a.sum(), b / b.sum()


@pytest.mark.parametrize("field", ["linear", "regularized"])
@pytest.mark.parametrize("kind", ["dense", "shared", "cloud", "cityblock", "grid"])
def test_most_products_of_a_loss_and_its_gradients_are_float32(kind, field):
    def run(x, a, b, reg):
        cost = {
            "dense": lambda: x @ x.mT,
            "shared": lambda: x[0] @ x[0].T,
            "cloud": lambda: PointCloud(x, x.flip(0)),
            "cityblock": lambda: PointCloud(x, x.flip(0), "cityblock"),
            "grid": lambda: Grid(128, 1 / 128),
        }[kind]()
        tol = 2e-4 if a.dtype == torch.float32 else None  # the default checks samples in float64
        value = loss(field, reg=reg, tol=tol)(cost, a.softmax(-1), b.softmax(-1))
        return value + x.sum()  # a grid's loss has no gradient in x

    tensors = torch.rand(2, 128, 2), *torch.randn(2, 2, 128), torch.tensor(0.02)
    assert against_float64(run, *tensors) > 0.5  # Anderson's small products are float64


def test_autocast_changes_nothing(device):
    cost = torch.rand(3, 20, 30, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        actual = with_gradients(loss(reg=0.05), cost)
    close(actual, with_gradients(loss(reg=0.05), cost), 0.0)


@pytest.mark.parametrize(("tol", "narrow"), [(1e-5, True), (9e-6, False), (0, True)])
def test_a_tight_tol_gets_float64(tol, narrow):
    share = against_float64(loss(reg=0.05, tol=tol, n_iter=200), torch.rand(3, 20, 30))
    assert (share > 0) == narrow


def test_a_call_that_may_not_read_gets_float64():
    unread = loss(reg=0.05, tol=0, n_iter=50, check="ignore")
    assert against_float64(unread, torch.rand(3, 20, 30)) == 0


@pytest.mark.parametrize(("reg", "narrow"), [(25.0, True), (1e3, False), (1e6, False)])
@pytest.mark.parametrize("kind", ["dense", "shared", "cloud", "grid"])
def test_a_reg_far_above_the_costs_gets_float64(kind, reg, narrow):
    x = torch.linspace(0, 1, 128)[:, None]

    def run(a, b, reg):
        cost = {
            "dense": lambda: torch.stack([line(128), line(128).flip(0)]).to(a),
            "shared": lambda: line(128).to(a),
            "cloud": lambda: PointCloud(x.to(a), x.to(a)),
            "grid": lambda: Grid(128, 1 / 127),
        }[kind]()
        return loss("regularized", reg=reg)(cost, a.softmax(-1), b.softmax(-1))

    tensors = *torch.randn(2, 2, 128), torch.tensor(reg)
    assert (against_float64(run, *tensors, tolerance=1e-2 if reg < 1e6 else 0.1) > 0) == narrow


@pytest.mark.parametrize(("ratio", "rounded"), [(410, True), (430, False), (1e4, False)])
@pytest.mark.parametrize("kind", ["dense", "cloud"])
def test_exponents_are_float32_only_for_small_costs(kind, ratio, rounded):
    def run(x):
        return loss(reg=0.1)(x + ratio / 10 - 1 if kind == "dense" else PointCloud(x, x.flip(0)))

    x = torch.rand(2, 20, 20) if kind == "dense" else torch.rand(2, 20, 1)
    if kind == "cloud":
        x[:, 0], x[:, 1] = 0.5 + math.sqrt(ratio / 40), 0.5 - math.sqrt(ratio / 40)
        x[:, 2:] += 0.5 - x[:, 2:].mean(1, keepdim=True)
    with spy(float32.Float32Stored, "__init__") as made:
        assert against_float64(run, x, tolerance=2e-3) > 0
    assert {call.args[-1] is not None for call in made.call_args_list} == {rounded}


@pytest.mark.parametrize("unbalanced", [None, 10.0])
@pytest.mark.parametrize("kind", ["shared", "grid"])
def test_a_sample_with_potentials_far_apart_is_solved_again_alone(kind, unbalanced):
    a, b = map(torch.stack, zip(ends(128, 0), ends(128, 0.8), strict=True))
    a[0] = b[0] = (a[0] + b[0]) / 2
    a[0, :2] = a[0, :2].flip(0)

    def run(a, b):
        cost = line(128).to(a) if kind == "shared" else Grid(128, 1 / 127)
        return loss(reg=1 / 500, unbalanced=unbalanced)(cost, a * (a > 0), b * (b > 0))

    with spy(torch_engine, "solve") as solves:
        against_float64(run, a, b, tolerance=2e-3)
    calls = [(len(call.args[0]), call.args[0].in_float32) for call in solves.call_args_list]
    assert calls[:2] == [(2, True), (1, False)]


@pytest.mark.parametrize("ratio", range(60, 200, 12))
def test_a_shared_kernel_is_right_across_the_end_of_its_range(ratio):
    a, b = ends(40, 0.7)

    def run(a, b):
        return loss(reg=1 / ratio)(line(40).to(a), a, b)

    with spy(float32.Float32Factored, "logsumexp") as tried:
        against_float64(run, a, b, tolerance=2e-4)
    assert tried.called


def test_an_adjoint_system_that_float32_leaves_unsolved_is_solved_again():
    with (
        mock.patch("otbatch.algorithm.adjoint.factorise_after", return_value=2),
        spy(backward, "_apply") as pulled,
    ):
        against_float64(loss(reg=0.02), torch.rand(2, 30, 30))
    dtypes = [call.args[2].cost.product_dtype for call in pulled.call_args_list]
    assert dtypes[:2] == [torch.float32, None]


@pytest.mark.parametrize("unbalanced", [None, (math.inf, 1e3)])
def test_light_columns_far_from_the_start_are_settled(unbalanced):
    cost, b = torch.rand(40, 3, 6), simplex(40, 6)
    cost[:, :, 3:] *= 3
    b[:, 3:] = torch.tensor([1e-30, 1e-15, 1e-8])
    b /= b.sum(-1, keepdim=True)
    single, double = (
        loss("g", reg=0.05, unbalanced=unbalanced)(cost.to(dtype), None, b.to(dtype))
        for dtype in (torch.float32, torch.float64)
    )
    close(single - single[:, :1], double - double[:, :1], 2e-3)


@pytest.mark.parametrize(("share", "is_wide"), [(1e-9, False), (1e-11, True)])
def test_light_bins_on_both_sides_get_float64(share, is_wide):
    a, b = torch.tensor([[0.5, 0.5, 1e-30], [0.7, 0.3, share]])
    with spy(torch_engine, "solve") as solves:
        against_float64(loss(reg=0.1), torch.rand(2, 3, 3), a, b)
    assert solves.call_count == 2 + is_wide  # one is the truth's


@pytest.mark.parametrize("mass", [1e-30, 1e15])
@pytest.mark.parametrize("samples", [1, 2], ids=["shared", "stored"])
def test_any_mass_and_very_light_bins(samples, mass):
    cost, a, b = torch.rand(samples, 9, 8), simplex(2, 9), simplex(2, 8)
    b[:, 1] = 1e-7 if mass < 1 else 1e-40
    a, b = (mass * t / t.sum(-1, keepdim=True) for t in (a, b))
    assert against_float64(loss(reg=0.05, check="ignore"), cost, a, b) > 0


def test_a_light_row_beside_a_light_column_has_exact_sums():
    cost = (30 * (1 - torch.eye(3))).expand(2, 3, 3).clone().float()
    a, b = torch.tensor([[0.5, 0.5, 1e-25], [0.5, 0.5, 1e-24]]).float()
    sums = solve(cost, a, b, reg=0.1, engine="torch").apply(torch.ones(3).float())
    close(sums, a.expand(2, 3), 0, 1e-5)


def test_a_divergence_between_close_clouds_is_not_negative():
    x = torch.rand(200, 10, 3).float()
    cloud = PointCloud(x, x + 1e-5 * torch.randn_like(x))
    assert divergence(cloud, reg=0.02, engine="torch").min() >= 0


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("unroll", [False, True])
def test_apples_mode_needs_neither_float64_nor_solve_ex(field, unroll):
    def run(x, a):
        options = {"reg": 0.01, "unroll": unroll, "n_iter": 20 if unroll else 1000}
        return read(solve(PointCloud(x, x.flip(0)), a, engine="torch", **options), field)

    torch.set_default_dtype(torch.float32)
    with as_on_apple(), Operations() as seen:
        with_gradients(run, torch.rand(2, 9, 2), simplex(2, 9))
    assert "aten::exp" in seen.names
    assert torch.float64 not in seen.dtypes
    assert not [name for name in seen.names if "solve" in name]


@pytest.mark.cpu
@pytest.mark.parametrize("field", ["linear", "regularized"])
@pytest.mark.parametrize(("spread", "is_scattered"), [(70, False), (80, True)])
def test_a_deep_shared_kernel_is_summed_in_a_scattered_order(field, spread, is_scattered):
    cost = line(60)[:, :45]

    def run(a, b):
        return loss(field, reg=1 / spread)(cost.to(a), a.softmax(-1), b.softmax(-1))

    with spy(dense, "_scattered_product_with") as scattered:
        assert against_float64(run, torch.randn(3, 60), torch.randn(3, 45)) > 0.5
    assert scattered.called == is_scattered


@pytest.mark.parametrize("size", [64, 784, 10_000])
def test_a_scattered_order_soon_visits_every_quarter_of_the_bins(size):
    order = dense._scattered_order(size)
    assert sorted(order.tolist()) == list(range(size))
    for run in order.unfold(0, 16, 16):
        assert set((4 * run // size).tolist()) == {0, 1, 2, 3}
