"""The public routes that stand in for torch's private shortcuts."""

import pytest

from ..helpers import python


@pytest.mark.cpu
@pytest.mark.slow
def test_transforms_work_without_the_private_shortcuts():
    """The names are hidden while otbatch is imported, since torch itself needs them."""
    python("""
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, vmap
hidden = [
    (owner, name, getattr(owner, name))
    for owner, name in [
        (torch._C._functorch, "_unwrap_batched"),
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C, "_len_torch_dispatch_stack"),
        (forward_ad, "_current_level"),
    ]
]
for owner, name, _ in hidden:
    delattr(owner, name)
import otbatch
from otbatch.ops import private
for owner, name, value in hidden:
    setattr(owner, name, value)
assert not (private._CAN_UNWRAP or private._SEES_TRANSFORMS or private._SEES_FORWARD_MODE)
assert not private._SEES_MODES

torch.manual_seed(0)
cost = torch.rand(3, 4, 5, dtype=torch.float64, requires_grad=True)
def results(engine):
    def loss(cost):
        solution = otbatch.solve(cost, reg=0.3, n_iter=100, engine=engine)
        return solution.linear + solution.plan.square().sum()
    plain = torch.autograd.grad(vmap(loss)(cost).sum(), cost)
    return plain, vmap(grad(loss))(cost), hessian(loss)(cost[0])
torch.testing.assert_close(results("torch"), results("reference"), atol=1e-7, rtol=0)
""")
