"""``torch.onnx.export``: ``normalize`` runs in ONNX Runtime, and the solver names the remedy."""

import io
import math

import pytest
import torch

import otbatch
from otbatch import PointCloud, normalize

from .conformance.test_extreme_scores import PATTERNS, large_scores
from .helpers import close, simplex
from .methods.test_normalization import division_loop

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(torch.__version__ < "2.9", reason="the default exporter is the older one"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:Constant folding", "ignore::FutureWarning"),
]

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def in_float32(device):
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["default", "legacy"])
def exporter(request):
    return request.param


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, exporter="default", is_dynamic=True):
    """The ONNX model. Every dimension of every input is dynamic, or none is."""
    model, names = Model(function).eval(), [f"input_{k}" for k in range(len(inputs))]
    if exporter == "default":
        sizes = tuple(dict.fromkeys(range(t.ndim), torch.export.Dim.AUTO) for t in inputs)
        options = {"dynamic_shapes": (sizes,)} if is_dynamic else {}
        return torch.onnx.export(model, inputs, input_names=names, **options).model_proto
    pairs, file = zip(names, inputs, strict=True), io.BytesIO()
    axes = {name: {k: f"{name}_{k}" for k in range(t.ndim)} for name, t in pairs if is_dynamic}
    torch.onnx.export(model, inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def check(model, function, *inputs, tolerance=2e-5):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (actual,) = session.run(None, {f"input_{k}": t.numpy() for k, t in enumerate(inputs)})
    actual, expected = torch.from_numpy(actual), function(*inputs).detach()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def has_float64(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = [value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)]
    return onnx.TensorProto.DOUBLE in types + [own.data_type for own in graph.initializer]


def hard_scores():
    """(B, 5, 6): plain, padded, forbidden, large and bad samples."""
    scores = 3 * torch.randn(9, 5, 6)
    scores[1, 3:], scores[1, :, 1] = LOWEST, -math.inf
    scores[2, 0], scores[3, :, 2:], scores[4] = -math.inf, LOWEST, LOWEST
    scores[5, 0, :3], scores[5, 1, 1] = -math.inf, LOWEST
    scores[6, 0, 1], scores[7, 0, 1] = math.nan, math.inf
    scores[8] *= 100
    large = [large_scores(pattern, size) for pattern in PATTERNS for size in (1e5, 1e20, math.inf)]
    return torch.cat([scores, torch.stack(large)])


def test_the_defaults_export_to_a_small_float32_graph():
    example = (torch.randn(2, 5, 6),)
    model = export(normalize, example, is_dynamic=False)
    by_hand = export(lambda scores: division_loop(scores, 20), example, "legacy", is_dynamic=False)
    assert len(model.graph.node) <= 1.5 * len(by_hand.graph.node)
    assert not has_float64(model)
    for scores in hard_scores()[:-1].split(2):
        check(model, lambda scores: normalize(scores, engine="torch"), scores)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("n_iter", [1, 20])
@pytest.mark.slow_for(exporter="default", n_iter=20)
@pytest.mark.slow_for(exporter="default", log=False)
def test_other_sizes_and_any_scores(exporter, n_iter, log):
    def layer(scores):
        return normalize(scores, temperature=0.5, n_iter=n_iter, log=log, engine="torch")

    model = export(layer, (torch.randn(2, 3, 4),), exporter)
    assert not has_float64(model)
    check(model, layer, hard_scores(), tolerance=1e-4 if log else 2e-5)
    check(model, layer, torch.randn(1, 40, 1))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("weights", ["masks", "sums", "rows", "columns"])
@pytest.mark.slow_for(exporter="default", weights=["sums", "rows", "columns"])
@pytest.mark.slow_for(exporter="default", log=True)
def test_weights_and_a_tensor_temperature_are_inputs(exporter, weights, log):
    def layer(scores, temperature, *given):
        a, b = {"rows": (*given, None), "columns": (None, *given)}.get(weights, given)
        return normalize(scores, a, b, temperature=temperature, n_iter=3, log=log, engine="torch")

    def inputs(scores):
        samples, n, m = scores.shape
        a, b = 5 * simplex(samples, n, zeros=0.3), simplex(samples, m, zeros=0.3)
        scores[0, a[0] == 0] = 0 if weights == "columns" else math.nan
        temperature = torch.rand(samples) + 0.5
        temperature[-1], a[-2, 0] = -1, -1
        given = {"masks": (a > 0, b > 0), "sums": (a, b), "rows": (a > 0,), "columns": (b,)}
        return scores, temperature, *given[weights]

    model = export(layer, inputs(torch.randn(2, 3, 4)), exporter)
    assert not has_float64(model)
    check(model, layer, *inputs(hard_scores()))


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.nn.Linear(4, 4)
        self.temperature = torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, tokens):
        scores = tokens @ self.keys(tokens).transpose(-2, -1)
        return normalize(scores, temperature=self.temperature, n_iter=3) @ tokens


@pytest.mark.slow_for(exporter="default")
def test_a_layer_with_a_learned_temperature(exporter):
    layer = Attention()
    model = export(layer, (torch.randn(2, 3, 5, 4),), exporter)
    check(model, layer, torch.randn(3, 2, 7, 4))


@pytest.mark.slow_for(exporter="default")
def test_half_precision_has_its_own_padding(exporter):
    def layer(scores):
        return normalize(scores, n_iter=3, log=True, engine="torch")

    scores = (3 * torch.randn(2, 5, 6)).half()
    model = export(layer, (scores,), exporter)
    scores[0, 3:], scores[1, 0, 0] = (torch.finfo(torch.float16).min,) * 2
    check(model, layer, scores, tolerance=2e-3)


def _uniform(cost):
    return torch.full_like(cost[0], 1 / 4)


SOLVERS = {
    "solve": lambda cost: otbatch.solve(cost, reg=0.1).plan,
    "unroll": lambda cost: otbatch.solve(cost, reg=0.1, n_iter=3, unroll=True).plan,
    "converged": lambda cost: normalize(cost, n_iter=None),
    "divergence": lambda x: otbatch.divergence(PointCloud(x, x + 1), reg=0.1),
    "sinkhorn": lambda cost: otbatch.sinkhorn(_uniform(cost), _uniform(cost), cost, 0.1),
    "sinkhorn2": lambda cost: otbatch.sinkhorn2(_uniform(cost), _uniform(cost), cost, 0.1),
    "SinkhornLoss": lambda x: HISTOGRAM_LOSS(x.softmax(-1), x.mT.softmax(-1)),
    "PointCloudLoss": lambda x: otbatch.PointCloudLoss(0.1)(x, x + 1),
    "SamplesLoss": lambda x: otbatch.SamplesLoss()(x, x + 1),
    "barycenter": lambda cost: otbatch.barycenter(cost + cost.mT, cost.softmax(-1), reg=0.1)[0],
    "gromov": lambda cost: otbatch.gromov(cost, cost, reg=0.1).plan,
}
HISTOGRAM_LOSS = otbatch.SinkhornLoss(1 - torch.eye(4), 0.1)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.slow_for(exporter="default", name=list(SOLVERS)[1:])
def test_the_solver_refuses_and_names_the_remedy(exporter, name):
    with pytest.raises(RuntimeError, match=r"cannot be exported to ONNX.*call otbatch\.normalize"):
        export(SOLVERS[name], (torch.rand(4, 4),), exporter, is_dynamic=False)


@pytest.mark.slow
def test_the_reference_engine_is_a_remedy():
    def loss(cost):
        options = {"n_iter": 2, "tol": 0, "check": "ignore", "engine": "reference"}
        return otbatch.solve(cost, reg=0.1, **options).linear

    example, cost = torch.rand(2, 3, 4, 4)
    program = torch.onnx.export(Model(loss).eval(), (example,), verbose=False)
    close(program(cost)[0], loss(cost), 1e-6)


def test_the_older_exporter_does_not_record_when_the_reference_engine_stops():
    def loss(cost):
        return otbatch.solve(cost, reg=0.1, engine="reference").linear

    with pytest.raises(RuntimeError, match="tol=0, check='ignore'"):
        export(loss, (torch.rand(4, 4),), "legacy", is_dynamic=False)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_the_operator_and_its_gradient(strict):
    def layer(scores):
        return normalize(scores, n_iter=3, engine="torch")

    scores = torch.randn(2, 3, 4, requires_grad=True)
    program = torch.export.export(Model(layer), (scores,), strict=strict)
    assert "ops.otbatch.normalize" in program.graph_module.code
    actual, expected = (
        torch.autograd.grad(function(scores)[0, 0, 0], scores)
        for function in (program.module(), layer)
    )
    close(actual, expected)
