"""Which part of a gradient the tuned engine computes, and which the rule does."""

import pytest
import torch

from otbatch import Grid, PointCloud, solve
from otbatch.algorithm import outputs

from ..helpers import close, read, simplex, spy, with_gradients

COSTS = {
    "dense": lambda x: x @ x.flip(0).mT,
    "cloud": lambda x: PointCloud(x, x.flip(0)),
    "grid": lambda x: Grid(6, 0.2),
}


def gradients(kind, field, engine, x, a):
    def function(x, a):
        tol = 1e-5 if a.dtype == torch.float32 else None
        return read(solve(COSTS[kind](x), a, reg=0.2, tol=tol, engine=engine), field)

    return with_gradients(function, x, a)


@pytest.mark.parametrize(
    ("field", "handed_on"), [("linear", []), ("regularized", []), ("plan", [1])]
)
def test_only_a_plans_slope_at_an_empty_bin_is_handed_on(numba, field, handed_on):
    x, a = torch.rand(5, 6, 2), simplex(5, 6)
    a[3] = torch.tensor([0.5, 0, 0.25, 0.25, 0, 0])
    with spy(outputs, "complete") as completed:
        actual = gradients("dense", field, numba, x, a)
    assert [len(call.args[1]) for call in completed.call_args_list] == handed_on
    close(actual, gradients("dense", field, "reference", x, a))
