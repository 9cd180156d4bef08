import gc
import importlib.util
import os

import pytest
import torch

from . import strict_memory, triton_interpreter
from .helpers import forget_routes, without_bursts


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors")
    parser.addoption(
        "--problems", type=int, default=100, help="for the property-based accuracy test"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs --device cuda")
    config.addinivalue_line("markers", "cpu: needs --device cpu")
    config.addinivalue_line("markers", "beyond(*engines): these have no kernel for the test")
    config.addinivalue_line("markers", "needs_float64: without it, a warning is the answer")
    config.addinivalue_line("markers", "slow: runs only when selected, as by `-m slow`")
    config.addinivalue_line("markers", "slow_for(**parameters): the cases with all these are slow")
    gc.set_threshold(100_000)  # torch's compiler makes millions of small objects
    if config.getoption("device") == "cpu" and importlib.util.find_spec("triton"):
        triton_interpreter.use()  # before torch's deterministic mode imports Triton
    strict_memory.fill_fresh_buffers_with_nan()
    if importlib.util.find_spec("numba"):
        strict_memory.check_kernel_arguments()
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores


def _has(parameters, name, wanted):
    """A list stands for any of its values."""
    values = wanted if isinstance(wanted, list) else [wanted]
    return name in parameters and parameters[name] in values


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        for marker in item.iter_markers("slow_for"):
            if all(_has(parameters, *wanted) for wanted in marker.kwargs.items()):
                item.add_marker("slow")


def pytest_runtest_setup(item):
    on_cpu = item.config.getoption("device") == "cpu"
    if item.get_closest_marker("gpu" if on_cpu else "cpu"):
        pytest.skip("this test is for another device")


@pytest.fixture(autouse=True)
def device(request):
    """Every test is seeded, and makes float64 tensors on the chosen device unless it says not."""
    chosen = torch.device(request.config.getoption("device"))
    forget_routes()  # a test may have changed a limit
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    if chosen.type != "cpu":
        torch.set_default_device(chosen)
    yield chosen
    torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)


def _usable(name, device):
    if name == "numba":
        pytest.importorskip("numba")
        if device.type != "cpu":
            pytest.skip("numba runs on the CPU")
    return name


@pytest.fixture(params=["reference", "torch", "numba"])
def engine(request, device):
    return _usable(request.param, device)


@pytest.fixture(params=["torch", pytest.param("iterative", marks=pytest.mark.slow), "numba"])
def fast_engine(request, device):
    if request.param == "iterative":
        request.getfixturevalue("iterative")
        return "torch"
    return _usable(request.param, device)


@pytest.fixture
def iterative(device):
    """The torch engine iterates on small problems, as it does on large ones."""
    with without_bursts():
        yield


@pytest.fixture
def numba(device):
    return _usable("numba", device)
