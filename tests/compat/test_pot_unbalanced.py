"""POT's unbalanced calls keep their meaning, type and shape."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import Status, sinkhorn_unbalanced, sinkhorn_unbalanced2

from ..helpers import close, reported, simplex, with_gradients
from .test_pot_calls import CONTAINERS, same

ot = pytest.importorskip("ot")

pytestmark = pytest.mark.filterwarnings("ignore:.*entropy")

CONVERGED = {"stopThr": 1e-13, "numItermax": 10_000}
PENALTIES = [0.5, (0.3, 2), [math.inf, 0.7], np.array([0.7, math.inf]), [3.0]]
entropies = pytest.mark.parametrize("entropy", ["kl", "entropy", "c"])


def problem(*batch):
    return 2 * simplex(*batch, 4), 3 * simplex(*batch, 5), torch.rand(4, 5), torch.rand(4, 5) + 0.1


def options_for(entropy, c):
    return {"c": c} if entropy == "c" else {"reg_type": entropy}


@entropies
@pytest.mark.parametrize("reg_m", PENALTIES, ids=str)
@pytest.mark.parametrize("container", CONTAINERS)
def test_plans_and_costs(entropy, reg_m, container):
    a, b, cost, c = map(CONTAINERS[container], problem())
    reg_m = reg_m.tolist() if container != "array" and isinstance(reg_m, np.ndarray) else reg_m
    arguments, options = (a, b, cost, 0.2, reg_m), options_for(entropy, c)
    for name in ("sinkhorn_unbalanced", "sinkhorn_unbalanced2"):
        expected = getattr(ot.unbalanced, name)(*arguments, **options, stopThr=1e-12)
        actual = getattr(otbatch, name)(*arguments, **options)
        same(actual, expected, 1e-3 if "32" in container else 1e-7)


@pytest.mark.parametrize(
    "method",
    ["Sinkhorn", "sinkhorn_stabilized", "sinkhorn_translation_invariant", "sinkhorn_reg_scaling"],
)
@pytest.mark.filterwarnings("ignore:Method not implemented")
def test_methods_and_uniform_weights(method):
    arguments = [], [], torch.rand(4, 5).cpu().numpy(), 0.2, 1.0, method
    same(sinkhorn_unbalanced(*arguments), ot.sinkhorn_unbalanced(*arguments, **CONVERGED), 1e-8)


@pytest.mark.parametrize("name", ["sinkhorn_unbalanced", "sinkhorn_unbalanced2"])
def test_histograms_in_columns_have_pots_entropy(name):
    a, b, cost, _ = problem(3)
    arguments = a[0], b.T, cost, 0.2, 0.7
    expected, their_log = getattr(ot.unbalanced, name)(*arguments, log=True, **CONVERGED)
    with pytest.warns(UserWarning, match="solved with reg_type='entropy'"):
        actual, log = getattr(otbatch, name)(*arguments, log=True)
    same(actual, expected, 1e-8)
    close([log["logu"], log["logv"]], [their_log["logu"], their_log["logv"]])


@entropies
def test_logs_and_warm_starts(entropy):
    a, b, cost, c = problem()
    arguments, options = (a, b, cost, 0.1, 2.0), {"log": True, **options_for(entropy, c)}
    _, theirs = ot.sinkhorn_unbalanced(*arguments, **options, **CONVERGED)
    _, log = sinkhorn_unbalanced(*arguments, **options)
    assert set(log) == set(theirs)
    for key in ("logu", "logv", "cost"):
        same(log[key], theirs[key], 1e-7)
    start = theirs["logu"], theirs["logv"]
    for warmstart, causes in ((start, []), (None, [Status.NOT_CONVERGED])):
        with reported() as found:
            sinkhorn_unbalanced(*arguments, **options, warmstart=warmstart, numItermax=2)
        assert found == causes


def kl(p, q):
    return (torch.xlogy(p, p) - torch.xlogy(p, q) - p + q).sum()


@entropies
@pytest.mark.parametrize("reg_m", [(0.3, 2.0), (math.inf, 0.7), (math.inf, math.inf)])
def test_the_total_is_the_objective(entropy, reg_m):
    """POT's own leaves the masses out of each KL, and so is 0 if both sides are soft."""
    a, b, cost, c = problem()
    b = b * a.sum() / b.sum() if reg_m[1] == math.inf else b
    arguments, options = (a, b, cost, 0.2, reg_m), options_for(entropy, c)
    plan = ot.sinkhorn_unbalanced(*arguments, **options, **CONVERGED)
    reference = {"kl": a[:, None] * b, "entropy": torch.ones_like(c), "c": c}[entropy]
    expected = (plan * cost).sum() + 0.2 * kl(plan, reference)
    for rho, sums, weights in zip(reg_m, (plan.sum(1), plan.sum(0)), (a, b), strict=True):
        expected += rho * kl(sums, weights) if rho < math.inf else 0
    close(sinkhorn_unbalanced2(*arguments, **options, returnCost="total"), expected)


def loss_of(entropy, wanted, **options):
    def loss(a, b, cost, c, reg):
        own = {"returnCost": wanted, **options_for(entropy, c), **options}
        return sinkhorn_unbalanced2(a, b, cost, reg, (0.5, 2.0), **own)

    return loss


@entropies
@pytest.mark.parametrize("wanted", ["linear", "total"])
def test_derivatives(entropy, wanted):
    inputs = [t.requires_grad_() for t in (*problem(), torch.tensor(0.3))]
    assert torch.autograd.gradcheck(loss_of(entropy, wanted, stopThr=1e-13), inputs, fast_mode=True)


@entropies
def test_batch_vmap_compile_and_loop_agree(entropy):
    (a, b, cost, c), reg, loss = problem(3), torch.tensor(0.3), loss_of(entropy, "total")
    expected = torch.stack([loss(*pair, cost, c, reg) for pair in zip(a, b, strict=True)])
    mapped = vmap(loss, (0, 0, None, None, None))
    for function in (loss, mapped, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        close(function(a, b, cost, c, reg), expected)


@entropies
@pytest.mark.parametrize("wanted", ["linear", "total"])
def test_bad_samples_empty_bins_and_forbidden_pairs(entropy, wanted):
    a, b, cost, c = problem(4)
    a[0, 0], a[1, 1], b[2, 2], cost[1, 1], c[2, 2] = 0, math.nan, -1, math.inf, 0
    reg, loss = torch.tensor([0.3, 0.3, 0.3, math.nan]), loss_of(entropy, wanted, check="ignore")
    values, *gradients = with_gradients(loss, a, b, cost, c, reg)
    assert values[1:].isnan().all()
    assert all(gradient.isfinite().all() for gradient in gradients)
    nearly = a[0] + 1e-30, b[0], cost.clamp_max(100), c + 1e-30, reg[0]
    close(values[0], loss(*nearly))


def test_the_totals_gradient_in_float32_at_a_large_penalty():
    """Numba rounds the solved weights, which at this penalty adds a constant to each side's."""

    def total(a, b, cost):
        options = {"reg_type": "entropy", "returnCost": "total", "engine": "torch"}
        return sinkhorn_unbalanced2(a, b, cost, 0.1, 1e6, **options)

    arguments = torch.full((4,), 0.25), torch.tensor([0.5, 0.125, 0.375]), torch.rand(4, 3)
    single = with_gradients(total, *(t.float() for t in arguments))
    close(single, with_gradients(total, *arguments), 1e-3)


@pytest.mark.parametrize(
    "function", [otbatch.sinkhorn2, functools.partial(sinkhorn_unbalanced2, reg_m=1)]
)
def test_a_bad_sample_leaks_nothing_through_the_log(function):
    a, reg = simplex(2, 4), torch.tensor(0.2, requires_grad=True)
    a[1, 0] = math.nan
    _, log = function(a, simplex(5), torch.rand(4, 5), reg, log=True, check="ignore")
    assert log["logu"][1].isnan().all()
    assert torch.autograd.grad(log["logu"][0].sum(), reg)[0].isfinite()


def test_penalties_as_tensors_and_a_broadcast_c():
    a, b, cost, _ = problem()
    arguments = a, b, cost, 0.2, (torch.tensor(1.0), torch.tensor(2.0))
    for c in (a[:, None], 2.0):
        expected = ot.sinkhorn_unbalanced(*arguments, c=c, **CONVERGED)
        close(sinkhorn_unbalanced(*arguments, c=c), expected)


@pytest.mark.parametrize(
    ("error", "wrong"),
    [
        (ValueError, {"reg_m": 0}),
        (ValueError, {"reg_m": (1, 2, 3)}),
        (NotImplementedError, {"reg_m": torch.ones(1, requires_grad=True)}),
        (ValueError, {"reg_type": "l2"}),
        (ValueError, {"returnCost": "all"}),
        (ValueError, {"method": "mm"}),
        (ValueError, {"c": [[1.0, 2.0]]}),
    ],
)
def test_a_wrong_argument_is_named(error, wrong):
    with pytest.raises(error, match=next(iter(wrong))):
        sinkhorn_unbalanced2(*problem()[:3], 0.1, **{"reg_m": 1.0, **wrong})


def test_a_learned_c_beside_arrays_gets_its_gradient():
    a, b, cost, c = problem()

    def loss(convert):
        return lambda c: sinkhorn_unbalanced2(*map(convert, (a, b, cost)), 0.2, 1.0, c=c)

    close(with_gradients(loss(lambda t: t.cpu().numpy()), c), with_gradients(loss(torch.clone), c))


def test_a_large_reg_m_does_not_magnify_the_rounding_of_the_weights():
    a, b = torch.rand(2, 8, dtype=torch.float32).softmax(-1)
    cost = torch.rand(8, 8, dtype=torch.float32)

    def total(a):
        options = {"reg_type": "entropy", "returnCost": "total"}
        return otbatch.sinkhorn_unbalanced2(a, b.to(a), cost.to(a), 0.1, 1e6, **options)

    (gradient,) = torch.autograd.grad(total(a.requires_grad_()), a)
    steps = 1e-6 * torch.eye(8)
    differences = [total(a.double() + step) - total(a.double() - step) for step in steps]
    assert torch.allclose(gradient.double(), torch.stack(differences) / 2e-6, atol=2e-3)
