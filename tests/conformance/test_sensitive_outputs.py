"""Outputs that a marginal error of ``tol`` would leave far off, at the default settings."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import otbatch
from otbatch import Grid, OTWarning, PointCloud
from otbatch.algorithm import refinement

from ..helpers import simplex
from ..properties.claims import NEGLIGIBLE, truth_of
from ..properties.problems import Problems
from ..properties.truth import CERTIFIED
from .helpers import beyond_kernels, beyond_triton, slow_on_reference, slow_on_triton

pytestmark = [*slow_on_triton, slow_on_reference]

RTOL = 1e-2


@pytest.fixture(autouse=True)
def _has_float64(request):
    if "apple" in request.node.name:
        pytest.skip("only float64 resolves these")


def drawn(make, *shape):
    """The same numbers in either dtype."""
    return make(*shape, dtype=torch.float32).to(torch.get_default_dtype())


def newton(form, geometry, a, b, reg, rho=math.inf):
    """The certified float64 solution of a batch."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    a, b, *geometry = (t.detach().double() for t in (a, b, *geometry))
    blocks = (torch.zeros_like(weights, dtype=torch.long) for weights in (a, b))
    regs = torch.full((len(a),), reg)
    truth = truth_of(Problems(form, tuple(geometry), a, b, b, regs, (rho, rho), *blocks))
    torch.set_default_dtype(dtype)
    assert (truth.error < CERTIFIED).all()
    return truth


def true_divergence(x, y, a, b, reg, rho=math.inf):
    """That of squared distances, and its gradient in ``x``."""
    sides = (x, y, a, b), (x, x, a, a), (y, y, b, b)
    cross, own_x, own_y = (
        newton("sqeuclidean", (p[None], q[None]), u[None], v[None], reg, rho)
        for p, q, u, v in sides
    )
    values = [term.values["regularized"][0] for term in (cross, own_x, own_y)]
    masses = reg / 2 * (a.double().sum() - b.double().sum()) ** 2
    in_x = cross.gradients["regularized"][0] - sum(own_x.gradients["regularized"][:2]) / 2
    return values[0] - (values[1] + values[2]) / 2 + masses, in_x[0]


def uniform(*shape):
    return torch.full(shape, 1 / shape[-1])


def centred(values):
    return values - values.mean(-1, keepdim=True)


def assert_near(actual, expected, rtol=RTOL):
    """In the norm of each sample."""
    errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < rtol


def near_permutations(count):
    x = drawn(torch.rand, count, 50, 2)
    return torch.cdist(x, x + 0.02 * drawn(torch.randn, count, 50, 2)).square()


def test_the_gradient_in_the_weights_near_a_permutation(fast_engine):
    cost, b = near_permutations(4), uniform(4, 50)
    a = b.clone().requires_grad_()
    otbatch.sinkhorn2(a, b, cost, 0.005, engine=fast_engine).sum().backward()
    expected = newton("dense", (cost,), a, b, 0.005).gradients["linear"][1]
    assert_near(centred(a.grad), centred(expected))


def test_the_potentials_near_a_permutation(fast_engine):
    cost, weights = near_permutations(4), uniform(4, 50)
    solution = otbatch.solve(cost, reg=0.005, engine=fast_engine)
    truth = newton("dense", (cost,), weights, weights, 0.005)
    assert_near(centred(solution.f), centred(truth.f))
    assert_near(centred(solution.g), centred(truth.g))


def test_the_reference_does_not_claim_a_derivative_that_it_has_not_reached():
    with pytest.warns(OTWarning, match="NOT_CONVERGED"):
        solution = otbatch.solve(near_permutations(1), reg=0.005, tol=1e-4, engine="reference")
    assert solution.error <= 1e-4


def test_the_gradient_in_logits_that_nearly_equal_their_target(fast_engine):
    count = 2 if fast_engine == "triton" else 48
    bins = torch.arange(20.0)
    cost, target = (bins[:, None] - bins).square(), 5 * drawn(torch.randn, count, 20)
    logits = (target + 0.01 * (2 * drawn(torch.rand, count, 20) - 1)).requires_grad_()
    loss = otbatch.SinkhornLoss(cost, 0.5, from_logits=True, reduction="sum", engine=fast_engine)
    loss(logits, target.softmax(-1)).backward()

    a = logits.softmax(-1)
    truth = newton("dense", (cost.expand(count, -1, -1),), a, target.softmax(-1), 0.5)
    in_a = truth.gradients["linear"][1]
    assert_near(logits.grad, a * (in_a - (a * in_a).sum(-1, keepdim=True)))


@pytest.mark.parametrize("columns", [2, 3])
def test_the_loss_between_nearly_equal_weights_pays_for_the_mass_that_moves(fast_engine, columns):
    cost, moved = 1 - torch.eye(2, columns), 2.0**-16
    a, b = torch.tensor([0.5 + moved, 0.5 - moved]), torch.tensor([0.5, 0.5, 0])[:columns]
    linear = otbatch.solve(cost, a, b, reg=1e-3, engine=fast_engine).linear
    assert linear.item() == pytest.approx(moved, rel=RTOL)


def test_the_logarithm_of_a_converged_normalization(fast_engine):
    scores, ones = drawn(torch.randn, 50, 50) + 8 * torch.eye(50), torch.ones(1, 50)
    logs = otbatch.normalize(scores, temperature=0.5, n_iter=None, log=True, engine=fast_engine)
    expected = newton("dense", (-scores[None],), ones, ones, 0.5).log_plan[0]
    assert (logs - expected).abs().max() < RTOL


@pytest.mark.parametrize("mask", [1e9, math.inf])
def test_blocks_that_differ_by_rounding_are_refined_each_on_its_own(fast_engine, mask):
    costs, weights = near_permutations(2), (1e-3 * drawn(torch.randn, 2, 50)).softmax(-1) / 2
    cost = torch.full((100, 100), mask)
    cost[:50, :50], cost[50:, 50:] = costs
    a = weights.flatten().clone().requires_grad_()
    b = uniform(100)
    otbatch.solve(cost, a, b, reg=0.005, engine=fast_engine).regularized.backward()
    expected = newton("dense", (costs,), weights, b.view(2, 50), 0.005).gradients["regularized"][1]
    assert_near(centred(a.grad.view(2, 50)), centred(expected))
    assert a.grad.abs().max() < 1


def test_at_a_true_kink_the_gradient_is_between_its_sides(fast_engine):
    """Moving mass from the first bin to the second costs 1 a unit, and so does the reverse."""
    a = uniform(2).requires_grad_()
    cost = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    otbatch.solve(cost, a, uniform(2), reg=1e-3, engine=fast_engine).linear.backward()
    assert (a.grad[0] - a.grad[1]).abs() <= 1


def test_only_the_loose_samples_are_refined(fast_engine):
    """The random costs are smooth enough to pass the check even at an error of exactly ``tol``."""
    cost = torch.cat([3 * near_permutations(1), drawn(torch.rand, 3, 50, 50) / 20])
    weights = uniform(4, 50).requires_grad_()
    options = {"reg": 0.005, "tol": 1e-4, "engine": fast_engine}
    with mock.patch.object(refinement, "refine", wraps=refinement.refine) as refine:
        otbatch.solve(cost.requires_grad_(), **options).regularized.sum().backward()
        assert not refine.called
        otbatch.solve(cost, weights, **options).regularized.sum().backward()
    assert [len(call.args[1]) for call in refine.call_args_list] == [1]


def test_a_sample_that_cannot_be_refined_is_reported(iterative):
    cost, a = near_permutations(1).float(), uniform(50).float().requires_grad_()
    solution = otbatch.solve(cost, a, reg=0.005, engine="torch")
    with mock.patch.object(refinement, "_MOST_STEPS", 0):
        with pytest.warns(OTWarning, match="need more accuracy"):
            _ = solution.f
        with pytest.warns(OTWarning, match="gradient is approximate"):
            solution.linear.backward()


@pytest.mark.parametrize("fast_engine", ["torch-float32", "numba-float32"], indirect=True)
def test_the_gradient_in_a_heatmap_at_a_fine_blur(fast_engine):
    grid, (a, b) = Grid((40, 8)), drawn(torch.randn, 2, 2, 320).softmax(-1)
    a.requires_grad_()
    solution = otbatch.solve(grid, a.view(2, 40, 8), b.view(2, 40, 8), reg=0.5, engine=fast_engine)
    solution.linear.sum().backward()
    assert_near(centred(a.grad), centred(newton(grid, (), a, b, 0.5).gradients["linear"][0]))


@pytest.mark.parametrize("mass", [0.9, 0.99])
@pytest.mark.parametrize("field", ["linear", "regularized"])
def test_the_gradient_in_the_weights_of_partial_transport(field, mass):
    x = torch.cartesian_prod(torch.arange(4.0), torch.arange(3.0)) / 4 + 0.01 * torch.randn(12, 2)
    cost, b = torch.cdist(x, x + 0.02 * torch.randn(12, 2)).square(), simplex(12)
    direction = torch.randn(12) / 12

    def loss(a, **options):
        return getattr(otbatch.solve(cost, a, b, reg=0.01, partial=mass, **options), field)

    a = b.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(a, tol=1e-4), a)
    ahead, behind = (loss(b + step * direction, tol=1e-13, n_iter=5000) for step in (1e-7, -1e-7))
    assert (gradient @ direction).item() == pytest.approx((ahead - behind).item() / 2e-7, rel=RTOL)


def test_a_refinement_that_goes_wrong_is_dropped_and_reported(iterative):
    cost = near_permutations(1)
    solution = otbatch.solve(cost, reg=0.005, tol=1e-4, engine="torch")
    unchecked = otbatch.solve(cost, reg=0.005, tol=1.0001e-4, engine="torch").g

    def wild_step(iteration, point, *_):
        return 10 * torch.randn_like(point.g)

    with mock.patch.object(refinement, "_newton_step", wild_step), pytest.warns(OTWarning):
        assert torch.allclose(solution.g, unchecked)


def test_a_close_pair_may_start_from_a_batch():
    x = torch.rand(12, 2, dtype=torch.float32)
    y = x + 1e-4 * torch.randn_like(x)
    init = otbatch.solve(PointCloud(x, torch.stack([y, y + 0.1])), reg=0.02, engine="torch")
    values = otbatch.divergence(PointCloud(x, y), reg=0.02, init=init, engine="torch")
    expected = true_divergence(x, y, uniform(12), uniform(12), 0.02)[0].item()
    assert values.tolist() == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize("noise", [1e-3, 1e-4])
@pytest.mark.slow_for(noise=1e-3)
@beyond_triton
def test_the_gradient_of_a_divergence_between_nearly_equal_clouds(fast_engine, noise):
    size = 100 if fast_engine == "triton" else 500
    y = drawn(torch.rand, size, 3)
    x = (y + noise * drawn(torch.randn, size, 3)).requires_grad_()
    loss = otbatch.SamplesLoss(engine=fast_engine)(x, y)
    loss.backward()
    value, in_x = true_divergence(x, y, uniform(size), uniform(size), 2 * 0.05**2)
    assert loss.item() == pytest.approx(value.item() / 2, rel=1e-3)
    assert_near(x.grad[None], in_x[None] / 2)


def test_a_close_pair_is_tightened_under_vmap_and_compile_too():
    y = torch.rand(2, 40, 2, dtype=torch.float32)
    x = y + torch.tensor([1e-4, 0.1], dtype=torch.float32)[:, None, None] * torch.randn_like(y)
    gradient = torch.func.vmap(torch.func.grad(otbatch.PointCloudLoss(0.02, engine="torch")))
    expected = torch.stack(
        [true_divergence(*pair, *uniform(2, 40), 0.02)[1] for pair in zip(x, y, strict=True)]
    )
    assert_near(gradient(x, y), expected)
    assert_near(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x, y), expected)


@beyond_kernels
def test_the_divergence_of_clouds_far_below_the_blur_is_that_of_their_means(engine):
    x, y = 1e-4 * drawn(torch.rand, 50, 2), 1e-4 * (drawn(torch.rand, 50, 2) + 0.3)
    expected = (x.double().mean(0) - y.double().mean(0)).square().sum()
    loss = otbatch.PointCloudLoss(0.05, engine=engine)(x, y)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)


@beyond_kernels
def test_the_gradients_at_a_large_reg(engine):
    """To second order, the loss is the mean cost less its doubly centred variance over 2 reg."""
    cost, reg = drawn(torch.rand, 6, 7), torch.tensor(1e4, requires_grad=True)
    a = uniform(6).requires_grad_()
    loss = otbatch.solve(cost, a, reg=reg, engine=engine).linear
    in_a, in_reg = torch.autograd.grad(loss, (a, reg))
    variance = centred(centred(cost.double()).T).square().mean()
    assert in_reg.item() == pytest.approx(variance.item() / 1e8, rel=RTOL)
    assert_near(centred(in_a)[None], centred(cost.mean(-1))[None])


@beyond_triton
def test_the_gradient_in_the_blur_with_counts_as_weights(engine):
    x, y = drawn(torch.rand, 2, 60, 2)
    a, b = 1e4 * (drawn(torch.rand, 2, 60) + 0.5)
    blur = torch.tensor(0.1, requires_grad=True)
    otbatch.SamplesLoss(blur=blur, reach=0.5, engine=engine)(a, x, b, y).backward()
    ahead, behind = (true_divergence(x, y, a, b, 2 * t**2, rho=0.5)[0] / 2 for t in (0.101, 0.099))
    assert blur.grad.item() == pytest.approx((ahead - behind).item() / 0.002, rel=RTOL)


@beyond_triton
def test_the_gradient_in_counts_without_debiasing(engine):
    x, y = drawn(torch.rand, 2, 1, 60, 2)
    a, b = 1e4 * (drawn(torch.rand, 2, 1, 60) + 0.5)
    loss = otbatch.SamplesLoss(blur=0.1, reach=0.5, debias=False, engine=engine)
    loss(a.requires_grad_(), x, b, y).backward()
    in_a = newton("sqeuclidean", (x, y), a, b, 0.02, rho=0.5).gradients["regularized"][2]
    assert_near(a.grad, (in_a - 0.02 * (b.double().sum() - 0.5)) / 2)


def test_a_learned_cost_of_a_divergence_stays_symmetric(engine):
    points = drawn(torch.rand, 8, 2)
    cost = nn.Parameter((points[:, None] - points).square().sum(-1))
    a, b = drawn(torch.randn, 2, 8).softmax(-1)
    loss = otbatch.SinkhornLoss(cost, 0.1, objective="divergence", engine=engine)
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.01)
    loss(a, b).backward()

    pairs = (a, b), (a, a), (b, b)
    cross, own_a, own_b = (
        newton("dense", (cost[None],), u[None], v[None], 0.1).plan for u, v in pairs
    )
    assert_near(cost.grad[None], (cross + cross.mT - own_a - own_b) / 2)
    optimizer.step()
    assert torch.equal(cost, cost.T)
    assert loss(a, b).isfinite()


def test_a_tol_above_the_default_refines_nothing():
    a = uniform(50).requires_grad_()
    cloud = PointCloud(*(2 * [torch.rand(50, 2)]))
    with mock.patch.object(refinement, "refine", wraps=refinement.refine) as refine:
        otbatch.solve(cloud, a, reg=0.002, tol=2e-4).linear.backward()
        assert not refine.called
        otbatch.solve(cloud, a, reg=0.002, tol=1e-4).linear.backward()
        assert refine.called


def test_an_empty_bin_beyond_the_resolution_of_float64_counts_as_forbidden(fast_engine):
    cost, seed = drawn(torch.rand, 2, 4, 5)
    gradients = []
    for far in (1e13, math.inf):
        a, cost[0] = torch.tensor([0, 0.25, 0.25, 0.5], requires_grad=True), far
        plan = otbatch.solve(cost, a, reg=0.1, engine=fast_engine).plan
        gradients += torch.autograd.grad((plan * seed).sum(), a)
    assert gradients[0][0] == 0
    assert torch.allclose(*gradients, atol=1e-3)


def test_the_potential_of_a_column_that_is_too_light_to_show_in_the_error(fast_engine):
    cost = drawn(torch.rand, 16, 6, 2)
    a, b = (-torch.arange(6).square() / 2).softmax(0), torch.tensor([1.0, 1e-30])
    g = otbatch.solve(cost, a, b, reg=0.002, engine=fast_engine).g
    gains = (cost[:, :, 0] - cost[:, :, 1]).double() / 0.002
    expected = (gains + a.log()).logsumexp(1)
    assert ((g[:, 0] - g[:, 1]) / 0.002 - expected).abs().max() < RTOL


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_a_gradient_of_linear_that_is_far_smaller_than_the_potentials(fast_engine, offset):
    """Three near points and a far one, with equal sides. The gradient is below ``0.03 reg``."""
    x, b = 0.25 * drawn(torch.rand, 24, 4), drawn(torch.rand, 24, 4).softmax(-1)
    x[:, 0] += torch.linspace(3, 4.5, 24)
    cost, a = (x[:, :, None] - x[:, None]).square() + offset, b.clone().requires_grad_()
    otbatch.sinkhorn2(a, b, cost, 1.0, engine=fast_engine).sum().backward()
    expected = newton("dense", (cost,), a, b, 1.0).gradients["linear"][1]
    assert centred(a.grad - expected).norm(dim=1).max() < RTOL * NEGLIGIBLE


def test_the_potentials_in_the_tails_of_two_gaussians(fast_engine):
    """Both sides have weights that a float32 kernel must raise."""
    x = torch.linspace(0, 1, 24)
    centres = drawn(torch.rand, 2, 6, 1)
    a, b = (-(x - centres).square() / 0.008).softmax(-1).clamp_min(1e-35)
    cost = (x[:, None] - x).square().expand(6, -1, -1)
    solution = otbatch.solve(cost, a, b, reg=0.0015, engine=fast_engine)
    truth = newton("dense", (cost,), a, b, 0.0015)
    assert_near(centred(solution.f), centred(truth.f))
    assert_near(centred(solution.g), centred(truth.g))
