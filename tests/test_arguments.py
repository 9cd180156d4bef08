"""A wrong argument raises at once, naming itself, what arrived, and the remedy."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import otbatch
from otbatch import Grid, PointCloud, PointCloudLoss, SinkhornLoss, divergence, solve


def ones(*shape, **options):
    return torch.ones(shape, **options)


def on_cost(*weights, **options):
    return solve(ones(3, 4), *weights, **{"reg": 1.0, **options})


MISTAKES = [
    (lambda: solve([[0.0]], reg=1.0), "cost", "list", "a tensor or an array"),
    (lambda: solve(np.full((2, 2), "1"), reg=1.0), "cost", "ndarray", "real numbers"),
    (lambda: on_cost(np.ones(3, np.int64)), "a", "int64", "astype"),
    (lambda: solve(ones(3), reg=1.0), "cost", "(3,)", "(..., n, m)"),
    (lambda: solve(ones(3, 3, dtype=torch.cfloat), reg=1.0), "cost", "complex64", "real"),
    (lambda: solve(ones(3, 3).to_sparse(), reg=1.0), "cost", "sparse", "dense"),
    (lambda: on_cost(ones(4)), "a", "(4,)", "(..., 3)"),
    (lambda: on_cost(None, ones(4, 2)), "b", "(4, 2)", "(..., 4)"),
    (lambda: on_cost([1.0, 1.0, 1.0]), "a", "list", "a tensor or an array"),
    (lambda: on_cost(ones(3, dtype=torch.long)), "a", "int64", "a.float() for counts, or a.bool()"),
    (lambda: on_cost(ones(2, 3), ones(5, 4)), "a (2,)", "b (5,)", "equal sizes"),
    (lambda: on_cost(ones(3, device="meta")), "a is on", "meta", ".to(device)"),
    (lambda: on_cost(reg=0), "reg", "0", "positive"),
    (lambda: on_cost(reg=float("nan")), "reg", "nan", "finite"),
    (lambda: on_cost(reg="1"), "reg", "str", "number"),
    (lambda: on_cost(n_iter=0), "n_iter", "0", "1 or more"),
    (lambda: on_cost(n_iter=2.5), "n_iter", "2.5", "whole"),
    (lambda: on_cost(tol=-1), "tol", "-1", ">= 0"),
    (lambda: on_cost(unbalanced=0), "unbalanced", "0", "positive"),
    (lambda: on_cost(unbalanced=True), "unbalanced", "True", "rho"),
    (lambda: on_cost(unbalanced=(1, 2, 3)), "unbalanced", "(1, 2, 3)", "pair"),
    (lambda: on_cost(engine="gpu"), "engine", "'gpu'", "'torch'"),
    (lambda: on_cost(check=True), "check", "True", "'raise'"),
    (lambda: on_cost(init=ones(4)), "init", "Tensor", "(f, g)"),
    (lambda: on_cost(init=(ones(4), ones(3))), "init", "(4,) and (3,)", "(3,) and (4,)"),
    (lambda: on_cost(ones(2, 3), init=(ones(5, 3), ones(5, 4))), "init", "(5,)", "equal sizes"),
    (lambda: on_cost().apply(ones(2, 4)), "values", "(2, 4)", "values[..., None]"),
    (lambda: divergence(ones(3, 4), reg=1.0), "cost", "(3, 4)", "square"),
    (lambda: PointCloud(ones(3), ones(3, 1)), "x", "(3,)", "x[..., None]"),
    (lambda: PointCloud(ones(3, 2), ones(3, 5)), "y has", "5", "one space"),
    (lambda: PointCloud(ones(3, 2), ones(3, 2), "l2"), "metric", "'l2'", "euclidean"),
    (
        lambda: solve(PointCloud(ones(3, 2), ones(4, 2), lambda x, y: x), reg=1.0),
        "metric",
        "(3, 2)",
        "3, 4",
    ),
    (lambda: Grid((3, 0)), "shape", "(3, 0)", "positive"),
    (lambda: Grid((3, 3), (1, 2, 3)), "spacing", "(1, 2, 3)", "2 axes"),
    (lambda: solve(Grid((2, 3)), ones(6), reg=1.0), "a", "(6,)", "(..., 2, 3)"),
    (lambda: otbatch.sinkhorn2(ones(3), ones(2, 4), ones(3, 4), 1.0), "b", "(2, 4)", "a[None]"),
    (
        lambda: otbatch.sinkhorn2([], [], ones(3, 4), 1.0, "fast"),
        "method",
        "'fast'",
        "sinkhorn_log",
    ),
    (lambda: SinkhornLoss(ones(3, 3), 1.0, reduction="avg"), "reduction", "'avg'", "'mean'"),
    (
        lambda: SinkhornLoss(ones(3, 3), 1.0, unbalanced=1.0),
        "objective",
        "'linear'",
        "'regularized'",
    ),
    (lambda: SinkhornLoss(ones(3, 3), 1.0, max_iter=5), "max_iter", "not an option", "n_iter"),
    (lambda: SinkhornLoss(ones(3, 3), 1.0)(ones(3, 2), ones(2, 3)), "input", "(3, 2)", "bins last"),
    (
        lambda: SinkhornLoss(ones(3, 3), 1.0)(ones(2, 3), ones(2, 3).long()),
        "target",
        "(2, 3)",
        ".float()",
    ),
    (lambda: PointCloudLoss(1.0)([ones(3, 2), ones(3, 1)], ones(3, 2)), "x", "(3, 1)", "one d"),
    (lambda: PointCloudLoss(1.0)([ones(3, 2)], ones(3, 2), [ones(2)]), "a", "(2,)", "(3,)"),
]


@pytest.mark.parametrize(("call", "argument", "arrived", "remedy"), MISTAKES)
def test_message(call, argument, arrived, remedy):
    pattern = r"\b" + ".*".join(map(re.escape, (argument, arrived, remedy)))
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()


def test_a_missing_engine_names_its_extra_and_auto_does_without():
    with mock.patch.dict(otbatch.routing.engines.INSTALLED, numba=False):
        with pytest.raises(ImportError, match="'cpu' extra"):
            on_cost(engine="numba")
        assert on_cost().linear.item() == pytest.approx(1.0)
