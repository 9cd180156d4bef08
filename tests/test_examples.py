"""Each example in its quick mode."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .helpers import close

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def as_a_user_would(device, tmp_path, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.chdir(tmp_path)


def run(name, **options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](quick=True, **options)


def test_quickstart():
    gaps = run("quickstart")
    assert gaps["loss"] < 1e-3
    assert gaps["gradient"] < 1e-2


def test_ordinal_regression():
    errors = run("ordinal_regression")
    assert errors["Sinkhorn"] < 0.8 * errors["always the middle bin"]


def test_autoencoder():
    result = run("autoencoder")
    assert result["held out"] < 0.5 * result["baseline"]
    assert Path("autoencoder.png").exists()


def test_colour_transfer():
    gaps = run("colour_transfer")
    assert gaps["after"] < 0.05 * gaps["before"]
    assert Path("colour_transfer.png").exists()


def test_flow_matching():
    errors = run("flow_matching")
    assert errors["transport"] < 0.6 * errors["random"]
    assert Path("flow_matching.png").exists()


def test_label_transfer():
    accuracies = run("label_transfer")
    assert accuracies["transport"] > 1.5 * accuracies["nearest neighbours"]


def test_per_sample_gradients():
    ordered = run("per_sample_gradients")
    assert ordered["after"] > ordered["before"] + 0.02


def test_set_prediction():
    result = run("set_prediction")
    assert result["count error"] < 0.8 * result["of the median count"]


def test_shape_fitting():
    divergences = run("shape_fitting")
    assert divergences["after"] < 1e-3 * divergences["before"]
    assert Path("shape_fitting.png").exists()


@pytest.mark.slow
def test_sorting_digits():
    share_sorted = run("sorting_digits")
    assert share_sorted["before"] < 0.1 < 0.5 < share_sorted["after"]
    assert Path("sorting_digits.png").exists()


def test_interpolate_digits():
    spread = run("interpolate_digits")
    assert spread["Barycenters"] < 1.05 * spread["ends"] < 0.7 * spread["Blends"]
    assert Path("interpolate_digits.png").exists()


def test_match_shapes():
    assert run("match_shapes") < 0.03
    assert Path("match_shapes.png").exists()


def on_two_processes(name, *arguments):
    """What the example prints under torchrun."""
    if sys.platform != "linux":
        pytest.skip("names the loopback interface")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [sys.executable, *launcher.split(), EXAMPLES / f"{name}.py", "--quick", *arguments]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.check_output(command, env=env, text=True, timeout=300)


@pytest.mark.slow
def test_two_processes_find_the_clusters_of_one():
    alone, together = map(float, re.findall(r"([\d.]+)%", on_two_processes("balanced_clusters")))
    assert together == pytest.approx(100 * run("balanced_clusters"), abs=0.5)
    assert together > 70 > alone


@pytest.mark.slow
def test_two_processes_get_the_gradients_of_one():
    accuracy = run("data_parallel", gradients_file="one.pt")
    output = on_two_processes("data_parallel", "--gradients-file", "two.pt")
    one, two = torch.load("one.pt"), torch.load("two.pt")
    assert one["criterion.cost"].abs().max() > 1e-3
    close(two, one, 1e-6)
    assert float(re.search(r"2 process\(es\): ([\d.]+)%", output)[1]) == pytest.approx(
        100 * accuracy, abs=1
    )
    assert accuracy > 0.7
