"""Warnings and errors: their texts, their figures, and when they come."""

import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import Grid, OTWarning, PointCloud

from ..helpers import close, simplex


def batch():
    return torch.rand(3, 4, 5), simplex(3, 4), simplex(3, 5)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("field", ["plan", "log_plan"])
def test_a_huge_plan_is_refused(field, mapped):
    def plan(points):
        return getattr(otbatch.solve(PointCloud(points, points), reg=1.0), field)

    points = torch.empty(4, 25_000, 2, device="meta")
    with pytest.raises(ValueError, match="apply"):
        (vmap(plan) if mapped else plan)(points)
    with pytest.raises(ValueError, match="apply"):
        getattr(otbatch.solve(Grid((256, 256), 1 / 256), reg=1.0), field)


def test_warnings_have_a_constant_text_and_carry_the_figures():
    cost, a, b = batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for scale in (2.0, 3.0, 4.0):
            otbatch.solve(cost, a, b * torch.tensor([[1], [scale], [1]]), reg=0.3)
    (warning,) = (w for w in caught if w.category is OTWarning)
    assert warning.filename == __file__
    assert warning.message.samples == [(1,)]
    assert warning.message.figures["mass of b"] == pytest.approx([2.0])


def test_errors_name_the_cause_the_samples_and_the_figures(fast_engine):
    cost, a, b = batch()
    a[2] *= 5

    def loss(*tensors):
        return otbatch.solve(*tensors, reg=0.3, check="raise", engine=fast_engine).linear

    for function in (loss, vmap(loss)):
        with pytest.raises(
            ValueError, match=r"MASS_MISMATCH.*1 of 3.*\[2\]: mass of a = 5"
        ) as caught:
            function(cost, a, b)
        assert pickle.loads(pickle.dumps(caught.value)).samples == [(2,)]


def test_a_device_without_float64_converges_where_float32_resolves_the_plan(device):
    """As on Apple's GPUs, where the torch engine computes in float32."""
    x, y = torch.rand(2, 16, 100, 2, dtype=torch.float32)
    clouds = PointCloud(x, y + torch.tensor([2.0, 0.0], dtype=torch.float32))
    expected = otbatch.solve(clouds, reg=0.05, engine="torch").linear
    with mock.patch("otbatch.core.precision.WITHOUT_FLOAT64", {device.type}):
        solution = otbatch.solve(clouds, reg=0.05, engine="torch")
        assert solution._result.f.dtype == torch.float32
        close(solution.linear, expected, 0, 1e-4)
        with pytest.warns(OTWarning, match="too large against reg"):
            otbatch.solve(clouds, reg=0.001, engine="torch")


@pytest.mark.parametrize(
    "call",
    [
        lambda cloud, a, b, **options: otbatch.divergence(cloud, a, b, reg=0.1, **options),
        lambda cloud, a, b, **options: otbatch.solve(cloud, a, b, reg=0.1, partial=1e4, **options),
        lambda cloud, a, b, **options: otbatch.SamplesLoss(debias=False, **options)(
            a, cloud.x, b, cloud.y
        ),
    ],
    ids=["divergence", "partial", "SamplesLoss"],
)
def test_a_call_that_scales_the_weights_quotes_the_users_masses(engine, call):
    cloud = otbatch.PointCloud(*torch.rand(2, 4, 2))
    with pytest.raises(otbatch.OTError, match=r"mass of a = 1000, mass of b = 1500\."):
        call(cloud, torch.full((4,), 250.0), torch.full((4,), 375.0), engine=engine, check="raise")
