import gc
import importlib.util
import itertools
import math
import os
import zlib

import pytest
import torch

from . import triton_interpreter


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors")
    parser.addoption("--all", action="store_true", help="run every case of the sampled tests")
    parser.addoption(
        "--problems", type=int, default=400, help="for the property-based accuracy test"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs --device cuda")
    config.addinivalue_line("markers", "cpu: needs --device cpu")
    config.addinivalue_line("markers", "beyond(*engines): these have no kernel for the test")
    config.addinivalue_line("markers", "needs_float64: without it, a warning is the answer")
    config.addinivalue_line("markers", "sampled(share): without --all, this share of the cases")
    gc.set_threshold(100_000)  # the compilers make millions of small objects
    if config.getoption("device") == "cpu" and importlib.util.find_spec("triton"):
        triton_interpreter.use()
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores


def _share_to_run(item):
    """The reference engine and Triton's interpreter are slow, and Apple's mode is rarely used."""
    marker = item.get_closest_marker("sampled")
    engines = "reference-", "reference]", "triton-float32", "torch-apple"
    is_thinned = any(engine in item.name for engine in engines)
    return (marker.args[0] if marker else 1) * (1 / 3 if is_thinned else 1)


def pytest_collection_modifyitems(config, items):
    """Keep a fixed, scattered share of each test's cases, and at least one unless that is 0."""
    if config.getoption("all") or config.getoption("device") != "cpu":
        return
    dropped = set()
    for _, cases in itertools.groupby(items, lambda item: (item.path, item.originalname)):
        cases = sorted(
            cases, key=lambda item: (_share_to_run(item), zlib.crc32(item.name.encode()))
        )
        for share, group in itertools.groupby(cases, _share_to_run):
            group = list(group)
            dropped.update(group[math.ceil(share * len(group)) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    on_cpu = item.config.getoption("device") == "cpu"
    if item.get_closest_marker("gpu" if on_cpu else "cpu"):
        pytest.skip("this test is for another device")


@pytest.fixture(autouse=True)
def device(request):
    """Every test is seeded, and makes float64 tensors on the chosen device unless it says not."""
    chosen = torch.device(request.config.getoption("device"))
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


@pytest.fixture(params=["torch", "numba"])
def fast_engine(request, device):
    return _usable(request.param, device)


@pytest.fixture
def numba(device):
    return _usable("numba", device)
