import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import otbatch
from otbatch.arguments import make_problem
from otbatch.costs.matrix import Scores

from ..helpers import FIELDS, Operations, simplex

COSTS = {
    "dense": lambda: torch.rand(2, 4, 4),
    "shared": lambda: torch.rand(4, 4).T,
    "cloud": lambda: otbatch.PointCloud(torch.rand(2, 4, 3), torch.rand(4, 3)),
    "grid": lambda: otbatch.Grid((4,)),
}


@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize(
    "name", ["solve", "transport_cost", "complete", "plan", "apply_transposed", "pullback"]
)
@pytest.mark.slow_for(fast_engine="torch")
def test_opcheck(fast_engine, kind, name):
    problem = make_problem(
        COSTS[kind](), simplex(2, 4), None, 0.5, 100, None, None, fast_engine, "warn"
    )
    head = (*problem.tensors(), *problem.settings)
    f, g, linear, *_, is_tuned = torch.ops.otbatch.solve(*head, None, None)
    optimum = f, g, is_tuned, None
    needs = [problem.x is not None, problem.y is not None, True, True, False, False]
    rest = {
        "solve": (None, torch.ones(2)),
        "transport_cost": (*optimum, linear),
        "plan": ("plan", None, *optimum),
        "complete": (*optimum, False),
        "apply_transposed": ("apply_transposed", torch.rand(1, 4, 3), *optimum),
        "pullback": (None, needs, "linear", *optimum, torch.rand(2), None),
    }
    operator = getattr(torch.ops.otbatch, "evaluate" if name in FIELDS else name)
    results = torch.library.opcheck(operator.default, (*head, *rest[name]))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_normalize(fast_engine):
    scores = Scores(torch.rand(2, 5, 4).mT)
    problem = make_problem(scores, None, None, 0.5, 3, None, None, fast_engine, "ignore", True)
    arguments = *problem.tensors(), *problem.settings, "plan"
    results = torch.library.opcheck(torch.ops.otbatch.normalize.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
@pytest.mark.parametrize(("options", "reads"), [({}, True), ({"tol": 0, "check": "ignore"}, False)])
def test_the_operators_that_read_the_host_are_kept_out_of_cuda_graphs(options, reads):
    def step(cost):
        solution = otbatch.solve(cost, reg=0.5, n_iter=50, **options)
        loss = solution.linear + solution.plan.sum() + solution.apply(cost[0]).sum()
        return torch.autograd.grad(loss, cost)

    graph = make_fx(step)(torch.rand(3, 3, requires_grad=True)).graph
    ours = [node.target for node in graph.nodes if str(node.target).startswith("otbatch")]
    assert len(ours) >= 6
    assert {torch.Tag.cudagraph_unsafe in operator.tags for operator in ours} == {reads}


def test_a_scalar_reg_from_the_cpu_is_not_copied():
    cost, reg = torch.empty(3, 3, device="meta"), torch.tensor(0.5, device="cpu")
    with Operations() as seen:
        problem = make_problem(cost, None, None, reg, 5, 0, None, "torch", "ignore")
    assert problem.reg.is_meta
    assert not {"aten::_to_copy", "aten::copy_"} & set(seen.names)
