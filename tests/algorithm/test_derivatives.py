import itertools
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import otbatch
from otbatch import Status, solve
from otbatch.algorithm.adjoint import System

from ..helpers import FIELDS, close, read, reported, simplex, spy, weighted_sum, with_gradients


def inputs(batch=2):
    tensors = (
        torch.rand(batch, 3, 4),
        simplex(batch, 3),
        1.3 * simplex(4),
        0.2 + torch.rand(batch) / 5,
    )
    return [t.requires_grad_() for t in tensors]


def field_of(field, **options):
    def function(cost, a, b, reg):
        return read(solve(cost, a, b, reg=reg, check="ignore", **{"tol": 1e-12, **options}), field)

    return function


# Each kind of output once. The other combinations are slow tests.
QUICK = [
    ("numba", "linear", None),
    ("torch", "regularized", 0.7),
    ("torch", "plan", (math.inf, 0.5)),
    ("numba", "log_plan", 0.7),
    ("torch", "f", None),
    ("numba", "apply", None),
]
EVERY_CASE = itertools.product(
    ["reference", "torch", "numba"], FIELDS, [None, 0.7, (math.inf, 0.5)]
)


@pytest.mark.parametrize(
    ("engine", "field", "unbalanced"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in EVERY_CASE],
    ids=str,
    indirect=["engine"],
)
def test_first_and_second_derivatives_match_finite_differences(engine, field, unbalanced):
    # The reference has the exact derivative of however few iterations it runs.
    budget = {"n_iter": 3, "tol": 0} if engine == "reference" else {}
    function, point = field_of(field, engine=engine, unbalanced=unbalanced, **budget), inputs()
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(
        function, point, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, point, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize(
    ("varied", "shared"), [(0, False), (0, True), (1, False), (2, True), (3, False)]
)
def test_each_gradient_alone_matches_the_reference(fast_engine, field, varied, shared):
    """Which gradients are wanted decides the route. There are empty bins on both sides."""
    tensors = [
        torch.rand(1 if shared else 3, 6, 5),
        simplex(3, 6, zeros=0.3),
        simplex(3, 5, zeros=0.3),
    ]
    tensors.append(torch.tensor(0.15))

    def run(engine):
        function = field_of(field, engine=engine)
        return with_gradients(
            lambda t: function(*tensors[:varied], t, *tensors[varied + 1 :]), tensors[varied]
        )

    close(run(fast_engine), run("reference"), 1e-7, 1e-7)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.slow_for(fast_engine="torch")
def test_apply_is_differentiable_in_its_values(fast_engine, transpose):
    def function(cost, values):
        return solve(cost, reg=0.3, tol=1e-12, engine=fast_engine).apply(values, transpose)

    point = torch.rand(3, 3, requires_grad=True), torch.rand(2, 3, 2, requires_grad=True)
    assert gradcheck(function, point, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, point, check_fwd_over_rev=True, fast_mode=True)


def test_third_derivative_matches_the_reference(fast_engine):
    cost, direction = torch.rand(2, 3, 4)

    def third(engine):
        s = torch.zeros((), requires_grad=True)
        value = solve(cost + s * direction, reg=0.3, tol=1e-13, engine=engine).linear
        for _ in range(3):
            (value,) = torch.autograd.grad(value, s, create_graph=True)
        return value

    close(third(fast_engine), third("reference"), 1e-8)


@pytest.mark.parametrize("field", ["linear", "regularized", "plan"])
def test_second_derivatives_with_empty_bins_and_forbidden_pairs(fast_engine, field):
    cost, a, b = torch.rand(4, 5), simplex(4), simplex(5)
    cost[0, 1], a[2], b[3] = math.inf, 0, 0

    def second(engine):
        function = field_of(field, engine=engine)
        return torch.func.hessian(lambda *t: weighted_sum(function(*t)), (0, 1, 2, 3))(
            cost, a, b, torch.tensor(0.4)
        )

    close(second(fast_engine), second("reference"), 1e-6, 1e-6)


@pytest.mark.parametrize(("field", "systems"), [("regularized", 0), ("linear", 1)])
def test_only_linear_needs_a_linear_system(field, systems):
    """The default tol would add one, to check the gradient in the weights."""
    function, point = field_of(field, engine="torch", tol=1e-3), inputs()
    with spy(System, "__init__") as made:
        function(*point).sum().backward()
        assert made.call_count == systems
        torch.func.jvp(function, tuple(t.detach() for t in point), tuple(t.detach() for t in point))
        assert made.call_count == 2 * systems


@pytest.mark.parametrize("field", ["linear", "plan"])
def test_saved_bytes_do_not_depend_on_the_budget(fast_engine, field):
    def saved(n_iter):
        sizes, (cost, a, b, reg) = [], inputs()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda _: None
        ):
            getattr(
                solve(
                    cost, a, b, reg=reg, n_iter=n_iter, tol=0, check="ignore", engine=fast_engine
                ),
                field,
            )
        return sum(sizes)

    assert saved(10) == saved(1000) > 0


@pytest.mark.parametrize("field", ["linear", "plan"])
def test_a_failed_adjoint_is_reported_like_a_failed_solve(fast_engine, iterative, field):
    cost = torch.rand(3, 20, 20, requires_grad=True)
    options = {"reg": 0.02, "engine": fast_engine}
    options.update(init=solve(cost, **options), n_iter=3)  # enough for the forward solve only
    loss = weighted_sum(getattr(solve(cost, **options), field))
    with reported() as causes:
        loss.backward()
    assert causes == [Status.NOT_CONVERGED]
    with pytest.raises(otbatch.OTError, match=r"derivative.*3 of 3 samples"):
        weighted_sum(getattr(solve(cost, check="raise", **options), field)).backward()


def test_gradient_through_the_plan_survives_cancellation(fast_engine):
    cost = torch.rand(20, 20, dtype=torch.float32)
    through_plan = torch.func.grad(
        lambda c: (solve(c, reg=1e-3, engine=fast_engine).plan * c).sum()
    )
    direct = torch.func.grad(lambda c: solve(c, reg=1e-3, engine=fast_engine).linear)
    close(through_plan(cost), direct(cost), 2e-4)
