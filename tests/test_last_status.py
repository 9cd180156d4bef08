"""A loss module keeps the statuses of its last call."""

import copy
import math
import pickle

import pytest
import torch
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint

from otbatch import OTError, PointCloudLoss, SamplesLoss, SinkhornLoss, Status

from .helpers import close, simplex

MODULES = {
    "divergence": lambda **options: PointCloudLoss(0.5, **options),
    "linear": lambda **options: PointCloudLoss(0.5, objective="linear", **options),
    "partial": lambda **options: PointCloudLoss(0.5, objective="linear", partial=0.5, **options),
    "debiased": lambda **options: SamplesLoss(blur=0.5, **options),
    "biased": lambda **options: SamplesLoss(blur=0.5, debias=False, **options),
    "potentials": lambda **options: SamplesLoss(blur=0.5, potentials=True, **options),
    "energy": lambda **options: SamplesLoss("energy", **options),
    "kernel potentials": lambda **options: SamplesLoss("energy", potentials=True, **options),
}
SECOND_IS_INVALID = [0, Status.INVALID, 0]


def clouds(is_spoiled=True):
    x, y = torch.rand(2, 3, 5, 2)
    if is_spoiled:
        x[1, 0, 0] = math.nan
    return x.requires_grad_(), y


@pytest.mark.parametrize("name", MODULES)
def test_it_is_that_of_the_last_call(name):
    module = MODULES[name](check="ignore")
    assert module.status is None
    module(*clouds())
    assert module.status.tolist() == SECOND_IS_INVALID and module.status.dtype == torch.int32
    module(*clouds(is_spoiled=False))
    assert module.status.tolist() == [0, 0, 0] and module.status.dtype == torch.int32


@pytest.mark.parametrize("is_spoiled", [False, True])
@pytest.mark.parametrize("name", ["divergence", "linear", "debiased", "energy"])
def test_under_vmap_it_has_the_whole_batch(name, is_spoiled):
    module = MODULES[name](check="ignore")
    for mapped in (vmap(module), vmap(grad(module))):
        module.status = None
        mapped(*clouds(is_spoiled))
        assert module.status.tolist() == (SECOND_IS_INVALID if is_spoiled else [0, 0, 0])


def test_it_has_the_shape_of_the_losses():
    x, y = clouds(is_spoiled=False)
    by_callable = SamplesLoss(blur=0.5, cost=torch.cdist)
    assert by_callable(x[0], y[0]).shape == by_callable.status.shape == ()
    all_pairs = PointCloudLoss(0.5)
    all_pairs(x[:2, None], y)
    assert all_pairs.status.shape == (2, 3)


def test_a_histogram_loss_flags_each_sample():
    loss = SinkhornLoss(1 - torch.eye(4), 0.05, n_iter=1, check="ignore")
    input, target = simplex(3, 4), simplex(3, 4)
    input[0], target[2] = 0, 2 * target[2]
    loss(input, target)
    slow = Status.NOT_CONVERGED
    assert loss.status.tolist() == [Status.EMPTY, slow, slow | Status.MASS_MISMATCH]


def test_a_self_term_that_does_not_converge_shows():
    x, y = torch.rand(30, 2), torch.rand(1, 2)  # one iteration solves the transport to one point
    losses = [
        PointCloudLoss(0.01, objective=objective, n_iter=2, check="ignore")
        for objective in ("regularized", "divergence")
    ]
    for loss in losses:
        loss(x, y)
    assert [int(loss.status) for loss in losses] == [0, Status.NOT_CONVERGED]


def test_an_earlier_backward_pass_leaves_it_alone():
    module, (x, y) = PointCloudLoss(0.5, check="ignore"), clouds(is_spoiled=False)
    earlier = module(x, y)
    module(*clouds())
    torch.autograd.grad(earlier, x, create_graph=True)  # which computes that call again
    assert module.status.tolist() == SECOND_IS_INVALID


def test_checkpointing_does_not_bring_an_earlier_one_back():
    module = PointCloudLoss(0.5, check="ignore", reduction="none")
    steps = [
        checkpoint(lambda x, y: module(x, y)[0].exp(), *clouds(is_spoiled), use_reentrant=False)
        for is_spoiled in (False, True)
    ]
    sum(steps).backward()
    assert module.status.tolist() == SECOND_IS_INVALID


@pytest.mark.parametrize("name", ["divergence", "debiased"])
def test_a_call_that_raises_clears_it(name):
    module = MODULES[name](check="raise")
    module(*clouds(is_spoiled=False))
    with pytest.raises(OTError):
        module(*clouds())
    assert module.status is None


def test_the_reference_flags_an_inaccurate_divergence_under_vmap_too():
    x = torch.rand(16, 6, 2, dtype=torch.float32)
    y = x + 1e-3 * torch.randn_like(x)
    options = {"engine": "reference", "n_iter": 20, "check": "ignore"}
    module, cross_term = (
        PointCloudLoss(0.3, objective=objective, **options)
        for objective in ("divergence", "linear")
    )
    for loss in (module, cross_term):
        vmap(loss)(x, y)
    assert (module.status > cross_term.status).any()


def test_it_is_not_saved():
    module = PointCloudLoss(0.5, check="ignore")
    module(*clouds())
    assert not module.state_dict()
    assert copy.deepcopy(module).status is None is pickle.loads(pickle.dumps(module)).status
    assert module.status.tolist() == SECOND_IS_INVALID


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_a_compiled_module_keeps_it_without_compiling_again():
    module = PointCloudLoss(0.5, objective="linear", check="ignore")
    step = compiled(module)
    step(*clouds())
    assert module.status.tolist() == SECOND_IS_INVALID
    with torch.compiler.set_stance("fail_on_recompile"):
        step(*clouds(is_spoiled=False))
    assert module.status.tolist() == [0, 0, 0]


def test_a_compiled_transform_clears_it_and_a_compiled_checkpoint_still_runs():
    module, (x, y) = PointCloudLoss(0.5, objective="linear"), clouds(is_spoiled=False)
    expected = module(x, y)
    close(compiled(lambda x: checkpoint(module, x, y, use_reentrant=False))(x), expected)
    close(compiled(vmap(module))(x, y).mean(), expected)
    assert module.status is None
