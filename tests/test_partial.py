"""``partial=``: against POT, its optimality conditions and finite differences."""

import copy
import math
import pickle

import pytest
import torch
from torch.func import grad, vmap

import otbatch
from otbatch import Grid, PointCloud, Status, solve
from otbatch.algorithm.accelerators import IterativeNewton, Newton
from otbatch.routing import route

from .helpers import FIELDS, close, read, reported, simplex, small_working_set, spy, with_gradients


@pytest.fixture(params=["torch", "numba"])
def fast_engine(request):
    """Partial transport takes no bursts, so the torch engine has only one route."""
    return request.getfixturevalue("numba") if request.param == "numba" else "torch"


@pytest.mark.cpu
@pytest.mark.parametrize("mass", [0.05, 0.6, 1.0])
def test_uniform_weights_give_the_plan_of_pot(engine, mass):
    ot = pytest.importorskip("ot")
    cost, a, b = torch.rand(7, 9), torch.full((7,), 1 / 7), torch.full((9,), 1.5 / 9)
    expected = ot.partial.entropic_partial_wasserstein(
        a.numpy(), b.numpy(), cost.numpy(), 0.1, m=mass * (1 - 1e-15), numItermax=3000
    )
    solution = solve(cost, a, b, reg=0.1, partial=mass, engine=engine)
    close(solution.plan, torch.from_numpy(expected), 1e-8)


def assert_optimal(solution, cost, a, b, reg, mass, tol):
    """The plan has the potentials' form, is feasible, and has spare room only at their level."""
    plan, f, g = (t.double() for t in (solution.plan, solution.f, solution.g))
    cost, a, b = cost.double(), a.double(), b.double()
    assert solution.converged.all()
    close(plan.sum((-2, -1)), torch.full(plan.shape[:-2], mass), tol)
    if solution.f.dtype == torch.float64:
        kernel = ((f[..., None] + g[..., None, :] - cost) / reg).exp()
        close(plan, a[..., None] * b[..., None, :] * kernel.nan_to_num(0, 0), tol)
    for sums, weights, potential in ((plan.sum(-1), a, f), (plan.sum(-2), b, g)):
        level = potential.where((weights > 0) & potential.isfinite(), -math.inf).amax(-1, True)
        is_full = potential < level - 1e-6 * (reg + level.abs())
        assert (sums - weights).clamp_min(0).sum(-1).max() < tol
        assert (sums - weights).abs().where(is_full, 0).sum(-1).max() < tol
    paid = (plan * cost).where(plan > 0, 0).sum((-2, -1))
    entropy = torch.xlogy(plan, plan / (a[..., None] * b[..., None, :]).clamp_min(1e-300))
    divergence = entropy.sum((-2, -1)) - mass + a.sum(-1) * b.sum(-1)
    close(solution.linear, paid, 10 * tol)
    close(solution.regularized, paid + reg * divergence, 10 * tol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mass", [0.1, 0.5, 0.95])
@pytest.mark.parametrize("ratio", [10, 300, 1e4])
@pytest.mark.parametrize("kind", ["random", "points", "uniform"])
@pytest.mark.slow_for(ratio=1e4)
def test_optimality_down_to_a_small_reg(fast_engine, kind, ratio, mass, dtype):
    a, b = simplex(6, 30, zeros=0.2), 2 * simplex(6, 24, zeros=0.2)
    cost = torch.rand(6, 30, 24)
    if kind != "random":
        cost = torch.cdist(torch.rand(6, 30, 2), torch.rand(6, 24, 2)) ** 2 / 2
    if kind == "uniform":
        a, b = torch.full_like(a, 1 / 30), torch.full_like(b, 1 / 24)
    cost, a, b = (t.to(dtype) for t in (cost, a, b))
    solution = solve(cost, a, b, reg=1 / ratio, partial=mass, engine=fast_engine)
    assert_optimal(solution, cost, a, b, 1 / ratio, mass, 2e-4 if dtype == torch.float32 else 1e-8)


@pytest.mark.parametrize("accelerator", [Newton, IterativeNewton])
def test_newtons_steps_finish_slow_samples(accelerator, monkeypatch):
    cost, a, b = torch.rand(4, 20, 20), simplex(4, 20), simplex(4, 20)
    finish = route.NewtonFinish(40, accelerator, accelerator, 25)
    monkeypatch.setattr(route, "_newton_finish", lambda *_: finish)
    with spy(accelerator, "propose") as steps:
        solution = solve(cost, a, b, reg=0.01, partial=0.8, engine="torch")
    assert 0 < steps.call_count < 40
    assert_optimal(solution, cost, a, b, 0.01, 0.8, 1e-8)


@pytest.mark.parametrize("far", [1e3, 1e9, math.inf])
def test_outliers_stay_where_they_are(fast_engine, far):
    cost, a, b = torch.rand(3, 12, 10), simplex(3, 12), simplex(3, 10)
    cost[:, :2], cost[:, :, 0] = far, far
    solution = solve(cost, a, b, reg=0.01, partial=0.5, engine=fast_engine)
    a, b = a * (torch.arange(12) > 1), b * (torch.arange(10) > 0)
    expected = solve(cost.clamp_max(1), a, b, reg=0.01, partial=0.5, engine=fast_engine)
    close(solution.plan, expected.plan)
    assert solution.n_iter.max() <= 2 * expected.n_iter.max()


def test_the_whole_mass_is_a_balanced_problem(engine):
    cost, a, b = torch.rand(5, 6), simplex(5).float().double(), simplex(6).float().double()
    whole, balanced = (solve(cost, a, b, reg=0.1, partial=m, engine=engine) for m in (1.0, None))
    close([whole.plan, whole.regularized], [balanced.plan, balanced.regularized], 1e-6)


def field_of(field, **options):
    def function(cost, a, b, reg, mass):
        return read(solve(cost, a, b, reg=reg, partial=mass, **options), field)

    return function


def inputs():
    return torch.rand(2, 4, 5), simplex(2, 4), 1.2 * simplex(5), *torch.tensor([0.15, 0.75])


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.slow_for(field=["f", "g", "apply_transposed", "regularized"])
def test_derivatives_of_two_orders(field):
    leaves = [t.clone().requires_grad_() for t in inputs()]
    function = field_of(field, tol=1e-13)
    spare = leaves[1] - field_of("plan")(*leaves).sum(-1) > 1e-3
    assert spare.any() and not spare.all()
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.slow_for(field=["regularized", "g", "apply_transposed"])
def test_the_reference_agrees_on_empty_bins_too(fast_engine, field):
    cost, a, b, reg, mass = inputs()
    a[0, 1] = b[2] = 0
    arguments = cost, a, b, reg, 0.7 * mass
    expected = with_gradients(field_of(field, engine="reference", tol=1e-12), *arguments)
    close(
        with_gradients(field_of(field, engine=fast_engine, tol=1e-12), *arguments), expected, 1e-6
    )


@pytest.mark.parametrize("field", ["linear", "regularized", "apply", "g"])
@pytest.mark.parametrize("kind", ["streamed", "shared", "grid"])
def test_every_form_of_a_cost(kind, field):
    x = torch.arange(12.0)[:, None] / 11
    dense = (x - x.T) ** 2
    cost = {"streamed": PointCloud(x, x), "shared": dense, "grid": Grid(12, 1 / 11)}[kind]

    def run(cost):
        return with_gradients(lambda *others: field_of(field)(cost, *others), *arguments)

    arguments = simplex(2, 12), simplex(2, 12), *torch.tensor([0.02, 0.9])
    expected = run(dense.repeat(2, 1, 1))
    with small_working_set(50 if kind == "streamed" else 2**22):
        close(run(cost), expected, 1e-6)


def test_unrolled_iterations_are_the_references():
    options = {"n_iter": 3, "tol": 0, "engine": "reference", "check": "ignore"}
    arguments = inputs()
    unrolled = with_gradients(field_of("plan", n_iter=3, unroll=True), *arguments)
    close(unrolled, with_gradients(field_of("plan", **options), *arguments))
    close(unrolled[0].sum((-2, -1)), [0.75, 0.75])


@pytest.mark.slow
def test_batch_vmap_compile_and_loop_agree():
    cost, a, masses = torch.rand(5, 6), simplex(3, 5), torch.tensor([0.2, 0.5, 0.9])

    def solved(a, mass):
        return solve(cost, a, reg=0.05, partial=mass)

    def loss(a, mass):
        return solved(a, mass).regularized + solved(a, mass).plan.square().sum((-2, -1))

    expected = torch.stack([loss(*pair) for pair in zip(a, masses.tolist(), strict=True)])
    close(loss(a, masses), expected)
    close(vmap(loss)(a, masses), expected)
    close(vmap(solved)(a, masses).linear, solved(a, masses).linear)
    close(copy.deepcopy(solved(a, masses)).plan, solved(a, masses).plan)
    per_sample = vmap(grad(loss, (0, 1)))
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    close(compiled(a, masses), per_sample(a, masses))
    assert solved(a[0], masses[:, None]).apply(torch.ones(4, 1, 1, 6, 2)).shape == (4, 3, 1, 5, 2)


@pytest.mark.parametrize("field", ["linear", "regularized", "plan", "f"])
def test_a_bad_sample_harms_no_other(engine, field):
    cost, a = torch.rand(7, 4, 5), simplex(7, 4)
    masses, reg = torch.tensor([0.5, 1.1, -1, math.nan, 0.5, 0.9, 0]), torch.tensor(0.1)
    a[4, 0], cost[5, :2] = math.nan, math.inf
    arguments = cost, a, simplex(5), reg, masses
    with reported() as causes:
        status = solve(*arguments[:3], reg=reg, partial=masses, engine=engine).status
    invalid, infeasible = Status.INVALID, Status.INFEASIBLE
    assert status.tolist() == [0, infeasible, invalid, invalid, invalid, infeasible, Status.EMPTY]
    assert set(causes) == {invalid, infeasible}
    function = field_of(field, engine=engine, check="ignore")
    values, *gradients = with_gradients(function, *arguments)
    assert values[1:6].isnan().all()
    close(values[0], function(cost[0], a[0], *arguments[2:4], masses[0]))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not any(gradients[k][1:6].any() for k in (0, 1, 4))


def test_moving_nothing_costs_only_the_entropy():
    solution = solve(torch.rand(3, 4), b=2 * simplex(4), reg=0.1, partial=0)
    assert not solution.plan.any()
    close([solution.linear, solution.regularized], [torch.tensor(0.0), torch.tensor(0.2)])


def test_a_sample_that_is_all_padding_costs_nothing():
    mass, reg = torch.tensor([0.5, 0.1], requires_grad=True)
    nothing = torch.zeros(3, dtype=torch.bool)
    solution = solve(torch.rand(3, 3), nothing, nothing, reg=reg, partial=mass)
    assert (solution.status, solution.regularized) == (Status.EMPTY, 0)
    assert torch.autograd.grad(solution.regularized, (mass, reg)) == (0, 0)


def test_wrong_arguments():
    cost = torch.rand(3, 4)
    for error, options in (
        (ValueError, {"partial": -0.1}),
        (TypeError, {"partial": True}),
        (ValueError, {"partial": 0.5, "unbalanced": 1.0}),
        (ValueError, {"partial": torch.ones(2), "a": simplex(3, 3)}),
    ):
        with pytest.raises(error, match="partial"):
            solve(cost, reg=0.1, **options)
    with pytest.raises(ValueError, match="no partial form"):
        otbatch.PointCloudLoss(0.1, partial=0.5)


@pytest.mark.parametrize("objective", ["linear", "regularized"])
def test_the_modules(objective):
    x, y, mass = torch.rand(6, 2), torch.rand(5, 2), torch.nn.Parameter(torch.tensor(0.6))
    expected = getattr(solve(PointCloud(x, y), reg=0.1, partial=0.6), objective)
    clouds = otbatch.PointCloudLoss(0.1, objective=objective, partial=mass)
    close(pickle.loads(pickle.dumps(clouds))(x, y), expected)
    clouds(x, y).backward()
    assert mass.grad > 0 and list(clouds.state_dict()) == ["partial"]
    options = {"objective": objective, "partial": 0.6, "normalize": True}
    histograms = otbatch.SinkhornLoss(PointCloud(x, y), 0.1, **options)
    close(histograms(torch.ones(6), torch.ones(5)), expected)


def test_tied_bins_of_a_side_that_moves_all_its_mass_trade_none(engine):
    """With one row, the plan is ``b`` whatever the cost."""
    cost = torch.tensor([[1.0, 1.0, 0.0, 0.5]], requires_grad=True)
    plan = solve(cost, reg=0.5, partial=1.0, engine=engine).plan
    close(torch.autograd.grad(plan[0, 0], cost)[0], torch.zeros(1, 4))
