"""``normalize``. The oracle is the loop that people write by hand, in logarithms and float64."""

import functools
import math

import pytest
import torch
from torch.func import grad, hessian, jvp, vmap

from otbatch import OTWarning, normalize

from ..helpers import Operations, close, simplex, small_working_set, weighted_sum, with_gradients

SHAPES = {"tiny": (19, 4, 6), "small": (2, 37, 21), "whole vectors": (2, 16, 24)}


def plain_loop(scores, a=None, b=None, *, temperature=1.0, n_iter=20, log=False):
    logs = scores / torch.as_tensor(temperature)[..., None, None]
    a = torch.ones(scores.shape[-2]) if a is None else a
    b = torch.ones(scores.shape[-1]) if b is None else b
    for _ in range(n_iter):
        logs = logs.log_softmax(-2) + b.log()[..., None, :]
        logs = logs.log_softmax(-1) + a.log()[..., None]
    return logs if log else logs.exp()


def check(ours, theirs, *tensors, dtype=torch.float64, float32_tolerance=3e-5):
    """Compare the result and its gradients, on inputs that ``dtype`` holds exactly."""
    tensors = [tensor.to(dtype) for tensor in tensors]
    actual = with_gradients(ours, *tensors)
    expected = with_gradients(theirs, *(tensor.double() for tensor in tensors))
    tolerance = float32_tolerance if dtype == torch.float32 else 1e-9
    for own, true in zip(actual, expected, strict=True):
        assert own.dtype == dtype
        close(own, true, tolerance * max(1, float(true.nan_to_num(0, 0, 0).abs().max())))


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def dtype(request):
    return request.param


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("spread", [1, 30, 1000])
@pytest.mark.parametrize("n_iter", [1, 3, 50])
@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_gradients_are_those_of_the_loop(fast_engine, dtype, shape, n_iter, spread, log):
    check(
        lambda scores: normalize(scores, n_iter=n_iter, log=log, engine=fast_engine),
        lambda scores: plain_loop(scores, n_iter=n_iter, log=log),
        spread * torch.randn(SHAPES[shape]),
        dtype=dtype,
        float32_tolerance=1e-4,
    )


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_wanted_sums_and_a_temperature_are_learned(engine, dtype, shape, log):
    samples, n, m = SHAPES[shape]
    check(
        lambda scores, a, b, t: normalize(scores, a, b, temperature=t, log=log, engine=engine),
        lambda scores, a, b, t: plain_loop(scores, a, b, temperature=t, log=log),
        3 * torch.randn(samples, n, m),
        5 * simplex(samples, n),
        simplex(m),
        torch.rand(samples) + 0.5,
        dtype=dtype,
    )


@pytest.mark.parametrize("spread", [1, 100])
@pytest.mark.parametrize("shape", SHAPES)
def test_one_learned_temperature(fast_engine, dtype, shape, spread):
    check(
        lambda scores, t: normalize(scores, temperature=t, n_iter=3, engine=fast_engine),
        lambda scores, t: plain_loop(scores, temperature=t, n_iter=3),
        spread * torch.randn(SHAPES[shape]),
        torch.tensor(0.7),
        dtype=dtype,
        float32_tolerance=1e-4,
    )


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("n_iter", [1, 3, 50])
@pytest.mark.parametrize("shape", SHAPES)
def test_masked_rows_and_columns_are_as_if_absent(engine, dtype, shape, n_iter, log):
    samples, n, m = SHAPES[shape]
    rows, columns = simplex(samples, n, zeros=0.3) > 0, simplex(samples, m, zeros=0.3) > 0
    pairs = rows[:, :, None] & columns[:, None]

    def each_alone(scores):
        whole = torch.full_like(scores, -math.inf if log else 0)
        for sample, kept in enumerate(pairs):
            block = scores[sample][rows[sample]][:, columns[sample]]
            whole[sample, kept] = plain_loop(block, n_iter=n_iter, log=log).flatten()
        return whole

    check(
        lambda scores: normalize(scores, rows, columns, n_iter=n_iter, log=log, engine=engine),
        each_alone,
        (5 * torch.randn(samples, n, m)).where(pairs, math.nan),
        dtype=dtype,
    )


@pytest.mark.parametrize("forbidden", [-math.inf, -1e9])
@pytest.mark.parametrize("n_iter", [1, 3, 50])
@pytest.mark.parametrize("shape", SHAPES)
def test_forbidden_pairs(engine, dtype, shape, n_iter, forbidden):
    _, n, m = SHAPES[shape]
    is_forbidden = (torch.arange(n)[:, None] + torch.arange(m)) % 3 == 0
    check(
        lambda scores: normalize(scores, n_iter=n_iter, engine=engine),
        lambda scores: plain_loop(scores, n_iter=n_iter),
        (5 * torch.randn(SHAPES[shape])).masked_fill(is_forbidden, forbidden),
        dtype=dtype,
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_half_precision_is_rounded_only_once(engine, shape, half):
    scores = (10 * torch.randn(SHAPES[shape])).to(half).requires_grad_()
    seed, wide = torch.randn_like(scores), scores.detach().double().requires_grad_()
    matrix, truth = normalize(scores, engine=engine), plain_loop(wide)
    matrix.backward(seed)
    truth.backward(seed.double())
    assert matrix.dtype == scores.grad.dtype == half
    close(matrix, truth, 1e-5, torch.finfo(half).eps)
    close(scores.grad, wide.grad, 1e-5, torch.finfo(half).eps)


def test_rows_sum_to_one_and_columns_tend_to_their_share(engine):
    matrix = normalize(torch.randn(12, 4), n_iter=100, engine=engine)
    close(matrix.sum(-1), torch.ones(12))
    close(matrix.sum(-2), torch.full((4,), 3.0))


@pytest.mark.parametrize("flaw", ["nan", "inf", "temperature", "negative sum"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_bad_sample_is_nan_and_harms_no_other(engine, shape, flaw):
    def run(scores, a, temperature):
        return normalize(scores, a, temperature=temperature, engine=engine)

    samples, n, _ = SHAPES[shape]
    inputs = scores, a, temperature = (
        torch.randn(SHAPES[shape]),
        torch.ones(samples, n),
        torch.ones(samples),
    )
    clean = with_gradients(run, *inputs)
    if flaw in ("nan", "inf"):
        scores[0, 1, 2] = float(flaw)
    elif flaw == "temperature":
        temperature[0] = 0
    else:
        a[0, 1] = -1
    flawed = with_gradients(run, *inputs)
    assert flawed[0][0].isnan().all()
    for own, true in zip(flawed, clean, strict=True):
        close(own[1:], true[1:], 1e-12)
    assert not any(gradient[0].any() for gradient in flawed[1:])


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_nothing_to_normalize(engine, shape):
    assert normalize(torch.empty(shape), engine=engine).shape == shape


@pytest.mark.parametrize("shape", SHAPES)
def test_per_sample_gradients_under_vmap(engine, shape):
    def per_sample(function):
        def loss(scores, temperature):
            return weighted_sum(function(scores, temperature=temperature, n_iter=3))

        return vmap(grad(loss, (0, 1)), in_dims=(0, None))(scores, torch.tensor(0.5))

    scores = 10 * torch.randn(SHAPES[shape])
    close(per_sample(lambda *t, **o: normalize(*t, **o, engine=engine)), per_sample(plain_loop))


@pytest.mark.parametrize("n_iter", [1, 3, 50])
@pytest.mark.slow_for(fast_engine="torch")
def test_a_compiled_graph_has_the_same_numbers(fast_engine, n_iter):
    def layer(scores, temperature):
        return normalize(scores, temperature=temperature, n_iter=n_iter, engine=fast_engine)

    torch.compiler.reset()
    check(
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        lambda scores, temperature: plain_loop(scores, temperature=temperature, n_iter=n_iter),
        10 * torch.randn(SHAPES["small"]),
        torch.tensor(0.5),
    )


@pytest.mark.parametrize("n_iter", [3, None])
@pytest.mark.slow_for(fast_engine="torch")
def test_a_compiled_graph_finds_the_padding_of_each_call(fast_engine, n_iter):
    def layer(scores):
        return normalize(scores, n_iter=n_iter, log=True, engine=fast_engine)

    torch.compiler.reset()
    compiled, scores = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.randn(6, 5)
    close(compiled(scores), layer(scores))
    scores[4:] = torch.finfo(scores.dtype).min
    close(compiled(scores)[:4], plain_loop(scores[:4], n_iter=n_iter or 200, log=True))


@pytest.mark.parametrize("mapped", range(3), ids=["a", "b", "temperature"])
@pytest.mark.parametrize("n_iter", [3, None])
@pytest.mark.slow_for(engine="reference")
def test_shared_scores_under_vmap(engine, n_iter, mapped):
    def layer(a, b, temperature):
        return normalize(scores, a, b, temperature=temperature, n_iter=n_iter, engine=engine)

    scores, batches = torch.randn(4, 5), (simplex(3, 4), simplex(3, 5), torch.rand(3) + 1)
    inputs = [batch if k == mapped else batch[0] for k, batch in enumerate(batches)]
    in_dims = tuple(0 if k == mapped else None for k in range(3))
    close(vmap(layer, in_dims)(*inputs), layer(*inputs))


def division_loop(scores, n_iter):
    matrix = scores.exp()
    for _ in range(n_iter):
        matrix = matrix / matrix.sum(-2, keepdim=True)
        matrix = matrix / matrix.sum(-1, keepdim=True)
    return matrix


def launches(function, scores, *others):
    """Those of the function and its gradient."""
    leaves = [tensor.requires_grad_() for tensor in (scores, *others)]
    cotangent = torch.randn_like(scores)
    with Operations() as seen:
        torch.autograd.grad(function(scores), leaves, cotangent)
    return seen.launched


@pytest.mark.parametrize("n_iter", range(3, 21))
def test_the_torch_engine_launches_at_most_60_more_than_a_loop_of_divisions(n_iter):
    scores = torch.randn(2, 64, 64, dtype=torch.float32)
    ours = launches(lambda scores: normalize(scores, n_iter=n_iter, engine="torch"), scores)
    assert len(ours) <= len(launches(lambda scores: division_loop(scores, n_iter), scores)) + 60


@pytest.mark.parametrize(
    ("option", "besides_iterations"),
    [("none", 73), ("temperature", 74), ("log", 78), ("masks", 88), ("learned", 100), ("half", 80)],
)
@pytest.mark.parametrize("n_iter", [3, 20])
def test_an_iteration_is_14_launches_with_any_option(n_iter, option, besides_iterations):
    scores = torch.randn(2, 9, 9, dtype=torch.float16 if option == "half" else torch.float32)
    mask, learned = torch.arange(9) < 7, torch.tensor(0.5, dtype=torch.float32)
    options = {
        "temperature": {"temperature": 0.5},
        "log": {"log": True},
        "masks": {"a": mask, "b": mask},
        "learned": {"temperature": learned},
    }.get(option, {})
    layer = functools.partial(normalize, n_iter=n_iter, engine="torch", **options)
    names = launches(layer, scores, *[learned] * (option == "learned"))
    assert 14 * n_iter < len(names) <= 14 * n_iter + besides_iterations


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(4096, 4, 4), (64, 64, 64), (8, 8, 128, 128)], ids=str)
def test_an_ordinary_batch_has_the_same_operations_on_every_device(shape):
    layer = functools.partial(normalize, engine="torch")
    scores = torch.randn(shape, dtype=torch.float32)
    assert launches(layer, scores) == launches(layer, scores.detach().to("meta"))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("lightest", [1e-3, 1e-30, 1e-250])
def test_wanted_sums_of_any_range_and_total(dtype, lightest, log):
    """The torch engine builds its kernel again after two iterations, or after half of one."""

    def layer(function):
        def of_logarithms(scores, log_a, log_b, temperature):
            matrix = function(scores, log_a.exp(), log_b.exp(), temperature=temperature, log=log)
            return matrix if log else matrix / 1e5

        return of_logarithms

    depth = math.log(max(lightest, 1e3 * torch.finfo(dtype).tiny))
    log_a, log_b = torch.linspace(0, depth, 7) + math.log(1e5), torch.linspace(depth, 0, 5)
    check(
        layer(functools.partial(normalize, n_iter=7, engine="torch")),
        layer(functools.partial(plain_loop, n_iter=7)),
        *(300 * torch.randn(3, 7, 5), log_a, log_b, torch.tensor(0.7)),
        dtype=dtype,
    )


@pytest.mark.parametrize("log", [False, True])
def test_an_undefined_cotangent_counts_only_where_the_matrix_is_not_zero(log):
    scores, cotangent = torch.randn(2, 4, 5), torch.randn(2, 4, 5)
    scores[:, 3], scores[:, 0, 0] = -math.inf, -math.inf
    matrices = normalize(scores.requires_grad_(), log=log, engine="torch")
    (expected,) = torch.autograd.grad(matrices, scores, cotangent, retain_graph=True)
    cotangent[:, 3], cotangent[:, 0, 0], cotangent[1, 1, 1] = math.nan, math.inf, math.nan
    (gradient,) = torch.autograd.grad(matrices, scores, cotangent)
    close(gradient[0], expected[0])
    assert gradient[1, :3, 1:].isnan().all()


def test_the_torch_engine_reduces_large_scores_a_few_rows_at_a_time():
    scores = 5 * torch.randn(2, 37, 21)
    with small_working_set(2 * 21 * 10):
        check(lambda scores: normalize(scores, engine="torch"), plain_loop, scores)


def test_forward_mode_and_second_derivatives(engine):
    def derivatives(function):
        _, tangent = jvp(function, (scores,), (scores.cos(),))
        return tangent, hessian(lambda scores: weighted_sum(function(scores)))(scores)

    scores = torch.randn(3, 4)
    expected = derivatives(lambda scores: plain_loop(scores, n_iter=3))
    close(derivatives(lambda scores: normalize(scores, n_iter=3, engine=engine)), expected)


def test_backward_keeps_nothing_of_the_iterations(fast_engine):
    def keep(tensor):
        sizes.append(0 if tensor.data_ptr() == scores.data_ptr() else tensor.numel())
        return tensor

    scores, sizes = torch.randn(40, 50, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        normalize(scores, n_iter=100, engine=fast_engine)
    assert sizes
    assert sum(sizes) <= 2 * (40 + 50)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("weights", ["none", "masks", "sums"])
def test_the_torch_engine_reads_nothing(weights, dtype):
    scores = torch.randn(3, 9, 7, dtype=dtype, requires_grad=True)
    temperature = torch.ones((), dtype=dtype, requires_grad=True)
    a = {"none": None, "masks": torch.arange(9) < 7, "sums": simplex(9).to(dtype)}[weights]
    with Operations() as seen:
        normalize(scores, a, temperature=temperature, engine="torch").square().sum().backward()
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"} & set(seen.names)


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 200), (torch.float16, 30)], ids=str)
def test_a_slope_that_overflows_at_an_empty_bin_harms_no_other(fast_engine, dtype, gap):
    scores = torch.tensor([[0, 0, gap], [gap, gap + 1, 0]], dtype=dtype)

    def entry(logits):
        b = (logits + torch.tensor([0, 0, -math.inf], dtype=dtype)).softmax(0)
        return normalize(scores, None, b, n_iter=3, engine=fast_engine)[0, 0]

    def without_that_bin(logits):
        return plain_loop(scores[:, :2].double(), None, logits[:2].softmax(0), n_iter=3)[0, 0]

    logits = torch.zeros(3, dtype=dtype)
    close(grad(entry)(logits), grad(without_that_bin)(logits.double()), 1e-3)


def test_without_a_budget_it_converges_or_warns(fast_engine):
    mask = torch.arange(6) < 5
    check(
        lambda scores: normalize(scores, mask, n_iter=None, engine=fast_engine)[:, :5],
        lambda scores: plain_loop(scores[:, :5], n_iter=300),
        torch.randn(2, 6, 4) / 4,
    )
    with pytest.warns(OTWarning, match="INVALID"):
        normalize(torch.full((2, 2), math.nan), n_iter=None, engine=fast_engine)


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"scores": [[1.0]]}, TypeError, "scores"),
        ({"scores": torch.ones(3)}, ValueError, "scores"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"n_iter": 0}, ValueError, "n_iter"),
        ({"log": 1}, TypeError, "log"),
        ({"a": torch.ones(4)}, ValueError, "a has"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, named):
    with pytest.raises(error, match=named):
        normalize(**{"scores": torch.ones(3, 3), **arguments})
