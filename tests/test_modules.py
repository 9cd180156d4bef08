import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

import otbatch
from otbatch import Grid, PointCloud, PointCloudLoss, SinkhornLoss, Status, solve

from .helpers import close, reported, simplex, with_gradients


def line_cost(n=5):
    return (torch.arange(n)[:, None] - torch.arange(n)).double() ** 2


@pytest.mark.parametrize("objective", ["linear", "regularized", "divergence"])
def test_objectives_and_reductions(objective):
    logits, target = torch.randn(2, 3, 5), simplex(2, 3, 5)
    arguments = line_cost(), logits.softmax(-1), target
    if objective == "divergence":
        expected = otbatch.divergence(*arguments, reg=0.5)
    else:
        expected = getattr(solve(*arguments, reg=0.5), objective)
    for reduction, reduced in (
        ("none", expected),
        ("sum", expected.sum()),
        ("mean", expected.mean()),
    ):
        loss = SinkhornLoss(
            line_cost(), 0.5, objective=objective, reduction=reduction, from_logits=True
        )
        close(loss(logits, target), reduced)


def test_class_indices_work_as_in_cross_entropy():
    logits, target = torch.randn(4, 5), torch.tensor([0, 3, -100, 4])
    kept = target >= 0
    actual = with_gradients(
        lambda t: SinkhornLoss(line_cost(), 0.5, from_logits=True)(t, target), logits
    )
    # All mass must go to the one bin, so the loss is the expected cost.
    expected = with_gradients(
        lambda t: (t.softmax(-1) * line_cost()[target % 5])[kept].sum() / 3, logits
    )
    close(actual, expected)


def test_a_bad_index_or_logit_fails_only_its_sample():
    logits = torch.randn(3, 5)
    logits[0, 0] = math.nan
    loss = SinkhornLoss(line_cost(), 0.5, from_logits=True, reduction="none")
    with reported() as causes:
        values, gradient = with_gradients(lambda t: loss(t, torch.tensor([1, 5, 2])), logits)
    assert causes == [Status.INVALID, Status.INVALID]  # one for each cause
    assert values.isnan().tolist() == [True, True, False]
    assert gradient.any(-1).tolist() == [False, False, True]


@pytest.mark.parametrize("objective", ["linear", "divergence"])
def test_heatmaps_are_normalised_and_may_be_empty(objective):
    prediction, target = torch.rand(2, 2, 3, 4, 5)
    target[0, 1] = 0
    loss = SinkhornLoss(Grid((4, 5)), 1.0, objective=objective, normalize=True, reduction="none")
    values, gradient = with_gradients(lambda t: loss(t, target), prediction)
    assert values[0, 1] == 0
    assert not gradient[0, 1].any()
    unit = (t[1] / t[1].sum((-2, -1), keepdim=True) for t in (prediction, target))
    close(values[1], SinkhornLoss(Grid((4, 5)), 1.0, objective=objective, reduction="none")(*unit))


def test_logits_on_a_grid_share_one_softmax():
    logits, cells = torch.randn(3, 2, 2, 3).transpose(0, 1), torch.randint(6, (2, 3))
    points = torch.cartesian_prod(torch.arange(2.0), torch.arange(3.0))
    on_points = SinkhornLoss(PointCloud(points, points), 0.5, from_logits=True)
    close(
        SinkhornLoss(Grid((2, 3)), 0.5, from_logits=True)(logits, cells),
        on_points(logits.flatten(2), cells),
    )


def test_training_reduces_the_divergence_to_zero():
    logits, target = torch.zeros(3, 5, requires_grad=True), simplex(3, 5)
    loss = SinkhornLoss(line_cost(), 0.5, objective="divergence", from_logits=True)
    optimiser = torch.optim.Adam([logits], 0.1)
    for _ in range(150):
        optimiser.zero_grad()
        loss(logits, target).backward()
        optimiser.step()
    close(logits.softmax(-1), target, 2e-3)


def test_parameters_are_learned_and_buffers_move():
    a, b = simplex(2, 5), simplex(2, 5)
    loss = SinkhornLoss(nn.Parameter(line_cost()), nn.Parameter(torch.tensor(0.5)), reduction="sum")
    (loss(a, b) * math.sin(1)).backward()
    expected = with_gradients(
        lambda c, r: solve(c, a, b, reg=r).linear.sum(), line_cost(), torch.tensor(0.5)
    )
    close((loss.cost.grad, loss.reg.grad), expected[1:])
    fixed = SinkhornLoss(line_cost(), 0.5).float()
    assert not list(fixed.parameters())
    assert fixed(a.float(), b.float()).dtype == torch.float32


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(2))

    def forward(self, x, y):
        return ((x[..., :, None, :] - y[..., None, :, :]) * self.scale).square().sum(-1)


# The keys are a stored format: a later release must load them.
STORED = [
    (lambda: SinkhornLoss(torch.rand(2, 2), 0.5), ["cost"]),
    (lambda: SinkhornLoss(nn.Parameter(torch.rand(2, 2)), torch.rand(()) + 1), ["cost", "reg"]),
    (lambda: SinkhornLoss(Grid((2,)), 0.5), []),
    (lambda: SinkhornLoss(PointCloud(*torch.rand(2, 2, 3)), 0.5), ["x", "y"]),
    (
        lambda: PointCloudLoss(nn.Parameter(torch.rand(()) + 1), metric=Weighted()),
        ["metric.scale", "reg"],
    ),
]


@pytest.mark.parametrize(("make", "keys"), STORED)
def test_checkpoints_pickles_and_copies(make, keys):
    saved, fresh, file = make(), make(), io.BytesIO()
    assert sorted(saved.state_dict()) == keys
    torch.save(saved.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    arguments = simplex(3, 2), simplex(3, 2)
    for other in (fresh, pickle.loads(pickle.dumps(saved)), copy.deepcopy(saved)):
        close(other(*arguments), saved(*arguments), 0.0)


def test_repr_shows_the_options():
    assert repr(SinkhornLoss(line_cost(), 0.5, n_iter=7)) == (
        "SinkhornLoss(cost=Tensor[5, 5], from_logits=False, normalize=False, reg=0.5, "
        "objective='linear', reduction='mean', n_iter=7)"
    )


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", Weighted])
def test_lists_of_clouds_equal_a_loop(metric):
    metric = metric if isinstance(metric, str) else metric()
    loss = PointCloudLoss(0.3, metric=metric, unbalanced=1.0, reduction="none")
    clouds = [torch.rand(size, 2) for size in (3, 1, 5, 2, 4, 0)]
    weights = [torch.rand(size) for size in (2, 4, 0)]
    listed = with_gradients(lambda *t: loss(t[:3], t[3:], None, weights), *clouds)
    looped = with_gradients(
        lambda *t: torch.stack([loss(t[k], t[3 + k], None, weights[k]) for k in range(3)]), *clouds
    )
    close(listed, looped)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["dense", "points"])
def test_a_fixed_cost_is_not_narrowed(kind, narrow):
    points = 1000 + torch.arange(300, dtype=torch.float32)[:, None]
    cost = PointCloud(points, points) if kind == "points" else (points - points.T) ** 2
    module = SinkhornLoss(cost, torch.tensor(100.1, dtype=torch.float32), from_logits=True)
    logits, target = torch.randn(4, 300).to(narrow), torch.tensor([0, 7, 150, 299])
    expected = module(logits, target)
    close(nn.Sequential(module).to(narrow)[0](logits, target), expected, 0.0)
    assert {t.dtype for t in module.double().buffers()} == {torch.float64}
    assert {(t.dtype, t.is_meta) for t in module.to("meta", narrow).buffers()} == {
        (torch.float32, True)
    }


def test_a_learned_cost_is_narrowed_like_any_parameter():
    assert SinkhornLoss(nn.Parameter(line_cost()), 0.5).half().cost.dtype == torch.float16
