"""Calls that are valid in POT keep their meaning, type and shape."""

import numpy as np
import pytest
import torch

import otbatch

from ..helpers import close, simplex

ot = pytest.importorskip("ot")

LAYOUTS = {
    "vectors": lambda a, b: (a, b[0]),
    "columns of one": lambda a, b: (a[:, None], b[0][:, None]),
    "a column": lambda a, b: (a[:, None], b[0]),
    "many targets": lambda a, b: (a, b.T),
    "a column against many": lambda a, b: (a[:, None], b.T),
    "uniform a": lambda a, b: ([], b[0]),
    "uniform a against many": lambda a, b: ([], b.T),
    "uniform": lambda a, b: ([], []),
    "listed weights": lambda a, b: (a.tolist(), b[0].tolist()),
}
CONTAINERS = {
    "tensor": lambda t: t,
    "float32": lambda t: t.float(),
    "array": lambda t: t.cpu().numpy(),
    "float32 array": lambda t: t.float().cpu().numpy(),
}


def problem(n=4, m=4):
    return simplex(n), simplex(4, m), torch.rand(n, m)


def same(actual, expected, atol):
    assert (type(actual), actual.shape, actual.dtype) == (
        type(expected),
        expected.shape,
        expected.dtype,
    )
    close(torch.as_tensor(actual), torch.as_tensor(expected), atol)


@pytest.mark.parametrize("name", ["sinkhorn", "sinkhorn2"])
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "m"), [(4, 4), (3, 5), (1, 4)])
@pytest.mark.filterwarnings("ignore:Sinkhorn did not converge")
def test_layouts(name, container, layout, n, m):
    a, b, cost = map(CONTAINERS[container], problem(n, m))
    arguments = (*LAYOUTS[layout](a, b), cost, 0.3)
    expected = getattr(ot, name)(*arguments, numItermax=200)
    same(getattr(otbatch, name)(*arguments), expected, 2e-4 if "32" in container else 1e-8)


def test_lists_integers_and_awkward_arrays():
    cost = np.array([[0, 2, 1], [3, 0, 1]])
    frozen = np.array([0.3, 0.7])[::-1]
    frozen.flags.writeable = False
    for arguments in (
        ([0.7, 0.3], [0.2, 0.3, 0.5], cost.astype(float).tolist(), 1),
        (frozen, np.array([0.2, 0.3, 0.5]), cost, np.float32(0.5)),
        (np.array([1, 5]), np.array([1, 2, 3]), cost.astype(float), np.array([0.5])),
    ):
        same(otbatch.sinkhorn2(*arguments), ot.sinkhorn2(*arguments), 1e-7)


METHODS = [
    "sinkhorn",
    "Sinkhorn_log",
    "sinkhorn_stabilized",
    "greenkhorn",
    "sinkhorn_epsilon_scaling",
]


@pytest.mark.parametrize("method", METHODS)
def test_methods_logs_and_warm_starts(method):
    a, b, cost = (t.cpu().numpy() for t in problem(3, 5))
    arguments = a, b[0], cost, 0.2, method
    expected, their_log = ot.sinkhorn(*arguments, log=True)
    plan, log = otbatch.sinkhorn(*arguments, log=True)
    same(plan, expected, 1e-7)
    assert set(their_log) <= set(log)
    np.testing.assert_allclose(log["u"][:, None] * np.exp(-cost / 0.2) * log["v"], plan)
    np.testing.assert_allclose(np.exp((log["alpha"][:, None] + log["beta"] - cost) / 0.2), plan)

    start = their_log.get("warmstart") or (np.log(their_log["u"]), np.log(their_log["v"]))
    again = otbatch.sinkhorn(*arguments, stopThr=1e-6, warmstart=start, log=True)[1]
    assert again["niter"] == 1 < log["niter"]


def test_logs_and_warm_starts_in_columns():
    a, b, cost = problem(3, 5)
    expected = ot.sinkhorn2(a, b.T, cost, 0.2, log=True)[1]
    log = otbatch.sinkhorn2(a, b.T, cost, 0.2, log=True)[1]
    close(log["u"][:, None] * log["v"], expected["u"][:, None] * expected["v"], 1e-6)
    pairs = list(zip(log["log_u"].T, log["log_v"].T, strict=True))
    for method, start in (("sinkhorn", (log["log_u"], log["log_v"])), ("sinkhorn_log", pairs)):
        assert (
            otbatch.sinkhorn2(a, b.T, cost, 0.2, method, warmstart=start, log=True)[1]["niter"] == 1
        )


def test_shapes_that_pot_rejects_are_batch_first():
    a, b, cost = problem()
    rows = torch.stack([otbatch.sinkhorn2(a, row, cost, 0.3) for row in b])
    close(otbatch.sinkhorn2(a[None], b, cost, 0.3), rows)
    close(otbatch.sinkhorn2(a, b, cost[None], 0.3), rows)
    assert otbatch.sinkhorn(a[None], b, cost, 0.3).shape == (4, 4, 4)
    columns = torch.func.vmap(otbatch.sinkhorn2, (None, 0, None, None))(
        a[:, None], b[..., None], cost, 0.3
    )
    close(columns, rows[:, None])


def test_an_unreachable_threshold_means_as_tight_as_possible(engine):
    a, b, cost = (t.float() for t in problem(40, 50))
    _, log = otbatch.sinkhorn2(a, b[0], cost, 0.02, stopThr=1e-12, log=True, engine=engine)
    assert log["err"][-1] <= 2e-6
    assert log["niter"] < 200


def test_budget_warn_and_verbose(capsys):
    a, b, cost = problem()
    with pytest.warns(otbatch.OTWarning, match="NOT_CONVERGED"):
        otbatch.sinkhorn(a, b[0], cost, 0.01, numItermax=2)
    otbatch.sinkhorn(a, b[0], cost, 0.01, numItermax=2, warn=False, verbose=True)
    assert "Iterations: 2" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="n_iter.*ignored"):
        otbatch.sinkhorn2(a, b[0], cost, 0.3, n_iter=5, tau=1e3)


@pytest.mark.parametrize("call", [otbatch.sinkhorn, otbatch.sinkhorn2])
def test_a_zero_threshold_warns_only_if_the_final_error_is_large(engine, call):
    arguments = simplex(6), simplex(7), torch.rand(6, 7)
    with pytest.warns(otbatch.OTWarning, match="NOT_CONVERGED"):
        call(*arguments, 0.01, numItermax=1, stopThr=0, engine=engine)
    call(*arguments, 0.01, numItermax=1, stopThr=0, warn=False, engine=engine)
    call(*arguments, 0.3, numItermax=100, stopThr=0, engine=engine)


@pytest.mark.parametrize("dtype", [">f8", ">f4"])
def test_big_endian_arrays(dtype):
    arrays = [t.cpu().numpy().astype(dtype) for t in (simplex(6), simplex(7), torch.rand(6, 7))]
    assert otbatch.sinkhorn2(*arrays, 0.1) == pytest.approx(ot.sinkhorn2(*arrays, 0.1), rel=1e-3)


def test_a_sparse_cost_is_refused_with_its_remedy():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(TypeError, match=r"M is a sparse csr_matrix\. Pass M\.toarray\(\)"):
        otbatch.sinkhorn2([], [], sparse.csr_matrix(np.eye(3)), 0.1)
