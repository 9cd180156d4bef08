"""``exact`` and ``assign``: behaviour. The comparison on many problems is in ``properties``."""

import itertools
import math
from unittest import mock

import numpy as np
import ot
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.func import grad, jvp, vmap

import otbatch
from otbatch import Grid, PointCloud, Status, assign, exact
from otbatch.methods.unregularized import operator

from ..helpers import Operations, close, reported, simplex, small_working_set, spy, with_gradients

kernel = pytest.importorskip("otbatch.kernels.numba.exact")


def distances(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def hard_cost(n, m):
    """Too hard for the attempt without a start."""
    return distances(torch.randn(n, 2), torch.rand(m, 2) + 1)


def by_pot(cost, a=(), b=()):
    arrays = (np.array(torch.as_tensor(t).double().tolist()) for t in (a, b, cost))
    return ot.emd2(*arrays, numItermax=10**8)


def by_scipy(cost):
    rows, columns = linear_sum_assignment(cost.double().cpu().numpy())
    partners = torch.full((len(cost),), -1)
    partners[rows.tolist()] = torch.tensor(columns.tolist())
    return partners


def attempts():
    return spy(kernel, "_run")


def in_blocks(sizes_a, sizes_b, dtype):
    """Classes of equal mass, up to the dtype's rounding, and which pairs are within one."""
    sides = []
    for sizes in (sizes_a, sizes_b):
        weights = torch.cat([simplex(size) / len(sizes) for size in sizes]).to(dtype)
        sides += [weights, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))]
    a, classes_a, b, classes_b = sides
    return a, b, classes_a[:, None] == classes_b


# The start


@pytest.mark.parametrize("shape", [(200, 200), (190, 260), (260, 190)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_hard_sample_is_finished_from_a_start_beside_an_easy_one(shape, dtype):
    cost = torch.stack([1 - torch.eye(*shape), hard_cost(*shape)]).to(dtype)
    with attempts() as run:
        partners = assign(cost)
    assert [call.args[1].samples.tolist() for call in run.call_args_list] == [[0, 1], [1]]
    assert partners.equal(torch.stack([by_scipy(own) for own in cost]))

    a, b = simplex(shape[0], zeros=0.05), simplex(shape[1], zeros=0.05)
    with attempts() as run:
        close(exact(cost[1], a, b).linear, by_pot(cost[1], a, b), atol=1e-12)
    assert run.call_count == 2


def test_a_start_respects_each_samples_masks():
    cost = torch.stack([hard_cost(260, 260) for _ in range(3)])
    a = torch.arange(260) < torch.tensor([[260], [200], [230]])
    b = torch.arange(260) < torch.tensor([[200], [260], [230]])
    with attempts() as run:
        partners = assign(cost.where(a[..., None] & b[:, None], math.nan), a, b)
    assert [len(call.args[1].samples) for call in run.call_args_list] == [3, 3]
    for own, matrix, rows, columns in zip(partners, cost, a, b, strict=True):
        assert own[rows].equal(by_scipy(matrix[rows][:, columns]))
        assert (own[~rows] == -1).all()


@pytest.mark.parametrize("has_ties", [False, True])
def test_a_small_or_tied_sample_needs_no_start(has_ties):
    cost = torch.randint(3, (400, 400)) if has_ties else hard_cost(100, 100)
    with spy(operator, "rough_potentials") as start:
        partners = assign(cost)
    assert not start.called
    rows = torch.arange(len(cost), device=cost.device)
    assert cost[rows, partners].sum() == cost[rows, by_scipy(cost)].sum()


@pytest.mark.parametrize(("scale", "count"), [(1.0, 2), (math.nan, 2), (1e18, 3)])
def test_any_start_gives_the_optimum_and_the_gap_rejects_one_that_loses_digits(scale, count):
    cost = hard_cost(200, 200)
    potentials = tuple(scale * torch.randn(2, 1, 200))
    start = mock.patch.object(operator, "rough_potentials", return_value=potentials)
    with start, attempts() as run:
        assert assign(cost).equal(by_scipy(cost))
    assert run.call_count == count


def test_a_device_computes_every_start_before_the_host_begins():
    cost = torch.stack([1 - torch.eye(200), hard_cost(200, 200)])
    with (
        mock.patch.object(operator, "_is_on_device", return_value=True),
        spy(operator, "rough_potentials") as start,
        attempts() as run,
    ):
        partners = assign(cost)
    assert [len(call.args[0]) for call in start.call_args_list] == [2]
    assert run.call_count == 2
    assert partners[1].equal(by_scipy(cost[1]))


@pytest.mark.parametrize("forbidding", [1e9, 1e30, math.inf])
def test_a_start_survives_masks(forbidding):
    _, _, is_allowed = in_blocks([100] * 3, [100] * 3, torch.float64)
    cost = hard_cost(300, 300)
    with attempts() as run:
        partners = assign(cost.where(is_allowed, forbidding))
    assert partners.equal(by_scipy(cost.where(is_allowed, math.inf)))
    assert run.call_count == 2


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("size", [60, 80, 300])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_pivots_finish_plain_distances_whose_searches_are_long(power, size, is_weighted):
    """The last attempt, which has no pivots, would hide a fault in them."""
    cost = torch.cdist(torch.randn(size, 2), torch.rand(size, 2) + 1, power)
    weights = simplex(2, size) if is_weighted else torch.full((2, size), 1 / size)
    with attempts() as run:
        close(exact(cost, *weights).linear, by_pot(cost, *weights), atol=1e-12)
        partners = assign(cost[10:])
    close(
        cost[10:].gather(1, partners[:, None]).sum(),
        cost[10:].gather(1, by_scipy(cost[10:])[:, None]).sum(),
    )
    assert kernel.LAST not in [call.args[1].stage for call in run.call_args_list]


def test_a_loss_of_zero_is_certified_after_a_start():
    cost = torch.randint(30, (300, 300))
    with attempts() as run:
        assert exact(cost, simplex(300)).linear == 0
    assert run.call_count == 2


# Large costs and rounded weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("forbidding", [1e6, 1e9, 1e30, "max", math.inf])
def test_the_rounding_of_the_weights_is_not_sent_across_a_mask(forbidding, dtype):
    forbidding = torch.finfo(dtype).max if forbidding == "max" else forbidding
    a, b, is_allowed = in_blocks([5, 9, 7], [8, 4, 6], dtype)
    cost = torch.rand(21, 18).to(dtype)
    expected = 0.0
    for row in (0, 5, 14):
        rows, columns = is_allowed[:, is_allowed[row]].all(1), is_allowed[row]
        expected += by_pot(cost[rows][:, columns], a[rows], b[columns])
    solution = exact(cost.masked_fill(~is_allowed, forbidding), a, b, check="raise")
    close(solution.linear, expected, atol=8 * torch.finfo(dtype).eps)
    assert not solution.plan[~is_allowed].any()


@pytest.mark.parametrize("transpose", [False, True])
def test_a_light_outlier_is_paid_for(transpose):
    a, b = torch.tensor([0.5, 0.5, 1e-9]).float(), torch.tensor([0.5, 0.25, 0.25]).float()
    cost = torch.tensor([[0.0, 1.0, 1.0], [1.0, 0.0, 0.0], [1e9, 1e9, 1e9]]).float()
    solution = exact(cost.T, b, a) if transpose else exact(cost, a, b)
    close(solution.linear, 1.0, atol=1e-6)


@pytest.mark.parametrize("transpose", [False, True])
def test_a_light_cluster_pays_for_its_surplus(transpose):
    """It is less than the rounding of the whole mass, but not than that of the cluster's."""
    a, b = torch.tensor([[0.5, 0.5, 1e-7], [0.5, 0.5, 1e-9]]).float()
    cost = torch.tensor([[0.0, 1.0, 1e7], [1.0, 0.0, 1e7], [1e7, 1e7, 0.0]]).float()
    solution = exact(cost, b, a) if transpose else exact(cost, a, b)
    close(solution.linear, 0.99, atol=1e-6)


@pytest.mark.parametrize("logit", [21, 23])
def test_the_tails_of_confident_histograms_are_paid_for(logit):
    bins, logits = torch.arange(256.0), torch.randn(2, 10, 256)
    a, b = (logits + logit * (bins == 100)).float().softmax(-1)
    with attempts() as run:
        linear = exact((bins[:, None] - bins).square(), a, b).linear
    expected = otbatch.exact_1d(bins, bins, a.double(), b.double(), p=2)
    close(linear, expected, atol=0, rtol=1e-6)
    assert run.call_count == 2


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("weight", "far"), [(1e-40, 1e18), (1e-30, 1e30), (1e-18, 1e18)])
def test_a_weight_below_the_integers_resolution_pays_its_own_share(weight, far, transpose):
    a, b = torch.tensor([0.75, 0.25, weight]), torch.tensor([0.25, 0.75])
    cost = torch.tensor([[0.0, 1.0], [1.0, 0.0], [far, far]])
    solution = exact(cost.T, b, a) if transpose else exact(cost, a, b)
    close(solution.linear, 0.5 + weight * far, atol=1e-12)


def test_pivots_do_not_cycle_on_the_rounding_of_an_outliers_potential():
    x, y = torch.randn(150, 10, 2), torch.randn(150, 900, 2)
    x[:, 0] *= 1e4
    with attempts() as run:
        exact(distances(x, y).float(), check="raise")
    assert run.call_count == 2


def test_more_than_rounding_is_sent_across_a_mask_or_is_infeasible():
    a, b = torch.tensor([0.5 + 4e-6, 0.5 - 4e-6]).float(), torch.tensor([0.5, 0.5]).float()
    close(exact(1e9 * (1 - torch.eye(2)), a, b).linear, 4e3, atol=0, rtol=0.03)
    assert exact(torch.eye(2).log().neg(), a, b, check="ignore").status == Status.INFEASIBLE


def test_the_largest_float_can_be_paid():
    largest = torch.finfo(torch.float64).max
    cost = torch.tensor([[1.0, largest, largest], [2.0, largest, largest], [largest, 0.0, largest]])
    close(exact(cost, check="raise").linear, largest / 3, atol=0, rtol=1e-12)
    assert assign(cost, check="raise")[2] == 1


def test_integer_costs_are_not_rounded_to_float32():
    torch.set_default_dtype(torch.float32)
    cost = 2**40 + torch.randint(50, (20, 20))
    rows = torch.arange(20)
    assert cost[rows, assign(cost)].sum() == cost[rows, by_scipy(cost)].sum()


# Statuses


def test_each_bad_sample_gets_its_status_and_harms_no_other():
    cost, a, b = torch.rand(9, 4, 5), simplex(9, 4), simplex(9, 5)
    cost[1, 2, 3], cost[2, 0, 0], a[3, 1], b[4, 0] = math.nan, -math.inf, -0.1, math.inf
    cost[5, :3, 1:], cost[6, :, 2], a[7], b[8] = math.inf, math.inf, 0, 2 * b[8]
    with reported() as causes:
        linear, *gradients = with_gradients(lambda *t: exact(*t).linear, cost, a, b)
    expected = [0, *[Status.INVALID] * 4, *[Status.INFEASIBLE] * 2, Status.EMPTY]
    solution = exact(cost, a, b, check="ignore")
    assert solution.status.tolist() == [*expected, Status.MASS_MISMATCH]
    assert set(causes) == set(Status) - {Status.NOT_CONVERGED}
    assert solution.converged.tolist() == [True, *[False] * 6, True, True]
    for field in (linear, solution.plan, solution.f, solution.g):
        assert field[1:7].isnan().all() and not field[7].any()
    assert all(not gradient[1:8].any() and gradient.isfinite().all() for gradient in gradients)
    close(linear[[0, 8]], [by_pot(cost[0], a[0], b[0]), by_pot(cost[8], a[8], b[8] / 2)])


def test_a_matching_that_fails_has_no_partners():
    cost = torch.rand(3, 3, 4)
    cost[1, 1, 1], cost[2, :2, 1:] = math.nan, math.inf
    with reported() as causes:
        partners = assign(cost)
    assert causes == [Status.INVALID, Status.INFEASIBLE]
    assert partners[0].equal(by_scipy(cost[0])) and (partners[1:] == -1).all()
    with pytest.raises(otbatch.OTError) as error:
        assign(cost, check="raise")
    assert error.value.samples == [(1,)]


def test_a_bad_point_counts_only_if_it_has_mass():
    x, y = torch.rand(2, 5, 2), torch.rand(6, 2)
    x[:, 4] = math.nan
    mask = torch.arange(5) < torch.tensor([[4], [5]])

    def losses(x, y):
        return exact(PointCloud(x, y), mask, check="ignore").linear

    linear, in_x, in_y = with_gradients(losses, x, y)
    expected = with_gradients(lambda x, y: exact(distances(x, y)).linear, x[0, :4], y)
    close((linear[0], in_x[0, :4], in_y), expected)
    assert linear[1].isnan() and not in_x[1].any()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 3), (2, 0, 3)])
def test_empty_problems(shape):
    cost = torch.rand(shape)
    assert assign(cost, check="raise").equal(torch.full(shape[:-1], -1))
    solution = exact(cost, check="ignore")
    assert solution.plan.shape == shape and solution.f.shape == shape[:-1]
    assert solution.linear.equal(torch.zeros(shape[:-2]))


def test_wrong_arguments_name_their_remedy():
    cost = torch.rand(3, 3)
    with pytest.raises(TypeError, match=r"b has dtype.*otbatch\.exact"):
        assign(cost, None, simplex(3))
    with pytest.raises(ValueError, match=r"4,294,967,296 entries.*solve"):
        exact(Grid((256, 256)))
    with mock.patch.dict("otbatch.routing.engines.INSTALLED", numba=False):
        for call in (exact, assign):
            with pytest.raises(ImportError, match=f"{call.__name__} needs.*'cpu' extra"):
                call(cost)


@pytest.mark.parametrize(
    "call",
    [
        lambda: otbatch.solve(torch.rand(3, 3), reg=0),
        lambda: otbatch.sinkhorn2([], [], np.ones((3, 3)), 0.0),
        lambda: otbatch.divergence(Grid(3), reg=0),
        lambda: otbatch.PointCloudLoss(0),
        lambda: otbatch.SamplesLoss(blur=0),
    ],
)
def test_a_zero_reg_points_to_the_exact_solver(call):
    with pytest.raises(ValueError, match=r"otbatch\.exact"):
        call()


# Kinds of cost


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock", "cosine", distances])
def test_a_cloud_gives_the_value_and_gradients_of_its_matrix(metric):
    x, y, a = torch.randn(3, 6, 4), torch.randn(7, 4), simplex(3, 6)
    matrix = {
        "euclidean": torch.cdist,
        "cityblock": lambda x, y: torch.cdist(x, y, 1),
        "cosine": lambda x, y: 1 - torch.cosine_similarity(x[:, :, None], y, -1),
    }.get(metric, distances)
    expected = with_gradients(lambda x, y, a: exact(matrix(x, y), a).linear, x, y, a)
    close(
        with_gradients(lambda x, y, a: exact(PointCloud(x, y, metric), a).linear, x, y, a), expected
    )
    assert assign(PointCloud(x, y, metric)).equal(assign(matrix(x, y)))


@pytest.mark.parametrize(("offset", "by_differences"), [(1.0, False), (1e8, True)])
def test_clusters_far_apart_are_not_blurred_by_a_matrix_product(offset, by_differences):
    x, y = torch.rand(2, 40, 3).float()
    x[:, 0] = y[:, 0] = offset * (torch.arange(40) % 2)
    with spy(otbatch.costs.cloud, "squared_distances") as differences:
        partners = assign(PointCloud(x, y))
    assert differences.called == by_differences
    assert partners.equal(by_scipy(distances(x.double(), y.double())))


@pytest.mark.parametrize(("metric", "power"), [("sqeuclidean", 2), ("cityblock", 1)])
def test_a_grid_gives_the_value_and_gradients_of_its_matrix(metric, power):
    cells = torch.cartesian_prod(torch.arange(3.0), 0.7 * torch.arange(4.0))
    cost = (cells[:, None] - cells).abs().pow(power).sum(-1)
    a, b = simplex(2, 12), simplex(12, zeros=0.3)

    def on_grid(a):
        return exact(Grid((3, 4), (1.0, 0.7), metric=metric), a.view(2, 3, 4), b.view(3, 4))

    expected = with_gradients(lambda a: exact(cost, a, b).linear, a)
    close(with_gradients(lambda a: on_grid(a).linear, a), expected)
    assert on_grid(a).f.shape == (2, 3, 4) and on_grid(a).plan.shape == (2, 12, 12)


def test_a_batch_in_parts_gives_the_same_results():
    cloud = PointCloud(torch.rand(3, 1, 6, 2), torch.rand(2, 5, 2))
    with small_working_set(70), spy(operator, "_solve_part") as part:
        divided = exact(cloud)
    assert part.call_count == 3
    close(divided, exact(cloud), atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_float32(dtype):
    cost, a = torch.rand(6, 7).to(dtype), simplex(6).to(dtype)
    solution = exact(cost, a, check="raise")
    assert {t.dtype for t in (solution.linear, solution.plan, solution.f)} == {torch.float32}
    close(solution.linear, exact(cost.double(), a.double(), check="ignore").linear)


@pytest.mark.cpu
def test_arrays_and_strided_tensors_give_the_same_matching():
    cost = torch.rand(2, 9, 12)
    expected = assign(cost.mT[:, ::2].contiguous())
    assert assign(cost.mT[:, ::2]).equal(expected)
    assert assign(cost.numpy().transpose(0, 2, 1)[:, ::2], np.ones(6, bool)).equal(expected)


# Derivatives and transforms


def test_the_gradients_are_those_of_finite_differences_at_any_masses():
    inputs = torch.rand(2, 4, 5), 3 * simplex(2, 4), 2 * simplex(5)
    leaves = [t.requires_grad_() for t in inputs]
    assert torch.autograd.gradcheck(
        lambda *t: exact(*t, check="ignore").linear,
        leaves,
        check_forward_ad=True,
        check_batched_grad=True,
    )


def test_an_empty_bin_has_its_one_sided_derivative_and_a_feasible_potential():
    cost = (torch.arange(6.0)[:, None] - torch.arange(6.0)).square() + torch.rand(6, 6)
    weights = simplex(2, 6) * (torch.arange(6) < 3)
    weights /= weights.sum(-1, keepdim=True)

    def loss(weights):
        return exact(cost, *weights, check="ignore").linear

    steps = 1e-7 * torch.eye(12).view(12, 2, 6)
    differences = (vmap(loss)(weights + steps) - loss(weights)) / 1e-7
    close(grad(loss)(weights).flatten(), differences, atol=1e-5)
    solution = exact(cost, *weights)
    assert (solution.f[:, None] + solution.g <= cost + 1e-12).all()


def test_padding_does_not_change_the_potential_of_an_empty_bin():
    cost, b = torch.rand(5, 4), torch.tensor([0.3, 0.0, 0.3, 0.4])
    padded = torch.cat([cost, torch.tensor([[9.0, -9.0, 9.0, 9.0]])])
    close(exact(padded, torch.arange(6) < 5, b).g, exact(cost, None, b).g)


def test_a_second_derivative_raises():
    with pytest.raises(NotImplementedError, match=r"exact.*only first derivatives"):
        grad(lambda a: grad(lambda a: exact(torch.rand(3, 3), a).linear)(a).square().sum())(
            simplex(3)
        )


def test_a_shared_cost_is_not_copied_for_each_sample():
    cost, a = torch.rand(30, 30), simplex(20, 30)
    with Operations() as seen:
        with_gradients(lambda cost: exact(cost, a).linear, cost)
    assert seen.largest <= 20 * 60


def test_a_batch_a_vmap_and_a_loop_agree_even_among_ties():
    cost, a, b = torch.randint(3, (2, 1, 5, 6)).double(), simplex(3, 5), simplex(6)
    batched = exact(cost, a, b)
    mapped = vmap(vmap(exact, (None, 0, None)), (0, None, None))(cost[:, 0], a, b)
    close((*mapped, mapped.plan), (*batched, batched.plan), atol=0)
    for i, j in itertools.product(range(2), range(3)):
        close(exact(cost[i, 0], a[j], b).plan, batched.plan[i, j], atol=0)
    assert vmap(assign, 2)(cost[:, 0].permute(1, 2, 0)).equal(assign(cost[:, 0]))


def test_per_sample_gradients_and_tangents_are_the_plans():
    cost, a = torch.rand(5, 6), simplex(4, 5)
    plans = exact(cost, a).plan
    close(vmap(grad(lambda cost, a: exact(cost, a).linear), (None, 0))(cost, a), plans)
    close(jvp(lambda cost: exact(cost, a).linear, (cost,), (cost,))[1], exact(cost, a).linear)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_as_one_graph(backend):
    def losses(x, y, a):
        solution = exact(PointCloud(x, y), a)
        partners = assign(distances(x, y), a > 0.1)
        on_grid = exact(Grid(5), a, a.flip(-1)).linear
        by_plan = (solution.plan * distances(x, y)).sum((-2, -1)) * solution.converged
        return solution.linear + by_plan + partners.sum(-1) + on_grid + solution.f[:, 0]

    inputs = torch.rand(2, 5, 3), torch.rand(6, 3), simplex(2, 5)
    compiled = torch.compile(losses, fullgraph=True, backend=backend)
    close(with_gradients(compiled, *inputs), with_gradients(losses, *inputs))
