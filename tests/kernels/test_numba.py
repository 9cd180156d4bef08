"""How the CPU kernels are compiled, and what happens if they cannot be."""

import gc
import shutil
import signal
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

import pytest
import torch

import otbatch
from otbatch.algorithm import torch_engine
from otbatch.kernels.base import KernelError

from ..helpers import close, python, simplex, spy, with_gradients

pytestmark = pytest.mark.cpu
pytest.importorskip("numba")

from otbatch.kernels.numba import annealing, cache, jit, launch  # noqa: E402
from otbatch.kernels.numba.internals import machine_code  # noqa: E402

PACKAGE = Path(otbatch.__file__).parent


def sum_of_range(start: int, stop: int, step: int) -> float:
    total = 0  # an integer until the first term
    for term in range(start, stop, step):
        total += 0.5 * term
    return total


@pytest.fixture
def folders(tmp_path):
    """Two empty folders, in place of the cache's own."""
    cache.fingerprint()  # before the tests' functions are declared
    chosen = [tmp_path / "first", tmp_path / "second"]
    with mock.patch.object(cache, "folders", return_value=chosen), mock.patch.object(jit, "UNITS"):
        yield chosen


def new_kernel():
    """A small one, as a new process would find it."""
    return jit.kernel("a test")(sum_of_range)


def is_compiled_anew():
    with spy(machine_code, "compile_entry_point") as compiler:
        assert new_kernel().load(jit.FLOAT64)(1, 5, 1) == 5
    return compiler.called


def test_loops_count_as_in_python(folders):
    compiled = new_kernel().load(jit.FLOAT64)
    for bounds in [(0, 8, 4), (0, 9, 4), (3, 3, 1), (5, 2, 1), (7, -1, -1), (7, 0, -3), (0, 7, -1)]:
        assert compiled(*bounds) == sum_of_range(*bounds)


def test_every_wait_is_announced_with_what_it_is_for(folders, caplog):
    extra = jit.Component("an option")
    kernel = new_kernel()
    for dtype, *components in [[jit.FLOAT32], [jit.FLOAT32, extra], [jit.FLOAT64, extra]] * 2:
        kernel.load(dtype, *components)
    assert [message.partition(".")[0] for message in caplog.messages] == [
        "otbatch is compiling its float32 CPU kernels for a test",
        "otbatch is compiling its float32 CPU kernels for an option",
        "otbatch is compiling its float64 CPU kernels for a test, an option",
    ]


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


DAMAGES = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "one bit": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_file_is_compiled_and_stored_again(folders, damage):
    assert [is_compiled_anew(), is_compiled_anew()] == [True, False]
    (path,) = folders[0].glob("*/*")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [is_compiled_anew(), is_compiled_anew()] == [True, False]


def test_a_file_that_holds_another_kernel_is_not_used(folders):
    new_kernel().load(jit.FLOAT32)
    (path,) = folders[0].glob("*/*")
    path.rename(path.with_name(path.name.replace("32", "64")))
    assert is_compiled_anew()


def test_loading_from_the_cache_writes_nothing(folders):
    """So a read-only folder serves."""
    assert is_compiled_anew()
    with spy(Path, "write_bytes") as writes, spy(Path, "mkdir") as new_folders:
        assert not is_compiled_anew()
    assert not (writes.called or new_folders.called)


def test_a_chosen_folder_is_the_only_one(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert cache.folders() == [tmp_path / "otbatch"]


@pytest.mark.parametrize(("blocked", "is_cached"), [(1, True), (2, False)])
def test_kernels_run_when_folders_cannot_be_made(folders, blocked, is_cached):
    for folder in folders[:blocked]:
        folder.touch()
    assert [is_compiled_anew(), is_compiled_anew()] == [True, not is_cached]


def test_a_failed_compilation_is_not_repeated_and_spares_the_other_dtype(folders):
    kernel = new_kernel()
    with mock.patch.object(machine_code, "compile_entry_point", side_effect=OSError) as compiler:
        for _ in range(2):
            with pytest.raises(KernelError, match="a test"):
                kernel.load(jit.FLOAT32)
    assert compiler.call_count == 1
    assert kernel.load(jit.FLOAT64)(1, 5, 1) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="signals")
def test_an_interrupt_within_llvm_reaches_the_caller_and_harms_no_later_call(folders):
    has_interrupted = threading.Event()

    def interrupt(_):
        """LLVM calls this through ctypes, which would drop an exception."""
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_interrupted.wait(5)

    kernel, handler = new_kernel(), signal.signal(signal.SIGINT, signal.default_int_handler)
    hook = property(lambda library: False, lambda library, is_done: is_done and interrupt(library))
    try:
        with (
            mock.patch.object(machine_code._Whole, "_compiled", hook, create=True),
            pytest.raises(KeyboardInterrupt),
        ):
            kernel.load(jit.FLOAT64)
    finally:
        has_interrupted.set()
        signal.signal(signal.SIGINT, handler)
    assert kernel.load(jit.FLOAT64)(1, 5, 1) == 5
    assert gc.isenabled()


def fingerprint_after_editing(name):
    def edited(loader, path):
        return Path(path).read_bytes() + b"#" * (Path(path) == PACKAGE / name)

    with mock.patch.object(SourceFileLoader, "get_data", edited):
        return cache.fingerprint.__wrapped__()


@pytest.mark.parametrize(
    ("name", "is_source"),
    [
        ("kernels/numba/grid/tiled.py", True),
        ("kernels/numba/tiles.py", True),
        ("kernels/numba/jit.py", True),
        ("kernels/numba/internals/lowering.py", True),
        ("algorithm/schedule.py", True),
        ("kernels/numba/launch.py", False),
        ("kernels/triton/forward.py", False),
        ("solver.py", False),
    ],
)
def test_the_fingerprint_covers_only_the_sources_of_the_kernels(name, is_source):
    assert (PACKAGE / name).exists()
    assert (fingerprint_after_editing(name) != cache.fingerprint.__wrapped__()) == is_source


@pytest.mark.parametrize(
    ("module", "name", "is_read"), [(annealing, "FAR_GAP", True), (launch, "_LEAST_PART", False)]
)
def test_the_fingerprint_covers_the_constants_that_the_kernels_read(module, name, is_read):
    before = cache.fingerprint.__wrapped__()
    with mock.patch.object(module, name, 7):
        assert (cache.fingerprint.__wrapped__() != before) == is_read


@pytest.mark.slow
def test_a_new_process_compiles_only_after_an_edit_that_changes_the_kernels(tmp_path):
    def append(name, line):
        with (package / name).open("a") as source:
            source.write(line + "\n")

    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(PACKAGE, tmp_path / "otbatch", ignore=ignored)
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import torch, otbatch
solution = otbatch.solve(1 - torch.eye(9), reg=1e-4)
print(solution.n_iter.item(), solution.linear.item().hex())
"""
    cold = python(code, NUMBA_CACHE_DIR=str(tmp_path))
    append("solver.py", "# an edit")
    warm = python(code, NUMBA_CACHE_DIR=str(tmp_path))
    append("algorithm/schedule.py", "FAR_GAP = 1e9")  # so the solve anneals, in more iterations
    edited = python(code, NUMBA_CACHE_DIR=str(tmp_path))
    assert ["compiling" in done.stderr for done in (cold, warm, edited)] == [True, False, True]
    assert warm.stdout == cold.stdout
    assert int(edited.stdout.split()[0]) > int(cold.stdout.split()[0])


@pytest.mark.slow
def test_the_kernels_compile_from_a_zipped_package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "copy" / "otbatch", ignore=ignored)
    archive = shutil.make_archive(tmp_path / "package", "zip", tmp_path / "copy")
    code = f"""
import sys
sys.path.insert(0, {archive!r})
import torch, otbatch
print(otbatch.__file__, otbatch.solve(torch.ones(9, 9), reg=1.0, engine="numba").linear.item())
"""
    path, loss = python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split()
    assert path.startswith(archive)
    assert float(loss) == pytest.approx(1.0)


COMPILE = "import runpy; runpy.run_module('otbatch.compile', run_name='__main__', alter_sys=True)"


@pytest.mark.slow
def test_no_call_compiles_after_the_command_has_filled_the_cache(tmp_path):
    count = sum(len(unit.dtypes) for unit in jit.UNITS)
    assert f"{count}/{count}" in python(COMPILE, NUMBA_CACHE_DIR=str(tmp_path)).stderr
    assert not python(COMPILE, NUMBA_CACHE_DIR=str(tmp_path)).stderr
    tour = python(
        "from benchmarks import first_calls as f; f.tour()", NUMBA_CACHE_DIR=str(tmp_path)
    )
    assert "compiling" not in tour.stderr


@pytest.mark.parametrize("broken", ["evaluate", "pull_back"])
def test_one_broken_kernel_does_not_switch_off_the_others(broken):
    def plan_with_gradient(engine):
        return with_gradients(lambda *t: otbatch.solve(*t, reg=0.2, engine=engine).plan, *tensors)

    tensors = torch.rand(3, 10, 12), simplex(3, 10, zeros=0.2), simplex(3, 12, zeros=0.2)
    failure = KernelError(f"{broken} is broken")
    with mock.patch(f"otbatch.kernels.numba.{broken}", side_effect=failure):
        with pytest.raises(UserWarning, match="falls back"):  # as in every test; see pyproject.toml
            plan_with_gradient("auto")
        with (
            pytest.warns(UserWarning, match="falls back") as seen,
            spy(torch_engine, "solve") as slow,
        ):
            results = [plan_with_gradient("auto") for _ in range(2)]
    assert len(seen) == 1
    assert not slow.called
    close(results[1], plan_with_gradient("reference"))


BROKEN_NUMBA = {
    "no JIT": "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'",
    "no compiler": "import numba; numba.core.compiler.compile_extra = lambda *_: 1 / 0",
}


@pytest.mark.parametrize("fault", BROKEN_NUMBA)
@pytest.mark.slow_for(fault="no JIT")
def test_auto_warns_once_and_uses_torch_if_numba_cannot_compile(fault, tmp_path):
    done = python(
        f"""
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
""",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
    assert done.stderr.count("UserWarning: engine=") == 1
    assert done.stdout.split() == ["1.0", "2.0", "True"]
