"""What only a GPU can show."""

import pytest
import torch

from otbatch import Grid, PointCloud, SinkhornLoss, solve

from .helpers import close, relative_error, simplex, with_gradients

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
        pytest.importorskip("triton")
    return request.param


def inputs():
    return torch.rand(8, 48, 3).float(), simplex(8, 48).float()


@pytest.mark.parametrize("kind", COSTS)
def test_a_step_can_be_captured_in_a_cuda_graph(gpu_engine, kind):
    def step(x, a):
        options = {"reg": 0.05, "n_iter": 40, "tol": 0, "check": "ignore", "engine": gpu_engine}
        return with_gradients(lambda x, a: solve(COSTS[kind](x), a, **options).linear, x, a)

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
