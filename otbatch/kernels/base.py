"""Engines find potentials and solve the adjoint system. ``dispatch`` chooses among them."""

import os

# A forked child inherits no OpenMP threads. This is noted on import, long before any kernel loads.
FIRST_PROCESS = os.getpid()


class KernelError(RuntimeError):
    """A tuned engine's kernels cannot be compiled here."""
