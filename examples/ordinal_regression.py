"""Predict binned diabetes progression with a Sinkhorn loss, and with cross-entropy.

Cross-entropy does not know that the bins are ordered. The Sinkhorn loss does, through its cost.
"""

import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold
from torch import Tensor, nn

import otbatch

BINS = 10


def fit(criterion: nn.Module, features: Tensor, target: Tensor, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Linear(features.shape[1], BINS)
    optimiser = torch.optim.Adam(model.parameters(), 0.03, weight_decay=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        criterion(model(features), target).backward()
        optimiser.step()
    return model


def main(quick: bool = False) -> dict[str, float]:
    features, progression = (torch.tensor(t).float() for t in load_diabetes(return_X_y=True))
    features = (features - features.mean(0)) / features.std(0)
    target = torch.bucketize(progression, progression.quantile(torch.arange(1, BINS) / BINS))
    distance = (torch.arange(BINS)[:, None] - torch.arange(BINS)).abs().float()
    criteria = {
        "Sinkhorn": otbatch.SinkhornLoss(distance, 0.1, from_logits=True),
        "cross-entropy": nn.CrossEntropyLoss(),
    }

    errors = {"always the middle bin": float((target - BINS // 2).abs().float().mean())}
    for name, criterion in criteria.items():
        logits = torch.empty(len(target), BINS)
        for fold, (train, test) in enumerate(KFold(5, shuffle=True, random_state=0).split(target)):
            print(f"{name}: fold {fold + 1} of 5", end="\r", flush=True)
            model = fit(criterion, features[train], target[train], 30 if quick else 300)
            logits[test] = model(features[test]).detach()
        median = (logits.softmax(-1).cumsum(-1) < 0.5).sum(-1)
        errors[name] = float((median - target).abs().float().mean())
        likelihood = nn.functional.cross_entropy(logits, target)
        print(f"{name}: held-out error {errors[name]:.2f} bins, log loss {likelihood:.2f}")
    print(f"Always the middle bin: {errors['always the middle bin']:.2f} bins")
    print(f"The smaller error is that of {min(criteria, key=errors.get)}.")
    return errors


if __name__ == "__main__":
    main()
