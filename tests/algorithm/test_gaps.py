"""Mass that must cross a gap of thousands of blurs converges within the default budget."""

import math

import pytest
import torch

from otbatch import PointCloud, SamplesLoss, Status, solve
from otbatch.algorithm.accelerators import IterativeNewton, Newton
from otbatch.routing import multiscale

from ..helpers import close, small_working_set, spy


def certified_objective(cost, reg, guess):
    """The optimum between uniform weights, by Newton's method on the dual from ``g = guess``.

    The marginals certify the result, so the guess is not trusted.
    """
    n, m = cost.shape
    gains, x = -cost.double() / reg, guess.double() / reg
    for _ in range(30):
        x = x - ((gains + x).softmax(1).mean(0) * m).log()
        shares = (gains + x).softmax(1)
        columns = shares.mean(0)
        error = (columns - 1 / m).abs().sum()
        if error < 1e-8:
            return reg * (x.mean() - (gains + x).logsumexp(1).mean() + math.log(m))
        hessian = (columns * (1 + error)).diag() - shares.T @ shares / n
        x = x + torch.linalg.solve(hessian, 1 / m - columns)
    raise AssertionError(f"the marginals are off by {error}")


def lifted_clouds(n, height=1.0):
    """A sixth of each cloud is lifted, and one more point of the second."""
    x, y = torch.rand(2, n, 2, dtype=torch.float32)
    index = torch.arange(n)[:, None]
    return (
        torch.cat([x, height * (index < n // 6).to(x)], 1),
        torch.cat([y, height * (index <= n // 6).to(y)], 1),
    )


def squared_distances(x, y):
    return (x[:, None] - y).square().sum(-1)


@pytest.mark.slow
def test_one_point_crosses_between_two_planes(fast_engine):
    x, y = lifted_clouds(1200)
    solution = solve(PointCloud(x, y), reg=2e-4, engine=fast_engine)
    assert solution.converged
    if x.is_cpu:  # other devices draw other numbers
        close(solution.regularized, 0.0044766, 1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_line_at_a_fine_blur_has_the_cost_of_sorting(fast_engine, seed):
    torch.manual_seed(seed)
    n, blur = 1000, 1e-4
    x = torch.randn(n, 1, dtype=torch.float32)
    y = 0.2 + 1.3 * torch.randn(n, 1, dtype=torch.float32)
    loss = SamplesLoss(p=1, blur=blur, debias=False, engine=fast_engine, check="raise")(x, y)
    by_sorting = (x.sort(0).values - y.sort(0).values).abs().mean()
    assert by_sorting <= loss <= by_sorting + blur * math.log(n)


@pytest.mark.parametrize("accelerator", [Newton, IterativeNewton])
@pytest.mark.parametrize("form", ["dense", "cloud"])
@pytest.mark.slow_for(accelerator=IterativeNewton)
def test_mass_crosses_between_many_clusters_and_to_an_outlier(accelerator, form, monkeypatch):
    if accelerator is IterativeNewton:
        monkeypatch.setattr("otbatch.routing.route._NEWTON_PAIRS", 0)
    n, reg = 400, 2e-4
    corners = 4.0 * torch.cartesian_prod(torch.arange(2), torch.arange(3))
    x, y = (corners[torch.arange(n) % 6] + torch.rand(2, n, 2)).float()
    y[:3] = y[:3] + 4
    y[3] = -10
    cost = squared_distances(x, y)
    with spy(accelerator, "_solve") as steps:
        solution = solve(cost if form == "dense" else PointCloud(x, y), reg=reg, engine="torch")
    assert steps.called and solution.converged
    close(solution.regularized, certified_objective(cost, reg, solution.g), 0, 2e-4)


def test_mass_crosses_between_fine_clouds(numba):
    x, y = lifted_clouds(400, height=3.0)
    with (
        small_working_set(50_000),
        pytest.MonkeyPatch.context() as patch,
        spy(multiscale, "solve") as from_coarse_to_fine,
        spy(IterativeNewton, "_solve") as steps,
    ):
        patch.setattr("otbatch.routing.route._NEWTON_PAIRS", 0)
        solution = solve(PointCloud(x, y), reg=2e-4, engine=numba)
    assert from_coarse_to_fine.called and steps.called and solution.converged
    expected = certified_objective(squared_distances(x, y), 2e-4, solution.g)
    close(solution.regularized, expected, 0, 2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow_for(dtype=torch.float64)
def test_blocks_pay_a_large_cost_for_the_difference_of_their_masses(fast_engine, dtype):
    samples, n, reg = 48, 24, 1e-3
    blocks = torch.arange(n) % 4
    large = torch.logspace(3, 7, samples)[:, None, None]
    cost = torch.rand(samples, n, n).where(blocks[:, None] == blocks, large).to(dtype)
    a, b = (torch.rand(2, samples, n) + 0.1).softmax(-1).to(dtype)
    solution = solve(cost, a, b, reg=reg, engine=fast_engine)
    assert solution.converged.all()
    crossing = (a - b).unflatten(1, (-1, 4)).sum(1).clamp_min(0).sum(-1)
    paid = crossing * large.flatten()
    assert ((solution.linear - paid).abs() <= 1 + 1e-3 * paid).all()


def test_each_slow_sample_has_its_own_budget(fast_engine):
    cost = torch.rand(4, 4)
    cost[:3, 2:] = math.inf  # three rows share two columns, so no iteration ever converges
    regs = torch.tensor([0.1, 1e-7])  # the second anneals for far longer
    solution = solve(cost, reg=regs, engine=fast_engine, check="ignore")
    assert (solution.status == Status.NOT_CONVERGED).all()
    assert solution.n_iter.tolist() == [1000, 1000]
