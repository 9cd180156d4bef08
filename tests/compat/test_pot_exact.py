"""``emd`` and ``emd2`` take POT's calls, and return its types and shapes."""

import inspect

import numpy as np
import ot
import pytest
import torch
from torch.func import vmap

import otbatch

from ..helpers import close, simplex, with_gradients

pytest.importorskip("numba")
pytestmark = pytest.mark.cpu


def same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        same(list(ours.values()), [theirs[key] for key in ours])
    elif isinstance(theirs, (list, tuple)):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            same(*pair)
    elif theirs is None:
        assert ours is None
    else:
        assert isinstance(ours, np.ndarray) == isinstance(theirs, np.ndarray)
        assert isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor)
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=1e-12, strict=True)


@pytest.mark.parametrize("name", ["emd", "emd2"])
def test_the_arguments_are_pots(name):
    ours, theirs = (inspect.signature(getattr(own, name)).parameters for own in (otbatch, ot))
    assert list(ours) == [*theirs, "check"]


@pytest.mark.parametrize("container", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize(
    ("name", "options", "columns"),
    [
        ("emd", {}, ()),
        ("emd", {"log": True, "numItermax": 10**6}, ()),
        ("emd2", {}, ()),
        ("emd2", {"log": True}, ()),
        ("emd2", {"return_matrix": True}, ()),
        ("emd2", {}, (3,)),
        ("emd2", {"log": True, "return_matrix": True}, (3,)),
    ],
)
def test_a_call_gives_what_pot_gives(name, options, columns, container):
    inputs = [container(t) for t in (simplex(4), simplex(*columns, 5).t(), torch.rand(4, 5))]
    same(getattr(otbatch, name)(*inputs, **options), getattr(ot, name)(*inputs, **options))


def test_the_gradients_are_pots_up_to_a_constant_in_the_weights():
    inputs = torch.randn(4), torch.randn(5), torch.rand(4, 5)

    def gradients(emd2):
        return with_gradients(lambda a, b, M: emd2(a.softmax(0), b.softmax(0), M), *inputs)

    close(gradients(otbatch.emd2), gradients(ot.emd2))


def test_other_shapes_are_batch_first_and_map():
    a, b, M = simplex(3, 4), simplex(3, 5), torch.rand(4, 5)
    for ours, theirs in ((otbatch.emd, ot.emd), (otbatch.emd2, ot.emd2)):
        expected = torch.stack([theirs(p, q, M) for p, q in zip(a, b, strict=True)])
        mapped = vmap(ours, (0, 0, None))
        close(ours(a, b, M), expected)
        close(mapped(a, b, M), expected)
        close(torch.compile(mapped, fullgraph=True, backend="aot_eager")(a, b, M), expected)


def test_the_log_tells_of_a_sample_without_a_plan():
    _, log = otbatch.emd([], [], np.array([[0, np.inf], [0, np.inf]]), log=True, check="ignore")
    assert log["result_code"] == 0 and "INFEASIBLE" in log["warning"]


def test_a_plan_is_refused_for_histograms_in_columns():
    with pytest.raises(ValueError, match=r"a\[None\]"):
        otbatch.emd(simplex(4), simplex(3, 5).T, torch.rand(4, 5))
