"""Every rank gets the same status, warning or error, and the group stays usable."""

import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import otbatch
from otbatch import PointCloud, Status, divergence, normalize, solve

from ..helpers import close, reported, simplex, small_working_set, spy
from .parts import own_rows

pytestmark = pytest.mark.cpu


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def across(function, *arguments, **options):
    return function(*arguments, group=dist.group.WORLD, **options)


def check_statuses(options):
    cost, a, rows = torch.rand(8, 10, 6), simplex(8, 10), own_rows(10, "empty")
    cost[1, -1, 0] = math.nan
    cost[2, 0] = math.inf
    cost[3, :, 2] = math.inf
    cost[4, :-1, 2] = math.inf  # only the last rank can feed this column
    a[4] = 0.5 * a[4] + 0.5 * (torch.arange(10) == 9)
    a[5, -1] = -0.1
    a[6] = 0
    a[7] *= 2
    outcomes = []
    for own, group in ((slice(None), None), (rows, dist.group.WORLD)):
        leaf = cost[:, own].clone().requires_grad_()
        with reported() as causes:
            solution = solve(leaf, a[:, own], reg=0.1, engine="torch", group=group, **options)
        solution.regularized.nansum().backward()
        outcomes.append((solution, causes, leaf.grad))
    (whole, causes, gradient), (part, own_causes, own_gradient) = outcomes
    assert Status.INVALID in causes
    assert own_causes == causes
    assert part.status.tolist() == whole.status.tolist()
    close(part.linear.nan_to_num(-1), whole.linear.nan_to_num(-1))
    close(part.plan.nan_to_num(-1), whole.plan[:, rows].nan_to_num(-1))
    close(own_gradient, dist.get_world_size() * gradient[:, rows])

    with pytest.raises(otbatch.OTError) as error:
        across(solve, cost[:, rows], a[:, rows], reg=0.1, check="raise", **options)
    assert error.value.samples == [(5,)] and "negative weight" in str(error.value)


@pytest.mark.parametrize(
    "options", [{}, {"unbalanced": 1.0}, {"unroll": True, "n_iter": 3}], ids=str
)
def test_a_bad_row_on_one_rank_has_the_same_status_on_all(world, options):
    world(check_statuses, options)


def check_bad_scores_and_points():
    scores, x, y = torch.rand(2, 4, 3), torch.rand(2, 4, 2), torch.rand(5, 2)
    if is_last():
        scores[0, 0, 0] = x[0, 0, 0] = math.nan
    matrix = across(normalize, scores)
    assert matrix[0].isnan().all() and matrix[1].isfinite().all()
    with reported() as causes:
        losses = across(divergence, PointCloud(x, y), reg=0.1)
    assert set(causes) == {Status.INVALID}
    assert losses.isnan().tolist() == [True, False]


def test_a_nan_reaches_every_rank_and_no_other_sample(world):
    world(check_bad_scores_and_points)


def check_asymmetry():
    points = torch.rand(10, 2)
    cost = torch.cdist(points, points).repeat(4, 1, 1)
    cost[1, 0, 9] += 0.01
    cost[2, 0, 9] = math.inf
    cost[3, 0, 9] = cost[3, 9, 0] = math.inf
    losses = across(divergence, cost[:, own_rows(10)], reg=0.1, check="ignore")
    assert losses.isnan().tolist() == [False, True, True, False]
    with pytest.raises(ValueError, match=r"shape \(9, 10\).*square"):
        across(divergence, cost[0, own_rows(9)], reg=0.1)


def test_a_divergence_sees_an_asymmetry_between_ranks(world):
    world(check_asymmetry)


def check_disagreements():
    cost, x, y = torch.rand(4, 6), torch.rand(4, 2), torch.rand(6, 2)
    usual = {"cost": cost, "reg": 0.1}
    differences = [
        ("number of columns", {"cost": cost[:, :5]}),
        ("batch shape", {"cost": cost.expand(2, 4, 6)}),
        ("dtype", {"cost": cost.float()}),
        ("requires grad", {"cost": cost.clone().requires_grad_()}),
        ("n_iter", {"n_iter": 50}),
        ("tol", {"tol": 1e-3}),
        ("values of reg", {"reg": 0.2}),
        ("values of b", {"b": simplex(6)}),
        ("whether a holds weights", {"a": simplex(4)}),
        ("init", {"init": (torch.zeros(4), torch.zeros(6))}),
        ("does not fit the cost", {"b": simplex(5)}),
        ("reg is -1", {"reg": -1}),
    ]
    for words, own in differences:
        with pytest.raises(ValueError, match=words):
            across(solve, **{**usual, **own} if is_last() else usual)
    with pytest.raises(ValueError, match="values of y"):
        across(solve, PointCloud(x, y + is_last()), reg=0.1)
    with pytest.raises(ValueError, match="the call"):
        across(divergence if is_last() else solve, PointCloud(x, y), reg=0.1)
    with pytest.raises(ValueError, match="scores has shape"):
        across(normalize, cost[0] if is_last() else cost)
    with pytest.raises(ValueError, match="target has shape"):
        across(otbatch.SinkhornLoss, cost, 0.1)(simplex(4), simplex(6 - is_last()))
    with pytest.raises(ValueError, match="coordinates"):
        across(otbatch.PointCloudLoss, 0.1)(x[:, : 2 - is_last()], y)

    solution = across(solve, **usual)
    with pytest.raises(ValueError, match="reading plan"):
        getattr(solution, "plan" if is_last() else "linear")
    with pytest.raises(ValueError, match="values"):
        solution.apply(y + is_last())
    assert solution.linear.isfinite()
    if is_last():
        cost.add_(1)
    with pytest.raises((RuntimeError, ValueError), match="changed in place"):
        _ = solution.plan
    with pytest.raises(ValueError, match="disagree on b"):
        across(normalize, cost, b=torch.full((6,), 1 / 6) if is_last() else None, n_iter=None)
    assert across(solve, cost, reg=torch.tensor(0.1).expand(1)).converged

    # Padding may hold anything.
    y[0] = dist.get_rank()
    assert across(solve, PointCloud(x, y), b=torch.arange(6) > 0, reg=0.1).converged


def test_ranks_that_disagree_all_raise(world):
    world(check_disagreements)


def check_refusals():
    cost = torch.rand(4, 6, requires_grad=True)

    def loss(cost):
        return across(solve, cost, reg=0.1).linear

    with pytest.raises(NotImplementedError, match="Grid"):
        across(solve, otbatch.Grid((4,)), reg=1.0)
    with pytest.raises(NotImplementedError, match="reference"):
        across(solve, cost, reg=1.0, engine="reference")
    for transform in (torch.func.vmap, torch.func.grad):
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            transform(loss)(cost[None])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        loss(forward_ad.make_dual(cost, cost))
    (gradient,) = torch.autograd.grad(loss(cost), cost, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        gradient.square().sum().backward()

    saved = pickle.dumps(across(solve, cost, reg=0.1))
    assert pickle.loads(saved).linear == loss(cost)
    return saved


def test_what_is_not_covered_says_so(pair):
    solution = pickle.loads(pair(check_refusals)[0])
    with pytest.raises(RuntimeError, match="in another process"):
        _ = solution.plan


def test_group_must_be_a_group():
    with pytest.raises(TypeError, match="group is a int"):
        solve(torch.rand(2, 2), reg=1.0, group=-100)
    with pytest.raises(TypeError, match="group is a str"):
        otbatch.PointCloudLoss(1.0, group="world")


def check_subgroups():
    cost, groups = torch.rand(6, 5), [dist.new_group(ranks) for ranks in ([0, 2], [1])]
    rank = dist.get_rank()
    rows = (slice(2), slice(None), slice(2, None))[rank]
    solution = solve(cost[rows], reg=0.1, engine="torch", group=groups[rank == 1])
    close(solution.plan, solve(cost, reg=0.1, engine="torch").plan[rows])


@pytest.mark.slow
def test_subgroups_work_apart(worlds):
    worlds[3](check_subgroups)


def messages(call, n_iter):
    """The size of each collective in a call."""
    sizes, real = [], dist.all_reduce

    def all_reduce(tensor, *arguments):
        sizes.append(tensor.numel())
        return real(tensor, *arguments)

    with mock.patch.object(dist, "all_reduce", all_reduce), spy(dist, "all_gather_object") as met:
        call(n_iter)
    assert met.call_count == 1
    return sizes


def check_messages(kind, options, per_iteration):
    n, m = 300, 20
    cost = torch.rand(n, m) if kind == "dense" else PointCloud(torch.rand(n, 2), torch.rand(m, 2))

    def call(n_iter):
        quiet = {"tol": 0, "check": "ignore"}  # a report of a status sends a message of its own
        across(solve, cost, reg=0.05, n_iter=n_iter, engine="torch", **quiet, **options)

    with small_working_set(2000 if kind == "streamed" else 2**22):
        short, long = messages(call, 16), messages(call, 48)
    assert len(long) - len(short) == 32 * per_iteration
    assert m <= max(long) <= m + dist.get_world_size()


@pytest.mark.parametrize(
    ("kind", "options", "per_iteration"),
    [
        ("dense", {}, 1),
        ("cloud", {}, 1),
        ("cloud", {"unroll": True}, 1),
        ("dense", {"unbalanced": 1.0}, 2),
        ("dense", {"unbalanced": 1.0, "unroll": True}, 2),
        ("streamed", {}, 2),
    ],
    ids=str,
)
def test_an_iteration_sends_one_or_two_vectors_of_the_columns_size(
    world, kind, options, per_iteration
):
    world(check_messages, kind, options, per_iteration)


def check_logging():
    x, first, second = torch.rand(5, 2, requires_grad=True), *torch.rand(2, 4, 2)
    gradients = []
    for logs in (False, True):
        one, two = (across(solve, PointCloud(x, y), reg=0.1) for y in (first, second))
        if logs and is_last():
            assert two.regularized.item() > 0
        gradients += torch.autograd.grad(one.regularized + 0.1 * two.regularized, x)
    close(*gradients)


def test_one_rank_alone_may_log_regularized(pair):
    pair(check_logging)
