"""The energy, Gaussian and Laplacian losses of ``SamplesLoss``, against their closed form."""

import contextlib
import functools
import math
import pickle

import pytest
import torch
from torch.func import grad, hessian, jacrev, jvp, vmap

from otbatch import OTError, SamplesLoss, Status

from ..helpers import (
    Operations,
    close,
    relative_error,
    reported,
    small_working_set,
    weighted_sum,
    with_gradients,
)

each_kernel = pytest.mark.parametrize("name", ["energy", "gaussian", "laplacian"])
each_output = pytest.mark.parametrize("potentials", [False, True])


def closed_form(name, potentials, a, x, b, y, blur):
    """In float64, from differences. ``k - 1`` keeps its digits at a wide blur."""
    points, weights = torch.cat([x, y], -2).double(), torch.cat([a, -b], -1).double()
    squares = (points[..., :, None, :] - points[..., None, :, :]).square().sum(-1)
    distances = squares.where(squares > 0, 1).sqrt() * (squares > 0)
    blur = blur.double()[..., None, None]
    exponents = -squares / (2 * blur**2) if name == "gaussian" else -distances / blur
    if name == "energy":
        values = -(distances @ weights[..., None])[..., 0]
    else:
        values = (exponents.expm1() @ weights[..., None])[..., 0] + weights.sum(-1, keepdim=True)
    if potentials:
        return torch.cat([values[..., : a.shape[-1]], -values[..., a.shape[-1] :]], -1)
    return (weights * values).sum(-1) / 2


def ours(name, potentials, a, x, b, y, blur, **options):
    result = SamplesLoss(name, blur=blur, potentials=potentials, **options)(a, x, b, y)
    return torch.cat(result, -1) if potentials else result


def both(name, potentials, *inputs):
    """Pairs of our output or gradient and the closed form's."""
    actual = with_gradients(functools.partial(ours, name, potentials), *inputs)
    doubles = (t.double() for t in inputs)
    expected = with_gradients(functools.partial(closed_form, name, potentials), *doubles)
    return list(zip(actual, expected, strict=True))


def signed(n=7, m=5, d=2):
    """Three samples with weights of both signs and unequal masses, and a blur for each."""
    a, x, b, y = torch.randn(3, n), torch.rand(3, n, d), torch.randn(3, m), torch.rand(3, m, d)
    return a, x, b, y, torch.tensor([0.2, 0.5, 1.0])


@each_kernel
@each_output
@pytest.mark.parametrize("tile", [None, 1, 50, 300])
@pytest.mark.parametrize("widest", [1, 100])
def test_values_and_gradients_with_coincident_points(name, potentials, tile, widest):
    a, x, b, y, blur = signed()
    x[:, 1], y[:, 4], y[:, 0], a[:, 2], blur[2] = x[:, 0], x[:, 0], x[:, 2] + 1e-4, 0, widest
    with small_working_set(tile) if tile else contextlib.nullcontext():
        for actual, expected in both(name, potentials, a, x, b, y, blur):
            close(actual, expected, 1e-9)


@each_kernel
@pytest.mark.parametrize("leaf", range(5))
def test_a_gradient_is_right_when_it_alone_is_wanted(name, leaf):
    inputs = list(signed())
    expected = with_gradients(functools.partial(closed_form, name, False), *inputs)[1 + leaf]
    inputs[leaf].requires_grad_()
    with small_working_set(27):
        for loss in (ours, vmap(ours, (None, None, 0, 0, 0, 0, 0))):
            value = weighted_sum(loss(name, False, *inputs))
            if name != "energy" or leaf != 4:
                close(torch.autograd.grad(value, inputs[leaf])[0], expected, 1e-9)


@each_kernel
@each_output
@pytest.mark.parametrize("form", ["batch", "single", "uniform", "columns"])
def test_values_and_shapes_are_those_of_geomloss(name, potentials, form):
    geomloss = pytest.importorskip("geomloss")
    a, x, b, y, _ = signed()
    arguments = {
        "batch": (a / 7, x, b / 5, y),
        "single": (a[0] / 7, x[0], b[0] / 5, y[0]),
        "uniform": (x, y),
        "columns": (a[..., None] / 7, x, b[..., None] / 5, y),
    }[form]
    ignored = {"p": 3, "reach": -1, "debias": False, "cost": "SqDist(X,Y)", "truncate": 1}
    blur = None if name == "energy" else 0.3
    options = {"blur": blur, "potentials": potentials, **ignored}
    theirs = geomloss.SamplesLoss(name, **options)(*arguments)
    atol = 1e-12 if name == "gaussian" else 1e-4  # GeomLoss's least distance is 1e-4
    close(SamplesLoss(name, **options)(*arguments), theirs, atol)


@each_kernel
def test_gradients_in_the_points_are_those_of_geomloss(name):
    geomloss = pytest.importorskip("geomloss")
    _, x, _, y, blur = signed(d=3)
    blur = blur[:, None, None]
    actual = with_gradients(SamplesLoss(name, blur=blur), x, y)
    close(actual[1:], with_gradients(geomloss.SamplesLoss(name, blur=blur), x, y)[1:], 1e-9)


@each_kernel
@each_output
@pytest.mark.parametrize(
    ("d", "offset", "noise", "blur"),
    [
        (3, 0, 1e-4, 0.5),
        (3, 0, 1e-6, 0.5),
        (3, 1e3, 1e-3, 0.5),
        (3, 0, 1e-6, 1e-6),
        (3, 0, 1e-4, 1e5),
        (1, 0, 1e-4, 0.05),
        (512, 0, 1e-4, 20),
        (512, 100, 1e-4, 1e-3),
    ],
)
@pytest.mark.needs_float64
def test_float32_sides_that_nearly_cancel(name, potentials, d, offset, noise, blur):
    x = (torch.randn(1, 32, d) + offset).float()
    y, a = (x + noise * torch.randn(1, 32, d)).float(), torch.full((1, 32), 1 / 32).float()
    for actual, expected in both(name, potentials, a, x, a, y, torch.tensor(blur).float()):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() <= (1e-5 if noise > 1e-6 else 1e-3) * expected.norm()


@each_kernel
@pytest.mark.needs_float64
def test_tight_clusters_far_apart(name):
    x = (torch.randn(1, 32, 3) + 1e4 * torch.randn(1, 2, 3).repeat(1, 16, 1)).float()
    y, a = (x + 1e-2 * torch.randn(1, 32, 3)).float(), torch.full((1, 32), 1 / 32).float()
    for actual, expected in both(name, False, a, x, a, y, torch.tensor(0.5))[:5]:
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.needs_float64
def test_uniform_float32_sides_have_equal_masses():
    x, y = torch.rand(7, 2).float(), torch.rand(11, 2).float()
    a, b, blur = torch.full((7,), 1 / 7), torch.full((11,), 1 / 11), torch.tensor(1e4)
    actual = torch.cat(SamplesLoss("gaussian", blur=1e4, potentials=True)(x, y), -1)
    assert relative_error(actual, closed_form("gaussian", True, a, x, b, y, blur)) < 1e-5


@each_kernel
def test_a_cloud_against_itself(name):
    x = torch.rand(9, 3).repeat(2, 1)
    for result in with_gradients(lambda x, y: SamplesLoss(name)(x, y), x, x):
        close(result, torch.zeros_like(result), 1e-12)


@each_kernel
@each_output
def test_padding_may_hold_anything(name, potentials):
    a, x, b, y, blur = signed()
    a[:, 4:], x[:, 4], x[:, 5, 0], x[:, 6] = 0, math.nan, math.inf, 1e30

    def unpadded(a, x, *others):
        result = ours(name, potentials, a, x, *others)
        return torch.cat([result[:, :4], result[:, -5:]], -1) if potentials else result

    value, in_a, in_x, *others = with_gradients(unpadded, a, x, b, y, blur)
    expected = with_gradients(unpadded, a[:, :4], x[:, :4], b, y, blur)
    close((value, in_a[:, :4], in_x[:, :4], *others), expected, 1e-12)
    assert not in_a[:, 4:6].any() and not in_x[:, 4:].any()


@each_output
@pytest.mark.parametrize(
    ("spoilt", "value"),
    [(0, math.nan), (1, math.nan), (2, math.inf), (3, -math.inf), (4, 0), (4, -1), (4, math.nan)],
)
def test_a_bad_sample_harms_no_other(potentials, spoilt, value):
    inputs, loss = signed(), functools.partial(ours, "laplacian", potentials)
    expected = with_gradients(lambda *inputs: loss(*inputs).square(), *inputs)
    inputs[spoilt].view(3, -1)[1, 0] = value
    with reported() as causes:
        actual = with_gradients(lambda *inputs: loss(*inputs).square(), *inputs)
    assert causes == [Status.INVALID]
    assert actual[0][1].isnan().all() and not any(gradient[1].any() for gradient in actual[1:])
    close([t[::2] for t in actual], [t[::2] for t in expected], 1e-12)

    with pytest.raises(OTError, match=r"^INVALID") as raised:
        loss(*inputs, check="raise")
    assert raised.value.samples == [(1,)]
    with reported() as causes:
        loss(*inputs, check="ignore")
    assert causes == []


@each_kernel
@each_output
@pytest.mark.parametrize(("n", "m"), [(0, 5), (7, 0), (0, 0)])
def test_empty_clouds(name, potentials, n, m):
    for actual, expected in both(name, potentials, *signed(n, m)):
        close(actual, expected, 1e-12)


def test_an_empty_batch():
    x = torch.rand(0, 4, 2)
    assert [t.shape for t in with_gradients(SamplesLoss("energy"), x, x)] == [(0,), *[x.shape] * 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_float32(dtype):
    inputs = [t.to(dtype) for t in signed()]
    (value, expected), *gradients = both("gaussian", False, *inputs)
    assert value.dtype == torch.float32 and relative_error(value, expected) < 1e-6
    assert all(own.dtype == dtype and relative_error(own, true) < 1e-2 for own, true in gradients)


@each_output
def test_leading_dimensions_broadcast(potentials):
    _, x, b, y, blur = signed()
    inputs = torch.randn(4, 1, 7), x[0], b[0], y, blur

    def expanded(a, x, b, y, blur):
        sides = a.expand(4, 3, 7), x.expand(4, 3, 7, 2), b.expand(4, 3, 5), y.expand(4, 3, 5, 2)
        return closed_form("gaussian", potentials, *sides, blur)

    actual = with_gradients(functools.partial(ours, "gaussian", potentials), *inputs)
    close(actual, with_gradients(expanded, *inputs), 1e-10)


def test_arrays_pickles_and_a_learned_blur():
    _, x, _, y, _ = signed()
    loss = SamplesLoss("gaussian", blur=torch.nn.Parameter(torch.tensor(0.3)))
    copy, before = pickle.loads(pickle.dumps(loss)), x.clone()
    close(copy(x, y), loss(x, y), 0)
    assert x.equal(before) and "'gaussian'" in repr(copy) and len(list(copy.parameters())) == 1
    if x.is_cpu:
        close(copy(x.numpy(), y.numpy()), loss(x, y), 0)


def module_call(potentials):
    """A function of one tensor, from a module that exists before any tracing."""
    loss = SamplesLoss("laplacian", blur=0.3, potentials=potentials)

    def call(x, y):
        return sum(own.sin().sum() for own in loss(x, y)) if potentials else loss(x, y).sum()

    return call


TRANSFORMS = {
    "eager": lambda call: lambda x, y: with_gradients(lambda x: call(x, y) / math.sin(1), x)[1],
    "grad": grad,
    "jacrev": jacrev,
    "vectorised jacobian": lambda call: (
        lambda x, y: torch.autograd.functional.jacobian(call, (x, y), vectorize=True)[0]
    ),
    "vmap of grad": lambda call: vmap(grad(call), (0, None)),
    "grad of vmap": lambda call: grad(lambda x, y: vmap(call, (0, None))(x, y).sum()),
    "compile": lambda call: TRANSFORMS["eager"](
        torch.compile(call, fullgraph=True, backend="aot_eager")
    ),
    "compile of grad": lambda call: torch.compile(grad(call), fullgraph=True, backend="aot_eager"),
}


@each_output
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_no_transform_forms_a_matrix(potentials, transform):
    torch.compiler.reset()
    x, y, blur = torch.rand(2, 70, 2), torch.rand(60, 2), torch.tensor(0.3)
    a, b = torch.full((2, 70), 1 / 70), torch.full((2, 60), 1 / 60)

    def truth(x):
        result = closed_form("laplacian", potentials, a, x, b, y.expand(2, -1, -1), blur)
        return (result.sin() if potentials else result).sum()

    gradient = TRANSFORMS[transform](module_call(potentials))
    with small_working_set(1800):
        close(gradient(x, y), grad(truth)(x), 1e-10)
        if "compile" not in transform:  # the compiler does not run under a dispatch mode
            with Operations() as operations:
                gradient(x, y)
            assert "aten::rsqrt" in operations.names and operations.largest <= 1800 < 70 * 60


@each_output
def test_the_compiled_graph_does_not_grow_and_holds_no_matrix(potentials):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def record(graph, _):
        values = [node.meta.get("val") for node in graph.graph.nodes]
        graphs.append((len(values), max(v.numel() for v in values if torch.is_tensor(v))))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, bw_compiler=record)
    for n in (10, 600):
        torch.compiler.reset()
        call = torch.compile(module_call(potentials), fullgraph=True, backend=backend)
        with_gradients(call, torch.rand(n, 2), torch.rand(n, 2))
    nodes, largest = zip(*graphs, strict=True)
    assert nodes[:2] == nodes[2:] and max(largest) == 2 * 600


@each_output
def test_other_derivatives_raise(potentials):
    x, y, call = torch.rand(4, 2), torch.rand(3, 2), module_call(potentials)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        jacrev(grad(call))(x, y)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        (gradient,) = torch.autograd.grad(call(x.requires_grad_(), y), x, create_graph=True)
        (gradient.sum() + x.sum()).backward()
    with pytest.raises(NotImplementedError, match="no forward mode"):
        jvp(call, (x, y), (x, y))
    with pytest.raises(NotImplementedError, match="no forward mode"):
        hessian(call)(x, y)


@pytest.mark.parametrize(
    ("error", "wrong", "message"),
    [
        (NotImplementedError, {"loss": "hausdorff"}, "'sinkhorn', 'energy', 'gaussian', 'lapl"),
        (NotImplementedError, {"loss": "mmd"}, "^loss is 'mmd'"),
        (NotImplementedError, {"kernel": torch.cdist}, "^kernel is"),
        (ValueError, {"blur": 0}, "^blur is 0"),
        (TypeError, {"blur": None}, "^blur is"),
        (ValueError, {"blur": torch.ones(2)}, "one per coordinate"),
    ],
)
def test_a_wrong_argument_is_named(error, wrong, message):
    x = torch.rand(2, 4, 2)
    with pytest.raises(error, match=message):
        SamplesLoss(**{"loss": "gaussian", **wrong})(x, x)
    changed = SamplesLoss("gaussian")
    vars(changed).update(wrong)
    with pytest.raises(error, match=message):
        changed(x, x)


@pytest.mark.parametrize(("shape", "message"), [((10**7, 1), "pairs"), ((10**8, 99, 1), "GiB")])
def test_an_absurd_size_is_refused(shape, message):
    x = torch.zeros(()).expand(shape)
    with pytest.raises(ValueError, match=message):
        SamplesLoss("energy")(x[..., 0], x, x[..., 0], x)
