"""What only a GPU can show."""

import pytest
import torch

from otbatch import Grid, PointCloud, SinkhornLoss, divergence, normalize, solve
from otbatch.algorithm import torch_engine
from otbatch.routing import forward

from .costs import test_tf32
from .helpers import close, relative_error, simplex, spy, with_gradients

pytestmark = pytest.mark.gpu

COSTS = {
    "dense": lambda x: torch.cdist(x, x.flip(0)),
    "shared": lambda x: x[0] @ x[0].T,
    "cloud": lambda x: PointCloud(x, x.flip(0)),
    "grid": lambda x: Grid(48, 1 / 48),
}


@pytest.fixture(params=["torch", "triton"])
def gpu_engine(request):
    if request.param == "triton":
        pytest.importorskip("triton", minversion="3.6")
    return request.param


def inputs():
    return torch.rand(8, 48, 3).float(), simplex(8, 48).float()


CAPTURABLE = {"n_iter": 40, "tol": 0, "check": "ignore"}


def assert_replays(step):
    """Capture ``step(x, a)`` in a CUDA graph, and replay it on other inputs."""
    static, side = inputs(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(*static)  # compiles, and makes the libraries' handles
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(*static)
    for tensor, fresh in zip(static, inputs(), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    close(captured, step(*static), 1e-5)


@pytest.mark.parametrize("kind", COSTS)
def test_a_step_can_be_captured_in_a_cuda_graph(gpu_engine, kind):
    def loss(x, a):
        return solve(COSTS[kind](x), a, reg=0.05, engine=gpu_engine, **CAPTURABLE).linear

    assert_replays(lambda x, a: with_gradients(loss, x, a))


@pytest.mark.parametrize("samples", [1, 8, 600])
def test_a_plan_with_a_scalar_reg_from_the_cpu_can_be_captured(gpu_engine, samples):
    """The batch size decides which library solves the torch engine's small systems."""
    reg, noise = torch.tensor(0.1, device="cpu"), torch.rand(samples, 48, 48).float()

    def plan(x):
        return solve(x[0] @ x[1].T + noise, reg=reg, engine=gpu_engine, **CAPTURABLE).plan

    assert_replays(lambda x, _: with_gradients(plan, x))


def test_normalize_can_be_captured(gpu_engine):
    assert_replays(lambda x, _: with_gradients(lambda x: normalize(x, engine=gpu_engine), x))


@pytest.mark.parametrize(
    "shape", [(999, 4, 4), (50, 3, 17), (9, 64, 50), (3, 128, 128), (2, 4000, 3)]
)
def test_every_shape_of_unrolled_tile(shape):
    pytest.importorskip("triton", minversion="3.6")
    tensors = 4 * torch.randn(shape), torch.rand(shape[0]) + 0.5

    def run(engine, dtype):
        return with_gradients(
            lambda scores, temperature: normalize(scores, temperature=temperature, engine=engine),
            *(t.float().to(dtype) for t in tensors),
        )

    actual = run("triton", torch.float32)
    close(actual, run("triton", torch.float32), 0.0)
    assert max(map(relative_error, actual, run("torch", torch.float64))) < 1e-3


@pytest.mark.parametrize("options", [{}, CAPTURABLE], ids=["reading", "capturable"])
def test_compiling_to_reduce_overhead(gpu_engine, options):
    def loss(x, a):
        return solve(PointCloud(2 * x, x.flip(0)), a, reg=0.2, engine=gpu_engine, **options).linear

    torch.compiler.reset()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # it warms up, records and replays
        torch.compiler.cudagraph_mark_step_begin()
        tensors = inputs()
        with spy(forward, "solve") as solved_eagerly:
            actual = with_gradients(compiled, *tensors)
        close(actual, with_gradients(loss, *tensors), 1e-4)
    assert solved_eagerly.called == (not options)


@pytest.mark.parametrize(("options", "taken"), [({}, ("dense", "shared")), (CAPTURABLE, ())])
@pytest.mark.parametrize("kind", COSTS)
def test_triton_solves_only_dense_costs_and_only_if_it_may_read(kind, options, taken):
    x, a = inputs()
    with spy(pytest.importorskip("otbatch.kernels.triton"), "solve") as tuned:
        solve(COSTS[kind](x), a, reg=0.05, engine="triton", **options)
    assert tuned.called == (kind in taken)


def test_a_shared_cost_has_the_same_gradient_in_every_run(gpu_engine):
    cost, a = torch.rand(48, 48).float(), simplex(2000, 48).float()
    first, second = (
        with_gradients(lambda c: solve(c, a, reg=0.1, engine=gpu_engine).linear, cost)
        for _ in range(2)
    )
    close(first, second, 0.0)


@pytest.mark.parametrize("output", ["linear", "regularized"])
@pytest.mark.parametrize("n", [3, 100, 1500])
@pytest.mark.parametrize("m", [5, 32, 50, 128, 200, 511, 1024])
def test_every_shape_of_tile(n, m, output):
    """Threads share data only on a GPU, and differently for each shape."""
    pytest.importorskip("triton", minversion="3.6")
    tensors = torch.rand(5, n, 2), torch.rand(5, m, 2), simplex(5, n), simplex(5, m)

    def run(engine, dtype):
        def loss(x, y, a, b):
            cost = (x[:, :, None] - y[:, None]).square().sum(-1)
            return getattr(solve(cost, a, b, reg=0.02, engine=engine, tol=1e-5), output)

        return with_gradients(loss, *(t.to(dtype) for t in tensors))

    with spy(torch_engine, "solve") as fallback:
        actual = run("triton", torch.float32)
    assert not fallback.called
    close(actual, run("triton", torch.float32), 0.0)
    assert max(map(relative_error, actual, run("torch", torch.float64))) < 2e-3


@pytest.mark.parametrize("size", [5, 50, 200, 1024])
def test_the_threads_of_a_self_term_exchange_its_potential(size):
    pytest.importorskip("triton", minversion="3.6")
    points = torch.rand(size, 2)
    tensors = (points[:, None] - points).square().sum(-1), simplex(5, size), simplex(5, size)
    actual, again = (
        divergence(*(t.float() for t in tensors), reg=0.02, engine="triton") for _ in range(2)
    )
    close(actual, again, 0.0)
    assert relative_error(actual, divergence(*tensors, reg=0.02, engine="torch")) < 2e-3


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("kind", ["cloud", "grid"])
def test_accuracy_with_and_without_tf32(gpu_engine, kind, precision):
    def run(engine, x, a):
        return with_gradients(
            lambda x, a: solve(COSTS[kind](x), a, reg=0.01, engine=engine).linear, x, a
        )

    x, a = inputs()
    torch.set_float32_matmul_precision(precision)
    try:
        value, _, gradient = run(gpu_engine, x, a)
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = run("reference", x.double(), a.double())
    assert relative_error(value, expected[0]) < 1e-3
    assert relative_error(gradient, expected[2]) < 1e-2


@pytest.mark.parametrize("kind", ["dense", "shared", "cloud", "image"])
def test_split_products_keep_float32s_accuracy_on_tensor_cores(kind):
    """The simulated device rounds operands only. Tensor cores also add in their own way."""
    error, plain_error, seen = test_tf32.errors_with_tf32(
        lambda tensor: tensor, *test_tf32.loss_on(kind, "linear")
    )
    assert error < plain_error + 2e-5
    assert seen.work[torch.float32] > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_training_under_autocast(gpu_engine, dtype):
    model, features, target = torch.nn.Linear(3, 48).float(), torch.rand(8, 3).float(), inputs()[1]
    loss = SinkhornLoss(torch.rand(48, 48).float() + 16, 0.05, from_logits=True, engine=gpu_engine)
    with torch.autocast("cuda", dtype):
        logits = model(features)
        value = loss(logits, target)
    (gradient,) = torch.autograd.grad(value, logits)
    exact = logits.detach().float().requires_grad_()
    expected = loss(exact, target)
    assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
    close(value, expected, 1e-5)
    assert relative_error(gradient, torch.autograd.grad(expected, exact)[0]) < 2e-2
