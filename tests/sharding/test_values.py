"""With a group, every field and gradient is that of one process."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist

import otbatch
from otbatch import PointCloud, divergence, normalize, solve
from otbatch.algorithm import torch_engine
from otbatch.algorithm.accelerators import Newton
from otbatch.costs.float32 import Float32Factored, Float32Stored
from otbatch.costs.sparse import Sparse

from ..helpers import close, simplex, small_working_set, spy, without_bursts
from .parts import compare, own_rows

pytestmark = pytest.mark.cpu

N, M = 10, 7
MODES = {
    "balanced": {"tol": 1e-11},
    "unbalanced": {"tol": 1e-11, "unbalanced": 0.7},
    "soft columns": {"tol": 1e-11, "unbalanced": (math.inf, 0.5)},
    "unrolled": {"unroll": True, "n_iter": 4},
    "unrolled unbalanced": {"unroll": True, "n_iter": 3, "unbalanced": (0.4, 2.0)},
}


def squared_distances(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def problem(kind, n=N, m=M):
    """The inputs, as ``compare`` takes them, and the cost of those."""
    inputs = {
        "a": (simplex(3, n, zeros=0.2), -1),
        "b": (simplex(3, m, zeros=0.2), None),
        "reg": (torch.tensor(0.1), None),
    }
    if kind in ("dense", "shared"):
        batch = (3,) if kind == "dense" else ()
        return {**inputs, "x": (torch.rand(*batch, n, m), -2)}, lambda x: x
    points = {"x": (torch.rand(3, n, 2), -2), "y": (torch.rand(m, 2), None)}
    metric = squared_distances if kind == "callable" else kind
    return {**inputs, **points}, lambda x, y: PointCloud(x, y, metric)


def fields(solution, on_rows, on_columns):
    return {
        "linear": (solution.linear, None),
        "regularized": (solution.regularized, None),
        "plan": (solution.plan, -2),
        "log_plan": (solution.log_plan, -2),
        "f": (solution.f, -1),
        "g": (solution.g, None),
        "apply": (solution.apply(on_columns), -2),
        "apply, transposed": (solution.apply(on_rows, transpose=True), None),
        "status": (solution.status, None),
    }


def check_fields(kind, mode, division, working_set=None, engine="torch"):
    inputs, cost_of = problem(kind)
    inputs.update(on_rows=(torch.rand(N, 2), -2), on_columns=(torch.rand(M, 2), None))

    def run(group, a, b, reg, on_rows, on_columns, **tensors):
        options = {**MODES[mode], "engine": engine if group else "torch", "group": group}
        return fields(solve(cost_of(**tensors), a, b, reg=reg, **options), on_rows, on_columns)

    with small_working_set(working_set) if working_set else contextlib.nullcontext():
        compare(run, inputs, own_rows(N, division))


# How a cost is divided does not depend on the mode. So each kind and each mode comes twice.
@pytest.mark.parametrize(
    ("kind", "mode", "division"),
    [
        ("dense", "balanced", "uneven"),
        ("shared", "unbalanced", "empty"),
        ("sqeuclidean", "soft columns", "uneven"),
        ("cosine", "unrolled", "empty"),
        ("callable", "unrolled unbalanced", "uneven"),
        pytest.param("dense", "unrolled unbalanced", "empty", marks=pytest.mark.slow),
        pytest.param("shared", "unrolled", "uneven", marks=pytest.mark.slow),
        pytest.param("sqeuclidean", "balanced", "empty", marks=pytest.mark.slow),
        pytest.param("cosine", "unbalanced", "uneven", marks=pytest.mark.slow),
        pytest.param("callable", "soft columns", "empty", marks=pytest.mark.slow),
    ],
)
def test_every_field_and_its_gradients(world, kind, mode, division):
    world(check_fields, kind, mode, division)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["dense", "euclidean"])
@pytest.mark.slow
def test_when_only_one_rank_outgrows_the_working_set(pair, kind, mode):
    pair(check_fields, kind, mode, "uneven", 4 * M)


def check_tuned_passes():
    with spy(Sparse, "sums") as passes:
        check_fields("sqeuclidean", "balanced", "empty", 4 * M, "auto")
    assert passes.called


@pytest.mark.slow
def test_large_clouds_run_on_the_tuned_passes(pair, numba):
    pair(check_tuned_passes)


def check_float32(kind, form):
    inputs, cost_of = problem(kind, 40, 30)
    inputs = {name: (t.float(), dim) for name, (t, dim) in inputs.items()}
    if kind == "dense":  # only the last rank's costs are too large for float32 exponents
        inputs["x"][0][:, -1] += 100

    def run(group, a, b, reg, **tensors):
        solution = solve(cost_of(**tensors), a, b, reg=reg, engine="torch", tol=1e-5, group=group)
        return {name: (getattr(solution, name), None) for name in ("linear", "regularized")}

    with without_bursts(), spy(form, "logsumexp") as iterations:
        compare(run, inputs, own_rows(40, "uneven" if kind == "dense" else "empty"), 1e-5, 1e-3)
    assert iterations.call_count >= 2  # with the group, and without


@pytest.mark.parametrize(
    ("kind", "form"),
    [("dense", Float32Stored), ("sqeuclidean", Float32Stored), ("shared", Float32Factored)],
)
def test_float32_products(world, kind, form):
    world(check_float32, kind, form)


def check_divergence(kind, mode, division):
    inputs, cost_of = problem(kind, N, N if kind == "shared" else M)
    if kind == "shared":
        points = torch.rand(N, 2)
        inputs["x"] = squared_distances(points, points), -2

    def run(group, a, b, reg, **tensors):
        options = {**MODES[mode], "engine": "torch", "group": group}
        return {"divergence": (divergence(cost_of(**tensors), a, b, reg=reg, **options), None)}

    compare(run, inputs, own_rows(N, division))


@pytest.mark.parametrize(
    ("kind", "mode", "division"),
    [
        ("shared", "balanced", "empty"),
        ("sqeuclidean", "unbalanced", "uneven"),
        ("callable", "unrolled", "uneven"),
        pytest.param("sqeuclidean", "balanced", "empty", marks=pytest.mark.slow),
        pytest.param("callable", "soft columns", "empty", marks=pytest.mark.slow),
        pytest.param("shared", "unrolled unbalanced", "uneven", marks=pytest.mark.slow),
    ],
)
def test_the_divergence(world, kind, mode, division):
    world(check_divergence, kind, mode, division)


def check_normalize(weights, n_iter, division):
    inputs = {"scores": (3 * torch.randn(2, N, M), -2), "temperature": (torch.tensor(0.7), None)}
    if weights == "masks":
        inputs.update(a=(torch.rand(2, N) > 0.3, -1), b=(torch.rand(2, M) > 0.3, None))
    elif weights == "sums":
        inputs.update(a=(3 * simplex(2, N), -1), b=(3 * simplex(2, M), None))
    elif weights == "padding":  # the second column has scores on one rank only, and stays
        scores, lowest = inputs["scores"][0], torch.finfo(torch.float64).min
        scores[0, :4], scores[1, :, 0], scores[1, 2:, 1] = lowest, lowest, -math.inf

    def run(group, **tensors):
        options = {"n_iter": n_iter, "engine": "torch", "group": group}
        return {str(log): (normalize(**tensors, log=log, **options), -2) for log in (False, True)}

    compare(run, inputs, own_rows(N, division), 1e-6)


@pytest.mark.parametrize(
    ("n_iter", "division"),
    [
        (1, "uneven"),
        (3, "empty"),
        (None, "uneven"),
        pytest.param(200, "empty", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("weights", ["none", "masks", "sums", "padding"])
def test_normalize(world, weights, n_iter, division):
    world(check_normalize, weights, n_iter, division)


def check_uniform_weights(division):
    def run(group, cost, mask):
        losses = (solve(cost, a, reg=0.1, engine="torch", group=group) for a in (None, mask))
        return {str(k): (solution.linear, None) for k, solution in enumerate(losses)}

    inputs = {"cost": (torch.rand(N, M), -2), "mask": (torch.rand(4, N) > 0.5, -1)}
    compare(run, inputs, own_rows(N, division))


@pytest.mark.parametrize("division", ["uneven", "empty"])
def test_no_weights_and_masks_are_uniform_over_all_ranks(world, division):
    world(check_uniform_weights, division)


def check_hard_costs(name):
    cost, reg, rows = torch.rand(3, 30, 30), 0.02, own_rows(30)
    if name == "sharp":
        reg = 5e-4
    elif name == "offsets":
        cost[:, 20:] += 1e4
    else:  # the first rank has no partner for half of the columns
        cost[:, :15, 15:] = {"masked": 1e9, "forbidden": math.inf}[name]
        cost[:, 15:, :15] += 1e9
    with without_bursts():  # which ranks do not take
        expected = solve(cost, reg=reg, engine="torch")
    with spy(Newton, "__init__") as newton:
        actual = solve(cost[:, rows], reg=reg, group=dist.group.WORLD)
    assert newton.called == (name == "sharp")
    close(actual.regularized, expected.regularized)
    close(actual.plan, expected.plan[:, rows])
    assert actual.n_iter.max() <= 1.5 * expected.n_iter.max()


@pytest.mark.parametrize("name", ["sharp", "offsets", "masked", "forbidden"])
def test_hard_costs_take_about_the_iterations_of_one_process(world, name):
    world(check_hard_costs, name)


def check_warm_start(options):
    cost, rows = torch.rand(N, M) + 50 * torch.arange(N)[:, None], own_rows(N, "empty")
    results = []
    for own, group in ((cost, None), (cost[rows], dist.group.WORLD)):
        with without_bursts():  # which ranks do not take
            first = solve(own, reg=0.05, engine="torch", group=group)
            results.append(solve(own, reg=0.06, init=first, engine="torch", group=group, **options))
    close(results[1].plan, results[0].plan[rows])
    assert results[1].n_iter == results[0].n_iter


@pytest.mark.parametrize("options", [{}, {"unroll": True, "n_iter": 2}], ids=str)
def test_a_warm_start(world, options):
    world(check_warm_start, options)


def check_compiled():
    def loss(x, y, group):
        solution = solve(PointCloud(2 * x, y), reg=0.1, engine="torch", group=group)
        return solution.linear + otbatch.PointCloudLoss(0.1, engine="torch", group=group)(x, y)

    def run(group, x, y):
        function = torch.compile(loss, backend="aot_eager") if group else loss
        return {"loss": (function(x, y, group), None)}

    inputs = {"x": (torch.rand(N, 2), -2), "y": (torch.rand(M, 2), None)}
    compare(run, inputs, own_rows(N))
    torch.compiler.reset()
    with pytest.raises(Exception, match="group_needs_a_graph_break"):
        whole = torch.compile(loss, backend="eager", fullgraph=True)
        whole(torch.rand(N, 2), torch.rand(M, 2), dist.group.WORLD)


@pytest.mark.slow
def test_compiled_code_leaves_its_graph_for_the_call(pair):
    pair(check_compiled)


def _a_rank_with_only_light_rows():
    rank = dist.get_rank()
    cost, b = torch.rand(2, 2, 3).float(), torch.tensor([0.5, 0.5, 1e-20]).float()
    a = torch.full((2,), (0.5, 1e-20)[rank]).float()
    with spy(torch_engine, "solve") as solved:
        solve(cost, a, b, reg=0.1, engine="torch", group=dist.group.WORLD)
    assert [call.args[0].in_float32 for call in solved.call_args_list] == [True, False]


def test_light_bins_on_both_sides_get_float64_if_one_rank_has_all_the_light_rows(pair):
    pair(_a_rank_with_only_light_rows)
