import contextlib
from unittest import mock

import torch

from ..helpers import close, rerouted, small_working_set, spy, with_gradients


@contextlib.contextmanager
def taken(routes):
    """Collects the names of the routes of which some step ``(owner, name)`` ran."""
    names = []
    with contextlib.ExitStack() as stack:
        spies = {
            name: [stack.enter_context(spy(*step)) for step in steps]
            for name, steps in routes.items()
        }
        yield names
    names += [name for name, steps in spies.items() if any(step.called for step in steps)]


def called(*steps):
    """Collects the names of those ``(owner, name)`` that ran."""
    return taken({name: [(owner, name)] for owner, name in steps})


def against_torch(watch, function, *tensors, tolerance):
    """Check ``function(engine, *tensors)`` and its gradients, and return what ``watch`` saw."""
    with watch() as names:
        actual = with_gradients(lambda *t: function("numba", *t), *tensors)
    expected = with_gradients(lambda *t: function("torch", *t), *(t.double() for t in tensors))
    for own, true in zip(actual, expected, strict=True):
        close(own, true, tolerance * float(true.nan_to_num(0, 0, 0).abs().max()))
    return names


@contextlib.contextmanager
def shared_among(threads, working_set):
    """Has threads share every sample, and collects how many did so in each launch."""
    from otbatch.kernels.numba import launch

    with (
        mock.patch.object(torch, "get_num_threads", return_value=threads),
        mock.patch.object(launch, "_LEAST_PART", 1),
        small_working_set(working_set, in_kernels=True),
        mock.patch.object(launch, "_prepare", wraps=launch._prepare) as prepared,
    ):
        sizes = set()
        yield sizes
    sizes.update(max(call.args[0].sharing_threads, 1) for call in prepared.call_args_list)


def on_separable_grids():
    """Keeps a small grid from running as a cloud only because that is faster."""
    return rerouted("kernels.numba.coverage._STEEPEST_CLOUD", 0)
