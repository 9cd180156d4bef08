import contextlib
import importlib.util
import os
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import otbatch
from otbatch.costs.point_cloud import METRICS
from otbatch.routing.route import choose_route

FIELDS = ("linear", "regularized", "plan", "log_plan", "f", "g", "apply", "apply_transposed")


def python(code, **env):
    """Run this in a new process, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


def swap_cost():
    return torch.tensor([[0.0, 1.0], [1.0, 0.0]])


def simplex(*shape, zeros=0.0):
    """Random histograms, with about this share of empty bins."""
    weights = torch.rand(shape) + 0.05
    empty = torch.rand(shape) < zeros
    weights = weights.masked_fill(empty & (weights < weights.amax(-1, keepdim=True)), 0)
    return weights / weights.sum(-1, keepdim=True)


def read(solution, field):
    """A field by name, with fixed values for the products."""
    if not field.startswith("apply"):
        return getattr(solution, field)
    transpose = field == "apply_transposed"
    size = int(np.prod(solution._bins[0 if transpose else 1]))
    values = torch.arange(2 * size, dtype=solution.error.dtype).cos().view(size, 2)
    return solution.apply(values, transpose)


def weighted_sum(values):
    """A scalar that depends on every finite entry differently."""
    weights = torch.arange(values.numel(), dtype=values.dtype).add(1).sin().view(values.shape)
    return (values.where(values.isfinite(), 0) * weights).sum()


def with_gradients(function, *inputs):
    """The output, and the gradients of its weighted sum."""
    leaves = [t.detach().clone().requires_grad_() for t in inputs]
    output = function(*leaves)
    gradients = torch.autograd.grad(weighted_sum(output), leaves, materialize_grads=True)
    return output.detach(), *gradients


def close(actual, expected, atol=1e-7, rtol=0.0):
    if isinstance(actual, torch.Tensor) and not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, check_dtype=False)


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


@contextlib.contextmanager
def reported():
    """Collects the causes of the warnings issued inside."""
    causes = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield causes
    causes += [w.message.status for w in caught if isinstance(w.message, otbatch.OTWarning)]


def spy(owner, name):
    """Counts the calls of a function, which still runs."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def forget_routes():
    choose_route.cache_clear()
    otbatch.direct._prepare.cache_clear()


@contextlib.contextmanager
def rerouted(name, value):
    """Replaces something of otbatch's on which the cached routes depend."""
    forget_routes()
    try:
        with mock.patch(f"otbatch.{name}", value):
            yield
    finally:
        forget_routes()


def without_bursts():
    """Makes the torch engine iterate on small problems, as it does on large ones."""
    return rerouted("routing.route._LEAN_COLUMNS", 0)


@contextlib.contextmanager
def small_working_set(size, in_kernels=False):
    """Makes small problems take the chunked and streamed routes, with tiles of this size.

    Unless ``in_kernels``, Numba leaves larger clouds to the torch engine, which uses its passes.
    """
    with (
        mock.patch.dict("otbatch.core.memory.WORKING_SET", cpu=size, other=size),
        mock.patch("otbatch.costs.base.TILE_COPIES", 1),
        _only_passes_for_large_clouds()
        if importlib.util.find_spec("numba") and not in_kernels
        else contextlib.nullcontext(),
    ):
        yield


def _only_passes_for_large_clouds():
    from otbatch.kernels.numba.coverage import offer

    def lesser_offer(facts):
        is_large_cloud = facts.settings.kind in METRICS and facts.pairs > facts.working_set
        return offer(facts)._replace(iterations=0) if is_large_cloud else offer(facts)

    return rerouted("kernels.numba.offer", lesser_offer)


@contextlib.contextmanager
def as_on_apple():
    """Float32 problems get no float64 at all. A test's truth, in float64, stays as it is."""
    real = otbatch.arguments._result_dtype
    with (
        mock.patch.object(otbatch.arguments, "working_dtype_for") as working_dtype_for,
        mock.patch.object(otbatch.arguments, "_result_dtype") as result_dtype,
    ):

        def use_for_both(dtypes):
            working_dtype_for.return_value = real(dtypes)
            return working_dtype_for.return_value

        result_dtype.side_effect = use_for_both
        yield


class Operations(TorchDispatchMode):
    """Records every torch operation and its output's dtype and size, inside the operators too."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.largest = [], [], 0
        self.launched = []  # the names of those that are no views or allocations

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "otbatch":
            with self:
                key = torch._C.DispatchKey.CPU  # the implementation is the same on every device
                return function.redispatch(torch._C.DispatchKeySet(key), *arguments)
        result = function(*arguments, **(keywords or {}))
        self.names.append(function._schema.name)
        self.dtypes.append(getattr(result, "dtype", None))
        name = self.names[-1]
        is_free = function.is_view or "empty" in name or function.namespace != "aten"
        if not is_free or (name == "aten::to" and result is not arguments[0]):  # a cast may copy
            self.launched.append(name)
        if isinstance(result, torch.Tensor) and result.device.type != "meta":
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result
