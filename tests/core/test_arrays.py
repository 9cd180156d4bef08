"""A NumPy array gives what the tensor with its values gives."""

import numpy as np
import pytest
import torch

import otbatch
from otbatch import Grid, PointCloud, PointCloudLoss, SamplesLoss, SinkhornLoss, solve

from ..helpers import close, simplex, spy

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error")]


def tensors():
    x, y = torch.rand(2, 6, 2)
    return {
        "x": x,
        "y": y,
        "cost": torch.cdist(x, x),
        "counts": torch.randint(9, (6, 6)),
        "a": simplex(6),
        "b": simplex(6),
        "mask": torch.arange(6) != 2,
        "reg": torch.tensor([0.5, 1.0]),
        "classes": torch.tensor([1, 4, 0, 2, 2, 5]),
        "histograms": simplex(6, 6),
    }


CALLS = {
    "solve": lambda cost, a, b, reg, **_: solve(cost, a, b, reg=reg).plan,
    "integers and a mask": lambda counts, mask, **_: solve(counts, mask, reg=3.0).plan,
    "init": lambda cost, a, b, **_: solve(cost, reg=0.5, init=(a, b), n_iter=1, tol=0).plan,
    "partial": lambda cost, reg, **_: solve(cost, reg=0.5, partial=reg, engine="torch").linear,
    "cloud": lambda x, y, a, **_: otbatch.divergence(PointCloud(x, y), a, reg=0.5),
    "grid": lambda a, b, **_: otbatch.divergence(Grid(6), a, b, reg=2.0),
    "normalize": lambda counts, mask, reg, **_: otbatch.normalize(counts, mask, temperature=reg),
    "barycenter": lambda cost, histograms, a, **_: otbatch.barycenter(cost, histograms, a, reg=0.5),
    "gromov": lambda cost, counts, a, mask, histograms, reg, **_: (
        otbatch.gromov(cost, cost, a, mask, reg=1, cross=counts, alpha=reg, init=histograms).plan
    ),
    "SinkhornLoss": lambda cost, histograms, b, **_: SinkhornLoss(cost, 0.5)(histograms, b),
    "classes": lambda x, y, a, histograms, classes, **_: SinkhornLoss(PointCloud(x, y), a)(
        histograms, classes
    ),
    "PointCloudLoss": lambda x, y, a, reg, **_: PointCloudLoss(reg)(x, y, a),
    "lists": lambda x, y, a, b, **_: PointCloudLoss(0.5)([x, y], [y, x[:3]], [a, b]),
    "SamplesLoss": lambda x, y, a, b, **_: SamplesLoss(blur=0.5)(a, x, b, y),
    "sinkhorn2": lambda cost, a, b, **_: torch.as_tensor(otbatch.sinkhorn2(a, b, cost, 0.5)),
}


def awkward(array):
    """Read-only, with negative strides, and in the other byte order."""
    array = np.flip(np.flip(array).astype(array.dtype.newbyteorder(), order="C"))
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("layout", [np.array, awkward])
@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_the_tensors_result(name, layout):
    given = tensors()
    actual = CALLS[name](**{key: layout(value.numpy()) for key, value in given.items()})
    torch.testing.assert_close(actual, CALLS[name](**given), atol=0, rtol=0)


def test_a_solution_keeps_its_answer_when_the_array_changes():
    cost = torch.rand(4, 5).numpy()
    solution, expected = solve(cost, reg=0.1), solve(torch.tensor(cost), reg=0.1).plan
    cost[0] = np.arange(5)
    close(solution.plan, expected)


def test_a_module_holds_an_array_as_a_buffer():
    assert SinkhornLoss(np.eye(3), 0.5).float().state_dict()["cost"].dtype == torch.float32


def test_arrays_take_the_direct_route(numba):
    with spy(otbatch.debiased, "_divergence") as general:
        otbatch.divergence(PointCloud(*torch.rand(2, 5, 2).numpy()), simplex(5).numpy(), reg=0.1)
    assert not general.called


def test_arrays_beside_transformed_and_compiled_tensors():
    xs, y, b = torch.rand(3, 5, 2), torch.rand(4, 2), simplex(4)

    def loss(x, y, b):
        return solve(PointCloud(x, y), None, b, reg=0.5, engine="torch").linear

    arrays = y.numpy(), b.numpy()
    gradients = torch.vmap(torch.func.grad(lambda x: loss(x, *arrays)))(xs)
    close(gradients[1], torch.func.grad(loss)(xs[1], y, b))
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    close(compiled(xs, *arrays), loss(xs, y, b))
