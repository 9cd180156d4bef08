"""Each recipe of docs/layers.md gives what its method's own loop does."""

import pytest
import torch
from torch.testing import assert_close

from .pages import code_of

pytestmark = pytest.mark.cpu


@pytest.fixture
def recipes():
    variables = {}
    for code in code_of("layers.md"):
        exec(code, variables)
    torch.set_default_dtype(torch.float64)
    return variables


def test_matching_with_dustbins(recipes):
    matcher, scores = recipes["Matcher"](), 3 * torch.randn(2, 6, 7)
    logs = matcher(scores, recipes["left"], recipes["right"])[1]  # which has 4 and 5 points
    logs = logs[[0, 1, 2, 3, 6]][:, [0, 1, 2, 3, 4, 7]]

    is_inner = torch.nn.functional.pad(torch.ones(4, 5, dtype=torch.bool), (0, 1, 0, 1))
    alone = scores[1, :5, :6].where(is_inner, matcher.dustbin)
    log_a, log_b = torch.tensor([1.0] * 4 + [5]).log(), torch.tensor([1.0] * 5 + [4]).log()
    for _ in range(50):
        alone = alone.log_softmax(1) + log_a[:, None]
        alone = alone.log_softmax(0) + log_b
    assert_close(logs, alone)
    assert_close(*(torch.autograd.grad(own.trace(), matcher.dustbin) for own in (logs, alone)))


def test_attention(recipes):
    scores, is_token = torch.randn(2, 6, 6), torch.arange(6) < torch.tensor([[6], [4]])
    alone = scores[1, :4, :4]
    for _ in range(3):
        alone = alone.log_softmax(0).log_softmax(1)
    padded = torch.nn.functional.pad(alone.exp(), (0, 2, 0, 2))
    assert_close(recipes["attention"](scores, is_token)[1], padded)


def test_cluster_targets(recipes):
    similarities = 2 * torch.rand(256, 30) - 1
    shares = (similarities / 0.05).exp()
    for _ in range(3):
        shares = shares / shares.sum(0) / 30
        shares = shares / shares.sum(1, keepdim=True) / 256
    assert_close(recipes["cluster_targets"](similarities), 256 * shares)


def test_soft_permutations(recipes):
    logits, noise = torch.randn(8, 8), -torch.empty(5, 8, 8).exponential_().log()
    logs = (logits + noise) / 0.5
    for _ in range(20):
        logs = logs.log_softmax(-1).log_softmax(-2)
    assert_close(recipes["soft_permutations"](logits, noise), logs.exp())


def test_routing(recipes):
    logits = 2 * torch.randn(512, 8) + torch.arange(8)  # a router that favours the last experts
    experts, _ = recipes["route"](logits)
    kernel, per_expert = logits.exp(), torch.ones(8)
    for _ in range(20):
        per_token = 1 / 512 / (kernel @ per_expert)
        per_expert = 1 / 8 / (per_token @ kernel)
    assert torch.equal(experts, (kernel * per_expert).argmax(-1))
    assert experts.bincount().max() < 80 < 200 < logits.argmax(-1).bincount().max()


@pytest.mark.parametrize(("sums", "temperature"), [([3, 2], 0.02), ([1] * 5, 0.01)])
def test_top_k_and_ranks(recipes, sums, temperature):
    values, line = torch.rand(5), torch.linspace(0, 1, len(sums))
    kernel, u = (-((values[:, None] - line) ** 2) / temperature).exp(), torch.ones(5)
    for _ in range(200):
        v = torch.tensor(sums) / (u @ kernel)
        u = 1 / (kernel @ v)
    assert_close(recipes["onto_line"](values, sums, temperature), u[:, None] * kernel * v)
