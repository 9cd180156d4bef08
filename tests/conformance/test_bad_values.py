"""Bad values touch only their own sample, batched and under vmap."""

import math

import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import OTError, PointCloud, Status

from ..helpers import FIELDS, read, reported, simplex, swap_cost, with_gradients
from ..helpers import close as exactly_close
from .helpers import beyond_kernels, beyond_triton, close, in_float32, needs_float64, slow_on_triton

# Under vmap the fast engines all get the same flat batch, so one of them stands for the others.
_MAPPED_WHEN_SLOW = ["reference", "torch", "torch-float32", "torch-apple", "numba"]
pytestmark = [*slow_on_triton, pytest.mark.slow_for(solve="vmap", engine=_MAPPED_WHEN_SLOW)]

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["batched", "vmap"])
def solve(request, engine, device):
    """``otbatch.solve`` on tensors whose first dimension is a batch."""
    if request.param == "vmap" and engine == "triton" and device.type == "cpu":
        request.applymarker(beyond_triton)
        pytest.skip("vmap makes the same launch, and the interpreter is slow")

    def call(cost, a, b, reg=0.3, **options):
        options = {"engine": engine, "n_iter": 100, **options}
        if request.param == "batched":
            return otbatch.solve(cost, a, b, reg=reg, **options)
        dims = (
            0 if cost.ndim == 3 else None,
            0,
            0,
            0 if torch.is_tensor(reg) and reg.ndim else None,
        )
        return vmap(lambda c, a, b, r: otbatch.solve(c, a, b, reg=r, **options), dims)(
            cost, a, b, reg
        )

    call.reports = request.param == "batched" or engine != "reference"
    return call


def batch():
    return torch.rand(3, 4, 5), simplex(3, 4), simplex(3, 5)


@pytest.mark.parametrize("junk", [NAN, INF, -INF, 1e30, -1e30])
def test_padding_is_as_if_absent(solve, junk):
    cost, _, _ = batch()
    padded = torch.nn.functional.pad(cost, (0, 2, 0, 1), value=junk)
    masks = (torch.arange(5) < 4).expand(3, 5), (torch.arange(7) < 5).expand(3, 7)
    for field, kept in (("linear", ...), ("regularized", ...), ("plan", (..., slice(4), slice(5)))):
        value, gradient = with_gradients(lambda c: read(solve(c, *masks), field)[kept], padded)
        expected = with_gradients(lambda c: read(otbatch.solve(c, reg=0.3), field), cost)
        close((value, gradient[:, :4, :5]), expected)
        assert not gradient[:, 4:].any()
        assert not gradient[:, :, 5:].any()


@pytest.mark.parametrize("unbalanced", [None, pytest.param(0.5, marks=beyond_triton)])
@pytest.mark.parametrize("field", ["linear", "regularized"])
def test_an_empty_bin_has_the_one_sided_slope(solve, field, unbalanced):
    cost, a, b = batch()
    a[:, 1] = b[:, 2] = 0
    options = {"tol": 1e-13, "check": "ignore", "unbalanced": unbalanced}

    def difference(change_a, change_b, step=1e-7):
        moved_a, moved_b = a.double() + step * change_a, b.double() + step * change_b
        after, before = (
            getattr(otbatch.solve(cost.double(), *weights, reg=0.3, **options), field)
            for weights in ((moved_a, moved_b), (a.double(), b.double()))
        )
        return (after - before) / step

    loss = lambda a, b: getattr(solve(cost, a, b, **options), field).sum()  # noqa: E731
    in_a, in_b = torch.func.grad(loss, (0, 1))(a, b)
    close(in_a[:, 1], difference(torch.eye(4).double()[1], 0), 1e-5)
    close(in_b[:, 2], difference(0, torch.eye(5).double()[2]), 1e-5)


@beyond_kernels
def test_an_empty_bin_with_an_astronomical_slope_spoils_no_other_gradient(solve):
    cost, a, b = batch()
    cost[:, 1], a[:, 1] = -1.0, 0

    def loss(cost, a):
        return solve(cost, a, b, reg=3e-4, unbalanced=(3e-4, 1.0)).linear

    others = [0, 2, 3]
    value, in_cost, _ = with_gradients(loss, cost, a)
    close(
        (value, in_cost[:, others]), with_gradients(loss, cost[:, others], a[:, others])[:2], 1e-6
    )


@pytest.mark.parametrize("junk", [NAN, INF])
@pytest.mark.parametrize("field", ["linear", "regularized"])
def test_an_empty_bin_without_costs_has_no_slope(solve, field, junk):
    cost, a, b = batch()
    cost[:, 1], cost[:, :, 2], a[:, 1], b[:, 2] = junk, junk, 0, 0
    _, in_a, in_b = with_gradients(
        lambda a, b: getattr(solve(cost, a, b, check="ignore"), field), a, b
    )
    assert not in_a[:, 1].any()
    assert not in_b[:, 2].any()
    assert in_a[:, 0].abs().min() > 0


def test_forbidden_pairs_carry_no_mass_and_no_gradient(solve):
    cost, a, b = batch()
    forbidden = torch.eye(4, 5, dtype=torch.bool)
    for field in ("linear", "regularized", "plan"):
        actual, expected = (
            with_gradients(lambda c: read(solve(c, a, b), field), cost.masked_fill(forbidden, high))
            for high in (INF, 30.0)
        )
        close(actual, expected)
        assert not actual[1][:, forbidden].any()
    assert not actual[0][:, forbidden].any()


def test_subtle_infeasibility_does_not_converge(solve):
    cost = torch.tensor([[0, INF], [1, 0]]).expand(2, 2, 2)
    a, b = torch.tensor([[0.7, 0.3], [0.3, 0.7]]), torch.full((2, 2), 0.5)
    assert solve(cost, a, b, check="ignore").status.tolist() == [Status.NOT_CONVERGED, 0]


FAULTS = {
    "NaN cost": (0, (1, 2, 3), NAN, Status.INVALID),
    "-inf cost": (0, (1, 2, 3), -INF, Status.INVALID),
    "NaN weight": (1, (1, 0), NAN, Status.INVALID),
    "infinite weight": (2, (1, 0), INF, Status.INVALID),
    "negative weight": (2, (1, 4), -0.1, Status.INVALID),
    "zero reg": (3, 1, 0.0, Status.INVALID),
    "negative reg": (3, 1, -1.0, Status.INVALID),
    "NaN reg": (3, 1, NAN, Status.INVALID),
    "stranded row": (0, (1, 2), INF, Status.INFEASIBLE),
    "stranded column": (0, (1, slice(None), 2), INF, Status.INFEASIBLE),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_sample_is_nan_and_harms_no_other(solve, fault):
    which, place, value, cause = FAULTS[fault]
    clean = [*batch(), torch.full((3,), 0.3)]
    broken = [t.clone() for t in clean]
    broken[which][place] = value
    with reported() as causes:
        solution = solve(*broken)
    assert causes == [cause] * solve.reports
    assert solution.status.tolist() == [0, cause, 0]
    assert solution.converged.tolist() == [True, False, True]
    assert all(read(solution, field)[1].isnan().all() for field in FIELDS)

    for field in ("linear", "regularized", "plan", "f", "apply"):
        leaves = [t.clone().requires_grad_() for t in broken]
        output = read(solve(*leaves, check="ignore"), field)
        gradients = torch.autograd.grad((output**2).sum(), leaves)  # its seed is NaN too
        leaves = [t[::2].clone().requires_grad_() for t in clean]
        expected = read(otbatch.solve(*leaves[:3], reg=leaves[3]), field)
        close(output[::2], expected)
        close([t[::2] for t in gradients], torch.autograd.grad((expected**2).sum(), leaves), 1e-6)
        assert not any(t[1].any() for t in gradients)


@pytest.mark.parametrize("field", ["linear", "regularized", "plan", "apply"])
def test_a_failed_sample_leaves_shared_gradients_alone(solve, field):
    cost, a, b = batch()
    a[1, 0] = NAN

    def gradients(kept):
        leaves = cost[0].clone().requires_grad_(), torch.tensor(0.3, requires_grad=True)
        solution = solve(leaves[0], a[kept], b[kept], leaves[1], check="ignore")
        return torch.autograd.grad((read(solution, field) ** 2).sum(), leaves)

    close(gradients([0, 1, 2]), gradients([0, 2]))


def test_rounding_is_not_a_mass_mismatch(solve):
    cost, a, b = batch()
    b = b * torch.tensor([[1], [1 + 1e-7], [1.001]])
    with reported() as causes:
        solution = solve(cost, a, b)
    assert solution.status.tolist() == [0, 0, Status.MASS_MISMATCH]
    assert causes == [Status.MASS_MISMATCH] * solve.reports
    close(solution.plan.sum(-2), b / b.sum(-1, keepdim=True), 1e-8)


@pytest.mark.parametrize(("empty_a", "empty_b"), [(True, False), (False, True), (True, True)])
def test_a_balanced_side_without_mass_costs_nothing(solve, empty_a, empty_b):
    cost, a, b = batch()
    a[1], b[1] = a[1] * (not empty_a), b[1] * (not empty_b)
    with reported() as causes:
        assert solve(cost, a, b).status.tolist() == [0, Status.EMPTY, 0]
    assert causes == [Status.EMPTY] * (solve.reports and empty_a != empty_b)
    for field in ("linear", "regularized", "plan", "f", "apply"):
        results = with_gradients(
            lambda *t: read(solve(*t, check="ignore"), field), cost, a, b, torch.ones(3)
        )
        assert not any(t[1].any() for t in results)
        assert all(t[0].any() for t in results)


@beyond_kernels
@pytest.mark.parametrize("junk", [NAN, INF])
@pytest.mark.parametrize("side", ["x", "y"])
def test_a_bad_point_is_invalid_even_against_no_mass(engine, junk, side):
    broken, other = torch.rand(2, 2, 4, 2)
    broken[:, 1, 0] = junk
    weights = torch.tensor([[1.0, 1, 1, 1], [1, 0, 1, 1]])
    sides = [(broken, weights), (other, torch.zeros(4))][:: 1 if side == "x" else -1]
    (x, a), (y, b) = sides
    solution = otbatch.solve(PointCloud(x, y), a, b, reg=0.3, engine=engine, check="ignore")
    assert solution.status.tolist() == [Status.INVALID, Status.EMPTY]
    assert solution.linear.isnan().tolist() == [True, False]


@beyond_kernels
def test_an_unbalanced_side_without_mass_costs_its_penalty(solve):
    cost, a, b = batch()
    b[1] = 0
    value, in_a = with_gradients(
        lambda a: solve(cost, a, b, unbalanced=(0.7, 2.0)).regularized[1], 3 * a
    )
    close(value, 0.7 * 3)
    close(in_a[1], [0.7 * math.sin(1)] * 4)
    assert not solve(cost, a, b, unbalanced=(0.7, 2.0)).plan[1].any()
    hard = solve(cost, a, b, unbalanced=(INF, 2.0), check="ignore", n_iter=200)
    assert hard.status.tolist() == [0, Status.INFEASIBLE, 0]


@beyond_kernels
def test_unbalanced_mass_without_a_partner_is_destroyed(solve):
    cost, a, b = batch()
    cost[:, 0] = INF
    rest = otbatch.solve(cost[:, 1:], a[:, 1:], b, reg=0.3, unbalanced=0.7).regularized
    close(solve(cost, a, b, unbalanced=0.7).regularized, rest + a[:, 0] * (0.7 + 0.3))


@pytest.mark.parametrize("n_iter", [1, 2, 5, 13])
def test_a_spent_budget_gives_exact_rows_at_the_requested_reg(solve, n_iter):
    cost, a, b = batch()
    with reported() as causes:
        solution = solve(cost, a, b, reg=0.001, n_iter=n_iter)
    assert causes == [Status.NOT_CONVERGED] * solve.reports
    assert solution.n_iter.max() == n_iter
    exponent = (solution.f[..., None] + solution.g[:, None] - cost) / 0.001
    plan = a[..., None] * b[:, None] * exponent.exp()
    close(plan.sum(-1), a, 1e-10)
    close(solution.linear, (plan * cost).sum((1, 2)), 1e-10)
    close(solution.error, (plan.sum(-2) - b).abs().sum(-1), 1e-10)


def test_zero_tol_runs_the_whole_budget_unreported(solve):
    assert solve(*batch(), reg=0.01, n_iter=7, tol=0).n_iter.tolist() == [7] * 3
    close(solve(*(tensors := batch()), tol=0).linear, solve(*tensors).linear)


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e30, 0), (1, -1e3), (2**-10, 2**5)])
@needs_float64
def test_costs_of_any_size(solve, scale, shift):
    cost, a, b = batch()
    cost = (cost * 8).round() / 8  # so that the shift is exact
    moved, plain = solve(scale * cost + shift, a, b, reg=0.3 * scale), solve(cost, a, b)
    tol = 2e-4 if in_float32() else 1e-8
    exactly_close(moved.plan, plain.plan, tol)
    exactly_close(moved.linear, scale * plain.linear.double() + shift, tol * scale, tol / 100)


@beyond_kernels
def test_potentials_that_rounding_swamps_are_not_called_converged(fast_engine):
    cost = torch.rand(4, 4) + 1e15
    assert not otbatch.solve(cost, reg=0.01, check="ignore", engine=fast_engine).converged


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_get_float32_results_and_half_gradients(solve, dtype):
    tensors = [t.to(dtype) for t in batch()]
    actual = with_gradients(lambda *t: solve(*t).linear, *tensors)
    expected = with_gradients(
        lambda *t: solve(*t, check="ignore").linear, *(t.double() for t in tensors)
    )
    assert [t.dtype for t in actual] == [torch.float32, dtype, dtype, dtype]
    exactly_close(actual[0], expected[0], 2e-4)
    close(actual[1:], expected[1:], 5e-3)


def test_integer_costs_and_points_are_promoted(engine):
    points, expected = torch.tensor([[0], [1]]), 1 / (1 + math.e**2)
    for cost in (swap_cost().long(), PointCloud(points, points)):
        close(otbatch.solve(cost, reg=0.5, engine=engine).linear, expected)


@pytest.mark.parametrize("mapped", [False, True])
def test_an_asymmetric_cost_invalidates_a_divergence(engine, mapped):
    cost, a, b = torch.rand(3, 4, 4), simplex(3, 4), simplex(3, 4)
    cost = cost + cost.mT
    cost[1:, 0, 3] += 0.1
    a[2, 3] = b[2, 3] = 0  # so the last sample never meets the asymmetry

    def loss(*tensors):
        return otbatch.divergence(*tensors, reg=0.5, check="ignore", engine=engine, n_iter=60)

    values, *gradients = with_gradients(vmap(loss) if mapped else loss, cost, a, b)
    assert values.isnan().tolist() == [False, True, False]
    assert all(t.isfinite().all() and not t[1].any() for t in gradients)
    with pytest.raises(OTError, match="asymmetric"):
        otbatch.divergence(cost, a, b, reg=0.5, check="raise", engine=engine)


@pytest.mark.parametrize("filler", [NAN, INF])
def test_an_empty_bin_without_costs_has_no_slope_through_the_potentials(engine, filler):
    cost, a = torch.rand(4, 3), torch.tensor([0.2, 0.3, 0.5, 0.0], requires_grad=True)
    cost[3] = filler
    otbatch.solve(cost, a, reg=0.5, engine=engine).f[0].backward()
    assert a.grad[3] == 0
    assert a.grad[:3].abs().min() > 0
