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


def directed(*shape):
    return (torch.rand(*shape, shape[-1]) < 0.3).double()


def between(points):
    return (points[:, None] - points).norm(dim=-1)


def line(n):
    return between(torch.linspace(0, 1, n)[:, None])


def circle(n):
    angles = torch.arange(n) * 2 * math.pi / n
    apart = between(torch.stack([angles.cos(), angles.sin()], -1))
    return apart / apart.max()


def adjacency(edges):
    starts, ends = torch.tensor(edges).T
    matrix = torch.zeros(2 * [int(max(starts.max(), ends.max())) + 1])
    matrix[starts, ends] = matrix[ends, starts] = 1
    return matrix


def path_lengths(edges):
    lengths = (1 / adjacency(edges)).fill_diagonal_(0)
    for k in range(len(lengths)):
        lengths = lengths.minimum(lengths[:, k, None] + lengths[k])
    return lengths


def ring(n, first=0):
    return [(first + i, first + (i + 1) % n) for i in range(n)]


def binary_tree(n):
    return [((i - 1) // 2, i) for i in range(1, n)]


def torus(n, m):
    cells = [(i, j) for i in range(n) for j in range(m)]
    down = [(i * m + j, (i + 1) % n * m + j) for i, j in cells]
    return down + [(i * m + j, i * m + (j + 1) % m) for i, j in cells]


BIPHENYL = ring(6) + ring(6, 6) + [(0, 6)]
GRAPHS = {
    "ring": ring(17),
    "tree": binary_tree(31),
    "grid": [(i, j) for i, j in torus(4, 5) if i < j],
    "torus": torus(4, 5),
    "complete bipartite": [(i, j) for i in range(4) for j in range(4, 9)],
    "regular bipartite": ring(14) + [(i, (i + 5) % 14) for i in range(0, 14, 2)],
    "biphenyl": BIPHENYL,
    "cubane": ring(4) + ring(4, 4) + [(i, i + 4) for i in range(4)],
    "coronene": ring(6) + ring(18, 6) + [(i, 6 + 3 * i) for i in range(6)],
}


def relabelled(cost, count):
    orders = [torch.randperm(len(cost)) for _ in range(count)]
    return torch.stack([cost[order][:, order] for order in orders])


def squares(cost_x, cost_y):
    return (cost_x[..., :, None, :, None] - cost_y[..., None, :, None, :]) ** 2


def distortion_of(plan, cost_x, cost_y):
    plan, all_squares = plan.double(), squares(cost_x.double(), cost_y.double())
    return torch.einsum("...ijkl,...ij,...kl", all_squares, plan, plan)


def entropy_of(plan):
    plan = plan.double()
    independent = plan.sum(-1, keepdim=True) * plan.sum(-2, keepdim=True)
    return torch.xlogy(plan, plan / independent).sum((-2, -1))


def plan_of_pot(x, y, reg, **options):
    ot = pytest.importorskip("ot")
    arrays = x.double().numpy(), y.double().numpy()
    return torch.tensor(ot.gromov.entropic_gromov_wasserstein(*arrays, epsilon=reg, **options))


@pytest.mark.cpu
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("asymmetry", [0, 0.2])
@pytest.mark.slow_for(fast_engine="torch")
def test_the_plan_of_pot_from_its_start(fast_engine, asymmetry, is_fused):
    ot = pytest.importorskip("ot")
    x, y = (distances(n) + asymmetry * torch.rand(n, n) for n in (9, 7))
    a, b, cross = simplex(9), simplex(7), torch.rand(9, 7)
    arrays, options = [t.numpy() for t in (x, y, a, b)], {"epsilon": 0.02, "tol": 1e-12}
    if is_fused:
        plan = ot.gromov.entropic_fused_gromov_wasserstein(
            cross.numpy(), *arrays, alpha=0.7, **options
        )
    else:
        plan = ot.gromov.entropic_gromov_wasserstein(*arrays, **options)
    fused, plan = {"cross": cross, "alpha": 0.7} if is_fused else {}, torch.tensor(plan)
    solution = gromov(x, y, a, b, reg=0.02, init=a[:, None] * b, engine=fast_engine, **fused)
    close(solution.plan, plan, 1e-7)
    distortion = distortion_of(plan, x, y)
    distortion = 0.7 * distortion + 0.3 * (plan * cross).sum() if is_fused else distortion
    close(solution.distortion, distortion)
    close(solution.regularized, distortion + 0.02 * entropy_of(plan))


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.slow
def test_no_worse_than_pot_in_float64(dtype, is_mirrored):
    x, y = line(10).expand(6, 10, 10) if is_mirrored else distances(6, 10), distances(6, 8)
    plans = torch.stack([plan_of_pot(*pair, 0.02) for pair in zip(x, y, strict=True)])
    expected = distortion_of(plans, x, y) + 0.02 * entropy_of(plans)
    assert (gromov(x.to(dtype), y.to(dtype), reg=0.02).regularized <= expected + 1e-7).all()


@pytest.mark.cpu
def test_a_shuffled_line_gets_the_minimum_that_pot_reaches_from_the_true_match(fast_engine):
    x = line(50)
    plan = plan_of_pot(x, x, 0.005, G0=torch.eye(50).numpy() / 50, tol=1e-6)
    expected = distortion_of(plan, x, x) + 0.005 * entropy_of(plan)
    solution = gromov(x.float(), relabelled(x, 1)[0].float(), reg=0.005, engine=fast_engine)
    close(solution.regularized, expected, 1e-6)
    close(expected, 0.0123, 5e-5)


def check_that_copies_are_matched(cost, reg, **options):
    """The relabelling has no distortion and the entropy ``log n``, which bounds the minimum."""
    copies = relabelled(cost, 3)
    solution = gromov(cost.float(), copies.float(), reg=reg, **options)
    value = distortion_of(solution.plan, cost, copies) + reg * entropy_of(solution.plan)
    close(solution.regularized, value, 1e-6)
    assert (value <= reg * math.log(len(cost)) + 1e-6).all()


def test_a_shuffled_circle_is_matched(fast_engine):
    check_that_copies_are_matched(circle(30), 0.002, engine=fast_engine)


def test_a_shuffled_binary_tree_is_matched(fast_engine):
    check_that_copies_are_matched(path_lengths(binary_tree(15)), 0.01, engine=fast_engine)


@pytest.mark.parametrize("cost_of", [adjacency, path_lengths])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_shuffled_symmetric_graph_is_matched(name, cost_of):
    check_that_copies_are_matched(cost_of(GRAPHS[name]), 0.003)


def test_copies_are_matched_on_a_fixed_budget():
    check_that_copies_are_matched(adjacency(ring(12)), 0.003, n_iter=3, tol=0, check="ignore")


def test_a_directed_graph_gets_its_relabelling(fast_engine):
    x, order = directed(12).float(), torch.randperm(12)
    solution = gromov(x, x[order][:, order], reg=0.01, engine=fast_engine)
    assert solution.plan.argmax(-2).equal(order)
    close(solution.regularized, 0.01 * math.log(12), 1e-5)


def test_the_direction_of_a_ring_is_kept():
    check_that_copies_are_matched(torch.eye(9).roll(1, 1), 0.003)


def test_a_molecule_with_weights_and_elements_is_matched():
    x, order = adjacency(BIPHENYL), torch.randperm(12)
    elements = torch.zeros(12).index_fill(0, torch.tensor([2, 10]), 1)
    a = torch.ones(12).index_fill(0, torch.tensor([1, 7]), 2) / 14
    cross = (elements[:, None] != elements[order]).double()
    solution = gromov(x, x[order][:, order], a, a[order], reg=0.001, cross=cross, alpha=0.9)
    assert solution.distortion < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("make", [line, circle])
def test_a_start_on_a_saddle_point_is_left(make, dtype):
    x = make(12).to(dtype)
    blend = torch.eye(12) + torch.eye(12).flip(0) if make is line else torch.ones(12, 12)
    assert gromov(x, x, reg=0.005, init=blend).regularized <= 0.005 * math.log(12)


@pytest.mark.parametrize("start", [0.003, 0.5])
def test_a_small_step_far_from_the_minimum_does_not_stop(start):
    """Between pairs of points, a whole step takes the plan's correlation r to tanh(r / reg)."""
    x, signs = 1 - torch.eye(2).float(), 2 * torch.eye(2) - 1
    expected = start
    for _ in range(2000):
        expected = math.tanh(expected / 0.99)
    plan = gromov(x, x, reg=0.99, init=1 + start * signs).plan
    close((plan * signs).sum(), expected, 1e-3)


def test_a_drift_along_the_rotations_of_a_circle_is_no_failure():
    assert gromov(circle(20), circle(31), reg=0.005, n_iter=200).converged


def test_init_chooses_the_minimum():
    identity = torch.eye(8, dtype=torch.bool)
    starts = torch.stack([identity, identity.flip(0)])
    plans = gromov(line(8), line(8), reg=0.005, init=starts).plan
    assert plans.argmax(-1).equal(starts.int().argmax(-1))


@pytest.mark.parametrize("make", [distances, graphs])
def test_a_result_as_init_is_kept(make):
    x, y = make(4, 9), make(4, 7)
    cold = gromov(x, y, reg=0.02)
    warm = gromov(x, y, reg=0.02, init=cold)
    close(warm.plan, cold.plan, 1e-7)
    assert warm.n_iter.max() <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("make", "reg"),
    [
        *[(distances, reg) for reg in (1e-2, 1e-3, 1e-4)],
        *[(graphs, reg) for reg in (0.03, 1e-4)],
        (directed, 0.01),
    ],
)
@pytest.mark.slow_for(reg=1e-4)
def test_the_plan_solves_its_own_linearisation(make, reg, dtype):
    x, y, a, b = (t.to(dtype) for t in (make(6, 14), make(6, 11), simplex(6, 14), simplex(6, 11)))
    solution = gromov(x, y, a, b, reg=reg)
    plan, (a, b) = solution.plan.double(), (a.double(), b.double())
    gradient = grad(lambda plan: distortion_of(plan, x, y).sum())(plan)
    residual = (solve(gradient, a, b, reg=reg).plan - plan).abs().sum((-2, -1))
    assert residual.max() < (2e-3 if dtype == torch.float32 else 1e-6)


def objective(x, y, cross, a, b, reg, alpha, **options):
    a, b = 1.5 * a.softmax(-1), 1.5 * b.softmax(-1)
    return gromov(x, y, a, b, reg=reg, cross=cross, alpha=alpha, **options).regularized


def inputs():
    matrices = torch.rand(2, 4, 4), torch.rand(5, 5), torch.rand(4, 5)
    return *matrices, torch.randn(2, 4), torch.randn(5), torch.tensor(0.2), torch.tensor(0.6)


def test_first_derivatives():
    leaves = [t.requires_grad_() for t in inputs()]
    assert torch.autograd.gradcheck(
        lambda *t: objective(*t, tol=1e-13), leaves, fast_mode=True, check_forward_ad=True
    )


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_the_gradient_in_alpha_at_the_ends_of_its_range(alpha):
    x, y, cross, alpha = distances(5), distances(4), torch.rand(5, 4), torch.tensor(alpha)
    solution = gromov(x, y, reg=0.05, cross=cross, alpha=alpha.requires_grad_())
    solution.regularized.backward()
    close(alpha.grad, distortion_of(solution.plan, x, y) - (solution.plan * cross).sum())


@pytest.mark.parametrize("position", range(7))
def test_second_derivatives_are_refused(position):
    arguments = list(inputs())

    def function(value):
        return objective(*arguments[:position], value, *arguments[position + 1 :]).sum()

    point = arguments[position]
    for second in (hessian(function), jacrev(jacrev(function)), jacrev(jacfwd(function))):
        with pytest.raises(NotImplementedError, match="only first"):
            second(point)


@pytest.mark.slow_for(fast_engine="torch")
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


@pytest.mark.slow
def test_batch_vmap_and_compile_agree():
    x, y = distances(3, 6), distances(5)

    def solved(x):
        return gromov(x, y, reg=0.02)

    def loss(x):
        return solved(x).regularized.sum()

    close(list(vmap(solved)(x)), list(solved(x)))
    compiled = torch.compile(vmap(grad(loss)), fullgraph=True, backend="aot_eager")
    close(compiled(x), grad(loss)(x))


def test_alpha_and_init_are_batched_mapped_and_compiled():
    x, y, cross = distances(6), distances(5), torch.rand(6, 5)
    alphas, starts = torch.tensor([0.3, 0.9, 1.0]), torch.rand(3, 6, 5)

    def loss(alpha, init):
        return gromov(x, y, reg=0.02, cross=cross, alpha=alpha, init=init).regularized

    loop = [loss(float(alpha), init) for alpha, init in zip(alphas, starts, strict=True)]
    close([loss(alphas, starts), vmap(loss)(alphas, starts)], 2 * [torch.stack(loop)])
    compiled = torch.compile(vmap(grad(loss)), fullgraph=True, backend="aot_eager")
    close(compiled(alphas, starts), grad(lambda t: loss(t, starts).sum())(alphas))


def test_a_bad_alpha_or_init_harms_no_other_sample():
    x, y, cross = distances(5), distances(4), torch.rand(5, 4)
    alphas, starts = torch.tensor([0.5, 1.5, math.nan, 0.5, 0.5]), torch.rand(5, 5, 4)
    starts[3, 0, 0], starts[4, 0, 0] = -1, math.nan

    def run(x, alpha, init=starts):
        return gromov(x, y, reg=0.05, cross=cross, alpha=alpha, init=init, check="ignore")

    assert run(x, alphas).status.tolist() == [0, *[Status.INVALID] * 4]
    in_x, in_alphas = grad(lambda *t: run(*t).regularized.sum(), (0, 1))(x, alphas)
    close(in_x, grad(lambda x: run(x, 0.5, starts[0]).regularized)(x))
    assert not in_alphas[1:].any()


def test_a_bad_sample_harms_no_other(fast_engine):
    x, y, a, cross = distances(6, 5), distances(4), simplex(6, 5), torch.rand(6, 5, 4)
    x[1, 0, 1] = math.nan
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


def test_too_few_iterations_are_reported_with_the_objective_of_their_plan():
    x, y = graphs(8), graphs(8)
    with reported() as causes:
        solution = gromov(x, y, reg=0.005, n_iter=2)
    plan = solution.plan
    close(solution.regularized, distortion_of(plan, x, y) + 0.005 * entropy_of(plan))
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
        {"init": torch.rand(4, 3)},
        {"engine": "reference"},
        {"a": torch.rand(4)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} "):
        gromov(**{"cost_x": distances(3), "cost_y": distances(4), "reg": 0.1, **wrong})
