"""Each warning names the one cause that applies, and its remedy."""

import math
import warnings

import pytest
import torch
from torch.func import vmap

import otbatch
from otbatch import OTWarning, PointCloud, SamplesLoss, SinkhornLoss, Status, solve

from ..helpers import close, simplex

NAN, INF = math.nan, math.inf


def reports_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [w.message for w in caught if w.category is OTWarning]


def spoiled(tensor, value, index=0):
    """A batch of two, whose second sample has this value at the index."""
    batch = torch.stack([tensor, tensor])
    batch[1][index] = value
    return batch


def line(size=4):
    return (torch.arange(size)[:, None] - torch.arange(size)).abs() / 4


def even(size=4):
    return torch.full((size,), 1 / size)


def points():
    return torch.rand(4, 2)


def crowded(value):
    """Three rows can reach only the first column, or else pay this value."""
    return spoiled(line(), value, (slice(3), slice(1, None)))


def pair(first, second):
    return torch.tensor([first, second])


SOLVER = {
    "reg (or": lambda **o: solve(line(), reg=pair(0.5, -0.5), **o),
    "NaN or infinite weight": lambda **o: solve(line(), None, spoiled(even(), INF), reg=0.5, **o),
    "negative weight": lambda **o: solve(line(), spoiled(even(), -0.1), reg=0.5, **o),
    "NaN or -inf cost": lambda **o: solve(spoiled(line(), -INF, (0, 1)), reg=0.5, **o),
    "a point with mass": lambda **o: solve(
        PointCloud(spoiled(points(), NAN), points()), reg=0.5, **o
    ),
    "asymmetric": lambda **o: otbatch.divergence(spoiled(line(), 9, (0, 1)), reg=0.5, **o),
    "partial is negative": lambda **o: solve(line(), reg=0.5, partial=pair(0.5, -0.5), **o),
    "a negative weight": lambda **o: solve(
        line(), spoiled(even(), -0.1), reg=0.5, partial=0.3, **o
    ),
    "partial is more": lambda **o: solve(line(), reg=0.5, partial=pair(0.5, 1.5), **o),
    "all infinite": lambda **o: solve(spoiled(line(), INF), reg=0.5, **o),
    "constraint is hard": lambda **o: solve(
        line(), None, spoiled(even(), 0, slice(None)), reg=0.5, unbalanced=(INF, 1.0), **o
    ),
    "Lower partial": lambda **o: solve(crowded(INF), reg=0.5, partial=0.9, **o),
    "no mass": lambda **o: solve(line(), spoiled(even(), 0, slice(None)), reg=0.5, **o),
    "different masses": lambda **o: solve(line(), spoiled(even(), 1), reg=0.5, **o),
    "leave no plan": lambda **o: solve(crowded(INF), reg=0.5, **o),
    "Raise n_iter": lambda **o: solve(
        spoiled(0 * line(), line(), slice(None)), simplex(4), reg=0.01, n_iter=5, **o
    ),
}


def gromov(cost=None, a=None, reg=0.5, **options):
    return otbatch.gromov(line() if cost is None else cost, line(), a, reg=reg, **options)


def barycenter(cost=None, histograms=None, weights=None, reg=0.5, **options):
    histograms = simplex(2, 4) if histograms is None else histograms
    cost = line() if cost is None else cost
    return otbatch.barycenter(cost, histograms, weights, reg=reg, **options)


def kernel_loss(a=None, x=None, blur=0.5):
    x = torch.rand(2, 4, 2) if x is None else x
    return SamplesLoss("gaussian", blur=blur)(a, x, None, torch.rand(2, 4, 2))


OTHERS = [
    ("too large against reg", lambda: solve(crowded(1e20), reg=0.5)),
    ("cost_x or cost_y", lambda: gromov(spoiled(line(), INF, (0, 1)))),
    ("too large to square", lambda: gromov(spoiled(line(), 1e200, (0, 1)))),
    ("may leave no plan", lambda: barycenter(spoiled(line(), INF, torch.eye(4) == 0), n_iter=500)),
    ("+inf score", lambda: otbatch.normalize(spoiled(line(), INF, (0, 1)), n_iter=None)),
    ("alpha", lambda: gromov(cross=line(), alpha=pair(0.5, 1.5))),
    ("init", lambda: gromov(init=spoiled(torch.ones(4, 4), -1))),
    ("-inf in cross", lambda: gromov(cross=spoiled(line(), NAN))),
    ("all infinite", lambda: gromov(cross=spoiled(line(), INF))),
    ("negative weight", lambda: gromov(a=spoiled(even(), -0.1))),
    ("reg is not", lambda: gromov(reg=pair(0.5, 0.0))),
    ("reg is not", lambda: barycenter(reg=pair(0.5, NAN))),
    ("entry in weights", lambda: barycenter(weights=spoiled(even(2), -1))),
    ("infinite histogram", lambda: barycenter(histograms=spoiled(simplex(2, 4), NAN))),
    ("negative bin", lambda: barycenter(histograms=spoiled(simplex(2, 4), -0.1, (0, 0)))),
    ("NaN or -inf cost", lambda: barycenter(spoiled(line(), NAN))),
    ("asymmetric", lambda: barycenter(spoiled(line(), 9, (0, 1)))),
    ("All the weights", lambda: barycenter(weights=spoiled(even(2), 0, slice(None)))),
    ("histogram without mass", lambda: barycenter(histograms=spoiled(simplex(2, 4), 0))),
    ("blur is not", lambda: kernel_loss(blur=pair(0.5, -1.0).view(2, 1, 1))),
    ("NaN or infinite weight", lambda: kernel_loss(a=spoiled(-even(), NAN))),
    ("a point with mass", lambda: kernel_loss(a=-even().expand(2, 4), x=spoiled(points(), NAN))),
]
EXACT = [
    ("negative weight", lambda: otbatch.exact(line(), spoiled(even(), -0.1))),
    ("NaN or -inf cost", lambda: otbatch.assign(spoiled(line(), NAN))),
    ("a point with mass", lambda: otbatch.exact(PointCloud(spoiled(points(), INF), points()))),
    ("leave no plan", lambda: otbatch.exact(crowded(INF))),
]


def check_only_report(call, words):
    (report,) = reports_of(call)
    assert words in str(report) and str(report).startswith(f"{report.status.name}: ")
    assert report.samples == [(1,)]


@pytest.mark.parametrize("words", SOLVER)
def test_the_solver_names_the_cause(words, engine):
    check_only_report(lambda: SOLVER[words](engine=engine), words)


@pytest.mark.parametrize(("words", "call"), OTHERS)
def test_the_other_calls_name_the_cause(words, call):
    check_only_report(call, words)


@pytest.mark.parametrize(("words", "call"), EXACT)
def test_exact_transport_names_the_cause(words, call, numba):
    check_only_report(call, words)


@pytest.mark.parametrize(
    "options", [{}, {"normalize": True}, {"objective": "divergence"}, {"partial": 0.5}], ids=str
)
def test_a_class_index_out_of_range_is_told_from_nan_logits(options):
    loss = SinkhornLoss(line(), 0.5, from_logits=True, **options)
    check_only_report(lambda: loss(torch.zeros(2, 4), torch.tensor([0, 4])), "class index")
    logits = spoiled(torch.zeros(4), NAN)
    check_only_report(lambda: loss(logits, torch.tensor([0, 3])), "NaN or infinite weight")


@pytest.mark.parametrize("mapped", [False, True])
def test_each_sample_is_listed_under_its_own_cause(mapped):
    cost, a, reg = line().repeat(4, 1, 1), even().repeat(4, 1), torch.full((4,), 0.5)
    reg[0], a[2, 0], cost[3, 0, 0] = 0, -1, NAN

    def loss(cost, a, reg):
        return solve(cost, a, reg=reg).linear

    reports = reports_of(lambda: (vmap(loss) if mapped else loss)(cost, a, reg))
    assert [report.samples for report in reports] == [[(0,)], [(2,)], [(3,)]]
    assert {report.status for report in reports} == {Status.INVALID}
    assert len({str(report) for report in reports}) == 3


def test_a_slow_sample_with_forbidden_pairs_is_not_said_to_lack_a_plan():
    """A triangle leaves only the diagonal, which the textbook loop nears too slowly."""
    cost = spoiled(line(), INF, torch.ones(4, 4, dtype=torch.bool).tril(-1))
    check_only_report(lambda: solve(cost, reg=0.5, engine="reference"), "Raise n_iter")


def test_a_bad_space_without_mass_is_invalid_and_spares_a_shared_gradient():
    shared, b = line().requires_grad_(), spoiled(even(), 0, slice(None))
    result = otbatch.gromov(spoiled(line(), NAN, (0, 1)), shared, None, b, reg=0.5, check="ignore")
    assert result.status.tolist() == [0, Status.INVALID]
    alone = otbatch.gromov(line(), shared, reg=0.5).regularized
    close(*(torch.autograd.grad(loss, shared)[0] for loss in (result.regularized[0], alone)), 1e-6)


def test_class_indices_as_floats_are_told_to_be_integers():
    with pytest.raises(ValueError, match=r"target\.long\(\)"):
        SinkhornLoss(line(), 0.5)(simplex(3, 4), torch.tensor([0.0, 1.0, 2.0]))
