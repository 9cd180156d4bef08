"""Every use of the internals of Numba's compiler, which a new release of Numba can break.

That is why the package has an upper bound on Numba's version. If this code fails, so does loading
or compiling a kernel. ``engine="auto"`` then warns once, and runs on torch only the operators that
need that kernel. In the tests that warning is an error.
"""
