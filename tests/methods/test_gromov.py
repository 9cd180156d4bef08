"""``gromov``: against POT, its optimality condition and finite differences."""

import math

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap

from otbatch import Status, gromov, solve

from ..helpers import close, reported, simplex, with_gradients


def distances(*shape):
    points = torch.rand(*shape, 2)
    matrix = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    return matrix / math.sqrt(2)


def graphs(*shape):
    upper = (torch.rand(*shape, shape[-1]) < 0.3).triu(1)
    return (upper | upper.mT).double()


def squares(cost_x, cost_y):
    return (cost_x[..., :, None, :, None] - cost_y[..., None, :, None, :]) ** 2


@pytest.mark.cpu
@pytest.mark.parametrize("is_fused", [False, True])
def test_the_plan_of_pot_and_its_objective(fast_engine, is_fused):
    ot = pytest.importorskip("ot")
    x, y, a, b, cross = distances(9), distances(7), simplex(9), simplex(7), torch.rand(9, 7)
    arrays, options = [t.numpy() for t in (x, y, a, b)], {"epsilon": 0.02, "tol": 1e-12}
    if is_fused:
        plan = ot.gromov.entropic_fused_gromov_wasserstein(
            cross.numpy(), *arrays, alpha=0.7, **options
        )
    else:
        plan = ot.gromov.entropic_gromov_wasserstein(*arrays, **options)
    fused = {"cross": cross, "alpha": 0.7} if is_fused else {}
    solution, plan = gromov(x, y, a, b, reg=0.02, engine=fast_engine, **fused), torch.tensor(plan)
    close(solution.plan, plan, 1e-7)
    value = torch.einsum("ijkl,ij,kl", squares(x, y), plan, plan)
    value = 0.7 * value + 0.3 * (plan * cross).sum() if is_fused else value
    close(solution.regularized, value + 0.02 * (plan * (plan / a[:, None] / b).log()).sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("make", "reg"),
    [(distances, 1e-2), (distances, 1e-3), (distances, 1e-4), (graphs, 0.03), (graphs, 1e-4)],
)
def test_the_plan_solves_its_own_linearisation(make, reg, dtype):
    x, y, a, b = (t.to(dtype) for t in (make(6, 14), make(6, 11), simplex(6, 14), simplex(6, 11)))
    solution = gromov(x, y, a, b, reg=reg)
    plan, (a, b) = solution.plan.double(), (a.double(), b.double())
    gradient = 2 * torch.einsum("sijkl,skl->sij", squares(x.double(), y.double()), plan)
    residual = (solve(gradient, a, b, reg=reg).plan - plan).abs().sum((-2, -1))
    assert residual.max() < (2e-3 if dtype == torch.float32 else 1e-6)


def objective(x, y, cross, a, b, reg, **options):
    x, y, a, b = x + x.mT, y + y.mT, 1.5 * a.softmax(-1), 1.5 * b.softmax(-1)
    return gromov(x, y, a, b, reg=reg, cross=cross, alpha=0.6, **options).regularized


def inputs():
    matrices = distances(2, 4), distances(5), torch.rand(4, 5)
    return *matrices, torch.randn(2, 4), torch.randn(5), torch.tensor(0.2)


def test_first_derivatives():
    leaves = [t.requires_grad_() for t in inputs()]
    assert torch.autograd.gradcheck(
        lambda *t: objective(*t, tol=1e-13), leaves, fast_mode=True, check_forward_ad=True
    )


@pytest.mark.parametrize("position", range(6))
def test_second_derivatives_are_refused(position):
    arguments = list(inputs())

    def function(value):
        return objective(*arguments[:position], value, *arguments[position + 1 :]).sum()

    point = arguments[position]
    for second in (hessian(function), jacrev(jacrev(function)), jacrev(jacfwd(function))):
        with pytest.raises(NotImplementedError, match="only first"):
            second(point)


def test_a_padded_batch_is_its_graphs_one_by_one(fast_engine):
    sizes, x, y = [(6, 4), (3, 5), (0, 0)], distances(3, 6), distances(3, 5)
    a, b = (torch.arange(n) < torch.tensor(sizes)[:, k, None] for k, n in enumerate((6, 5)))
    x[1, 3:], x[1, :, 4], y[0, 4] = math.nan, math.inf, 1e200

    def run(x, y, *masks):
        return gromov(x, y, *masks, reg=0.02, engine=fast_engine)

    whole = run(x, y, a, b)
    _, in_x, in_y = with_gradients(lambda x, y: run(x, y, a, b).regularized, x, y)
    assert in_x.isfinite().all() and in_y.isfinite().all() and not in_x[1, 3:].any()
    for k, (n, m) in enumerate(sizes):
        own = run(x[k, :n, :n], y[k, :m, :m])
        close([whole.regularized[k], whole.plan[k, :n, :m]], [own.regularized, own.plan])
    assert not whole.plan[1, 3:].any() and not whole.plan.requires_grad


def test_batch_vmap_and_compile_agree():
    x, y = distances(3, 6), distances(5)

    def solved(x):
        return gromov(x, y, reg=0.02)

    def loss(x):
        return solved(x).regularized.sum()

    close(list(vmap(solved)(x)), list(solved(x)))
    compiled = torch.compile(vmap(grad(loss)), fullgraph=True, backend="aot_eager")
    close(compiled(x), grad(loss)(x))


def test_a_bad_sample_harms_no_other(fast_engine):
    x, y, a, cross = distances(6, 5), distances(4), simplex(6, 5), torch.rand(6, 5, 4)
    x[1, 0, 1] += 0.1
    x[2, 0, 0], a[3, 0], cross[4, 0], cross[5, 0, 0] = math.inf, math.nan, math.inf, math.inf

    def run(x, y, a, cross):
        return gromov(x, y, a, reg=0.05, cross=cross, engine=fast_engine)

    with reported() as causes:
        solution = run(x, y, a, cross)
        _, *gradients = with_gradients(lambda *t: run(*t).regularized, x, y, a, cross)
    assert solution.status.tolist() == [0, *[Status.INVALID] * 3, Status.INFEASIBLE, 0]
    assert set(causes) == {Status.INVALID, Status.INFEASIBLE}
    assert solution.regularized[1:5].isnan().all() and solution.plan[5, 0, 0] == 0
    assert all(gradient.isfinite().all() for gradient in gradients)
    close(solution.regularized[0], run(x[0], y, a[0], cross[0]).regularized)


def test_too_few_rounds_are_reported():
    with reported() as causes:
        solution = gromov(distances(8), distances(8), reg=0.005, n_iter=2)
    assert causes == [Status.NOT_CONVERGED]
    assert not solution.converged and solution.n_iter == 2


def test_boolean_and_half_matrices():
    x, y = graphs(7), graphs(6)
    expected = gromov(x, y, reg=0.2)
    close(gromov(x.bool(), y.long(), reg=0.2).plan, expected.plan)
    half = gromov(x.half(), y.half(), reg=0.2)
    assert half.regularized.dtype == torch.float32
    close(half.regularized, expected.regularized, 1e-5)


@pytest.mark.parametrize(
    "wrong",
    [
        {"cost_x": torch.rand(3, 4)},
        {"cost_y": [[0.0]]},
        {"cross": torch.rand(4, 3)},
        {"alpha": 2},
        {"engine": "reference"},
        {"a": torch.rand(4)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} "):
        gromov(**{"cost_x": distances(3), "cost_y": distances(4), "reg": 0.1, **wrong})
