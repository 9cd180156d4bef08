import math

import pytest
import torch

from otbatch import PointCloud, solve

from ..helpers import close, simplex, with_gradients

RHOS = [0.05, 1.0, (0.3, 4.0), (math.inf, 0.5), (0.5, math.inf)]


def kl(p, q):
    return (torch.xlogy(p, p) - torch.xlogy(p, q) - p + q).sum()


@pytest.mark.parametrize("rho", RHOS, ids=str)
@pytest.mark.filterwarnings("ignore:If reg_type")
def test_plan_is_pots_and_the_value_is_its_objective(engine, rho):
    ot = pytest.importorskip("ot")
    cost, a, b = torch.rand(6, 7), 2 * simplex(6), 3 * simplex(7)
    solution = solve(cost, a, b, reg=0.1, unbalanced=rho, engine=engine)
    plan = solution.plan
    close(
        plan,
        ot.sinkhorn_unbalanced(a, b, cost, 0.1, rho, reg_type="kl", stopThr=1e-14, numItermax=5000),
    )
    value = (plan * cost).sum() + 0.1 * kl(plan, a[:, None] * b)
    rhos = rho if isinstance(rho, tuple) else (rho, rho)
    for weight, marginal, target in zip(rhos, (plan.sum(1), plan.sum(0)), (a, b), strict=True):
        value += weight * kl(marginal, target) if weight < math.inf else 0
    close(solution.regularized, value)
    close(solution.linear, (plan * cost).sum())


@pytest.mark.parametrize("rho", [1e2, 1e4, 1e6, (math.inf, 1e4)], ids=str)
def test_a_large_rho_converges_as_fast_as_a_balanced_problem(rho):
    cost, a, b = torch.rand(8, 20, 30), simplex(8, 20), simplex(8, 30)
    balanced = solve(cost, a, b, reg=0.05)
    solution = solve(cost, a, 1.5 * b, reg=0.05, unbalanced=rho)
    assert solution.n_iter.sum() <= 1.2 * balanced.n_iter.sum()
    mass = 1.0 if isinstance(rho, tuple) else 1.5**0.5
    close(solution.plan, mass * balanced.plan, 1e-3)


def test_outliers_whose_mass_underflows(fast_engine):
    x, y = torch.rand(6, 2), torch.rand(7, 2)
    x[0], y[0], y[1] = 30, 45, -50

    def run(engine):
        return with_gradients(
            lambda x, y, a: (
                solve(PointCloud(x, y), a, reg=0.05, unbalanced=0.1, engine=engine).regularized
            ),
            *(x, y, torch.full((6,), 0.2)),
        )

    close(run(fast_engine), run("reference"))
