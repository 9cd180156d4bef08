"""``exact_1d`` and ``sliced``, against the linear program and finite differences."""

import contextlib
import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.func import grad, hessian, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from otbatch import exact_1d, sliced

from ..helpers import Operations, as_on_apple, close, relative_error, simplex, with_gradients

POWERS = [1, 1.5, 2, 3]
PERIODS = [None, 3.0]
CALLS = {
    "line": lambda x, y, *weights: exact_1d(x[..., 0], y[..., 0], *weights, p=2),
    "circle": lambda x, y, *weights: exact_1d(x[..., 0], y[..., 0], *weights, p=2, period=3),
    "sliced": lambda *inputs: sliced(*inputs, directions=torch.tensor([[0.6, 0.8], [1.0, 0.0]])),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def clouds(batch=3, n=5, m=4):
    weights = torch.rand(batch, n) + 0.1, torch.rand(batch, m) + 0.1
    return [torch.randn(batch, n, 2), torch.randn(batch, m, 2), *weights]


def cost_matrix(x, y, p, period):
    gaps = (x[..., :, None] - y[..., None, :]).abs()
    return (gaps if period is None else torch.minimum(gaps % period, -gaps % period)) ** p


def linear_program(x, y, a, b, p, period):
    ot = pytest.importorskip("ot")
    problems = a / a.sum(-1, True), b / b.sum(-1, True), cost_matrix(x, y, p, period)
    arrays = [tensor.numpy(force=True) for tensor in problems]
    return torch.tensor([float(ot.emd2(*problem)) for problem in zip(*arrays, strict=True)])


def awkward_side(count, size):
    """Points that are real or tie, with weights that are real, equal or small counts."""
    points = 4 * torch.randn(count, size)
    points = points.where(torch.rand(count, 1) < 0.5, points.round() / 2)
    kind = torch.randint(4, (count, 1))
    weights = torch.rand(count, size).where(kind < 2, 1.0)
    weights = weights.where(kind < 3, torch.randint(3, (count, size)))
    weights = weights.where((kind > 0) | (torch.rand(count, size) < 0.5), 0.0)
    return points, weights.where(weights.sum(-1, True) > 0, 1.0)


@pytest.mark.parametrize("period", PERIODS)
@pytest.mark.parametrize("p", POWERS)
def test_the_value_is_optimal_and_the_weights_get_optimal_potentials(p, period):
    for n, m in [(1, 1), (1, 5), (4, 1), (2, 2), (6, 6), (4, 8), (9, 6), (30, 23)]:
        (x, a), (y, b) = awkward_side(20, n), awkward_side(20, m)
        value = exact_1d(x, y, a.requires_grad_(), b.requires_grad_(), p=p, period=period)
        close(value, linear_program(x, y, a, b, p, period), 1e-12, 1e-12)

        f, g = torch.autograd.grad(value.sum(), (a, b))
        f, g = f * a.sum(-1, True), g * b.sum(-1, True)
        close((f * a).sum(-1), torch.zeros(20), 1e-9)
        close((g * b).sum(-1), torch.zeros(20), 1e-9)
        slack = cost_matrix(x, y, p, period) - f[:, :, None] - g[:, None] - value[:, None, None]
        # Each potential is the c-transform of the other, at the empty bins too.
        close(slack.where(b[:, None] > 0, math.inf).amin(2), torch.zeros(20, n), 1e-9)
        close(slack.where(a[:, :, None] > 0, math.inf).amin(1), torch.zeros(20, m), 1e-9)


@pytest.mark.parametrize("period", PERIODS)
@pytest.mark.parametrize(("n", "m"), [(7, 7), (6, 9), (1, 3)])
def test_default_weights_are_uniform(n, m, period):
    x, y, a, b = awkward_side(10, n)[0], torch.randn(10, m), torch.ones(10, n), torch.ones(10, m)
    with Operations() as operations:
        value = exact_1d(x, y, p=1.5, period=period)
    assert ("aten::searchsorted" in operations.names) == (n != m or period is not None)
    close(value, linear_program(x, y, a, b, 1.5, period), 1e-12)
    b = torch.rand(10, m)
    close(exact_1d(x, y, None, b, period=period), linear_program(x, y, a, b, 1, period), 1e-12)


@pytest.mark.parametrize("period", PERIODS)
@pytest.mark.parametrize("p", POWERS)
def test_gradients_are_the_one_sided_differences_of_the_linear_program(p, period):
    x, y, a, b = 2 * torch.randn(4, 7), 2 * torch.randn(4, 6), torch.rand(4, 7), torch.rand(4, 6)
    for points, weights in ((x, a), (y, b)):  # empty bins at both ends of both sides, and within
        weights.scatter_(-1, points.argsort()[:, [0, 3, -1]], 0.0)
    inputs = [tensor.requires_grad_() for tensor in (x, y, a, b)]
    gradients = torch.autograd.grad(exact_1d(*inputs, p=p, period=period).sum(), inputs)
    value = linear_program(*inputs, p, period)
    for k, gradient in enumerate(gradients):
        for column, step in enumerate(1e-7 * torch.eye(gradient.shape[-1])):
            moved = linear_program(*inputs[:k], inputs[k] + step, *inputs[k + 1 :], p, period)
            close(gradient[:, column], (moved - value) / 1e-7, 1e-5, 1e-5)


@every_call
def test_forward_mode_and_second_derivatives_are_the_finite_differences(call):
    inputs = [tensor.requires_grad_() for tensor in clouds(batch=1)]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("period", PERIODS)
@pytest.mark.parametrize("p", POWERS)
def test_equal_sides_have_no_cost_and_no_gradient(p, period):
    x, a, order = torch.randn(3, 9), torch.rand(3, 9), torch.randperm(9)
    loss = functools.partial(exact_1d, p=p, period=period)
    for result in with_gradients(loss, x, x[:, order], a, a[:, order]):
        close(result, torch.zeros_like(result), 1e-12)
    assert not any(result.any() for result in with_gradients(loss, x, x))


def test_the_squared_cost_is_curved_at_coincident_points():
    x = torch.arange(4.0)
    close(hessian(lambda moved: exact_1d(moved, x, p=2))(x), torch.eye(4) / 2)


@every_call
@pytest.mark.parametrize("scale", [1e-300, 7.0, 1e308])
def test_each_side_is_divided_by_its_mass(call, scale):
    x, y, a, b = clouds()
    close(call(x, y, a * scale, b), call(x, y, a / a.sum(-1, True), b / b.sum(-1, True)), 1e-12)


@every_call
@pytest.mark.parametrize("filler", [math.nan, math.inf, -1e9, 1e130, 1e308])
@pytest.mark.parametrize("is_mask", [True, False])
def test_padding_is_as_if_absent(call, filler, is_mask):
    x, y, _, b = clouds()
    mask = torch.arange(5) % 3 > 0
    a = mask if is_mask else mask.double()
    padded = x.where(mask[:, None], filler)
    value, of_x, *others = with_gradients(lambda x, y, b: call(x, y, a, b), padded, y, b)
    expected = with_gradients(lambda x, y, b: call(x, y, None, b), x[:, mask], y, b)
    close((value, of_x[:, mask], *others), expected, 1e-12)
    assert not of_x[:, ~mask].any()


@pytest.mark.parametrize("far", [-1e9, 1e9, 1e130, math.nan])
def test_a_far_empty_bin_leaves_the_other_weights_their_gradient(far):
    x, y, a, b = torch.randn(6), torch.randn(4), torch.rand(6), torch.rand(4)
    x[0], a[0] = far, 0
    value, of_a = with_gradients(lambda a: exact_1d(x, y, a, b, p=3), a)
    close((value, of_a[1:]), with_gradients(lambda a: exact_1d(x[1:], y, a, b, p=3), a[1:]), 1e-12)
    assert of_a[0] == 0 if math.isnan(far) else 1e26 < of_a[0] < math.inf


@every_call
@pytest.mark.parametrize(
    ("index", "bad"), [(0, math.nan), (1, math.inf), (2, -0.1), (2, math.inf), (3, math.nan)]
)
def test_a_bad_sample_is_nan_and_harms_no_shared_input(call, index, bad):
    inputs = [tensor if k == index else tensor[0] for k, tensor in enumerate(clouds())]
    inputs[index][2, 1] = bad
    results = with_gradients(call, *inputs)
    assert results[0][2].isnan() and not results[1 + index][2].any()
    inputs[index] = inputs[index][:2]
    good = [result[:2] if k in (0, 1 + index) else result for k, result in enumerate(results)]
    close(good, with_gradients(call, *inputs), 1e-12)


@every_call
def test_a_bad_point_with_default_weights_is_nan(call):
    x, y, *_ = clouds(m=5)
    x[1, 2] = math.nan
    value, of_x, of_y = with_gradients(call, x, y[0])
    assert value.isnan().tolist() == [False, True, False]
    assert not of_x[1].any() and of_y.isfinite().all()


@every_call
def test_a_side_without_mass_or_points_costs_nothing(call):
    x, y, a, b = clouds()
    for inputs in [(x, y, 0 * a, b), (x, y[:, :0], a, b[:, :0]), (x[:, :0], y), (x[:, :0],) * 2]:
        results = with_gradients(call, *inputs)
        assert results[0].shape == (3,) and not any(result.any() for result in results)
    assert call(x[:0], y[:0], a[:0], b[0]).shape == (0,)


@every_call
@pytest.mark.filterwarnings("error")
def test_a_batch_a_vmap_and_a_loop_agree(call):
    x, y, a, b = clouds()
    gradient = grad(call, argnums=(0, 1, 2, 3))
    looped = [gradient(x[k], y[0], a[0], b[k]) for k in range(3)]
    mapped = vmap(gradient, (0, None, None, 1))(x, y[0], a[0], b.T)
    close(mapped, [torch.stack(own) for own in zip(*looped, strict=True)], 1e-12)
    of_b = grad(lambda b: vmap(call, (0, None, None, 0))(x, y[0], a[0], b).sum())(b)
    close(of_b, mapped[3], 1e-12)
    close(jacfwd(call, 3)(x[0], y[0], a[0], b[0]), of_b[0], 1e-12)
    crossed = [[call(x[i], y[j], a[j], b[i]) for j in range(3)] for i in range(3)]
    close(call(x[:, None], y, a, b[:, None]), torch.tensor(crossed), 1e-12)


@every_call
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow_for(backend="inductor")
def test_compiled_calls_agree(call, backend):
    torch.compiler.reset()
    inputs = clouds()
    compiled = torch.compile(call, fullgraph=True, backend=backend)
    close(with_gradients(compiled, *inputs), with_gradients(call, *inputs), 1e-12)


def test_the_circle_compiles_to_a_small_graph_under_transforms():
    torch.compiler.reset()
    inputs, gradient = clouds(), vmap(grad(CALLS["circle"], argnums=2))
    close(torch.compile(gradient, fullgraph=True, backend="eager")(*inputs), gradient(*inputs))
    graph = make_fx(CALLS["circle"])(*inputs).graph
    assert sum("circle_shift" in str(node.target) for node in graph.nodes) == 1
    assert len(graph.nodes) < 500


@every_call
def test_no_value_is_read(call):
    with torch.device("meta"):
        assert call(*clouds()).shape == (3,)


def test_integers_arrays_and_half_precision():
    bins, a, b = torch.arange(6), simplex(4, 6).float(), simplex(4, 6).float()
    expected = (a - b).cumsum(-1).abs().sum(-1)
    value = exact_1d(bins + 2**40, bins + 2**40, a, b)
    assert value.dtype == torch.float32
    close(value, expected, 1e-6)
    value, gradient = with_gradients(lambda x: exact_1d(x, x.detach() + 1), bins.half())
    assert (value.dtype, gradient.dtype, value.item()) == (torch.float32, torch.float16, 1)
    with torch.device("cpu"):
        close(exact_1d(np.arange(3), np.arange(4.0), np.ones(3), np.arange(4) > 0), 1.0)
        close(sliced(np.zeros((2, 2)), np.ones((3, 2)), directions=np.eye(2)), 1.0)


@pytest.mark.parametrize("has_float64", [True, False])
def test_float32_is_accurate_for_many_points_and_nearly_equal_sides(has_float64):
    x, a = torch.rand(100_000).float(), torch.rand(100_000).float() + 0.5
    inputs = x, x + 1e-4 * torch.rand_like(x), a, a * (1 + 0.01 * x)
    loss = functools.partial(exact_1d, p=2)
    doubles = [tensor.double().requires_grad_() for tensor in inputs]
    expected = [loss(*doubles).detach(), *torch.autograd.grad(loss(*doubles), doubles)]
    with contextlib.nullcontext() if has_float64 else as_on_apple(), Operations() as operations:
        results = [loss(*[tensor.requires_grad_() for tensor in inputs])]
        results += torch.autograd.grad(results[0], inputs)
    assert (torch.float64 in operations.dtypes) == has_float64
    for result, truth in zip(results, expected, strict=True):
        assert relative_error(result.detach(), truth) < (1e-6 if has_float64 else 1e-4)


def test_sliced_agrees_with_pot():
    ot = pytest.importorskip("ot")
    inputs = torch.randn(8, 3), torch.randn(5, 3), simplex(8), simplex(5), torch.randn(4, 3)

    def theirs(x, y, a, b, vectors):
        weights = a / a.sum(), b / b.sum()
        return ot.sliced_wasserstein_distance(x, y, *weights, projections=vectors.T) ** 2

    ours = with_gradients(lambda *own: sliced(*own[:4], directions=own[4]), *inputs)
    close(ours, with_gradients(theirs, *inputs), 1e-10)


def test_directions_in_chunks_give_the_same():
    loss, inputs = functools.partial(sliced, directions=torch.randn(5, 2)), clouds()
    with mock.patch("otbatch.methods.line.working_set", return_value=250), Operations() as seen:
        chunked = with_gradients(loss, *inputs)
    assert seen.names.count("aten::sort") == 2 * 3
    close(chunked, with_gradients(loss, *inputs), 1e-12)


def test_directions_are_uniform_on_the_sphere():
    """A coordinate of a uniform unit vector in 3-D is uniform, so its fourth moment is 1 / 5."""
    targets = torch.tensor([[1.0, 0.0, 0.0], [3**-0.5] * 3])[:, None]
    close(sliced(torch.zeros(1, 3), targets, p=4, directions=40_000), [0.2, 0.2], 0.005)


def test_samples_share_the_directions_of_a_seed(device):
    x, y, *_ = clouds()
    state = torch.get_rng_state()

    def seeded(x, y):
        return sliced(x, y, generator=torch.Generator(device).manual_seed(1))

    close(vmap(seeded, randomness="same")(x, y), seeded(x, y), 1e-12)
    close(torch.stack(list(map(seeded, x, y))), seeded(x, y), 1e-12)
    assert torch.equal(torch.get_rng_state(), state)
    different = vmap(lambda _: sliced(x[0], y[0]), randomness="different")(x)
    assert len(different.unique()) == 3
    torch.manual_seed(2)
    compiled = torch.compile(sliced, fullgraph=True, backend="aot_eager")(x, y)
    torch.manual_seed(2)
    close(compiled, sliced(x, y), 1e-12)


def test_far_clouds_under_autocast_stay_accurate_without_float64(device):
    x, y = (1e4 + torch.randn(2, 50, 3)).float()
    vectors = torch.randn(9, 3).float()
    with as_on_apple(), torch.autocast(device.type, dtype=torch.bfloat16):
        value = sliced(x, y, directions=vectors)
    close(value, sliced(x.double() - 1e4, y.double() - 1e4, directions=vectors), 0, 1e-5)


def test_a_direction_that_is_not_finite_gives_nan():
    vectors = torch.tensor([[1.0, 0.0], [math.nan, 0.0]])
    value, *gradients = with_gradients(functools.partial(sliced, directions=vectors), *clouds())
    assert value.isnan().all() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        (exact_1d, "p", [0.5, math.inf, math.nan, "2", True]),
        (exact_1d, "period", [0, -1.0, math.inf, math.nan, True, torch.tensor(1.0)]),
        (exact_1d, "x", [[1.0], torch.tensor(1.0), torch.ones(2, dtype=torch.complex64)]),
        (exact_1d, "a", [torch.ones(3), torch.ones(2, dtype=torch.int64)]),
        (sliced, "p", [0]),
        (sliced, "x", [torch.ones(2), torch.ones(4, 3)]),
        (sliced, "generator", [0]),
        (sliced, "directions", [0, 2.5, True, None, torch.ones(2), torch.ones(2, 3)]),
        (sliced, "directions", [torch.ones(0, 2), torch.ones(3, 2, device="meta")]),
    ],
)
def test_a_wrong_argument_is_named(function, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=rf"^{name} (is|has) .*(Pass|Move)"):
            function(**{"x": torch.ones(4, 2), "y": torch.ones(4, 2), name: value})


def test_absurd_sizes_are_refused():
    with pytest.raises(ValueError, match="GiB"):
        sliced(torch.ones(4, 2), torch.ones(4, 2), directions=10**10)
    points = torch.ones(1).expand(10**6, 10**6)
    with pytest.raises(ValueError, match="GiB"):
        exact_1d(points, points)
