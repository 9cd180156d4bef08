"""Living in a real program: odd memory, threads, forks, signals, and what gets imported."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from otbatch import Grid, PointCloud, divergence, solve

from .helpers import FIELDS, close, python, read, simplex, with_gradients


@pytest.mark.parametrize("batch", [(0,), (2, 0)])
@pytest.mark.parametrize("field", FIELDS)
def test_an_empty_batch(engine, batch, field):
    cost, a = torch.rand(3, 3), torch.rand(*batch, 3)
    value, in_cost, in_a = with_gradients(
        lambda *t: read(solve(*t, reg=1.0, engine=engine), field), cost, a
    )
    assert (value.shape[: len(batch)], in_a.shape) == (batch, a.shape)
    assert not in_cost.any()
    assert divergence(Grid(3), a, reg=1.0, engine=engine).shape == batch


def test_a_cloud_without_points_is_a_side_without_mass(engine):
    cost = PointCloud(torch.rand(3, 2), torch.rand(0, 2))
    solution = solve(cost, reg=0.1, unbalanced=0.7, engine=engine)
    close(solution.regularized, 0.7)
    close(solution.apply(cost.y), torch.zeros(3, 2))
    assert (solution.plan.shape, solution.g.shape) == ((3, 0), (0,))


def test_non_contiguous_input(engine):
    def loss(cost, a, b):
        return solve(
            cost.permute(2, 0, 1)[..., ::2], a.T, b.expand(3, 5), reg=0.2, engine=engine
        ).linear

    def copied(cost, a, b):
        return solve(
            cost.permute(2, 0, 1)[..., ::2].contiguous(), a.T.contiguous(), b, reg=0.2
        ).linear

    tensors = torch.rand(4, 10, 3), simplex(3, 4).T.contiguous(), simplex(5)
    close(with_gradients(loss, *tensors), with_gradients(copied, *tensors))


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_read_only_memory(engine, tmp_path):
    cost = torch.rand(3, 8, 8)
    np.save(tmp_path / "cost.npy", cost.numpy())
    mapped = torch.from_numpy(np.load(tmp_path / "cost.npy", mmap_mode="r"))  # a write would crash
    close(solve(mapped, reg=0.1, engine=engine).plan, solve(cost, reg=0.1).plan)


def test_inputs_and_global_state_are_left_alone(engine):
    def state():
        denormals = bool(torch.tensor(1e-310) * 0.5 > 0)
        return (
            torch.is_grad_enabled(),
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            denormals,
        )

    tensors = torch.rand(50, 40, 40), simplex(50, 40, zeros=0.3), simplex(40), torch.tensor(0.3)
    before, copies, random = state(), [t.clone() for t in tensors], torch.get_rng_state()
    solution = solve(*(t.requires_grad_() for t in tensors[:3]), reg=tensors[3], engine=engine)
    (solution.linear.sum() + solution.f.sum()).backward()
    assert state() == before
    assert torch.equal(torch.get_rng_state(), random)
    close(list(tensors), copies, 0.0)


def test_matmul_precision_does_not_matter(fast_engine):
    x, y = torch.rand(2, 8, 64, 64, dtype=torch.float32)

    def run(precision):
        torch.set_float32_matmul_precision(precision)
        return with_gradients(
            lambda x: solve(PointCloud(x, y), reg=0.1, engine=fast_engine).linear, x
        )

    # The torch engine leaves float32 products for float64 ones. Reduced ones would be 1e-2 off.
    close(run("medium"), run("highest"), 1e-5 if fast_engine == "torch" else 0.0)


def test_calls_from_several_threads(fast_engine):
    def run(cost):
        cost = cost.clone().requires_grad_()
        return torch.autograd.grad(solve(cost, reg=0.1, engine=fast_engine).linear.sum(), cost)

    costs = torch.rand(12, 64, 40, 40)
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(run, costs)), list(map(run, costs)), 1e-12)


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow_for(fast_engine="torch")
def test_forked_workers(fast_engine):
    python(f"""
import torch, otbatch
torch.set_num_threads(2)
costs = torch.rand(4, 64, 40, 40)
loss = lambda cost: otbatch.solve(cost, reg=0.1, engine={fast_engine!r}).linear
expected = loss(costs)  # the parent's threads are running before the fork
loader = torch.utils.data.DataLoader(
    costs, None, collate_fn=loss, num_workers=2, multiprocessing_context="fork", timeout=120
)
torch.testing.assert_close(torch.stack(list(loader)), expected)
""")


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_be_the_first_to_solve(numba):
    done = python("""
import os, signal, torch, otbatch
torch.set_num_threads(2)
costs = torch.ones(8, 1, 1).expand(8, 128, 128).clone()
torch.rand(2**20).exp()  # starts OpenMP's threads, which the child will lack
if os.fork() == 0:
    signal.alarm(200)
    print(otbatch.solve(costs, reg=1.0, engine="numba").linear.sum().item(), flush=True)
    os._exit(0)
os.wait()
""")
    assert float(done.stdout) == pytest.approx(8.0)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_kernels_run_on_a_preloaded_openmp(numba):
    """torch's CPU launcher preloads Intel's, and pins the main thread to one core."""
    runtime = Path(sys.prefix, "lib", "libiomp5.so")
    if not runtime.exists() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Intel's OpenMP and two cores")
    code = """
import os, threading, torch
from otbatch.kernels.numba.threads import share_out
torch.set_num_threads(2)
torch.rand(2**20).exp()
both_running, cores = threading.Barrier(2, timeout=60), set()
def work(thread, cursor):
    both_running.wait()
    cores.update(os.sched_getaffinity(0))
    return True
share_out(work, items=2, threads=2, turn=1)
print(len(cores))
"""
    done = python(code, LD_PRELOAD=str(runtime), KMP_AFFINITY="granularity=fine,compact,1,0")
    assert int(done.stdout) == 2


ENDLESS = {
    "many samples": "torch.rand(1, 200, 200), torch.rand(10**5, 200).softmax(-1), n_iter=1000",
    "many iterations": "torch.rand(2, 200, 200), n_iter=10**9",
    "large clouds": "otbatch.PointCloud(*torch.rand(2, 300_000, 3))",
}


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="signals")
@pytest.mark.parametrize("case", ENDLESS)
@pytest.mark.slow
def test_an_interrupt_ends_a_solve_that_would_take_hours(numba, case):
    done = python(f"""
import os, signal, threading, torch, otbatch
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
otbatch.solve(torch.rand(2, 2), reg=1.0)
otbatch.solve(otbatch.PointCloud(*torch.rand(2, 3000, 3)), reg=1.0)
threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    otbatch.solve({ENDLESS[case]}, reg=0.01, tol=0)
except KeyboardInterrupt:
    print("interrupted")
""")
    assert done.stdout.strip() == "interrupted"


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="signals")
def test_an_interrupt_stops_every_thread_and_leaves_the_package_usable(numba):
    """The main thread has run out of work, is in a kernel, or waits for one with long passes."""
    done = python("""
import logging, os, signal, threading, torch, otbatch
from otbatch.core import progress_log
from otbatch.kernels.numba import threads
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(2)
cost = torch.rand(3000, 3000, dtype=torch.float64)
expected = otbatch.solve(cost, reg=0.1).linear
signal.alarm(60)  # a lost interrupt would leave a solve that takes months

def interrupt(call):
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted")

both_running = threading.Barrier(2, timeout=60)
watcher = threads.Watcher(progress_log.ProgressLog("test", 2), 2**20, 2**20)
watcher.new_watch()
def work(thread, cursor):
    both_running.wait()
    if threading.current_thread() is not threading.main_thread():
        threading.Event().wait(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        while not watcher.errors:  # as a kernel polls
            threading.Event().wait(0.01)
    return True
interrupt(lambda: threads.share_out(work, 2, 2, 1, watcher=watcher))

class Interrupting(logging.Handler):
    def emit(self, record):
        print(threading.current_thread() is threading.main_thread())
        logger.setLevel(logging.WARNING)
        os.kill(os.getpid(), signal.SIGINT)
logger, progress_log.PERIOD = logging.getLogger("otbatch"), 0
logger.addHandler(Interrupting())
for threads._LONG_PASS in (2**30, 2**20):
    logger.setLevel(logging.INFO)
    interrupt(lambda: otbatch.solve(cost, reg=0.1, tol=0, n_iter=10**9))
    assert otbatch.solve(cost, reg=0.1).linear == expected
""")
    on_main_thread, off_it = ["True", "interrupted"], ["False", "interrupted"]
    assert done.stdout.split() == ["interrupted", *on_main_thread, *off_it]


def test_importing_and_solving_load_nothing_heavy():
    python("""
import sys, torch, otbatch
assert not {"numba", "triton", "ot"} & set(sys.modules)
otbatch.solve(torch.rand(3, 3, requires_grad=True), reg=1.0, engine="torch").linear.backward()
assert not {"numba", "torch._dynamo"} & set(sys.modules)
""")
