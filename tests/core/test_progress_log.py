"""A long solve logs its progress. The tests make every loop long, by a period of 0."""

import logging
import re

import pytest
import torch

import otbatch
from otbatch import Grid, PointCloud, solve
from otbatch.core import progress_log

from ..helpers import Operations, close, simplex, small_working_set

LINE = re.compile(r"(.+), after \d+ s: iteration (\d+), error (\S+), (\d+) of (\d+) samples left")


@pytest.fixture
def no_wait(monkeypatch):
    monkeypatch.setattr(progress_log, "PERIOD", 0)


@pytest.fixture
def figures(no_wait, caplog):
    """Gives the iteration, the error and the samples left of each line that a task has logged."""
    caplog.set_level(logging.INFO, "otbatch")

    def of(task):
        lines = filter(None, map(LINE.fullmatch, caplog.messages))
        return [(int(line[2]), float(line[3]), int(line[4])) for line in lines if line[1] == task]

    return of


@pytest.mark.parametrize("name", ["torch", "reference"])
def test_the_last_line_agrees_with_the_solution(figures, iterative, name):
    solution = solve(torch.rand(3, 9, 9), reg=0.05, n_iter=12, tol=0, engine=name)
    assert figures("Sinkhorn")[-1] == (12, pytest.approx(solution.error.max().item(), 0.1), 3)


def test_the_samples_of_later_chunks_are_left(figures, iterative):
    with small_working_set(2000):
        solve(torch.rand(9, 9, 9), reg=0.5, engine="torch")
    left = [own for *_, own in figures("Sinkhorn")]
    assert left == sorted(left, reverse=True)
    assert left[0] == 9 and 6 in left and left[-1] <= 3


def test_a_large_sample_logs_from_inside_its_kernel(figures, numba):
    cost, options = torch.rand(2100, 2100).mul(torch.arange(2100) / 99), {"reg": 1e-3, "tol": 0}
    solve(cost, n_iter=140, **options)
    iterations, errors, left = zip(*figures("Computing the losses"), strict=True)
    assert 0 < iterations[0] < iterations[1] < 140
    assert errors[0] > errors[-1] > 0
    assert set(left) == {1}


def test_a_long_batch_counts_down(figures, numba):
    solve(torch.rand(100, 100), simplex(400, 100), reg=0.1, tol=0, n_iter=500)
    left = [own for *_, own in figures("Computing the losses")]
    assert left == sorted(left, reverse=True)
    assert 400 >= left[0] > 200 > left[-1]


@pytest.mark.parametrize(
    ("task", "call"),
    [
        ("Barycenters", lambda: otbatch.barycenter(Grid(9), simplex(2, 3, 9), reg=1.0)),
        ("Gromov-Wasserstein", lambda: otbatch.gromov(*torch.rand(2, 2, 6, 6), reg=0.1)),
        (
            "Conjugate gradients",
            lambda: torch.func.grad(lambda cost: solve(cost, reg=0.1, engine="torch").linear.sum())(
                torch.rand(2, 30, 30)
            ),
        ),
    ],
)
def test_the_other_loops(figures, iterative, task, call):
    call()
    (iteration, error, left), *later = figures(task)
    assert (iteration, left) == (1, 2)
    assert min(own for _, own, _ in later) < error / 10


def test_a_quick_solve_is_silent_and_no_handler_is_installed(caplog, engine):
    caplog.set_level(logging.INFO, "otbatch")
    solve(torch.rand(4, 4), reg=1.0, engine=engine)
    assert [record for record in caplog.records if record.levelno == logging.INFO] == []
    assert logging.getLogger("otbatch").handlers == []


@pytest.mark.parametrize(
    ("level", "options"),
    [(logging.WARNING, {}), (logging.INFO, {"tol": 0, "check": "ignore", "n_iter": 30})],
    ids=["nobody listens", "no reads"],
)
def test_a_line_that_may_not_read_adds_no_operation(monkeypatch, caplog, level, options):
    cost, names = torch.rand(2, 6, 6), []
    caplog.set_level(level, "otbatch")
    for period in (1e9, 0):
        monkeypatch.setattr(progress_log, "PERIOD", period)
        with Operations() as operations:
            solve(cost, reg=0.1, engine="torch", **options)
        names.append(operations.names)
    assert names[0] == names[1]
    assert ("iteration 30, 2 of 2 samples left" in caplog.text) == (level == logging.INFO)


def test_the_reference_engine_logs_under_vmap(figures, caplog):
    torch.vmap(lambda cost: solve(cost, reg=1.0, n_iter=3, engine="reference").f)(
        torch.rand(2, 3, 3)
    )
    assert "iteration 3" in caplog.text


DROP_INS = {
    "sinkhorn2": lambda x, y, **options: otbatch.sinkhorn2([], [], x @ y.T, 0.5, **options),
    "sinkhorn": lambda x, y, **options: otbatch.sinkhorn([], [], x @ y.T, 0.5, **options),
    "unbalanced": lambda x, y, **own: otbatch.sinkhorn_unbalanced2([], [], x @ y.T, 0.5, 1, **own),
    "SamplesLoss": lambda x, y, **options: otbatch.SamplesLoss(blur=0.5, **options)(x, y),
}


@pytest.mark.parametrize("name", DROP_INS)
def test_verbose_prints_the_lines_of_its_own_call(no_wait, capsys, name):
    x, y = torch.rand(2, 5, 2)
    DROP_INS[name](x, y, verbose=True, engine="torch")
    assert LINE.match(capsys.readouterr().out)
    DROP_INS[name](x, y, engine="torch")
    solve(PointCloud(x, y), reg=0.5, engine="torch")
    assert capsys.readouterr().out == ""


def test_a_verbose_module_compiles():
    loss, points = otbatch.SamplesLoss(blur=0.5, verbose=True, engine="torch"), torch.rand(2, 5, 2)
    close(torch.compile(loss, fullgraph=True, backend="eager")(*points), loss(*points))
