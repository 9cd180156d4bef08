"""The recipe of docs/internals.md: a new cost is one class, and no other file knows of it."""

import pytest
import torch
from torch.func import vmap

from otbatch import divergence, solve
from otbatch.costs import GroundCost
from otbatch.costs.dense import Dense

from ..helpers import FIELDS, close, read, simplex, weighted_sum, with_gradients


class InnerProduct(GroundCost, Dense):
    """``C = -x y'``."""

    kinds = ("inner product",)

    def __init__(self, x, y):
        self.x, self.y = x, y

    def tensors(self):
        return {"x": self.x, "y": self.y}

    @classmethod
    def general_form(cls, problem):
        return cls(problem.settings.widen(problem.x), problem.settings.widen(problem.y))

    def matrix(self):
        return -self.x @ self.y.mT

    def pullback(self, gradient, wanted):
        return -gradient @ self.y, -gradient.mT @ self.x


def inputs():
    return torch.rand(3, 4, 2), torch.rand(5, 2), simplex(3, 4, zeros=0.2)


@pytest.mark.parametrize("unbalanced", [None, 1.0])
@pytest.mark.parametrize("field", FIELDS)
def test_values_and_gradients_equal_those_of_its_matrix(field, unbalanced):
    def run(make, engine):
        def function(x, y, a):
            return read(solve(make(x, y), a, reg=0.3, unbalanced=unbalanced, engine=engine), field)

        return with_gradients(function, *tensors)

    tensors = inputs()
    close(run(InnerProduct, "auto"), run(lambda x, y: -x @ y.mT, "reference"), 1e-6)


def test_it_has_a_divergence_vmap_and_second_derivatives():
    x, y, _ = inputs()

    def by_definition(x):
        pairs = (x, y), (x, x), (y, y)
        cross, own_x, own_y = (solve(-p @ q.mT, reg=0.3).regularized for p, q in pairs)
        return weighted_sum(cross - (own_x + own_y) / 2)

    def mapped(x):
        return weighted_sum(vmap(lambda x: divergence(InnerProduct(x, y), reg=0.3))(x))

    close(mapped(x), by_definition(x))
    close(torch.func.hessian(mapped)(x), torch.func.hessian(by_definition)(x), 1e-6)


def test_a_kind_cannot_be_taken_over():
    with pytest.raises(TypeError, match="belongs to Matrix"):
        type("Usurper", (GroundCost,), {"kinds": ("dense",)})
