"""``normalize`` on attention masks, on scores of any size, and where it is saturated."""

import math
from fractions import Fraction

import pytest
import torch
from torch.func import grad, vmap

from otbatch import normalize

from ..helpers import close, simplex, weighted_sum, with_gradients
from ..methods.test_normalization import plain_loop
from .helpers import in_float32, slow_on_triton

pytestmark = slow_on_triton

SHAPES = {"tiny": (4, 6), "small": (20, 24)}  # Numba has a kernel for each


def tolerance():
    return 1e-4 if in_float32() else 1e-9


def lowest():
    return torch.finfo(torch.get_default_dtype()).min


def on_block(function, scores, rows, columns, outside):
    """The function of the scores that remain without the padding."""
    whole = torch.full_like(scores, outside)
    whole[rows[:, None] & columns] = function(scores[rows][:, columns]).flatten()
    return whole


def padded(n, m, fill, dtype=None):
    """Scores with padding at the end of the rows and inside the columns, and what is not."""
    rows, columns = torch.arange(n) < n - n // 4, torch.arange(m) % 4 != 1
    scores = (2 * torch.randn(n, m)).to(dtype)
    fills = {"min": torch.finfo(scores.dtype).min, "inf": -math.inf}
    scores[~rows], scores[:, ~columns] = fills[fill[0]], fills[fill[1]]
    return scores, rows, columns


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("fill", [("min", "min"), ("inf", "inf"), ("min", "inf")], ids="-".join)
@pytest.mark.parametrize(("n", "m", "n_iter"), [(12, 12, 20), (20, 24, 1)])
def test_padding_is_as_if_absent(engine, n, m, n_iter, fill, log):
    def truth(scores, temperature):
        def loop(block):
            return plain_loop(block, temperature=temperature, n_iter=n_iter, log=log)

        return on_block(loop, scores, rows, columns, -math.inf if log else 0)

    def ours(scores, temperature):
        return normalize(scores, temperature=temperature, n_iter=n_iter, log=log, engine=engine)

    (scores, rows, columns), temperature = padded(n, m, fill), torch.tensor(0.8)
    expected = with_gradients(truth, scores.double(), temperature.double())
    close(with_gradients(ours, scores, temperature), expected, tolerance(), tolerance())


@pytest.mark.parametrize("n_iter", [100, None])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_padding_in_half_precision(engine, half, n_iter):
    scores, rows, columns = padded(8, 9, ("min", "min"), half)
    truth = on_block(lambda s: plain_loop(s, n_iter=100), scores.double(), rows, columns, 0)
    matrix = normalize(scores, n_iter=n_iter, engine=engine)
    assert matrix.dtype == half
    close(matrix, truth, 1e-3, torch.finfo(half).eps)


@pytest.mark.parametrize("fill", [("min", "min"), ("inf", "inf")], ids="-".join)
def test_padding_without_a_budget(engine, fill):
    def truth(scores):
        return on_block(lambda block: plain_loop(block, n_iter=300), scores, rows, columns, 0)

    scores, rows, columns = padded(8, 9, fill)
    actual = with_gradients(lambda scores: normalize(scores, n_iter=None, engine=engine), scores)
    close(actual, with_gradients(truth, scores.double()), 100 * tolerance())


def test_padding_overrides_wanted_sums_and_ignores_masked_scores(engine):
    def truth(scores, a):
        return on_block(lambda s: plain_loop(s, a[rows], n_iter=3), scores, rows, columns & b, 0)

    (scores, rows, columns), b = padded(8, 9, ("min", "min")), torch.arange(9) > 0
    scores[:, 0], a = 5.0, 3 * simplex(8)
    actual = with_gradients(lambda *t: normalize(*t, b, n_iter=3, engine=engine), scores, a)
    close(actual, with_gradients(truth, scores.double(), a.double()), tolerance())


@pytest.mark.parametrize("n_iter", [3, None])
@pytest.mark.slow_for(engine="reference")
def test_each_sample_has_its_own_padding(engine, n_iter):
    def loss(scores):
        return weighted_sum(layer(scores))

    def layer(scores):
        return normalize(scores, n_iter=n_iter, engine=engine)

    scores = torch.randn(4, 6, 5).mT  # not contiguous
    scores[1, 3:], scores[2, :, :2], scores[3] = lowest(), -math.inf, lowest()
    alone = torch.stack([layer(own.contiguous()) for own in scores])
    assert not alone[3].any()
    close(layer(scores), alone, tolerance())
    close(vmap(layer)(scores), alone, tolerance())
    close(vmap(grad(loss))(scores), torch.stack([grad(loss)(own) for own in scores]), tolerance())


def test_a_nan_in_the_padding_makes_only_its_sample_nan(engine):
    scores = torch.randn(2, 4, 5)
    scores[:, 3], scores[0, 3, 2] = lowest(), math.nan
    matrices = normalize(scores, engine=engine)
    assert matrices[0].isnan().all()
    close(matrices[1, :3], plain_loop(scores[1, :3].double()), tolerance())


def exact_loop(scores, temperature, n_iter):
    """The logarithms, from lists of fractions. Only the logarithm of a sum of at most n rounds."""

    def log_softmax(row):
        peak = max(row)
        total = sum(math.exp(max(entry - peak, -1000)) for entry in row)
        return [entry - peak - Fraction(math.log(total)) for entry in row]

    logs = [[score / temperature for score in row] for row in scores]
    for _ in range(2 * n_iter):
        logs = [log_softmax(column) for column in zip(*logs, strict=True)]
    floats = [[float(max(entry, Fraction(lowest()))) for entry in row] for row in logs]
    return torch.tensor(floats, dtype=torch.float64)


def as_fractions(matrix):
    return [[Fraction(entry) for entry in row] for row in matrix.tolist()]


def large_scores(pattern, size, shape=(5, 6)):
    """The size is capped at what the dtype holds."""
    scores, size = 2 * torch.randn(shape), min(size, -0.45 * lowest())
    if pattern == "low row":
        scores[1] = -size
    elif pattern == "high row":
        scores[1] = size
    elif pattern == "low row and column":
        scores[1] -= size
        scores[:, 2] -= size
    elif pattern == "high column and lower row":
        scores[:, 2], scores[1] = math.sqrt(size), -size
    elif pattern == "both signs":
        scores[1], scores[3] = 2 * size, -2 * size
    else:
        scores[0, 0], scores[2, 0], scores[3, 4], scores[1, 1] = size, size, size / 3, -size
    return scores


PATTERNS = [
    "low row",
    "high row",
    "low row and column",
    "high column and lower row",
    "both signs",
    "scattered",
]


@pytest.mark.beyond("numba")
@pytest.mark.parametrize("size", [1e5, 1e9, 1e20, math.inf])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.slow_for(size=1e9)
def test_finite_scores_of_any_size_follow_exact_arithmetic(engine, pattern, size):
    def truth(step, temperature=Fraction(1, 2)):
        moved = [
            [score + step * change for score, change in zip(*pair, strict=True)]
            for pair in zip(as_fractions(scores), as_fractions(direction), strict=True)
        ]
        return exact_loop(moved, temperature, n_iter=3)

    def ours(scores, temperature, log=False):
        return normalize(scores, temperature=temperature, n_iter=3, log=log, engine=engine)

    scores, direction, step = large_scores(pattern, size), torch.randn(5, 6), Fraction(1, 10**5)
    matrix, in_scores, in_temperature = with_gradients(ours, scores, torch.tensor(0.5))
    close(matrix, truth(0).exp(), tolerance())
    close(ours(scores, 0.5, log=True), truth(0), tolerance(), tolerance())

    along_direction = weighted_sum(truth(step).exp() - truth(-step).exp()) / float(2 * step)
    close((in_scores * direction).sum(), along_direction, max(tolerance(), 1e-7))
    warmer, colder = (truth(0, Fraction(1, 2) + change).exp() for change in (step, -step))
    close(in_temperature, weighted_sum(warmer - colder) / float(2 * step), max(tolerance(), 1e-7))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_large_constants_leave_the_gradient_in_the_temperature_accurate(engine, pattern, shape):
    """Numba solves these itself, and the float64 loop still has ten digits."""
    scores, temperature = large_scores(pattern, 1e5, SHAPES[shape]), torch.tensor(0.5)
    actual = with_gradients(lambda t: normalize(scores, temperature=t, engine=engine), temperature)
    truth = with_gradients(
        lambda t: plain_loop(scores.double(), temperature=t), temperature.double()
    )
    close(actual, truth, max(tolerance(), 1e-8))


@pytest.mark.parametrize("size", [1e5, 1e20, math.inf])
@pytest.mark.parametrize("pattern", ["low row", "high row", "low row and column", "both signs"])
@pytest.mark.slow_for(size=1e20)
def test_large_constants_do_not_change_the_limit(engine, pattern, size):
    scores = large_scores(pattern, size)
    truth = exact_loop(as_fractions(scores), 2, n_iter=60)
    logs = normalize(scores, temperature=2.0, n_iter=None, log=True, engine=engine)
    close(logs, truth, 100 * tolerance())


@pytest.mark.needs_float64
@pytest.mark.beyond("numba", "triton")
def test_without_a_budget_large_scores_that_must_be_used_are_not_rounded(fast_engine):
    scores = torch.randn(4, 4)
    scores[:3, 2:] = scores[3:, :2] = -1e6  # three rows share two columns
    moderate = scores.double().clamp_min(-30)
    matrix = normalize(scores, n_iter=None, engine=fast_engine)
    close(matrix, plain_loop(moderate, n_iter=500), 1e-3)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize("n_iter", [5, None])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.beyond("numba")
def test_scattered_lowest_scores_leave_the_entropy_finite(engine, shape, n_iter, temperature):
    def entropy(logs):
        return -(logs.exp() * logs).sum()

    def ours(scores, temperature):
        options = {"n_iter": n_iter, "log": True, "engine": engine}
        return entropy(normalize(scores, temperature=temperature, **options))

    def truth(scores, temperature):
        return entropy(plain_loop(scores, temperature=temperature, n_iter=n_iter or 300, log=True))

    n, m = SHAPES[shape]
    is_masked = (torch.arange(n)[:, None] + torch.arange(m)) % 3 == 0
    scores, temperature = temperature * torch.randn(n, m), torch.tensor(temperature)
    actual = with_gradients(ours, scores.masked_fill(is_masked, lowest()), temperature)
    moderate = scores.double().masked_fill(is_masked, -1e3)
    close(actual, with_gradients(truth, moderate, temperature.double()), 3e-3, 3e-3)


@pytest.mark.beyond("numba")
def test_scores_that_differ_by_more_than_the_largest_number_have_finite_logarithms(engine):
    scores = torch.tensor([[-lowest(), 0.9 * lowest()], [0.9 * lowest(), -lowest()]])
    close(normalize(scores, log=True, engine=engine), [[0, lowest()], [lowest(), 0]], 1e-6, 1e-6)


def test_a_logarithm_beyond_half_precision_is_its_lowest_number(engine):
    scores = torch.tensor([[0, -6e4], [-math.inf, 0]], dtype=torch.float16)
    logs = normalize(scores, temperature=0.5, log=True, engine=engine)
    close(logs, [[0, -65504], [-math.inf, 0]], 1e-3)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("n", "m"), [(4, 4), (3, 3), (6, 2), (24, 24), (60, 12)])
def test_a_saturated_matrix_passes_no_gradient(engine, n, m, log, request):
    """The true one is about 1e-68. Adam would follow any noise above its eps of 1e-8."""
    if "apple" in request.node.name and n != m:
        pytest.skip("without float64 the torch engine leaves float32's rounding")
    is_chosen = torch.arange(n)[:, None] % m == torch.arange(m)
    scores = (8 * is_chosen - 8.0).requires_grad_()
    matrix = normalize(scores, temperature=0.05, n_iter=10, log=log, engine=engine)
    matrix.backward(torch.randn(n, m) * is_chosen if log else torch.randn(n, m))
    close(scores.grad, torch.zeros(n, m), 1e-12)


@pytest.mark.parametrize("n_iter", [200, None])
def test_column_sums_of_any_total_are_rescaled_without_a_warning(engine, n_iter):
    def ours(scores, b):
        return normalize(scores, None, b, n_iter=n_iter, engine=engine)

    scores, b = torch.randn(6, 3), torch.tensor([0.5, 0.3, 0.2])
    truth = with_gradients(
        lambda s, b: plain_loop(s, None, b, n_iter=200), scores.double(), b.double()
    )
    close(with_gradients(ours, scores, b), truth, 100 * tolerance())
