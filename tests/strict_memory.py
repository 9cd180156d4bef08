"""Make two kinds of mistakes show, that would otherwise give a plausible result by luck."""

import numpy as np
import torch


def fill_fresh_buffers_with_nan():
    """So that an entry that is never written shows. torch does this in its deterministic mode."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    uninitialised = np.empty

    def empty(*arguments, **options):
        array = uninitialised(*arguments, **options)
        if array.dtype.kind == "f":
            array.fill(np.nan)
        return array

    np.empty = empty


def check_kernel_arguments():
    """A kernel takes its arrays on trust. In the tests each is compared with its annotation."""
    from numba import types
    from numba.np.numpy_support import as_dtype

    from otbatch.kernels.numba.internals.references import Reference
    from otbatch.kernels.numba.jit import CompiledKernel

    def check(kind, value):
        if isinstance(kind, Reference):
            for field_kind, field in zip(kind.record, value, strict=True):
                check(field_kind, field)
        elif isinstance(kind, types.Array):
            found = value.dtype, value.ndim, value.flags.c_contiguous
            assert found == (as_dtype(kind.dtype), kind.ndim, True), f"{found} is not {kind}"

    unchecked = CompiledKernel.entry_point

    def entry_point(kernel, dtype):
        run, (kind,) = unchecked(kernel, dtype), kernel._compiled[dtype].signature.args

        def checked(arguments):
            check(kind, arguments)
            return run(arguments)

        return checked

    CompiledKernel.entry_point = entry_point
