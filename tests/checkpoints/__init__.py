"""What users may have stored with a release: modules, costs and solutions.

``format_1.pt`` was written by release c8d5572 and ``format_2.pt`` by 50e0b07, and neither is ever
rewritten. Each has those of these objects that its release could make. To record a later format,
run ``python -m tests.checkpoints <file>`` with that release.
"""

import torch
from torch import nn

from otbatch import Grid, PointCloud, PointCloudLoss, SamplesLoss, SinkhornLoss, solve


class ScaledDistance(nn.Module):
    """A learned metric. Stored modules name this class, so it must stay here."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(0.5 + torch.rand(2))

    def forward(self, x, y):
        return torch.cdist(self.scale * x, self.scale * y)


def make_modules():
    """Each module with inputs for it, by name. Every call draws new tensors."""
    cost, reg = torch.rand(6, 6), 0.2 + torch.rand(()) / 10
    support = PointCloud(torch.rand(6, 2), torch.rand(6, 2), "euclidean")
    histograms = torch.rand(3, 6).softmax(-1), torch.rand(3, 6).softmax(-1)
    classes = torch.randn(3, 6), torch.tensor([2, -1, 5])
    images = torch.rand(3, 2, 3), torch.rand(3, 2, 3)
    clouds = torch.rand(3, 5, 2), torch.rand(3, 4, 2)
    learned_cost, learned_reg = nn.Parameter(cost.clone()), nn.Parameter(reg.clone())
    on_grid = {"objective": "divergence", "normalize": True}
    unbalanced = {"objective": "regularized", "unbalanced": (0.5, 2.0), "reduction": "sum"}
    return {
        "fixed cost": (SinkhornLoss(cost, 0.1, from_logits=True, ignore_index=-1), classes),
        "learned cost and reg": (SinkhornLoss(learned_cost, learned_reg), histograms),
        "warm start": (SinkhornLoss(cost, 0.1, init=solve(cost, reg=0.1)), histograms),
        "grid": (SinkhornLoss(Grid((2, 3), (1.0, 0.5)), reg, **on_grid), images),
        "support of points": (SinkhornLoss(support, 0.1, reduction="none"), histograms),
        "clouds": (PointCloudLoss(0.1, metric="cosine", n_iter=500, engine="torch"), clouds),
        "unbalanced clouds": (PointCloudLoss(reg, **unbalanced), clouds),
        "learned metric": (PointCloudLoss(learned_reg, metric=ScaledDistance()), clouds),
        "SamplesLoss": (SamplesLoss(blur=0.3, reach=2.0), clouds),
        "SamplesLoss with a learned blur": (SamplesLoss(p=1, blur=learned_reg), clouds),
        "partial": (SinkhornLoss(cost, 0.1, partial=0.6), histograms),
        "learned partial": (PointCloudLoss(0.1, objective="linear", partial=learned_reg), clouds),
        "unrolled": (SinkhornLoss(cost, 0.1, n_iter=3, unroll=True), histograms),
    }


def make_costs():
    return {
        "grid": Grid((2, 3), (1.0, 0.5)),
        "cloud": PointCloud(torch.rand(5, 2), torch.rand(4, 2), "cityblock"),
    }


def make_solutions():
    cost, cloud = torch.rand(3, 5, 4), PointCloud(torch.rand(5, 2), torch.rand(4, 2))
    a = torch.tensor([0.4, 0.0, 0.1, 0.2, 0.3])
    return {
        "dense": solve(cost, a, reg=0.2),
        "on torch": solve(cost, a, reg=0.2, engine="torch"),
        "unbalanced cloud": solve(cloud, a, reg=0.2, unbalanced=(1.0, 2.0)),
        "grid": solve(Grid((2, 3)), torch.rand(6).softmax(0).view(2, 3), reg=0.5),
        "partial": solve(cost, a, reg=0.2, partial=0.7),
        "unrolled": solve(cost, reg=0.2, n_iter=3, unroll=True, init=solve(cost, reg=0.4)),
    }


def read_all(solution):
    names = "linear", "regularized", "plan", "log_plan", "f", "g", "error", "n_iter", "status"
    outputs = {name: getattr(solution, name) for name in names}
    return {**outputs, "apply": solution.apply(torch.ones(solution.plan.shape[-1]))}


def cost_loss(cost):
    return solve(cost, reg=0.3).linear
