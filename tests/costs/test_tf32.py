"""Float32 products where TF32 is allowed, on a simulated device that keeps 10 mantissa bits."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from otbatch import Grid, PointCloud, solve
from otbatch.core.precision import matmul_precision
from otbatch.costs import products
from otbatch.costs.products import unrounded

from ..helpers import Operations, close, relative_error, small_working_set, spy, with_gradients
from .test_float32 import ends, line

BINS = 288  # narrower problems may be solved wholly in float64
TINY = torch.finfo(torch.float32).tiny

# Each product's operands are its last two arguments.
PRODUCTS = {f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")}


def rounded(tensor):
    mantissa, exponent = torch.frexp(tensor.double())
    return torch.ldexp((mantissa * 2**11).round(), exponent - 11).float()


def truncated(tensor):
    """Subnormal numbers are lost too."""
    mantissa, exponent = torch.frexp(tensor.double())
    return torch.ldexp((mantissa * 2**11).trunc(), exponent - 11).float() * (tensor.abs() >= TINY)


class Tf32(Operations):
    """Applies ``shorten`` to the float32 operands of every matrix product."""

    def __init__(self, shorten):
        super().__init__()
        self._shorten = shorten
        self.work = {torch.float32: 0, torch.float64: 0}  # multiply-adds in matrix products

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function._schema.name
        if name in ("aten::matmul", "aten::einsum"):  # inside an operator they arrive whole
            with self:
                return function.decompose(*arguments, **(keywords or {}))
        if name in PRODUCTS:
            *rest, left, right = arguments
            self.work[left.dtype] += left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
            if left.dtype == torch.float32:
                arguments = *rest, self._shorten(left), self._shorten(right)
        return super().__torch_dispatch__(function, types, arguments, keywords)


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=[rounded, truncated])
def shorten(request):
    return request.param


def errors_with_tf32(shorten, function, *tensors):
    """The largest error of a call and its gradients with TF32 and without, and what it ran."""
    single = [t.float() for t in tensors]
    expected = with_gradients(function, *(t.double() for t in single))
    plain = with_gradients(function, *single)
    with precision("high"), Tf32(shorten) as seen:
        actual = with_gradients(function, *single)
    return *(max(map(relative_error, own, expected)) for own in (actual, plain)), seen


COSTS = {
    "dense": lambda x: x @ x.mT,
    "tiled": lambda x: x @ x.mT,
    "shared": lambda x: x[0] @ x[0].T,
    "cloud": lambda x: PointCloud(x, x.flip(0)),
    "cityblock": lambda x: PointCloud(x, x.flip(0), "cityblock"),
    "image": lambda x: Grid((128, 3), 1 / 128),
}


def loss_on(kind, field):
    """A loss of points, logits and ``reg``, and inputs for it."""
    bins = (128, 3) if kind == "image" else (BINS,)

    def loss(x, a, b, reg):
        # A whole budget leaves only rounding errors, which a tolerance would hide.
        options = {"tol": 0, "n_iter": 60} if a.dtype == torch.float32 else {}
        # The dense costs are the test's own products, which are not to be rounded.
        cost = COSTS[kind](x if kind in ("cloud", "cityblock") else x.double())
        cost = cost.to(x.dtype) if isinstance(cost, torch.Tensor) else cost
        a, b = (logits.softmax(-1).unflatten(-1, bins) for logits in (a, b))
        solution = solve(cost, a, b, reg=reg, engine="torch", **options)
        return getattr(solution, field) + 1e-9 * x.sum()  # a grid's loss has no gradient in x

    logits = torch.randn(2, 2, torch.Size(bins).numel())
    return loss, torch.rand(2, BINS, 2), *logits, torch.tensor(0.02)


@pytest.mark.parametrize("field", ["linear", "regularized"])
@pytest.mark.parametrize("kind", COSTS)
def test_a_loss_and_its_gradients_stay_in_float32_and_keep_their_accuracy(kind, field, shorten):
    with (
        small_working_set(BINS**2 // 2) if kind == "tiled" else contextlib.nullcontext(),
        spy(products.SplitMatrix, "__rmatmul__") as multiplied,
    ):
        error, plain_error, seen = errors_with_tf32(shorten, *loss_on(kind, field))
    assert error < 1.5 * plain_error + 2e-6
    assert multiplied.call_count > 10
    if kind in ("shared", "image"):
        assert seen.work[torch.float32] > seen.work[torch.float64]


@pytest.mark.parametrize("ratio", range(60, 200, 24))
def test_a_shared_kernel_is_right_across_the_end_of_its_range(ratio, shorten):
    def loss(a, b):
        return solve(line(BINS).to(a), a, b, reg=1 / ratio, engine="torch").linear

    a, b = map(torch.stack, zip(ends(BINS, 0.7), ends(BINS, 0.7), strict=True))
    error, _, seen = errors_with_tf32(shorten, loss, a, b)
    assert error < 2e-4
    assert seen.work[torch.float32] > 0


@pytest.mark.parametrize("mass", [1e-30, 1e15])
def test_a_cloud_of_any_mass(mass, shorten):
    def loss(x, y):
        weights = torch.full((BINS,), mass / BINS, dtype=x.dtype)
        return solve(PointCloud(x, y), weights, weights, reg=0.05, engine="torch").linear

    error, _, seen = errors_with_tf32(shorten, loss, *torch.rand(2, 2, BINS, 2))
    assert error < 1e-3
    assert seen.work[torch.float32] > 0


@pytest.mark.parametrize("on_the_left", [False, True])
@pytest.mark.parametrize("shape", [(1, 5), (7, 5), (3, 1, 5), (3, 7, 5)])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_product_has_float32s_accuracy_over_its_whole_range(batch, shape, on_the_left, shorten):
    scales = torch.linspace(-88, 22, 200).exp()
    matrix = (torch.rand(*batch, 5, 200) * scales).float()
    values = (1e17 * torch.rand(shape)).float()
    expected = values.double() @ matrix.double()
    allowed = 1.5e-6 * expected + TINY * values.double().sum(-1, keepdim=True)
    with precision("high"), Tf32(shorten):
        actual = (
            (unrounded(matrix.mT) @ values.mT).mT if on_the_left else values @ unrounded(matrix)
        )
    assert actual.dtype == torch.float32
    assert ((actual - expected).abs() <= allowed).all()


def test_a_matrix_is_split_once_and_a_product_then_takes_three_launches():
    values, matrix = torch.rand(4, 6).float(), torch.rand(6, 5).float()
    with precision("high"):
        factor = unrounded(matrix)
    values @ factor
    with Operations() as seen:
        values @ factor
    views = ("view", "_unsafe_view", "unsqueeze", "expand", "select", "detach")
    launches = [name for name in seen.names if name.removeprefix("aten::") not in views]
    assert launches == ["aten::bitwise_and", "aten::sub", "aten::mm"]


@pytest.mark.parametrize("kind", ["dense", "shared", "cloud", "image"])
def test_nothing_is_split_at_the_highest_precision(kind):
    with spy(products.SplitMatrix, "__init__") as made, Tf32(lambda tensor: tensor) as seen:
        loss, *tensors = loss_on(kind, "linear")
        with_gradients(loss, *(t.float() for t in tensors))
    assert seen.work[torch.float32] > 0
    assert not made.called


@pytest.mark.cpu
def test_a_cpu_that_may_round_to_bfloat16_gets_float64():
    loss, *tensors = loss_on("cloud", "linear")
    with precision("medium"), Tf32(lambda tensor: tensor.bfloat16().float()) as seen:
        actual = with_gradients(loss, *(t.float() for t in tensors))
    assert seen.work[torch.float32] == 0
    close(actual, with_gradients(loss, *tensors), 1e-4)


def precisions():
    return [matmul_precision(torch.device(kind)) for kind in ("cuda", "cpu", "mps")]


@pytest.mark.parametrize("has_own_settings", [True, False], ids=["installed", "before 2.9"])
@pytest.mark.parametrize(
    ("name", "on_cuda", "on_cpu"),
    [("highest", "ieee", "ieee"), ("high", "tf32", "tf32"), ("medium", "tf32", "bf16")],
)
def test_each_device_reads_the_global_setting(name, on_cuda, on_cpu, has_own_settings):
    with precision(name):
        matmul = SimpleNamespace(allow_tf32=torch.backends.cuda.matmul.allow_tf32)
        older = SimpleNamespace(cuda=SimpleNamespace(matmul=matmul), mkldnn=SimpleNamespace())
        with mock.patch.object(torch, "backends", torch.backends if has_own_settings else older):
            assert precisions() == [on_cuda, on_cpu, "ieee"]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the backends have no settings of their own")
@pytest.mark.parametrize(("name", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_cudas_own_settings_leave_the_cpu_alone(name, value):
    with precision("highest"):
        setattr(torch.backends.cuda.matmul, name, value)
        assert precisions() == ["tf32", "ieee", "ieee"]
