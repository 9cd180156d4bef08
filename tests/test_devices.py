"""What other devices refuse or do slowly, seen on meta tensors or in the recorded operations."""

import math
from unittest import mock

import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import PointCloud, sharding, solve
from otbatch.algorithm.schedule import HISTORY
from otbatch.algorithm.spare import filling_level
from otbatch.core.precision import solve_linear
from otbatch.costs.distances import squared_distances

from .helpers import Operations, as_on_apple, close, simplex, small_working_set, with_gradients

CAPTURABLE = {"n_iter": 3, "tol": 0, "check": "ignore", "engine": "torch"}


class Recorded(Operations):
    """Also records each operation's first argument, and its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = super().__torch_dispatch__(function, types, arguments, keywords)
        self.calls.append((function, arguments[0] if arguments else None, result))
        return result

    def launches(self):
        return [function for function, _, _ in self.calls if not function.is_view]

    def on_meta(self):
        return [call for call in self.calls if getattr(call[2], "is_meta", False)]

    def inverted(self):
        return [first for function, first, _ in self.calls if "linalg_inv" in function.name()]


def meta(*shape):
    return torch.empty(shape, dtype=torch.float32, device="meta")


WITH_SCALAR = {
    "reg": lambda scalar: solve(meta(2, 4, 5), reg=scalar, **CAPTURABLE).linear,
    "partial": lambda scalar: solve(meta(2, 4, 5), reg=0.1, partial=scalar, **CAPTURABLE).linear,
    "temperature": lambda scalar: otbatch.normalize(meta(2, 4, 5), temperature=scalar),
}


@pytest.mark.parametrize("name", WITH_SCALAR)
def test_a_float64_scalar_from_the_cpu_is_not_copied_and_brings_no_float64(name):
    """A copy breaks a CUDA graph's capture, and Apple's GPUs have no float64."""
    scalar = torch.tensor(0.5, dtype=torch.float64, device="cpu")
    torch.set_default_dtype(torch.float32)
    with as_on_apple(), Recorded() as seen:
        WITH_SCALAR[name](scalar)
    calls = seen.on_meta()
    dtypes = {result.dtype for _, _, result in calls if result.is_floating_point()}
    assert dtypes == {torch.float32}
    assert not [call for call in calls if "_to_copy" in call[0].name() and call[1].is_cpu]


def test_a_learned_reg_from_the_cpu_is_reduced_on_the_problems_device():
    """NCCL refuses tensors on the CPU."""
    reg = torch.tensor(0.5, device="cpu", requires_grad=True)
    options = otbatch.arguments.Options(engine="torch")
    with (
        mock.patch.object(sharding, "agree", lambda group, prepare: (prepare()[0], [4, 4])),
        mock.patch.object(sharding, "fingerprint"),
        mock.patch.object(sharding, "replicated", side_effect=lambda t, _: t.clone()) as replicated,
    ):
        sharding.make_shard(mock.Mock(), meta(4, 5), meta(4), None, reg, options, lambda *_: {})
    assert [call.args[0].device.type for call in replicated.call_args_list] == ["meta"]


def spaces():
    x, y = torch.rand(2, 9, 2), torch.rand(2, 8, 2)
    return torch.cdist(x, x).mT, torch.cdist(y, y).mT


def line_cost():
    axis = torch.linspace(0, 1, 20)
    return (axis[:, None] - axis) ** 2


CALLS = {
    "cloud": lambda: (
        lambda x, y: solve(PointCloud(x, y, "euclidean"), reg=0.01, engine="torch").linear,
        *torch.rand(2, 3, 12, 2),
    ),
    "partial": lambda: (
        lambda cost: solve(cost, reg=0.02, partial=0.6, engine="torch").linear,
        torch.rand(3, 12, 12),
    ),
    "gromov": lambda: (
        lambda x, y: otbatch.gromov(x, y, reg=0.05, engine="torch", check="ignore").regularized,
        *spaces(),
    ),
    "barycenter": lambda: (
        lambda p: otbatch.barycenter(line_cost(), p, reg=0.05, engine="torch", check="ignore"),
        simplex(2, 3, 20),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_apples_mode_avoids_what_those_gpus_lack_or_do_slowly(name):
    torch.set_default_dtype(torch.float32)
    call = CALLS[name]()
    with as_on_apple(), Recorded() as seen:
        with_gradients(*call)
    assert "aten::exp" in seen.names
    avoided = "cdist", "logcumsumexp", "nanmedian"
    assert not [own for own in seen.names if any(part in own for part in avoided)]
    assert all(matrix.is_contiguous() for matrix in seen.inverted())
    assert all(matrix.shape[-1] > HISTORY for matrix in seen.inverted())


@pytest.mark.parametrize("size", [1, 2, HISTORY, 30])
def test_float32_systems_with_scaled_rows_and_unused_slots(size):
    steps = torch.randn(50, size, 40) * torch.logspace(0, -4, size)[:, None]
    penalties = 4e9 * (torch.rand(50, size) < 0.3)
    matrix = torch.rand(50, size, 1).add(0.1) * (steps @ steps.mT + penalties.diag_embed())
    matrix, right = matrix.float().mT.contiguous().mT, torch.ones(50, size).float()
    with Recorded() as seen:
        actual = solve_linear(matrix, right)
    expected = torch.linalg.solve(matrix.double(), right.double())
    assert ((actual - expected).norm(dim=-1) < 1e-4 * expected.norm(dim=-1)).all()
    assert len(seen.launches()) <= 2 * HISTORY + 4
    assert [own.is_contiguous() for own in seen.inverted()] == [True] * (size > HISTORY)


def test_a_singular_float32_system_harms_no_other():
    matrix = torch.stack([torch.zeros(3, 3), 2 * torch.eye(3)]).float()
    close(solve_linear(matrix, torch.ones(2, 3).float())[1], [0.5] * 3, 0.0)


@pytest.mark.parametrize("dimensions", [2, 3, 64])
def test_distances_take_a_few_launches(dimensions):
    points = meta(4, 512, dimensions)
    with Recorded() as seen:
        squares = squared_distances(points, points)
    assert squares.shape == (4, 512, 512)
    assert len(seen.launches()) <= 4


@pytest.mark.parametrize("dimensions", [1, 3, 64])
@pytest.mark.parametrize("size", [2**12, 2**22])
def test_distances_are_accurate_for_near_points_and_take_bounded_memory(size, dimensions):
    x = (100 * torch.randn(2, 31, dimensions)).float()
    y = x[:1, :29] + 1e-4 * torch.randn(1, 29, dimensions).float()
    expected = (x.double()[:, :, None] - y.double()[:, None]).square().sum(-1)
    with small_working_set(size):
        with Operations() as seen:
            actual = squared_distances(x, y)
        mapped = vmap(squared_distances, (0, None))(x, y[0])
    close([actual, mapped], [expected, expected], 0.0, 1e-6)
    assert seen.largest <= size


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize("total", [1.001, 2.0, 1e3])
@pytest.mark.parametrize("gap", [0.0, 1e4])
def test_the_filling_level_moves_a_unit_mass_across_any_gap(gap, total, dtype, tolerance):
    """Some bins lie far below the level, and others far above it."""
    weights = total * simplex(200, 30, zeros=0.2)
    soft_minima = 5 * torch.randn(200, 30)
    soft_minima -= gap * (weights.cumsum(-1) < 0.5)
    soft_minima += gap * (weights.cumsum(-1) - weights > 1 + (total - 1) / 2)
    soft_minima[:, 0].masked_fill_(weights[:, 0] == 0, math.inf)
    level = filling_level(soft_minima.to(dtype), weights.to(dtype))
    moved = (weights * (level - soft_minima).exp().clamp_max(1)).sum(-1)
    close(moved, torch.ones(200), tolerance * max(1, total / 100))
