"""How the CPU kernels are compiled, and what happens if they cannot be."""

import importlib.util
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import otbatch
from otbatch.algorithm import potentials
from otbatch.kernels.base import KernelError

from ..helpers import close, python, simplex, spy, with_gradients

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


@pytest.fixture
def fresh_kernel(numba, tmp_path, monkeypatch):
    """Loads a small kernel as a new process would. Its cache is under ``tmp_path``."""
    from otbatch.kernels.numba import jit

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    source = tmp_path / "small_kernel.py"
    source.write_text("def double(number):\n    return number + number\n")

    def load():
        spec = importlib.util.spec_from_file_location(source.stem, source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, source.stem, module)
        spec.loader.exec_module(module)
        return jit._entry_point(module.double)

    return load


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


DAMAGES = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "garbage": lambda content: content[::-1],
    "one bit": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"], ids=["index", "data"])
def test_a_damaged_cache_file_is_compiled_and_stored_again(fresh_kernel, tmp_path, suffix, damage):
    def is_cached():
        double = fresh_kernel()
        assert double(21) == 42
        return bool(double.stats.cache_hits)

    assert [is_cached(), is_cached()] == [False, True]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [is_cached(), is_cached()] == [False, True]


def test_a_cache_file_that_holds_another_kernel_is_not_used(fresh_kernel, tmp_path):
    double = fresh_kernel()
    assert (double(1), double(0.25)) == (2, 0.5)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert fresh_kernel()(0.25) == 0.5


def test_a_failed_compilation_is_not_repeated_and_spares_other_types(fresh_kernel):
    double = fresh_kernel()
    with mock.patch.object(double._compiler, "compile", side_effect=MemoryError) as compiler:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="MemoryError"):
                double(1)
    assert compiler.call_count == 1
    assert double(0.25) == 0.5


@pytest.mark.parametrize("broken", ["evaluate", "pull_back"])
def test_one_broken_kernel_does_not_switch_off_the_others(numba, broken):
    def plan_with_gradient(engine):
        return with_gradients(lambda *t: otbatch.solve(*t, reg=0.2, engine=engine).plan, *tensors)

    tensors = torch.rand(3, 10, 12), simplex(3, 10, zeros=0.2), simplex(3, 12, zeros=0.2)
    failure = KernelError(f"{broken} is broken")
    with mock.patch(f"otbatch.kernels.numba.{broken}", side_effect=failure):
        with pytest.raises(UserWarning, match="falls back"):  # as in every test; see pyproject.toml
            plan_with_gradient("auto")
        with (
            pytest.warns(UserWarning, match="falls back") as seen,
            spy(potentials, "solve") as slow,
        ):
            results = [plan_with_gradient("auto") for _ in range(2)]
    assert len(seen) == 1
    assert not slow.called
    close(results[1], plan_with_gradient("reference"))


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
