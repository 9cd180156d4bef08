"""Large matrices on the torch engine, against the forms of small ones."""

import math

import pytest
import torch

from otbatch import solve
from otbatch.costs.tiled import Tiled, _Float32Tiled

from ..helpers import read, relative_error, simplex, small_working_set, spy, with_gradients

N, M = 13, 9


def costs(kind):
    cost = torch.rand(2, N, M)
    if kind == "offset":  # beyond float32 exponents
        cost += 100
    elif kind == "masked":
        cost[:, :5, 3], cost[:, 7, :4], cost[:, 0] = 1e9, math.inf, math.nan
    return cost[0] if kind == "one" else cost


@pytest.mark.parametrize(
    ("dtype", "unbalanced"), [(torch.float32, None), (torch.float64, 0.5), (torch.bfloat16, 0.5)]
)
@pytest.mark.parametrize("field", ["linear", "regularized", "g", "apply"])
@pytest.mark.parametrize("kind", ["plain", "one", "offset", "masked"])
def test_values_and_gradients(kind, field, unbalanced, dtype):
    def run(cost, a, b, reg):
        a = a * (torch.arange(N) > 0)
        options = {"unbalanced": unbalanced, "engine": "torch", "tol": 1e-5}
        return read(solve(cost, a / a.sum(), b, reg=reg, **options), field)

    cost = costs(kind if unbalanced is None or kind != "offset" else "plain").to(dtype)
    others = simplex(N), simplex(M), torch.tensor(0.1)
    others = [t if dtype == torch.float64 else t.float() for t in others]
    with small_working_set(3 * M), spy(Tiled, "survey") as surveyed:
        actual = with_gradients(run, cost, *others)
    assert surveyed.called
    expected = with_gradients(run, *(t.double() for t in (cost, *others)))
    assert max(map(relative_error, actual, expected)) < (1e-2 if dtype == torch.bfloat16 else 1e-3)


@pytest.mark.parametrize(("working_set", "is_tiled"), [(N * M, False), (N * M - 1, True)])
def test_only_a_matrix_beyond_the_working_set_is_tiled(working_set, is_tiled):
    with small_working_set(working_set), spy(_Float32Tiled, "__init__") as made:
        assert solve(torch.rand(N, M).float(), reg=0.1, engine="torch").converged
    assert made.called == is_tiled
