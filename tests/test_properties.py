"""Seeded random problems, many of them hard. ``--problems 10000 -s`` is the long run."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from otbatch import solve

from .helpers import close

BATCH = 50
FIELDS = ("linear", "regularized")
WEIGHTS = ("uniform", "random", "tiny", "sparse", "one-hot", "bump")
COSTS = ("random", "cloud", "line", "near permutation")


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def make_weights(random, kind, size):
    weights = random.random(size) + 1e-3
    if kind == "uniform":
        weights = np.ones(size)
    elif kind == "tiny":
        weights = 10 ** (-30 * random.random(size) ** 2)
    elif kind == "sparse":
        weights *= (random.random(size) < 0.4) | (weights == weights.max())
    elif kind == "one-hot":
        weights = 1.0 * (weights == weights.max())
    elif kind == "bump":  # on a line, two of these are far apart
        exponent = -300 * (np.linspace(0, 1, size) - random.random()) ** 2
        weights = np.exp(exponent - exponent.max()) + 1e-30
    return weights / weights.sum()


def make_sample(random, kind, n, m):
    """A cost of range 1, and weights."""
    kinds = random.choice(WEIGHTS, 2)
    x, y = np.split(random.random((n + m, random.integers(1, 4))), [n])
    if kind == "line":
        x, y = np.linspace(0, 1, n)[:, None], np.linspace(0, 1, m)[:, None]
    elif kind == "near permutation":
        y, kinds = random.permutation(x) + 0.03 * random.normal(size=x.shape), ["uniform"] * 2
    cost = random.random((n, m)) if kind == "random" else ((x[:, None] - y) ** 2).sum(-1)
    return cost / np.ptp(cost), make_weights(random, kinds[0], n), make_weights(random, kinds[1], m)


@st.composite
def batches(draw, kinds=COSTS, size=BATCH, largest_ratio=1e5):
    """``cost, a, b, reg`` in float64, of values that float32 holds exactly."""
    kind, n = draw(st.sampled_from(kinds)), draw(st.integers(2, 40))
    m = n if kind == "near permutation" else draw(st.integers(1, 40))
    random = np.random.default_rng([draw(st.integers(0, 2**32)), n, m])
    samples = zip(*(make_sample(random, kind, n, m) for _ in range(size)), strict=True)
    reg = largest_ratio ** -random.random(size)
    cost, a, b, reg = (torch.tensor(np.array(t)).float().double() for t in (*samples, reg))
    return cost, a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True), reg


def run(cost, a, b, reg, **options):
    """The solution, and for each loss its value and three gradients."""
    leaves = [t.clone().requires_grad_() for t in (cost, a, b)]
    solution = solve(*leaves, reg=reg, check="ignore", **options)
    losses = [getattr(solution, field) for field in FIELDS]
    return solution, [
        (t.detach(), *torch.autograd.grad(t.sum(), leaves, retain_graph=True)) for t in losses
    ]


def truth(cost, a, b, reg):
    """The same from first principles, given a plan whose marginals prove it optimal."""
    options = {"tol": 1e-12, "n_iter": 3000, "engine": "auto", "check": "ignore"}
    solution = solve(cost, a, b, reg=reg, **options)
    if not solution.converged.all():  # follow the exact solution down from a large reg
        for power in range(7, -1, -1):
            solution = solve(cost, a, b, reg=reg * 3**power, init=solution, **options)
    f, g, eps = solution.f, solution.g, reg[:, None, None]
    log = (f[:, :, None] + g[:, None] - cost) / eps
    rows, columns = (log + b.log()[:, None]).exp(), (log + a.log()[:, :, None]).exp().mT
    plan = a[:, :, None] * rows
    assert (plan.sum(1) - b).abs().sum(-1).max() < 2e-9
    assert (rows.sum(-1) - 1).abs().max() < 1e-9

    # u = f + reg du and v = g + reg dv solve the adjoint system, each row divided by its weight.
    rows, columns = (t / t.sum(-1, keepdim=True) for t in (rows, columns))
    s, t = -(rows * log).sum(-1, keepdim=True), -(columns * log.mT).sum(-1, keepdim=True)
    system = (1 + 1e-13) * torch.eye(b.shape[1]) - columns @ rows + b[:, None]
    dv = torch.linalg.solve(system, t - columns @ s)
    du = s - rows @ dv

    def in_weights(u, v):
        mean = (b * v).sum(-1, keepdim=True)
        return u + mean, v - mean

    linear = (plan * cost).sum((1, 2)), plan * (1 + du + dv.mT + log)
    linear += in_weights(f + (eps * du)[..., 0], g + (eps * dv)[..., 0])
    regularized = linear[0] + reg * (plan * log).sum((1, 2)), plan, *in_weights(f, g)
    return [linear, regularized]


def gradient_errors(actual, expected):
    """(loss, input, sample). A weight gradient below a hundredth of the range counts as that."""
    return torch.stack([
        torch.stack([
            (own - true).flatten(1).norm(dim=1) / true.flatten(1).norm(dim=1).clamp_min(1e-2)
            for own, true in zip(results[1:], truths[1:], strict=True)
        ])
        for results, truths in zip(actual, expected, strict=True)
    ])  # fmt: skip


def sensitivity(problem, expected, actual, plan, tol):
    """How far the true gradients move when the weights change by at most ``tol`` in the L1 norm.

    It tries a few changes, so it is a lower bound. A gradient in the weights is most sensitive to
    a change along its own error.
    """
    cost, a, b, reg = problem
    drift = plan.sum(1) / plan.sum((1, 2))[:, None] - b
    errors = [own[3] - true[3] for own, true in zip(actual, expected, strict=True)]
    nearby = [(a + tol / 2 * (1 / a.shape[1] - a), b), (a, b + tol / 2 * (1 / b.shape[1] - b))]
    for change in (drift, *errors):
        change = change - change.mean(-1, keepdim=True)
        change = change * (tol / change.abs().sum(-1, keepdim=True).clamp_min(1e-300))
        nearby += [(a, normalize((b + t).clamp_min(0), 1)) for t in (change, -change)]
    moves = [gradient_errors(truth(cost, *weights, reg), expected) for weights in nearby]
    return torch.stack(moves).amax(0)


def check_claims(problem, expected, engine, dtype, tally):
    solution, actual = run(*(t.to(dtype) for t in problem[:3]), problem[3], engine=engine)
    claimed = solution.converged
    for results, truths in zip(actual, expected, strict=True):
        assert ((results[0] - truths[0]).abs() <= 1e-3)[claimed].all()
    wrong = ~(gradient_errors(actual, expected) <= 1e-2) & claimed
    suspects = wrong.any(0).any(0)
    if suspects.any():
        subset = [[[t[suspects] for t in own] for own in both] for both in (expected, actual)]
        plan = solution.plan.detach()[suspects].double()
        tol = 1e-4 if dtype == torch.float32 else 1e-9
        moves = sensitivity([t[suspects] for t in problem], *subset, plan, tol)
        unexcused = wrong[..., suspects] & (moves <= 1e-2)
        assert not unexcused.any(), (engine, dtype, unexcused.nonzero().tolist())
    moderate = problem[3] >= 1e-4
    for name, counted in (
        ("problems", claimed | True),
        ("converged", claimed),
        ("up to 1e4", moderate),
        ("converged up to 1e4", claimed & moderate),
        ("exempt", suspects),
        ("exempt in the cost", wrong[:, 0].any(0)),
    ):
        tally[name] += int(counted.sum())


@pytest.mark.parametrize("kind", COSTS)
def test_no_sample_claims_convergence_wrongly(request, device, kind):
    engines = ["torch", "auto"] if device.type == "cpu" else ["torch", "triton"]
    tallies = {(e, dtype): Counter() for e in engines for dtype in (torch.float32, torch.float64)}

    problems = request.config.getoption("problems") // len(COSTS)
    size = max(BATCH, problems // 10)

    @seeded(-(-problems // size))
    @given(batches([kind], size))
    def check(problem):
        expected = truth(*problem)
        for (engine, dtype), tally in tallies.items():
            check_claims(problem, expected, engine, dtype, tally)

    check()
    for key, tally in tallies.items():
        print(kind, *key, dict(tally))
        assert tally["converged up to 1e4"] >= 0.99 * tally["up to 1e4"] > 0


@seeded(2)
@given(batches())
def test_the_reference_never_claims_convergence_wrongly(problem):
    tally = Counter()
    check_claims(problem, truth(*problem), "reference", torch.float64, tally)
    assert tally["converged"] > 0


@seeded(8)
@given(
    problem=batches(size=4, largest_ratio=30), shift=st.floats(-50, 50), scale=st.floats(1e-3, 1e3)
)
def test_invariances(engine, problem, shift, scale):
    cost, a, b, reg = problem
    rows, columns = torch.randperm(a.shape[1]), torch.randperm(b.shape[1])

    def solved(cost, a, b, reg=reg):
        return solve(cost, a, b, reg=reg, engine=engine, n_iter=5000, tol=1e-8)

    base, pad = solved(cost, a, b), torch.nn.functional.pad
    permuted = solved(cost[:, rows][:, :, columns], a[:, rows], b[:, columns])
    close(permuted.plan, base.plan[:, rows][:, :, columns], 1e-6)
    close(solved(cost.mT, b, a).plan, base.plan.mT, 1e-6)
    padded = solved(pad(cost, (1, 2, 3, 0), value=torch.nan), pad(a, (3, 0)), pad(b, (1, 2)))
    close(padded.plan, pad(base.plan, (1, 2, 3, 0)), 1e-6)
    moved = solved(scale * (cost + shift), a, b, scale * reg)
    for field in FIELDS:
        close(getattr(moved, field) / scale - shift, getattr(base, field), 1e-6)
    close(solved(cost[2], a[2], b[2], reg[2]).plan, base.plan[2], 1e-6)
