"""Grids at a fine blur, on inputs built to fool a truncation. The oracle is the dense cost."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch

from otbatch import Grid, divergence, solve
from otbatch.algorithm import torch_engine
from otbatch.routing import backward, grids, multiscale

from ..helpers import close, read, relative_error, simplex, small_working_set, spy, with_gradients
from ..kernels.helpers import called, on_separable_grids
from .test_costs import grid_cost

pytestmark = pytest.mark.cpu

GRIDS = {
    "image": (Grid((19, 13)), 0.4),
    "volume": (Grid((9, 3, 7), (1.0, 0.4, 1.3)), 0.22),
    "line": (Grid((1, 300), 0.5), 1.0),
}
TRAPS = ("far clusters of unequal mass", "a light far bin", "sparse images")


def trap(shape, name):
    """Flat weights, and ``reg``."""
    (grid, reg), generator = GRIDS[shape], torch.Generator().manual_seed(1)
    cells = math.prod(grid.shape)
    a, b, chance = torch.rand(3, cells, generator=generator) + 0.05
    if name == "far clusters of unequal mass":
        a[cells // 5 : -cells // 5], b[cells // 8 : -cells // 4] = 0, 0
    elif name == "a light far bin":
        a[cells // 3 :], b[cells // 3 :] = 0, 0
        b[-1] = 1e-25
    else:
        a[chance < 0.8], b[chance > 0.4] = 0, 0
    return a / a.sum(), b / b.sum(), torch.tensor(2 * reg if shape == "volume" else reg)


def outputs(shape, name, field, is_dense=False, **options):
    """With the gradients in the weights' logarithms, since a far empty bin's slope can be huge."""
    grid, (a, b, reg) = GRIDS[shape][0], trap(shape, name)

    def function(factors_a, factors_b, reg):
        sides = factors_a * a, factors_b * b
        if is_dense:
            return read(solve(grid_cost(grid), *sides, reg=reg, **options), field)
        sides = (side.view(grid.shape) for side in sides)
        result = read(solve(grid, *sides, reg=reg, **options), field)
        return result.flatten() if field in ("f", "g") else result

    return with_gradients(function, torch.ones_like(a), torch.ones_like(b), reg)


@functools.cache
def truth(shape, name, field, rho=None):
    return outputs(shape, name, field, is_dense=True, engine="torch", unbalanced=rho)


def agree(actual, expected):
    for own, true in zip(actual, expected, strict=True):
        close(own, true, 1e-5 * float(true.abs().max()))


@contextlib.contextmanager
def left_to_torch():
    with on_separable_grids(), called((torch_engine, "solve"), (backward, "_by_rule")) as names:
        yield names


@contextlib.contextmanager
def as_if_large(working_set):
    """On a large grid, the same blur would span a smaller share of the pairs."""
    with small_working_set(working_set), mock.patch("otbatch.costs.coarse._FULLEST", 1 / 4):
        yield


@pytest.mark.parametrize("rho", [None, 30.0], ids=str)
@pytest.mark.parametrize("field", ["regularized", "linear"])
@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.parametrize("shape", GRIDS)
@pytest.mark.slow_for(field="regularized", rho=30.0)
def test_tiles_give_the_losses_and_all_their_gradients(numba, shape, name, field, rho):
    with left_to_torch() as names:
        actual = outputs(shape, name, field, engine=numba, unbalanced=rho)
    assert names == []
    agree(actual, truth(shape, name, field, rho))


@pytest.mark.parametrize("shape", GRIDS)
def test_tiles_give_every_bin_its_potential(numba, shape):
    with left_to_torch() as names:
        actual, *_ = outputs(shape, "a light far bin", "g", engine=numba)
    assert "solve" not in names
    close(actual, truth(shape, "a light far bin", "g")[0], 1e-6)


@pytest.mark.parametrize("rho", [None, 30.0], ids=str)
def test_tiles_give_the_divergence(numba, rho):
    grid, (a, b, reg) = GRIDS["image"][0], trap("image", "sparse images")
    with left_to_torch() as names:
        actual = divergence(grid, a.view(19, 13), b.view(19, 13), reg=reg, unbalanced=rho)
    assert names == []
    close(actual, divergence(grid_cost(grid), a, b, reg=reg, unbalanced=rho, engine="torch"))


@pytest.mark.parametrize(("reg", "is_tiled"), [(0.215, True), (0.213, False)])
def test_a_large_grid_too_cold_for_tiles_goes_from_coarse_to_fine(numba, reg, is_tiled):
    grid, (a, b, _) = GRIDS["image"][0], trap("image", "sparse images")
    with as_if_large(2**14), spy(multiscale, "solve") as coarse_to_fine:
        actual = solve(grid, a.view(19, 13), b.view(19, 13), reg=reg, engine=numba).linear
    assert coarse_to_fine.called != is_tiled
    close(actual, solve(grid_cost(grid), a, b, reg=reg, engine="torch").linear, 1e-6)


@pytest.mark.parametrize("rho", [None, 30.0], ids=str)
@pytest.mark.parametrize("shape", ["image", "line"])
def test_the_torch_engine_goes_from_coarse_to_fine(shape, rho):
    with as_if_large(2**15), spy(multiscale, "solve") as coarse_to_fine:
        actual = outputs(shape, "sparse images", "regularized", engine="torch", unbalanced=rho)
    assert coarse_to_fine.called
    agree(actual, truth(shape, "sparse images", "regularized", rho))


def test_a_product_with_a_large_plan(numba):
    with small_working_set(2**14):
        actual = outputs("line", "sparse images", "apply", engine=numba)
    agree(actual, truth("line", "sparse images", "apply"))


def test_a_sample_whose_tiles_do_not_fit_is_handed_on(numba):
    cramped = mock.patch.multiple("otbatch.kernels.numba.grid.separable", _TILES=1, _MOST_TILTS=1)
    with cramped, left_to_torch() as names:
        actual = outputs("image", "sparse images", "linear", engine=numba)
    assert "solve" in names
    agree(actual, truth("image", "sparse images", "linear"))


@pytest.mark.parametrize("bins", [1024, 1025])
def test_spectra_converge_in_few_iterations(numba, bins):
    """On a line, the unregularised cost is that of the sorted plan, and the blur adds little."""
    distances = (
        torch.arange(bins) - torch.tensor([[[57.0]], [[101.0]]]) * torch.arange(1, 9)[:, None]
    )
    spectra = (torch.rand(2, 8, 1) * (-(distances**2) / 8).exp()).sum(-2) + 1e-4
    a, b = spectra / spectra.sum(-1, keepdim=True)
    with left_to_torch() as names:
        solution = solve(Grid(bins), a.float().requires_grad_(), b.float(), reg=4.0, engine=numba)
        solution.linear.backward()
    assert names == [] and solution.n_iter < 200
    levels = (torch.arange(10**6) + 0.5) / 10**6
    gaps = torch.searchsorted(a.cumsum(0), levels) - torch.searchsorted(b.cumsum(0), levels)
    assert relative_error(solution.linear.detach(), gaps.double().square().mean()) < 1e-3


@pytest.mark.parametrize(
    ("shape", "steepness", "as_cloud"),
    [
        ((100,), 550, True),
        ((100,), 555, False),
        ((257,), 199, True),
        ((257,), 201, False),
        ((2, 100), 16_300, True),
        ((2, 100), 16_400, False),
    ],
    ids=str,
)
def test_a_steep_grid_stays_a_grid(numba, shape, steepness, as_cloud):
    grid, (a, b) = Grid(shape), torch.rand(2, math.prod(shape)).softmax(-1).view(2, *shape)
    reg = float(grid_cost(grid).max()) / steepness
    with spy(grids, "_as_cloud") as conversion:
        actual = solve(grid, a, b, reg=reg, engine=numba).linear
    assert conversion.called == as_cloud
    close(actual, solve(grid, a, b, reg=reg, engine="torch").linear)


@pytest.mark.parametrize(("with_mass", "as_cloud"), [(20, True), (400, False)])
def test_a_small_grid_with_few_cells_of_mass_runs_as_their_cloud(numba, with_mass, as_cloud):
    a, b = (torch.rand(2, 400).argsort(-1) < with_mass).view(2, 20, 20)
    with spy(grids, "_as_cloud") as conversion:
        actual = solve(Grid((20, 20)), a, b, reg=3.0, engine=numba).linear
    assert conversion.called == as_cloud
    close(actual, solve(Grid((20, 20)), a, b, reg=3.0, engine="torch").linear)


def test_a_small_float32_grid_refines_its_gradient_in_the_float64_kernel(numba):
    grid, (a, b) = Grid((12, 12), 1 / 12), simplex(2, 8, 144).view(2, 8, 12, 12).float()

    def gradient(a, **options):
        def loss(a):
            return solve(grid, a, b.to(a), reg=1e-3, **options).linear

        return with_gradients(loss, a)[1]

    with spy(backward, "_in_float64") as retries, spy(backward, "_by_rule") as rule:
        actual = gradient(a, engine=numba)
    assert retries.called and not rule.called
    expected = gradient(a.double(), engine="torch", tol=1e-10)
    assert max(map(relative_error, actual, expected)) < 1e-2
