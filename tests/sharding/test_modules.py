"""Modules with a group: under DistributedDataParallel, copied and saved."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import otbatch

from ..helpers import close, simplex
from .parts import compare, own_rows

pytestmark = pytest.mark.cpu


class Model(nn.Module):
    """An encoder, with learned prototypes ``y`` and a learned ``reg``."""

    def __init__(self, objective, options, group):
        super().__init__()
        torch.manual_seed(1)
        self.encoder, self.y = nn.Linear(3, 2), nn.Parameter(torch.randn(5, 2))
        self.reg, self.objective = nn.Parameter(torch.tensor(0.3)), objective
        self.options = {**options, "engine": "torch", "group": group}
        if objective != "assignments":
            self.loss = otbatch.PointCloudLoss(self.reg, objective=objective, **self.options)

    def forward(self, inputs):
        x = self.encoder(inputs)
        if self.objective != "assignments":
            return self.loss(x, self.y)
        scores = x @ self.y.T
        return (otbatch.normalize(scores, temperature=self.reg, **self.options) * scores).sum()


def check_data_parallel(objective, options, division):
    inputs = torch.randn(10, 3)
    alone, shared = (Model(objective, options, group) for group in (None, dist.group.WORLD))
    wrapped = nn.parallel.DistributedDataParallel(shared)
    # The average is over the ranks, so a sum over one rank's rows counts that many times.
    factor = dist.get_world_size() if objective == "assignments" else 1
    for _ in range(2):  # the second step needs y and reg to have stayed equal on all ranks
        alone(inputs).backward()
        (factor * wrapped(inputs[own_rows(10, division)])).backward()
        for expected, actual in zip(alone.parameters(), shared.parameters(), strict=True):
            assert expected.grad.abs().max() > 1e-4
            close(actual.grad, expected.grad, 1e-6)
        for model in (alone, shared):
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.zero_grad()


@pytest.mark.parametrize("division", ["uneven", "empty"])
@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("linear", {}),
        ("divergence", {}),
        ("regularized", {"unbalanced": 1.0}),
        ("assignments", {"n_iter": 3}),
    ],
    ids=str,
)
@pytest.mark.slow_for(division="empty")
def test_data_parallel_gives_the_gradients_of_one_process(world, objective, options, division):
    world(check_data_parallel, objective, options, division)


def check_histograms(options, division):
    labels = torch.tensor([2, -100, 0])

    def run(group, cost, input, target):
        loss = otbatch.SinkhornLoss(
            cost, 0.1, reduction="none", engine="torch", check="ignore", group=group, **options
        )
        return {"weights": (loss(input, target), None), "classes": (loss(input, labels), None)}

    input = torch.rand(3, 10)
    input[0, -1] = math.nan
    inputs = {
        "cost": (torch.rand(10, 6), -2),
        "input": (input, -1),
        "target": (simplex(3, 6), None),
    }
    compare(run, inputs, own_rows(10, division))


@pytest.mark.parametrize("division", ["uneven", "empty"])
@pytest.mark.parametrize("options", [{"from_logits": True}, {"normalize": True}], ids=str)
def test_logits_and_masses_are_normalised_over_all_ranks(pair, options, division):
    pair(check_histograms, options, division)


def check_copies():
    x, y = torch.rand(10, 2), torch.rand(5, 2)
    own, expected = x[own_rows(10)], otbatch.PointCloudLoss(0.1, engine="torch")(x, y)
    other = dist.new_group()
    for group in (other, dist.group.WORLD):
        module = otbatch.PointCloudLoss(torch.tensor(0.1), engine="torch", group=group)
        assert list(module.state_dict()) == ["reg"]
        assert copy.deepcopy(module).group is copy.copy(module).group is group
        loaded = pickle.loads(pickle.dumps(module))
        if group is other:
            with pytest.raises(RuntimeError, match="Set its attribute group"):
                loaded(own, y)
            loaded.group = group
        close(loaded(own, y), expected)
    return pickle.dumps(module), x, y, expected


def test_a_module_with_a_group_can_be_copied_and_saved(pair):
    saved, x, y, expected = pair(check_copies)[0]
    close(pickle.loads(saved)(x, y), expected)  # a lone process has all the rows
