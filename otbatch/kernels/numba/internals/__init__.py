"""Every use of the internals of Numba's compiler, which a new release of Numba can break.

If it fails, so does loading or compiling a kernel, and ``engine="auto"`` runs on torch.
"""
