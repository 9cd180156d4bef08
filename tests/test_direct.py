"""The direct route returns what the general route returns, or is not taken."""

import contextlib
import functools
import math
import weakref

import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import OTWarning, PointCloud, PointCloudLoss, SinkhornLoss, divergence
from otbatch.ops import operators

from .helpers import close, relative_error, rerouted, simplex, spy, with_gradients

pytestmark = pytest.mark.cpu
pytest.importorskip("numba")

LINE = (torch.arange(6.0)[:, None] - torch.arange(6.0)).double().square() / 25


@contextlib.contextmanager
def general_passes():
    """Collects "forward" and "backward" if the general route has run them."""
    passes = []
    with (
        spy(operators, "solve") as solved,
        spy(operators, "normalize") as normalized,
        spy(operators, "pullback") as pulled_back,
    ):
        yield passes
    passes += ["forward"] * (solved.called or normalized.called) + ["backward"] * pulled_back.called


def compare(function, *tensors):
    """Check the value and the gradients against the general route's. Return ``general_passes``."""
    with general_passes() as passes:
        actual = with_gradients(function, *tensors)
    with rerouted("direct.MOST_PAIRS", 0), general_passes() as all_passes:
        expected = with_gradients(function, *tensors)
    assert all_passes == ["forward", "backward"]
    for own, general in zip(actual, expected, strict=True):
        size = float(general.nan_to_num(0, 0, 0).abs().max())
        tolerance = 20 * torch.finfo(own.dtype).eps * size
        torch.testing.assert_close(own, general, atol=tolerance, rtol=0, equal_nan=True)
    return passes


def histogram_loss(reg=0.05, **options):
    return lambda cost, a, b: SinkhornLoss(cost, reg, reduction="none", **options)(a, b)


def apart(*shape):
    """Two histograms on ``LINE`` that are far from each other."""
    tilt = torch.arange(6.0).exp()
    a, b = simplex(*shape, 6) * tilt, simplex(*shape, 6) / tilt
    return a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)


CALLS = {
    "shared cost": lambda: (histogram_loss(), torch.rand(5, 7), simplex(3, 5), simplex(3, 7)),
    "one sample": lambda: (histogram_loss(), torch.rand(5, 7).T, simplex(7), simplex(5)),
    "shared weights": lambda: (histogram_loss(), torch.rand(2, 3, 5, 7), simplex(5), simplex(7)),
    "empty bins": lambda: (
        histogram_loss(0.3, objective="regularized"),
        torch.rand(5, 7),
        *(4 * simplex(3, size, zeros=0.3) for size in (5, 7)),
    ),
    "unbalanced": lambda: (
        histogram_loss(0.3, objective="regularized", unbalanced=(0.5, 2.0)),
        torch.rand(3, 5, 7),
        simplex(3, 5),
        2 * simplex(3, 7),
    ),
    "vmap": lambda: (
        vmap(lambda cost, a, b: otbatch.sinkhorn2(a, b, cost, 0.05), (None, 1, 0)),
        torch.rand(5, 7),
        simplex(3, 5).T,
        simplex(3, 7),
    ),
    "divergence of counts": lambda: (
        lambda a, b: divergence(LINE.to(a), a, b, reg=0.05),
        *(300 * weights for weights in apart(3)),
    ),
    "divergence from a shared side": lambda: (
        lambda a, b: divergence(LINE.to(a), a, b, reg=0.05),
        apart(3)[0],
        apart()[1],
    ),
    "divergence of clouds": lambda: (
        PointCloudLoss(0.05, reduction="none"),
        torch.rand(3, 5, 2),
        torch.rand(7, 2) + 0.5,
        simplex(3, 5, zeros=0.2),
        simplex(7),
    ),
    "SamplesLoss": lambda: (otbatch.SamplesLoss(p=1), torch.rand(9, 3), torch.rand(12, 3) + 0.5),
    "tiny scores": lambda: (otbatch.normalize, torch.randn(2, 19, 4, 3).mT),
    "larger scores": lambda: (
        lambda scores: otbatch.normalize(scores, temperature=0.5, log=True),
        torch.randn(30, 21),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_small_step_is_direct_and_agrees_with_the_general_route(name, dtype):
    torch.set_default_dtype(dtype)
    function, *tensors = CALLS[name]()
    assert compare(function, *(tensor.to(dtype) for tensor in tensors)) == []


def test_a_direct_divergence_agrees_with_the_reference_engine():
    def loss(engine):
        return lambda x, y, a, b: divergence(PointCloud(x, y), a, b, reg=0.2, engine=engine)

    tensors = torch.rand(2, 5, 2), torch.rand(4, 2) + 1, 3 * simplex(2, 5), 3 * simplex(4)
    with general_passes() as passes:
        actual = with_gradients(loss("numba"), *tensors)
    assert passes == []
    close(actual, with_gradients(loss("reference"), *tensors))


@pytest.mark.parametrize(("samples", "passes"), [(64, []), (65, ["forward", "backward"])])
def test_the_largest_direct_step(samples, passes):
    a, b = torch.randn(2, samples, 64).softmax(-1)
    assert compare(histogram_loss(0.2), torch.rand(64, 64), a, b) == passes


def with_entry(tensor, value):
    tensor.view(-1)[1] = value
    return tensor


NOT_DIRECT = {
    "a NaN": lambda: (
        histogram_loss(check="ignore"),
        LINE,
        with_entry(simplex(3, 6), math.nan),
        simplex(3, 6),
    ),
    "unequal masses": lambda: (histogram_loss(check="ignore"), LINE, simplex(6), 2 * simplex(6)),
    "close weights": lambda: (
        histogram_loss(),
        LINE.float(),
        *(0.01 * torch.randn(2, 6)).softmax(-1).float(),
    ),
    "a fixed budget": lambda: (histogram_loss(tol=0, n_iter=20), LINE, *apart(3)),
    "unrolled iterations": lambda: (histogram_loss(unroll=True), LINE, *apart(3)),
    "mixed dtypes": lambda: (histogram_loss(), LINE.float(), *apart(3)),
    "all pairs": lambda: (histogram_loss(), LINE, apart(3, 1)[0], apart(2)[1]),
    "a small divergence": lambda: (
        lambda x: divergence(PointCloud(x, x.detach() + 1e-3), reg=0.05),
        torch.rand(6, 2),
    ),
    "a divergence's matrix": lambda: (functools.partial(divergence, reg=0.05), LINE, *apart(3)),
    "padding": lambda: (
        otbatch.normalize,
        torch.randn(4, 4).index_fill(0, torch.tensor(2), torch.finfo(torch.float64).min),
    ),
    "huge scores": lambda: (otbatch.normalize, with_entry(torch.randn(4, 4), 1e30).float()),
}


@pytest.mark.parametrize("name", NOT_DIRECT)
def test_the_general_route_takes_what_the_kernels_do_not_settle(name):
    assert compare(*NOT_DIRECT[name]()) == ["forward", "backward"]


def test_an_asymmetric_matrix_is_still_reported():
    with pytest.warns(OTWarning, match="INVALID"):
        assert divergence(LINE + LINE.triu(), *apart(), reg=0.05).isnan()


def test_a_gradient_that_the_kernel_declines_comes_from_the_general_route():
    """Near a permutation, the gradient in the weights needs Newton's steps in float64."""
    x = torch.rand(50, 2).float()
    cost = torch.cdist(x, x + 0.02 * torch.randn_like(x)).square()
    a = torch.full((50,), 1 / 50).float().requires_grad_()
    with general_passes() as passes:
        loss = otbatch.sinkhorn2(a, a.detach(), cost, 0.005)
    assert passes == []
    with general_passes() as passes:
        (actual,) = torch.autograd.grad(loss, a)
    assert passes == ["forward", "backward"]
    (expected,) = torch.autograd.grad(otbatch.solve(cost, a, a.detach(), reg=0.005).linear, a)
    close(actual, expected, 0)


def test_second_derivatives_of_inputs_that_depend_on_each_other():
    def loss(x):
        return PointCloudLoss(0.3, tol=1e-13)(x, 2 * x + 1)

    x = torch.rand(4, 2, requires_grad=True)
    with general_passes() as passes:
        (first,) = torch.autograd.grad(loss(x), x)
    assert passes == []
    close(torch.autograd.grad(loss(x), x, create_graph=True)[0], first, 1e-10)
    assert torch.autograd.gradgradcheck(loss, x)


def test_a_batch_of_cotangents():
    (a, b), loss = apart(3), SinkhornLoss(LINE, 0.05, reduction="none")
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda a: loss(a, b), a)
    assert relative_error(jacobian(lambda a: loss(a, b), a, vectorize=True), expected) < 1e-12


def test_backward_may_be_repeated_and_then_releases_the_inputs():
    leaf = torch.rand(3, 5, 5, requires_grad=True)
    loss = otbatch.sinkhorn2([], [], leaf, 0.1)
    step = weakref.ref(loss.grad_fn.steps[0].pull_back)
    loss = loss.sum()
    close(torch.autograd.grad(loss, leaf, retain_graph=True), torch.autograd.grad(loss, leaf), 0)
    assert step() is None


def test_backward_uses_the_copies_that_a_hook_has_saved():
    x, y, loss = torch.rand(5, 2, requires_grad=True), torch.rand(6, 2) + 1, PointCloudLoss(0.1)
    expected = torch.autograd.grad(loss(x, y), x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        value = loss(x, y)
    y.uniform_()
    close(torch.autograd.grad(value, x), expected, 1e-12)


BACKWARDS = {
    "inference mode": lambda pull_back, one: torch.inference_mode()(pull_back)(one),
    "compiled": lambda pull_back, one: torch.compile(pull_back, backend="eager")(one),
    "jvp": lambda pull_back, one: torch.func.jvp(pull_back, (one,), (one,))[1],
}


@pytest.mark.parametrize("context", BACKWARDS)
def test_backward_finds_the_general_route_in_any_context(context):
    """The gradient in a divergence's matrix always comes from there."""
    cost = LINE.clone().requires_grad_()
    loss = divergence(cost, *apart(), reg=0.05)

    def pull_back(cotangent):
        keep = {"retain_graph": True, "create_graph": context == "jvp"}
        return torch.autograd.grad(loss, cost, cotangent, **keep)[0]

    close(BACKWARDS[context](pull_back, torch.ones(())), pull_back(torch.ones(())), 1e-9)


@pytest.mark.parametrize("mass", [1e-170, 1e160])
def test_the_gradient_of_a_divergence_does_not_depend_on_the_mass(mass):
    def gradient(mass):
        return with_gradients(lambda a, b: divergence(LINE, a, b, reg=0.05), mass * a, mass * b)[1:]

    a, b = apart()
    close(gradient(mass), gradient(1.0), 1e-8)


@pytest.mark.filterwarnings("error")
def test_masses_beyond_each_others_range_give_no_warning_of_numpys():
    a, b = (weights.float() for weights in apart())
    assert divergence(LINE.float(), 1e-40 * a, b, reg=0.05, check="ignore") >= 0


def test_an_input_that_is_changed_before_backward_raises():
    cost = 2 * torch.rand(5, 5, requires_grad=True)
    loss = otbatch.sinkhorn2([], [], cost, 0.1)
    cost += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("wrong", [{"numItermax": 1000.0}, {"unroll": 0}, {"check": ["warn"]}])
def test_a_wrong_option_raises_after_an_equal_right_one(wrong):
    otbatch.sinkhorn2([], [], LINE, 0.1)
    with pytest.raises((TypeError, ValueError), match="Pass"):
        otbatch.sinkhorn2([], [], LINE, 0.1, **wrong)


def features(*shape, d=64):
    """In 64 dimensions their squared distances are about 44."""
    return torch.randn(*shape, d, dtype=torch.float32).relu()


def on_a_wide_matrix(function, *tensors):
    """Check the value and the gradients against float64. Return whether ``sharp`` gave them."""
    from otbatch.kernels.numba import sharp

    with spy(sharp.WideDistances, "pullback") as pulled_back, general_passes() as passes:
        actual = with_gradients(function, *tensors)
    expected = with_gradients(function, *(t.double() for t in tensors))
    assert all(own.dtype == torch.float32 for own in actual)
    assert relative_error(actual[0], expected[0]) < 1e-5
    assert max(map(relative_error, actual[1:], expected[1:])) < 1e-2
    return pulled_back.called and not passes


@pytest.mark.parametrize("objective", ["linear", "regularized", "divergence"])
@pytest.mark.parametrize("batches", [((), ()), ((3,), (3,)), ((3,), ()), ((), (3,))], ids=str)
def test_sharp_features_are_solved_on_a_float64_matrix(objective, batches):
    loss = PointCloudLoss(1e-4, objective=objective, reduction="none")
    assert on_a_wide_matrix(loss, features(*batches[0], 7), features(*batches[1], 9))


@pytest.mark.parametrize(
    ("d", "reg", "offset", "is_taken"),
    [(64, 1e-4, 0, True), (63, 1e-4, 0, False), (64, 1e-2, 0, False), (64, 1e-4, 20, False)],
)
def test_which_features_are_sharp(d, reg, offset, is_taken):
    x, y = features(7, d=d) + offset, features(9, d=d) + offset
    assert on_a_wide_matrix(PointCloudLoss(reg), x, y) == is_taken


def test_sharp_features_with_undefined_padding_take_the_general_route():
    x, y, mask = features(7), features(9), torch.arange(9) < 8
    y[8] = math.nan
    assert not on_a_wide_matrix(lambda x, y: PointCloudLoss(1e-4)(x, y, None, mask), x, y)
