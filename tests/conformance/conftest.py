"""One suite for every engine, in each dtype in which it computes.

On a tuned engine a test fails unless that engine's kernel solved one of its samples. A test that
is outside the kernels' scope says so with ``@pytest.mark.beyond("numba", "triton")``.
With no float64, a test that is marked ``needs_float64`` must either pass or end in a warning.
"""

import warnings
from unittest import mock

import pytest
import torch

from otbatch import OTWarning, direct
from otbatch.routing import engines

from ..helpers import as_on_apple

ENGINES = {
    "reference": torch.float64,
    "torch": torch.float64,
    "torch-float32": torch.float32,
    "torch-iterative": torch.float64,  # as on large problems, without bursts of Newton steps
    "torch-iterative-float32": torch.float32,
    "torch-apple": torch.float32,  # with no float64 at all, as on Apple's GPUs
    "numba": torch.float64,
    "numba-float32": torch.float32,
    "triton-float32": torch.float32,
}
ACCELERATED = [name for name in ENGINES if name != "reference"]


def use(request, device):
    name = request.param.partition("-")[0]
    torch.set_default_dtype(ENGINES[request.param])
    if "iterative" in request.param:
        request.getfixturevalue("iterative")
    if request.param == "torch-apple":
        if request.node.get_closest_marker("needs_float64"):
            reported = pytest.mark.xfail(raises=OTWarning, reason="float32 cannot resolve it")
            request.applymarker(reported)
        with as_on_apple():
            yield name
        return
    if name not in engines.EXTRAS:
        yield name
        return
    pytest.importorskip(name, minversion="3.6" if name == "triton" else None)
    if name == "numba" and device.type != "cpu":
        pytest.skip("numba runs on the CPU")

    kernels, kept = engines.load(name), []
    real_solve, real_normalize = kernels.solve, kernels.normalize
    real_forward = direct._Direct.forward

    def solve(*arguments):
        attempt = real_solve(*arguments)
        kept.append(not attempt.declined.all())
        return attempt

    def normalize(*arguments):
        declined = real_normalize(*arguments)
        kept.append(not declined.all())
        return declined

    def forward_of_step(*arguments):
        kept.append(True)
        return real_forward(*arguments)

    with (
        mock.patch.multiple(kernels, solve=solve, normalize=normalize),
        mock.patch.object(direct._Direct, "forward", forward_of_step),
        warnings.catch_warnings(),
    ):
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
