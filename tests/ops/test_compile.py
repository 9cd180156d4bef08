import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.func import grad, vmap

import otbatch
from otbatch import Grid, PointCloud, Status

from ..helpers import close, reported, simplex, with_gradients


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def loss(cost, a, b, **options):
    return otbatch.solve(cost, a, b, reg=0.2, **options).linear


def batch(size=3):
    return torch.rand(4, 5), simplex(size, 4), simplex(size, 5)


FORMS = {
    "loss": lambda f: f,
    "vmap": lambda f: vmap(f, (None, 0, 0)),
    "vmap of grad": lambda f: vmap(grad(f), (None, 0, 0)),
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow_for(backend="inductor")
def test_compiled_matches_the_reference(form, backend):
    actual = compiled(FORMS[form](loss), backend=backend)
    expected, tensors = FORMS[form](functools.partial(loss, engine="reference", n_iter=80)), batch()
    if form == "vmap of grad":
        close(actual(*tensors), expected(*tensors))
    else:
        close(with_gradients(actual, *tensors), with_gradients(expected, *tensors))


def counting_backend(sizes):
    def count(graph, _):
        sizes.append(len(graph.graph.nodes))
        return graph

    return aot_autograd(fw_compiler=count)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow_for(form=["loss", "vmap"])
def test_the_graph_does_not_grow_with_the_budget(form):
    sizes = []
    for n_iter in (10, 1000):
        torch.compiler.reset()
        function = FORMS[form](functools.partial(loss, n_iter=n_iter, check="ignore"))
        compiled(function, backend=counting_backend(sizes))(*batch())
    assert len(sizes) == 2
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow_for(dynamic=True)
@pytest.mark.slow_for(form=["loss", "vmap of grad"])
def test_batch_sizes_may_change(form, dynamic):
    graphs, function = [], FORMS[form](loss)
    fast = compiled(function, backend=counting_backend(graphs), dynamic=dynamic)
    for size in (3, 6, 7, 11):
        tensors = batch(size)
        close(fast(*tensors), function(*tensors))
    assert len(graphs) <= 2


def test_a_compiled_graph_still_reports():
    cost, a, b = batch()
    with reported() as causes:
        compiled(loss)(cost, a, 2 * b)
    assert causes == [Status.MASS_MISMATCH]
    with pytest.raises(otbatch.OTError, match="INVALID"):
        compiled(functools.partial(loss, check="raise"))(cost, -a, b)


CALLS = {
    "sinkhorn2": lambda x, y: otbatch.sinkhorn2(x.softmax(-1), y.softmax(-1), x[0].T @ y[0], 0.5),
    "plan": lambda x, y: otbatch.solve(x @ y.mT, reg=0.5).plan,
    "potentials": lambda x, y: otbatch.solve(x @ y.mT, reg=0.5, unbalanced=2.0).f,
    "apply": lambda x, y: otbatch.solve(PointCloud(x, y), reg=0.5).apply(y),
    "divergence": lambda x, y: otbatch.divergence(PointCloud(x, y, "cosine"), reg=0.5),
    "grid": lambda x, y: otbatch.solve(Grid((4, 3)), x, y, reg=1.0, unbalanced=1.0).regularized,
    "reference": lambda x, y: (
        otbatch.solve(x @ y.mT, reg=0.5, n_iter=2, tol=0, engine="reference").linear
    ),
    "grid module": otbatch.SinkhornLoss(Grid((4, 3)), 1.0, from_logits=True, normalize=True),
    "cloud module": otbatch.PointCloudLoss(0.5),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow_for(name=["reference", "cloud module"])
def test_every_call_compiles_whole(name):
    tensors = torch.rand(2, 2, 4, 3)
    close(with_gradients(compiled(CALLS[name]), *tensors), with_gradients(CALLS[name], *tensors))


class Barycentres(torch.nn.Module):
    def forward(self, x, y):
        solution = otbatch.solve(otbatch.PointCloud(x, y), reg=0.3)
        return solution.apply(y).square().sum() + solution.plan.square().sum()


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="needs torch 2.7")
@pytest.mark.parametrize("name", ["exact", "exact_1d", "sliced", "gaussian"])
def test_an_export_without_reg_has_gradients_that_its_example_did_not_need(name):
    if name == "exact":
        pytest.importorskip("numba")
    y, directions = torch.rand(6, 2), torch.eye(2)
    loss = {
        "exact": lambda x, a: otbatch.exact(otbatch.PointCloud(x, y), a).linear,
        "exact_1d": lambda x, a: otbatch.exact_1d(x[..., 0], y[:, 0], a),
        "sliced": lambda x, a: otbatch.sliced(x, y, a, directions=directions),
        "gaussian": lambda x, a: otbatch.SamplesLoss("gaussian", blur=0.5)(a, x, None, y),
    }[name]

    class Model(torch.nn.Module):
        def forward(self, x, a):
            return loss(x, a)

    inputs = torch.rand(3, 5, 2), simplex(3, 5)
    exported = torch.export.export(Model(), inputs).module()
    close(with_gradients(exported, *inputs), with_gradients(loss, *inputs))


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="needs torch 2.7")
@pytest.mark.filterwarnings("error:.*autograd kernel")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("objective", ["linear", "divergence", "fields"])
@pytest.mark.slow_for(objective="divergence")
@pytest.mark.slow_for(strict=True)
def test_an_exported_module_has_the_gradient(objective, strict):
    if objective == "fields":
        module, inputs = Barycentres(), (torch.rand(4, 2), torch.rand(5, 2))
    else:
        cost = torch.rand(5, 5)
        module = otbatch.SinkhornLoss(cost + cost.T, 0.3, objective=objective, from_logits=True)
        inputs = torch.randn(3, 5), simplex(3, 5)
    program = torch.export.export(module, inputs, strict=strict)
    for exported in (program, program.run_decompositions()):
        close(with_gradients(exported.module(), *inputs), with_gradients(module, *inputs))
