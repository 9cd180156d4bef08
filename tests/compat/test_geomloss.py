"""``SamplesLoss`` returns what GeomLoss's does, once that has converged."""

import copy
import inspect
import math
from unittest import mock

import pytest
import torch
from torch.func import vmap

from otbatch import SamplesLoss, Status

from ..helpers import close, relative_error, reported, simplex, with_gradients

geomloss = pytest.importorskip("geomloss")

COSTS = {
    "p=2": {},
    "p=1": {"p": 1},
    "callable": {"p": 1.5, "cost": lambda x, y: (x[:, :, None] - y[:, None]).abs().sum(-1)},
}
FORMS = {
    "batch": lambda a, x, b, y: (a, x, b, y),
    "uniform batch": lambda a, x, b, y: (x, y),
    "batch of columns": lambda a, x, b, y: (a[..., None], x, b[..., None], y),
    "batch of one": lambda a, x, b, y: (x[:1], y[:1]),
    "single": lambda a, x, b, y: (a[0], x[0], b[0], y[0]),
    "uniform": lambda a, x, b, y: (x[0], y[0]),
    "columns": lambda a, x, b, y: (a[0, :, None], x[0], b[0, :, None], y[0]),
    "no labels": lambda a, x, b, y: (None, a[0], x[0], None, b[0], y[0]),
}


def converged(*arguments, **options):
    """GeomLoss, with many more steps at the end of its schedule."""
    loss = geomloss.SamplesLoss(**options)
    module = pytest.importorskip("geomloss._legacy.sinkhorn_divergence")
    with mock.patch.object(module, "epsilon_schedule", return_value=[loss.blur**loss.p] * 300):
        return loss(*arguments)


def clouds(mass_a=1, mass_b=1):
    return mass_a * simplex(3, 5), torch.rand(3, 5, 2), mass_b * simplex(3, 6), torch.rand(3, 6, 2)


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("reach", [None, 0.7])
@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize("mass", [1, 2.5])
@pytest.mark.slow_for(mass=1)
def test_values_and_potentials(cost, reach, debias, mass):
    arguments = clouds(mass, mass if reach is None else 1)
    options = {"blur": 0.4, "reach": reach, "debias": debias, **COSTS[cost]}
    atol = 3e-4 if cost == "p=1" and debias else 1e-7  # GeomLoss's least distance is 1e-4
    close(SamplesLoss(**options)(*arguments), converged(*arguments, **options), atol)

    f, g = SamplesLoss(potentials=True, **options)(*arguments)
    their_f, their_g = converged(*arguments, potentials=True, **options)
    traded = (f - their_f).mean(-1, keepdim=True) if reach is None else 0
    close([f - traded, g + traded], [their_f, their_g], atol)


@pytest.mark.parametrize("form", FORMS)
def test_call_forms(form):
    arguments = FORMS[form](*clouds())
    for potentials in (False, True):
        options = {"blur": 0.4, "reach": 0.7, "potentials": potentials}
        close(SamplesLoss(**options)(*arguments), converged(*arguments, **options))


def test_a_long_schedule_in_float32_at_the_default_blur():
    x, y = torch.rand(2, 2, 30, 2, dtype=torch.float32)
    value, *gradients = with_gradients(SamplesLoss(), x, y)
    their_value, *theirs = with_gradients(geomloss.SamplesLoss(scaling=0.999), x, y)
    assert value.dtype == torch.float32
    assert relative_error(value, their_value) < 1e-3
    assert relative_error(torch.cat(gradients), torch.cat(theirs)) < 1e-2


@pytest.mark.parametrize("reach", [None, 0.7])
@pytest.mark.parametrize("options", [{}, {"debias": False}, {"potentials": True}], ids=str)
def test_derivatives(reach, options):
    def loss(a, x, b, y, blur):
        b = b if reach else b * a.sum() / b.sum()
        return SamplesLoss(blur=blur, reach=reach, tol=1e-13, **options)(a, x, b, y)

    inputs = [t[0].requires_grad_() for t in (*clouds(2, 3), torch.tensor([0.4]))]
    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)


def test_the_signature_is_geomlosss_and_its_steering_changes_nothing():
    ours, theirs = (inspect.signature(c).parameters for c in (SamplesLoss, geomloss.SamplesLoss))
    assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.default) for p in theirs.values()
    ]
    steering = {"diameter": 9, "scaling": 0.1, "truncate": None, "cluster_scale": 0.2}
    arguments = clouds()
    steered = SamplesLoss(blur=0.3, backend="multiscale", verbose=True, **steering)
    assert torch.equal(steered(*arguments), SamplesLoss(blur=0.3)(*arguments))


@pytest.mark.parametrize("debias", [False, True])
def test_counts_as_weights_keep_float32s_accuracy(debias):
    def loss(a, x, b, y):
        a, b = 1e7 * a.softmax(-1), 1e7 * b.softmax(-1)
        return SamplesLoss(blur=0.3, debias=debias)(a, x, b, y)

    arguments = clouds()
    single = with_gradients(loss, *(t.float() for t in arguments))
    for actual, expected in zip(single, with_gradients(loss, *arguments), strict=True):
        assert relative_error(actual, expected) < 2e-3


def test_potentials_follow_the_rescaling_and_an_empty_side():
    (a, x, b, y), loss = clouds(), SamplesLoss(blur=0.3, potentials=True, check="ignore")
    close(loss(a, x, 2 * b, y), loss(a, x, b, y))
    assert not loss(x, y[:, :0])[0].any()


def test_options_as_tensors_and_a_shared_cloud():
    _, x, _, y = clouds()
    options = {"cost": lambda u, v: 1 - torch.bmm(u, v.mT), "debias": False}
    expected = SamplesLoss(blur=0.25, reach=2, **options)(x, y[:1].repeat(3, 1, 1))
    blur = torch.tensor([0.25, 0.25, -0.25]).half()
    actual = SamplesLoss(blur=blur, reach=torch.tensor(2.0), check="ignore", **options)(x, y[0])
    close(actual[:2], expected[:2])
    assert actual[2].isnan()


def test_attributes_may_change_between_calls():
    arguments, loss = clouds(), copy.deepcopy(SamplesLoss())
    loss.blur, loss.potentials = 0.3, True
    close(loss(*arguments), SamplesLoss(blur=0.3, potentials=True)(*arguments), 0)


def test_integers_and_booleans_are_masses():
    _, x, _, y = clouds()
    a, b, loss = torch.randint(1, 4, (3, 5)), torch.rand(3, 6) < 0.7, SamplesLoss(blur=0.4, reach=1)
    close(loss(a, x, b, y), loss(a.double(), x, b.double(), y), 0)


@pytest.mark.parametrize("debias", [False, True])
def test_vmap_and_compile_agree_with_the_batch(debias):
    arguments, loss = clouds(2, 2), SamplesLoss(blur=0.3, debias=debias)
    for function in (vmap(loss), torch.compile(loss, fullgraph=True, backend="aot_eager")):
        close(function(*arguments), loss(*arguments))


@pytest.mark.parametrize("debias", [False, True])
def test_a_bad_sample_harms_no_other(debias):
    (a, x, b, y), loss = clouds(), SamplesLoss(blur=0.3, debias=debias)
    a[1, 0], x[2, 0] = math.nan, math.inf
    with reported() as causes:
        values, *gradients = with_gradients(loss, a, x, b[:1], y[:1])
    assert set(causes) == {Status.INVALID}
    assert values[1:].isnan().all() and all(gradient.isfinite().all() for gradient in gradients)
    close(values[0], loss(a[0], x[0], b[0], y[0]))


@pytest.mark.parametrize(
    ("error", "wrong"),
    [
        (NotImplementedError, {"loss": "hausdorff"}),
        (ValueError, {"p": 3}),
        (ValueError, {"blur": 0}),
        (ValueError, {"reach": -1.0}),
        (TypeError, {"cost": "SqDist(X,Y)"}),
    ],
)
def test_a_wrong_argument_is_named(error, wrong):
    with pytest.raises(error, match=f"^{next(iter(wrong))} is"):
        SamplesLoss(**wrong)


def test_cluster_labels_are_refused():
    a, x, b, y = (t[0] for t in clouds())
    with pytest.raises(NotImplementedError, match="cluster labels"):
        SamplesLoss()(torch.zeros(5).int(), a, x, torch.zeros(6).int(), b, y)


def test_weights_as_lists_are_refused_by_name():
    x = torch.rand(2, 3)
    with pytest.raises(TypeError, match="a is a list"):
        SamplesLoss()([0.5, 0.5], x, [0.5, 0.5], x)
