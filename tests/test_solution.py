import copy
import io
import pickle

import pytest
import torch
from torch.func import vmap

import otbatch
from benchmarks import workloads
from otbatch import Grid, PointCloud, solve

from .helpers import FIELDS, Operations, close, read, simplex, small_working_set, with_gradients


def test_fields_meet_their_definitions(engine):
    cost, a, b = torch.rand(2, 4, 5), 3 * simplex(2, 4, zeros=0.3), 3 * simplex(5, zeros=0.3)
    solution = solve(cost, a, b, reg=0.2, engine=engine)
    f, g, plan, product = solution.f, solution.g, solution.plan, a[..., None] * b
    close(plan, product * ((f[..., None] + g[:, None] - cost) / 0.2).exp())
    close((plan.sum(-1), plan.sum(-2)), (a, b.expand(2, 5)))
    close((a * f).sum(-1), (b * g).sum(-1))
    close(solution.log_plan, plan.log())
    close(solution.linear, (plan * cost).sum((1, 2)))
    entropy = (torch.xlogy(plan, plan) - torch.xlogy(plan, product) - plan + product).sum((1, 2))
    close(solution.regularized, solution.linear + 0.2 * entropy)
    for values in (torch.rand(5), torch.rand(5, 3), torch.rand(7, 1, 5, 3)):
        close(solution.apply(values), plan @ values)
    close(solution.apply(f[0], transpose=True), plan.mT @ f[0])


def test_log_plan_is_accurate_where_the_plan_underflows(engine):
    solution = solve(2000 * (1 - torch.eye(2)), reg=1.0, engine=engine)
    close(
        solution.log_plan[0, 1] + solution.log_plan[1, 0] - 2 * solution.log_plan[0, 0],
        -4000.0,
        1e-6,
    )


def test_what_is_not_read_is_not_computed(fast_engine, iterative):
    a = simplex(50, 100)
    with Operations() as seen:
        solution = solve(torch.rand(100, 100), a, reg=0.2, engine=fast_engine)
        solution.apply(a[0])
        assert seen.largest < 50 * 100 * 100
        assert solution.plan is solution.plan
        assert seen.largest == 50 * 100 * 100


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_has_the_grad_mode_of_the_solve(engine, field):
    cost = torch.rand(3, 3, requires_grad=True)
    with torch.no_grad():
        without = solve(cost, reg=0.5, engine=engine)
    assert not read(without, field).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        solution = solve(cost, reg=0.5, engine=engine)
        with mode():
            result = solution.apply(cost) if "apply" in field else read(solution, field)
        assert result.requires_grad


@pytest.mark.parametrize("changed", range(4))
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_reading_after_a_change_in_place_raises(engine, changed, metric):
    def change_and_read(x, y, mask, reg):
        solution = solve(PointCloud(x, y, metric), mask, reg=reg, engine=engine, n_iter=3, tol=0)
        (x, y, mask, reg)[changed].fill_(1)
        return solution.plan

    tensors = *torch.rand(2, 2, 3, 2), torch.ones(2, 3, dtype=torch.bool), torch.ones(2)
    for function in (change_and_read, vmap(change_and_read)):
        with pytest.raises(RuntimeError, match="changed in place"):
            function(*tensors)


@pytest.mark.parametrize("field", FIELDS)
def test_a_solution_can_leave_vmap(fast_engine, field):
    def on_grid(a):
        return solve(Grid((2, 3)), a.view(*a.shape[:-1], 2, 3), reg=1.0, engine=fast_engine)

    a = simplex(4, 5, 6)
    mapped = with_gradients(lambda a: read(vmap(on_grid)(a), field), a)
    close(mapped, with_gradients(lambda a: read(on_grid(a), field), a))


@pytest.mark.parametrize("as_pair", [False, True])
@pytest.mark.parametrize("unbalanced", [None, 1.0])
def test_a_warm_start_gives_the_same_answer_sooner(fast_engine, as_pair, unbalanced):
    cost, a, b = torch.rand(3, 9, 8), simplex(3, 9), simplex(3, 8, zeros=0.3)
    options = {"reg": 0.05, "unbalanced": unbalanced, "engine": fast_engine}
    cold = solve(cost, a, b, **options)
    init = (cold.f, cold.g) if as_pair else cold
    warm = vmap(lambda cost, a, b, init: solve(cost, a, b, init=init, **options))(cost, a, b, init)
    close(warm.linear, cold.linear)
    assert warm.n_iter.max() <= 3


@pytest.mark.parametrize("name", ["digits", "colours", "sharp"])
def test_a_warm_start_after_a_small_step_halves_the_iterations(fast_engine, device, name):
    work = workloads.WORKLOADS[name]().head(16).to(device)
    leaf = work.leaf.clone().requires_grad_()
    first = solve(*work.inputs(leaf), reg=work.reg, engine=fast_engine)
    first.linear.sum().backward()
    torch.optim.Adam([leaf], lr=1e-3 if name == "digits" else 1e-4).step()
    cold, warm = (
        solve(*work.inputs(leaf), reg=work.reg, engine=fast_engine, init=i) for i in (None, first)
    )
    assert warm.n_iter.sum() <= cold.n_iter.sum() / 2
    close(warm.linear, cold.linear, 0.0, 1e-3)


@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 1e30, 100.0])
def test_a_useless_warm_start_does_no_harm(fast_engine, junk):
    cost, a, b = torch.rand(3, 9, 8), simplex(3, 9), simplex(3, 8)
    init = junk * torch.randn(3, 9), junk * torch.randn(3, 8)
    options = {"reg": 0.001, "engine": fast_engine}
    close(solve(cost, a, b, init=init, **options).linear, solve(cost, a, b, **options).linear)


def test_the_reference_resumes_from_a_warm_start():
    cost, options = torch.rand(4, 5), {"reg": 0.05, "tol": 0, "engine": "reference"}
    resumed = solve(cost, n_iter=3, init=solve(cost, n_iter=2, **options), **options)
    close(resumed.plan, solve(cost, n_iter=5, **options).plan, 1e-13)


@pytest.mark.parametrize("field", FIELDS)
def test_chunks_change_nothing(iterative, field):
    tensors = torch.rand(3, 1, 4, 5), simplex(2, 4, zeros=0.3), simplex(3, 2, 5)
    expected = with_gradients(
        lambda *t: read(otbatch.solve(*t, reg=0.1, engine="torch"), field), *tensors
    )
    with small_working_set(1):
        actual = with_gradients(
            lambda *t: read(otbatch.solve(*t, reg=0.1, engine="torch"), field), *tensors
        )
    close(actual, expected, 1e-9)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), through_torch_save]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copied_solution_has_its_values(engine, duplicate):
    x = torch.rand(2, 5, 2, requires_grad=True)
    solution = solve(PointCloud(x.clone().mul_(2), torch.rand(6, 2)), reg=0.3, engine=engine)
    assert solution.linear.requires_grad
    twin = duplicate(solution)
    close([read(twin, field) for field in FIELDS], [read(solution, field) for field in FIELDS], 0.0)
    assert not twin.linear.requires_grad
    assert copy.copy(solution).regularized.requires_grad


@pytest.mark.parametrize("duplicate", COPIES)
def test_the_copy_of_a_stale_solution_serves_only_as_a_warm_start(duplicate):
    cost = torch.rand(5, 6)
    solution = solve(cost, reg=0.1)
    cost += 1
    twin = duplicate(solution)
    with pytest.raises(RuntimeError, match="changed in place"):
        read(twin, "linear")
    assert solve(cost, reg=0.1, init=twin).n_iter <= 3


def test_repr_says_how_the_solve_ended(engine):
    solution = otbatch.solve(torch.rand(3, 4, 5), reg=0.3, engine=engine)
    text = repr(solution)
    assert "batch=(3,), n=4, m=5" in text and "converged=3/3" in text and "status" not in text
    assert f"n_iter={solution.n_iter.min()}" in text and f"{solution.n_iter.max()}, worst" in text
    assert f"worst_error={solution.error.max():.1e}" in text


@pytest.mark.cpu
def test_repr_names_the_engines_that_ran_and_the_flags(numba):
    cost = torch.rand(3, 4, 5, dtype=torch.float32)
    for asked, ran in (("auto", "numba"), ("torch", "torch"), ("reference", "reference")):
        assert f"engine='{ran}'" in repr(otbatch.solve(cost, reg=0.3, engine=asked))
    cost[0, 0, 0] = torch.nan
    cost[1] *= 1e-3  # too flat for a float32 kernel
    text = repr(otbatch.solve(cost, reg=0.3, check="ignore"))
    assert "converged=2/3, status=INVALID" in text and "engine='numba+torch'" in text
    assert "nan" not in text
    with torch.device("cpu"):  # a mode, which hides no values
        assert "engine='numba'" in repr(otbatch.solve(cost[::2], reg=0.3, check="ignore"))
    assert "error" not in repr(otbatch.solve(cost[0], reg=0.3, check="ignore"))


def test_repr_reads_nothing_where_that_is_not_allowed():
    cost, texts = torch.rand(3, 4, 5), []

    def describe(cost, **options):
        solution = otbatch.solve(cost, reg=0.3, **options)
        texts.append(repr(solution))
        return solution.linear

    describe(cost, tol=0, check="ignore", n_iter=20)  # as in a CUDA graph
    describe(cost.to("meta"))
    describe(cost[:0])
    torch.func.vmap(describe)(cost)
    assert [text.partition("dtype=")[2] for text in texts] == ["torch.float64, engine='auto')"] * 4
