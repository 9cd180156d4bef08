"""Cityblock and periodic grids equal their dense costs, on every route that a grid takes."""

import contextlib
import math
import pickle

import numpy as np
import pytest
import torch

from otbatch import Grid, SinkhornLoss, barycenter, divergence, solve
from otbatch.costs.axes import grid_axes
from otbatch.costs.separable import Separable
from otbatch.routing import grids, multiscale

from ..helpers import (
    FIELDS,
    close,
    read,
    relative_error,
    simplex,
    spy,
    with_gradients,
    without_bursts,
)
from ..kernels.helpers import called
from .test_costs import grid_cost, on_grid_and_dense, two_orders
from .test_fine_grids import agree, as_if_large, left_to_torch

pytestmark = pytest.mark.cpu

OPTIONS = {
    "cityblock": {"metric": "cityblock"},
    "torus": {"periodic": True},
    "cylinder": {"periodic": (False, True)},
    "cityblock torus": {"metric": "cityblock", "periodic": True},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def random_grid(seed):
    """Of any metric, with some axes periodic. Also a ``reg`` from very wide to far below a cell."""
    random = np.random.default_rng(seed)
    axes = 1 + seed % 3
    shape = random.integers(1, (300, 24, 7)[axes - 1], axes).tolist()
    metric = ("sqeuclidean", "cityblock")[seed % 2]
    periodic = random.random(axes) < 0.6
    grid = Grid(shape, random.uniform(0.4, 1, axes).tolist(), metric=metric, periodic=[*periodic])
    return grid, float(10 ** random.uniform(-2.5, 2))


def at_the_ends(grid):
    """Flat weights at opposite ends, with gaps. If the grid wraps, their mass crosses the seam."""
    cells = math.prod(grid.shape)
    a, b = simplex(2, cells, zeros=0.3)
    a[cells // 3 :], b[: -cells // 2] = 0, 0
    a[0] = b[-1] = 0.1
    return a / a.sum(), b / b.sum()


def outputs(cost, a, b, reg, field, **options):
    """With the gradients in the weights' logarithms and in ``reg``."""

    def function(factors_a, factors_b, reg):
        sides = factors_a * a, factors_b * b
        if isinstance(cost, Grid):
            sides = (side.view(cost.shape) for side in sides)
        return read(solve(cost, *sides, reg=reg, **options), field).flatten()

    return with_gradients(function, torch.ones_like(a), torch.ones_like(b), torch.tensor(reg))


@pytest.mark.parametrize(
    ("options", "cost"),
    [
        ({}, 7**2 * 0.25 + 3**2),
        ({"metric": "cityblock"}, 7 * 0.5 + 3),
        ({"periodic": True}, 0.25 + 2**2),
        ({"periodic": (True, False)}, 0.25 + 3**2),
        ({"metric": "cityblock", "periodic": (False, True)}, 7 * 0.5 + 2),
    ],
    ids=str,
)
def test_one_cell_goes_to_another_by_the_shortest_way(engine, options, cost):
    a, b = torch.zeros(2, 8, 5)
    a[0, 1] = b[7, 4] = 1
    close(solve(Grid((8, 5), (0.5, 1), **options), a, b, reg=0.7, engine=engine).linear, cost)


@pytest.mark.parametrize("seed", range(40))
def test_the_separable_form_sums_what_the_matrix_does(seed):
    """The exponents lie far apart, so a sum's largest term may be anywhere round an axis."""
    grid, reg = random_grid(seed)
    settings = solve(grid, reg=1e6, engine="torch", n_iter=1, check="ignore")._problem.settings
    form, cost = Separable(grid_axes(settings), reg, torch.zeros(())), grid_cost(grid)
    reg, g = torch.tensor([reg, 2 * reg]), torch.randn(2, len(cost)) * cost.max() / 3
    exponents = (g[:, None] - cost) / reg[:, None, None]
    sums = exponents.logsumexp(-1)
    close(form.logsumexp(reg)(g / reg[:, None]), sums, 1e-9, 1e-12)
    kernel, ones = form.kernel(-reg[:, None] * sums, g, reg), torch.ones(2, 1, len(cost))
    shares, logs = exponents.softmax(-1), exponents.log_softmax(-1)
    close(form.mean_costs(g, ones[:, 0], reg), (shares * cost).sum(-1), 1e-7, 1e-7)
    values = torch.randn(2, 3, len(cost))
    rounding = 1e-8 + 1e-13 * float(cost.max() / reg[0]) ** 2  # of the second power's moments
    for power in range(3):
        matrix = shares * logs**power
        close(kernel.product(values, power), values @ matrix.mT, rounding, 1e-6)
        close(kernel.product(values, power, True), values @ matrix, rounding, 1e-6)


@pytest.mark.parametrize("periodic", [False, True])
def test_the_gradient_in_reg_survives_far_moves_at_a_fine_blur(periodic):
    """It is a sum of terms of the size of ``(C / reg)**2``, which is up to 1e11."""
    grid, (a, b) = Grid(270, periodic=periodic), torch.zeros(2, 270)
    a[20:30], b[130:140] = simplex(2, 10)
    actual = outputs(grid, a, b, 0.05, "linear", engine="torch")[-1]
    close(actual, outputs(grid_cost(grid), a, b, 0.05, "linear", engine="torch")[-1], 1e-3)


@each_option
def test_the_axes_costs_add_up_to_the_matrix(options):
    grid = Grid((4, 5), (1.0, 0.3), **options)
    settings = solve(grid, reg=1.0, engine="torch")._problem.settings
    first, second = (axis.cost_rows(torch.zeros(0)) for axis in grid_axes(settings))
    close((first[:, None, :, None] + second[:, None]).view(20, 20), grid_cost(grid))


@pytest.mark.parametrize("field", FIELDS)
@each_option
def test_every_output_has_the_dense_cost_s_derivatives(fast_engine, options, field):
    grid, rho = Grid((4, 5), (1.0, 0.5), **options), 3.0 if field in FIELDS[1::2] else None
    inputs = simplex(2, 20), simplex(2, 20), torch.tensor([0.7, 3.0])
    on_grid, dense = on_grid_and_dense(grid, field, fast_engine, "torch", tol=1e-11, unbalanced=rho)
    flat_on_grid, flat_dense = (lambda *t, f=f: f(*t).flatten() for f in (on_grid, dense))
    close(two_orders(flat_on_grid, *inputs), two_orders(flat_dense, *inputs), 1e-6, 1e-6)


KERNEL_CASES = {  # whose sides are odd and even, whole blocks or not, and shorter than a block
    "narrow torus": (Grid((9, 12), (1.0, 0.7), periodic=True), 0.5),
    "narrow cityblock": (Grid((9, 12), metric="cityblock", periodic=(False, True)), 0.3),
    "tiled torus": (Grid((27, 6), (1.0, 0.8), periodic=True), 0.3),
    "tiled cylinder": (Grid((3, 2, 32), periodic=(False, True, True)), 0.25),
    "tiled ring": (Grid(130, 0.5, periodic=True), 1.5),
    "tiled cityblock": (Grid((35, 4), (1.0, 0.6), metric="cityblock"), 0.06),
    "tiled cityblock torus": (Grid((3, 44), metric="cityblock", periodic=True), 0.04),
    "long cityblock ring": (Grid(261, metric="cityblock", periodic=True), 0.6),
}


@pytest.mark.parametrize(("field", "rho"), [("linear", None), ("regularized", 30.0)], ids=str)
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_the_kernels_carry_mass_across_the_seam(numba, name, field, rho):
    grid, reg = KERNEL_CASES[name]
    a, b = at_the_ends(grid)
    with left_to_torch() as names, called((grids, "_as_cloud"), (grids, "_as_matrix")) as forms:
        actual = outputs(grid, a, b, reg, field, engine=numba, unbalanced=rho)
    assert names == forms == []
    expected = outputs(grid_cost(grid), a, b, reg, field, engine="torch", unbalanced=rho)
    agree([*actual[:3], actual[3] + 1], [*expected[:3], expected[3] + 1])  # the last may be 0


@pytest.mark.parametrize("metric", ["sqeuclidean", "cityblock"])
@pytest.mark.parametrize("size", [48, 49])
def test_tiles_count_the_opposite_cell_once(numba, size, metric):
    """Two cells send their mass about half way round, so both ways round are in use."""
    grid = Grid(size, metric=metric, periodic=True)
    reg, a, b = 0.04 if metric == "cityblock" else 0.9, torch.zeros(size), torch.zeros(size)
    a[[2, 3]], b[24:30] = 0.5, simplex(6)
    with left_to_torch() as names:
        actual = solve(grid, a, b, reg=reg, engine=numba).regularized
    assert names == []
    close(actual, solve(grid_cost(grid), a, b, reg=reg, engine="torch").regularized)


@pytest.mark.parametrize(("metric", "reg"), [("sqeuclidean", 1.0), ("cityblock", 0.5)])
def test_a_ring_converges_in_few_iterations(numba, metric, reg):
    """Without the link across the seam, the first case takes over 200."""
    angles = torch.arange(360) - torch.tensor([[[10.0], [150.0]], [[330.0], [200.0]]])
    a, b = ((40 * (angles.deg2rad().cos() - 1)).exp().sum(1) + 1e-3).log().softmax(-1)
    grid = Grid(360, metric=metric, periodic=True)
    with called((grids, "_as_matrix")) as forms:
        solution = solve(grid, a.float(), b.float(), reg=reg, engine=numba)
    assert forms == [] and solution.n_iter < 100
    expected = solve(grid_cost(grid), a, b, reg=reg, tol=1e-6, engine=numba).linear
    assert relative_error(solution.linear, expected) < 1e-3


@pytest.mark.parametrize(
    ("name", "ratio", "form"),
    [
        ("cityblock", 300, "_as_cloud"),
        ("torus", 300, "_as_matrix"),
        ("torus", 0.99 * 2**17, "_as_matrix"),
        ("torus", 1.01 * 2**17, None),
    ],
)
def test_a_small_float32_grid_runs_on_its_pairs_while_they_are_exact(numba, name, ratio, form):
    grid = Grid((6, 7), 0.3, **OPTIONS[name])
    cost, (a, b) = grid_cost(grid), at_the_ends(grid)
    reg = float(cost.max()) / ratio
    with called((grids, "_as_cloud"), (grids, "_as_matrix")) as forms:
        actual = solve(grid, a.float().view(6, 7), b.float().view(6, 7), reg=reg, engine=numba)
    assert set(forms) == {form} - {None}
    assert relative_error(actual.linear, solve(cost, a, b, reg=reg, engine="torch").linear) < 1e-3


@pytest.mark.parametrize(("reg", "is_tiled"), [(0.031, True), (0.030, False)])
def test_a_large_cityblock_grid_too_cold_for_tiles_is_left_to_torch(numba, reg, is_tiled):
    grid = Grid((19, 7), metric="cityblock")
    a, b = at_the_ends(grid)
    with as_if_large(2**14), left_to_torch() as names:
        actual = solve(grid, a.view(19, 7), b.view(19, 7), reg=reg, engine=numba).linear
    assert (names == []) == is_tiled
    close(actual, solve(grid_cost(grid), a, b, reg=reg, engine="torch").linear, 1e-6)


@each_option
def test_a_large_fine_grid_never_gets_the_sums_of_a_cloud(fast_engine, options):
    grid, reg = Grid((19, 7), **options), 0.025 if "metric" in options else 0.1
    a, b = at_the_ends(grid)
    with as_if_large(2**14), spy(multiscale, "solve") as coarse_to_fine:
        actual = outputs(grid, a, b, reg, "regularized", engine=fast_engine)
    assert not coarse_to_fine.called
    agree(actual, outputs(grid_cost(grid), a, b, reg, "regularized", engine="torch"))


@each_option
def test_float32_products_along_the_axes(options):
    grid = Grid((2, 127), (1.0, 0.1), **options)
    a, b = simplex(2, 254)
    with without_bursts(), spy(Separable, "_lifted_multiplier") as products:
        actual = outputs(grid, a.float(), b.float(), 1.0, "linear", engine="torch")
    assert products.called
    expected = outputs(grid_cost(grid), a, b, 1.0, "linear", engine="torch")
    assert max(map(relative_error, actual, expected)) < 3e-3


@pytest.mark.parametrize(
    "way",
    [
        {"engine": "reference", "tol": 0, "n_iter": 30, "check": "ignore"},
        {"unroll": True, "n_iter": 6},
        {"partial": 0.7},
        {"engine": "torch", "tol": 0, "n_iter": 300, "check": "ignore"},
    ],
    ids=["reference", "unroll", "partial", "no reads"],
)
@each_option
def test_the_other_ways_to_solve(options, way):
    grid, (a, b) = Grid((4, 5), (1.0, 0.5), **options), simplex(2, 20)
    with without_bursts() if "tol" in way else contextlib.nullcontext():
        actual = outputs(grid, a, b, 0.5, "linear", **way)
    agree(actual, outputs(grid_cost(grid), a, b, 0.5, "linear", **way))


@each_option
def test_a_stored_module_gives_the_divergence(fast_engine, options):
    grid, (a, b) = Grid((6, 5), **options), simplex(2, 3, 30)
    made = SinkhornLoss(grid, 0.8, objective="divergence", engine=fast_engine)
    module = pickle.loads(pickle.dumps(made))
    assert module.cost == grid != Grid((6, 5))
    close(
        with_gradients(lambda a: module(a.view(3, 6, 5), b.view(3, 6, 5)), a),
        with_gradients(lambda a: divergence(grid_cost(grid), a, b, reg=0.8).mean(), a),
        1e-6,
    )


@each_option
def test_a_barycenter_and_its_gradient(options):
    grid, histograms = Grid((4, 5), **options), simplex(2, 20)
    close(
        with_gradients(lambda h: barycenter(grid, h.view(2, 4, 5), reg=0.6).flatten(), histograms),
        with_gradients(lambda h: barycenter(grid_cost(grid), h, reg=0.6), histograms),
        1e-6,
    )


@pytest.mark.slow
def test_a_wide_barycenter_on_a_torus_that_is_judged_from_a_patch():
    """A smaller torus would have other negative eigenvalues, and so get another prior."""
    grid, spot = Grid((20, 18), periodic=True), torch.full((20, 18), 1e-4)
    spot[:5, :4] = 1
    ends = torch.stack([spot, spot.roll((-6, 4), (0, 1))]) / spot.sum()
    actual = barycenter(grid, ends, reg=20.0, tol=1e-5).flatten()
    expected = barycenter(grid_cost(grid), ends.flatten(1), reg=20.0, tol=1e-5)
    assert (actual - expected).abs().sum() < 1e-2


def test_a_grid_that_is_made_while_compiling_or_mapping():
    def loss(a, b):
        grid = Grid((4, 5), metric="cityblock", periodic=(True, False))
        return solve(grid, a, b, reg=0.5).linear

    a, b = simplex(2, 3, 20).view(2, 3, 4, 5)
    cost = grid_cost(Grid((4, 5), metric="cityblock", periodic=(True, False)))
    expected = with_gradients(lambda a: solve(cost, a.flatten(1), b.flatten(1), reg=0.5).linear, a)
    for transformed in (torch.vmap(loss), torch.compile(loss, fullgraph=True, backend="aot_eager")):
        close(with_gradients(lambda a, f=transformed: f(a, b), a), expected, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "euclidean"}, "metric is 'euclidean'. Pass 'sqeuclidean' or 'cityblock'"),
        ({"metric": ["cityblock"]}, r"metric is \['cityblock'\]"),
        ({"periodic": (True,)}, r"periodic is \(True,\). Pass a boolean, or one for each of the 2"),
        ({"periodic": (0, 1)}, r"periodic is \(0, 1\)"),
        ({"periodic": "no"}, "periodic is 'no'"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Grid((3, 3), **options)
