"""``barycenter``: against POT, its optimality condition and finite differences."""

import functools
import math

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

import otbatch
from otbatch import Grid, Status, barycenter, solve
from otbatch.core.precision import LIMITS
from otbatch.methods.barycenter import loop, sums
from otbatch.methods.barycenter.factorisation import Factorisation

from ..helpers import close, reported, simplex, small_working_set, spy, with_gradients

both = pytest.mark.parametrize("debias", [False, True])


def plane(height, width):
    cells = torch.cartesian_prod(torch.arange(float(height)), torch.arange(float(width)))
    return (cells[:, None] - cells).square().sum(-1)


@pytest.mark.cpu
@both
@pytest.mark.parametrize("kind", ["dense", "grid"])
@pytest.mark.slow_for(kind="dense")
def test_the_barycenter_of_pot(kind, debias):
    ot = pytest.importorskip("ot")
    histograms, weights = simplex(3, 12), simplex(3)
    function = ot.bregman.barycenter_debiased if debias else ot.bregman.barycenter
    arrays = histograms.T.numpy(), plane(3, 4).numpy()
    expected = function(*arrays, 0.7, weights.numpy(), method="sinkhorn_log", stopThr=1e-11)
    cost, bins = (plane(3, 4), (12,)) if kind == "dense" else (Grid((3, 4)), (3, 4))
    actual = barycenter(cost, histograms.view(3, *bins), weights, reg=0.7, debias=debias)
    close(actual, torch.from_numpy(expected).view(bins), 1e-8)


def disc(centre):
    cells = torch.linspace(0, 1, 64) - centre
    inside = (cells[:, None] ** 2 + cells**2 <= 0.2**2).float()
    return inside / inside.sum()


def digits(*indices):
    images = torch.tensor(pytest.importorskip("sklearn.datasets").load_digits().images)
    return (images / images.sum((1, 2), keepdim=True))[list(indices)]


def spectra(bins, pitches, width, floor):
    """Each has harmonics that fall as 1 / k, on a floor of noise."""
    orders, cells = torch.arange(1.0, 1 + bins // max(pitches)), torch.arange(float(bins))
    offsets = cells - torch.tensor(pitches)[:, None, None] * orders[:, None]
    heights = ((-((offsets / width) ** 2) / 2).exp() / orders[:, None]).sum(1) + floor
    return heights / heights.sum(-1, keepdim=True)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_shifted_discs_meet_halfway_at_a_wide_reg():
    ends = torch.stack([disc(0.25), disc(0.25).roll((32, 32), (0, 1))])
    result = barycenter(Grid((64, 64), 1 / 63), ends, reg=0.004)
    assert (result - disc(0.25).roll((16, 16), (0, 1))).abs().sum() < 3e-3


@pytest.mark.parametrize(
    ("kind", "reg"), [("grid", 1.5), ("grid", 5), ("grid", 100), ("dense", 5), ("points", 5)]
)
@pytest.mark.slow_for(reg=[1.5, 100])
@pytest.mark.slow_for(kind="points")
def test_a_digit_with_itself_is_that_digit_and_has_its_gradient(kind, reg):
    (digit,), grad_output = digits(3).float(), torch.randn(8, 8).float()
    points = 8 * torch.rand(64, 2)
    costs = {"dense": plane(8, 8) + 3, "points": torch.cdist(points, points) ** 2}
    cost = costs[kind].float() if kind in costs else Grid((8, 8))
    if kind in costs:
        digit, grad_output = digit.flatten(), grad_output.flatten()
    result = barycenter(cost, torch.stack([digit.requires_grad_(), digit]), reg=reg)
    assert (result - digit).abs().sum() < 5e-3
    assert relative_error(*torch.autograd.grad(result, digit, grad_output), grad_output) < 1e-2


def test_a_circle_whose_kernel_is_indefinite_keeps_its_histogram():
    apart = plane(1, 30).sqrt()
    cost, histograms = apart.minimum(30 - apart).square().float(), simplex(3, 30).float()
    means = barycenter(cost, torch.stack([histograms, histograms[[0, 0, 0]]]), reg=100)
    assert (means[1] - histograms[0]).abs().sum() < 5e-3


def test_a_wide_reg_still_sets_the_coarse_shape():
    """That of Gaussians is a Gaussian, whose variance depends on reg and solves one equation."""
    cells, variances, reg = torch.arange(81.0) - 40, torch.tensor([4.0, 100.0]), 100

    def gaussian(variance):
        return (-(cells**2) / (2 * variance[..., None])).softmax(-1)

    variance = variances.mean()
    for _ in range(100):
        roots = ((reg / 2) ** 2 + 4 * variances * variance).sqrt()
        variance = (roots.mean() ** 2 - (reg / 2) ** 2).sqrt() / 2
    result = barycenter(Grid(81), gaussian(variances).float(), reg=reg)
    assert variances.sqrt().mean() ** 2 < 0.9 * variance  # that at reg = 0
    assert abs(result.double() @ cells**2 / variance - 1) < 0.01


@pytest.mark.parametrize(("reg", "debias"), [(5, True), (1, True), (0.1, True), (0.1, False)])
@pytest.mark.slow_for(reg=[5, 0.1])
def test_the_default_gradient_is_that_of_finite_differences(reg, debias):
    histograms, weights = digits(*range(12)).view(4, 3, 8, 8), simplex(4, 3)
    grad_output, along_weights = torch.randn(4, 8, 8), torch.randn(4, 3)
    changes = histograms * torch.randn_like(histograms)
    changes -= histograms * changes.sum((-2, -1), keepdim=True)

    def loss(steps, dtype, **options):
        moved = histograms + steps[0, :, None, None, None] * changes
        inputs = moved.to(dtype), (weights + steps[1, :, None] * along_weights).to(dtype)
        result = barycenter(Grid((8, 8)), *inputs, reg=reg, debias=debias, **options)
        return (result * grad_output).sum((1, 2))

    actual = grad(lambda steps: loss(steps, torch.float32).sum())(torch.zeros(2, 4))
    precise = functools.partial(loss, dtype=torch.float64, tol=1e-12)
    for own, steps in zip(actual, 1e-6 * torch.eye(2)[:, :, None].expand(2, 2, 4), strict=True):
        assert relative_error(own, (precise(steps) - precise(-steps)) / 2e-6) < 3e-3


@pytest.mark.slow
def test_narrow_harmonics_converge_to_the_mean_of_their_quantiles():
    """On a line, that is the barycenter at reg = 0. A reg of 1 moves its mass by under a bin."""
    histograms = spectra(1025, (40.0, 55.0), 1.5, 1e-4)
    result = barycenter(Grid(1025), histograms.float(), reg=1, debias=False, check="raise")
    levels = (torch.arange(10**5) + 0.5) / 10**5
    first, second, actual = (torch.searchsorted(h.cumsum(0), levels) for h in (*histograms, result))
    assert (actual - (first + second) / 2).abs().mean() < 0.5


@both
def test_a_factorisation_on_cells_gives_what_one_on_bins_gives(debias, monkeypatch):
    def run():
        function = lambda *t: barycenter(Grid(96), *t, reg=0.5, debias=debias, tol=1e-7)  # noqa: E731
        return with_gradients(function, spectra(96, (13.0, 21.0), 1.0, 1e-4), torch.ones(2))

    monkeypatch.setattr("otbatch.methods.barycenter.phases.factorise_after", lambda _: 20)
    expected = run()
    monkeypatch.setattr("otbatch.methods.barycenter.factorisation.MOST_CELLS", 24)
    with spy(loop, "Jacobian") as refined:
        for actual, own in zip(run(), expected, strict=True):
            assert relative_error(actual, own) < 1e-3
    assert refined.called


def objective(cost, histograms, weights, candidates, reg, debias):
    options = {"reg": reg, "engine": "torch", "n_iter": 3000}
    value = solve(cost, histograms, candidates[..., None, :], **options).regularized @ weights
    if debias:
        return value - solve(cost, candidates, candidates, **options).regularized / 2
    return value + reg * torch.xlogy(candidates, candidates).sum(-1)


@both
@pytest.mark.parametrize("ratio", [100, 1e3, 1e4])
@pytest.mark.parametrize("kind", ["dense", "grid"])
@pytest.mark.slow_for(ratio=1e4)
def test_no_histogram_nearby_is_better_down_to_a_small_reg(kind, ratio, debias):
    dense, histograms, weights = plane(1, 12), simplex(3, 12, zeros=0.4), simplex(3)
    reg = float(dense.max()) / ratio
    cost = dense if kind == "dense" else Grid(12)
    result = barycenter(cost, histograms, weights, reg=reg, debias=debias, tol=1e-8)
    close(result.sum(), 1.0)
    towards = torch.cat([torch.eye(12), histograms])
    candidates = torch.cat([result[None], result.lerp(towards, 1e-3)])
    with reported():  # the truth's own solves are near a kink
        values = objective(dense, histograms, weights, candidates, reg, debias)
    assert (values[1:] - values[0]).min() > -1e-7


@pytest.mark.parametrize("reg", [0.02, 0.5])
def test_the_debiased_mean_of_one_histogram_is_itself(reg):
    histogram = simplex(30, zeros=0.5)
    close(barycenter(Grid(30), histogram.expand(2, 30), reg=reg, tol=1e-8), histogram, 1e-4)


def test_a_bin_that_was_wrongly_emptied_does_not_pass_for_converged():
    run = functools.partial(barycenter, plane(1, 12), simplex(64, 3, 12, zeros=0.4), reg=1.0)
    assert (run(tol=1e-4) - run(tol=1e-11)).abs().sum(-1).max() < 5e-3


@pytest.mark.parametrize(("reg", "n_iter"), [(1, 100), (5, 250)])
def test_iterations_alone_soon_empty_the_light_bins_and_fill_them_again(reg, n_iter):
    """Steps that only multiply each bin need more than that."""
    histograms = digits(*range(48)).view(16, 3, 8, 8)
    barycenter(Grid((8, 8)), histograms, reg=reg, tol=1e-7, n_iter=n_iter, check="raise")


@both
@pytest.mark.parametrize(("size", "is_near"), [(30, True), (60, False)])
def test_a_wide_grid_uses_the_log_domain_only_far_from_the_mass(size, is_near, debias):
    histograms = torch.nn.functional.pad(simplex(2, 3, 16), (0, size - 16))
    grad_output = torch.randn(2, size)

    def run(cost):
        leaves = histograms.clone().requires_grad_(), torch.tensor([2.0, 1, 1], requires_grad=True)
        result = barycenter(cost, *leaves, reg=1, debias=debias, tol=1e-10)
        in_histograms, in_weights = torch.autograd.grad(result, leaves, grad_output)
        return result, in_histograms[..., :16], in_weights

    assert (size - 1) ** 2 > LIMITS[torch.float64].span
    with spy(sums, "_logsumexp") as in_logs:
        actual = run(Grid(size))
    assert in_logs.called != is_near
    close(actual, run(plane(1, size)), 1e-6)


def test_a_cost_of_each_bin_alone_changes_no_debiased_barycenter():
    histograms, own = simplex(4, 3, 12, zeros=0.4), 1000 * torch.rand(12)
    run = functools.partial(barycenter, histograms=histograms, reg=1, n_iter=400, check="raise")
    close(run(plane(1, 12) + own + own[:, None]), run(plane(1, 12)), 1e-7)


@both
@pytest.mark.parametrize("n_iter", [1, 2, 3, 4, 9])
def test_a_fixed_budget_counts_every_iteration(n_iter, debias):
    options = {"reg": 0.5, "debias": debias, "n_iter": n_iter, "tol": 0, "check": "ignore"}
    with spy(sums.GridSums, "received") as iterations:
        close(barycenter(Grid(30), simplex(3, 30), **options).sum(), 1.0)
    assert iterations.call_count == n_iter


def test_slow_samples_get_newtons_steps():
    points = torch.rand(20, 2)
    cost, histograms = torch.cdist(points, points) ** 2 / 2, simplex(2, 3, 20)
    with spy(loop, "by_newton") as newton:
        barycenter(cost, histograms, reg=1e-4, debias=False)
        assert newton.call_count == 1
        with reported() as causes:
            barycenter(cost, histograms, reg=1e-4, debias=False, n_iter=499)
    assert newton.call_count == 1 and causes == [Status.NOT_CONVERGED]


@both
@pytest.mark.parametrize("cost", [plane(1, 6), Grid(6)], ids=["dense", "grid"])
@pytest.mark.parametrize("reg", [0.6, 8])
@pytest.mark.slow_for(reg=8)
def test_first_derivatives(reg, cost, debias):
    def function(logits, weights, mass):
        histograms = mass * logits.softmax(-1)
        return barycenter(cost, histograms, weights, reg=reg, debias=debias, tol=1e-13)

    leaves = torch.randn(2, 3, 6), torch.rand(3) + 0.1, torch.tensor(2.0)
    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in leaves], fast_mode=True)


@both
def test_one_sided_slopes_at_an_empty_bin_and_a_zero_weight(debias):
    def function(histograms, weights):
        options = {"reg": 0.8, "debias": debias, "tol": 1e-13, "check": "ignore"}
        return (barycenter(plane(1, 6), histograms, weights, **options) * seed).sum()

    point, seed = (simplex(3, 6), torch.tensor([0.6, 0.4, 0])), torch.randn(6)
    point[0][0] = torch.tensor([0.2, 0.1, 0, 0.3, 0.2, 0.2])
    slopes = grad(function, (0, 1))(*point)
    for k, place in enumerate([(0, 2), 2]):
        moved = [t.clone() for t in point]
        moved[k][place] += 1e-7
        close(slopes[k][place], (function(*moved) - function(*point)) / 1e-7, 1e-4)


@both
def test_a_factorisation_gives_the_gradient_of_the_iterations(debias, monkeypatch):
    def run():
        function = lambda *t: barycenter(Grid(9), *t, reg=0.5, debias=debias)  # noqa: E731
        return with_gradients(function, *arguments)

    arguments = simplex(2, 3, 9), simplex(3)
    expected = run()
    monkeypatch.setattr("otbatch.methods.barycenter.phases.factorise_after", lambda _: 2)
    with spy(Factorisation, "solve") as factorised:
        close(run(), expected, 1e-6)
    assert factorised.called


def test_backward_keeps_nothing_for_each_iteration():
    def saved(n_iter):
        sizes, histograms = [], simplex(2, 3, 9).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            barycenter(Grid(9), histograms, reg=0.5, n_iter=n_iter, tol=0)
        return sum(sizes)

    assert 0 < saved(2) == saved(50)


def test_batch_chunks_vmap_compile_and_loop_agree():
    costs, histograms, weights = (
        plane(2, 3) * (1 + torch.rand(4, 1, 1)),
        simplex(2, 6),
        simplex(4, 2),
    )
    regs = torch.tensor([0.5, 0.01, 0.2, 50])

    def mixed(cost, weights, reg):
        return barycenter(cost, histograms, weights, reg=reg)

    def loss(*arguments):
        return mixed(*arguments).square().sum()

    arguments = costs, weights, regs
    expected = torch.stack([mixed(*own) for own in zip(*arguments, strict=True)])
    close(mixed(*arguments), expected)
    close(vmap(mixed)(*arguments), expected)
    with small_working_set(100):
        close(mixed(*arguments), expected)
    compiled = torch.compile(vmap(grad(loss, 1)), fullgraph=True, backend="aot_eager")
    close(compiled(*arguments), grad(loss, 1)(*arguments), 1e-6)
    assert mixed(costs[:0], weights[:0], 0.5).shape == (0, 6)


def test_nothing_is_read_without_a_tol_or_a_check():
    histograms = torch.empty(2, 3, 4, 5, device="meta", requires_grad=True)
    barycenter(Grid((4, 5)), histograms, reg=0.01, n_iter=4, tol=0, check="ignore").sum().backward()
    assert histograms.grad.shape == histograms.shape


@pytest.mark.parametrize("options", [{}, {"tol": 0, "n_iter": 100, "check": "ignore"}], ids=str)
@pytest.mark.parametrize("reg", [0.5, 20])
def test_a_bad_sample_harms_no_other(reg, options):
    costs, histograms, weights = plane(1, 5).repeat(8, 1, 1), simplex(8, 3, 5), simplex(8, 3)
    histograms[1, 0, 0], weights[2, 0], costs[3, 0, 1], costs[4, 2, 2] = math.nan, -1, 9, math.nan
    histograms[5, 1], weights[6, 2], histograms[6, 2] = 0, 0, math.nan
    histograms[7, 0] *= 3

    def mixed(histograms, weights, cost=costs):
        return barycenter(cost, histograms, weights, reg=reg, **options)

    with reported() as causes:
        results, *gradients = with_gradients(mixed, histograms, weights)
    flags = {Status.INVALID, Status.EMPTY, Status.MASS_MISMATCH}
    assert set(causes) == (set() if options else flags)
    assert results[1:5].isnan().all() and not results[5].any()
    assert all(own.isfinite().all() and not own[1:6].any() for own in gradients)
    close(results[0], mixed(histograms[0], weights[0], costs[0]))
    close(results[6], mixed(histograms[6, :2], weights[6, :2], costs[0]))
    close(results[7].sum(), 1 + 2 * weights[7, 0])


@both
@pytest.mark.parametrize("far", [1e9, math.inf])
@pytest.mark.parametrize("reg", [0.5, 20])
def test_forbidden_pairs_keep_blocks_apart(reg, far, debias):
    cost, halves = plane(1, 8), simplex(2, 3, 4)
    cost[:4, 4:] = cost[4:, :4] = far
    options = {"reg": reg, "debias": debias}
    actual = barycenter(cost, torch.cat(list(halves), -1), **options)
    close(actual, barycenter(plane(1, 4), halves, **options).flatten(), 1e-6)


@both
@pytest.mark.parametrize("far", [math.inf, 3e38])
@pytest.mark.slow_for(far=3e38)
def test_histograms_that_cannot_meet_are_reported(far, debias):
    cost = plane(1, 8).masked_fill(plane(1, 8) > 2, far)
    with pytest.warns(otbatch.OTWarning, match="NOT_CONVERGED"):
        barycenter(cost, torch.eye(8)[[0, 7]], reg=0.5, debias=debias, n_iter=500)


def test_a_histogram_without_weight_may_overflow():
    histograms = simplex(2, 5)
    histograms[1] = torch.finfo(histograms.dtype).max
    close(barycenter(Grid(5), histograms, torch.tensor([1.0, 0.0]), reg=0.2), histograms[0], 1e-7)


def test_half_precision_and_masks():
    masks = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 0, 1, 1]]).bool()
    expected = barycenter(Grid(5), masks / 2, reg=0.5, debias=False)
    close(barycenter(Grid(5), masks, reg=0.5, debias=False), expected)
    half = barycenter(Grid(5), masks.half() / 2, reg=0.5, debias=False)
    assert half.dtype == torch.float32
    close(half, expected, 1e-4)


def test_other_derivatives_are_refused():
    histograms, cost = simplex(2, 4), plane(1, 4)

    def function(weights):
        return barycenter(cost, histograms, weights, reg=0.5)[0]

    for transform, words in ((jacfwd, "forward mode"), (lambda f: jacrev(jacrev(f)), "only first")):
        with pytest.raises(NotImplementedError, match=words):
            transform(function)(simplex(2))
    with pytest.raises(NotImplementedError, match="no gradient in cost"):
        barycenter(cost.requires_grad_(), histograms, reg=0.5)


@pytest.mark.parametrize(
    "wrong",
    [
        {"cost": torch.rand(3, 4)},
        {"cost": otbatch.PointCloud(torch.rand(4, 1), torch.rand(4, 1))},
        {"histograms": torch.rand(4)},
        {"histograms": torch.ones(2, 4, dtype=torch.long)},
        {"weights": torch.rand(3)},
        {"debias": 1},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} "):
        barycenter(**{"cost": Grid(4), "histograms": simplex(2, 4), "reg": 0.5, **wrong})
