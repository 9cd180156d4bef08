"""Without a GPU, Triton's interpreter runs the kernels. This makes it faithful, and quicker."""

import os

import numpy as np


def use():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    def fused(builder, x, y, z):
        """Before Triton 3.9 the interpreter rounds the product, which a GPU does not."""
        result = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(result.astype(z.data.dtype), z.dtype.scalar)

    def minimum(builder, x, y):
        """A GPU ignores a NaN operand. The interpreters of Triton 3.6 and 3.7 return it."""
        return builder.binary_op(x, y, np.fmin)

    def maximum(builder, x, y):
        return builder.binary_op(x, y, np.fmax)

    interpreter.InterpreterBuilder.create_fma = fused
    interpreter.InterpreterBuilder.create_minnumf = minimum
    interpreter.InterpreterBuilder.create_maxnumf = maximum

    # Each call of one kernel function from another patches the language anew, which is most of the
    # interpreter's time. Once for each module in a launch has the same effect.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
