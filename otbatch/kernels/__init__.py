"""The *tuned* engines, Numba and Triton: the torch engine's algorithm, as compiled kernels.

``base`` is their contract. In this package "kernel" has two meanings: a compiled function, and the
matrix ``K`` that is the stored part of the plan ``u K v``.
"""
