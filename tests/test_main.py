"""``python -m otbatch`` describes the installation, and checks its engines."""

from unittest import mock

import pytest
import torch

import otbatch
from otbatch import __main__ as command

pytestmark = pytest.mark.cpu


def run(capsys):
    with mock.patch("sys.argv", ["otbatch"]), pytest.raises(SystemExit) as exit:
        command.main()
    return exit.value.code, capsys.readouterr().out


def test_it_prints_what_a_bug_report_needs(capsys, numba):
    from otbatch.kernels.numba import cache

    code, text = run(capsys)
    assert code == 0
    assert f"otbatch {otbatch.__version__}" in text and f"torch {torch.__version__[:4]}" in text
    assert str(cache.folders()[0]) in text
    assert "torch on cpu: ok" in text and "numba on cpu: ok" in text


def test_a_missing_engine_is_no_failure(capsys):
    with mock.patch.dict(command.INSTALLED, numba=False):
        code, text = run(capsys)
    assert code == 0 and "numba on cpu: not installed" in text


@pytest.mark.parametrize("reg", [0.11, -1.0], ids=["a wrong result", "an error"])
def test_a_broken_engine_fails_the_check(capsys, reg):
    def solve(cost, **options):
        wrong = {"reg": reg} if options["engine"] == "torch" else {}
        return otbatch.solve(cost, **options | wrong)

    with mock.patch.object(command, "solve", solve):
        code, text = run(capsys)
    assert code == 1 and "torch on cpu: FAILED" in text
