"""Which part of a gradient the tuned engine computes, and which the rule does."""

import contextlib
from unittest import mock

import pytest
import torch

from otbatch import Grid, PointCloud, solve
from otbatch.algorithm import fields, looseness
from otbatch.algorithm.adjoint import System
from otbatch.routing import engines

from ..helpers import close, read, simplex, spy, with_gradients

COSTS = {
    "dense": lambda x: x @ x.flip(0).mT,
    "cloud": lambda x: PointCloud(x, x.flip(0)),
    "grid": lambda x: Grid(6, 0.2),
}


@pytest.fixture(params=["numba", "triton"])
def tuned(request, device):
    pytest.importorskip(request.param, minversion="3.6" if request.param == "triton" else None)
    if request.param == "numba" and device.type != "cpu":
        pytest.skip("numba runs on the CPU")
    return request.param


def gradients(kind, field, engine, x, a):
    def function(x, a):
        tol = 1e-5 if a.dtype == torch.float32 else None
        return read(solve(COSTS[kind](x), a, reg=0.2, tol=tol, engine=engine), field)

    return with_gradients(function, x, a)


@contextlib.contextmanager
def systems_solved_by(engine):
    """Sends every sample to the rule, and counts the engine's calls for its systems."""
    kernels = engines.load(engine)
    with (
        mock.patch.object(kernels, "pull_back", return_value=None),
        spy(kernels, "solve_system") as fast,
    ):
        yield fast


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter, on masked lanes
@pytest.mark.parametrize(("kind", "field"), [("dense", "plan"), ("cloud", "apply"), ("grid", "f")])
def test_the_engine_solves_any_fields_system(tuned, kind, field):
    x, a = torch.rand(2, 6, 2).float(), simplex(2, 6, zeros=0.2).float()
    unchecked = mock.patch.object(looseness, "promises_accuracy", return_value=False)
    with unchecked, systems_solved_by(tuned) as fast, spy(System, "_apply") as products:
        actual = gradients(kind, field, tuned, x, a)
    assert products.call_count == fast.call_count > 0  # torch only checks each answer
    close(actual, gradients(kind, field, "reference", x.double(), a.double()), 2e-4, 1e-4)


def test_a_wrong_answer_from_the_engine_does_no_harm(numba):
    x, a = torch.rand(2, 6, 2), simplex(2, 6)
    with systems_solved_by(numba) as fast:
        fast.side_effect = lambda batch, g, right, accuracy: torch.rand_like(right) / right[:, :1]
        actual = gradients("dense", "plan", numba, x, a)
    assert fast.called
    close(actual, gradients("dense", "plan", "reference", x, a))


@pytest.mark.parametrize(
    ("field", "handed_on"), [("linear", []), ("regularized", []), ("plan", [1])]
)
def test_only_a_plans_slope_at_an_empty_bin_is_handed_on(numba, field, handed_on):
    x, a = torch.rand(5, 6, 2), simplex(5, 6)
    a[3] = torch.tensor([0.5, 0, 0.25, 0.25, 0, 0])
    with spy(fields, "complete") as completed:
        actual = gradients("dense", field, numba, x, a)
    assert [len(call.args[1]) for call in completed.call_args_list] == handed_on
    close(actual, gradients("dense", field, "reference", x, a))


@pytest.mark.parametrize(
    ("samples", "m", "helped"), [(8, 256, True), (8, 257, False), (7, 257, True)]
)
def test_torch_keeps_the_systems_of_a_large_shared_cost(numba, samples, m, helped):
    def run(engine):
        return with_gradients(lambda a: solve(cost, a, reg=0.1, engine=engine).f, a)

    cost, a = torch.rand(256, m), simplex(samples, 256)
    with systems_solved_by(numba) as fast:
        actual = run(numba)
    assert fast.called == helped
    close(actual, run("torch"), 1e-6)
