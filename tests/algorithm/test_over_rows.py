"""Every sum over rows goes through ``over_rows``.

If each of those sums is doubled, the rows behave as if an equal set stood beside them. The result
must then be that of the problem in which every row occurs twice.
"""

import contextlib
import math
from unittest import mock

import pytest
import torch

from otbatch import solve
from otbatch.algorithm import over_rows
from otbatch.algorithm.accelerators import Newton

from ..helpers import close, simplex, spy

SUMS = ("total", "dot", "matmul", "kernel_product", "multiply")
LOG_SUMS = ("logsumexp", "half_sweep")


@contextlib.contextmanager
def beside_equal_rows():
    def doubled(name):
        real = getattr(over_rows, name)
        if name in SUMS:
            return lambda *arguments, **options: 2 * real(*arguments, **options)
        return lambda *arguments: real(*arguments) + math.log(2)

    with mock.patch.multiple(over_rows, **{name: doubled(name) for name in SUMS + LOG_SUMS}):
        yield


def fields_and_gradients(cost, a, b, reg, copies, **options):
    """Of the first copy of the rows. Each field's seed is the same on every copy."""
    leaves = [
        t.clone().requires_grad_() for t in (cost.repeat(copies, 1), a.repeat(copies), b, reg)
    ]
    solution = solve(*leaves[:3], reg=leaves[3], engine="torch", **options)
    n, seed = len(a), cost.cos().repeat(copies, 1)
    results = [solution.linear, solution.regularized, solution.plan[:n]]
    results.append(solution.apply(seed, transpose=True))
    scalars = solution.linear, solution.regularized, (solution.plan * seed).sum()
    for scalar in (*scalars, (solution.apply(b.sin()) * seed[:, 0]).sum()):
        in_cost, in_a, in_b, in_reg = torch.autograd.grad(scalar, leaves, retain_graph=True)
        results += [in_cost[:n], in_a[:n], in_b, in_reg]
    return results


@pytest.mark.parametrize("unbalanced", [None, 0.7, (math.inf, 0.5)], ids=str)
def test_doubling_the_sums_is_doubling_the_rows(unbalanced):
    cost, a, b = torch.rand(6, 7), simplex(6) / 2, simplex(7, zeros=0.3)
    arguments = cost, a, b, torch.tensor(0.05)
    expected = fields_and_gradients(*arguments, copies=2, unbalanced=unbalanced, tol=1e-11)
    with beside_equal_rows():
        actual = fields_and_gradients(*arguments, copies=1, unbalanced=unbalanced, tol=1e-11)
    close(actual, expected)


def test_newtons_steps_converge_too():
    cost, a = torch.rand(4, 15, 30), torch.full((15,), 1 / 30)
    expected = solve(cost.repeat(1, 2, 1), reg=1e-3, engine="torch")
    with beside_equal_rows(), spy(Newton, "__init__") as newton:
        actual = solve(cost, a, reg=1e-3, engine="torch")
    assert newton.called
    close(actual.regularized, expected.regularized)
