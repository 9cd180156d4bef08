"""Seeded random problems. ``-m "" --problems 20000 -rP`` is the long run, with its counts.

With ``-n 2`` that takes about 30 minutes. The problems are dense costs, masks up to 3e38, blocks,
clouds with outliers, streamed clouds, grids, nearly equal sides, counts, and clusters whose masses
differ by more than ``tol``. They have up to a few hundred bins a side, and weights down to 1e-30.
``range(C) / reg`` goes up to 1e5 for plain dense costs and to 1e4 for the rest, not counting masks
and outliers. A third are unbalanced, with ``rho`` from 1e-4 to 1e8 and at most ``1e10 reg``.

``truth`` is a separate Newton solver, which certifies its marginals to 1e-11. ``claims`` has the
bounds that a converged sample must meet.
"""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from otbatch import solve

from ..helpers import close, without_bursts
from .claims import LOSSES, check_claims, check_divergence, true_divergence, truth_of
from .problems import KINDS, make_problems

SMALL, LARGE = (2, 40), (100, 300)  # bins on a side

# These kinds take longest to solve and to certify. The others share the rest equally.
SLOW_SHARES = {"streamed": 0.01, "near permutation": 0.04, "grids": 0.05, "paid blocks": 0.08}


def share_of(kind, total):
    """How many of the problems are of this kind."""
    share = SLOW_SHARES.get(kind, (1 - sum(SLOW_SHARES.values())) / (len(KINDS) - len(SLOW_SHARES)))
    return max(10, math.ceil(share * total))


def engines(device):
    """A name and an engine for each way to solve, which is in force until the next is yielded."""
    yield "torch", "torch"
    with without_bursts():
        yield "iterative", "torch"
    tuned = "auto" if device.type == "cpu" else "triton"
    yield tuned, tuned


def batches(kind, count):
    """``count`` problems. Every third batch is unbalanced, and every fifth is large."""
    size, index = (3 if kind == "streamed" else max(5, min(60, count // 5))), 0
    while count > 0:
        random = np.random.default_rng([KINDS.index(kind), index])
        large, unbalanced = index % 5 == 3, index % 3 == 1
        samples = min(count, max(1, size // 15) if large else size)
        ratio = 1e5 if kind in ("random", "line", "near permutation") else 1e4
        sizes = LARGE if large else SMALL
        yield index, make_problems(random, kind, samples, sizes, unbalanced, ratio)
        count, index = count - samples, index + 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_for(kind=["streamed", "nearly equal", "near permutation"])
def test_no_sample_claims_convergence_wrongly(request, device, kind):
    tallies, faults, streamed = defaultdict(Counter), [], kind == "streamed"
    for index, problems in batches(kind, share_of(kind, request.config.getoption("problems"))):
        truth = truth_of(problems)
        for dtype in (torch.float64, torch.float32):
            for name, engine in engines(device):
                counts, broken = check_claims(problems, truth, engine, dtype, streamed)
                tallies[name, dtype, "balanced" if problems.balanced else "unbalanced"] += counts
                faults += [(index, name, dtype, *fault) for fault in broken.items()]

    for key, tally in tallies.items():
        print(kind, *key, dict(tally))
    assert not faults, "\n".join(map(str, faults))
    assert len(tallies) == 12
    for tally in tallies.values():
        assert tally["converged"] >= 0.99 * tally["problems"] > 0


@pytest.mark.cpu
@pytest.mark.parametrize("index", [12, 15])
def test_large_float32_clouds_whose_plan_splits_get_their_gradients(index, numba):
    """Each of these batches has a far pair of points with equal weights."""
    problems = dict(batches("streamed", 50))[index]
    assert problems.blocks_a.any()
    counts, broken = check_claims(problems, truth_of(problems), "auto", torch.float32, True)
    assert counts["converged"] == counts["problems"] and not broken


@pytest.mark.parametrize("kind", ["nearly equal", "counts", "clusters"])
@pytest.mark.slow_for(kind="nearly equal")
def test_no_divergence_is_wrong(request, device, kind):
    faults, checked, reported = [], 0, Counter()
    for index, problems in batches(kind, share_of(kind, request.config.getoption("problems") // 2)):
        if problems.form == "dense":
            continue
        if not problems.balanced:  # a divergence has the same rho on both sides
            problems = problems._replace(rho=(min(problems.rho),) * 2)
        truth, checked = true_divergence(problems), checked + len(problems.a)
        for dtype in (torch.float64, torch.float32):
            for name, engine in engines(device):
                inaccurate, broken = check_divergence(problems, truth, engine, dtype)
                reported[name, dtype] += inaccurate
                faults += [(index, name, dtype, *fault) for fault in broken.items()]
    print(kind, "divergences:", checked, "reported:", dict(reported))
    assert max(reported.values()) <= 0.01 * checked > 0
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.parametrize("kind", ["random", "masks", "paid blocks", "outliers"])
@pytest.mark.parametrize("unbalanced", [False, True])
@pytest.mark.slow
def test_the_reference_never_claims_convergence_wrongly(kind, unbalanced):
    random = np.random.default_rng(KINDS.index(kind))
    problems = make_problems(random, kind, 20, (2, 20), unbalanced, largest_ratio=1e3)
    # Textbook iterations need some rho / reg steps to find the mass, and would claim nothing.
    problems = problems._replace(
        rho=tuple(min(r, 1.0) if r < math.inf else r for r in problems.rho)
    )
    counts, broken = check_claims(problems, truth_of(problems), "reference", torch.float64)
    assert not broken
    assert counts["converged"] > 0


def test_the_checks_catch_a_slightly_wrong_answer():
    problems = make_problems(np.random.default_rng(0), "clouds", 10, SMALL, largest_ratio=100)
    truth_at_other_reg = truth_of(problems._replace(reg=1.5 * problems.reg))
    _, broken = check_claims(problems, truth_at_other_reg, "auto", torch.float64)
    assert {"linear is off", "the gradient of plan in the cost is off"} <= broken.keys()


@settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    kind=st.sampled_from(["random", "line", "near permutation"]),
    seed=st.integers(0, 2**32),
    shift=st.floats(-50, 50),
    scale=st.floats(1e-3, 1e3),
)
@pytest.mark.slow_for(engine="reference")
def test_invariances(engine, kind, seed, shift, scale):
    problems = make_problems(np.random.default_rng(seed), kind, 4, SMALL, largest_ratio=30)
    (cost,), a, b, reg = problems.geometry, problems.a, problems.b, problems.reg
    a, b = (weights / weights.sum(-1, keepdim=True) for weights in (a, b))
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
    for field in LOSSES:
        close(getattr(moved, field) / scale - shift, getattr(base, field), 1e-6)
    close(solved(cost[2], a[2], b[2], reg[2]).plan, base.plan[2], 1e-6)
