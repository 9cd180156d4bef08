"""How the CPU kernels are compiled, and what happens if they cannot be."""

import shutil
from pathlib import Path

import pytest

import otbatch

from ..helpers import python

pytestmark = pytest.mark.cpu


@pytest.mark.sampled(0)
def test_compilation_is_announced_once_and_cached_until_any_source_changes(numba, tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(otbatch.__file__).parent, tmp_path / "otbatch", ignore=ignored)
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import torch, otbatch
solution = otbatch.solve((1 - torch.eye(3)).requires_grad_(), reg=1e-4)
print(solution.n_iter.item(), flush=True)
"""
    first, second = (python(code + "solution.linear.backward()") for _ in range(2))
    assert [done.stderr.count("compiling") for done in (first, second)] == [1, 0]
    with (package / "algorithm" / "schedule.py").open("a") as schedule:
        schedule.write("FAR_GAP = 1e9\n")  # so the solve anneals, in more sweeps
    assert int(python(code).stdout) > int(first.stdout)


BROKEN_NUMBA = {
    "no JIT": "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'",
    "no compiler": "import numba; numba.core.dispatcher.Dispatcher.compile = lambda *_: 1 / 0",
}


@pytest.mark.parametrize("fault", BROKEN_NUMBA)
def test_auto_warns_once_and_uses_torch_if_numba_cannot_compile(numba, fault):
    done = python(f"""
import warnings, torch, otbatch
{BROKEN_NUMBA[fault]}
warnings.simplefilter("always")
cost = torch.ones(3, 3, requires_grad=True)
for _ in range(2):
    loss = otbatch.solve(cost, reg=1.0).linear
    loss.backward()
print(round(loss.item(), 4), round(cost.grad.sum().item(), 4))
try:
    otbatch.solve(cost, reg=1.0, engine="numba")
except RuntimeError as error:
    print("numba" in str(error).lower())
""")
    assert done.stderr.count("UserWarning: engine=") == 1
    assert done.stdout.split() == ["1.0", "2.0", "True"]


def test_kernels_work_with_nowhere_to_cache_and_no_undocumented_options(numba):
    done = python("""
import tempfile, numba, torch, otbatch
from unittest import mock
with mock.patch.object(numba.core.cpu, "CPUTargetOptions", object), mock.patch.object(
    tempfile, "TemporaryFile", side_effect=PermissionError  # how Numba probes a folder
):
    from otbatch.kernels.numba import jit
assert "_nrt" not in jit._ROUTINE
print(otbatch.solve(torch.ones(3, 3), reg=1.0, engine="numba").linear.item())
""")
    assert "compiling" in done.stderr
    assert float(done.stdout) == pytest.approx(1.0)
