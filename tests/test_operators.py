import pytest
import torch

import otbatch
from otbatch.arguments import make_problem

from .helpers import simplex

COSTS = {
    "dense": lambda: torch.rand(2, 4, 4),
    "shared": lambda: torch.rand(4, 4).T,
    "cloud": lambda: otbatch.PointCloud(torch.rand(2, 4, 3), torch.rand(4, 3)),
    "grid": lambda: otbatch.Grid((4,)),
}


@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize("name", ["solve", "transport_cost", "complete", "apply_plan", "pullback"])
def test_opcheck(fast_engine, kind, name):
    problem = make_problem(
        COSTS[kind](), simplex(2, 4), None, 0.5, 100, None, None, fast_engine, "warn"
    )
    head = (*problem.tensors(), *problem.settings)
    f, g, linear, *_ = torch.ops.otbatch.solve(*head, None)
    needs = [problem.x is not None, problem.y is not None, True, True, False, False]
    rest = {
        "solve": (None,),
        "transport_cost": (f, g, linear),
        "complete": (f, g),
        "apply_plan": (f, g, torch.rand(1, 4, 3), True),
        "pullback": (None, needs, "linear", f, g, torch.rand(2), None),
    }
    results = torch.library.opcheck(getattr(torch.ops.otbatch, name).default, (*head, *rest[name]))
    assert set(results.values()) == {"SUCCESS"}
