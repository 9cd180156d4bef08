"""Each transform, on a fast engine, against the same on the reference engine."""

import functools

import pytest
import torch
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import otbatch
from otbatch import solve
from otbatch.routing import forward

from ..helpers import (
    Operations,
    close,
    read,
    simplex,
    small_working_set,
    spy,
    weighted_sum,
    with_gradients,
)

# The reference cannot stop early under vmap; at this reg it has converged by then.
REG, N_ITER = 0.4, 40


def loss(cost, a, b, reg=REG, *, engine, field="linear"):
    return read(solve(cost, a, b, reg=reg, engine=engine, n_iter=N_ITER, tol=1e-11), field)


def batch(size=3):
    return torch.rand(size, 4, 5), simplex(size, 4), simplex(size, 5)


def test_batch_vmap_and_loop_agree(engine):
    function, tensors = functools.partial(loss, engine=engine), batch()
    expected = with_gradients(function, *tensors)
    close(with_gradients(vmap(function), *tensors), expected, 1e-9)
    looped = with_gradients(
        lambda *t: torch.stack([function(*s) for s in zip(*t, strict=True)]), *tensors
    )
    close(looped, expected, 1e-9)


def test_nested_vmap_makes_one_solver_call(fast_engine):
    function, (cost, a, b) = functools.partial(loss, engine=fast_engine), batch()
    with spy(forward, "solve") as solver, spy(otbatch.routing.backward, "accumulate") as pullback:
        vmap(vmap(grad(function), (None, 0, None)), (0, None, 0))(cost, a, b)
    assert [len(call.args[0]) for call in solver.call_args_list] == [9]
    assert pullback.call_count == 1


def scalar(function):
    return lambda *arguments: weighted_sum(function(*arguments))


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda f, c, a, b: grad(scalar(f), ALL)(c, a, b),
    "vjp": lambda f, c, a, b: (lambda out, pull: pull(out.cos()))(*vjp(f, c, a, b)),
    "jvp": lambda f, c, a, b: jvp(f, (c, a, b), (c.cos(), a.cos(), b.cos())),
    "jacrev": lambda f, c, a, b: jacrev(f, ALL)(c[0], a, b[0]),
    "jacfwd": lambda f, c, a, b: jacfwd(f, ALL)(c[0], a, b[0]),
    "hessian": lambda f, c, a, b: hessian(scalar(f), ALL)(c[0], a, b[0]),
    "jacrev of jacrev": lambda f, c, a, b: jacrev(jacrev(scalar(f), 1), ALL)(c[0], a[0], b),
    "jacrev of jacfwd": lambda f, c, a, b: jacrev(jacfwd(scalar(f), 1), ALL)(c[0], a[0], b),
    "in_dims": lambda f, c, a, b: vmap(f, (2, 1, None))(c.permute(1, 2, 0), a.T, b[0]),
    "mapped cost": lambda f, c, a, b: vmap(f, (0, None, None))(c, a, b[0]),
    "mapped reg": lambda f, c, a, b: vmap(grad(scalar(f), 3), (None, None, None, 0))(
        c, a, b, 1 - a[0]
    ),
    "chunk_size": lambda f, c, a, b: vmap(f, chunk_size=2)(c, a, b),
    "nested vmap": lambda f, c, a, b: vmap(vmap(f, (None, 0, None)), (None, None, 0))(c[0], a, b),
    "vmap of grad": lambda f, c, a, b: vmap(grad(scalar(f), ALL), (None, 0, None))(c[0], a, b[0]),
    "grad of vmap": lambda f, c, a, b: grad(scalar(vmap(f, (None, 0, None))), ALL)(c[0], a, b[0]),
    "jvp of vmap": lambda f, c, a, b: jvp(vmap(f), (c, a, b), (c.cos(), a.cos(), b.cos())),
    "vmap of jvp": lambda f, c, a, b: vmap(lambda *t: jvp(f, t, tuple(s.cos() for s in t)))(
        c, a, b
    ),
    "vmap of hessian": lambda f, c, a, b: vmap(hessian(scalar(f), 1))(c, a, b),
    "expanded cost": lambda f, c, a, b: grad(scalar(f))(c[0].expand(3, 4, 5), a, b),
    "checkpoint": lambda f, c, a, b: with_gradients(
        lambda *t: checkpoint(f, *t, use_reentrant=False), c, a, b
    ),
    "reentrant": lambda f, c, a, b: (
        weighted_sum(
            checkpoint(f, c := c.clone().requires_grad_(), a, b, use_reentrant=True)
        ).backward(),
        c.grad,
    )[1],
}


@pytest.mark.parametrize("field", ["linear", "regularized", "plan", "apply"])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow_for(fast_engine="torch")  # the operators' rules are the same for every engine
@pytest.mark.slow_for(field=["regularized", "plan"])
def test_transform_matches_the_reference(fast_engine, name, field):
    tensors = batch()
    actual, expected = (
        TRANSFORMS[name](functools.partial(loss, engine=engine, field=field), *tensors)
        for engine in (fast_engine, "reference")
    )
    close(actual, expected, 1e-7, 1e-7)


def test_forward_over_forward_names_the_reference_engine(fast_engine):
    cost, a, b = (t[0] for t in batch())
    with pytest.raises(NotImplementedError, match="engine='reference'"):
        jacfwd(jacfwd(functools.partial(loss, engine=fast_engine)))(cost, a, b)
    expected = hessian(functools.partial(loss, engine=fast_engine))(cost, a, b)
    close(jacfwd(jacfwd(functools.partial(loss, engine="reference")))(cost, a, b), expected)


def test_per_sample_parameter_gradients(fast_engine):
    model, cost = torch.nn.Linear(3, 4), torch.nn.Parameter(torch.rand(4, 4))
    features, targets = torch.randn(5, 3), simplex(5, 4, zeros=0.3)

    def per_sample(engine):
        criterion = otbatch.SinkhornLoss(cost, REG, from_logits=True, engine=engine, n_iter=N_ITER)

        def one(weights, costs, x, y):
            return functional_call(criterion, costs, (functional_call(model, weights, x), y))

        parameters = dict(model.named_parameters()), dict(criterion.named_parameters())
        return vmap(grad(one, (0, 1)), (None, None, 0, 0))(*parameters, features, targets)

    close(per_sample(fast_engine), per_sample("reference"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(engine, mode):
    cost, a, b = batch()
    expected = loss(cost, a, b, engine="reference", field="plan")
    with mode():
        plan = loss(cost.requires_grad_(), a.clone(), b, engine=engine, field="plan")
    assert not plan.requires_grad
    close(plan, expected)


@pytest.mark.parametrize("field", ["linear", "plan", "apply"])
def test_autocast_changes_nothing(engine, device, field):
    tensors = [t.float() for t in batch()]

    def run(enabled):
        with torch.autocast(device.type, enabled=enabled):
            return with_gradients(
                lambda *t: read(solve(*t, reg=0.1, engine=engine), field), *tensors
            )

    close(run(True), run(False), 0.0)


@pytest.mark.parametrize("field", ["linear", "regularized", "plan", "log_plan", "f"])
def test_meta_tensors(engine, field):
    cost = torch.empty(3, 4, 5, device="meta", requires_grad=True)
    result = getattr(solve(cost, reg=REG, n_iter=3, engine=engine), field)
    result.sum().backward()
    assert (result.device.type, cost.grad.shape) == ("meta", cost.shape)
    assert result.shape == {"plan": (3, 4, 5), "log_plan": (3, 4, 5), "f": (3, 4)}.get(field, (3,))


@pytest.mark.parametrize("how", ["batched", "expanded", "vmap"])
@pytest.mark.parametrize("reg", [0.1, 1e-3])
@pytest.mark.slow_for(fast_engine="torch", reg=1e-3)
def test_a_shared_cost_is_not_copied_per_sample(fast_engine, how, reg):
    cost, a = torch.rand(100, 100, dtype=torch.float16), simplex(64, 100).float().requires_grad_()

    def function(cost, a):
        return solve(cost, a, reg=reg, n_iter=5, check="ignore", engine=fast_engine).linear

    cost = cost.expand(64, -1, -1) if how == "expanded" else cost.requires_grad_()
    with small_working_set(50_000), Operations() as seen:
        (vmap(function, (None, 0)) if how == "vmap" else function)(cost, a).sum().backward()
    assert 100 * 100 <= seen.largest < 64 * 100 * 100 / 8
