"""One suite for every engine, in each dtype in which it computes.

On a tuned engine a test fails unless that engine's kernel solved one of its samples. A test that
is outside the kernels' scope says so with ``@pytest.mark.beyond("numba", "triton")``.
"""

import warnings
from unittest import mock

import pytest
import torch

from otbatch.routing import engines

ENGINES = {
    "reference": torch.float64,
    "torch": torch.float64,
    "torch-float32": torch.float32,
    "numba": torch.float64,
    "numba-float32": torch.float32,
    "triton-float32": torch.float32,
}
ACCELERATED = [name for name in ENGINES if name != "reference"]


def use(request, device):
    name = request.param.partition("-")[0]
    torch.set_default_dtype(ENGINES[request.param])
    if name not in engines.EXTRAS:
        yield name
        return
    pytest.importorskip(name)
    if name == "numba" and device.type != "cpu":
        pytest.skip("numba runs on the CPU")

    kernels, kept = engines.load(name), []
    real_solve = kernels.solve

    def solve(*arguments):
        attempt = real_solve(*arguments)
        kept.append(not attempt.declined.all())
        return attempt

    with mock.patch.object(kernels, "solve", solve), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Triton's interpreter, on masked lanes
        yield name
    if not any(name in mark.args for mark in request.node.iter_markers("beyond")):
        assert any(kept), f"no sample was solved by the {name} kernel"


@pytest.fixture(params=ENGINES)
def engine(request, device):
    yield from use(request, device)


@pytest.fixture(params=ACCELERATED)
def fast_engine(request, device):
    yield from use(request, device)
